"""The Pending pods, which compete with any replacement for nodes."""

from collections.abc import Iterable

import numpy as np

from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal
from trimtab.scheduling.cache import SchedulerCache, get_equivalence_key
from trimtab.scheduling.node_table import NodeMask, intersect_masks
from trimtab.scheduling.plugins.pod_topology_spread import MAX_SKEW_EXCEEDED, match_max_skew
from trimtab.scheduling.plugins.volume_binding import filter_nodes_by_volumes
from trimtab.scheduling.predictability import check_predictability
from trimtab.scheduling.simulation import NodeReservation, SchedulingQueue, SchedulingSimulation
from trimtab.scheduling.spread_constraints import ResolvedConstraint


def build_scheduling_queue(cache: SchedulerCache, pending_pods: Iterable[Pod]) -> SchedulingQueue:
    """Return the nodes to which `pending_pods` may be bound, and the requests of those that fit on no node."""
    pods_by_key: dict[object, list[Pod]] = {}
    for pod in pending_pods:
        pods_by_key.setdefault((get_equivalence_key(pod), pod.pvc_names, pod.nominated_node), []).append(pod)
    if not pods_by_key:
        return SchedulingQueue()
    simulation = SchedulingSimulation(cache)
    reservations, resource_blocked_pods = [], []
    for pods in pods_by_key.values():
        pod = pods[0]
        if (nominated_index := simulation.node_table.index_by_name.get(pod.nominated_node)) is not None:
            reservations.append(NodeReservation(pod, np.array([nominated_index]), len(pods)))
        elif (volume_nodes := _find_volume_nodes(cache, pod)) is not None:
            incoming_pod = simulation.add_incoming_pod(pod)
            cycle = incoming_pod.run_scheduling_cycle(simulation.node_resources, volume_nodes)
            if cycle.node_indexes.size:
                node_indexes = cycle.get_selectable_nodes() if len(pods) == 1 else cycle.node_indexes
                reservations.append(NodeReservation(pod, node_indexes, len(pods)))
            else:
                resource_blocked_pods.append((incoming_pod.requests, cycle.feasible_ignoring_resources))
    return SchedulingQueue(reservations, resource_blocked_pods)


def find_blocking_constraints(cache: SchedulerCache, pod: Pod) -> list[ResolvedConstraint]:
    """Return the hard constraints that keep `pod` Pending although some node passes every other filter."""
    has_hard_constraint = any(constraint.is_hard for constraint in pod.spec.topology_spread_constraints)
    if not has_hard_constraint or (volume_nodes := _find_volume_nodes(cache, pod)) is None:
        return []
    simulation = SchedulingSimulation(cache)
    incoming_pod = simulation.add_incoming_pod(pod)
    cycle = incoming_pod.run_scheduling_cycle(simulation.node_resources, volume_nodes)
    candidate_nodes = intersect_masks(
        [mask for reason, mask in cycle.filters.items() if reason is not MAX_SKEW_EXCEEDED]
    )
    if cycle.node_indexes.size or not candidate_nodes.any():
        return []
    hard_spreads = [spread for spread in incoming_pod.spread_states if spread.constraint.is_hard]
    blocking_spreads = [
        spread
        for spread in hard_spreads
        if not (candidate_nodes & match_max_skew(spread, is_self_match=spread.constraint.is_pod_selected(pod))).any()
    ]
    # If no single constraint rejects every candidate, their combination does.
    return [spread.constraint for spread in blocking_spreads or hard_spreads]


def _find_volume_nodes(cache: SchedulerCache, pod: Pod) -> NodeMask | None:
    """Return the nodes that may access the volumes of `pod`, or `None` if a cause outside the model blocks it."""
    volume_nodes = filter_nodes_by_volumes(cache.view, cache.node_table, pod)
    is_unpredictable = isinstance(volume_nodes, Refusal) or check_predictability(cache, pod) is not None
    if pod.spec.has_scheduling_gates or (is_unpredictable and pod.unschedulable_message):
        return None
    return cache.node_table.all_nodes if isinstance(volume_nodes, Refusal) else volume_nodes
