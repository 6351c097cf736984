"""Detects that a mutated pod was not created, so that the next one is admitted unchanged.

A webhook never learns the API server's verdict, and not every controller reports a failure. So the rule is that an
admitted pod must appear in the view.
"""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import RESOURCES, Pod, WorkloadId
from trimtab.autoscaling.refused_sizes import RefusedSize, get_creation_key
from trimtab.cluster.original_resources import decode_originals, restore_originals
from trimtab.cluster.pod_resources import format_changed_sizes, get_containers_by_name
from trimtab.cluster.resource_quotas import QuotaEvaluator
from trimtab.cluster.view import Change, ClusterView

CREATION_TIMEOUT_S = 5.0
_ATTEMPT_LIFETIME_S = 1200.0  # Longer than the ReplicaSet controller's maximum back-off of 1,000 s.
# A stale view shows no new pod, so only a burst of attempts tells a failure from a success.
_STALE_VIEW_MIN_ATTEMPTS = 8
_MAX_RETRY_INTERVAL_S = 90.0  # After a longer interval, an attempt may be for another pod than the failed one.


class Fallback(NamedTuple):
    """The pod is admitted with no size and no steering hint."""

    annotations: dict[str, str]


@dataclass
class _PendingCreation:
    first_attempt_s: float
    refused_size: RefusedSize | None
    attempt_count: int = 0
    last_attempt_s: float = 0.0
    fallback_s: float | None = None
    has_fallback_failed: bool = False  # Then our change is not the cause, or not the only one.


class CreationMonitor:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._pending: dict[WorkloadId, _PendingCreation] = {}

    def on_change(self, change: Change) -> None:
        old_value, new_value = change
        if self._pending and isinstance(new_value, Pod) and (old_value is None or old_value.uid != new_value.uid):
            self._pending.pop(self._get_workload_id(new_value), None)

    def prune_expired(self, now_s: float) -> None:
        for workload, pending in list(self._pending.items()):
            if now_s - pending.first_attempt_s > _ATTEMPT_LIFETIME_S:
                del self._pending[workload]

    def record_attempt(self, admitted: Pod, vpa: VerticalPodAutoscaler | None, now_s: float) -> Fallback | None:
        """Record that a controller is creating the mutated pod `admitted`. Return the fallback if one is due."""
        workload = self._get_workload_id(admitted)
        # A full quota is a known cause, which a smaller size may resolve and the template's size would prolong.
        if QuotaEvaluator(self._view.get_namespace(admitted.namespace)).check_spec(admitted.spec):
            self._pending.pop(workload, None)
            return None
        is_stale = self._view.get_stale_reason(now_s) is not None
        pending = self._pending.get(workload)
        is_retry = pending is not None and now_s - pending.last_attempt_s <= _MAX_RETRY_INTERVAL_S
        if pending is None or (is_stale and not is_retry):
            pending = self._pending[workload] = _PendingCreation(now_s, _build_refused_size(admitted, vpa, now_s))
        elif pending.fallback_s is not None and now_s - pending.fallback_s >= CREATION_TIMEOUT_S:
            # The two sizes alternate, since either may be the first that the cluster accepts.
            pending = self._pending[workload] = _PendingCreation(now_s, None, has_fallback_failed=True)
        elif not is_retry:
            pending.refused_size = None
        pending.attempt_count, pending.last_attempt_s = pending.attempt_count + 1, now_s
        if now_s - pending.first_attempt_s < CREATION_TIMEOUT_S or (
            is_stale and pending.attempt_count < _STALE_VIEW_MIN_ATTEMPTS
        ):
            return None
        pending.fallback_s = pending.fallback_s or now_s
        if pending.refused_size is None or pending.has_fallback_failed or is_stale:
            return Fallback({})
        owner = self._view.get_namespace(admitted.namespace).get_owner(admitted)
        message = owner.creation_failure if owner else ""
        return Fallback(replace(pending.refused_size, refused_s=now_s, message=message).encode_annotation())

    def _get_workload_id(self, pod: Pod) -> WorkloadId:
        return get_creation_key(self._view.get_namespace(pod.namespace), pod)


def _build_refused_size(admitted: Pod, vpa: VerticalPodAutoscaler | None, now_s: float) -> RefusedSize | None:
    original = restore_originals(admitted.spec, decode_originals(admitted))
    if vpa is None or original == admitted.spec:
        return None
    original_containers = get_containers_by_name(original)
    raised_resources = {
        resource
        for name, container in get_containers_by_name(admitted.spec).items()
        for old_value, new_value in (
            (original_containers[name].requests, container.requests),
            (original_containers[name].limits, container.limits),
        )
        for resource in RESOURCES
        if (new_value.get_amount(resource) or 0) > (old_value.get_amount(resource) or 0)
    }
    size = format_changed_sizes(original, admitted.spec)
    return RefusedSize(vpa.uid, vpa.generation, now_s, size, raised_memory=raised_resources == {"memory"})
