"""Refuses a disruption outside the workload's maintenance windows, unless it fixes an OOM kill."""

from collections.abc import Hashable

from trimtab.api.annotations import MAINTENANCE_WINDOW
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.policy import list_workload_vpas
from trimtab.cluster.view import ClusterView
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.disruption.maintenance_windows import parse_windows
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings


class MaintenanceWindowCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.is_disruptive and not candidate.is_urgent

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return check_maintenance_window(context.view, context.settings, context.workload, context.now_s)

    def affects_victim_selection(self, context: GateContext) -> bool:
        return True


def check_maintenance_window(
    view: ClusterView, settings: Settings, workload: WorkloadId, now_s: float
) -> Refusal | None:
    text = _resolve_window_text(view, settings, workload)
    try:
        windows = parse_windows(text)
    except InvalidInputError as error:
        reason = f"the annotation {MAINTENANCE_WINDOW} cannot be read, so the window counts as closed: {error}"
        return Refusal(RefusalCode.MAINTENANCE_WINDOW, reason)
    if not windows or any(window.is_open(now_s) for window in windows):
        return None
    reason, next_minute_s = f"waiting for the maintenance window {text}", (now_s // 60 + 1) * 60
    return Refusal(RefusalCode.MAINTENANCE_WINDOW, reason, until_s=next_minute_s)


def _resolve_window_text(view: ClusterView, settings: Settings, workload: WorkloadId) -> str:
    """Return the first value that is set: on `workload`, on its VPA object, on its namespace, or by the flag."""
    scopes = (
        view.get_workload(workload),
        *list_workload_vpas(view, workload),
        view.get_objects(Namespace).get(workload.namespace),
    )
    for scope in scopes:
        if scope and MAINTENANCE_WINDOW in scope.annotations:
            return scope.annotations[MAINTENANCE_WINDOW]
    return settings.maintenance_window
