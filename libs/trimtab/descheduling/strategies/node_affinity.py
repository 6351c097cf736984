"""RemovePodsViolatingNodeAffinity: moves pods to nodes that match their node affinity, or match it better."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Action
from trimtab.cluster.replacement import get_unsteered_spec
from trimtab.descheduling.plugin_arguments import PREFERRED_AFFINITY, REQUIRED_AFFINITY, NodeAffinityArguments
from trimtab.descheduling.pod_strategy import PodStrategy, PodViolation
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.node_table import IntArray, NodeMask, NodeTerms
from trimtab.scheduling.plugins.node_affinity import match_node_affinity, sum_preferred_weights
from trimtab.scheduling.simulation import SchedulingSimulation, Victim


class NodeAffinityStrategy(PodStrategy):
    name: ClassVar[str] = NodeAffinityArguments.PLUGIN

    def find_violations(self, workload: WorkloadId, now_s: float) -> Iterator[PodViolation]:
        table = self._cache.node_table
        for pod in self._view.list_workload_pods(workload):
            spec = pod.spec
            if not (spec.node_selector or spec.required_node_affinity or spec.preferred_node_affinity):
                continue
            if (node_index := table.index_by_name.get(pod.node)) is None:
                continue
            if not match_node_affinity(table, spec)[node_index] and (
                profiles := self._list_profiles(pod, REQUIRED_AFFINITY)
            ):
                reason = f"node {pod.node} does not match its node selector or required node affinity"
                yield PodViolation(pod, profiles, reason, is_hard=True)
            elif spec.preferred_node_affinity and (profiles := self._list_profiles(pod, PREFERRED_AFFINITY)):
                weights = sum_preferred_weights(table, _get_preferences(pod))
                if (weight := int(weights[node_index])) < (best_weight := self._get_best_weight(pod)):
                    reason = f"its node preferences weigh {weight} on node {pod.node}, and {best_weight} on another"
                    yield PodViolation(pod, profiles, reason, rank=1 + weight)

    def select_nodes(self, violation: PodViolation, eviction: EvictionSimulation) -> NodeMask:
        if violation.is_hard:
            return super().select_nodes(violation, eviction)
        table = self._cache.node_table
        weights = sum_preferred_weights(table, _get_preferences(violation.pod))
        better_nodes: NodeMask = weights > weights[table.index_by_name[violation.pod.node]]
        return better_nodes

    def compute_penalties(self, simulation: SchedulingSimulation, victim: Victim) -> IntArray | None:
        """Return the weight that each node lacks. Any node is better than one that the pod may no longer use."""
        pod = victim.equivalence_class.incoming_pod.pod
        if not pod.spec.preferred_node_affinity or not self._list_profiles(victim.pod, PREFERRED_AFFINITY):
            return None
        weights = sum_preferred_weights(simulation.node_table, pod.spec.preferred_node_affinity)
        return np.where(self.compute_eligible_nodes(pod.spec), -weights, 1)

    @classmethod
    def verify_outcome(cls, cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
        table, spec = cache.node_table, replacement.spec
        source_index, node_index = map(table.index_by_name.get, (action.source_node, replacement.node))
        if source_index is not None and node_index is not None and match_node_affinity(table, spec)[source_index]:
            weights = sum_preferred_weights(table, _get_preferences(replacement))
            if weights.any() and weights[node_index] <= weights[source_index]:
                return f"replacement {replacement.name} was scheduled on {replacement.node}, which it prefers no more"
        return super().verify_outcome(cache, action, replacement)

    def _list_profiles(self, pod: Pod, affinity_type: str) -> list[DeschedulerProfile]:
        return [
            profile
            for profile in self.list_selecting_profiles(pod)
            if affinity_type in profile.get_arguments(NodeAffinityArguments).node_affinity_type
        ]

    def _get_best_weight(self, pod: Pod) -> int:
        table, spec, terms = self._cache.node_table, pod.spec, _get_preferences(pod)
        return table.get_or_compute_value(
            ("best weight", terms, spec.tolerations, spec.node_selector, spec.required_node_affinity),
            lambda: int(sum_preferred_weights(table, terms)[self.compute_eligible_nodes(spec)].max(initial=0)),
        )


def _get_preferences(pod: Pod) -> NodeTerms:
    return get_unsteered_spec(pod).preferred_node_affinity
