"""A kubeconfig's `oidc` auth provider: its ID token, which is refreshed and saved when it expires."""

import base64
import os
import re
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote_plus

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from trimtab.errors import AccessDeniedError, InvalidInputError, UnavailableError
from trimtab.kube.connection import (
    TRANSPORT_ERRORS,
    ConnectionOptions,
    ConnectionPool,
    Headers,
    format_basic_authorization,
    format_transport_error,
    parse_url,
    select_proxy_url,
)
from trimtab.kube.kubeconfig import EntryLocation, save_auth_provider_config

_EXPIRY_MARGIN_S = 10.0  # as in client-go
_REQUEST_TIMEOUT_S = 15.0
_CA_KEY = "idp-certificate-authority"


class IdToken(NamedTuple):
    value: str
    refresh_at_s: float


class _Claims(Struct):
    exp: float = 0.0


class _IssuerResponse(Struct):
    """The fields that are used of the discovery document, the token response and the error response."""

    token_endpoint: str | None = None
    id_token: str | None = None
    refresh_token: str | None = None
    error: str | None = None


async def load_id_token(config: dict[str, str], user_location: EntryLocation) -> IdToken:
    """Return the `id-token` in `config`. If it has expired, obtain another and save it in the kubeconfig."""
    for key in ("idp-issuer-url", "client-id"):
        if not config.get(key):
            raise InvalidInputError(f"{user_location}: the oidc auth-provider requires {key}")
    if config.get("id-token"):
        id_token = _parse_id_token(config["id-token"], user_location)
        if id_token.refresh_at_s > time.time():
            return id_token
    if not config.get("refresh-token"):
        raise AccessDeniedError(f"{user_location} has no unexpired id-token and no refresh-token; log in again")
    if not os.access(user_location.path, os.W_OK):  # Checked first, since a refresh token may be single-use.
        raise InvalidInputError(f"{user_location}: the id-token has expired, and the file is not writable")
    tokens = await _refresh_tokens(config, user_location)
    save_auth_provider_config(user_location, tokens)
    return _parse_id_token(tokens["id-token"], user_location)


def _parse_id_token(token: str, user_location: EntryLocation) -> IdToken:
    try:
        _, payload, _ = token.split(".")
        claims = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims, strict=False)
    except (ValueError, msgspec.DecodeError):
        raise InvalidInputError(f"{user_location}: the id-token is not a JWT") from None
    return IdToken(token, claims.exp - _EXPIRY_MARGIN_S)


async def _refresh_tokens(config: dict[str, str], user_location: EntryLocation) -> dict[str, str]:
    """Return the new values of `id-token` and `refresh-token`."""
    error_prefix = f"cannot refresh the id-token of {user_location}"
    ca_data = config.get(f"{_CA_KEY}-data", "")
    ca_pem = user_location.read_pem(_CA_KEY, "" if ca_data else _get_absolute_path(config.get(_CA_KEY, "")), ca_data)
    issuer_url = parse_url(config["idp-issuer-url"], f"{user_location}: idp-issuer-url")
    client_id, client_secret = config["client-id"], config.get("client-secret", "")
    form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
    try:
        status, discovery = await _call_issuer(issuer_url / ".well-known/openid-configuration", ca_pem)
        if status != 200 or not discovery.token_endpoint:
            raise UnavailableError(
                f"{error_prefix}: the issuer's discovery has no token_endpoint (HTTP status {status})"
            )
        token_url = parse_url(discovery.token_endpoint, f"{error_prefix}: the issuer's token_endpoint")
        # An issuer takes the client's credentials either in the header or in the form.
        authorization = format_basic_authorization(quote_plus(client_id), quote_plus(client_secret))
        status, response = await _call_issuer(token_url, ca_pem, [("Authorization", authorization)], form)
        if status != 200:
            form |= {"client_id": client_id} | ({"client_secret": client_secret} if client_secret else {})
            status, response = await _call_issuer(token_url, ca_pem, (), form)
    except TRANSPORT_ERRORS as error:
        raise UnavailableError(f"{error_prefix}: cannot reach the issuer: {format_transport_error(error)}") from None
    if status != 200:
        error_code = f" ({response.error})" if re.fullmatch(r"[a-z_]+", response.error or "") else ""
        raise UnavailableError(f"{error_prefix}: the issuer responded with HTTP status {status}{error_code}")
    if not response.id_token:
        raise UnavailableError(f"{error_prefix}: the issuer returned no id_token; log in again with the openid scope")
    return {"id-token": response.id_token, "refresh-token": response.refresh_token or config["refresh-token"]}


def _get_absolute_path(reference: str) -> str:
    """Unlike the kubeconfig's other paths, the issuer's CA file is relative to the working directory."""
    return reference and str(Path(reference).absolute())


async def _call_issuer(
    url: URL, ca_pem: bytes, headers: Headers = (), form: dict[str, str] | None = None
) -> tuple[int, _IssuerResponse]:
    pool = ConnectionPool(ConnectionOptions(ca_pem=ca_pem, proxy_url=select_proxy_url(url)))
    timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_S)
    try:
        method = "POST" if form else "GET"
        async with await pool.send_request(
            method, str(url.with_user(None)), headers, data=form, timeout=timeout
        ) as response:
            try:
                return response.status, msgspec.json.decode(await response.read(), type=_IssuerResponse)
            except msgspec.DecodeError:
                return response.status, _IssuerResponse()
    finally:
        await pool.close()
