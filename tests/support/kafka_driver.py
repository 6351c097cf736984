"""Runs a `KafkaDriver` inside a test."""

import contextlib

from tests.support.fake_processors import run_driver
from trimtab.settings import Settings
from trimtab.stream.kafka.driver import KafkaDriver
from trimtab.stream.kafka.topics import prepare_topics


@contextlib.asynccontextmanager
async def run_kafka_driver(options, *services, bucket=None, **settings):
    """Create the topics of `options`, and yield a running driver with `services`."""
    partition_count = await prepare_topics(options, create=True)
    async with run_driver(KafkaDriver(services, Settings(**settings), options, partition_count, bucket)) as driver:
        yield driver
