"""The state of a cluster view in the forms that scheduling needs, each cached until its input changes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from trimtab.api.objects import Pod, PodSpec, Selector, WorkloadId
from trimtab.cluster.replacement import get_unsteered_spec
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.node_resources import NodeRequestTable
from trimtab.scheduling.node_table import NodeTable
from trimtab.scheduling.plugins.node_volume_limits import AttachmentTable
from trimtab.scheduling.plugins.pod_topology_spread import resolve_constraints
from trimtab.scheduling.profiles import parse_schedulers
from trimtab.scheduling.spread_constraints import ConstraintSkew, ResolvedConstraint


class SchedulerCache:
    """`schedulers` is `Settings.schedulers`."""

    def __init__(self, view: ClusterView, schedulers: Iterable[str] = ()) -> None:
        self.view = view
        self.scoring_strategies = parse_schedulers(schedulers)  # By the name of each compatible scheduler.
        self._node_table, self._node_revision = NodeTable(()), -1
        self._request_table: NodeRequestTable | None = None
        self._attachments: AttachmentTable | None = None
        self._view_revision = -1
        self._skews: dict[ResolvedConstraint, ConstraintSkew] = {}
        self._selected_pods: dict[tuple[str, Selector], list[Pod]] = {}
        self._last_pod_key: object = None
        self._last_skews: list[ConstraintSkew] = []

    @property
    def node_table(self) -> NodeTable:
        if self._node_revision != self.view.node_revision:
            self._node_revision, nodes = self.view.node_revision, list(self.view.nodes.values())
            if not self._node_table.try_update_nodes(nodes):
                self._node_table, self._request_table = NodeTable(nodes), None
        return self._node_table

    @property
    def request_table(self) -> NodeRequestTable:
        node_table = self.node_table
        if self._request_table is None:
            self._request_table = NodeRequestTable(self.view, node_table)
        self._request_table.sync_with_view()
        return self._request_table

    @property
    def attachments(self) -> AttachmentTable:
        if self._attachments is None or self._attachments.node_table is not self.node_table:
            self._attachments = AttachmentTable(self.view, self.node_table)
        return self._attachments

    def get_pod_skews(self, pod: Pod) -> Sequence[ConstraintSkew]:
        """Return the skew of each constraint of `pod`, or of kube-scheduler's default constraints if it has none."""
        if self._view_revision != self.view.revision:
            self._view_revision, self._skews, self._selected_pods = self.view.revision, {}, {}
            self._last_pod_key = None
        # One plan asks for a victim, its siblings and its replacement, which usually agree in all of these.
        if (pod_key := (pod.owner, pod.labels, pod.namespace, pod.spec)) != self._last_pod_key:
            self._last_pod_key, self._last_skews = pod_key, self._compute_pod_skews(pod)
        return self._last_skews

    def _compute_pod_skews(self, pod: Pod) -> list[ConstraintSkew]:
        node_table, skews = self.node_table, []
        for constraint, domains in resolve_constraints(node_table, self.view.get_namespace(pod.namespace), pod):
            if (skew := self._skews.get(constraint)) is None:
                selected_pods = self._get_selected_pods(constraint)
                skew = self._skews[constraint] = ConstraintSkew(constraint, domains, node_table, selected_pods)
            skews.append(skew)
        return skews

    def get_workload_skews(self, workload: WorkloadId) -> list[ConstraintSkew]:
        """Return the distinct skews of all active pods of `workload`, whose constraints can differ by revision."""
        pods = get_representative_pods(self.view.list_active_pods(workload))
        return list(dict.fromkeys(skew for pod in pods for skew in self.get_pod_skews(pod)))

    def get_skews_counting_pod(self, pod: Pod) -> list[ConstraintSkew]:
        """Return the skew of every constraint that counts `pod`, whichever workload declares it."""
        declaring_pods = (pod, *self.view.get_namespace(pod.namespace).find_pods_with_matching_spread(pod.labels))
        skews = (skew for declaring_pod in declaring_pods for skew in self.get_pod_skews(declaring_pod))
        return list(dict.fromkeys(skew for skew in skews if skew.constraint.is_pod_counted(pod)))

    def _get_selected_pods(self, constraint: ResolvedConstraint) -> list[Pod]:
        if not constraint.selector:
            return []
        key = constraint.namespace, constraint.selector
        if (selected_pods := self._selected_pods.get(key)) is None:
            matching_pods = self.view.get_namespace(constraint.namespace).select_pods(constraint.selector)
            selected_pods = self._selected_pods[key] = [pod for pod in matching_pods if pod.is_active]
        return selected_pods


def get_equivalence_key(pod: Pod) -> tuple[object, ...]:
    """Return a key that is equal for pods that are scheduled identically, except for their volumes.

    Only the labels in matchLabelKeys are part of the key, so labels that are unique to each pod do not split a class.
    Nor does the steering term of a bound pod, which its replacement does not inherit.
    """
    spec = get_unsteered_spec(pod) if pod.node and pod.annotations else pod.spec
    return pod.owner or pod.uid, spec, *map(pod.labels.get, _list_match_label_keys(spec))


@lru_cache(maxsize=256)
def _list_match_label_keys(spec: PodSpec) -> tuple[str, ...]:
    return tuple(key for constraint in spec.topology_spread_constraints for key in constraint.match_label_keys)


def get_representative_pods(pods: Iterable[Pod]) -> list[Pod]:
    """Return one of `pods` for each equivalence key."""
    pod_by_key = {}
    spec = owner = labels = None
    for pod in pods:
        # The view interns these fields, so identity checks avoid computing the key for most replicas.
        if pod.spec is not spec or pod.owner is not owner or pod.labels is not labels:
            spec, owner, labels = pod.spec, pod.owner, pod.labels
            pod_by_key[get_equivalence_key(pod)] = pod
    return list(pod_by_key.values())
