"""The CPU usage of a container summed over its workload's pods. An HPA holds usage per pod at its target."""

from typing import NamedTuple

import numpy as np

from trimtab.sizing.algorithm import Samples
from trimtab.sizing.segmented_scan import advance_timestamps
from trimtab.sizing.sparse_table import SparseTable
from trimtab.sizing.table import Column, FloatArray, IntArray
from trimtab.units import DAY_S

BUCKET_S = 300
BUCKETS_PER_DAY = DAY_S // BUCKET_S
BUCKET_COUNT = 7 * BUCKETS_PER_DAY
_DAY_COUNT = 15  # 14 whole days and the current one.
_OPEN_BUCKET_COUNT = 2  # The samples of one poll can fall on both sides of a bucket's end.
_MAX_CORES = float(np.finfo(np.float16).max)
_RECENT_BUCKET_COUNT = 3
_STARTUP_S = 600
_STARTUP_COUNT = 8
_MIN_BURST_RATIO = 2  # Of a pod's highest usage during `_STARTUP_S` to its usage afterwards.

# The accumulators of a bucket. A pair is two consecutive samples of one pod within the bucket.
_CPU_SUM, _SAMPLE_COUNT, _PAIR_COUNT, _PAIR_INTERVAL_SUM, _FIRST_S, _LAST_S, _MAX_CPU = range(7)
_REDUCERS = (np.add, np.add, np.add, np.add, np.minimum, np.maximum, np.maximum)
_DAILY_COLUMNS = ("peak", "pod_peak", "pod_minimum", "min_pod_count")


class ContainerDemand(NamedTuple):
    """CPU amounts are in millicores."""

    totals: FloatArray  # The mean of the sum over pods in each of `BUCKET_COUNT` buckets, oldest first; NaN for a gap.
    peak: float  # The highest total of 14 days.
    pod_peak: float  # The highest sample of one pod.
    pod_idle: float  # The usage per pod at the minimum of a typical day.
    pod_startup: float  # The typical burst of a new pod; 0 if there is none.
    min_pod_count: float  # At the minimum of a typical day.


class DemandHistory:
    """Uses the series and instance indexes of a `SizingModel`, and about 4.5 KB for each tracked series."""

    def __init__(self) -> None:
        self.series = SparseTable(
            latest_bucket=Column(np.int64, -1),
            first_s=Column(fill=np.inf),
            total_cores=Column(np.float16, np.nan, (BUCKET_COUNT,)),  # A ring, indexed by bucket.
            accumulators=Column(shape=(_OPEN_BUCKET_COUNT, len(_REDUCERS))),  # By the age of the bucket.
            startups=Column(np.float32, np.nan, (_STARTUP_COUNT,)),  # The newest first.
            **dict.fromkeys(_DAILY_COLUMNS, Column(np.float32, np.nan, (_DAY_COUNT,))),  # Rings, indexed by day.
        )
        self.instances = SparseTable(
            first_s=Column(fill=np.inf), last_s=Column(fill=-np.inf), startup_peak=Column(np.float32)
        )

    def track_series(self, series: IntArray) -> None:
        """Record `series` from now until it is deleted."""
        self.series.get_or_add_rows(series)

    def add_samples(self, samples: Samples) -> None:
        if not self.series.row_count:
            return
        rows = self.series.get_rows(samples.series)
        indexes = np.flatnonzero((rows >= 0) & (samples.cpu_millicores >= 0) & (samples.time_s >= 0))
        if not len(indexes):
            return
        rows, time_s, cpu = rows[indexes], samples.time_s[indexes], samples.cpu_millicores[indexes]
        instances = self.instances.get_or_add_rows(samples.instance[indexes])
        order = np.argsort(instances, kind="stable")
        previous_s = advance_timestamps(self.instances.rows["last_s"], instances, time_s, order)
        self._record_startups(rows, instances, time_s, previous_s, cpu)
        buckets = (time_s // BUCKET_S).astype(np.int64)
        is_pair = previous_s >= buckets * BUCKET_S
        intervals_s = np.where(is_pair, time_s - previous_s, 0)
        values = np.column_stack((cpu, np.ones(len(cpu)), is_pair, intervals_s, time_s, time_s, cpu))
        is_open = buckets > self.series.rows["latest_bucket"][rows] - _OPEN_BUCKET_COUNT
        if is_open.any():
            self._record_buckets(*self._merge_accumulators(rows[is_open], buckets[is_open], values[is_open]))

    def get_latest_bucket(self, series_index: int) -> int:
        """Return the bucket of the latest sample, or -1 if `series_index` has none."""
        row = self.series["row"][series_index]
        return -1 if row < 0 else int(self.series.rows["latest_bucket"][row])

    def get_demand(self, series_index: int, end_bucket: int) -> ContainerDemand | None:
        """Return the demand in the buckets before `end_bucket`, or `None` if there is none."""
        table, row = self.series.rows, self.series["row"][series_index]
        if (latest_bucket := self.get_latest_bucket(series_index)) < 0:
            return None
        buckets = np.arange(end_bucket - BUCKET_COUNT, end_bucket)
        totals = table["total_cores"][row, buckets % BUCKET_COUNT].astype(np.float64) * 1000
        totals[(buckets > latest_bucket) | (buckets <= latest_bucket - BUCKET_COUNT)] = np.nan
        if np.isnan(totals).all():
            return None
        return ContainerDemand(
            totals,
            peak=float(np.fmax.reduce(table["peak"][row], initial=np.nanmax(totals))),
            pod_peak=self.get_pod_peak(series_index),
            pod_idle=_compute_median(table["pod_minimum"][row]),
            pod_startup=_compute_median(table["startups"][row]),
            min_pod_count=_compute_median(table["min_pod_count"][row]),
        )

    def get_recent_total(self, series_index: int) -> float:
        """Return the highest total of the `_RECENT_BUCKET_COUNT` buckets before the open one, in millicores."""
        if (latest_bucket := self.get_latest_bucket(series_index)) < 0:
            return 0.0
        indexes = np.arange(latest_bucket - _RECENT_BUCKET_COUNT, latest_bucket) % BUCKET_COUNT
        cores = self.series.rows["total_cores"][self.series["row"][series_index], indexes]
        return float(np.fmax.reduce(cores, initial=0)) * 1000

    def get_pod_peak(self, series_index: int) -> float:
        """Return the highest sample of one pod in 14 days, in millicores."""
        table, row = self.series.rows, self.series["row"][series_index]
        if row < 0:
            return 0.0
        return float(np.fmax.reduce(table["pod_peak"][row], initial=table["accumulators"][row, 0, _MAX_CPU]))

    def _record_startups(
        self, rows: IntArray, instances: IntArray, time_s: FloatArray, previous_s: FloatArray, cpu: FloatArray
    ) -> None:
        table, instance_table = self.series.rows, self.instances.rows
        np.minimum.at(table["first_s"], rows, time_s)
        np.minimum.at(instance_table["first_s"], instances, time_s)
        first_s = instance_table["first_s"][instances]
        is_starting = time_s < first_s + _STARTUP_S
        np.maximum.at(instance_table["startup_peak"], instances[is_starting], cpu[is_starting])
        for index in np.flatnonzero(~is_starting & (previous_s < first_s + _STARTUP_S)).tolist():
            row, peak = rows[index], instance_table["startup_peak"][instances[index]]
            is_burst = peak > _MIN_BURST_RATIO * cpu[index]
            # The pods at the start of the history may have been running for long, so their lack of a burst is ignored.
            if is_burst or first_s[index] > table["first_s"][row] + _STARTUP_S:
                table["startups"][row] = [peak if is_burst else 0, *table["startups"][row, :-1]]

    def _merge_accumulators(
        self, rows: IntArray, buckets: IntArray, values: FloatArray
    ) -> tuple[IntArray, IntArray, FloatArray]:
        """Reduce `values` and the stored accumulators of `rows` to one entry per row and bucket, in that order."""
        table, unique_rows = self.series.rows, np.unique(rows)
        row_indexes, ages = np.nonzero(table["accumulators"][unique_rows, :, _SAMPLE_COUNT])
        open_rows = unique_rows[row_indexes]
        rows = np.concatenate((open_rows, rows))
        buckets = np.concatenate((table["latest_bucket"][open_rows] - ages, buckets))
        order = np.lexsort((buckets, rows))
        rows, buckets = rows[order], buckets[order]
        values = np.concatenate((table["accumulators"][open_rows, ages], values))[order]
        starts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(buckets, prepend=-1))
        columns = [reducer.reduceat(column, starts) for reducer, column in zip(_REDUCERS, values.T, strict=True)]
        return rows[starts], buckets[starts], np.column_stack(columns)

    def _record_buckets(self, rows: IntArray, buckets: IntArray, accumulators: FloatArray) -> None:
        table = self.series.rows
        is_latest = np.diff(rows, append=-1) != 0
        self._advance_rings(rows[is_latest], buckets[is_latest])
        ages = table["latest_bucket"][rows] - buckets
        is_open = ages < _OPEN_BUCKET_COUNT
        table["accumulators"][rows[is_latest]] = 0
        table["accumulators"][rows[is_open], ages[is_open]] = accumulators[is_open]

        poll_counts = _estimate_poll_counts(accumulators)
        totals = accumulators[:, _CPU_SUM] / poll_counts
        is_retained = ages < BUCKET_COUNT
        cores = np.minimum(totals[is_retained] / 1000, _MAX_CORES)
        table["total_cores"][rows[is_retained], buckets[is_retained] % BUCKET_COUNT] = cores

        days = buckets // BUCKETS_PER_DAY
        has_ended = (ages > 0) & (days > (buckets + ages) // BUCKETS_PER_DAY - _DAY_COUNT)
        cells = rows[has_ended], days[has_ended] % _DAY_COUNT
        for name, reducer, values in (
            ("peak", np.fmax, totals),
            ("pod_peak", np.fmax, accumulators[:, _MAX_CPU]),
            ("pod_minimum", np.fmin, accumulators[:, _CPU_SUM] / accumulators[:, _SAMPLE_COUNT]),
            ("min_pod_count", np.fmin, accumulators[:, _SAMPLE_COUNT] / poll_counts),
        ):
            reducer.at(table[name], cells, values[has_ended].astype(np.float32))

    def _advance_rings(self, rows: IntArray, latest_buckets: IntArray) -> None:
        """Set the `latest_buckets` of `rows`, and clear the ring entries of skipped buckets and new days."""
        table = self.series.rows
        previous_buckets = table["latest_bucket"][rows]
        table["latest_bucket"][rows] = latest_buckets
        is_new_day = latest_buckets // BUCKETS_PER_DAY > previous_buckets // BUCKETS_PER_DAY
        for index in np.flatnonzero(is_new_day | (latest_buckets > previous_buckets + 1)).tolist():
            row, previous, latest = rows[index], previous_buckets[index], latest_buckets[index]
            table["total_cores"][row, _list_ring_indexes(previous, latest, BUCKET_COUNT)] = np.nan
            days = _list_ring_indexes(previous // BUCKETS_PER_DAY, latest // BUCKETS_PER_DAY, _DAY_COUNT)
            for name in _DAILY_COLUMNS:
                table[name][row, days] = np.nan


def _estimate_poll_counts(accumulators: FloatArray) -> FloatArray:
    """Return how often each bucket was sampled.

    Pods have different timestamps in one poll, and during a rollout no pod is in every poll. So the count comes from
    the time that the samples span and from the interval between one pod's samples.
    """
    sample_counts, pair_counts = accumulators[:, _SAMPLE_COUNT], accumulators[:, _PAIR_COUNT]
    intervals_s = np.where(pair_counts > 0, accumulators[:, _PAIR_INTERVAL_SUM] / np.maximum(pair_counts, 1), BUCKET_S)
    spanned_counts = np.round((accumulators[:, _LAST_S] - accumulators[:, _FIRST_S]) / intervals_s) + 1
    samples_per_pod = sample_counts / np.maximum(sample_counts - pair_counts, 1)
    return np.asarray(np.maximum(samples_per_pod, np.minimum(spanned_counts, BUCKET_S / intervals_s)))


def _list_ring_indexes(previous: int, latest: int, size: int) -> IntArray:
    return np.arange(max(previous, latest - size) + 1, latest + 1) % size


def _compute_median(values: FloatArray) -> float:
    """Return the median of the `values` that are not NaN, the upper one for an even count, or 0 if there is none."""
    known_values = np.sort(values[~np.isnan(values)])
    return float(known_values[len(known_values) // 2]) if len(known_values) else 0.0
