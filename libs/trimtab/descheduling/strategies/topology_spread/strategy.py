"""The strategy that evicts pods to restore their topology spread constraints."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import ClassVar

from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import KubeObject, Pod, Service, WorkloadId
from trimtab.api.records import Action
from trimtab.api.refusals import Refusal
from trimtab.cluster.surge import can_surge
from trimtab.descheduling.policy import SPREAD_PLUGIN, DeschedulerPolicy
from trimtab.descheduling.strategies.topology_spread.node_requests import plan_zone_request
from trimtab.descheduling.strategies.topology_spread.planner import SearchInput, SpreadProblem
from trimtab.descheduling.strategies.topology_spread.victims import EvictionPermissions
from trimtab.descheduling.strategies.topology_spread.workloads import check_group_stability, find_spread_group
from trimtab.descheduling.strategy import NodeRequest, PlanningContext, Strategy
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.missing_zones import list_missing_zone_skews
from trimtab.scheduling.placement_predictor import describe_misprediction
from trimtab.scheduling.spread_constraints import ConstraintSkew


class TopologySpreadStrategy(Strategy):
    """Workloads whose constraints count each other's pods form one problem."""

    name: ClassVar[str] = SPREAD_PLUGIN

    @classmethod
    def is_enabled(cls, policy: DeschedulerPolicy | None) -> bool:
        """Spread violations are reported under any policy, and under none."""
        return True

    def find_affected_workloads(self, changed_objects: Iterable[KubeObject]) -> Iterator[WorkloadId]:
        view = self._view
        affected_pods: dict[str, Pod] = {}
        for changed_object in changed_objects:
            if isinstance(changed_object, Pod):
                namespace = view.get_namespace(changed_object.namespace)
                for pod in namespace.find_pods_with_matching_spread(changed_object.labels):
                    affected_pods[pod.uid] = pod
            elif isinstance(changed_object, Service):  # The scheduler's default constraints use its selector.
                for pod in view.get_namespace(changed_object.namespace).select_pods(changed_object.selector):
                    affected_pods[pod.uid] = pod
        return map(view.get_workload_id, affected_pods.values())

    def build_problem(self, workload: WorkloadId, now_s: float) -> SpreadProblem:
        policy, skews = self._policy, self._cache.get_workload_skews(workload)
        if policy is None or not any(map(self._is_enforced_violation, skews)):
            return SpreadProblem(self._predictor, policy, workload, {workload: skews})
        group = find_spread_group(self._cache, workload, skews)
        group_skews = dict.fromkeys(skew for member_skews in group.values() for skew in member_skews)
        violated_skews = list(filter(self._is_enforced_violation, group_skews))
        pods = [pod for member in group for pod in self._view.list_active_pods(member) if pod.node]
        permissions = EvictionPermissions(partial(self.find_allowing_profiles, now_s=now_s))
        has_evictable_pod = any(map(permissions.is_evictable, pods))
        instability = check_group_stability(self._view, group, violated_skews) if has_evictable_pod else None
        search_input = SearchInput(violated_skews, pods, permissions, instability, self._settings.dry_run)
        return SpreadProblem(self._predictor, policy, workload, group, search_input)

    def plan_node_request(self, workload: WorkloadId, context: PlanningContext, now_s: float) -> NodeRequest | None:
        if self._policy is None or not self._predictor.is_steerable(workload.namespace):
            return None
        skews = self._cache.get_workload_skews(workload)
        missing_zone_skews = [missing.existing_skew for missing in list_missing_zone_skews(self._cache, workload)]
        violated_skews = [
            skew
            for skew in skews
            if skew.constraint.topology_key == ZONE_LABEL and (skew.excess or skew in missing_zone_skews)
        ]
        if not violated_skews or check_group_stability(
            self._view, find_spread_group(self._cache, workload, skews), violated_skews
        ):
            return None
        for skew in violated_skews:
            pods = [pod for pod in self._view.list_workload_pods(workload) if self._can_request_node(pod, skew, now_s)]
            if request := plan_zone_request(self._predictor, skew, pods, context):
                return request
        return None

    @classmethod
    def verify_outcome(cls, cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
        """A move reduces the skew as planned if its replacement is in a predicted domain, or an equally empty one."""
        return describe_misprediction(cache, action, replacement)

    def _can_request_node(self, pod: Pod, skew: ConstraintSkew, now_s: float) -> bool:
        constraint = skew.constraint
        if not (pod.is_active and constraint.is_pod_counted(pod) and can_surge(self._view, self._settings, pod)):
            return False
        profiles = self.find_allowing_profiles(pod, now_s)
        return not isinstance(profiles, Refusal) and any(
            profile.is_constraint_enabled(is_hard=constraint.is_hard, is_default=constraint.is_default)
            for profile in profiles
        )

    def _is_enforced_violation(self, skew: ConstraintSkew) -> bool:
        constraint = skew.constraint
        return (
            skew.excess > 0
            and self._policy is not None
            and self._policy.is_constraint_enabled(is_hard=constraint.is_hard, is_default=constraint.is_default)
        )
