"""Loopback proxies in front of the API server and the store, which inject faults on demand."""

import asyncio
import concurrent.futures
import contextlib
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

import aiohttp
import orjson
from aiohttp import web
from yarl import URL

from tests.harness.processes import reserve_port

_HOP_HEADERS = {"connection", "transfer-encoding", "keep-alive"}


def _build_failure_status(code, message):
    return {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message}


class Proxy:
    """Serves on a separate thread. Subclasses implement `handle_request`; returning None aborts the connection."""

    def __init__(self, upstream, server_tls=None, client_tls=True):
        self._upstream, self._server_tls, self._client_tls = upstream, server_tls, client_tls
        self._port = reserve_port()
        self.url = f"{'https' if server_tls else 'http'}://127.0.0.1:{self._port}"

    def __enter__(self):
        startup_future = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run_server(startup_future)), daemon=True)
        self._thread.start()
        self._stop_server = startup_future.result(30)
        return self

    def __exit__(self, *_):
        self._stop_server()
        self._thread.join(10)

    async def handle_request(self, request, body):
        raise NotImplementedError

    def forward_request(self, request, body, headers):
        url = URL(self._upstream + request.raw_path, encoded=True)
        return self._session.request(request.method, url, data=body or None, headers=headers)

    async def _run_server(self, startup_future):
        stop_event, loop = asyncio.Event(), asyncio.get_running_loop()
        connector = aiohttp.TCPConnector(ssl=self._client_tls, limit=0)
        options = {"timeout": aiohttp.ClientTimeout(), "auto_decompress": False}
        async with aiohttp.ClientSession(
            connector=connector, skip_auto_headers=["Accept-Encoding"], **options
        ) as session:
            self._session = session
            server = web.Server(self._handle_or_abort, access_log=None, handler_cancellation=True)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self._port, ssl_context=self._server_tls).start()
            startup_future.set_result(lambda: loop.call_soon_threadsafe(stop_event.set))
            await stop_event.wait()
            await runner.cleanup()

    async def _handle_or_abort(self, request):
        with contextlib.suppress(aiohttp.ClientError, OSError):
            if (response := await self.handle_request(request, await request.content.read())) is not None:
                return response
        if request.transport:
            request.transport.abort()
        return web.Response(status=502)


async def _read_response(upstream_response):
    headers = {name: value for name, value in upstream_response.headers.items() if name.lower() not in _HOP_HEADERS}
    return web.Response(status=upstream_response.status, headers=headers, body=await upstream_response.read())


def is_eviction(request):
    return request.path.endswith("/eviction")


def is_pod_read(request):
    return request.method == "GET" and request.path.startswith("/api/v1/namespaces/") and "/pods/" in request.path


@dataclass
class Interceptor:
    """Intercepts the next request that `matches`, and passes the name of the calling process to `callback`."""

    callback: Callable
    matches: Callable = is_eviction
    forward_delay_s: float | None = 0.0
    """When to forward the request. None: never. 0: before `callback`. Otherwise this long after `callback`."""
    returns_response: bool = False
    caller_future: concurrent.futures.Future = field(default_factory=concurrent.futures.Future)


class ApiProxy(Proxy):
    """Identifies each process by its token, `NAME.GENERATION`, and rejects all but the current generation."""

    def __init__(self, cluster):
        server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        cluster.certificate.configure_cert(server_tls)
        super().__init__(cluster.url, server_tls, ssl.create_default_context(cafile=cluster.ca_file))
        self._headers = {"Authorization": f"Bearer {cluster.tokens['trimtab']}"}
        self.token_generation = 0
        self.watch_generation = 0
        """Incrementing it ends every watch with 410 Gone."""
        self.is_throttling = False
        self.should_hang = None
        """A predicate on requests. Matching requests block until it is cleared."""
        self.interceptor = None
        self.poll_times_s = []
        """The sample timestamp of each response of the metrics API."""

    async def handle_request(self, request, body):
        caller, _, generation = request.headers.get("Authorization", "").removeprefix("Bearer ").partition(".")
        if generation != str(self.token_generation):
            return web.json_response(_build_failure_status(401, "Unauthorized"), status=401)
        if self.is_throttling:
            return web.json_response(
                _build_failure_status(429, "Too many requests"), status=429, headers={"Retry-After": "1"}
            )
        await self._wait_while_hanging(request)
        if request.query.get("watch"):
            return await self._forward_watch(request)
        if (interceptor := self.interceptor) and interceptor.matches(request):
            self.interceptor = None
            return await asyncio.shield(self._intercept_request(interceptor, caller, request, body))
        response = await self._call_upstream(request, body)
        if "metrics.k8s.io" in request.path and response.status == 200:
            items = orjson.loads(response.body)["items"]
            self.poll_times_s += [datetime.fromisoformat(item["timestamp"]).timestamp() for item in items[:1]]
        return response

    async def _call_upstream(self, request, body):
        async with self.forward_request(
            request, body, self._headers | {"Content-Type": request.content_type}
        ) as upstream_response:
            return await _read_response(upstream_response)

    async def _intercept_request(self, interceptor, caller, request, body):
        response = None
        try:
            with contextlib.suppress(aiohttp.ClientError, OSError):
                if interceptor.forward_delay_s == 0:
                    response = await self._call_upstream(request, body)
            await asyncio.to_thread(interceptor.callback, caller)
            with contextlib.suppress(aiohttp.ClientError, OSError):
                if interceptor.forward_delay_s:
                    await asyncio.sleep(interceptor.forward_delay_s)
                    response = await self._call_upstream(request, body)
        finally:
            interceptor.caller_future.set_result(caller)
        return response if interceptor.returns_response else None

    async def _forward_watch(self, request):
        generations = self.watch_generation, self.token_generation
        async with self.forward_request(request, None, self._headers) as upstream_response:
            if upstream_response.status != 200:
                return await _read_response(upstream_response)
            response = web.StreamResponse(headers={"Content-Type": "application/json"})
            await response.prepare(request)
            buffer = b""
            while not upstream_response.content.at_eof() and generations == (
                self.watch_generation,
                self.token_generation,
            ):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        buffer += await upstream_response.content.readany()
                await self._wait_while_hanging(request)
                lines, newline, buffer = buffer.rpartition(b"\n")
                await response.write(lines + newline)
            if generations[0] != self.watch_generation:
                expiry_event = {"type": "ERROR", "object": _build_failure_status(410, "too old resource version")}
                await response.write(orjson.dumps(expiry_event) + b"\n")
            return response

    async def _wait_while_hanging(self, request):
        while (should_hang := self.should_hang) and should_hang(request):  # noqa: ASYNC110
            await asyncio.sleep(0.2)


class StoreProxy(Proxy):
    """`on_write` receives the path and the content of each object that the store accepts."""

    def __init__(self, endpoint, on_write):
        super().__init__(endpoint)
        self._on_write = on_write
        self.is_unreachable = self.is_full = self.drops_responses = False

    async def handle_request(self, request, body):
        is_write = request.method == "PUT"
        if self.is_unreachable:
            return None
        if self.is_full and is_write:
            return web.Response(status=507, text="<Error><Code>StorageFull</Code></Error>")
        # The caller may be killed meanwhile, but the write must still be recorded.
        response = await asyncio.shield(self._call_upstream(request, body))
        return None if self.drops_responses and is_write else response

    async def _call_upstream(self, request, body):
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _HOP_HEADERS}
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with self.forward_request(request, body, headers) as upstream_response:
                if request.method == "PUT" and upstream_response.status == 200:
                    self._on_write(request.path, body)
                return await _read_response(upstream_response)
