"""The data of the overview page."""

from heapq import nlargest
from operator import attrgetter

from msgspec import Struct, field

from trimtab.analysis.accounting.report import build_forecast
from trimtab.analysis.accounting.report_schema import PendingChange, ResourceForecast
from trimtab.api.objects import ResourceName
from trimtab.api.records import CLUSTER_SCOPE, DeadLetter, Violation
from trimtab.autoscaling.pod_sizer import METRICS_API
from trimtab_console.report_schema import ReportStatus, TimelineEvent
from trimtab_console.reports.cluster_health import build_admission_status, find_usage_notice
from trimtab_console.reports.report_section import find_cluster_blocker
from trimtab_console.reports.timeline import build_timeline_event
from trimtab_console.store.state import ConsoleState
from trimtab_console.store.workload_rows import WorkloadRow

_MAX_WORKLOADS = 6
_MAX_VIOLATIONS = 50
_MAX_ACTIONS = 10


class ClusterResourceTotals(Struct, frozen=True):
    """Amounts are in millicores or bytes. A workload without a recommendation keeps its request."""

    resource: ResourceName
    allocatable: int
    requested: int
    used: int | None
    recommended: int | None = field(name="advised")
    planned: int  # after the changes that today's settings allow


class Overview(Struct, frozen=True):
    cluster: str
    now_s: float
    stale_reason: str | None = field(name="stale")
    blocker: ReportStatus | None = field(name="hold")
    node_count: int = field(name="nodes")
    pod_count: int = field(name="pods")
    workload_count: int = field(name="workloads")
    recommended_workload_count: int = field(name="workloads_advised")
    at_risk_count: int = field(name="workloads_at_risk")
    violation_count: int
    totals: list[ClusterResourceTotals]
    sizing_blockers: list[PendingChange] = field(name="blockers")
    savings: list[WorkloadRow]
    at_risk: list[WorkloadRow]
    violations: list[Violation]  # the first `_MAX_VIOLATIONS`, by namespace and name
    actions: list[TimelineEvent]  # newest first
    heartbeat_s: float | None
    last_usage_s: float | None = field(name="usage_s")
    absent_apis: tuple[str, ...] = field(name="absent")  # optional APIs that the cluster does not serve
    is_admission_live: bool = field(name="admission_live")
    dead_letter_count: int = field(name="dead_letters")
    last_dead_letter: DeadLetter | None
    admission: ReportStatus
    usage_fault: ReportStatus | None
    blocked_moves: dict[str, str]  # by namespace/kind/name of `violations`: the gate's refusal code


def build_overview(state: ConsoleState, rows: list[WorkloadRow], now_s: float) -> Overview:
    view, activity, freshness = state.view, state.activity, state.view.get_freshness(CLUSTER_SCOPE)
    forecast = build_forecast(state.requests.by_workload)
    cpu_totals = _build_totals(state, "cpu", forecast.cpu_millicores, [row.used_cpu_millicores for row in rows])
    memory_totals = _build_totals(state, "memory", forecast.memory_bytes, [row.used_memory_bytes for row in rows])

    def compute_savings_fraction(row: WorkloadRow) -> float:
        """Add the savings as fractions of the cluster's requests. A shortfall does not cancel the other's saving."""
        cpu_fraction = max(row.saving_cpu_millicores or 0, 0) / (cpu_totals.requested or 1)
        return cpu_fraction + max(row.saving_memory_bytes or 0, 0) / (memory_totals.requested or 1)

    skewed_workloads = sorted(activity.violations.by_workload, key=attrgetter("namespace", "name", "kind"))
    violations = [
        violation
        for workload in skewed_workloads[:_MAX_VIOLATIONS]
        for violation in activity.violations.list_for_workload(workload)
    ]
    at_risk_rows = [row for row in rows if row.risk_severity]
    top_savings_rows = nlargest(_MAX_WORKLOADS, rows, key=compute_savings_fraction)
    admission = build_admission_status(state, now_s)
    heartbeat = freshness.heartbeat
    failing_apis = (METRICS_API,) if heartbeat and heartbeat.usage_failure else ()
    return Overview(
        cluster=state.settings.cluster,
        now_s=now_s,
        stale_reason=view.get_stale_reason(now_s),
        blocker=find_cluster_blocker(state, now_s),
        node_count=len(view.nodes),
        pod_count=sum(row.pod_count for row in rows),
        workload_count=len(rows),
        recommended_workload_count=sum(
            bool(row.recommended_cpu_millicores or row.recommended_memory_bytes) for row in rows
        ),
        at_risk_count=len(at_risk_rows),
        violation_count=sum(map(len, activity.violations.by_workload.values())),
        totals=[cpu_totals, memory_totals],
        sizing_blockers=forecast.blockers,
        savings=[row for row in top_savings_rows if compute_savings_fraction(row) > 0],
        at_risk=nlargest(_MAX_WORKLOADS, at_risk_rows, key=lambda row: (row.risk_severity, row.pod_count)),
        violations=violations[:_MAX_VIOLATIONS],
        actions=[build_timeline_event(entry) for entry in activity.event_log.list_recent_actions(_MAX_ACTIONS)],
        heartbeat_s=freshness.heartbeat_s if freshness.heartbeat else None,
        absent_apis=tuple(api for api in heartbeat.absent_apis if api not in failing_apis) if heartbeat else (),
        last_usage_s=state.usage.last_received_s,
        is_admission_live=admission.code in ("serving", "unconfirmed", "simulated"),
        dead_letter_count=activity.dead_letter_count,
        last_dead_letter=activity.last_dead_letter,
        admission=admission,
        usage_fault=find_usage_notice(state, now_s),
        blocked_moves={
            "/".join(violation.workload): refusal.code
            for violation in violations[:_MAX_VIOLATIONS]
            if (refusal := activity.get_gate_refusal(violation.workload, "move", now_s))
        },
    )


def _build_totals(
    state: ConsoleState, resource: ResourceName, forecast: ResourceForecast, used_amounts: list[int | None]
) -> ClusterResourceTotals:
    has_recommendation = any(requests.has_recommendation for requests in state.requests.by_workload.values())
    return ClusterResourceTotals(
        resource,
        allocatable=sum(node.allocatable.get(resource, 0) for node in state.view.nodes.values()),
        requested=forecast.current,
        used=sum(filter(None, used_amounts)) if any(amount is not None for amount in used_amounts) else None,
        recommended=forecast.possible if has_recommendation else None,
        planned=forecast.planned,
    )
