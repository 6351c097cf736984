"""Explains why a violation remains after the planned moves."""

from collections.abc import Sequence

import numpy as np

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.fit_error import build_fit_error
from trimtab.scheduling.node_table import NodeMask
from trimtab.scheduling.simulation import SchedulingSimulation, Victim
from trimtab.scheduling.spread_constraints import SpreadState

_MAX_NAMED_DOMAINS = 3


def diagnose_violation(
    simulation: SchedulingSimulation, spread: SpreadState, victims: Sequence[Victim], *, can_steer: bool
) -> Refusal | None:
    """Return why the one of `victims` in the fullest domain of `spread` cannot move to the emptiest.

    Return `None` if no victim is in an overfull domain, in which case the protected pods are the cause.
    """
    constraint, min_count = spread.constraint, int(spread.domain_pod_counts.min())
    if spread.is_below_min_domains and min_count >= constraint.max_skew:
        shortage = f"{spread.domain_pod_counts.size} of the {constraint.min_domains} domains that minDomains requires"
        reason = f"there are only {shortage}, so a replacement would stay Pending; add a domain"
        return Refusal(RefusalCode.MIN_DOMAINS, reason)
    surplus_victims = [
        victim
        for victim in victims
        if constraint in victim.equivalence_class.evictable_for
        and spread.count_by_node[victim.node_index] > min_count + 1
    ]
    if not surplus_victims:
        return None
    victim = max(surplus_victims, key=lambda victim: spread.count_by_node[victim.node_index])
    target_nodes = spread.domains.covered_nodes & (spread.count_by_node == min_count)
    with EvictionSimulation(simulation, victim) as eviction:
        code, reason = _diagnose_move(eviction, spread, target_nodes, can_steer=can_steer)
    return Refusal(code, reason, victim.pod.name)


def _diagnose_move(
    eviction: EvictionSimulation, spread: SpreadState, target_nodes: NodeMask, *, can_steer: bool
) -> tuple[RefusalCode, str]:
    """Return the first reason that the replacement in `eviction` is not moved to `target_nodes`."""
    domain_by_node = spread.domains.index_by_node
    infeasible_domain_nodes = target_nodes & ~np.isin(domain_by_node, domain_by_node[eviction.feasible_nodes])
    if infeasible_domain_nodes.any():
        fit_error = build_fit_error(eviction.filters, infeasible_domain_nodes, eviction.ready_nodes)
        return (
            fit_error.code,
            f"no feasible node in {_format_domains(spread, infeasible_domain_nodes)}: {fit_error.reason}",
        )
    domains = _format_domains(spread, target_nodes)
    acceptable_nodes = eviction.apply_penalties(target_nodes & eviction.spread_preserving_nodes)
    if not acceptable_nodes.any():
        for other_spread, non_worsening_nodes in eviction.get_non_worsening_masks().items():
            if not (non_worsening_nodes & target_nodes & eviction.feasible_nodes).any():
                return RefusalCode.WORSENS_CONSTRAINT, f"a move to {domains} would worsen {other_spread.constraint}"
        if refusal := eviction.check_penalties(target_nodes, domains):
            return refusal.code, refusal.reason
        reason = f"each node in {domains} is not Ready, is outside the policy, or would worsen a constraint"
        return RefusalCode.WORSENS_CONSTRAINT, reason
    if eviction.has_resource_contention():
        reason = f"its replacement could be scheduled in {domains} only after it has terminated"
        return RefusalCode.NO_CAPACITY, reason
    if eviction.predict_placement(acceptable_nodes, steering=can_steer):
        return RefusalCode.NO_GAIN, "a pod could move, but no sequence of allowed moves is sure to lower the skew"
    if not (acceptable_nodes & eviction.get_preference_preserving_nodes()).any():
        return RefusalCode.PREFERENCE, f"its own preferences, or a PreferNoSchedule taint, keep it away from {domains}"
    if not can_steer and eviction.predict_placement(acceptable_nodes, steering=True):
        remedy = "steering needs admission running, and never applies to kube-system or Trimtab's own namespace"
        return RefusalCode.NEEDS_STEERING, f"the scheduler would not surely choose {domains}; {remedy}"
    if eviction.is_sampled:
        reason = f"the scheduler scores only a sample of the nodes, and could miss the few suitable ones in {domains}"
        return RefusalCode.SAMPLING, reason
    return RefusalCode.OUTSCORED, f"the scheduler's other scores outweigh {domains}, even with steering"


def _format_domains(spread: SpreadState, nodes: NodeMask) -> str:
    domain_indexes = np.bincount(spread.domains.index_by_node[nodes]).nonzero()[0]
    names = ", ".join(spread.domains.names[index] for index in domain_indexes[:_MAX_NAMED_DOMAINS])
    omitted_count = domain_indexes.size - _MAX_NAMED_DOMAINS
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names
