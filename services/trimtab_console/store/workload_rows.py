"""One table row per workload, and the filtering, sorting and CSV export of those rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Struct, field
from msgspec.structs import astuple, fields

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.objects import RESOURCES, ResourceName, WorkloadId
from trimtab.autoscaling.accounting import WorkloadRequests
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES
from trimtab.formatting.safe_csv import format_safe_csv
from trimtab.units import DAY_S
from trimtab_console.formatters import format_age, format_amount, format_count
from trimtab_console.store.pod_summary import PodSummary
from trimtab_console.store.policy_limits import PolicyLimit
from trimtab_console.store.usage_history import CurrentUsage

_MEMORY_LIMIT_WARNING_RATIO = 0.9
_EMPTY_VALUES: dict[Any, Any] = {int: 0, str: "", bool: False, tuple[str, ...]: ()}  # by type; otherwise `None`


class WorkloadRow(Struct, frozen=True, gc=False):
    """Sums over a workload's pods, from `WorkloadRequests`. A container without a recommendation keeps its request.

    The serialized field names are also the CSV columns and the sort keys.
    """

    namespace: str
    kind: str
    name: str
    pod_count: int = field(name="pods")
    ready_count: int = field(name="ready")
    update_mode: str = field(name="mode")  # empty without a VPA object or an update-mode label
    requested_cpu_millicores: int
    used_cpu_millicores: int | None
    recommended_cpu_millicores: int | None = field(name="advised_cpu_millicores")
    saving_cpu_millicores: int | None
    requested_memory_bytes: int
    used_memory_bytes: int | None
    recommended_memory_bytes: int | None = field(name="advised_memory_bytes")
    saving_memory_bytes: int | None
    is_provisional: bool = field(name="provisional")  # a recommendation has too little data to scale down
    is_skewed: bool = field(name="skewed")
    risk_severity: int = field(name="risk")  # the maximum over `risks`, or 0
    risks: tuple[str, ...]
    planned_cpu_millicores: int  # after the changes that today's settings allow
    planned_memory_bytes: int
    blocker_code: str = field(name="blocked_by")  # what keeps the planned amounts from the recommended ones
    blocker_reason: str = field(name="blocked_reason")


_EMPTY_ROW_VALUES: dict[str, Any] = {column.name: _EMPTY_VALUES.get(column.type) for column in fields(WorkloadRow)}


class WorkloadRowInputs(Struct, frozen=True):
    workload: WorkloadId
    summary: PodSummary
    recommendations: Mapping[str, ContainerRecommendation]  # by container name
    requests: WorkloadRequests
    usage: Mapping[str, CurrentUsage]  # by container name
    update_mode: str
    is_skewed: bool
    last_oom_kill_s: float | None
    is_multi_zone_cluster: bool
    policy_limits: Sequence[PolicyLimit]


def build_workload_row(inputs: WorkloadRowInputs, now_s: float) -> WorkloadRow:
    summary, risks = inputs.summary, list(_find_risks(inputs, now_s))
    amounts = (*_compute_amounts(inputs, "cpu"), *_compute_amounts(inputs, "memory"))
    blocker = inputs.requests.blocker
    return WorkloadRow(
        *(*inputs.workload, summary.pod_count, summary.ready_count, inputs.update_mode, *amounts),
        is_provisional=not all(recommendation.can_scale_down for recommendation in inputs.recommendations.values()),
        is_skewed=inputs.is_skewed,
        risk_severity=risks[0][0] if risks else 0,
        risks=tuple(description for _, description in risks),
        planned_cpu_millicores=inputs.requests.planned.cpu_millicores,
        planned_memory_bytes=inputs.requests.planned.memory_bytes,
        blocker_code=blocker.code if blocker else "",
        blocker_reason=blocker.reason if blocker else "",
    )


def build_empty_row(workload: WorkloadId) -> WorkloadRow:
    """Return the row of a workload that has no active pod."""
    return WorkloadRow(**_EMPTY_ROW_VALUES | workload._asdict())


def _compute_amounts(
    inputs: WorkloadRowInputs, resource: ResourceName
) -> tuple[int, int | None, int | None, int | None]:
    """Return the requested, used, recommended and saved amounts of `resource`."""
    summary, requests = inputs.summary, inputs.requests
    used_per_pod = sum(
        usage.cpu_millicores if resource == "cpu" else usage.memory_bytes for usage in inputs.usage.values()
    )
    pod_count = summary.scheduled_count * requests.mean_pod_count / summary.pod_count
    used = round(used_per_pod * pod_count) if inputs.usage else None
    requested, recommended = requests.current.get_amount(resource), requests.possible.get_amount(resource)
    if not requests.has_recommendation:
        return requested, used, None, None
    return requested, used, recommended, requested - recommended


def _find_risks(inputs: WorkloadRowInputs, now_s: float) -> Iterator[tuple[int, str]]:
    """Yield `(severity, description)` pairs, the most severe first."""
    summary, containers = inputs.summary, list(inputs.summary.iter_containers())
    if inputs.last_oom_kill_s is not None and now_s - inputs.last_oom_kill_s < DAY_S:
        yield 6, f"OOM-killed {format_age(inputs.last_oom_kill_s, now_s)}"
    if summary.crash_looping_count:
        yield 5, f"{format_count(summary.crash_looping_count, 'pod')} in CrashLoopBackOff"
    if summary.unschedulable_count:
        yield 4, f"{format_count(summary.unschedulable_count, 'pod')} cannot be scheduled"
    for container in containers:
        usage, limit = inputs.usage.get(container.name), container.limits.memory_bytes
        # A peak above the limit comes from a replica that already has a higher limit, as during a rollout.
        if usage and limit and _MEMORY_LIMIT_WARNING_RATIO * limit <= usage.peak_memory_bytes <= limit:
            yield 3, f"container {container.name} uses {usage.peak_memory_bytes / limit:.0%} of its memory limit"
    for container in containers:
        if (recommendation := inputs.recommendations.get(container.name)) is None:
            continue
        for resource in RESOURCES:
            request = container.requests.get_amount(resource) or 0
            if request < _compute_min_request(recommendation, inputs.usage.get(container.name), resource):
                requested = (
                    f"{format_amount(resource, request) if request else 'no'} {RESOURCE_DISPLAY_NAMES[resource]}"
                )
                target = format_amount(resource, recommendation.target.get_amount(resource))
                yield 2, f"container {container.name} requests {requested} and needs {target}"
    yield from ((2, limit.description) for limit in inputs.policy_limits if limit.is_short)
    if summary.single_zone and inputs.is_multi_zone_cluster:
        yield 1, f"all {summary.scheduled_count} pods are in zone {summary.single_zone}"


def _compute_min_request(
    recommendation: ContainerRecommendation, usage: CurrentUsage | None, resource: ResourceName
) -> float:
    """Return the lower bound. That of an early estimate can be far below `usage`, which then takes its role."""
    lower_bound = recommendation.lower_bound.get_amount(resource) or 0
    if recommendation.can_scale_down or usage is None:
        return lower_bound
    used = usage.cpu_millicores if resource == "cpu" else usage.memory_bytes
    return max(lower_bound, min(used, recommendation.target.get_amount(resource) or 0))


# The label and the predicate for each value of the `only` query parameter.
ROW_FILTERS: dict[str, tuple[str, Callable[[WorkloadRow], bool]]] = {
    "all": ("All workloads", lambda row: True),
    "at-risk": ("At risk", lambda row: row.risk_severity > 0),
    "skewed": ("With a violation", lambda row: row.is_skewed),
    "oversized": ("Oversized", lambda row: (row.saving_cpu_millicores or 0) > 0 or (row.saving_memory_bytes or 0) > 0),
    "vpa": ("With an update mode", lambda row: bool(row.update_mode)),
    "no-vpa": ("Without an update mode", lambda row: not row.update_mode),
    "no-pods": ("Without pods", lambda row: not row.pod_count),
}
# The attribute for each value of the `sort` query parameter.
SORT_ATTRIBUTES = {
    sort_key: attribute
    for sort_key, attribute in zip(WorkloadRow.__struct_encode_fields__, WorkloadRow.__struct_fields__, strict=True)
    if attribute != "risks"
}


def select_rows(rows: Iterable[WorkloadRow], filter_name: str, sort_key: str) -> list[WorkloadRow]:
    """Return the `rows` that pass the filter, sorted.

    A `-` before `sort_key` sorts in descending order. Rows whose value is `None` come last in both orders.
    """
    matches = list(filter(ROW_FILTERS[filter_name][1], rows))
    matches.sort(key=attrgetter("namespace", "name", "kind"))
    get_value = attrgetter(SORT_ATTRIBUTES[sort_key.removeprefix("-")])
    rows_with_value = [row for row in matches if get_value(row) is not None]
    rows_with_value.sort(key=get_value, reverse=sort_key.startswith("-"))
    return rows_with_value + [row for row in matches if get_value(row) is None]


def format_csv_header() -> str:
    return format_safe_csv([WorkloadRow.__struct_encode_fields__])


def format_csv_rows(rows: Sequence[WorkloadRow]) -> str:
    return format_safe_csv(
        (" | ".join(cell) if isinstance(cell, tuple) else cell for cell in astuple(row)) for row in rows
    )
