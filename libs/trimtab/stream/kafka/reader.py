"""Reads topics without a consumer group, with one consumer for all subscribers in the process."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import structlog
from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from trimtab.api.topics import Topic
from trimtab.errors import AccessDeniedError, UnavailableError
from trimtab.stream.kafka.aiokafka_compat import patch_fetcher_close
from trimtab.stream.kafka.errors import translate_kafka_errors
from trimtab.stream.kafka.options import REQUEST_TIMEOUT_S, KafkaOptions
from trimtab.stream.kafka.serialization import IncomingMessage
from trimtab.stream.time_slice import wait_for_time_slice

PartitionKey = tuple[Topic, int]  # a topic and a partition
Offsets = dict[PartitionKey, int]

_MAX_BATCH_SIZE = 2_000  # the most messages that are dispatched without yielding to the event loop
_FETCH_BYTES = 32 * 1024  # per partition, about 1 MB decompressed; a larger batch is still returned complete
_POLL_TIMEOUT_S = 0.25
# A fetch costs as much as a hundred records, so under steady input wait for records to accumulate between fetches.
_LINGER_S = 0.1

log = structlog.get_logger()


class KafkaReader:
    """Each subscription holds the next offsets that its subscriber needs, and reading starts at the lowest.

    A processor that subscribes late therefore gets a topic from its start, while the others skip those records.
    """

    def __init__(
        self,
        options: KafkaOptions,
        iter_subscriptions: Callable[[], Iterable[Offsets]],
        on_messages: Callable[[PartitionKey, list[IncomingMessage]], None],
        on_error: Callable[[UnavailableError], None],
    ) -> None:
        patch_fetcher_close()
        self.options, self.iter_subscriptions = options, iter_subscriptions
        self._on_messages, self._on_error = on_messages, on_error
        self._consumer = AIOKafkaConsumer(
            **options.build_client_arguments(),
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=int(_POLL_TIMEOUT_S * 1000),
            max_partition_fetch_bytes=_FETCH_BYTES,
        )
        # A separate connection, since a broker responds in order and `_consumer` is usually blocked in a fetch.
        self._lookup_consumer = AIOKafkaConsumer(**options.build_client_arguments(), enable_auto_commit=False)
        self._unstarted_consumers = [self._consumer, self._lookup_consumer]
        self._assigned_keys: dict[TopicPartition, PartitionKey] = {}
        self._positions: Offsets = {}
        self._reassignment_event = asyncio.Event()

    async def open(self) -> None:
        """Connect. May be retried after a failure."""
        with translate_kafka_errors(self.options):
            while self._unstarted_consumers:
                await self._unstarted_consumers[0].start()
                del self._unstarted_consumers[0]
        # Otherwise the first lookup in each topic would wait for a metadata refresh.
        self._lookup_consumer.assign([self._build_topic_partition((topic, 0)) for topic in Topic])
        self._lookup_consumer.pause(*self._lookup_consumer.assignment())

    async def close(self) -> None:
        for consumer in (self._consumer, self._lookup_consumer):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(consumer.stop(), 2)

    def request_reassignment(self) -> None:
        """Make `run` reread the subscriptions before it dispatches more messages."""
        self._reassignment_event.set()

    async def fetch_start_offsets(self, keys: Iterable[PartitionKey]) -> Offsets:
        return await self._look_up_offsets(keys, self._lookup_consumer.beginning_offsets)

    async def fetch_end_offsets(self, keys: Iterable[PartitionKey]) -> Offsets:
        return await self._look_up_offsets(keys, self._lookup_consumer.end_offsets)

    async def fetch_offsets_for_time(self, keys: list[PartitionKey], time_s: float) -> Offsets:
        """Return each partition's first offset at or after `time_s`, or its end offset if there is none."""
        end_offsets = await self.fetch_end_offsets(keys)
        time_ms = max(0, int(time_s * 1000))
        time_offsets = await self._look_up_offsets(
            keys, lambda partitions: self._lookup_consumer.offsets_for_times(dict.fromkeys(partitions, time_ms))
        )
        return {key: time_offsets[key].offset if time_offsets.get(key) else end_offsets[key] for key in keys}

    async def run(self) -> None:
        while True:
            if self._reassignment_event.is_set() or not self._assigned_keys:
                await self._reassignment_event.wait()
                self._assign_partitions()
                continue
            started_s = time.monotonic()
            try:
                has_backlog = await self._read_messages()
            except UnavailableError as error:
                self._on_error(error)
                await asyncio.sleep(1.0 if isinstance(error, AccessDeniedError) else _POLL_TIMEOUT_S)
            else:
                await asyncio.sleep(0 if has_backlog else max(0, started_s + _LINGER_S - time.monotonic()))

    def _assign_partitions(self) -> None:
        self._reassignment_event.clear()
        self._positions = {}
        for offsets in self.iter_subscriptions():
            for key, offset in offsets.items():
                self._positions[key] = min(offset, self._positions.get(key, offset))
        self._assigned_keys = {self._build_topic_partition(key): key for key in self._positions}
        self._consumer.assign(list(self._assigned_keys))
        for partition, key in self._assigned_keys.items():
            self._consumer.seek(partition, self._positions[key])

    async def _read_messages(self) -> bool:
        """Fetch and dispatch messages, and return whether more are probably available."""
        # No `max_records`: aiokafka omits a partition that has buffered records from its next long poll.
        with translate_kafka_errors(self.options):
            batches = await self._consumer.getmany(timeout_ms=_POLL_TIMEOUT_S * 1000)
        for partition, messages in batches.items():
            for start_index in range(0, len(messages), _MAX_BATCH_SIZE):
                # A new subscriber must not receive these messages before the earlier ones.
                if self._reassignment_event.is_set():
                    return True
                self._dispatch_messages(
                    self._assigned_keys[partition], messages[start_index : start_index + _MAX_BATCH_SIZE]
                )
                if len(messages) >= _MAX_BATCH_SIZE // 4:
                    await wait_for_time_slice()
        if not batches:
            await self._skip_offset_gaps()
        return (
            sum(len(message.value or b"") for messages in batches.values() for message in messages) >= 2 * _FETCH_BYTES
        )

    def _dispatch_messages(self, key: PartitionKey, messages: list[IncomingMessage]) -> None:
        if messages[0].offset < self._positions[key]:
            log.warning("topic offsets reset; reading from the start", topic=key[0].value, partition=key[1])
            self._update_subscriptions(key, lambda _: 0)
        self._on_messages(key, messages)
        self._advance_position(key, messages[-1].offset + 1)

    async def _skip_offset_gaps(self) -> None:
        """Advance past offsets at the end of a partition whose records compaction or retention has removed."""
        with contextlib.suppress(TimeoutError, errors.KafkaError):
            async with asyncio.timeout(_POLL_TIMEOUT_S):
                for partition, key in self._assigned_keys.items():
                    position = await self._consumer.position(partition)
                    if position > self._positions[key] and not self._reassignment_event.is_set():
                        self._advance_position(key, position)

    def _advance_position(self, key: PartitionKey, position: int) -> None:
        self._positions[key] = position
        self._update_subscriptions(key, lambda offset: max(offset, position))

    def _update_subscriptions(self, key: PartitionKey, compute_offset: Callable[[int], int]) -> None:
        for offsets in self.iter_subscriptions():
            if key in offsets:
                offsets[key] = compute_offset(offsets[key])

    def _build_topic_partition(self, key: PartitionKey) -> TopicPartition:
        return TopicPartition(self.options.get_topic_name(key[0]), key[1])

    async def _look_up_offsets(
        self, keys: Iterable[PartitionKey], fetch_offsets: Callable[[list[TopicPartition]], Any]
    ) -> dict[PartitionKey, Any]:
        keys_by_partition = {self._build_topic_partition(key): key for key in keys}
        if not keys_by_partition:
            return {}
        with translate_kafka_errors(self.options):
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                return {
                    keys_by_partition[partition]: result
                    for partition, result in (await fetch_offsets(list(keys_by_partition))).items()
                }
