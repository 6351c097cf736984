"""The section of a workload report that explains whether its pods are moved."""

from collections.abc import Iterator

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import SPREAD_PLUGIN, ActionPurpose, Violation
from trimtab.scheduling.missing_zones import list_missing_zone_skews
from trimtab.scheduling.spread_constraints import ConstraintSkew
from trimtab_console.formatters import (
    format_count,
    format_domain_counts,
    format_domains,
    format_sentence,
    format_skew,
    format_violation,
    shorten_topology_key,
)
from trimtab_console.report_schema import PlanStep, ReportStatus
from trimtab_console.reports.report_section import ReportSection, add_evictor_progress
from trimtab_console.store.state import ConsoleState

_MAX_SKEW_DETAILS = 4
_MAX_REFUSAL_REASONS = 3
_MOVE_TERMS: tuple[str, ActionPurpose] = ("move", "move")
_REMOVAL_TERMS: tuple[str, ActionPurpose] = ("removal", "cleanup")
_REFUSAL_HEADLINES = {
    "no-policy": "Skewed, and not rebalanced: there is no policy",
    "policy": "Skewed, and not rebalanced: the policy does not cover it",
    "missing-zone": "Skewed: a zone has lost its nodes",
    "pending": "Its spread constraint keeps pods Pending",
}


def build_spread_section(state: ConsoleState, workload: WorkloadId, pods: list[Pod], now_s: float) -> ReportSection:
    violations = state.activity.violations.list_for_workload(workload)
    if not violations:
        return ReportSection(_build_status_without_violation(state, workload, pods))
    skew_details = tuple(
        f"Its spread is {format_skew(violation)}." if violation.is_spread else f"{format_violation(violation)}."
        for violation in violations
    )
    strategies = list(dict.fromkeys(violation.strategy for violation in violations))
    is_spread = strategies == [SPREAD_PLUGIN]
    subject = "Skewed" if is_spread else f"Violates {' and '.join(strategies)}"
    # The violations of one workload share one plan, so their steps repeat.
    plan = tuple(dict.fromkeys(step for violation in violations for step in _iter_plan_steps(violation)))
    if move_count := sum(not step.refusal_code for step in plan):
        is_cleanup = all(move.is_removal for violation in violations for move in violation.moves)
        noun, purpose = _REMOVAL_TERMS if is_cleanup else _MOVE_TERMS
        headline = f"{subject}: {format_count(move_count, noun)} {'is' if move_count == 1 else 'are'} due"
        due_status = ReportStatus("due", "busy", headline, skew_details)
        return ReportSection(add_evictor_progress(state, workload, pods, purpose, due_status, now_s), plan)
    refusals = [refusal for violation in violations for refusal in violation.refusals]
    reasons = tuple(dict.fromkeys(format_sentence(refusal.reason) for refusal in refusals))[:_MAX_REFUSAL_REASONS]
    code = refusals[0].code if refusals else "no-move"
    headline = (_REFUSAL_HEADLINES.get(code) if is_spread else None) or f"{subject}, but no pod can be moved now"
    details = (*skew_details, *(reasons or ("No move would improve it.",)))
    status = ReportStatus(code, "held", headline, details)
    if any(
        action.awaits_node and "move" in action.purposes
        for action in state.activity.action_history.list_open_actions(workload)
    ):
        status = ReportStatus("node-requested", "busy", "Skewed, and a new node is requested", skew_details)
    return ReportSection(status, plan)


def _iter_plan_steps(violation: Violation) -> Iterator[PlanStep]:
    for move in violation.moves:
        description = f"Move {move.pod} from node {move.source_node} to {format_domains(move.target_domains)}"
        if move.is_removal:
            description = f"Remove {move.pod} from node {move.source_node}"
        suffix = ", steered" if move.is_steered else ""
        yield PlanStep("move", move.pod, description + suffix, format_sentence(move.reason))
    for refusal in violation.refusals:
        description = f"Not moving {refusal.pod or 'any pod'}"
        yield PlanStep("move", refusal.pod, description, format_sentence(refusal.reason), refusal.code)


def _build_status_without_violation(state: ConsoleState, workload: WorkloadId, pods: list[Pod]) -> ReportStatus:
    """Compute the skew from the view, since a topology service that is down also reports no violation."""
    skews = [skew for skew in state.scheduler_cache.get_workload_skews(workload) if skew.constraint.selector]
    skew_details = tuple(dict.fromkeys(map(_describe_skew, skews)))[:_MAX_SKEW_DETAILS]
    if any(skew.excess for skew in skews) or list_missing_zone_skews(state.scheduler_cache, workload):
        reason = "The topology service has not reported it yet. If that lasts, check that the service is running."
        return ReportStatus("unreported", "held", "Beyond maxSkew, but not reported", (*skew_details, reason))
    if not any(pod.spec.topology_spread_constraints for pod in pods):
        reason = "Its pods declare no topologySpreadConstraints."
        return ReportStatus("no-constraints", "quiet", "Not rebalanced: it has no spread constraint", (reason,))
    if not skews:
        reason = "Their labelSelector is missing or empty, so the scheduler counts no pod."
        return ReportStatus("no-selector", "held", "Not rebalanced: its spread constraints select no pod", (reason,))
    return ReportStatus("within-max-skew", "good", "Within maxSkew, so no pod needs to move", skew_details)


def _describe_skew(skew: ConstraintSkew) -> str:
    constraint = skew.constraint
    if not skew.domains.names:
        return f"No node that it may use has the label {constraint.topology_key}."
    limit_prefix = "the scheduler's default allows" if constraint.is_default else "maxSkew is"
    spread = f"{format_domain_counts(skew.get_domain_pod_counts())} by {shorten_topology_key(constraint.topology_key)}"
    return f"Its spread is {spread}: skew {skew.skew}, and {limit_prefix} {constraint.max_skew}."
