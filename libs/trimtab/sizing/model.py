"""The sizing model: maps keys to indexes, validates samples, and owns the algorithms' state."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from sys import intern

import numpy as np

from trimtab.errors import InvalidInputError
from trimtab.sizing.algorithm import Algorithm, Estimates, Samples, Tuning, build_tuning_table, load_algorithm
from trimtab.sizing.hpa.demand import DemandHistory
from trimtab.sizing.segmented_scan import advance_timestamps
from trimtab.sizing.table import BoolArray, Column, FloatArray, IntArray, KeyIndex, Table
from trimtab.units import DAY_S, HOUR_S

MAX_AMOUNT = 1e14
_RECENT_SAMPLE_WINDOW_S = 300
# No request is lowered until history covers a daily cycle. The last sample covers the 5 minutes after it.
MIN_HISTORY_S = DAY_S - 300
MAX_COVERED_GAP_S = 6 * HOUR_S  # The part of a gap that counts as history, so a daily Job has enough after 5 runs.
OOM_LIMIT_RETENTION_S = 14 * DAY_S
SeriesKey = tuple[str, str]  # Workload and container.
InstanceKey = tuple[str, str, str]  # Workload, pod and container.


class SizingModel:
    """Passes the same validated samples to every algorithm in use. `algorithm` is the default one."""

    def __init__(self, algorithm: str | type[Algorithm] = "adaptive", safety: float = 1.0) -> None:
        if not 0 < safety <= 100:
            raise InvalidInputError(f"safety must be above 0 and at most 100, not {safety}")
        self.safety = safety
        self.series: KeyIndex[SeriesKey] = KeyIndex()
        self.instances: KeyIndex[InstanceKey] = KeyIndex()
        self.tuning = build_tuning_table()
        unset_time = Column(fill=-np.inf)
        self.series_metadata = Table(
            first_s=Column(fill=np.inf),
            last_s=unset_time,
            uncovered_s=Column(np.float32),  # The part of `first_s` to `last_s` that does not count as history.
            oom_s=unset_time,
            oom_limit_bytes=Column(),  # The highest limit of the latest OOM kill and of those shortly before it.
            imported=Column(np.bool_),
        )
        self.instance_metadata = Table(
            series=Column(np.int32, -1),
            cpu_s=unset_time,
            memory_s=unset_time,
            oom_s=unset_time,
            used=Column(shape=(2,)),  # The latest CPU and memory sample.
            cpu_limit=Column(np.float32),  # 0 until it is resolved; NaN if the container has no limit.
        )
        self.demand = DemandHistory()
        self.workloads: dict[str, dict[str, int]] = {}  # Series indexes, by workload and container.
        self.default_algorithm = algorithm if isinstance(algorithm, str) else algorithm.__name__
        algorithm_class = load_algorithm(algorithm) if isinstance(algorithm, str) else algorithm
        self.algorithms = {self.default_algorithm: algorithm_class(self.tuning, safety)}

    def get_or_add_algorithm(self, name: str) -> Algorithm:
        """Return the algorithm `name`. A new one is seeded from the default one, and receives all later samples."""
        if name not in self.algorithms:
            new_algorithm = self.algorithms[name] = load_algorithm(name)(self.tuning, self.safety)
            self._reserve_rows()
            for index in self.series.index_by_key.values():
                if history := self.algorithms[self.default_algorithm].history(index):
                    new_algorithm.seed(index, history)
        return self.algorithms[name]

    def get_or_add_series(self, keys: Sequence[SeriesKey]) -> IntArray:
        """Return the series indexes of `keys`, adding missing series."""
        indexes = [self._get_or_add_series_index(key) for key in keys]
        self._reserve_rows()
        return np.array(indexes, np.int64)

    def get_or_add_instances(self, keys: Sequence[InstanceKey]) -> IntArray:
        """Return the instance indexes of `keys`, adding missing instances and their series."""
        get_index = self.instances.index_by_key.get
        indexes = np.array([get_index(key, -1) for key in keys], np.int64)
        missing_indexes = np.flatnonzero(indexes < 0).tolist()
        if missing_indexes:
            series = [self._get_or_add_series_index(keys[key_index][::2]) for key_index in missing_indexes]
            indexes[missing_indexes] = [
                self._get_or_add_instance_index(keys[key_index]) for key_index in missing_indexes
            ]
            self._reserve_rows()
            self.instance_metadata["series"][indexes[missing_indexes]] = series
        return indexes

    def get_series_indexes(self, instances: IntArray) -> IntArray:
        return self.instance_metadata["series"][instances].astype(np.int64)

    def resolve_cpu_limits(self, instances: IntArray, get_cpu_limit: Callable[[InstanceKey], float]) -> None:
        """Call `get_cpu_limit` for those `instances` whose limit is not cached.

        It must return millicores, NaN for no limit, or 0 if the limit is not known yet.
        """
        limits, keys = self.instance_metadata["cpu_limit"], self.instances.keys
        unresolved_indexes = np.unique(instances[limits[instances] == 0])
        limits[unresolved_indexes] = [
            get_cpu_limit(key) if (key := keys[index]) else 0 for index in unresolved_indexes.tolist()
        ]

    def on_pod_change(self, workload: str, pod: str, started_s: float | None) -> None:
        """Invalidate the cached CPU limits of `pod`, which may have been resized or recreated under its name."""
        for container in self.workloads.get(workload, ()):
            if (index := self.instances.index_by_key.get((workload, pod, container))) is not None:
                self.instance_metadata["cpu_limit"][index] = 0
                if started_s is not None:
                    for algorithm in self.algorithms.values():
                        algorithm.started(index, started_s)

    def set_tuning(self, series: IntArray, tuning: Tuning) -> None:
        for name, value in tuning.to_columns().items():
            self.tuning[name][series] = value

    def add_samples(
        self,
        instances: IntArray,
        time_s: FloatArray,
        cpu_millicores: FloatArray,
        memory_bytes: FloatArray,
        oom_request_bytes: FloatArray | None = None,
        oom_limit_bytes: FloatArray | None = None,
        cpu_limit_millicores: FloatArray | None = None,
    ) -> None:
        """Add columns with the meaning of `Samples`, dropping invalid, out-of-order and duplicate values."""
        time_s = np.asarray(time_s, np.float64)
        row_count, metadata = len(instances), self.instance_metadata
        order = np.argsort(instances, kind="stable")
        cpu, memory = _sanitize_amounts(cpu_millicores, time_s), _sanitize_amounts(memory_bytes, time_s)
        oom_requests = (
            np.full(row_count, np.nan) if oom_request_bytes is None else _sanitize_amounts(oom_request_bytes, time_s)
        )
        oom_limits = (
            np.zeros(row_count)
            if oom_limit_bytes is None
            else np.nan_to_num(_sanitize_amounts(oom_limit_bytes, time_s))
        )

        def advance_sample_times(column: str, values: FloatArray) -> FloatArray:
            return advance_timestamps(metadata[column], instances, np.where(np.isnan(values), -np.inf, time_s), order)

        cpu[time_s <= advance_sample_times("cpu_s", cpu)] = np.nan
        memory[time_s < advance_sample_times("memory_s", memory)] = np.nan
        for resource, (column, values) in enumerate((("cpu_s", cpu), ("memory_s", memory))):
            is_latest = (time_s == metadata[column][instances]) & ~np.isnan(values)
            metadata["used"][instances[is_latest], resource] = values[is_latest]
        if not np.isnan(oom_requests).all():
            oom_requests[time_s <= advance_sample_times("oom_s", oom_requests)] = np.nan
            is_oom_kill = ~np.isnan(oom_requests)
            self._record_oom_kills(
                self.get_series_indexes(instances[is_oom_kill]), time_s[is_oom_kill], oom_limits[is_oom_kill]
            )

        cpu_limits = metadata["cpu_limit"][instances] if cpu_limit_millicores is None else cpu_limit_millicores
        cpu_limits = cpu_limits.astype(np.float64)
        cpu_limits[cpu_limits == 0] = np.nan
        columns = [
            self.get_series_indexes(instances),
            instances,
            time_s,
            cpu,
            memory,
            oom_requests,
            oom_limits,
            cpu_limits,
        ]
        is_empty = np.isnan(cpu) & np.isnan(memory) & np.isnan(oom_requests)
        if is_empty.all():
            return
        samples = Samples(*([column[~is_empty] for column in columns] if is_empty.any() else columns))
        # A pod's status may report an OOM kill from months ago, which must not extend the history that far.
        is_sample = (samples.cpu_millicores >= 0) | (samples.memory_bytes >= 0)
        self._record_gaps(samples.series, samples.time_s, is_sample)
        self.extend_time_range(samples.series[is_sample], samples.time_s[is_sample])
        np.maximum.at(self.series_metadata["last_s"], samples.series[~is_sample], samples.time_s[~is_sample])
        self.demand.add_samples(samples)
        for algorithm in self.algorithms.values():
            algorithm.observe(samples)

    def _record_oom_kills(self, series: IntArray, time_s: FloatArray, limits_bytes: FloatArray) -> None:
        latest_s, max_limits_bytes = self.series_metadata["oom_s"], self.series_metadata["oom_limit_bytes"]
        for index, killed_s, limit_bytes in zip(series.tolist(), time_s.tolist(), limits_bytes.tolist(), strict=True):
            if killed_s > latest_s[index] + OOM_LIMIT_RETENTION_S:
                max_limits_bytes[index] = 0
            if killed_s > latest_s[index] - OOM_LIMIT_RETENTION_S:
                max_limits_bytes[index] = max(max_limits_bytes[index], limit_bytes)
            latest_s[index] = max(latest_s[index], killed_s)

    def _record_gaps(self, series: IntArray, time_s: FloatArray, is_sample: BoolArray) -> None:
        """Add the part of each gap between a series' rows that exceeds `MAX_COVERED_GAP_S` to `uncovered_s`."""
        metadata = self.series_metadata
        has_history = np.isfinite(metadata["first_s"][series])
        if time_s.max() - np.min(metadata["last_s"][series[has_history]], initial=time_s.min()) <= MAX_COVERED_GAP_S:
            return
        latest_s = np.where(np.isfinite(metadata["first_s"]), metadata["last_s"], -np.inf)
        # An OOM kill before the first sample is not history, so it does not start a gap.
        time_s = np.where(is_sample | has_history, time_s, -np.inf)
        previous_s = advance_timestamps(latest_s, series, time_s, np.argsort(series, kind="stable"))
        gaps_s = time_s - np.where(np.isfinite(previous_s), previous_s, np.inf)
        is_long = gaps_s > MAX_COVERED_GAP_S
        np.add.at(metadata["uncovered_s"], series[is_long], gaps_s[is_long] - MAX_COVERED_GAP_S)

    def extend_time_range(self, series: IntArray, time_s: FloatArray) -> None:
        """Extend the time range of each of `series` to include its `time_s`."""
        np.minimum.at(self.series_metadata["first_s"], series, time_s)
        np.maximum.at(self.series_metadata["last_s"], series, time_s)

    def compute_estimates(
        self,
        series: IntArray,
        now_s: float,
        algorithm: str | None = None,
        container_counts: Sequence[int] | None = None,
    ) -> Estimates:
        """Return the estimates of `series` by `algorithm`, or by the default algorithm.

        `container_counts` is, per series, the number of containers that share the pod's minimum request. It defaults to
        the series count of the workload.
        """
        if container_counts is None:
            keys = (self.series.keys[index] for index in series.tolist())
            container_counts = [len(self.workloads[key[0]]) if key else 1 for key in keys]
        self.tuning["containers"][series] = container_counts
        estimates = self.get_or_add_algorithm(algorithm or self.default_algorithm).estimate(series, now_s)
        metadata = self.series_metadata
        covered_s = metadata["last_s"][series] - metadata["first_s"][series] - metadata["uncovered_s"][series]
        is_too_short = estimates.enough_data & (covered_s < MIN_HISTORY_S)
        prefix = "too little data: may grow, but not shrink until history covers 24 hours; "
        return replace(
            estimates,
            enough_data=estimates.enough_data & ~is_too_short,
            reason=lambda index: (prefix if is_too_short[index] else "") + estimates.reason(index),
        )

    def get_last_sample_times_s(self) -> FloatArray:
        """Return the time of each instance's last sample."""
        return np.asarray(np.maximum(self.instance_metadata["cpu_s"], self.instance_metadata["memory_s"]))

    def find_recent_instances(self, series: IntArray) -> IntArray:
        """Return the instances that were running at the last sample of each of `series`."""
        indexes = np.flatnonzero(np.isin(self.instance_metadata["series"], series))
        return indexes.compress(
            self.get_last_sample_times_s()[indexes]
            > self.series_metadata["last_s"][self.get_series_indexes(indexes)] - _RECENT_SAMPLE_WINDOW_S
        )

    def get_recent_usage(self, series: IntArray) -> IntArray:
        """Return, per series, the maximum of its recent instances' last CPU and memory samples."""
        indexes = self.find_recent_instances(series)
        usage = np.zeros((len(self.series.keys), 2))
        np.maximum.at(usage, self.get_series_indexes(indexes), self.instance_metadata["used"][indexes])
        return usage[series].astype(np.int64)

    def replace_series(self, source: "SizingModel", keys: Sequence[SeriesKey]) -> None:
        """Replace the state of the series `keys` with that in `source`, and mark them as imported.

        `source` must have the same algorithms.
        """
        self.delete_series(self.get_or_add_series(keys))
        source_series = source.get_or_add_series(keys)
        source_instances = np.flatnonzero(np.isin(source.instance_metadata["series"], source_series))
        target_series = self.get_or_add_series(keys)
        target_instances = self.get_or_add_instances(
            [key for index in source_instances.tolist() if (key := source.instances.keys[index])]
        )
        parent_series = self.get_series_indexes(target_instances)
        for name, table in self.get_series_tables().items():
            table.copy_rows(target_series, source.get_series_tables()[name], source_series)
        for name, table in self.get_instance_tables().items():
            table.copy_rows(target_instances, source.get_instance_tables()[name], source_instances)
        self.instance_metadata["series"][target_instances] = parent_series
        self.series_metadata["imported"][target_series] = True

    def delete_instances(self, instances: IntArray) -> None:
        """Delete `instances`. Their samples remain in the statistics of their series."""
        for index in instances.tolist():
            self.instances.remove(index)
        for table in self.get_instance_tables().values():
            table.clear(instances)

    def delete_instances_sampled_before(self, time_s: float) -> None:
        """Delete the instances whose last sample is before `time_s`."""
        self.delete_instances(
            np.flatnonzero((self.instance_metadata["series"] >= 0) & (self.get_last_sample_times_s() < time_s))
        )

    def delete_series(self, series: IntArray) -> None:
        self.delete_instances(np.flatnonzero(np.isin(self.instance_metadata["series"], series)))
        for index in series.tolist():
            if key := self.series.keys[index]:
                self.series.remove(index)
                del self.workloads[key[0]][key[1]]
                if not self.workloads[key[0]]:
                    del self.workloads[key[0]]
        for table in self.get_series_tables().values():
            table.clear(series)

    def restore_keys(self, series: Iterable[SeriesKey | None], instances: Iterable[InstanceKey | None]) -> None:
        """Set the keys of an empty model. The caller then loads the tables."""
        self.series = KeyIndex(series)
        self.instances = KeyIndex(key and self._intern_key(key) for key in instances)
        for (workload, container), index in self.series.index_by_key.items():
            self.workloads.setdefault(workload, {})[container] = index
        self._reserve_rows()

    def get_series_tables(self) -> dict[str, Table]:
        model_tables = {"facts": self.series_metadata, "tuning": self.tuning, "demand": self.demand.series}
        return model_tables | {f"algorithm/{name}": algorithm.series for name, algorithm in self.algorithms.items()}

    def get_instance_tables(self) -> dict[str, Table]:
        model_tables = {"facts": self.instance_metadata, "demand": self.demand.instances}
        return model_tables | {f"algorithm/{name}": algorithm.instances for name, algorithm in self.algorithms.items()}

    def _get_or_add_series_index(self, key: SeriesKey) -> int:
        if key not in self.series.index_by_key:
            self.workloads.setdefault(key[0], {})[key[1]] = self.series.add(key)
        return self.series.index_by_key[key]

    def _get_or_add_instance_index(self, key: InstanceKey) -> int:
        return (
            self.instances.index_by_key[key]
            if key in self.instances.index_by_key
            else self.instances.add(self._intern_key(key))
        )

    def _intern_key(self, key: InstanceKey) -> InstanceKey:
        """Return a key equal to `key` that shares its strings with other keys, to save memory."""
        workload, container = self.series.keys[self.series.index_by_key[key[::2]]] or key[::2]
        return workload, intern(key[1]), container

    def _reserve_rows(self) -> None:
        for table in self.get_series_tables().values():
            table.reserve(len(self.series.keys))
        for table in self.get_instance_tables().values():
            table.reserve(len(self.instances.keys))


def _sanitize_amounts(values: FloatArray, time_s: FloatArray) -> FloatArray:
    """Return `values` rounded up to integers, with NaN where a value is negative or it or its time is not finite."""
    is_valid = (values >= 0) & np.isfinite(values) & np.isfinite(time_s)
    return np.where(is_valid, np.minimum(np.ceil(values), MAX_AMOUNT), np.nan)
