"""Keeps one kind of object up to date: list, watch, and list again when the watch cannot resume."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

import structlog

from trimtab.cluster.freshness import ObjectName
from trimtab.errors import RequestTimeoutError, UnavailableError
from trimtab.kube.backoff import compute_backoff_s
from trimtab.kube.client import KubeClient
from trimtab.kube.list_watch import list_pages, watch_resource
from trimtab.kube.responses import ApiStatusError
from trimtab.kube.sources import ResourceSource
from trimtab.stream.time_slice import wait_for_time_slice
from trimtab_watcher.record_publisher import RecordPublisher

ABSENT_RETRY_S = 5.0
# A silently dropped connection is detected only at the watch's timeout, so frequently changing kinds get a short one.
_WATCH_DURATIONS_S = {"Pod": 10, "Node": 10}
_WATCH_DURATION_S = 30
_MIN_WATCH_DURATION_S = 1.0
# A batch costs every consumer as much as dozens of records, so wait after a small batch to let changes accumulate.
_LINGER_S, _FULL_BATCH_SIZE = 0.1, 100
_RECOVERY_CONFIRMATION_DELAY_S = 0.2
_LISTING_REASON = "they are being listed"

log = structlog.get_logger()


class Reflector:
    def __init__(
        self, kube: KubeClient, source: ResourceSource, publisher: RecordPublisher, on_health_change: Callable[[], None]
    ) -> None:
        self.source = source
        self.unhealthy_reason = _LISTING_REASON  # empty while the published objects are current
        self.is_absent = False
        self.first_attempt_event = asyncio.Event()  # set once the first watch has started or a request has failed
        self._kube = kube
        self._publisher = publisher
        self._on_health_change = on_health_change
        self._resource_version = ""
        self._failure_count = 0
        self._is_past_startup = False

    async def run(self, *, fail_fast: bool) -> None:
        """List and watch until cancelled, retrying after failures.

        With `fail_fast`, raise `UnavailableError` if the first result other than a timeout shows a wrong address or
        missing permissions.
        """
        while True:
            try:
                if not self._resource_version:
                    await self._list_objects()
                await self._watch_objects()
            except UnavailableError as error:
                status = error.status if isinstance(error, ApiStatusError) else None
                if not self._is_past_startup and not isinstance(error, RequestTimeoutError):
                    if fail_fast and status in (None, 401, 403, 404) and not self._is_absence_status(status):
                        raise
                    self._is_past_startup = True
                await self._handle_error(error, status)

    def _is_absence_status(self, status: int | None) -> bool:
        kind = self.source.kind
        return (status == 404 and kind.optional) or (status == 403 and kind.may_be_forbidden)

    async def _handle_error(self, error: UnavailableError, status: int | None) -> None:
        # The server returns 504 for a resourceVersion above its own, for example after etcd was restored.
        if status in (404, 410, 504):
            self._resource_version = ""
        if self._is_absence_status(status):
            self._resource_version = ""
            await self._mark_absent()
            await asyncio.sleep(ABSENT_RETRY_S)
            return
        self._failure_count += 1
        self._set_unhealthy_reason(str(error))
        await asyncio.sleep(compute_backoff_s(self._failure_count, error))

    async def _mark_absent(self) -> None:
        kind = self.source.kind
        if not self.is_absent:
            log.info("resource not served; polling until it is", resource=kind.plural)
            await self._publisher.complete_list(kind.name, kind.namespaced, set())
        self.is_absent = True
        self._set_unhealthy_reason("")

    async def _list_objects(self) -> None:
        await self.source.discover_resource(self._kube)
        kind, resource_version = self.source.kind, ""
        listed_names: set[ObjectName] = set()
        async for page in list_pages(self._kube, kind):
            if self.is_absent:
                log.info("resource now served", resource=kind.plural)
                self.is_absent, self.unhealthy_reason = False, _LISTING_REASON
            await wait_for_time_slice()
            items = await self.source.convert_items(self._kube, page.items)
            listed_names.update((item.namespace, item.name) for item, _ in items)
            await self._publisher.publish_objects(items)
            resource_version = page.resource_version
        await self._publisher.complete_list(kind.name, kind.namespaced, listed_names)
        self._resource_version = resource_version

    async def _watch_objects(self) -> None:
        kind, started_s = self.source.kind, time.monotonic()
        duration_s = _WATCH_DURATIONS_S.get(kind.name, _WATCH_DURATION_S)
        async with aclosing(watch_resource(self._kube, kind, self._resource_version, duration_s)) as batches:
            async for batch in batches:
                if batch.items:
                    await wait_for_time_slice()
                    await self._publisher.publish_objects(await self.source.convert_items(self._kube, batch.items))
                self._resource_version, self._is_past_startup = batch.resource_version, True
                # The server accepts a watch before it checks the resourceVersion, so delay recovery after a failure.
                if self._failure_count and self.unhealthy_reason:
                    asyncio.get_running_loop().call_later(
                        _RECOVERY_CONFIRMATION_DELAY_S, self._confirm_recovery, self._failure_count
                    )
                else:
                    self._set_unhealthy_reason("")
                if 0 < len(batch.items) < _FULL_BATCH_SIZE:
                    await asyncio.sleep(_LINGER_S)
        if time.monotonic() - started_s < _MIN_WATCH_DURATION_S:
            raise UnavailableError(f"the watch of {kind.plural} ended within {_MIN_WATCH_DURATION_S:g} s")
        self._failure_count = 0

    def _confirm_recovery(self, failure_count: int) -> None:
        if failure_count == self._failure_count:
            self._set_unhealthy_reason("")

    def _set_unhealthy_reason(self, unhealthy_reason: str) -> None:
        has_health_changed = bool(unhealthy_reason) != bool(self.unhealthy_reason)
        self.unhealthy_reason = unhealthy_reason
        self.first_attempt_event.set()
        if has_health_changed:
            self._on_health_change()
