"""Builds a sizing report from Prometheus, without access to the cluster."""

import dataclasses
from collections.abc import Callable

import numpy as np

from trimtab.analysis.run_time import set_mean_replica_count
from trimtab.analysis.sizing_report import SizingReportRow, build_sizing_report
from trimtab.errors import InvalidInputError
from trimtab.prometheus import history
from trimtab.prometheus.activity import NamespaceActivity
from trimtab.prometheus.client import open_client
from trimtab.prometheus.clusters import check_cluster_labels
from trimtab.prometheus.container_config import read_container_configs
from trimtab.prometheus.hpas import ReportedHpa, read_hpas
from trimtab.prometheus.namespaces import NamespaceClient, list_namespaces
from trimtab.prometheus.owners import OwnerResolver
from trimtab.prometheus.source import PrometheusSource
from trimtab.sizing.model import SeriesKey, SizingModel
from trimtab.sizing.usage import find_throttled_series
from trimtab.units import DAY_S, format_duration

ProgressCallback = Callable[[int, int], None]  # Days read, and days to read, over all namespaces.


async def build_prometheus_report(
    source: PrometheusSource,
    create_model: Callable[[], SizingModel],
    namespace: str | None,
    now_s: float,
    report_progress: ProgressCallback,
) -> list[SizingReportRow]:
    """Return the rows for `namespace`, or for all namespaces if `None`. Workloads are named `namespace/Kind/name`."""
    end_s = now_s // source.step_s * source.step_s  # On a fixed grid, so that a second run sees the same samples.
    days = history.split_into_days(source, end_s)
    rows: list[SizingReportRow] = []
    async with open_client(source) as client:
        await check_cluster_labels(client, end_s)
        namespace_clients = [
            namespace_client
            for name, namespace_client in (await list_namespaces(client, end_s)).items()
            if not namespace or name == namespace
        ]
        for namespace_index, namespace_client in enumerate(namespace_clients):
            builder = _NamespaceReportBuilder(
                namespace_client, create_model(), await read_hpas(namespace_client, end_s)
            )
            for day_index, (day_end_s, step_count) in enumerate(days):
                report_progress(namespace_index * len(days) + day_index, len(namespace_clients) * len(days))
                await builder.read_day(day_end_s, step_count)
            rows += await builder.build_rows(end_s)
    if not rows:
        scope = f"namespace {namespace}" if namespace else "any namespace"
        raise InvalidInputError(
            f"Prometheus at {source.redacted_url} has no recent container_memory_working_set_bytes for {scope} "
            f"(read: the last {format_duration(source.history_s)}); check that it scrapes cAdvisor, and the selector"
        )
    return rows


class _NamespaceReportBuilder:
    def __init__(self, client: NamespaceClient, model: SizingModel, hpas: dict[str, ReportedHpa]) -> None:
        self._client, self._model, self._hpas = client, model, hpas
        self._owners = OwnerResolver(client.namespace)
        self._activity = NamespaceActivity()
        self._throttled_keys: set[SeriesKey] = set()

    async def read_day(self, end_s: float, step_count: int) -> None:
        self._model.delete_instances_sampled_before(end_s - 2 * DAY_S)
        async for usage in history.read_day(
            self._client, self._owners, self._owners.get_workload_key, end_s, step_count
        ):
            usage.track_demand(self._model, {workload for workload, hpa in self._hpas.items() if hpa.scaling})
            usage.add_to_model(self._model)
            self._activity.add_usage(usage)
            self._throttled_keys |= find_throttled_series(usage)

    async def build_rows(self, end_s: float) -> list[SizingReportRow]:
        """Omit removed containers, and workloads other than CronJobs that have no sample in the last day."""
        model = self._model
        last_sample_s = model.series_metadata["last_s"]
        workloads = [
            workload
            for workload, series_indexes in model.workloads.items()
            if last_sample_s[list(series_indexes.values())].max() >= end_s - DAY_S or "/CronJob/" in workload
        ]
        if not workloads:
            return []
        configs = await read_container_configs(self._client, self._owners, self._activity, workloads, self._hpas, end_s)
        removed_indexes = [index for key, index in model.series.index_by_key.items() if key not in configs]
        model.delete_series(np.array(removed_indexes, np.int64))
        if not model.workloads:
            return []
        rows = build_sizing_report(model, configs, end_s, self._throttled_keys)
        return [self._describe_batch_runs(row, end_s) for row in rows]

    def _describe_batch_runs(self, row: SizingReportRow, end_s: float) -> SizingReportRow:
        """Set `mean_replica_count` if the pods of `row` run to completion. A group of one run keeps that run's name."""
        pods, source = self._activity.pods_by_workload[row.workload], self._client.source
        if not all(map(self._owners.is_batch_pod, pods)):
            return row
        container = row.recommendation.container
        # On average, a run covers half of its first and half of its last step.
        step_counts = (max(pod[container].sample_count - 1, 0.5) for pod in pods.values() if container in pod)
        run_time_s = source.step_s * sum(step_counts)
        # Prometheus may retain less than the requested history.
        history_s = max(end_s - self._activity.first_s + source.step_s, min(DAY_S, source.history_s))
        mean_count = run_time_s / history_s
        workload, *other_workloads = {self._owners.list_owners(pod)[-1] for pod in pods}
        return dataclasses.replace(
            set_mean_replica_count(row, mean_count),
            workload=row.workload if other_workloads else "/".join((self._client.namespace, *workload)),
        )
