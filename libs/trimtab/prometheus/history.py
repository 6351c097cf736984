"""Reads the usage history of one namespace, one day at a time."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from functools import partial
from itertools import chain

import numpy as np

from trimtab.prometheus.client import PrometheusSeries, get_pod_and_container
from trimtab.prometheus.clusters import check_namespace_series
from trimtab.prometheus.namespaces import (
    CONTAINER_LABELS,
    CONTAINER_MATCHERS,
    MEMORY_METRIC,
    NamespaceClient,
    QueryBuilder,
    SelectorBuilder,
)
from trimtab.prometheus.owners import OwnerResolver
from trimtab.prometheus.pod_specs import CONTAINER_METRIC_PREFIXES
from trimtab.prometheus.source import PrometheusSource
from trimtab.sizing.table import FloatArray
from trimtab.sizing.usage import MIN_THROTTLED_PERIOD_RATIO, UsageColumns
from trimtab.units import DAY_S

WorkloadKeyLookup = Callable[[str], str]  # From a pod's name.

_CPU_METRIC = "container_cpu_usage_seconds_total"
_MAX_POINTS_PER_QUERY = 500_000
_SLOW_SCRAPE_WINDOW_S = 900


def split_into_days(source: PrometheusSource, end_s: float) -> list[tuple[float, int]]:
    """Return the end time and the step count of each day of the history, oldest first."""
    step_count, steps_per_day = math.ceil(source.history_s / source.step_s), DAY_S // source.step_s
    return [
        (end_s - offset * source.step_s, min(steps_per_day, step_count - offset))
        for offset in range(0, step_count, steps_per_day)
    ][::-1]


async def read_day(
    client: NamespaceClient, owners: OwnerResolver, get_workload_key: WorkloadKeyLookup, end_s: float, step_count: int
) -> AsyncIterator[UsageColumns]:
    """Yield the usage of `step_count` steps up to `end_s`, in several chunks for a large namespace.

    A sample represents the step that ends at its time. `owners` is updated before the first chunk.
    """
    step_s = client.source.step_s
    series_counts = await client.query_instant(
        lambda select: f"count({_build_usage_query('last_over_time', MEMORY_METRIC, step_count * step_s, select)})",
        end_s,
    )
    if not series_counts:
        return
    await owners.load_owners(client, step_count * step_s, end_s)
    await check_namespace_series(client, owners, end_s)
    steps_per_chunk = max(1, _MAX_POINTS_PER_QUERY // int(sum(series.value[1] for series in series_counts)))
    times_s = end_s - step_s * np.arange(step_count, dtype=np.float64)[::-1]
    for start in range(0, step_count, steps_per_chunk):
        chunk_times_s = times_s[start : start + steps_per_chunk]
        columns = await _read_columns(client, owners, chunk_times_s)
        yield _build_usage_columns(get_workload_key, chunk_times_s, step_s, *columns)


async def _read_columns(
    client: NamespaceClient, owners: OwnerResolver, times_s: FloatArray
) -> list[list[PrometheusSeries]]:
    """Return the `columns` of `_build_usage_columns`."""
    step_s = client.source.step_s

    async def query_containers(build_query: QueryBuilder) -> list[PrometheusSeries]:
        # Take the maximum: a container may be scraped twice, and a restarted one temporarily has two series.
        return await client.query_range(
            lambda select: f"max by ({CONTAINER_LABELS}) ({build_query(select)})", times_s[0], times_s[-1]
        )

    cpu, memory, cpu_limits, throttling, *oom_kills = await asyncio.gather(
        query_containers(partial(_build_usage_query, "rate", _CPU_METRIC, step_s)),
        query_containers(partial(_build_usage_query, "max_over_time", MEMORY_METRIC, step_s)),
        query_containers(_build_cpu_limit_query),
        query_containers(partial(_build_throttling_query, step_s)),
        *(
            query_containers(partial(_build_oom_kill_query, prefix, step_s))
            for prefix in CONTAINER_METRIC_PREFIXES.values()
        ),
    )
    if memory and _count_points(cpu) < _count_points(memory) / 2:  # A rate needs two scrapes within its window.
        cpu += await query_containers(partial(_build_slow_scrape_query, step_s))
    if batch_pods := {pod for pod, _ in map(get_pod_and_container, cpu) if owners.is_batch_pod(pod)}:
        # `rate` averages over the whole step, however briefly the container ran. `deriv` covers only its samples.
        slopes = await query_containers(partial(_build_usage_query, "deriv", _CPU_METRIC, step_s))
        cpu += [series for series in slopes if series.metric.get("pod") in batch_pods]
    return [cpu, memory, list(chain.from_iterable(oom_kills)), cpu_limits, throttling]


def _build_usage_query(function: str, metric: str, window_s: int, select: SelectorBuilder) -> str:
    return f"{function}({select(metric, *CONTAINER_MATCHERS)}[{window_s}s])"


def _build_slow_scrape_query(step_s: int, select: SelectorBuilder) -> str:
    """Return a query for the CPU usage in the steps that have exactly one scrape."""
    last_rate = _build_usage_query("irate", _CPU_METRIC, step_s + _SLOW_SCRAPE_WINDOW_S, select)
    return f"{last_rate} and {_build_usage_query('count_over_time', _CPU_METRIC, step_s, select)} == 1"


def _build_cpu_limit_query(select: SelectorBuilder) -> str:
    metrics = (f"{prefix}_resource_limits" for prefix in CONTAINER_METRIC_PREFIXES.values())
    return " or ".join(select(metric, 'resource="cpu"') for metric in metrics)


def _build_throttling_query(step_s: int, select: SelectorBuilder) -> str:
    """Return a query for the ratio of throttled CFS periods, where it reaches `MIN_THROTTLED_PERIOD_RATIO`."""
    ratios = (
        " / ".join(
            _build_usage_query(function, f"container_cpu_cfs_{name}_total", window_s, select)
            for name in ("throttled_periods", "periods")
        )
        for function, window_s in (("rate", step_s), ("irate", step_s + _SLOW_SCRAPE_WINDOW_S))
    )
    return f"({' or '.join(ratios)}) >= {MIN_THROTTLED_PERIOD_RATIO}"


def _build_oom_kill_query(metric_prefix: str, step_s: int, select: SelectorBuilder) -> str:
    """Return a query with a point per OOM kill, whose value is the memory limit, else the request, else 0."""

    def build_container_query(metric: str, *matchers: str, offset: str = "") -> str:
        return f"max by ({CONTAINER_LABELS}) ({select(f'{metric_prefix}_{metric}', *matchers)}{offset})"

    restart_count = build_container_query("status_restarts_total")
    previous_restart_count = build_container_query("status_restarts_total", offset=f" offset {step_s}s")
    oom_reason = build_container_query("status_last_terminated_reason", 'reason="OOMKilled"')
    # After SIGTERM, that reason reports an earlier kill of a child process.
    last_terminated_by_oom = f"({oom_reason} unless {build_container_query('status_last_terminated_exitcode')} == 143)"
    # A Job's container is not restarted, so its OOM kill appears only in its terminated state. Its pod may be deleted
    # before the step ends.
    terminated_selector = select(f"{metric_prefix}_status_terminated_reason", 'reason="OOMKilled"')
    terminated_by_oom = f"max by ({CONTAINER_LABELS}) (max_over_time({terminated_selector}[{step_s}s]))"
    previously_terminated_by_oom = build_container_query(
        "status_terminated_reason", 'reason="OOMKilled"', offset=f" offset {step_s}s"
    )
    oom_kill_condition = (
        f"(({restart_count} > {previous_restart_count} and {last_terminated_by_oom} == 1) "
        f"or ({terminated_by_oom} == 1 unless {previously_terminated_by_oom} == 1))"
    )
    limit_selector = select(f"{metric_prefix}_resource_limits", 'resource="memory"')
    limit = f"max by ({CONTAINER_LABELS}) (last_over_time({limit_selector}[{step_s}s]) or {limit_selector})"
    request = build_container_query("resource_requests", 'resource="memory"')
    return f"(({limit} or {request}) and {oom_kill_condition}) or 0 * {oom_kill_condition}"


def _count_points(series_list: list[PrometheusSeries]) -> int:
    return sum(len(series.values) for series in series_list)


def _build_usage_columns(
    get_workload_key: WorkloadKeyLookup, times_s: FloatArray, step_s: int, *columns: list[PrometheusSeries]
) -> UsageColumns:
    """Join `columns`: CPU, memory and OOM kills, whose points create rows, then CPU limits and throttling."""
    container_keys = sorted({get_pod_and_container(series) for series in chain(*columns[:3])})
    index_by_key = {key: index for index, key in enumerate(container_keys)}
    grids = np.full((len(columns), len(times_s), len(index_by_key)), np.nan)
    for grid, column in zip(grids, columns, strict=True):
        for series in column:
            if get_pod_and_container(series) not in index_by_key:
                continue
            point_times_s, values = np.fromiter(chain.from_iterable(series.values), np.float64).reshape(-1, 2).T
            step_indexes = np.round((point_times_s - times_s[0]) / step_s).astype(np.int64)
            is_in_range = (step_indexes >= 0) & (step_indexes < len(times_s))  # A caching proxy may shift the range.
            cells = step_indexes[is_in_range], index_by_key[get_pod_and_container(series)]
            grid[cells] = np.fmax(grid[cells], values[is_in_range])
    step_index, instance = np.nonzero(~np.isnan(grids[:3]).all(axis=0))
    cores, memory, oom_kills, limit_cores, throttled_ratio = grids[:, step_index, instance]
    keys = [(get_workload_key(pod), pod, container) for pod, container in index_by_key]
    cpu, cpu_limits = np.round(cores * 1000, 3), np.round(limit_cores * 1000, 3)
    return UsageColumns(keys, instance, times_s[step_index], cpu, memory, oom_kills, {}, cpu_limits, throttled_ratio)
