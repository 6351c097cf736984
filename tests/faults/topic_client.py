"""Reads, writes and reconfigures Trimtab's topics as an external client. Calls retry while the broker is down."""

import asyncio
import contextlib
import math
import threading
import time
from collections import defaultdict

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from tests.faults.supervisor import TIMEOUT_S

PARTITION_COUNT = 2
_INJECTED_HEADER = ("injected", b"")


class TopicClient:
    def __init__(self, address, prefix):
        self._options, self._prefix = {"bootstrap_servers": address, "request_timeout_ms": 10_000}, prefix
        self._samples = defaultdict(list)
        self._next_offsets = defaultdict(int)
        self._erased_samples = defaultdict(list)
        self._lock = threading.Lock()

    def read_samples(self, partition):
        """Return every message that a watcher has published to `metrics`, including those deleted by retention."""
        with self._lock:
            for message in self.read_messages("metrics", partition, self._next_offsets[partition]):
                self._samples[partition].append(message)
                self._next_offsets[partition] = message.offset + 1
            return list(self._samples[partition])

    def read_sample_history(self, partition, end_offset=math.inf):
        """Return the samples of every erased log, followed by the current log's samples before `end_offset`."""
        return self._erased_samples[partition] + [
            message for message in self.read_samples(partition) if message.offset < end_offset
        ]

    def record_data_loss(self):
        with self._lock:
            for partition in range(PARTITION_COUNT):
                self._erased_samples[partition] += self._samples.pop(partition, [])
            self._next_offsets.clear()

    def read_messages(self, topic, partition, start_offset=0):
        """Return the messages from `start_offset` on, except injected ones. A negative offset is from the end."""
        topic_partition = TopicPartition(self._prefix + topic, partition)

        async def consume_messages(consumer):
            consumer.assign([topic_partition])
            first_offset = (await consumer.beginning_offsets([topic_partition]))[topic_partition]
            end_offset = (await consumer.end_offsets([topic_partition]))[topic_partition]
            consumer.seek(
                topic_partition, max(first_offset, start_offset if start_offset >= 0 else end_offset + start_offset)
            )
            messages = []
            while await consumer.position(topic_partition) < end_offset:
                messages += (await consumer.getmany(timeout_ms=200)).get(topic_partition, [])
            return [message for message in messages if _INJECTED_HEADER not in message.headers]

        return self._call_with_retries(
            lambda: AIOKafkaConsumer(**self._options, fetch_max_wait_ms=50), consume_messages
        )

    def inject_messages(self, topic, partition, messages):
        """Produce `messages`, each a (key, value, headers) tuple, with a header that marks them as injected."""

        async def send_messages(producer):
            for key, value, headers in messages:
                await producer.send_and_wait(
                    self._prefix + topic, value, key, partition, headers=[*headers, _INJECTED_HEADER]
                )

        self._call_with_retries(
            lambda: AIOKafkaProducer(**self._options, compression_type="zstd", max_request_size=2**23), send_messages
        )

    def delete_records_before(self, topic, partition, offset):
        topic_partition = TopicPartition(self._prefix + topic, partition)
        self._call_admin(lambda admin: admin.delete_records({topic_partition: RecordsToDelete(offset)}))

    def delete_topic(self, topic):
        self._call_admin(lambda admin: admin.delete_topics([self._prefix + topic]))

    def reset_group_offsets(self, group, topic):
        """Do the same as `kafka-consumer-groups --reset-offsets --to-earliest`. `group` must have no members."""
        topic_partitions = [TopicPartition(self._prefix + topic, partition) for partition in range(PARTITION_COUNT)]

        async def commit_offsets(consumer):
            consumer.assign(topic_partitions)
            await consumer.commit(dict.fromkeys(topic_partitions, 0))

        options = {"group_id": self._prefix + group, "enable_auto_commit": False}
        self._call_with_retries(lambda: AIOKafkaConsumer(**self._options, **options), commit_offsets)

    @contextlib.contextmanager
    def override_config(self, topic, overrides):
        def build_resources(configs=None):
            return [ConfigResource(ConfigResourceType.TOPIC, self._prefix + topic, configs)]

        async def alter_configs(admin, configs):
            ((error_code, message, *_),) = (await admin.alter_configs(build_resources(configs)))[0].resources
            if error_code:
                raise KafkaError(message)

        async def describe_configs(admin):
            ((error_code, message, *_, entries),) = (await admin.describe_configs(build_resources()))[0].resources
            if error_code:
                raise KafkaError(message)
            dynamic_topic_source = 1
            return {name: value for name, value, _, source, *_ in entries if source == dynamic_topic_source}

        original_configs = self._call_admin(describe_configs)
        self._call_admin(lambda admin: alter_configs(admin, original_configs | overrides))
        try:
            yield
        finally:
            self._call_admin(lambda admin: alter_configs(admin, original_configs))

    def _call_admin(self, operation):
        return self._call_with_retries(lambda: AIOKafkaAdminClient(**self._options), operation)

    def _call_with_retries(self, build_client, operation):
        async def call_once():
            client = build_client()
            try:
                async with asyncio.timeout(20):
                    await client.start()
                    return await operation(client)
            finally:
                with contextlib.suppress(TimeoutError, asyncio.CancelledError):
                    await asyncio.wait_for(client.stop() if hasattr(client, "stop") else client.close(), 2)

        deadline_s = time.monotonic() + TIMEOUT_S
        while True:
            try:
                return asyncio.run(call_once())
            except (KafkaError, OSError):
                if time.monotonic() > deadline_s:
                    raise
                time.sleep(1)
