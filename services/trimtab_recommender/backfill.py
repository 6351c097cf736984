"""Backfills the usage history of workloads from Prometheus.

A namespace's history is built in a separate model, which then replaces the live series atomically. Nothing is added to
existing counts, so neither the overlap with live samples nor a restart during the backfill counts a sample twice.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
import structlog

from trimtab.api.objects import WorkloadId
from trimtab.api.records import OomKill, UsageBatch
from trimtab.cluster.sizing_groups import is_job_group
from trimtab.cluster.view import ClusterView
from trimtab.errors import TrimtabError
from trimtab.prometheus import history
from trimtab.prometheus.client import PrometheusClient, open_client
from trimtab.prometheus.clusters import check_cluster_labels
from trimtab.prometheus.namespaces import NamespaceClient, list_namespaces
from trimtab.prometheus.owners import OwnerResolver
from trimtab.prometheus.source import PrometheusSource
from trimtab.sizing.model import SeriesKey, SizingModel
from trimtab.sizing.usage import UsageColumns
from trimtab.stream.processor import ProcessorContext
from trimtab.units import DAY_S
from trimtab_recommender.history_keys import get_history_key, parse_workload_key, select_node_type_usage
from trimtab_recommender.retention import has_workload
from trimtab_recommender.sample_buffer import SampleBuffer
from trimtab_recommender.vpa_lookup import apply_tuning

log = structlog.get_logger()

_RETRY_INTERVAL_S = 60
_MAX_BUFFERED_OOM_KILLS = 10_000


@dataclass
class SharedPrometheusSource:
    """Shared by all partitions of a process. `lock` serializes their backfills, to limit the server's load."""

    source: PrometheusSource
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class BackfillTarget(Protocol):
    """The part of `Recommender` that a backfill uses."""

    context: ProcessorContext
    view: ClusterView
    model: SizingModel
    backfilled_namespaces: set[str]

    def update_model(self) -> None: ...

    def apply_backfill(self, history_model: SizingModel, keys: list[SeriesKey], namespace: str) -> None: ...


class Backfill:
    def __init__(self, service: BackfillTarget, prometheus: SharedPrometheusSource) -> None:
        self._service, self._prometheus = service, prometheus
        self.is_busy = True
        self._current_namespace = ""
        self._live_batches: list[tuple[UsageBatch, float]] = []
        self._live_oom_kills: deque[tuple[OomKill, float]] = deque(maxlen=_MAX_BUFFERED_OOM_KILLS)

    def buffer_live_record(self, body: UsageBatch | OomKill, sent_s: float) -> None:
        """Buffer `body` if the history that is being read may not include it."""
        if isinstance(body, OomKill):
            self._live_oom_kills.append((body, sent_s))
        elif body.namespace == self._current_namespace:
            self._live_batches.append((body, sent_s))

    async def run(self) -> None:
        """Backfill every namespace of the partition that has not been backfilled, retrying until all succeed."""
        service = self._service
        while service.view.get_stale_reason(service.context.get_time_s(), service.context.partition):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        namespaces = service.view.list_namespaces(service.context.partition)
        pending_namespaces = deque(
            sorted(namespace.name for namespace in namespaces if namespace.name not in service.backfilled_namespaces)
        )
        while pending_namespaces:
            async with self._prometheus.lock, open_client(self._prometheus.source) as client:
                try:
                    await self._backfill_namespaces(client, pending_namespaces)
                    continue
                except TrimtabError as error:
                    log.warning("Prometheus backfill failed", error=str(error), retry_interval_s=_RETRY_INTERVAL_S)
            self.is_busy = False
            await asyncio.sleep(_RETRY_INTERVAL_S)
        self.is_busy = False

    async def _backfill_namespaces(self, client: PrometheusClient, pending_namespaces: deque[str]) -> None:
        now_s = self._service.context.get_time_s()
        await check_cluster_labels(client, now_s)
        available_namespaces = await list_namespaces(client, now_s)
        if not available_namespaces:
            log.warning("no container usage in Prometheus", hint="check the cAdvisor scrape job and the selector")
        while pending_namespaces:
            self._current_namespace = pending_namespaces[0]
            pending_namespaces.rotate(-1)  # So that a failing namespace does not block the others.
            try:
                if self._current_namespace in available_namespaces:
                    await self._backfill_namespace(available_namespaces[self._current_namespace])
            finally:
                self._current_namespace, self._live_batches = "", []
            pending_namespaces.pop()

    async def _backfill_namespace(self, client: NamespaceClient) -> None:
        service, namespace, owners = self._service, client.namespace, OwnerResolver(client.namespace)
        qualified_ids = service.view.get_namespace(namespace).find_qualified_workloads()
        get_workload_key = partial(self._get_workload_key, owners, qualified_ids)
        end_s = float(int(service.context.get_time_s()))
        history_model = SizingModel(service.model.default_algorithm, service.model.safety)
        for name in service.model.algorithms:
            history_model.get_or_add_algorithm(name)
        for day_end_s, step_count in history.split_into_days(client.source, end_s):
            history_model.delete_instances_sampled_before(day_end_s - 2 * DAY_S)
            async for usage in history.read_day(client, owners, get_workload_key, day_end_s, step_count):
                for columns in filter(None, (usage, select_node_type_usage(service.view, usage))):
                    self._prepare_usage(history_model, columns)
                    await asyncio.to_thread(columns.add_to_model, history_model)
        series_count = self._apply_history(history_model, namespace)
        log.info("Prometheus backfill completed", namespace=namespace, series_count=series_count)

    def _get_workload_key(self, owners: OwnerResolver, qualified_ids: dict[WorkloadId, WorkloadId], pod: str) -> str:
        """Return the key that live samples of `pod` have. The view may know more owners than Prometheus, or fewer."""
        view = self._service.view
        base_ids = (WorkloadId(owners.namespace, *owner) for owner in owners.list_owners(pod))
        owner_ids = [qualified_ids.get(base_id, base_id) for base_id in base_ids]
        workload = next(filter(None, map(view.get_workload, owner_ids)), None)
        return get_history_key(self._service.model, view, view.get_workload_id(workload) if workload else owner_ids[-1])

    def _prepare_usage(self, history_model: SizingModel, usage: UsageColumns) -> None:
        history_model.get_or_add_instances(usage.keys)
        self._apply_tuning(history_model, sorted({parse_workload_key(key[0]) for key in usage.keys}))
        # From a series' first live sample on, use the watcher's OOM kills, which have exact times.
        first_live_sample_s = np.array(
            [self._get_first_live_sample_s((workload, container)) for workload, _, container in usage.keys]
        )
        usage.oom_request_bytes[usage.time_s >= first_live_sample_s[usage.instance]] = np.nan

    def _apply_tuning(self, history_model: SizingModel, workloads: Iterable[WorkloadId]) -> None:
        apply_tuning(history_model, self._service.view, self._service.context.settings, workloads)

    def _get_first_live_sample_s(self, key: SeriesKey) -> float:
        live_model = self._service.model
        live_index = live_model.series.index_by_key.get(key)
        return np.inf if live_index is None else float(live_model.series_metadata["first_s"][live_index])

    def _apply_history(self, history_model: SizingModel, namespace: str) -> int:
        service, sample_buffer = self._service, SampleBuffer()
        service.update_model()
        for usage, sent_s in self._live_batches:
            sample_buffer.add_record(usage, sent_s)
        for oom_kill, sent_s in self._live_oom_kills:
            if oom_kill.workload.namespace == namespace:
                sample_buffer.add_record(oom_kill, sent_s)
        if sample_buffer:
            sample_buffer.flush_to_model(history_model, service.view, partial(self._apply_tuning, history_model))
        for name in service.model.algorithms:
            history_model.get_or_add_algorithm(name)
        keys = [
            key
            for key, series_index in history_model.series.index_by_key.items()
            if self._should_replace_series(history_model, key, series_index)
        ]
        service.apply_backfill(history_model, keys, namespace)
        return len(keys)

    def _should_replace_series(self, history_model: SizingModel, key: SeriesKey, series_index: int) -> bool:
        """Return whether `history_model` starts earlier than the live series, and includes its latest OOM kill."""
        live_model, history_metadata = self._service.model, history_model.series_metadata
        if (live_index := live_model.series.index_by_key.get(key)) is None:
            workload = parse_workload_key(key[0])
            return is_job_group(workload) or has_workload(self._service.view, workload)
        if live_model.series_metadata["imported"][live_index]:
            return False
        is_longer = (
            history_metadata["first_s"][series_index]
            < self._get_first_live_sample_s(key) - self._prometheus.source.step_s
        )
        return bool(
            is_longer and history_metadata["oom_s"][series_index] >= live_model.series_metadata["oom_s"][live_index]
        )
