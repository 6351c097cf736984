"""Current and recommended requests, for users who apply recommendations manually."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.hpa import HpaPlan
from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, ResourceName, Resources, WorkloadId
from trimtab.autoscaling.policy import check_unnamed_hpa
from trimtab.cluster.savings import ResourcePrices
from trimtab.sizing.hpa.demand import ContainerDemand
from trimtab.sizing.model import SeriesKey, SizingModel
from trimtab.sizing.recommendations import build_container_recommendations
from trimtab.sizing.usage import ContainerConfig

_MAX_SAMPLE_LAG_S = 900


@dataclass(frozen=True)
class SizingReportRow:
    """One container of one workload."""

    workload: str
    replica_count: int
    config: ContainerConfig
    recommendation: ContainerRecommendation
    upstream_target: Resources | None = None  # Under `vpa`, the target before `can_scale_down` applies.
    is_throttled: bool = False
    limits: Resources = UNSET_RESOURCES  # The recommended limits; `apply_limit_rules` sets them.
    mean_replica_count: float | None = None  # Over the history, for pods that run to completion.
    is_removed: bool = False  # The workload has later samples, of other containers only.
    demand: ContainerDemand | None = None  # Only under an HPA on CPU utilisation.
    hpa_plan: HpaPlan | None = None  # `apply_hpa_plans` sets it.
    init_requests: Resources = UNSET_RESOURCES  # The largest among the init containers of the workload.
    # Its share of an init container's request, where that exceeds the pod's current or recommended one.
    init_shares: tuple[Resources, Resources] = (UNSET_RESOURCES, UNSET_RESOURCES)

    def get_mean_replica_counts(self) -> tuple[float, float]:
        """Return the replica counts that the totals use with the current and with the recommended requests."""
        count = self.replica_count if self.mean_replica_count is None else self.mean_replica_count
        plan = self.hpa_plan
        return (plan.original_mean_replicas or count, plan.mean_replicas) if plan else (count, count)

    def get_counted_requests(self, resource: ResourceName) -> tuple[int, int]:
        """Return what the container adds to its pod's current and recommended request."""
        current_share, recommended_share = (share.get_amount(resource) for share in self.init_shares)
        return (
            current_share or self.get_current_request(resource) or 0,
            recommended_share or self.get_recommended_request(resource),
        )

    def get_current_request(self, resource: ResourceName) -> int | None:
        return self.config.requests.get_amount(resource)

    def get_recommended_request(self, resource: ResourceName) -> int:
        return self.recommendation.target.get_amount(resource) or 0


def parse_workload_name(name: str, namespace: str = "") -> WorkloadId:
    """Parse `name`, `namespace/name` or `namespace/Kind/name`. The defaults are `namespace` and Deployment."""
    *prefixes, workload_name = name.split("/", 2)
    return WorkloadId(
        prefixes[0] if prefixes else namespace, prefixes[1] if len(prefixes) > 1 else "Deployment", workload_name
    )


def get_container_name(row: SizingReportRow) -> str:
    """Return the name of the container in a manifest. One with an unknown name takes its workload's."""
    return row.recommendation.container if row.config.has_name else parse_workload_name(row.workload).name


def build_sizing_report(
    model: SizingModel,
    configs: Mapping[SeriesKey, ContainerConfig],
    now_s: float,
    throttled_keys: Collection[SeriesKey] = (),
) -> list[SizingReportRow]:
    """Return one row per series of `model`, sorted by workload and container, except for init containers."""
    keys = sorted(key for key in model.series.index_by_key if configs.get(key, ContainerConfig()).role != "init")
    series_indexes = model.get_or_add_series(keys)
    replica_counts = Counter(model.get_series_indexes(model.find_recent_instances(series_indexes)).tolist())
    rows, init_requests = [], _find_init_requests(configs)
    for key, series_index, recommendation in zip(
        keys, series_indexes.tolist(), build_container_recommendations(model, series_indexes, now_s), strict=True
    ):
        config = configs.get(key, ContainerConfig())
        is_throttled = key in throttled_keys or recommendation.throttled_millicores is not None
        if is_throttled:
            recommendation = _prevent_cpu_decrease(recommendation, config, "throttling at its limit hides its demand")
        elif not config.has_cpu_samples:
            recommendation = _prevent_cpu_decrease(recommendation, config, "no pod ran long enough to measure it")
        upstream_target = (
            _apply_scale_down_rules(replace(recommendation, can_scale_down=True), config).target
            if model.default_algorithm == "vpa"
            else None
        )
        rows.append(
            SizingReportRow(
                key[0],
                replica_counts[series_index] or 1,
                config,
                _apply_scale_down_rules(recommendation, config),
                upstream_target,
                is_throttled,
                demand=_get_demand(model, key) if config.hpa_scaling else None,
                init_requests=init_requests.get(key[0], UNSET_RESOURCES),
            )
        )
    return rows


def _find_init_requests(configs: Mapping[SeriesKey, ContainerConfig]) -> dict[str, Resources]:
    requests: dict[str, Resources] = {}
    for (workload, _), config in configs.items():
        if config.role == "init":
            sizes = config.requests, requests.get(workload, UNSET_RESOURCES)
            requests[workload] = Resources(*(max(size.get_amount(name) or 0 for size in sizes) for name in RESOURCES))
    return requests


def apply_init_shares(rows: list[SizingReportRow]) -> list[SizingReportRow]:
    """Set `init_shares` in `rows`, which must be grouped by workload and have their final requests."""
    groups = (list(group) for _, group in groupby(rows, key=lambda row: row.workload))
    return [_set_init_shares(row, group) for group in groups for row in group]


def _set_init_shares(row: SizingReportRow, pod_rows: list[SizingReportRow]) -> SizingReportRow:
    """A pod requests the larger of its containers' sum and its init container's request."""
    if row.init_requests == UNSET_RESOURCES:
        return row
    current = recommended = UNSET_RESOURCES
    for resource in RESOURCES:
        init_amount = row.init_requests.get_amount(resource) or 0
        current_sum = sum(other.get_current_request(resource) or 0 for other in pod_rows)
        weight = (row.get_current_request(resource) or 0) / current_sum if current_sum else 1 / len(pod_rows)
        if init_amount > current_sum:
            current = current.replace_amount(resource, round(weight * init_amount))
        if init_amount > sum(other.get_recommended_request(resource) for other in pod_rows):
            recommended = recommended.replace_amount(resource, round(weight * init_amount))
    return dataclasses.replace(row, init_shares=(current, recommended))


def _get_demand(model: SizingModel, key: SeriesKey) -> ContainerDemand | None:
    """Return the demand of `key` up to the latest sample of its workload, so that its containers are aligned."""
    series_by_container = model.workloads[key[0]]
    latest_bucket = max(map(model.demand.get_latest_bucket, series_by_container.values()))
    return model.demand.get_demand(series_by_container[key[1]], latest_bucket + 1)


def mark_removed_containers(rows: list[SizingReportRow], model: SizingModel) -> list[SizingReportRow]:
    """Set `is_removed` from the sample times in `model`, for a source that does not list a pod's containers."""
    last_s = model.series_metadata["last_s"]

    def is_removed(row: SizingReportRow) -> bool:
        series_indexes = model.workloads[row.workload]
        lag_s = last_s[list(series_indexes.values())].max() - last_s[series_indexes[row.recommendation.container]]
        return bool(lag_s > _MAX_SAMPLE_LAG_S)

    return [dataclasses.replace(row, is_removed=is_removed(row)) for row in rows]


def compute_report_totals(rows: list[SizingReportRow], resource: ResourceName) -> tuple[int | None, int]:
    """Return the current and the recommended request for `resource`, summed over all replicas.

    Rows whose current request is unknown are excluded. If it is unknown in all rows, return `None` and the recommended
    total of all rows. Pods that run to completion count for the time that they ran, and those under an HPA by their
    simulated mean count.
    """
    known_rows = [row for row in rows if row.get_current_request(resource) is not None]
    current, recommended = (
        sum(
            round(row.get_mean_replica_counts()[index] * row.get_counted_requests(resource)[index])
            for row in known_rows or rows
        )
        for index in (0, 1)
    )
    return (current if known_rows else None), recommended


def compute_monthly_savings(row: SizingReportRow, prices: ResourcePrices) -> float:
    """Return the price of what all replicas of `row` would free. A resource with an unknown request saves nothing."""
    totals = (compute_report_totals([row], resource) for resource in RESOURCES)
    return prices.compute_monthly_cost(
        *(0 if current is None else current - recommended for current, recommended in totals)
    )


def _prevent_cpu_decrease(
    recommendation: ContainerRecommendation, config: ContainerConfig, cause: str
) -> ContainerRecommendation:
    request = max(config.requests.cpu_millicores or 0, recommendation.target.cpu_millicores or 0)
    reason = f"CPU is not lowered, since {cause}; {recommendation.reason}"
    return replace(recommendation, target=recommendation.target.replace_amount("cpu", request), reason=reason)


def _apply_scale_down_rules(
    recommendation: ContainerRecommendation, config: ContainerConfig
) -> ContainerRecommendation:
    """Keep the current request of a resource that an HPA scales on, and lower no request on too little data."""
    target = recommendation.target
    reason = recommendation.reason
    for resource in RESOURCES:
        current = config.requests.get_amount(resource)
        if refusal := check_unnamed_hpa(config.hpa_resources, resource):
            target = target.replace_amount(resource, current or target.get_amount(resource))
            if resource != "cpu" or config.hpa_scaling is None:  # Otherwise `apply_hpa_plans` gives the reason.
                reason = f"{resource} is unchanged, since {refusal.reason}; {reason}"
        elif not recommendation.can_scale_down:
            target = target.replace_amount(resource, max(current or 0, target.get_amount(resource) or 0))
    return replace(recommendation, target=target, reason=reason)
