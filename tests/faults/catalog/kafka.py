"""Faults of the Kafka broker and its topics."""

import time

from tests.faults.catalog.workers import kill_worker
from tests.faults.supervisor import TIMEOUT_S
from tests.faults.topic_client import PARTITION_COUNT
from tests.harness.waiting import wait_until


def kill_kafka(run, rng):
    run.kafka.kill()
    time.sleep(rng.uniform(0, 5))
    run.kafka.start()


def stop_kafka(run, rng):
    run.kafka.stop()
    time.sleep(rng.uniform(0, 5))
    run.kafka.start()


def freeze_kafka(run, rng):
    run.kafka.suspend()
    time.sleep(rng.uniform(12, 25))
    run.kafka.resume()


def compact_topics(run, rng):
    def read_offsets():
        return {message.offset for message in run.topics.read_messages("objects", 0)}

    aggressive_compaction = {"segment.ms": "500", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "0"}
    with (
        run.topics.override_config("objects", aggressive_compaction),
        run.topics.override_config("recommendations", aggressive_compaction),
    ):
        initial_offsets = read_offsets()
        wait_until(
            lambda: not initial_offsets or initial_offsets - read_offsets(),
            TIMEOUT_S,
            description="the topic is compacted",
            interval_s=2,
        )
    kill_worker(run, rng)


def expire_samples(run, rng):
    """Delete the samples that the snapshots cover, so that only the snapshots can restore them."""
    for partition in range(PARTITION_COUNT):
        offset = min((snapshot.offset for snapshot in run.snapshots.list_snapshots(partition)), default=0)
        run.topics.read_samples(partition)
        run.topics.delete_records_before("metrics", partition, offset)
    run.supervisor.kill(rng.choice(run.supervisor.list_process_names("recommender")))


def reset_offsets(run, rng):
    with run.supervisor.stop_temporarily(*run.supervisor.list_process_names("recommender"), is_graceful=True):
        run.topics.reset_group_offsets("default.recommender", "metrics")


def delete_topics(run, rng):
    """Delete topics, which Trimtab recreates empty, with offsets that restart at 0."""
    topics = ("objects", "nodes", "acks", "proposals", "recommendations", "violations")
    static_keys = _list_static_keys(run)
    for topic in topics:
        run.topics.delete_topic(topic)
    for topic in topics:
        run.topics.read_messages(topic, 0)
    _wait_for_republication(run, static_keys)


def _list_static_keys(run):
    """Return the (topic, key) pairs of the workloads that never change, which only a data loss republishes."""
    topic_partitions = [
        (topic, partition) for topic in ("recommendations", "violations") for partition in range(PARTITION_COUNT)
    ]
    keys = {
        (topic, message.key)
        for topic, partition in topic_partitions
        for message in run.topics.read_messages(topic, partition)
    }
    return {(topic, key) for topic, key in keys if b"steady" in key or b"exempt" in key}


def _wait_for_republication(run, static_keys):
    wait_until(
        lambda: static_keys <= _list_static_keys(run),
        TIMEOUT_S,
        description="recommendations and violations are republished",
        interval_s=1,
    )


def _erase_kafka_storage(run, *killed_names):
    """Erase Kafka once the snapshots hold every sample, so none may be lost. Their offsets become out of range."""

    def list_snapshot_paths():
        return {
            snapshot.path
            for partition in range(PARTITION_COUNT)
            for snapshot in run.snapshots.list_snapshots(partition)
        }

    run.stop_sampling()
    static_keys = _list_static_keys(run)
    with run.supervisor.stop_temporarily(*killed_names):
        run.kafka.reset_storage()
        run.topics.record_data_loss()
        run.snapshots.record_data_loss()
        old_paths = list_snapshot_paths()
        run.kafka.start()
        run.cluster.metrics.is_failing = False
    wait_until(
        lambda: not old_paths & list_snapshot_paths(),
        TIMEOUT_S,
        description="the new log's samples are saved",
        interval_s=1,
    )
    _wait_for_republication(run, static_keys)


def erase_kafka(run, rng):
    _erase_kafka_storage(run)


def erase_kafka_and_kill_recommenders(run, rng):
    _erase_kafka_storage(run, *run.supervisor.list_process_names("recommender"))


def misconfigure_topic(run, rng):
    (name,) = run.supervisor.list_process_names("reporter")
    process, error_text = run.supervisor.processes[name], "has cleanup.policy=delete"
    with run.topics.override_config(rng.choice(["objects", "acks"]), {"cleanup.policy": "delete"}):
        initial_count = process.log.count(error_text)

        def has_rejected_topic():
            if run.supervisor.fetch_path("/healthz", name):
                run.supervisor.kill(name)
            return process.log.count(error_text) > initial_count

        wait_until(has_rejected_topic, TIMEOUT_S, description=f"{name} rejects the topic", interval_s=1)
