"""The adaptive algorithm's implementation of `Algorithm`."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from trimtab.sizing.adaptive import distribution, hysteresis, throttling, usage_history
from trimtab.sizing.adaptive.request_range import MIN_REQUESTS
from trimtab.sizing.adaptive.usage_history import UNSET_TIME, SeriesState
from trimtab.sizing.algorithm import (
    CPU,
    MEMORY,
    UPDATE_METHOD_COLUMN,
    Algorithm,
    Estimates,
    History,
    Samples,
    UpdateMethod,
)
from trimtab.sizing.model import MAX_AMOUNT
from trimtab.sizing.segmented_scan import advance_timestamps
from trimtab.sizing.table import BoolArray, Column, FloatArray, IntArray
from trimtab.units import DAY_S, HOUR_S, append_core_unit, format_cpu, format_duration, format_rounded_memory

MIN_HISTORY_S = HOUR_S
_MIN_CPU_MEDIAN_HISTORY_S = 480
_SERIES_CHUNK_SIZE = 256  # Keeps the temporary arrays of an hourly update in the CPU cache.
_OOM_KILL_MARGIN = 1.1  # Applied on top of the OOM bump of the series' tuning.
# An OOM kill at up to this ratio of the previous OOM target counts as a repeat; it covers the headroom of a raised
# limit. A higher limit is proportional to the request, and already grows fast enough.
_MAX_REPEATED_OOM_RATIO = 1.3
_MAX_HOUR = 10**7  # The year 3110, beyond which the ring buffers' cycle counters overflow.


class Adaptive(Algorithm):
    series_columns: ClassVar[dict[str, Column]] = usage_history.SERIES_COLUMNS | hysteresis.COLUMNS | throttling.COLUMNS
    instance_columns: ClassVar[dict[str, Column]] = usage_history.INSTANCE_COLUMNS

    def observe(self, samples: Samples) -> None:
        """Record `samples`. A series' hour is closed by its first later sample, so updates depend on no clock."""
        bucket_totals = usage_history.accumulate_bucket_totals(self.instances, samples)
        self._record_oom_kills(samples)
        amounts = np.stack(
            [samples.cpu_millicores, samples.memory_bytes, usage_history.compute_required_cpu_limits(samples)]
        )
        is_starting = usage_history.is_starting(self.instances, samples.instance, samples.time_s)
        for hour, indexes in self._group_by_open_hour(samples):
            series = samples.series[indexes]
            self._advance_open_hour(np.unique(series[self.series["open_hour"][series] < hour]), hour)
            self._record_samples(series, samples.time_s[indexes], bucket_totals[indexes], amounts[:, indexes])
            if len(startup_indexes := indexes[is_starting[indexes]]):
                usage_history.record_startup_memory(
                    self.series,
                    samples.series[startup_indexes],
                    samples.time_s[startup_indexes],
                    samples.memory_bytes[startup_indexes],
                )

    def estimate(self, series: IntArray, now_s: float) -> Estimates:
        state = self._copy_state(series, "open_hour", "slots", "days", *hysteresis.COLUMNS, *throttling.COLUMNS)
        is_in_place = self._is_in_place(series)
        has_hour_ended = (state["open_hour"] != UNSET_TIME) & (state["open_hour"] < now_s // HOUR_S)
        for indexes in _split_into_chunks(np.flatnonzero(has_hour_ended)):
            closed_state = self._compute_closed_state(series[indexes])
            for name, column in state.items():
                column[indexes] = closed_state[name]
        hysteresis.raise_targets_for_spikes(state, is_in_place, now_s)

        history_days = hysteresis.compute_history_days(state)
        has_enough_data = (history_days >= MIN_HISTORY_S / DAY_S) & (state["lower"] > 0).all(axis=1)
        target = np.maximum(state["target"], MIN_REQUESTS)
        lower = _compute_lower_bound(state, target, history_days, is_in_place)
        # An OOM kill does not raise the lower bound: it justifies replacing that pod, but not healthy replicas.
        oom_target = usage_history.compute_oom_memory_target(state["days"])
        is_oom_raised = oom_target > target[:, MEMORY]
        target[is_oom_raised, MEMORY] = oom_target[is_oom_raised]
        upper = np.where(
            has_enough_data[:, None], _compute_upper_bound(state, target, history_days, is_in_place), MAX_AMOUNT
        )
        peak, throttled_levels = usage_history.compute_peaks(state["days"]), throttling.get_active_levels(state)
        return Estimates(
            target=_clamp_amounts(target),
            lower=_clamp_amounts(lower),
            upper=_clamp_amounts(upper),
            peak=_clamp_amounts(peak),
            confidence=history_days / (1 + history_days),
            enough_data=has_enough_data,
            reason=lambda index: _format_reason(
                history_days[index],
                has_enough_data[index],
                is_in_place[index],
                is_oom_raised[index],
                peak[index, MEMORY],
                throttled_levels[index, 1],
            ),
            throttled=_clamp_amounts(throttled_levels),
        )

    def started(self, instance: int, time_s: float) -> None:
        usage_history.advance_start_time(self.instances, instance, time_s)

    def history(self, series: int) -> History | None:
        return distribution.export_history(self._copy_state(np.array([series])))

    def seed(self, series: int, history: History) -> None:
        series_indexes = np.array([series])
        state = self._copy_state(series_indexes)
        distribution.import_history(state, history)
        hysteresis.update_targets(
            state, self._is_in_place(series_indexes), self._is_resized_jointly(series_indexes), self.safety
        )
        self._store_state(series_indexes, state)

    def _group_by_open_hour(self, samples: Samples) -> Iterator[tuple[int, IntArray]]:
        """Yield (hour, sample indexes) in ascending order, by the open hour of each sample's series on arrival."""
        hours = np.clip(np.floor(samples.time_s / HOUR_S), -_MAX_HOUR, _MAX_HOUR)
        open_hours = np.maximum(hours, self.series["open_hour"][samples.series])
        if (open_hours[1:] < open_hours[:-1]).any():
            order = np.argsort(samples.series, kind="stable")
            open_hours = np.maximum(
                open_hours, advance_timestamps(np.full(len(self.series), -np.inf), samples.series, hours, order)
            )
        order = np.argsort(open_hours, kind="stable")
        for indexes in np.split(order, np.flatnonzero(np.diff(open_hours[order])) + 1):
            yield int(open_hours[indexes[0]]), indexes

    def _advance_open_hour(self, series: IntArray, hour: int) -> None:
        for chunk in _split_into_chunks(series[self.series["open_hour"][series] != UNSET_TIME]):
            self._store_state(chunk, self._compute_closed_state(chunk))
        self.series["open_hour"][series] = hour

    def _compute_closed_state(self, series: IntArray) -> SeriesState:
        state = self._copy_state(series)
        hysteresis.close_hour(state, self._is_in_place(series), self._is_resized_jointly(series), self.safety)
        return state

    def _record_samples(
        self, series: IntArray, time_s: FloatArray, bucket_totals: IntArray, amounts: FloatArray
    ) -> None:
        """Record samples of the open hour. The rows of `amounts` are CPU, memory and the required CPU limit."""
        # A pod's status may report an OOM kill from months ago, which must not extend the history.
        is_sample = (amounts[[CPU, MEMORY]] >= 0).any(axis=0)
        np.minimum.at(self.series["first_s"], series[is_sample], time_s[is_sample])
        np.maximum.at(self.series["last_s"], series[is_sample], time_s[is_sample])
        usage_history.record_time_buckets(self.series, series, time_s, bucket_totals)
        usage_history.record_daily_peaks(self.series, series, time_s, usage_history.DAILY_CPU, amounts[2])
        usage_history.record_daily_peaks(self.series, series, time_s, usage_history.DAILY_MEMORY, amounts[MEMORY])
        for resource in (CPU, MEMORY):
            target = self.series["target"][:, resource]
            indexes = np.flatnonzero((target[series] == 0) & (amounts[resource] >= 0))
            new_series, first_indexes = np.unique(series[indexes], return_index=True)
            target[new_series] = hysteresis.compute_initial_target(amounts[resource, indexes[first_indexes]], resource)

    def _record_oom_kills(self, samples: Samples) -> None:
        """Record the memory target that each OOM kill requires.

        If a starting pod is killed at the previous OOM target, its demand has no known bound, so the target doubles.
        """
        oom_bytes = usage_history.compute_memory_at_oom_kills(self.instances, samples)
        for index in np.flatnonzero(oom_bytes >= 0).reshape(-1, 1):
            series, time_s, killed_at_bytes = samples.series[index], samples.time_s[index], oom_bytes[index]
            previous_target = usage_history.get_latest_oom_target(self.series["days"][series], time_s)
            is_repeat = (previous_target <= killed_at_bytes) & (
                killed_at_bytes <= previous_target * _MAX_REPEATED_OOM_RATIO
            )
            is_crash_looping = is_repeat & usage_history.is_starting(self.instances, samples.instance[index], time_s)
            oom_target = np.maximum(
                self._apply_oom_bump(series, killed_at_bytes),
                is_crash_looping * np.minimum(2 * killed_at_bytes, MAX_AMOUNT),
            )
            usage_history.record_daily_peaks(self.series, series, time_s, usage_history.DAILY_OOM_KILL, oom_target)

    def _apply_oom_bump(self, series: IntArray, oom_bytes: FloatArray) -> FloatArray:
        ratio_bump = oom_bytes * self.tuning["oom_bump_ratio"][series]
        min_bump = oom_bytes + self.tuning["oom_min_bump_bytes"][series]
        return np.asarray(np.minimum(np.maximum(ratio_bump, min_bump) * _OOM_KILL_MARGIN, MAX_AMOUNT))

    def _is_in_place(self, series: IntArray) -> BoolArray:
        return np.asarray(self.tuning[UPDATE_METHOD_COLUMN][series] == UpdateMethod.IN_PLACE)

    def _is_resized_jointly(self, series: IntArray) -> BoolArray:
        return np.asarray(self.tuning["is_resized_jointly"][series], np.bool_)

    def _copy_state(self, series: IntArray, *column_names: str) -> SeriesState:
        return {name: self.series[name][series] for name in column_names or self.series_columns}

    def _store_state(self, series: IntArray, state: SeriesState) -> None:
        for name, column in state.items():
            self.series[name][series] = column


def _split_into_chunks(indexes: IntArray) -> Iterator[IntArray]:
    return (indexes[start : start + _SERIES_CHUNK_SIZE] for start in range(0, len(indexes), _SERIES_CHUNK_SIZE))


def _clamp_amounts(amounts: FloatArray) -> IntArray:
    return np.minimum(amounts, MAX_AMOUNT).astype(np.int64)


def _compute_lower_bound(
    state: SeriesState, target: FloatArray, history_days: FloatArray, is_in_place: BoolArray
) -> FloatArray:
    """Return the lower bound, which before the first hourly update is based on observed usage only.

    A start-up burst must not put a pod below the bound. So CPU counts only once there are enough samples for the median
    to exclude a burst, and the bound rises from 50% to 100% of usage during the first hour. Throttled usage is handled
    by `throttling`.
    """
    bucket_means = np.sort(
        usage_history.compute_bucket_means(state["slots"] * usage_history.is_unthrottled(state["slots"])), axis=1
    )
    median = bucket_means[np.arange(len(bucket_means)), np.maximum((bucket_means >= 0).sum(axis=1) - 1, 0) // 2]
    cpu = np.where(history_days >= _MIN_CPU_MEDIAN_HISTORY_S / DAY_S, np.fmax(median, 0), 0)
    usage = np.stack([cpu, usage_history.get_latest_memory_peak(state["days"])], axis=1)
    # The bound is reduced during the first day, so that one eviction applies all of that day's changes.
    forecast_lower = state["lower"] * np.where(is_in_place, 1, np.minimum(0.5 + history_days / 2, 1))[:, None]
    lower = np.where(forecast_lower > 0, forecast_lower, usage * np.minimum(0.5 + 12 * history_days, 1)[:, None])
    return np.asarray(np.ceil(np.minimum(lower, target / (1 + hysteresis.MIN_CHANGE_RATIO))))


def _compute_upper_bound(
    state: SeriesState, target: FloatArray, history_days: FloatArray, is_in_place: BoolArray
) -> FloatArray:
    """Return the upper bound, widened during the first day: after six hours by 2 in place, and otherwise by 3."""
    uncertainty_factor = np.clip(history_days, 1 / 24, 1) ** np.where(is_in_place, -0.5, -0.8)
    return np.asarray(
        np.maximum(state["upper"], target * (1 + hysteresis.MIN_CHANGE_RATIO)) * uncertainty_factor[:, None]
    )


def _format_reason(
    history_days: float,
    has_enough_data: bool,
    is_in_place: bool,
    is_oom_raised: bool,
    memory_peak: float,
    throttled_millicores: float,
) -> str:
    oom_reason = "memory is raised for an OOM kill"
    if not has_enough_data:
        return "too little data: may grow, but not shrink" + (f"; {oom_reason}" if is_oom_raised else "")
    cpu_reason = "CPU follows past hours like this one" if is_in_place else "CPU covers the busy hours"
    if throttled_millicores:
        cpu_reason = (
            f"CPU was throttled at {append_core_unit(format_cpu(round(throttled_millicores)))}, "
            "so its limit is raised to find the need"
        )
    memory_reason = (
        oom_reason if is_oom_raised else f"memory covers daily peaks (highest {format_rounded_memory(memory_peak)})"
    )
    return f"{cpu_reason}; {memory_reason}; from {format_duration(history_days * DAY_S)} of usage"
