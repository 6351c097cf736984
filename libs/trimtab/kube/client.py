"""The API server client. Bodies stay bytes, since the generated models decode 150 times slower than msgspec."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import orjson
import structlog

from trimtab.errors import InvalidInputError, RequestTimeoutError, TrimtabError, UnavailableError
from trimtab.kube.connection import TRANSPORT_ERRORS, ConnectionPool, format_transport_error
from trimtab.kube.credentials import KubeCredentials, load_credentials
from trimtab.kube.responses import ApiResponse, ApiStatusError, RequestAbortedError

API_TIMEOUT_S = 15.0
_CONNECT_TIMEOUT_S = 5.0
_MIN_REFRESH_INTERVAL_S = 1.0

log = structlog.get_logger()


@asynccontextmanager
async def open_kube_client(kubeconfig: Path | None = None, context: str | None = None) -> AsyncIterator["KubeClient"]:
    """Load the configuration and yield a client, which does not contact the server until its first request."""
    credentials = await load_credentials(kubeconfig, context)
    for warning in credentials.warnings:
        log.warning("kubeconfig setting has no effect", reason=warning)
    kube = KubeClient(kubeconfig, credentials)
    try:
        yield kube
    finally:
        await kube.close()


class KubeClient:
    def __init__(self, kubeconfig: Path | None, credentials: KubeCredentials) -> None:
        self._kubeconfig = kubeconfig
        self._credentials = credentials
        self.namespace = credentials.namespace
        self._loaded_s = time.monotonic()
        self._is_unauthorized = False
        self._refresh_lock = asyncio.Lock()
        self.server = credentials.server
        # The last is current; an earlier one may still have open watches.
        self._pools = [ConnectionPool(credentials.connection_options)]

    async def close(self) -> None:
        for pool in self._pools:
            await pool.close()

    async def send_request(
        self,
        method: str,
        path: str,
        *,
        body: Any = None,
        content_type: str = "application/json",
        params: Mapping[str, str | int] | None = None,
        timeout_s: float = API_TIMEOUT_S,
        precondition: Callable[[], bool] | None = None,
    ) -> ApiResponse:
        """Raise `UnavailableError` only if no response arrives, in which case a write may have been applied.

        `precondition` is evaluated when all but the last byte of `body` is sent, and aborts the request if it is false.
        The server's `timeout` parameter counts from the headers, so even if this process is suspended after the check,
        the write is applied within that timeout or never.
        """
        client_timeout = aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S)
        async with self._open_request(
            method, path, body, content_type, params, client_timeout, precondition
        ) as response:
            return await _read_response(response)

    @asynccontextmanager
    async def open_stream(
        self, path: str, params: Mapping[str, str | int], read_timeout_s: float, operation: str = ""
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the chunks of the body at `path`. Raises `UnavailableError` after `read_timeout_s` with no data."""
        client_timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=read_timeout_s)
        async with self._open_request("GET", path, None, "application/json", params, client_timeout) as response:
            if response.status != 200:
                raise ApiStatusError(operation or f"watch {path.rpartition('/')[2]}", await _read_response(response))
            yield response.content.iter_any()

    @asynccontextmanager
    async def _open_request(
        self,
        method: str,
        path: str,
        body: Any,
        content_type: str,
        params: Mapping[str, str | int] | None,
        client_timeout: aiohttp.ClientTimeout,
        precondition: Callable[[], bool] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        data = None if body is None else orjson.dumps(body)
        try:
            for is_last_attempt in (method != "GET", True):
                credentials = await self._get_valid_credentials()
                headers = {"Accept": "application/json", "Content-Type": content_type, "User-Agent": "trimtab"}
                if data:
                    headers["Content-Length"] = str(len(data))
                response = await self._pools[-1].send_request(
                    method,
                    self.server + path,
                    params=params,
                    headers=[*headers.items(), *credentials.headers],
                    data=_stream_guarded_body(data, precondition) if data and precondition else data,
                    timeout=client_timeout,
                )
                async with response:
                    self._is_unauthorized |= response.status == 401 and credentials is self._credentials
                    if response.status != 401 or is_last_attempt:
                        yield response
                        return
        except TRANSPORT_ERRORS as error:
            if isinstance(error.__cause__, RequestAbortedError):
                raise error.__cause__ from None
            error_type = RequestTimeoutError if isinstance(error, TimeoutError) else UnavailableError
            raise error_type(f"cannot reach the cluster at {self.server}: {format_transport_error(error)}") from None

    async def _get_valid_credentials(self) -> KubeCredentials:
        async with self._refresh_lock:
            age_s = time.monotonic() - self._loaded_s
            if age_s > (_MIN_REFRESH_INTERVAL_S if self._is_unauthorized else self._credentials.lifetime_s):
                try:
                    await self._refresh_credentials()
                except TrimtabError as error:
                    log.warning("credential refresh failed", error=str(error))
                    self._credentials = self._credentials._replace(lifetime_s=10.0)
                self._loaded_s, self._is_unauthorized = time.monotonic(), False
            return self._credentials

    async def _refresh_credentials(self) -> None:
        # Keep the initial context, even if `kubectl config use-context` has changed the current one.
        credentials = await load_credentials(self._kubeconfig, self._credentials.context)
        if credentials.server != self.server:
            raise InvalidInputError(f"the kubeconfig's server is no longer {self.server}")
        if credentials.connection_options != self._credentials.connection_options:
            self._pools.append(ConnectionPool(credentials.connection_options))
        self._credentials = credentials
        if len(self._pools) > 2:
            await self._pools.pop(0).close()


async def _stream_guarded_body(data: bytes, precondition: Callable[[], bool]) -> AsyncIterator[bytes]:
    yield data[:-1]
    if not precondition():
        raise RequestAbortedError("the request's precondition is no longer true")
    yield data[-1:]


async def _read_response(response: aiohttp.ClientResponse) -> ApiResponse:
    retry_after = response.headers.get("Retry-After", "")
    # `read` would keep two copies of the body in memory.
    body = io.BytesIO()
    while chunk := await response.content.readany():
        body.write(chunk)
    return ApiResponse(response.status, body.getvalue(), float(retry_after) if retry_after.isdecimal() else None)
