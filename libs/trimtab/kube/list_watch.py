"""Paginated lists and watches, on undecoded objects."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

import msgspec
from msgspec import Raw, field

from trimtab.errors import UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.conversion.common import ApiStruct, RawObject, decode_json_as
from trimtab.kube.kinds import ApiResource
from trimtab.kube.responses import ApiResponse, ApiStatusError
from trimtab.units import MIB

PAGE_SIZE = 500
LIST_TIMEOUT_S = 65.0  # The server times out after a minute, and its response gives the cause.
WATCH_GRACE_S = 5.0
MAX_EVENT_BYTES = 64 * MIB  # etcd stores at most a few MiB


class _ListMeta(ApiStruct):
    resource_version: str = ""
    continue_token: str = field(default="", name="continue")


class _ObjectList(ApiStruct):
    metadata: _ListMeta
    items: list[RawObject] | None = None


class _WatchObject(RawObject):
    code: Raw = Raw(b"500")  # `code` and `message` are set in an ERROR event.
    message: Raw = Raw(b'"the watch failed"')


class _WatchEvent(ApiStruct):
    type: str
    object: _WatchObject


class WatchBatch(NamedTuple):
    items: list[tuple[RawObject, bool]]  # each with whether it exists, in the order of their changes
    resource_version: str  # from which a watch can resume


_decode_list = msgspec.json.Decoder(_ObjectList).decode
_decode_events = msgspec.json.Decoder(_WatchEvent).decode_lines


async def list_pages(kube: KubeClient, kind: ApiResource, namespace: str = "") -> AsyncIterator[WatchBatch]:
    """Yield the pages of one consistent list. Raises `ApiStatusError`, with status 410 if the list has expired."""
    params: dict[str, str | int] = {"limit": PAGE_SIZE, **_build_selector_params(kind)}
    while True:
        response = await kube.send_request("GET", kind.build_path(namespace), params=params, timeout_s=LIST_TIMEOUT_S)
        if not response.ok:
            raise ApiStatusError(f"list {kind.plural}", response)
        try:
            page = _decode_list(response.body)
        except (ValueError, RecursionError) as error:
            raise UnavailableError(f"{kube.server} did not return a list of {kind.plural}: {error}") from error
        yield WatchBatch([(item, True) for item in page.items or ()], page.metadata.resource_version)
        if not page.metadata.continue_token:
            return
        params["continue"] = page.metadata.continue_token


async def watch_resource(
    kube: KubeClient, kind: ApiResource, resource_version: str, duration_s: int
) -> AsyncGenerator[WatchBatch]:
    """Yield an empty batch once the server accepts the watch, then the changes after `resource_version`.

    The server ends the watch after `duration_s`, so a longer time without data means that the connection hangs. Raises
    `ApiStatusError`, with status 410 if a relist is required.
    """
    params: dict[str, str | int] = {
        "watch": "true",
        "resourceVersion": resource_version,
        "allowWatchBookmarks": "true",
        "timeoutSeconds": duration_s,
        **_build_selector_params(kind),
    }
    async with kube.open_stream(kind.build_path(), params, duration_s + WATCH_GRACE_S) as chunks:
        yield WatchBatch([], resource_version)
        buffer = bytearray()
        async for chunk in chunks:
            buffer += chunk
            if b"\n" not in chunk:
                if len(buffer) > MAX_EVENT_BYTES:
                    raise _build_relist_error(kind, "an event is larger than any object can be")
                continue
            end_index = buffer.rindex(b"\n") + 1
            lines = bytes(buffer[:end_index])
            del buffer[:end_index]
            if batch := _decode_batch(kind, lines):
                yield batch


def _decode_batch(kind: ApiResource, lines: bytes) -> WatchBatch | None:
    try:
        events = _decode_events(lines)
        for event in events:
            if event.type == "ERROR":
                status = msgspec.json.encode({"message": event.object.message})
                raise ApiStatusError(
                    f"watch {kind.plural}", ApiResponse(decode_json_as(event.object.code, int), status)
                )
        items: list[tuple[RawObject, bool]] = [
            (event.object, event.type != "DELETED") for event in events if event.type != "BOOKMARK"
        ]
        return (
            WatchBatch(items, decode_json_as(events[-1].object.metadata, _ListMeta).resource_version)
            if events
            else None
        )
    except (ValueError, RecursionError) as error:
        raise _build_relist_error(kind, f"an event cannot be read: {error}") from error


def _build_relist_error(kind: ApiResource, cause: str) -> ApiStatusError:
    return ApiStatusError(f"watch {kind.plural}", ApiResponse(410, msgspec.json.encode({"message": cause})))


def _build_selector_params(kind: ApiResource) -> dict[str, str]:
    selectors = {"fieldSelector": kind.field_selector, "labelSelector": kind.label_selector}
    return {name: selector for name, selector in selectors.items() if selector}
