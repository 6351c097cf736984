"""The HTTPS server."""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from trimtab.errors import UnavailableError
from trimtab.units import MIB
from trimtab_admission.options import WEBHOOK_PATH

# The API server takes objects of up to 3 MiB, and a review can hold two.
MAX_REVIEW_BYTES = 8 * MIB


@asynccontextmanager
async def serve_webhook(
    review_request: Callable[[bytes], bytes | None], host: str | None, port: int, tls: ssl.SSLContext
) -> AsyncIterator[None]:
    async def handle_review(request: web.Request) -> web.Response:
        response_body = review_request(await request.read())
        if response_body is None:
            raise web.HTTPBadRequest(text="the body is not an AdmissionReview")
        return web.Response(body=response_body, content_type="application/json")

    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.router.add_post(WEBHOOK_PATH, handle_review)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            raise UnavailableError(f"the webhook cannot listen on {host or ''}:{port}: {error.strerror}") from error
        yield
    finally:
        await runner.cleanup()
