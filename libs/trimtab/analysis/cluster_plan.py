"""An offline cluster plan, in which the moves of each workload consume capacity before the next is planned."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, groupby
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.analysis.surge_plan import SurgePlanner, SurgeRefusals
from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.objects import KubeObject, Owner, Pod, Selector, Workload, WorkloadId
from trimtab.api.records import SCHEMA_VERSION, Recommendation, Record, Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.api.topics import get_record_address
from trimtab.autoscaling.implicit_vpa import ImplicitVpa, has_implicit_vpas
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.policy import find_workload_vpa
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.pod_resources import get_pod_sizes
from trimtab.cluster.selectors import build_selector, match_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.registry import build_strategies
from trimtab.descheduling.strategies.node_utilization.base import NodePlan, NodeStrategy
from trimtab.descheduling.strategies.node_utilization.high_utilization import HighUtilizationStrategy
from trimtab.descheduling.strategies.node_utilization.packing_model import NodeContext
from trimtab.descheduling.strategies.node_utilization.report import build_violations, list_planned_moves
from trimtab.descheduling.strategy import (
    PlannedMove,
    PlannedRemoval,
    PlanningContext,
    PlanningProblem,
    Strategy,
    ViolationReport,
    add_plan_to_violation,
)
from trimtab.scheduling.placement_predictor import DEFAULT_SETTINGS, PlacementPredictor
from trimtab.scheduling.simulation import SchedulingQueue
from trimtab.settings import Settings

_REPLICATED_OWNER_KINDS = ("ReplicaSet", "StatefulSet", "ReplicationController")
_UNREPORTED_CODES = (RefusalCode.MOVED, RefusalCode.NOT_SELECTED)
_MAX_ATTEMPTS = 10
_MAX_REPLANNED_MOVES = 500  # Of all attempts together, since each costs as much as the first.
_CONTEXT = PlanningContext(can_steer=True)

_Task = tuple[Strategy, WorkloadId]
_PodKey = tuple[str, str]  # Its namespace and name.


class ClusterPlan(NamedTuple):
    workload_count: int  # The number of workloads evaluated.
    violations: list[Violation]  # Before any move.
    moves: list[PlannedMove]
    refusals: list[tuple[WorkloadId, Refusal]]
    removals: list[PlannedRemoval]  # Of pods that have ended.
    freed_nodes: list[str]
    surge_refusals: SurgeRefusals | None = None  # `None` without `--surge`.


class _OfflinePredictor(PlacementPredictor):
    """Predicts on a view to which the planned moves are applied."""

    def __init__(self, view: ClusterView, settings: Settings) -> None:
        self._sizer = build_offline_sizer(view, settings)
        super().__init__(view, self._sizer.mutate_pod, settings)
        self._initial_queue: SchedulingQueue | None = None

    def get_scheduling_queue(self) -> SchedulingQueue:
        """Return the queue as it was before any move: the Pending pods take precedence over every replacement."""
        self._initial_queue = self._initial_queue or super().get_scheduling_queue()
        return self._initial_queue

    def predict_replacement(self, victim: Pod) -> Pod | Refusal:
        """Also check the ResourceQuota, since the gate refuses a move whose replacement cannot be created."""
        pod = super().predict_replacement(victim)
        return pod if isinstance(pod, Refusal) else self._sizer.check_quota(victim, pod) or pod


class _OfflinePlanner:
    """Moves only the pods that match `selector`, each at most once, and applies the moves to `view`."""

    def __init__(
        self, view: ClusterView, policy: DeschedulerPolicy, selector: Selector, settings: Settings, now_s: float
    ) -> None:
        self._view, self._selector, self._now_s = view, selector, now_s
        self._moved_pods: set[_PodKey] = set()
        self._deferred_pods: Container[_PodKey] = ()
        self._predictor = _OfflinePredictor(view, settings)
        self._problems: dict[_Task, PlanningProblem] = {}  # Built since the last move, and so still valid.
        strategies = build_strategies(self._predictor, policy, settings, self._check_pod)
        self._strategies = [strategy for strategy in strategies if not isinstance(strategy, NodeStrategy)]
        self._node_strategies = [strategy for strategy in strategies if isinstance(strategy, NodeStrategy)]
        self._node_plans: dict[NodeStrategy, NodePlan] = {}
        self.avoided_nodes: list[str] = []  # An earlier attempt found that consolidation would empty them later.
        self.kept_nodes: set[str] = set()  # An earlier attempt emptied them, and then moved a pod to them.
        self.freed_nodes: list[str] = []
        self.moves: list[PlannedMove] = []
        self.surges = SurgePlanner(self._predictor, policy, settings, now_s)

    def find_violations(self, workloads: Iterable[WorkloadId]) -> dict[_Task, Sequence[Violation]]:
        violations_by_task: dict[_Task, Sequence[Violation]] = {}
        for workload in workloads:
            for strategy in self._strategies:
                problem = strategy.build_problem(workload, self._now_s)
                if violations := problem.list_violations():
                    violations_by_task[strategy, workload], self._problems[strategy, workload] = violations, problem
        return violations_by_task

    def solve_all(self, tasks: list[_Task], workloads: Container[WorkloadId], deferrals: list[set[_PodKey]]) -> None:
        """Apply all moves. The pods of each set in `deferrals` move only after those that are in no later set."""
        for index in range(len(deferrals)):
            self._deferred_pods, self._problems = set().union(*deferrals[index:]), {}
            self._run_stages(tasks, workloads)
            self._deferred_pods, self._problems = (), {}
        self._run_stages(tasks, workloads)

    def find_second_moves(self, workloads: Container[WorkloadId]) -> list[PlannedMove]:
        """Return the moves that a new plan would have for the pods that this one has moved."""
        moved_pods, self._moved_pods = self._moved_pods, set()
        problems = (
            strategy.build_problem(workload, self._now_s)
            for workload in dict.fromkeys(move.workload for move in self.moves)
            for strategy in self._strategies
        )
        moves = [move for problem in problems for move in problem.compute_moves(_CONTEXT)]
        # The moves of consolidation alone come from one plan, so their order changes nothing.
        if {move.strategy for move in self.moves} - {HighUtilizationStrategy.name}:
            for strategy in self._node_strategies:
                skipped_nodes = self.kept_nodes if strategy.empties_nodes else ()
                node_plan = self._compute_node_plan(strategy, workloads, NodeContext(skipped_nodes=skipped_nodes))
                moves += list_planned_moves(self._predictor.cache, strategy.name, node_plan)
        self._moved_pods = moved_pods
        return [move for move in moves if (move.pod.namespace, move.pod.name) in moved_pods]

    def revert_moves(self) -> None:
        for pod in (move.pod for move in self.moves):
            self._view.store_object(pod.kind, pod.namespace, pod.name, pod)

    def _run_stages(self, tasks: list[_Task], workloads: Container[WorkloadId]) -> None:
        """Repeat the strategies until none has a move.

        A pod moves once, so it must not be moved to a node that consolidation empties. In a small cluster,
        consolidation therefore comes first. In a large one, it comes second and the others avoid the likely nodes.
        """
        stages = [partial(self._solve_tasks, tasks, workloads)]
        for strategy in self._node_strategies:
            if isinstance(strategy, HighUtilizationStrategy):
                likely_nodes = strategy.estimate_emptied_nodes(self._now_s)
                strategy.active_plan.avoided_nodes = [*likely_nodes, *self.avoided_nodes]
                stages.insert(1 if likely_nodes else 0, partial(self._empty_nodes, strategy, workloads))
            else:
                stages.append(partial(self._balance_nodes, strategy, workloads))
        unchanged_count = 0
        for stage in cycle(stages):
            move_count = len(self.moves)
            stage()
            unchanged_count = unchanged_count + 1 if len(self.moves) == move_count else 1
            if unchanged_count == len(stages):
                return

    def build_node_violations(self) -> Iterator[Violation]:
        for strategy, node_plan in self._node_plans.items():
            moves = [move for move in self.moves if move.strategy == strategy.name]
            blocked_pods = [item for item in node_plan.blocked_pods if item.refusal.code not in _UNREPORTED_CODES]
            yield from build_violations(self._predictor.cache, strategy.name, moves, NodePlan([], blocked_pods))

    def _empty_nodes(self, strategy: NodeStrategy, workloads: Container[WorkloadId]) -> None:
        target_nodes = {move.placement.node_names[0] for move in self.moves}
        moves = self._plan_node_moves(strategy, workloads, NodeContext(skipped_nodes=target_nodes | self.kept_nodes))
        strategy.active_plan = NodePlan(avoided_nodes=self.avoided_nodes)
        for node, group in groupby(moves, lambda move: move.pod.node):
            if all(map(self.surges.select_procedure, node_moves := list(group))):
                self._apply_moves(node_moves)
                self.freed_nodes.append(node)

    def _balance_nodes(self, strategy: NodeStrategy, workloads: Container[WorkloadId]) -> None:
        """Plan repeatedly, since moves change which nodes are underutilized, and a plan covers one profile."""
        while True:
            move_counts = Counter(move.pod.node for move in self.moves if move.strategy == strategy.name)
            if not (moves := self._plan_node_moves(strategy, workloads, NodeContext(recent_move_counts=move_counts))):
                return
            self._apply_moves(moves)

    def _plan_node_moves(
        self, strategy: NodeStrategy, workloads: Container[WorkloadId], context: NodeContext
    ) -> list[PlannedMove]:
        plan = self._node_plans[strategy] = self._compute_node_plan(strategy, workloads, context)
        return list_planned_moves(self._predictor.cache, strategy.name, plan)

    def _compute_node_plan(
        self, strategy: NodeStrategy, workloads: Container[WorkloadId], context: NodeContext
    ) -> NodePlan:
        def check_workload(pod: Pod) -> Refusal | None:
            is_selected = self._view.get_workload_id(pod) in workloads
            return None if is_selected else Refusal(RefusalCode.NOT_SELECTED, "it is in another namespace", pod.name)

        return strategy.compute_node_plan(context._replace(check_workload=check_workload), self._now_s)

    def _solve_tasks(self, tasks: list[_Task], workloads: Container[WorkloadId]) -> None:
        """Apply moves until neither `tasks` nor any of `workloads` that a move affects has another.

        A task is retried after later moves, which may have freed the capacity that it lacked.
        """
        move_count_when_solved: dict[_Task, int] = {}
        while due_tasks := [task for task in tasks if move_count_when_solved.get(task) != len(self.moves)]:
            first_index = len(self.moves)
            unsolved_tasks = [task for task in tasks if move_count_when_solved.get(task) == first_index]
            for strategy, workload in sorted(due_tasks, key=lambda task: self._strategies.index(task[0])):
                move_count_when_solved[strategy, workload] = len(self.moves)
                problem = self._get_problem(strategy, workload)
                if problem.list_violations():
                    unsolved_tasks.append((strategy, workload))
                    self._apply_moves(problem.compute_moves(_CONTEXT))
            moved_pods = [self._get_pod(move.pod) for move in self.moves[first_index:]]
            affected_tasks = (
                (strategy, workload)
                for strategy in self._strategies
                for workload in sorted(
                    {*strategy.find_affected_workloads(moved_pods), *map(self._view.get_workload_id, moved_pods)}
                )
                if workload in workloads
            )
            tasks = list(dict.fromkeys((*unsolved_tasks, *affected_tasks)))

    def compute_report(self, task: _Task) -> ViolationReport:
        strategy, workload = task
        report = self._get_problem(strategy, workload).compute_reports(_CONTEXT).get(workload, ViolationReport())
        refusals = (self.surges.explain_refusal(strategy.name, workload, refusal) for refusal in report.refusals)
        return report._replace(refusals=tuple(refusals))

    def _get_problem(self, strategy: Strategy, workload: WorkloadId) -> PlanningProblem:
        if (problem := self._problems.get((strategy, workload))) is None:
            problem = self._problems[strategy, workload] = strategy.build_problem(workload, self._now_s)
        return problem

    def _check_pod(self, pod: Pod) -> Refusal | None:
        if (pod_key := (pod.namespace, pod.name)) in self._moved_pods or pod_key in self._deferred_pods:
            return Refusal(RefusalCode.MOVED, "this plan already moves it", pod.name)
        if not match_selector(self._selector, pod.labels):
            return Refusal(RefusalCode.NOT_SELECTED, "it does not match the selector", pod.name)
        return self.surges.check_pod(pod)

    def _get_pod(self, pod: Pod) -> Pod:
        return self._view.get_namespace(pod.namespace).pods[pod.name]

    def _apply_moves(self, moves: Sequence[PlannedMove]) -> None:
        if moves:  # Even a move without a procedure changes the result of `_check_pod`.
            self._problems.clear()
        for move in filter(self.surges.select_procedure, moves):
            pod, node_name = move.pod, self._predictor.cache.node_table.names[move.placement.node_indexes[0]]
            replacement = replace(pod, spec=move.replacement.spec, node=node_name, created_s=self._now_s)
            replacement = replace(replacement, phase="Running", ready=True, container_statuses=(), status_details=None)
            self._view.store_object(pod.kind, pod.namespace, pod.name, replacement)
            self._moved_pods.add((pod.namespace, pod.name))
            self.moves.append(move)


def build_offline_sizer(view: ClusterView, settings: Settings) -> PodSizer:
    """Return a sizer that uses the recommendations in the VPA statuses, since no recommender runs offline."""
    sizer = PodSizer(view, replace(settings, canary_duration_s=0))
    for namespace in view.namespaces.values():
        for workload in namespace.list_workload_ids() if has_implicit_vpas(view, settings, namespace.name) else ():
            if implicit_recommendation := _estimate_implicit_recommendation(view, settings, workload):
                sizer.on_record(Record(SCHEMA_VERSION, "", 0.0, implicit_recommendation))
        for vpa in namespace.get_objects(VerticalPodAutoscaler).values():
            if vpa.recommendations and vpa.target:
                recommendation = Recommendation(
                    vpa.target, vpa.recommendations, vpa.recommender, vpa.name, vpa.uid, vpa.generation
                )
                sizer.on_record(Record(SCHEMA_VERSION, "", 0.0, recommendation))
    return sizer


def _estimate_implicit_recommendation(
    view: ClusterView, settings: Settings, workload: WorkloadId
) -> Recommendation | None:
    """The update-mode label has no status, so assume that the newest pod has the recommended requests."""
    if not isinstance(vpa := find_workload_vpa(view, settings, workload), ImplicitVpa):
        return None
    pod = max(view.list_workload_pods(workload), key=lambda pod: (pod.created_s, pod.name))
    containers = tuple(ContainerRecommendation(size.container, size.requests) for size in get_pod_sizes(pod))
    return Recommendation(workload, containers, settings.algorithm, vpa.name, vpa.uid)


def plan_cluster(
    view: ClusterView,
    policy: DeschedulerPolicy,
    now_s: float,
    *,
    namespace: str = "",
    selector: Selector = (),
    settings: Settings = DEFAULT_SETTINGS,
) -> ClusterPlan:
    """Plan the moves of the workloads in `namespace` that match `selector`, and apply them to `view`.

    The plan assumes that admission is running, so that replacements can be steered.
    """
    workloads = dict.fromkeys(select_workloads(view, namespace, selector))
    deferrals: list[set[_PodKey]] = []
    avoided_nodes: list[str] = []
    kept_nodes: set[str] = set()
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        planner = _OfflinePlanner(view, policy, selector, settings, now_s)
        planner.avoided_nodes, planner.kept_nodes = avoided_nodes, kept_nodes
        violations_by_task = planner.find_violations(workloads)
        # Violations of hard constraints are planned first, so that they take precedence where capacity is scarce.
        hard_tasks = {task for task, items in violations_by_task.items() if any(item.is_hard for item in items)}
        planner.solve_all(sorted(violations_by_task, key=lambda task: task not in hard_tasks), workloads, deferrals)
        is_final = attempt == _MAX_ATTEMPTS or attempt * len(planner.moves) > _MAX_REPLANNED_MOVES
        refilled_nodes = [node for node in planner.freed_nodes if view.get_node_load(node).workload_pod_count]
        if refilled_nodes and not is_final:
            planner.revert_moves()
            kept_nodes.update(refilled_nodes)
            continue
        second_moves = [] if is_final else planner.find_second_moves(workloads)
        early_pods = {(move.pod.namespace, move.pod.name) for move in second_moves}
        emptied_nodes = {move.pod.node for move in second_moves if move.strategy == HighUtilizationStrategy.name}
        if not early_pods or ([early_pods] == deferrals[-1:] and emptied_nodes.issubset(avoided_nodes)):
            break
        # A pod moves once, so one that could have done better by waiting goes last, and avoids a node to be emptied.
        planner.revert_moves()
        deferrals.append(early_pods)
        avoided_nodes = sorted({*avoided_nodes, *emptied_nodes})

    moves_by_task: dict[tuple[str, WorkloadId], list[PlannedMove]] = {}
    for move in planner.moves:
        moves_by_task.setdefault((move.strategy, move.workload), []).append(move)
    # The final attempt may still have refilled a node.
    freed_nodes = [node for node in planner.freed_nodes if not view.get_node_load(node).workload_pod_count]
    plan = ClusterPlan(len(workloads), [], planner.moves, [], [], freed_nodes)
    removed_uids: set[str] = set()
    for (strategy, workload), violations in violations_by_task.items():
        moves, report = moves_by_task.get((strategy.name, workload), ()), planner.compute_report((strategy, workload))
        removals = [removal for removal in report.removals if removal.pod.uid not in removed_uids]
        removed_uids.update(removal.pod.uid for removal in removals)
        plan.removals.extend(removals)
        refusals_by_address = {get_record_address(violation): violation.refusals for violation in report.violations}
        plan.violations.extend(
            add_plan_to_violation(
                violation, (*moves, *removals), _omit_moved(refusals_by_address.get(get_record_address(violation)))
            )
            for violation in violations
        )
        plan.refusals.extend((workload, refusal) for refusal in _omit_moved(report.refusals))
    for violation in planner.build_node_violations():
        plan.violations.append(violation)
        plan.refusals.extend((violation.workload, refusal) for refusal in violation.refusals)
    return plan._replace(surge_refusals=planner.surges.surge_refusals if settings.is_surge_enabled else None)


def _omit_moved(refusals: Iterable[Refusal] | None) -> list[Refusal]:
    return [refusal for refusal in refusals or () if refusal.code != RefusalCode.MOVED]


def select_workloads(view: ClusterView, namespace: str, selector: Selector) -> Iterator[WorkloadId]:
    """Yield each workload with a pod that matches `selector`. An empty `namespace` or `selector` matches all."""
    for namespace_name in [namespace] if namespace else sorted(view.namespaces):
        for workload in view.get_namespace(namespace_name).list_workload_ids():
            if not selector or any(match_selector(selector, pod.labels) for pod in view.list_workload_pods(workload)):
                yield workload


def build_placeholder_owners(objects: Iterable[KubeObject], known_kinds: set[str]) -> list[Workload]:
    """Return a placeholder for each pod owner whose kind is not in `known_kinds`, for a dump that lacks that kind.

    A placeholder has all its replicas and no template, so a replacement is predicted from the pod that it replaces.
    """
    pods_by_owner: dict[tuple[str, str, str, str], list[Pod]] = {}
    for pod in (item for item in objects if isinstance(item, Pod) and item.is_active):
        if (owner := pod.owner) and owner.kind not in known_kinds and owner.base_kind in _REPLICATED_OWNER_KINDS:
            pods_by_owner.setdefault((pod.namespace, owner.kind, owner.name, owner.uid), []).append(pod)
    return [_build_placeholder(Owner(*owner_fields), pods) for (_, *owner_fields), pods in pods_by_owner.items()]


def _build_placeholder(owner: Owner, pods: list[Pod]) -> Workload:
    first_pod = pods[0]
    common_labels = {
        key: value for key, value in first_pod.labels.items() if all(pod.labels.get(key) == value for pod in pods)
    }
    # An empty view derives the name of a Deployment from that of its ReplicaSet.
    workload = NamespaceView(first_pod.namespace).get_workload_id(first_pod)
    return Workload(
        namespace=first_pod.namespace,
        workload_kind=owner.kind,
        name=owner.name,
        uid=owner.uid,
        owner=None if workload.kind == owner.kind else Owner(workload.kind, workload.name, ""),
        replicas=len(pods),
        selector=build_selector(labels=common_labels),
    )
