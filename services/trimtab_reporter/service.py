"""The reporter: writes recommendations to VPA status, and actions as Events."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any

import structlog

from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.records import CLUSTER_SCOPE, Action, Record, RecordBody
from trimtab.api.topics import Topic
from trimtab.autoscaling.policy import check_upstream_vpa
from trimtab.cluster.view import Change
from trimtab.errors import UnavailableError
from trimtab.kube.backoff import compute_backoff_s
from trimtab.kube.client import KubeClient
from trimtab.kube.kinds import API_RESOURCES, ApiResource
from trimtab.kube.responses import ApiStatusError
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab_reporter.event_recorder import MAX_EVENT_AGE_S, EventQueue, PendingEvent, build_event_object
from trimtab_reporter.status_reconciler import StatusReconciler, StatusWrite
from trimtab_reporter.vpa_status import build_status_patch

STATUS_WRITES_PER_ROUND = 200
_MAX_CONCURRENT_REQUESTS = 8
_WARNING_INTERVAL_S = 300.0
_EVENTS = ApiResource("Event", "v1", "events")
_JSON_PATCH = "application/json-patch+json"

log = structlog.get_logger()


class Reporter(Processor):
    input_topics = frozenset({Topic.RECOMMENDATIONS, Topic.ACTIONS})
    lookback_s = {Topic.ACTIONS: MAX_EVENT_AGE_S}
    needs_default_vpa_status = True
    needs_lease = True

    def __init__(self, context: ProcessorContext, kube: KubeClient) -> None:
        super().__init__(context)
        self._kube = kube
        self._statuses = StatusReconciler(self.view, self.settings)
        self._events = EventQueue()
        self._writes: deque[StatusWrite | PendingEvent] = deque()
        self._is_upstream_active = False
        self._failure_count = 0
        self._resume_s = 0.0
        self._warned_s: dict[str, float] = {}

    def on_change(self, change: Change) -> None:
        if not self.settings.dry_run:
            self._statuses.on_change(change)

    def on_record(self, record: Record) -> None:
        if self.settings.dry_run:
            return
        if isinstance(record.body, Action):
            self._events.record_action(record.body, record.time_s)
        else:
            self._statuses.on_record(record)

    def on_started_leading(self) -> None:
        self._statuses.reset_written_statuses()

    def compute_decisions(self, now_s: float) -> Iterable[RecordBody]:
        if self.settings.dry_run or now_s < self._resume_s:
            return ()
        # Events are written from a stale view too, since staleness is one of the refusals that they report.
        if self.view.get_freshness(CLUSTER_SCOPE).heartbeat:
            self._writes += self._events.pop_due_events(now_s)
        if self.view.get_stale_reason(now_s) is None and not self._update_upstream_state(now_s):
            self._writes += self._statuses.compute_writes(now_s, STATUS_WRITES_PER_ROUND)
        return ()

    async def apply_decisions(self, publish: PublishFunction) -> None:
        try:
            if self._writes:
                await asyncio.gather(*(self._drain_writes() for _ in range(_MAX_CONCURRENT_REQUESTS)))
        finally:
            while self._writes:
                self._requeue_write(self._writes.popleft())

    def is_idle(self, now_s: float) -> bool:
        are_statuses_done = self._statuses.is_idle or self._is_upstream_active
        return bool(self._failure_count) or (are_statuses_done and self._events.is_idle)

    def _update_upstream_state(self, now_s: float) -> bool:
        refusal = check_upstream_vpa(self.view, now_s)
        if refusal and not self._is_upstream_active:
            log.warning("upstream VPA is active; status writes suspended", cause=refusal.reason)
        elif self._is_upstream_active and not refusal:
            log.info("upstream VPA is inactive; status writes resumed")
            self._statuses.reset_written_statuses()
        self._is_upstream_active = refusal is not None
        return self._is_upstream_active

    async def _drain_writes(self) -> None:
        while self._writes and self.context.is_leader() and self.context.get_time_s() >= self._resume_s:
            write = self._writes.popleft()
            try:
                await (self._write_event(write) if isinstance(write, PendingEvent) else self._write_status(write))
                self._failure_count = 0
            except UnavailableError as error:
                self._requeue_write(write)
                self._failure_count += 1
                self._resume_s = self.context.get_time_s() + compute_backoff_s(self._failure_count, error)
                self._log_throttled_warning("report write failed; retrying", error)

    async def _write_status(self, write: StatusWrite) -> None:
        path = API_RESOURCES[VerticalPodAutoscaler.KIND].build_path(write.vpa.namespace, write.vpa.name, "status")
        await self._send_request("write a VPA object's status", "PATCH", path, build_status_patch(*write), _JSON_PATCH)
        self._statuses.record_write(write, self.context.get_time_s())

    async def _write_event(self, pending_event: PendingEvent) -> None:
        if event := build_event_object(self.view, pending_event):
            await self._send_request(
                "create an Event", "POST", _EVENTS.build_path(pending_event.action.workload.namespace), event
            )

    async def _send_request(
        self, operation: str, method: str, path: str, body: Any, content_type: str = "application/json"
    ) -> None:
        """Raise for a retryable failure. Log a permanent one, so that it does not block the other writes."""
        response = await self._kube.send_request(method, path, body=body, content_type=content_type)
        if response.status in (401, 429) or response.status >= 500:
            raise ApiStatusError(operation, response)
        # These mean that the object is deleted, the Event exists, or the spec has changed, so the write is obsolete.
        if not response.ok and response.status not in (404, 409) and (response.status, method) != (422, "PATCH"):
            self._log_throttled_warning(f"cannot {operation}", ApiStatusError(operation, response))

    def _requeue_write(self, write: StatusWrite | PendingEvent) -> None:
        if isinstance(write, PendingEvent):
            self._events.enqueue_event(write)
        else:
            self._statuses.requeue_write(write)

    def _log_throttled_warning(self, event: str, error: Exception) -> None:
        now_s = self.context.get_time_s()
        if now_s - self._warned_s.get(event, -_WARNING_INTERVAL_S) >= _WARNING_INTERVAL_S:
            self._warned_s[event] = now_s
            log.warning(event, cause=str(error))
