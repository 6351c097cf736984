"""Kubeconfig builders, and loopback servers that show what a client sends: an API server, proxies and an issuer."""

import asyncio
import base64
import contextlib
import json
import socket
import ssl

import trustme
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from trimtab.kube.client import open_kube_client

EXEC_API_VERSION = "client.authentication.k8s.io/v1"
CA = trustme.CA()
_REPORTED_HEADERS = ("authorization", "impersonate-")


def encode_base64(data):
    return base64.b64encode(data).decode()


CA_DATA = encode_base64(CA.cert_pem.bytes())


def build_kubeconfig(name="test", server="https://127.0.0.1:1", user=None, cluster=None, **overrides):
    return yaml.safe_dump(
        {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": server, **(cluster or {})}}],
            "users": [{"name": name, "user": {"token": "hunter2"} if user is None else user}],
            **overrides,
        }
    )


def build_exec_user(command, *args, **fields):
    plugin = {"apiVersion": EXEC_API_VERSION, "interactiveMode": "Never", "command": command, "args": list(args)}
    return {"exec": plugin | fields}


def format_exec_credential(**status):
    return json.dumps({"apiVersion": EXEC_API_VERSION, "kind": "ExecCredential", "status": status})


def build_oidc_user(issuer="https://127.0.0.1:1", **config):
    config = {key.replace("_", "-"): value for key, value in config.items()}
    return {"auth-provider": {"name": "oidc", "config": {"idp-issuer-url": issuer, "client-id": "dummy", **config}}}


def build_id_token(expiry_s):
    """Return an unsigned JWT whose payload has both of base64url's own characters."""
    payload = base64.urlsafe_b64encode(json.dumps({"exp": expiry_s, "name": "???>>>"}).encode()).decode().rstrip("=")
    assert {"-", "_"} <= set(payload)
    return f"e30.{payload}.c2ln"


def issue_client_certificate(common_name):
    """Return a certificate and its key, as PEM."""
    certificate = CA.issue_cert("client.invalid", common_name=common_name)
    return certificate.cert_chain_pems[0].bytes(), certificate.private_key_pem.bytes()


async def describe_request(request):
    """Respond with the path, the authentication headers and the client certificate's name."""
    description = {"path": request.path_qs, "is_compressible": "gzip" in request.headers.get("Accept-Encoding", "")}
    for name, value in request.headers.items():
        if name.lower().startswith(_REPORTED_HEADERS):
            description.setdefault(name.lower(), []).append(value)
    subject = (request.get_extra_info("peercert") or {}).get("subject", ())
    return web.json_response(description | {key: value for ((key, value),) in subject if key == "commonName"})


async def fetch_request_description(kubeconfig_path=None):
    async with open_kube_client(kubeconfig_path) as kube:
        return json.loads((await kube.send_request("GET", "/api")).body)


@contextlib.asynccontextmanager
async def serve_http(handler=describe_request, certificate_names=("127.0.0.1",)):
    """Yield the server's URL. With no `certificate_names`, it does not use TLS."""
    context = None
    if certificate_names:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_OPTIONAL
        CA.configure_trust(context)
        CA.issue_cert(*certificate_names).configure_cert(context)
    server = RawTestServer(handler, host="127.0.0.1")
    await server.start_server(ssl=context)
    try:
        yield str(server.make_url("")).rstrip("/")
    finally:
        await server.close()


@contextlib.asynccontextmanager
async def serve_proxy(scheme):
    """Yield the address of a `socks5` or `http` proxy, and the (host, password) of each tunnel that it has opened.

    Every tunnel leads to loopback, whichever host the client names.
    """
    tunnels = []
    read_handshake = _read_socks_handshake if scheme == "socks5" else _read_connect_request

    async def open_tunnel(reader, writer):
        host, port, password = await read_handshake(reader, writer)
        tunnels.append((host, password))
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_copy_stream(reader, upstream_writer), _copy_stream(upstream_reader, writer))

    async with await asyncio.start_server(open_tunnel, "127.0.0.1") as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", tunnels


async def _copy_stream(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while chunk := await reader.read(65536):
            writer.write(chunk)


async def _read_connect_request(reader, writer):
    request_line, *header_lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
    host, port = request_line.split()[1].split(":")
    (authorization,) = (line.split()[-1] for line in header_lines if line.startswith("Proxy-Authorization"))
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    return host, int(port), base64.b64decode(authorization).decode().partition(":")[2]


async def _read_socks_handshake(reader, writer):
    """RFC 1928, with the password authentication of RFC 1929."""

    async def read_string():
        return await reader.readexactly((await reader.readexactly(1))[0])

    await reader.readexactly(1)  # version
    await read_string()  # methods
    writer.write(b"\x05\x02")
    await reader.readexactly(1)
    await read_string()  # username
    password = await read_string()
    writer.write(b"\x01\x00")
    is_ipv4 = (await reader.readexactly(4))[3] == 1
    host = socket.inet_ntoa(await reader.readexactly(4)) if is_ipv4 else (await read_string()).decode()
    port = int.from_bytes(await reader.readexactly(2))
    writer.write(b"\x05\x00\x00\x01" + bytes(6))
    return host, port, password.decode()
