"""The gauges of the cluster's requests."""

from trimtab import telemetry
from trimtab.analysis.accounting.request_cache import RequestCache
from trimtab.api.records import Record, RecordBody
from trimtab.api.topics import Topic
from trimtab.autoscaling.accounting import WorkloadRequests, sum_amounts
from trimtab.cluster.view import Change
from trimtab.stream.metrics import ClusterMetricsCollector
from trimtab.stream.processor import ProcessorContext

_REFRESH_INTERVAL_S = 1.0
_TOTAL_LABELS = {"original": "original", "current": "requested", "planned": "planned", "possible": "advised"}
_GAUGES = {
    "original": telemetry.ORIGINAL_RESOURCES,
    "current": telemetry.REQUESTED_RESOURCES,
    "planned": telemetry.PLANNED_RESOURCES,
    "possible": telemetry.RECOMMENDED_RESOURCES,
}


class RequestMetricsCollector(ClusterMetricsCollector):
    """Adds the totals of the workloads that have a recommendation. It computes nothing before the first scrape."""

    input_topics = ClusterMetricsCollector.input_topics | {Topic.RECOMMENDATIONS, Topic.ACKS}

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self.requests = RequestCache(context.view, context.settings)
        self._is_scraped = self._is_complete = False
        self._refreshed_s = 0.0

    def on_change(self, change: Change) -> None:
        super().on_change(change)
        if self._is_scraped:
            self.requests.on_change(change)
        else:
            self.requests.webhook_monitor.on_change(change, self.settings)

    def on_record(self, record: Record) -> None:
        super().on_record(record)
        self.requests.on_record(record)

    def compute_decisions(self, now_s: float) -> tuple[RecordBody, ...]:
        if self._is_scraped and now_s >= self._refreshed_s + _REFRESH_INTERVAL_S:
            self._refresh_requests(now_s)
        elif not self._is_scraped:
            self.requests.dirty_workloads.pop_all_keys()
        return ()

    def update_gauges(self, now_s: float) -> None:
        super().update_gauges(now_s)
        if not self._is_scraped:
            self._is_scraped = True
            for namespace in self.view.namespaces.values():
                self.requests.dirty_workloads.enqueue_keys(namespace.list_workload_ids(includes_empty=True))
        self._refresh_requests(now_s)
        if not self._is_complete:  # A partial sum would look like a drop in requests.
            return
        workloads = [requests for requests in self.requests.by_workload.values() if requests.has_recommendation]
        for name, gauge in _GAUGES.items():
            total = sum_amounts(getattr(requests, name) for requests in workloads)
            gauge.labels("cpu").set(total.cpu_millicores / 1000)
            gauge.labels("memory").set(total.memory_bytes)
        if self.settings.namespace_metrics:
            self._update_namespace_gauge()

    def _update_namespace_gauge(self) -> None:
        by_namespace: dict[str, list[WorkloadRequests]] = {}
        for workload, requests in self.requests.by_workload.items():
            if requests.has_recommendation:
                by_namespace.setdefault(workload.namespace, []).append(requests)
        values: dict[tuple[str, ...], float] = {}
        for namespace, workloads in by_namespace.items():
            for name, label in _TOTAL_LABELS.items():
                total = sum_amounts(getattr(requests, name) for requests in workloads)
                values[namespace, "cpu", label] = total.cpu_millicores / 1000
                values[namespace, "memory", label] = total.memory_bytes
        telemetry.replace_series(telemetry.NAMESPACE_REQUESTS, values)

    def _refresh_requests(self, now_s: float) -> None:
        self._refreshed_s = now_s
        self.requests.refresh_batch(now_s)
        self._is_complete |= not self.requests.dirty_workloads
