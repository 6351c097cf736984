"""Each workload's VPA object and recommendations, and the history of its requests."""

from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.objects import WorkloadId
from trimtab.api.records import Recommendation, Record
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.policy import find_reported_vpa, is_external_recommender
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab_console.store.pod_summary import PodSummary, PodSummaryCache
from trimtab_console.store.request_history import RequestHistory


class SizingStore:
    def __init__(self, view: ClusterView, settings: Settings, summaries: PodSummaryCache) -> None:
        self._view, self._settings, self._summaries = view, settings, summaries
        self._recommendations = CompactedTable(Recommendation)
        self.pod_sizer = PodSizer(view, settings)
        self.request_history, self.recommendation_history = RequestHistory(), RequestHistory()

    def apply_settings(self, settings: Settings) -> None:
        self._settings = settings
        self.pod_sizer = self.pod_sizer.copy_with_settings(settings)

    def apply_record(self, record: Record) -> list[WorkloadId]:
        """Return the workloads whose recommendations `record` changes."""
        self.pod_sizer.on_record(record)
        recommendation = self._recommendations.on_record(record)
        workloads = list(recommendation.list_workloads()) if recommendation else []
        for workload in workloads:
            self._record_recommendations(workload, record.time_s)
        return workloads

    def record_summary(self, workload: WorkloadId, summary: PodSummary, time_s: float) -> None:
        """Append the requests in `summary` and the current recommendations to their histories."""
        for container in summary.iter_containers():
            self.request_history.record_requests(workload, container.name, container.requests, time_s)
        self._record_recommendations(workload, time_s)

    def _record_recommendations(self, workload: WorkloadId, time_s: float) -> None:
        for container_name, recommendation in self.get_recommendations(workload).items():
            self.recommendation_history.record_requests(workload, container_name, recommendation.target, time_s)

    def prune_deleted(self) -> None:
        for history in (self.request_history, self.recommendation_history):
            history.prune_deleted(self._summaries.has_workload)

    def find_vpa(self, workload: WorkloadId) -> VerticalPodAutoscaler | None:
        """Return the VPA object that may change the pods of `workload`, else one that is in mode `Off` or invalid."""
        summary = self._summaries.by_workload.get(workload)
        return find_reported_vpa(self._view, self._settings, workload, summary.example_pod) if summary else None

    def get_node_type_recommendations(self, workload: WorkloadId) -> dict[str, dict[str, ContainerRecommendation]]:
        """Return `get_recommendations` for each node type that runs a pod of the DaemonSet `workload`."""
        summary = self._summaries.by_workload.get(workload)
        node_types = sorted(set(summary.node_types.values())) if summary else ()
        return {node_type: self.get_recommendations(workload, node_type) for node_type in node_types}

    def get_recommendations(self, workload: WorkloadId, node_type: str = "") -> dict[str, ContainerRecommendation]:
        """Return the recommendations for `workload` by container name, preferring those of its VPA object.

        For a DaemonSet, `node_type` defaults to that of the spec that the console shows.
        """
        vpa, summary = self.find_vpa(workload), self._summaries.by_workload.get(workload)
        node_type = node_type or (summary.node_type if summary else "")
        if vpa and is_external_recommender(vpa.recommender):
            containers = vpa.recommendations
        else:
            recommendation = vpa and self._recommendations.get_by_vpa(vpa.namespace, vpa.name)
            recommendation = recommendation or next(iter(self._recommendations.list_for_workload(workload)), None)
            containers = recommendation.get_containers(workload, node_type) if recommendation else ()
        return {container.container: container for container in containers}
