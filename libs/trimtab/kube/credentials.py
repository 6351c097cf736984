"""Finds the cluster and the credentials in the same way as `kubectl`."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from yarl import URL

from trimtab.errors import InvalidInputError
from trimtab.kube.connection import (
    ConnectionOptions,
    Headers,
    format_basic_authorization,
    parse_url,
    select_proxy_url,
)
from trimtab.kube.exec_plugin import run_exec_plugin
from trimtab.kube.kubeconfig import EntryLocation, MergedKubeconfig, SelectedContext, User
from trimtab.kube.kubernetes_asyncio_compat import ConfigException, Configuration, load_incluster_config
from trimtab.kube.oidc import load_id_token

_SERVICE_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_RELOAD_INTERVAL_S = 60.0  # token files and certificates rotate
_HEADER_NAME_PUNCTUATION = "!#$&'*+^`|"  # what `quote` must keep in addition to its defaults


class KubeCredentials(NamedTuple):
    server: str  # with no user information and no trailing slash
    connection_options: ConnectionOptions
    headers: Headers
    context: str | None
    lifetime_s: float
    namespace: str  # of the context or the service account
    warnings: tuple[str, ...] = ()  # about settings that have no effect, in `kubectl` too


@dataclass(frozen=True)
class _Authentication:
    authorization: str = field(default="", repr=False)
    client_pem: bytes = field(default=b"", repr=False)
    lifetime_s: float | None = None  # `None` means `_RELOAD_INTERVAL_S`.


async def load_credentials(kubeconfig: Path | None, context: str | None) -> KubeCredentials:
    """Load from `kubeconfig`, else `KUBECONFIG`, else `~/.kube/config`, else the pod's service account."""
    explicit_paths = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
    entries = [explicit_paths] if kubeconfig else (explicit_paths or "~/.kube/config").split(os.pathsep)
    paths = _list_existing_paths(entries)
    if explicit_paths and not paths:
        raise InvalidInputError(f"the kubeconfig {explicit_paths} does not exist")
    merged_kubeconfig = MergedKubeconfig(paths)
    if not merged_kubeconfig.is_empty:
        return await _load_context_credentials(merged_kubeconfig.select_context(context))
    # With an empty file that was named explicitly, the pod's own cluster is unlikely to be the intended one.
    if explicit_paths:
        raise InvalidInputError(f"the kubeconfig {explicit_paths} is empty")
    if context or "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise InvalidInputError("no cluster is configured: pass --kubeconfig, set KUBECONFIG or create ~/.kube/config")
    return _load_service_account_credentials()


def _list_existing_paths(entries: list[str]) -> list[Path]:
    try:
        return [path for entry in entries if entry and (path := Path(entry).expanduser()).exists()]
    except OSError as error:
        raise InvalidInputError(f"cannot read the kubeconfig {error.filename}: {error.strerror}") from None


def _load_service_account_credentials() -> KubeCredentials:
    configuration = Configuration()
    try:
        load_incluster_config(configuration, try_refresh_token=False)
        ca_pem = Path(str(configuration.ssl_ca_cert)).read_bytes()
    except (ConfigException, OSError) as error:
        raise InvalidInputError(f"cannot use this pod's service account: {error}") from error
    server_url = parse_url(str(configuration.host), "KUBERNETES_SERVICE_HOST")
    namespace = "default"
    with suppress(OSError):
        namespace = _SERVICE_ACCOUNT_NAMESPACE.read_text().strip()
    return KubeCredentials(
        _format_server(server_url),
        ConnectionOptions(ca_pem=ca_pem, proxy_url=select_proxy_url(server_url)),
        [("Authorization", configuration.api_key["BearerToken"].strip())],
        None,
        _RELOAD_INTERVAL_S,
        namespace,
    )


async def _load_context_credentials(context: SelectedContext) -> KubeCredentials:
    cluster, location, warnings = context.cluster, context.cluster_location, list(context.warnings)
    server_url = parse_url(cluster.server, f"{location}: server")
    proxy_url = select_proxy_url(server_url, cluster.proxy_url)
    ca_pem = location.read_pem(
        "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
    )
    user, authentication = context.user, _Authentication()
    if server_url.scheme == "https":
        authentication = await _authenticate_user(context, ca_pem)
    elif any((user.token, user.token_file, user.username, user.has_client_certificate, user.exec, user.auth_provider)):
        warnings.append(f"{context.user_location}: its credentials are not sent, since the server's URL is not https")
    authorization = authentication.authorization
    if server_url.user or server_url.password:
        if authorization:
            warnings.append(f"{context.user_location}: the credentials in the server's URL take precedence")
        authorization = format_basic_authorization(server_url.user or "", server_url.password or "")
    headers = [*([("Authorization", authorization)] if authorization else []), *_iter_impersonation_headers(user)]
    for name, value in headers:
        if not value.isprintable():
            raise InvalidInputError(f"{context.user_location}: the value for {name} contains a control character")
    options = ConnectionOptions(
        ca_pem=ca_pem,
        client_pem=authentication.client_pem,
        tls_server_name=cluster.tls_server_name,
        skips_tls_verification=cluster.insecure_skip_tls_verify,
        proxy_url=proxy_url,
        disables_compression=cluster.disable_compression,
    )
    lifetime_s = authentication.lifetime_s or _RELOAD_INTERVAL_S
    return KubeCredentials(
        _format_server(server_url), options, headers, context.name, lifetime_s, context.namespace, tuple(warnings)
    )


def _format_server(url: URL) -> str:
    return str(url.with_user(None).with_query(None).with_fragment(None)).rstrip("/")


async def _authenticate_user(context: SelectedContext, ca_pem: bytes) -> _Authentication:
    """A token or a password takes precedence over both kinds of plugin, and a client certificate over `exec`."""
    user, location, client_pem = context.user, context.user_location, b""
    if user.has_client_certificate:
        certificate_pem = location.read_pem("client-certificate", user.client_certificate, user.client_certificate_data)
        client_pem = certificate_pem + b"\n" + location.read_pem("client-key", user.client_key, user.client_key_data)
    if user.token or user.token_file:
        return _Authentication(f"Bearer {_read_token(user, location)}", client_pem)
    if user.username:
        return _Authentication(format_basic_authorization(user.username, user.password), client_pem)
    if user.auth_provider:
        id_token = await load_id_token(user.auth_provider.config, location)
        lifetime_s = min(max(id_token.refresh_at_s - time.time(), 1.0), _RELOAD_INTERVAL_S)
        return _Authentication(f"Bearer {id_token.value.strip()}", client_pem, lifetime_s)
    if not user.exec or client_pem:
        return _Authentication("", client_pem)
    credential = await run_exec_plugin(user.exec, location, context.cluster, ca_pem)
    if credential.client_key_data:
        client_pem = f"{credential.client_certificate_data}\n{credential.client_key_data}".encode()
    lifetime_s = math.inf  # With no expiry, the credential is valid until the server rejects it.
    if credential.expiration_timestamp:
        remaining_s = credential.expiration_timestamp.timestamp() - time.time()
        lifetime_s = max(remaining_s / 2, remaining_s - 30, 1.0)
    return _Authentication(credential.token and f"Bearer {credential.token.strip()}", client_pem, lifetime_s)


def _read_token(user: User, location: EntryLocation) -> str:
    """Return the content of `tokenFile`. `token` applies only if that file is not set, unreadable or empty."""
    cause = "it is empty"
    try:
        if user.token_file and (token := location.resolve_path(user.token_file).read_bytes().strip()):
            return token.decode(errors="replace")
    except OSError as error:
        cause = str(error.strerror)
    if not user.token:
        raise InvalidInputError(f"{location}: cannot read the file of tokenFile: {cause}")
    return user.token.strip()


def _iter_impersonation_headers(user: User) -> Iterator[tuple[str, str]]:
    if user.as_user:
        yield "Impersonate-User", user.as_user
    if user.as_uid:
        yield "Impersonate-Uid", user.as_uid
    for group in user.as_groups:
        yield "Impersonate-Group", group
    for key, values in user.as_user_extra.items():
        for value in values:
            yield f"Impersonate-Extra-{quote(key, safe=_HEADER_NAME_PUNCTUATION)}", value
