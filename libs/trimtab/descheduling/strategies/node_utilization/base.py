"""What the node strategies share. They need every namespace, so the evictor runs them and the topology service not.

A plan lists tasks, each the moves off one node. The evictor selects one move at a time, and the strategy then plans
that move again against the current view, as any other strategy does.
"""

from abc import abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

from trimtab.api.annotations import DO_NOT_DISRUPT
from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Action, Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.surge import can_surge
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.plugin_arguments import LowNodeUtilizationArguments
from trimtab.descheduling.policy import DeschedulerPolicy, DeschedulerProfile
from trimtab.descheduling.relocation import Relocation
from trimtab.descheduling.strategies.node_utilization.packing import PackingItem
from trimtab.descheduling.strategies.node_utilization.packing_model import NodeContext, PackingModel
from trimtab.descheduling.strategies.node_utilization.utilization import MeasuredUsage, NodeClasses, classify_nodes
from trimtab.descheduling.strategy import (
    EvictionPlan,
    MoveRank,
    PlannedMove,
    PlanningContext,
    PodCheck,
    Strategy,
    ViolationReport,
)
from trimtab.descheduling.workload_stability import check_workload_stability
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.node_resources import NodeResources
from trimtab.scheduling.node_table import NodeMask
from trimtab.scheduling.placement_predictor import DEFAULT_SETTINGS, PlacementPredictor
from trimtab.settings import Settings


class NodeMove(NamedTuple):
    pod: Pod
    replacement: Pod
    target_node: str


class NodeTask(NamedTuple):
    """The moves that resolve the violation of one node."""

    node: str
    reason: str
    moves: Sequence[NodeMove]


class BlockedPod(NamedTuple):
    """A pod that keeps the violation of its node, which `reason` describes, from being resolved."""

    pod: Pod
    reason: str
    refusal: Refusal


@dataclass
class NodePlan:
    tasks: list[NodeTask] = field(default_factory=list)
    blocked_pods: list[BlockedPod] = field(default_factory=list)
    avoided_nodes: Sequence[str] = ()  # Likely to be emptied by a later plan, so they should receive no pod.


# Yields the cost of each step. It returns `None` if the nodes changed between two steps.
PlanSteps = Generator[int, None, NodePlan | None]


class SelectedMove(NamedTuple):
    """Implements `PlanningProblem`, for the move that the evictor has selected, if any."""

    evictable_pods: Sequence[Pod] = ()
    plan_move: Callable[[PlanningContext], PlannedMove | Refusal | None] = lambda context: None

    def list_violations(self) -> Sequence[Violation]:
        return ()

    def compute_moves(self, context: PlanningContext) -> Sequence[PlannedMove]:
        return ()

    def compute_plan(self, context: PlanningContext) -> EvictionPlan:
        result = self.plan_move(context)
        return EvictionPlan(refusal=result) if isinstance(result, Refusal) else EvictionPlan(result)

    def compute_reports(self, context: PlanningContext) -> Mapping[WorkloadId, ViolationReport]:
        return {}


_NO_MOVE = SelectedMove()


class NodeStrategy(Strategy):
    empties_nodes: ClassVar[bool] = False  # If so, a task is of use only once all its moves are done.

    def __init__(
        self,
        predictor: PlacementPredictor,
        policy: DeschedulerPolicy | None,
        settings: Settings = DEFAULT_SETTINGS,
        check_pod: PodCheck = lambda pod: None,
    ) -> None:
        super().__init__(predictor, policy, settings, check_pod)
        assert policy is not None, "a node strategy is enabled only by a policy"
        self._full_policy, self._profiles = policy, policy.select_plugin(self.name).profiles
        self._low_profiles = policy.select_plugin(LowNodeUtilizationArguments.PLUGIN).profiles
        # The evictor sets these four.
        self.usage: dict[str, MeasuredUsage] = {}  # By `usage_query`.
        self.active_plan = NodePlan()
        self.started_nodes: set[str] = set()  # Their task is in progress, and has evicted a pod.
        # The context is built for each validation, since other moves proceed while one is selected.
        self.selected_moves: dict[WorkloadId, tuple[NodeTask, Pod, Callable[[], NodeContext]]] = {}

    @abstractmethod
    def iter_plan_steps(self, context: NodeContext, now_s: float, max_task_count: int | None = None) -> PlanSteps:
        """Plan for the whole cluster. In a large one, stop once there are `max_task_count` tasks."""

    @abstractmethod
    def list_remaining_pods(self, task: NodeTask, context: NodeContext) -> list[Pod]:
        """Return the pods that `task` has yet to move."""

    @abstractmethod
    def find_destinations(
        self, task: NodeTask, pod: Pod, context: NodeContext, now_s: float
    ) -> list[NodeMask] | Refusal:
        """Revalidate `task`, and return the acceptable nodes for the replacement of `pod`, the best set first."""

    def compute_node_plan(self, context: NodeContext, now_s: float) -> NodePlan:
        """Run all of `iter_plan_steps` at once."""
        steps = self.iter_plan_steps(context, now_s)
        while True:
            try:
                next(steps)
            except StopIteration as stop:
                plan: NodePlan = stop.value
                return plan

    def build_problem(self, workload: WorkloadId, now_s: float) -> SelectedMove:
        if (selection := self.selected_moves.get(workload)) is None:
            return _NO_MOVE
        task, selected_pod, build_context = selection
        pod = self._view.get_namespace(workload.namespace).pods.get(selected_pod.name)
        if pod is None or pod.uid != selected_pod.uid or not pod.is_active:
            return _NO_MOVE
        return SelectedMove([pod], partial(self._plan_selected_move, task, pod, build_context, now_s))

    def plan_move(self, task: NodeTask, pod: Pod, context: NodeContext, now_s: float) -> PlannedMove | Refusal:
        destinations = self.find_destinations(task, pod, context, now_s)
        if isinstance(destinations, Refusal):
            return destinations
        return self.predict_move(task, pod, destinations, context, now_s)

    def predict_move(
        self, task: NodeTask, pod: Pod, destinations: Iterable[NodeMask], context: NodeContext, now_s: float
    ) -> PlannedMove | Refusal:
        """Return a move to the first set of `destinations` that kube-scheduler can be steered to."""
        if isinstance(profiles := self.find_allowing_profiles(pod, now_s), Refusal):
            return profiles
        result: PlannedMove | Refusal = Refusal(RefusalCode.NO_CAPACITY, "no node has capacity for it", pod.name)
        for nodes in destinations:
            for levels_spread_score in (False, True):
                relocation = Relocation(
                    self._predictor,
                    self._full_policy,
                    PlanningContext(context.can_steer, context.in_flight_replacements),
                    [pod],
                    {pod.uid: profiles},
                    protects_default_constraints=self._protects_default_constraints,
                )
                if levels_spread_score and not (
                    (victim := relocation.victims.get(pod.uid))
                    and victim.equivalence_class.incoming_pod.try_level_spread_score()
                ):
                    break
                move = relocation.move_pod(pod, lambda _, nodes=nodes: nodes, self.name, task.reason)  # type: ignore[misc]
                if isinstance(move, Refusal):
                    result = result if levels_spread_score else move
                elif move.placement.is_steered or not levels_spread_score:
                    move.placement.levels_spread_score = levels_spread_score
                    return move._replace(rank=MoveRank.OPTIMAL)  # Its task determines the order.
        return result

    @classmethod
    def verify_outcome(cls, cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
        node = cache.view.nodes.get(replacement.node)
        hostnames = action.steering_hint and action.steering_hint.target_domains.get(HOSTNAME_LABEL)
        if hostnames and node and node.labels.get(HOSTNAME_LABEL) not in hostnames:
            return f"replacement {replacement.name} was scheduled on {replacement.node}, not on {hostnames[0]}"
        return super().verify_outcome(cache, action, replacement)

    def _plan_selected_move(
        self, task: NodeTask, pod: Pod, build_context: Callable[[], NodeContext], now_s: float, context: PlanningContext
    ) -> PlannedMove | Refusal:
        node_context = build_context()._replace(
            can_steer=context.can_steer or self._settings.dry_run, in_flight_replacements=context.in_flight_replacements
        )
        return self.plan_move(task, pod, node_context, now_s)

    def _build_model(
        self, context: NodeContext, find_profiles: Callable[[Pod], list[DeschedulerProfile] | Refusal]
    ) -> PackingModel:
        view, settings = self._view, self._settings

        def check_workload(pod: Pod) -> Refusal | None:
            return (
                (None if can_surge(view, settings, pod) else check_min_replicas(view, settings, pod))
                or check_workload_stability(view, view.get_workload_id(pod))
                or context.check_workload(pod)
            )

        return PackingModel(self._predictor, self._full_policy, context, find_profiles, check_workload)

    def _build_profile_finder(self, now_s: float) -> Callable[[Pod], list[DeschedulerProfile] | Refusal]:
        """Return `find_allowing_profiles` for one plan, in which it is skipped for most replicas.

        Each of its rules reads either the node or the pod. A pod is therefore allowed if any pod on its node was, and
        a replica was that is equal in every field that the rules read.
        """
        reads_age = any(profile.min_pod_age_s is not None for profile in self._profiles)
        allowed_nodes: set[str] = set()
        profiles_by_key: dict[Hashable, list[DeschedulerProfile]] = {}

        def find_profiles(pod: Pod) -> list[DeschedulerProfile] | Refusal:
            started_s = pod.started_s if reads_age or DO_NOT_DISRUPT in pod.annotations else None
            metadata = pod.owner, id(pod.labels), *pod.annotations.items(), pod.has_multiple_owners
            key = *metadata, pod.spec, pod.pvc_names, pod.ready, started_s
            if pod.node in allowed_nodes and key in profiles_by_key:
                return self._check_pod(pod) or profiles_by_key[key]
            if isinstance(result := self.find_allowing_profiles(pod, now_s), list):
                allowed_nodes.add(pod.node)
                profiles_by_key[key] = result
            return result

        return find_profiles

    def _find_policy_nodes(self) -> NodeMask:
        node_table = self._cache.node_table
        return node_table.ready_nodes & node_table.match_selector(self._full_policy.node_selector)

    def _classify_nodes(self, profile: DeschedulerProfile, node_resources: NodeResources) -> NodeClasses:
        arguments = profile.get_arguments(LowNodeUtilizationArguments)
        usage = self.usage.get(arguments.usage_query)
        return classify_nodes(
            self._cache.node_table, arguments, self._find_policy_nodes(), node_resources.get_requested_amounts, usage
        )


def check_min_replicas(view: ClusterView, settings: Settings, pod: Pod) -> Refusal | None:
    """Refuse to evict `pod` before its replacement has started, since utilization does not justify downtime."""
    owners = view.get_namespace(pod.namespace).get_owner(pod), view.get_workload(view.get_workload_id(pod))
    if (replica_count := max((owner.replicas or 0 for owner in owners if owner), default=0)) >= settings.min_replicas:
        return None
    reason = (
        f"it has {replica_count} replica{'s' * (replica_count != 1)}, and --min-replicas is {settings.min_replicas}"
    )
    return Refusal(RefusalCode.TOO_FEW_REPLICAS, f"{reason}; --surge can start the replacement first", pod.name)


def build_task(model: PackingModel, node_index: int, reason: str, items: Iterable[PackingItem]) -> NodeTask:
    names = model.node_table.names
    moves = [NodeMove(item.pod, item.replacement, names[item.target_index]) for item in items]
    return NodeTask(names[node_index], reason, moves)


def find_planned_index(model: PackingModel, task: NodeTask, pod: Pod) -> int | None:
    """Return the index of the node that `task` planned for `pod`."""
    target_nodes = (move.target_node for move in task.moves if move.pod.uid == pod.uid)
    return model.node_table.index_by_name.get(next(target_nodes, ""))
