"""The cluster as the records on `objects` and `nodes` describe it."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import proxy

from trimtab.api.cluster_scoped import Namespace, Node, NodeLoad, ZoneHistory
from trimtab.api.objects import KubeObject, Pod, Workload, WorkloadId
from trimtab.api.records import CLUSTER_SCOPE, Heartbeat, ListCompleted, ObjectDeleted, Record
from trimtab.api.topics import Partitioner
from trimtab.cluster.freshness import FreshnessTracker, NamesByNamespace
from trimtab.cluster.namespace_view import NamespaceView, ObjectStore, update_list_index
from trimtab.cluster.pod_requests import compute_node_load, update_node_load

_SINGLE_PARTITION = Partitioner("")
_PARTITION_CACHE_SIZE = 10_000
_MAX_TRACKED_LABELS = 32  # per node
_MAX_QUEUED_LOAD_CHANGES = 4  # per node; each may keep a deleted pod in memory


class Change(NamedTuple):
    """One object was created, updated or deleted."""

    old: KubeObject | None
    new: KubeObject | None

    @property
    def object(self) -> KubeObject:
        latest_version = self.new or self.old
        assert latest_version is not None
        return latest_version


class ClusterView(ObjectStore):
    """Stores the cluster-scoped objects and a view of each namespace. The services of a process share one view.

    With `has_all_namespaces`, it computes node loads from its own pods, so that the two are always consistent.
    Otherwise it contains only some partitions, and uses the loads that the watcher publishes.
    """

    def __init__(self, partitioner: Partitioner = _SINGLE_PARTITION, *, has_all_namespaces: bool = True) -> None:
        super().__init__()
        self.partitioner = partitioner
        self.get_partition = lru_cache(_PARTITION_CACHE_SIZE)(partial(_get_partition, partitioner))
        self.has_all_namespaces = has_all_namespaces
        self.namespaces: dict[str, NamespaceView] = {}
        self.pending_pods: dict[str, Pod] = {}  # active pods with no node, by UID
        self.released_pods: dict[str, Pod] = {}  # those that a surge has released and that are not terminating, by UID
        self.changed_s: dict[str, float] = {}  # by UID: when a node's or a workload's stability key last changed
        self._label_changed_s: dict[str, dict[str, float]] = {}  # by node UID, then label key, oldest first
        self.revision = 0  # incremented by each change to any object
        self.node_revision = 0  # incremented by each change to a node
        self._load_revisions: dict[str, int] = {}  # by node name, in ascending order of revision
        self.load_revision = 0
        self._loads: dict[str, NodeLoad] = {}
        self._load_changes: dict[str, list[tuple[Pod, int]]] = {}  # not yet applied to `_loads`
        self._pods_by_node: dict[str, list[Pod]] = {}
        self._last_workload_pods: tuple[object, Sequence[Pod]] = None, ()
        self._last_active_pods: tuple[object, Sequence[Pod]] = None, ()
        self._freshness: dict[int, FreshnessTracker] = {}

    @classmethod
    def from_objects(cls, objects: Iterable[KubeObject]) -> "ClusterView":
        view = cls()
        for item in objects:
            view.store_object(item.kind, item.namespace, item.name, item)
        return view

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self.get_objects(Node)

    def get_namespace(self, name: str) -> NamespaceView:
        return self.namespaces.get(name) or NamespaceView(name)

    def get_workload(self, workload: WorkloadId) -> Workload | None:
        return self.get_namespace(workload.namespace).get_workload(workload.kind, workload.name)

    def get_workload_id(self, item: Pod | Workload) -> WorkloadId:
        return self.get_namespace(item.namespace).get_workload_id(item)

    def list_workload_pods(self, workload: WorkloadId) -> list[Pod]:
        """Return all pods of `workload`. The last result is cached, since one decision needs it many times."""
        cache_key, pods = self._last_workload_pods
        if cache_key != (self.revision, workload):
            pods = self.get_namespace(workload.namespace).list_workload_pods(workload)
            self._last_workload_pods = (self.revision, workload), pods
        return list(pods)

    def list_active_pods(self, workload: WorkloadId) -> Sequence[Pod]:
        """Return the active pods of `workload`. The last result is cached."""
        cache_key, pods = self._last_active_pods
        if cache_key != (self.revision, workload):
            pods = [pod for pod in self.list_workload_pods(workload) if pod.is_active]
            self._last_active_pods = (self.revision, workload), pods
        return pods

    def list_node_pods(self, node: str) -> Collection[Pod]:
        """Return the non-terminal pods on `node`, in the namespaces that this view contains."""
        return self._pods_by_node.get(node, ())

    def get_node_load(self, node: str) -> NodeLoad:
        if not self.has_all_namespaces:
            return self.get_objects(NodeLoad).get(node) or NodeLoad(name=node)
        if node not in self._loads:
            self._loads[node] = compute_node_load(node, self.list_node_pods(node))
        elif changes := self._load_changes.pop(node, None):
            self._loads[node] = update_node_load(self._loads[node], changes)
        return self._loads[node]

    def precompute_node_loads(self, max_count: int = 500) -> bool:
        """Cache the loads of up to `max_count` more nodes, so that no plan sums all pods. Return whether any remain."""
        if not self.has_all_namespaces or len(self._loads) >= len(self.nodes):
            return False
        uncached_nodes = [node for node in self.nodes if node not in self._loads]
        for node in uncached_nodes[:max_count]:
            self.get_node_load(node)
        return len(uncached_nodes) > max_count

    def get_node_changed_s(self, node: Node, label_keys: Container[str]) -> float:
        """Return when `node` last changed for a pod whose scheduling reads only the labels in `label_keys`."""
        changed_s = self.changed_s.get(node.uid, 0.0)
        if (label_changed_s := self._label_changed_s.get(node.uid)) is None:
            return changed_s
        return max([changed_s, *(time_s for key, time_s in label_changed_s.items() if key in label_keys)])

    def iter_nodes_with_changed_load(self, load_revision: int) -> Iterator[str]:
        """Yield the names of the nodes whose load changed after `load_revision`, in time linear in their number."""
        for node, revision in reversed(self._load_revisions.items()):
            if revision <= load_revision:
                return
            yield node

    def list_namespaces(self, partition: int | None) -> list[NamespaceView]:
        """Return the namespaces in `partition`, or all of them if it is `None`."""
        return [
            namespace for name, namespace in self.namespaces.items() if partition in (None, self.get_partition(name))
        ]

    def get_freshness(self, partition: int) -> FreshnessTracker:
        if partition not in self._freshness:
            # A weak reference avoids a cycle, so that an unused view is freed without waiting for the collector.
            self._freshness[partition] = FreshnessTracker(
                partial(ClusterView._get_stored_names, proxy(self), partition)
            )
        return self._freshness[partition]

    @property
    def epoch(self) -> int:
        """The epoch of the latest watcher."""
        return max((tracker.epoch for tracker in self._freshness.values()), default=0)

    def get_stale_reason(self, now_s: float, partition: int | None = None) -> str | None:
        """Return why `partition`, or the whole cluster if it is `None`, is too stale for decisions; else `None`."""
        partitions = range(self.partitioner.partition_count) if partition is None else (partition,)
        reasons = (self.get_freshness(index).get_stale_reason(now_s) for index in (CLUSTER_SCOPE, *partitions))
        return next(filter(None, reasons), None)

    def apply_record(self, record: Record) -> list[Change]:
        """Apply a record from `objects` or `nodes`, and return the resulting changes."""
        body = record.body
        if isinstance(body, ZoneHistory):  # It belongs to no list, so its timestamp orders it instead of an epoch.
            is_outdated = body.updated_s < self.get_objects(ZoneHistory).get(body.name, body).updated_s
            change = None if is_outdated else self.store_object(body.kind, "", body.name, body)
            return [change] if change else []
        if isinstance(body, KubeObject | ObjectDeleted):
            kind, freshness = body.kind, self.get_freshness(self.get_partition(body.namespace))
            if not freshness.accept_record(record, kind):
                return []
            freshness.mark_object_listed(kind, body.namespace, body.name)
            new_object = None if isinstance(body, ObjectDeleted) else body
            change = self.store_object(kind, body.namespace, body.name, new_object, record.time_s)
            return [change] if change else []
        if isinstance(body, ListCompleted) and self.get_freshness(body.partition).accept_record(record, body.kind):
            return self._delete_unlisted_objects(body)
        if isinstance(body, Heartbeat) and self.get_freshness(body.partition).accept_record(record, None):
            self.get_freshness(body.partition).record_heartbeat(body, record.time_s)
        return []

    def store_object(
        self, kind: str, namespace: str, name: str, new_object: KubeObject | None, time_s: float = 0.0
    ) -> Change | None:
        """Store `new_object`, or delete the object if it is `None`. Return `None` if the view is unchanged."""
        store = self.get_namespace(namespace) if namespace else self
        old_object = store.by_kind.get(kind, {}).get(name)
        if old_object == new_object:
            return None
        store.replace_object(kind, name, old_object, new_object)
        if isinstance(store, NamespaceView):
            if store.by_kind:
                self.namespaces[namespace] = store
            else:
                del self.namespaces[namespace]
        self.revision += 1
        if old_object is None or new_object is None:
            counts = self.get_freshness(self.get_partition(namespace)).object_counts
            counts[kind] = counts.get(kind, 0) + (1 if old_object is None else -1)
        if kind == "Pod":
            self._track_pod(old_object, is_present=False)
            self._track_pod(new_object, is_present=True)
        else:
            self._track_non_pod(Change(old_object, new_object), time_s)
        return Change(old_object, new_object)

    def drop_partition(self, partition: int) -> None:
        """Delete the objects of `partition`, which another process now serves."""
        for namespace in self.list_namespaces(partition):
            for kind, name in [(kind, name) for kind, names in namespace.by_kind.items() for name in names]:
                self.store_object(kind, namespace.name, name, None)
        self._freshness.pop(partition, None)

    def _delete_unlisted_objects(self, marker: ListCompleted) -> list[Change]:
        unlisted_names = self.get_freshness(marker.partition).complete_list(marker.kind)
        deleted_names = [(namespace, name) for namespace, names in unlisted_names.items() for name in sorted(names)]
        return [
            change for object_name in deleted_names if (change := self.store_object(marker.kind, *object_name, None))
        ]

    def _get_stored_names(self, partition: int, kind: str) -> NamesByNamespace:
        stores: Mapping[str, ObjectStore] = {"": self}
        if partition != CLUSTER_SCOPE:
            stores = {namespace.name: namespace for namespace in self.list_namespaces(partition)}
        return {name: set(store.by_kind[kind]) for name, store in stores.items() if kind in store.by_kind}

    def _track_pod(self, pod: KubeObject | None, *, is_present: bool) -> None:
        if not isinstance(pod, Pod):
            return
        if pod.is_released and not pod.terminating:
            if is_present:
                self.released_pods[pod.uid] = pod
            else:
                self.released_pods.pop(pod.uid, None)
        if pod.is_terminal:
            return
        if pod.node:
            update_list_index(self._pods_by_node, pod.node, pod, is_present=is_present)
            if self.has_all_namespaces:
                self._invalidate_load(pod.node, (pod, 1 if is_present else -1))
        elif is_present and not pod.terminating:
            self.pending_pods[pod.uid] = pod
        else:
            self.pending_pods.pop(pod.uid, None)

    def _track_non_pod(self, change: Change, time_s: float) -> None:
        item = change.object
        if isinstance(item, NodeLoad) and not self.has_all_namespaces:
            self._invalidate_load(item.name)
        if isinstance(item, Node):
            self.node_revision += 1
            if isinstance(change.old, Node):
                self._track_labels(change.old, change.new, time_s)
            if change.old is None or change.new is None:
                self._invalidate_load(item.name)
        if isinstance(item, Node | Workload) and _get_stability_key(change.old) != _get_stability_key(change.new):
            if change.old is not None:
                self.changed_s.pop(change.old.uid, None)
            if change.new is not None:
                self.changed_s[item.uid] = time_s

    def _track_labels(self, old_node: Node, new_node: KubeObject | None, time_s: float) -> None:
        if new_node is None or new_node.uid != old_node.uid:
            self._label_changed_s.pop(old_node.uid, None)
        elif new_node.labels != old_node.labels:
            changes_s = self._label_changed_s.setdefault(old_node.uid, {})
            for key, _ in sorted(old_node.labels.items() ^ new_node.labels.items()):
                changes_s.pop(key, None)
                changes_s[key] = time_s
            while len(changes_s) > _MAX_TRACKED_LABELS:  # The change of a dropped key counts for every pod.
                self.changed_s[old_node.uid] = max(
                    self.changed_s.get(old_node.uid, 0.0), changes_s.pop(next(iter(changes_s)))
                )

    def _invalidate_load(self, node: str, change: tuple[Pod, int] | None = None) -> None:
        """Queue `change` for the cached load of `node`, or drop that load if summing all pods again is as cheap."""
        if change and node in self._loads and len(self._load_changes.get(node, ())) < _MAX_QUEUED_LOAD_CHANGES:
            self._load_changes.setdefault(node, []).append(change)
        else:
            self._loads.pop(node, None)
            self._load_changes.pop(node, None)
        self._load_revisions.pop(node, None)
        self.load_revision += 1
        if node in self.by_kind.get(Node.KIND, ()):  # its pods and its load are often deleted after it
            self._load_revisions[node] = self.load_revision


def _get_partition(partitioner: Partitioner, namespace: str) -> int:
    return partitioner.get_namespace_partition(namespace) if namespace else CLUSTER_SCOPE


def _get_stability_key(item: KubeObject | None) -> object:
    """Return the fields of a node or a workload whose change restarts its stabilization period."""
    if isinstance(item, Node):
        return item.uid, item.taints, item.cordoned, item.ready, item.allocatable
    if isinstance(item, Workload):
        # A Deployment's annotations raise its generation, which sets `is_rolling_out` until that is observed.
        return item.uid, item.replicas, item.template or item.generation, item.template_labels
    return None


def get_namespace_labels(view: ClusterView, name: str) -> Mapping[str, str]:
    namespace = view.get_objects(Namespace).get(name)
    return {"kubernetes.io/metadata.name": name, **(namespace.labels if namespace else {})}
