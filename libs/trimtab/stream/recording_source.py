"""Replaces the watcher in a deployment with no cluster: publishes a recording in real time, with current timestamps."""

import asyncio
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.api.cluster_scoped import NodeLoad
from trimtab.api.records import (
    CLUSTER_SCOPE,
    SCHEMA_VERSION,
    Heartbeat,
    ListCompleted,
    ObjectDeleted,
    OomKill,
    Record,
    RecordBody,
    UsageBatch,
)
from trimtab.api.topics import Partitioner
from trimtab.cluster.freshness import HEARTBEAT_INTERVAL_S
from trimtab.cluster.view import ClusterView
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab.stream.recording import Recording

_PUBLISH_INTERVAL_S = 0.2
_MIN_TIMESTAMP_S = 1e8  # a smaller number of seconds is a duration


class RecordingSource(Processor):
    """Republishes each change under this process's partitions and epoch. After the end, the last state stays fresh."""

    needs_view = False

    def __init__(self, context: ProcessorContext, recording: Recording) -> None:
        super().__init__(context)
        self._recording = recording
        self._is_finished = False

    def is_idle(self, now_s: float) -> bool:
        return self._is_finished

    async def serve(self, publish: PublishFunction) -> None:
        playback = _Playback(self.context, self._recording)
        while True:
            await publish(list(playback.iter_records_until(self.context.get_time_s())))
            self._is_finished = playback.next_record is None
            await asyncio.sleep(_PUBLISH_INTERVAL_S)


class _Playback:
    def __init__(self, context: ProcessorContext, recording: Recording) -> None:
        header = recording.header
        self._context = context
        self._recorded_view = ClusterView(Partitioner(header.settings.cluster, header.partition_count))
        self._published_view = ClusterView(context.view.partitioner)
        self._records = recording.iter_records()
        self.next_record = next(self._records, None)
        self._shift_s = context.get_time_s() - (self.next_record.time_s if self.next_record else 0.0)
        # A later playback on the same topics needs a higher generation, to delete the objects of this one.
        self._generation = int(context.get_time_s())
        # Whether `ListCompleted` has been published, by (is cluster-scoped, kind).
        self._list_completions: dict[tuple[bool, str], bool] = {(True, NodeLoad.KIND): False}
        self._load_revision = 0
        self._next_heartbeat_s: float | None = None

    def iter_records_until(self, now_s: float) -> Iterator[Record]:
        for body in self._iter_due_bodies(now_s):
            epoch = self._context.get_epoch()
            record = Record(SCHEMA_VERSION, self._context.settings.cluster, now_s, body, epoch, self._generation)
            self._published_view.apply_record(record)
            yield record

    def _iter_due_bodies(self, now_s: float) -> Iterator[RecordBody]:
        while (record := self.next_record) and record.time_s + self._shift_s <= now_s:
            yield from self._translate_record(record)
            if self._next_heartbeat_s is None and self._recorded_view.get_stale_reason(record.time_s) is None:
                self._next_heartbeat_s = now_s
            self.next_record = next(self._records, None)
        yield from map(
            self._recorded_view.get_node_load,
            list(self._recorded_view.iter_nodes_with_changed_load(self._load_revision)),
        )
        self._load_revision = self._recorded_view.load_revision
        if self._next_heartbeat_s is not None and now_s >= self._next_heartbeat_s:
            self._next_heartbeat_s = now_s + HEARTBEAT_INTERVAL_S
            yield from self._iter_heartbeats()

    def _translate_record(self, record: Record) -> Iterator[Any]:
        body = record.body
        if isinstance(body, UsageBatch | OomKill):
            yield _shift_timestamps(body, self._shift_s)
        elif isinstance(body, ListCompleted):
            self._list_completions.setdefault((body.partition == CLUSTER_SCOPE, body.kind), False)
        for change in self._recorded_view.apply_record(record):
            item = change.object
            if not isinstance(item, NodeLoad):
                yield (
                    _shift_timestamps(item, self._shift_s)
                    if change.new
                    else ObjectDeleted(item.kind, item.namespace, item.name)
                )

    def _iter_heartbeats(self) -> Iterator[RecordBody]:
        recorded_heartbeat = self._recorded_view.get_freshness(CLUSTER_SCOPE).heartbeat
        for partition in (CLUSTER_SCOPE, *range(self._published_view.partitioner.partition_count)):
            is_cluster_scope = partition == CLUSTER_SCOPE
            kinds = [kind for is_cluster_kind, kind in self._list_completions if is_cluster_kind == is_cluster_scope]
            yield from (
                ListCompleted(partition, kind) for kind in kinds if not self._list_completions[is_cluster_scope, kind]
            )
            object_counts = self._published_view.get_freshness(partition).object_counts
            absent_apis = recorded_heartbeat.absent_apis if recorded_heartbeat else ()
            yield Heartbeat(partition, {kind: object_counts.get(kind, 0) for kind in kinds}, absent_apis=absent_apis)
        self._list_completions = dict.fromkeys(self._list_completions, True)


def _shift_timestamps(value: Any, shift_s: float, field_name: str = "") -> Any:
    """Return `value` with `shift_s` added to every timestamp, which is a large float in a field named `*_s`."""
    if isinstance(value, Struct):
        fields = {field: _shift_timestamps(getattr(value, field), shift_s, field) for field in value.__struct_fields__}
        return replace(value, **fields)
    if type(value) in (list, tuple):
        return type(value)(_shift_timestamps(element, shift_s, field_name) for element in value)
    is_timestamp = field_name.endswith("_s") and isinstance(value, float) and value > _MIN_TIMESTAMP_S
    return value + shift_s if is_timestamp else value
