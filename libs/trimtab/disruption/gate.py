"""The gate, which alone decides whether a running pod may be evicted, resized or annotated now."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import Action, ActionPurpose, Proposal
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.pdb import check_pdb
from trimtab.cluster.surge import append_surge_refusal
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.strategy import MoveRank
from trimtab.disruption.action_builder import build_prepared_action, build_refused_action
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.disruption.candidates import Candidate, CandidateBuilder, RankedCandidates
from trimtab.disruption.checks.admission import AdmissionCheck, check_admission_canary
from trimtab.disruption.checks.backoff import BackoffCheck
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.checks.canary import CanaryCheck
from trimtab.disruption.checks.circuit_breaker import CircuitBreaker, CircuitBreakerCheck
from trimtab.disruption.checks.maintenance_window import MaintenanceWindowCheck
from trimtab.disruption.checks.max_surge import MaxSurgeCheck
from trimtab.disruption.checks.max_unavailable import MaxUnavailableCheck, compute_max_unavailable
from trimtab.disruption.checks.min_replicas import MinReplicasCheck
from trimtab.disruption.checks.ordered_ready import OrderedReadyCheck
from trimtab.disruption.checks.pause import PauseCheck
from trimtab.disruption.checks.pdb import PdbCheck
from trimtab.disruption.checks.pending_recommendation import PendingRecommendationCheck
from trimtab.disruption.checks.placement import PlacementCheck
from trimtab.disruption.checks.policy_limits import PolicyLimitsCheck
from trimtab.disruption.checks.rate_limit import RateLimitCheck, check_rate_limit
from trimtab.disruption.checks.repeated_failure import RepeatedFailureCheck
from trimtab.disruption.checks.replacement_health import ReplacementHealthCheck
from trimtab.disruption.checks.replacement_size import ReplacementSizeCheck
from trimtab.disruption.checks.revert_backoff import RevertBackoffCheck
from trimtab.disruption.checks.rollout import RolloutCheck
from trimtab.disruption.checks.size_override import SizeOverrideCheck
from trimtab.disruption.checks.stabilization import StabilizationCheck
from trimtab.disruption.checks.stale_view import StaleViewCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.scheduling.placement_predictor import InFlightReplacement
from trimtab.scheduling.simulation import PredictedPlacement
from trimtab.settings import Settings

# A candidate gets the refusal of the first check that it fails.
GATE_CHECKS: tuple[GateCheck, ...] = (
    PauseCheck(),
    StaleViewCheck(),
    # Resizes and moves are planned at this point.
    CircuitBreakerCheck(),
    BackoffCheck(),
    MaintenanceWindowCheck(),
    RolloutCheck(),
    CanaryCheck(),
    PendingRecommendationCheck(),
    RevertBackoffCheck(),
    RepeatedFailureCheck(),
    PolicyLimitsCheck(),
    MinReplicasCheck(),
    StabilizationCheck(),
    PdbCheck(),
    MaxUnavailableCheck(),
    MaxSurgeCheck(),
    SizeOverrideCheck(),
    ReplacementHealthCheck(),
    RateLimitCheck(),
    OrderedReadyCheck(),
    # These need the predicted replacement, which is expensive to compute, so they come last.
    PlacementCheck(),
    ReplacementSizeCheck(),
    AdmissionCheck(),
)
_CHECKS_BEFORE_PLANNING = tuple(check for check in GATE_CHECKS if check.runs_before_planning)
_CHECKS_AFTER_PLANNING = tuple(check for check in GATE_CHECKS if not check.runs_before_planning)
_CODES_LIFTED_BY_SURGE = (RefusalCode.TOO_FEW_REPLICAS, RefusalCode.MAX_UNAVAILABLE, RefusalCode.PDB)
_LASTING_CHECKS = (BackoffCheck(), MaintenanceWindowCheck(), RevertBackoffCheck(), SizeOverrideCheck())
_MOVE_CHECKS = (
    CircuitBreakerCheck(),
    *_LASTING_CHECKS,
    PendingRecommendationCheck(),
    MinReplicasCheck(),
    PdbCheck(),
    MaxUnavailableCheck(),
    ReplacementHealthCheck(),
    OrderedReadyCheck(),
)
_PLACEMENT_CHECKS = (PlacementCheck(), ReplacementSizeCheck())


class RefusedAction(NamedTuple):
    action: Action  # In phase `refused`.
    refusal: Refusal


class GateDecision(NamedTuple):
    approved_action: Action | None  # In phase `prepared`.
    refused_actions: list[RefusedAction]  # The first for each code.
    is_urgent: bool = False  # Whether any candidate fixes an OOM kill.
    delegated_proposal: Proposal | None = None  # For another workload that is planned jointly and has the next move.
    refusals_by_purpose: Mapping[ActionPurpose, Refusal] = {}  # Of each purpose that is not approved.
    rank: MoveRank = MoveRank.OPTIMAL  # Of `approved_action`, or of the move that `max_rank` withheld.


class _RefusalCollector:
    """Keeps the first refusal of each code and of each purpose."""

    def __init__(self, context: GateContext) -> None:
        self._context = context
        self.by_code: dict[RefusalCode, RefusedAction] = {}
        self._by_purpose: dict[ActionPurpose, Refusal] = {}

    def add_refusal(self, candidate: Candidate, refusal: Refusal) -> None:
        if refusal.code not in self.by_code:
            self.by_code[refusal.code] = RefusedAction(build_refused_action(candidate, refusal, self._context), refusal)
        for purpose in candidate.purposes:
            self._by_purpose.setdefault(purpose, refusal)

    def build_decision(
        self, action: Action | None, *, is_urgent: bool, delegated_proposal: Proposal | None = None
    ) -> GateDecision:
        approved_purposes = action.purposes if action else ()
        refusals = {key: refusal for key, refusal in self._by_purpose.items() if key not in approved_purposes}
        return GateDecision(action, list(self.by_code.values()), is_urgent, delegated_proposal, refusals)


class Gate:
    def __init__(
        self, view: ClusterView, settings: Settings, history: ActionHistory, acks: AdmissionAcks, sizer: PodSizer
    ) -> None:
        self._view, self._settings, self._history, self._acks, self._sizer = view, settings, history, acks, sizer
        self._breaker = CircuitBreaker(view, settings, history)
        self._candidate_builder = CandidateBuilder(view, settings, history, acks, sizer)
        self.cache, self.strategies = self._candidate_builder.cache, self._candidate_builder.strategies

    def evaluate_workload(
        self,
        workload: WorkloadId,
        proposals: Collection[Proposal],
        now_s: float,
        max_rank: MoveRank = MoveRank.VIOLATING,
    ) -> GateDecision:
        """Approve the first candidate of `workload` that passes every check, and report the refusals before it.

        Nothing is approved if the rank of that candidate exceeds `max_rank`.
        """
        candidates = self._candidate_builder.list_proposed_candidates(workload, proposals, now_s)
        if not candidates:
            return GateDecision(None, [])
        context = self._build_context(workload, now_s)
        refusals = _RefusalCollector(context)

        for check in _CHECKS_BEFORE_PLANNING:
            if not (candidates := _filter_candidates(check, candidates, context, refusals)):
                return refusals.build_decision(None, is_urgent=any(proposal.is_urgent for proposal in proposals))

        ranking = self._plan_candidates(candidates, context)
        is_urgent = any(candidate.is_urgent for candidate in ranking.candidates)
        runner = _CheckRunner(_CHECKS_AFTER_PLANNING, context)
        for planned_candidate in ranking.candidates:
            if not planned_candidate.refusal and _is_deferred(planned_candidate, refusals.by_code, context):
                continue
            candidate, refusal = runner.evaluate_candidate(planned_candidate)
            if refusal is None:
                action = build_prepared_action(candidate, context) if candidate.rank <= max_rank else None
                return refusals.build_decision(action, is_urgent=is_urgent)._replace(rank=candidate.rank)
            refusals.add_refusal(candidate, refusal)
        follow_up = ranking.build_follow_up_proposal(proposals)
        return refusals.build_decision(None, is_urgent=is_urgent, delegated_proposal=follow_up)

    def check_surge_eviction(self, pod: Pod, now_s: float) -> Refusal | None:
        """Return why the released `pod`, whose replacement is available, must wait for its eviction."""
        budgets = self._view.get_namespace(pod.namespace).find_selecting_objects(PodDisruptionBudget, pod.labels)
        return (
            self._breaker.check_cluster(now_s)
            or check_pdb(pod, budgets)
            or check_rate_limit(self._settings, self._history, now_s, counts_releases=False)
        )

    def check_move(
        self, pod: Pod, strategy: str, now_s: float, placement: PredictedPlacement | None = None
    ) -> Refusal | None:
        """Return why the workload of `pod` allows no move now. Limits that only pace moves in the cluster pass."""
        checks = _MOVE_CHECKS if placement is None else (*_MOVE_CHECKS, *_PLACEMENT_CHECKS)
        return self._run_move_checks(
            checks, Candidate(pod, ("move",), "", placement=placement, strategy=strategy), now_s
        )

    def check_lasting_refusals(self, pod: Pod, now_s: float) -> Refusal | None:
        """Like `check_move`, but only for the causes that a replacement's startup does not end."""
        return self._run_move_checks(_LASTING_CHECKS, Candidate(pod, ("move",), ""), now_s)

    def list_in_flight_replacements(self) -> list[InFlightReplacement]:
        return self._candidate_builder.list_in_flight_replacements()

    def _run_move_checks(self, checks: Iterable[GateCheck], candidate: Candidate, now_s: float) -> Refusal | None:
        context = self._build_context(self._view.get_workload_id(candidate.pod), now_s)
        return _CheckRunner(checks, context).evaluate_candidate(candidate)[1]

    def is_queue_blocked(self, code: RefusalCode, now_s: float) -> bool:
        """Return whether the rate limit, the admission canary or the circuit breaker still refuses with `code`."""
        if code is RefusalCode.RATE_LIMIT:
            refusal = check_rate_limit(self._settings, self._history, now_s)
        elif code is RefusalCode.AWAITING_OUTCOME:
            refusal = check_admission_canary(self._history, now_s)
        else:
            refusal = self._breaker.check_health(now_s)
        return refusal is not None and refusal.code is code

    def get_grace_period_s(self, action: Action) -> int | None:
        """Return the policy's grace period if `action` is a move. `None` selects the pod's own."""
        policy = self._candidate_builder.policy
        return policy.grace_period_s if policy and "move" in action.purposes else None

    def _build_context(self, workload: WorkloadId, now_s: float) -> GateContext:
        return GateContext(
            view=self._view,
            settings=self._settings,
            history=self._history,
            acks=self._acks,
            sizer=self._sizer,
            candidate_builder=self._candidate_builder,
            breaker_refusal=self._breaker.check_health(now_s),
            workload=workload,
            now_s=now_s,
        )

    def _plan_candidates(self, proposed_candidates: list[Candidate], context: GateContext) -> RankedCandidates:
        # No move bypasses the circuit breaker, so none is planned while it is open.
        builder, move_refusal = self._candidate_builder, context.breaker_refusal
        draft = builder.build_draft(context.workload, proposed_candidates, move_refusal, context.now_s)
        blocked_pod_uids = _find_blocked_pod_uids(draft.list_evictable_pods(), context)
        return builder.rank_candidates(draft, blocked_pod_uids, context.now_s)


class _CheckRunner:
    """Runs `checks` in order, and evaluates each of them once per cache key."""

    def __init__(self, checks: Iterable[GateCheck], context: GateContext) -> None:
        self._context = context
        self._results: dict[GateCheck, dict[Hashable, Refusal | None]] = {check: {} for check in checks}

    def evaluate_candidate(self, candidate: Candidate) -> tuple[Candidate, Refusal | None]:
        """Return `candidate` with its procedure, and its refusal. If no surge is possible, the eviction comes first."""
        if candidate.refusal:
            return candidate, candidate.refusal
        candidate = self._context.candidate_builder.select_procedure(candidate)
        refusal = self._find_refusal(candidate)
        if candidate.is_surge and refusal and refusal.code is RefusalCode.NO_SURGE:
            candidate = candidate._replace(is_surge=False, surge_refusal=refusal)
            refusal = self._find_refusal(candidate)
        if refusal and refusal.code in _CODES_LIFTED_BY_SURGE:
            refusal = append_surge_refusal(refusal, candidate.surge_refusal)
        return candidate, refusal

    def _find_refusal(self, candidate: Candidate) -> Refusal | None:
        for check, results in self._results.items():
            if check.applies_to(candidate):
                key = candidate.is_surge, check.get_cache_key(candidate, self._context)
                if key not in results:
                    results[key] = check.check_candidate(candidate, self._context)
                if (refusal := results[key]) is not None:
                    return refusal
        return None


def _filter_candidates(
    check: GateCheck, candidates: list[Candidate], context: GateContext, refusals: _RefusalCollector
) -> list[Candidate]:
    """Return the `candidates` that pass `check`, and add the others to `refusals`."""
    passed_candidates = []
    for candidate in candidates:
        refusal = check.check_candidate(candidate, context) if check.applies_to(candidate) else None
        if refusal is None:
            passed_candidates.append(candidate)
        else:
            refusals.add_refusal(candidate, refusal)
    return passed_candidates


def _find_blocked_pod_uids(pods: Iterable[Pod], context: GateContext) -> set[str]:
    """Return the `pods`, of any workload, that a strategy should avoid: a check would refuse their move, or they
    have just replaced an evicted pod, or a moved one within the last hour.
    """
    runners: dict[WorkloadId, _CheckRunner] = {}
    blocked_uids, history = set(), context.history
    for pod in pods:
        if (workload := context.view.get_workload_id(pod)) not in runners:
            workload_context = dataclasses.replace(context, workload=workload)
            checks = (check for check in GATE_CHECKS if check.affects_victim_selection(workload_context))
            runners[workload] = _CheckRunner(checks, workload_context)
        _, refusal = runners[workload].evaluate_candidate(Candidate(pod, ("move",), ""))
        is_replacement = history.replacements.is_recent_replacement(pod.uid) or history.node_moves.is_replacement(
            pod.uid
        )
        if (refusal or is_replacement) and not history.is_simulated(pod.uid):
            blocked_uids.add(pod.uid)
    return blocked_uids


def _is_deferred(candidate: Candidate, refusal_codes: Collection[RefusalCode], context: GateContext) -> bool:
    """Return whether `candidate` must wait for another action of its workload, which is not reported as a refusal."""
    # An eviction for a resize could invalidate a move that is waiting for stabilization.
    if RefusalCode.STABILIZING in refusal_codes and candidate.is_disruptive:
        return True
    if not (open_actions := context.open_actions):
        return False
    if any(action.pod_uid == candidate.pod.uid for action in open_actions):
        return True
    if candidate.fixes_oom_loop and all(action.is_surge and action.replacement for action in open_actions):
        return False  # A surge may wait minutes for a node, and risks no pod.
    if candidate.is_disruptive:
        # One disruption at a time until its replacement is scheduled, so that a wrong prediction costs one pod.
        return context.history.is_awaiting_placement(context.workload)
    workload = context.view.get_workload(context.workload)
    limit = compute_max_unavailable((workload and workload.replicas) or 0, context.settings)
    return not candidate.is_urgent and sum(action.verb == candidate.verb for action in open_actions) >= limit
