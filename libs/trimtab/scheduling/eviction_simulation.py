"""The simulation of one eviction, which predicts and steers the placement of the replacement."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.api.objects import RESOURCES
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.scheduling.framework import SchedulingCycle
from trimtab.scheduling.node_resources import NodeResources
from trimtab.scheduling.node_table import IntArray, NodeMask, intersect_masks
from trimtab.scheduling.sampling import compute_dispersion_ranks
from trimtab.scheduling.simulation import PredictedPlacement, SchedulingSimulation, Victim
from trimtab.scheduling.spread_constraints import SpreadState
from trimtab.scheduling.steering_keys import get_allowed_steering_keys

_MAX_STEERED_DOMAINS = 100  # Per topology key, since the spec of the replacement lists them.


class EvictionSimulation:
    """A simulation immediately after the eviction of `victim`. Leaving the `with` block restores the victim.

    `protected_spreads` must not get worse; the default is every spread that counts the victim.
    """

    def __init__(
        self, simulation: SchedulingSimulation, victim: Victim, protected_spreads: Iterable[SpreadState] | None = None
    ) -> None:
        self._simulation, self._victim, self._equivalence_class = simulation, victim, victim.equivalence_class
        self._node_table, self._incoming_pod = simulation.node_table, victim.equivalence_class.incoming_pod
        self.ready_nodes = simulation.node_table.ready_nodes
        spreads = self._equivalence_class.counting_spreads
        self._initial_excesses = {
            spread: spread.excess for spread in (spreads if protected_spreads is None else protected_spreads)
        }
        self._victim_affects_plugins = self._update_victim_count(-1, spreads)
        self._cycle_after_deletion = self._run_cycle(simulation.node_resources)
        self.feasible_nodes = self._cycle_after_deletion.feasible_nodes
        self.filters, self.is_sampled = self._cycle_after_deletion.filters, self._cycle_after_deletion.is_sampled

    def __enter__(self) -> "EvictionSimulation":
        return self

    def __exit__(self, *_: object) -> None:
        self._update_victim_count(1, self._equivalence_class.counting_spreads)

    def get_feasible_nodes_if_empty(self) -> NodeMask:
        """Return the nodes that would be feasible if all their allocatable CPU and memory were free."""
        requested = self._incoming_pod.requests.requested
        masks = [mask for reason, mask in self.filters.items() if reason.resource not in RESOURCES]
        masks += [self._node_table.get_allocatable(resource) >= requested.get(resource, 0) for resource in RESOURCES]
        return intersect_masks(masks)

    def get_initial_excess(self, spread: SpreadState) -> int:
        """Return the excess of `spread` before the eviction, or 0 if it is not a protected spread."""
        return self._initial_excesses.get(spread, 0)

    def get_non_worsening_masks(self) -> dict[SpreadState, NodeMask]:
        """Return, for each protected spread, the nodes where the replacement does not increase its excess."""
        return {spread: spread.get_non_worsening_nodes(excess) for spread, excess in self._initial_excesses.items()}

    @cached_property
    def penalties(self) -> dict[str, IntArray]:
        """By strategy name, in order of precedence: the penalty of each node for the replacement."""
        return {
            name: penalties
            for name, compute_penalties in self._simulation.penalty_functions.items()
            if (penalties := compute_penalties(self._simulation, self._victim)) is not None
        }

    def apply_penalties(self, nodes: NodeMask) -> NodeMask:
        """Return those of `nodes` that raise no penalty and have the lowest ones, apart from the tie-breakers."""
        if (node_index := self._victim.node_index) is not None:
            nodes = intersect_masks([nodes, *(values <= values[node_index] for values in self.penalties.values())])
        names = (name for name in self.penalties if name not in self._simulation.tie_breakers)
        return self._select_lowest_penalties(nodes, names)

    def list_tie_broken_masks(self, nodes: NodeMask) -> list[NodeMask]:
        """Return the subset of `nodes` that the tie-breakers prefer, if it is smaller, and then `nodes`."""
        names = (name for name in self._simulation.tie_breakers if name in self.penalties)
        best_nodes = self._select_lowest_penalties(nodes, names)
        return [nodes] if best_nodes is nodes or np.array_equal(best_nodes, nodes) else [best_nodes, nodes]

    def _select_lowest_penalties(self, nodes: NodeMask, names: Iterable[str]) -> NodeMask:
        for penalties in map(self.penalties.__getitem__, names):
            if nodes.any():
                nodes = nodes & (penalties == penalties[nodes].min())
        return nodes

    def list_unsatisfied_strategies(self, placement: PredictedPlacement) -> list[str]:
        """Return the strategies that rate a node above `placement` which the replacement could use if it were empty."""
        nodes = self._equivalence_class.reachable_nodes
        return [
            name
            for name, penalties in self.penalties.items()
            if (nodes & (penalties < penalties.take(placement.node_indexes).max())).any()
        ]

    def check_penalties(self, nodes: NodeMask, description: str) -> Refusal | None:
        """Refuse if strategies veto all the feasible `nodes`, which `description` names."""
        nodes, node_index = nodes & self.feasible_nodes, self._victim.node_index
        for name, penalties in self.penalties.items() if nodes.any() and node_index is not None else ():
            if not (nodes := nodes & (penalties <= penalties[node_index])).any():
                reason = f"a move to {description} would violate {name}"
                return Refusal(RefusalCode.WORSENS_CONSTRAINT, reason, self._victim.pod.name)
        return None

    @cached_property
    def non_worsening_nodes(self) -> NodeMask:
        """The feasible target nodes that worsen no protected spread, and that the enabled strategies accept."""
        return self.apply_penalties(self.spread_preserving_nodes)

    @cached_property
    def spread_preserving_nodes(self) -> NodeMask:
        # Moving to a node that the pod's own constraint does not count is not an improvement.
        masks = [
            spread.domains.covered_nodes
            for spread in self._incoming_pod.spread_states
            if not spread.constraint.is_default
        ]
        masks += self.get_non_worsening_masks().values()
        return intersect_masks([self.feasible_nodes, self._equivalence_class.target_nodes, *masks])

    def has_resource_contention(self) -> bool:
        """Return whether the replacement needs the victim's capacity, and could preempt or lose it to another pod."""
        if (node_index := self._victim.node_index) is None:
            return False
        if self._equivalence_class.waits_for_victim:
            if self._cycle_after_deletion.node_indexes.tolist() != [node_index]:
                return False
        elif not self._is_victim_relevant(node_index) or self._cycle_during_termination.node_indexes.size:
            return False
        elif (
            self._incoming_pod.pod.spec.priority > 0
            and self._cycle_during_termination.feasible_ignoring_resources.any()
        ):
            return True  # The replacement would preempt another pod instead of waiting.
        return any(
            candidate_nodes[node_index] and self._simulation.node_resources.count_fitting_pods(requests)[node_index]
            for requests, candidate_nodes in self._simulation.queue.resource_blocked_pods
        )

    def get_selectable_nodes(self, steered_nodes: NodeMask | None = None) -> IntArray:
        """Return the selectable nodes, whether or not the victim is deleted and reserved capacity is used by then."""
        node_indexes = self._get_selectable_nodes_with_reservations(steered_nodes)
        if self._cycle_without_reservations is None or not node_indexes.size:
            return node_indexes
        other_indexes = self._cycle_without_reservations.get_selectable_nodes(steered_nodes)
        is_worse = np.zeros(other_indexes.size, dtype=bool)
        for spread in self._initial_excesses:
            is_worse |= spread.count_by_node.take(other_indexes) > spread.count_by_node.take(node_indexes).max()
        return np.concatenate((node_indexes, other_indexes[is_worse]))

    def predict_placement(self, acceptable_nodes: NodeMask, *, steering: bool) -> PredictedPlacement | None:
        """Return a placement that is certain to be in `acceptable_nodes`, or `None`.

        Scores vary with the scheduler's configuration and with node loads. So with `steering`, the placement is steered
        unless the filters alone force it. It relies on unsteered scores only where it cannot be steered.
        """
        if steering and (self._candidate_nodes & ~acceptable_nodes).any():
            allowed_keys = get_allowed_steering_keys(self._node_table, self._incoming_pod.pod)
            placement = self._find_steered_placement(acceptable_nodes, allowed_keys)
            if placement or allowed_keys is None:
                return placement
        node_indexes = self.get_selectable_nodes()
        if not acceptable_nodes.take(node_indexes).all():
            return None
        if steering:
            other_nodes = self.feasible_nodes & acceptable_nodes & ~self._node_table.build_mask(node_indexes)
            node_indexes = np.concatenate((node_indexes, other_nodes.nonzero()[0]))
        return self.build_unsteered_placement(node_indexes, acceptable_nodes)

    def build_unsteered_placement(self, node_indexes: IntArray, acceptable_nodes: NodeMask) -> PredictedPlacement:
        return PredictedPlacement(
            self._node_table, node_indexes, acceptable_nodes, self._topology_keys, is_steered=False
        )

    def get_preference_preserving_nodes(self) -> NodeMask:
        """Return the feasible nodes that satisfy each preference of the pod as well as an unsteered placement does."""
        preferences = self._incoming_pod.get_preference_scores()
        node_indexes = self.get_selectable_nodes() if preferences else ()
        masks = (scores >= scores.take(node_indexes).min() for scores in preferences)
        return intersect_masks([self.feasible_nodes, *masks])

    @cached_property
    def _topology_keys(self) -> list[str]:
        spreads = (*self._incoming_pod.spread_states, *self._equivalence_class.counting_spreads)
        return list(dict.fromkeys(spread.constraint.topology_key for spread in spreads))

    @cached_property
    def _candidate_nodes(self) -> NodeMask:
        """The nodes that `get_selectable_nodes` could return under any scores."""
        nodes = self.feasible_nodes
        if self._victim_affects_plugins and not self._equivalence_class.waits_for_victim:
            nodes = nodes | self._cycle_during_termination.feasible_nodes
        if self._cycle_without_reservations is not None and nodes.any():
            for spread in self._initial_excesses:
                is_worse = spread.count_by_node > spread.count_by_node[self.feasible_nodes].max(initial=0)
                nodes = nodes | (self._cycle_without_reservations.feasible_nodes & is_worse)
        return nodes

    @cached_property
    def _cycle_without_reservations(self) -> SchedulingCycle | None:
        """A pod reserves capacity on every node to which it may be bound, so most reserved capacity stays free."""
        if not self._simulation.node_resources.reserved:
            return None
        cycle = self._run_cycle(self._simulation.node_resources.copy_without_reservations())
        return cycle if cycle.node_indexes.size > self._cycle_after_deletion.node_indexes.size else None

    @cached_property
    def _cycle_during_termination(self) -> SchedulingCycle:
        """A terminating pod is not counted in any spread, but keeps its resources, host ports and anti-affinity."""
        self._update_victim_count(1)
        cycle = self._run_cycle(self._simulation.node_resources)
        if cycle.node_indexes.size > 1:
            if self._is_same_after_deletion(cycle):
                cycle = self._cycle_after_deletion
            else:
                cycle.compute_scores()  # Scores are lazy, and must be cached while the victim is present.
        self._update_victim_count(-1)
        return cycle

    def _is_same_after_deletion(self, cycle: SchedulingCycle) -> bool:
        """Return whether `cycle`, which includes the victim, has the feasible nodes and scores of the later one."""
        return (
            not self.feasible_nodes[self._victim.node_index].any()
            and np.array_equal(cycle.feasible_nodes, self.feasible_nodes)
            and not cycle.has_stateful_scores()
        )

    def _get_selectable_nodes_with_reservations(self, steered_nodes: NodeMask | None) -> IntArray:
        late_indexes = self._cycle_after_deletion.get_selectable_nodes(steered_nodes)
        victim_index = self._victim.node_index
        if victim_index is None or self._equivalence_class.waits_for_victim or not late_indexes.size:
            return late_indexes
        # The victim's resources only make its own node less likely, and one node does not affect the normalization of
        # a sample.
        if not self._victim_affects_plugins and (
            not self.feasible_nodes[victim_index] or (self.is_sampled and victim_index not in late_indexes)
        ):
            return late_indexes
        if self._cycle_during_termination is self._cycle_after_deletion:
            return late_indexes
        early_indexes = self._cycle_during_termination.get_selectable_nodes(steered_nodes)
        is_duplicate = self._node_table.build_mask(early_indexes).take(late_indexes)
        return np.concatenate((early_indexes, late_indexes[~is_duplicate]))

    def _find_steered_placement(
        self, acceptable_nodes: NodeMask, allowed_keys: Sequence[str] | None
    ) -> PredictedPlacement | None:
        """Steer to whole domains if each of their candidate nodes is acceptable, and otherwise to single nodes."""
        node_table, preferred_nodes = self._node_table, acceptable_nodes & self.get_preference_preserving_nodes()
        if not preferred_nodes.any():
            return None
        coarse_keys = [
            key
            for key in self._topology_keys
            if key != HOSTNAME_LABEL
            and (allowed_keys is None or key in allowed_keys)
            and node_table.get_domains(key).covered_nodes[preferred_nodes].all()
        ]
        coarse_placement = None
        if coarse_keys:
            coarse_placement = self._steer_by_keys(coarse_keys, preferred_nodes)
        if allowed_keys is not None or (
            coarse_placement
            and not (self._candidate_nodes & coarse_placement.acceptable_nodes & ~acceptable_nodes).any()
        ):
            return coarse_placement
        return self._steer_by_keys([*coarse_keys, HOSTNAME_LABEL], preferred_nodes) or coarse_placement

    def _steer_by_keys(self, keys: list[str], preferred_nodes: NodeMask) -> PredictedPlacement | None:
        """Steer to the domains of `preferred_nodes`. Return `None` if another node could be selected regardless."""
        node_table, desired_nodes = self._node_table, preferred_nodes
        topologies = [node_table.get_domains(key) for key in keys]
        domain_counts = (np.count_nonzero(domains.find_present_domains(desired_nodes)) for domains in topologies)
        if any(domain_count > _MAX_STEERED_DOMAINS for domain_count in domain_counts):
            desired_nodes = node_table.build_mask(_subsample_indexes(desired_nodes.nonzero()[0]))
        steered_nodes = intersect_masks(
            [
                domains.covered_nodes & domains.find_present_domains(desired_nodes).take(domains.index_by_node)
                for domains in topologies
            ]
        )
        node_indexes = self.get_selectable_nodes(steered_nodes)
        if not (preferred_nodes & steered_nodes).take(node_indexes).all():
            return None
        return PredictedPlacement(node_table, node_indexes, steered_nodes, keys, is_steered=True)

    def _is_victim_relevant(self, node_index: int) -> bool:
        """Return whether the terminating victim on `node_index` can change which nodes are feasible."""
        return self._victim_affects_plugins or bool(self.feasible_nodes[node_index])

    def _run_cycle(self, node_resources: NodeResources) -> SchedulingCycle:
        return self._incoming_pod.run_scheduling_cycle(node_resources, self._equivalence_class.volume_nodes)

    def _update_victim_count(self, delta: int, spreads: Iterable[SpreadState] = ()) -> bool:
        node_index = self._victim.node_index
        return node_index is not None and self._simulation.update_pod_count(
            self._victim.pod, node_index, delta, spreads
        )


def _subsample_indexes(node_indexes: IntArray) -> IntArray:
    """Return `_MAX_STEERED_DOMAINS` of `node_indexes`, evenly distributed in search order.

    Each index has a fixed rank, so a change to the other indexes does not invalidate a hint that admission confirmed.
    """
    ranks = compute_dispersion_ranks(node_indexes)
    return node_indexes.take(ranks.argpartition(_MAX_STEERED_DOMAINS - 1)[:_MAX_STEERED_DOMAINS])
