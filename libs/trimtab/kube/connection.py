"""HTTP connections with client-go's rules for TLS and proxies."""

import base64
import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from tempfile import NamedTemporaryFile
from typing import Any

import aiohttp
from yarl import URL

from trimtab.errors import InvalidInputError
from trimtab.kube.kubernetes_asyncio_compat import create_session

TRANSPORT_ERRORS = (aiohttp.ClientError, TimeoutError, OSError)
_SOCKS_SCHEMES = ("socks5", "socks5h")  # With both, the proxy resolves host names.
_PROXY_SCHEMES = ("http", "https", *_SOCKS_SCHEMES)
_DEFAULT_SOCKS_PORT = 1080

Headers = Sequence[tuple[str, str]]  # A name may repeat.


@dataclass(frozen=True)
class ConnectionOptions:
    """Certificates are held as content, not as paths, so that comparing two instances detects a rotation."""

    ca_pem: bytes = b""  # Empty means the system's CAs.
    client_pem: bytes = field(default=b"", repr=False)  # the certificate chain and its private key
    tls_server_name: str = ""
    skips_tls_verification: bool = False
    proxy_url: URL | None = field(default=None, repr=False)
    disables_compression: bool = False


class ConnectionPool:
    def __init__(self, options: ConnectionOptions) -> None:
        self._tls_context = _build_tls_context(options)
        self._headers = [("Accept-Encoding", "identity")] if options.disables_compression else []
        proxy_url = options.proxy_url
        socks_connector = (
            _create_socks_connector(proxy_url) if proxy_url and proxy_url.scheme in _SOCKS_SCHEMES else None
        )
        self._http_proxy_url = None if socks_connector else proxy_url
        self._session = create_session(socks_connector)

    async def send_request(self, method: str, url: str, headers: Headers, **options: Any) -> aiohttp.ClientResponse:
        """Raise one of `TRANSPORT_ERRORS` if no response arrives. `options` are those of aiohttp's `request`."""
        options |= {"headers": [*self._headers, *headers], "ssl": self._tls_context, "proxy": self._http_proxy_url}
        try:
            return await self._session.request(method, url, **options)
        except Exception as error:
            # The SOCKS library's errors share no base class, and it is imported only if it is used.
            if type(error).__module__.startswith(("aiohttp_socks", "python_socks")) or isinstance(error, EOFError):
                raise _SocksError(str(error)) from None
            raise

    async def close(self) -> None:
        await self._session.close()


class _SocksError(aiohttp.ClientError):
    pass


def _create_socks_connector(proxy_url: URL) -> aiohttp.BaseConnector:
    from aiohttp_socks import ProxyConnector

    return ProxyConnector(
        host=proxy_url.host or "",
        port=proxy_url.port or _DEFAULT_SOCKS_PORT,
        username=proxy_url.user,
        password=proxy_url.password,
        rdns=True,
    )


class _TlsContext(ssl.SSLContext):
    """Verifies the peer as `server_name`, if set. The SOCKS connector ignores aiohttp's own option for that."""

    server_name = ""

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if self.server_name:
            options["server_hostname"] = self.server_name
        return super().wrap_bio(*arguments, **options)


def _build_tls_context(options: ConnectionOptions) -> ssl.SSLContext:
    # Unlike `create_default_context` in Python 3.13, this requires no extensions that many clusters' CAs lack.
    context = _TlsContext(ssl.PROTOCOL_TLS_CLIENT)
    context.server_name = options.tls_server_name
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # An intermediate CA may be the trust anchor.
    if options.skips_tls_verification:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif options.ca_pem:
        try:
            context.load_verify_locations(cadata=options.ca_pem.decode("ascii", errors="ignore"))
        except (ssl.SSLError, ValueError):
            raise InvalidInputError("the kubeconfig's certificate authority is not a PEM certificate") from None
    else:
        context.load_default_certs()
    if options.client_pem:
        try:
            with NamedTemporaryFile(buffering=0) as file:  # OpenSSL loads a key only from a path.
                file.write(options.client_pem)
                context.load_cert_chain(file.name, password="")
        except ssl.SSLError:
            raise InvalidInputError(
                "the kubeconfig's client certificate and key are not a matching, unencrypted PEM pair"
            ) from None
        except OSError as error:
            raise InvalidInputError(
                f"cannot write the client certificate to a temporary file: {error.strerror}; set TMPDIR"
            ) from None
    return context


def format_basic_authorization(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


def parse_url(text: str, setting_name: str, schemes: Sequence[str] = ("https", "http")) -> URL:
    """Parse `text`, in which the scheme defaults to http. An error omits `text`, which may contain a password."""
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        # An @ after the authority means that an unescaped password was parsed as a port, a path or a query.
        if url.scheme in schemes and url.host and "@" not in url.raw_path_qs + url.raw_fragment:
            return url
    raise InvalidInputError(
        f"{setting_name} is not a URL such as {schemes[0]}://host:port; the scheme must be one of {', '.join(schemes)},"
        " and a password must be percent-encoded"
    )


def select_proxy_url(target_url: URL, configured_proxy: str = "") -> URL | None:
    """Return `configured_proxy`, else the environment's proxy for `target_url`. Loopback has none by default."""
    if configured_proxy:
        return parse_url(configured_proxy, "proxy-url", _PROXY_SCHEMES)
    variable_name = f"{target_url.scheme.upper()}_PROXY"
    proxy = _get_proxy_variable(variable_name)
    exclusions = ["127.0.0.0/8", "::1", "localhost", *_get_proxy_variable("NO_PROXY").lower().split(",")]
    if not proxy or any(_matches_exclusion(target_url, exclusion.strip()) for exclusion in exclusions):
        return None
    return parse_url(proxy, variable_name, _PROXY_SCHEMES)


def _get_proxy_variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _matches_exclusion(url: URL, exclusion: str) -> bool:
    """Match an entry of `NO_PROXY`: `*`, a CIDR, or an address or a domain with an optional port."""
    host = url.host or ""
    pattern = exclusion.removesuffix(f":{url.port}").strip("[]")
    with suppress(ValueError):
        return ip_address(host) in ip_network(pattern, strict=False)
    domain = pattern.removeprefix("*")  # A leading dot matches subdomains only.
    return pattern == "*" or host == domain or (bool(domain) and host.endswith("." + domain.removeprefix(".")))


def format_transport_error(error: BaseException) -> str:
    """Describe `error` without aiohttp's message, which could quote the request's credentials."""
    if isinstance(error, TimeoutError):
        return "the request timed out"
    if isinstance(error, _SocksError):
        return f"the SOCKS proxy failed: {error}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy responded with HTTP status {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"the proxy at {error.host}:{error.port} failed: {format_transport_error(error.os_error)}"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'reason', None) or 'unknown reason'})"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, aiohttp.InvalidURL | aiohttp.ClientResponseError):
        return "this is not the address of an API server"
    return "the connection was lost"
