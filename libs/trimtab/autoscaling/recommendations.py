"""The store of the recommender's records: recommendations and workload baselines."""

from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.objects import WorkloadId
from trimtab.api.records import CLUSTER_SCOPE, Recommendation, Record, WorkloadBaseline
from trimtab.api.topics import get_record_address
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.freshness import HEARTBEAT_TIMEOUT_S
from trimtab.cluster.sizing_groups import get_group_id
from trimtab.cluster.view import ClusterView

# A recommender publishes only while its clock is within HEARTBEAT_TIMEOUT_S of the watcher's, in either direction.
MAX_CLOCK_SKEW_S = 2 * HEARTBEAT_TIMEOUT_S


class RecommendationStore:
    """The current content of the `recommendations` topic."""

    def __init__(self, view: ClusterView) -> None:
        self.revision = 0  # Increases with each change to the content.
        self._view = view
        self._recommendations = CompactedTable(Recommendation)
        self._baselines = CompactedTable(WorkloadBaseline)
        self._record_times_s: dict[str, float] = {}  # Of each stored recommendation, by record key.

    def on_record(self, record: Record) -> WorkloadId | None:
        """Apply `record`, and return the workload whose recommendation or baseline it stored or deleted."""
        changed_body = self._baselines.on_record(record) or self._apply_recommendation(record)
        if changed_body is None:
            return None
        self.revision += 1
        return changed_body.workload

    def copy(self) -> "RecommendationStore":
        """Return the current content, for another thread to read."""
        store = RecommendationStore(ClusterView())
        store._recommendations, store._baselines = self._recommendations.copy(), self._baselines.copy()
        return store

    def get_recommendation(self, vpa: VerticalPodAutoscaler) -> Recommendation | None:
        """Return the recommendation for `vpa`, ignoring one for a deleted object of the same name."""
        recommendation = self._recommendations.get_by_vpa(vpa.namespace, vpa.name)
        return recommendation if recommendation and recommendation.vpa_uid == vpa.uid else None

    def get_group_recommendation(self, workload: WorkloadId) -> Recommendation | None:
        """Return the recommendation for the group of the Job `workload`. No policy has been applied to it."""
        group = get_group_id(workload)
        return None if group == workload else next(iter(self._recommendations.list_for_workload(group)), None)

    def find_recommendation(self, workload: WorkloadId) -> Recommendation | None:
        """Return any recommendation for `workload`, else that for its group."""
        recommendations = self._recommendations.by_workload.get(workload)
        return recommendations[0] if recommendations else self.get_group_recommendation(workload)

    def list_container_recommendations(
        self, workload: WorkloadId, node_type: str = ""
    ) -> tuple[ContainerRecommendation, ...]:
        """Return the containers of every recommendation for `workload`, whether or not it is for a VPA object."""
        return tuple(
            container
            for recommendation in self._recommendations.list_for_workload(workload)
            for container in recommendation.get_containers(workload, node_type)
        )

    def get_baseline(self, workload: WorkloadId) -> WorkloadBaseline:
        """Return the baseline of `workload`, or an empty one if none is stored."""
        return next(iter(self._baselines.list_for_workload(workload)), None) or WorkloadBaseline(workload)

    def _apply_recommendation(self, record: Record) -> Recommendation | None:
        # A delayed duplicate of a superseded recommendation must not cause an eviction.
        if isinstance(record.body, Recommendation) and self._is_superseded(record.body, record.time_s):
            return None
        changed_recommendation = self._recommendations.on_record(record)
        if changed_recommendation is record.body:
            self._record_times_s[get_record_address(record.body).key] = record.time_s
        elif changed_recommendation:
            self._record_times_s.pop(get_record_address(changed_recommendation).key, None)
        return changed_recommendation

    def _is_superseded(self, incoming: Recommendation, time_s: float) -> bool:
        namespace = incoming.workload.namespace
        stored_recommendation = self._recommendations.get_by_vpa(namespace, incoming.vpa_name)
        if (
            stored_recommendation
            and stored_recommendation.vpa_uid == incoming.vpa_uid
            and stored_recommendation.vpa_generation > incoming.vpa_generation
        ):
            # A cluster restored from a backup can return to an earlier generation, which the view then shows.
            vpa = self._view.get_namespace(namespace).get_objects(VerticalPodAutoscaler).get(incoming.vpa_name)
            return vpa is None or vpa.generation != incoming.vpa_generation
        stored_s = self._record_times_s.get(get_record_address(incoming).key, time_s)
        if stored_s <= time_s + MAX_CLOCK_SKEW_S:
            return False
        # A stored time in the future comes from a wrong clock, and must not block later records.
        return stored_s <= self._view.get_freshness(CLUSTER_SCOPE).heartbeat_s + MAX_CLOCK_SKEW_S
