"""Contract tests for the internals of aiokafka and Faust that the `*_compat` modules use. No broker is needed."""

import asyncio
import inspect
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock

import faust
import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.consumer.fetcher import Fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import SubscriptionState
from faust.tables.recovery import Recovery
from faust.transport.consumer import Consumer
from faust.types import TP

from trimtab.stream.kafka.aiokafka_compat import has_coordination_failed, patch_fetcher_close
from trimtab.stream.kafka.faust_compat import GroupMember, _get_aiokafka_consumer
from trimtab.stream.kafka.options import KafkaOptions

UNUSED_ADDRESS = "127.0.0.1:1"  # No test connects to it.


@pytest.fixture
def member():
    return GroupMember(KafkaOptions(UNUSED_ADDRESS), "group", "topic", Mock())


async def test_fetcher_close_does_not_cancel_caller_during_fetch_backoff():
    fetcher = Fetcher(MagicMock(), SubscriptionState())
    fetch_tasks = [asyncio.create_task(asyncio.sleep(60)) for _ in range(2)]
    fetcher._pending_tasks.update(fetch_tasks)
    patch_fetcher_close()
    await fetcher.close()
    assert all(task.cancelling() for task in fetch_tasks)


async def test_coordination_failure_is_detected(monkeypatch):
    monkeypatch.setattr(GroupCoordinator, "_coordination_routine", AsyncMock())
    consumer = AIOKafkaConsumer(bootstrap_servers=UNUSED_ADDRESS)
    assert consumer._coordinator is None
    await consumer.stop()
    assert not has_coordination_failed(consumer)
    consumer = SimpleNamespace(_coordinator=GroupCoordinator(Mock(), SubscriptionState(), group_id="group"))
    assert not has_coordination_failed(consumer)
    await asyncio.sleep(0)
    assert has_coordination_failed(consumer)


async def test_faust_has_attributes_that_are_overridden(tmp_path):
    app = faust.App("group", broker=f"kafka://{UNUSED_ADDRESS}", datadir=tmp_path, loop=asyncio.get_running_loop())
    assert "_read_offset" in vars(app.consumer)
    assert "replicas" in vars(app.assignor)
    assert hasattr(app.boot_strategy, "enable_kafka_producer")
    assert inspect.iscoroutinefunction(Consumer.perform_seek)
    assert "consumer.perform_seek()" in inspect.getsource(Recovery)


async def test_member_overrides_faust_seek_and_read_offsets(member, tmp_path):
    app = member._build_app(str(tmp_path))
    assert app.consumer.perform_seek == member.seek_partitions
    app.consumer._read_offset[TP("topic", 0)] = 7
    assert app.consumer._read_offset[TP("topic", 0)] is None
    assert _get_aiokafka_consumer(app) is None
