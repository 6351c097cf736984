"""The interface of a sizing algorithm.

A *series* is one container of one workload; an *instance* is that container in one pod. Both are identified by indexes,
which `trimtab.sizing.model.SizingModel` allocates. An algorithm keeps all its state in two tables with those indexes,
and the model grows, clears, saves and restores the tables.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import ClassVar

import numpy as np

from trimtab.errors import InvalidInputError
from trimtab.sizing.table import BoolArray, Column, FloatArray, IntArray, Table
from trimtab.units import DAY_S, MIB

CPU, MEMORY = 0, 1  # Columns of an estimate, in millicores and bytes.
UPDATE_METHOD_COLUMN = "pace"  # The name under which snapshots store `Tuning.update_method`.
ENTRY_POINT_GROUP = "trimtab.algorithms"
_BUILT_IN_ALGORITHMS = {"adaptive": "trimtab.sizing.adaptive:Adaptive", "vpa": "trimtab.sizing.vpa:Vpa"}


class UpdateMethod(IntEnum):
    """How a changed request is applied, which determines the cost of a change. Snapshots store the values."""

    IN_PLACE = 0
    EVICTION = 1
    MANUAL = 2


@dataclass(frozen=True)
class Tuning:
    """The parameters that differ between series. Algorithms read them from the columns of `Algorithm.tuning`."""

    update_method: UpdateMethod = UpdateMethod.MANUAL
    oom_bump_ratio: float = 1.2
    oom_min_bump_bytes: float = 100 * MIB
    memory_window_s: float = DAY_S
    memory_window_count: int = 8
    is_resized_jointly: bool = True  # The targets of both CPU and memory are applied.

    def to_columns(self) -> dict[str, float]:
        """Return the values by column name, which is the field name except for `update_method`."""
        return {UPDATE_METHOD_COLUMN if name == "update_method" else name: value for name, value in vars(self).items()}


@dataclass(frozen=True)
class Samples:
    """A batch of rows in arrival order. Within a row, the order is CPU sample, memory sample, OOM kill.

    Values are non-negative integers; NaN means that the row has no value. Within an instance, the times of CPU samples
    increase strictly and those of memory samples never decrease. Instances may lag one another. An OOM kill may arrive
    late, but only once.
    """

    series: IntArray
    instance: IntArray
    time_s: FloatArray
    cpu_millicores: FloatArray
    memory_bytes: FloatArray
    oom_request_bytes: FloatArray  # NaN unless the row is an OOM kill; 0 for a kill with no known request.
    oom_limit_bytes: FloatArray  # The limit that the kill happened under, or 0.
    cpu_limit_millicores: FloatArray  # The limit that the instance runs under; NaN if it has none or none is known.


@dataclass(frozen=True)
class Estimates:
    """One row per requested series. Amounts have the columns `CPU` and `MEMORY`."""

    target: IntArray
    lower: IntArray  # A request between the bounds is not worth changing.
    upper: IntArray
    peak: IntArray  # The highest known usage, which is the minimum limit; 0 if the algorithm has no value.
    confidence: FloatArray  # From 0 to 1.
    enough_data: BoolArray  # Where false, a pod may grow but not shrink. The model also requires 24 hours of history.
    reason: Callable[[int], str]  # A one-line explanation of the row at an index. Valid until the next `observe`.
    throttled: IntArray | None = None  # The first and the latest CPU limit of recent throttling, or zeros.


@dataclass(frozen=True)
class History:
    """The usage distribution of one series, as imported from a checkpoint or from another algorithm."""

    first_s: float
    last_s: float
    cpu_millicores: FloatArray  # Usage values, ascending.
    cpu_shares: FloatArray  # The probability of each value's bucket. They sum to 1, or the array is empty.
    memory_bytes: FloatArray  # The same for daily memory peaks.
    memory_shares: FloatArray


class Algorithm(ABC):
    """Turns usage into estimates. It must read no clock, and must not depend on how rows are split into batches."""

    series_columns: ClassVar[dict[str, Column]] = {}
    instance_columns: ClassVar[dict[str, Column]] = {}
    version: ClassVar[int] = 1  # Increment it when the meaning of a saved column changes.
    bounds_tolerance: ClassVar[float] = 0.1  # A smaller relative change of the bounds is not published.

    def __init__(self, tuning: Table, safety: float) -> None:
        self.series = Table(**self.series_columns)
        self.instances = Table(**self.instance_columns)
        self.tuning = tuning  # Per series: `Tuning.to_columns`, and `containers`, the series count of its workload.
        self.safety = safety  # 1 by default; a higher value trades more slack for fewer shortfalls.

    @abstractmethod
    def observe(self, samples: Samples) -> None:
        """Update the state with `samples`, which may span a second or a month."""

    @abstractmethod
    def estimate(self, series: IntArray, now_s: float) -> Estimates:
        """Return the estimates of `series` at `now_s`. A series may have no samples.

        It must not modify state, so that results depend neither on the call frequency nor on restarts.
        """

    def started(self, instance: int, time_s: float) -> None:  # noqa: B027
        """Record that the pod of `instance` started at `time_s`.

        A StatefulSet reuses pod names, so an instance can start again. The same call may be repeated.
        """

    def history(self, series: int) -> History | None:
        """Return the usage distribution of `series`, which `seed` of another algorithm accepts."""
        return None

    def seed(self, series: int, history: History) -> None:  # noqa: B027
        """Import `history` into `series`, which may already have a few newer samples."""


def build_tuning_table() -> Table:
    columns = {name: Column(fill=default) for name, default in Tuning().to_columns().items()}
    columns |= {UPDATE_METHOD_COLUMN: Column(np.int8, UpdateMethod.MANUAL), "containers": Column(np.int64, 1)}
    return Table(**columns)


def list_algorithm_names() -> list[str]:
    return sorted({*_BUILT_IN_ALGORITHMS, *entry_points(group=ENTRY_POINT_GROUP).names})


def load_algorithm(name: str) -> type[Algorithm]:
    """Return the built-in or installed algorithm `name`. Raise `InvalidInputError` if there is none."""
    if name not in _BUILT_IN_ALGORITHMS and name not in list_algorithm_names():
        raise InvalidInputError(
            f"there is no algorithm named {name!r}; choose from {', '.join(list_algorithm_names())}"
        )
    algorithm_class = (
        resolve_name(_BUILT_IN_ALGORITHMS[name])
        if name in _BUILT_IN_ALGORITHMS
        else entry_points(group=ENTRY_POINT_GROUP)[name].load()
    )
    if not (isinstance(algorithm_class, type) and issubclass(algorithm_class, Algorithm)):
        raise InvalidInputError(f"the algorithm {name!r} is not a subclass of trimtab.sizing.algorithm.Algorithm")
    return algorithm_class
