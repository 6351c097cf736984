"""Usage history survives a change of partition count, topic prefix or driver."""

import contextlib
import os
import shutil
import time

import pytest

from tests.harness.kafka import generate_topic_prefix
from tests.harness.waiting import wait_until_async
from tests.support.api_builders import build_record
from tests.support.fake_processors import (
    SampleCounter,
    build_service,
    build_usage,
    get_processors,
    get_sample_counts,
    run_driver,
)
from trimtab.api.records import UsageBatch
from trimtab.api.topics import Partitioner
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.store.envelope import encode_envelope
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.kafka.driver import KafkaDriver
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics
from trimtab.stream.snapshot_manager import SnapshotManager
from trimtab.units import MIB
from trimtab_recommender.service import Recommender

NAMESPACES = [f"team-{index}" for index in range(12)]


async def load_partition(directory, partition, partition_count, **settings):
    driver = EmbeddedDriver([], Settings(**settings), None)
    driver.view = ClusterView(Partitioner("default", partition_count))
    runner = driver.add_runner(build_service(Recommender), partition)
    snapshot_manager = SnapshotManager(driver, runner, StorageBucket(str(directory)))
    await snapshot_manager.restore_snapshot()
    return runner.processor, snapshot_manager


def list_namespaces(partition, partition_count):
    partitioner = Partitioner("default", partition_count)
    return [namespace for namespace in NAMESPACES if partitioner.get_namespace_partition(namespace) == partition]


def add_samples(recommender, namespaces, time_s):
    for namespace in namespaces:
        memory_bytes = (NAMESPACES.index(namespace) + 1) * 100 * MIB + time_s * MIB / 100
        body = UsageBatch(namespace, ["Deployment/web"], ["web-0"], ["app"], [time_s], [500.0], [memory_bytes])
        recommender.on_record(build_record(body, time_s))
    recommender.update_model()


def get_series_state(recommender, algorithms=("adaptive",)):
    model = recommender.model
    names = ["facts", *(f"algorithm/{name}" for name in algorithms)]
    return {
        key: [
            column[index].tobytes()
            for name in names
            for column in model.get_series_tables()[name].save(len(model.series.keys)).values()
        ]
        for key, index in model.series.index_by_key.items()
    }


async def run_partitions(directory, partition_count, time_s, partitions=None):
    """Load, feed and save one partition after another, so that later ones load while earlier ones have saved."""
    state = {}
    for partition in partitions or range(partition_count):
        recommender, snapshot_manager = await load_partition(directory, partition, partition_count)
        add_samples(recommender, list_namespaces(partition, partition_count), time_s)
        await snapshot_manager.save_snapshot()
        assert not state.keys() & get_series_state(recommender).keys()
        state |= get_series_state(recommender)
    return state


@pytest.mark.parametrize("partition_counts", [(1, 6), (6, 1), (4, 6), (6, 2, 6), (2, 3, 5, 3, 2)], ids=str)
async def test_repartitioned_state_equals_unpartitioned_state(tmp_path, partition_counts):
    for index, partition_count in enumerate(partition_counts, 1):
        expected = await run_partitions(tmp_path / "constant", 1, 600.0 * index)
        assert await run_partitions(tmp_path / "changing", partition_count, 600.0 * index) == expected


async def test_interrupted_repartitioning_uses_newest_snapshot_per_namespace(tmp_path):
    expected = await run_partitions(tmp_path, 2, 600.0)
    expected |= await run_partitions(tmp_path, 3, 1200.0, partitions=[1])
    assert get_series_state((await load_partition(tmp_path, 0, 1))[0]) == expected


async def test_modification_times_of_copied_store_do_not_affect_order(tmp_path):
    await run_partitions(tmp_path / "original", 1, 600.0)
    expected = await run_partitions(tmp_path / "original", 2, 1200.0)
    copied_directory = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    for path in copied_directory.glob("*/*/0-of-1/*"):
        os.utime(path, (time.time() + 60,) * 2)
    assert get_series_state((await load_partition(copied_directory, 0, 1))[0]) == expected


async def test_snapshots_without_save_time_are_repartitioned(tmp_path):
    recommender, _ = await load_partition(tmp_path, 0, 1)
    for partition_count, time_s in ((3, 600.0), (1, 1200.0)):
        add_samples(recommender, NAMESPACES, time_s)
        content = b'{"topic":"trimtab.metrics","offset":7,"newest_s":%f}\n' % time_s + recommender.create_snapshot()
        key_prefix = f"default/recommender/0-of-{partition_count}"
        await StorageBucket(str(tmp_path)).create_object(key_prefix, 1, encode_envelope("trimtab-snapshot", content))
    add_samples(recommender, NAMESPACES, 1800.0)
    assert await run_partitions(tmp_path, 3, 1800.0) == get_series_state(recommender)


async def test_backfilled_namespaces_and_all_algorithms_are_merged(tmp_path):
    expected = {}
    for partition, algorithm in enumerate(("vpa", "adaptive")):
        recommender, snapshot_manager = await load_partition(tmp_path, partition, 2)
        recommender.model.get_or_add_algorithm(algorithm)
        add_samples(recommender, list_namespaces(partition, 2), 600.0)
        recommender.backfilled_namespaces.update(list_namespaces(partition, 2)[1:])
        await snapshot_manager.save_snapshot()
        expected[algorithm] = get_series_state(recommender, [algorithm])
    merged_recommender, _ = await load_partition(tmp_path, 0, 1)
    for algorithm, state in expected.items():
        assert state.items() <= get_series_state(merged_recommender, [algorithm]).items()
    expected_namespaces = {*list_namespaces(0, 2)[1:], *list_namespaces(1, 2)[1:]}
    for partition in range(3):
        recommender, _ = await load_partition(tmp_path, partition, 3)
        assert recommender.backfilled_namespaces == expected_namespaces & set(list_namespaces(partition, 3))


async def test_samples_count_once_across_drivers_prefixes_and_partition_counts(kafka, tmp_path):
    bucket, expected = StorageBucket(str(tmp_path)), {}
    first_options, second_options, third_options = (
        KafkaOptions(kafka.address, generate_topic_prefix(), count) for count in (3, 3, 2)
    )
    for index, options in enumerate((None, first_options, second_options, third_options, first_options, None)):
        pods = {f"{namespace}/{index}": namespace for namespace in NAMESPACES}
        expected |= dict.fromkeys(pods, 1)
        if options:
            partition_count = await prepare_topics(options, create=True)
            drivers = [
                KafkaDriver([build_service(SampleCounter)], Settings(), options, partition_count, bucket)
                for _ in range(2 if options is third_options else 1)
            ]
        else:
            drivers = [EmbeddedDriver([build_service(SampleCounter)], Settings(), bucket)]
        async with contextlib.AsyncExitStack() as stack:
            for driver in drivers:
                await stack.enter_async_context(run_driver(driver))
            await drivers[0].publish_records(build_usage(pod, namespace=namespace) for pod, namespace in pods.items())
            await wait_until_async(lambda: pods.keys() <= get_sample_counts(*drivers).keys(), 30)  # noqa: B023
            assert get_sample_counts(*drivers) == expected
            counters = [counter for driver in drivers for counter in get_processors(driver, SampleCounter)]
            assert sum(len(counter.counts) for counter in counters) == len(expected)
