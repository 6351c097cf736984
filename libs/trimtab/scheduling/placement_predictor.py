"""Predicts the result of any eviction: the replacement pod, and the nodes on which it may be scheduled."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.api.objects import Pod
from trimtab.api.records import Action
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.cache import SchedulerCache, get_equivalence_key
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.fit_error import build_fit_error
from trimtab.scheduling.framework import IncomingPod
from trimtab.scheduling.node_requirements import is_tied_to_existing_nodes
from trimtab.scheduling.node_table import IntArray, NodeMask, NodeTable
from trimtab.scheduling.pending_pods import build_scheduling_queue
from trimtab.scheduling.predictability import check_predictability
from trimtab.scheduling.prediction import PlacementSummary, find_mispredicted_key
from trimtab.scheduling.simulation import (
    NodeReservation,
    PenaltyFunction,
    PodEquivalenceClass,
    PredictedPlacement,
    SchedulingQueue,
    SchedulingSimulation,
    Victim,
)
from trimtab.scheduling.spread_constraints import SpreadState
from trimtab.settings import Settings, get_skipped_namespaces

DEFAULT_SETTINGS = Settings()
_MAX_NAMED_DOMAINS = 3


class InFlightReplacement(NamedTuple):
    """An unscheduled replacement, which reserves capacity on each of `node_names`, or on every node if it is empty."""

    victim_uid: str
    replacement: Pod
    node_names: tuple[str, ...]


class VictimCandidates(NamedTuple):
    victims: list[Victim]
    refusals: dict[str, Refusal]  # By pod name, for the pods whose replacement cannot be predicted.


class PlacementPredictor:
    """Follows `view` as it changes. `mutate_pod` applies what admission would do to a new pod."""

    def __init__(
        self,
        view: ClusterView,
        mutate_pod: Callable[[Pod], Pod] = lambda pod: pod,
        settings: Settings = DEFAULT_SETTINGS,
    ) -> None:
        self.view, self.cache = view, SchedulerCache(view, settings.schedulers)
        self._mutate_pod, self._settings = mutate_pod, settings
        self.penalty_functions: Mapping[str, PenaltyFunction] = {}  # Of the enabled strategies, by name.
        self.tie_breakers: Sequence[str] = ()
        self._queue, self._queue_revision = SchedulingQueue(), -1
        self._newest_sibling_key: object = None
        self._newest_sibling: Pod | None = None

    def predict_replacement(self, victim: Pod) -> Pod | Refusal:
        """Return the pod that the owner of `victim` would create, as it would be after admission."""
        replacement = build_replacement(self.view, victim, self._find_newer_sibling(victim))
        return replacement if isinstance(replacement, Refusal) else self._mutate_pod(replacement)

    def predict_placement(
        self,
        pod: Pod,
        *,
        can_steer: bool,
        in_flight_replacements: Sequence[InFlightReplacement] = (),
        includes_default_constraints: bool = False,
    ) -> PredictedPlacement | Refusal:
        """Predict the placement of the replacement of `pod`, which is evicted for a reason other than its placement.

        The replacement is steered where that avoids a later move for its spread constraints. The scheduler's default
        constraints count only with `includes_default_constraints`, since the workload did not declare them.
        """
        simulation = self.build_simulation(in_flight_replacements, pod)
        victims, refusals = self.build_victims(simulation, [pod])
        if not victims:
            return refusals[pod.name]
        spreads = list_protected_spreads(victims[0], includes_default_constraints=includes_default_constraints)
        if refusal := check_unscheduled_pods(simulation, spreads):
            return refusal
        with EvictionSimulation(simulation, victims[0], spreads) as eviction:
            return _select_placement(
                simulation.node_table, eviction, victims[0], can_steer=can_steer and self.is_steerable(pod.namespace)
            )

    def is_new_node_required(self, pod: Pod, in_flight_replacements: Sequence[InFlightReplacement] = ()) -> bool:
        """Return whether the replacement of `pod` lacks only free CPU or memory, which a copy of a node would have."""
        simulation = self.build_simulation(in_flight_replacements, pod)
        victims, _ = self.build_victims(simulation, [pod])
        if not victims or is_tied_to_existing_nodes(self.view, victims[0].equivalence_class.incoming_pod.pod):
            return False
        with EvictionSimulation(simulation, victims[0]) as eviction:
            lacks_capacity = not eviction.feasible_nodes.any() or eviction.has_resource_contention()
            ready_nodes = simulation.node_table.ready_nodes
            return lacks_capacity and bool((ready_nodes & eviction.get_feasible_nodes_if_empty()).any())

    def is_steerable(self, namespace: str) -> bool:
        """Return whether admission receives the new pods of `namespace`."""
        return namespace not in get_skipped_namespaces(self._settings)

    def get_scheduling_queue(self) -> SchedulingQueue:
        """Return the capacity that the Pending pods would take."""
        view = self.view
        if self._queue_revision != view.revision:
            self._queue = build_scheduling_queue(self.cache, view.pending_pods.values())
            self._queue_revision = view.revision
        return self._queue

    def build_simulation(
        self, in_flight_replacements: Sequence[InFlightReplacement], victim: Pod | None = None
    ) -> SchedulingSimulation:
        """Reserve capacity for the Pending pods and `in_flight_replacements`, except `victim` and its replacement."""
        pending_pods = self.view.pending_pods
        if victim is not None and victim.uid in pending_pods:
            queue = build_scheduling_queue(self.cache, (pod for pod in pending_pods.values() if pod.uid != victim.uid))
        else:
            queue = self.get_scheduling_queue()
        reservations = [
            NodeReservation(replacement, _get_reserved_indexes(self.cache.node_table, node_names))
            for victim_uid, replacement, node_names in in_flight_replacements
            if victim is None or victim_uid != victim.uid
        ]
        simulation = SchedulingSimulation(
            self.cache, SchedulingQueue([*queue.reservations, *reservations], queue.resource_blocked_pods)
        )
        simulation.penalty_functions, simulation.tie_breakers = self.penalty_functions, self.tie_breakers
        return simulation

    def build_victims(
        self,
        simulation: SchedulingSimulation,
        pods: Iterable[Pod],
        check_pod: Callable[[Pod], Refusal | None] = lambda pod: None,
    ) -> VictimCandidates:
        """Add the replacements of `pods` to `simulation`, and return the victims in the order of `pods`.

        `check_pod` is an additional check, which is called once for each set of equivalent pods.
        """
        node_table = simulation.node_table
        reserved_pods = [(reservation.pod, reservation.node_indexes) for reservation in simulation.queue.reservations]
        incoming_pods: dict[object, IncomingPod | Refusal] = {}
        predictable_pods: list[tuple[Pod, IncomingPod, NodeMask]] = []
        refusals = {}
        for pod in pods:
            if (incoming_pod := incoming_pods.get(equivalence_key := get_equivalence_key(pod))) is None:
                incoming_pod = incoming_pods[equivalence_key] = self._add_replacement(simulation, pod, check_pod)
            if isinstance(incoming_pod, Refusal):
                refusals[pod.name] = Refusal(incoming_pod.code, incoming_pod.reason, pod.name)
            elif isinstance(volume_nodes := self.cache.attachments.find_nodes(pod, reserved_pods), Refusal):
                refusals[pod.name] = volume_nodes
            else:
                predictable_pods.append((pod, incoming_pod, volume_nodes))

        # A second pass, because only now does the simulation hold every spread that may count a victim.
        classes: dict[object, PodEquivalenceClass] = {}
        victims = []
        for pod, incoming_pod, volume_nodes in predictable_pods:
            spreads = [spread for spread in simulation.spread_states.values() if spread.constraint.is_pod_counted(pod)]
            class_key = (incoming_pod, volume_nodes is node_table.all_nodes or volume_nodes.tobytes(), *spreads)
            if class_key not in classes:
                classes[class_key] = PodEquivalenceClass(incoming_pod, volume_nodes, node_table.ready_nodes, spreads)
            victims.append(Victim(pod, node_table.index_by_name.get(pod.node), classes[class_key]))
        return VictimCandidates(victims, refusals)

    def _add_replacement(
        self, simulation: SchedulingSimulation, victim: Pod, check_pod: Callable[[Pod], Refusal | None]
    ) -> IncomingPod | Refusal:
        replacement = self.predict_replacement(victim)
        if isinstance(replacement, Refusal):
            return replacement
        if refusal := check_predictability(self.cache, replacement) or check_pod(victim):
            return refusal
        # No constraint that counts the victim may be worsened, whichever workload declares it.
        for skew in self.cache.get_skews_counting_pod(victim):
            simulation.get_or_add_spread(skew)
        return simulation.add_incoming_pod(replacement)

    def _find_newer_sibling(self, victim: Pod) -> Pod | None:
        """Return the newest pod of the same ReplicaSet. Admission may treat the pods of other owners individually."""
        view, owner = self.view, victim.owner
        if owner is None or owner.kind != "ReplicaSet":
            return None
        if (cache_key := (view.revision, victim.namespace, owner)) != self._newest_sibling_key:
            siblings = (pod for pod in view.list_workload_pods(view.get_workload_id(victim)) if pod.owner == owner)
            self._newest_sibling = max(siblings, key=lambda pod: (pod.created_s, pod.name), default=None)
            self._newest_sibling_key = cache_key
        sibling = self._newest_sibling
        return sibling if sibling and sibling.created_s > victim.created_s else None


def list_protected_spreads(victim: Victim, *, includes_default_constraints: bool) -> list[SpreadState]:
    """Return the spreads that the eviction of `victim` must not worsen."""
    spreads = victim.equivalence_class.counting_spreads
    return [spread for spread in spreads if includes_default_constraints or not spread.constraint.is_default]


def check_feasibility(eviction: EvictionSimulation, pod_name: str, nodes: NodeMask) -> Refusal | None:
    """Refuse unless the replacement in `eviction` is certain to be scheduled. The reason covers only `nodes`."""
    if not eviction.feasible_nodes.any():
        fit_error = build_fit_error(eviction.filters, nodes, eviction.ready_nodes)
        return Refusal(fit_error.code, f"its replacement would stay Pending: {fit_error.reason}", pod_name)
    if eviction.has_resource_contention():
        risk = "a Pending pod could take it first, or the replacement could preempt another pod"
        reason = f"its replacement fits only once it has released its capacity, and {risk}"
        return Refusal(RefusalCode.NO_CAPACITY, reason, pod_name)
    return None


def list_node_preferences(eviction: EvictionSimulation, victim: Victim, nodes: NodeMask) -> list[NodeMask]:
    """Return subsets of `nodes`, the best first: by the violated spreads of `victim`, and then by the tie-breakers."""
    violated_spreads = [
        spread for spread in victim.equivalence_class.counting_spreads if eviction.get_initial_excess(spread)
    ]
    if not violated_spreads or not nodes.any():
        return eviction.list_tie_broken_masks(nodes)
    pod_counts = np.add.reduce([spread.count_by_node for spread in violated_spreads])
    best_nodes = nodes & (pod_counts == pod_counts[nodes].min())
    return [*eviction.list_tie_broken_masks(best_nodes), *eviction.list_tie_broken_masks(nodes)]


def check_unscheduled_pods(simulation: SchedulingSimulation, spreads: Collection[SpreadState]) -> Refusal | None:
    """Refuse while a pod that one of `spreads` counts is about to be scheduled, since its domain is not yet known."""
    for pod, _, _ in simulation.queue.reservations:
        if not pod.unschedulable_message and any(spread.constraint.is_pod_counted(pod) for spread in spreads):
            subject = f"pod {pod.name}" if pod.uid else f"the replacement of {pod.name}"
            return Refusal(RefusalCode.WAITING, f"{subject} counts toward the same spread, and has no node yet")
    return None


def describe_misprediction(cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
    """Return how the scheduled `replacement` is placed worse than `action` predicted, or `None` if it is not."""
    prediction = PlacementSummary(action.predicted_domains, action.domain_pod_counts)
    if not (topology_key := find_mispredicted_key(cache, replacement, prediction)):
        return None
    node = cache.view.nodes.get(replacement.node)
    actual_domain = (node and node.labels.get(topology_key)) or replacement.node
    expected_domains = " or ".join(action.predicted_domains[topology_key][:_MAX_NAMED_DOMAINS])
    return f"replacement {replacement.name} was scheduled in {actual_domain}, not in {expected_domains}"


def _get_reserved_indexes(node_table: NodeTable, node_names: Sequence[str]) -> IntArray:
    if not node_names:
        return np.arange(node_table.node_count)
    index_by_name = node_table.index_by_name
    return np.array([index_by_name[name] for name in node_names if name in index_by_name], dtype=np.int64)


def _select_placement(
    node_table: NodeTable, eviction: EvictionSimulation, victim: Victim, *, can_steer: bool
) -> PredictedPlacement | Refusal:
    """Prefer the nodes that reduce a skew, then those that create no violation, then any feasible Ready node."""
    pod_name = victim.pod.name
    if refusal := check_feasibility(eviction, pod_name, node_table.all_nodes):
        return refusal
    node_masks = list_node_preferences(eviction, victim, eviction.non_worsening_nodes)
    if eviction.penalties:
        node_masks += list_node_preferences(eviction, victim, eviction.spread_preserving_nodes)
    node_masks.append(eviction.feasible_nodes & node_table.ready_nodes)
    for acceptable_nodes in node_masks:
        if placement := eviction.predict_placement(acceptable_nodes, steering=can_steer):
            return placement
    reason = "its replacement could be scheduled on a node that is not Ready"
    return Refusal(RefusalCode.NODE_NOT_READY, reason, pod_name)
