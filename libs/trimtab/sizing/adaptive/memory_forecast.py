"""Sizes memory from a series' daily peaks, so that an idle hour never lowers the request.

The parameters were fitted as those of `cpu_forecast` were.
"""

from typing import NamedTuple

import numpy as np

from trimtab.sizing.adaptive import usage_history
from trimtab.sizing.adaptive.request_range import RequestRange
from trimtab.sizing.adaptive.usage_history import UNSET_TIME, SeriesState
from trimtab.sizing.table import FloatArray
from trimtab.units import MIB


class BoundRatios(NamedTuple):
    """The ratios of the bounds to the optimal request."""

    lower: float
    upper: float


_IN_PLACE_RATIOS, _EVICTION_RATIOS = BoundRatios(0.97, 1), BoundRatios(0.91, 1.35)

_WINDOW_DAYS = 14
_MARGIN, _DISCOUNT_PER_DAY = 0.112, 0.0125  # Relative to a peak that is no outlier.
_OUTLIER_RATIO, _OUTLIER_BYTES = 1.5, 128 * MIB  # An outlier exceeds this ratio of the median peak, plus these bytes.
_FLOOR_MARGIN = 0.03
_RECURRENCE_DAYS = 4  # A level that is reached on this many days of the window is expected again.
_UNCERTAINTY_MARGIN = 0.08  # Divided by the number of observed days.


def compute_memory_range(state: SeriesState, safety: float, *, is_in_place: bool) -> RequestRange:
    """Return the range around the highest peak, discounted by its age. Each series needs one day.

    Outliers count only through `_compute_floor`, so a single spike is not reserved for weeks.
    """
    days, levels = usage_history.unpack_days(np.sort(state["days"][:, usage_history.DAILY_MEMORY], axis=1)[:, ::-1])
    has_data = days != UNSET_TIME
    day_count, all_peaks = has_data.sum(axis=1), has_data * usage_history.decode_levels(levels)  # Newest first.
    peaks = all_peaks[:, :_WINDOW_DAYS]
    median = np.sort(peaks, axis=1)[np.arange(len(peaks)), -((np.minimum(day_count, _WINDOW_DAYS) + 1) // 2)]
    is_regular = peaks <= median[:, None] * _OUTLIER_RATIO + _OUTLIER_BYTES
    discounted_peak = (is_regular * peaks * (1 - _DISCOUNT_PER_DAY * np.arange(_WINDOW_DAYS))).max(axis=1)
    floor = _compute_floor(state, all_peaks)
    optimal = np.maximum(discounted_peak * (1 + _MARGIN * safety), floor * (1 + _FLOOR_MARGIN * safety))
    optimal *= 1 + _UNCERTAINTY_MARGIN / day_count
    ratios = _IN_PLACE_RATIOS if is_in_place else _EVICTION_RATIOS
    return RequestRange(np.maximum(optimal * ratios.lower, floor), optimal, optimal * ratios.upper)


def _compute_floor(state: SeriesState, peaks: FloatArray) -> FloatArray:
    """Return the highest of the `peaks` (newest first) that are current or recur. Shrinking below would oscillate."""
    # Both spans have an extra day, since today may not have had its peak yet.
    current_peak, last_week = peaks[:, :2].max(axis=1), peaks[:, :8]
    weekly_peak = np.minimum(last_week, peaks[:, 7:15]).max(axis=1)
    frequent_peak = np.minimum(np.sort(peaks[:, :_WINDOW_DAYS], axis=1)[:, -_RECURRENCE_DAYS], last_week.max(axis=1))
    # An eviction would repeat a start-up spike.
    startup_peak = usage_history.decode_levels(usage_history.unpack_days(state["start_up"])[1])
    return np.asarray(np.max([current_peak, weekly_peak, frequent_peak, startup_peak], axis=0))
