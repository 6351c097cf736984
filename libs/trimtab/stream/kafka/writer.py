"""Publishes records, and waits until the broker acknowledges them."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from aiokafka import AIOKafkaProducer, errors

from trimtab.api import codec
from trimtab.api.records import Record
from trimtab.api.topics import Partitioner, Topic
from trimtab.errors import InvalidInputError
from trimtab.stream.kafka.errors import translate_kafka_errors
from trimtab.stream.kafka.options import REQUEST_TIMEOUT_S, KafkaOptions
from trimtab.stream.kafka.serialization import OutgoingMessage, serialize_record
from trimtab.stream.time_slice import wait_for_time_slice
from trimtab.units import MIB

_RECORDS_PER_YIELD = 2_000  # so that the other tasks on the event loop are not starved
_MAX_BATCH_BYTES = MIB // 2


class KafkaWriter:
    def __init__(
        self,
        options: KafkaOptions,
        partitioner: Partitioner,
        on_oversized: Callable[[OutgoingMessage, InvalidInputError], None],
        key_scope: str = "",
    ) -> None:
        self._options, self._partitioner, self._on_oversized = options, partitioner, on_oversized
        self._key_scope = key_scope
        self._topic_names = {topic: options.get_topic_name(topic) for topic in Topic}
        # Not idempotent: that would retry indefinitely, and deliver an intent long after it became outdated.
        # Order still holds, since aiokafka has one request in flight per partition.
        self._producer = AIOKafkaProducer(
            **options.build_client_arguments(),
            acks="all",
            compression_type=options.compression,
            max_batch_size=_MAX_BATCH_BYTES,
            max_request_size=codec.MAX_RECORD_BYTES + MIB,
        )
        self._enqueue_lock = asyncio.Lock()

    async def open(self) -> None:
        with translate_kafka_errors(self._options):
            await self._producer.start()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._producer.stop(), 2)

    async def send_records(self, records: list[Record]) -> None:
        deliveries: list[asyncio.Future[Any]] = []
        try:
            with translate_kafka_errors(self._options):
                async with self._enqueue_lock:
                    for record_count, record in enumerate(records, 1):
                        await self._enqueue_record(record, deliveries)
                        if record_count % _RECORDS_PER_YIELD == 0:
                            await wait_for_time_slice()
                async with asyncio.timeout(2 * REQUEST_TIMEOUT_S):
                    for delivery in deliveries:
                        await delivery
        except BaseException:
            # Only the first failure is raised. Retrieve the others, or asyncio would log each of them.
            asyncio.gather(*deliveries, return_exceptions=True)
            raise

    async def _enqueue_record(self, record: Record, deliveries: list[asyncio.Future[Any]]) -> None:
        for message in serialize_record(record, self._partitioner, self._key_scope):
            try:
                codec.check_record_size(message.value or b"")
            except InvalidInputError as error:
                self._on_oversized(message, error)
                continue
            topic, partition, key, value, headers = message
            delivery = await self._producer.send(self._topic_names[topic], value, key, partition, headers=headers)
            # Only such a message has a batch of its own, so that the broker's rejection concerns no other.
            if len(value or b"") > _MAX_BATCH_BYTES:
                delivery = asyncio.create_task(self._await_large_delivery(message, delivery))
            deliveries.append(delivery)

    async def _await_large_delivery(self, message: OutgoingMessage, delivery: asyncio.Future[Any]) -> None:
        """Report a message that exceeds the topic's own limit, since retrying it would block every later record."""
        try:
            await delivery
        except errors.MessageSizeTooLargeError:
            cause = f"a record of {len(message.value or b''):,} bytes is over the max.message.bytes of its topic"
            self._on_oversized(message, InvalidInputError(cause))
