"""Expresses a node plan as the moves and violations of workloads, which `plan`, the console and `explain` show."""

from functools import cache

import numpy as np

from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.api.objects import WorkloadId
from trimtab.api.records import Violation
from trimtab.api.refusals import Refusal
from trimtab.descheduling.strategies.node_utilization.base import NodePlan
from trimtab.descheduling.strategy import PlannedMove, build_violation
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.node_table import NodeTable
from trimtab.scheduling.simulation import PredictedPlacement


class _NodePlacement(PredictedPlacement):
    """Steering to one node. Listing its domains takes constant time, since a plan may have 100,000 moves."""

    def __init__(self, node_table: NodeTable, node_index: int) -> None:
        node_indexes = np.array([node_index])
        super().__init__(node_table, node_indexes, node_table.build_mask(node_indexes), (), is_steered=True)
        self._hostname = node_table.nodes[node_index].labels.get(HOSTNAME_LABEL, "")

    def list_domains(self, limit: int) -> dict[str, tuple[str, ...]]:
        return {HOSTNAME_LABEL: (self._hostname,)}


def list_planned_moves(scheduler_cache: SchedulerCache, strategy: str, plan: NodePlan) -> list[PlannedMove]:
    view, node_table = scheduler_cache.view, scheduler_cache.node_table
    get_placement = cache(lambda name: _NodePlacement(node_table, node_table.index_by_name[name]))
    return [
        PlannedMove(view.get_workload_id(pod), pod, replacement, get_placement(target_node), task.reason, strategy)
        for task in plan.tasks
        for pod, replacement, target_node in task.moves
        if target_node in node_table.index_by_name
    ]


def build_violations(
    scheduler_cache: SchedulerCache, strategy: str, moves: list[PlannedMove], plan: NodePlan
) -> list[Violation]:
    """Return a violation for each workload that has one of `moves`, or a pod that blocks a node in `plan`."""
    moves_by_workload: dict[WorkloadId, list[PlannedMove]] = {}
    refusals_by_workload: dict[WorkloadId, list[Refusal]] = {}
    reasons: dict[WorkloadId, str] = {}
    for move in moves:
        moves_by_workload.setdefault(move.workload, []).append(move)
        reasons.setdefault(move.workload, move.reason)
    for pod, reason, refusal in plan.blocked_pods:
        workload = scheduler_cache.view.get_workload_id(pod)
        refusals_by_workload.setdefault(workload, []).append(
            Refusal(refusal.code, f"{reason}: {refusal.reason}", pod.name)
        )
        reasons.setdefault(workload, reason)
    violations = []
    for workload, reason in reasons.items():
        own_moves, refusals = moves_by_workload.get(workload, ()), refusals_by_workload.get(workload, ())
        violations.append(
            build_violation(strategy, workload, reason, len(own_moves) + len(refusals), own_moves, refusals)
        )
    return violations
