"""Reads a usage file: `time,workload,cpu_cores,memory_bytes`, and some optional columns."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from trimtab.analysis.usage_files import cell_parsers
from trimtab.analysis.usage_files.csv_table import CsvTable
from trimtab.analysis.usage_files.hpa_columns import HPA_COLUMNS, check_hpa_columns, find_latest_scalings
from trimtab.api.objects import UNSET_RESOURCES, Resources
from trimtab.errors import InvalidInputError
from trimtab.files.reader import get_display_name, read_utf8
from trimtab.sizing.model import InstanceKey, SeriesKey
from trimtab.sizing.table import BoolArray, FloatArray, IntArray
from trimtab.sizing.usage import ContainerConfig, UsageColumns, find_repeated_rows, sort_repeated_values
from trimtab.units import GIB

MAX_USAGE_FILE_BYTES = GIB
MAX_SERIES = 100_000  # The model allocates about 3.5 KB for each.
MAX_INSTANCES = 1_000_000
_UNNAMED_CONTAINER = "app"
_SANDBOX_CONTAINER = "pod"  # cAdvisor's label for the pause container, lowercased.
_REQUIRED_COLUMNS = ("time", "workload", "cpu_cores", "memory_bytes")
_REQUEST_COLUMNS = ("request_cpu_cores", "request_memory_bytes")
_LIMIT_COLUMNS = ("limit_cpu_cores", "limit_memory_bytes")
_OPTIONAL_COLUMNS = ("namespace", "pod", "container", "oom", *_REQUEST_COLUMNS, *_LIMIT_COLUMNS, *HPA_COLUMNS)
_NAME_COLUMNS = ("namespace", "workload", "pod", "container")
_AMOUNTS_PER_UNIT = {
    name: 1000 if name.endswith("cores") else 1
    for name in ("cpu_cores", "memory_bytes", *_REQUEST_COLUMNS, *_LIMIT_COLUMNS)
}


def read_usage_file(path: str | Path) -> UsageColumns:
    """Return the usage in `path`, sorted by time.

    Only a named pod's rows with equal times keep their file order; see `UsageColumns.add_to_model`.
    """
    try:
        table = CsvTable(
            read_utf8(path, MAX_USAGE_FILE_BYTES), get_display_name(path), _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS
        )
        if not len(table):
            raise InvalidInputError(f"{get_display_name(path)} has a header but no rows")
        return _parse_usage(table)
    except MemoryError as error:
        raise InvalidInputError(f"{get_display_name(path)} is too large for the available memory") from error


def _parse_usage(table: CsvTable) -> UsageColumns:
    decimal_separator = _detect_decimal_separator(table)
    time_s = _parse_column(table, "time", lambda texts: cell_parsers.parse_timestamps_s(texts, decimal_separator))
    if np.isnan(time_s).any():
        table.raise_row_error(int(np.isnan(time_s).argmax()), "the time is missing")
    is_oom_kill = _parse_column(table, "oom", cell_parsers.parse_booleans) == 1
    keys, instance = _parse_instances(table)
    is_container = _find_container_instances(keys)
    if not is_container.any():
        raise InvalidInputError(f"{table.name} has only sandbox rows, whose container is POD")
    _check_oom_rows(table, keys, is_container, instance, time_s, is_oom_kill)
    scalings = {}
    if check_hpa_columns(table):
        hpa_columns = (
            _parse_column(
                table, name, partial(cell_parsers.parse_positive_integers, is_percent=name.endswith("percent"))
            )
            for name in HPA_COLUMNS
        )
        scalings = find_latest_scalings(table, keys, instance, time_s, *hpa_columns)
    order = np.lexsort((instance, time_s))
    order = order[is_container[instance[order]]]
    keys = list(itertools.compress(keys, is_container))
    instance, time_s = (np.cumsum(is_container) - 1)[instance[order]], time_s[order]

    def parse_amount_column(name: str) -> FloatArray:
        return _parse_column(
            table, name, lambda texts: cell_parsers.parse_amounts(texts, decimal_separator, _AMOUNTS_PER_UNIT[name])
        )[order]

    memory_requests = parse_amount_column("request_memory_bytes")
    requests = _find_latest_resources(keys, instance, time_s, parse_amount_column("request_cpu_cores"), memory_requests)
    limits: dict[SeriesKey, Resources] = {}
    cpu_limits = None
    if has_limits := _check_limit_columns(table):
        cpu_limits, memory_limits = map(parse_amount_column, _LIMIT_COLUMNS)
        limits = _find_latest_limits(keys, instance, time_s, cpu_limits, memory_limits)
        memory_requests = np.fmax(memory_requests, memory_limits)
    container_configs = {
        (workload, container or _UNNAMED_CONTAINER): ContainerConfig(
            resources,
            limits.get((workload, container), UNSET_RESOURCES),
            has_name=bool(container),
            hpa_resources=("cpu",) if workload in scalings else (),
            are_limits_known=has_limits,
            hpa_scaling=scalings.get(workload),
        )
        for (workload, container), resources in requests.items()
    }
    keys = [(workload, pod, container or _UNNAMED_CONTAINER) for workload, pod, container in keys]
    oom_requests = np.where(is_oom_kill[order], np.fmax(memory_requests, 0), np.nan)
    del memory_requests
    usage = UsageColumns(
        keys,
        instance,
        time_s,
        parse_amount_column("cpu_cores"),
        parse_amount_column("memory_bytes"),
        oom_requests,
        container_configs,
        cpu_limits,
    )
    return _split_replicas(table, usage)


def _check_limit_columns(table: CsvTable) -> bool:
    """Return whether `table` states limits. One column alone is rejected, since the QoS class depends on both."""
    missing_names = [name for name in _LIMIT_COLUMNS if name not in table.columns]
    if len(missing_names) == 1:
        raise InvalidInputError(
            f"{table.name} has one limit column but lacks {missing_names[0]}; leave it empty for no limit"
        )
    return not missing_names


def _find_latest_limits(
    keys: list[InstanceKey], instance: IntArray, time_s: FloatArray, *columns: FloatArray
) -> dict[SeriesKey, Resources]:
    """Return the latest limits per series. An empty cell or 0 means no limit, so a removed limit stays removed."""
    latest_limits = _find_latest_resources(keys, instance, time_s, *(np.fmax(column, 0) for column in columns))
    return {
        key: Resources(limits.cpu_millicores or None, limits.memory_bytes or None)
        for key, limits in latest_limits.items()
    }


def _find_container_instances(keys: list[InstanceKey]) -> BoolArray:
    """Return, per key, whether it is a container's usage and not a sandbox's or a pod total.

    An empty container name is a pod total only if its workload also has a named container.
    """
    named_workloads = {workload for workload, _, name in keys if name.lower() not in ("", _SANDBOX_CONTAINER)}
    return np.array(
        [name.lower() != _SANDBOX_CONTAINER if name else workload not in named_workloads for workload, _, name in keys]
    )


def _check_oom_rows(
    table: CsvTable,
    keys: list[InstanceKey],
    is_container: BoolArray,
    instance: IntArray,
    time_s: FloatArray,
    is_oom_kill: BoolArray,
) -> None:
    """Reject an OOM kill that only a pod-total row reports, since ignoring it would undersize the container."""
    pod_total_indexes = np.flatnonzero(is_oom_kill & (~is_container & np.array([not key[2] for key in keys]))[instance])
    if not pod_total_indexes.size:
        return
    container_oom_kills = {
        (keys[instance[index]][0], time_s[index]) for index in np.flatnonzero(is_oom_kill & is_container[instance])
    }
    for index in pod_total_indexes:
        if (keys[instance[index]][0], time_s[index]) not in container_oom_kills:
            table.raise_row_error(
                int(index), "oom is 1, but the row names no container; name the container that was killed"
            )


def _split_replicas(table: CsvTable, usage: UsageColumns) -> UsageColumns:
    """Turn simultaneous rows without a pod name into replicas. Replica N gets each column's Nth highest value."""
    keys, instance = usage.keys, usage.instance
    is_repeat = find_repeated_rows(instance, usage.time_s) & np.array([not pod for _, pod, _ in keys])[instance]
    if not is_repeat.any():
        return usage
    columns = [
        sort_repeated_values(column, is_repeat)
        for column in (usage.cpu_millicores, usage.memory_bytes, usage.oom_request_bytes)
    ]
    rank = np.arange(len(instance))
    rank -= np.maximum.accumulate(np.where(is_repeat, 0, rank))
    is_replica = is_repeat & np.any([column >= 0 for column in columns], axis=0)
    added_counts = np.zeros(len(keys), np.int64)
    np.maximum.at(added_counts, instance[is_replica], rank[is_replica])
    _check_count(table, len(keys) + int(added_counts.sum()), MAX_INSTANCES, "pod containers")
    # Cells are trimmed, so a pod name with a leading space cannot collide with one in the file.
    added_keys = [
        (workload, f" {index}", container)
        for (workload, _, container), count in zip(keys, added_counts.tolist(), strict=True)
        for index in range(count)
    ]
    first_added_indexes = len(keys) + np.cumsum(added_counts) - added_counts
    instance = np.where(is_replica, first_added_indexes[instance] + rank - 1, instance)
    is_retained = is_replica | ~is_repeat
    cpu, memory, oom_requests = (column[is_retained] for column in columns)
    limits = usage.cpu_limit_millicores
    limits = None if limits is None else sort_repeated_values(limits, is_repeat)[is_retained]
    return UsageColumns(
        keys + added_keys,
        instance[is_retained],
        usage.time_s[is_retained],
        cpu,
        memory,
        oom_requests,
        usage.container_configs,
        limits,
    )


def _check_count(table: CsvTable, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidInputError(f"{table.name} has more than the limit of {limit:,} {unit}; split the file by workload")


def _detect_decimal_separator(table: CsvTable) -> str:
    names = [name for name in _AMOUNTS_PER_UNIT if name in table.columns]
    try:
        return cell_parsers.detect_decimal_separator([table.columns[name].texts for name in names], table.separator)
    except cell_parsers.InvalidCellError as error:
        name = next(name for name in names if table.columns[name].texts.index(error.text).as_py() >= 0)
        table.raise_row_error(_find_first_row_index(table, name, error.text), f"{name} {error}")


def _parse_column(table: CsvTable, name: str, parse: Callable[[pa.Array], FloatArray]) -> FloatArray:
    if name not in table.columns:
        return np.full(len(table), np.nan)
    try:
        return parse(table.columns[name].texts)[table.columns[name].codes]
    except cell_parsers.InvalidCellError as error:
        table.raise_row_error(_find_first_row_index(table, name, error.text), f"{name} {error}")


def _find_first_row_index(table: CsvTable, name: str, text: str) -> int:
    column = table.columns[name]
    return int((column.codes == column.texts.index(text).as_py()).argmax())


def _parse_instances(table: CsvTable) -> tuple[list[InstanceKey], IntArray]:
    """Return the instance keys and each row's key index. Keys are sorted, so row order has no effect."""
    if table.columns["workload"].texts.index("").as_py() >= 0:
        table.raise_row_error(_find_first_row_index(table, "workload", ""), "the workload is missing")
    columns = {name: table.columns[name] for name in _NAME_COLUMNS if name in table.columns}
    combined_codes = np.zeros(len(table), np.int64)
    for column in columns.values():
        combined_codes = (
            pa.array(combined_codes * len(column.texts) + column.codes).dictionary_encode().indices.to_numpy()
        )
        combined_codes = combined_codes.astype(np.int64)
    _check_count(table, int(combined_codes.max()) + 1, MAX_INSTANCES, "pod containers")
    representative_indexes = np.zeros(combined_codes.max() + 1, np.int64)
    representative_indexes[combined_codes] = np.arange(len(combined_codes))
    row_counts = np.bincount(combined_codes).tolist()
    texts = {
        name: _normalize_spelling(column.texts.take(column.codes[representative_indexes]).to_pylist(), row_counts)
        for name, column in columns.items()
    }
    instance_keys = [
        (
            f"{namespace}/{workload}" if namespace else workload,
            pod,
            "" if cell_parsers.is_missing_name(container) else container,
        )
        for namespace, workload, pod, container in zip(
            *(texts.get(name, [""] * len(representative_indexes)) for name in _NAME_COLUMNS), strict=True
        )
    ]
    _check_count(table, len({key[::2] for key in instance_keys}), MAX_SERIES, "workload containers")
    index_by_key = {key: index for index, key in enumerate(sorted(set(instance_keys)))}
    return list(index_by_key), np.array([index_by_key[key] for key in instance_keys])[combined_codes]


def _normalize_spelling(names: list[str], row_counts: list[int]) -> list[str]:
    """Replace names that differ only in case by their most frequent spelling.

    Kubernetes names are lowercase, so `Web` beside `web` is a spreadsheet's autocorrection. Lowercasing everything
    would be wrong, because a name may include a kind.
    """
    names = [unicodedata.normalize("NFC", name) for name in names]
    row_counts_by_name = Counter[str]()
    for name, count in zip(names, row_counts, strict=True):
        row_counts_by_name[name] += count
    canonical_names = {
        name.lower(): name for name in sorted(row_counts_by_name, key=lambda name: (row_counts_by_name[name], name))
    }
    return [canonical_names[name.lower()] for name in names]


def _find_latest_resources(
    keys: list[InstanceKey], instance: IntArray, time_s: FloatArray, *columns: FloatArray
) -> dict[SeriesKey, Resources]:
    """Return, per series, the maximum of the most recent values in `columns`, which are CPU and memory."""

    def find_latest_amounts(values: FloatArray) -> dict[SeriesKey, int]:
        valid_indexes = np.flatnonzero(values >= 0)
        last_s = np.full(len(keys), -np.inf)
        np.maximum.at(last_s, instance[valid_indexes], time_s[valid_indexes])
        latest_indexes = valid_indexes[time_s[valid_indexes] == last_s[instance[valid_indexes]]]
        return {
            keys[instance[index]][::2]: int(values[index])
            for index in latest_indexes[np.lexsort((values[latest_indexes], time_s[latest_indexes]))]
        }

    cpu, memory = map(find_latest_amounts, columns)
    return {key[::2]: Resources(cpu.get(key[::2]), memory.get(key[::2])) for key in keys}
