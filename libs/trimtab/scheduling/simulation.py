"""A mutable copy of the scheduling state, in which pods can be moved."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.api.objects import Owner, Pod, PodSpec
from trimtab.cluster.pod_requests import PodRequests, compute_pod_requests, get_effective_spec
from trimtab.cluster.replacement import REPLACE_AFTER_DELETION_KINDS
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.framework import IncomingPod
from trimtab.scheduling.node_resources import NodeResources
from trimtab.scheduling.node_table import IntArray, NodeMask, NodeTable, intersect_masks
from trimtab.scheduling.profiles import ScoringStrategy
from trimtab.scheduling.spread_constraints import ConstraintSkew, ResolvedConstraint, SpreadState


class NodeReservation(NamedTuple):
    """`pod_count` unbound pods like `pod`, which may be bound to any of `node_indexes`."""

    pod: Pod
    node_indexes: IntArray
    pod_count: int = 1


class SchedulingQueue(NamedTuple):
    reservations: Sequence[NodeReservation] = ()
    # The requests of each unschedulable pod, with the nodes that only insufficient resources make infeasible.
    resource_blocked_pods: Sequence[tuple[PodRequests, NodeMask]] = ()


_EMPTY_QUEUE = SchedulingQueue()


@dataclass(eq=False)
class PodEquivalenceClass:
    """The state shared by victims whose replacements are scheduled identically."""

    incoming_pod: IncomingPod
    volume_nodes: NodeMask
    target_nodes: NodeMask  # The nodes that are acceptable for the replacement.
    counting_spreads: list[SpreadState] = field(default_factory=list)
    evictable_for: frozenset[ResolvedConstraint] = frozenset()  # The constraints that can justify an eviction.

    @cached_property
    def reachable_nodes(self) -> NodeMask:
        """The target nodes that are feasible if resources and other pods are ignored."""
        return intersect_masks([self.volume_nodes, self.target_nodes, *self.incoming_pod.static_filters.values()])

    @property
    def waits_for_victim(self) -> bool:
        """Whether the replacement is created only after the victim has been deleted and has released its resources."""
        owner = self.incoming_pod.pod.owner
        return owner is not None and owner.base_kind in REPLACE_AFTER_DELETION_KINDS


class Victim(NamedTuple):
    pod: Pod
    node_index: int | None  # `None` for an unbound pod.
    equivalence_class: PodEquivalenceClass


# Returns, by node, how far the replacement of a victim would violate a strategy. See `Strategy.compute_penalties`.
PenaltyFunction = Callable[["SchedulingSimulation", Victim], IntArray | None]


def get_node_indexes(victims: Iterable[Victim]) -> IntArray:
    return np.array([victim.node_index for victim in victims], dtype=np.int64)


class PredictedPlacement:
    """The nodes to which a replacement may be bound. The first node and the first domains are the most likely."""

    def __init__(
        self,
        node_table: NodeTable,
        node_indexes: IntArray,
        acceptable_nodes: NodeMask,
        topology_keys: Sequence[str],
        *,
        is_steered: bool,
    ) -> None:
        self.node_indexes, self.is_steered = node_indexes, is_steered
        self.levels_spread_score = False  # Whether the steering holds only with `SCORE_LEVELING_CONSTRAINT`.
        self._node_table, self.acceptable_nodes, self._topology_keys = node_table, acceptable_nodes, topology_keys

    @cached_property
    def node_names(self) -> tuple[str, ...]:
        return tuple(map(self._node_table.names.__getitem__, self.node_indexes.tolist()))

    @cached_property
    def target_domains(self) -> dict[str, tuple[str, ...]]:
        """By topology key, the domains that are as good as the most likely one. Steering requests exactly these."""
        return self.list_domains(self._node_table.node_count)

    def add_topology_key(self, key: str) -> "PredictedPlacement":
        """Return this placement, described by the domains of `key` as well."""
        keys = list(dict.fromkeys((key, *self._topology_keys)))
        return PredictedPlacement(
            self._node_table, self.node_indexes, self.acceptable_nodes, keys, is_steered=self.is_steered
        )

    def list_domains(self, limit: int) -> dict[str, tuple[str, ...]]:
        """Return the first `limit` target domains of each topology key, omitting a key that a target node lacks."""
        names_by_key = {}
        for key in self._topology_keys:
            domains = self._node_table.get_domains(key)
            present_indexes = domains.find_present_domains(self.acceptable_nodes).nonzero()[0][: limit + 1].tolist()
            ordered_indexes = dict.fromkeys([domains.index_by_node_list[self.node_indexes[0]], *present_indexes])
            if len(domains.names) not in ordered_indexes:
                names_by_key[key] = tuple(domains.names[index] for index in ordered_indexes)[:limit]
        return names_by_key


class SchedulingSimulation:
    """Add every incoming pod and spread before moving any pod: they are initialized from the unmodified cache."""

    def __init__(self, cache: SchedulerCache, queue: SchedulingQueue = _EMPTY_QUEUE) -> None:
        self.cache, self.queue = cache, queue
        self._request_table = cache.request_table
        self.node_table = self._request_table.node_table
        self.node_resources = NodeResources(self.node_table, self._request_table.requested)
        self.spread_states: dict[ResolvedConstraint, SpreadState] = {}
        self._incoming_pods: list[IncomingPod] = []
        self.penalty_functions: Mapping[str, PenaltyFunction] = {}  # By strategy name, in order of precedence.
        self.tie_breakers: Sequence[str] = ()  # The names in `penalty_functions` that only break ties, in order.
        # Only with `penalty_functions`: the pods added and removed, by owner, then by spec and node index.
        self.pod_count_changes: dict[Owner | None, Counter[tuple[PodSpec, int]]] = {}
        for pod, node_indexes, pod_count in queue.reservations:
            self.node_resources.reserve_resources(compute_pod_requests(pod.spec), node_indexes, pod_count)

    def get_or_add_spread(self, skew: ConstraintSkew) -> SpreadState:
        if (spread := self.spread_states.get(skew.constraint)) is None:
            spread = self.spread_states[skew.constraint] = SpreadState(skew)
        return spread

    def add_incoming_pod(self, pod: Pod) -> IncomingPod:
        spreads = [self.get_or_add_spread(skew) for skew in self.cache.get_pod_skews(pod)]
        # A Pending pod reserves capacity even if its scheduler is not declared.
        strategy = self.cache.scoring_strategies.get(pod.spec.scheduler_name, ScoringStrategy.LEAST_ALLOCATED)
        incoming_pod = IncomingPod(self._request_table, pod, spreads, strategy)
        for reservation in self.queue.reservations:
            incoming_pod.add_nominated_pod(reservation.pod, reservation.node_indexes)
        self._incoming_pods.append(incoming_pod)
        return incoming_pod

    def update_pod_count(self, pod: Pod, node_index: int, delta: int, spreads: Iterable[SpreadState] = ()) -> bool:
        """Add `delta` copies of `pod` to a node and to `spreads`. Return whether a stateful plugin is affected."""
        self.node_resources.update_pod_count(compute_pod_requests(get_effective_spec(pod)), node_index, delta)
        for spread in spreads:
            spread.update_pod_count(node_index, delta)
        if self.penalty_functions:
            self.pod_count_changes.setdefault(pod.owner, Counter())[pod.spec, node_index] += delta
        return sum(incoming_pod.update_pod_count(pod, node_index, delta) for incoming_pod in self._incoming_pods) > 0

    def move_pod(self, victim: Victim, node_index: int, delta: int = 1) -> None:
        """Remove `victim` and add its replacement at `node_index`. `delta=-1` reverts that."""
        spreads = victim.equivalence_class.counting_spreads
        if victim.node_index is not None:
            self.update_pod_count(victim.pod, victim.node_index, -delta, spreads)
        self.update_pod_count(victim.equivalence_class.incoming_pod.pod, node_index, delta, spreads)
