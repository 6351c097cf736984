"""Saves and restores one processor's state in the store."""

import asyncio
import dataclasses
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import structlog
from msgspec.structs import replace

from trimtab import telemetry
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.store.bucket import StorageBucket
from trimtab.store.repartitioning import (
    Partition,
    SelectedSnapshot,
    SnapshotSource,
    list_snapshot_sources,
    load_newest_snapshots,
)
from trimtab.store.snapshots import LogPosition, OwnershipLostError, Snapshot, SnapshotStore
from trimtab.stream.driver import Driver
from trimtab.stream.runner import ProcessorRunner
from trimtab.units import HOUR_S

_SAVE_TIME_STEP_S = 0.001
# A live process loads a dry run's snapshot only if no live one was saved within this time before it.
_DRY_RUN_PENALTY_S = HOUR_S

log = structlog.get_logger()


class SnapshotManager:
    def __init__(
        self,
        driver: Driver,
        runner: ProcessorRunner,
        bucket: StorageBucket,
        get_position: Callable[[], LogPosition] = LogPosition,
    ) -> None:
        self._driver, self._runner, self._get_position = driver, runner, get_position
        self._partition = Partition(runner.partition or 0, driver.view.partitioner)
        self._bucket = bucket
        self._snapshot_store = SnapshotStore(
            bucket, f"{self._get_key_prefix(driver.settings.dry_run)}/{self._partition.name}"
        )
        self._previous_positions: tuple[LogPosition, ...] = ()
        self._saved_s = 0.0
        self._saved_fingerprint: tuple[LogPosition, int] | None = None  # with the CRC-32 of the state
        self._has_lost_ownership = False
        self._lock = asyncio.Lock()
        self._write_task: asyncio.Task[None] | None = None

    async def restore_snapshot(self) -> LogPosition:
        """Restore the processor's state, and return the position to resume from.

        Retry until the store is available, since a recommendation without its history could be too low.
        """
        position, snapshots = await self._driver.supervisor.retry_until_available(
            "load a snapshot", self._load_snapshots
        )
        self._update_timestamp_metric()
        self._previous_positions = position.previous_positions
        for source, snapshot, includes_namespace in snapshots:
            try:
                self._runner.processor.restore_snapshot(snapshot.state, includes_namespace)
            except InvalidInputError as error:
                raise InvalidInputError(
                    f"cannot use the snapshot in {source.snapshot_store.location}: {error}"
                ) from error
        locations = [source.snapshot_store.location for source, _, _ in snapshots]
        if locations == [self._snapshot_store.location]:
            await self._write_snapshot(Snapshot(snapshots[0][1].state, position))
        elif locations:
            log.info("snapshots imported", partition=self._partition.name, sources=locations)
            await self._write_snapshot(Snapshot(self._runner.processor.create_snapshot() or b"", position))
        return position

    async def _load_snapshots(self) -> tuple[LogPosition, list[SelectedSnapshot]]:
        """Offsets apply only to the partition that they were saved for, under the same partition count."""
        own_snapshot = await self._snapshot_store.load_snapshot()
        sources = await self._list_sources()
        self._saved_s = max((source.saved_s for source in sources), default=0.0)
        selected_snapshots = await load_newest_snapshots(sources, self._partition)
        # A selected snapshot may be newer than `own_snapshot`, and a state must be paired with its own offset.
        own_snapshot = next(
            (snapshot for source, snapshot, _ in selected_snapshots if source.partition == self._partition),
            own_snapshot,
        )
        position = own_snapshot.position if own_snapshot else LogPosition()
        return position.switch_topic(self._get_position().topic), selected_snapshots

    async def _list_sources(self) -> list[SnapshotSource]:
        driver, sources = self._driver, []
        for bucket in (self._bucket, *driver.read_only_buckets):
            for dry_run in (False, True):
                penalty_s = _DRY_RUN_PENALTY_S if dry_run and not driver.settings.dry_run else 0.0
                for source in await list_snapshot_sources(bucket, self._get_key_prefix(dry_run), self._partition):
                    sources.append(dataclasses.replace(source, saved_s=source.saved_s - penalty_s))
        return sources

    def _get_key_prefix(self, dry_run: bool) -> str:
        return f"{self._driver.settings.cluster}/{'dry-run-' if dry_run else ''}{self._runner.service.name}"

    async def save_snapshot(self) -> None:
        async with self._acquire_exclusive_access():
            # With no await between them, the position and the state describe the same instant.
            position = replace(self._get_position(), previous_positions=self._previous_positions)
            state = self._runner.processor.create_snapshot()
            if state is not None and self._saved_fingerprint == (position, zlib.crc32(state)):
                self._update_timestamp_metric()
            elif state is not None:
                self._write_task = asyncio.create_task(self._write_snapshot(Snapshot(state, position)))
                await asyncio.shield(self._write_task)

    async def reclaim_ownership(self) -> None:
        """Resume saving after another writer's snapshot. The caller must know that it still owns the partition."""
        async with self._acquire_exclusive_access():
            try:
                await self._snapshot_store.load_snapshot()
                self._has_lost_ownership = False
            except UnavailableError as error:
                self._log_save_failure(error)

    @property
    def has_lost_ownership(self) -> bool:
        return self._has_lost_ownership

    @asynccontextmanager
    async def _acquire_exclusive_access(self) -> AsyncIterator[None]:
        """A write continues after its save is cancelled. Wait for it, or it would look like another owner's write."""
        async with self._lock:
            if self._write_task:
                await asyncio.shield(self._write_task)
            yield

    async def _write_snapshot(self, snapshot: Snapshot) -> None:
        # Later than every snapshot that this state supersedes, even if the clock of its writer was ahead.
        self._saved_s = max(self._driver.get_time_s(), self._saved_s + _SAVE_TIME_STEP_S)
        try:
            await self._snapshot_store.save_snapshot(snapshot, self._saved_s)
        except OwnershipLostError as error:
            self._has_lost_ownership = True
            telemetry.STORE_CONFLICTS.inc()
            log.warning("snapshot not saved; ownership lost", cause=str(error))
        except UnavailableError as error:
            self._log_save_failure(error)
        else:
            self._saved_fingerprint = (snapshot.position, zlib.crc32(snapshot.state))
            self._update_timestamp_metric()

    def _log_save_failure(self, error: UnavailableError) -> None:
        self._driver.supervisor.log_throttled_warning("snapshot not saved; retrying at the next interval", error)

    def _update_timestamp_metric(self) -> None:
        telemetry.SNAPSHOT_TIMESTAMP_SECONDS.labels(self._runner.service.name).set_to_current_time()
