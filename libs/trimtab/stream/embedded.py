"""Runs every service in one process, with no broker. Records are passed as objects, and state persists in the store."""

import asyncio
from collections.abc import Sequence

from trimtab.api.records import DailyTotals, Record
from trimtab.api.topics import Topic
from trimtab.errors import UnavailableError
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.store.journal import JOURNALED_TYPES, ActionJournal, TotalsJournal
from trimtab.stream.driver import Driver
from trimtab.stream.runner import ProcessorRunner, ServiceDefinition
from trimtab.stream.snapshot_manager import SnapshotManager
from trimtab.stream.time_slice import wait_for_time_slice

_RECORDS_PER_YIELD = 2_000  # so that the webhook and lease renewals are not starved


class EmbeddedDriver(Driver):
    """There is no queue: `publish_records` returns once every processor has the records, which is backpressure."""

    def __init__(
        self,
        services: Sequence[ServiceDefinition],
        settings: Settings,
        bucket: StorageBucket | None,
        snapshot_interval_s: float = 60.0,
    ) -> None:
        super().__init__(services, settings)
        self.bucket, self._snapshot_interval_s = bucket, snapshot_interval_s
        # Simulated actions must not count toward the rate limits of a live run.
        key_prefix = f"{settings.cluster}/{'dry-run-' if settings.dry_run else ''}"
        self._journals: list[tuple[ActionJournal, tuple[type, ...]]] = []  # Each with the record bodies that it keeps.
        if bucket:
            self._journals.append((ActionJournal(bucket, key_prefix + "actions"), JOURNALED_TYPES))
            self._journals.append((TotalsJournal(bucket, key_prefix + "totals"), (DailyTotals,)))
        self._snapshot_managers: list[SnapshotManager] = []
        self._dispatch_lock = asyncio.Lock()
        for service in services:
            self.add_runner(service)

    async def open(self) -> None:
        for runner in self.runners:
            if self.bucket and runner.service.is_stateful:
                manager = SnapshotManager(self, runner, self.bucket)
                await manager.restore_snapshot()
                self._snapshot_managers.append(manager)
        await self._read_journal()
        for runner in self.runners:
            self.start_runner(runner)
        self.supervisor.spawn_task(self._run_snapshot_loop())

    async def close(self) -> None:
        # After a failure the state may be corrupt, so the previous snapshot is kept.
        if not self.supervisor.has_failed:
            await self._save_snapshots()

    async def on_lease_acquired(self, runner: ProcessorRunner) -> None:
        if Topic.ACTIONS in runner.processor.input_topics:
            await self._read_journal()

    async def send_records(self, records: list[Record]) -> None:
        for journal, body_types in self._journals:
            if durable_records := [record for record in records if isinstance(record.body, body_types)]:
                await journal.append_records(durable_records)
        async with self._dispatch_lock:
            for record_count, record in enumerate(records, 1):
                try:
                    self.dispatch_record(record)
                except Exception as error:
                    # A consumer raised this. The publisher might handle it as its own failure and continue.
                    self.supervisor.stop_with_error(error)
                    raise
                if record_count % _RECORDS_PER_YIELD == 0:
                    await wait_for_time_slice()

    async def _run_snapshot_loop(self) -> None:
        while True:
            await asyncio.sleep(self._snapshot_interval_s)
            await self._save_snapshots()
            await self._prune_journal()

    async def _save_snapshots(self) -> None:
        for manager in self._snapshot_managers:
            await manager.save_snapshot()
            # Another embedded process shares the store. Both received the same samples, so either state is valid.
            if manager.has_lost_ownership:
                await manager.reclaim_ownership()
                await manager.save_snapshot()

    async def _read_journal(self) -> None:
        for journal, _ in self._journals:
            records = await self.supervisor.retry_until_available("read the action journal", journal.read_new_records)
            for record in records:
                self.dispatch_record(record)

    async def _prune_journal(self) -> None:
        is_leader = any(runner.service.executes_actions and runner.is_leader() for runner in self.runners)
        for journal, _ in self._journals if is_leader else ():
            try:
                await journal.prune_segments(self.get_time_s())
            except UnavailableError as error:
                self.supervisor.log_throttled_warning("journal pruning failed", error)
