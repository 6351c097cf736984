"""The recommender service: consumes usage samples and OOM kills, and publishes recommendations."""

from collections.abc import Callable, Iterable

import structlog

from trimtab.api.autoscaling import HorizontalPodAutoscaler, VerticalPodAutoscaler, VpaCheckpoint
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import KubeObject, Pod, Workload, WorkloadId
from trimtab.api.records import OomKill, Recommendation, Record, RecordBody, Tombstone, UsageBatch, WorkloadBaseline
from trimtab.api.topics import Topic
from trimtab.autoscaling.implicit_vpa import has_policy_metadata_changed
from trimtab.autoscaling.policy import is_resize_supported, list_served_vpas
from trimtab.cluster.compacted_table import CompactedTable, OverwriteReconciler
from trimtab.cluster.namespace_view import update_dict_index
from trimtab.cluster.sizing_groups import get_group_id, is_daemon_pod, is_job_group, list_group_members
from trimtab.cluster.view import Change
from trimtab.errors import InvalidInputError
from trimtab.sizing.checkpoint import import_checkpoint
from trimtab.sizing.model import SeriesKey, SizingModel
from trimtab.sizing.snapshot import merge_models, restore_baselines, restore_model, save_model
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab.workqueue import WorkQueue
from trimtab_recommender.backfill import Backfill, SharedPrometheusSource
from trimtab_recommender.baselines import BaselineTracker
from trimtab_recommender.history_keys import format_workload_key, get_history_key, get_node_type_key, parse_workload_key
from trimtab_recommender.hpa_controller import HpaController, apply_hpa_sizing
from trimtab_recommender.recommendation_builder import RecommendationScope, build_recommendations, is_significant_change
from trimtab_recommender.retention import has_workload, prune_expired_state
from trimtab_recommender.sample_buffer import CLOCK_SKEW_S, SampleBuffer
from trimtab_recommender.vpa_lookup import apply_tuning, get_algorithm_name, list_vpa_workloads

log = structlog.get_logger()

_MAX_BUFFERED_SAMPLES = 20_000
_MAX_WORKLOADS_PER_CALL = 400  # In each stage of `compute_decisions`, since the webhook may share the event loop.
_PRUNE_INTERVAL_S = 60


class Recommender(Processor):
    input_topics = frozenset({Topic.METRICS, Topic.RECOMMENDATIONS})
    is_partitioned = True

    def __init__(self, context: ProcessorContext, prometheus: SharedPrometheusSource | None = None) -> None:
        super().__init__(context)
        self._backfill = Backfill(self, prometheus) if prometheus else None
        self.model = SizingModel(self.settings.algorithm, self.settings.safety)
        self.backfilled_namespaces: set[str] = set()
        self._sample_buffer = SampleBuffer()
        self._published = CompactedTable(Recommendation)
        self._reconciler = OverwriteReconciler(self._published)
        self._baselines = BaselineTracker(self.view, self.settings)
        self._hpa_controller = HpaController(self.view, self.settings)
        self._supports_resize = True
        self._dirty_workloads = WorkQueue[WorkloadId]()  # Their recommendations may have changed.
        self._tuning_queue = WorkQueue[WorkloadId]()  # Their tuning may have changed.
        self._vpa_match_queue = WorkQueue[tuple[str, str]]()  # VPA objects that may have gained or lost a workload.
        self._pending_checkpoints: dict[tuple[str, str], dict[str, VpaCheckpoint]] = {}  # By VPA object, then by name.
        self._checkpoint_queue = WorkQueue[tuple[str, str]]()
        self._last_prune_s: float | None = None

    def on_change(self, change: Change) -> None:
        cluster_object = change.object
        if not isinstance(cluster_object, Pod):
            self._baselines.on_change(change)
        elif change.new and (change.old is None or change.old.uid != cluster_object.uid):
            self._baselines.on_new_pod(cluster_object)
        if has_policy_metadata_changed(change):
            self._on_policy_metadata_change(cluster_object)
        if isinstance(cluster_object, VerticalPodAutoscaler):
            self._on_vpa_change(change)
        elif isinstance(cluster_object, HorizontalPodAutoscaler):
            if target := self.view.get_workload(cluster_object.target):
                self._tuning_queue.enqueue_key(self.view.get_workload_id(target))
        elif isinstance(cluster_object, VpaCheckpoint):
            vpa_key = cluster_object.namespace, cluster_object.vpa_name
            checkpoint = cluster_object if change.new else None
            update_dict_index(self._pending_checkpoints, vpa_key, cluster_object.name, checkpoint)
            self._checkpoint_queue.enqueue_key(vpa_key)
        elif (
            isinstance(cluster_object, Workload)
            and cluster_object.owner is None
            and _get_comparison_key(change.old) != _get_comparison_key(change.new)
        ):
            self._tuning_queue.enqueue_key(self.view.get_workload_id(cluster_object))
        elif isinstance(cluster_object, Pod):
            self._baselines.on_pod_change(cluster_object)
            self._on_pod_change(change)

    def on_record(self, record: Record) -> None:
        if isinstance(record.body, UsageBatch | OomKill):
            sent_s = min(record.time_s, self.context.get_time_s() or record.time_s)
            self._sample_buffer.add_record(record.body, sent_s)
            self._baselines.canaries.on_usage(record.body)
            if self._backfill:
                self._backfill.buffer_live_record(record.body, sent_s)
            if len(self._sample_buffer) >= _MAX_BUFFERED_SAMPLES:
                self.update_model()
        elif self._last_prune_s is None:  # Before the first decision.
            self._baselines.on_initial_record(record)
            if published := self._published.on_record(record):
                self._dirty_workloads.enqueue_key(published.workload)
        # After the first decision, the topic should contain only this service's own records, possibly delayed.
        else:
            if isinstance(record.body, Recommendation | Tombstone):
                self._reconciler.observe_record(record.body)
            if isinstance(record.body, WorkloadBaseline | Tombstone):
                self._baselines.reconciler.observe_record(record.body)

    def on_records_lost(self, topic: Topic) -> None:
        if topic is Topic.RECOMMENDATIONS:
            self._reconciler.mark_all_lost()
            self._baselines.reconciler.mark_all_lost()

    def compute_decisions(self, now_s: float) -> Iterable[RecordBody]:
        """Compute the tuning, the baselines and the recommendations. Each stage waits for the previous one."""
        self.has_backlog = False
        if self.view.get_stale_reason(now_s, self.context.partition):
            return ()
        if self._supports_resize != is_resize_supported(self.view):
            self._supports_resize = not self._supports_resize
            self._tuning_queue.enqueue_keys(map(parse_workload_key, self.model.workloads))
        self._import_checkpoints(now_s)
        self._apply_queued_tuning(_MAX_WORKLOADS_PER_CALL)
        if self._tuning_queue:
            self.has_backlog = True
            return ()
        self.update_model()
        if self._last_prune_s is None or abs(now_s - self._last_prune_s) >= _PRUNE_INTERVAL_S:
            self._last_prune_s = now_s
            self._dirty_workloads.enqueue_keys(prune_expired_state(self.model, self.view, now_s))
            self._baselines.prune_expired(now_s, self._is_retained)
            self._hpa_controller.prune_plans(self._baselines.baselines)
        if self._baselines.dirty_count > _MAX_WORKLOADS_PER_CALL:
            self.has_backlog = True
            return self._baselines.compute_records(now_s, _MAX_WORKLOADS_PER_CALL)
        # Newest first, so that an OOM kill does not queue behind a cold start.
        newest_workloads = sorted(self._dirty_workloads.pop_newest_keys(_MAX_WORKLOADS_PER_CALL))
        workloads = dict.fromkeys((*self._hpa_controller.begin_cycle(), *newest_workloads))
        self._update_hpa_sizings(workloads, now_s)
        recommendations = self._reconciler.add_corrections(self._compute_records(sorted(workloads), now_s))
        self.has_backlog = bool(self._dirty_workloads)
        # A baseline restricts how a recommendation is applied, so it is published first.
        return [*self._baselines.compute_records(now_s), *recommendations]

    async def serve(self, publish: PublishFunction) -> None:
        if self._backfill:
            await self._backfill.run()
            self._backfill = None

    def is_idle(self, now_s: float) -> bool:
        return not (
            self.has_backlog
            or self._sample_buffer
            or self._dirty_workloads
            or self._tuning_queue
            or self._hpa_controller.deferred_workloads
            or (self._backfill and self._backfill.is_busy)
        )

    def create_snapshot(self) -> bytes:
        self.update_model()
        return save_model(self.model, self.backfilled_namespaces, self._baselines.baselines.values())

    def restore_snapshot(self, snapshot: bytes, includes_namespace: Callable[[str], bool] = lambda _: True) -> None:
        model, backfilled_namespaces = restore_model(snapshot, self.settings.algorithm, self.settings.safety)
        self.model = merge_models(self.model, model, lambda key: includes_namespace(parse_workload_key(key).namespace))
        self.backfilled_namespaces.update(filter(includes_namespace, backfilled_namespaces))
        baselines = restore_baselines(snapshot)
        self._baselines.restore_baselines(
            baseline for baseline in baselines if includes_namespace(baseline.workload.namespace)
        )
        self._tuning_queue.enqueue_keys(map(parse_workload_key, self.model.workloads))

    def update_model(self) -> None:
        """Apply the pending tuning changes and the buffered samples to the model."""
        self._apply_queued_tuning()
        if self._sample_buffer:
            for workload_key in self._sample_buffer.workloads:
                self._dirty_workloads.requeue_key(parse_workload_key(workload_key))
            self._sample_buffer.flush_to_model(self.model, self.view, self._apply_tuning)

    def apply_backfill(self, history_model: SizingModel, keys: list[SeriesKey], namespace: str) -> None:
        """Replace the series `keys` with those of `history_model`, and mark `namespace` as backfilled."""
        self.model.replace_series(history_model, keys)
        self.backfilled_namespaces.add(namespace)
        self._hpa_controller.invalidate_plans(parse_workload_key(workload) for workload, _ in keys)
        self._tuning_queue.enqueue_keys(parse_workload_key(workload) for workload, _ in keys)

    def _apply_queued_tuning(self, max_count: int | None = None) -> None:
        for namespace, name in self._vpa_match_queue.pop_all_keys():
            if vpa := self.view.get_namespace(namespace).get_objects(VerticalPodAutoscaler).get(name):
                self._tuning_queue.enqueue_keys(list_vpa_workloads(self.view, vpa))
            if published := self._published.get_by_vpa(namespace, name):
                self._tuning_queue.enqueue_key(published.workload)
        workloads = sorted(self._tuning_queue)[:max_count]
        self._apply_tuning(workloads)
        for workload in workloads:
            self._tuning_queue.discard_key(workload)
        self._dirty_workloads.enqueue_keys(workloads)

    def _update_hpa_sizings(self, workloads: Iterable[WorkloadId], now_s: float) -> None:
        for workload in workloads:
            baseline = self._baselines.baselines.get(workload)
            if baseline and (baseline.hpas or baseline.hpa_sizing):
                published = self._published.list_for_workload(workload)
                sizing = self._hpa_controller.compute_sizing(self.model, baseline, published, now_s)
                self._baselines.set_hpa_sizing(workload, sizing)

    def _is_retained(self, workload: WorkloadId) -> bool:
        """Return whether to keep the baseline of `workload`. It outlives a deletion as long as the usage history."""
        return format_workload_key(workload) in self.model.workloads or has_workload(self.view, workload)

    def _apply_tuning(self, workloads: Iterable[WorkloadId]) -> None:
        apply_tuning(self.model, self.view, self.settings, workloads)

    def _on_vpa_change(self, change: Change) -> None:
        if _get_comparison_key(change.old) == _get_comparison_key(change.new):
            return  # Only the status changed, which is derived from this service's output.
        vpa_key = change.object.namespace, change.object.name
        self._checkpoint_queue.enqueue_key(vpa_key)
        for vpa in change:
            if isinstance(vpa, VerticalPodAutoscaler):
                self._baselines.on_vpa_change(vpa)
        self._vpa_match_queue.enqueue_key(vpa_key)
        if isinstance(change.old, VerticalPodAutoscaler):
            self._tuning_queue.enqueue_keys(list_vpa_workloads(self.view, change.old))

    def _on_policy_metadata_change(self, item: KubeObject) -> None:
        workloads = []
        if isinstance(item, Pod | Workload):
            workloads = [self.view.get_workload_id(item)]
        elif isinstance(item, Namespace) and self.context.partition in (None, self.view.get_partition(item.name)):
            workloads = self.view.get_namespace(item.name).list_workload_ids(includes_empty=True)
        self._tuning_queue.enqueue_keys(workloads)
        self._baselines.enqueue_workloads(workloads)

    def _on_pod_change(self, change: Change) -> None:
        if isinstance(new_pod := change.new, Pod):
            key = get_history_key(self.model, self.view, self.view.get_workload_id(new_pod))
            self.model.on_pod_change(key, new_pod.name, new_pod.started_s)
            if is_daemon_pod(new_pod) and (type_key := get_node_type_key(self.view, key, new_pod.name)):
                self.model.on_pod_change(type_key, new_pod.name, new_pod.started_s)
        if change.old and change.new and change.old.labels == change.new.labels:
            return
        namespace = self.view.get_namespace(change.object.namespace)
        for pod in change:
            if not isinstance(pod, Pod):
                continue
            workload = namespace.get_workload_id(pod)
            if selecting_vpas := namespace.find_selecting_objects(VerticalPodAutoscaler, pod.labels):
                self._tuning_queue.enqueue_key(workload)
                self._vpa_match_queue.enqueue_keys((vpa.namespace, vpa.name) for vpa in selecting_vpas)
            elif change.new is None and not has_workload(self.view, workload):
                self._dirty_workloads.enqueue_key(workload)

    def _import_checkpoints(self, now_s: float) -> None:
        for namespace, name in sorted(self._pending_checkpoints.keys() & self._checkpoint_queue.pop_all_keys()):
            vpa = self.view.get_namespace(namespace).get_objects(VerticalPodAutoscaler).get(name)
            if vpa is None or not (workloads := list_vpa_workloads(self.view, vpa)):
                continue
            self._apply_tuning(workloads)
            self._tuning_queue.enqueue_keys(workloads)
            for checkpoint in self._pending_checkpoints.pop((namespace, name)).values():
                try:
                    for workload in workloads:
                        series_key = format_workload_key(workload), checkpoint.container
                        import_checkpoint(self.model, series_key, checkpoint, now_s + CLOCK_SKEW_S)
                except InvalidInputError as error:
                    log.warning("invalid checkpoint skipped", namespace=namespace, error=str(error))

    def _compute_records(self, workloads: list[WorkloadId], now_s: float) -> Iterable[Recommendation | Tombstone]:
        desired_recommendations: dict[WorkloadId, list[Recommendation]] = {}
        scopes_by_algorithm: dict[str, list[RecommendationScope]] = {}
        for workload, scopes in self._resolve_scopes(workloads).items():
            desired_recommendations[workload] = []
            for scope in scopes:
                scopes_by_algorithm.setdefault(get_algorithm_name(scope.vpa, self.model), []).append(scope)
        for algorithm, scopes in scopes_by_algorithm.items():
            tolerance = self.model.get_or_add_algorithm(algorithm).bounds_tolerance
            for current in build_recommendations(self.model, algorithm, scopes, now_s):
                current = apply_hpa_sizing(current, self._baselines.get_hpa_sizing(current.workload))
                published = self._published.list_for_workload(current.workload)
                previous = next((record for record in published if record.vpa_name == current.vpa_name), None)
                desired_recommendations[current.workload].append(
                    current if previous is None or is_significant_change(previous, current, tolerance) else previous
                )
        for workload, recommendations in desired_recommendations.items():
            yield from self._published.replace_for_workload(workload, recommendations)

    def _resolve_scopes(self, dirty_workloads: list[WorkloadId]) -> dict[WorkloadId, list[RecommendationScope]]:
        """Return the recommendation scopes by workload.

        A label selector's recommendation is keyed by its first matching workload, which is therefore included too.
        """
        scopes_by_workload: dict[WorkloadId, list[RecommendationScope]] = {}
        workloads_by_vpa: dict[tuple[str, str], list[WorkloadId]] = {}
        pending_workloads = dirty_workloads[::-1]
        while pending_workloads:
            workload = pending_workloads.pop()
            if workload in scopes_by_workload:
                continue
            scopes_by_workload[workload] = []
            for vpa in () if is_job_group(workload) else list_served_vpas(self.view, self.settings, workload):
                vpa_key = vpa.namespace, vpa.name
                workloads = workloads_by_vpa[vpa_key] = (
                    workloads_by_vpa.get(vpa_key) or list_vpa_workloads(self.view, vpa) or [workload]
                )
                if workloads[0] == workload:
                    scopes_by_workload[workload].append(self._build_scope(workloads, vpa))
                else:
                    pending_workloads.append(workloads[0])
            if not scopes_by_workload[workload] and self._has_informational_scope(workload):
                scopes_by_workload[workload].append(self._build_scope([workload], None))
            if (group := get_group_id(workload)) != workload:
                pending_workloads.append(group)
        return scopes_by_workload

    def _build_scope(self, workloads: list[WorkloadId], vpa: VerticalPodAutoscaler | None) -> RecommendationScope:
        return RecommendationScope(workloads, vpa, [get_history_key(self.model, self.view, item) for item in workloads])

    def _has_informational_scope(self, workload: WorkloadId) -> bool:
        """A group's recommendation sizes its next Job, whose pod may reach admission before the Job and its label.

        It is therefore withheld if the last Job is in mode Off, and stays withheld once that Job is deleted.
        """
        if not is_job_group(workload):
            return has_workload(self.view, workload)
        if members := list_group_members(self.view, workload):
            return any(vpa.update_mode != "Off" for vpa in list_served_vpas(self.view, self.settings, members[-1]))
        return bool(self._published.list_for_workload(workload))


def _get_comparison_key(cluster_object: object) -> object:
    """Return the fields of `cluster_object` that recommendations depend on."""
    if isinstance(cluster_object, VerticalPodAutoscaler):
        spec = (
            cluster_object.target,
            cluster_object.selector,
            cluster_object.update_mode,
            cluster_object.recommender,
            cluster_object.container_policies,
            cluster_object.validation_error,
        )
        return cluster_object.uid, cluster_object.generation, cluster_object.annotations, spec
    return (cluster_object.uid, cluster_object.template) if isinstance(cluster_object, Workload) else None
