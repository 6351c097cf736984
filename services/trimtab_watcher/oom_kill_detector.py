"""Finds OOM kills, memory-pressure evictions and memory limits too low to start in the statuses of pods."""

from trimtab.api.objects import UNSET_RESOURCES, ContainerStatus, Pod
from trimtab.api.records import OomKill
from trimtab.cluster.freshness import ObjectName
from trimtab.cluster.original_resources import decode_originals
from trimtab.cluster.pod_resources import get_containers_by_name
from trimtab.cluster.pod_startup import compute_start_deadline_s
from trimtab.cluster.view import ClusterView
from trimtab.units import DAY_S
from trimtab.workqueue import WorkQueue

_BLOCKED_START_REPORT_INTERVAL_S = DAY_S  # The recommender expires a kill, and the pod's status does not change.

_PodUpdate = tuple[Pod, Pod | None]  # a pod and its previous version


def is_owner_missing(view: ClusterView, pod: Pod) -> bool:
    """Return whether `view` lacks the ReplicaSet or Job that links `pod` to its workload."""
    has_intermediate_owner = pod.owner is not None and pod.owner.kind in ("ReplicaSet", "Job")
    return has_intermediate_owner and view.get_namespace(pod.namespace).get_owner(pod) is None


class OomKillDetector:
    """A new watch session reports again the kills that pods still show; the recommender deduplicates by `killed_s`."""

    def __init__(self) -> None:
        self._deferred_updates: list[_PodUpdate] = []
        self._due_updates: list[_PodUpdate] = []
        self._blocked_pods = WorkQueue[ObjectName]()

    def detect_kills(self, pod: Pod, previous_pod: Pod | None, view: ClusterView) -> list[OomKill]:
        """Return the kills that `pod` shows and `previous_pod` did not, or defer them if its owner is missing."""
        if deadlines_s := _get_start_deadlines_s(pod):
            self._blocked_pods.set_timer((pod.namespace, pod.name), max(deadlines_s.values()))
        kills = _find_new_kills(pod, previous_pod, view)
        if kills and is_owner_missing(view, pod):
            self._deferred_updates.append((pod, previous_pod))
            return []
        return kills

    def pop_deferred_kills(self, view: ClusterView) -> list[OomKill]:
        """Return the kills deferred before the previous call, whose owners have had a full interval to arrive."""
        due_updates, self._due_updates, self._deferred_updates = self._due_updates, self._deferred_updates, []
        return [kill for pod, previous_pod in due_updates for kill in _find_new_kills(pod, previous_pod, view)]

    def pop_blocked_starts(self, view: ClusterView, now_s: float) -> list[OomKill]:
        """Return a kill at `now_s` for each container that is still blocked after its start deadline."""
        self._blocked_pods.fire_timers(now_s)
        kills = []
        for namespace, name in self._blocked_pods.pop_all_keys():
            pod = view.get_namespace(namespace).pods.get(name)
            if pod is None or not (deadlines_s := _get_start_deadlines_s(pod)):
                continue
            self._blocked_pods.set_timer((namespace, name), now_s + _BLOCKED_START_REPORT_INTERVAL_S)
            kills += [
                OomKill(
                    view.get_workload_id(pod), name, container, now_s, *_get_memory_request_and_limit(pod, container)
                )
                for container in deadlines_s
                if not _has_started_replica(view, pod, container)
            ]
        return kills


def _get_start_deadlines_s(pod: Pod) -> dict[str, float]:
    """Return the deadline of each blocked container of an active `pod`, unless its status reports a kill itself."""
    return {
        status.name: deadline_s
        for status in pod.container_statuses
        if pod.is_active and status.oom_killed_s is None and (deadline_s := compute_start_deadline_s(status))
    }


def _has_started_replica(view: ClusterView, pod: Pod, container_name: str) -> bool:
    """Return whether a Ready replica shows that the container can start with the memory limit that it has in `pod`."""
    _, limit_bytes = _get_memory_request_and_limit(pod, container_name)
    return any(
        replica.ready and 0 < _get_memory_request_and_limit(replica, container_name)[1] <= limit_bytes
        for replica in view.list_workload_pods(view.get_workload_id(pod))
    )


def _find_new_kills(pod: Pod, previous_pod: Pod | None, view: ClusterView) -> list[OomKill]:
    """Identify a kill by its time, which is the same whether the container restarts, backs off or stays terminated."""
    if previous_pod and previous_pod.uid != pod.uid:
        previous_pod = None
    previous_statuses = previous_pod.container_statuses if previous_pod else ()
    reported_kills = {(status.name, _get_kill_time_s(status)) for status in previous_statuses}
    kills = []
    for status in pod.container_statuses:
        if (killed_s := _get_kill_time_s(status)) is None or (status.name, killed_s) in reported_kills:
            continue
        # This update may already have resized the container, so read its resources from the previous version.
        request_bytes, limit_bytes = _get_memory_request_and_limit(previous_pod or pod, status.name)
        is_evicted = status.evicted_s is not None
        # A process that kills itself, as a JVM can, exits in the same way under every limit. One increase tests that.
        if (
            status.is_oom_inferred
            and not is_evicted
            and limit_bytes > _get_original_limit_bytes(view, pod, status.name)
        ):
            continue
        request_bytes = status.eviction_usage_bytes if is_evicted else request_bytes
        kills.append(
            OomKill(view.get_workload_id(pod), pod.name, status.name, killed_s, request_bytes, limit_bytes, is_evicted)
        )
    return kills


def _get_original_limit_bytes(view: ClusterView, pod: Pod, container_name: str) -> int:
    """Return the memory limit of the container before any sizing, or 0 if that is unknown."""
    if amounts := decode_originals(pod).get(container_name, {}).get("memory"):
        return amounts.limit or 0
    owner = view.get_namespace(pod.namespace).get_owner(pod)
    container = get_containers_by_name(owner.template).get(container_name) if owner and owner.template else None
    return (container.limits.memory_bytes or 0) if container else 0


def _get_kill_time_s(status: ContainerStatus) -> float | None:
    return status.evicted_s or status.oom_killed_s


def _get_memory_request_and_limit(pod: Pod, container_name: str) -> tuple[int, int]:
    spec = next((container for container in pod.spec.containers if container.name == container_name), None)
    status = next(
        (status for status in pod.container_statuses if status.name == container_name), ContainerStatus(container_name)
    )
    requests = status.requests or (spec.requests if spec else UNSET_RESOURCES)
    limits = status.limits or (spec.limits if spec else UNSET_RESOURCES)
    return requests.memory_bytes or 0, limits.memory_bytes or pod.spec.pod_limits.memory_bytes or 0
