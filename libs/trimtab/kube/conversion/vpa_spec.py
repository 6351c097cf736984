"""Conversion and validation of a VerticalPodAutoscaler's spec."""

from contextlib import suppress
from typing import Any

from msgspec import Raw, field

from trimtab.api.autoscaling import ContainerResourcePolicy, EvictionRequirement, StartupBoost
from trimtab.api.objects import RESOURCES, ResourceName
from trimtab.errors import InvalidInputError
from trimtab.kube.conversion.common import (
    ApiStruct,
    LabelSelector,
    Quantities,
    Quantity,
    TargetReference,
    convert_label_selector,
    convert_quantity,
    convert_resources,
    decode_json_as,
)
from trimtab.units import parse_quantity

_UPDATE_MODES = ("Off", "Initial", "Recreate", "Auto", "InPlaceOrRecreate", "InPlace")
_TARGET_HIGHER, _TARGET_LOWER = "TargetHigherThanRequests", "TargetLowerThanRequests"


class _RecommenderSelector(ApiStruct):
    name: str = ""


class _CpuBoost(ApiStruct):
    type: str = "Factor"
    factor: int | None = None
    quantity: Quantity | None = None
    duration_seconds: int = 0


class _ApiStartupBoost(ApiStruct):
    cpu: _CpuBoost | None = None


class _ApiEvictionRequirement(ApiStruct):
    resources: tuple[str, ...]
    change_requirement: str


class _UpdatePolicy(ApiStruct):
    update_mode: str | bool = "Recreate"
    min_replicas: int | None = None
    evict_after_oom_s: int | None = field(default=None, name="evictAfterOOMSeconds")
    eviction_requirements: tuple[_ApiEvictionRequirement, ...] = ()
    initial_delay_seconds: int = 0


class _UntypedPolicySpec(ApiStruct):
    update_policy: dict[str, Raw] = {}


class _ContainerPolicy(ApiStruct):
    container_name: str = ""
    mode: str | bool = "Auto"
    min_allowed: Quantities = {}
    max_allowed: Quantities = {}
    controlled_resources: tuple[str, ...] = RESOURCES
    controlled_values: str = ""
    startup_boost: _ApiStartupBoost | None = None
    oom_bump_up_ratio: Quantity | None = None
    oom_min_bump_up: Quantity | None = None
    memory_aggregation_interval_seconds: int | None = None
    memory_aggregation_interval_count: int | None = None


class _ResourcePolicy(ApiStruct):
    container_policies: tuple[_ContainerPolicy, ...] = ()


class _TargetSpec(ApiStruct):
    """The target and the recommender, which are kept even if the rest of the spec is invalid."""

    target_ref: TargetReference | None = None
    selector: LabelSelector | None = None
    recommenders: tuple[_RecommenderSelector, ...] = ()


class _PolicySpec(ApiStruct):
    update_policy: _UpdatePolicy = field(default_factory=_UpdatePolicy)
    resource_policy: _ResourcePolicy = field(default_factory=_ResourcePolicy)
    startup_boost: _ApiStartupBoost | None = None


def parse_vpa_spec(spec: Raw, namespace: str) -> dict[str, Any]:
    """Return fields for a `VerticalPodAutoscaler`. An invalid `spec` gets mode Off and a `validation_error`."""
    fields: dict[str, Any] = {}
    try:
        target_spec = decode_json_as(spec, _TargetSpec)
        if target_spec.target_ref:
            fields["target"] = target_spec.target_ref.get_workload_id(namespace)
        else:
            fields["selector"] = convert_label_selector(target_spec.selector)
        with suppress(IndexError):
            fields["recommender"] = target_spec.recommenders[0].name or "default"
        _check_target_spec(target_spec)
        update_fields = decode_json_as(spec, _UntypedPolicySpec).update_policy
        fields["unknown_fields"] = tuple(sorted(update_fields.keys() - _UpdatePolicy.__struct_encode_fields__))
        return fields | _convert_policy_fields(decode_json_as(spec, _PolicySpec))
    except ValueError as error:
        return fields | {"update_mode": "Off", "validation_error": str(error).replace("`$", "`spec")[:500]}


def _check_condition(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInputError(message)


def _validate_positive(value: int | None, field_name: str) -> int | None:
    _check_condition(value is None or value >= 1, f"{field_name} must be at least 1, not {value}")
    return value


def _validate_choice(value: str | bool, choices: tuple[str, ...], field_name: str) -> str:
    value = "Off" if value is False else value  # which is how YAML reads an unquoted Off
    _check_condition(value in choices, f"{field_name} must be one of {', '.join(choices)}, not {value!r}")
    return str(value)


def _validate_resource_names(names: tuple[str, ...], field_name: str) -> tuple[ResourceName, ...]:
    for resource in names:
        _validate_choice(resource, RESOURCES, f"each of {field_name}")
    return tuple(resource for resource in RESOURCES if resource in names)


def _check_target_spec(target_spec: _TargetSpec) -> None:
    _check_condition(target_spec.target_ref or target_spec.selector, "targetRef is required")
    if target_spec.target_ref:
        _check_condition(
            target_spec.target_ref.kind and target_spec.target_ref.name, "targetRef needs a kind and a name"
        )
    elif target_spec.selector:
        for expression in target_spec.selector.match_expressions:
            _validate_choice(expression.operator, ("In", "NotIn", "Exists", "DoesNotExist"), "a selector's operator")
            _check_condition(
                bool(expression.values) == expression.operator.endswith("In"),
                "In and NotIn, and only those, take values",
            )
    _check_condition(len(target_spec.recommenders) <= 1, "recommenders may name only one recommender")


def _convert_policy_fields(spec: _PolicySpec) -> dict[str, Any]:
    update_policy = spec.update_policy
    mode = _validate_choice(update_policy.update_mode, _UPDATE_MODES, "updateMode")
    delay_s = update_policy.initial_delay_seconds
    _check_condition(0 <= delay_s < 2**31, f"initialDelaySeconds must be between 0 and {2**31 - 1}, not {delay_s}")
    return {
        "update_mode": "Recreate" if mode == "Auto" else mode,
        "min_replicas": _validate_positive(update_policy.min_replicas, "minReplicas"),
        "evict_after_oom_s": _validate_positive(update_policy.evict_after_oom_s, "evictAfterOOMSeconds"),
        "initial_delay_s": delay_s,
        "eviction_requirements": tuple(
            EvictionRequirement(
                _validate_resource_names(requirement.resources, "an eviction requirement's resources"),
                _validate_choice(requirement.change_requirement, (_TARGET_HIGHER, _TARGET_LOWER), "changeRequirement")
                == _TARGET_HIGHER,
            )
            for requirement in update_policy.eviction_requirements
        ),
        "container_policies": tuple(map(_convert_container_policy, spec.resource_policy.container_policies)),
        "startup_boost": _convert_boost(spec.startup_boost),
    }


def _convert_container_policy(policy: _ContainerPolicy) -> ContainerResourcePolicy:
    _check_condition(policy.container_name, "each container policy needs a containerName, or *")
    is_off = _validate_choice(policy.mode, ("Auto", "Off"), "a container's mode") == "Off"
    controlled_values = policy.controlled_values or "RequestsAndLimits"
    _validate_choice(controlled_values, ("RequestsAndLimits", "RequestsOnly"), "controlledValues")
    _check_condition(
        not (is_off and policy.controlled_values == "RequestsAndLimits"),
        "controlledValues RequestsAndLimits contradicts the container's mode Off",
    )
    _check_bounds(policy.min_allowed, policy.max_allowed)
    ratio = None if policy.oom_bump_up_ratio is None else float(parse_quantity(policy.oom_bump_up_ratio))
    bump_bytes = None if policy.oom_min_bump_up is None else convert_quantity("memory", policy.oom_min_bump_up)
    _check_condition(ratio is None or ratio >= 1, f"oomBumpUpRatio must be at least 1, not {ratio}")
    _check_condition(
        bump_bytes is None or bump_bytes >= 0, f"oomMinBumpUp must not be negative, but is {policy.oom_min_bump_up}"
    )
    return ContainerResourcePolicy(
        container=policy.container_name,
        is_off=is_off,
        min_allowed=convert_resources(policy.min_allowed),
        max_allowed=convert_resources(policy.max_allowed),
        controlled_resources=_validate_resource_names(policy.controlled_resources, "controlledResources"),
        requests_only=controlled_values == "RequestsOnly",
        preserves_limit_ratio=policy.controlled_values == "RequestsAndLimits",
        startup_boost=_convert_boost(policy.startup_boost),
        oom_bump_ratio=ratio,
        oom_min_bump_bytes=bump_bytes,
        memory_window_s=_validate_positive(
            policy.memory_aggregation_interval_seconds, "memoryAggregationIntervalSeconds"
        ),
        memory_window_count=_validate_positive(
            policy.memory_aggregation_interval_count, "memoryAggregationIntervalCount"
        ),
    )


def _check_bounds(minimum: Quantities, maximum: Quantities) -> None:
    for resource, unit, per_unit in (("cpu", "millicores", 1000), ("memory", "bytes", 1)):
        for field_name, bounds in (("minAllowed", minimum), ("maxAllowed", maximum)):
            if resource in bounds:
                amount = parse_quantity(bounds[resource]) * per_unit
                _check_condition(
                    amount >= 0, f"{field_name} {resource} must not be negative, but is {bounds[resource]}"
                )
                _check_condition(
                    amount.denominator == 1,
                    f"{field_name} {resource} {bounds[resource]} is not a whole number of {unit}",
                )
        if resource in minimum and resource in maximum:
            _check_condition(
                convert_quantity(resource, minimum[resource]) <= convert_quantity(resource, maximum[resource]),
                f"maxAllowed {resource} {maximum[resource]} is below minAllowed {minimum[resource]}",
            )


def _convert_boost(boost: _ApiStartupBoost | None) -> StartupBoost | None:
    if boost is None or (cpu := boost.cpu) is None:
        return None
    _check_condition(
        cpu.duration_seconds >= 0, f"a boost's durationSeconds must not be negative, but is {cpu.duration_seconds}"
    )
    if _validate_choice(cpu.type, ("Factor", "Quantity"), "a boost's type") == "Factor":
        _check_condition(
            cpu.factor is not None and cpu.quantity is None, "a Factor boost needs a factor and no quantity"
        )
        return StartupBoost(factor=_validate_positive(cpu.factor, "a boost's factor"), duration_s=cpu.duration_seconds)
    _check_condition(cpu.quantity is not None and cpu.factor is None, "a Quantity boost needs a quantity and no factor")
    millicores = convert_quantity("cpu", cpu.quantity or 0)
    _check_condition(millicores >= 0, f"a boost's quantity must not be negative, but is {cpu.quantity}")
    return StartupBoost(quantity_millicores=millicores, duration_s=cpu.duration_seconds)
