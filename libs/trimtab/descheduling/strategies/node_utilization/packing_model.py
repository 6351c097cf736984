"""Describes the nodes and pods of a cluster view as a packing problem.

It applies kube-scheduler's filters and each pod's preferences, but computes no scores, since steering outweighs the
rest. That makes it cheap enough for every pod of a large cluster. The full scheduler model confirms each actual move.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.api.objects import RESOURCES, Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests, is_workload_pod
from trimtab.descheduling.default_evictor import compute_target_nodes
from trimtab.descheduling.plugin_arguments import METRIC_RESOURCE
from trimtab.descheduling.policy import DeschedulerPolicy, DeschedulerProfile
from trimtab.descheduling.strategies.node_utilization.packing import PackingItem
from trimtab.descheduling.strategies.node_utilization.rule_builder import PodRules, RuleBuilder
from trimtab.descheduling.strategies.node_utilization.utilization import MeasuredUsage
from trimtab.descheduling.strategy import PodCheck
from trimtab.scheduling.cache import get_equivalence_key
from trimtab.scheduling.framework import IncomingPod
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, intersect_masks
from trimtab.scheduling.placement_predictor import InFlightReplacement, PlacementPredictor
from trimtab.scheduling.plugins.node_affinity import NodeAffinity
from trimtab.scheduling.plugins.taint_toleration import TaintToleration
from trimtab.scheduling.predictability import check_predictability
from trimtab.scheduling.profiles import ScoringStrategy
from trimtab.scheduling.sampling import compute_required_node_count, compute_sample_size
from trimtab.scheduling.steering_keys import get_allowed_steering_keys


class NodeContext(NamedTuple):
    """What a node strategy depends on beyond the cluster view."""

    can_steer: bool = True
    in_flight_replacements: Sequence[InFlightReplacement] = ()
    leaving_pod_uids: Collection[str] = frozenset()  # Their eviction has started, or a dry run has simulated it.
    origin_nodes: Mapping[str, str] = {}  # By UID: the node from which a recent move replaced a pod.
    draining_nodes: Collection[str] = ()  # Consolidation has started to empty them.
    skipped_nodes: Collection[str] = ()  # No pod is moved off them.
    recent_move_counts: Mapping[str, int] = {}  # By node: its moves, in or out, in the last five minutes.
    check_workload: PodCheck = lambda pod: None  # Refuses a pod whose workload the gate would block for long.


class _NodeFilter(NamedTuple):
    allowed_nodes: NodeMask
    preferences: list[IntArray]
    min_node_count: int


class _PodClass(NamedTuple):
    replacement: Pod
    demand: FloatArray
    node_filter: _NodeFilter
    rules: PodRules


class PackingModel:
    """`allocatable` and `requested` have a row for each of `resources`, of which CPU and memory come first.

    The model is valid while `node_table` is that of the cache.
    """

    def __init__(
        self,
        predictor: PlacementPredictor,
        policy: DeschedulerPolicy,
        context: NodeContext,
        find_profiles: Callable[[Pod], list[DeschedulerProfile] | Refusal],
        check_workload: PodCheck,
    ) -> None:
        self._predictor, self._cache, self._policy, self._context = predictor, predictor.cache, policy, context
        self._find_profiles, self._check_workload = find_profiles, check_workload
        self.simulation = predictor.build_simulation(context.in_flight_replacements)
        self.node_table = node_table = self.simulation.node_table
        other_resources = node_table.get_or_compute_value(
            "allocatable resources", lambda: sorted({name for node in node_table.nodes for name in node.allocatable})
        )
        requested_resources = self._cache.request_table.requested
        self.resources = list(
            dict.fromkeys((*RESOURCES, "pods", *(name for name in other_resources if name in requested_resources)))
        )
        self.allocatable: FloatArray = np.array([node_table.get_allocatable(name) for name in self.resources])
        free_amounts = np.array([self.simulation.node_resources.get_free_amounts(name) for name in self.resources])
        self.requested: FloatArray = self.allocatable - free_amounts  # With the reservations of unscheduled pods.
        self._rule_builder = RuleBuilder(self._cache, policy, context.origin_nodes)
        self._classes: dict[Hashable, _PodClass | Refusal] = {}
        self._node_filters: dict[Hashable, _NodeFilter] = {}
        self._interned_masks: dict[bytes, NodeMask] = {}

    @property
    def is_valid(self) -> bool:
        return self._cache.node_table is self.node_table

    def list_pods(self, node_index: int) -> list[Pod]:
        """Return the pods that keep a node from being empty."""
        pods = self._cache.view.list_node_pods(self.node_table.names[node_index])
        return [pod for pod in pods if is_workload_pod(pod) and pod.uid not in self._context.leaving_pod_uids]

    def estimate_metric_share(self, pod: Pod, usage: MeasuredUsage) -> float:
        """A Prometheus query has no value for a pod, so each pod has an equal share of its node's."""
        pod_count = float(self.requested[self.resources.index("pods"), self.node_table.index_by_name[pod.node]])
        return usage.by_node.get(pod.node, {}).get(METRIC_RESOURCE, 0) / max(pod_count, 1)

    def build_item(self, pod: Pod) -> PackingItem | Refusal:
        if isinstance(profiles := self._find_profiles(pod), Refusal):
            return profiles
        if pod.uid in self._context.origin_nodes:
            return Refusal(RefusalCode.MOVED, "it was moved within the last hour", pod.name)
        class_key = (*get_equivalence_key(pod), id(pod.labels), *map(id, profiles))
        if (pod_class := self._classes.get(class_key)) is None:
            pod_class = self._classes[class_key] = self._build_class(pod, profiles)
        if isinstance(pod_class, Refusal):
            return Refusal(pod_class.code, pod_class.reason, pod.name)
        replacement, demand, node_filter, rules = pod_class
        if rules.depends_on_node:
            rules = self._rule_builder.build_rules(pod, replacement)
        source_index, masks = self.node_table.index_by_name[pod.node], [node_filter.allowed_nodes, *rules.node_masks]
        if pod.pvc_names:
            if isinstance(volume_nodes := self._cache.attachments.find_nodes(pod, []), Refusal):
                return volume_nodes
            masks.append(volume_nodes)
        allowed_nodes = intersect_masks(masks)
        for scores in node_filter.preferences:
            # Steering overrides no preference that the pod's own node, or any node with capacity, satisfies.
            feasible_nodes = allowed_nodes & (self.allocatable - self.requested >= demand).all(axis=0)
            allowed_nodes = allowed_nodes & (scores >= scores[feasible_nodes].max(initial=scores[source_index]))
        if allowed_nodes is not node_filter.allowed_nodes:
            allowed_nodes = self._interned_masks.setdefault(allowed_nodes.tobytes(), allowed_nodes)
        return PackingItem(
            pod,
            replacement,
            source_index,
            demand,
            allowed_nodes,
            rules.rules,
            rules.counters,
            node_filter.min_node_count,
        )

    def _build_class(self, pod: Pod, profiles: Sequence[DeschedulerProfile]) -> _PodClass | Refusal:
        if isinstance(replacement := self._predictor.predict_replacement(pod), Refusal):
            return replacement
        if refusal := (
            check_predictability(self._cache, replacement)
            or self._check_steering(replacement)
            or self._check_workload(pod)
        ):
            return refusal
        requested = compute_pod_requests(replacement.spec).requested
        if missing_resources := requested.keys() - self.resources:
            return Refusal(RefusalCode.NO_CAPACITY, f"its replacement would newly request {min(missing_resources)}")
        demand = np.array([[requested.get(resource, 0)] for resource in self.resources], dtype=np.float64)
        rules = self._rule_builder.build_rules(pod, replacement)
        return _PodClass(replacement, demand, self._get_node_filter(replacement, profiles), rules)

    def _check_steering(self, replacement: Pod) -> Refusal | None:
        """A scheduler that prefers full nodes may need no steering, which the full model decides."""
        if self._cache.scoring_strategies[replacement.spec.scheduler_name] is ScoringStrategy.MOST_ALLOCATED:
            return None
        if not self._context.can_steer:
            cause = "no admission replica is live"
        elif not self._predictor.is_steerable(replacement.namespace):
            cause = f"admission skips the namespace {replacement.namespace}"
        elif get_allowed_steering_keys(self.node_table, replacement) is not None:
            cause = f"GKE allows it no affinity for {HOSTNAME_LABEL}"
        else:
            return None
        return Refusal(RefusalCode.NEEDS_STEERING, f"its replacement cannot be steered to a node, since {cause}")

    def _get_node_filter(self, replacement: Pod, profiles: Sequence[DeschedulerProfile]) -> _NodeFilter:
        spec, node_table = replacement.spec, self.node_table
        affinity = spec.node_selector, spec.required_node_affinity, spec.preferred_node_affinity
        if (node_filter := self._node_filters.get(key := (*affinity, spec.tolerations, *map(id, profiles)))) is None:
            incoming_pod = IncomingPod(self._cache.request_table, replacement, (), ScoringStrategy.LEAST_ALLOCATED)
            feasible_nodes = intersect_masks(list(incoming_pod.static_filters.values()))
            target_nodes = compute_target_nodes(node_table, self._policy, profiles)
            node_filter = self._node_filters[key] = _NodeFilter(
                feasible_nodes & target_nodes & node_table.get_domains(HOSTNAME_LABEL).covered_nodes,
                incoming_pod.get_preference_scores((NodeAffinity, TaintToleration)),
                compute_required_node_count(
                    int(np.count_nonzero(feasible_nodes)), compute_sample_size(node_table.node_count)
                ),
            )
        return node_filter
