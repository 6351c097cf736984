"""Predicts the placement of a replacement that is scheduled while the released pod still runs."""

from collections.abc import Sequence

from msgspec.structs import replace

from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.surge import get_released_labels
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.fit_error import build_fit_error
from trimtab.scheduling.node_requirements import is_tied_to_existing_nodes
from trimtab.scheduling.node_table import NodeMask
from trimtab.scheduling.placement_predictor import InFlightReplacement, PlacementPredictor
from trimtab.scheduling.simulation import PredictedPlacement, SchedulingSimulation, Victim


class SurgeSimulation:
    """The cluster after the release of `victim`, which keeps its node and loses only its `pod-template-hash`.

    Every selector that does not use that label still counts it. One with the label in `matchLabelKeys` does not.
    """

    def __init__(self, predictor: PlacementPredictor, simulation: SchedulingSimulation, victim: Victim) -> None:
        self._predictor, self._simulation, self._pod = predictor, simulation, victim.pod
        self._replacement = victim.equivalence_class.incoming_pod.pod
        with EvictionSimulation(simulation, victim) as eviction:
            # The pod's own preferences are evaluated as they will be after the eviction.
            self._preferred_nodes = (
                eviction.get_preference_preserving_nodes() if eviction.feasible_nodes.any() else eviction.feasible_nodes
            )
        if victim.node_index is not None:
            released_pod = replace(victim.pod, labels=get_released_labels(victim.pod))
            spreads = victim.equivalence_class.counting_spreads
            remaining_spreads = [spread for spread in spreads if spread.constraint.is_pod_counted(released_pod)]
            simulation.update_pod_count(victim.pod, victim.node_index, -1, spreads)
            simulation.update_pod_count(released_pod, victim.node_index, 1, remaining_spreads)
        self._incoming_pod = victim.equivalence_class.incoming_pod
        self._unbound_victim = victim._replace(node_index=None)
        self._scheduling = EvictionSimulation(simulation, self._unbound_victim)

    @property
    def feasible_nodes(self) -> NodeMask:
        return self._scheduling.feasible_nodes

    def predict_placement(self, planned: PredictedPlacement, *, can_steer: bool) -> PredictedPlacement | Refusal:
        """Return a placement that is as good as `planned`, which was predicted for an eviction that comes first."""
        acceptable_nodes = planned.acceptable_nodes & self._simulation.node_table.ready_nodes
        if not (feasible_nodes := acceptable_nodes & self.feasible_nodes).any():
            fit_error = build_fit_error(self._scheduling.filters, acceptable_nodes)
            reason = f"no suitable node is feasible for a second copy: {fit_error.reason}"
            return Refusal(fit_error.code, reason, self._pod.name)
        steering = can_steer and self._predictor.is_steerable(self._pod.namespace)
        for nodes in (feasible_nodes & self._preferred_nodes, feasible_nodes):
            if nodes.any() and (placement := self._scheduling.predict_placement(nodes, steering=steering)):
                return placement
        # The released pod adds to the counts, so the spread score may outweigh steering only now.
        if steering and self._incoming_pod.try_level_spread_score():
            leveled = EvictionSimulation(self._simulation, self._unbound_victim)
            if (placement := leveled.predict_placement(feasible_nodes, steering=True)) and placement.is_steered:
                placement.levels_spread_score = True
                return placement
        reason = "beside the running pod, the scheduler would not surely choose a suitable node"
        return Refusal(RefusalCode.OUTSCORED, reason, self._pod.name)

    def can_use_capacity(self, node_name: str) -> bool:
        """Return whether the replacement could be scheduled on `node_name` if other pods left it."""
        node_index = self._simulation.node_table.index_by_name.get(node_name)
        return node_index is not None and bool(self._scheduling.get_feasible_nodes_if_empty()[node_index])

    def check_larger_node(self) -> Refusal | None:
        """Refuse unless only CPU and memory keep the replacement from a larger copy of an existing node."""
        is_tied = is_tied_to_existing_nodes(self._predictor.view, self._replacement)
        if not is_tied and self._scheduling.get_feasible_nodes_if_empty().any():
            return None
        return Refusal(RefusalCode.NO_SURGE, "a larger node would not be feasible for a second copy", self._pod.name)

    def is_new_node_sufficient(self, nodes: NodeMask) -> bool:
        """Return whether the replacement would wait for a copy of one of `nodes`, and would then fit.

        A node autoscaler is assumed to add only such nodes as the cluster has. A replacement that could preempt a pod
        would not wait.
        """
        view, node_table = self._predictor.view, self._simulation.node_table
        if (nodes & self.feasible_nodes).any() or is_tied_to_existing_nodes(view, self._replacement):
            return False
        template_nodes = nodes & node_table.ready_nodes & self._scheduling.get_feasible_nodes_if_empty()
        priority = self._replacement.spec.priority
        pods = (pod for index in template_nodes.nonzero()[0] for pod in view.list_node_pods(node_table.names[index]))
        # A pod with a negative priority is a placeholder, which exists to be preempted.
        return bool(template_nodes.any()) and not (
            priority > 0 and any(0 <= pod.spec.priority < priority for pod in pods)
        )


def simulate_surge(
    predictor: PlacementPredictor, pod: Pod, in_flight_replacements: Sequence[InFlightReplacement] = ()
) -> SurgeSimulation | Refusal:
    """Return the simulation of a surge of `pod`, or why its replacement cannot be predicted."""
    simulation = predictor.build_simulation(in_flight_replacements, pod)
    victims, refusals = predictor.build_victims(simulation, [pod])
    return SurgeSimulation(predictor, simulation, victims[0]) if victims else refusals[pod.name]
