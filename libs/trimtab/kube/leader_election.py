"""Leader election on a Lease. It uses only local clocks, so clock skew between hosts has no effect."""

import asyncio
import socket
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
import structlog

from trimtab.errors import RequestTimeoutError, UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.kinds import API_RESOURCES
from trimtab.kube.responses import ApiResponse, ApiStatusError

LEASE_DURATION_S = 15
# The leader stops well before a standby may start, which leaves time for an in-flight call to finish.
_RENEW_DEADLINE_FRACTION = 2 / 3
_RENEWALS_PER_LEASE = 7
_POLL_INTERVAL_S = 0.05
_RELEASE_TIMEOUT_S = 2.0
_FALLBACK_NAMESPACE = "default"
_LEASES = API_RESOURCES["Lease"]

log = structlog.get_logger()


class LeaderElector:
    """`epoch` is the resource version of the write that began the term; it increases even after a Lease deletion."""

    def __init__(self, kube: KubeClient, namespace: str, name: str, *, duration_s: int = LEASE_DURATION_S) -> None:
        self.epoch = 0
        self.name = name
        self._kube = kube
        self._configured_namespace = self._namespace = namespace
        self._uses_fallback_namespace = False  # `namespace` does not exist, as in a run from outside the cluster.
        self._duration_s = duration_s
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._deadlines_s = (0.0, 0.0)  # The end of the term, by the monotonic clock and by the wall clock.
        self._other_holder_version = ""
        self._other_holder_expires_s = 0.0

    @property
    def is_held(self) -> bool:
        # The wall clock is checked too, since the monotonic clock stops while the machine is suspended.
        return time.monotonic() < self._deadlines_s[0] and time.time() < self._deadlines_s[1]

    async def wait_until_lost(self) -> None:
        """Return when the current term has ended."""
        epoch = self.epoch
        while self.is_held and self.epoch == epoch:  # noqa: ASYNC110 (`is_held` depends on the clock)
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def run(self) -> None:
        """Acquire and renew the lease until cancelled, then release it.

        Raises `UnavailableError` only if no attempt has succeeded yet and the error is not a timeout.
        """
        try:
            last_error, has_connected = "", False
            while True:
                try:
                    await self._try_acquire_or_renew()
                    last_error, has_connected = "", True
                except UnavailableError as error:
                    if not has_connected and not isinstance(error, RequestTimeoutError):
                        raise
                    if last_error != (last_error := str(error)):
                        log.warning("lease update failed", lease=self.name, error=last_error)
                await asyncio.sleep(self._duration_s / _RENEWALS_PER_LEASE / (1 if self.is_held else 2))
        finally:
            await self._release_lease()

    async def _try_acquire_or_renew(self) -> None:
        if self._uses_fallback_namespace and (namespace := await self._find_lease_namespace()) != self._namespace:
            await self._release_lease()
            self._namespace, self._other_holder_version, self._other_holder_expires_s = namespace, "", 0.0
            log.info(
                "using fallback lease namespace",
                lease=self.name,
                namespace=namespace,
                missing_namespace=self._configured_namespace,
            )
        response = await self._get_lease()
        if response.status == 404:
            await self._create_lease()
        elif not response.ok:
            raise ApiStatusError(f"read the lease {self._namespace}/{self.name}", response)
        elif self._can_acquire(lease := msgspec.json.decode(response.body)):
            await self._write_lease("PUT", _LEASES.build_path(self._namespace, self.name), lease)

    def _can_acquire(self, lease: dict[str, Any]) -> bool:
        spec = lease.get("spec") or {}
        if spec.get("holderIdentity") != self._identity:
            self._deadlines_s = (0.0, 0.0)
        if spec.get("holderIdentity") in (None, "", self._identity):
            self._other_holder_version = ""
            return True
        if (version := lease["metadata"]["resourceVersion"]) != self._other_holder_version:
            self._other_holder_version = version
            self._other_holder_expires_s = time.monotonic() + (spec.get("leaseDurationSeconds") or self._duration_s)
        return time.monotonic() >= self._other_holder_expires_s

    async def _create_lease(self) -> None:
        self._deadlines_s = (0.0, 0.0)
        if self._other_holder_version:
            # The holder may have renewed the Lease just before its deletion, and may not have observed that yet.
            self._other_holder_version, self._other_holder_expires_s = "", time.monotonic() + self._duration_s
        if time.monotonic() < self._other_holder_expires_s:
            return
        try:
            await self._write_lease("POST", _LEASES.build_path(self._namespace), {"metadata": {"name": self.name}})
        except ApiStatusError as error:
            if error.status != 404 or self._uses_fallback_namespace:
                raise
            self._uses_fallback_namespace = True
            await self._try_acquire_or_renew()

    async def _find_lease_namespace(self) -> str:
        """Prefer the namespace in which an installed Trimtab has this lease, so that the two never both lead."""
        params = {"fieldSelector": f"metadata.name={self.name}"}
        response = await self._kube.send_request(
            "GET", _LEASES.build_path(), params=params, timeout_s=self._duration_s / 3
        )
        if not response.ok:
            raise ApiStatusError(
                f"find a namespace for the lease {self.name}, as {self._configured_namespace} does not exist", response
            )
        namespaces = {lease["metadata"]["namespace"] for lease in msgspec.json.decode(response.body)["items"]}
        return str(min(namespaces - {_FALLBACK_NAMESPACE}, default=_FALLBACK_NAMESPACE))

    async def _write_lease(self, method: str, path: str, lease: dict[str, Any]) -> None:
        # Counted from before the call, since this process may be suspended at any point during it.
        renew_deadline_s = self._duration_s * _RENEW_DEADLINE_FRACTION
        deadlines_s = (time.monotonic() + renew_deadline_s, time.time() + renew_deadline_s)
        timestamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = lease.get("spec") or {}
        if spec.get("holderIdentity") != self._identity:
            spec |= {"acquireTime": timestamp, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {"holderIdentity": self._identity, "leaseDurationSeconds": self._duration_s, "renewTime": timestamp}
        response = await self._kube.send_request(
            method, path, body=lease | {"spec": spec}, timeout_s=renew_deadline_s / 2
        )
        if response.status == 409:
            return
        if not response.ok:
            raise ApiStatusError(f"acquire the lease {self._namespace}/{self.name}", response)
        if not self.is_held:
            self.epoch = int(msgspec.json.decode(response.body)["metadata"]["resourceVersion"])
        self._deadlines_s, self._other_holder_expires_s = deadlines_s, 0.0

    async def _get_lease(self) -> ApiResponse:
        return await self._kube.send_request(
            "GET", _LEASES.build_path(self._namespace, self.name), timeout_s=self._duration_s / 3
        )

    async def _release_lease(self) -> None:
        """Let a standby take over immediately. If this fails, the lease expires."""
        self._deadlines_s = (0.0, 0.0)
        if not self.epoch:
            return
        with suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                while True:
                    response = await self._get_lease()
                    lease = msgspec.json.decode(response.body) if response.ok else {}
                    if lease.get("spec", {}).get("holderIdentity") != self._identity:
                        return
                    lease["spec"]["holderIdentity"] = ""
                    response = await self._kube.send_request(
                        "PUT", _LEASES.build_path(self._namespace, self.name), body=lease
                    )
                    if response.status != 409:  # A conflict means that a cancelled renewal was applied.
                        return
