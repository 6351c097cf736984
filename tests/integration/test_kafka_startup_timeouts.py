"""A broker that accepts a starting service's connection and then times out, as while it creates new topics."""

import pytest
from aiokafka import AIOKafkaConsumer, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import AIOKafkaClient

from tests.harness.kafka import generate_topic_prefix
from tests.harness.waiting import wait_until_async
from tests.support.fake_processors import (
    SampleCounter,
    SpyProcessor,
    build_proposal,
    build_service,
    build_usage,
    get_processors,
    get_sample_counts,
    run_driver,
)
from trimtab.api.records import Proposal
from trimtab.errors import AccessDeniedError
from trimtab.settings import Settings
from trimtab.stream import supervisor
from trimtab.stream.kafka.driver import KafkaDriver
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics


@pytest.fixture
def options(kafka):
    return KafkaOptions(kafka.address, generate_topic_prefix(), partition_count=1)


@pytest.fixture
async def driver(options):
    return KafkaDriver([build_service(SpyProcessor)], Settings(), options, await prepare_topics(options, create=True))


def inject_first_call_error(monkeypatch, client_class, method_name, error):
    """Raise `error` at each client's first call with the same arguments. Return the set of failed calls."""
    original_method, failed_calls = getattr(client_class, method_name), set()

    async def call_with_fault(client, *arguments):
        if (key := (client, repr(arguments))) not in failed_calls:
            failed_calls.add(key)
            raise error
        return await original_method(client, *arguments)

    monkeypatch.setattr(client_class, method_name, call_with_fault)
    return failed_calls


async def test_prepare_topics_retries_after_timeout(options, monkeypatch):
    failed_calls = inject_first_call_error(
        monkeypatch, AIOKafkaAdminClient, "describe_topics", errors.RequestTimedOutError()
    )
    assert await prepare_topics(options, create=True) == 1
    assert failed_calls


async def test_startup_retries_broker_timeouts(driver, monkeypatch):
    monkeypatch.setattr(supervisor, "RETRY_INTERVAL_S", 0.01)
    failed_connections = inject_first_call_error(
        monkeypatch, AIOKafkaClient, "bootstrap", errors.KafkaConnectionError()
    )
    failed_lookups = inject_first_call_error(monkeypatch, AIOKafkaConsumer, "beginning_offsets", TimeoutError())
    async with run_driver(driver):
        await driver.publish_records([build_proposal()])
        await wait_until_async(lambda: get_processors(driver, SpyProcessor)[0].get_bodies(Proposal))
    assert len(failed_connections) == 3 and len(failed_lookups) >= 2


async def test_startup_fails_on_missing_permissions(driver, monkeypatch):
    inject_first_call_error(monkeypatch, AIOKafkaConsumer, "beginning_offsets", errors.TopicAuthorizationFailedError())
    with pytest.raises(AccessDeniedError, match="denied access"):
        await driver.run()


async def test_group_join_retries_after_empty_broker_list(options, monkeypatch):
    """A broker that was fenced after a stall returns an empty broker list."""
    original_method, lookup_clients = AIOKafkaClient.coordinator_lookup, []

    async def look_up_coordinator(client, *arguments):
        lookup_clients.append(client)
        if len(lookup_clients) == 1:
            client.get_random_node = lambda: None
        return await original_method(client, *arguments)

    monkeypatch.setattr(AIOKafkaClient, "coordinator_lookup", look_up_coordinator)
    driver = KafkaDriver(
        [build_service(SampleCounter)], Settings(), options, await prepare_topics(options, create=True)
    )
    async with run_driver(driver):
        await driver.publish_records([build_usage("web-0")])
        assert await wait_until_async(lambda: get_sample_counts(driver)) == {"web-0": 1}
