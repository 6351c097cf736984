"""Selects the rows of the workload list and of its exports."""

from trimtab.api.objects import WorkloadId
from trimtab_console.store.state import ConsoleState
from trimtab_console.store.workload_rows import WorkloadRow, build_empty_row
from trimtab_console.store.workload_search import find_pod_workloads, iter_top_level_workloads


def search_rows(
    state: ConsoleState, rows: list[WorkloadRow], search_text: str, namespace: str, *, includes_empty: bool
) -> list[WorkloadRow]:
    """Return the `rows` in `namespace` that match every word of `search_text`. An empty argument matches all.

    A word matches part of `namespace/name` or the kind, or a pod's name. If it matches no workload in these ways, it
    matches part of a pod's name. Workloads without pods are included in a search, and if `includes_empty`.
    """
    words = set(search_text.lower().split())
    if not words and not includes_empty:
        return [row for row in rows if row.namespace == namespace] if namespace else rows
    rows_by_workload = {WorkloadId(row.namespace, row.kind, row.name): row for row in rows}
    workloads = {*rows_by_workload, *iter_top_level_workloads(state.view)}
    matches: set[WorkloadId] | None = None
    for word in words:
        word_matches = {
            workload
            for workload in workloads
            if word in f"{workload.namespace}/{workload.name} {workload.kind}".lower()
        }
        word_matches |= find_pod_workloads(state.view, state.deleted_pods, word, matches_substring=not word_matches)
        if not (matches := word_matches if matches is None else matches & word_matches):
            break
    return [
        rows_by_workload.get(workload) or build_empty_row(workload)
        for workload in (workloads if matches is None else matches)
        if namespace in ("", workload.namespace)
    ]
