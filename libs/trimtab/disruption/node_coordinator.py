"""Runs the node strategies in the evictor, whose view has every namespace, and proposes their moves one at a time.

Planning is spread over many short calls. Which nodes are in progress follows from the action history, so that a
successor finishes them first.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from trimtab.api.objects import Pod
from trimtab.api.records import Proposal, Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.descheduling.pod_strategy import PodStrategy
from trimtab.descheduling.strategies.node_utilization.base import BlockedPod, NodePlan, NodeStrategy, NodeTask
from trimtab.descheduling.strategies.node_utilization.node_search import MAX_SEARCHED_NODES
from trimtab.descheduling.strategies.node_utilization.packing_model import NodeContext
from trimtab.descheduling.strategies.node_utilization.report import build_violations, list_planned_moves
from trimtab.descheduling.strategy import PlanningContext
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.disruption.gate import Gate
from trimtab.settings import Settings

# Costs are in the unit of `ViolationReport.search_cost`, about 50 microseconds.
_MAX_COST_PER_CALL = 1500
_MOVE_COST_PER_POD = 12
_REPLAN_INTERVAL_S_PER_COST = 0.005  # Keeps planning that finds nothing to about 1% of a core.
_MIN_REPLAN_INTERVAL_S = 5.0
_UNCHANGED_REPLAN_DELAY_S = 55.0
_MAX_TASKS_PER_PLAN = 8
_MAX_REPORTED_BLOCKED_PODS = 200
_PLAN_LIFETIME_S = 120.0  # Without a task that can start.
_RESELECT_INTERVAL_S = 10.0
_DRAIN_TIMEOUT_S = 600.0  # Without a move. It exceeds the window of the policy's limits.
_PARTIAL_TASK_TIMEOUT_S = 60.0  # The same for a task whose moves are each of use, in addition to `settle_s`.
_QUIET_PERIOD_S = 5.0  # Without a move of a per-pod strategy, before a task is planned or started.
_QUIET_TIMEOUT_S = 120.0  # Constant churn must not stop the node strategies.
_SKIP_DURATION_S = 600.0
_RECENT_MOVE_WINDOW_S = 300.0
_TRANSIENT_CODES = (RefusalCode.AWAITING_SIZE, RefusalCode.PENDING, RefusalCode.SCALING, RefusalCode.WAITING)


@dataclass
class _ActiveTask:
    strategy: NodeStrategy
    task: NodeTask
    started_s: float
    progress_s: float
    selected_pod: Pod | None = None
    selected_s: float = 0.0


class NodeCoordinator:
    """`strategies` are in order of precedence: a later one is planned only while the earlier ones have no task."""

    def __init__(
        self,
        strategies: Sequence[NodeStrategy],
        gate: Gate,
        settings: Settings,
        history: ActionHistory,
        acks: AdmissionAcks,
    ) -> None:
        self._strategies, self._gate, self._settings = strategies, gate, settings
        self._history, self._acks, self._view = history, acks, gate.cache.view
        self._strategy_names = {strategy.name for strategy in strategies}
        self._active_tasks: dict[str, _ActiveTask] = {}  # By node name.
        self._skipped_until_s: dict[str, float] = {}  # By node name.
        self._closed_drains_s: dict[str, float] = {}  # By node name: the last move of a drain that has ended.
        self._stalled_pods: dict[str, tuple[NodeStrategy, BlockedPod]] = {}  # By the name of a skipped node.
        self._job: Iterator[int] | None = None
        self._now_s = self._next_job_s = self._next_plan_s = self._plan_expires_s = 0.0
        self._first_pod_move_s = self._last_pod_move_s = -math.inf  # Of the latest series with no quiet period.
        self._backlog_since_s = math.inf
        self._planned_inputs: object = None
        self._has_pending_plan = True
        self._has_new_report = self._is_view_ready = False

    def update_tasks(self, now_s: float) -> None:
        """Adopt and end the tasks in progress. Call it before any move is evaluated, since moves avoid their nodes."""
        self._now_s = now_s
        self._is_view_ready = not (self._view.get_stale_reason(now_s) or self._view.precompute_node_loads())
        if not self._is_view_ready:
            return
        self._resume_drains()
        for active_task in list(self._active_tasks.values()):
            self._update_task(active_task)
        for strategy in self._strategies:
            source_nodes = self._history.node_moves.get_source_periods(strategy.name)
            strategy.started_nodes = {node for node in self._active_tasks if node in source_nodes}

    def compute_proposals(self, now_s: float, *, has_backlog: bool) -> list[Proposal]:
        """After `update_tasks`: spend a bounded time on planning or on starting a task, and select the next moves.

        `has_backlog` is whether the gate has yet to evaluate some due workloads, which may have moves.
        """
        if not self._is_view_ready:
            return []
        self._track_pod_moves()
        is_waiting = now_s < min(self._last_pod_move_s + _QUIET_PERIOD_S, self._first_pod_move_s + _QUIET_TIMEOUT_S)
        self._backlog_since_s = min(self._backlog_since_s, now_s) if has_backlog else math.inf
        is_waiting |= has_backlog and now_s < self._backlog_since_s + _QUIET_TIMEOUT_S
        if (
            self._job is None
            and not is_waiting
            and now_s >= self._next_job_s
            and len(self._active_tasks) < self._settings.max_draining_nodes
        ):
            self._job, self._next_job_s = self._iter_job_steps(), now_s + 1
        total_cost = 0
        while self._job is not None and total_cost < _MAX_COST_PER_CALL:
            if (cost := next(self._job, None)) is None:
                self._job = None
            total_cost += cost or 0
        if is_waiting:
            self._requeue_unstarted_tasks()
        return list(filter(None, map(self._select_move, self._active_tasks.values())))

    def pop_new_violations(self) -> list[Violation] | None:
        """Return all violations of the node strategies if they may have changed since the last call."""
        if not self._has_new_report:
            return None
        self._has_new_report, cache, violations = False, self._gate.cache, []
        for strategy in self._strategies:
            plan = strategy.active_plan
            stalled_pods = [pod for owner, pod in self._stalled_pods.values() if owner is strategy]
            report = NodePlan(plan.tasks, [*stalled_pods, *plan.blocked_pods][:_MAX_REPORTED_BLOCKED_PODS])
            violations += build_violations(cache, strategy.name, list_planned_moves(cache, strategy.name, plan), report)
        return violations

    def is_idle(self) -> bool:
        return not (self._has_pending_plan or self._active_tasks or self._list_queued_tasks())

    # The tasks in progress.

    def _resume_drains(self) -> None:
        """Adopt the nodes that a predecessor had started to empty."""
        for strategy in (strategy for strategy in self._strategies if strategy.empties_nodes):
            for node, (first_s, last_s) in self._history.node_moves.get_source_periods(strategy.name).items():
                if node not in self._active_tasks and self._closed_drains_s.get(node) != last_s:
                    task = NodeTask(node, f"node {node} is being emptied so that it can be removed", ())
                    self._active_tasks[node] = _ActiveTask(strategy, task, first_s, last_s)
                    strategy.active_plan.tasks.append(task)

    def _update_task(self, active_task: _ActiveTask) -> None:
        """End the task once it has no pod left to move, or has made no progress for too long."""
        strategy, task, now_s = active_task.strategy, active_task.task, self._now_s
        if any(
            action.source_node == task.node and action.strategy == strategy.name
            for action, _ in self._history.open_actions.values()
        ):
            active_task.progress_s = now_s
            return
        # Nothing keeps new pods off the node, and moving them all might never end.
        pods = strategy.list_remaining_pods(task, self._build_progress_context(task.node))
        pods = [pod for pod in pods if pod.created_s < active_task.started_s + _DRAIN_TIMEOUT_S]
        timeout_s = self._settings.settle_s + (_DRAIN_TIMEOUT_S if strategy.empties_nodes else _PARTIAL_TASK_TIMEOUT_S)
        is_obsolete = bool(pods) and self._is_task_obsolete(active_task)
        if pods and not is_obsolete and now_s < active_task.progress_s + timeout_s:
            return
        del self._active_tasks[task.node]
        self._clear_selection(active_task)
        if period := self._history.node_moves.get_source_periods(strategy.name).get(task.node):
            self._closed_drains_s[task.node] = period[1]
        if pods and not is_obsolete:
            self._skip_task(
                strategy, task, pods[0], Refusal(RefusalCode.WAITING, "its moves were refused for too long")
            )
        else:
            self._remove_task(strategy, task)
            self._plan_expires_s = now_s + _PLAN_LIFETIME_S

    def _is_task_obsolete(self, active_task: _ActiveTask) -> bool:
        """Return whether a change has invalidated the selected move. A node that is partly emptied keeps waiting."""
        strategy, task, pod = active_task.strategy, active_task.task, active_task.selected_pod
        has_started = active_task.progress_s > active_task.started_s
        if pod is None or self._now_s < active_task.selected_s + _RESELECT_INTERVAL_S:
            return False
        if has_started and strategy.empties_nodes:
            return False
        move = strategy.plan_move(task, pod, self._build_context(task.node), self._now_s)
        return isinstance(move, Refusal) and not _is_transient(move)

    def _select_move(self, active_task: _ActiveTask) -> Proposal | None:
        """Propose the next pod once the last replacement has a node, preferring one that the gate would allow now."""
        strategy, task, now_s = active_task.strategy, active_task.task, self._now_s
        open_actions = [action for action, _ in self._history.open_actions.values() if action.source_node == task.node]
        if any(action.verb == "evict" and not action.target_node for action in open_actions):
            return None
        pods = strategy.list_remaining_pods(task, self._build_progress_context(task.node))
        selected_uid = active_task.selected_pod and active_task.selected_pod.uid
        if any(pod.uid == selected_uid for pod in pods) and now_s < active_task.selected_s + _RESELECT_INTERVAL_S:
            return None
        self._clear_selection(active_task)
        # A workload has one selected move, and the pod that was just refused comes last.
        pods = [pod for pod in pods if self._view.get_workload_id(pod) not in strategy.selected_moves]
        pods.sort(key=lambda pod: pod.uid == selected_uid)
        if not pods:
            return None
        pod = next((pod for pod in pods if not self._gate.check_move(pod, strategy.name, now_s)), pods[0])
        workload = self._view.get_workload_id(pod)
        active_task.selected_pod, active_task.selected_s = pod, now_s
        strategy.selected_moves[workload] = task, pod, partial(self._build_context, task.node)
        return Proposal(workload, pod.name, pod.uid, "move", task.reason, now_s + 4 * _RESELECT_INTERVAL_S)

    def _clear_selection(self, active_task: _ActiveTask) -> None:
        selections = active_task.strategy.selected_moves
        for workload in [workload for workload, (task, *_) in selections.items() if task is active_task.task]:
            del selections[workload]
        active_task.selected_pod = None

    # Planning, and starting a task.

    def _track_pod_moves(self) -> None:
        """The per-pod strategies go first, since their moves may need a node, or leave another one nearly empty."""
        actions = (action for action, _ in self._history.open_actions.values())
        if any("move" in action.purposes and action.strategy not in self._strategy_names for action in actions):
            if self._now_s >= self._last_pod_move_s + _QUIET_PERIOD_S:
                self._first_pod_move_s = self._now_s
            self._last_pod_move_s = self._now_s

    def _requeue_unstarted_tasks(self) -> None:
        open_nodes = {
            action.source_node
            for action, _ in self._history.open_actions.values()
            if action.strategy in self._strategy_names
        }
        for node, active_task in list(self._active_tasks.items()):
            source_nodes = self._history.node_moves.get_source_periods(active_task.strategy.name)
            if node not in open_nodes and node not in source_nodes:
                self._clear_selection(active_task)
                del self._active_tasks[node]

    def _iter_job_steps(self) -> Iterator[int]:
        if not self._list_queued_tasks() and not self._active_tasks and self._is_plan_due():
            yield from self._iter_planning_steps()
        for strategy, task in self._list_queued_tasks():
            pod, refusal = yield from self._iter_start_steps(strategy, task)
            if pod is None or refusal is None:
                self._active_tasks[task.node] = _ActiveTask(strategy, task, self._now_s, self._now_s)
                return
            if not _is_transient(refusal) or self._now_s >= self._plan_expires_s:
                self._skip_task(strategy, task, pod, refusal)
        if self._list_queued_tasks():
            self._next_job_s = self._now_s + _MIN_REPLAN_INTERVAL_S

    def _is_plan_due(self) -> bool:
        """Protections also expire with time, so a plan is repeated periodically even if its inputs are unchanged."""
        is_outdated = self._has_pending_plan or self._get_plan_inputs() != self._planned_inputs
        return self._now_s >= self._next_plan_s + (0 if is_outdated else _UNCHANGED_REPLAN_DELAY_S)

    def _get_plan_inputs(self) -> object:
        return self._view.revision, self._acks.has_live_replica(self._now_s), len(self._strategies[0].usage)

    def _iter_planning_steps(self) -> Iterator[int]:
        self._planned_inputs = self._get_plan_inputs()
        now_s, total_cost, has_tasks = self._now_s, 0, False
        self._skipped_until_s = {node: until_s for node, until_s in self._skipped_until_s.items() if until_s > now_s}
        self._stalled_pods = {node: item for node, item in self._stalled_pods.items() if node in self._skipped_until_s}
        drained_nodes = {
            node for strategy in self._strategies for node in self._history.node_moves.get_source_periods(strategy.name)
        }
        self._closed_drains_s = {
            node: time_s for node, time_s in self._closed_drains_s.items() if node in drained_nodes
        }
        for strategy in self._strategies:
            plan: NodePlan | None = NodePlan()
            if not has_tasks:
                # A node that has been refilled since it was emptied is left alone for as long as the history has it.
                skipped_nodes = {*self._skipped_until_s, *(self._closed_drains_s if strategy.empties_nodes else ())}
                context = self._build_context()._replace(skipped_nodes=skipped_nodes)
                plan, cost = yield from _sum_costs(strategy.iter_plan_steps(context, now_s, _MAX_TASKS_PER_PLAN))
                total_cost += cost
            if plan is None:
                break
            plan.tasks = [
                task
                for task in plan.tasks
                if strategy.list_remaining_pods(task, self._build_progress_context(task.node))
            ]
            strategy.active_plan, has_tasks = plan, has_tasks or bool(plan.tasks)
        else:
            self._has_pending_plan = False
        self._has_new_report, self._plan_expires_s = True, self._now_s + _PLAN_LIFETIME_S
        interval_s = total_cost * _REPLAN_INTERVAL_S_PER_COST / (10 if has_tasks or self._has_pending_plan else 1)
        self._next_plan_s = self._now_s + max(_MIN_REPLAN_INTERVAL_S, interval_s)

    def _iter_start_steps(
        self, strategy: NodeStrategy, task: NodeTask
    ) -> Generator[int, None, tuple[Pod | None, Refusal | None]]:
        """Return a pod of `task` that the gate would not move now, with the refusal."""
        pods = strategy.list_remaining_pods(task, self._build_progress_context(task.node))
        for pod in {self._view.get_workload_id(pod): pod for pod in pods}.values() if strategy.empties_nodes else ():
            if refusal := self._gate.check_move(pod, strategy.name, self._now_s):
                return pod, refusal
            move = strategy.plan_move(task, pod, self._build_context(), self._now_s)
            if (
                refusal := move
                if isinstance(move, Refusal)
                else self._gate.check_move(pod, strategy.name, self._now_s, move.placement)
            ):
                return pod, refusal
            yield _MOVE_COST_PER_POD * (len(pods) + 10)
        if pods and strategy.empties_nodes and (refusal := (yield from self._iter_refill_steps(task.node))):
            return pods[0], refusal
        return None, None

    def _iter_refill_steps(self, node: str) -> Generator[int, None, Refusal | None]:
        """Refuse to empty `node` if a per-pod strategy would then move a pod to it, for lack of another node."""
        strategies = [strategy for strategy in self._gate.strategies if isinstance(strategy, PodStrategy)]
        if not strategies or len(self._view.nodes) > MAX_SEARCHED_NODES:
            return None
        for workload in [key for item in self._view.namespaces.values() for key in item.list_workload_ids()]:
            if node not in self._view.nodes:
                break
            context = PlanningContext(self._settings.dry_run or self._acks.has_live_replica(self._now_s))
            for strategy in strategies:
                if violation := strategy.find_stranded_pod(workload, node, context, self._now_s):
                    name = f"{violation.pod.namespace}/{violation.pod.name}"
                    return Refusal(RefusalCode.NO_GAIN, f"{strategy.name} would move {name} to the emptied node {node}")
            yield len(self._view.list_workload_pods(workload))
        return None

    def _list_queued_tasks(self) -> list[tuple[NodeStrategy, NodeTask]]:
        return [
            (strategy, task)
            for strategy in self._strategies
            for task in strategy.active_plan.tasks
            if task.node not in self._active_tasks
        ]

    def _skip_task(self, strategy: NodeStrategy, task: NodeTask, pod: Pod, refusal: Refusal) -> None:
        self._skipped_until_s[task.node] = self._now_s + _SKIP_DURATION_S
        self._stalled_pods[task.node] = (
            strategy,
            BlockedPod(pod, f"the moves off node {task.node} are postponed", refusal),
        )
        self._remove_task(strategy, task)

    def _remove_task(self, strategy: NodeStrategy, task: NodeTask) -> None:
        strategy.active_plan.tasks = [other for other in strategy.active_plan.tasks if other.node != task.node]
        self._has_new_report = self._has_pending_plan = True

    def _build_progress_context(self, node: str) -> NodeContext:
        """Return a context in which the pods of `node` that are, or in a dry run would be, evicted have left."""
        open_actions = self._history.open_actions.values()
        uids = {action.pod_uid for action, _ in open_actions if action.verb == "evict" and action.phase != "prepared"}
        uids.update(pod.uid for pod in self._view.list_node_pods(node) if self._history.is_simulated(pod.uid))
        return NodeContext(leaving_pod_uids=uids)

    def _build_context(self, active_node: str = "") -> NodeContext:
        """A plan ignores what a dry run has simulated, or each would empty the nodes that the last one kept."""
        now_s, node_moves = self._now_s, self._history.node_moves
        return self._build_progress_context(active_node)._replace(
            # A dry run usually has no webhook, and should show the plan nonetheless.
            can_steer=self._settings.dry_run or self._acks.has_live_replica(now_s),
            in_flight_replacements=self._gate.list_in_flight_replacements(),
            origin_nodes=node_moves.get_origin_nodes(),
            draining_nodes=[node for node, task in self._active_tasks.items() if task.strategy.empties_nodes],
            recent_move_counts=node_moves.count_moves_by_node(now_s - _RECENT_MOVE_WINDOW_S),
            check_workload=lambda pod: self._gate.check_lasting_refusals(pod, self._now_s),
        )


def _is_transient(refusal: Refusal) -> bool:
    return bool(refusal.code.transient_timeout_s) or refusal.code in _TRANSIENT_CODES


def _sum_costs(steps: Generator[int, None, NodePlan | None]) -> Generator[int, None, tuple[NodePlan | None, int]]:
    total_cost = 0
    while True:
        try:
            cost = next(steps)
        except StopIteration as stop:
            return stop.value, total_cost
        total_cost += cost
        yield cost
