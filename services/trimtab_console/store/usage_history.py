"""Each container's usage over time, in a fixed amount of memory per series."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from trimtab.api.objects import RESOURCES, ResourceName, WorkloadId
from trimtab.api.records import UsageBatch
from trimtab.sizing.table import Column, FloatArray, IntArray, Table
from trimtab.sizing.table_codec import EncodedArray, decode_array, encode_table
from trimtab.units import DAY_S, GIB
from trimtab_console.report_schema import UsagePoint

_FLUSH_SAMPLE_COUNT = 10_000  # amortizes NumPy's cost per call, and still flushes within milliseconds
_CURRENT_WINDOW_S = 30.0  # replicas are not sampled at the same instant, so current usage is a mean over this window
_INACTIVE_AFTER_S = 600.0
_RETENTION_S = 8 * DAY_S
# Amounts are stored in cores and GiB, for which float16 has three digits from one millicore or one MiB upwards.
_STORAGE_UNITS = np.array([1000.0, GIB])
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


class _TimeBuckets:
    """A fixed number of time buckets per series, whose width doubles as the samples span more time.

    The initial width is one second, so a short recording keeps its resolution. At `max_width_s`, the oldest buckets
    are dropped instead.
    """

    def __init__(self, bucket_count: int, max_width_s: int) -> None:
        self._bucket_count, self._max_width_s = bucket_count, max_width_s
        self.table = Table(
            start_s=Column(fill=np.inf),
            width_s=Column(fill=1),
            count=Column(np.float32, shape=(bucket_count,)),
            total=Column(np.float32, shape=(bucket_count, 2)),
            peak=Column(np.float16, shape=(bucket_count, 2)),
        )

    def add_samples(self, series_indexes: IntArray, times_s: FloatArray, amounts: FloatArray) -> None:
        bucket_count, start_s, width_s = self._bucket_count, self.table["start_s"], self.table["width_s"]
        is_new_series = np.isinf(start_s[series_indexes])
        np.minimum.at(start_s, series_indexes[is_new_series], np.floor(times_s[is_new_series]))
        while True:
            bucket_indexes = ((times_s - start_s[series_indexes]) // width_s[series_indexes]).astype(np.int64)
            is_overflow = bucket_indexes >= bucket_count
            if not is_overflow.any():
                break
            full_series, inverse_indexes = np.unique(series_indexes[is_overflow], return_inverse=True)
            max_bucket_indexes = np.zeros(len(full_series), np.int64)
            np.maximum.at(max_bucket_indexes, inverse_indexes, bucket_indexes[is_overflow])
            is_max_width = width_s[full_series] >= self._max_width_s
            self._double_width(full_series[~is_max_width])
            drop_counts = max_bucket_indexes[is_max_width] - bucket_count + bucket_count // 8
            self._drop_oldest_buckets(full_series[is_max_width], drop_counts)
        is_in_range = bucket_indexes >= 0
        cell_indexes = (series_indexes * bucket_count + bucket_indexes)[is_in_range]
        np.add.at(self.table["count"].reshape(-1), cell_indexes, np.float32(1))
        value_indexes = (2 * cell_indexes[:, None] + (0, 1)).ravel()
        for column, merge in (("total", np.add), ("peak", np.maximum)):
            values = self.table[column].reshape(-1)
            merge.at(values, value_indexes, amounts[is_in_range].astype(values.dtype).ravel())

    def _double_width(self, series_indexes: IntArray) -> None:
        merged_count = self._bucket_count // 2
        for column, merge in (("count", np.add), ("total", np.add), ("peak", np.maximum)):
            values = self.table[column][series_indexes]
            self.table[column][series_indexes, :merged_count] = merge(values[:, ::2], values[:, 1::2])
            self.table[column][series_indexes, merged_count:] = 0
        self.table["width_s"][series_indexes] *= 2

    def _drop_oldest_buckets(self, series_indexes: IntArray, drop_counts: IntArray) -> None:
        for drop_count in np.unique(drop_counts):
            group, kept_count = series_indexes[drop_counts == drop_count], max(self._bucket_count - drop_count, 0)
            for column in ("count", "total", "peak"):
                self.table[column][group, :kept_count] = self.table[column][group, self._bucket_count - kept_count :]
                self.table[column][group, kept_count:] = 0
        self.table["start_s"][series_indexes] += drop_counts * self.table["width_s"][series_indexes]

    def list_points(self, series_index: int, resource_index: int) -> list[UsagePoint]:
        """Return one point at the centre of each non-empty bucket, in millicores or bytes."""
        table = self.table
        bucket_indexes = np.flatnonzero(table["count"][series_index])
        times_s = table["start_s"][series_index] + (bucket_indexes + 0.5) * table["width_s"][series_index]
        totals = table["total"][series_index, bucket_indexes, resource_index]
        means = totals / table["count"][series_index, bucket_indexes]
        peaks = np.maximum(table["peak"][series_index, bucket_indexes, resource_index], means)
        unit = _STORAGE_UNITS[resource_index]
        amounts = (np.round(values.astype(float) * unit, 1).tolist() for values in (means, peaks))
        return list(map(UsagePoint, times_s.tolist(), *amounts))


class CurrentUsage(NamedTuple):
    """The latest usage of one container: the means over its replicas, and the maximum memory of any replica."""

    cpu_millicores: float
    memory_bytes: float
    peak_memory_bytes: float


class UsageSnapshot(Struct):
    series: list[tuple[str, str, str, int]]  # namespace, "Kind/name", container and row index
    row_count: int
    tables: list[dict[str, EncodedArray]]
    last_received_s: float | None


class UsageHistory:
    """One series per container of a workload: about an hour at high resolution, and a week at low resolution."""

    def __init__(self) -> None:
        self._hour_buckets = _TimeBuckets(bucket_count=64, max_width_s=64)
        self._week_buckets = _TimeBuckets(bucket_count=84, max_width_s=8192)
        self._current = Table(received_s=Column(), window_s=Column(), count=Column(), usage=Column(shape=(3,)))
        # By namespace, then by "Kind/name" and container.
        self._series_indexes: dict[str, dict[tuple[str, str], int]] = {}
        self._allocated_count = 0
        self._free_indexes: list[int] = []
        self._pending_batches: list[tuple[UsageBatch, float]] = []
        self._pending_sample_count = 0
        self.last_received_s: float | None = None

    @property
    def series_count(self) -> int:
        return self._allocated_count

    def create_snapshot(self) -> UsageSnapshot:
        self.flush_samples()
        series = [
            (namespace, *key, index)
            for namespace, indexes_by_key in self._series_indexes.items()
            for key, index in indexes_by_key.items()
        ]
        tables = [encode_table(table, self._allocated_count) for table in self._list_tables()]
        return UsageSnapshot(series, self._allocated_count, tables, self.last_received_s)

    @classmethod
    def from_snapshot(cls, snapshot: UsageSnapshot) -> "UsageHistory":
        history = cls()
        for table, columns in zip(history._list_tables(), snapshot.tables, strict=True):
            table.load({name: decode_array(array) for name, array in columns.items()})
        for namespace, workload, container, index in snapshot.series:
            history._series_indexes.setdefault(namespace, {})[workload, container] = index
        history._free_indexes = sorted(set(range(snapshot.row_count)) - {index for *_, index in snapshot.series})
        history._allocated_count, history.last_received_s = snapshot.row_count, snapshot.last_received_s
        return history

    def _list_tables(self) -> tuple[Table, ...]:
        return self._hour_buckets.table, self._week_buckets.table, self._current

    def add_batch(self, batch: UsageBatch, received_s: float) -> None:
        if not batch.workloads:
            return
        self._pending_batches.append((batch, received_s))
        self._pending_sample_count += len(batch.workloads)
        self.last_received_s = max(self.last_received_s or received_s, received_s)
        if self._pending_sample_count >= _FLUSH_SAMPLE_COUNT:
            self.flush_samples()

    def flush_samples(self) -> None:
        if not self._pending_batches:
            return
        batches, batch_times_s = zip(*self._pending_batches, strict=True)
        self._pending_batches, self._pending_sample_count = [], 0
        series_indexes = np.array([index for batch in batches for index in self._get_or_add_series(batch)], np.int64)
        received_s = np.repeat(batch_times_s, [len(batch.workloads) for batch in batches])
        times_s, cpu_millicores, memory_bytes = (
            _concatenate_columns(getattr(batch, column) for batch in batches)
            for column in ("times_s", "cpu_millicores", "memory_bytes")
        )
        amounts = np.column_stack((cpu_millicores, memory_bytes)) / _STORAGE_UNITS
        is_valid = (times_s >= 0) & ((amounts >= 0) & (amounts < _MAX_FLOAT16)).all(axis=1)
        # One sample from a node whose clock is far ahead must not displace the whole history of its series.
        times_s = np.minimum(times_s, received_s)
        for table in self._list_tables():
            table.reserve(self._allocated_count)
        np.maximum.at(self._current["received_s"], series_indexes, received_s)
        series_indexes, times_s, amounts = series_indexes[is_valid], times_s[is_valid], amounts[is_valid]
        self._hour_buckets.add_samples(series_indexes, times_s, amounts)
        self._week_buckets.add_samples(series_indexes, times_s, amounts)
        self._update_current_usage(series_indexes, times_s, amounts * _STORAGE_UNITS)

    def _get_or_add_series(self, batch: UsageBatch) -> list[int]:
        """Return the series index of each sample in `batch`."""
        indexes_by_key = self._series_indexes.setdefault(batch.namespace, {})
        keys = list(zip(batch.workloads, batch.containers, strict=True))
        for key in dict.fromkeys(keys):
            if key not in indexes_by_key:
                indexes_by_key[key] = self._free_indexes.pop() if self._free_indexes else self._allocated_count
                self._allocated_count = max(self._allocated_count, indexes_by_key[key] + 1)
        return [indexes_by_key[key] for key in keys]

    def _update_current_usage(self, series_indexes: IntArray, times_s: FloatArray, amounts: FloatArray) -> None:
        """Accumulate the CPU sum, the memory sum and the memory maximum of each series' latest window."""
        window_s, counts, usage = self._current["window_s"], self._current["count"], self._current["usage"]
        starts_window = times_s >= window_s[series_indexes] + _CURRENT_WINDOW_S
        np.maximum.at(window_s, series_indexes[starts_window], times_s[starts_window])
        counts[series_indexes[starts_window]] = usage[series_indexes[starts_window]] = 0
        is_in_window = times_s > window_s[series_indexes] - _CURRENT_WINDOW_S
        series_indexes, amounts = series_indexes[is_in_window], amounts[is_in_window]
        np.add.at(counts, series_indexes, 1.0)
        np.add.at(usage[:, 0], series_indexes, amounts[:, 0])
        np.add.at(usage[:, 1], series_indexes, amounts[:, 1])
        np.maximum.at(usage[:, 2], series_indexes, amounts[:, 1])

    def _find_series(self, workload: WorkloadId, container: str) -> int | None:
        self.flush_samples()
        return self._series_indexes.get(workload.namespace, {}).get((f"{workload.kind}/{workload.name}", container))

    def get_current_usage(self, workload: WorkloadId, container: str, now_s: float) -> CurrentUsage | None:
        """Return the latest usage, or `None` if no sample arrived within `_INACTIVE_AFTER_S` of `now_s`."""
        index = self._find_series(workload, container)
        if index is None or now_s - self._current["received_s"].item(index) > _INACTIVE_AFTER_S:
            return None
        sample_count = self._current["count"].item(index)
        cpu_sum, memory_sum, peak_memory = self._current["usage"][index].tolist()
        return CurrentUsage(cpu_sum / sample_count, memory_sum / sample_count, peak_memory) if sample_count else None

    def list_points(self, workload: WorkloadId, container: str, resource: ResourceName) -> list[UsagePoint]:
        """Return the series in time order, at the highest resolution that is stored for each period."""
        index = self._find_series(workload, container)
        if index is None:
            return []
        hour_points = self._hour_buckets.list_points(index, RESOURCES.index(resource))
        week_points = self._week_buckets.list_points(index, RESOURCES.index(resource))
        hour_start_s = self._hour_buckets.table["start_s"][index]
        return [point for point in week_points if point.time_s < hour_start_s] + hour_points

    def prune_expired(self, now_s: float, has_workload: Callable[[WorkloadId], bool]) -> None:
        """Free the inactive series of deleted workloads, such as finished Jobs, and all older than `_RETENTION_S`."""
        self.flush_samples()
        ages_s = (now_s - self._current["received_s"]).tolist()
        freed_indexes = []
        for namespace, indexes_by_key in list(self._series_indexes.items()):
            for key in [key for key, index in indexes_by_key.items() if ages_s[index] > _INACTIVE_AFTER_S]:
                kind, _, name = key[0].partition("/")
                if ages_s[indexes_by_key[key]] > _RETENTION_S or not has_workload(WorkloadId(namespace, kind, name)):
                    freed_indexes.append(indexes_by_key.pop(key))
            if not indexes_by_key:
                del self._series_indexes[namespace]
        for table in self._list_tables():
            table.clear(np.array(freed_indexes, np.int64))
        self._free_indexes += freed_indexes


def _concatenate_columns(columns: Iterable[list[float]]) -> FloatArray:
    values: list[float] = []
    for column in columns:
        values += column
    return np.array(values, np.float64)
