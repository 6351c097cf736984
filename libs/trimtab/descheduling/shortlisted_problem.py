"""Plans the next moves of a large workload from a few of its violating pods."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Violation
from trimtab.descheduling.strategy import EvictionPlan, PlannedMove, PlanningContext, PlanningProblem, ViolationReport


class ShortlistedProblem:
    """Implements `PlanningProblem`. `shortlist` has those pods of `complete` that would move first, all of `workload`.

    `complete` is solved only if none of those can move for a reason that could differ for another pod.
    """

    def __init__(self, workload: WorkloadId, shortlist: PlanningProblem, complete: PlanningProblem) -> None:
        self._workload, self._shortlist, self._complete = workload, shortlist, complete

    @property
    def evictable_pods(self) -> Sequence[Pod]:
        """Empty only while the whole workload is unstable, since the policy allows each shortlisted pod."""
        return self._shortlist.evictable_pods

    def list_violations(self) -> Sequence[Violation]:
        return self._complete.list_violations()

    def compute_moves(self, context: PlanningContext) -> Sequence[PlannedMove]:
        return self._complete.compute_moves(context)

    def compute_plan(self, context: PlanningContext) -> EvictionPlan:
        plan = self._shortlist.compute_plan(context)
        return plan if plan.move or not self.evictable_pods else self._complete.compute_plan(context)

    def compute_reports(self, context: PlanningContext) -> Mapping[WorkloadId, ViolationReport]:
        report = self._shortlist.compute_reports(context)[self._workload]
        if self.evictable_pods and not report.moves:
            return self._complete.compute_reports(context)
        violations = tuple(
            replace(violation, moves=planned.moves, refusals=planned.refusals)
            for violation, planned in zip(self.list_violations(), report.violations, strict=True)
        )
        search_cost = report.search_cost + sum(violation.pod_count for violation in violations)
        return {self._workload: report._replace(violations=violations, search_cost=search_cost)}
