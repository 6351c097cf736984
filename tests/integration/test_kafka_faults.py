"""The Kafka driver under faults of group members, the broker and records."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource

from tests.harness.kafka import KafkaBroker, generate_topic_prefix
from tests.harness.processes import ChildProcess
from tests.harness.waiting import wait_until_async
from tests.support.api_builders import WEB, build_node, build_record
from tests.support.fake_processors import (
    SampleCounter,
    SpyProcessor,
    build_action,
    build_proposal,
    build_service,
    build_usage,
    get_processors,
    get_sample_counts,
)
from tests.support.kafka_driver import run_kafka_driver
from trimtab.api import codec
from trimtab.api.records import Action, DeadLetter, Heartbeat, ListCompleted, ObjectDeleted, Proposal, Violation
from trimtab.api.topics import Partitioner
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.store.bucket import StorageBucket
from trimtab.store.snapshots import LogPosition, Snapshot, SnapshotStore
from trimtab.stream.kafka import topics, writer
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics
from trimtab_cli.flags.kafka import parse_kafka_flags


@pytest.fixture(scope="module")
def broker():
    with KafkaBroker({"log.cleaner.backoff.ms": 100, "log.cleaner.min.cleanable.ratio": 0.01}) as running_broker:
        yield running_broker


@pytest.fixture
def options(broker):
    return KafkaOptions(broker.address, generate_topic_prefix(), partition_count=1)


@contextlib.asynccontextmanager
async def open_admin_client(options):
    admin = AIOKafkaAdminClient(bootstrap_servers=options.hosts)
    await admin.start()
    try:
        yield admin
    finally:
        await admin.close()


async def send_raw_messages(options, topic, *values):
    async with AIOKafkaProducer(
        bootstrap_servers=options.hosts, compression_type="zstd", max_request_size=2**23
    ) as producer:
        for message_index, value in enumerate(values):
            await producer.send(options.topic_prefix + topic, value, f"key-{message_index}".encode(), partition=0)


async def read_raw_messages(options, topic):
    async with AIOKafkaConsumer(bootstrap_servers=options.hosts, auto_offset_reset="earliest") as consumer:
        consumer.assign([partition := TopicPartition(options.topic_prefix + topic, 0)])
        end_offset, messages = (await consumer.end_offsets([partition]))[partition], []
        while await consumer.position(partition) < end_offset:
            messages += (await consumer.getmany(timeout_ms=500)).get(partition, [])
        return messages


async def test_samples_count_once_across_rebalances(options, tmp_path):
    options, bucket, sent_pods = replace(options, partition_count=4), StorageBucket(str(tmp_path / "store")), []
    command = [
        sys.executable,
        "-m",
        "tests.support.consumer_group_member",
        options.hosts,
        options.topic_prefix,
        bucket.location,
    ]
    env = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]), "TMPDIR": str(tmp_path)}
    first_member, second_member, third_member = members = [
        ChildProcess(name, command, tmp_path, env=env) for name in ("one", "two", "three")
    ]

    def get_assigned_partitions(member):
        *complete_lines, _ = member.log.split("\n")
        log_events = [json.loads(line) for line in complete_lines if "partitions assigned" in line]
        return log_events[-1]["partitions"] if log_events else []

    async def wait_until_assigned_to(*active_members):
        await wait_until_async(
            lambda: (
                sorted(partition for member in active_members for partition in get_assigned_partitions(member))
                == [0, 1, 2, 3]
            )
        )
        await wait_until_async(lambda: all(map(get_assigned_partitions, active_members)))
        await asyncio.sleep(0.7)

    async def has_saved_every_sample():
        return len(await load_saved_counts()) >= len(sent_pods)

    async def produce_samples(driver):
        for message_index in itertools.count():
            sent_pods.append(f"sample-{message_index}")
            await asyncio.shield(
                driver.publish_records([build_usage(sent_pods[-1], namespace=f"team-{message_index % 16}")])
            )
            await asyncio.sleep(0.005)

    async def load_saved_counts():
        snapshots = [
            await SnapshotStore(bucket, f"default/samplecounter/{index}-of-4").load_snapshot() for index in range(4)
        ]
        return [count for snapshot in snapshots if snapshot for count in json.loads(snapshot.state).items()]

    async with run_kafka_driver(options) as driver:
        producer_task = asyncio.create_task(produce_samples(driver))
        try:
            first_member.start()
            await wait_until_assigned_to(first_member)
            second_member.start()
            await wait_until_assigned_to(first_member, second_member)
            third_member.start()  # Last, so that it gets partitions only if the others release some.
            await wait_until_assigned_to(first_member, second_member, third_member)
            first_member.kill()
            second_member.suspend()
            await wait_until_assigned_to(third_member)
            second_member.resume()
            await wait_until_async(lambda: len(get_assigned_partitions(third_member)) == 2)
            assert await asyncio.to_thread(third_member.stop) == 0
            await wait_until_assigned_to(second_member)
            producer_task.cancel()
            await wait_until_async(has_saved_every_sample, interval_s=0.2)
            assert await asyncio.to_thread(second_member.stop) == 0
        finally:
            producer_task.cancel()
            for member in members:
                member.kill()
    assert sorted(await load_saved_counts()) == sorted((name, 1) for name in sent_pods)


async def test_unreadable_records_are_reported_once_and_skipped(options):
    valid_value = codec.encode_record(build_record(build_proposal()))
    causes_by_invalid_value = {
        valid_value[:-9]: "truncated",
        valid_value.replace(b'"version":1', b'"version":2'): "version 2",
        valid_value.replace(b"web-0", b"x" * codec.MAX_RECORD_BYTES): "over the limit",
        codec.encode_record(build_record(build_action("forged"))): "does not belong",
    }
    async with run_kafka_driver(options, build_service(SpyProcessor)) as driver:
        [spy] = get_processors(driver, SpyProcessor)
        await send_raw_messages(options, "proposals", *causes_by_invalid_value, valid_value)
        await wait_until_async(
            lambda: len(spy.get_bodies(DeadLetter)) == len(causes_by_invalid_value) and spy.get_bodies(Proposal)
        )
    assert spy.get_bodies(Proposal) == [build_proposal()]
    assert not spy.get_bodies(Action)
    for letter, (value, cause) in zip(spy.get_bodies(DeadLetter), causes_by_invalid_value.items(), strict=True):
        assert cause in letter.error
        assert value.startswith(base64.b64decode(letter.value_base64))
    async with run_kafka_driver(options, build_service(SpyProcessor)) as driver:
        [spy] = get_processors(driver, SpyProcessor)
        await send_raw_messages(options, "proposals", b"new")
        await wait_until_async(lambda: len(spy.get_bodies(DeadLetter)) > len(causes_by_invalid_value))
    assert [letter.offset for letter in spy.get_bodies(DeadLetter)] == [0, 1, 2, 3, 5]


async def test_future_timestamp_is_clamped_to_read_time(options):
    async with run_kafka_driver(options, build_service(SpyProcessor)) as driver:
        await driver.publish_records([build_record(build_proposal(), driver.get_time_s() + 1200)])
        [spy] = get_processors(driver, SpyProcessor)
        await wait_until_async(lambda: spy.get_bodies(Proposal))
        assert max(record.time_s for record in spy.records) <= driver.get_time_s() + 0.001


async def test_oversized_record_becomes_dead_letter(options):
    oversized_violation = Violation(WEB, "zone", True, 1, 3, {}, "x" * codec.MAX_RECORD_BYTES)
    async with run_kafka_driver(options, build_service(SpyProcessor)) as driver:
        await driver.publish_records([oversized_violation, build_proposal()])
        [letter] = await wait_until_async(lambda: get_processors(driver, SpyProcessor)[0].get_bodies(DeadLetter))
    assert (letter.topic, "was not sent" in letter.error) == ("violations", True)


@pytest.mark.parametrize("loss_kind", ["unreadable", "miscounted"])
async def test_lost_object_makes_view_stale_and_requests_relist(options, loss_kind):
    async def publish_node_list(generation, *nodes):
        bodies = [*nodes, ListCompleted(-1, "Node"), Heartbeat(0), Heartbeat(-1, {"Node": len(nodes)})]
        await driver.publish_records(build_record(body, driver.get_time_s(), generation=generation) for body in bodies)

    async with run_kafka_driver(options, build_service(SpyProcessor)) as driver:
        await publish_node_list(1, build_node("a1"))
        await wait_until_async(lambda: driver.get_stale_reason() is None)
        if loss_kind == "unreadable":
            await send_raw_messages(options, "nodes", b"{")
        await driver.publish_records([Heartbeat(-1, {"Node": 1 if loss_kind == "unreadable" else 2})])
        letters = await wait_until_async(lambda: get_processors(driver, SpyProcessor)[0].get_bodies(DeadLetter))
        assert letters[0].topic == "nodes"
        assert "a record was lost" in driver.get_stale_reason()
        await publish_node_list(2, build_node("a1"), build_node("b1"))
        await wait_until_async(lambda: driver.get_stale_reason() is None)


async def test_view_is_rebuilt_from_compacted_topic_with_tombstone_epochs(options):
    async with open_admin_client(options) as admin:
        configs = {"cleanup.policy": "compact", "segment.ms": "50"}
        await admin.create_topics([NewTopic(options.topic_prefix + "nodes", 1, 1, topic_configs=configs)])
    async with run_kafka_driver(options) as driver:
        await driver.publish_records(
            build_record(build_node(name, cpu_millicores=index), epoch=5)
            for index in range(50)
            for name in ("a1", "b1")
        )
        await driver.publish_records(
            [build_record(ObjectDeleted("Node", "", "b1"), epoch=5), build_record(ListCompleted(-1, "Node"), epoch=5)]
        )
        async with asyncio.timeout(120):
            while len(messages := await read_raw_messages(options, "nodes")) > 10:
                await asyncio.sleep(0.1)
                await driver.publish_records([build_record(Heartbeat(-1, {"Node": 1}), epoch=5)])
    [tombstone] = [message for message in messages if message.key == b"default|Node//b1"]
    assert tombstone.value is None
    assert codec.decode_record(dict(tombstone.headers)["trimtab-record"]).epoch == 5
    async with run_kafka_driver(options, build_service(SpyProcessor)) as driver:
        assert dict(driver.view.nodes) == {"a1": build_node("a1", cpu_millicores=49)}
        assert not driver.view.get_freshness(-1).kind_to_relist


@pytest.mark.parametrize("saved_offset", [1, 900], ids=["retention passed", "offsets reset"])
async def test_state_is_kept_when_offset_is_out_of_range(options, tmp_path, saved_offset):
    bucket, topic = StorageBucket(str(tmp_path)), options.topic_prefix + "metrics"
    await SnapshotStore(bucket, "default/samplecounter/0-of-1").save_snapshot(
        Snapshot(b'{"old": 1}', LogPosition(topic, saved_offset))
    )
    async with run_kafka_driver(options) as driver, open_admin_client(options) as admin:
        await driver.publish_records(build_usage(f"web-{index}") for index in range(5))
        await admin.delete_records({TopicPartition(topic, 0): RecordsToDelete(3)})
    async with run_kafka_driver(options, build_service(SampleCounter), bucket=bucket) as driver:
        assert get_sample_counts(driver) == {"old": 1, "web-3": 1, "web-4": 1}


async def test_recreated_log_is_read_from_start(options, tmp_path):
    bucket = StorageBucket(str(tmp_path))
    position = LogPosition(options.topic_prefix + "metrics", 2, max_timestamp_s=1e9)
    await SnapshotStore(bucket, "default/samplecounter/0-of-1").save_snapshot(Snapshot(b'{"old": 1}', position))
    async with run_kafka_driver(options) as driver:
        await driver.publish_records(build_usage(f"web-{index}") for index in range(3))
    async with run_kafka_driver(options, build_service(SampleCounter), bucket=bucket) as driver:
        assert get_sample_counts(driver) == {"old": 1, "web-0": 1, "web-1": 1, "web-2": 1}


async def test_clusters_on_shared_topics_are_isolated(options):
    async with (
        run_kafka_driver(options, build_service(SpyProcessor)) as default_driver,
        run_kafka_driver(options, cluster="other") as other_driver,
    ):
        await other_driver.publish_records([build_node("a1")])
        await default_driver.publish_records([build_node("b1")])
        await wait_until_async(lambda: default_driver.view.nodes)
        assert list(default_driver.view.nodes) == ["b1"]


@pytest.mark.parametrize(
    ("topic", "partition_count", "configs", "cause"),
    [
        ("objects", 1, {}, "objects has cleanup.policy=delete"),
        ("objects", 1, {"cleanup.policy": "compact,delete"}, "objects has cleanup.policy=compact,delete"),
        ("metrics", 1, {"cleanup.policy": "compact"}, "metrics has cleanup.policy=compact"),
        ("metrics", 3, {}, "metrics has 3 partitions and must have 1"),
        ("actions", 1, {"retention.ms": "60000"}, "actions has retention.ms=60000"),
    ],
)
async def test_misconfigured_topic_is_rejected_by_name(options, topic, partition_count, configs, cause):
    async with open_admin_client(options) as admin:
        await admin.create_topics([NewTopic(options.topic_prefix + topic, partition_count, 1, topic_configs=configs)])
    with pytest.raises(InvalidInputError, match=cause):
        await prepare_topics(options, create=True)


async def test_refused_optional_setting_is_omitted(options, monkeypatch):
    monkeypatch.setitem(topics._VIEW_TOPIC_CONFIG, "min.cleanable.dirty.ratio", "out of range")
    assert await prepare_topics(options, create=True) == 1
    async with open_admin_client(options) as admin:
        [response] = await admin.describe_configs([ConfigResource("topic", options.topic_prefix + "objects")])
    config = {name: value for name, value, *_ in response.resources[0][-1]}
    expected_config = {"cleanup.policy": "compact", "segment.ms": "600000", "delete.retention.ms": "3600000"}
    assert config.items() >= expected_config.items()


async def test_record_over_topic_limit_is_reported_and_does_not_block_others(options):
    async with open_admin_client(options) as admin:
        await admin.create_topics([NewTopic(options.topic_prefix + "metrics", 1, 1)])
    async with run_kafka_driver(replace(options, compression=None), build_service(SampleCounter)) as driver:
        await driver.publish_records(build_usage(name) for name in ("before", "x" * 2**21, "after"))
        await wait_until_async(lambda: "after" in get_sample_counts(driver))
        assert get_sample_counts(driver) == {"before": 1, "after": 1}
        [message] = await wait_until_async(partial(read_raw_messages, options, "dead-letters"))
    assert "max.message.bytes" in codec.decode_record(message.value).body.error


async def test_records_are_written_with_selected_compression(broker, options):
    await prepare_topics(options, create=True)
    codec_ids = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
    log_path = broker.directory / "data" / f"{options.topic_prefix}metrics-0" / f"{0:020}.log"
    for name, codec_id in codec_ids.items():
        batch_offset = log_path.stat().st_size if log_path.exists() else 0
        codec_options = parse_kafka_flags(options.hosts, options.topic_prefix, kafka_compression=name)
        kafka_writer = writer.KafkaWriter(codec_options, Partitioner("default"), Mock())
        await kafka_writer.open()
        await kafka_writer.send_records([build_record(build_usage(name * 500))])
        await kafka_writer.close()
        assert log_path.read_bytes()[batch_offset + 22] & 0b111 == codec_id  # the batch header's attributes
    assert len(await read_raw_messages(options, "metrics")) == len(codec_ids)


async def test_processing_resumes_after_broker_restart(broker, options, tmp_path, monkeypatch):
    async with run_kafka_driver(
        options, build_service(SpyProcessor), build_service(SampleCounter), bucket=StorageBucket(str(tmp_path))
    ) as driver:
        [spy] = get_processors(driver, SpyProcessor)
        await driver.publish_records([build_usage("before"), build_proposal()])
        await wait_until_async(lambda: get_sample_counts(driver))
        await asyncio.to_thread(broker.kill)
        spy.outbox = [build_usage("during")]
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="cannot reach Kafka"):
            patch.setattr(writer, "REQUEST_TIMEOUT_S", 1)  # Only here, since a busy broker may take longer.
            await driver.publish_records([build_proposal()])
        await wait_until_async(lambda: not spy.outbox)
        assert spy.calls[-1][0] == "compute_decisions", "apply_decisions ran before its records were durable"
        assert driver.get_unhealthy_reason() is None
        await asyncio.to_thread(broker.start)
        await wait_until_async(lambda: "during" in get_sample_counts(driver) and spy.calls[-1][0] == "apply_decisions")
        assert get_sample_counts(driver)["before"] == 1


@pytest.mark.extended
async def test_new_topics_have_replicas_on_stopped_broker(broker, options):
    """Last in this module, since the stopped broker stays registered."""
    await asyncio.to_thread(broker.register_stopped_broker, 2)
    async with open_admin_client(options) as admin:
        assert len((await admin.describe_cluster())["brokers"]) == 1
        await prepare_topics(options, create=True)
        [topic] = await admin.describe_topics([options.topic_prefix + "actions"])
    assert sorted(topic["partitions"][0]["replicas"]) == [1, 2]
