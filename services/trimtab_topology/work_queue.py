"""Decides which workloads to plan again.

A change enqueues only the workloads that it affects. Nodes and free capacity affect many workloads at once and may
change continuously, so those are replanned at intervals proportional to their cost, which bounds their CPU share.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from trimtab.api.cluster_scoped import Node, ZoneHistory
from trimtab.api.objects import KubeObject, Pod, Workload, WorkloadId
from trimtab.cluster.view import Change, ClusterView
from trimtab.cluster.zone_history import get_node_type_keys
from trimtab.descheduling.strategy import Strategy
from trimtab.workqueue import WorkQueue

_MAX_CHANGED_PODS = 2000  # For more, as after a list, a resync replaces the search for the affected workloads.
_RESYNC_INTERVAL_S_PER_WORKLOAD = 0.002
_BLOCKED_RETRY_INTERVAL_S_PER_COST = 0.002
_MOVING_RETRY_INTERVAL_S_PER_COST = 0.01  # The evictor replans each move, so only the published report goes stale.
_PERIODIC_RETRY_INTERVAL_S = 30.0  # A protection such as minPodAge expires without any change to the view.


class _RetrySchedule:
    """The workloads whose plans depend on free capacity, each with the cost of its last plan."""

    def __init__(self, interval_s_per_cost: float) -> None:
        self.costs: dict[WorkloadId, int] = {}
        self.is_stale = False
        self._interval_s_per_cost = interval_s_per_cost
        self._next_retry_s = self._last_retry_s = 0.0

    def start_due_retry(self, now_s: float) -> Iterable[WorkloadId]:
        """Return all the workloads and schedule the next retry if one is due at `now_s`; otherwise return none."""
        is_needed = self.is_stale or now_s >= self._last_retry_s + _PERIODIC_RETRY_INTERVAL_S
        if now_s < self._next_retry_s or not is_needed:
            return ()
        # Plans that were added since the last retry, as in a cold start, extend its interval.
        interval_s = sum(self.costs.values()) * self._interval_s_per_cost
        self._next_retry_s = self._last_retry_s + interval_s
        if now_s < self._next_retry_s:
            return ()
        self.is_stale, self._last_retry_s, self._next_retry_s = False, now_s, now_s + interval_s
        return self.costs


class PlanningQueue:
    """The workloads of `partition` (of all partitions, if it is `None`) that `strategies` must plan again."""

    def __init__(self, view: ClusterView, partition: int | None, strategies: Sequence[Strategy]) -> None:
        self._view, self._partition, self._strategies = view, partition, strategies
        self._changed_workloads = WorkQueue[WorkloadId]()
        self._backlog = WorkQueue[WorkloadId]()  # From resyncs and retries, which have lower priority than changes.
        self._changed_pods: dict[object, Pod] = {}  # One per label set: other workloads refer to pods by selector.
        # Each partition has its own queue, and the bound on the CPU share applies to their sum.
        queue_count = 1 if partition is None else view.partitioner.partition_count
        self._blocked_retries = _RetrySchedule(_BLOCKED_RETRY_INTERVAL_S_PER_COST * queue_count)
        self._moving_retries = _RetrySchedule(_MOVING_RETRY_INTERVAL_S_PER_COST)
        self._needs_resync = False
        self._next_resync_s = 0.0

    def on_change(self, change: Change) -> None:
        changed_object = change.object
        if isinstance(changed_object, Pod) and _get_pod_comparison_key(change.old) == _get_pod_comparison_key(
            change.new
        ):
            pods = [version for version in change if isinstance(version, Pod)]
            if any(strategy.is_status_relevant(pod) for strategy in self._strategies for pod in pods):
                self.enqueue_workload(self._view.get_workload_id(changed_object))
            return
        self.invalidate_plans()
        if isinstance(changed_object, Node | ZoneHistory):
            self._needs_resync |= _get_node_comparison_key(change.old) != _get_node_comparison_key(change.new)
        for version in change:
            if isinstance(version, Pod | Workload):
                self.enqueue_workload(self._view.get_workload_id(version))
            if isinstance(version, Pod):
                self._changed_pods[version.namespace, *version.labels.items()] = version
            elif version is not None:
                self._enqueue_affected_workloads((version,))

    def enqueue_workload(self, workload: WorkloadId) -> None:
        self._changed_workloads.enqueue_key(workload)

    def invalidate_plan(self, workload: WorkloadId) -> None:
        """Plan `workload` again for a new pod size. One metrics poll can resize all, so a retry interval applies."""
        schedules = [item for item in (self._blocked_retries, self._moving_retries) if workload in item.costs]
        for schedule in schedules:
            schedule.is_stale = True
        if not schedules:
            self.enqueue_workload(workload)

    def invalidate_plans(self) -> None:
        """Retry the plans that depend on free capacity as soon as their retry interval allows."""
        self._blocked_retries.is_stale = self._moving_retries.is_stale = True

    def enqueue_due_workloads(self, now_s: float) -> None:
        """Enqueue the workloads that changed pods affect, and those whose resync or retry is due at `now_s`."""
        if len(self._changed_pods) > _MAX_CHANGED_PODS:
            self._needs_resync, self._next_resync_s = True, now_s
        elif self._changed_pods:
            self._enqueue_affected_workloads(self._changed_pods.values())
        self._changed_pods.clear()
        if self._needs_resync and now_s >= self._next_resync_s:
            namespaces = self._view.list_namespaces(self._partition)
            workloads = sorted(workload for namespace in namespaces for workload in namespace.list_workload_ids())
            self._backlog.enqueue_keys(workloads)
            self._needs_resync, self._next_resync_s = False, now_s + len(workloads) * _RESYNC_INTERVAL_S_PER_WORKLOAD
        self._backlog.fire_timers(now_s)
        self._backlog.enqueue_keys(self._moving_retries.start_due_retry(now_s))
        self._backlog.enqueue_keys(self._blocked_retries.start_due_retry(now_s))

    def pop_workload(self) -> WorkloadId | None:
        """Remove and return the newest workload, so that a recent change does not wait behind the initial list."""
        for queue in (self._changed_workloads, self._backlog):
            if queue:
                return queue.pop_newest_key()
        return None

    def mark_planned(self, workload: WorkloadId, retry_cost: int | None, *, has_moves: bool, expires_s: float) -> None:
        """Dequeue `workload`. `retry_cost` is the cost of its plan, or `None` if free capacity does not affect it.

        It is planned again at `expires_s`.
        """
        self._backlog.set_timer(workload, expires_s if expires_s < math.inf else None)
        self._changed_workloads.discard_key(workload)
        self._backlog.discard_key(workload)
        for schedule in (self._blocked_retries, self._moving_retries):
            schedule.costs.pop(workload, None)
        if retry_cost is not None:
            (self._moving_retries if has_moves else self._blocked_retries).costs[workload] = retry_cost

    def is_empty(self) -> bool:
        has_deferred_work = self._needs_resync or (self._blocked_retries.is_stale and self._blocked_retries.costs)
        return not (self._changed_workloads or self._backlog or self._changed_pods or has_deferred_work)

    def _enqueue_affected_workloads(self, changed_objects: Collection[KubeObject]) -> None:
        for strategy in self._strategies:
            self._changed_workloads.enqueue_keys(strategy.find_affected_workloads(changed_objects))


def _get_pod_comparison_key(pod: KubeObject | None) -> object:
    """Return the fields that affect placement. Most pod updates change only readiness or restarts, which do not."""
    if not isinstance(pod, Pod):
        return None
    scheduling_status = pod.node, pod.nominated_node, bool(pod.unschedulable_message), pod.resize_status
    lifecycle_status = pod.terminating, pod.is_terminal
    return pod.uid, scheduling_status, lifecycle_status, pod.spec, pod.labels, pod.annotations, pod.owner


def _get_node_comparison_key(node: KubeObject | None) -> object:
    """Return the fields whose change can create a violation in any workload."""
    if isinstance(node, ZoneHistory):
        return get_node_type_keys(node)
    return (node.labels, node.taints) if isinstance(node, Node) else None
