"""Parses a descheduler policy file (`descheduler/v1alpha2`)."""

import re
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trimtab.cluster.selectors import parse_selector
from trimtab.descheduling.plugin_arguments import ARGUMENT_TYPES, PluginArguments, SchemaSection, SpreadArguments
from trimtab.descheduling.policy import (
    SYSTEM_CRITICAL_PRIORITY,
    DeschedulerPolicy,
    DeschedulerProfile,
    MetricsProvider,
)
from trimtab.descheduling.policy_locator import locate_policy
from trimtab.descheduling.policy_schema import (
    V1ALPHA1_KEYS,
    EvictorArguments,
    PluginSet,
    PluginsSchema,
    PolicySchema,
    ProfileSchema,
)
from trimtab.errors import InvalidInputError
from trimtab.units import MIB, format_rounded_memory, parse_duration_s

MAX_POLICY_BYTES = MIB  # The size limit of a ConfigMap.
EVICTOR_PLUGIN = "DefaultEvictor"
_KNOWN_PLUGINS = (EVICTOR_PLUGIN, *ARGUMENT_TYPES)
_VALIDATION_ERROR_PATTERN = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$(?P<path>[^`]*)`)?", re.DOTALL)
_UNKNOWN_KEY_PATTERN = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)

T = TypeVar("T")


def parse_policy(text: str) -> DeschedulerPolicy:
    """Parse `text`, which is or contains a policy. An `InvalidInputError` names the invalid field."""
    if len(text) > MAX_POLICY_BYTES:
        raise InvalidInputError(f"policy: larger than the limit of {format_rounded_memory(MAX_POLICY_BYTES)}")
    document, path, location_warnings = locate_policy(text)
    warnings = list(location_warnings)
    schema = _convert_section(_remove_v1alpha1_keys(document, path, warnings), PolicySchema, path)
    profiles = tuple(
        plugin_profile
        for index, profile in enumerate(schema.profiles)
        for plugin_profile in _parse_profile(profile, f"{path}.profiles[{index}]".lstrip("."), warnings)
    )
    if not profiles:
        warnings.append("no profile enables a plugin, so no pod is moved")
    return DeschedulerPolicy(
        profiles=profiles,
        node_selector=_parse_field(parse_selector, schema.node_selector, f"{path}.nodeSelector"),
        max_per_node=schema.max_no_of_pods_to_evict_per_node,
        max_per_namespace=schema.max_no_of_pods_to_evict_per_namespace,
        max_total=schema.max_no_of_pods_to_evict_total,
        grace_period_s=schema.grace_period_seconds,
        metrics_providers=_build_metrics_providers(schema),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _remove_v1alpha1_keys(document: dict[str, Any], path: str, warnings: list[str]) -> dict[str, Any]:
    """Reject a v1alpha1 policy. A v1alpha2 policy often retains its keys, which the descheduler then ignores."""
    has_only_strategies = document.get("strategies") and "profiles" not in document
    if document.get("apiVersion") == "descheduler/v1alpha1" or has_only_strategies:
        raise _build_error(
            f"{path}.{'strategies' if has_only_strategies else 'apiVersion'}",
            "v1alpha1 is no longer read by the descheduler either; convert it to v1alpha2",
        )
    for key, replacement in V1ALPHA1_KEYS.items():
        if document.get(key):
            warnings.append(
                f"the top-level key {key} has no effect in v1alpha2, in the descheduler too; use {replacement}"
            )
    return {key: value for key, value in document.items() if key not in V1ALPHA1_KEYS}


def _build_metrics_providers(schema: PolicySchema) -> tuple[MetricsProvider, ...]:
    providers = [MetricsProvider("KubernetesMetrics")] if schema.metrics_collector.enabled else []
    for provider in schema.metrics_providers:
        prometheus = provider.prometheus
        secret = prometheus.auth_token.secret_reference if prometheus and prometheus.auth_token else None
        token_secret = (secret.namespace, secret.name) if secret else None
        providers.append(MetricsProvider(provider.source, prometheus.url if prometheus else "", token_secret))
    return tuple(providers)


def _parse_profile(profile: ProfileSchema, path: str, warnings: list[str]) -> Iterator[DeschedulerProfile]:
    """Validate `profile`, appending to `warnings`, and yield an entry for each plugin that it runs."""
    arguments_by_plugin: dict[str, PluginArguments] = {}
    evictor_profile = DeschedulerProfile(name=profile.name)
    for index, config in enumerate(profile.plugin_config):
        config_path = f"{path}.pluginConfig[{index}]"
        _validate_plugin_name(config.name, f"{config_path}.name")
        if any(other_config.name == config.name for other_config in profile.plugin_config[:index]):
            raise _build_error(f"{config_path}.name", f"{config.name} is configured twice")
        if config.name == EVICTOR_PLUGIN:
            evictor_args = _convert_section(config.args, EvictorArguments, f"{config_path}.args")
            evictor_profile = _build_evictor_profile(profile.name, evictor_args, f"{config_path}.args")
        elif argument_type := ARGUMENT_TYPES.get(config.name):
            arguments_by_plugin[config.name] = _convert_section(config.args, argument_type, f"{config_path}.args")
    for plugin in dict.fromkeys(_iter_enabled_plugins(profile.plugins, f"{path}.plugins")):
        if plugin not in ARGUMENT_TYPES:
            warnings.append(f"plugin {plugin} is not run: it is not one of the descheduler's own plugins")
        elif (arguments := arguments_by_plugin.get(plugin)) is None:
            warnings.append(f"{path} enables {plugin} with no pluginConfig entry, so it is not run")
        else:
            warnings += arguments.list_warnings()
            yield _apply_plugin_arguments(evictor_profile, arguments)


def _iter_enabled_plugins(plugins: PluginsSchema, path: str) -> Iterator[str]:
    """Yield each enabled plugin except DefaultEvictor, and raise for an invalid entry of `plugins`."""
    for extension_point in msgspec.structs.fields(plugins):
        plugin_set: PluginSet = getattr(plugins, extension_point.name) or PluginSet()
        for index, name in enumerate(plugin_set.enabled):
            entry_path = f"{path}.{extension_point.encode_name}.enabled[{index}]"
            _validate_plugin_name(name, entry_path)
            if name in ARGUMENT_TYPES and extension_point.name != ARGUMENT_TYPES[name].EXTENSION_POINT:
                raise _build_error(entry_path, f"{name} belongs under {ARGUMENT_TYPES[name].EXTENSION_POINT}")
            if name != EVICTOR_PLUGIN:
                yield name


def _validate_plugin_name(name: str, path: str) -> None:
    """Reject a `name` that resembles a known plugin as a typo. Any other may be a plugin of a custom build."""
    if name not in _KNOWN_PLUGINS and (suggestion := _format_suggestion(name, _KNOWN_PLUGINS, cutoff=0.85)):
        raise _build_error(path, f"unknown plugin {name!r}{suggestion}")


def _apply_plugin_arguments(profile: DeschedulerProfile, arguments: PluginArguments) -> DeschedulerProfile:
    if isinstance(arguments, SpreadArguments):
        profile = replace(
            profile,
            includes_hard="DoNotSchedule" in arguments.constraints or not arguments.constraints,
            includes_soft="ScheduleAnyway" in arguments.constraints or bool(arguments.include_soft_constraints),
            includes_default=arguments.default_constraints,
        )
    return replace(
        profile,
        arguments=arguments,
        included_namespaces=arguments.get_namespaces().include,
        excluded_namespaces=arguments.get_namespaces().exclude,
        pod_selector=arguments.build_pod_selector(),
    )


def _build_evictor_profile(name: str, evictor_args: EvictorArguments, evictor_path: str) -> DeschedulerProfile:
    threshold, min_pod_age = evictor_args.priority_threshold, evictor_args.min_pod_age
    node_selector = _parse_field(parse_selector, evictor_args.node_selector, f"{evictor_path}.nodeSelector")
    storage_classes = evictor_args.pod_protections.config.pods_with_pvc.protected_storage_classes
    return DeschedulerProfile(
        name=name,
        evictor_selector=evictor_args.label_selector.build_selector(),
        namespace_selector=evictor_args.namespace_label_selector.build_selector(),
        target_selector=node_selector if evictor_args.node_fit else (),
        priority_threshold=threshold.name or (SYSTEM_CRITICAL_PRIORITY if threshold.value is None else threshold.value),
        min_replicas=evictor_args.min_replicas,
        min_pod_age_s=None
        if min_pod_age is None
        else _parse_field(parse_duration_s, min_pod_age, f"{evictor_path}.minPodAge"),
        honors_prefer_no_eviction=evictor_args.no_eviction_policy == "Mandatory",
        protections=evictor_args.resolve_protections(),
        protected_storage_classes=frozenset(storage_class.name for storage_class in storage_classes),
    )


def _convert_section(value: Any, section_type: type[T], path: str) -> T:
    """Convert `value`, found at `path` in the file, and rephrase a validation error so that it names the full path."""
    try:
        return msgspec.convert(value, section_type)
    except msgspec.ValidationError as error:
        error_match = _VALIDATION_ERROR_PATTERN.fullmatch(str(error))
        assert error_match is not None
        path, problem = path + (error_match["path"] or ""), error_match["problem"]
        if key_match := _UNKNOWN_KEY_PATTERN.fullmatch(problem):
            suggestion = _format_suggestion(key_match[1], _list_known_keys(SchemaSection))
            path, problem = f"{path}.{key_match[1]}", f"unknown key{suggestion}"
        problem = re.sub("^(Expected|Invalid|Object)", lambda match: match[0].lower(), problem)
        raise _build_error(path, problem) from error


def _list_known_keys(section: type[Struct]) -> list[str]:
    return [
        *section.__struct_encode_fields__,
        *(key for subclass in section.__subclasses__() for key in _list_known_keys(subclass)),
    ]


def _format_suggestion(name: str, known_names: Iterable[str], cutoff: float = 0.7) -> str:
    """Return a suffix for the error about the unknown `name`, or "" if none of `known_names` is similar to it."""
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    close_matches = get_close_matches(name.lower()[:100], names_by_lowercase, n=1, cutoff=cutoff)
    if not close_matches:
        return ""
    closest_name = names_by_lowercase[close_matches[0]]
    return " here; check its indentation" if closest_name == name else f"; did you mean {closest_name}?"


def _parse_field(parse: Callable[[str], T], text: str, path: str) -> T:
    try:
        return parse(text)
    except InvalidInputError as error:
        raise _build_error(path, str(error)) from error


def _build_error(path: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"policy: {path.lstrip('.')}: {problem}" if path else f"policy: {problem}")
