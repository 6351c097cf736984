"""Usage from a file or from Prometheus, as columns."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from trimtab.api.hpa import HpaScaling
from trimtab.api.objects import UNSET_RESOURCES, ResourceName, Resources
from trimtab.sizing.adaptive.usage_history import is_at_limit
from trimtab.sizing.model import InstanceKey, SeriesKey, SizingModel
from trimtab.sizing.table import BoolArray, FloatArray, IntArray
from trimtab.sizing.vpa import Vpa

_BATCH_ROWS = 100_000  # Keeps the algorithms' temporary arrays small.
# The thresholds of the CPUThrottlingHigh alert. A start-up burst is usually shorter.
MIN_THROTTLED_PERIOD_RATIO = 0.25
_MIN_THROTTLED_S = 15 * 60
_MIN_THROTTLED_SAMPLE_RATIO = 0.5  # For pods that run for less than twice `_MIN_THROTTLED_S`.


@dataclass(frozen=True)
class ContainerConfig:
    """The current configuration of a container, as far as the usage source reports it."""

    requests: Resources = UNSET_RESOURCES
    limits: Resources = UNSET_RESOURCES
    has_name: bool = True  # False if a file gave no name for it.
    role: str = "app"  # As in `Container`.
    hpa_resources: tuple[ResourceName, ...] = ()  # Resources whose utilisation a HorizontalPodAutoscaler scales on.
    are_limits_known: bool = False  # If true, a limit that `limits` lacks does not exist.
    is_workload_guessed: bool = False  # Its kind and name were derived from pod names.
    is_workload_deleted: bool = False
    image: str = ""
    has_cpu_samples: bool = True  # A CPU rate needs two scrapes of one container.
    hpa_scaling: HpaScaling | None = None  # Set if the replica bounds and the CPU target of its HPA are known.
    hpa_name: str = ""  # Empty for a usage file.


@dataclass(frozen=True)
class UsageColumns:
    """Rows in time order, with values as in `Samples`."""

    keys: list[InstanceKey]
    instance: IntArray  # Per row, its index in `keys`.
    time_s: FloatArray
    cpu_millicores: FloatArray
    memory_bytes: FloatArray
    oom_request_bytes: FloatArray
    container_configs: dict[SeriesKey, ContainerConfig] = field(default_factory=dict)
    # `None` if the source has no limits. Otherwise `oom_request_bytes` is the memory limit, where there is one.
    cpu_limit_millicores: FloatArray | None = None
    throttled_period_ratio: FloatArray | None = None  # The share of CFS periods that were throttled.

    def track_demand(self, model: SizingModel, workloads: Container[str]) -> None:
        """Make `model` record the total demand of `workloads`. Call it before `add_to_model`."""
        series_keys = dict.fromkeys(key[::2] for key in self.keys if key[0] in workloads)
        model.demand.track_series(model.get_or_add_series(list(series_keys)))

    def add_to_model(self, model: SizingModel, start: int = 0, stop: int | None = None) -> None:
        """Add the rows from `start` to `stop` to `model`, creating only the series that occur in them.

        Of an instance's simultaneous samples only the highest values count. `Vpa` gets all of them in source
        order, which upstream's figures depend on.
        """
        stop = len(self.time_s) if stop is None else stop
        key_indexes = np.flatnonzero(np.bincount(self.instance[start:stop]))
        model_indexes = np.zeros(len(self.keys), np.int64)
        model_indexes[key_indexes] = model.get_or_add_instances([self.keys[index] for index in key_indexes.tolist()])
        instance, time_s = self.instance[start:stop], self.time_s[start:stop]
        columns = [column[start:stop] for column in (self.cpu_millicores, self.memory_bytes, self.oom_request_bytes)]
        if not isinstance(model.algorithms[model.default_algorithm], Vpa):
            is_repeat = find_repeated_rows(instance, time_s)
            if is_repeat.any():
                columns = [np.where(is_repeat, np.nan, sort_repeated_values(column, is_repeat)) for column in columns]
        if self.cpu_limit_millicores is not None:
            columns += [columns[-1], self.cpu_limit_millicores[start:stop]]
        for batch_start in range(0, len(time_s), _BATCH_ROWS):
            batch = slice(batch_start, batch_start + _BATCH_ROWS)
            model.add_samples(model_indexes[instance[batch]], time_s[batch], *(column[batch] for column in columns))


def find_repeated_rows(instance: IntArray, time_s: FloatArray) -> BoolArray:
    """Return, per row, whether it has the `instance` and `time_s` of the row before."""
    is_repeat = np.zeros(len(instance), np.bool_)
    is_repeat[1:] = (instance[1:] == instance[:-1]) & (time_s[1:] == time_s[:-1])
    return is_repeat


def sort_repeated_values(column: FloatArray, is_repeat: BoolArray) -> FloatArray:
    """Return `column` with each row and its repeats in descending order, NaN last."""
    indexes = np.flatnonzero(is_repeat | np.roll(is_repeat, -1))
    values, sorted_column = column[indexes], column.copy()
    sorted_column[indexes] = values[np.lexsort((-values, np.cumsum(~is_repeat[indexes])))]
    return sorted_column


def find_throttled_series(usage: UsageColumns) -> set[SeriesKey]:
    """Return the series with an instance that was throttled for `_MIN_THROTTLED_S`, or in half of its samples."""
    if usage.cpu_limit_millicores is None:
        return set()
    is_throttled = is_at_limit(usage.cpu_millicores, usage.cpu_limit_millicores)
    if usage.throttled_period_ratio is not None:
        is_throttled |= usage.throttled_period_ratio >= MIN_THROTTLED_PERIOD_RATIO
    is_sample, key_count = usage.cpu_millicores >= 0, len(usage.keys)
    instance, time_s = usage.instance[is_sample], usage.time_s[is_sample]
    sample_counts = np.bincount(instance, minlength=key_count)
    throttled_counts = np.bincount(instance[is_throttled[is_sample]], minlength=key_count)
    first_s, last_s = np.full(key_count, np.inf), np.full(key_count, -np.inf)
    np.minimum.at(first_s, instance, time_s)
    np.maximum.at(last_s, instance, time_s)
    intervals_s = np.maximum(last_s - first_s, 0) / np.maximum(sample_counts - 1, 1)
    is_long = throttled_counts * intervals_s >= _MIN_THROTTLED_S
    is_frequent = throttled_counts >= np.maximum(sample_counts * _MIN_THROTTLED_SAMPLE_RATIO, 1)
    return {usage.keys[index][::2] for index in np.flatnonzero(is_long | is_frequent).tolist()}
