"""Ends the release of each pod: by its eviction if its surge has succeeded, and otherwise by a rollback."""

import math
from collections.abc import AsyncIterator, Callable

import structlog
from msgspec.structs import replace

from trimtab.api.annotations import REQUIRED_DOMAINS
from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import Action
from trimtab.api.refusals import Refusal
from trimtab.api.verification_codes import VerificationCode
from trimtab.cluster.release import ReleaseRecovery, decode_release_marker, plan_release_recovery
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.checks.max_unavailable import get_available_s, is_serving
from trimtab.disruption.gate import Gate
from trimtab.disruption.surge_verification import SurgeVerifier
from trimtab.errors import UnavailableError
from trimtab.stream.processor import ProcessorContext
from trimtab_evictor.cluster_client import TOO_SLOW_REFUSAL, ClusterClient
from trimtab_evictor.release_recovery import DENIAL_CODES, apply_release_recovery

log = structlog.get_logger()

_REVALIDATION_TTL_S = 5.0
_MIN_RETRY_DELAY_S = 1.0
_MAX_RETRY_DELAY_S = 60.0
_MAX_ATTEMPTS_BEFORE_EXIT = 4  # After this many, neither `run --once` nor a shutdown waits for a rollback.


class SurgeExecutor:
    """Runs with or without `--surge`, since an earlier process may have released a pod."""

    def __init__(
        self,
        context: ProcessorContext,
        cluster: ClusterClient,
        history: ActionHistory,
        gate: Gate,
        verifier: SurgeVerifier,
        *,
        is_enabled: bool = True,
    ) -> None:
        self._context, self._view, self._cluster = context, context.view, cluster
        self._history, self._gate, self._verifier = history, gate, verifier
        self._is_read_only = context.settings.dry_run or cluster.is_recorded or not is_enabled
        self._rollbacks: dict[str, Action] = {}  # By pod UID. The view may not show these pods as released yet.
        self._retries: dict[str, tuple[int, float]] = {}  # By pod UID: the attempt count, and the next attempt's time.
        # By pod UID: the replacement that its rollback deletes. Concurrent rollbacks must not select the same one.
        self._surplus_uids: dict[str, str] = {}

    def request_rollback(self, action: Action) -> None:
        """Undo the release of the pod of the closed `action`, if it took effect."""
        if not self._is_read_only:
            self._rollbacks[action.pod_uid] = action
            self._retries.pop(action.pod_uid, None)

    def describe_pending_rollback(self) -> str | None:
        for uid, (namespace, name) in self._list_untracked_pods().items():
            if self._retries.get(uid, (0, 0.0))[0] < _MAX_ATTEMPTS_BEFORE_EXIT:
                return f"the rollback of {namespace}/{name}"
        return None

    async def end_releases(self) -> AsyncIterator[Action]:
        """Make the calls that are due, and yield the record of each. The caller must record it before the next."""
        if self._is_read_only:
            return
        surges = self._list_open_surges()
        untracked_pods = self._list_untracked_pods()
        obsolete_pods = self._list_obsolete_pods()
        retried_uids = {*untracked_pods, *(pod.uid for pod in obsolete_pods), *(action.pod_uid for action in surges)}
        self._retries = {uid: retry for uid, retry in self._retries.items() if uid in retried_uids}
        if not untracked_pods:
            self._surplus_uids.clear()
        for action in surges:
            if action.phase == "released" and (next_action := await self._finish_surge(action)):
                yield next_action
        for uid, (namespace, name) in untracked_pods.items():
            if (uid in self._rollbacks or self._is_view_fresh()) and self._begin_attempt(uid):
                try:
                    if recovery_action := await self._recover_pod(namespace, name, uid):
                        yield recovery_action
                except UnavailableError as error:
                    log.warning("rollback failed; retrying", pod=f"{namespace}/{name}", cause=str(error))
        for pod in obsolete_pods:
            if self._begin_attempt(pod.uid) and (eviction := await self._evict_obsolete_pod(pod)):
                yield eviction

    async def _finish_surge(self, action: Action) -> Action | None:
        """Evict the pod of `action` if its replacement is available and the gate agrees."""
        started_s = self._context.get_time_s()

        def find_evictable_pod() -> Pod | None:
            now_s, pod = self._context.get_time_s(), self._view.released_pods.get(action.pod_uid)
            entry = self._history.open_actions.get(action.id)
            if not (pod and entry and self._verifier.get_available_replacement(action, now_s)):
                return None
            is_blocked = (
                self._verifier.compute_next_phase(entry, now_s)
                or self._verifier.has_other_starting_pod(action, now_s)
                or self._gate.check_surge_eviction(pod, now_s)
            )
            return None if is_blocked else pod

        if (pod := find_evictable_pod()) is None or not self._begin_attempt(pod.uid):
            return None
        # The view can lag by seconds.
        replacement = await self._cluster.get_pod(pod.namespace, action.replacement)
        cached_replacement = self._verifier.get_available_replacement(action, started_s)
        if not (replacement and cached_replacement) or _get_availability_fields(
            replacement
        ) != _get_availability_fields(cached_replacement):
            return None
        is_due = self._build_precondition(started_s)
        budgets = self._view.get_namespace(pod.namespace).find_selecting_objects(PodDisruptionBudget, pod.labels)
        refusal = await self._cluster.evict_released_pod(
            pod,
            self._gate.get_grace_period_s(action),
            lambda: is_due() and find_evictable_pod() is not None,
            is_fenced_by_pdb=any(budget.disruptions_allowed == 1 for budget in budgets),
        )
        if refusal:
            self._record_refusal(pod, "eviction", refusal)
            return None
        return replace(action, phase="done", detail=f"replacement {replacement.name} is available")

    async def _recover_pod(self, namespace: str, name: str, uid: str) -> Action | None:
        """End a release that has no open action. Return a record unless one already describes the outcome."""
        precondition = self._build_precondition(self._context.get_time_s())
        pod, closed_action = await self._cluster.get_pod(namespace, name), self._rollbacks.get(uid)
        if pod is None or pod.uid != uid or pod.terminating or not (marker := decode_release_marker(pod)):
            self._rollbacks.pop(uid, None)
            return None
        self._surplus_uids.pop(uid, None)
        replacement_uid = closed_action.replacement_uid if closed_action else ""
        recovery = plan_release_recovery(self._view, pod, replacement_uid, set(self._surplus_uids.values()))
        if recovery.step == "wait" or (recovery.step == "evict" and not self._is_view_fresh()):
            return None
        if recovery.surplus_pod:
            self._surplus_uids[uid] = recovery.surplus_pod.uid
        refusal = await apply_release_recovery(self._cluster, pod, recovery, precondition)
        if recovery.step == "undo" and refusal and refusal.code in DENIAL_CODES and self._is_redundant(pod):
            recovery = ReleaseRecovery("evict", f"its label cannot be restored: {refusal.reason}")
            refusal = await apply_release_recovery(self._cluster, pod, recovery, precondition)
        if refusal:
            self._record_refusal(pod, "rollback" if recovery.step == "undo" else "eviction", refusal)
            return None
        self._rollbacks.pop(uid, None)
        if closed_action and recovery.step == "undo":
            return None
        workload = WorkloadId(namespace, "Deployment", marker.deployment_name)
        action = self._build_recovery_action(pod, workload, "an interrupted surge had released it from its ReplicaSet")
        return replace(action, phase="abandoned" if recovery.step == "undo" else "done", detail=recovery.reason)

    async def _evict_obsolete_pod(self, pod: Pod) -> Action | None:
        precondition = self._build_precondition(self._context.get_time_s())
        live_pod = await self._cluster.get_pod(pod.namespace, pod.name)
        if live_pod is None or _get_availability_fields(live_pod) != _get_availability_fields(pod):
            return None
        reason = "it is Pending for a node request that has ended, and its replacement needs no new node"
        action = self._build_recovery_action(pod, self._view.get_workload_id(pod), reason)
        if refusal := await self._cluster.execute_action(replace(action, is_surge=False), pod, None, precondition):
            self._record_refusal(pod, "eviction", refusal)
            return None
        return action

    def _list_obsolete_pods(self) -> list[Pod]:
        """Return the Pending pods that have a node request's required affinity or size, which no rollback will delete.

        That happens if the released pod is lost, or if the ReplicaSet creates a second pod at the same time.
        """
        obsolete_pods = []
        for pod in self._view.pending_pods.values():
            if REQUIRED_DOMAINS in pod.annotations and pod.unschedulable_message:
                workload = self._view.get_workload_id(pod)
                requests = [action for action in self._history.list_open_actions(workload) if action.awaits_node]
                deployment = self._view.get_workload(workload)
                # By selector, since a pod has no owner between its rollback and its adoption.
                pods = self._view.get_namespace(pod.namespace).select_pods(deployment.selector if deployment else None)
                pod_count = sum(other.is_active for other in pods)
                is_requested = any(action.replacement_uid in ("", pod.uid) for action in requests)
                if deployment and not is_requested and (requests or pod_count <= (deployment.replicas or 0)):
                    obsolete_pods.append(pod)
        return obsolete_pods if obsolete_pods and self._is_view_fresh() else []

    def _is_redundant(self, pod: Pod) -> bool:
        """Return whether the workload of the released `pod` has all its replicas available without it."""
        workload_id, now_s = self._view.get_workload_id(pod), self._context.get_time_s()
        if not self._is_view_fresh() or (workload := self._view.get_workload(workload_id)) is None:
            return False
        return (workload.replicas or 0) <= sum(
            other.is_active
            and not other.is_released
            and is_serving(self._view, other)
            and get_available_s(workload, other) <= now_s
            for other in self._view.list_workload_pods(workload_id)
        )

    def _build_recovery_action(self, pod: Pod, workload: WorkloadId, reason: str) -> Action:
        now_s = self._context.get_time_s()
        return Action(
            id=f"{pod.uid}@{now_s:.3f}/{VerificationCode.RECOVERED}",
            phase="done",
            verb="evict",
            workload=workload,
            pod=pod.name,
            pod_uid=pod.uid,
            purposes=(),
            reason=reason,
            code=VerificationCode.RECOVERED,
            started_s=now_s,
            source_node=pod.node,
            is_surge=True,
        )

    def _list_open_surges(self) -> list[Action]:
        return [action for action, _ in self._history.open_actions.values() if action.is_surge]

    def _list_untracked_pods(self) -> dict[str, tuple[str, str]]:
        """Return, by UID, the namespace and name of each pod that may be released and has no open action."""
        if self._is_read_only:
            return {}
        pods = {uid: (pod.namespace, pod.name) for uid, pod in self._view.released_pods.items()}
        pods |= {uid: (action.workload.namespace, action.pod) for uid, action in self._rollbacks.items()}
        for action in self._list_open_surges() if pods else ():
            pods.pop(action.pod_uid, None)
        return pods

    def _begin_attempt(self, pod_uid: str) -> bool:
        """Return whether a call about `pod_uid` is due, and if so delay the next one exponentially."""
        (attempt_count, due_s), now_s = self._retries.get(pod_uid, (0, -math.inf)), self._context.get_time_s()
        if now_s < due_s or not self._context.is_leader():
            return False
        delay_s = min(_MIN_RETRY_DELAY_S * 2 ** min(attempt_count, 10), _MAX_RETRY_DELAY_S)
        self._retries[pod_uid] = attempt_count + 1, now_s + delay_s
        return True

    def _record_refusal(self, pod: Pod, call_name: str, refusal: Refusal) -> None:
        if refusal is not TOO_SLOW_REFUSAL:
            log.warning(f"{call_name} refused; retrying", pod=f"{pod.namespace}/{pod.name}", cause=refusal.reason)
        attempt_count, due_s = self._retries.get(pod.uid, (1, 0.0))
        self._retries[pod.uid] = attempt_count, max(due_s, self._context.get_time_s() + refusal.retry_after_s)

    def _build_precondition(self, started_s: float) -> Callable[[], bool]:
        return lambda: self._context.is_leader() and self._context.get_time_s() - started_s <= _REVALIDATION_TTL_S

    def _is_view_fresh(self) -> bool:
        return self._view.get_stale_reason(self._context.get_time_s()) is None


def _get_availability_fields(pod: Pod) -> tuple[object, ...]:
    """Return the fields on which the availability of `pod` depends."""
    return pod.uid, pod.node, pod.is_active, pod.ready, pod.ready_since_s
