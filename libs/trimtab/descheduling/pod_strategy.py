"""The base of the strategies whose violations belong to single pods. A subclass finds the pods and the better nodes."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from trimtab.api.objects import Pod, PodSpec, WorkloadId
from trimtab.api.records import Action, Violation
from trimtab.api.refusals import Refusal
from trimtab.cluster.pod_resources import get_qos_class
from trimtab.descheduling.default_evictor import PREFER_NO_EVICTION_ANNOTATION
from trimtab.descheduling.policy import DeschedulerPolicy, DeschedulerProfile
from trimtab.descheduling.relocation import Relocation
from trimtab.descheduling.shortlisted_problem import ShortlistedProblem
from trimtab.descheduling.strategy import (
    MAX_FULLY_PLANNED_PODS,
    MAX_LISTED_MOVES,
    EvictionPlan,
    PlannedMove,
    PlannedRemoval,
    PlanningContext,
    PlanningProblem,
    Strategy,
    ViolationReport,
    build_violation,
    build_waiting_refusal,
)
from trimtab.descheduling.workload_stability import check_workload_stability
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.node_table import NodeMask
from trimtab.scheduling.placement_predictor import describe_misprediction
from trimtab.scheduling.plugins.node_affinity import match_node_affinity
from trimtab.scheduling.plugins.taint_toleration import match_tolerations

_COST_PER_SIMULATION = 20  # Of one eviction, in the units of `ViolationReport.search_cost`.
_QOS_RANKS = {"BestEffort": 0, "Burstable": 1, "Guaranteed": 2}
_SHORTLIST_LENGTH = 8


class PodViolation(NamedTuple):
    """`pod` violates the strategy under each of `profiles`."""

    pod: Pod
    profiles: Sequence[DeschedulerProfile]
    reason: str  # It must not change with time alone, or the record would be published again and again.
    is_hard: bool = False
    refusal: Refusal | None = None  # Why the strategy itself does not evict the pod.
    rank: float = 0.0  # Of the pods that can be evicted now, the lowest goes first.
    is_pod_failing: bool = False
    # The violation lasts while at least `min_conflict_count` of these pods remain.
    conflict_uids: Collection[str] = ()
    min_conflict_count: int = 0
    precedence: tuple[int, ...] = ()  # The lowest goes first even if it must wait, since that saves evictions.


class PodStrategy(Strategy):
    removes_terminal_pods: ClassVar[bool] = False

    @abstractmethod
    def find_violations(self, workload: WorkloadId, now_s: float) -> Iterable[PodViolation]:
        """Return the violations of the pods of `workload`, and of the workloads that must be planned with it."""

    def select_nodes(self, violation: PodViolation, eviction: EvictionSimulation) -> NodeMask:
        """Return the nodes on which a replacement, if it is feasible there, reduces `violation`."""
        node_table = self._cache.node_table
        nodes = node_table.all_nodes.copy()
        nodes[node_table.index_by_name[violation.pod.node]] = not self.changes_placement
        return nodes

    def compute_expiry_s(self, workload: WorkloadId, now_s: float) -> float:
        """Return the next time at which a pod of `workload` starts to violate the strategy with no change to it."""
        return math.inf

    def build_problem(self, workload: WorkloadId, now_s: float) -> PlanningProblem:
        violations = list(self.find_violations(workload, now_s))
        problem = PodProblem(self, workload, violations, now_s)
        # A dry run changes nothing, so it proceeds through the whole sequence of moves.
        is_large = len(violations) > MAX_FULLY_PLANNED_PODS and not self._settings.dry_run
        if is_large and (shortlist := self._select_shortlist(workload, violations, now_s)):
            return ShortlistedProblem(workload, PodProblem(self, workload, shortlist, now_s), problem)
        return problem

    def _select_shortlist(
        self, workload: WorkloadId, violations: list[PodViolation], now_s: float
    ) -> list[PodViolation]:
        """Return the first allowed `violations` and those in conflict with them, if all are live pods of `workload`."""
        if any(item.pod.is_terminal or self._view.get_workload_id(item.pod) != workload for item in violations):
            return []

        def is_allowed(violation: PodViolation) -> bool:
            return not isinstance(self.check_violation(violation, now_s), Refusal)

        violations = sorted(violations, key=partial(_get_sort_key, PlanningContext(can_steer=False)))
        first_violations = list(islice(filter(is_allowed, violations), _SHORTLIST_LENGTH))
        uids = {uid for violation in first_violations for uid in (violation.pod.uid, *violation.conflict_uids)}
        return [violation for violation in violations if violation.pod.uid in uids and is_allowed(violation)]

    @classmethod
    def verify_outcome(cls, cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
        failure = super().verify_outcome(cache, action, replacement) if cls.changes_placement else None
        return failure or (describe_misprediction(cache, action, replacement) if action.steering_hint else None)

    def check_violation(self, violation: PodViolation, now_s: float) -> list[DeschedulerProfile] | Refusal:
        """Return those profiles of `violation` that allow the eviction of its pod, or why none does."""
        policy, pod = self.policy, violation.pod
        if len(violation.profiles) < len(policy.profiles):
            policy = replace(policy, profiles=tuple(violation.profiles))
        return violation.refusal or self.find_allowing_profiles(pod, now_s, policy)

    def find_stranded_pod(
        self, workload: WorkloadId, node: str, context: PlanningContext, now_s: float
    ) -> PodViolation | None:
        """Return a hard violation of `workload` that has no move now, and would have one to `node` if it were empty."""
        checked_keys = set()
        for violation in self.find_violations(workload, now_s):
            pod = violation.pod
            if not violation.is_hard or pod.node == node or (key := (pod.owner, pod.spec)) in checked_keys:
                continue
            if isinstance(profiles := self.check_violation(violation, now_s), Refusal):
                continue
            checked_keys.add(key)
            relocation = self.build_relocation(context, [pod], {pod.uid: profiles})
            move_pod = partial(relocation.move_pod, pod, partial(self.select_nodes, violation), self.name, "")
            if isinstance(move_pod(), Refusal):
                relocation.remove_workload_pods(node)
                if isinstance(move := move_pod(), PlannedMove) and node in move.placement.node_names:
                    return violation
        return None

    def build_relocation(
        self, context: PlanningContext, pods: Sequence[Pod], profiles_by_uid: Mapping[str, Sequence[DeschedulerProfile]]
    ) -> Relocation:
        return Relocation(
            self._predictor,
            self.policy,
            context,
            pods,
            profiles_by_uid,
            protects_default_constraints=self._protects_default_constraints,
        )

    @property
    def policy(self) -> DeschedulerPolicy:
        assert self._policy is not None, f"{self.name} runs only under a policy"
        return self._policy

    def list_selecting_profiles(self, pod: Pod) -> list[DeschedulerProfile]:
        """Return the profiles whose plugin arguments select `pod`, if it is bound to a node and not being deleted."""
        if pod.terminating or (pod.is_terminal and not self.removes_terminal_pods) or pod.node not in self._view.nodes:
            return []
        if self.changes_placement and pod.owner and pod.owner.is_node_bound:
            return []
        return [profile for profile in self.policy.profiles if profile.is_pod_selected(pod)]

    def compute_eligible_nodes(self, spec: PodSpec) -> NodeMask:
        """Return the policy's Ready nodes that a pod with `spec` could use if they were empty."""
        table = self._cache.node_table
        policy_nodes = table.ready_nodes & ~table.cordoned_nodes & table.match_selector(self.policy.node_selector)
        return policy_nodes & match_tolerations(table, spec) & match_node_affinity(table, spec)


class PodProblem:
    """Implements `PlanningProblem`: evicts the violating pods one by one, and skips those that a move has resolved."""

    def __init__(
        self, strategy: PodStrategy, workload: WorkloadId, violations: list[PodViolation], now_s: float
    ) -> None:
        self._strategy, self._view, self._workload, self._now_s = strategy, strategy.view, workload, now_s
        self._violations, self._simulation_count = violations, 0

    @property
    def evictable_pods(self) -> Sequence[Pod]:
        return [item.pod for item in self._list_allowed_violations(is_terminal=False)] if self._violations else ()

    def list_violations(self) -> Sequence[Violation]:
        violations = self._violations and self._violations_by_workload.get(self._workload)
        return (self._build_record(self._workload, violations),) if violations else ()

    def compute_moves(self, context: PlanningContext) -> Sequence[PlannedMove]:
        return list(self._iter_moves(context, {}))

    def compute_plan(self, context: PlanningContext) -> EvictionPlan:
        refusals: dict[str, Refusal] = {}
        moves = self._iter_moves(context, refusals)
        move = next((move for move in moves if move.pod.uid not in context.simulated_pod_uids), None)
        if move is None:
            return EvictionPlan(refusal=next(self._iter_refusals(self._workload, refusals), None))
        if move.workload != self._workload:
            return EvictionPlan(refusal=build_waiting_refusal(move), follow_up=move)
        return EvictionPlan(move)

    def compute_reports(self, context: PlanningContext) -> Mapping[WorkloadId, ViolationReport]:
        expires_s = self._strategy.compute_expiry_s(self._workload, self._now_s)
        if not self._violations:
            return {self._workload: ViolationReport(expires_s=expires_s)} if expires_s < math.inf else {}
        refusals_by_uid: dict[str, Refusal] = {}
        all_moves = list(islice(self._iter_moves(context, refusals_by_uid), MAX_LISTED_MOVES))
        removals = tuple(
            PlannedRemoval(self._workload, violation.pod, violation.reason, self._strategy.name)
            for violation in self._list_allowed_violations(is_terminal=True)
        )
        reports, workload_count = {}, len(self._violations_by_workload)
        for workload, violations in self._violations_by_workload.items():
            moves = tuple(move for move in all_moves if move.workload == workload)
            refusals = tuple(self._iter_refusals(workload, refusals_by_uid))
            is_waiting = bool(all_moves) and all_moves[0].workload != workload
            if is_waiting and not moves and not refusals:
                refusals = (build_waiting_refusal(all_moves[0]),)
            reports[workload] = ViolationReport(
                (self._build_record(workload, violations, (*moves, *removals), refusals),),
                () if is_waiting else moves,
                refusals,
                search_cost=len(violations) + _COST_PER_SIMULATION * self._simulation_count // workload_count,
                depends_on_capacity=True,
                removals=removals,
                expires_s=expires_s,
            )
        return reports

    @cached_property
    def _violations_by_workload(self) -> dict[WorkloadId, list[PodViolation]]:
        violations_by_workload: dict[WorkloadId, list[PodViolation]] = {}
        for violation in sorted(self._violations, key=lambda violation: (violation.rank, violation.pod.name)):
            violations_by_workload.setdefault(self._view.get_workload_id(violation.pod), []).append(violation)
        return violations_by_workload

    @cached_property
    def _decisions(self) -> dict[str, list[DeschedulerProfile] | Refusal]:
        """By pod UID: the profiles that allow its eviction, or why it is not evicted."""
        decisions = {}
        for workload, violations in self._violations_by_workload.items():
            instability = check_workload_stability(self._view, workload)
            for violation in violations:
                decision = self._strategy.check_violation(violation, self._now_s)
                is_delayed = isinstance(decision, list) and not violation.pod.is_terminal
                decisions[violation.pod.uid] = instability if instability and is_delayed else decision
        return decisions

    def _list_allowed_violations(self, *, is_terminal: bool) -> list[PodViolation]:
        return [
            violation
            for violations in self._violations_by_workload.values()
            for violation in violations
            if violation.pod.is_terminal == is_terminal and isinstance(self._decisions[violation.pod.uid], list)
        ]

    def _iter_moves(self, context: PlanningContext, refusals: dict[str, Refusal]) -> Iterator[PlannedMove]:
        """Yield the moves in order. After the last, `refusals` has each pod that still violates, by UID."""
        if not self._violations:
            return
        strategy, decisions = self._strategy, self._decisions
        refusals.update((uid, decision) for uid, decision in decisions.items() if isinstance(decision, Refusal))
        evicted_uids = {replacement.victim_uid for replacement in context.in_flight_replacements}

        def is_resolved(violation: PodViolation) -> bool:
            conflict_count = sum(uid not in evicted_uids for uid in violation.conflict_uids)
            return violation.pod.uid in evicted_uids or conflict_count < violation.min_conflict_count

        if violations := sorted(self._list_allowed_violations(is_terminal=False), key=partial(_get_sort_key, context)):
            profiles_by_uid = {uid: decision for uid, decision in decisions.items() if isinstance(decision, list)}
            relocation = strategy.build_relocation(context, [item.pod for item in violations], profiles_by_uid)
            refusals_by_class: dict[object, Refusal] = {}  # Since the last move.
            for violation in (violation for violation in violations if not is_resolved(violation)):
                pod, victim = violation.pod, relocation.victims.get(violation.pod.uid)
                class_key = (victim.equivalence_class, pod.node, pod.spec) if victim else pod.uid
                self._simulation_count += class_key not in refusals_by_class
                result = refusals_by_class.get(class_key) or relocation.move_pod(
                    pod, partial(strategy.select_nodes, violation), strategy.name, violation.reason
                )
                if isinstance(result, Refusal):
                    refusals_by_class[class_key] = refusals[pod.uid] = replace(result, pod=pod.name)
                else:
                    evicted_uids.add(pod.uid)
                    refusals_by_class.clear()
                    yield result._replace(is_pod_failing=violation.is_pod_failing)
        for violation in filter(is_resolved, self._violations):
            refusals.pop(violation.pod.uid, None)

    def _iter_refusals(self, workload: WorkloadId, refusals_by_uid: Mapping[str, Refusal]) -> Iterator[Refusal]:
        violations = self._violations_by_workload.get(workload, ())
        return iter(dict.fromkeys(filter(None, (refusals_by_uid.get(violation.pod.uid) for violation in violations))))

    def _build_record(
        self,
        workload: WorkloadId,
        violations: list[PodViolation],
        moves: Sequence[PlannedMove | PlannedRemoval] = (),
        refusals: Sequence[Refusal] = (),
    ) -> Violation:
        first, other_count = violations[0], len(violations) - 1
        subject = f"pod {first.pod.name}" + f" (and {other_count} more)" * (other_count > 0)
        is_hard = any(violation.is_hard for violation in violations)
        reason = f"{subject}: {first.reason}"
        return build_violation(self._strategy.name, workload, reason, len(violations), moves, refusals, is_hard=is_hard)


@lru_cache(maxsize=256)
def _get_qos_rank(spec: PodSpec) -> int:
    return _QOS_RANKS[get_qos_class(spec)]


def _get_sort_key(context: PlanningContext, violation: PodViolation) -> tuple[object, ...]:
    """Order by what saves an eviction or a wait, then as the descheduler does."""
    pod = violation.pod
    return (
        violation.precedence,
        pod.uid in context.blocked_pod_uids,
        pod.uid not in context.resize_pod_uids,
        violation.rank,
        pod.spec.priority,
        _get_qos_rank(pod.spec),
        PREFER_NO_EVICTION_ANNOTATION in pod.annotations,
        pod.ready,
        pod.namespace,
        pod.name,
    )
