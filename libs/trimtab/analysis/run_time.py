"""Finds the workloads in a usage file that run only part of the time, such as CronJobs."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from trimtab.analysis.sizing_report import SizingReportRow, parse_workload_name
from trimtab.cluster.savings import compute_mean_pod_count
from trimtab.sizing.table import FloatArray, IntArray
from trimtab.sizing.usage import UsageColumns

_BATCH_KINDS = ("CronJob", "Job")
_MIN_GAP_STEPS = 3  # A longer interval between two samples separates two runs.
_MIN_RUN_COUNT = 3  # Without a kind, fewer runs may be an outage of the monitoring.
_MAX_ACTIVE_RATIO = 0.5


def set_mean_replica_count(row: SizingReportRow, mean_count: float) -> SizingReportRow:
    reason = f"{row.recommendation.reason}; totals count {mean_count:.2g} pods, the mean over time"
    return dataclasses.replace(
        row, recommendation=replace(row.recommendation, reason=reason), mean_replica_count=mean_count
    )


def apply_run_times(rows: list[SizingReportRow], usage: UsageColumns) -> list[SizingReportRow]:
    """Set `mean_replica_count` in the `rows` of Jobs, and of containers that are mostly idle between runs."""
    series_indexes: dict[tuple[str, str], int] = {}
    indexes = [series_indexes.setdefault(key[::2], len(series_indexes)) for key in usage.keys]
    series = np.array(indexes, np.min_scalar_type(len(series_indexes)))[usage.instance]
    order = np.argsort(series, kind="stable")
    bounds = np.concatenate(([0], np.cumsum(np.bincount(series, minlength=len(series_indexes)))))
    weighted_rows = []
    for row in rows:
        mean_count = None
        if (index := series_indexes.get((row.workload, row.recommendation.container))) is not None:
            samples = order[bounds[index] : bounds[index + 1]]
            is_batch = parse_workload_name(row.workload).kind in _BATCH_KINDS
            history_s = float(usage.time_s[-1] - usage.time_s[0])
            mean_count = _compute_mean_count(usage.time_s[samples], usage.instance[samples], history_s, is_batch)
        weighted_rows.append(row if mean_count is None else set_mean_replica_count(row, mean_count))
    return weighted_rows


def _compute_mean_count(times_s: FloatArray, instances: IntArray, history_s: float, is_batch: bool) -> float | None:
    """Return the mean pod count of one series, or `None` if it runs continuously or has no sampling interval."""
    gaps_s = np.diff(times_s)
    if not gaps_s.any() or (not is_batch and gaps_s.max() <= _MIN_GAP_STEPS * gaps_s[gaps_s > 0].min()):
        return None  # The usual case, which needs no sorting.
    order = np.argsort(instances, kind="stable")
    intervals_s = np.diff(times_s[order])[np.diff(instances[order]) == 0]
    if not (intervals_s := intervals_s[intervals_s > 0]).size:
        return None
    step_s = float(np.median(intervals_s))
    is_gap = gaps_s > _MIN_GAP_STEPS * step_s
    run_starts_s = np.concatenate((times_s[:1], times_s[1:][is_gap]))
    is_intermittent = len(run_starts_s) >= _MIN_RUN_COUNT and gaps_s[~is_gap].sum() < _MAX_ACTIVE_RATIO * gaps_s.sum()
    if not (is_batch or is_intermittent):
        return None
    if len(run_starts_s) > 1:  # Each run stands for one period of the schedule.
        history_s = float(np.diff(run_starts_s).mean()) * len(run_starts_s)
    run_time_s = step_s * (len(intervals_s) + len(np.unique(instances)))
    # Several runs show their period, however short the file is.
    return run_time_s / history_s if is_intermittent else compute_mean_pod_count(run_time_s, history_s)
