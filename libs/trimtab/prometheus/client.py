"""A client of Prometheus' query API, with retries and a concurrency limit."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.files.reader import read_secret
from trimtab.prometheus.sigv4 import SigV4Signer
from trimtab.prometheus.source import PrometheusSource

T = TypeVar("T")
_TIMEOUT = aiohttp.ClientTimeout(total=150, sock_connect=10)  # Prometheus' own query timeout is 120 s.
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_RETRY_DELAYS_S = (0.5, 2.0, 8.0)
_MAX_CONCURRENT_QUERIES = 2
_MAX_MESSAGE_LENGTH = 500
# The PromQL engine's annotations concern the expression. Any other warning comes from storage: a failed remote read
# (Prometheus), store (Thanos) or ingester (Cortex), or a truncated result.
_ANNOTATION_PATTERN = re.compile(r"PromQL (info|warning)|[0-9]+ more info annotations omitted")


class PrometheusSeries(msgspec.Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, float] = (0, 0)  # Time and value, from an instant query.
    values: list[tuple[float, float]] = []  # From a range query.


def get_pod_and_container(series: PrometheusSeries) -> tuple[str, str]:
    return series.metric.get("pod", ""), series.metric.get("container", "")


class _QueryResult(msgspec.Struct):
    result: list[PrometheusSeries]


class _SuccessResponse(msgspec.Struct, Generic[T]):
    data: T
    warnings: list[str] | None = None
    is_partial: bool = msgspec.field(default=False, name="isPartial")  # VictoriaMetrics sets this instead.


ResponseT = TypeVar("ResponseT", bound=_SuccessResponse[Any])


class _ErrorResponse(msgspec.Struct):
    error: str = ""
    message: str = ""  # From AWS.


class _RetryableError(UnavailableError):
    """The server is overloaded, or its response lacks part of the data."""


class PrometheusClient:
    def __init__(self, source: PrometheusSource, session: aiohttp.ClientSession) -> None:
        self.source = source
        self._session = session
        self._signer = SigV4Signer(source.aws_region) if source.aws_region else None
        self._query_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_QUERIES)

    async def query_instant(self, query: str, time_s: float) -> list[PrometheusSeries]:
        return (
            await self._fetch_json("query", _SuccessResponse[_QueryResult], {"query": query, "time": time_s})
        ).data.result

    async def query_range(self, query: str, start_s: float, end_s: float) -> list[PrometheusSeries]:
        parameters = {"query": query, "start": start_s, "end": end_s, "step": self.source.step_s}
        return (await self._fetch_json("query_range", _SuccessResponse[_QueryResult], parameters)).data.result

    async def get_label_values(self, label: str, selector: str, start_s: float, end_s: float) -> list[str]:
        parameters = {"match[]": selector, "start": start_s, "end": end_s}
        return (
            await self._fetch_json(f"label/{label}/values", _SuccessResponse[list[str] | None], parameters)
        ).data or []

    async def list_label_names(self, selector: str, start_s: float, end_s: float) -> list[str]:
        parameters = {"match[]": selector, "start": start_s, "end": end_s}
        return (await self._fetch_json("labels", _SuccessResponse[list[str] | None], parameters)).data or []

    async def _fetch_json(self, path: str, response_type: type[ResponseT], parameters: dict[str, object]) -> ResponseT:
        """Return a complete response, or raise `UnavailableError`. Retry after overload and partial responses."""
        async with self._query_semaphore:
            for delay_s in _RETRY_DELAYS_S:
                try:
                    return self._decode_response(*await self._send_request(path, parameters), response_type)
                except _RetryableError:
                    await asyncio.sleep(delay_s)
            return self._decode_response(*await self._send_request(path, parameters), response_type)

    def _decode_response(self, status: int, body: bytes, response_type: type[ResponseT]) -> ResponseT:
        url = self.source.redacted_url
        if status != 200:
            error_type = _RetryableError if status in _RETRYABLE_STATUSES else UnavailableError
            raise error_type(f"Prometheus at {url} answered {status}: {self._describe_http_error(status, body)}")
        try:
            response: ResponseT = msgspec.json.decode(body, type=response_type, strict=False)
        except msgspec.DecodeError as error:
            raise UnavailableError(f"{url} did not return a Prometheus API response: {error}") from error
        warnings = [warning for warning in response.warnings or () if not _ANNOTATION_PATTERN.match(warning)]
        if warnings or response.is_partial:
            cause = "; ".join(warnings)[:_MAX_MESSAGE_LENGTH] or "isPartial is true, so a storage node is unavailable"
            raise _RetryableError(f"Prometheus at {url} returned a partial response: {cause}")
        return response

    def _describe_http_error(self, status: int, body: bytes) -> str:
        try:
            response = msgspec.json.decode(body, type=_ErrorResponse)
        except (msgspec.DecodeError, UnicodeDecodeError):
            response = _ErrorResponse()
        message = (response.error or response.message)[:_MAX_MESSAGE_LENGTH] or "the response has no error message"
        if status in (401, 403):
            if self._signer:
                return f"check --prometheus-aws-region and the AWS credentials: {message.splitlines()[0]}"
            return "check --prometheus-token-file, or --prometheus-username and its password"
        if status == 404 or 300 <= status < 400:
            return "give the address that /api/v1/query is under, with any path prefix"
        return message

    async def _send_request(self, path: str, parameters: dict[str, object]) -> tuple[int, bytes]:
        source = self.source
        # SigV4 signs the query in RFC 3986 encoding, so the URL is sent exactly as it is encoded here.
        base_url = URL(f"{source.redacted_url.rstrip('/')}/api/v1/{path}")
        url = f"{base_url}?{urlencode(parameters, quote_via=quote)}"
        auth_headers = {"Authorization": f"Bearer {read_secret(source.token_file)}"} if source.token_file else {}
        if self._signer:
            auth_headers = await asyncio.to_thread(self._signer.build_headers, url)
        try:
            # Redirects are disabled, because they could send the credentials to another host.
            async with self._session.get(
                URL(url, encoded=True), headers=source.headers | auth_headers, allow_redirects=False
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(
                f"cannot reach Prometheus at {source.redacted_url}: {str(error) or 'request timed out'}"
            ) from error


@asynccontextmanager
async def open_client(source: PrometheusSource) -> AsyncIterator[PrometheusClient]:
    try:
        ssl_context = ssl.create_default_context(cafile=source.ca_file)
    except OSError as error:
        raise InvalidInputError(f"cannot use {source.ca_file} as a CA file: {error.strerror}") from error
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=ssl_context), timeout=_TIMEOUT) as session:
        yield PrometheusClient(source, session)
