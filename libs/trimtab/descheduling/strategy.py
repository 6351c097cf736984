"""The interface of a descheduling strategy, which finds violations and plans the evictions that resolve them.

Planning has two steps, so that a strategy never calls back into its caller. `Strategy.build_problem` finds the pods
that may be evicted. The caller describes those pods in a `PlanningContext`, with which it solves the problem.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import ClassVar, NamedTuple, Protocol

from msgspec.structs import replace

from trimtab.api.objects import KubeObject, Pod, WorkloadId
from trimtab.api.records import SPREAD_PLUGIN, Action, PodMove, Proposal, Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pause import check_pause
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.surge import can_surge
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.background_evictions import check_eviction_in_progress, is_evicted_in_background
from trimtab.descheduling.default_evictor import find_allowing_profiles
from trimtab.descheduling.policy import DeschedulerPolicy, DeschedulerProfile
from trimtab.descheduling.workload_stability import has_replicated_owner
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.node_table import IntArray
from trimtab.scheduling.placement_predictor import DEFAULT_SETTINGS, InFlightReplacement, PlacementPredictor
from trimtab.scheduling.simulation import PredictedPlacement, SchedulingSimulation, Victim
from trimtab.settings import Settings

# These keep a record small however large its workload and the cluster are.
MAX_LISTED_MOVES = 50
MAX_LISTED_REFUSALS = 200
_MAX_LISTED_DOMAINS = 10  # Per topology key.
MAX_FULLY_PLANNED_PODS = 200  # Of more pods, the services plan only the next few moves.

PodCheck = Callable[[Pod], Refusal | None]


class PlanningContext(NamedTuple):
    """What a plan depends on beyond the cluster view. The UID sets need cover only the problem's `evictable_pods`."""

    can_steer: bool  # Whether an admission replica is live, and so can add a node preference to a replacement.
    in_flight_replacements: Sequence[InFlightReplacement] = ()
    blocked_pod_uids: Collection[str] = frozenset()  # Cannot be evicted right now, so other pods should go first.
    resize_pod_uids: Collection[str] = frozenset()  # Preferred as victims, since one eviction then serves both.
    simulated_pod_uids: Collection[str] = frozenset()  # Already evicted by a dry run, although still in the view.


class MoveRank(IntEnum):
    """How likely a replacement is to move again if other pods leave a better node. The lowest rank goes first."""

    OPTIMAL = 0
    EMPTY_NODE = 1  # It puts an empty node into use, which the moves of a higher rank may then use too.
    UNBALANCED = 2  # Only a node strategy rates another node higher.
    VIOLATING = 3  # The replacement still violates a per-pod strategy.


class PlannedMove(NamedTuple):
    """The eviction of `pod`, with the predicted placement of its replacement."""

    workload: WorkloadId
    pod: Pod
    replacement: Pod
    placement: PredictedPlacement
    reason: str
    strategy: str
    is_pod_failing: bool = False  # `pod` is evicted for its state, which its replacement may reach too.
    rank: MoveRank = MoveRank.OPTIMAL

    def build_record(self) -> PodMove:
        pod, domains = self.pod, self.placement.list_domains(_MAX_LISTED_DOMAINS)
        is_steered = self.placement.is_steered
        return PodMove(pod.namespace, pod.name, pod.uid, pod.node, domains, is_steered, self.reason, self.strategy)

    def build_proposal(self, expires_s: float = 0.0) -> Proposal:
        return Proposal(self.workload, self.pod.name, self.pod.uid, "move", self.reason, expires_s)


class NodeRequest(NamedTuple):
    """A move of `pod` to a node that does not exist yet. Its surged replacement requires one of `domains`."""

    pod: Pod
    domains: dict[str, tuple[str, ...]]  # By topology key.
    domain_pod_counts: dict[str, int]  # By topology key: the number of pods in each of `domains`.
    reason: str


class PlannedRemoval(NamedTuple):
    """The eviction of a `pod` that has ended, and so needs no replacement."""

    workload: WorkloadId
    pod: Pod
    reason: str
    strategy: str

    def build_record(self) -> PodMove:
        pod = self.pod
        return PodMove(
            pod.namespace, pod.name, pod.uid, pod.node, {}, False, self.reason, self.strategy, is_removal=True
        )

    def build_proposal(self) -> Proposal:
        return Proposal(self.workload, self.pod.name, self.pod.uid, "cleanup", self.reason, 0.0)


class EvictionPlan(NamedTuple):
    """The next step for one workload. The evictor plans again after each eviction."""

    move: PlannedMove | None = None
    refusal: Refusal | None = None  # Why there is no `move`, if the workload has a violation.
    follow_up: PlannedMove | None = None  # The move of another workload that must come first.


class ViolationReport(NamedTuple):
    """The violations of one workload, with the moves that would resolve them; of very many, only the first."""

    violations: tuple[Violation, ...] = ()
    moves: tuple[PlannedMove, ...] = ()  # Of its own pods, in order; empty while another workload has the next move.
    refusals: tuple[Refusal, ...] = ()
    search_cost: int = 0  # Its share of the pods and options evaluated: a deterministic proxy for CPU time.
    depends_on_capacity: bool = False  # Whether a change of free capacity on any node could change this report.
    removals: tuple[PlannedRemoval, ...] = ()
    expires_s: float = math.inf  # When a pod becomes old enough to add a violation.

    def merge_report(self, other: "ViolationReport") -> "ViolationReport":
        """Combine this report with that of another strategy for the same workload. The moves of `other` come last."""
        return ViolationReport(
            self.violations + other.violations,
            self.moves + other.moves,
            self.refusals + other.refusals,
            self.search_cost + other.search_cost,
            self.depends_on_capacity or other.depends_on_capacity,
            self.removals + other.removals,
            min(self.expires_s, other.expires_s),
        )


class PlanningProblem(Protocol):
    """One workload's violations of one strategy. It is valid until the cluster view changes."""

    @property
    def evictable_pods(self) -> Sequence[Pod]:
        """The pods, of any workload, among which the next move is chosen. Empty if no search is needed."""

    def list_violations(self) -> Sequence[Violation]:
        """Return the workload's violations without searching for moves."""

    def compute_moves(self, context: PlanningContext) -> Sequence[PlannedMove]:
        """Return all moves in order, including those of the workloads that are planned together with this one."""

    def compute_plan(self, context: PlanningContext) -> EvictionPlan:
        """Return the workload's next step. This builds no records, so it is cheaper than `compute_reports`."""

    def compute_reports(self, context: PlanningContext) -> Mapping[WorkloadId, ViolationReport]:
        """Return a report for the workload, and for every other workload that is planned together with it."""


class Strategy(ABC):
    """One descheduler plugin. Whether an eviction may start now (PDBs, rate limits, backoff) is left to the gate."""

    name: ClassVar[str]  # The plugin's name in a descheduler policy.
    # If false, the strategy only renews pods, and so also evicts those of Jobs and DaemonSets.
    changes_placement: ClassVar[bool] = True

    def __init__(
        self,
        predictor: PlacementPredictor,
        policy: DeschedulerPolicy | None,
        settings: Settings = DEFAULT_SETTINGS,
        check_pod: PodCheck = lambda pod: None,
    ) -> None:
        """If `policy` is `None`, the strategy plans no move. It never evicts a pod that `check_pod` refuses."""
        self._predictor, self._settings, self._check_pod = predictor, settings, check_pod
        self._view, self._cache = predictor.view, predictor.cache
        self._policy = policy and policy.select_plugin(self.name)
        self._protects_default_constraints = policy is not None and policy.includes_default_constraints

    @property
    def view(self) -> ClusterView:
        return self._view

    @classmethod
    def is_enabled(cls, policy: DeschedulerPolicy | None) -> bool:
        """Return whether to instantiate the strategy under `policy`."""
        return policy is not None and cls.name in policy.list_plugins()

    def find_affected_workloads(self, changed_objects: Iterable[KubeObject]) -> Iterable[WorkloadId]:
        """Return the workloads, other than their owners, whose violations may depend on `changed_objects`."""
        return ()

    def is_status_relevant(self, pod: Pod) -> bool:
        """Return whether a change to the status of `pod` alone, such as a restart, may change a violation."""
        return False

    def plan_removal(self, pod: Pod, now_s: float) -> PlannedRemoval | None:
        """Return the eviction of the terminal `pod`, if this strategy removes it."""
        return None

    @abstractmethod
    def build_problem(self, workload: WorkloadId, now_s: float) -> PlanningProblem:
        """Find the violations of `workload` and the pods that may be evicted for them, without searching for moves."""

    def plan_node_request(self, workload: WorkloadId, context: PlanningContext, now_s: float) -> NodeRequest | None:
        """Return a move that needs a new node. It is called under `--request-nodes`, if no other move is planned."""
        return None

    def compute_penalties(self, simulation: SchedulingSimulation, victim: Victim) -> IntArray | None:
        """Return, by node, how far the replacement of `victim` would violate this strategy there; `None` for nowhere.

        This keeps strategies from reverting each other's moves. Whatever evicts `victim`, its replacement goes to no
        node with a higher penalty than the node of `victim`, and to one with the lowest penalty that is available.
        For a node strategy, the latter only breaks ties. `victim` is already removed from `simulation`.
        """
        return None

    @classmethod
    def verify_outcome(cls, cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
        """Return why the scheduled `replacement` does not achieve the move `action`, or `None` if it does.

        This is a class method because it must not read the policy, which may have changed since the eviction.
        """
        if replacement.node == action.source_node:
            return f"replacement {replacement.name} was scheduled on {replacement.node} again"
        return None

    def check_movable(self, pod: Pod) -> Refusal | None:
        """Return why `pod` cannot be moved under any policy, or `None` if the policy decides."""
        view, settings = self._view, self._settings
        if (
            refusal := self._check_pod(pod)
            or check_pause(view, settings, pod)
            or check_eviction_in_progress(settings, pod)
        ):
            return refusal
        if has_replicated_owner(view, pod) or (pod.is_terminal and not (pod.owner and pod.owner.kind == "Node")):
            return None
        if isinstance(replacement := build_replacement(view, pod), Refusal):
            return replacement
        if not self.changes_placement or is_evicted_in_background(settings, pod):
            return None
        owner_kind = pod.owner.kind if pod.owner else "Pod"
        return Refusal(RefusalCode.PROTECTED, f"a {owner_kind}'s pods are never moved", pod.name)

    def find_allowing_profiles(
        self, pod: Pod, now_s: float, policy: DeschedulerPolicy | None = None
    ) -> list[DeschedulerProfile] | Refusal:
        """Return the profiles of `policy`, by default the strategy's own, that let it move `pod`, or why none does."""
        assert self._policy is not None, "pods move only under a policy"
        is_surge = can_surge(self._view, self._settings, pod)
        return self.check_movable(pod) or find_allowing_profiles(
            self._view, policy or self._policy, pod, now_s, is_surge=is_surge
        )


def build_violation(
    strategy: str,
    workload: WorkloadId,
    reason: str,
    pod_count: int,
    moves: Sequence[PlannedMove | PlannedRemoval] = (),
    refusals: Sequence[Refusal] = (),
    *,
    is_hard: bool = False,
) -> Violation:
    """Return the record of a strategy other than topology spread."""
    violation = Violation(workload, "", is_hard, 0, 0, {}, reason, strategy=strategy, pod_count=pod_count)
    return add_plan_to_violation(violation, moves, refusals)


def add_plan_to_violation(
    violation: Violation, moves: Sequence[PlannedMove | PlannedRemoval], refusals: Sequence[Refusal]
) -> Violation:
    move_records = tuple(move.build_record() for move in moves[:MAX_LISTED_MOVES])
    return replace(violation, moves=move_records, refusals=tuple(refusals[:MAX_LISTED_REFUSALS]))


def build_waiting_refusal(next_move: PlannedMove) -> Refusal:
    subject = "spread" if next_move.strategy == SPREAD_PLUGIN else "violation"
    return Refusal(RefusalCode.WAITING, f"it shares its {subject} with {next_move.workload}, which has the next move")
