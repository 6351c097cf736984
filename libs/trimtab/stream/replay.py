"""Runs the services over a recording, on its clock and in a fixed order, so that the result is deterministic."""

from collections.abc import Iterable, Sequence

from trimtab.api.records import Record, RecordBody
from trimtab.settings import Settings
from trimtab.stream.driver import Driver
from trimtab.stream.runner import TICK_S, ServiceDefinition
from trimtab.units import HOUR_S

# More than the longest chain of services. Processors that still exchange records continue at the next timestamp.
_MAX_PASSES_PER_TIMESTAMP = 16
_MIN_EFFECT_LATENCY_S = 0.005  # from a decision to the watcher's record of its effect


class ReplayDriver(Driver):
    def __init__(self, services: Sequence[ServiceDefinition], settings: Settings, partition_count: int = 1) -> None:
        self.clock_s = 0.0
        super().__init__(services, settings, partition_count=partition_count, get_time_s=lambda: self.clock_s)

    async def open(self) -> None:
        for service in self.services:
            runner = self.add_runner(service)
            runner.is_caught_up = True
            runner.start_leading()

    async def send_records(self, records: list[Record]) -> None:
        for record in records:
            self.dispatch_record(record)

    async def publish_records(self, items: Iterable[RecordBody | Record]) -> None:
        """Dispatch `items` without logs or metrics, since the actions are not real."""
        await self.send_records(self.build_records(items))

    async def replay_records(self, records: Iterable[Record]) -> None:
        for record in records:
            if not self.runners:
                self.clock_s = record.time_s
                await self.open()
            elif record.time_s > self.clock_s:
                await self._advance_clock(record.time_s)
            self.dispatch_record(record)
        if not self.runners:
            await self.open()
        await self._run_until_quiescent()

    def get_unready_reason(self) -> str | None:
        return None

    def get_unhealthy_reason(self) -> str | None:
        return None

    async def _advance_clock(self, time_s: float) -> None:
        await self._run_until_quiescent()
        # The view goes stale within seconds of a gap's start, so the rest of a long one holds no decision.
        last_tick_s = min(time_s, self.clock_s + HOUR_S)
        while self.clock_s + TICK_S < last_tick_s:
            self.clock_s += TICK_S
            await self._run_until_quiescent()
        gap_s, self.clock_s = time_s - self.clock_s, time_s
        # The next record may be the effect of an action that the recorded Trimtab took since the last tick.
        if gap_s >= _MIN_EFFECT_LATENCY_S:
            await self._run_until_quiescent()

    async def _run_until_quiescent(self) -> None:
        for runner in self.runners:
            await runner.run_iteration()
        for _ in range(_MAX_PASSES_PER_TIMESTAMP):
            if not any(runner.wakeup_event.is_set() for runner in self.runners):
                return
            for runner in self.runners:
                if runner.wakeup_event.is_set():
                    await runner.run_iteration()
