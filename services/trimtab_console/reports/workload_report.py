"""Builds the report on one workload."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, Container, Pod, Resources, WorkloadId
from trimtab_console.report_schema import (
    ContainerReport,
    PlanStep,
    ReportStatus,
    ResourceSeries,
    WorkloadReport,
    ZonePodCounts,
)
from trimtab_console.reports.cluster_health import list_notices
from trimtab_console.reports.procedure_section import build_procedure_status
from trimtab_console.reports.remedies import build_remedy_command
from trimtab_console.reports.report_section import ReportSection, find_workload_blocker
from trimtab_console.reports.sizing_section import build_sizing_section
from trimtab_console.reports.spread_section import build_spread_section
from trimtab_console.reports.timeline import build_timeline_event
from trimtab_console.store.pod_summary import get_node_zone, list_active_pods
from trimtab_console.store.state import ConsoleState
from trimtab_console.store.workload_lookup import find_workload

_MAX_PLAN_STEPS = 12
_NO_PODS_SECTION = ReportSection(ReportStatus("no-pods", "quiet", "Nothing to do: it has no running pod"))


def build_workload_report(
    state: ConsoleState, now_s: float, namespace: str, name: str, kind: str = ""
) -> WorkloadReport:
    """Raise `InvalidInputError` unless `name` and `kind` match exactly one workload in `namespace`."""
    workload = find_workload(state, namespace, name, kind, now_s)
    summary, row = state.summaries.get_summary(workload, now_s), state.build_row(workload, now_s)
    containers = summary.iter_containers() if summary else ()
    pods = sorted(list_active_pods(state.view, workload), key=lambda pod: pod.name)
    sizing_section = build_sizing_section(state, workload, pods, now_s) if pods else _NO_PODS_SECTION
    spread_section = build_spread_section(state, workload, pods, now_s) if pods else _NO_PODS_SECTION
    plan = _merge_plans(spread_section.plan, sizing_section.plan)
    procedure = build_procedure_status(state, workload, pods)

    def add_command(status: ReportStatus) -> ReportStatus:
        return replace(status, command=build_remedy_command(state, workload, pods, status.code))

    return WorkloadReport(
        *workload,
        now_s=now_s,
        stale_reason=state.view.get_stale_reason(now_s),
        pod_count=len(pods),
        ready_count=sum(pod.ready for pod in pods),
        blocker=find_workload_blocker(state, workload, now_s),
        size=add_command(sizing_section.status),
        spread=add_command(spread_section.status),
        risks=list(row.risks) if row else [],
        containers=[_build_container_report(state, workload, container, now_s) for container in containers],
        zones=_count_pods_by_zone(state, workload, pods),
        plan=plan[:_MAX_PLAN_STEPS],
        omitted_step_count=max(len(plan) - _MAX_PLAN_STEPS, 0),
        timeline=[build_timeline_event(entry) for entry in state.activity.event_log.list_entries(workload)],
        procedure=procedure and add_command(procedure),
        notices=tuple(list_notices(state, now_s)),
    )


def _merge_plans(moves: Sequence[PlanStep], resizes: Sequence[PlanStep]) -> list[PlanStep]:
    """Merge the move and the resize of a pod into one step, since one eviction does both.

    Blocked steps come last. A reason that equals that of the previous step is cleared.
    """
    moved_pods, resized_pods = ({step.pod for step in plan if not step.refusal_code} for plan in (moves, resizes))
    merged_pods = moved_pods & resized_pods
    steps = [
        replace(step, description=f"{step.description}, at its new size") if step.pod in merged_pods else step
        for step in moves
    ]
    steps += [step for step in resizes if step.pod not in moved_pods]
    steps.sort(key=lambda step: bool(step.refusal_code))
    return steps[:1] + [
        replace(step, reason="") if step.reason == previous_step.reason else step
        for previous_step, step in pairwise(steps)
    ]


def _build_container_report(
    state: ConsoleState, workload: WorkloadId, container: Container, now_s: float
) -> ContainerReport:
    usage = state.usage.get_current_usage(workload, container.name, now_s)
    return ContainerReport(
        container.name,
        container.requests,
        container.limits,
        usage=Resources(round(usage.cpu_millicores), round(usage.memory_bytes)) if usage else UNSET_RESOURCES,
        recommendation=state.sizing.get_recommendations(workload).get(container.name),
        series=[
            ResourceSeries(
                resource,
                state.usage.list_points(workload, container.name, resource),
                state.sizing.request_history.list_changes(workload, container.name, resource),
                state.sizing.recommendation_history.list_changes(workload, container.name, resource),
            )
            for resource in RESOURCES
        ],
    )


def _count_pods_by_zone(state: ConsoleState, workload: WorkloadId, pods: list[Pod]) -> list[ZonePodCounts]:
    if not (zones := state.list_zones()):
        return []

    def get_zone_label(node_name: str) -> str:
        return get_node_zone(state.view, node_name) or ("(no zone)" if node_name else "(Pending)")

    pod_counts = Counter(get_zone_label(pod.node) for pod in pods)
    ready_counts = Counter(get_zone_label(pod.node) for pod in pods if pod.ready)
    violations = state.activity.violations.list_for_workload(workload)
    zones = sorted({*zones, *(zone for violation in violations for zone in violation.missing_zones)})
    moves_by_uid = {move.pod_uid: move for violation in violations for move in violation.moves}
    pending_moves = [moves_by_uid[pod.uid] for pod in pods if pod.uid in moves_by_uid]
    planned_counts = None
    if pending_moves and all(len(move.target_domains.get(ZONE_LABEL, ())) == 1 for move in pending_moves):
        planned_counts = pod_counts + Counter(move.target_domains[ZONE_LABEL][0] for move in pending_moves)
        planned_counts.subtract(get_zone_label(move.source_node) for move in pending_moves)
    return [
        ZonePodCounts(label, pod_counts[label], ready_counts[label], planned_counts[label] if planned_counts else None)
        for label in (*zones, *sorted(pod_counts.keys() - set(zones)))
    ]
