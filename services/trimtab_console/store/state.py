"""Routes the console's input to its stores. Input only invalidates; derived values are computed on request."""

from trimtab.analysis.accounting.request_cache import RequestCache
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Node
from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import Pod, Workload, WorkloadId
from trimtab.api.records import Action, DeadLetter, EffectiveSettings, OomKill, Proposal, Record, UsageBatch
from trimtab.cluster.view import Change, ClusterView
from trimtab.scheduling.cache import SchedulerCache
from trimtab.settings import Settings
from trimtab.stream.time_slice import wait_for_time_slice
from trimtab_console.store.activity import ActivityStore
from trimtab_console.store.pod_summary import PodSummary, PodSummaryCache
from trimtab_console.store.policy_limits import list_policy_limits
from trimtab_console.store.row_cache import WorkloadRowCache
from trimtab_console.store.sizing import SizingStore
from trimtab_console.store.usage_history import CurrentUsage, UsageHistory
from trimtab_console.store.workload_rows import WorkloadRow, WorkloadRowInputs, build_workload_row
from trimtab_console.store.workload_search import DeletedPodIndex

_MAINTENANCE_INTERVAL_S = 1.0
_PRUNE_INTERVAL_S = 300.0
_FORECASTS_PER_YIELD = 25  # about ten milliseconds of work


class ConsoleState:
    def __init__(self, view: ClusterView, settings: Settings) -> None:
        self.view, self.settings = view, settings
        self.scheduler_cache = SchedulerCache(view)
        self.usage = UsageHistory()
        self.activity = ActivityStore()
        self.deleted_pods = DeletedPodIndex()
        self.summaries = PodSummaryCache(view, self._on_summary_refresh)
        self.sizing = SizingStore(view, settings, self.summaries)
        self.row_cache = WorkloadRowCache(self.summaries, self.build_row)
        self.requests = RequestCache(view, settings, lambda workload: self.row_cache.dirty_workloads.add(workload))
        self._zones: dict[str, bool] | None = None  # whether each has a Ready node
        self._last_maintenance_s = self._last_prune_s = 0.0

    def on_change(self, change: Change) -> None:
        self.requests.on_change(change)
        old_object, new_object = change
        summaries = self.summaries
        if isinstance(old_object, Pod) and (new_object is None or new_object.uid != old_object.uid):
            self.activity.action_history.delete_pod_entries(old_object.uid)
            self.deleted_pods.add_pod(old_object.name, self.view.get_workload_id(old_object))
        for changed_object in change:
            if isinstance(changed_object, Pod | Workload):
                summaries.dirty_workloads.enqueue_key(self.view.get_workload_id(changed_object))
                # While its owner is absent from the view, an object is summarized under its own name.
                own_id = WorkloadId(changed_object.namespace, changed_object.kind, changed_object.name)
                if own_id in summaries.by_workload:
                    summaries.dirty_workloads.enqueue_key(own_id)
            elif isinstance(changed_object, VerticalPodAutoscaler) and changed_object.target:
                summaries.dirty_workloads.enqueue_key(changed_object.target)
            elif isinstance(changed_object, Node):
                self._zones = None

    def on_record(self, record: Record) -> None:
        self.requests.on_record(record)
        body = record.body
        if isinstance(body, UsageBatch):
            self.usage.add_batch(body, record.time_s)
            self.row_cache.dirty_namespaces.add(body.namespace)
        elif isinstance(body, Action):
            self.activity.record_action(body, record.time_s)
            if body.verb in ("evict", "remove") and body.phase == "done":  # Perhaps before this process started.
                self.deleted_pods.add_pod(body.pod, body.workload)
        elif isinstance(body, OomKill):
            self.activity.event_log.record_oom_kill(body)
            self.row_cache.dirty_workloads.add(body.workload)
        elif isinstance(body, Proposal):
            self.activity.record_proposal(body, record.time_s)
        elif isinstance(body, EffectiveSettings):
            # The evictor's settings determine its actions, so they override the console's own flags.
            if body.settings != self.settings:
                self.settings = body.settings
                self.sizing.apply_settings(body.settings)
        elif isinstance(body, DeadLetter):
            self.activity.record_dead_letter(body)
        else:
            self.activity.apply_ack_record(record)
            if violation := self.activity.update_violations(record):
                self.row_cache.dirty_workloads.add(violation.workload)
            self.row_cache.dirty_workloads.update(self.sizing.apply_record(record))

    def _on_summary_refresh(self, workload: WorkloadId, summary: PodSummary | None, now_s: float) -> None:
        if summary:
            self.sizing.record_summary(workload, summary, now_s)
            self.row_cache.dirty_workloads.add(workload)
        else:
            self.row_cache.delete_row(workload)

    def run_maintenance(self, now_s: float) -> None:
        """Refresh one batch of summaries and prune expired data, each at most once per interval."""
        if now_s < self._last_maintenance_s + _MAINTENANCE_INTERVAL_S:
            return
        self._last_maintenance_s = now_s
        self.summaries.refresh_batch(now_s)
        self.requests.refresh_batch(now_s)
        # A view that is still loading lacks the workloads whose history a snapshot has restored.
        if now_s >= self._last_prune_s + _PRUNE_INTERVAL_S and not self.view.get_stale_reason(now_s):
            self._last_prune_s = now_s
            self.usage.prune_expired(now_s, self.summaries.has_workload)
            self.sizing.prune_deleted()
            self.activity.prune_expired(now_s)
            self.row_cache.prune_dirty_keys(self.view.namespaces.keys())

    async def refresh_requests(self, now_s: float) -> None:
        """Bring `requests` up to date in batches, since the admission webhook may share the event loop."""
        self.requests.check_admission(now_s)
        for count, workload in enumerate(list(self.requests.dirty_workloads), 1):
            self.requests.get_requests(workload, now_s)
            if count % _FORECASTS_PER_YIELD == 0:
                await wait_for_time_slice()

    async def list_rows(self, now_s: float) -> list[WorkloadRow]:
        await self.refresh_requests(now_s)
        return await self.row_cache.list_rows(now_s)

    def build_row(self, workload: WorkloadId, now_s: float) -> WorkloadRow | None:
        """Return the table row of `workload`, or `None` if it has no active pod."""
        summary, requests = self.summaries.get_summary(workload, now_s), self.requests.get_requests(workload, now_s)
        if summary is None or requests is None:
            return None
        vpa, recommendations = self.sizing.find_vpa(workload), self.sizing.get_recommendations(workload)
        usage = self.get_container_usage(workload, summary, now_s)
        inputs = WorkloadRowInputs(
            workload,
            summary,
            recommendations=recommendations,
            requests=requests,
            usage=usage,
            update_mode=vpa.update_mode if vpa else "",
            is_skewed=workload in self.activity.violations.by_workload,
            last_oom_kill_s=self.activity.event_log.get_last_oom_kill_s(workload),
            is_multi_zone_cluster=len(self._get_zones()) > 1,
            policy_limits=list_policy_limits(vpa, summary.iter_containers(), recommendations, usage),
        )
        return build_workload_row(inputs, now_s)

    def get_container_usage(self, workload: WorkloadId, summary: PodSummary, now_s: float) -> dict[str, CurrentUsage]:
        return {
            container.name: usage
            for container in summary.iter_containers()
            if (usage := self.usage.get_current_usage(workload, container.name, now_s))
        }

    def list_zones(self) -> list[str]:
        return list(self._get_zones())

    def list_down_zones(self) -> list[str]:
        """Return the zones that have nodes, none of which is Ready."""
        return [zone for zone, has_ready_node in self._get_zones().items() if not has_ready_node]

    def _get_zones(self) -> dict[str, bool]:
        if self._zones is None:
            states = {(zone, node.ready) for node in self.view.nodes.values() if (zone := node.labels.get(ZONE_LABEL))}
            self._zones = dict(sorted(states))  # True sorts last, so it overwrites False.
        return self._zones
