"""The stored usage of a series: 5-minute buckets of the open hour, two weeks of hours and four weeks of days.

Hours and days are ring buffers. An entry stays until a later one overwrites it, so a Job keeps its last runs however
rarely it runs. Every update is a maximum or an integer sum, so the result is independent of batching.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.sizing.algorithm import Samples
from trimtab.sizing.segmented_scan import compute_exclusive_maximum
from trimtab.sizing.table import BoolArray, Column, FloatArray, IntArray, Table
from trimtab.units import DAY_S, HOUR_S, MIB

SeriesState = dict[str, NDArray[Any]]  # A copy of some series' rows.

BUCKETS_PER_HOUR, HISTORY_HOURS, HISTORY_DAYS = 12, 14 * 24, 28
TIME_BUCKET_S = HOUR_S // BUCKETS_PER_HOUR
STARTUP_S = 2 * TIME_BUCKET_S  # From the start of the bucket of an instance's first sample, so 5 to 10 minutes.
UNSET_TIME = -(2**40)  # An hour or day before any real one.
LOG_LEVEL_STEP = 0.005  # An amount is stored as a level: its logarithm in units of this step, rounded up.
RANKS = np.array([12, 10, 5])  # The order statistics that are stored of an hour's 12 bucket means; 12 is the maximum.
RANK_WEIGHTS = np.array([0.1, 0.25, 0.65], np.float32)  # The fraction of the hour that each of `RANKS` represents.
DAILY_CPU, DAILY_MEMORY, DAILY_OOM_KILL = 0, 1, 2  # The first two are the columns of an estimate.

_OOM_RETENTION_DAYS = 14  # How long an OOM kill raises the memory target.
_UNSET_CYCLE = -(2**15)
_LEVEL_BITS = 13  # Enough for the level of any amount.
_UNSET_DAILY_PEAK = UNSET_TIME << _LEVEL_BITS
_MIN_SPIKE_LEVEL_DIFFERENCE = np.log(1.2) / LOG_LEVEL_STEP
_MAX_MILLICORES = 1e9
_MAX_BUCKET = 2**30

# A bucket is packed into one integer, so that the maximum of two replicas' buckets prefers one past its start-up, and
# then the higher usage. From the lowest bit: two throttling flags, the sample count, the sum of millicores, and the
# past-start-up flag.
_MEAN_THROTTLED_BIT = 1
_LAST_THROTTLED_BIT = 1 << 1
_SAMPLE_COUNT_UNIT = 1 << 2
_MILLICORE_UNIT = 1 << 14
_PAST_STARTUP_BIT = 1 << 60
# Usage between these ratios of the limit is throttled. Higher usage means that the known limit is stale.
_MIN_THROTTLED_RATIO, _MAX_THROTTLED_RATIO = 0.97, 1.25
_BURST_HEADROOM = 1.05

SERIES_COLUMNS = {
    "open_hour": Column(np.int64, UNSET_TIME),
    "slots": Column(np.int64, 0, (BUCKETS_PER_HOUR,)),  # The open hour's packed buckets, each from the busiest replica.
    "laps": Column(np.int16, _UNSET_CYCLE, (HISTORY_HOURS,)),  # The cycle of the ring buffer that wrote each hour.
    "ranked": Column(np.int16, 0, (len(RANKS), HISTORY_HOURS)),  # Each hour's order statistics, as levels.
    "days": Column(np.int64, _UNSET_DAILY_PEAK, (3, HISTORY_DAYS)),  # Daily peaks, as from `pack_days`.
    "start_up": Column(np.int64, _UNSET_DAILY_PEAK),  # The latest daily memory peak of starting replicas.
}
INSTANCE_COLUMNS = {
    "first_slot": Column(np.int32, _MAX_BUCKET),  # The time bucket in which the instance started.
    "slot": Column(np.int32, -_MAX_BUCKET),  # The time bucket of its latest CPU sample.
    "slot_total": Column(np.int64),  # Its packed samples in that bucket.
    "memory_peak": Column(),
}


def encode_levels(amounts: FloatArray) -> IntArray:
    return np.asarray(np.ceil(np.log(np.maximum(amounts, 1)) / LOG_LEVEL_STEP), np.int64)


def decode_levels(levels: NDArray[Any]) -> FloatArray:
    return np.asarray(np.exp(levels.astype(np.float64) * LOG_LEVEL_STEP))


def accumulate_bucket_totals(instances: Table, samples: Samples) -> IntArray:
    """Return, per sample, the packed running total of its instance's time bucket; 0 without a CPU value."""
    totals = np.zeros(len(samples.series), np.int64)
    indexes = np.flatnonzero(samples.cpu_millicores >= 0)
    if not len(indexes):
        return totals
    indexes = indexes[np.argsort(samples.instance[indexes], kind="stable")]
    instance, bucket = samples.instance[indexes], _get_time_bucket(samples.time_s[indexes])
    packed_samples = (
        np.minimum(samples.cpu_millicores[indexes], _MAX_MILLICORES).astype(np.int64) * _MILLICORE_UNIT
        + _SAMPLE_COUNT_UNIT
    )
    is_instance_boundary = instance[1:] != instance[:-1]
    bucket_starts = np.flatnonzero(np.append(True, is_instance_boundary | (bucket[1:] != bucket[:-1])))
    stored_totals = np.where(
        instances["slot"][instance[bucket_starts]] == bucket[bucket_starts],
        instances["slot_total"][instance[bucket_starts]],
        0,
    )
    running_totals = packed_samples.cumsum()
    running_totals += (stored_totals - running_totals[bucket_starts] + packed_samples[bucket_starts]).repeat(
        np.diff(bucket_starts, append=len(indexes))
    )
    is_last_sample = np.append(is_instance_boundary, True)
    instances["slot"][instance[is_last_sample]], instances["slot_total"][instance[is_last_sample]] = (
        bucket[is_last_sample],
        running_totals[is_last_sample],
    )
    np.minimum.at(instances["first_slot"], instance[bucket_starts], bucket[bucket_starts])
    totals[indexes] = running_totals + ~is_starting(instances, instance, samples.time_s[indexes]) * _PAST_STARTUP_BIT
    near_limit_indexes = np.flatnonzero(samples.cpu_millicores > samples.cpu_limit_millicores / 2)
    cpu, limits = samples.cpu_millicores[near_limit_indexes], samples.cpu_limit_millicores[near_limit_indexes]
    totals[near_limit_indexes] += (
        is_at_limit(compute_bucket_means(totals[near_limit_indexes]), limits) * _MEAN_THROTTLED_BIT
        + is_at_limit(cpu, limits) * _LAST_THROTTLED_BIT
    )
    return totals


def _get_time_bucket(time_s: FloatArray) -> NDArray[np.int32]:
    return np.floor(time_s / TIME_BUCKET_S).clip(-_MAX_BUCKET, _MAX_BUCKET).astype(np.int32)


def is_starting(instances: Table, instance: IntArray, time_s: FloatArray) -> BoolArray:
    """Return whether `time_s` is in the start-up period of `instance`, or it has no CPU sample yet."""
    return np.asarray(time_s < instances["first_slot"][instance] * float(TIME_BUCKET_S) + STARTUP_S)


def advance_start_time(instances: Table, instance: int, time_s: float) -> None:
    instances["first_slot"][instance] = max(
        instances["first_slot"][instance], min(time_s // TIME_BUCKET_S, _MAX_BUCKET)
    )


def is_at_limit(cpu: FloatArray, limits: FloatArray) -> BoolArray:
    return (cpu >= limits * _MIN_THROTTLED_RATIO) & (cpu <= limits * _MAX_THROTTLED_RATIO)


def compute_required_cpu_limits(samples: Samples) -> FloatArray:
    """Return the CPU limit that each sample requires.

    Under a limit, this is slightly above the sample, so that the same usage is not later classified as throttling. It
    never exceeds the current limit; otherwise a burst at every start-up would raise the limit without bound.
    """
    cpu, limits = samples.cpu_millicores, samples.cpu_limit_millicores
    return np.where(cpu <= limits * _MAX_THROTTLED_RATIO, np.minimum(cpu * _BURST_HEADROOM, limits), cpu)


def compute_memory_at_oom_kills(instances: Table, samples: Samples) -> FloatArray:
    """Return, per OOM kill, the memory that was insufficient; NaN for other rows. Updates the instances' peaks."""
    oom_bytes = np.full(len(samples.series), np.nan)
    usage = np.fmax(samples.memory_bytes, 0)
    if not np.isnan(samples.oom_request_bytes).all():
        order = np.argsort(samples.instance, kind="stable")
        oom_bytes[order] = compute_exclusive_maximum(samples.instance[order], usage[order])
        lower_bounds = (oom_bytes, usage, instances["memory_peak"][samples.instance], samples.oom_limit_bytes)
        oom_bytes = np.maximum(np.max(lower_bounds, axis=0), samples.oom_request_bytes)
    np.maximum.at(instances["memory_peak"], samples.instance, usage)
    return oom_bytes


def record_time_buckets(series: Table, indexes: IntArray, time_s: FloatArray, totals: IntArray) -> None:
    """Store the maximum of the replicas' `totals` in each time bucket of the open hour.

    The mean per bucket is independent of the sampling interval, and the maximum over replicas covers a leader.
    """
    bucket = np.floor(time_s / TIME_BUCKET_S).astype(np.int64)
    is_in_open_hour = bucket // BUCKETS_PER_HOUR == series["open_hour"][indexes]
    np.maximum.at(
        series["slots"].reshape(-1), indexes * BUCKETS_PER_HOUR + bucket % BUCKETS_PER_HOUR, totals * is_in_open_hour
    )


def record_daily_peaks(
    series: Table, indexes: IntArray, time_s: FloatArray, peak_kind: int, amounts: FloatArray
) -> None:
    is_valid = amounts >= 0
    day = np.floor(time_s[is_valid] / DAY_S).astype(np.int64)
    flat_indexes = (indexes[is_valid] * 3 + peak_kind) * HISTORY_DAYS + day % HISTORY_DAYS
    np.maximum.at(series["days"].reshape(-1), flat_indexes, pack_days(day, amounts[is_valid]))


def record_startup_memory(series: Table, indexes: IntArray, time_s: FloatArray, memory: FloatArray) -> None:
    """Record `memory` of starting replicas, except in a series' first hour, when every replica appears new."""
    is_valid = (memory >= 0) & (series["reviews"][indexes] > 0)
    np.maximum.at(
        series["start_up"], indexes[is_valid], pack_days((time_s[is_valid] // DAY_S).astype(np.int64), memory[is_valid])
    )


def retain_startup_spikes(state: SeriesState) -> None:
    """Clear each start-up peak unless it was its day's peak and well above the next day's."""
    startup_peak, daily_peaks = state["start_up"], state["days"][:, DAILY_MEMORY]
    day, level = unpack_days(startup_peak)
    same_day_peak, next_day_peak = (
        daily_peaks[np.arange(len(day)), peak_day % HISTORY_DAYS] for peak_day in (day, day + 1)
    )
    is_next_day_complete = (unpack_days(same_day_peak)[0] == day) & (unpack_days(daily_peaks.max(axis=1))[0] > day + 1)
    is_spike = (same_day_peak == startup_peak) & (unpack_days(next_day_peak)[1] < level - _MIN_SPIKE_LEVEL_DIFFERENCE)
    startup_peak[is_next_day_complete & ~is_spike] = _UNSET_DAILY_PEAK


def compute_bucket_means(buckets: IntArray) -> FloatArray:
    """Return the mean millicores of each of the packed `buckets`; NaN where it has no sample."""
    counts = (buckets & (_MILLICORE_UNIT - 1)) // _SAMPLE_COUNT_UNIT
    return np.asarray((buckets & (_PAST_STARTUP_BIT - 1)) // _MILLICORE_UNIT / np.where(counts > 0, counts, np.nan))


def is_past_startup(buckets: IntArray) -> BoolArray:
    """Return whether each bucket is from a replica that was past its start-up."""
    return buckets >= _PAST_STARTUP_BIT


def is_throttled(buckets: IntArray) -> BoolArray:
    """Return whether each bucket's mean was at the CPU limit."""
    return buckets & _MEAN_THROTTLED_BIT > 0


def is_unthrottled(buckets: IntArray) -> BoolArray:
    """Return whether neither the mean nor the last sample of each bucket was at the CPU limit.

    The mean alone misses throttling at a limit that has just been raised.
    """
    return np.asarray(buckets & (_MEAN_THROTTLED_BIT | _LAST_THROTTLED_BIT) == 0)


def aggregate_open_hour(state: SeriesState) -> None:
    """Store the order statistics of the open hour's bucket means, and clear the buckets."""
    means = compute_bucket_means(state["slots"])
    indexes = np.flatnonzero(~np.isnan(means).all(axis=1))
    means = means[indexes]
    ranks = (RANKS * (means >= 0).sum(axis=1, keepdims=True) - 1) // BUCKETS_PER_HOUR
    order_statistics = np.take_along_axis(np.sort(means, axis=1), ranks, axis=1)
    record_hours(state, indexes, state["open_hour"][indexes], order_statistics)
    state["slots"][:] = 0


def record_hours(state: SeriesState, indexes: IntArray, hours: IntArray, order_statistics: FloatArray) -> None:
    ring_cycle, ring_index = np.divmod(hours, HISTORY_HOURS)
    state["laps"][indexes, ring_index] = ring_cycle
    state["ranked"][indexes, :, ring_index] = encode_levels(order_statistics)


def compute_hour_ages(ring_cycles: NDArray[np.int16], hour: IntArray) -> NDArray[np.int32]:
    """Return the age at `hour` of each entry of the hourly ring buffer; 0 for an empty entry."""
    stored_hours = ring_cycles.astype(np.int32) * HISTORY_HOURS + np.arange(HISTORY_HOURS, dtype=np.int32)
    return np.asarray(np.maximum(hour.astype(np.int32)[:, None] - stored_hours, 0) * (ring_cycles != _UNSET_CYCLE))


def pack_days(days: IntArray, amounts: FloatArray) -> IntArray:
    """Pack `days` and `amounts` into integers that are ordered by day, then by level."""
    return (days << _LEVEL_BITS) + encode_levels(amounts)


def unpack_days(daily_peaks: IntArray) -> tuple[IntArray, IntArray]:
    """Return the day of each entry, which is `UNSET_TIME` for an empty one, and its level."""
    return daily_peaks >> _LEVEL_BITS, daily_peaks & ((1 << _LEVEL_BITS) - 1)


def compute_peaks(daily_peaks: IntArray) -> FloatArray:
    """Return [series, resource]: the highest stored sample or OOM target; 0 if there is none."""
    max_levels = unpack_days(daily_peaks[:, :DAILY_OOM_KILL])[1].max(axis=2)
    amounts = np.where(max_levels > 0, np.ceil(decode_levels(max_levels)), 0)
    amounts[:, DAILY_MEMORY] = np.maximum(
        amounts[:, DAILY_MEMORY], compute_oom_memory_target(daily_peaks, HISTORY_DAYS)
    )
    return amounts


def get_latest_memory_peak(daily_peaks: IntArray) -> FloatArray:
    """Return the memory peak of the latest day with a sample; 0 if there is none."""
    day, level = unpack_days(daily_peaks[:, DAILY_MEMORY].max(axis=1))
    return np.where(day != UNSET_TIME, decode_levels(level), 0)


def get_latest_oom_target(daily_peaks: IntArray, time_s: FloatArray) -> FloatArray:
    """Return the target of the last OOM kill if it was on the day of `time_s` or the day before; otherwise 0."""
    day, level = unpack_days(daily_peaks[:, DAILY_OOM_KILL].max(axis=1))
    return np.where(day >= time_s // DAY_S - 1, decode_levels(level), 0)


def compute_oom_memory_target(daily_peaks: IntArray, max_age_days: int = _OOM_RETENTION_DAYS) -> FloatArray:
    """Return the highest OOM target within `max_age_days` of the latest day with any entry, or 0."""
    day, level = unpack_days(daily_peaks)
    is_recent = day[:, DAILY_OOM_KILL] > np.maximum(day.max(axis=(1, 2))[:, None] - max_age_days, UNSET_TIME)
    return np.where(
        is_recent.any(axis=1), np.ceil(decode_levels((level[:, DAILY_OOM_KILL] * is_recent).max(axis=1)) / MIB) * MIB, 0
    )
