"""A partitioned service on Kafka: one processor for each partition that its consumer group assigns to this process."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import structlog

from trimtab.api.records import Record
from trimtab.api.topics import Topic
from trimtab.errors import UnavailableError
from trimtab.store.snapshots import LogPosition
from trimtab.stream.driver import Driver
from trimtab.stream.kafka.faust_compat import GroupMember
from trimtab.stream.kafka.lag_monitor import LagMonitor
from trimtab.stream.kafka.reader import KafkaReader, PartitionKey
from trimtab.stream.kafka.serialization import IncomingMessage
from trimtab.stream.runner import ProcessorRunner, ServiceDefinition
from trimtab.stream.snapshot_manager import SnapshotManager

_SAVE_TIMEOUT_S = 10.0
_STALL_CHECK_INTERVAL_S = 5.0
_MAX_SEEKS_PER_GAP = 2
_TIMESTAMP_STEP_S = 0.0015  # reaches the next millisecond, however the float was rounded
_OFFSET_RESET_EVENT = "metrics offsets reset; reading from the start"

log = structlog.get_logger()


@dataclass
class AssignedPartition:
    runner: ProcessorRunner
    snapshot_manager: SnapshotManager | None = None
    offset: int | None = None  # the next `metrics` record; `None` until the state is restored and the view is read
    max_timestamp_s: float = 0.0
    startup_task: asyncio.Task[None] | None = None
    gap_offsets: list[int] = field(default_factory=list)  # the first offset received beyond `offset`, once per seek
    is_seeking: bool = False


class ConsumerGroup:
    def __init__(
        self,
        driver: Driver,
        service: ServiceDefinition,
        reader: KafkaReader,
        lag_monitor: LagMonitor,
        decode_message: Callable[[IncomingMessage, PartitionKey], Record | None],
    ) -> None:
        self.service = service
        self.consumes_metrics = Topic.METRICS in service.processor_class.input_topics
        self.assigned_partitions: dict[int, AssignedPartition] = {}
        self.has_joined = False
        self._driver, self._supervisor = driver, driver.supervisor
        self._reader, self._lag_monitor, self._decode_message = reader, lag_monitor, decode_message
        # Other services join only to be assigned partitions, so they subscribe to the smallest partitioned topic.
        self._topic_name = reader.options.get_topic_name(Topic.METRICS if self.consumes_metrics else Topic.PROPOSALS)
        group_id = f"{reader.options.topic_prefix}{driver.settings.cluster}.{service.name}"
        if driver.settings.dry_run:
            group_id += ".dry-run"
        self._member = GroupMember(reader.options, group_id, self._topic_name, self)
        self._seek_request_event = asyncio.Event()

    def start(self, snapshot_interval_s: float) -> None:
        membership = self._supervisor.retry_until_available(
            f"join the consumer group of {self.service.name}", self._run_member
        )
        self._supervisor.spawn_task(membership, cancel_after_close=True)
        if self.consumes_metrics:
            self._supervisor.spawn_task(self._run_seek_loop())
            self._supervisor.spawn_task(self._run_snapshot_loop(snapshot_interval_s))

    async def save_snapshots(self) -> None:
        saves = [
            assignment.snapshot_manager.save_snapshot()
            for assignment in self.assigned_partitions.values()
            if assignment.snapshot_manager and assignment.offset is not None
        ]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*saves), _SAVE_TIMEOUT_S)

    async def on_revoked(self) -> None:
        """Pause the processors and keep them: a rebalance revokes every partition, and reassigns most of them."""
        for assignment in self.assigned_partitions.values():
            assignment.runner.is_paused = True
        await self.save_snapshots()

    def on_assigned(self, partitions: set[int], *, is_consecutive_generation: bool) -> None:
        if self._supervisor.is_stopping:
            return
        if partitions != self.assigned_partitions.keys() or not self.has_joined:
            log.info("partitions assigned", service=self.service.name, partitions=sorted(partitions))
        self.has_joined = True
        for partition in self.assigned_partitions.keys() - (partitions if is_consecutive_generation else set()):
            assignment = self.assigned_partitions.pop(partition)
            if assignment.startup_task:
                assignment.startup_task.cancel()
            self._driver.remove_runner(assignment.runner)
        for assignment in self.assigned_partitions.values():
            assignment.runner.is_paused = False
        for partition in sorted(partitions - self.assigned_partitions.keys()):
            assignment = AssignedPartition(self._driver.add_runner(self.service, partition))
            self.assigned_partitions[partition] = assignment
            assignment.startup_task = self._supervisor.spawn_task(self._start_partition(partition, assignment))

    def on_message(self, partition: int, message: IncomingMessage) -> None:
        """Deliver each offset exactly once, although Faust repeats and drops messages around a rebalance."""
        assignment = self.assigned_partitions.get(partition)
        if assignment is None or assignment.offset is None or self._supervisor.is_stopping:
            return
        if message.offset < assignment.offset:
            return
        if message.offset > assignment.offset and not self._accept_gap_or_seek(assignment, message.offset):
            return
        assignment.offset = message.offset + 1
        assignment.max_timestamp_s = max(assignment.max_timestamp_s, message.timestamp)
        assignment.gap_offsets.clear()
        try:
            if record := self._decode_message(message, (Topic.METRICS, partition)):
                assignment.runner.processor.on_record(record)
                assignment.runner.wakeup_event.set()
        except Exception as error:
            # Faust would restart the agent and continue without the record.
            self._supervisor.stop_with_error(error)

    async def get_seek_offsets(self, partitions: set[int]) -> Mapping[int, int]:
        if not self.consumes_metrics:
            end_offsets = await self._reader.fetch_end_offsets((Topic.PROPOSALS, partition) for partition in partitions)
            return {partition: end_offset for (_, partition), end_offset in end_offsets.items()}
        for assignment in self.assigned_partitions.values():
            assignment.is_seeking = False
        return {
            partition: assignment.offset
            for partition, assignment in self.assigned_partitions.items()
            if partition in partitions and assignment.offset is not None
        }

    async def _run_member(self) -> None:
        try:
            await self._member.run()
        except UnavailableError:
            await self.on_revoked()
            raise

    def _accept_gap_or_seek(self, assignment: AssignedPartition, offset: int) -> bool:
        """Return whether the gap before `offset` is in the log itself, and otherwise request a seek.

        A gap left by transaction markers recurs after every seek; one caused by Faust does not.
        """
        if assignment.is_seeking:
            return False
        if assignment.gap_offsets.count(offset) >= _MAX_SEEKS_PER_GAP:
            return True
        assignment.gap_offsets.append(offset)
        assignment.is_seeking = True
        self._seek_request_event.set()
        return False

    async def _start_partition(self, partition: int, assignment: AssignedPartition) -> None:
        """Restore the snapshot, read the view and the `metrics` backlog, and only then start the runner."""

        def get_position() -> LogPosition:
            return LogPosition(self._topic_name, assignment.offset or 0, assignment.max_timestamp_s)

        driver, position = self._driver, LogPosition()
        if self.service.is_stateful and driver.bucket:
            assignment.snapshot_manager = SnapshotManager(driver, assignment.runner, driver.bucket, get_position)
            position = await assignment.snapshot_manager.restore_snapshot()
        await driver.wait_until_caught_up(assignment.runner)
        if self.consumes_metrics:
            key, retry_until_available = (Topic.METRICS, partition), self._supervisor.retry_until_available
            end_offsets = await retry_until_available("fetch end offset", lambda: self._reader.fetch_end_offsets([key]))
            offset = await retry_until_available(
                "find resume offset", lambda: self._find_resume_offset(key, position, end_offsets[key])
            )
            assignment.offset, assignment.max_timestamp_s = offset, position.max_timestamp_s
            await retry_until_available("fetch start offset", self._reset_out_of_range_offsets)
            self._seek_request_event.set()
            while assignment.offset < end_offsets[key]:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        driver.start_runner(assignment.runner)

    async def _find_resume_offset(self, key: PartitionKey, position: LogPosition, end_offset: int) -> int:
        """A recreated log may have grown past `position.offset`, but only with newer timestamps than `position` has."""
        offsets = await self._reader.fetch_offsets_for_time([key], position.max_timestamp_s + _TIMESTAMP_STEP_S)
        first_newer_offset = offsets[key]
        if not position.max_timestamp_s or first_newer_offset >= min(position.offset, end_offset):
            return position.offset
        log.warning(_OFFSET_RESET_EVENT, partition=key[1])
        return first_newer_offset

    async def _reset_out_of_range_offsets(self) -> None:
        # Copied before the lookups, since an offset that advances during them may validly exceed the fetched end.
        checked_offsets = {
            (Topic.METRICS, partition): (assignment, assignment.offset)
            for partition, assignment in self.assigned_partitions.items()
            if assignment.offset is not None
        }
        start_offsets = await self._reader.fetch_start_offsets(checked_offsets)
        end_offsets = await self._reader.fetch_end_offsets(checked_offsets)
        for key, (assignment, offset) in checked_offsets.items():
            if assignment.offset != offset or start_offsets[key] <= offset <= end_offsets[key]:
                continue
            if offset > end_offsets[key]:
                log.warning(_OFFSET_RESET_EVENT, partition=key[1])
            elif offset:
                log.warning("metrics expired before being read", partition=key[1], records=start_offsets[key] - offset)
            assignment.offset = start_offsets[key]
            self._seek_request_event.set()

    async def _run_seek_loop(self) -> None:
        """Seek on request, and when a lagging partition has made no progress between two checks."""
        previous_lagging_offsets: dict[int, int | None] = {}
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STALL_CHECK_INTERVAL_S):
                    await self._seek_request_event.wait()
            was_requested = self._seek_request_event.is_set()
            with contextlib.suppress(UnavailableError):
                await self._reset_out_of_range_offsets()
            lagging_offsets = {
                partition: assignment.offset
                for partition, assignment in self.assigned_partitions.items()
                if self._lag_monitor.get_lag((Topic.METRICS, partition), assignment.offset)
            }
            is_stalled = not was_requested and lagging_offsets.items() & previous_lagging_offsets.items()
            if self._seek_request_event.is_set() or is_stalled:
                self._seek_request_event.clear()
                await self._member.seek_partitions()
            previous_lagging_offsets = lagging_offsets

    async def _run_snapshot_loop(self, interval_s: float) -> None:
        previous_offsets: dict[int, int | None] = {}
        while True:
            await asyncio.sleep(interval_s)
            for partition, assignment in list(self.assigned_partitions.items()):
                manager = assignment.snapshot_manager
                if manager is None or assignment.offset is None or assignment.runner.is_paused:
                    continue
                # Records still arrive a full interval after the conflicting write, so that writer was the stale owner.
                if manager.has_lost_ownership and assignment.offset != previous_offsets.get(partition):
                    await manager.reclaim_ownership()
                previous_offsets[partition] = assignment.offset
                await manager.save_snapshot()
