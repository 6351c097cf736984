"""Robusta KRR's simple strategy, as a baseline. It needs all samples of 14 days, so it is not an `Algorithm`."""

import numpy as np

from trimtab.analysis.backtest.timeline import BacktestTimeline
from trimtab.sizing.algorithm import CPU, MEMORY
from trimtab.sizing.table import FloatArray, IntArray
from trimtab.units import MIB

_WINDOW_HOURS = 14 * 24
_CPU_QUANTILE = 0.95
_MEMORY_MARGIN = 1.15
_MIN_REQUESTS = (10, 100 * MIB)


def compute_krr_requests(timeline: BacktestTimeline, interval_hours: int) -> IntArray:
    """Return requests as [series, scored hour, resource], recomputed every `interval_hours`.

    A request is the maximum over pods of the 95th percentile of CPU, or of peak memory plus 15%.
    """
    usage, hours = timeline.usage, np.array(timeline.scored_hours[::interval_hours])
    windows = timeline.hour_offsets[[np.maximum(hours - _WINDOW_HOURS, 0), hours]]
    requests = np.zeros((len(timeline.keys), len(hours), 2))
    indexes_by_instance = np.split(np.argsort(usage.instance, kind="stable"), np.bincount(usage.instance).cumsum()[:-1])
    for series, sample_indexes in zip(timeline.series, indexes_by_instance, strict=False):
        for resource, column, compute_request in (
            (CPU, usage.cpu_millicores, _compute_cpu_request),
            (MEMORY, usage.memory_bytes, _compute_memory_request),
        ):
            valid_indexes = sample_indexes[column[sample_indexes] >= 0]
            amounts, (window_starts, window_stops) = column[valid_indexes], np.searchsorted(valid_indexes, windows)
            nonempty_windows = np.flatnonzero(window_stops > window_starts)
            # After a pod is deleted its window is identical for days, so each distinct window is computed once.
            distinct_windows, inverse_indexes = np.unique(
                np.stack([window_starts[nonempty_windows], window_stops[nonempty_windows]], axis=1),
                axis=0,
                return_inverse=True,
            )
            instance_requests = np.array(
                [compute_request(amounts[start:stop]) for start, stop in distinct_windows.tolist()]
            )[inverse_indexes.ravel()]
            requests[series, nonempty_windows, resource] = np.maximum(
                requests[series, nonempty_windows, resource], instance_requests
            )
    return np.maximum(np.ceil(requests.round(6)), _MIN_REQUESTS).astype(np.int64).repeat(interval_hours, axis=1)


def _compute_cpu_request(amounts: FloatArray) -> float:
    """Return the quantile, interpolated as in Prometheus. `np.quantile` is equivalent, but five times slower."""
    rank = _CPU_QUANTILE * (len(amounts) - 1)
    lower_rank = int(rank)
    upper_values = np.partition(amounts, lower_rank)[lower_rank:]
    return float(
        upper_values[0] + (upper_values[1:].min() - upper_values[0]) * (rank - lower_rank)
        if len(upper_values) > 1
        else upper_values[0]
    )


def _compute_memory_request(amounts: FloatArray) -> float:
    return float(amounts.max()) * _MEMORY_MARGIN
