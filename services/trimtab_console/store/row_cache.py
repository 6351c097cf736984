"""The rows of the workload table, refreshed when a page requests them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence, Set
from typing import TypeVar

from trimtab.api.objects import WorkloadId
from trimtab.stream.time_slice import wait_for_time_slice
from trimtab_console.store.pod_summary import PodSummaryCache
from trimtab_console.store.workload_rows import WorkloadRow

T = TypeVar("T")

_ROWS_PER_BATCH = 250
_ROW_TTL_S = 30.0  # rows also depend on the time and on the nodes, which invalidate nothing


def iter_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split `items` into batches that are small enough to process without yielding to the event loop."""
    return (items[start : start + _ROWS_PER_BATCH] for start in range(0, len(items), _ROWS_PER_BATCH))


class WorkloadRowCache:
    def __init__(
        self, summaries: PodSummaryCache, build_row: Callable[[WorkloadId, float], WorkloadRow | None]
    ) -> None:
        self._summaries, self._build_row = summaries, build_row
        self._rows: dict[WorkloadId, WorkloadRow] = {}
        self.dirty_workloads: set[WorkloadId] = set()
        self.dirty_namespaces: set[str] = set()
        self._last_full_refresh_s = 0.0
        self._refresh_lock = asyncio.Lock()

    def delete_row(self, workload: WorkloadId) -> None:
        self._rows.pop(workload, None)

    def prune_dirty_keys(self, existing_namespaces: Set[str]) -> None:
        """Drop the keys of deleted workloads and namespaces, which accumulate while no page is requested."""
        self.dirty_workloads &= self._summaries.by_workload.keys()
        self.dirty_namespaces &= existing_namespaces

    async def list_rows(self, now_s: float) -> list[WorkloadRow]:
        """Return all rows, refreshing them in batches, since the admission webhook may share the event loop."""
        summaries = self._summaries
        async with self._refresh_lock:
            for _ in range(len(summaries.dirty_workloads)):  # bounded, even if changes keep arriving
                if not summaries.dirty_workloads:
                    break
                summaries.refresh_batch(now_s)
                await wait_for_time_slice()
            workloads = [
                workload
                for workload in summaries.by_workload
                if workload in self.dirty_workloads or workload.namespace in self.dirty_namespaces
            ]
            if now_s >= self._last_full_refresh_s + _ROW_TTL_S:
                workloads, self._last_full_refresh_s = list(summaries.by_workload), now_s
            self.dirty_workloads, self.dirty_namespaces = set(), set()
            for batch in iter_batches(workloads):
                self._rows |= {workload: row for workload in batch if (row := self._build_row(workload, now_s))}
                await wait_for_time_slice()
            return list(self._rows.values())
