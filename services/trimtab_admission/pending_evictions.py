"""The evictions whose replacement needs a size or a steering hint from admission."""

from collections.abc import Collection

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Action, Record, SteeringHint
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.pod_resources import get_pod_sizes
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.view import ClusterView
from trimtab.disruption.admission_acks import is_admission_required
from trimtab.units import HOUR_S

# An open action with no record for this long has ended, and its final record was lost.
MAX_ACTION_AGE_S = 2 * HOUR_S
_AWAITING_REPLACEMENT = ("prepared", "intent", "released", "done")


class PendingEvictions:
    def __init__(self, view: ClusterView, sizer: PodSizer, skipped_namespaces: Collection[str]) -> None:
        self._view, self._sizer, self._skipped_namespaces = view, sizer, skipped_namespaces
        self._open_actions: dict[str, tuple[float, Action]] = {}
        self._victims: dict[str, Pod] = {}  # By action ID. A victim may be deleted before its replacement exists.
        # A workload has one eviction at a time, so an action that started before the last ended one is a duplicate.
        self._last_ended_start_s: dict[WorkloadId, float] = {}

    def on_record(self, record: Record) -> None:
        action = record.body
        if not isinstance(action, Action) or action.verb != "evict" or action.phase == "refused":
            return
        if action.id not in self._open_actions and action.started_s <= self._last_ended_start_s.get(
            action.workload, -1.0
        ):
            return
        if action.phase in _AWAITING_REPLACEMENT and not action.target_node:
            self._open_actions[action.id] = (record.time_s, action)
            self._cache_victim(action)
        else:
            self._close_action(action.id)
            if not action.dry_run:
                self._last_ended_start_s[action.workload] = max(
                    action.started_s, self._last_ended_start_s.get(action.workload, 0.0)
                )

    def list_confirmed_ids(self, now_s: float) -> tuple[str, ...]:
        """Return the prepared actions whose sizes and steering hint this replica would apply now."""
        for time_s, action in list(self._open_actions.values()):
            if now_s - time_s > MAX_ACTION_AGE_S:
                self._close_action(action.id)
        self._last_ended_start_s = {
            workload: started_s
            for workload, started_s in self._last_ended_start_s.items()
            if -60 <= now_s - started_s <= MAX_ACTION_AGE_S
        }
        prepared = (action for _, action in self._open_actions.values() if action.phase == "prepared")
        return tuple(action.id for action in prepared if self._can_confirm(action, now_s))

    def list_awaiting_admission(self) -> list[Action]:
        """Return the prepared and executed evictions whose replacement has not passed admission yet."""
        return [
            action
            for _, action in self._open_actions.values()
            if is_admission_required(action) and not action.dry_run and not action.replacement
        ]

    def get_steering_hint(self, pod: Pod, now_s: float) -> SteeringHint | None:
        for _, action in reversed(self._open_actions.values()):
            if (
                not action.dry_run
                and action.steering_hint
                and not (action.steering_hint.is_required and action.replacement)  # Only one pod may be Pending.
                and self._is_hint_applicable(action.steering_hint, pod, now_s)
            ):
                return action.steering_hint
        return None

    def find_victim(self, pod: Pod) -> Pod | None:
        """Return the evicted pod that `pod` replaces, whose quota usage is about to be released."""
        return self._find_eviction(pod)[1]

    def needs_larger_node(self, pod: Pod) -> bool:
        """Return whether `pod` is the replacement in a request for a node that is larger than every existing one."""
        action, _ = self._find_eviction(pod)
        return action is not None and action.needs_larger_node

    def _find_eviction(self, pod: Pod) -> tuple[Action, Pod] | tuple[None, None]:
        for action_id, victim in self._victims.items():
            action = self._open_actions[action_id][1]
            # The latest record that this replica has read may still have the phase `prepared`.
            if pod.owner and victim.owner == pod.owner and not action.dry_run and not action.replacement:
                return action, victim
        return None, None

    def _can_confirm(self, action: Action, now_s: float) -> bool:
        victim = self._cache_victim(action)
        if victim is None or victim.namespace in self._skipped_namespaces:
            return False
        if action.steering_hint and not self._is_hint_applicable(action.steering_hint, victim, now_s):
            return False
        if not action.sizes:
            return True
        replacement = build_replacement(self._view, victim)
        if isinstance(replacement, Refusal):
            return False
        admitted_pod = self._sizer.mutate_pod(replacement, victim, needs_larger_node=action.needs_larger_node)
        return get_pod_sizes(admitted_pod) == action.sizes

    def _is_hint_applicable(self, hint: SteeringHint, pod: Pod, now_s: float) -> bool:
        if pod.owner is None or pod.owner.uid != hint.owner_uid or now_s >= hint.expires_s:
            return False
        owner = self._view.get_namespace(pod.namespace).get_owner(pod)
        return owner is not None and owner.generation == hint.owner_generation

    def _cache_victim(self, action: Action) -> Pod | None:
        pod = self._view.get_namespace(action.workload.namespace).pods.get(action.pod)
        if pod is not None and pod.uid == action.pod_uid:
            self._victims[action.id] = pod
        return self._victims.get(action.id)

    def _close_action(self, action_id: str) -> None:
        self._open_actions.pop(action_id, None)
        self._victims.pop(action_id, None)
