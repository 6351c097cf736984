"""Sizes and steers new pods, and tells the evictor which prepared actions it would apply."""

import asyncio
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog

from trimtab.api.records import AdmissionAck, Record, RecordBody
from trimtab.api.topics import Topic, build_tombstone
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.view import Change
from trimtab.disruption.admission_acks import ACK_INTERVAL_S
from trimtab.errors import TrimtabError
from trimtab.settings import get_skipped_namespaces
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab_admission.canary_claims import CanaryClaims
from trimtab_admission.fallback import CreationMonitor
from trimtab_admission.options import WebhookOptions
from trimtab_admission.pending_evictions import MAX_ACTION_AGE_S, PendingEvictions
from trimtab_admission.registration import NotRegisteredError, WebhookRegistration, WriteConflictError
from trimtab_admission.reviews import AdmissionReviewer
from trimtab_admission.server import serve_webhook

if TYPE_CHECKING:
    from trimtab.kube.client import KubeClient

log = structlog.get_logger()

SYNC_INTERVAL_S = 10.0
_PROPAGATION_DELAY_S = 0.5  # An API server receives a new configuration through a watch.
_SHUTDOWN_TIMEOUT_S = 3.0


class Admission(Processor):
    input_topics = frozenset({Topic.RECOMMENDATIONS, Topic.ACTIONS})
    lookback_s = {Topic.ACTIONS: MAX_ACTION_AGE_S}

    def __init__(
        self, context: ProcessorContext, kube: "KubeClient | None" = None, options: WebhookOptions | None = None
    ) -> None:
        super().__init__(context)
        self._kube, self._options = kube, options or WebhookOptions()
        self._sizer = PodSizer(self.view, self.settings)
        self._pending_evictions = PendingEvictions(self.view, self._sizer, get_skipped_namespaces(self.settings))
        self._creations = CreationMonitor(self.view)
        self._canary_claims = CanaryClaims(self.view, self._sizer)
        self._reviewer = AdmissionReviewer(self._sizer, self._pending_evictions, self._creations, self._canary_claims)
        self._replica = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._unready_reason: str | None = "the webhook is not registered yet"
        self._ack: AdmissionAck | None = None
        self._acked_s = 0.0
        self._serving_since_s: float | None = None
        self._last_review_s: float | None = None
        self._is_replay = False
        self._draining_action_ids: set[str] | None = None  # During shutdown, the evictions that need this replica.

    @classmethod
    def create_for_replay(cls, context: ProcessorContext) -> "Admission":
        """Return an instance that serves no webhook but acknowledges actions, since a replay creates no pod."""
        admission = cls(context)
        admission._replica, admission._unready_reason, admission._is_replay = "recorded", None, True
        return admission

    def on_change(self, change: Change) -> None:
        self._creations.on_change(change)
        self._canary_claims.on_change(change)

    def on_record(self, record: Record) -> None:
        self._sizer.on_record(record)
        self._pending_evictions.on_record(record)

    def compute_decisions(self, now_s: float) -> Iterable[RecordBody]:
        is_fresh = self.view.get_stale_reason(now_s) is None
        self._reviewer.has_synced |= is_fresh
        self._creations.prune_expired(now_s)
        confirmed_ids = self._pending_evictions.list_confirmed_ids(now_s)
        if self._unready_reason or self._draining_action_ids is not None:
            return self._clear_ack()
        # A replica with a stale view still serves requests, so it stays live but confirms no action.
        ack = AdmissionAck(self._replica, confirmed_ids if is_fresh else (), self._serving_since_s, self._last_review_s)
        if ack == self._ack and now_s - self._acked_s < ACK_INTERVAL_S:
            return ()
        self._ack, self._acked_s = ack, now_s
        return (ack,)

    def begin_shutdown(self) -> None:
        is_serving = not (self._unready_reason or self._is_replay or self.settings.dry_run)
        self._draining_action_ids = {
            action.id for action in self._pending_evictions.list_awaiting_admission() if is_serving
        }

    def get_pending_work(self) -> str | None:
        draining = (
            action
            for action in self._pending_evictions.list_awaiting_admission()
            if action.id in (self._draining_action_ids or ())
        )
        return next((f"the replacement of {action.workload.namespace}/{action.pod}" for action in draining), None)

    def get_unready_reason(self) -> str | None:
        return self._unready_reason if self._options.is_enabled else None

    def review_request(self, body: bytes) -> bytes | None:
        now_s = self.context.get_time_s()
        self._last_review_s = now_s // 1  # Whole seconds, so that reviews cause at most one ack a second.
        return self._reviewer.review_request(body, now_s)

    async def serve(self, publish: PublishFunction) -> None:
        if self._is_replay:
            return
        if not self._options.is_enabled:
            log.info("no webhook is served, so no pod is evicted for its size or steered; see --webhook-url")
            return
        try:
            if self.settings.dry_run:
                self._unready_reason = None  # With acks, a dry run makes the decisions of a live run.
                await asyncio.Event().wait()
            await self._run_webhook(publish)
        finally:
            await self._withdraw_ack(publish)

    async def _run_webhook(self, publish: PublishFunction) -> None:
        skipped_namespaces = get_skipped_namespaces(self.settings)
        registration = WebhookRegistration(self._kube, self._options, self.settings.namespace, skipped_namespaces)
        # Bind first, so that a second process on the same port fails before it changes the registration.
        async with serve_webhook(self.review_request, *self._options.get_bind_address(), registration.tls.context):
            try:
                await self._reconcile_registration(registration)
                log.info("webhook registered", address=self._options.url or self._options.service)
                await self._maintain_registration(registration)
            finally:
                was_registered = self._unready_reason is None
                await self._withdraw_ack(publish)
                try:
                    await asyncio.wait_for(registration.unregister_webhook(), _SHUTDOWN_TIMEOUT_S)
                except (TrimtabError, TimeoutError) as error:
                    if was_registered:
                        log.warning("webhook deregistration failed; the webhook fails open", cause=str(error))

    async def _maintain_registration(self, registration: WebhookRegistration) -> None:
        last_error = None
        while True:
            await asyncio.sleep(SYNC_INTERVAL_S)
            try:
                await self._reconcile_registration(registration)
                last_error = None
            except TrimtabError as error:
                if isinstance(error, NotRegisteredError):
                    self._unready_reason = str(error)
                if last_error != str(error):
                    log.warning("webhook reconciliation failed", cause=str(error))
                last_error = str(error)

    async def _reconcile_registration(self, registration: WebhookRegistration) -> None:
        while True:
            try:
                await registration.reconcile_webhook(self.context.get_time_s())
                break
            except WriteConflictError:
                await asyncio.sleep(0.2)
        if self._unready_reason:
            await asyncio.sleep(_PROPAGATION_DELAY_S)
            self._unready_reason, self._serving_since_s = None, self.context.get_time_s()

    async def _withdraw_ack(self, publish: PublishFunction) -> None:
        self._unready_reason = "the webhook is not being served"
        if tombstones := self._clear_ack():
            # If the tombstone cannot be published, the ack expires by its timeout.
            with suppress(TrimtabError, TimeoutError):
                await asyncio.wait_for(publish(tombstones), _SHUTDOWN_TIMEOUT_S)

    def _clear_ack(self) -> list[RecordBody]:
        ack, self._ack = self._ack, None
        return [build_tombstone(ack)] if ack else []
