"""RemoveDuplicates: spreads the replicas of one owner evenly over the nodes that they can use."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar

import numpy as np

from trimtab.api.objects import Owner, Pod, PodSpec, WorkloadId
from trimtab.api.records import Action
from trimtab.descheduling.plugin_arguments import DuplicatesArguments
from trimtab.descheduling.pod_strategy import PodStrategy, PodViolation
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.descheduling.workload_stability import has_replicated_owner
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.node_table import IntArray, NodeMask
from trimtab.scheduling.simulation import SchedulingSimulation, Victim

_GroupKey = tuple[Owner | None, tuple[str, ...]]  # An owner, and the sorted images of a pod.


class DuplicatesStrategy(PodStrategy):
    """A node may keep its share of a group's pods, rounded up. A move must fill no other node past that share."""

    name: ClassVar[str] = DuplicatesArguments.PLUGIN
    _counted_key: object = None  # The view's revision, and the group that `_pod_counts` counts.
    _pod_counts: IntArray

    def find_violations(self, workload: WorkloadId, now_s: float) -> Iterator[PodViolation]:
        pods = self._view.list_workload_pods(workload)
        if len({pod.node for pod in pods}) == len(pods):
            return
        groups: dict[_GroupKey, dict[str, list[Pod]]] = {}
        profiles_by_uid = {pod.uid: self._list_profiles(pod) for pod in pods}
        for pod in pods:
            if profiles_by_uid[pod.uid]:
                groups.setdefault(_get_group_key(pod), {}).setdefault(pod.node, []).append(pod)
        for pods_by_node in groups.values():
            first_pod = next(iter(pods_by_node.values()))[0]
            limit = self._compute_limit(first_pod.spec, sum(map(len, pods_by_node.values())))
            if limit is None or not has_replicated_owner(self._view, first_pod):
                continue
            for node_name, node_pods in pods_by_node.items():
                uids = [pod.uid for pod in node_pods]
                reason = f"node {node_name} has {len(uids)} of its replicas, and an even spread has at most {limit}"
                for pod in node_pods if len(uids) > limit else ():
                    profiles = profiles_by_uid[pod.uid]
                    yield PodViolation(
                        pod, profiles, reason, rank=-len(uids), conflict_uids=uids, min_conflict_count=limit + 1
                    )

    def select_nodes(self, violation: PodViolation, eviction: EvictionSimulation) -> NodeMask:
        if (penalties := eviction.penalties.get(self.name)) is None:
            return ~self._cache.node_table.all_nodes
        return super().select_nodes(violation, eviction) & np.equal(penalties, 0)

    def compute_penalties(self, simulation: SchedulingSimulation, victim: Victim) -> IntArray | None:
        """Return by how many pods the replacement would take each node past its share of the group."""
        pod = victim.pod
        if not self._list_profiles(pod):
            return None
        pod_counts, images = self._count_group_pods(pod).copy(), _get_images(pod.spec)
        if (pod_count := int(pod_counts.sum())) < 2 or (limit := self._compute_limit(pod.spec, pod_count)) is None:
            return None
        for (spec, node_index), delta in simulation.pod_count_changes.get(pod.owner, Counter()).items():
            if delta and _get_images(spec) == images:
                pod_counts[node_index] += delta
        penalties: IntArray = np.maximum(pod_counts + 1 - limit, 0)
        return penalties

    @classmethod
    def verify_outcome(cls, cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
        pods = cache.view.list_workload_pods(action.workload)
        pod_counts = Counter(
            pod.node for pod in pods if pod.is_active and not pod.is_released and pod.owner == replacement.owner
        )
        if (pod_count := pod_counts[replacement.node]) > max(1, pod_counts[action.source_node]):
            return f"replacement {replacement.name} was scheduled on {replacement.node}, which has {pod_count} replicas"
        return super().verify_outcome(cache, action, replacement)

    def _list_profiles(self, pod: Pod) -> list[DeschedulerProfile]:
        return [profile for profile in self.list_selecting_profiles(pod) if is_owner_included(profile, pod)]

    def _compute_limit(self, spec: PodSpec, pod_count: int) -> int | None:
        """Return the most pods that a node may keep, or `None` if fewer than two nodes are eligible."""
        node_count = int(np.count_nonzero(self.compute_eligible_nodes(spec)))
        return math.ceil(pod_count / node_count) if node_count > 1 else None

    def _count_group_pods(self, pod: Pod) -> IntArray:
        group_key, table = _get_group_key(pod), self._cache.node_table
        if (counted_key := (self._view.revision, group_key)) != self._counted_key:
            node_indexes = [
                table.index_by_name[sibling.node]
                for sibling in self._view.list_workload_pods(self._view.get_workload_id(pod))
                if sibling.is_active and sibling.node in table.index_by_name and _get_group_key(sibling) == group_key
            ]
            self._counted_key, self._pod_counts = counted_key, np.bincount(node_indexes, minlength=table.node_count)
        return self._pod_counts


def is_owner_included(profile: DeschedulerProfile, pod: Pod) -> bool:
    """Return whether `pod` has an owner whose kind is not in the `excludeOwnerKinds` of `profile`."""
    excluded_kinds = profile.get_arguments(DuplicatesArguments).exclude_owner_kinds
    return pod.owner is not None and pod.owner.base_kind not in excluded_kinds


def _get_group_key(pod: Pod) -> _GroupKey:
    return pod.owner, _get_images(pod.spec)


@lru_cache(maxsize=256)
def _get_images(spec: PodSpec) -> tuple[str, ...]:
    return tuple(sorted(container.image for container in spec.containers if container.role == "app"))
