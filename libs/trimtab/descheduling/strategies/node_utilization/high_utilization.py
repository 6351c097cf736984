"""HighNodeUtilization and `--consolidate`: empties nodes, so that a node autoscaler can remove them."""

from collections.abc import Sequence
from itertools import chain
from typing import ClassVar

import numpy as np

from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests, is_workload_pod
from trimtab.descheduling.default_evictor import find_drained_nodes
from trimtab.descheduling.plugin_arguments import (
    METRIC_RESOURCE,
    HighNodeUtilizationArguments,
    LowNodeUtilizationArguments,
)
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.descheduling.strategies.node_utilization.base import (
    BlockedPod,
    NodePlan,
    NodeStrategy,
    NodeTask,
    PlanSteps,
    build_task,
    find_planned_index,
)
from trimtab.descheduling.strategies.node_utilization.node_ranking import NodeRanking, rank_nodes
from trimtab.descheduling.strategies.node_utilization.node_search import MAX_SEARCHED_NODES, NodeSearch
from trimtab.descheduling.strategies.node_utilization.packing import NodePacker, PackingItem
from trimtab.descheduling.strategies.node_utilization.packing_model import NodeContext, PackingModel
from trimtab.descheduling.strategies.node_utilization.removable_nodes import find_freed_nodes, find_removable_nodes
from trimtab.descheduling.strategies.node_utilization.utilization import MeasuredUsage, Utilization
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, NodeTable
from trimtab.scheduling.simulation import PodEquivalenceClass, SchedulingSimulation, Victim

MIN_NODE_AGE_S = 600.0
_MAX_LIKELY_NODES = 3
_EMPTY_NODE_PENALTY = 2  # An avoided node has 1.


class HighUtilizationStrategy(NodeStrategy):
    """A profile with no thresholds, which only `--consolidate` adds, selects every node that is old enough."""

    name: ClassVar[str] = HighNodeUtilizationArguments.PLUGIN
    empties_nodes: ClassVar[bool] = True
    _avoided_nodes: tuple[Sequence[str], NodeTable, NodeMask] | None = None  # A mask, after its inputs.

    def iter_plan_steps(self, context: NodeContext, now_s: float, max_task_count: int | None = None) -> PlanSteps:
        model, candidate_nodes = self._build_selecting_model(context, now_s)
        names = model.node_table.names
        blocking_pods: dict[int, tuple[Pod, Refusal]] = {}

        def load_items(node_index: int) -> list[PackingItem] | None:
            if isinstance(items := self._build_items(model, node_index), list):
                return items
            blocking_pods[node_index] = items
            return None

        packer = self._build_packer(model, context, now_s)
        search = NodeSearch(packer, self._rank_nodes(model, packer, candidate_nodes), load_items)
        is_searched = np.count_nonzero(candidate_nodes) <= MAX_SEARCHED_NODES
        for cost in chain([len(names) // 3], search.iter_greedy_steps(None if is_searched else max_task_count)):
            yield cost
            if not model.is_valid:
                return None
        plan = NodePlan(avoided_nodes=[] if is_searched else [names[i] for i in (~search.kept_nodes).nonzero()[0]])
        if is_searched:
            yield from search.iter_search_steps()
        for node_index in search.emptied_indexes:
            reason = _describe_node(model, node_index) + ", and is emptied so that it can be removed"
            plan.tasks.append(build_task(model, node_index, reason, search.get_items(node_index)))
        plan.tasks.sort(key=lambda task: len(task.moves))
        is_violation = any(_get_arguments(profile).thresholds for profile in self._profiles)
        for node_index, item in search.unassignable_items.items() if is_violation else ():
            blocking_pods[node_index] = item.pod, self._build_capacity_refusal(item.pod)
        plan.blocked_pods = [
            BlockedPod(pod, _describe_node(model, node_index) + ", but cannot be emptied", refusal)
            for node_index, (pod, refusal) in blocking_pods.items()
            if node_index not in search.emptied_indexes and not packer.items_by_target.get(node_index)
        ]
        return plan

    def estimate_emptied_nodes(self, now_s: float) -> list[str]:
        """Return the nodes that a plan is likely to empty; none in a small cluster, where a search decides."""
        model, candidate_nodes = self._build_selecting_model(context := NodeContext(), now_s)
        if np.count_nonzero(candidate_nodes) <= MAX_SEARCHED_NODES:
            return []
        ranking = self._rank_nodes(model, self._build_packer(model, context, now_s), candidate_nodes)
        return [model.node_table.names[index] for index in (~ranking.kept_nodes).nonzero()[0]]

    def list_remaining_pods(self, task: NodeTask, context: NodeContext) -> list[Pod]:
        pods = self._view.list_node_pods(task.node)
        return [pod for pod in pods if is_workload_pod(pod) and pod.uid not in context.leaving_pod_uids]

    def find_destinations(
        self, task: NodeTask, pod: Pod, context: NodeContext, now_s: float
    ) -> list[NodeMask] | Refusal:
        """Assign every pod of the node again. A destination of `pod` leaves the others theirs."""
        model, _ = self._build_selecting_model(context, now_s)
        if (node_index := model.node_table.index_by_name.get(task.node)) is None:
            return Refusal(RefusalCode.NODE_NOT_READY, f"its node {task.node} was removed", pod.name)
        if not isinstance(items := self._build_items(model, node_index), list):
            other, refusal = items
            reason = f"node {task.node} cannot be emptied, because of {other.namespace}/{other.name}: {refusal.reason}"
            return Refusal(refusal.code, reason, pod.name)
        packer = self._build_packer(model, context, now_s)
        packer.target_nodes[node_index] = False
        kept_nodes = ~self._get_avoided_nodes() & ~self._cache.node_table.match_names(
            other.node for other in self.active_plan.tasks
        )
        pod_counts = self._cache.request_table.workload_pod_counts
        for item in items:
            target_index = find_planned_index(model, task, item.pod)
            if target_index is not None and packer.find_destinations(item)[target_index]:
                packer.assign_item(item, target_index)
        for item in sorted(items, key=packer.compute_size, reverse=True):
            if item.is_assigned or packer.try_assign_item(item, kept_nodes, pod_counts):
                continue
            reason = f"node {task.node} cannot be emptied, because of {item.pod.namespace}/{item.pod.name}"
            return Refusal(RefusalCode.NO_CAPACITY, f"{reason}: {self._build_capacity_refusal(pod).reason}", pod.name)
        if (selected_item := next((item for item in items if item.pod.uid == pod.uid), None)) is None:
            return Refusal(RefusalCode.POD_CHANGED, "it has left the node", pod.name)
        best_node = model.node_table.build_mask(np.array([selected_item.target_index]))
        packer.unassign_items([selected_item])
        nodes = packer.find_destinations(selected_item)
        return [*([best_node] if selected_item.min_node_count == 1 else []), nodes & kept_nodes, nodes]

    def compute_penalties(self, simulation: SchedulingSimulation, victim: Victim) -> IntArray | None:
        """Rule out the nodes that are empty or being emptied, and prefer those that stay in use and within the limit.

        A node that has lost no pod yet is only avoided, since a change may cancel its task. So is an empty node if the
        pod cannot stay on its own. If the pod violates a zone constraint, a wholly empty zone has no penalty.
        """
        node_table, equivalence_class = simulation.node_table, victim.equivalence_class
        excluded_nodes = find_freed_nodes(self._cache, self._full_policy)
        zones = node_table.get_domains(ZONE_LABEL)
        used_zone_nodes = zones.find_present_domains(node_table.ready_nodes & ~excluded_nodes).take(zones.index_by_node)
        if (excluded_nodes & ~used_zone_nodes).any() and any(
            skew.excess and skew.constraint.topology_key == ZONE_LABEL and not skew.constraint.is_default
            for skew in self._cache.get_pod_skews(victim.pod)
        ):
            excluded_nodes &= used_zone_nodes
        requests = equivalence_class.incoming_pod.requests.requested

        def compute_final_amounts(resource: str) -> FloatArray:
            return simulation.node_resources.get_requested_amounts(resource) + requests.get(resource, 0)

        avoided_nodes = self._get_avoided_nodes() | self._cache.node_table.match_names(
            task.node for task in self.active_plan.tasks
        )
        for thresholds in filter(None, (_get_arguments(profile).thresholds for profile in self._profiles)):
            utilization = Utilization(node_table, thresholds, compute_final_amounts)
            avoided_nodes |= utilization.find_nodes_within(utilization.build_column(thresholds))
        for resource in requests:
            limits = node_table.get_allocatable(resource) * (self._settings.max_node_utilization_percent / 100)
            avoided_nodes |= compute_final_amounts(resource) > limits
        penalties: IntArray = np.where(excluded_nodes, _EMPTY_NODE_PENALTY, avoided_nodes)
        penalties[self._cache.node_table.match_names(self.started_nodes)] = _EMPTY_NODE_PENALTY + 1
        if (node_index := victim.node_index) is not None:
            must_leave = excluded_nodes.any() and not _can_stay(simulation, equivalence_class, node_index)
            penalties[node_index] = _EMPTY_NODE_PENALTY if must_leave else 1
        return penalties

    def _rank_nodes(self, model: PackingModel, packer: NodePacker, candidate_nodes: NodeMask) -> NodeRanking:
        pod_counts, zones = self._cache.request_table.workload_pod_counts, model.node_table.get_domains(ZONE_LABEL)
        return rank_nodes(packer, candidate_nodes, model.requested, pod_counts, zones)

    def _get_avoided_nodes(self) -> NodeMask:
        names, node_table = self.active_plan.avoided_nodes, self._cache.node_table
        if (
            self._avoided_nodes is None
            or self._avoided_nodes[0] is not names
            or self._avoided_nodes[1] is not node_table
        ):
            self._avoided_nodes = names, node_table, self._cache.node_table.match_names(names)
        return self._avoided_nodes[2]

    def _find_young_nodes(self, now_s: float) -> NodeMask:
        node_table = self._cache.node_table
        created_s = node_table.get_or_compute_value(
            "created", lambda: np.array([n.created_s for n in node_table.nodes])
        )
        return created_s > now_s - MIN_NODE_AGE_S

    def _select_nodes(self, context: NodeContext, now_s: float) -> dict[int, NodeMask]:
        """Return, by the `id` of each profile, the nodes that it empties."""
        node_table, requested = self._cache.node_table, self._cache.request_table.requested
        removable_nodes, zeros = find_removable_nodes(self._cache, self._full_policy), np.zeros(node_table.node_count)
        nodes_by_profile = {}
        for profile in self._profiles:
            arguments = _get_arguments(profile)
            utilization = Utilization(node_table, arguments.thresholds, lambda name: requested.get(name, zeros))
            nodes = self._find_policy_nodes() & utilization.find_nodes_within(
                utilization.build_column(arguments.thresholds)
            )
            nodes &= np.count_nonzero(nodes) > arguments.number_of_nodes
            if not arguments.thresholds:
                nodes &= ~self._find_young_nodes(now_s)
            nodes_by_profile[id(profile)] = (
                nodes | self._cache.node_table.match_names(context.draining_nodes)
            ) & removable_nodes
        return nodes_by_profile

    def _build_selecting_model(self, context: NodeContext, now_s: float) -> tuple[PackingModel, NodeMask]:
        """Return the nodes that may be emptied, and a model in which only their pods are movable."""
        nodes_by_profile, find_allowing_profiles = self._select_nodes(context, now_s), self._build_profile_finder(now_s)
        index_by_name = self._cache.node_table.index_by_name

        def find_profiles(pod: Pod) -> list[DeschedulerProfile] | Refusal:
            if isinstance(profiles := find_allowing_profiles(pod), Refusal):
                return profiles
            node_index = index_by_name[pod.node]
            if not (profiles := [profile for profile in profiles if nodes_by_profile[id(profile)][node_index]]):
                reason = f"its node {pod.node} is annotated to stay, or no profile that may move the pod selects it"
                return Refusal(RefusalCode.PROTECTED, reason, pod.name)
            if not (profiles := [profile for profile in profiles if _is_thresholding_pod(profile, pod)]):
                reason = "it requests no resource in thresholds, and evictionModes has OnlyThresholdingResources"
                return Refusal(RefusalCode.PROTECTED, reason, pod.name)
            return profiles

        nodes = np.logical_or.reduce(list(nodes_by_profile.values())) & ~self._cache.node_table.match_names(
            context.skipped_nodes
        )
        return self._build_model(context, find_profiles), nodes & (self._cache.request_table.workload_pod_counts > 0)

    def _build_items(self, model: PackingModel, node_index: int) -> list[PackingItem] | tuple[Pod, Refusal]:
        """Return all pods that must leave a node, or the first that cannot."""
        items, usages = [], self._list_metric_usages()
        for pod in model.list_pods(node_index):
            if isinstance(item := model.build_item(pod), Refusal):
                return pod, item
            if usages:
                item.demand = np.vstack((item.demand, [[model.estimate_metric_share(pod, usage)] for usage in usages]))
            items.append(item)
        for reservation in model.simulation.queue.reservations if items else ():
            # A pod that may go anywhere must not stall consolidation in a busy cluster.
            if reservation.node_indexes.size <= _MAX_LIKELY_NODES and node_index in reservation.node_indexes:
                return items[0].pod, Refusal(
                    RefusalCode.WAITING, "a new pod may be scheduled on the node", items[0].pod.name
                )
        allocatable = model.node_table.nodes[node_index].allocatable
        for requests, nodes in model.simulation.queue.resource_blocked_pods if items else ():
            if nodes[node_index] and all(allocatable.get(key, 0) >= need for key, need in requests.requested.items()):
                reason = "a Pending pod would be scheduled on the node once it has capacity"
                return items[0].pod, Refusal(RefusalCode.PENDING, reason, items[0].pod.name)
        return items

    def _build_packer(self, model: PackingModel, context: NodeContext, now_s: float) -> NodePacker:
        """A destination stays within the utilization limit, and within the targets of LowNodeUtilization.

        The packer has the rows of `model`, and then one for each of `_list_metric_usages`.
        """
        node_table = model.node_table
        free_amounts = np.floor(model.allocatable * self._settings.max_node_utilization_percent / 100) - model.requested
        target_nodes = self._find_policy_nodes() & ~node_table.cordoned_nodes
        target_nodes &= ~find_freed_nodes(self._cache, self._full_policy) & ~self._cache.node_table.match_names(
            context.draining_nodes
        )
        if not all(_get_arguments(profile).thresholds for profile in self._profiles):
            target_nodes &= ~self._find_young_nodes(now_s)
        target_nodes &= ~find_drained_nodes(node_table, includes_candidates=True)
        allocatable = model.allocatable
        for profile in self._low_profiles:
            utilization, _, over_nodes, headroom = self._classify_nodes(profile, model.simulation.node_resources)
            target_nodes &= ~over_nodes
            for resource, amounts in zip(utilization.resources, headroom, strict=True):
                if resource == METRIC_RESOURCE:
                    free_amounts = np.vstack((free_amounts, amounts))
                    allocatable = np.vstack((allocatable, np.ones_like(amounts)))
                elif resource in model.resources:
                    row = model.resources.index(resource)
                    free_amounts[row] = np.minimum(free_amounts[row], np.floor(amounts))
        return NodePacker(free_amounts, allocatable, target_nodes)

    def _list_metric_usages(self) -> list[MeasuredUsage]:
        """Return the usage of each LowNodeUtilization profile that has a threshold for `METRIC_RESOURCE`."""
        arguments = (profile.get_arguments(LowNodeUtilizationArguments) for profile in self._low_profiles)
        queries = (item.usage_query for item in arguments if METRIC_RESOURCE in item.thresholds)
        return [self.usage.get(query, MeasuredUsage({})) for query in queries]

    def _build_capacity_refusal(self, pod: Pod) -> Refusal:
        limit = f"{self._settings.max_node_utilization_percent}% of its resources"
        limit += " and the targetThresholds of LowNodeUtilization" if self._low_profiles else ""
        reason = f"no node that stays in use can take it within {limit}, keeping its zones, spread and affinity"
        return Refusal(RefusalCode.NO_CAPACITY, reason, pod.name)


def _get_arguments(profile: DeschedulerProfile) -> HighNodeUtilizationArguments:
    return profile.get_arguments(HighNodeUtilizationArguments)


def _can_stay(simulation: SchedulingSimulation, pod_class: PodEquivalenceClass, node_index: int) -> bool:
    """Return whether a replacement fits on the node. Skew is ignored, since an empty node may be its only cause."""
    cycle = pod_class.incoming_pod.run_scheduling_cycle(simulation.node_resources, pod_class.volume_nodes)
    filters = cycle.filters.items()
    return all(nodes[node_index] for reason, nodes in filters if reason.code is not RefusalCode.HARD_SPREAD_CONSTRAINT)


def _is_thresholding_pod(profile: DeschedulerProfile, pod: Pod) -> bool:
    arguments = _get_arguments(profile)
    return not arguments.eviction_modes or bool(arguments.thresholds.keys() & compute_pod_requests(pod.spec).requested)


def _describe_node(model: PackingModel, node_index: int) -> str:
    cpu, memory = (100 * model.requested[:2, node_index] / np.maximum(model.allocatable[:2, node_index], 1)).tolist()
    return f"node {model.node_table.names[node_index]} has requests for {cpu:.0f}% of cpu and {memory:.0f}% of memory"
