"""The `WorkloadRequests` of every workload, kept up to date in small batches."""

from collections.abc import Callable

from msgspec.structs import replace

from trimtab.analysis.accounting.dirty_workloads import list_affected_workloads, list_own_pods
from trimtab.analysis.accounting.totals_table import DailyTotalsTable
from trimtab.api.objects import Owner, Pod, WorkloadId, get_base_kind
from trimtab.api.records import AdmissionAck, DailyTotals, EffectiveSettings, Recommendation, Record
from trimtab.autoscaling.accounting import WorkloadRequests, compute_workload_requests, group_pods
from trimtab.autoscaling.forecast import SizeForecaster, is_batch_pod
from trimtab.cluster.namespace_view import update_dict_index
from trimtab.cluster.savings import compute_mean_pod_count
from trimtab.cluster.sizing_groups import get_group_id
from trimtab.cluster.view import Change, ClusterView
from trimtab.cluster.webhook_monitor import WebhookMonitor
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.settings import Settings
from trimtab.units import DAY_S
from trimtab.workqueue import WorkQueue

_WORKLOADS_PER_BATCH = 100
# A forecast also depends on the time, quotas, PDBs and nodes, whose changes invalidate nothing.
_MIN_TTL_S = 30.0
_TTL_PER_WORKLOAD_S = 0.06


class RequestCache:
    def __init__(
        self, view: ClusterView, settings: Settings, on_refresh: Callable[[WorkloadId], None] = lambda workload: None
    ) -> None:
        """`on_refresh` receives each workload whose requests have changed."""
        self._view, self._on_refresh = view, on_refresh
        self._forecaster = SizeForecaster(view, settings)
        self._admission_acks = AdmissionAcks()
        self.webhook_monitor = WebhookMonitor()
        self._is_admission_live = False
        self.daily_totals = DailyTotalsTable(dry_run=settings.dry_run)
        self.by_workload: dict[WorkloadId, WorkloadRequests] = {}  # Out of date for the keys in `dirty_workloads`.
        self.dirty_workloads = WorkQueue[WorkloadId]()
        self._expired_workloads: list[WorkloadId] = []
        self._expired_s = 0.0
        self._running_jobs: dict[WorkloadId, dict[WorkloadId, bool]] = {}  # By group.

    def on_change(self, change: Change) -> None:
        self.webhook_monitor.on_change(change, self._forecaster.settings)
        own_namespace = self._forecaster.settings.namespace
        self.dirty_workloads.enqueue_keys(list_affected_workloads(self._view, change, self.by_workload, own_namespace))

    def on_record(self, record: Record) -> None:
        body = record.body
        if isinstance(body, DailyTotals):
            self.daily_totals.apply_totals(body)
        elif isinstance(body, EffectiveSettings):
            if body.settings != self._forecaster.settings:
                self._forecaster = SizeForecaster(self._view, body.settings, self._forecaster.store)
                self.dirty_workloads.enqueue_keys(self.by_workload)
        elif workload := self._forecaster.on_record(record):
            self.dirty_workloads.enqueue_keys(body.list_workloads() if isinstance(body, Recommendation) else [workload])
            self.dirty_workloads.enqueue_keys(self._running_jobs.get(workload, ()))
        else:
            self._admission_acks.on_record(record)
            if isinstance(body, AdmissionAck):
                self.webhook_monitor.record_ack(body, record.time_s)

    def get_requests(self, workload: WorkloadId, now_s: float) -> WorkloadRequests | None:
        """Return the current requests of `workload`, or `None` if it runs no pod and is no CronJob."""
        if workload in self.dirty_workloads:
            self._refresh_workload(workload, now_s)
        return self.by_workload.get(workload)

    def check_admission(self, now_s: float) -> None:
        """If admission has started or stopped serving, invalidate the workloads that have a change outstanding."""
        live_acks = self._admission_acks.list_live_acks(now_s)
        is_serving = bool(live_acks) and self.webhook_monitor.find_bypassing_pod(live_acks) is None
        if self._is_admission_live != is_serving:
            self._is_admission_live = is_serving
            self.dirty_workloads.enqueue_keys(
                workload
                for workload, requests in self.by_workload.items()
                if not requests.current == requests.planned == requests.possible
            )

    def refresh_batch(self, now_s: float) -> None:
        """Recompute at most `_WORKLOADS_PER_BATCH` workloads: the dirty ones first, then the expired ones."""
        self.check_admission(now_s)
        ttl_s = max(_MIN_TTL_S, _TTL_PER_WORKLOAD_S * len(self.by_workload))
        if not self._expired_workloads and now_s >= self._expired_s + ttl_s:
            self._expired_workloads, self._expired_s = list(self.by_workload), now_s
        for _ in range(_WORKLOADS_PER_BATCH):
            if self.dirty_workloads:
                self._refresh_workload(next(iter(self.dirty_workloads)), now_s)
            elif self._expired_workloads:
                self._refresh_workload(self._expired_workloads.pop(), now_s)
            else:
                return

    def _refresh_workload(self, workload: WorkloadId, now_s: float) -> None:
        self.dirty_workloads.discard_key(workload)
        requests = self._compute_requests(workload, now_s)
        if requests is None:
            self.by_workload.pop(workload, None)
        elif requests != self.by_workload.get(workload):
            self.by_workload[workload] = requests
            self._on_refresh(workload)

    def _compute_requests(self, workload: WorkloadId, now_s: float) -> WorkloadRequests | None:
        all_pods = list_own_pods(self._view, workload)
        pods, weight, kind = [pod for pod in all_pods if pod.is_active], 1.0, get_base_kind(workload.kind)
        if kind == "Job":
            self._track_job(workload, is_running=bool(pods))
        elif kind == "CronJob" and not pods:
            pods = self._build_next_pods(workload, all_pods)
        if pods and is_batch_pod(pods[0]):
            weight = self._compute_mean_pod_count(workload, pods, now_s) / len(pods)
        if not pods:
            return None
        groups = group_pods(self._view, self._forecaster, workload, pods, weight)
        return compute_workload_requests(
            self._forecaster, workload, groups, now_s, is_admission_live=self._is_admission_live
        )

    def _track_job(self, job: WorkloadId, *, is_running: bool) -> None:
        group = get_group_id(job)
        if is_running != (job in self._running_jobs.get(group, ())):
            update_dict_index(self._running_jobs, group, job, is_running or None)
            self.dirty_workloads.enqueue_keys(other for other in self._running_jobs.get(group, ()) if other != job)

    def _build_next_pods(self, cron_job: WorkloadId, finished_pods: list[Pod]) -> list[Pod]:
        """Return a pod that stands for the runs of an idle CronJob: the last one, else its template."""
        if finished_pods:
            pod = max(finished_pods, key=lambda pod: pod.created_s)
            return [replace(pod, phase="Running", terminating=False, started_s=None)]
        owner = self._view.get_workload(cron_job)
        if owner is None or owner.template is None or self._view.get_workload_id(owner) != cron_job:
            return []
        job = Owner("Job", f"{owner.name}-0", "")
        return [
            Pod(name=job.name, namespace=owner.namespace, labels=owner.template_labels, spec=owner.template, owner=job)
        ]

    def _compute_mean_pod_count(self, workload: WorkloadId, pods: list[Pod], now_s: float) -> float:
        """Return the mean over time. The running Jobs of one group share that of the group."""
        group = get_group_id(workload)
        recorded_s, history_s = self.daily_totals.get_batch_history(group, int(now_s // DAY_S))
        ages_s = [max(now_s - pod.started_s, 0) for pod in pods if pod.started_s is not None]
        return max(
            compute_mean_pod_count(recorded_s, history_s) / (len(self._running_jobs.get(group, ())) or 1),
            sum(compute_mean_pod_count(age_s, max(age_s, history_s)) for age_s in ages_s),
        )
