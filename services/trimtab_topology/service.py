"""Publishes the violations that the descheduling strategies find and, under a policy, proposes the next move."""

from collections.abc import Iterable, Iterator, Mapping

import structlog

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.proposals import ProposalTracker
from trimtab.api.records import Proposal, Record, RecordBody, Violation
from trimtab.api.topics import Topic
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.view import Change
from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
from trimtab.descheduling.registry import build_strategies
from trimtab.descheduling.strategies.node_utilization.base import NodeStrategy
from trimtab.descheduling.strategies.topology_spread.deletion_cost import build_deletion_cost_proposals
from trimtab.descheduling.strategies.topology_spread.missing_zones import add_missing_zones
from trimtab.descheduling.strategy import MAX_LISTED_MOVES, PlanningContext, Strategy, ViolationReport
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.scheduling.placement_predictor import PlacementPredictor
from trimtab.stream.processor import Processor, ProcessorContext
from trimtab_topology.work_queue import PlanningQueue

# The webhook may share the event loop, so one call of `compute_decisions` ends after about 0.1 s of planning.
_MAX_COST_PER_CALL = 2000
_COST_PER_WORKLOAD = 4
_COST_PER_SIMULATED_STEP = 30  # A move, or the setup and the diagnosis of a violation.
_STEP_COST_PER_NODE = 0.01

log = structlog.get_logger()


class Topology(Processor):
    input_topics = frozenset({Topic.VIOLATIONS, Topic.RECOMMENDATIONS, Topic.ACKS})
    is_partitioned = True

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self._policy = resolve_descheduler_policy(self.settings)
        self._sizer = PodSizer(self.view, self.settings)
        self._predictor = PlacementPredictor(self.view, self._sizer.mutate_pod, self.settings)
        strategies = build_strategies(self._predictor, self._policy, self.settings)
        # The evictor runs these and publishes their violations. Here they only restrict the destinations of others.
        self._node_strategy_names = {strategy.name for strategy in strategies if isinstance(strategy, NodeStrategy)}
        self._strategies = [strategy for strategy in strategies if strategy.name not in self._node_strategy_names]
        self._queue = PlanningQueue(self.view, context.partition, self._strategies)
        self._violations = CompactedTable(Violation)
        self._proposals = ProposalTracker()
        self._acks = AdmissionAcks()
        self._can_steer = False
        self._expects_status_details = self._policy is not None and self._policy.reads_status_details

    def on_change(self, change: Change) -> None:
        self._queue.on_change(change)
        if self._expects_status_details and isinstance(change.new, Pod) and change.new.status_details is None:
            self._expects_status_details = False  # Warn once.
            log.warning(
                "the status filters of PodLifeTime cannot match a pod that was published without its conditions and "
                "exit codes; pass the same --policy to the watcher",
                pod=f"{change.new.namespace}/{change.new.name}",
            )

    def on_record(self, record: Record) -> None:
        self._acks.on_record(record)
        if (resized_workload := self._sizer.on_record(record)) and resized_workload in self._violations.by_workload:
            self._queue.invalidate_plan(resized_workload)
        # A record that differs from what this instance last published, as after a restart, may need correcting.
        body = record.body
        if isinstance(body, Violation) and body.strategy in self._node_strategy_names:
            return
        is_known = isinstance(body, Violation) and body in self._violations.list_for_workload(body.workload)
        if not is_known and (violation := self._violations.on_record(record)):
            self._queue.enqueue_workload(violation.workload)

    def on_records_lost(self, topic: Topic) -> None:
        if topic is Topic.VIOLATIONS:
            for workload in self._violations.by_workload:
                self._queue.enqueue_workload(workload)
            self._violations = CompactedTable(Violation)

    def compute_decisions(self, now_s: float) -> Iterable[RecordBody]:
        self.has_backlog = False
        if self.view.get_stale_reason(now_s, self.context.partition):
            return ()
        if self._policy and self.view.precompute_node_loads():
            self.has_backlog = True
            return ()
        if self._can_steer != self._acks.has_live_replica(now_s):
            self._can_steer = not self._can_steer
            self._queue.invalidate_plans()
        self._queue.enqueue_due_workloads(now_s)
        changed_records: list[RecordBody] = []
        total_cost = 0
        while total_cost < _MAX_COST_PER_CALL and (queued_workload := self._queue.pop_workload()):
            for workload, strategy_report in self._compute_merged_reports(queued_workload, now_s).items():
                report = add_missing_zones(self._predictor.cache, workload, strategy_report)
                proposals = self._build_proposals(workload, report, now_s)
                changed_records += self._violations.replace_for_workload(workload, report.violations)
                changed_records += self._proposals.replace_for_workload(workload, proposals, now_s)
                cost = self._estimate_cost(report)
                # A node request also depends on readiness and on PDBs, whose changes enqueue no workload.
                may_request_node = self.settings.request_nodes and report is not strategy_report
                retry_cost = cost if report.depends_on_capacity or may_request_node else None
                self._queue.mark_planned(workload, retry_cost, has_moves=bool(report.moves), expires_s=report.expires_s)
                total_cost += cost
        self.has_backlog = total_cost >= _MAX_COST_PER_CALL
        return [*changed_records, *self._proposals.renew_expiring_proposals(now_s)]

    def is_idle(self, now_s: float) -> bool:
        return self._queue.is_empty()

    def _estimate_cost(self, report: ViolationReport) -> int:
        step_count = len(report.moves) + bool(report.search_cost)
        step_cost = _COST_PER_SIMULATED_STEP + int(_STEP_COST_PER_NODE * len(self.view.nodes))
        return _COST_PER_WORKLOAD + report.search_cost + len(report.refusals) + step_count * step_cost

    def _compute_merged_reports(self, workload: WorkloadId, now_s: float) -> dict[WorkloadId, ViolationReport]:
        """Return the reports of `workload` and of the workloads that are planned together with it.

        Publishing replaces all the violations of a workload, so each report must cover every strategy.
        """
        merged_reports = {workload: ViolationReport()}
        covered_keys: set[tuple[str, WorkloadId]] = set()
        members = [workload]
        for member in members:
            for strategy in self._strategies:
                if (strategy.name, member) in covered_keys:
                    continue
                for reported_workload, report in self._compute_reports(strategy, member, now_s).items():
                    covered_keys.add((strategy.name, reported_workload))
                    if earlier_report := merged_reports.get(reported_workload):
                        merged_reports[reported_workload] = earlier_report.merge_report(report)
                    else:
                        merged_reports[reported_workload] = report
                        members.append(reported_workload)
        return merged_reports

    def _compute_reports(
        self, strategy: Strategy, workload: WorkloadId, now_s: float
    ) -> Mapping[WorkloadId, ViolationReport]:
        problem = strategy.build_problem(workload, now_s)
        resize_pod_uids = {pod.uid for pod in problem.evictable_pods if self._needs_resize_eviction(pod, now_s)}
        return problem.compute_reports(PlanningContext(self._can_steer, resize_pod_uids=resize_pod_uids))

    def _build_proposals(self, workload: WorkloadId, report: ViolationReport, now_s: float) -> Iterator[Proposal]:
        if report.moves:
            yield report.moves[0].build_proposal()
        elif report.violations and self.settings.request_nodes:
            context = PlanningContext(self._can_steer)
            for strategy in self._strategies:
                if request := strategy.plan_node_request(workload, context, now_s):
                    yield Proposal(workload, request.pod.name, request.pod.uid, "move", request.reason, 0.0)
        yield from (removal.build_proposal() for removal in report.removals[:MAX_LISTED_MOVES])
        if self.settings.deletion_cost:
            yield from build_deletion_cost_proposals(self._predictor.cache, self._policy, workload)

    def _needs_resize_eviction(self, pod: Pod, now_s: float) -> bool:
        decision = self._sizer.evaluate_resize(pod, now_s)
        return isinstance(decision, PlannedResize) and not decision.is_in_place
