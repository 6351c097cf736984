"""Detects a webhook that is registered, but that the API server does not call.

The webhook fails open, so the only evidence is a pod that was created although no replica reports a review.
"""

from collections import deque

from trimtab.api.objects import Pod
from trimtab.api.records import AdmissionAck
from trimtab.cluster.view import Change
from trimtab.settings import Settings, get_skipped_namespaces

_CREATION_DELAY_S = 5.0  # From a review to the pod's creationTimestamp: later webhooks, and clock skew.
_ACK_DELAY_S = 2.0  # From a review to the ack that reports it.
_DRAIN_TIMEOUT_S = 150.0  # For how long a replica may serve after its last ack.
_MAX_RECENT_PODS = 16  # At most one per second of creationTimestamp, so these span several acks.


class WebhookMonitor:
    def __init__(self) -> None:
        self.last_review_s: float | None = None
        self._recent_pods = deque[Pod](maxlen=_MAX_RECENT_PODS)  # the newest first
        self._ack_times_s: dict[str, float] = {}  # by replica

    def on_change(self, change: Change, settings: Settings) -> None:
        pod = change.new
        if (
            isinstance(pod, Pod)
            and (not self._recent_pods or pod.created_s >= self._recent_pods[0].created_s + 1)
            and pod.namespace not in get_skipped_namespaces(settings)
        ):
            self._recent_pods.appendleft(pod)

    def record_ack(self, ack: AdmissionAck, time_s: float) -> None:
        self._ack_times_s = {
            replica: ack_s for replica, ack_s in self._ack_times_s.items() if ack_s > time_s - 2 * _DRAIN_TIMEOUT_S
        }
        self._ack_times_s[ack.replica] = time_s
        if ack.last_review_s is not None:
            self.last_review_s = max(self.last_review_s or 0.0, ack.last_review_s)

    def find_bypassing_pod(self, live_acks: list[AdmissionAck]) -> Pod | None:
        """Return the newest pod that was created after the last review, while a replica in `live_acks` was serving.

        A pod that no ack covers yet is skipped, since a busy cluster always has one.
        """
        start_times_s = {ack.replica: ack.serving_since_s for ack in live_acks if ack.serving_since_s is not None}
        return next((pod for pod in self._recent_pods if self._is_unreviewed(pod, start_times_s)), None)

    def _is_unreviewed(self, pod: Pod, start_times_s: dict[str, float]) -> bool:
        if not start_times_s or pod.created_s <= (serving_since_s := min(start_times_s.values())):
            return False
        if self.last_review_s is not None and pod.created_s <= self.last_review_s + _CREATION_DELAY_S:
            return False
        for replica, ack_s in self._ack_times_s.items():
            if replica in start_times_s:
                if ack_s < pod.created_s + _ACK_DELAY_S:
                    return False
            elif ack_s > serving_since_s and pod.created_s < ack_s + _DRAIN_TIMEOUT_S:
                return False  # A replica that was shutting down may have reviewed it.
        return True
