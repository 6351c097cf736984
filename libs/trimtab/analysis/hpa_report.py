"""Sizes the CPU requests in the rows of a sizing report whose workload has an HPA on CPU utilisation."""

import dataclasses
from itertools import groupby

from msgspec.structs import replace

from trimtab.analysis.sizing_report import SizingReportRow
from trimtab.api.hpa import HpaPlan, HpaScaling
from trimtab.api.objects import Container
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.hpa.description import describe_plan
from trimtab.autoscaling.hpa.workload import build_hpa_workload, compute_pod_overhead
from trimtab.cluster.savings import ResourcePrices
from trimtab.sizing.hpa.planner import DEFAULT_CORES_PER_GIB, compute_plan, has_enough_history

_MIN_SAVING = 0.02


def apply_hpa_plans(rows: list[SizingReportRow], prices: ResourcePrices | None) -> list[SizingReportRow]:
    """Return `rows`, which must be grouped by workload and have their final memory requests, with plans applied."""
    cores_per_gib = DEFAULT_CORES_PER_GIB
    if prices and prices.core_hour and prices.gib_hour:
        cores_per_gib = prices.gib_hour / prices.core_hour
    groups = (list(group) for _, group in groupby(rows, key=lambda row: row.workload))
    return [row for group in groups for row in _apply_plan(group, cores_per_gib)]


def _apply_plan(rows: list[SizingReportRow], cores_per_gib: float) -> list[SizingReportRow]:
    if (scaling := rows[0].config.hpa_scaling) is None:
        return rows
    result = _compute_workload_plan([row for row in rows if not row.is_removed], scaling, cores_per_gib)
    if isinstance(result, str):
        return [_prefix_reason(row, f"cpu is unchanged under its HPA, since {result}") for row in rows]
    return [row if row.is_removed else _update_row(row, result) for row in rows]


def _compute_workload_plan(rows: list[SizingReportRow], scaling: HpaScaling, cores_per_gib: float) -> HpaPlan | str:
    """Return the plan, or why there is none."""
    demands = {row.recommendation.container: row.demand for row in rows if row.demand}
    if len(demands) < len(rows) or not has_enough_history(list(demands.values())):
        return "its demand history covers less than 24 hours"
    if any(row.is_throttled for row in rows):
        return "throttling at a CPU limit hides its demand"
    if rows[0].config.hpa_name and any(
        row.config.are_limits_known and not row.config.requests.cpu_millicores for row in rows
    ):
        return "a container has no CPU request, without which the HPA does not scale on CPU"
    containers = [
        Container(
            row.recommendation.container,
            row.recommendation.target.replace_amount("cpu", row.config.requests.cpu_millicores or None),
            row.limits,
        )
        for row in rows
    ]
    workload = build_hpa_workload(scaling, containers, {}, lambda name: demands[name].pod_peak)
    if isinstance(workload, Refusal):
        return workload.reason
    return compute_plan(
        workload,
        [demands[name] for name in workload.containers],
        compute_pod_overhead(workload, containers, cores_per_gib),
        incumbent=workload.original_requests,
        min_saving=_MIN_SAVING,
    )


def _update_row(row: SizingReportRow, plan: HpaPlan) -> SizingReportRow:
    request = plan.requests[row.recommendation.container]
    row = dataclasses.replace(
        row,
        recommendation=row.recommendation.pin_cpu(request),
        upstream_target=row.upstream_target and row.upstream_target.replace_amount("cpu", request),
        hpa_plan=plan,
    )
    return _prefix_reason(row, "; ".join(["CPU is sized under its HPA", *describe_plan(plan)]))


def _prefix_reason(row: SizingReportRow, prefix: str) -> SizingReportRow:
    recommendation = replace(row.recommendation, reason=f"{prefix}; {row.recommendation.reason}")
    return dataclasses.replace(row, recommendation=recommendation)
