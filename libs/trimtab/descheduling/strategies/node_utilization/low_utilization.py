"""LowNodeUtilization: moves pods from the nodes past `targetThresholds` to those within `thresholds`."""

import math
from typing import ClassVar

import numpy as np

from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests, get_effective_spec
from trimtab.descheduling.default_evictor import PREFER_NO_EVICTION_ANNOTATION
from trimtab.descheduling.plugin_arguments import METRIC_RESOURCE, LowNodeUtilizationArguments
from trimtab.descheduling.policy import DeschedulerProfile, MetricsProvider
from trimtab.descheduling.strategies.node_utilization.base import (
    BlockedPod,
    NodePlan,
    NodeStrategy,
    NodeTask,
    PlanSteps,
    build_task,
    find_planned_index,
)
from trimtab.descheduling.strategies.node_utilization.packing import NodePacker, PackingItem
from trimtab.descheduling.strategies.node_utilization.packing_model import NodeContext, PackingModel
from trimtab.descheduling.strategies.node_utilization.removable_nodes import find_freed_nodes
from trimtab.descheduling.strategies.node_utilization.utilization import MeasuredUsage, NodeClasses
from trimtab.scheduling.node_resources import NodeResources
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask
from trimtab.scheduling.plugins.node_affinity import match_node_affinity
from trimtab.scheduling.plugins.taint_toleration import match_tolerations
from trimtab.scheduling.simulation import SchedulingSimulation, Victim

_POD_COST = 4  # In the unit of `ViolationReport.search_cost`.
_NO_DESTINATION_REASON = "no underutilized node can take it and stay within targetThresholds"


class _Balancer:
    """Plans for one profile. The packer has the rows of `model`, and then one for each resource in the thresholds."""

    def __init__(
        self, model: PackingModel, classes: NodeClasses, target_nodes: NodeMask, usage: MeasuredUsage | None
    ) -> None:
        self.model, self.classes, self._usage, self._utilization = model, classes, usage, classes.utilization
        free_amounts = np.vstack((model.allocatable - model.requested, classes.headroom))
        self.packer = NodePacker(
            free_amounts, np.vstack((model.allocatable, self._utilization.allocatable)), target_nodes
        )
        self._reachability: dict[int, tuple[NodeMask, bool]] = {}

    def build_item(self, pod: Pod) -> PackingItem | Refusal:
        needs_sample = METRIC_RESOURCE not in self._utilization.resources
        if needs_sample and self._usage and pod.uid not in self._usage.by_pod_uid:
            return Refusal(RefusalCode.INSUFFICIENT_HISTORY, "its usage has not been measured", pod.name)
        node_table = self.model.node_table
        # This rules out most pods cheaply where the underutilized nodes are reserved for other workloads.
        nodes = match_node_affinity(node_table, pod.spec) & match_tolerations(node_table, pod.spec)
        if not (nodes & self.packer.target_nodes).any():
            return Refusal(
                RefusalCode.NODE_AFFINITY, "its affinity or a taint rules out every underutilized node", pod.name
            )
        if isinstance(item := self.model.build_item(pod), PackingItem):
            item.demand = np.vstack((item.demand, self._estimate_load(pod, item.replacement)))
        return item

    def plan_node_moves(
        self, node_index: int, max_count: float
    ) -> tuple[list[PackingItem], tuple[Pod, Refusal] | None]:
        """Assign the fewest pods that bring a node within its targets. If it stays past them, also return a cause."""
        excess = -self.classes.headroom[:, [node_index]]
        loads_by_item: dict[PackingItem, FloatArray] = {}
        refusals: list[tuple[Pod, Refusal]] = []
        assigned_items: list[PackingItem] = []
        for pod in self.model.list_pods(node_index):
            if isinstance(item := self.build_item(pod), Refusal):
                refusals.append((pod, item))
            else:
                loads_by_item[item] = self._estimate_load(pod, pod)
        scales = 1 / self._utilization.allocatable[:, [node_index]]
        while (excess > 0).any():
            if len(assigned_items) >= max_count:
                return assigned_items, None
            gains = {item: float(np.vdot(np.clip(excess, 0, load), scales)) for item, load in loads_by_item.items()}
            for item in sorted(filter(gains.__getitem__, gains), key=lambda item: self._get_order(item, gains[item])):
                removed_load = loads_by_item.pop(item)
                if self._try_assign_item(item):
                    assigned_items.append(item)
                    excess = excess - removed_load
                    break
                refusals.append((item.pod, Refusal(RefusalCode.NO_CAPACITY, _NO_DESTINATION_REASON, item.pod.name)))
            else:
                return assigned_items, refusals[-1] if refusals else None
        return assigned_items, None

    def _get_order(self, item: PackingItem, gain: float) -> tuple[float, int, bool, float]:
        """The largest gain comes first, then the descheduler's priority order, then the smallest pod."""
        prefers_no_eviction = PREFER_NO_EVICTION_ANNOTATION in item.pod.annotations
        return -round(gain, 9), item.pod.spec.priority, prefers_no_eviction, self.packer.compute_size(item)

    def _try_assign_item(self, item: PackingItem) -> bool:
        """Assign `item` to the node that keeps the most headroom."""
        if not (indexes := self.packer.find_destinations(item).nonzero()[0]).size:
            return False
        rows = slice(len(self.model.resources), None)
        headroom = (self.packer.free_amounts[rows, indexes] - item.demand[rows]) / self._utilization.allocatable[
            :, indexes
        ]
        self.packer.assign_item(item, int(indexes[headroom.min(axis=0).argmax()]))
        return True

    def _estimate_load(self, pod: Pod, sized_pod: Pod) -> FloatArray:
        """Return what `pod` adds to the utilization of a node, with the requests of `sized_pod`."""
        amounts: dict[str, float] = dict(compute_pod_requests(get_effective_spec(sized_pod)).requested)
        if self._usage is not None:
            amounts |= self._usage.by_pod_uid.get(pod.uid, {})
            amounts[METRIC_RESOURCE] = self.model.estimate_metric_share(pod, self._usage)
        return self._utilization.build_column(amounts)


class LowUtilizationStrategy(NodeStrategy):
    """The first profile that has a move is planned. Measured usage lags, so a node has a cooldown after a move."""

    name: ClassVar[str] = LowNodeUtilizationArguments.PLUGIN

    def iter_plan_steps(self, context: NodeContext, now_s: float, max_task_count: int | None = None) -> PlanSteps:
        plan = NodePlan()
        for profile in self._profiles:
            arguments = profile.get_arguments(LowNodeUtilizationArguments)
            classes = self._classify_nodes(profile, self._get_node_resources())
            if plan.tasks or not self._has_violation(profile, classes):
                continue
            is_measured, node_table = arguments.metrics_source is not None, self._cache.node_table
            is_in_cooldown = np.array([is_measured and name in context.recent_move_counts for name in node_table.names])
            balancer = self._build_balancer(profile, classes, classes.under_nodes & ~is_in_cooldown, context, now_s)
            limit: float | None = arguments.eviction_limits.node
            if limit is None:
                limit = 1 if arguments.metrics_source == "Prometheus" else math.inf
            over_indexes = (classes.over_nodes & ~is_in_cooldown).nonzero()[0]
            excesses = (-classes.headroom / classes.utilization.allocatable).max(axis=0)[over_indexes]
            for node_index in over_indexes[np.argsort(-excesses, kind="stable")].tolist():
                name = node_table.names[node_index]
                if len(plan.tasks) == max_task_count:
                    break
                if name in context.skipped_nodes or (max_count := limit - context.recent_move_counts.get(name, 0)) <= 0:
                    continue
                items, cause = balancer.plan_node_moves(node_index, max_count)
                reason = f"node {name} is past targetThresholds, at {classes.utilization.describe_node(node_index)}"
                if items:
                    plan.tasks.append(build_task(balancer.model, node_index, reason, items))
                if cause:
                    plan.blocked_pods.append(BlockedPod(cause[0], reason, cause[1]))
                yield _POD_COST * len(balancer.model.list_pods(node_index))
                if not balancer.model.is_valid:
                    return None
        return plan

    def list_remaining_pods(self, task: NodeTask, context: NodeContext) -> list[Pod]:
        planned_uids = {move.pod.uid for move in task.moves}.difference(context.leaving_pod_uids)
        return [pod for pod in self._view.list_node_pods(task.node) if pod.is_active and pod.uid in planned_uids]

    def list_usage_queries(self) -> dict[str, MetricsProvider]:
        """Return the provider of each `usage_query` in the policy."""
        providers = {provider.source: provider for provider in self._full_policy.metrics_providers}
        arguments = (profile.get_arguments(LowNodeUtilizationArguments) for profile in self._profiles)
        return {
            item.usage_query: providers.get(source) or MetricsProvider(source)
            for item in arguments
            if (source := item.metrics_source)
        }

    def list_overutilized_nodes(self) -> list[str]:
        """Return the overutilized nodes whose pods need a sample from KubernetesMetrics, the most utilized first."""
        names = []
        for profile in self._profiles:
            classes = self._classify_nodes(profile, self._get_node_resources())
            source = profile.get_arguments(LowNodeUtilizationArguments).metrics_source
            if source == "KubernetesMetrics" and self._has_violation(profile, classes):
                indexes = classes.over_nodes.nonzero()[0]
                order = np.argsort(-classes.utilization.percents[:, indexes].max(axis=0), kind="stable")
                names += [self._cache.node_table.names[index] for index in indexes[order]]
        return names

    def find_destinations(
        self, task: NodeTask, pod: Pod, context: NodeContext, now_s: float
    ) -> list[NodeMask] | Refusal:
        """The planned node stays a destination even if earlier moves have taken it past `thresholds`."""
        node_table = self._cache.node_table
        refusal = Refusal(RefusalCode.NO_GAIN, f"its node {task.node} is within targetThresholds", pod.name)
        for profile in self._profiles:
            classes = self._classify_nodes(profile, self._get_node_resources())
            if (node_index := node_table.index_by_name.get(task.node)) is None or not classes.over_nodes[node_index]:
                continue
            planned_nodes = node_table.match_names(move.target_node for move in task.moves)
            target_nodes = (classes.under_nodes | planned_nodes) & ~classes.over_nodes
            balancer = self._build_balancer(profile, classes, target_nodes, context, now_s)
            if isinstance(item := balancer.build_item(pod), Refusal):
                refusal = item
            elif not (nodes := balancer.packer.find_destinations(item)).any():
                refusal = Refusal(RefusalCode.NO_CAPACITY, _NO_DESTINATION_REASON, pod.name)
            else:
                is_planned = np.arange(node_table.node_count) == find_planned_index(balancer.model, task, pod)
                return [nodes & is_planned, nodes] if item.min_node_count == 1 else [nodes]
        return refusal

    def compute_penalties(self, simulation: SchedulingSimulation, victim: Victim) -> IntArray | None:
        """Avoid the nodes that would end past the targets. Rule them out if an underutilized node can take the pod."""
        equivalence_class = victim.equivalence_class
        penalties: IntArray = np.zeros(simulation.node_table.node_count, dtype=np.int64)
        for profile in self._profiles:
            arguments = profile.get_arguments(LowNodeUtilizationArguments)
            if arguments.metrics_source is None:
                classes = self._classify_nodes(profile, simulation.node_resources)
                demand = classes.utilization.build_column(equivalence_class.incoming_pod.requests.requested)
                fitting_nodes: NodeMask = np.asarray((classes.headroom >= demand).all(axis=0))
                under_nodes = classes.under_nodes & ~find_freed_nodes(self._cache, self._full_policy)
                if victim.node_index is not None and not (
                    np.count_nonzero(classes.under_nodes) > arguments.number_of_nodes
                    and (under_nodes & fitting_nodes & equivalence_class.reachable_nodes).any()
                ):
                    fitting_nodes[victim.node_index] = False  # No node is then worse than its own.
                penalties += ~fitting_nodes
        return penalties if penalties.any() else None

    def _get_node_resources(self) -> NodeResources:
        return NodeResources(self._cache.node_table, self._cache.request_table.requested)

    def _has_violation(self, profile: DeschedulerProfile, classes: NodeClasses) -> bool:
        under_nodes = classes.under_nodes & ~find_freed_nodes(self._cache, self._full_policy)
        min_count = max(0, profile.get_arguments(LowNodeUtilizationArguments).number_of_nodes)
        return bool(np.count_nonzero(under_nodes) > min_count and classes.over_nodes.any())

    def _build_balancer(
        self,
        profile: DeschedulerProfile,
        classes: NodeClasses,
        target_nodes: NodeMask,
        context: NodeContext,
        now_s: float,
    ) -> _Balancer:
        find_allowing_profiles = self._build_profile_finder(now_s)

        def find_profiles(pod: Pod) -> list[DeschedulerProfile] | Refusal:
            profiles = find_allowing_profiles(pod)
            if isinstance(profiles, Refusal):
                return profiles
            if any(allowing_profile is profile for allowing_profile in profiles):
                return [profile]
            return Refusal(RefusalCode.PROTECTED, f"profile {profile.name} does not allow moving it", pod.name)

        target_nodes = target_nodes & ~find_freed_nodes(self._cache, self._full_policy)
        usage = self.usage.get(profile.get_arguments(LowNodeUtilizationArguments).usage_query)
        return _Balancer(self._build_model(context, find_profiles), classes, target_nodes, usage)
