"""Keeps each workload's baseline current, and publishes those that a sizing decision may need."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from trimtab.api.annotations import SIZE_REFUSED
from trimtab.api.autoscaling import HorizontalPodAutoscaler, VerticalPodAutoscaler
from trimtab.api.hpa import HpaSizing
from trimtab.api.objects import Pod, Workload, WorkloadId, get_base_kind
from trimtab.api.records import Record, Tombstone, WorkloadBaseline
from trimtab.autoscaling.baselines import compute_baseline, get_next_expiry_s, has_undeclared_container
from trimtab.autoscaling.implicit_vpa import build_implicit_vpa, has_implicit_vpas
from trimtab.cluster.compacted_table import CompactedTable, OverwriteReconciler
from trimtab.cluster.sizing_groups import get_group_id
from trimtab.cluster.view import Change, ClusterView
from trimtab.settings import Settings
from trimtab.workqueue import WorkQueue
from trimtab_recommender.canary_tracker import CanaryTracker


class BaselineTracker:
    def __init__(self, view: ClusterView, settings: Settings) -> None:
        self._view, self._settings = view, settings
        self.baselines: dict[WorkloadId, WorkloadBaseline] = {}
        self._published = CompactedTable(WorkloadBaseline)
        self.reconciler = OverwriteReconciler(self._published)
        self._dirty_workloads = WorkQueue[WorkloadId]()
        self.canaries = CanaryTracker(view, settings, self._dirty_workloads)

    def on_change(self, change: Change) -> None:
        old_object, new_object = change
        if (
            isinstance(old_object, Workload)
            and isinstance(new_object, Workload)
            and old_object.template == new_object.template
        ):
            return
        for changed_object in change:
            # A Job's template cannot change, and a CronJob's is known from the CronJob.
            if isinstance(changed_object, Workload) and changed_object.kind != "Job":
                self._dirty_workloads.enqueue_key(self._view.get_workload_id(changed_object))
            elif isinstance(changed_object, HorizontalPodAutoscaler) and changed_object.target.kind:
                target = self._view.get_workload(changed_object.target)
                workload = self._view.get_workload_id(target) if target else changed_object.target
                self._dirty_workloads.enqueue_key(workload)

    def on_pod_change(self, pod: Pod) -> None:
        if not has_implicit_vpas(self._view, self._settings, pod.namespace):
            return
        group = get_group_id(self._view.get_namespace(pod.namespace).get_admitted_workload_id(pod))
        if group not in self._dirty_workloads and self.canaries.is_affected_by(pod, self.baselines.get(group)):
            self._dirty_workloads.enqueue_key(group)

    def on_new_pod(self, pod: Pod) -> None:
        namespace = self._view.get_namespace(pod.namespace)
        workload = namespace.get_workload_id(pod)
        if get_base_kind(workload.kind) in ("Pod", "Job") or workload in self._dirty_workloads:
            return
        baseline = self.baselines.get(workload) or WorkloadBaseline(workload)
        is_informative = (
            baseline.refused_size or SIZE_REFUSED in pod.annotations or has_undeclared_container(baseline, pod)
        )
        if is_informative and self._is_sized(workload):
            self._dirty_workloads.enqueue_key(workload)

    def on_vpa_change(self, vpa: VerticalPodAutoscaler) -> None:
        """Enqueue the workloads of `vpa`, which was created, updated or deleted."""
        if vpa.target:
            self._dirty_workloads.enqueue_key(vpa.target)
        else:
            self._dirty_workloads.enqueue_keys(
                workload for workload in self.baselines if workload.namespace == vpa.namespace
            )

    def enqueue_workloads(self, workloads: Iterable[WorkloadId]) -> None:
        self._dirty_workloads.enqueue_keys(map(get_group_id, workloads))

    def get_hpa_sizing(self, workload: WorkloadId) -> HpaSizing | None:
        baseline = self.baselines.get(workload)
        return baseline.hpa_sizing if baseline else None

    def set_hpa_sizing(self, workload: WorkloadId, sizing: HpaSizing | None) -> None:
        if sizing != self.get_hpa_sizing(workload):
            self.baselines[workload] = replace(self.baselines[workload], hpa_sizing=sizing)
            self._dirty_workloads.enqueue_key(workload)

    def restore_baselines(self, baselines: Iterable[WorkloadBaseline]) -> None:
        for baseline in baselines:
            self._store_baseline(baseline.workload, self.baselines.get(baseline.workload, baseline))
            self._dirty_workloads.enqueue_key(baseline.workload)

    def on_initial_record(self, record: Record) -> None:
        """Apply a `record` from before the first decision. It overrides the snapshot, which is never newer."""
        if baseline := self._published.on_record(record):
            self._dirty_workloads.enqueue_key(baseline.workload)
            if baseline is record.body:
                self._store_baseline(baseline.workload, baseline)

    def prune_expired(self, now_s: float, is_retained: Callable[[WorkloadId], bool]) -> None:
        for workload, baseline in list(self.baselines.items()):
            if not is_retained(workload):
                self._store_baseline(workload, None)
            elif (get_next_expiry_s(baseline) or now_s) >= now_s:
                continue
            self._dirty_workloads.enqueue_key(workload)

    @property
    def dirty_count(self) -> int:
        return len(self._dirty_workloads)

    def compute_records(self, now_s: float, max_count: int | None = None) -> list[WorkloadBaseline | Tombstone]:
        """Update the baselines that may have changed, at most `max_count`, and return the records to publish."""
        records: list[WorkloadBaseline | Tombstone] = []
        self._dirty_workloads.fire_timers(now_s)
        for workload in sorted(self._dirty_workloads.pop_newest_keys(max_count or self.dirty_count)):
            namespace = self._view.get_namespace(workload.namespace)
            baseline = compute_baseline(namespace, workload, self.baselines.get(workload), now_s)
            baseline = self._update_canaries(workload, baseline, now_s)
            if baseline:
                self._store_baseline(workload, baseline)
            # A baseline that restricts sizing is always published, so that it precedes any new VPA object.
            is_needed = baseline and (baseline.canaries or self._is_sized(workload) or get_next_expiry_s(baseline))
            records += self._published.replace_for_workload(workload, [baseline] if baseline and is_needed else [])
        return self.reconciler.add_corrections(records)

    def _update_canaries(
        self, workload: WorkloadId, baseline: WorkloadBaseline | None, now_s: float
    ) -> WorkloadBaseline | None:
        if not (baseline and baseline.canaries) and not has_implicit_vpas(
            self._view, self._settings, workload.namespace
        ):
            return baseline
        current = baseline or WorkloadBaseline(workload)  # A group of Jobs has no template.
        canaries = self.canaries.compute_states(current, now_s)
        return baseline if canaries == current.canaries else replace(current, canaries=canaries)

    def _store_baseline(self, workload: WorkloadId, baseline: WorkloadBaseline | None) -> None:
        self.canaries.watch_trials(self.baselines.get(workload), baseline)
        if baseline:
            self.baselines[workload] = baseline
        else:
            del self.baselines[workload]

    def _is_sized(self, workload: WorkloadId) -> bool:
        namespace = self._view.get_namespace(workload.namespace)
        return bool(
            namespace.find_autoscalers(VerticalPodAutoscaler, workload)
            or namespace.has_selectors(VerticalPodAutoscaler)
            or build_implicit_vpa(self._view, self._settings, workload)
        )
