"""Updates the target with hysteresis: hourly if it has left its bounds, and at once on a spike."""

from typing import NamedTuple

import numpy as np

from trimtab.sizing.adaptive import throttling, usage_history
from trimtab.sizing.adaptive.cpu_forecast import compute_cpu_range, compute_weekly_cpu_peak
from trimtab.sizing.adaptive.memory_forecast import compute_memory_range
from trimtab.sizing.adaptive.request_range import MIN_REQUESTS
from trimtab.sizing.adaptive.usage_history import BUCKETS_PER_HOUR, SeriesState
from trimtab.sizing.algorithm import CPU, MEMORY
from trimtab.sizing.table import BoolArray, Column, FloatArray, IntArray
from trimtab.units import DAY_S, HOUR_S, MIB

MIN_CHANGE_RATIO = 0.1  # The minimum relative change of a target.
# The minimum absolute changes. The updater applies no smaller one; see `get_change_direction`.
_MIN_IN_PLACE_AMOUNTS, _MIN_EVICTION_AMOUNTS = np.array([2, 8 * MIB]), np.array([10, 8 * MIB])
_ROUNDING_UNITS = np.array([1, MIB])

_INITIAL_MARGIN = 1.3  # Multiplies a series' first sample.
# Relative to the optimal request; they decay to 0 during the first day. Memory's forecast has a margin for short
# history too, and the total must stay under the OOM bump.
_FIRST_DAY_MARGINS = np.array([0.2, 0.07])
_SPIKE_MARGINS = np.array([1.1, 1.05])
# An hour with samples counts as up to this much history, so a daily Job has enough within days.
_HISTORY_HOURS_PER_SAMPLED_HOUR = 6


class SpikeThreshold(NamedTuple):
    """A CPU spike is `bucket_count` buckets of the open hour above the target by both `factor` and `millicores`."""

    bucket_count: int
    factor: int
    millicores: int
    cooldown_hours: int  # The raised target is not lowered for this long, so the next update cannot revert it.


_FIRST_HOUR_THRESHOLD = SpikeThreshold(bucket_count=1, factor=1, millicores=0, cooldown_hours=0)
# Also applies during the first day of any series.
_IN_PLACE_THRESHOLD = SpikeThreshold(bucket_count=2, factor=2, millicores=100, cooldown_hours=2)
# A CPU shortfall only slows a pod, so a short burst does not justify an eviction.
_EVICTION_THRESHOLD = SpikeThreshold(bucket_count=11, factor=2, millicores=200, cooldown_hours=7 * 24 + 2)
_MEMORY_COOLDOWN_HOURS = 24

COLUMNS = {
    "target": Column(shape=(2,)),  # 0 until the resource has a sample.
    "lower": Column(shape=(2,)),  # 0 until the resource's first hourly update.
    "upper": Column(np.float32, 0, (2,)),
    "held_until_hour": Column(np.int32, -(2**31), (2,)),  # The end of the cooldown after a spike.
    "first_s": Column(fill=np.inf),
    "last_s": Column(fill=-np.inf),
    "reviews": Column(np.int32),  # The number of closed hours that had samples.
}


def compute_initial_target(amounts: FloatArray, resource: int) -> FloatArray:
    return np.asarray(
        _round_up(np.maximum(amounts * _INITIAL_MARGIN, MIN_REQUESTS[resource]), _ROUNDING_UNITS[resource])
    )


def compute_history_days(state: SeriesState) -> FloatArray:
    span_s = np.maximum(state["last_s"] - state["first_s"], 0)
    return np.asarray(
        np.minimum(span_s, np.maximum(state["reviews"] * _HISTORY_HOURS_PER_SAMPLED_HOUR, 1) * HOUR_S) / DAY_S
    )


def raise_targets_for_spikes(state: SeriesState, is_in_place: BoolArray, now_s: float = np.inf) -> None:
    """Raise the targets in `state` that usage in the open hour exceeds.

    Within an hour a target only rises, in whole steps, so frequent estimates do not oscillate.
    """
    target, has_forecast, hour = state["target"], state["lower"] > 0, state["open_hour"][:, None]
    threshold_index = np.where(has_forecast[:, CPU], np.where(is_in_place | (compute_history_days(state) < 1), 1, 2), 0)
    thresholds = np.array([_FIRST_HOUR_THRESHOLD, _IN_PLACE_THRESHOLD, _EVICTION_THRESHOLD], np.int64)
    bucket_count, factor, millicores, cooldown_hours = thresholds[threshold_index].T
    # Start-up and incomplete buckets are unreliable, so they count only in a series' first hour.
    has_bucket_ended = (
        np.arange(1, BUCKETS_PER_HOUR + 1) <= now_s / usage_history.TIME_BUCKET_S - hour * BUCKETS_PER_HOUR
    )
    steady_buckets = state["slots"] * (usage_history.is_past_startup(state["slots"]) & has_bucket_ended)
    throttling.record_throttling(state, steady_buckets, np.maximum(bucket_count, _IN_PLACE_THRESHOLD.bucket_count))
    # Throttled usage counts only during a recorded throttling episode, which bounds the increase.
    first_hour_buckets = state["slots"] * (
        usage_history.is_unthrottled(state["slots"]) | (state["throttled"][:, :1] > 0)
    )
    counted_buckets = np.where(threshold_index[:, None] == 0, first_hour_buckets, steady_buckets)
    sorted_means = np.sort(np.fmax(usage_history.compute_bucket_means(counted_buckets), 0), axis=1)
    sustained_cpu = sorted_means[np.arange(len(target)), -bucket_count]
    spike_usage = np.stack([sustained_cpu, usage_history.get_latest_memory_peak(state["days"])], axis=1)
    spike_usage[sustained_cpu <= np.maximum(factor * target[:, CPU], millicores + target[:, CPU]), CPU] = 0
    spike_usage[spike_usage <= target] = 0

    desired_target = spike_usage * _SPIKE_MARGINS
    is_exceeded = desired_target > target
    state["target"] = np.where(is_exceeded, _raise_in_steps(target, desired_target, is_in_place), target)
    state["lower"] = np.where(is_exceeded & has_forecast, np.maximum(state["lower"], spike_usage), state["lower"])

    # Using a raised target restarts its cooldown; otherwise each run of a periodic batch would cause two evictions.
    starts_cooldown = is_exceeded & has_forecast
    starts_cooldown[:, CPU] |= (
        (threshold_index == 2) & (hour <= state["held_until_hour"])[:, CPU] & (sustained_cpu * factor > target[:, CPU])
    )
    cooldown_end_hour = hour + np.stack([cooldown_hours, np.full(len(target), _MEMORY_COOLDOWN_HOURS)], axis=1)
    state["held_until_hour"] = np.where(starts_cooldown, cooldown_end_hour, state["held_until_hour"])


def _raise_in_steps(target: FloatArray, desired_target: FloatArray, is_in_place: BoolArray) -> FloatArray:
    base_target = np.maximum(target, MIN_REQUESTS)
    step_count = np.ceil(np.log(np.maximum(desired_target / base_target, 1)) / np.log1p(MIN_CHANGE_RATIO))
    raised_target = _round_up(base_target * (1 + MIN_CHANGE_RATIO) ** step_count, _ROUNDING_UNITS)
    return np.asarray(np.maximum(raised_target, target + _get_min_change_amounts(is_in_place)))


def _get_min_change_amounts(is_in_place: BoolArray) -> IntArray:
    return np.where(is_in_place[:, None], _MIN_IN_PLACE_AMOUNTS, _MIN_EVICTION_AMOUNTS)


def close_hour(state: SeriesState, is_in_place: BoolArray, is_resized_jointly: BoolArray, safety: float) -> None:
    """Move the open hour of `state` into its history, and update the targets and bounds."""
    raise_targets_for_spikes(state, is_in_place)
    state["reviews"] += state["slots"].any(axis=1)
    steady_buckets = state["slots"] * usage_history.is_past_startup(state["slots"])
    previous_cpu_target = state["target"][:, CPU]
    # Buckets of starting replicas count only in an hour without other buckets, as for a short Job, and never in a first
    # hour that ended within the start-up period.
    is_within_startup = state["first_s"] > (state["open_hour"] + 1) * HOUR_S - usage_history.STARTUP_S
    state["slots"] = np.where((steady_buckets.any(axis=1) | is_within_startup)[:, None], steady_buckets, state["slots"])
    usage_history.aggregate_open_hour(state)
    usage_history.retain_startup_spikes(state)
    update_targets(state, is_in_place, is_resized_jointly, safety)
    # Pods whose target rises are resized anyway, so fewer throttled buckets suffice.
    has_target_risen = state["target"][:, CPU] >= previous_cpu_target * (1 + MIN_CHANGE_RATIO)
    min_bucket_count = np.where(has_target_risen, _IN_PLACE_THRESHOLD.bucket_count, BUCKETS_PER_HOUR + 1)
    throttling.record_throttling(state, steady_buckets, min_bucket_count)


def update_targets(state: SeriesState, is_in_place: BoolArray, is_resized_jointly: BoolArray, safety: float) -> None:
    """Recompute the targets and bounds in `state` from the forecast."""
    current_target, history_days = state["target"], compute_history_days(state)[:, None]
    min_steps = np.maximum(MIN_CHANGE_RATIO * current_target, _get_min_change_amounts(is_in_place))
    lower, optimal_target, upper = _compute_request_ranges(state, is_in_place, safety)
    first_day_factor = 1 + _FIRST_DAY_MARGINS * np.maximum(1 - history_days, 0)
    optimal_target = _round_up(optimal_target * first_day_factor, _ROUNDING_UNITS)
    next_target = np.where(current_target > upper, optimal_target, current_target)
    raised_target = np.maximum(optimal_target, _round_up(current_target + min_steps, _ROUNDING_UNITS))
    next_target = np.where(current_target < lower, raised_target, next_target)
    # With less than a day of history the bounds are unreliable, and `_FIRST_DAY_MARGINS` must be able to decay.
    next_target = np.where(history_days < 1, optimal_target, next_target)
    is_in_cooldown = state["open_hour"][:, None] < state["held_until_hour"]
    # Shrinking between weekly CPU peaks would cause evictions every week. Memory has a floor in its forecast.
    min_target = is_in_cooldown * current_target
    weekly_peak = np.where(is_in_place, 0, np.ceil(compute_weekly_cpu_peak(state)))
    min_target[:, CPU] = np.maximum(min_target[:, CPU], np.minimum(weekly_peak, current_target[:, CPU]))
    optimal_target, next_target = np.maximum(optimal_target, min_target), np.maximum(next_target, min_target)
    should_change = (lower > 0) & (abs(next_target - current_target) >= min_steps)

    # An eviction for one resource sets the other to its optimum at no extra cost; an in-place resize does not.
    is_evicted = (should_change.any(axis=1) & ~is_in_place & is_resized_jointly)[:, None]
    # Early estimates are replaced throughout the first day and at the end of the second. Otherwise a pod would get a
    # stale first-day margin, or stay one step from the optimum for weeks.
    is_early = (history_days > 0) & ((history_days <= 1) | (history_days > 2 - 1 / 24) & (history_days <= 2))
    can_take_optimum = is_evicted | is_early
    state["target"] = np.where(
        should_change, next_target, np.where(can_take_optimum & (lower > 0), optimal_target, current_target)
    )
    state["lower"], state["upper"] = np.maximum(lower, is_in_cooldown * state["lower"]), upper.astype(np.float32)


def _compute_request_ranges(state: SeriesState, is_in_place: BoolArray, safety: float) -> FloatArray:
    """Return the fields of `RequestRange` as [3, series, resource]; 0 where a resource has no history."""
    ranges = np.zeros((3, len(is_in_place), 2))
    has_cpu = usage_history.compute_hour_ages(state["laps"], state["open_hour"] + 1).any(axis=1)
    has_memory = usage_history.get_latest_memory_peak(state["days"]) > 0
    for resource, has_history, compute_range in (
        (CPU, has_cpu, compute_cpu_range),
        (MEMORY, has_memory, compute_memory_range),
    ):
        for is_group_in_place in (False, True):
            if (mask := has_history & (is_in_place == is_group_in_place)).any():
                request_range = compute_range(_filter_state(state, mask), safety, is_in_place=is_group_in_place)
                ranges[:, mask, resource] = np.maximum(request_range, MIN_REQUESTS[resource])
    return ranges


def _filter_state(state: SeriesState, mask: BoolArray) -> SeriesState:
    return state if mask.all() else {name: column[mask] for name, column in state.items()}


def _round_up(amounts: FloatArray, units: np.ndarray) -> FloatArray:
    return np.asarray(np.ceil(amounts / units) * units)
