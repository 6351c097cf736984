"""The sources of OAUTHBEARER tokens: a file, an OAuth token endpoint, and AWS credentials for MSK."""

import asyncio
import base64
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from urllib.parse import quote_plus

import msgspec
import structlog

from trimtab.aws import AwsCredentialsProvider
from trimtab.errors import UnavailableError
from trimtab.files.reader import read_secret

_ENDPOINT_TIMEOUT_S = 5
_MAX_TOKEN_REUSE_S = 300.0  # so that a revoked token is replaced long before it expires
_MSK_TOKEN_LIFETIME_S = 900

log = structlog.get_logger()


class TokenSource(Protocol):
    async def fetch_token(self) -> str:
        """Return an unexpired token, or raise `TrimtabError`. Called for each connection, from several event loops."""


@dataclass(frozen=True)
class FileTokenSource:
    path: Path

    async def fetch_token(self) -> str:
        return read_secret(self.path)


class _TokenResponse(msgspec.Struct):
    access_token: str = ""
    expires_in: float = 0.0
    error: str = ""


@dataclass
class ClientCredentialsTokenSource:
    """The client credentials grant of RFC 6749, section 4.4. `ca_file` is trusted in addition to the system's CAs."""

    url: str
    client_id: str
    client_secret: str = field(repr=False)
    scope: str | None = None
    ca_file: Path | None = None
    _token: str = field(default="", init=False, repr=False)
    _refresh_s: float = field(default=0.0, init=False)
    _expiry_s: float = field(default=0.0, init=False)

    async def fetch_token(self) -> str:
        if (now_s := time.monotonic()) < self._refresh_s:
            return self._token
        try:
            response = await self._request_token()
        except UnavailableError as error:
            if time.monotonic() >= self._expiry_s:
                raise
            log.warning("Kafka token not refreshed; using the previous one", cause=str(error))
        else:
            self._token, self._expiry_s = response.access_token, now_s + response.expires_in
        self._refresh_s = now_s + min((self._expiry_s - now_s) / 2, _MAX_TOKEN_REUSE_S)
        return self._token

    async def _request_token(self) -> _TokenResponse:
        import aiohttp

        credentials = base64.b64encode(f"{quote_plus(self.client_id)}:{quote_plus(self.client_secret)}".encode())
        error_prefix = f"cannot get a token from --kafka-token-url {self.url}"
        try:
            ssl_context = ssl.create_default_context()
            if self.ca_file:
                ssl_context.load_verify_locations(self.ca_file)
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_ENDPOINT_TIMEOUT_S)) as session,
                session.post(
                    self.url,
                    data={"grant_type": "client_credentials"} | ({"scope": self.scope} if self.scope else {}),
                    headers={"Authorization": f"Basic {credentials.decode()}", "Accept": "application/json"},
                    ssl=ssl_context,
                    allow_redirects=False,
                ) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise UnavailableError(f"{error_prefix}: {str(error) or 'request timed out'}") from error
        try:
            # Not strict, since some servers send `expires_in` as a string.
            token_response = msgspec.json.decode(body, type=_TokenResponse, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError):
            token_response = _TokenResponse()
        if response.status != 200 or not token_response.access_token:
            cause = token_response.error or "no access_token in the response"
            raise UnavailableError(f"{error_prefix}: HTTP {response.status}, {cause}")
        return token_response


class MskIamTokenSource:
    """MSK's token is a presigned URL for the action `kafka-cluster:Connect`. Nothing is sent to that URL."""

    def __init__(self, region: str) -> None:
        self._region = region
        self._credentials_provider = AwsCredentialsProvider("--kafka-aws-region")

    async def fetch_token(self) -> str:
        url = await asyncio.to_thread(self._presign_url)
        return base64.urlsafe_b64encode(f"{url}&User-Agent=trimtab".encode()).decode().rstrip("=")

    def _presign_url(self) -> str:
        from botocore.auth import SigV4QueryAuth
        from botocore.awsrequest import AWSRequest

        credentials = self._credentials_provider.load_credentials()
        request = AWSRequest(
            "GET", f"https://kafka.{self._region}.amazonaws.com/", params={"Action": "kafka-cluster:Connect"}
        )
        SigV4QueryAuth(credentials, "kafka-cluster", self._region, expires=_MSK_TOKEN_LIFETIME_S).add_auth(request)
        return str(request.url)
