"""Lets only one pod of a burst become the canary, since the view shows none of them until they are created."""

from trimtab.api.annotations import CANARY
from trimtab.api.objects import Pod
from trimtab.autoscaling.canary import CanaryKey
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.view import Change, ClusterView

CLAIM_TIMEOUT_S = 30.0  # For a pod that was admitted but never created.


class CanaryClaims:
    def __init__(self, view: ClusterView, sizer: PodSizer) -> None:
        self._view, self._sizer = view, sizer
        self._claimed_s: dict[CanaryKey | None, float] = {}

    def on_change(self, change: Change) -> None:
        old_pod, new_pod = change
        is_new = isinstance(new_pod, Pod) and (old_pod is None or old_pod.uid != new_pod.uid)
        if self._claimed_s and is_new and isinstance(new_pod, Pod) and CANARY in new_pod.annotations:
            self._claimed_s.pop(self._sizer.get_canary_key(new_pod), None)

    def try_claim(self, pod: Pod, now_s: float) -> bool:
        """Return whether the new `pod` may be the canary. A stale view may lack an earlier one."""
        self._claimed_s = {key: time_s for key, time_s in self._claimed_s.items() if now_s - time_s < CLAIM_TIMEOUT_S}
        key = self._sizer.get_canary_key(pod)
        if key in self._claimed_s or self._view.get_stale_reason(now_s):
            return False
        self._claimed_s[key] = now_s
        return True
