"""Publishes the records of one watch session, and tracks the objects that it has published."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from itertools import chain

import structlog

from trimtab.api.annotations import UNREADABLE
from trimtab.api.cluster_scoped import Lease, Node, NodeLoad
from trimtab.api.objects import KubeObject, Pod
from trimtab.api.records import (
    CLUSTER_SCOPE,
    SCHEMA_VERSION,
    Heartbeat,
    ListCompleted,
    ObjectDeleted,
    Record,
    RecordBody,
    UsageFailure,
)
from trimtab.cluster.freshness import ObjectName
from trimtab.cluster.view import ClusterView
from trimtab.errors import TrimtabError
from trimtab.kube.conversion import is_relevant_object
from trimtab.kube.conversion.placeholders import KINDS_WITHOUT_SAFE_PLACEHOLDER
from trimtab.stream.processor import ProcessorContext, PublishFunction
from trimtab_watcher.oom_kill_detector import OomKillDetector
from trimtab_watcher.published_objects import PublishedObjects

PUBLISH_TIMEOUT_S = 30.0

log = structlog.get_logger()


class RecordsUnconfirmedError(Exception):
    """It is unknown which records were delivered, so every kind must be listed again in a new generation."""


class RecordPublisher:
    """Updates `view` and publishes the same change under one lock.

    A heartbeat's object counts therefore always match the records before it. There is no queue, so slow publishing
    applies backpressure to the watches.
    """

    def __init__(
        self,
        context: ProcessorContext,
        publish: PublishFunction,
        generation: int,
        oom_kill_detector: OomKillDetector,
        sequence: Iterator[int],
        published_objects: PublishedObjects,
    ) -> None:
        self.view = ClusterView(context.view.partitioner)
        self._context = context
        self._publish = publish
        self._epoch = context.get_epoch()
        self._generation = generation
        self._sequence = sequence
        self._oom_kill_detector = oom_kill_detector
        self._published_objects = published_objects
        self._lock = asyncio.Lock()
        self._failure_reason = ""
        self._listed_kinds: dict[str, bool] = {}  # the value is whether the kind is namespaced
        self._unreadable_reasons: dict[tuple[str, str, str], str] = {}
        # Only a view that holds some of the partitions needs `NodeLoad` records.
        self._publishes_node_loads = context.view.partitioner.partition_count > 1
        self._load_revision = 0
        self._changed_nodes: set[str] = set()

    def close(self) -> None:
        """Free the view before the next session builds its own; the error that ended this one still references it."""
        self.view = ClusterView(self.view.partitioner)
        self._failure_reason = self._failure_reason or "the watch session has ended"

    async def publish_objects(self, items: Iterable[tuple[KubeObject, bool]]) -> None:
        """Publish the objects that have changed. `items` pairs each object with whether it still exists."""
        async with self._collect_and_publish() as pending_bodies:
            for item, exists in items:
                if is_relevant_object(item) and not self._is_outdated_lease(item):
                    pending_bodies += self._store_object(item.kind, item.namespace, item.name, item if exists else None)

    async def complete_list(self, kind: str, is_namespaced: bool, listed_names: set[ObjectName]) -> None:
        """Delete the objects of `kind` that are not in `listed_names`, including any deleted while no watcher ran."""
        async with self._collect_and_publish() as pending_bodies:
            pending_bodies += self._reconcile_list(kind, is_namespaced, listed_names)

    async def delete_unwatched_kinds(self, watched_kinds: set[str]) -> None:
        """Delete the objects that an earlier watcher published for kinds outside `watched_kinds`."""
        for kind, is_namespaced in sorted(self._published_objects.get_kind_scopes().items()):
            if kind not in watched_kinds and not (kind == NodeLoad.KIND and self._publishes_node_loads):
                await self.complete_list(kind, is_namespaced, set())

    async def publish_bodies(self, bodies: Iterable[RecordBody]) -> None:
        async with self._collect_and_publish() as pending_bodies:
            pending_bodies += bodies

    async def flush_deferred_records(self) -> None:
        """Publish the deferred OOM kills and node loads. Deferring coalesces many changes of a load into one record."""
        async with self._collect_and_publish() as pending_bodies:
            pending_bodies += self._pop_deferred_bodies()

    async def publish_heartbeats(
        self,
        unhealthy_kinds: Mapping[str, str],
        absent_apis: tuple[str, ...],
        usage_failure: UsageFailure | None = None,
    ) -> None:
        async with self._collect_and_publish() as pending_bodies:
            pending_bodies += self._pop_deferred_bodies()
            pending_bodies += (
                self._build_heartbeat(partition, unhealthy_kinds, absent_apis, usage_failure)
                for partition in (*self._list_partitions(True), CLUSTER_SCOPE)
            )

    @asynccontextmanager
    async def _collect_and_publish(self) -> AsyncIterator[list[RecordBody]]:
        """Yield a list for the caller to fill while the lock is held, then publish its contents."""
        async with self._lock:
            if self._failure_reason:  # After a possible loss, a heartbeat would wrongly mark the view as fresh.
                raise RecordsUnconfirmedError(self._failure_reason)
            pending_bodies: list[RecordBody] = []
            yield pending_bodies
            if not pending_bodies:
                return
            cluster, now_s = self._context.settings.cluster, self._context.get_time_s()
            records = [
                Record(SCHEMA_VERSION, cluster, now_s, body, self._epoch, self._generation, next(self._sequence))
                for body in pending_bodies
            ]
            try:
                async with asyncio.timeout(PUBLISH_TIMEOUT_S):
                    await self._publish(records)
            except (TrimtabError, TimeoutError) as error:
                self._failure_reason = str(error) or "publish timed out"
                raise RecordsUnconfirmedError(self._failure_reason) from error

    def _store_object(self, kind: str, namespace: str, name: str, item: KubeObject | None) -> list[RecordBody]:
        change = self.view.store_object(kind, namespace, name, item)
        if change is None:
            return []
        if self._unreadable_reasons:
            self._unreadable_reasons.pop((kind, namespace, name), None)
        if kind == Node.KIND and self._publishes_node_loads:
            self._changed_nodes.add(name)
        if item is None:
            return [ObjectDeleted(kind, namespace, name)]
        if change.old is None:
            self._published_objects.add_object(item)
        if cause := item.annotations.get(UNREADABLE):
            log.warning("unreadable object", kind=kind, namespace=namespace, name=name, cause=cause)
            if kind in KINDS_WITHOUT_SAFE_PLACEHOLDER:
                self._unreadable_reasons[kind, namespace, name] = f"{name} cannot be read: {cause}"
        pending_bodies: list[RecordBody] = [item]  # type: ignore[list-item]
        if isinstance(item, Pod) and item.container_statuses:
            pending_bodies += self._oom_kill_detector.detect_kills(
                item, change.old if isinstance(change.old, Pod) else None, self.view
            )
        return pending_bodies

    def _is_outdated_lease(self, item: KubeObject) -> bool:
        """Leases of one name in two namespaces share a key, and an abandoned one must not hide an active one."""
        if not isinstance(item, Lease) or (stored_lease := self.view.get_objects(Lease).get(item.name)) is None:
            return False
        return stored_lease.lease_namespace != item.lease_namespace and stored_lease.renewed_s > item.renewed_s

    def _reconcile_list(self, kind: str, is_namespaced: bool, listed_names: set[ObjectName]) -> Iterator[RecordBody]:
        is_first_list = kind not in self._listed_kinds
        known_names = chain(
            _iter_object_names(self.view, kind), self._published_objects.iter_names(kind) if is_first_list else ()
        )
        for namespace, name in sorted({object_name for object_name in known_names if object_name not in listed_names}):
            yield from self._store_object(kind, namespace, name, None) or [ObjectDeleted(kind, namespace, name)]
        # Later lists of this generation are compared with `view`, and only their differences are published.
        if is_first_list:
            self._listed_kinds[kind] = is_namespaced
            yield from (ListCompleted(partition, kind) for partition in self._list_partitions(is_namespaced))

    def _pop_deferred_bodies(self) -> Iterator[RecordBody]:
        yield from self._oom_kill_detector.pop_deferred_kills(self.view)
        yield from self._oom_kill_detector.pop_blocked_starts(self.view, self._context.get_time_s())
        if not (self._publishes_node_loads and Pod.KIND in self._listed_kinds and Node.KIND in self._listed_kinds):
            return
        node_names = self._changed_nodes.union(self.view.iter_nodes_with_changed_load(self._load_revision))
        self._changed_nodes, self._load_revision = set(), self.view.load_revision
        for node_name in sorted(node_names):
            yield from self._store_object(
                NodeLoad.KIND,
                "",
                node_name,
                self.view.get_node_load(node_name) if node_name in self.view.nodes else None,
            )
        if NodeLoad.KIND not in self._listed_kinds:
            yield from self._reconcile_list(NodeLoad.KIND, False, set(_iter_object_names(self.view, NodeLoad.KIND)))

    def _build_heartbeat(
        self,
        partition: int,
        unhealthy_kinds: Mapping[str, str],
        absent_apis: tuple[str, ...],
        usage_failure: UsageFailure | None,
    ) -> Heartbeat:
        object_counts = self.view.get_freshness(partition).object_counts
        kinds = (
            kind for kind, is_namespaced in self._listed_kinds.items() if is_namespaced == (partition != CLUSTER_SCOPE)
        )
        unreadable_kinds = {
            kind: cause
            for (kind, namespace, _), cause in self._unreadable_reasons.items()
            if self.view.get_partition(namespace) == partition
        }
        return Heartbeat(
            partition,
            {kind: object_counts.get(kind, 0) for kind in sorted(kinds)},
            {**unhealthy_kinds, **unreadable_kinds},
            absent_apis,
            usage_failure if partition == CLUSTER_SCOPE else None,
        )

    def _list_partitions(self, is_namespaced: bool) -> Iterable[int]:
        return range(self.view.partitioner.partition_count) if is_namespaced else (CLUSTER_SCOPE,)


def _iter_object_names(view: ClusterView, kind: str) -> Iterator[ObjectName]:
    stores = (("", view), *view.namespaces.items())
    return ((namespace, name) for namespace, store in stores for name in store.by_kind.get(kind, ()))
