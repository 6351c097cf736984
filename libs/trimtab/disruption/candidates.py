"""Builds the possible actions for a workload, in order of priority. The gate decides whether one may start now."""

import math
from collections.abc import Collection
from typing import NamedTuple

from trimtab.api.annotations import DELETION_COST
from trimtab.api.objects import RESOURCES, Pod, WorkloadId
from trimtab.api.records import ActionPurpose, ActionVerb, ContainerResources, Proposal
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.protections import apply_protections, is_oom_loop_fix
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.cluster.exemption import check_exemption
from trimtab.cluster.pod_resources import get_containers_by_name, get_running_spec
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.surge import check_surge
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.background_evictions import is_evicted_in_background
from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
from trimtab.descheduling.registry import build_strategies, check_move_without_surge
from trimtab.descheduling.strategies.topology_spread.deletion_cost import is_deletion_cost_managed
from trimtab.descheduling.strategy import MoveRank, NodeRequest, PlannedMove, PlanningContext, PlanningProblem
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.scheduling.placement_predictor import InFlightReplacement, PlacementPredictor
from trimtab.scheduling.simulation import PredictedPlacement
from trimtab.scheduling.surge_placement import SurgeSimulation, simulate_surge
from trimtab.settings import Settings

_NO_POLICY_REFUSAL = Refusal(RefusalCode.NO_POLICY, "pods move only under --policy or --rebalance")


class Candidate(NamedTuple):
    """One possible action on `pod`."""

    pod: Pod
    purposes: tuple[ActionPurpose, ...]
    reason: str
    resize: PlannedResize | None = None
    placement: PredictedPlacement | None = None  # Set only for a planned move.
    deletion_cost: int | None = None
    refusal: Refusal | None = None  # Why the proposed action is refused regardless of timing.
    fixes_oom_loop: bool = False
    is_pod_failing: bool = False  # It is moved for its state, which its replacement may reach too.
    rank: MoveRank = MoveRank.OPTIMAL  # Also for a move whose delay would cost availability or delay a resize.
    strategy: str = ""  # That planned the move.
    is_surge: bool = False  # The replacement starts before the eviction.
    surge_refusal: Refusal | None = None  # Under `--surge`, why it does not.
    node_request: NodeRequest | None = None  # Set in place of `placement` for a move that needs a new node.

    @classmethod
    def from_proposal(cls, pod: Pod, proposal: Proposal) -> "Candidate":
        return cls(pod, (proposal.purpose,), proposal.reason, deletion_cost=proposal.deletion_cost)

    @property
    def verb(self) -> ActionVerb:
        if "deletion-cost" in self.purposes:
            return "annotate"
        if "cleanup" in self.purposes:
            return "remove"
        return "resize" if "move" not in self.purposes and self.resize and self.resize.is_in_place else "evict"

    @property
    def is_disruptive(self) -> bool:
        """A pod in an OOM loop loses no availability by a restart. An eviction counts: its replacement may fail."""
        return self.verb == "evict" or bool(self.resize and self.resize.restarts_container and not self.fixes_oom_loop)

    @property
    def bypasses_circuit_breaker(self) -> bool:
        """Whether it fixes an OOM loop, or neither disrupts the pod nor lowers a request or a limit."""
        if self.fixes_oom_loop:
            return True
        return not self.is_disruptive and not (self.resize and _is_downsize(self.pod, self.resize.sizes))

    @property
    def is_urgent(self) -> bool:
        return bool(self.resize and self.resize.is_urgent)

    @property
    def needs_larger_node(self) -> bool:
        return bool(self.resize and self.resize.needs_larger_node)

    @property
    def fixes_unready_pod(self) -> bool:
        return bool(self.resize and self.resize.fixes_unready_pod and not self.pod.ready)


class CandidateDraft(NamedTuple):
    """The candidates of one workload, before its moves are planned."""

    resizes: list[Candidate]  # In order of priority.
    proposed_move: Candidate | None  # It has a refusal if moves may not be planned at all.
    problems: list[PlanningProblem]  # One per strategy; empty unless a plan is needed.
    deletion_costs: list[Candidate]
    removals: list[Candidate]

    def list_evictable_pods(self) -> list[Pod]:
        """Return the pods, of any workload, that a planned move may evict."""
        return [pod for problem in self.problems for pod in problem.evictable_pods]


class RankedCandidates(NamedTuple):
    candidates: list[Candidate]
    follow_up: PlannedMove | None  # The move of another workload that the proposed move has to wait for.

    def build_follow_up_proposal(self, proposals: Collection[Proposal]) -> Proposal | None:
        """Return a proposal for `follow_up`, which expires with the last of this workload's `proposals`.

        The topology service proposes one move for workloads that are planned together. It does not know which pods are
        blocked or which replacements are in flight, so it may have proposed the move for a different workload.
        """
        if self.follow_up is None:
            return None
        return self.follow_up.build_proposal(max(proposal.expires_s for proposal in proposals))


class CandidateBuilder:
    """Recomputes each action from the view. A proposal only names a pod, so a stale or forged one has no effect."""

    def __init__(
        self, view: ClusterView, settings: Settings, history: ActionHistory, acks: AdmissionAcks, sizer: PodSizer
    ) -> None:
        self._view, self._settings, self._history, self._acks, self._sizer = view, settings, history, acks, sizer
        self.policy = resolve_descheduler_policy(settings)
        self._predictor = PlacementPredictor(view, sizer.mutate_pod, settings)
        self.strategies = build_strategies(self._predictor, self.policy, settings)
        self.cache = self._predictor.cache

    def list_proposed_candidates(
        self, workload: WorkloadId, proposals: Collection[Proposal], now_s: float
    ) -> list[Candidate]:
        """Convert the unexpired `proposals` whose pod is active. Pods match by UID, as a StatefulSet reuses names."""
        pods_by_uid = {
            pod.uid: pod for pod in self._view.list_workload_pods(workload) if pod.is_active and not pod.is_released
        }
        return [
            Candidate.from_proposal(pods_by_uid[proposal.pod_uid], proposal)
            for proposal in proposals
            if proposal.pod_uid in pods_by_uid and proposal.expires_s > now_s and proposal.purpose != "cleanup"
        ] + self._list_proposed_removals(workload, proposals, now_s)

    def _list_proposed_removals(
        self, workload: WorkloadId, proposals: Collection[Proposal], now_s: float
    ) -> list[Candidate]:
        pods = self._view.get_namespace(workload.namespace).pods
        return [
            Candidate.from_proposal(pod, proposal)
            for proposal in proposals
            if proposal.purpose == "cleanup" and proposal.expires_s > now_s
            if (pod := pods.get(proposal.pod)) and pod.uid == proposal.pod_uid
        ]

    def build_draft(
        self, workload: WorkloadId, proposed_candidates: list[Candidate], move_refusal: Refusal | None, now_s: float
    ) -> CandidateDraft:
        """Recompute the resizes and deletion costs in `proposed_candidates`, and find the pods that a move may evict.

        With `move_refusal`, no move is planned, and a proposed move carries that refusal.
        """
        resizes = [
            resize
            for candidate in proposed_candidates
            if "resize" in candidate.purposes and (resize := self._build_resize_candidate(candidate, now_s))
        ]
        resizes.sort(
            key=lambda resize: (not resize.fixes_unready_pod, not resize.is_urgent, resize.pod.ready, resize.pod.name)
        )
        proposed_move = next((candidate for candidate in proposed_candidates if "move" in candidate.purposes), None)
        # Without a proposal, a move is planned only if it could share an eviction with a resize.
        needs_plan = proposed_move or any(resize.resize and resize.verb == "evict" for resize in resizes)
        problems = []
        if move_refusal or self.policy is None:
            proposed_move = proposed_move and proposed_move._replace(refusal=move_refusal or _NO_POLICY_REFUSAL)
        elif needs_plan and not self._history.is_awaiting_placement(workload):
            problems = [strategy.build_problem(workload, now_s) for strategy in self.strategies]
        deletion_costs = list(filter(self._is_deletion_cost_outdated, proposed_candidates))
        removals = [
            removal
            for candidate in proposed_candidates
            if candidate.verb == "remove" and (removal := self._build_removal_candidate(candidate, now_s))
        ]
        return CandidateDraft(resizes, proposed_move, problems, deletion_costs, removals)

    def rank_candidates(
        self, draft: CandidateDraft, blocked_pod_uids: Collection[str], now_s: float
    ) -> RankedCandidates:
        """Plan the moves of `draft`, preferring pods outside `blocked_pod_uids`, and order all its candidates.

        Resizes that fix an OOM kill or an unready pod come first. Moves precede the other resizes, so that a pod that
        needs both is evicted once.
        """
        resizes, proposed_move = draft.resizes, draft.proposed_move
        moves = [proposed_move] if proposed_move and proposed_move.refusal else []
        follow_up = None
        if draft.problems:
            context = self._build_planning_context(draft, blocked_pod_uids, now_s)
            for problem in draft.problems:
                plan = problem.compute_plan(context)
                if plan.move and (proposed_move or plan.move.pod.uid in context.resize_pod_uids):
                    moves.append(self._build_move_candidate(plan.move, now_s))
                elif plan.refusal and proposed_move:
                    moves.append(proposed_move._replace(refusal=plan.refusal))
                    follow_up = follow_up or plan.follow_up
            # The refusal of one strategy says nothing about the move of another.
            moves = [move for move in moves if not move.refusal] or moves
            if proposed_move and self._settings.request_nodes and not follow_up and all(move.refusal for move in moves):
                moves = self._list_node_requests(self._view.get_workload_id(proposed_move.pod), context, now_s) or moves
        urgent_count = sum(resize.fixes_unready_pod or resize.is_urgent for resize in resizes)
        return RankedCandidates(
            [*resizes[:urgent_count], *moves, *resizes[urgent_count:], *draft.deletion_costs, *draft.removals],
            follow_up,
        )

    def predict_placement(self, pod: Pod, now_s: float) -> PredictedPlacement | Refusal:
        """Predict the placement of the replacement of `pod`, which is evicted for a resize."""
        return self._predictor.predict_placement(
            pod,
            can_steer=self._acks.has_live_replica(now_s),
            in_flight_replacements=self.list_in_flight_replacements(),
            includes_default_constraints=self.policy is not None and self.policy.includes_default_constraints,
        )

    def is_new_node_required(self, pod: Pod) -> bool:
        return self._predictor.is_new_node_required(pod, self.list_in_flight_replacements())

    def simulate_surge(self, pod: Pod) -> SurgeSimulation | Refusal:
        return simulate_surge(self._predictor, pod, self.list_in_flight_replacements())

    def can_steer(self, now_s: float) -> bool:
        return self._acks.has_live_replica(now_s)

    def select_procedure(self, candidate: Candidate) -> Candidate:
        """Return `candidate` as a surge, if it is an eviction that may be one."""
        if not self._settings.is_surge_enabled or candidate.verb != "evict":
            return candidate
        surge_refusal = check_surge(self._view, candidate.pod)
        if is_evicted_in_background(self._settings, candidate.pod):
            surge_refusal = Refusal(RefusalCode.NO_SURGE, "another controller completes its eviction")
        return candidate._replace(is_surge=surge_refusal is None, surge_refusal=surge_refusal)

    def check_without_surge(self, candidate: Candidate, now_s: float) -> Refusal | None:
        """Return the refusal that planning would have given for `candidate` without `--surge`."""
        if "move" not in candidate.purposes:
            return candidate.resize.refusal_without_surge if candidate.resize else None
        if candidate.node_request:
            return candidate.surge_refusal
        return check_move_without_surge(
            self._view, self._settings, self.policy, candidate.strategy, candidate.pod, now_s
        )

    def predict_replacement(self, pod: Pod, *, needs_larger_node: bool = False) -> Pod | Refusal:
        if needs_larger_node and isinstance(replacement := build_replacement(self._view, pod), Pod):
            return self._sizer.mutate_pod(replacement, pod, needs_larger_node=True)
        return self._predictor.predict_replacement(pod)

    def _evaluate_resize(self, pod: Pod, now_s: float) -> PlannedResize | Refusal | None:
        rejected_sizes = self._history.rejections.get_rejected_sizes(pod.uid, now_s)
        decision = self._sizer.evaluate_resize(pod, now_s, rejected_sizes=rejected_sizes)
        return apply_protections(self._view, pod, decision, now_s)

    def _build_resize_candidate(self, proposed_candidate: Candidate, now_s: float) -> Candidate | None:
        pod = proposed_candidate.pod
        decision = self._evaluate_resize(pod, now_s)
        if isinstance(decision, Refusal):
            return proposed_candidate._replace(refusal=decision)
        if decision is None or self._history.is_simulated(pod.uid, decision.sizes):
            return None
        return proposed_candidate._replace(
            reason=decision.reason, resize=decision, fixes_oom_loop=is_oom_loop_fix(self._view, pod, decision)
        )

    def _build_removal_candidate(self, proposed_candidate: Candidate, now_s: float) -> Candidate | None:
        pod = proposed_candidate.pod
        removals = (strategy.plan_removal(pod, now_s) for strategy in self.strategies)
        if self._history.is_simulated(pod.uid, ()) or (removal := next(filter(None, removals), None)) is None:
            return None
        return proposed_candidate._replace(reason=removal.reason, strategy=removal.strategy)

    def _build_move_candidate(self, move: PlannedMove, now_s: float) -> Candidate:
        candidate = Candidate(
            move.pod,
            ("move",),
            move.reason,
            placement=move.placement,
            strategy=move.strategy,
            is_pod_failing=move.is_pod_failing,
            rank=MoveRank.OPTIMAL if move.is_pod_failing else move.rank,
        )
        return self._add_resize(candidate, now_s)

    def _list_node_requests(self, workload: WorkloadId, context: PlanningContext, now_s: float) -> list[Candidate]:
        return [
            self._add_resize(
                Candidate(request.pod, ("move",), request.reason, strategy=strategy.name, node_request=request), now_s
            )
            for strategy in self.strategies
            if (request := strategy.plan_node_request(workload, context, now_s))
            and not self._history.is_simulated(request.pod.uid)
        ]

    def _add_resize(self, move: Candidate, now_s: float) -> Candidate:
        resize = self._evaluate_resize(move.pod, now_s)
        if isinstance(resize, PlannedResize) and not resize.needs_larger_node:  # A move targets an existing node size.
            reason = f"{move.reason}; {resize.reason}"
            return move._replace(purposes=("move", "resize"), reason=reason, resize=resize, rank=MoveRank.OPTIMAL)
        return move

    def _build_planning_context(
        self, draft: CandidateDraft, blocked_pod_uids: Collection[str], now_s: float
    ) -> PlanningContext:
        return PlanningContext(
            can_steer=self._acks.has_live_replica(now_s),
            in_flight_replacements=self.list_in_flight_replacements(),
            blocked_pod_uids=blocked_pod_uids,
            resize_pod_uids={candidate.pod.uid for candidate in draft.resizes if candidate.resize},
            simulated_pod_uids={pod.uid for pod in draft.list_evictable_pods() if self._history.is_simulated(pod.uid)},
        )

    def _is_deletion_cost_outdated(self, candidate: Candidate) -> bool:
        pod, deletion_cost = candidate.pod, candidate.deletion_cost
        if not self._settings.deletion_cost or candidate.verb != "annotate" or deletion_cost is None:
            return False
        if pod.annotations.get(DELETION_COST) == str(deletion_cost) or self._history.is_simulated(pod.uid, ()):
            return False
        return is_deletion_cost_managed(pod) and not check_exemption(self._view, pod)

    def list_in_flight_replacements(self) -> list[InFlightReplacement]:
        """Return the replacements of open evictions that the view does not show yet."""
        replacements = []
        for action, _ in self._history.open_actions.values():
            if action.verb == "evict" and not action.replacement and not action.awaits_node:
                pods = self._view.list_workload_pods(action.workload)
                # Once the victim is deleted, any other pod of the workload predicts the same replacement.
                source_pods = [pod for pod in pods if pod.uid == action.pod_uid] or pods
                if source_pods and isinstance(replacement := self.predict_replacement(source_pods[0]), Pod):
                    replacements.append(InFlightReplacement(action.pod_uid, replacement, action.reserved_nodes))
        return replacements


def _is_downsize(pod: Pod, sizes: tuple[ContainerResources, ...]) -> bool:
    """Return whether `sizes` lower any request or limit with which `pod` runs."""
    containers = get_containers_by_name(get_running_spec(pod))
    return any(
        (size.requests.get_amount(resource) or 0) < (containers[size.container].requests.get_amount(resource) or 0)
        or (size.limits.get_amount(resource) or math.inf)
        < (containers[size.container].limits.get_amount(resource) or math.inf)
        for size in sizes
        for resource in RESOURCES
    )
