"""One service's membership of its consumer group. The only module that uses Faust, including its internals."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Mapping
from typing import Any, Protocol

import faust
import faust.auth
from aiokafka import errors
from faust.types import TP

from trimtab.errors import UnavailableError
from trimtab.stream.kafka.aiokafka_compat import TokenProvider, has_coordination_failed
from trimtab.stream.kafka.errors import translate_kafka_errors
from trimtab.stream.kafka.options import REQUEST_TIMEOUT_S, KafkaOptions
from trimtab.stream.kafka.serialization import IncomingMessage

# What a seek raises when a rebalance interrupts it. aiokafka raises `AssertionError` if it has no assignment.
_REBALANCE_ERRORS = (
    errors.KafkaError,
    AssertionError,
    TimeoutError,
    UnavailableError,
    faust.exceptions.ConsumerNotStarted,
)


class ConsumerListener(Protocol):
    async def on_revoked(self) -> None: ...

    def on_assigned(self, partitions: set[int], *, is_consecutive_generation: bool) -> None:
        """If `is_consecutive_generation`, this member missed no rebalance, so no other has owned its partitions."""

    def on_message(self, partition: int, message: IncomingMessage) -> None: ...

    async def get_seek_offsets(self, partitions: set[int]) -> Mapping[int, int]:
        """Return the offset to read from in each of `partitions`. Omitted partitions are paused."""


class _NoOffsets(dict[TP, None]):
    """Faust drops messages below the last offset that it read, which would undo a backward seek."""

    def __getitem__(self, key: TP) -> None:
        return None


class GroupMember:
    """Commits nothing: offsets are stored in snapshots, and every rebalance seeks to them."""

    def __init__(self, options: KafkaOptions, group_id: str, topic: str, listener: ConsumerListener) -> None:
        self._options, self._group_id, self._topic, self._listener = options, group_id, topic, listener
        self._app: Any = None
        self._generation = 0

    async def run(self) -> None:
        """Run until cancelled. Raise `UnavailableError` if Faust crashes; `run` may then be called again."""
        with tempfile.TemporaryDirectory(prefix="trimtab-faust-") as directory, translate_kafka_errors(self._options):
            app = self._app = self._build_app(directory)
            start_task = asyncio.create_task(app.start())
            try:
                while not app.crashed and not (start_task.done() and start_task.exception()):
                    # Faust does not notice this failure before the first assignment.
                    if has_coordination_failed(_get_aiokafka_consumer(app)):
                        raise UnavailableError(
                            f"lost the connection to the coordinator of the consumer group {self._group_id}"
                        )
                    await asyncio.sleep(0.5)
                cause = app.crash_reason if app.crashed else start_task.exception()
                if isinstance(cause, errors.KafkaError):
                    raise cause
                raise UnavailableError(f"lost the consumer group {self._group_id}: {cause!r}")
            finally:
                self._app = None
                start_task.cancel()
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(app.stop(), 4)

    async def seek_partitions(self) -> None:
        """Seek to the listener's offsets. Idempotent; replaces Faust's seek to the committed offsets."""
        # A rebalance can revoke a partition at any await, and is itself followed by a seek.
        with contextlib.suppress(*_REBALANCE_ERRORS):
            if self._app is not None:
                async with asyncio.timeout(2 * REQUEST_TIMEOUT_S):
                    await self._seek_consumer(self._app.consumer)

    async def _seek_consumer(self, consumer: Any) -> None:
        assigned_partitions = {topic_partition.partition for topic_partition in consumer.assignment()}
        offsets = await self._listener.get_seek_offsets(assigned_partitions)
        consumer.pause_partitions([TP(self._topic, partition) for partition in assigned_partitions - offsets.keys()])
        target_offsets = {TP(self._topic, partition): offset for partition, offset in offsets.items()}
        await consumer.seek_wait(target_offsets)
        consumer.resume_partitions(list(target_offsets.keys() & consumer.assignment()))

    def _build_app(self, directory: str) -> Any:
        options = self._options
        app: Any = faust.App(
            self._group_id,
            broker=[f"kafka://{server}" for server in options.servers],
            broker_client_id="trimtab",
            broker_credentials=_build_credentials(options),
            broker_session_timeout=options.session_timeout_s,
            broker_heartbeat_interval=min(1.0, options.session_timeout_s / 3),
            broker_request_timeout=max(4 * REQUEST_TIMEOUT_S, options.session_timeout_s),
            broker_rebalance_timeout=3 * REQUEST_TIMEOUT_S,
            broker_commit_interval=3600,
            broker_max_poll_records=64,
            consumer_auto_offset_reset="earliest",
            consumer_metadata_max_age_ms=10_000,  # how soon a recreated topic is assigned
            datadir=directory,
            stream_buffer_maxsize=16,  # in messages, which are large here
            stream_wait_empty=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
            loop=asyncio.get_running_loop(),
        )
        app.boot_strategy.enable_kafka_producer = False
        # With standby replicas, Faust assigns a new member nothing unless another exceeds its rounded-up quota.
        # `table_standby_replicas=0` would switch to round robin, which moves most partitions at every change.
        app.assignor.replicas = 0
        # Without the raw serializers, Faust parses each message as JSON, whatever the declared types.
        channel = app.topic(self._topic, key_serializer="raw", value_serializer="raw", acks=False, allow_empty=True)

        async def consume_stream(stream: Any) -> AsyncIterator[None]:
            async for event in stream.noack().events():
                self._listener.on_message(event.message.partition, event.message)
                yield None

        async def on_revoked(*_: object, **__: object) -> None:
            await self._listener.on_revoked()

        async def on_assigned(_: object, partitions: set[TP], **__: object) -> None:
            previous_generation, self._generation = self._generation, app.consumer_generation_id
            self._listener.on_assigned(
                {topic_partition.partition for topic_partition in partitions},
                is_consecutive_generation=self._generation == previous_generation + 1,
            )

        app.agent(channel, name="consume_stream")(consume_stream)
        app.on_partitions_revoked.connect(on_revoked)
        app.on_partitions_assigned.connect(on_assigned)
        # Faust internals, covered by test_library_internals.py and by the rebalance test in test_kafka_faults.py.
        app.consumer.perform_seek = self.seek_partitions
        app.consumer._read_offset = _NoOffsets()
        return app


def _get_aiokafka_consumer(app: Any) -> Any:
    """Return the `AIOKafkaConsumer` of `app`, or `None` before it has started."""
    return app.consumer._thread._consumer


def _build_credentials(options: KafkaOptions) -> Any:
    # With SASL, Faust ignores the app's own SSL context and would connect in plaintext.
    if options.token_source:
        token_provider = TokenProvider(options.token_source, options.sasl_extensions)
        return faust.auth.OAuthCredentials(oauth_cb=token_provider, ssl_context=options.ssl_context)
    if options.sasl_mechanism:
        return faust.SASLCredentials(
            username=options.username,
            password=options.password,
            mechanism=options.sasl_mechanism,
            ssl_context=options.ssl_context,
        )
    return faust.SSLCredentials(options.ssl_context) if options.ssl_context else None
