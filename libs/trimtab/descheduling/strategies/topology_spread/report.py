"""Converts the solution for a group of workloads into the `Violation` records of one of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trimtab.api.objects import WorkloadId
from trimtab.api.records import SPREAD_PLUGIN, PodMove, Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.strategy import (
    MAX_LISTED_MOVES,
    MAX_LISTED_REFUSALS,
    PlannedMove,
    ViolationReport,
    build_waiting_refusal,
)
from trimtab.scheduling.cache import SchedulerCache, get_representative_pods
from trimtab.scheduling.pending_pods import find_blocking_constraints
from trimtab.scheduling.spread_constraints import ConstraintSkew, ResolvedConstraint

_EMPTY_REPORT = ViolationReport()


class SpreadSolution(NamedTuple):
    """The moves of a group of workloads, in order, and the refusals for each constraint that stays violated."""

    moves: tuple[PlannedMove, ...] = ()
    refusals: Mapping[ResolvedConstraint, Sequence[Refusal]] = {}
    search_cost: int = 0  # The number of pods and options evaluated.


def build_report(
    cache: SchedulerCache,
    policy: DeschedulerPolicy | None,
    workload: WorkloadId,
    skews: list[ConstraintSkew],
    solution: SpreadSolution,
) -> ViolationReport:
    """Report the part of `solution` that concerns `workload`, whose `skews` were measured before any move."""
    view = cache.view
    pending_counts, has_constrained_pending_pod = {}, False
    if view.pending_pods:
        pending_counts = _count_blocked_pods(cache, workload)
        has_constrained_pending_pod = _has_constrained_pending_pod(view, workload)
    if not pending_counts and not any(skew.excess for skew in skews):
        return ViolationReport(depends_on_capacity=True) if has_constrained_pending_pod else _EMPTY_REPORT
    moves = tuple(move for move in solution.moves if move.workload == workload)
    move_records = tuple(move.build_record() for move in moves[:MAX_LISTED_MOVES])
    # A workload has one record per topology key and hardness, so where its revisions differ the worst is reported.
    worst_skews = {
        (skew.constraint.topology_key, skew.constraint.is_hard): skew
        for skew in sorted(skews, key=lambda skew: (skew.constraint in pending_counts, skew.excess))
    }
    violations = []
    all_refusals: list[Refusal] = []
    for record_key in sorted(worst_skews):
        skew = worst_skews[record_key]
        refusals: Sequence[Refusal]
        if pending_count := pending_counts.get(skew.constraint, 0):
            refusals = [_build_pending_refusal(pending_count)]
        elif skew.excess:
            refusals = solution.refusals.get(skew.constraint) or _list_policy_refusals(policy, skew.constraint)
        else:
            continue
        violations.append(_build_violation(workload, skew, pending_count, move_records, refusals))
        all_refusals += refusals
    if moves and (first_move := solution.moves[0]).workload != workload:
        all_refusals.insert(0, build_waiting_refusal(first_move))
        moves = ()
    is_enforced = policy is not None and any(
        policy.is_constraint_enabled(is_hard=violation.is_hard, is_default=violation.is_default_constraint)
        for violation in violations
    )
    return ViolationReport(
        tuple(violations),
        moves,
        tuple(dict.fromkeys(all_refusals)),
        solution.search_cost,
        depends_on_capacity=is_enforced or has_constrained_pending_pod,
    )


def _count_blocked_pods(cache: SchedulerCache, workload: WorkloadId) -> dict[ResolvedConstraint, int]:
    """Return the number of Pending pods of `workload`, for each hard constraint that keeps one of them Pending."""
    pending_pods = [pod for pod in cache.view.list_workload_pods(workload) if pod.is_active and not pod.node]
    return {
        constraint: len(pending_pods)
        for pod in get_representative_pods(pending_pods)
        for constraint in find_blocking_constraints(cache, pod)
    }


def _has_constrained_pending_pod(view: ClusterView, workload: WorkloadId) -> bool:
    """Free capacity in other domains decides whether it is a hard constraint that keeps such a pod Pending."""
    return any(
        pod.uid in view.pending_pods and pod.spec.topology_spread_constraints
        for pod in view.list_workload_pods(workload)
    )


def _build_pending_refusal(pending_count: int) -> Refusal:
    cause = f"it keeps {pending_count} pod{'s' * (pending_count > 1)} Pending while other domains have capacity"
    remedy = "add capacity, or use ScheduleAnyway and let Trimtab rebalance afterwards"
    return Refusal(RefusalCode.PENDING, f"{cause}; {remedy}")


def _list_policy_refusals(policy: DeschedulerPolicy | None, constraint: ResolvedConstraint) -> list[Refusal]:
    """Return why `policy` does not enforce `constraint`, or an empty list if it does."""
    if policy is None:
        reason = "pods move only under --policy or --rebalance; trimtab plan shows the moves"
        return [Refusal(RefusalCode.NO_POLICY, reason)]
    if policy.is_constraint_enabled(is_hard=constraint.is_hard, is_default=constraint.is_default):
        return []
    if not policy.profiles:
        reason = f"no profile enables {SPREAD_PLUGIN}"
    elif constraint.is_default:
        reason = "it declares no constraint; --default-constraints moves pods for the scheduler's own"
    else:
        reason = f"the policy's constraints omit {'DoNotSchedule' if constraint.is_hard else 'ScheduleAnyway'}"
    return [Refusal(RefusalCode.POLICY, reason)]


def _build_violation(
    workload: WorkloadId,
    skew: ConstraintSkew,
    pending_count: int,
    moves: tuple[PodMove, ...],
    refusals: Sequence[Refusal],
) -> Violation:
    constraint, domain_count = skew.constraint, len(skew.domains.names)
    comparison = "over" if skew.excess else "at"
    reason = f"skew on {constraint.topology_key} is {skew.skew}, {comparison} maxSkew {constraint.max_skew}"
    if domain_count < constraint.min_domains:
        reason += f" (with {domain_count} of minDomains {constraint.min_domains}, the smallest count is taken as 0)"
    if pending_count:
        reason += f": {refusals[0].reason}"
    return Violation(
        workload=workload,
        topology_key=constraint.topology_key,
        is_hard=constraint.is_hard,
        max_skew=constraint.max_skew,
        skew=skew.skew,
        domain_pod_counts=skew.get_domain_pod_counts(),
        reason=reason,
        is_default_constraint=constraint.is_default,
        pending_pod_count=pending_count,
        moves=moves,
        refusals=tuple(refusals[:MAX_LISTED_REFUSALS]),
    )
