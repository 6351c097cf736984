"""Conversion of PodDisruptionBudgets, Services, LimitRanges, ResourceQuotas and PersistentVolumeClaims."""

from msgspec import field

from trimtab.api.objects import RESOURCES, Labels, PersistentVolumeClaim, Service
from trimtab.api.policy import LimitRange, LimitRangeItem, PodDisruptionBudget, ResourceQuota
from trimtab.kube.conversion.common import (
    ApiStruct,
    LabelSelector,
    MatchExpression,
    ObjectMeta,
    Quantities,
    RawObject,
    convert_label_selector,
    convert_quantities,
    convert_requirements,
    convert_resources,
    decode_json_as,
)
from trimtab.units import parse_quantity


class _PdbSpec(ApiStruct):
    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None
    unhealthy_pod_eviction_policy: str = ""


class _PdbStatus(ApiStruct):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0
    expected_pods: int = 0


class _ServiceSpec(ApiStruct):
    selector: Labels = {}


class _ApiLimitRangeItem(ApiStruct):
    type: str
    min: Quantities = {}
    max: Quantities = {}
    default: Quantities = {}
    default_request: Quantities = {}
    max_limit_request_ratio: Quantities = {}


class _LimitRangeSpec(ApiStruct):
    limits: tuple[_ApiLimitRangeItem, ...] = ()


class _QuotaScope(ApiStruct):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class _ScopeSelector(ApiStruct):
    match_expressions: tuple[_QuotaScope, ...] = ()


class _QuotaSpecOrStatus(ApiStruct):
    hard: Quantities = {}
    used: Quantities = {}
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = field(default_factory=_ScopeSelector)


class _PvcSpec(ApiStruct):
    volume_name: str = ""
    storage_class_name: str = ""
    access_modes: tuple[str, ...] = ()


def convert_pdb(metadata: ObjectMeta, raw_object: RawObject) -> PodDisruptionBudget:
    spec, status = decode_json_as(raw_object.spec, _PdbSpec), decode_json_as(raw_object.status, _PdbStatus)
    for amount in (spec.min_available, spec.max_unavailable):
        if isinstance(amount, str) and not (amount.endswith("%") and amount[:-1].isdecimal()):
            raise ValueError(f"{amount!r} is neither a number of pods nor a percentage")
    return PodDisruptionBudget(
        **metadata.get_common_fields(),
        selector=convert_label_selector(spec.selector),
        min_available=spec.min_available,
        max_unavailable=spec.max_unavailable,
        always_allow_unhealthy=spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
        is_status_current=status.observed_generation >= metadata.generation,
        disruptions_allowed=status.disruptions_allowed,
        current_healthy=status.current_healthy,
        desired_healthy=status.desired_healthy,
        expected_pods=status.expected_pods,
    )


def convert_service(metadata: ObjectMeta, raw_object: RawObject) -> Service:
    selector = convert_requirements((), decode_json_as(raw_object.spec, _ServiceSpec).selector)
    return Service(**metadata.get_common_fields(), selector=selector or None)


def convert_limit_range(metadata: ObjectMeta, raw_object: RawObject) -> LimitRange:
    items = decode_json_as(raw_object.spec, _LimitRangeSpec).limits
    return LimitRange(
        **metadata.get_common_fields(),
        container_limits=tuple(_convert_limit_range_item(item) for item in items if item.type == "Container"),
        pod_limits=tuple(_convert_limit_range_item(item) for item in items if item.type == "Pod"),
    )


def _convert_limit_range_item(item: _ApiLimitRangeItem) -> LimitRangeItem:
    ratios = item.max_limit_request_ratio
    return LimitRangeItem(
        minimum=convert_resources(item.min),
        maximum=convert_resources(item.max),
        default_limits=convert_resources(item.default),
        default_requests=convert_resources(item.default_request),
        max_ratio=tuple(
            (resource, float(parse_quantity(ratios[resource]))) for resource in RESOURCES if resource in ratios
        ),
    )


def convert_resource_quota(metadata: ObjectMeta, raw_object: RawObject) -> ResourceQuota:
    spec, status = (
        decode_json_as(raw_object.spec, _QuotaSpecOrStatus),
        decode_json_as(raw_object.status, _QuotaSpecOrStatus),
    )
    scopes = (*map(_QuotaScope, spec.scopes), *spec.scope_selector.match_expressions)
    # Admission enforces the status, which lags behind the spec, so the lower of the two applies.
    hard = convert_quantities(spec.hard)
    for name, amount in convert_quantities(status.hard).items():
        hard[name] = min(amount, hard.get(name, amount))
    return ResourceQuota(
        **metadata.get_common_fields(),
        hard=hard,
        used=convert_quantities(status.used),
        scopes=convert_requirements(
            tuple(MatchExpression(scope.scope_name, scope.operator, scope.values) for scope in scopes)
        ),
    )


def convert_pvc(metadata: ObjectMeta, raw_object: RawObject) -> PersistentVolumeClaim:
    spec = decode_json_as(raw_object.spec, _PvcSpec)
    return PersistentVolumeClaim(
        **metadata.get_common_fields(),
        volume_name=spec.volume_name,
        storage_class=metadata.annotations.get("volume.beta.kubernetes.io/storage-class", spec.storage_class_name),
        is_read_write_once_pod="ReadWriteOncePod" in spec.access_modes,
        is_read_write_once=set(spec.access_modes) == {"ReadWriteOnce"},
        terminating=metadata.deletion_timestamp is not None,
    )
