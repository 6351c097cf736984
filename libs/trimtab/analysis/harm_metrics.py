"""The gauges behind the alerts on harm that Trimtab may have done, and on what keeps it from acting.

A scrape reads only the objects that are failing, paused or refused, so its cost does not grow with a healthy cluster.
"""

from collections import Counter
from collections.abc import Iterator

from trimtab import telemetry
from trimtab.api.annotations import PAUSED, is_annotation_enabled
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import RESOURCES, ContainerStatus, Pod, PodSpec, Workload
from trimtab.api.records import (
    Action,
    AdmissionAck,
    EffectiveSettings,
    GateStatus,
    Record,
    RecordBody,
    WorkloadBaseline,
)
from trimtab.api.surge_actions import is_rollback
from trimtab.api.topics import Topic
from trimtab.autoscaling.refused_sizes import find_refused_size, get_creation_key
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.original_resources import decode_originals, restore_originals
from trimtab.cluster.pod_resources import build_spec, get_containers_by_name
from trimtab.cluster.view import Change
from trimtab.cluster.webhook_monitor import WebhookMonitor
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.disruption.checks.circuit_breaker import CircuitBreaker
from trimtab.stream.processor import Processor, ProcessorContext
from trimtab.units import DAY_S, HOUR_S

_ATTRIBUTION_WINDOW_S = DAY_S  # A failure within this time of a decrease may be caused by it.
_RECENT_S = HOUR_S  # How long an OOM kill, a refused size or a rollback counts.
_PRUNE_INTERVAL_S = 60.0


class HarmMetricsCollector(Processor):
    input_topics = frozenset({Topic.ACTIONS, Topic.ACKS, Topic.RECOMMENDATIONS})
    lookback_s = {Topic.ACTIONS: float(_ATTRIBUTION_WINDOW_S)}

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self._exports_namespaces = self.settings.namespace_metrics
        self._started_s = self._last_pruned_s = context.get_time_s()
        self._history, self._acks, self._webhook_monitor = ActionHistory(), AdmissionAcks(), WebhookMonitor()
        self._baselines, self._gate_statuses = CompactedTable(WorkloadBaseline), CompactedTable(GateStatus)
        self._failed_pods: dict[tuple[str, str], Pod] = {}  # Those with an OOM kill or a crash loop, by name.
        self._paused_objects: set[tuple[str, str, str]] = set()  # The kind, namespace and name of each.
        self._decrease_times_s: dict[str, float] = {}  # Of the last in-place decrease, by pod UID.
        self._rollback_times_s: dict[str, float] = {}  # By action ID.

    def on_change(self, change: Change) -> None:
        self._webhook_monitor.on_change(change, self.settings)
        item, exists = change.object, change.new is not None
        if isinstance(item, Pod):
            if exists and any(map(_has_failed, item.container_statuses)):
                self._failed_pods[item.namespace, item.name] = item
            else:
                self._failed_pods.pop((item.namespace, item.name), None)
            if not exists:
                self._history.delete_pod_entries(item.uid)
        elif isinstance(item, Namespace) or (isinstance(item, Workload) and item.owner is None):
            is_paused = exists and is_annotation_enabled(item.annotations, PAUSED)
            update_set = self._paused_objects.add if is_paused else self._paused_objects.discard
            update_set((item.kind, item.namespace, item.name))

    def on_record(self, record: Record) -> None:
        body = record.body
        if isinstance(body, Action):
            if body.dry_run == self.settings.dry_run:
                self._record_action(body, record.time_s)
        elif isinstance(body, EffectiveSettings):
            self.settings = body.settings
        elif not (self._baselines.on_record(record) or self._gate_statuses.on_record(record)):
            self._acks.on_record(record)
            if isinstance(body, AdmissionAck):
                self._webhook_monitor.record_ack(body, record.time_s)

    def _record_action(self, action: Action, time_s: float) -> None:
        self._history.record_action(action, time_s)
        if is_rollback(action):
            self._rollback_times_s.setdefault(action.id, time_s)
        if action.phase != "done":
            return
        if action.verb == "resize" and _is_decrease(build_spec(action.old_sizes), build_spec(action.sizes)):
            self._decrease_times_s[action.pod_uid] = action.started_s
        if self._exports_namespaces and time_s >= self._started_s:
            telemetry.NAMESPACE_ACTIONS.labels(action.workload.namespace, action.verb).inc()

    def compute_decisions(self, now_s: float) -> tuple[RecordBody, ...]:
        if now_s >= self._last_pruned_s + _PRUNE_INTERVAL_S:
            self._last_pruned_s = now_s
            self._history.prune_expired(now_s)
            self._decrease_times_s = _select_later(self._decrease_times_s, now_s - _ATTRIBUTION_WINDOW_S)
            self._rollback_times_s = _select_later(self._rollback_times_s, now_s - _RECENT_S)
        return ()

    def update_gauges(self, now_s: float) -> None:
        failure_counts = Counter(self._iter_failures(now_s))
        for cause in ("oom-kill", "crash-loop"):
            telemetry.FAILING_PODS.labels(cause).set(_sum_over_namespaces(failure_counts)[(cause,)])
        blocked_counts: Counter[tuple[str, ...]] = Counter(
            (status.workload.namespace, code)
            for *_, status in self._gate_statuses.by_workload.values()
            if status.expires_s > now_s
            for code in {refusal.code for refusal in status.refusals.values()}
        )
        telemetry.replace_series(telemetry.BLOCKED_WORKLOADS, _sum_over_namespaces(blocked_counts))
        if self._exports_namespaces:
            telemetry.replace_series(telemetry.NAMESPACE_FAILING_PODS, failure_counts)
            telemetry.replace_series(telemetry.NAMESPACE_BLOCKED_WORKLOADS, blocked_counts)
        telemetry.SIZE_REFUSED_WORKLOADS.set(self._count_refused_sizes(now_s))
        bypassing_pod = self._webhook_monitor.find_bypassing_pod(self._acks.list_live_acks(now_s))
        telemetry.WEBHOOK_UNREACHABLE.set(bypassing_pod is not None)
        refusal = CircuitBreaker(self.view, self.settings, self._history).check_health(now_s)
        telemetry.BREAKER_OPEN.set(refusal is not None and refusal.code == "breaker")
        self._update_rollback_gauge(now_s)
        self._update_pause_gauge()

    def _iter_failures(self, now_s: float) -> Iterator[tuple[str, ...]]:
        """Yield the namespace and the cause for each pod that has failed since Trimtab lowered its size."""
        for pod in self._failed_pods.values():
            decreased_s = self._decrease_times_s.get(pod.uid)
            if decreased_s is None and _is_decrease(restore_originals(pod.spec, decode_originals(pod)), pod.spec):
                decreased_s = pod.created_s
            if decreased_s is None or decreased_s < now_s - _ATTRIBUTION_WINDOW_S:
                continue
            earliest_s = max(decreased_s // 1, now_s - _RECENT_S)  # A container's status has whole seconds.
            if any((status.oom_killed_s or status.evicted_s or 0) >= earliest_s for status in pod.container_statuses):
                yield pod.namespace, "oom-kill"
            elif any(status.waiting_reason == "CrashLoopBackOff" for status in pod.container_statuses):
                yield pod.namespace, "crash-loop"

    def _count_refused_sizes(self, now_s: float) -> int:
        refused_sizes = (
            find_refused_size(namespace, workload, "")
            for namespace in self.view.namespaces.values()
            for workload in {get_creation_key(namespace, pod) for pod in namespace.size_refused_pods.values()}
        )
        return sum(size is not None and size.refused_s > now_s - _RECENT_S for size in refused_sizes)

    def _update_rollback_gauge(self, now_s: float) -> None:
        baselines = [baseline for baselines in self._baselines.by_workload.values() for baseline in baselines]
        floors = (floor for baseline in baselines for canary in baseline.canaries for floor in canary.floors)
        hpa_phases = [baseline.hpa_sizing.phase for baseline in baselines if baseline.hpa_sizing]
        telemetry.ROLLBACKS.labels("surge").set(len(_select_later(self._rollback_times_s, now_s - _RECENT_S)))
        telemetry.ROLLBACKS.labels("canary").set(sum(floor.retry_s is not None for floor in floors))
        telemetry.ROLLBACKS.labels("hpa-step").set(hpa_phases.count("reverted"))

    def _update_pause_gauge(self) -> None:
        scopes = [
            "workload" if namespace else "cluster" if name == self.settings.namespace else "namespace"
            for _, namespace, name in self._paused_objects
        ]
        for scope in ("cluster", "namespace", "workload"):
            telemetry.PAUSED.labels(scope).set(scopes.count(scope))


def _has_failed(status: ContainerStatus) -> bool:
    return bool(status.oom_killed_s or status.evicted_s) or status.waiting_reason == "CrashLoopBackOff"


def _is_decrease(old_spec: PodSpec, new_spec: PodSpec) -> bool:
    """Return whether any request or limit is lower in `new_spec` than in `old_spec`."""
    old_containers = get_containers_by_name(old_spec)
    return any(
        0 < (new_amounts.get_amount(resource) or 0) < (old_amounts.get_amount(resource) or 0)
        for container in new_spec.containers
        if (old_container := old_containers.get(container.name))
        for old_amounts, new_amounts in (
            (old_container.requests, container.requests),
            (old_container.limits, container.limits),
        )
        for resource in RESOURCES
    )


def _select_later(times_s: dict[str, float], earliest_s: float) -> dict[str, float]:
    return {key: time_s for key, time_s in times_s.items() if time_s > earliest_s}


def _sum_over_namespaces(counts: Counter[tuple[str, ...]]) -> Counter[tuple[str, ...]]:
    """Return `counts` without the first label of each key."""
    return Counter(labels[1:] for labels in counts.elements())
