"""One member of a consumer group, as a process that a test can kill. Arguments: ADDRESS PREFIX STORE."""

import asyncio
import signal
import sys

from tests.support.fake_processors import SampleCounter, build_service
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.stream.kafka.driver import KafkaDriver
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics
from trimtab.telemetry import configure_logging


async def main(address, topic_prefix, store_location):
    configure_logging()
    options = KafkaOptions(address, topic_prefix, session_timeout_s=2)
    partition_count = await prepare_topics(options, create=False)
    driver = KafkaDriver(
        [build_service(SampleCounter)],
        Settings(),
        options,
        partition_count,
        StorageBucket(store_location),
        snapshot_interval_s=0.5,
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, driver.stop)
    await driver.run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
