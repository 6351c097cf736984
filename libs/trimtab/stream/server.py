"""The `--listen` address: health, readiness, metrics and the console's pages."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from trimtab import telemetry
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.stream.driver import Driver


def parse_address(address: str, flag: str = "--listen") -> tuple[str, int]:
    """Return the host and port of `address`. An empty host means every interface, as in Kubernetes components."""
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise InvalidInputError(f"{flag} {address} is not HOST:PORT, such as 127.0.0.1:8080")
    return host.strip("[]") or "0.0.0.0", int(port)


@asynccontextmanager
async def run_http_server(driver: Driver, address: str, routes: Iterable[web.RouteDef] = ()) -> AsyncIterator[str]:
    """Serve the endpoints of `driver` and the additional `routes` on `address`, and yield the URL."""

    async def handle_healthz(_: web.Request) -> web.Response:
        return _build_probe_response(driver.get_unhealthy_reason())

    async def handle_readyz(_: web.Request) -> web.Response:
        return _build_probe_response(_get_probe_unready_reason(driver))

    async def handle_metrics(_: web.Request) -> web.Response:
        _update_gauges(driver)
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    host, port = parse_address(address)
    app = web.Application()
    app.add_routes(
        [
            web.get("/healthz", handle_healthz),
            web.get("/readyz", handle_readyz),
            web.get("/metrics", handle_metrics),
            *routes,
        ]
    )
    app_runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    await app_runner.setup()
    try:
        try:
            await web.TCPSite(app_runner, host, port).start()
        except OSError as error:
            cause = (error.strerror or "").rpartition(": ")[2]  # asyncio repeats the address before it
            raise UnavailableError(f"cannot listen on {address}: {cause}; give another --listen") from error
        yield f"http://{f'[{host}]' if ':' in host else host}:{app_runner.addresses[0][1]}"
    finally:
        await app_runner.cleanup()


def _get_probe_unready_reason(driver: Driver) -> str | None:
    """An unready pod is removed from its Service, and a webhook must keep answering from memory during an outage."""
    reason = driver.get_unready_reason()
    driver.supervisor.has_been_ready |= reason is None
    runner = next((runner for runner in driver.runners if runner.service.stays_ready_during_outages), None)
    return runner.processor.get_unready_reason() if runner and driver.supervisor.has_been_ready else reason


def _build_probe_response(failure_reason: str | None) -> web.Response:
    return web.Response(text=f"{failure_reason or 'ok'}\n", status=503 if failure_reason else 200)


def _update_gauges(driver: Driver) -> None:
    telemetry.READY.set(_get_probe_unready_reason(driver) is None)
    telemetry.VIEW_FRESH.set(driver.get_stale_reason() is None)
    for service in driver.services:
        runners = [runner for runner in driver.runners if runner.service is service]
        if service.processor_class.needs_lease:
            telemetry.LEADER.labels(service.name).set(any(runner.is_leader() for runner in runners))
        if service.processor_class.is_partitioned:
            telemetry.PARTITIONS.labels(service.name).set(len(runners))
    for runner in driver.runners:
        if runner.is_caught_up:
            runner.processor.update_gauges(driver.get_time_s())
