"""Solves the spread violations of one group of workloads: which pods to move, and why any violation remains."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import SPREAD_PLUGIN, Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.strategies.topology_spread.diagnosis import diagnose_violation
from trimtab.descheduling.strategies.topology_spread.report import SpreadSolution, build_report
from trimtab.descheduling.strategies.topology_spread.search import MoveSearch, SearchStep
from trimtab.descheduling.strategies.topology_spread.shortlist import (
    Shortlist,
    compute_horizon,
    get_victim_rank,
    select_shortlisted_pods,
)
from trimtab.descheduling.strategies.topology_spread.victims import (
    EvictionPermissions,
    build_spread_victims,
    filter_relocatable_victims,
)
from trimtab.descheduling.strategy import (
    MAX_FULLY_PLANNED_PODS,
    EvictionPlan,
    PlannedMove,
    PlanningContext,
    ViolationReport,
    build_waiting_refusal,
)
from trimtab.scheduling.placement_predictor import PlacementPredictor, check_unscheduled_pods
from trimtab.scheduling.spread_constraints import ConstraintSkew, ResolvedConstraint

_EMPTY_SOLUTION = SpreadSolution()


class SearchInput(NamedTuple):
    """The violations that the policy enforces, and the pods of the group."""

    violated_skews: list[ConstraintSkew]
    scheduled_pods: list[Pod]
    permissions: EvictionPermissions
    instability: Refusal | None  # A rollout, scaling or drain, until the end of which no pod is moved.
    is_dry_run: bool

    def refuse_all_violations(self, refusal: Refusal) -> dict[ResolvedConstraint, list[Refusal]]:
        return {skew.constraint: [refusal] for skew in self.violated_skews}


class SpreadProblem:
    """Implements `PlanningProblem`. `search_input` is `None` if `workload` has no violation that `policy` enforces."""

    def __init__(
        self,
        predictor: PlacementPredictor,
        policy: DeschedulerPolicy | None,
        workload: WorkloadId,
        group: dict[WorkloadId, list[ConstraintSkew]],
        search_input: SearchInput | None = None,
    ) -> None:
        self._predictor, self._policy, self._workload, self._search_input = predictor, policy, workload, search_input
        self.group = group
        self._last_solution: tuple[PlanningContext, SpreadSolution] | None = None

    @property
    def evictable_pods(self) -> Sequence[Pod]:
        return self._shortlist.pods if self._shortlist else self._all_evictable_pods

    @cached_property
    def _all_evictable_pods(self) -> list[Pod]:
        if (search_input := self._search_input) is None or search_input.instability:
            return []
        return list(filter(search_input.permissions.is_evictable, search_input.scheduled_pods))

    @cached_property
    def _shortlist(self) -> Shortlist | None:
        """The pods that the next moves are chosen from, if the group is too large to plan completely each time."""
        search_input = self._search_input
        if not search_input or search_input.instability or len(search_input.scheduled_pods) <= MAX_FULLY_PLANNED_PODS:
            return None
        pods, is_evictable = search_input.scheduled_pods, search_input.permissions.is_evictable
        skews = list(dict.fromkeys(skew for member_skews in self.group.values() for skew in member_skews))
        horizon = compute_horizon(pods, skews, search_input.violated_skews)
        if search_input.is_dry_run:  # Its evictions change nothing, so it proceeds through the whole sequence.
            return Shortlist(self._all_evictable_pods, horizon)
        return Shortlist(select_shortlisted_pods(self._predictor.cache, pods, skews, horizon, is_evictable), horizon)

    def list_violations(self) -> Sequence[Violation]:
        cache, workload = self._predictor.cache, self._workload
        return build_report(cache, self._policy, workload, self.group[workload], _EMPTY_SOLUTION).violations

    def compute_moves(self, context: PlanningContext) -> Sequence[PlannedMove]:
        return self.compute_solution(context).moves

    def compute_plan(self, context: PlanningContext) -> EvictionPlan:
        workload, solution = self._workload, self._compute_next_moves(context)
        if not solution.moves:
            report = build_report(self._predictor.cache, self._policy, workload, self.group[workload], solution)
            return EvictionPlan(refusal=report.refusals[0] if report.refusals else None)
        move = next((move for move in solution.moves if move.pod.uid not in context.simulated_pod_uids), None)
        if move and move.workload != workload:
            return EvictionPlan(refusal=build_waiting_refusal(move), follow_up=move)
        return EvictionPlan(move)

    def compute_reports(self, context: PlanningContext) -> dict[WorkloadId, ViolationReport]:
        solution = self._compute_next_moves(context)
        if len(self.group) > 1:
            solution = solution._replace(search_cost=solution.search_cost // len(self.group))
        return {
            member: build_report(self._predictor.cache, self._policy, member, skews, solution)
            for member, skews in self.group.items()
        }

    def compute_solution(self, context: PlanningContext) -> SpreadSolution:
        """Return the moves of the whole group, in order, and the refusals for each violation that remains."""
        if (search_input := self._search_input) is None:
            return _EMPTY_SOLUTION
        pods = search_input.scheduled_pods
        if search_input.instability:
            return SpreadSolution((), search_input.refuse_all_violations(search_input.instability), len(pods))
        if not self._all_evictable_pods:
            refusals = {
                skew.constraint: _list_refusals(skew.constraint, pods, search_input.permissions.refusals_by_pod)
                for skew in search_input.violated_skews
            }
            return SpreadSolution((), refusals, len(pods))
        if self._last_solution is None or self._last_solution[0] is not context:
            solution = self._solve_with_pods(search_input, self._all_evictable_pods, context)
            assert solution is not None, "a search without a horizon always has a result"
            self._last_solution = context, solution
        return self._last_solution[1]

    def _compute_next_moves(self, context: PlanningContext) -> SpreadSolution:
        """Like `compute_solution`, but for a large group possibly only the first moves, and then with no refusals."""
        if self._search_input and (shortlist := self._shortlist) and shortlist.pods:
            horizon = shortlist.horizon + len(context.simulated_pod_uids)
            if solution := self._solve_with_pods(self._search_input, shortlist.pods, context, horizon):
                return solution
        return self.compute_solution(context)

    def _solve_with_pods(
        self, search_input: SearchInput, pods: list[Pod], context: PlanningContext, horizon: int | None = None
    ) -> SpreadSolution | None:
        """Search for moves of `pods`. With `horizon`, return `None` if a complete search is needed."""
        blocked_uids, resize_uids = context.blocked_pod_uids, context.resize_pod_uids
        ranked_pods = sorted(
            pods, key=lambda pod: (pod.uid in blocked_uids, pod.uid not in resize_uids, get_victim_rank(pod))
        )
        solution = self._search_moves(search_input, ranked_pods, context, horizon)
        if solution and solution.moves and solution.moves[0].pod.uid in blocked_uids:
            # Other pods may go first, but only those that move anyway, so that a temporary block adds no eviction.
            planned_uids = {move.pod.uid for move in solution.moves}
            if unblocked_pods := [
                pod for pod in ranked_pods if pod.uid in planned_uids and pod.uid not in blocked_uids
            ]:
                unblocked_solution = self._search_moves(search_input, unblocked_pods, context, None)
                return unblocked_solution if unblocked_solution and unblocked_solution.moves else solution
        return solution

    def _search_moves(
        self, search_input: SearchInput, ranked_pods: list[Pod], context: PlanningContext, horizon: int | None
    ) -> SpreadSolution | None:
        predictor, policy, permissions = self._predictor, self._policy, search_input.permissions
        assert policy is not None, "search_input is built only under a policy"
        can_steer = context.can_steer and predictor.is_steerable(self._workload.namespace)
        simulation = predictor.build_simulation(context.in_flight_replacements)
        spreads = [simulation.get_or_add_spread(skew) for skew in search_input.violated_skews]
        victims, prediction_refusals = build_spread_victims(
            predictor, simulation, policy, ranked_pods, permissions.profiles_by_pod
        )
        if refusal := check_unscheduled_pods(simulation, simulation.spread_states.values()):
            return SpreadSolution(refusals=search_input.refuse_all_violations(refusal))
        relocatable_victims = filter_relocatable_victims(victims, spreads)
        search = MoveSearch(simulation, relocatable_victims, spreads, can_steer=can_steer)
        steps: list[SearchStep] | None = []
        if relocatable_victims:
            steps = search.find_moves() if horizon is None else search.find_next_moves(horizon)
        if steps is None:
            return None

        moved_names = {step.victim.pod.name for step in steps}
        unmoved_victims = [victim for victim in victims if victim.pod.name not in moved_names]
        refusals = {
            spread.constraint: _list_refusals(
                spread.constraint,
                search_input.scheduled_pods,
                permissions.refusals_by_pod | prediction_refusals,
                diagnose_violation(simulation, spread, unmoved_victims, can_steer=can_steer),
            )
            for spread in spreads
            if spread.excess and (horizon is None or not steps)
        }
        moves = tuple(
            PlannedMove(
                predictor.view.get_workload_id(victim.pod),
                victim.pod,
                victim.equivalence_class.incoming_pod.pod,
                placement,
                reason,
                SPREAD_PLUGIN,
            )
            for victim, placement, reason in steps
        )
        return SpreadSolution(moves, refusals, len(search_input.scheduled_pods) + search.spent_budget)


def _list_refusals(
    constraint: ResolvedConstraint,
    pods: list[Pod],
    refusals_by_pod: Mapping[str, Refusal],
    diagnosis: Refusal | None = None,
) -> list[Refusal]:
    """Return why `constraint` stays violated: `diagnosis`, then the refusal of each pod that it counts."""
    refusals = [
        refusals_by_pod[pod.name] for pod in pods if pod.name in refusals_by_pod and constraint.is_pod_counted(pod)
    ]
    refusals.sort(key=lambda refusal: refusal.pod)
    if diagnosis is not None and not (refusals and diagnosis.code == RefusalCode.NO_GAIN):
        return [diagnosis, *refusals]
    return refusals or [
        Refusal(RefusalCode.NO_GAIN, "the fullest domains have no pod that may be moved for this constraint")
    ]
