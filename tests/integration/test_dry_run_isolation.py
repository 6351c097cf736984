"""A dry run has no effect on a live installation that shares its topics or store."""

import asyncio
import time

import pytest

from tests.harness.kafka import generate_topic_prefix
from tests.harness.waiting import wait_until_async
from tests.support.api_builders import WEB, build_node, build_record
from tests.support.fake_processors import (
    LeaderProcessor,
    SampleCounter,
    SpyProcessor,
    build_action,
    build_heartbeats,
    build_proposal,
    build_service,
    build_usage,
    get_sample_counts,
    run_driver,
)
from tests.support.kafka_driver import run_kafka_driver
from trimtab.api.records import AdmissionAck, EffectiveSettings, Violation
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.kafka.driver import read_to_end
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.runner import ServiceDefinition
from trimtab.units import DAY_S


@pytest.fixture
def options(kafka):
    return KafkaOptions(kafka.address, generate_topic_prefix(), partition_count=2)


async def publish_nodes(driver, name, epoch, age_s=0.0):
    bodies = [build_node(name), *build_heartbeats(driver)]
    await driver.publish_records(build_record(body, time.time() - age_s, epoch=epoch) for body in bodies)


async def test_dry_run_records_are_visible_only_to_dry_runs(options):
    async with (
        run_kafka_driver(options, build_service(SpyProcessor)) as live_driver,
        run_kafka_driver(
            options, ServiceDefinition("evictor", SpyProcessor, SpyProcessor, executes_actions=True), dry_run=True
        ) as dry_run,
    ):
        live_spy, dry_run_spy = live_driver.runners[0].processor, dry_run.runners[0].processor
        await wait_until_async(lambda: dry_run_spy.get_bodies(EffectiveSettings))
        violation = Violation(WEB, "zone", True, 1, 3, {"a": 3, "b": 0}, "skewed")
        await dry_run.publish_records(
            [
                AdmissionAck("dry-run", ("live-action",)),
                build_proposal(),
                violation,
                build_usage("web-0"),
                build_action("a"),
            ]
        )
        await publish_nodes(dry_run, "dry-run-node", epoch=1)
        await live_driver.publish_records([AdmissionAck("live")])
        await publish_nodes(live_driver, "live-node", epoch=1)
        for driver in (live_driver, dry_run):
            await driver.wait_until_caught_up(driver.runners[0])
        assert [record.body for record in live_spy.records] == [AdmissionAck("live")]
        assert list(live_driver.view.nodes) == ["live-node"]
        assert [ack.replica for ack in dry_run_spy.get_bodies(AdmissionAck)] == ["dry-run", "live"]
        assert "live-node" in dry_run.view.nodes


async def test_dry_run_watcher_leads_only_without_live_watcher(options):
    async with run_kafka_driver(options) as live_driver:
        await publish_nodes(live_driver, "a1", epoch=1, age_s=60)
        async with run_kafka_driver(
            options,
            ServiceDefinition("watcher", LeaderProcessor, LeaderProcessor, publishes_objects=True),
            dry_run=True,
        ) as dry_run:
            watcher = dry_run.runners[0].processor
            await wait_until_async(lambda: watcher.is_serving)
            await publish_nodes(dry_run, "b1", watcher.context.get_epoch())
            await wait_until_async(lambda: "b1" in dry_run.view.nodes)
            await publish_nodes(live_driver, "c1", epoch=2)
            await wait_until_async(lambda: "c1" in dry_run.view.nodes and not watcher.is_serving, 10)


async def test_read_to_end_includes_dry_run_only_without_live_watcher(options):
    async def read_replicas():
        spy = await read_to_end(options, Settings(), build_service(SpyProcessor))
        return [ack.replica for ack in spy.get_bodies(AdmissionAck)]

    async with run_kafka_driver(options) as live_driver, run_kafka_driver(options, dry_run=True) as dry_run:
        await dry_run.publish_records([AdmissionAck("dry-run")])
        await publish_nodes(dry_run, "a1", epoch=1)
        assert await read_replicas() == ["dry-run"]
        await publish_nodes(live_driver, "a1", epoch=1)
        assert await read_replicas() == []


async def test_dry_run_takes_no_partition_from_live_group(options):
    async with (
        run_kafka_driver(options, build_service(SampleCounter)) as live_driver,
        run_kafka_driver(options, build_service(SampleCounter), dry_run=True) as dry_run,
    ):
        await live_driver.publish_records([build_usage("web-0")])
        await wait_until_async(lambda: get_sample_counts(dry_run), 10)
        assert len(live_driver.runners) == len(dry_run.runners) == 2


async def add_sample(directory, pod, *, dry_run, clock_offset_s=0.0):
    driver = EmbeddedDriver([build_service(SampleCounter)], Settings(dry_run=dry_run), StorageBucket(str(directory)))
    driver.get_time_s = lambda: time.time() + clock_offset_s
    async with run_driver(driver):
        await driver.publish_records([build_usage(pod)])
        await asyncio.sleep(0)
    return sorted(get_sample_counts(driver))


async def test_dry_run_reads_live_snapshots_without_replacing_them(tmp_path):
    await add_sample(tmp_path, "live", dry_run=False)
    assert await add_sample(tmp_path, "dry-run", dry_run=True) == ["dry-run", "live"]
    assert await add_sample(tmp_path, "later", dry_run=False) == ["later", "live"]


async def test_live_run_inherits_history_of_sole_dry_run(tmp_path):
    await add_sample(tmp_path, "a", dry_run=True)
    assert await add_sample(tmp_path, "b", dry_run=False) == ["a", "b"]
    await add_sample(tmp_path, "c", dry_run=True, clock_offset_s=DAY_S)
    assert await add_sample(tmp_path, "d", dry_run=False, clock_offset_s=DAY_S) == ["a", "b", "c", "d"]
