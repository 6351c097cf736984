"""One generation of lists and watches, with the heartbeats that report their health."""

import asyncio
import time
from contextlib import suppress

import structlog

from trimtab.api.objects import Pod
from trimtab.autoscaling.policy import RESIZE_SUBRESOURCE
from trimtab.cluster.freshness import HEARTBEAT_INTERVAL_S
from trimtab.errors import UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.kinds import POD_METRICS
from trimtab.kube.sources import ResourceSource, is_resource_served
from trimtab_watcher.record_publisher import RecordPublisher
from trimtab_watcher.reflector import Reflector
from trimtab_watcher.usage_poller import UsagePoller

PROBE_TIMEOUT_S = 5.0
_FLUSH_INTERVAL_S = 0.5
_DISCOVERY_INTERVAL_S = 60.0
_MIN_HEARTBEAT_INTERVAL_S = 0.1

log = structlog.get_logger()


class WatchSession:
    def __init__(
        self, kube: KubeClient, sources: list[ResourceSource], publisher: RecordPublisher, poller: UsagePoller
    ) -> None:
        self.is_started = False
        self._kube = kube
        self._publisher = publisher
        self._poller = poller
        self._health_change_event = asyncio.Event()
        self._reflectors = [Reflector(kube, source, publisher, self._health_change_event.set) for source in sources]
        self._is_unhealthy = False
        self._serves_resize = True
        self._last_response_s = time.monotonic()

    async def start(self, task_group: asyncio.TaskGroup, *, fail_fast: bool) -> None:
        """Start the session's tasks in `task_group`, and return after the first heartbeat."""
        # Pods come last, so that each pod's workload is known when its OOM kills are reported.
        pod_reflectors = [reflector for reflector in self._reflectors if reflector.source.kind.name == Pod.KIND]
        other_reflectors = [reflector for reflector in self._reflectors if reflector not in pod_reflectors]
        for stage in (other_reflectors, pod_reflectors):
            for reflector in stage:
                task_group.create_task(reflector.run(fail_fast=fail_fast))
            for reflector in stage:
                await reflector.first_attempt_event.wait()
        await self._publisher.delete_unwatched_kinds({reflector.source.kind.name for reflector in self._reflectors})
        await self._discover_resize()
        self._last_response_s = time.monotonic()
        await self._publish_heartbeats("")
        self.is_started = True
        task_group.create_task(self._poller.run(self._publisher))
        task_group.create_task(self._run_flush_loop())
        task_group.create_task(self._run_heartbeat_loop())
        task_group.create_task(self._run_discovery_loop())

    async def _discover_resize(self) -> None:
        with suppress(UnavailableError):  # Keep the previous result until the next attempt.
            self._serves_resize = await is_resource_served(self._kube, "/api/v1", RESIZE_SUBRESOURCE)

    async def _run_discovery_loop(self) -> None:
        """A cluster gains `pods/resize` when it is upgraded."""
        while True:
            await asyncio.sleep(_DISCOVERY_INTERVAL_S)
            await self._discover_resize()

    async def _run_flush_loop(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_INTERVAL_S)
            await self._publisher.flush_deferred_records()

    async def _run_heartbeat_loop(self) -> None:
        while True:
            await asyncio.sleep(_MIN_HEARTBEAT_INTERVAL_S)
            with suppress(TimeoutError):
                # Not `wait_for`, which in Python 3.11 swallows a cancellation that comes together with the event.
                async with asyncio.timeout(1.0 if self._is_unhealthy else HEARTBEAT_INTERVAL_S):
                    await self._health_change_event.wait()
            await self._publish_heartbeats(await self._probe_server())

    async def _probe_server(self) -> str:
        """Return why the API server is unhealthy, or "". Idle watches cannot tell an idle server from a hung one."""
        try:
            await self._kube.send_request("GET", "/version", timeout_s=PROBE_TIMEOUT_S)
        except UnavailableError as error:
            self._last_response_s = -float("inf")
            return str(error)
        # After the server or this process has stalled, the watches need time to deliver their backlog.
        gap_s, self._last_response_s = time.monotonic() - self._last_response_s, time.monotonic()
        return "catching up after a stall" if gap_s > HEARTBEAT_INTERVAL_S + PROBE_TIMEOUT_S else ""

    async def _publish_heartbeats(self, server_unhealthy_reason: str) -> None:
        self._health_change_event.clear()
        unhealthy_kinds = {Pod.KIND: server_unhealthy_reason} if server_unhealthy_reason else {}
        unhealthy_kinds |= {
            reflector.source.kind.name: reflector.unhealthy_reason
            for reflector in self._reflectors
            if reflector.unhealthy_reason
        }
        if unhealthy_kinds and not self._is_unhealthy:
            log.warning("cluster view stale", cause=next(iter(unhealthy_kinds.values())))
        elif self._is_unhealthy and not unhealthy_kinds:
            log.info("cluster view fresh")
        self._is_unhealthy = bool(unhealthy_kinds)
        absent_apis = [reflector.source.kind.name for reflector in self._reflectors if reflector.is_absent]
        absent_apis += [POD_METRICS.group] if self._poller.is_api_unavailable else []
        absent_apis += [] if self._serves_resize else [RESIZE_SUBRESOURCE]
        await self._publisher.publish_heartbeats(unhealthy_kinds, tuple(absent_apis), self._poller.failure)
