"""What distinguishes the output of `kubectl cluster-info dump` from that of `kubectl get`."""

import re

from trimtab.errors import InvalidInputError

NAMESPACE_MARKER_KIND = "EventList"  # The command prints one per namespace. `kubectl get` prints only the kind List.
_LOG_START = re.compile(rb"\n==== START (logs for container \S+ of pod \S+ ====)")
_TRAILER = b"Cluster info dumped to standard output"  # of older releases


def remove_container_logs(data: bytes, file_name: str) -> bytes:
    """Replace each container's log, which follows its namespace's pods, with as many empty lines."""
    parts: list[bytes | memoryview] = []
    offset = 0
    while start_match := _LOG_START.search(data, offset):
        end_marker = b"==== END " + start_match[1]  # It starts a line only if the log ends with a newline.
        end_offset = data.find(end_marker, start_match.end())
        if end_offset < 0:
            line = data.count(b"\n", 0, start_match.end()) + 1
            raise InvalidInputError(f"{file_name}, line {line}: the file is truncated in this container's log")
        line_count = data.count(b"\n", start_match.start(), end_offset)
        parts += memoryview(data)[offset : start_match.start()], b"\n" * line_count
        offset = end_offset + len(end_marker)
    trailer_offset = data.find(b"\n" + _TRAILER, max(offset, len(data) - 2 * len(_TRAILER)))
    if not parts and trailer_offset < 0:
        return data
    return b"".join([*parts, memoryview(data)[offset : trailer_offset if trailer_offset >= 0 else None]])
