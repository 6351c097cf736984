"""PodTopologySpread: DoNotSchedule (hard) constraints filter nodes, and ScheduleAnyway (soft) ones score them."""

import math
from functools import cached_property, partial

import numpy as np
from msgspec.structs import replace

from trimtab.api.labels import HOSTNAME_LABEL, ZONE_LABEL
from trimtab.api.objects import Pod, PodSpec, SelectorRequirement, Service, TopologySpreadConstraint
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.selectors import apply_match_label_keys, build_selector
from trimtab.scheduling.interface import (
    MAX_NODE_SCORE,
    CycleState,
    FailureReason,
    FilterPlugin,
    FilterResults,
    PodContext,
    ScorePlugin,
    ScoreState,
)
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, NodeTable, TopologyDomains, intersect_masks
from trimtab.scheduling.plugins.node_affinity import match_node_affinity
from trimtab.scheduling.plugins.taint_toleration import match_tolerations
from trimtab.scheduling.spread_constraints import ResolvedConstraint, SpreadState

MAX_SKEW_EXCEEDED = FailureReason(RefusalCode.HARD_SPREAD_CONSTRAINT, "ruled out by a hard spread constraint")
_DEFAULT_MAX_SKEWS = {HOSTNAME_LABEL: 3, ZONE_LABEL: 5}
_DEFAULT_CONSTRAINT_OWNER_KINDS = ("ReplicaSet", "StatefulSet", "ReplicationController")


class PodTopologySpread(FilterPlugin, ScorePlugin):
    """Not a `StatefulPlugin`: all pods with a constraint share its `SpreadState`, which the simulation updates."""

    weight = 2

    def __init__(self, context: PodContext) -> None:
        super().__init__(context)
        self._hard_spreads = [
            (spread, spread.constraint.is_pod_selected(context.pod))
            for spread in context.spread_states
            if spread.constraint.is_hard
        ]
        self._soft_spreads = [spread for spread in context.spread_states if not spread.constraint.is_hard]

    def filter_nodes(self, state: CycleState) -> FilterResults:
        masks = [match_max_skew(spread, is_self_match=is_self_match) for spread, is_self_match in self._hard_spreads]
        return {MAX_SKEW_EXCEEDED: intersect_masks(masks)} if masks else {}

    def score_nodes(self, state: ScoreState) -> FloatArray | None:
        if not self._soft_spreads:
            return None
        scores, is_scored = np.zeros(state.node_indexes.size), self._scored_nodes.take(state.node_indexes)
        if (scored_indexes := state.node_indexes[is_scored]).size:
            raw_scores = self._compute_raw_scores(scored_indexes, state.sample_size)
            min_score, max_score = raw_scores.min(), raw_scores.max()
            scores[is_scored] = (
                np.floor(MAX_NODE_SCORE * (max_score + min_score - raw_scores) / max_score)
                if max_score
                else MAX_NODE_SCORE
            )
        return scores

    def _compute_raw_scores(self, node_indexes: IntArray, sample_size: int) -> FloatArray:
        """Return the weighted pod count of the domains of each of `node_indexes`. Lower is better."""
        totals = np.zeros(node_indexes.size)
        for spread in self._soft_spreads:
            constraint, domains = spread.constraint, spread.domains
            domain_count = (
                node_indexes.size
                if constraint.topology_key == HOSTNAME_LABEL
                else np.count_nonzero(np.bincount(domains.index_by_node.take(node_indexes)))
            )
            topology_weight = math.log(min(int(domain_count), sample_size) + 2)
            scores = spread.count_by_node.take(node_indexes) * topology_weight + (constraint.max_skew - 1)
            totals += scores * domains.covered_nodes.take(node_indexes) if constraint.is_default else scores
        raw_scores: FloatArray = np.floor(totals + 0.5)
        return raw_scores

    @cached_property
    def _scored_nodes(self) -> NodeMask:
        """A node that lacks the key of a declared constraint scores 0. A default constraint only skips that key."""
        masks = (spread.domains.covered_nodes for spread in self._soft_spreads if not spread.constraint.is_default)
        return intersect_masks([self.context.node_table.all_nodes, *masks])


def match_max_skew(spread: SpreadState, *, is_self_match: bool) -> NodeMask:
    """Return the nodes that satisfy a hard constraint. `is_self_match` is whether it selects the incoming pod."""
    max_count = spread.count_range[0] + spread.constraint.max_skew - is_self_match
    return spread.domains.covered_nodes & (spread.count_by_node <= max_count)


def resolve_constraints(
    node_table: NodeTable, namespace: NamespaceView, pod: Pod
) -> list[tuple[ResolvedConstraint, TopologyDomains]]:
    """Return the constraints of `pod`, or kube-scheduler's defaults if it has none, each with its eligible domains."""
    spec, declared_constraints = pod.spec, pod.spec.topology_spread_constraints
    resolved_constraints = []
    for constraint in declared_constraints or _build_default_constraints(namespace, pod):
        # An eligible node has the keys of all hard, or all soft, constraints. Default constraints require no key.
        required_keys = tuple(
            sorted(sibling.topology_key for sibling in declared_constraints if sibling.is_hard == constraint.is_hard)
        )
        affinity = (spec.node_selector, spec.required_node_affinity) if constraint.honor_affinity else None
        eligibility_key = (required_keys, affinity, spec.tolerations if constraint.honor_taints else None)
        resolved_constraint = ResolvedConstraint(
            pod.namespace,
            constraint.topology_key,
            constraint.max_skew,
            constraint.is_hard,
            not declared_constraints,
            constraint.min_domains if constraint.is_hard else 1,
            apply_match_label_keys(constraint.selector, pod.labels, constraint.match_label_keys),
            eligibility_key,
        )
        domains = node_table.get_or_compute_value(
            ("eligible domains", constraint.topology_key, eligibility_key),
            partial(_compute_eligible_domains, node_table, spec, constraint, required_keys),
        )
        resolved_constraints.append((resolved_constraint, domains))
    return resolved_constraints


def _compute_eligible_domains(
    node_table: NodeTable, spec: PodSpec, constraint: TopologySpreadConstraint, required_keys: tuple[str, ...]
) -> TopologyDomains:
    eligible_nodes = node_table.match_selector(tuple(SelectorRequirement(key, "Exists") for key in required_keys))
    if constraint.honor_affinity:
        eligible_nodes = eligible_nodes & match_node_affinity(node_table, spec)
    if constraint.honor_taints:
        eligible_nodes = eligible_nodes & match_tolerations(node_table, spec)
    # Many selectors and tolerations yield the same nodes, so the mask is the cache key.
    return node_table.get_or_compute_value(
        ("domains by mask", constraint.topology_key, eligible_nodes.tobytes()),
        lambda: node_table.compute_domains(constraint.topology_key, eligible_nodes),
    )


def _build_default_constraints(namespace: NamespaceView, pod: Pod) -> tuple[TopologySpreadConstraint, ...]:
    owner = namespace.get_owner(pod)
    selector = (owner.selector or ()) if owner and owner.kind in _DEFAULT_CONSTRAINT_OWNER_KINDS else ()
    if services := namespace.find_selecting_objects(Service, pod.labels):
        requirements = (requirement for service in services for requirement in service.selector or ())
        selector = build_selector([*selector, *requirements])
    if not selector:
        return ()
    constraint = TopologySpreadConstraint("", is_hard=False, selector=selector)
    return tuple(
        replace(constraint, topology_key=key, max_skew=max_skew) for key, max_skew in _DEFAULT_MAX_SKEWS.items()
    )
