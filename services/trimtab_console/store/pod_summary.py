"""Aggregates over each workload's active pods, recomputed lazily."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import Container, Pod, PodSpec, WorkloadId
from trimtab.cluster.pod_resources import iter_long_running_containers
from trimtab.cluster.sizing_groups import get_daemon_node_type, is_daemon_pod
from trimtab.cluster.view import ClusterView
from trimtab.workqueue import WorkQueue

_PODS_PER_BATCH = 3000  # about ten milliseconds of work
_WORKLOAD_COST_IN_PODS = 10
_NO_NODE_TYPES: Mapping[PodSpec, str] = {}


class PodSummary(Struct, frozen=True, gc=False):
    spec_counts: tuple[tuple[PodSpec, int], ...]  # each spec with its pod count, the most common first
    example_pod: Pod
    pod_count: int
    ready_count: int
    scheduled_count: int
    unschedulable_count: int
    crash_looping_count: int
    single_zone: str  # set only if there are several scheduled pods, and all are in this zone
    node_types: Mapping[PodSpec, str]  # only for a DaemonSet, each of whose pods has its own spec

    @property
    def node_type(self) -> str:
        """The node type of the most common spec."""
        return self.node_types.get(self.spec_counts[0][0], "") if self.node_types else ""

    def iter_containers(self) -> Iterable[Container]:
        """Return the long-running containers of the most common spec."""
        return iter_long_running_containers(self.spec_counts[0][0])


class PodSummaryCache:
    def __init__(self, view: ClusterView, on_refresh: Callable[[WorkloadId, PodSummary | None, float], None]) -> None:
        """`on_refresh` receives a workload, its recomputed summary (`None` without active pods) and the time."""
        self._view, self._on_refresh = view, on_refresh
        self.by_workload: dict[WorkloadId, PodSummary] = {}  # out of date for the keys in `dirty_workloads`
        self.dirty_workloads = WorkQueue[WorkloadId]()

    def get_summary(self, workload: WorkloadId, now_s: float) -> PodSummary | None:
        """Return the current summary of `workload`, or `None` if it has no active pod."""
        if workload in self.dirty_workloads:
            self.dirty_workloads.discard_key(workload)
            if summary := _summarize_pods(self._view, workload):
                self.by_workload[workload] = summary
            else:
                self.by_workload.pop(workload, None)
            self._on_refresh(workload, summary, now_s)
        return self.by_workload.get(workload)

    def refresh_batch(self, now_s: float) -> None:
        """Recompute dirty summaries until about `_PODS_PER_BATCH` pods have been read."""
        cost = 0
        while self.dirty_workloads and cost < _PODS_PER_BATCH:
            summary = self.get_summary(next(iter(self.dirty_workloads)), now_s)
            cost += _WORKLOAD_COST_IN_PODS + (summary.pod_count if summary else 0)

    def has_workload(self, workload: WorkloadId) -> bool:
        """Return whether `workload` may have pods, or exists in the view without any."""
        return (
            workload in self.by_workload or workload in self.dirty_workloads or bool(self._view.get_workload(workload))
        )

    def list_workloads(self, namespace: str) -> list[WorkloadId]:
        """Return the workloads in `namespace` that have a summary or an active pod."""
        return [workload for workload in self.by_workload if workload.namespace == namespace] + [
            workload
            for workload in self.dirty_workloads
            if workload.namespace == namespace
            and workload not in self.by_workload
            and list_active_pods(self._view, workload)
        ]


def list_active_pods(view: ClusterView, workload: WorkloadId) -> list[Pod]:
    """Return the active pods of `workload`, or none if it has an owner itself, as the Job of a CronJob does."""
    pods = [pod for pod in view.list_workload_pods(workload) if pod.is_active]
    return pods if pods and view.get_workload_id(pods[0]) == workload else []


def get_node_zone(view: ClusterView, node_name: str) -> str:
    """Return the zone of the node, or an empty string if the node or its label is missing."""
    node = view.nodes.get(node_name)
    return node.labels.get(ZONE_LABEL, "") if node else ""


def _summarize_pods(view: ClusterView, workload: WorkloadId) -> PodSummary | None:
    pods = list_active_pods(view, workload)
    if not pods:
        return None
    node_names = [pod.node for pod in pods if pod.node]
    zone = get_node_zone(view, node_names[0]) if len(node_names) > 1 else ""
    return PodSummary(
        spec_counts=tuple(Counter(pod.spec for pod in pods).most_common()),
        example_pod=pods[-1],
        pod_count=len(pods),
        ready_count=sum(pod.ready for pod in pods),
        scheduled_count=len(node_names),
        unschedulable_count=sum(bool(pod.unschedulable_message) for pod in pods if not pod.node),
        crash_looping_count=sum(
            any(status.waiting_reason == "CrashLoopBackOff" for status in pod.container_statuses)
            for pod in pods
            if pod.container_statuses
        ),
        node_types={pod.spec: get_daemon_node_type(view, pod) for pod in pods}
        if is_daemon_pod(pods[0])
        else _NO_NODE_TYPES,
        single_zone=zone if zone and all(get_node_zone(view, name) == zone for name in node_names) else "",
    )
