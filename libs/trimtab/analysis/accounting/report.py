"""Sums the daily totals of a period into a `SavingsReport`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

import numpy as np

from trimtab.analysis.accounting.day_accumulator import CLUSTER_ROW, MAX_ROWS, decode_rows
from trimtab.analysis.accounting.report_schema import (
    PendingChange,
    ReportDay,
    ReportForecast,
    ReportNodes,
    ReportQuery,
    ReportTotals,
    ResourceForecast,
    SavingsReport,
)
from trimtab.api.objects import RESOURCES, WorkloadId
from trimtab.api.records import DailyTotals
from trimtab.api.totals import RETENTION_DAYS
from trimtab.api.totals import TotalsColumn as Column
from trimtab.autoscaling.accounting import WorkloadRequests, sum_amounts
from trimtab.cluster.savings import ResourcePrices
from trimtab.errors import InvalidInputError
from trimtab.sizing.table import FloatArray
from trimtab.units import DAY_S, HOUR_S, MIB, parse_duration_s

_MAX_PRICE = 1e12


def validate_query(query: ReportQuery, *, flag_prefix: str = "") -> float:
    """Return `query.since` in seconds. Raise `InvalidInputError`, naming the parameter or flag, if one is invalid."""
    for name, price in (("cpu_price", query.cpu_price), ("memory_price", query.memory_price)):
        if price is not None and not 0 <= price <= _MAX_PRICE:
            label = flag_prefix + name.replace("_", "-") if flag_prefix else name
            raise InvalidInputError(f"{label} must be between 0 and {_MAX_PRICE:g}, not {price}")
    message = f"{flag_prefix}since must be a positive duration such as 30d or 12h, not {query.since!r}"
    try:
        since_s = parse_duration_s(query.since)
    except InvalidInputError as error:
        raise InvalidInputError(message) from error
    if not 0 < since_s < math.inf:
        raise InvalidInputError(message)
    return since_s


def build_savings_report(
    daily_totals: Iterable[DailyTotals],
    requests: Mapping[WorkloadId, WorkloadRequests],
    query: ReportQuery,
    *,
    cluster: str,
    now_s: float,
    stale_reason: str | None = None,
) -> SavingsReport:
    """Return the report on the UTC days that overlap the last `query.since`."""
    first_day = int(max(now_s - min(validate_query(query), RETENTION_DAYS * DAY_S), 0) // DAY_S)
    has_prices = query.cpu_price is not None or query.memory_price is not None
    prices = ResourcePrices(query.cpu_price or 0, query.memory_price or 0) if has_prices else None
    by_namespace, by_group = _AmountsByName(), _AmountsByName()
    cluster_amounts, days, measured_s, ungrouped_day_count = np.zeros(len(Column)), [], 0.0, 0
    for totals in sorted((totals for totals in daily_totals if totals.day >= first_day), key=lambda totals: totals.day):
        rows, matrix = decode_rows(totals)
        namespaces = np.array(rows.namespaces, object)
        is_cluster = namespaces == CLUSTER_ROW.namespace
        indexes = np.flatnonzero(namespaces == query.namespace if query.namespace else ~is_cluster)
        by_namespace.add_rows(namespaces[indexes], matrix[indexes])
        if query.group_by:
            by_group.add_rows((rows.labels[index].get(query.group_by, "") for index in indexes), matrix[indexes])
            ungrouped_day_count += query.group_by in rows.dropped_labels
        day_amounts = matrix[is_cluster].sum(axis=0)
        cluster_amounts += day_amounts
        measured_s += totals.covered_s
        days.append(
            ReportDay(
                f"{datetime.fromtimestamp(totals.day * DAY_S, UTC):%Y-%m-%d}",
                round(totals.covered_s / HOUR_S, 4),
                round(float(day_amounts[Column.NODE_S]) / (totals.covered_s or math.inf), 1),
                _build_totals(matrix[indexes].sum(axis=0), totals.covered_s, prices),
            )
        )
    selected_requests = {key: value for key, value in requests.items() if query.namespace in ("", key.namespace)}
    notes = []
    if not days:
        notes.append("no totals have been recorded in this period; the evictor records them")
    elif query.namespace and not by_namespace.indexes:
        notes.append(f"namespace {query.namespace} had no pod in this period")
    # A namespace whose pods are newer than the latest record is listed too.
    new_namespaces = {workload.namespace for workload in selected_requests}
    by_namespace.add_rows(new_namespaces, np.zeros((len(new_namespaces), len(Column))))
    if ungrouped_day_count:
        notes.append(
            f"on {ungrouped_day_count} of {len(days)} days the label {query.group_by} was not kept, since it would "
            f"have made over {MAX_ROWS:,} rows; those days count as unlabelled"
        )
    elif list(by_group.indexes) == [""]:
        notes.append(f"no workload or namespace had the label {query.group_by} in this period")
    total_amounts = by_namespace.matrix.sum(axis=0)
    return SavingsReport(
        cluster=cluster,
        query=query,
        start_s=first_day * DAY_S,
        now_s=now_s,
        stale_reason=stale_reason,
        measured_hours=round(measured_s / HOUR_S, 4),
        totals=_build_totals(total_amounts, measured_s, prices),
        nodes=_build_nodes(total_amounts, cluster_amounts, measured_s),
        namespaces=by_namespace.build_totals(measured_s, prices),
        groups=by_group.build_totals(measured_s, prices),
        days=days,
        forecast=build_forecast(selected_requests),
        notes=notes,
    )


def build_forecast(requests: Mapping[WorkloadId, WorkloadRequests]) -> ReportForecast:
    """Sum `requests`, and what each kind of blocker holds back, that of the most workloads first."""
    sums = [
        sum_amounts(getattr(workload_requests, name) for workload_requests in requests.values())
        for name in ResourceForecast.__struct_fields__
    ]
    blocked: dict[str, list[tuple[int, int, WorkloadId, str]]] = defaultdict(list)
    for workload, workload_requests in requests.items():
        if blocker := workload_requests.blocker:
            planned, possible = workload_requests.planned, workload_requests.possible
            amounts = planned.cpu_millicores - possible.cpu_millicores, planned.memory_bytes - possible.memory_bytes
            blocked[blocker.code].append((*amounts, workload, blocker.reason))
    blockers = [
        PendingChange(
            code,
            len(entries),
            sum(entry[0] for entry in entries),
            sum(entry[1] for entry in entries),
            *map(str, max(entries)[2:]),
        )
        for code, entries in sorted(blocked.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    cpu, memory = (ResourceForecast(*(total.get_amount(resource) for total in sums)) for resource in RESOURCES)
    return ReportForecast(cpu, memory, blockers)


class _AmountsByName:
    def __init__(self) -> None:
        self.indexes: dict[str, int] = {}
        self.matrix = np.zeros((0, len(Column)))

    def add_rows(self, names: Iterable[str], rows: FloatArray) -> None:
        indexes = np.array([self.indexes.setdefault(name, len(self.indexes)) for name in names], np.int64)
        self.matrix = np.pad(self.matrix, ((0, len(self.indexes) - len(self.matrix)), (0, 0)))
        np.add.at(self.matrix, indexes, rows)

    def build_totals(self, measured_s: float, prices: ResourcePrices | None) -> dict[str, ReportTotals]:
        return {
            name: _build_totals(self.matrix[index], measured_s, prices) for name, index in sorted(self.indexes.items())
        }


def _compute_saved_amounts(amounts: FloatArray) -> tuple[float, float]:
    """Return millicore-seconds and MiB-seconds."""
    return (
        float(amounts[Column.ORIGINAL_MILLICORE_S] - amounts[Column.ACTUAL_MILLICORE_S]),
        float(amounts[Column.ORIGINAL_MIB_S] - amounts[Column.ACTUAL_MIB_S]),
    )


def _build_totals(amounts: FloatArray, measured_s: float, prices: ResourcePrices | None) -> ReportTotals:
    values, means = amounts.tolist(), (amounts / (measured_s or math.inf)).tolist()
    saved_millicore_s, saved_mib_s = _compute_saved_amounts(amounts)
    core_hours, gib_hours = saved_millicore_s / 1000 / HOUR_S, saved_mib_s / 1024 / HOUR_S
    return ReportTotals(
        original_cpu_millicores=round(means[Column.ORIGINAL_MILLICORE_S]),
        actual_cpu_millicores=round(means[Column.ACTUAL_MILLICORE_S]),
        original_memory_bytes=round(means[Column.ORIGINAL_MIB_S]) * MIB,
        actual_memory_bytes=round(means[Column.ACTUAL_MIB_S]) * MIB,
        saved_core_hours=round(core_hours, 4),
        saved_gib_hours=round(gib_hours, 4),
        saved_cost=round(prices.compute_cost(core_hours, gib_hours), 4) if prices else None,
        evictions=round(values[Column.EVICTIONS]),
        resizes=round(values[Column.RESIZES]),
        rollbacks=round(values[Column.ROLLBACKS]),
        oom_kills_before=round(values[Column.OOM_KILLS_BEFORE]),
        oom_kills_after=round(values[Column.OOM_KILLS_AFTER]),
        pod_hours_before=round(values[Column.UNSIZED_POD_S] / HOUR_S, 4),
        pod_hours_after=round(values[Column.SIZED_POD_S] / HOUR_S, 4),
    )


def _build_nodes(amounts: FloatArray, cluster_amounts: FloatArray, measured_s: float) -> ReportNodes:
    allocatable = cluster_amounts[[Column.ALLOCATABLE_MILLICORE_S, Column.ALLOCATABLE_MIB_S]].tolist()
    saved_fractions = (
        saved / (total or math.inf) for saved, total in zip(_compute_saved_amounts(amounts), allocatable, strict=True)
    )
    mean_node_count = float(cluster_amounts[Column.NODE_S]) / (measured_s or math.inf)
    return ReportNodes(round(cluster_amounts[Column.NODES_FREED]), round(min(saved_fractions) * mean_node_count, 2))
