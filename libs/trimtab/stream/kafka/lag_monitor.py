"""Polls the end offsets of the partitions that a process reads, to export its lag and to detect lost records."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from trimtab import telemetry
from trimtab.errors import UnavailableError
from trimtab.stream.driver import Driver
from trimtab.stream.kafka.reader import KafkaReader, Offsets, PartitionKey
from trimtab.stream.kafka.topics import prepare_topics

_POLL_INTERVAL_S = 5.0

# The next offset of each partition that a consumer group reads; `None` while the partition is starting.
GroupOffsets = dict[PartitionKey, int | None]


class LagMonitor:
    def __init__(self, driver: Driver, reader: KafkaReader, get_group_offsets: Callable[[], GroupOffsets]) -> None:
        self._driver, self._reader, self._get_group_offsets = driver, reader, get_group_offsets
        self._end_offsets: Offsets = {}

    def get_lag(self, key: PartitionKey, offset: int | None) -> int:
        """Return the number of records from `offset` to the last polled end of the partition `key`."""
        return 0 if offset is None else max(0, self._end_offsets.get(key, 0) - offset)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            try:
                end_offsets = await self._reader.fetch_end_offsets({key for key, _ in self._list_offsets()})
            except UnavailableError as error:
                self._driver.supervisor.log_throttled_warning("Kafka unavailable", error)
                await self._recreate_topics()
                continue
            self._update_end_offsets(end_offsets)
            self._update_gauges()

    def _list_offsets(self) -> list[tuple[PartitionKey, int | None]]:
        reader_offsets = (entry for offsets in self._reader.iter_subscriptions() for entry in offsets.items())
        return [*self._get_group_offsets().items(), *reader_offsets]

    def _update_end_offsets(self, end_offsets: Offsets) -> None:
        truncated_keys = [key for key, end_offset in end_offsets.items() if end_offset < self._end_offsets.get(key, 0)]
        self._end_offsets = end_offsets
        for key in truncated_keys:
            for runner in self._driver.runners:
                if key in runner.offsets:
                    runner.processor.on_records_lost(key[0])

    def _update_gauges(self) -> None:
        lags: dict[PartitionKey, int] = {}
        for key, offset in self._list_offsets():
            lags[key] = max(lags.get(key, 0), self.get_lag(key, offset))
        for topic in {topic for topic, _ in lags}:
            telemetry.LAG_RECORDS.labels(topic.value).set(sum(lag for key, lag in lags.items() if key[0] is topic))

    async def _recreate_topics(self) -> None:
        """A topic may have been deleted, or the broker may have restarted without its data."""
        options = replace(self._reader.options, partition_count=self._driver.view.partitioner.partition_count)
        with contextlib.suppress(UnavailableError):
            await prepare_topics(options, create=True)
