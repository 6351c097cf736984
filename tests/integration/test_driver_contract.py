"""What a processor may rely on, whichever of the three drivers runs it."""

import asyncio
import contextlib

import pytest

from tests.harness.kafka import generate_topic_prefix
from tests.harness.waiting import wait_until_async
from tests.support.api_builders import WEB, build_node, build_record, build_replica
from tests.support.fake_processors import (
    FakeLease,
    LeaderProcessor,
    SampleCounter,
    SpyProcessor,
    build_action,
    build_heartbeats,
    build_proposal,
    build_service,
    build_usage,
    get_processors,
    get_sample_counts,
    run_driver,
)
from trimtab.api.records import Action, ListCompleted, ObjectDeleted, Proposal, Violation
from trimtab.api.topics import build_tombstone
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.errors import RequestTimeoutError, UnavailableError
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.kafka.driver import KafkaDriver
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics
from trimtab.stream.replay import ReplayDriver


class LiveHarness:
    def __init__(self, directory, options=None):
        self.bucket, self.options = StorageBucket(str(directory)), options

    @contextlib.asynccontextmanager
    async def start_driver(self, *services):
        if self.options:
            partition_count = await prepare_topics(self.options, create=True)
            driver = KafkaDriver(services, Settings(), self.options, partition_count, self.bucket)
        else:
            driver = EmbeddedDriver(services, Settings(), self.bucket)
        async with run_driver(driver):
            yield driver

    async def send_inputs(self, driver, *items):
        await driver.publish_records(items)

    async def run_until(self, driver, check):
        await wait_until_async(lambda: driver.supervisor.has_failed or check())


class ReplayHarness:
    @contextlib.asynccontextmanager
    async def start_driver(self, *services):
        driver = ReplayDriver(services, Settings())
        await driver.replay_records([])
        yield driver

    async def send_inputs(self, driver, *items):
        await driver.replay_records(driver.build_records(items))

    async def run_until(self, driver, check):
        await driver.replay_records(
            [build_record(heartbeat, driver.clock_s + 3) for heartbeat in build_heartbeats(driver)]
        )
        assert check()


def build_harness(request, tmp_path):
    if request.param == "kafka":
        return LiveHarness(
            tmp_path, KafkaOptions(request.getfixturevalue("kafka").address, generate_topic_prefix(), partition_count=2)
        )
    return LiveHarness(tmp_path) if request.param == "embedded" else ReplayHarness()


harness = pytest.fixture(build_harness, name="harness", params=["embedded", "kafka", "replay"])
live_harness = pytest.fixture(build_harness, name="live_harness", params=["embedded", "kafka"])


async def test_changes_follow_view_and_ignore_old_epochs(harness):
    first_pod, second_pod = build_replica("web-0", "a1"), build_replica("web-1", "a1")
    async with harness.start_driver(build_service(SpyProcessor)) as driver:
        [spy] = get_processors(driver, SpyProcessor)
        await harness.send_inputs(driver, *(build_record(pod, epoch=2) for pod in (first_pod, first_pod, second_pod)))
        await harness.send_inputs(driver, build_record(ObjectDeleted("Pod", "shop", "web-1"), epoch=1))
        await harness.send_inputs(driver, build_record(ObjectDeleted("Pod", "shop", "web-0"), epoch=2))
        await harness.run_until(driver, lambda: len(spy.changes) == 3)
        assert spy.changes == [(None, first_pod), (None, second_pod), (first_pod, None)]
        assert list(driver.view.get_namespace("shop").pods) == ["web-1"]


async def test_relist_deletes_unlisted_objects_and_heartbeats_refresh_view(harness):
    async with harness.start_driver(build_service(SpyProcessor)) as driver:
        await harness.send_inputs(
            driver, build_record(build_node("a1"), generation=1), build_record(build_node("b1"), generation=1)
        )
        assert "first list" in driver.get_stale_reason()
        await harness.send_inputs(
            driver, build_record(build_node("b1"), generation=2), build_record(ListCompleted(-1, "Node"), generation=2)
        )
        await harness.send_inputs(driver, *build_heartbeats(driver))
        await harness.run_until(driver, lambda: driver.get_stale_reason() is None)
        assert list(driver.view.nodes) == ["b1"]


async def test_decisions_reach_only_subscribers_in_order(harness):
    class UnsubscribedProcessor(SpyProcessor):
        input_topics = frozenset()

    violation = Violation(WEB, "zone", True, 1, 3, {"a": 3, "b": 0}, "skewed")
    async with harness.start_driver(build_service(SpyProcessor), build_service(UnsubscribedProcessor)) as driver:
        [spy], [producer] = get_processors(driver, SpyProcessor), get_processors(driver, UnsubscribedProcessor)
        producer.outbox = [
            violation,
            build_tombstone(violation),
            *(build_proposal(f"web-{index}") for index in range(50)),
        ]
        await harness.run_until(driver, lambda: len(spy.records) == 52)
    assert [proposal.pod for proposal in spy.get_bodies(Proposal)] == [f"web-{index}" for index in range(50)]
    violation_table = CompactedTable(Violation)
    assert list(filter(None, map(violation_table.on_record, spy.records))) == [violation, violation]
    assert not violation_table.by_workload
    assert not producer.records


async def test_apply_follows_every_decision_without_input(harness):
    async with harness.start_driver(build_service(SpyProcessor)) as driver:
        [spy] = get_processors(driver, SpyProcessor)
        await harness.run_until(driver, lambda: spy.count_calls("apply_decisions") >= 2)
    assert [name for name, _ in spy.calls[:4]] == ["compute_decisions", "apply_decisions"] * 2


async def test_sample_reaches_one_partitioned_processor_once(harness):
    async with harness.start_driver(build_service(SampleCounter)) as driver:
        await harness.send_inputs(
            driver, *(build_usage(f"pod-{index}", namespace=f"team-{index}") for index in range(20))
        )
        await harness.send_inputs(driver, build_usage(*(f"big-{index}" for index in range(9000))))
        await harness.run_until(driver, lambda: len(get_sample_counts(driver)) == 9020)
        assert set(get_sample_counts(driver).values()) == {1}


async def test_processor_exception_stops_driver(harness):
    class FailingProcessor(SpyProcessor):
        def on_record(self, record):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        async with harness.start_driver(build_service(FailingProcessor)) as driver:
            await harness.send_inputs(driver, build_proposal())
            await harness.run_until(driver, lambda: False)


async def test_apply_is_retried_while_cluster_is_unavailable(harness):
    class UnavailableProcessor(SpyProcessor):
        async def apply_decisions(self, publish):
            await super().apply_decisions(publish)
            raise UnavailableError("the cluster is down")

    async with harness.start_driver(build_service(UnavailableProcessor)) as driver:
        await harness.run_until(
            driver, lambda: get_processors(driver, UnavailableProcessor)[0].count_calls("apply_decisions") >= 2
        )
        assert not driver.supervisor.has_failed


async def test_serve_timeout_before_first_readiness_is_retried(tmp_path):
    class TimingOutProcessor(LeaderProcessor):
        failures = [RequestTimeoutError("the cluster did not answer in time")]

        async def serve(self, publish):
            if self.failures:
                raise self.failures.pop()
            await super().serve(publish)

    async with LiveHarness(tmp_path).start_driver(build_service(TimingOutProcessor)) as driver:
        await wait_until_async(
            lambda: driver.supervisor.has_failed or get_processors(driver, TimingOutProcessor)[0].is_serving
        )
        assert not (driver.supervisor.has_failed or driver.supervisor.has_been_ready)


async def test_state_and_actions_are_restored_before_first_decision(live_harness):
    async with live_harness.start_driver(build_service(SampleCounter)) as driver:
        await driver.publish_records([build_usage("web-0"), build_action("first"), build_action("second")])
        await wait_until_async(lambda: get_sample_counts(driver))
    async with live_harness.start_driver(build_service(SampleCounter), build_service(SpyProcessor)) as driver:
        [spy] = get_processors(driver, SpyProcessor)
        await wait_until_async(lambda: spy.calls)
        initial_records = spy.records[: spy.calls[0][1]]
        assert [record.body.id for record in initial_records if isinstance(record.body, Action)] == ["first", "second"]
        await driver.publish_records([build_usage("web-1")])
        await wait_until_async(lambda: "web-1" in get_sample_counts(driver))
        assert get_sample_counts(driver) == {"web-0": 1, "web-1": 1}


async def test_standby_is_inactive_and_catches_up_before_leading(live_harness):
    first_lease, second_lease = FakeLease(), FakeLease()
    async with (
        live_harness.start_driver(build_service(LeaderProcessor, first_lease)) as first_driver,
        live_harness.start_driver(build_service(LeaderProcessor, second_lease)) as second_driver,
    ):
        [leader] = get_processors(first_driver, LeaderProcessor)
        [standby] = get_processors(second_driver, LeaderProcessor)
        first_lease.grant_lease()
        await wait_until_async(lambda: leader.is_serving)
        await first_driver.publish_records([build_action(f"move-{index}") for index in range(500)])
        assert not standby.calls
        first_lease.is_held = False
        second_lease.grant_lease()
        assert not leader.context.is_leader()
        await wait_until_async(lambda: standby.is_serving and not leader.is_serving)
        assert standby.calls[0] == ("on_started_leading", 500)
        decision_count = leader.count_calls("compute_decisions")
        await second_driver.publish_records([build_action("later")])
        await asyncio.sleep(0.3)
        assert leader.count_calls("compute_decisions") == decision_count


async def test_reacquired_lease_starts_term_with_higher_epoch(live_harness):
    lease = FakeLease()
    async with live_harness.start_driver(build_service(LeaderProcessor, lease)) as driver:
        [leader] = get_processors(driver, LeaderProcessor)
        lease.grant_lease()
        await wait_until_async(lambda: leader.is_serving)
        await driver.publish_records([build_record(build_node("a1"), epoch=70)])
        lease.grant_lease()
        assert not leader.context.is_leader()
        await wait_until_async(lambda: leader.count_calls("on_started_leading") == 2)
        assert leader.context.get_epoch() == 71


async def test_leader_raises_epoch_above_foreign_epoch(live_harness):
    lease = FakeLease()
    lease.grant_lease()
    async with live_harness.start_driver(build_service(LeaderProcessor, lease)) as driver:
        [leader] = get_processors(driver, LeaderProcessor)
        await wait_until_async(lambda: leader.is_serving and leader.context.get_epoch() == 1)
        await driver.publish_records([build_record(build_node("a1"), epoch=70)])
        await wait_until_async(lambda: leader.context.get_epoch() == 71)
