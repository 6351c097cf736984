"""Renders a sizing report as a table, JSON, CSV or Kustomize patches."""

from collections import Counter
from dataclasses import replace

import orjson

from trimtab.analysis.sizing_report import (
    SizingReportRow,
    compute_monthly_savings,
    compute_report_totals,
    parse_workload_name,
)
from trimtab.api.codec import get_serialized_fields
from trimtab.api.hpa import HpaPlan, HpaScaling
from trimtab.api.objects import RESOURCES, ResourceName, Resources, Workload
from trimtab.cluster.savings import ResourcePrices
from trimtab.formatting.safe_csv import format_safe_csv
from trimtab.formatting.text import render_table
from trimtab.units import format_rounded_memory

_TABLE_HEADER = ("WORKLOAD", "CONTAINER", "PODS", "CPU REQUEST", "RECOMMENDED", "MEMORY REQUEST", "RECOMMENDED")
_CSV_AMOUNT_COLUMNS = [
    f"{prefix}_{suffix}"
    for suffix in ("cpu_millicores", "memory_bytes")
    for prefix in ("current", "target", "lower", "upper", "peak")
]


def shorten_workload_names(rows: list[SizingReportRow]) -> list[SizingReportRow]:
    """Return `rows` sorted by workload, with each named `namespace/name` unless that is ambiguous."""
    short_names = {row.workload: str(parse_workload_name(row.workload)) for row in rows}
    name_counts = Counter(short_names.values())
    renamed_rows = [
        replace(row, workload=short_name) if name_counts[short_name := short_names[row.workload]] == 1 else row
        for row in rows
    ]
    return sorted(renamed_rows, key=lambda row: row.workload)


def format_table(rows: list[SizingReportRow], prices: ResourcePrices | None) -> str:
    def build_cells(
        labels: list[str], amount_pairs: list[tuple[int | None, int]], savings: float | None, reason: str
    ) -> list[str]:
        amounts = [
            _format_amount(resource, amount)
            for resource, pair in zip(RESOURCES, amount_pairs, strict=True)
            for amount in pair
        ]
        return [*labels, *amounts, *(["-" if savings is None else f"{savings:,.2f}"] if prices else []), reason]

    header = [*_TABLE_HEADER, *(["SAVED/MONTH"] if prices else []), "REASON"]
    table = [header]
    for row in rows:
        labels = [row.workload, row.recommendation.container, str(row.replica_count)]
        pairs = [(row.get_current_request(resource), row.get_recommended_request(resource)) for resource in RESOURCES]
        table.append(build_cells(labels, pairs, _sum_monthly_savings([row], prices), row.recommendation.reason))
    is_partial = any(len({row.get_current_request(resource) is None for row in rows}) > 1 for resource in RESOURCES)
    note = "over all pods" + (" whose current request is known" if is_partial else "")
    totals = [compute_report_totals(rows, resource) for resource in RESOURCES]
    table.append(build_cells(["TOTAL", "", ""], totals, _sum_monthly_savings(rows, prices), note))
    return render_table(table, right_aligned=range(2, len(header) - 1))


def format_json(rows: list[SizingReportRow], prices: ResourcePrices | None) -> str:
    recommendations: dict[str, dict[str, object]] = {}
    details: dict[str, dict[str, object]] = {}
    for row in rows:
        recommendation = row.recommendation
        recommendations.setdefault(row.workload, {})[recommendation.container] = {
            "target": row.upstream_target or recommendation.target,
            "lowerBound": recommendation.lower_bound,
            "upperBound": recommendation.upper_bound,
        }
        details.setdefault(row.workload, {})[recommendation.container] = {
            "replicas": row.replica_count,
            "mean_replicas": row.mean_replica_count,
            "current": row.config.requests,
            "current_limits": row.config.limits,
            "limits": row.limits,
            "throttled": row.is_throttled,
            "peak": recommendation.peak_usage,
            "confidence": recommendation.confidence,
            "enough_data": recommendation.can_scale_down,
            "reason": recommendation.reason,
            "monthly_savings": _sum_monthly_savings([row], prices),
            "hpa": row.hpa_plan and _build_hpa_details(row.hpa_plan),
        }
    current, recommended = zip(*(compute_report_totals(rows, resource) for resource in RESOURCES), strict=True)
    totals = {
        "current": Resources(*current),
        "target": Resources(*recommended),
        "monthly_savings": _sum_monthly_savings(rows, prices),
    }
    document = {"recommendations": recommendations, "details": details, "totals": totals}
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps(document, default=get_serialized_fields, option=options).decode()


def _build_hpa_details(plan: HpaPlan) -> dict[str, object]:
    def build_scaling_fields(scaling: HpaScaling) -> dict[str, object]:
        return {
            "min_replicas": scaling.min_replicas,
            "max_replicas": scaling.max_replicas,
            "cpu_target_percent": scaling.get_target_percent(""),
        }

    alternative = plan.alternative
    return build_scaling_fields(plan.scaling) | {
        "peak_demand_millicores": plan.peak_millicores,
        "mean_replicas": {"current": plan.original_mean_replicas, "target": plan.mean_replicas},
        "capacity_at_max_replicas_millicores": {
            "current": plan.original_capacity_millicores,
            "target": plan.capacity_millicores,
        },
        "limited_by": plan.limited_by or None,
        "alternative": alternative
        and build_scaling_fields(alternative.scaling)
        | {"cpu_requests_millicores": alternative.requests, "saving_percent": alternative.saving_percent},
    }


def format_csv(rows: list[SizingReportRow], prices: ResourcePrices | None) -> str:
    table: list[list[object]] = [
        ["workload", "container", "replicas", *_CSV_AMOUNT_COLUMNS, "monthly_savings", "confidence", "reason"]
    ]
    for row in rows:
        recommendation = row.recommendation
        bounds = recommendation.lower_bound, recommendation.upper_bound
        sizes = row.config.requests, recommendation.target, *bounds, recommendation.peak_usage
        amounts = [size.get_amount(resource) for resource in RESOURCES for size in sizes]
        details = _sum_monthly_savings([row], prices), recommendation.confidence, recommendation.reason
        table.append([row.workload, recommendation.container, row.replica_count, *amounts, *details])
    return format_safe_csv(table)


def format_patches(rows: list[SizingReportRow], namespace: str, manifests: list[Workload]) -> tuple[str, list[str]]:
    """Return the patches as YAML, and notes for standard error."""
    from trimtab.analysis.kustomize_patches import build_kustomize_patches
    from trimtab.analysis.patch_targets import select_rows_by_manifests, select_rows_by_usage

    selected_rows, omissions = (
        select_rows_by_manifests(rows, manifests, namespace) if manifests else select_rows_by_usage(rows)
    )
    patches, patch_omissions = build_kustomize_patches(selected_rows, namespace)
    has_container_names = all(row.config.has_name for row in rows)
    notes = [] if has_container_names else ["the file names no containers, so each takes its workload's name"]
    if "\n## " in patches:
        notes.append("a change to an HPA would save more; see the commented patches at the end")
    return patches, notes + [f"no patch for {omission}" for omission in omissions + patch_omissions]


def _sum_monthly_savings(rows: list[SizingReportRow], prices: ResourcePrices | None) -> float | None:
    """Return `None` if there are no `prices`, or none of `rows` has a known request."""
    if prices is None or all(row.config.requests == Resources() for row in rows):
        return None
    return round(sum(compute_monthly_savings(row, prices) for row in rows), 2)


def _format_amount(resource: ResourceName, amount: int | None) -> str:
    if amount is None:
        return "-"
    return f"{amount}m" if resource == "cpu" else format_rounded_memory(amount)
