"""Creates the topics, and rejects any whose settings would lose records."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from trimtab.api.codec import MAX_RECORD_BYTES
from trimtab.api.proposals import PROPOSAL_LIFETIME_S
from trimtab.api.topics import SINGLE_PARTITION_TOPICS, Topic
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.stream.kafka.errors import translate_kafka_errors
from trimtab.stream.kafka.options import DEFAULT_PARTITION_COUNT, REQUEST_TIMEOUT_S, KafkaOptions
from trimtab.stream.kafka.topic_creation import TopicSpec, create_topics
from trimtab.units import DAY_S, HOUR_S, MIB, format_duration

# The other topics are compacted.
RETENTION_S = {
    Topic.METRICS: 3 * DAY_S,
    Topic.PROPOSALS: 6 * HOUR_S,
    Topic.ACTIONS: 28 * DAY_S,
    Topic.DEAD_LETTERS: 14 * DAY_S,
}
# How far back a process reads when it starts. A backoff lasts up to a day, and is recorded only in `actions`.
LOOKBACK_S = {Topic.METRICS: float(HOUR_S), Topic.PROPOSALS: PROPOSAL_LIFETIME_S, Topic.ACTIONS: 2.0 * DAY_S}
# Kafka never compacts the active segment, so short segments limit what a restart has to read.
_COMPACTED_TOPIC_CONFIG = {"cleanup.policy": "compact", "segment.ms": 600_000, "segment.bytes": 64 * MIB}
# By default Kafka lets a log double before it compacts, and keeps tombstones for a day: 1.7 million of them, at 20
# deleted pods a second. A consumer detects a missed tombstone in these topics by the heartbeats' object counts.
_VIEW_TOPIC_CONFIG = {"min.cleanable.dirty.ratio": 0.1, "delete.retention.ms": HOUR_S * 1000}


async def prepare_topics(options: KafkaOptions, *, create: bool) -> int:
    """Validate the topics, after creating the missing ones if `create`, and return their partition count."""
    admin = AIOKafkaAdminClient(**options.build_client_arguments())
    try:
        with translate_kafka_errors(options):
            async with asyncio.timeout(3 * REQUEST_TIMEOUT_S):
                await _connect_admin_client(admin, options)
                while True:
                    # The broker has responded once, so the address is correct and a timeout is temporary.
                    with suppress(errors.RequestTimedOutError, errors.NodeNotReadyError):
                        return await _create_and_validate_topics(admin, options, create=create)
                    await asyncio.sleep(0.1)
    finally:
        await admin.close()


async def _create_and_validate_topics(admin: Any, options: KafkaOptions, *, create: bool) -> int:
    partition_counts = await _ensure_topics_exist(admin, options, create=create)
    partition_count = options.partition_count or partition_counts[Topic.OBJECTS]
    _check_partition_counts(options, partition_counts, partition_count)
    await _check_topic_configs(admin, options)
    return partition_count


class _ConnectionErrorHandler(logging.Handler):
    """aiokafka logs why it could not connect, such as a certificate that is not trusted, and raises without it."""

    cause = "it closed the connection; check the TLS and SASL flags"

    def emit(self, record: logging.LogRecord) -> None:
        error = record.args[-1] if isinstance(record.args, tuple) and record.args else None
        if isinstance(error, Exception) and not isinstance(error, errors.KafkaConnectionError):
            self.cause = str(error) or self.cause


async def _connect_admin_client(admin: Any, options: KafkaOptions) -> None:
    logger, error_handler = logging.getLogger("aiokafka"), _ConnectionErrorHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(error_handler)
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    try:
        await admin.start()
    except errors.KafkaConnectionError as error:
        raise UnavailableError(f"cannot reach Kafka at {options.hosts}: {error_handler.cause}") from error
    finally:
        logger.removeHandler(error_handler)
        logger.setLevel(level)
        logger.propagate = propagate


async def _ensure_topics_exist(admin: Any, options: KafkaOptions, *, create: bool) -> dict[Topic, int]:
    """Return each topic's partition count. Poll, since a new topic's metadata appears with a delay."""
    while True:
        # With `auto.create.topics.enable`, describing topics by name would create them uncompacted.
        partitions_by_name = {metadata["topic"]: metadata["partitions"] for metadata in await admin.describe_topics()}
        partition_counts = {
            topic: len(partitions)
            for topic in Topic
            if (partitions := partitions_by_name.get(options.get_topic_name(topic)))
        }
        missing_topics = [topic for topic in Topic if topic not in partition_counts]
        if not missing_topics:
            return partition_counts
        if not create:
            name = options.get_topic_name(missing_topics[0])
            raise InvalidInputError(f"Kafka has no topic {name} visible to this client; check --topic-prefix")
        partition_count = options.partition_count or partition_counts.get(Topic.OBJECTS, DEFAULT_PARTITION_COUNT)
        specs = {
            options.get_topic_name(topic): TopicSpec(
                _get_partition_count(topic, partition_count), _build_topic_config(topic)
            )
            for topic in missing_topics
        }
        await create_topics(admin, specs, options.replication_factor)
        await asyncio.sleep(0.1)


def _get_partition_count(topic: Topic, partition_count: int) -> int:
    return 1 if topic in SINGLE_PARTITION_TOPICS else partition_count


def _build_topic_config(topic: Topic) -> dict[str, str]:
    retention_config = (
        {"cleanup.policy": "delete", "retention.ms": RETENTION_S[topic] * 1000} if topic in RETENTION_S else {}
    )
    view_config = _VIEW_TOPIC_CONFIG if topic in (Topic.OBJECTS, Topic.NODES) else {}
    config = {
        **(retention_config or _COMPACTED_TOPIC_CONFIG),
        **view_config,
        "max.message.bytes": MAX_RECORD_BYTES + MIB,
    }
    return {name: str(value) for name, value in config.items()}


def _check_partition_counts(options: KafkaOptions, partition_counts: dict[Topic, int], partition_count: int) -> None:
    for topic, count in partition_counts.items():
        if count != (expected_count := _get_partition_count(topic, partition_count)):
            raise InvalidInputError(
                f"the Kafka topic {options.get_topic_name(topic)} has {count} partitions and must have {expected_count}"
            )


async def _check_topic_configs(admin: Any, options: KafkaOptions) -> None:
    topics = {options.get_topic_name(topic): topic for topic in Topic}
    for response in await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name) for name in topics]):
        for code, message, _, name, entries in response.resources:
            if code:
                raise errors.for_code(code)(f"cannot read the settings of {name}: {message}")
            config = {key: value for key, value, *_ in entries}
            policy = _build_topic_config(topics[name])["cleanup.policy"]
            if config["cleanup.policy"] != policy:
                raise InvalidInputError(
                    f"the Kafka topic {name} has cleanup.policy={config['cleanup.policy']}, which would lose records; "
                    f"set it to {policy}"
                )
            min_retention_s = LOOKBACK_S[Topic.ACTIONS]
            if topics[name] is Topic.ACTIONS and 0 <= int(config["retention.ms"]) < min_retention_s * 1000:
                raise InvalidInputError(
                    f"the Kafka topic {name} has retention.ms={config['retention.ms']}; "
                    f"rate limits and backoffs need {format_duration(min_retention_s)} or more"
                )
