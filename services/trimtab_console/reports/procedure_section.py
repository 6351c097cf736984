"""The section of a workload report that explains whether an eviction waits for the pod's replacement."""

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Action
from trimtab.cluster.surge import check_surge
from trimtab.scheduling.cache import get_representative_pods
from trimtab_console.formatters import format_sentence
from trimtab_console.report_schema import ReportStatus
from trimtab_console.reports.timeline import format_action_title
from trimtab_console.store.state import ConsoleState

_EVICT_FIRST_HEADLINE = "Any eviction comes before its replacement starts"


def build_procedure_status(state: ConsoleState, workload: WorkloadId, pods: list[Pod]) -> ReportStatus | None:
    """`pods` are the active pods of `workload`. Return `None` if there are none."""
    if not pods:
        return None
    open_actions = state.activity.action_history.list_open_actions(workload)
    if surges := [action for action in open_actions if action.is_surge]:
        details = tuple(f"{format_action_title(action)}." for action in surges)
        return ReportStatus("surging", "busy", "A surge is in progress", details)
    if released_pod := next((pod for pod in pods if pod.is_released), None):
        detail = (
            f"A surge released {released_pod.name} from its ReplicaSet, and has ended. If the evictor does not "
            "restore or evict the pod, run trimtab restore --surges-only."
        )
        return ReportStatus("released", "held", "A pod has no owner", (detail,))
    refusals = [
        check_surge(state.view, pod) for pod in get_representative_pods([pod for pod in pods if pod.ready] or pods)
    ]
    reasons = tuple(dict.fromkeys(f"No surge applies, since {refusal.reason}." for refusal in refusals if refusal))
    if all(refusals):
        return ReportStatus("evict-first", "quiet", _EVICT_FIRST_HEADLINE, reasons)
    if not state.settings.is_surge_enabled:
        return ReportStatus(
            "surge-off", "quiet", _EVICT_FIRST_HEADLINE, ("--surge would start the replacement first.",)
        )
    detail = "That needs quota and a node for a second copy; without them, the pod is evicted first."
    details = (detail, *_describe_last_fallback(state, workload))
    return ReportStatus("surge", "good", "A pod is evicted only once its replacement is available", details)


def _describe_last_fallback(state: ConsoleState, workload: WorkloadId) -> list[str]:
    """Return why the latest eviction of `workload` was no surge, which only the gate can determine."""
    for entry in reversed(state.activity.event_log.list_entries(workload)):
        if entry.kind == "action" and isinstance(action := entry.body, Action) and action.verb == "evict":
            reason = action.surge_refusal
            return [format_sentence(f"no surge applied to {action.pod}, since {reason}")] if reason else []
    return []
