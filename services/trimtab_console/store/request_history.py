"""The history of each container's requests, or of its recommended requests."""

from array import array
from collections.abc import Callable

from trimtab.api.objects import RESOURCES, ResourceName, Resources, WorkloadId
from trimtab_console.report_schema import AmountChange

_MAX_CHANGES = 64
_CHANGES_PER_COMPACTION = 16
_MAX_UINT32 = 2**32 - 1
_STRIDE = 3  # seconds, millicores, KiB


class RequestHistory:
    """Changes are packed into integer arrays, since the recommendations of 10,000 workloads may change every hour."""

    def __init__(self) -> None:
        self._changes: dict[tuple[WorkloadId, str], array[int]] = {}

    def record_requests(self, workload: WorkloadId, container: str, requests: Resources, time_s: float) -> None:
        """Append `requests`, unless they equal the last change or `time_s` precedes it."""
        values = (time_s, requests.cpu_millicores or 0, (requests.memory_bytes or 0) // 1024)
        change = array("I", (min(max(int(value), 0), _MAX_UINT32) for value in values))
        changes = self._changes.setdefault((workload, container), change)
        if changes[-2:] != change[1:] and changes[-_STRIDE] <= change[0]:
            changes.extend(change)
            if len(changes) > _STRIDE * _MAX_CHANGES:
                _compact_changes(changes)

    def list_changes(self, workload: WorkloadId, container: str, resource: ResourceName) -> list[AmountChange]:
        changes = self._changes.get((workload, container), array("I"))
        times_s, amounts = changes[::_STRIDE], changes[1 + RESOURCES.index(resource) :: _STRIDE]
        unit = 1 if resource == "cpu" else 1024
        return [AmountChange(time_s, amount * unit or None) for time_s, amount in zip(times_s, amounts, strict=True)]

    def create_snapshot(self) -> list[tuple[WorkloadId, str, bytes]]:
        return [(*key, changes.tobytes()) for key, changes in self._changes.items()]

    def restore_snapshot(self, snapshot: list[tuple[WorkloadId, str, bytes]]) -> None:
        self._changes = {(workload, container): array("I", data) for workload, container, data in snapshot}

    def prune_deleted(self, has_workload: Callable[[WorkloadId], bool]) -> None:
        self._changes = {key: changes for key, changes in self._changes.items() if has_workload(key[0])}


def _compact_changes(changes: "array[int]") -> None:
    """Delete the changes with the shortest duration, except the first and the `_CHANGES_PER_COMPACTION` latest."""
    offsets = range(_STRIDE, len(changes) - _STRIDE * _CHANGES_PER_COMPACTION, _STRIDE)
    offsets_by_duration = sorted(offsets, key=lambda offset: changes[offset + _STRIDE] - changes[offset])
    for offset in sorted(offsets_by_duration[:_CHANGES_PER_COMPACTION], reverse=True):
        del changes[offset : offset + _STRIDE]
