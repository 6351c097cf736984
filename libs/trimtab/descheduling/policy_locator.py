"""Finds the descheduler policy in a file, wherever a deployment tool nests it.

One search covers a ConfigMap, the chart's values, an umbrella chart, a Flux HelmRelease and an Argo CD Application: a
policy is an object of kind DeschedulerPolicy or the value of `deschedulerPolicy`, also inside a string of YAML.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from trimtab.descheduling.plugin_arguments import REQUIRED_AFFINITY
from trimtab.descheduling.policy import SPREAD_PLUGIN
from trimtab.errors import InvalidInputError
from trimtab.files.safe_yaml import MAX_DEPTH, load_documents, remove_nulls

_KIND = "DeschedulerPolicy"
_VALUES_KEY = "deschedulerPolicy"
_API_VERSION = "descheduler/v1alpha2"
_REMEDY = "pass the ConfigMap that the descheduler reads instead"
_EMBEDDED_POLICY = re.compile(rf"""\bkind["']?\s*:\s*["']?{_KIND}\b|\b{_VALUES_KEY}["']?\s*:""")
_OVERRIDE_PATH = re.compile(rf"([\w-]+\.)*{_VALUES_KEY}\.(?!ya?ml$|json$)")  # as in `helm --set`
_PLACEHOLDER = re.compile(r"\{\{|\$\{")  # of the chart's `tpl`, or of Flux's substitution
_EXTERNAL_VALUES_KEYS = ("valuesFrom", "valueFiles", "valuesFiles", "valuesFile", "valuesSecrets")
_IGNORED_OBJECT_KEYS = ("metadata", "status", "operation")  # They hold copies of the spec.
_CHART_DESCHEDULE_PLUGINS: dict[str, dict[str, Any]] = {
    "RemovePodsHavingTooManyRestarts": {"podRestartThreshold": 100, "includingInitContainers": True},
    "RemovePodsViolatingNodeTaints": {},
    "RemovePodsViolatingNodeAffinity": {"nodeAffinityType": [REQUIRED_AFFINITY]},
    "RemovePodsViolatingInterPodAntiAffinity": {},
}
_CHART_BALANCE_PLUGINS: dict[str, dict[str, Any]] = {
    "RemoveDuplicates": {},
    SPREAD_PLUGIN: {},
    "LowNodeUtilization": {
        "thresholds": {"cpu": 20, "memory": 20, "pods": 20},
        "targetThresholds": {"cpu": 50, "memory": 50, "pods": 50},
    },
}
# What the chart's default profile has meant since 0.30.
CHART_DEFAULT_PROFILE = {
    "name": "default",
    "pluginConfig": [
        {"name": "DefaultEvictor", "args": {"evictLocalStoragePods": True, "ignorePvcPods": True}},
        *({"name": name, "args": args} for name, args in (_CHART_DESCHEDULE_PLUGINS | _CHART_BALANCE_PLUGINS).items()),
    ],
    "plugins": {
        "deschedule": {"enabled": list(_CHART_DESCHEDULE_PLUGINS)},
        "balance": {"enabled": list(_CHART_BALANCE_PLUGINS)},
    },
}


class LocatedPolicy(NamedTuple):
    document: dict[str, Any]  # with no null values
    path: str  # of the policy in the chart's values; empty for a whole document
    warnings: tuple[str, ...] = ()


class _Node(NamedTuple):
    value: Any
    path: str
    parents: tuple[dict[str, Any], ...]  # the enclosing mappings


def locate_policy(text: str) -> LocatedPolicy:
    documents = [document.content for document in load_documents(text.encode(errors="replace"), "policy")]
    visited: dict[int, Any] = {}
    nodes = [node for document in documents for node in _iter_policy_nodes(_Node(document, "", ()), visited)]
    if len(nodes) > 1:
        paths = ", ".join(node.path or "a whole document" for node in nodes[:5])
        raise InvalidInputError(f"policy: expected one policy, found {len(nodes)} (in {paths}); pass only one")
    if nodes:
        (node,) = nodes
        is_document = node.value.get("kind") == _KIND
        return LocatedPolicy(remove_nulls(node.value), "") if is_document else _render_chart_policy(node)
    if len(documents) == 1 and isinstance(document := documents[0], dict) and _resembles_policy(document):
        return LocatedPolicy(remove_nulls(document), "")  # Validation names what is wrong with it.
    raise InvalidInputError(
        f"policy: expected one document of kind {_KIND}, or the chart's values with {_VALUES_KEY}, which may be nested"
        " in a ConfigMap, a HelmRelease or an Application"
    )


def _resembles_policy(document: dict[str, Any]) -> bool:
    return "profiles" in document or str(document.get("apiVersion")).startswith("descheduler")


def _iter_policy_nodes(node: _Node, visited: dict[int, Any], depth: int = 0) -> Iterator[_Node]:
    """Yield each policy document and each mapping of chart values in `node`.

    `visited` holds the values that were searched, by `id`, so that an alias is not searched again.
    """
    value, path, parents = node
    children: list[_Node] = []
    if depth > MAX_DEPTH or id(value) in visited:
        return
    visited[id(value)] = value
    if isinstance(value, dict):
        if value.get("kind") == _KIND or _VALUES_KEY in value:
            yield node
            return
        for key, child in value.items():
            _reject_override(key, path)
            if "apiVersion" not in value or key not in _IGNORED_OBJECT_KEYS:
                children.append(_Node(child, _join_path(path, key), (*parents, value)))
    elif isinstance(value, list):
        children = [_Node(child, f"{path}[{index}]", parents) for index, child in enumerate(value)]
    elif isinstance(value, str):
        _reject_override(value, path)
        if _EMBEDDED_POLICY.search(value):
            contents = (document.content for document in load_documents(value, f"policy, {path}"))
            children = [_Node(content, path, parents) for content in contents if not isinstance(content, str)]
    for child_node in children:
        yield from _iter_policy_nodes(child_node, visited, depth + 1)


def _reject_override(text: str, path: str) -> None:
    if _OVERRIDE_PATH.match(text):
        raise InvalidInputError(f"policy: {path or text}: this overrides a part of {_VALUES_KEY}; {_REMEDY}")


def _render_chart_policy(node: _Node) -> LocatedPolicy:
    """Return the policy that the chart renders from the values in `node`, merged over the chart's defaults."""
    values, path = node.value, _join_path(node.path, _VALUES_KEY)
    policy = values[_VALUES_KEY]
    if not policy or not isinstance(policy, dict):
        raise InvalidInputError(f"policy: {path}: expected the policy's keys; {_REMEDY}")
    if _PLACEHOLDER.search(str(policy)):
        raise InvalidInputError(f"policy: {path}: this has a template or a variable; {_REMEDY}")
    external_keys = [key for parent in node.parents for key in _EXTERNAL_VALUES_KEYS if parent.get(key)]
    warnings = [f"the values in {key} are not read, and may add to the policy" for key in external_keys]
    defaults: dict[str, Any] = {"apiVersion": values.get("deschedulerPolicyAPIVersion") or _API_VERSION, "kind": _KIND}
    if "profiles" not in policy and not policy.get("strategies"):
        if external_keys:
            raise InvalidInputError(f"policy: {path}: its profiles may be in {external_keys[0]}; {_REMEDY}")
        defaults["profiles"] = [CHART_DEFAULT_PROFILE]
        warnings.append(f"{path} has no profiles, so the chart's default applies")
    command_options = values.get("cmdOptions")
    # The chart renders a null option as a bare flag.
    if isinstance(command_options, dict) and command_options.get("dry-run", False) not in (False, "false"):
        warnings.append("cmdOptions.dry-run applies only to the descheduler; pass --dry-run for the same effect")
    if isinstance(command_options, dict) and command_options.get("feature-gates"):
        warnings.append("cmdOptions.feature-gates applies only to the descheduler; pass --feature-gates instead")
    if values.get("suspend"):
        warnings.append("suspend applies only to the descheduler; pass --dry-run to evict nothing")
    return LocatedPolicy(remove_nulls(defaults | policy), path, tuple(warnings))


def _join_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
