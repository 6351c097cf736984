"""Contract tests for the internals of kubernetes_asyncio that the compat module relies on."""

import subprocess
import sys

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from trimtab.kube import kubernetes_asyncio_compat as compat


def test_generated_models_are_imported_on_first_use():
    program = """
import sys, trimtab.kube.client
assert not [name for name in sys.modules if name.startswith("kubernetes_asyncio.client.models.")]
from kubernetes_asyncio.client import V1Pod
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_session_sends_body_unmodified_through_given_connector():
    async def echo_body(request):
        return web.Response(body=await request.read())

    connector = aiohttp.TCPConnector()
    async with RawTestServer(echo_body, host="127.0.0.1") as server, compat.create_session(connector) as session:
        response = await session.post(server.make_url("/"), data=b"body")
        assert (await response.read(), session.connector, session.trust_env) == (b"body", connector, False)
