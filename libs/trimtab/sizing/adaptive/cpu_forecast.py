"""Weights a series' stored hours into a distribution of CPU usage, and selects its quantile of minimum cost.

The parameters were fitted to three public traces. docs/sizing.md describes how, and `trimtab backtest` measures their
effect.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.sizing.adaptive import usage_history
from trimtab.sizing.adaptive.request_range import RequestRange
from trimtab.sizing.adaptive.usage_history import HISTORY_HOURS, LOG_LEVEL_STEP, SeriesState
from trimtab.sizing.table import FloatArray

Float32Array = NDArray[np.float32]


class CpuParameters(NamedTuple):
    shortfall_cost: float  # The cost of a shortfall with probability 1, as a multiple of the 99th percentile.
    margin: float  # Relative to the selected quantile.
    lower_margin: float  # Of the lower bound, relative to the 92nd percentile.
    upper_ratio: float = 1  # The upper bound is this ratio of the optimal request, plus `upper_millicores`.
    upper_millicores: float = 0


_IN_PLACE_PARAMETERS = CpuParameters(shortfall_cost=14, margin=0.02, lower_margin=0.03)
_EVICTION_PARAMETERS = CpuParameters(
    shortfall_cost=7.25, margin=0.022, lower_margin=0.025, upper_ratio=1.2, upper_millicores=40
)

# The candidate requests are the quantiles that usage exceeds with these probabilities.
_SHORTFALL_PROBABILITIES = np.geomspace(0.2, 0.003, 10)
_LOWER_BOUND_INDEX, _COST_SCALE_INDEX = 2, 7  # The 92nd and the 99th percentile.

_HALF_LIFE_HOURS = 36
_SAME_HOUR_WEIGHT = 18  # An hour at the same time of day has 1 + this times the weight.
_UNIFORM_WEIGHT = 0.006  # The mixture weight of the uniform distribution over the history.
_MIN_VOLATILITY = 0.02
_WEIGHT_BITS = 32


def compute_cpu_range(state: SeriesState, safety: float, *, is_in_place: bool) -> RequestRange:
    """Return the range for the next hour if `is_in_place`, and otherwise for the next days. Each series needs one hour.

    The cost of a candidate is its size plus its shortfall probability times a price. So steady usage gets a high
    quantile, which adds little, and a burst is covered only if it is frequent enough for its height.
    """
    parameters = _IN_PLACE_PARAMETERS if is_in_place else _EVICTION_PARAMETERS
    ages = usage_history.compute_hour_ages(state["laps"], state["open_hour"] + 1)
    weights = _compute_next_hour_weights(state["ranked"][:, 0], ages) if is_in_place else _compute_recency_weights(ages)
    quantiles = _compute_quantiles(state["ranked"], weights)
    shortfall_cost = parameters.shortfall_cost * safety * quantiles[:, _COST_SCALE_INDEX, None]
    cheapest_index = (quantiles + shortfall_cost * _SHORTFALL_PROBABILITIES).argmin(axis=1)
    cheapest = quantiles[np.arange(len(quantiles)), cheapest_index]
    optimal = cheapest * (1 + parameters.margin * safety)
    lower = np.minimum(quantiles[:, _LOWER_BOUND_INDEX] * (1 + parameters.lower_margin * safety), cheapest)
    return RequestRange(lower, optimal, optimal * parameters.upper_ratio + parameters.upper_millicores)


def compute_weekly_cpu_peak(state: SeriesState) -> FloatArray:
    """Return the highest hourly median that was reached at the same hour of both of the last two weeks, or 0."""
    ages = usage_history.compute_hour_ages(state["laps"], state["open_hour"] + 1)
    levels = state["ranked"][:, -1] * ((ages > 0) & (ages <= HISTORY_HOURS))
    return usage_history.decode_levels(levels.reshape(len(levels), 2, -1).min(axis=1).max(axis=1))


def _compute_recency_weights(ages: NDArray[np.int32]) -> Float32Array:
    """Return weights that halve every `_HALF_LIFE_HOURS` before the latest stored hour."""
    relative_ages = ages - np.take_along_axis(ages, _find_latest_index(ages), axis=1)
    half_lives = np.clip(relative_ages.astype(np.float32) / _HALF_LIFE_HOURS, 0, 50)
    return _normalize_weights(np.exp2(-half_lives) * (ages > 0))


def _compute_next_hour_weights(peak_levels: NDArray[np.int16], ages: NDArray[np.int32]) -> Float32Array:
    """Return weights that favour recent hours, the same time of day, and hours that followed one like the latest."""
    has_data, log_peaks = ages > 0, peak_levels * np.float32(LOG_LEVEL_STEP)
    # The first hour after a gap is used as its own predecessor.
    previous_log_peaks = np.where(np.roll(ages, 1, axis=1) == ages + 1, np.roll(log_peaks, 1, axis=1), log_peaks)
    volatility = (_compute_recency_weights(ages) * abs(log_peaks - previous_log_peaks)).sum(axis=1, keepdims=True)
    log_ratios = previous_log_peaks - np.take_along_axis(log_peaks, _find_latest_index(ages), axis=1)
    # The relative difference from the latest hour, in units of the usual change between hours.
    distances = 2 * np.tanh(log_ratios / 2) / (volatility + _MIN_VOLATILITY)
    seasonality = 1 + np.float32(_SAME_HOUR_WEIGHT) * (ages % 24 == 0)
    weights = has_data * seasonality / np.maximum(ages, 1).astype(np.float32) / np.square(1 + np.square(distances))
    return _normalize_weights(
        _normalize_weights(weights) + _UNIFORM_WEIGHT * _normalize_weights(has_data.astype(np.float32))
    )


def _compute_quantiles(levels: NDArray[np.int16], hour_weights: Float32Array) -> FloatArray:
    """Return [series, candidate]: the millicores that usage exceeds with each of `_SHORTFALL_PROBABILITIES`."""
    # Integer weights are sorted along with their levels, and sum exactly, so no series affects another's result.
    weights = (hour_weights[:, None] * (usage_history.RANK_WEIGHTS[:, None] * 2 ** (_WEIGHT_BITS - 1))).astype(np.int64)
    outcomes = np.sort(((levels.astype(np.int64) << _WEIGHT_BITS) | weights).reshape(len(levels), -1), axis=1)
    cumulative_weights = (outcomes & (2**_WEIGHT_BITS - 1)).cumsum()
    series_ends = cumulative_weights.reshape(outcomes.shape)[:, -1:]
    tail_weights = (_SHORTFALL_PROBABILITIES * 2 ** (_WEIGHT_BITS - 1)).astype(np.int64)
    indexes = np.searchsorted(cumulative_weights, series_ends - tail_weights)
    return usage_history.decode_levels(outcomes.ravel()[indexes] >> _WEIGHT_BITS)


def _find_latest_index(ages: NDArray[np.int32]) -> NDArray[np.intp]:
    """Return [series, 1]: the ring buffer index of the latest stored hour."""
    return np.asarray(np.where(ages > 0, ages, np.iinfo(np.int32).max).argmin(axis=1, keepdims=True))


def _normalize_weights(weights: Float32Array) -> Float32Array:
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
