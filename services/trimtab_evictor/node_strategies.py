"""Connects the node strategies to the evictor: their proposals, their violations, and the usage that they compare."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from trimtab.api.objects import WorkloadId
from trimtab.api.records import Proposal, Record, Tombstone, Violation
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.descheduling.strategies.node_utilization.base import NodePlan, NodeStrategy
from trimtab.descheduling.strategies.node_utilization.low_utilization import LowUtilizationStrategy
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.disruption.gate import Gate
from trimtab.disruption.node_coordinator import NodeCoordinator
from trimtab.prometheus.source import PrometheusSource
from trimtab.stream.processor import ProcessorContext

if TYPE_CHECKING:
    from trimtab.kube.client import KubeClient


class UsageSources(NamedTuple):
    kube: "KubeClient"
    prometheus: PrometheusSource | None


class NodeStrategyRunner:
    """Does nothing unless the policy enables a node strategy."""

    def __init__(
        self,
        context: ProcessorContext,
        gate: Gate,
        history: ActionHistory,
        acks: AdmissionAcks,
        usage_sources: UsageSources | None,
    ) -> None:
        self._context, self._usage_sources = context, usage_sources
        self._strategies = [strategy for strategy in gate.strategies if isinstance(strategy, NodeStrategy)]
        self._strategy_names = {strategy.name for strategy in self._strategies}
        for strategy in self._strategies:
            strategy.usage = self._strategies[0].usage
        self._build_coordinator = partial(NodeCoordinator, self._strategies, gate, context.settings, history, acks)
        self._coordinator = self._build_coordinator()
        self._violations = CompactedTable(Violation)

    def on_record(self, record: Record) -> None:
        """Track the published violations, so that those of a predecessor are withdrawn."""
        if not isinstance(record.body, Violation) or record.body.strategy in self._strategy_names:
            self._violations.on_record(record)

    def reset_state(self) -> None:
        """Forget the plan of an earlier term as the leader."""
        for strategy in self._strategies:
            strategy.active_plan, strategy.started_nodes, strategy.selected_moves = NodePlan(), set(), {}
            strategy.usage.clear()
        self._coordinator = self._build_coordinator()

    def update_tasks(self, now_s: float) -> None:
        if self._strategies:
            self._coordinator.update_tasks(now_s)

    def compute_proposals(self, now_s: float, *, has_backlog: bool) -> list[Proposal]:
        return self._coordinator.compute_proposals(now_s, has_backlog=has_backlog) if self._strategies else []

    def compute_changed_violations(self) -> list[Violation | Tombstone]:
        if (violations := self._coordinator.pop_new_violations()) is None:
            return []
        by_workload: dict[WorkloadId, list[Violation]] = {workload: [] for workload in self._violations.by_workload}
        for violation in violations:
            by_workload.setdefault(violation.workload, []).append(violation)
        return [body for item in by_workload.items() for body in self._violations.replace_for_workload(*item)]

    async def poll_usage(self) -> None:
        """Run until cancelled if the policy has a metrics source, and otherwise return."""
        for strategy in self._strategies:
            if self._usage_sources and isinstance(strategy, LowUtilizationStrategy) and strategy.list_usage_queries():
                from trimtab_evictor.node_usage_poller import NodeUsagePoller

                kube, prometheus = self._usage_sources
                await NodeUsagePoller(kube, self._context.view, strategy, prometheus).run(self._context.get_time_s)

    def is_idle(self) -> bool:
        return not self._strategies or self._coordinator.is_idle()
