"""The watcher: lists and watches the cluster, polls its usage, and publishes both as records."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from contextlib import closing, suppress

import structlog

from trimtab.api.cluster_scoped import ZoneHistory
from trimtab.api.records import CLUSTER_SCOPE, DeadLetter, Record
from trimtab.api.topics import Topic
from trimtab.cluster.view import Change
from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
from trimtab.errors import InvalidInputError, TrimtabError
from trimtab.kube.client import KubeClient
from trimtab.kube.sources import build_sources
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab_watcher.oom_kill_detector import OomKillDetector
from trimtab_watcher.published_objects import PublishedObjects
from trimtab_watcher.record_publisher import RecordPublisher, RecordsUnconfirmedError
from trimtab_watcher.usage_poller import UsagePoller
from trimtab_watcher.watch_session import WatchSession
from trimtab_watcher.zone_tracker import ZoneTracker

# The delay between two relists. It doubles while they keep being requested, since each is expensive.
MIN_RELIST_DELAY_S = 2.0
MAX_RELIST_DELAY_S = 300.0
_RETRY_INTERVAL_S = 0.5

log = structlog.get_logger()


class _RecordLostError(Exception):
    """Some consumer's view lacks a record."""


class Watcher(Processor):
    input_topics = frozenset({Topic.OBJECTS, Topic.NODES, Topic.DEAD_LETTERS})
    needs_view = False  # Each watch session builds its own from the cluster.
    needs_lease = True

    def __init__(
        self,
        context: ProcessorContext,
        kube: KubeClient,
        metrics_interval_s: float | None = None,
        workload_kinds: Sequence[str] = (),
    ) -> None:
        super().__init__(context)
        if metrics_interval_s is not None and metrics_interval_s <= 0:
            raise InvalidInputError("--metrics-interval must be longer than 0s")
        self._kube = kube
        policy = resolve_descheduler_policy(self.settings)
        includes_status_details = policy is not None and policy.reads_status_details
        self._sources = build_sources(workload_kinds, includes_status_details=includes_status_details)
        self._poller = UsagePoller(kube, metrics_interval_s)
        self._oom_kill_detector = OomKillDetector()
        self._published_objects = PublishedObjects()
        self._zone_tracker = ZoneTracker(self.view)
        self._session: WatchSession | None = None
        self._generation = 0
        self._sequence = itertools.count(1)
        self._has_started_session = False
        self._record_lost_event = asyncio.Event()
        self._relist_delay_s = MIN_RELIST_DELAY_S

    def on_change(self, change: Change) -> None:
        self._zone_tracker.on_change(change)

    def compute_decisions(self, now_s: float) -> list[ZoneHistory]:
        return [] if self.get_unready_reason() else self._zone_tracker.compute_records(now_s)

    def on_record(self, record: Record) -> None:
        if not isinstance(record.body, ZoneHistory):  # No list may delete it.
            self._published_objects.observe_record(record.body)
        if isinstance(record.body, DeadLetter) and record.body.topic in (Topic.OBJECTS, Topic.NODES):
            self._record_lost_event.set()

    def get_unready_reason(self) -> str | None:
        return self.view.get_freshness(CLUSTER_SCOPE).get_stale_reason(self.context.get_time_s())

    def is_idle(self, now_s: float) -> bool:
        return self._session is not None and self._session.is_started and self._poller.first_poll_event.is_set()

    async def serve(self, publish: PublishFunction) -> None:
        while True:
            try:
                await self._run_session(publish)
            except BaseExceptionGroup as errors:
                error = errors.exceptions[0]
                if isinstance(error, TrimtabError):
                    raise error from error.__cause__
                if not isinstance(error, RecordsUnconfirmedError | _RecordLostError):
                    raise
                log.warning("relisting cluster", cause=str(error))
                if isinstance(error, RecordsUnconfirmedError):
                    await self._wait_until_publishable(publish)

    async def _run_session(self, publish: PublishFunction) -> None:
        self._generation += 1
        self._record_lost_event.clear()
        publisher = RecordPublisher(
            self.context, publish, self._generation, self._oom_kill_detector, self._sequence, self._published_objects
        )
        self._session = WatchSession(self._kube, self._sources, publisher, self._poller)
        with closing(publisher):
            async with asyncio.TaskGroup() as task_group:
                await self._session.start(task_group, fail_fast=not self._has_started_session)
                self._has_started_session = True
                await self._wait_until_relist_due()
                raise _RecordLostError("a record was lost")

    async def _wait_until_relist_due(self) -> None:
        listed_s = time.monotonic()
        await self._record_lost_event.wait()
        age_s = time.monotonic() - listed_s
        await asyncio.sleep(self._relist_delay_s - age_s)
        is_repeated_loss = age_s < 2 * self._relist_delay_s
        self._relist_delay_s = (
            min(2 * self._relist_delay_s, MAX_RELIST_DELAY_S) if is_repeated_loss else MIN_RELIST_DELAY_S
        )

    async def _wait_until_publishable(self, publish: PublishFunction) -> None:
        """Retry a heartbeat that marks the views stale until it is published. Listing earlier would be wasted."""
        unhealthy_kinds = {"Pod": "records could not be published, so they are being listed again"}
        is_published = False
        while not is_published:
            with suppress(RecordsUnconfirmedError):
                publisher = RecordPublisher(
                    self.context, publish, self._generation, OomKillDetector(), self._sequence, self._published_objects
                )
                await publisher.publish_heartbeats(unhealthy_kinds, ())
                is_published = True
            await asyncio.sleep(_RETRY_INTERVAL_S)
