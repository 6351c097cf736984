"""Finds the events that the daily totals count, in actions, baselines and pod statuses."""

from collections.abc import Iterator

from trimtab.analysis.accounting.day_accumulator import CLUSTER_ROW, RowKey, TotalsEvent, build_event_id
from trimtab.api.objects import ContainerStatus, Pod, WorkloadId
from trimtab.api.records import Action, WorkloadBaseline
from trimtab.api.surge_actions import is_rollback
from trimtab.api.totals import TotalsColumn
from trimtab.api.verification_codes import VerificationCode
from trimtab.cluster.view import ClusterView, get_namespace_labels
from trimtab.units import DAY_S

_VERB_COLUMNS = {"evict": TotalsColumn.EVICTIONS, "resize": TotalsColumn.RESIZES}


def build_row_key(view: ClusterView, workload: WorkloadId) -> RowKey:
    """The labels of the workload override those of its pod template, which override those of its namespace."""
    labels = dict(get_namespace_labels(view, workload.namespace))
    if owner := view.get_workload(workload):
        labels |= owner.template_labels | owner.labels
    elif pods := view.list_workload_pods(workload):
        labels |= pods[0].labels
    return RowKey(workload.namespace, tuple(sorted(labels.items())))


def is_counted_phase(action: Action) -> bool:
    if action.dry_run or action.verb not in _VERB_COLUMNS:
        return False
    return action.phase == "done" or is_rollback(action) or _had_no_effect(action)


def _had_no_effect(action: Action) -> bool:
    """Return whether the pod stayed as it was after phase `done`, as it may in a replay."""
    return action.phase == "simulated" or (action.phase == "abandoned" and action.code == VerificationCode.NO_EFFECT)


def build_action_event(view: ClusterView, action: Action, time_s: float) -> TotalsEvent:
    """Return the event of a counted phase of `action`. It belongs to the day on which the action started."""
    event_id, retracted_id, column = build_event_id(action.id, "done"), "", _VERB_COLUMNS[action.verb]
    if _had_no_effect(action):
        event_id, retracted_id = build_event_id(action.id, "retraction"), event_id
    elif is_rollback(action):
        event_id, column = build_event_id(action.id, "rollback"), TotalsColumn.ROLLBACKS
    day = int((action.started_s or time_s) // DAY_S)
    return TotalsEvent(event_id, day, time_s, build_row_key(view, action.workload), column, retracted_id)


def build_freed_node_event(node_name: str, last_eviction_s: float) -> TotalsEvent:
    day = int(last_eviction_s // DAY_S)
    return TotalsEvent(build_event_id(node_name, day), day, last_eviction_s, CLUSTER_ROW, TotalsColumn.NODES_FREED)


def iter_size_rollbacks(
    view: ClusterView, previous: WorkloadBaseline, baseline: WorkloadBaseline, time_s: float
) -> Iterator[TotalsEvent]:
    """Yield an event for each failed canary or reverted HPA step that `baseline` has and `previous` lacks."""
    if not previous.sizes and not previous.canaries and not previous.hpa_sizing:
        return  # Compaction has removed its predecessor, so its failures may be old.
    for failure in sorted(_find_failures(baseline) - _find_failures(previous)):
        row = build_row_key(view, baseline.workload)
        event_id = build_event_id(*baseline.workload, failure)
        yield TotalsEvent(event_id, int(time_s // DAY_S), time_s, row, TotalsColumn.ROLLBACKS)


def _find_failures(baseline: WorkloadBaseline) -> set[tuple[str, float]]:
    """Identify each failure by the end of its backoff, which all floors from one failed canary share."""
    failures = {
        (f"canary/{state.node_type}", floor.retry_s)
        for state in baseline.canaries
        for floor in state.floors
        if floor.retry_s is not None
    }
    if (sizing := baseline.hpa_sizing) and sizing.phase == "reverted":
        failures.add(("hpa", sizing.backoff_until_s))
    return failures


def list_new_oom_kills(pod: Pod, previous_pod: Pod | None) -> list[tuple[str, float]]:
    """Return the container name and the time of each kill or memory eviction that only `pod` shows."""

    def list_kills(statuses: tuple[ContainerStatus, ...]) -> list[tuple[str, float]]:
        kills = (
            (status.name, status.evicted_s or (None if status.is_oom_inferred else status.oom_killed_s))
            for status in statuses
        )
        return [(name, killed_s) for name, killed_s in kills if killed_s is not None]

    known_kills = list_kills(previous_pod.container_statuses) if previous_pod else []
    return [kill for kill in list_kills(pod.container_statuses) if kill not in known_kills]
