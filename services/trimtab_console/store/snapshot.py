"""What the embedded console keeps across a restart. Its size is bounded by the retention of each store."""

import cramjam
import msgspec
import structlog

from trimtab.api.objects import WorkloadId
from trimtab.errors import InvalidInputError
from trimtab_console.store.event_log import EventLogEntry
from trimtab_console.store.state import ConsoleState
from trimtab_console.store.usage_history import UsageHistory, UsageSnapshot

log = structlog.get_logger()


class _ConsoleSnapshot(msgspec.Struct):
    usage: UsageSnapshot
    requests: list[tuple[WorkloadId, str, bytes]]
    recommendations: list[tuple[WorkloadId, str, bytes]]
    observations: list[EventLogEntry]
    deleted_pods: list[tuple[str, WorkloadId]]


def encode_state(state: ConsoleState) -> bytes:
    snapshot = _ConsoleSnapshot(
        state.usage.create_snapshot(),
        state.sizing.request_history.create_snapshot(),
        state.sizing.recommendation_history.create_snapshot(),
        state.activity.event_log.list_observations(),
        [(pod_name, workload) for (_, pod_name), workload in state.deleted_pods.workloads.items()],
    )
    return msgspec.msgpack.encode(snapshot)


def restore_state(state: ConsoleState, data: bytes) -> None:
    """Load `data` into the new `state`. No decision depends on it, so an unreadable snapshot is only logged."""
    try:
        snapshot = msgspec.msgpack.decode(data, type=_ConsoleSnapshot)
        state.usage = UsageHistory.from_snapshot(snapshot.usage)
    except (ValueError, cramjam.DecompressionError, InvalidInputError) as error:
        log.warning("console snapshot unreadable; charts start empty", cause=str(error))
        return
    state.sizing.request_history.restore_snapshot(snapshot.requests)
    state.sizing.recommendation_history.restore_snapshot(snapshot.recommendations)
    state.activity.event_log.restore_entries(snapshot.observations)
    for pod_name, workload in snapshot.deleted_pods:
        state.deleted_pods.add_pod(pod_name, workload)
