"""Runs one processor: its decision loop, its `serve` task and its leadership terms."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import structlog

from trimtab import telemetry
from trimtab.api.records import Record, RecordBody
from trimtab.api.topics import Topic
from trimtab.cluster.view import ClusterView
from trimtab.errors import RequestTimeoutError, UnavailableError
from trimtab.settings import Settings
from trimtab.stream.processor import Processor, ProcessorContext
from trimtab.stream.supervisor import RETRY_INTERVAL_S, Supervisor
from trimtab.stream.time_slice import wait_for_time_slice

TICK_S = 1.0
_MIN_LOOP_INTERVAL_S = 0.05  # so that a burst of input is processed in batches
_LEASE_POLL_INTERVAL_S = 0.2
_CANCEL_RETRY_INTERVAL_S = 10.0

log = structlog.get_logger()


class LeaderLease(Protocol):
    @property
    def is_held(self) -> bool: ...

    @property
    def epoch(self) -> int: ...

    async def run(self) -> None: ...


@dataclass(frozen=True)
class SharedLease:
    """The lease of another service in the same process, whose runner acquires and renews it."""

    lease: LeaderLease

    @property
    def is_held(self) -> bool:
        return self.lease.is_held

    @property
    def epoch(self) -> int:
        return self.lease.epoch

    async def run(self) -> None:
        await asyncio.Event().wait()


@dataclass(frozen=True)
class ServiceDefinition:
    name: str
    processor_class: type[Processor]
    build_processor: Callable[[ProcessorContext], Processor]
    lease: LeaderLease | None = None
    # It is the source of the view. In a dry run on Kafka, it stands by while a live process publishes objects.
    publishes_objects: bool = False
    # Its leader publishes the effective settings on Kafka, and prunes the action journal in embedded mode.
    executes_actions: bool = False
    # Once the process has been ready, `/readyz` asks only this service, so its pod stays in its Service's endpoints.
    stays_ready_during_outages: bool = False

    @property
    def is_stateful(self) -> bool:
        return self.processor_class.create_snapshot is not Processor.create_snapshot


class RunnerCallbacks(Protocol):
    """The part of `Driver` that a runner uses."""

    view: ClusterView
    settings: Settings
    supervisor: Supervisor
    get_time_s: Callable[[], float]

    def build_records(self, items: Iterable[RecordBody | Record]) -> list[Record]: ...

    async def publish_records(self, items: Iterable[RecordBody | Record]) -> None: ...

    async def wait_until_caught_up(self, runner: "ProcessorRunner") -> None: ...

    async def on_lease_acquired(self, runner: "ProcessorRunner") -> None: ...


class PublishError(UnavailableError):
    """Records may not have reached Kafka or the store."""


async def drain_runners(runners: Sequence["ProcessorRunner"], timeout_s: float) -> None:
    """Begin the shutdown of `runners`, and return once none has pending work, or after `timeout_s`."""

    def get_pending_work() -> str | None:
        return next(filter(None, (runner.processor.get_pending_work() for runner in runners)), None)

    for runner in runners:
        runner.processor.begin_shutdown()
        runner.wakeup_event.set()
    if pending_work := get_pending_work():
        log.info("draining; a second signal stops immediately", waiting_for=pending_work)
    deadline_s = time.monotonic() + timeout_s
    while pending_work := get_pending_work():
        if time.monotonic() >= deadline_s:
            log.warning(
                "drain timeout exceeded; increase --drain-timeout", timeout_s=timeout_s, waiting_for=pending_work
            )
            return
        await asyncio.sleep(_MIN_LOOP_INTERVAL_S)


class ProcessorRunner:
    def __init__(self, driver: RunnerCallbacks, service: ServiceDefinition, partition: int | None) -> None:
        self._driver, self.service, self.partition = driver, service, partition
        self.wakeup_event = asyncio.Event()
        self.offsets: dict[tuple[Topic, int], int] = {}  # on Kafka, the next offset to deliver from each partition
        self.is_caught_up = False
        self.is_paused = False  # while its consumer group rebalances
        self.iteration_count = 0  # in the current leadership term
        self.last_progress_s = time.monotonic()
        self._term_epoch: int | None = None  # the lease's epoch when the current term began
        self._epoch = 0
        self._uses_epoch = False
        self._is_stopping = False
        self._log = log.bind(service=service.name)
        context = ProcessorContext(
            driver.view, driver.settings, partition, driver.get_time_s, self.is_leader, self._claim_epoch
        )
        self.processor = service.build_processor(context)

    def is_leader(self) -> bool:
        """Return whether the current term continues. A reacquired lease ends it: another process may have led."""
        lease = self.service.lease
        return lease is None or (lease.is_held and lease.epoch == self._term_epoch)

    def start_leading(self) -> None:
        self.iteration_count = 0
        self._epoch = max(self._epoch + 1, self._driver.view.epoch + 1, self._term_epoch or 0)
        if self.processor.needs_lease:
            self.processor.on_started_leading()

    async def run_iteration(self) -> None:
        """Compute the decisions, publish them until they are durable, and apply them."""
        self.wakeup_event.clear()
        with telemetry.DECIDE_SECONDS.labels(self.service.name).time():
            records = self._driver.build_records(self.processor.compute_decisions(self._driver.get_time_s()))
        if self.processor.has_backlog:
            self.wakeup_event.set()
        while records:
            try:
                await self._driver.publish_records(records)
                break
            except PublishError:
                self.last_progress_s = time.monotonic()
                await asyncio.sleep(RETRY_INTERVAL_S)
                if not self.is_leader() or self._is_stopping:
                    return
        try:
            await self.processor.apply_decisions(self._driver.publish_records)
        except* UnavailableError as errors:
            self._log.warning("apply failed; retrying", cause=str(errors.exceptions[0]))
        self.iteration_count += 1

    async def run(self) -> None:
        await self._driver.wait_until_caught_up(self)
        self.is_caught_up = True
        self.last_progress_s = time.monotonic()
        if self.service.lease:
            self._driver.supervisor.spawn_task(self.service.lease.run(), cancel_after_close=True)
        while not self._is_stopping:
            if await self._try_begin_term():
                await self._run_term()
            else:
                self.last_progress_s = time.monotonic()
                await asyncio.sleep(_LEASE_POLL_INTERVAL_S)

    def stop(self) -> None:
        """Make `run` return after the iteration in progress."""
        self._is_stopping = True
        self.wakeup_event.set()

    async def _try_begin_term(self) -> bool:
        lease = self.service.lease
        if lease is None:
            return True
        if not lease.is_held:
            return False
        term_epoch = lease.epoch
        await self._driver.on_lease_acquired(self)
        self._term_epoch = term_epoch
        return self.is_leader()

    async def _run_term(self) -> None:
        self.start_leading()
        if self.service.lease and self._driver.supervisor.has_been_ready:
            self._log.info("started leading")
        serve_task = self._driver.supervisor.spawn_task(self._serve_with_retries())
        try:
            await wait_for_time_slice()
            while self.is_leader() and not self._is_stopping and not self._is_epoch_superseded():
                if self.is_paused:
                    self.wakeup_event.clear()
                else:
                    await self.run_iteration()
                self.last_progress_s = time.monotonic()
                await self._wait_for_next_iteration()
                await wait_for_time_slice()
        finally:
            self._term_epoch = None
            # A `TaskGroup` loses a cancellation that coincides with a child's failure, and `serve` must end here.
            while serve_task.cancel():
                await asyncio.wait([serve_task], timeout=_CANCEL_RETRY_INTERVAL_S)
        if self._is_epoch_superseded():
            self._log.warning("higher epoch written by a watcher without the lease; relisting")
        elif not self._is_stopping:
            self._log.warning("lease lost; on standby")

    def _claim_epoch(self) -> int:
        self._uses_epoch = True
        return self._epoch

    def _is_epoch_superseded(self) -> bool:
        """Return whether a watcher without the lease has written a higher epoch. Dry-run watchers do not compete."""
        lease = None if self._driver.settings.dry_run else self.service.lease
        return self._uses_epoch and lease is not None and lease.is_held and self._driver.view.epoch > self._epoch

    async def _wait_for_next_iteration(self) -> None:
        if self.wakeup_event.is_set():
            await asyncio.sleep(_MIN_LOOP_INTERVAL_S)
            return
        earliest_start_s = time.monotonic() + _MIN_LOOP_INTERVAL_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TICK_S):
                await self.wakeup_event.wait()
        await asyncio.sleep(max(0.0, earliest_start_s - time.monotonic()))

    async def _serve_with_retries(self) -> None:
        while True:
            try:
                return await self.processor.serve(self._driver.publish_records)
            except* UnavailableError as errors:
                # Before the first readiness, the cause is most likely a wrong address or a missing permission.
                is_transient = errors.subgroup((PublishError, RequestTimeoutError)) is not None
                if not (self._driver.supervisor.has_been_ready or is_transient):
                    raise
                self._log.warning("serve failed; restarting", cause=str(errors.exceptions[0]))
            await asyncio.sleep(RETRY_INTERVAL_S)
