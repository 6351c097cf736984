"""Moves pods to acceptable nodes in a simulation. A strategy supplies only the pods and the nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import is_workload_pod
from trimtab.descheduling.default_evictor import compute_target_nodes
from trimtab.descheduling.policy import DeschedulerPolicy, DeschedulerProfile
from trimtab.descheduling.strategy import MoveRank, PlannedMove, PlanningContext
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.fit_error import build_fit_error
from trimtab.scheduling.node_table import NodeMask
from trimtab.scheduling.placement_predictor import (
    PlacementPredictor,
    check_feasibility,
    check_unscheduled_pods,
    list_node_preferences,
    list_protected_spreads,
)
from trimtab.scheduling.simulation import PodEquivalenceClass, PredictedPlacement, Victim

# Returns the nodes on which the replacement achieves the purpose of the move. The victim is already removed.
NodeSelector = Callable[[EvictionSimulation], NodeMask]


class Relocation:
    """One simulation in which `pods`, of any workloads, can be moved one after another.

    `profiles_by_uid` holds the profiles that allow each pod's eviction. Every move is certain to fit, worsens no spread
    constraint and raises no strategy's penalty.
    """

    def __init__(
        self,
        predictor: PlacementPredictor,
        policy: DeschedulerPolicy,
        context: PlanningContext,
        pods: Sequence[Pod],
        profiles_by_uid: Mapping[str, Sequence[DeschedulerProfile]],
        *,
        protects_default_constraints: bool,
    ) -> None:
        self._predictor, self._context = predictor, context
        self._protects_default_constraints = protects_default_constraints
        self.simulation = predictor.build_simulation(context.in_flight_replacements)
        victims, self._refusals = predictor.build_victims(self.simulation, pods)
        self.victims: dict[str, Victim] = {}  # By UID; without the pods whose replacement cannot be predicted.
        classes: dict[object, PodEquivalenceClass] = {}
        for pod, node_index, unrestricted_class in victims:
            profiles = profiles_by_uid[pod.uid]
            if (class_key := (unrestricted_class, *map(id, profiles))) not in classes:
                target_nodes = compute_target_nodes(self.simulation.node_table, policy, profiles)
                classes[class_key] = replace(unrestricted_class, target_nodes=target_nodes)
            self.victims[pod.uid] = Victim(pod, node_index, classes[class_key])

    def move_pod(self, pod: Pod, select_nodes: NodeSelector, strategy: str, reason: str) -> PlannedMove | Refusal:
        """Plan the move of `pod` to one of the selected nodes, and apply it to the simulation."""
        if (victim := self.victims.get(pod.uid)) is None:
            return self._refusals[pod.name]
        spreads = list_protected_spreads(victim, includes_default_constraints=self._protects_default_constraints)
        if refusal := check_unscheduled_pods(self.simulation, spreads):
            return refusal
        with EvictionSimulation(self.simulation, victim, spreads) as eviction:
            placement = self._predict_placement(eviction, victim, select_nodes(eviction))
            if isinstance(placement, Refusal):
                return placement
            rank = self._compute_rank(eviction, placement)
        self.simulation.move_pod(victim, int(placement.node_indexes[0]))
        workload, replacement = self._predictor.view.get_workload_id(pod), victim.equivalence_class.incoming_pod.pod
        return PlannedMove(workload, pod, replacement, placement, reason, strategy, rank=rank)

    def remove_workload_pods(self, node: str) -> None:
        """Remove the pods that keep `node` from being empty. They still count toward their spreads."""
        for pod in filter(is_workload_pod, self._predictor.view.list_node_pods(node)):
            self.simulation.update_pod_count(pod, self.simulation.node_table.index_by_name[node], -1)

    def _compute_rank(self, eviction: EvictionSimulation, placement: PredictedPlacement) -> MoveRank:
        if not (strategies := eviction.list_unsatisfied_strategies(placement)):
            return MoveRank.OPTIMAL
        if not set(strategies).issubset(self.simulation.tie_breakers):
            return MoveRank.VIOLATING
        pod_counts = self._predictor.cache.request_table.workload_pod_counts
        return MoveRank.UNBALANCED if pod_counts.take(placement.node_indexes).any() else MoveRank.EMPTY_NODE

    def _predict_placement(
        self, eviction: EvictionSimulation, victim: Victim, selected_nodes: NodeMask
    ) -> PredictedPlacement | Refusal:
        pod = victim.pod
        if refusal := check_feasibility(eviction, pod.name, self.simulation.node_table.all_nodes):
            return refusal
        can_steer = self._context.can_steer and self._predictor.is_steerable(pod.namespace)
        acceptable_nodes = eviction.apply_penalties(selected_nodes & eviction.spread_preserving_nodes)
        for nodes in list_node_preferences(eviction, victim, acceptable_nodes) if acceptable_nodes.any() else ():
            if placement := eviction.predict_placement(nodes, steering=can_steer):
                return placement if placement.is_steered else placement.add_topology_key(HOSTNAME_LABEL)
        if acceptable_nodes.any():
            code, reason = _diagnose_scores(eviction, acceptable_nodes, can_steer=can_steer)
        else:
            code, reason = _diagnose_filters(eviction, selected_nodes)
        return Refusal(code, reason, pod.name)


def _diagnose_filters(eviction: EvictionSimulation, selected_nodes: NodeMask) -> tuple[RefusalCode, str]:
    """Return why none of `selected_nodes` is acceptable."""
    if not selected_nodes.any():
        return RefusalCode.NO_GAIN, "no other node would be better"
    if not (nodes := selected_nodes & eviction.feasible_nodes).any():
        fit_error = build_fit_error(eviction.filters, selected_nodes, eviction.ready_nodes)
        return fit_error.code, f"no better node is feasible: {fit_error.reason}"
    for spread, non_worsening_nodes in eviction.get_non_worsening_masks().items():
        if not (nodes := nodes & non_worsening_nodes).any():
            return RefusalCode.WORSENS_CONSTRAINT, f"a move to any suitable node would worsen {spread.constraint}"
    if refusal := eviction.check_penalties(nodes, "any suitable node"):
        return refusal.code, refusal.reason
    return RefusalCode.WORSENS_CONSTRAINT, "each suitable node is not Ready, or is outside the policy or a constraint"


def _diagnose_scores(eviction: EvictionSimulation, nodes: NodeMask, *, can_steer: bool) -> tuple[RefusalCode, str]:
    """Return why the scheduler might not select one of the acceptable `nodes`."""
    if not (nodes & eviction.get_preference_preserving_nodes()).any():
        return RefusalCode.PREFERENCE, "its own preferences, or a PreferNoSchedule taint, keep it from a suitable node"
    if not can_steer and eviction.predict_placement(nodes, steering=True):
        remedy = "steering needs admission running, and never applies to kube-system or Trimtab's own namespace"
        return RefusalCode.NEEDS_STEERING, f"the scheduler would not surely choose a suitable node; {remedy}"
    if eviction.is_sampled:
        return RefusalCode.SAMPLING, "the scheduler scores only a sample of the nodes, and could miss the suitable ones"
    return RefusalCode.OUTSCORED, "the scheduler's other scores outweigh the suitable nodes, even with steering"
