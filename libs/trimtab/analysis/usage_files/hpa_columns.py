"""The optional columns that describe a workload's HorizontalPodAutoscaler."""

from collections.abc import Sequence

import numpy as np

from trimtab.analysis.usage_files.csv_table import CsvTable
from trimtab.api.hpa import HpaScaling
from trimtab.errors import InvalidInputError
from trimtab.sizing.model import InstanceKey
from trimtab.sizing.table import FloatArray, IntArray

HPA_COLUMNS = _MIN_COLUMN, _MAX_COLUMN, _TARGET_COLUMN = (
    "hpa_min_replicas",
    "hpa_max_replicas",
    "hpa_cpu_target_percent",
)


def check_hpa_columns(table: CsvTable) -> bool:
    """Return whether `table` describes HPAs. It must have all of `HPA_COLUMNS` or none."""
    missing_names = [name for name in HPA_COLUMNS if name not in table.columns]
    if 0 < len(missing_names) < len(HPA_COLUMNS):
        raise InvalidInputError(f"{table.name} has HPA columns but lacks {' and '.join(missing_names)}")
    return not missing_names


def find_latest_scalings(
    table: CsvTable, keys: Sequence[InstanceKey], instance: IntArray, time_s: FloatArray, *columns: FloatArray
) -> dict[str, HpaScaling]:
    """Return each workload's HPA from its latest row with a CPU target. The arrays are in the order of `table`."""
    min_replicas, max_replicas, percents = columns
    has_target = ~np.isnan(percents)
    for is_invalid, message in (
        (has_target & np.isnan(max_replicas), f"{_TARGET_COLUMN} is set, but {_MAX_COLUMN} is empty"),
        (min_replicas > max_replicas, f"{_MIN_COLUMN} is above {_MAX_COLUMN}"),
    ):
        if is_invalid.any():
            table.raise_row_error(int(is_invalid.argmax()), message)
    workloads, workload_indexes = np.unique([key[0] for key in keys], return_inverse=True)
    indexes = np.flatnonzero(has_target)
    row_workloads = workload_indexes[instance[indexes]]
    last_s = np.full(len(workloads), -np.inf)
    np.maximum.at(last_s, row_workloads, time_s[indexes])
    scalings: dict[str, HpaScaling] = {}
    for index in indexes[time_s[indexes] == last_s[row_workloads]].tolist():
        workload = keys[instance[index]][0]
        minimum = int(np.fmax(min_replicas[index], 1))
        scaling = HpaScaling(minimum, int(max_replicas[index]), (("", int(percents[index])),))
        if scalings.setdefault(workload, scaling) != scaling:
            table.raise_row_error(index, f"another row of {workload} has the same time but other HPA values")
    return scalings
