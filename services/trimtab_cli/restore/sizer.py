"""The sizer that `restore --evict` gives to the gate."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.annotations import ORIGINAL_SIZES
from trimtab.api.objects import Pod
from trimtab.api.records import ContainerResources
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.policy import SizingPolicy
from trimtab.autoscaling.resize_planner import PlannedResize, ResizeDecision
from trimtab.autoscaling.restore import OriginalSizes, find_restart_reason
from trimtab.cluster.pod_startup import find_waiting_reason
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings


class RestartRequest(NamedTuple):
    pod: Pod
    originals: OriginalSizes
    rejection: str = ""  # why the API server does not resize `pod`


class RestoreSizer(PodSizer):
    """Requests an eviction for the pods of `requests` only, so no replacement is ever evicted in turn.

    No VPA object applies in a paused scope. The gate therefore predicts the template's size and needs no admission.
    """

    def __init__(self, view: ClusterView, settings: Settings, requests: Mapping[str, RestartRequest]) -> None:
        """`requests` is keyed by pod UID."""
        super().__init__(view, settings)
        self._requests = requests
        self._sized_replacement = ""

    def record_replacement(self, pod: Pod) -> None:
        """Stop all evictions if admission sized `pod` despite the pause, as it does while disconnected from Kafka."""
        if ORIGINAL_SIZES in pod.annotations:
            self._sized_replacement = f"{pod.namespace}/{pod.name}"

    def get_policy(self, pod: Pod) -> SizingPolicy | None:
        return None

    def evaluate_resize(
        self, pod: Pod, now_s: float, *, rejected_sizes: tuple[ContainerResources, ...] = ()
    ) -> ResizeDecision:
        request = self._requests.get(pod.uid) if pod.is_active else None
        if request is None or not (reason := find_restart_reason(pod, request.originals, request.rejection)):
            return None
        if self._sized_replacement:
            detail = f"admission sized the replacement {self._sized_replacement} despite the pause; stop admission"
            return Refusal(RefusalCode.STILL_SIZING, detail, pod.name)
        # The gate skips maxUnavailable for a pod that is down, since the other replicas are often down as well.
        is_down = not pod.ready and bool(pod.unschedulable_message or find_waiting_reason(pod))
        if refusal := self._planner.check_evictable(pod, super().get_policy(pod), is_down=is_down):
            return replace(refusal, pod=pod.name)
        return PlannedResize((), is_in_place=False, fixes_unready_pod=is_down, reason=reason)
