"""The procedure of each move in an offline plan: a surge, or an eviction that precedes the replacement."""

from msgspec.structs import replace

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.refusals import Refusal
from trimtab.cluster.surge import append_surge_refusal, check_surge, check_surge_quota
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.registry import check_move_without_surge
from trimtab.descheduling.strategy import PlannedMove
from trimtab.scheduling.placement_predictor import PlacementPredictor
from trimtab.scheduling.surge_placement import simulate_surge
from trimtab.settings import Settings

# By namespace and pod name: why the move is no surge, or `None` if it is one.
SurgeRefusals = dict[tuple[str, str], Refusal | None]


class SurgePlanner:
    """Decides as the gate does, for one surge at a time. Without `--surge`, it allows every move as it is."""

    def __init__(
        self, predictor: PlacementPredictor, policy: DeschedulerPolicy, settings: Settings, now_s: float
    ) -> None:
        self._predictor, self._view, self._policy, self._now_s = predictor, predictor.view, policy, now_s
        self._settings, self._is_enabled = settings, settings.is_surge_enabled
        self._blocked_workloads: dict[WorkloadId, Refusal] = {}
        self.surge_refusals: SurgeRefusals = {}

    def select_procedure(self, move: PlannedMove) -> bool:
        """Record the procedure of `move`, which the view must not include yet. Return false if it has none."""
        if not self._is_enabled:
            return True
        if move.workload in self._blocked_workloads:
            return False
        surge_refusal = self._check_move(move)
        if surge_refusal and (refusal := self._check_without_surge(move.pod, move.strategy)):
            self._blocked_workloads[move.workload] = append_surge_refusal(refusal, surge_refusal)
            return False
        self.surge_refusals[move.pod.namespace, move.pod.name] = surge_refusal
        return True

    def check_pod(self, pod: Pod) -> Refusal | None:
        """Refuse the pods of a workload whose next move has no procedure, since the gate would make no other."""
        refusal = self._blocked_workloads and self._blocked_workloads.get(self._view.get_workload_id(pod))
        return replace(refusal, pod=pod.name) if refusal else None

    def explain_refusal(self, strategy: str, workload: WorkloadId, refusal: Refusal) -> Refusal:
        """Return `refusal`, with the reason that no surge applies if one would lift it."""
        pod = self._view.get_namespace(workload.namespace).pods.get(refusal.pod) if self._is_enabled else None
        if pod and self._check_without_surge(pod, strategy) == refusal:
            return append_surge_refusal(refusal, check_surge(self._view, pod))
        return refusal

    def _check_move(self, move: PlannedMove) -> Refusal | None:
        if refusal := check_surge(self._view, move.pod) or check_surge_quota(self._view, move.replacement):
            return refusal
        if isinstance(simulation := simulate_surge(self._predictor, move.pod), Refusal):
            return simulation
        placement = simulation.predict_placement(move.placement, can_steer=True)
        return placement if isinstance(placement, Refusal) else None

    def _check_without_surge(self, pod: Pod, strategy: str) -> Refusal | None:
        return check_move_without_surge(self._view, self._settings, self._policy, strategy, pod, self._now_s)
