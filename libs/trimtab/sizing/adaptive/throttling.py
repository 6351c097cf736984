"""Records CPU throttling. Usage at the limit is censored: it is only a lower bound of demand.

A throttling episode stays active until demand has been measured under a higher limit, which
`trimtab.autoscaling.cpu_limit_probe` selects.
"""

import numpy as np

from trimtab.sizing.adaptive import usage_history
from trimtab.sizing.adaptive.usage_history import SeriesState
from trimtab.sizing.table import Column, FloatArray, IntArray

_NEW_LIMIT_RATIO = 1.15  # Usage this many times a throttled level must have had a different limit.
_MEASURED_EXPIRY_HOURS = 24 + 2  # After higher usage has been observed, one daily cycle is enough to measure demand.
_UNMEASURED_EXPIRY_HOURS = 7 * 24 + 2  # Without higher usage, the load may be weekly.

COLUMNS = {
    "throttled": Column(np.float32, 0, (2,)),  # The first and the latest throttled usage of an episode.
    "throttled_hour": Column(np.int32),
}


def record_throttling(state: SeriesState, buckets: IntArray, min_bucket_count: IntArray) -> None:
    """Start or extend an episode for each series with at least `min_bucket_count` throttled `buckets`."""
    is_throttled = usage_history.is_throttled(buckets)
    if not len(indexes := np.flatnonzero(is_throttled.sum(axis=1) >= min_bucket_count)):
        return
    # The limit can change within an hour, so the throttled buckets may have different levels.
    levels = np.sort(usage_history.compute_bucket_means(buckets[indexes] * is_throttled[indexes]), axis=1)
    level = levels[np.arange(len(indexes)), is_throttled[indexes].sum(axis=1) - min_bucket_count[indexes]]
    first_level, latest_level = get_active_levels(state)[indexes].T
    latest_level = np.where(level > latest_level * _NEW_LIMIT_RATIO, level, latest_level)
    state["throttled"][indexes] = np.stack([np.where(first_level > 0, first_level, levels[:, 0]), latest_level], axis=1)
    state["throttled_hour"][indexes] = state["open_hour"][indexes]


def get_active_levels(state: SeriesState) -> FloatArray:
    """Return [series, 2]: the first and the latest level of an unexpired episode, or zeros."""
    levels = state["throttled"].astype(np.float64)
    if len(indexes := np.flatnonzero(levels[:, 0])):
        is_demand_measured = (
            usage_history.compute_peaks(state["days"][indexes])[:, usage_history.DAILY_CPU]
            > levels[indexes, 1] * _NEW_LIMIT_RATIO
        )
        elapsed_hours = state["open_hour"][indexes] - state["throttled_hour"][indexes]
        levels[
            indexes[elapsed_hours > np.where(is_demand_measured, _MEASURED_EXPIRY_HOURS, _UNMEASURED_EXPIRY_HOURS)]
        ] = 0
    return levels
