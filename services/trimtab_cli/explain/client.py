"""Fetches a report from a running console."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from trimtab.api.codec import is_unknown_value_error
from trimtab.api.records import Action
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab_console.report_schema import WorkloadReport

BodyT = TypeVar("BodyT")

_TIMEOUT_S = 30.0
_MAX_RESPONSE_BYTES = 2**26


class _ConsoleErrorBody(msgspec.Struct):
    error: str


class _UntypedTimeline(msgspec.Struct):
    timeline: list[dict[str, Any]]


def fetch_report(server: str, namespace: str, name: str, kind: str = "") -> WorkloadReport:
    path = "/".join(quote(part, safe="") for part in (namespace, kind, name) if part)
    return fetch_json(server, f"/api/workloads/{path}", _decode_report)


def fetch_json(server: str, path: str, decode_body: Callable[[bytes], BodyT]) -> BodyT:
    server = _normalize_server_url(server)
    status, body = _send_get_request(server, path)
    try:
        if status in (400, 404):
            raise InvalidInputError(msgspec.json.decode(body, type=_ConsoleErrorBody).error)
        return decode_body(body)
    except (msgspec.DecodeError, RecursionError):
        raise UnavailableError(
            f"{server} is not a Trimtab console (HTTP {status}); give the console's address as --server"
        ) from None


def _decode_report(body: bytes) -> WorkloadReport:
    """An event whose action has an enum value of a later release keeps its texts, and loses only `action`."""
    document = msgspec.json.decode(body, type=dict[str, Any])
    events = []
    for event in msgspec.convert(document, _UntypedTimeline).timeline:
        try:
            msgspec.convert(event.get("action"), Action | None)
        except msgspec.ValidationError as error:
            if not is_unknown_value_error(error):
                raise
            event["action"] = None
        events.append(event)
    return msgspec.convert(document | {"timeline": events}, WorkloadReport)


def _normalize_server_url(server: str) -> str:
    url = server.rstrip("/") if "://" in server else f"http://{server.rstrip('/')}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url
    except ValueError:
        pass
    raise InvalidInputError("--server must be a URL without a password, such as http://127.0.0.1:8080")


def _send_get_request(server: str, path: str) -> tuple[int, bytes]:
    # A console is local or port-forwarded, where a proxy from the environment could not reach it.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(server + path, timeout=_TIMEOUT_S) as response:
            return response.status, response.read(_MAX_RESPONSE_BYTES)
    except urllib.error.HTTPError as response:
        return response.code, response.read(_MAX_RESPONSE_BYTES)
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        reason = getattr(error, "reason", error)
        raise UnavailableError(
            f"cannot reach a console at {server} ({getattr(reason, 'strerror', None) or reason}); "
            "start `trimtab run`, or give --server, --kafka or --recording"
        ) from error
