"""Runs services that communicate through Kafka, so that each can be deployed, scale and fail independently."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.records import CLUSTER_SCOPE, DeadLetter, EffectiveSettings, Heartbeat, Record
from trimtab.api.topics import SINGLE_PARTITION_TOPICS, Topic
from trimtab.cluster.freshness import HEARTBEAT_TIMEOUT_S
from trimtab.errors import AccessDeniedError, InvalidInputError, UnavailableError
from trimtab.settings import Settings
from trimtab.stream.driver import VIEW_TOPICS, Driver
from trimtab.stream.identity import check_topics_uid
from trimtab.stream.kafka.dead_letters import NO_OFFSET, DeadLetterReporter
from trimtab.stream.kafka.dry_run import DryRunWatcherLease, get_key_scope, scale_live_epoch
from trimtab.stream.kafka.lag_monitor import GroupOffsets, LagMonitor
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.reader import KafkaReader, Offsets, PartitionKey
from trimtab.stream.kafka.serialization import IncomingMessage, OutgoingMessage, deserialize_message
from trimtab.stream.kafka.topics import LOOKBACK_S, prepare_topics
from trimtab.stream.kafka.writer import KafkaWriter
from trimtab.stream.processor import Processor
from trimtab.stream.runner import TICK_S, ProcessorRunner, ServiceDefinition

if TYPE_CHECKING:
    from trimtab.store.bucket import StorageBucket
    from trimtab.stream.kafka.consumer_group import ConsumerGroup

_DEAD_LETTERS_KEY = (Topic.DEAD_LETTERS, 0)
_CATCH_UP_POLL_INTERVAL_S = 0.02


class KafkaDriver(Driver):
    """`partition_count` is the result of `prepare_topics`. With `is_read_only`, not even dead letters are written."""

    def __init__(
        self,
        services: Sequence[ServiceDefinition],
        settings: Settings,
        options: KafkaOptions,
        partition_count: int,
        bucket: "StorageBucket | None" = None,
        snapshot_interval_s: float = 60.0,
        *,
        is_read_only: bool = False,
    ) -> None:
        # The watcher publishes `NodeLoad` records only if there is more than one partition.
        has_all_namespaces = partition_count == 1 or any(
            service.processor_class.needs_view and not service.processor_class.is_partitioned for service in services
        )
        super().__init__(services, settings, partition_count=partition_count, has_all_namespaces=has_all_namespaces)
        self.options, self.bucket, self._snapshot_interval_s = options, bucket, snapshot_interval_s
        self.reader = KafkaReader(options, self._iter_subscriptions, self._on_messages, self._on_read_error)
        self.has_skipped_dry_run = False
        key_scope = get_key_scope(settings.cluster, dry_run=settings.dry_run)
        self._writer = KafkaWriter(options, self.view.partitioner, self._on_oversized, key_scope)
        self._dry_run_scope = get_key_scope(settings.cluster, dry_run=True)
        self._dry_run_key_prefix = f"{self._dry_run_scope}|".encode()
        self._dry_run_lease = DryRunWatcherLease(self.get_time_s)
        self._is_read_only = is_read_only
        self._keeps_default_vpa_status = any(service.processor_class.needs_default_vpa_status for service in services)
        self._dead_letters = DeadLetterReporter()
        self._lag_monitor = LagMonitor(self, self.reader, self._get_group_offsets)
        self._view_offsets: Offsets = {}
        # The end offsets at subscription. A heartbeat before them may count objects that compaction has removed.
        self._initial_view_end_offsets: Offsets = {}
        self._groups: list[ConsumerGroup] = []
        for service in services:
            if service.processor_class.is_partitioned:
                self._add_consumer_group(service)
            elif settings.dry_run and service.publishes_objects:
                self.add_runner(replace(service, lease=self._dry_run_lease))
            else:
                self.add_runner(service)

    async def open(self) -> None:
        """Retry each step: `prepare_topics` has verified the address, but the broker may be busy with new topics."""
        supervisor = self.supervisor
        await supervisor.retry_until_available("connect to Kafka", self.reader.open)
        if not self._is_read_only:
            await supervisor.retry_until_available("connect to Kafka", self._writer.open)
            self._dead_letters.offsets |= await supervisor.retry_until_available(
                "read from Kafka", lambda: self.reader.fetch_start_offsets([_DEAD_LETTERS_KEY])
            )
            supervisor.spawn_task(self._run_report_loop())
            supervisor.spawn_task(self._lag_monitor.run())
        for runner in self.runners:
            await supervisor.retry_until_available("read from Kafka", partial(self._subscribe_runner, runner))
            self.start_runner(runner)
        self.reader.request_reassignment()
        supervisor.spawn_task(self.reader.run())
        for group in self._groups:
            group.start(self._snapshot_interval_s)

    async def close(self) -> None:
        if not self.supervisor.has_failed:
            await asyncio.gather(*(group.save_snapshots() for group in self._groups))
        await asyncio.gather(self.reader.close(), self._writer.close())

    async def send_records(self, records: list[Record]) -> None:
        await self._writer.send_records(records)

    async def wait_until_caught_up(self, runner: ProcessorRunner) -> None:
        view_keys = self._list_view_keys(runner)
        await self.supervisor.retry_until_available("read from Kafka", partial(self._subscribe_runner, runner))
        end_offsets = await self.supervisor.retry_until_available(
            "read from Kafka", lambda: self.reader.fetch_end_offsets({*view_keys, *runner.offsets})
        )
        subscribed_keys = [(self._view_offsets, key) for key in view_keys]
        subscribed_keys += [(runner.offsets, key) for key in runner.offsets]
        while any(offsets[key] < end_offsets[key] for offsets, key in subscribed_keys):  # noqa: ASYNC110
            await asyncio.sleep(_CATCH_UP_POLL_INTERVAL_S)

    def remove_runner(self, runner: ProcessorRunner) -> None:
        super().remove_runner(runner)
        partition = runner.partition
        if (
            partition is not None
            and not self.view.has_all_namespaces
            and all(other_runner.partition != partition for other_runner in self.runners)
        ):
            self._view_offsets.pop((Topic.OBJECTS, partition), None)
            self.view.drop_partition(partition)
        self.reader.request_reassignment()

    def get_unready_reason(self) -> str | None:
        for group in self._groups:
            if not group.has_joined:
                return f"{group.service.name} is joining its consumer group"
        return super().get_unready_reason()

    def _add_consumer_group(self, service: ServiceDefinition) -> None:
        from trimtab.stream.kafka.consumer_group import ConsumerGroup  # Faust costs half a second and 30 MB.

        self._groups.append(ConsumerGroup(self, service, self.reader, self._lag_monitor, self._decode_or_report))

    def _get_group_offsets(self) -> GroupOffsets:
        return {
            (Topic.METRICS, partition): assignment.offset
            for group in self._groups
            if group.consumes_metrics
            for partition, assignment in group.assigned_partitions.items()
        }

    def _decode_or_report(self, message: IncomingMessage, key: PartitionKey) -> Record | None:
        try:
            return self._decode_message(message, key)
        except InvalidInputError as error:
            self._dead_letters.report_unreadable_record(key, message.offset, str(error), message.value)
            topic, partition = key
            if topic in VIEW_TOPICS and message.offset >= self._view_offsets.get(key, message.offset + 1):
                self.view.get_freshness(CLUSTER_SCOPE if topic is Topic.NODES else partition).mark_record_lost()
            return None

    def _decode_message(self, message: IncomingMessage, key: PartitionKey) -> Record | None:
        if not (message.key or b"").startswith(self._dry_run_key_prefix):
            record = deserialize_message(message, *key, self.view.partitioner)
            return scale_live_epoch(record) if record and self.settings.dry_run else record
        if self.settings.dry_run:
            return deserialize_message(message, *key, self.view.partitioner, self._dry_run_scope)
        self.has_skipped_dry_run = True
        return None

    def _list_partition_keys(self, topic: Topic, runner: ProcessorRunner) -> list[PartitionKey]:
        if topic in SINGLE_PARTITION_TOPICS:
            return [(topic, 0)]
        if runner.partition is None:
            return [(topic, partition) for partition in range(self.view.partitioner.partition_count)]
        return [(topic, runner.partition)]

    def _list_view_keys(self, runner: ProcessorRunner) -> list[PartitionKey]:
        # A processor that needs no view still reads `nodes`, for the latest epoch.
        topics = VIEW_TOPICS if runner.processor.needs_view else (Topic.NODES,)
        return [key for topic in topics for key in self._list_partition_keys(topic, runner)]

    async def _subscribe_runner(self, runner: ProcessorRunner) -> None:
        """Look up the start offset of each partition that `runner` needs and that is not read for it yet."""
        start_offsets: Offsets = {}
        for topic in sorted(runner.processor.input_topics):
            if topic is Topic.METRICS and runner.partition is not None:
                continue  # Its consumer group reads this topic.
            keys = [key for key in self._list_partition_keys(topic, runner) if key not in runner.offsets]
            lookback_s = runner.processor.lookback_s.get(topic, LOOKBACK_S.get(topic))
            if lookback_s is None:
                start_offsets |= await self.reader.fetch_start_offsets(keys)
            else:
                start_offsets |= await self.reader.fetch_offsets_for_time(keys, self.get_time_s() - lookback_s)
        new_view_keys = [key for key in self._list_view_keys(runner) if key not in self._view_offsets]
        view_start_offsets = await self.reader.fetch_start_offsets(new_view_keys)
        view_end_offsets = await self.reader.fetch_end_offsets(new_view_keys)
        for key, start_offset in view_start_offsets.items():
            if key not in self._view_offsets:
                self._view_offsets[key], self._initial_view_end_offsets[key] = start_offset, view_end_offsets[key]
        runner.offsets |= start_offsets
        if start_offsets or view_start_offsets:
            self.reader.request_reassignment()

    def _iter_subscriptions(self) -> Iterator[Offsets]:
        yield self._view_offsets
        yield self._dead_letters.offsets
        yield from (runner.offsets for runner in self.runners)

    def _on_messages(self, key: PartitionKey, messages: list[IncomingMessage]) -> None:
        subscribers = [(runner, runner.offsets[key]) for runner in self.runners if key in runner.offsets]
        topic, view_offset, now_s = key[0], self._view_offsets.get(key), self.get_time_s()
        for message in messages:
            if (record := self._decode_or_report(message, key)) is None:
                continue
            # A producer whose clock is ahead must not expire the action history early, or seem alive after it exits.
            if record.time_s > now_s and topic not in VIEW_TOPICS:
                record = msgspec.structs.replace(record, time_s=round(now_s, 3))
            if view_offset is not None and message.offset >= view_offset:
                self.update_view(record if self._keeps_default_vpa_status else _strip_default_vpa_status(record))
                if self.settings.dry_run and topic is Topic.NODES:
                    self._dry_run_lease.observe_record(record, self.view.get_freshness(CLUSTER_SCOPE).epoch)
                if isinstance(record.body, Heartbeat) and message.offset >= self._initial_view_end_offsets[key]:
                    self._check_view_identity()
                    self._report_lost_records(key, record.body)
            elif isinstance(record.body, DeadLetter):
                self._dead_letters.mark_reported(record.body)
            for runner, offset in subscribers:
                if message.offset >= offset:
                    runner.processor.on_record(record)
                    runner.wakeup_event.set()

    def _check_view_identity(self) -> None:
        """Another cluster's watcher may have replaced the view, for example after the topics were recreated."""
        if namespace := self.view.get_objects(Namespace).get("kube-system"):
            check_topics_uid(self.options, self.settings.cluster, namespace.uid, self.cluster_uid)

    def _report_lost_records(self, key: PartitionKey, heartbeat: Heartbeat) -> None:
        if kind := self.view.get_freshness(heartbeat.partition).kind_to_relist:
            self._dead_letters.report_lost_record(key, kind, self.get_time_s())

    def _on_oversized(self, message: OutgoingMessage, error: InvalidInputError) -> None:
        cause = f"{message.key.decode()} was not sent: {error}"
        self._dead_letters.report_unreadable_record((message.topic, message.partition), NO_OFFSET, cause, message.value)

    def _on_read_error(self, error: UnavailableError) -> None:
        if isinstance(error, AccessDeniedError) and not self.supervisor.has_been_ready:
            raise error
        self.supervisor.log_throttled_warning("cannot read from Kafka", error)

    async def _run_report_loop(self) -> None:
        """Publish `EffectiveSettings` on becoming the leader that executes actions, and the pending dead letters."""
        end_offsets = await self.supervisor.retry_until_available(
            "read from Kafka", lambda: self.reader.fetch_end_offsets([_DEAD_LETTERS_KEY])
        )
        backlog_end_offset, has_published_settings = end_offsets[_DEAD_LETTERS_KEY], False
        while True:
            await asyncio.sleep(TICK_S / 2)
            is_leader = any(
                runner.service.executes_actions and runner.is_caught_up and runner.is_leader()
                for runner in self.runners
            )
            with contextlib.suppress(UnavailableError):
                if is_leader and not has_published_settings:
                    await self.publish_records([EffectiveSettings(self.settings)])
                has_published_settings = is_leader
                # The existing dead letters are read first, so that no record is reported twice.
                if self._dead_letters.offsets[_DEAD_LETTERS_KEY] >= backlog_end_offset:
                    backlog_end_offset = 0
                    await self.publish_records(self._dead_letters.pop_pending_letters(self.get_time_s()))


def _strip_default_vpa_status(record: Record) -> Record:
    body = record.body
    if not isinstance(body, VerticalPodAutoscaler) or body.recommender != "default":
        return record
    stripped_vpa = msgspec.structs.replace(body, observed_generation=0, recommendations=(), conditions=())
    return msgspec.structs.replace(record, body=stripped_vpa)


async def read_to_end(options: KafkaOptions, settings: Settings, service: ServiceDefinition) -> Processor:
    """Return the processor of `service`, which must not be partitioned, after it has read the topics to their end.

    Join no consumer group and write nothing. If no live watcher is publishing, include the records of a dry run.
    """
    driver = KafkaDriver([service], settings, options, await prepare_topics(options, create=False), is_read_only=True)

    async def stop_when_caught_up() -> None:
        while not driver.runners[0].iteration_count:  # noqa: ASYNC110
            await asyncio.sleep(_CATCH_UP_POLL_INTERVAL_S)
        driver.stop()

    driver.supervisor.spawn_task(stop_when_caught_up())
    await driver.run()
    last_heartbeat_s = driver.view.get_freshness(CLUSTER_SCOPE).heartbeat_s
    if driver.has_skipped_dry_run and last_heartbeat_s < driver.get_time_s() - HEARTBEAT_TIMEOUT_S:
        return await read_to_end(options, msgspec.structs.replace(settings, dry_run=True), service)
    return driver.runners[0].processor
