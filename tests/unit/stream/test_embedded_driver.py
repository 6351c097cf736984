"""Embedded mode when its store or its processors fail, and its health endpoints."""

import asyncio

import aiohttp
import pytest

from tests.harness.waiting import wait_until_async
from tests.support.api_builders import build_record
from tests.support.fake_processors import (
    SampleCounter,
    SpyProcessor,
    build_action,
    build_heartbeats,
    build_service,
    build_usage,
    get_processors,
    get_sample_counts,
    run_driver,
)
from trimtab.api.records import Action
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.stream import driver as driver_module
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.runner import ServiceDefinition
from trimtab.stream.server import run_http_server


def build_driver(directory, *processor_classes, **settings):
    return EmbeddedDriver(
        [build_service(processor_class) for processor_class in processor_classes],
        Settings(**settings),
        StorageBucket(str(directory)),
        0.05,
    )


async def test_store_outage_blocks_actions_without_data_loss(tmp_path):
    async with run_driver(build_driver(tmp_path, SpyProcessor, SampleCounter)) as driver:
        [spy] = get_processors(driver, SpyProcessor)
        (tmp_path / "default").write_text("a file in place of the directory")
        spy.outbox = [build_action("blocked")]
        await driver.publish_records([build_usage("web-0")])
        await wait_until_async(lambda: not spy.outbox)
        await asyncio.sleep(0.3)
        assert (spy.get_bodies(Action), spy.calls[-1][0], driver.get_unhealthy_reason()) == (
            [],
            "compute_decisions",
            None,
        )
        (tmp_path / "default").unlink()
        await wait_until_async(lambda: spy.get_bodies(Action))
    async with run_driver(build_driver(tmp_path, SampleCounter)) as driver:
        assert get_sample_counts(driver) == {"web-0": 1}


async def test_live_run_does_not_read_dry_run_actions(tmp_path):
    async with run_driver(build_driver(tmp_path, dry_run=True)) as driver:
        await driver.publish_records([build_action("dry-run", "simulated")])
    async with run_driver(build_driver(tmp_path, SpyProcessor)) as driver:
        assert not get_processors(driver, SpyProcessor)[0].records


async def test_short_run_on_shared_store_does_not_block_saves(tmp_path):
    async with run_driver(build_driver(tmp_path, SampleCounter)) as long_driver:
        async with run_driver(build_driver(tmp_path, SampleCounter)) as short_driver:
            await short_driver.publish_records([build_usage("early")])
        await long_driver.publish_records([build_usage("early"), build_usage("late")])
    async with run_driver(build_driver(tmp_path, SampleCounter)) as driver:
        assert get_sample_counts(driver) == {"early": 1, "late": 1}


async def test_stop_during_save_waits_and_saves_again(tmp_path):
    class SlowBucket(StorageBucket):
        """Stores the first snapshot, and returns only after `response_event` is set."""

        async def create_object(self, key_prefix, sequence_number, data):
            is_created = await super().create_object(key_prefix, sequence_number, data)
            writes.append((sequence_number, is_created))
            if len(writes) == 1:
                await response_event.wait()
            return is_created

    class UnblockingDriver(EmbeddedDriver):
        async def close(self):
            response_event.set()
            await super().close()

    writes, response_event = [], asyncio.Event()
    async with run_driver(
        UnblockingDriver([build_service(SampleCounter)], Settings(), SlowBucket(str(tmp_path)), 0.01)
    ) as driver:
        await wait_until_async(lambda: writes)
        await driver.publish_records([build_usage("late")])
    assert writes == [(1, True), (2, True)]
    async with run_driver(build_driver(tmp_path, SampleCounter)) as driver:
        assert get_sample_counts(driver) == {"late": 1}


async def test_unreadable_snapshot_is_not_overwritten(tmp_path):
    class OlderCounter(SampleCounter):
        def restore_snapshot(self, snapshot, includes_namespace):
            raise InvalidInputError("it is from a newer release")

    async with run_driver(build_driver(tmp_path, SampleCounter)):
        pass
    initial_paths = sorted(tmp_path.rglob("*"))
    with pytest.raises(InvalidInputError, match="0-of-1: it is from a newer release"):
        await EmbeddedDriver(
            [ServiceDefinition("samplecounter", OlderCounter, OlderCounter)], Settings(), StorageBucket(str(tmp_path))
        ).run()
    assert sorted(tmp_path.rglob("*")) == initial_paths


async def test_denied_request_at_startup_fails_run(tmp_path):
    class DeniedProcessor(SpyProcessor):
        async def serve(self, publish):
            raise UnavailableError("not allowed to list pods")

    with pytest.raises(UnavailableError, match="not allowed to list pods"):
        await build_driver(tmp_path, DeniedProcessor).run()


async def test_readiness_tracks_view_and_liveness_tracks_loop(tmp_path, monkeypatch):
    class BlockedProcessor(SpyProcessor):
        async def apply_decisions(self, publish):
            await self.unblock_event.wait()

    async def fetch_status(path):
        async with session.get(url + path) as response:
            return response.status

    BlockedProcessor.unblock_event = asyncio.Event()
    driver = build_driver(tmp_path, BlockedProcessor)
    async with run_driver(driver), run_http_server(driver, "127.0.0.1:0") as url, aiohttp.ClientSession() as session:
        assert (await fetch_status("/healthz"), await fetch_status("/readyz")) == (200, 503)
        await driver.publish_records(build_heartbeats(driver))
        assert (await fetch_status("/readyz"), await fetch_status("/metrics")) == (200, 200)
        await driver.publish_records(
            build_record(heartbeat, driver.get_time_s() - 60) for heartbeat in build_heartbeats(driver)
        )
        monkeypatch.setattr(driver_module, "_LIVENESS_TIMEOUT_S", 0)
        assert (await fetch_status("/healthz"), await fetch_status("/readyz")) == (503, 503)
        BlockedProcessor.unblock_event.set()
