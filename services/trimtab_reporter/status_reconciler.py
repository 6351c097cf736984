"""Queues the VPA objects whose status may be outdated, and computes the writes."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from trimtab.api.autoscaling import HorizontalPodAutoscaler, VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace, Node
from trimtab.api.objects import Pod, Workload, WorkloadId
from trimtab.api.policy import LimitRange, ResourceQuota
from trimtab.api.records import Recommendation, Record, WorkloadBaseline
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.policy import is_external_recommender, is_initial_delay_active
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.freshness import ObjectName
from trimtab.cluster.view import Change, ClusterView
from trimtab.settings import Settings
from trimtab.workqueue import WorkQueue
from trimtab_reporter.vpa_status import VpaStatus, build_external_status, compute_desired_status, is_material_change

# For this long a written status takes precedence over the view. That covers the watch's delay, and prevents a write
# loop with an older CRD that prunes a field, or with another writer.
WRITE_CACHE_TTL_S = 600.0
_CHECKS_PER_ROUND = 1000
_DEBOUNCE_S = 2.0  # One reconciliation then covers many changes to a workload's pods.
_SCAN_CHECKS_PER_S = 150


class StatusWrite(NamedTuple):
    vpa: VerticalPodAutoscaler
    status: VpaStatus


class StatusReconciler:
    def __init__(self, view: ClusterView, settings: Settings) -> None:
        self._view, self._own_namespace = view, settings.namespace
        self._sizer = PodSizer(view, settings)
        self._recommendations = CompactedTable(Recommendation)
        self._written_statuses: dict[ObjectName, tuple[VpaStatus, float]] = {}
        self._queue = WorkQueue[ObjectName]()
        self._debounced_keys: set[ObjectName] = set()
        self._dirty_namespaces: set[str] = set()  # "" stands for all
        self._next_flush_s = self._next_namespace_scan_s = self._next_resync_s = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._queue

    def on_change(self, change: Change) -> None:
        item = change.object
        if isinstance(item, VerticalPodAutoscaler):
            self._on_vpa_change(change, (item.namespace, item.name))
        elif isinstance(item, Pod | Workload):
            self._debounced_keys.update(self._find_vpa_keys(self._view.get_workload_id(item), item))
        elif isinstance(item, HorizontalPodAutoscaler):
            for hpa in change:
                self._debounced_keys.update(
                    self._find_vpa_keys(hpa.target, hpa) if isinstance(hpa, HorizontalPodAutoscaler) else ()
                )
        elif isinstance(item, Namespace):  # It may have been paused or resumed; Trimtab's own pauses all.
            self._dirty_namespaces.add("" if item.name == self._own_namespace else item.name)
        elif isinstance(item, Node | ResourceQuota | LimitRange):
            self._dirty_namespaces.add(item.namespace)

    def on_record(self, record: Record) -> None:
        workload = self._sizer.on_record(record)
        if workload and isinstance(record.body, WorkloadBaseline):
            vpas = self._view.get_namespace(workload.namespace).find_autoscalers(VerticalPodAutoscaler, workload)
            self._debounced_keys.update((vpa.namespace, vpa.name) for vpa in vpas)
        is_immaterial = isinstance(record.body, Recommendation) and self._is_immaterial(record.body)
        if (
            (recommendation := self._recommendations.on_record(record))
            and recommendation.vpa_name
            and not is_immaterial
        ):
            self._queue.enqueue_key((recommendation.workload.namespace, recommendation.vpa_name))

    def reset_written_statuses(self) -> None:
        """Discard the write cache and reconcile every object, since another writer may have changed them."""
        self._written_statuses.clear()
        self._next_resync_s = self._next_namespace_scan_s = 0.0

    def compute_writes(self, now_s: float, limit: int) -> list[StatusWrite]:
        self._enqueue_due_keys(now_s)
        writes: list[StatusWrite] = []
        for name in list(islice(self._queue, _CHECKS_PER_ROUND)):
            if len(writes) >= limit:
                break
            self._queue.discard_key(name)
            if write := self._reconcile_status(name, now_s):
                writes.append(write)
        return writes

    def record_write(self, write: StatusWrite, now_s: float) -> None:
        """Cache `write`, which has succeeded or failed permanently."""
        if self._get_vpa(name := (write.vpa.namespace, write.vpa.name), write.vpa.uid):
            self._written_statuses[name] = (write.status, now_s)

    def requeue_write(self, write: StatusWrite) -> None:
        self._queue.enqueue_key((write.vpa.namespace, write.vpa.name))

    def _is_immaterial(self, recommendation: Recommendation) -> bool:
        """Return whether `recommendation` leaves the status as it is, which avoids the costly diagnosis."""
        name = (recommendation.workload.namespace, recommendation.vpa_name)
        previous, vpa = self._recommendations.get_by_vpa(*name), self._get_vpa(name)
        if previous is None or vpa is None or _get_trigger_key(previous) != _get_trigger_key(recommendation):
            return False
        current = self._written_statuses[name][0] if name in self._written_statuses else VpaStatus.from_vpa(vpa)
        return not is_material_change(current, current._replace(recommendations=recommendation.containers))

    def _on_vpa_change(self, change: Change, name: ObjectName) -> None:
        old_vpa, new_vpa = (vpa if isinstance(vpa, VerticalPodAutoscaler) else None for vpa in change)
        if old_vpa and new_vpa and (old_vpa.uid, old_vpa.generation) == (new_vpa.uid, new_vpa.generation):
            if name not in self._written_statuses:  # Otherwise the change is the cached write.
                self._queue.enqueue_key(name)
            return
        self._written_statuses.pop(name, None)
        self._queue.enqueue_key(name)
        for vpa in (old_vpa, new_vpa):  # Another VPA object may now govern the same pods, or no longer.
            self._debounced_keys.update(self._find_vpa_keys(vpa.target, vpa) if vpa and vpa.target else ())

    def _find_vpa_keys(
        self, workload: WorkloadId, item: Pod | Workload | VerticalPodAutoscaler | HorizontalPodAutoscaler
    ) -> list[ObjectName]:
        namespace = self._view.get_namespace(workload.namespace)
        if not namespace.get_objects(VerticalPodAutoscaler):
            return []
        vpas = namespace.find_autoscalers(VerticalPodAutoscaler, workload)
        if isinstance(item, Pod):
            vpas += namespace.find_selecting_objects(VerticalPodAutoscaler, item.labels)
        return [(vpa.namespace, vpa.name) for vpa in vpas]

    def _enqueue_due_keys(self, now_s: float) -> None:
        self._queue.fire_timers(now_s)
        if now_s >= self._next_flush_s and self._debounced_keys:
            self._queue.enqueue_keys(sorted(self._debounced_keys))
            self._debounced_keys, self._next_flush_s = set(), now_s + _DEBOUNCE_S
        if now_s >= self._next_resync_s:
            self._dirty_namespaces, self._next_resync_s = {""}, now_s + WRITE_CACHE_TTL_S
        if now_s >= self._next_namespace_scan_s and self._dirty_namespaces:
            names = self._list_vpa_keys(
                self._view.namespaces if "" in self._dirty_namespaces else sorted(self._dirty_namespaces)
            )
            self._queue.enqueue_keys(names)
            self._dirty_namespaces = set()
            self._next_namespace_scan_s = now_s + max(_DEBOUNCE_S, len(names) / _SCAN_CHECKS_PER_S)

    def _list_vpa_keys(self, namespaces: Iterable[str]) -> dict[ObjectName, None]:
        return {
            (namespace, name): None
            for namespace in namespaces
            for name in self._view.get_namespace(namespace).get_objects(VerticalPodAutoscaler)
        }

    def _get_vpa(self, name: ObjectName, uid: str | None = None) -> VerticalPodAutoscaler | None:
        vpa = self._view.get_namespace(name[0]).get_objects(VerticalPodAutoscaler).get(name[1])
        return vpa if vpa and uid in (None, vpa.uid) else None

    def _reconcile_external_status(self, vpa: VerticalPodAutoscaler, now_s: float) -> StatusWrite | None:
        current = VpaStatus.from_vpa(vpa)
        desired = build_external_status(current, self._sizer.diagnose_vpa(vpa, now_s), now_s)
        written, written_s = self._written_statuses.get((vpa.namespace, vpa.name), (None, 0.0))
        is_written = (
            written and len(written.conditions) == len(desired.conditions) and now_s - written_s < WRITE_CACHE_TTL_S
        )
        return None if desired == current or is_written else StatusWrite(vpa, desired)

    def _reconcile_status(self, name: ObjectName, now_s: float) -> StatusWrite | None:
        vpa = self._get_vpa(name)
        if vpa is None:
            return None
        if is_external_recommender(vpa.recommender):
            return self._reconcile_external_status(vpa, now_s)
        if is_initial_delay_active(self._view, vpa):
            self._queue.set_timer(name, max(vpa.created_s + vpa.initial_delay_s, now_s + _DEBOUNCE_S))
        recommendation = self._recommendations.get_by_vpa(*name)
        if recommendation and (vpa.validation_error or recommendation.vpa_uid != vpa.uid):
            recommendation = None
        if recommendation and recommendation.vpa_generation != vpa.generation:
            return None  # The recommender or the view has not seen the latest generation yet.
        current, written_s = self._written_statuses.get(name, (VpaStatus.from_vpa(vpa), now_s))
        if now_s - written_s >= WRITE_CACHE_TTL_S:
            current = VpaStatus.from_vpa(vpa)
            del self._written_statuses[name]
        desired = compute_desired_status(
            self._view, vpa, current, recommendation, self._sizer.diagnose_vpa(vpa, now_s), now_s
        )
        return StatusWrite(vpa, desired) if is_material_change(current, desired) else None


def _get_trigger_key(recommendation: Recommendation) -> object:
    """Return the fields, other than the sizes, that determine whether a resize is due."""
    flags = [(container.can_scale_down, container.oom_killed_s) for container in recommendation.containers]
    return recommendation.vpa_uid, recommendation.vpa_generation, flags
