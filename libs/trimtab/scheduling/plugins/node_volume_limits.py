"""NodeVolumeLimits: the number of volumes that each CSI driver can attach to a node."""

from collections import defaultdict

import numpy as np

from trimtab.api.cluster_scoped import CsiNode
from trimtab.api.objects import Pod
from trimtab.api.records import CLUSTER_SCOPE
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.namespace_view import update_dict_index
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, NodeTable
from trimtab.scheduling.plugins.node_affinity import match_node_affinity
from trimtab.scheduling.plugins.volume_binding import filter_nodes_by_volumes, resolve_claim

_UNKNOWN_DRIVER = "*"  # Such a volume counts toward the limit of every driver.
VolumeKey = tuple[str, str]  # CSI driver and volume name.


def get_volume_keys(view: ClusterView, pod: Pod) -> set[VolumeKey]:
    """Return the volumes of `pod` that count toward a limit. Its ephemeral and inline volumes count as one."""
    keys = {(_UNKNOWN_DRIVER, pod.uid)} if pod.spec.has_ephemeral_volumes or pod.spec.has_inline_disks else set()
    for claim_name in pod.pvc_names:
        _, volume = resolve_claim(view, pod.namespace, claim_name)
        if volume is None:
            keys.add((_UNKNOWN_DRIVER, f"{pod.namespace}/{claim_name}"))
        elif volume.csi_driver:
            keys.add((volume.csi_driver, volume.name))
    return keys


class AttachmentTable:
    """The volumes in use on each node. A sync visits only the nodes whose pods changed.

    A view of some partitions counts only their pods; the evictor's view has all of them.
    """

    def __init__(self, view: ClusterView, node_table: NodeTable) -> None:
        self._view, self.node_table = view, node_table
        self._keys_by_node: dict[int, set[VolumeKey]] = {}
        self._nodes_by_key: dict[VolumeKey, dict[int, bool]] = {}
        self._counts: dict[str, FloatArray] = defaultdict(lambda: np.zeros(node_table.node_count))
        self._limits: dict[str, FloatArray] = {}
        self._revision: int | None = None
        self._load_revision = 0

    def find_nodes(self, pod: Pod, unbound_pods: list[tuple[Pod, IntArray]]) -> NodeMask | Refusal:
        """Return the nodes that can access and attach the volumes of `pod`.

        `unbound_pods` pairs each competing pod with the indexes of the nodes on which it may attach volumes first.
        """
        nodes = filter_nodes_by_volumes(self._view, self.node_table, pod)
        if isinstance(nodes, Refusal) or not (keys := get_volume_keys(self._view, pod)):
            return nodes
        heartbeat = self._view.get_freshness(CLUSTER_SCOPE).heartbeat
        if heartbeat and CsiNode.KIND in heartbeat.absent_apis:
            reason = "volume attachment limits are unknown; allow the watcher to list and watch csinodes"
            return Refusal(RefusalCode.UNKNOWN_PLACEMENT, reason, pod.name)
        self._sync_with_view()
        for driver in {key[0] for key in keys}:
            counts = self._counts[driver] + self._counts[_UNKNOWN_DRIVER]
            self._add_volumes(counts, keys, driver, self.node_table.all_nodes)
            for other_pod, node_indexes in unbound_pods:
                candidate_nodes = self._get_candidate_nodes(other_pod, node_indexes)
                self._add_volumes(counts, get_volume_keys(self._view, other_pod) - keys, driver, candidate_nodes)
            nodes = nodes & (counts <= self._get_limits(driver))
        return nodes

    def _get_candidate_nodes(self, pod: Pod, node_indexes: IntArray) -> IntArray | NodeMask:
        """Return the nodes on which `pod` may attach volumes.

        An unschedulable pod may be waiting for an attachment, and then takes the first that any node releases.
        """
        volume_nodes = filter_nodes_by_volumes(self._view, self.node_table, pod) if pod.unschedulable_message else None
        if volume_nodes is None or isinstance(volume_nodes, Refusal):
            return node_indexes
        return volume_nodes & match_node_affinity(self.node_table, pod.spec)

    def _add_volumes(self, counts: FloatArray, keys: set[VolumeKey], driver: str, nodes: IntArray | NodeMask) -> None:
        """Add `keys` to `counts` on each of `nodes` where they are not yet in use."""
        for key in keys:
            if key[0] in (driver, _UNKNOWN_DRIVER):
                attached_indexes = list(self._nodes_by_key.get(key, ()))
                previous_counts = counts[attached_indexes]
                counts[nodes] += 1
                counts[attached_indexes] = previous_counts

    def _get_limits(self, driver: str) -> FloatArray:
        if driver not in self._limits:
            csi_nodes = map(self._view.get_objects(CsiNode).get, self.node_table.names)
            limits = (csi_node.attachment_limits.get(driver, np.inf) if csi_node else np.inf for csi_node in csi_nodes)
            self._limits[driver] = np.fromiter(limits, np.float64, self.node_table.node_count)
        return self._limits[driver]

    def _sync_with_view(self) -> None:
        view = self._view
        if self._revision == view.revision:
            return
        is_first_sync = self._revision is None
        node_names = self.node_table.names if is_first_sync else view.iter_nodes_with_changed_load(self._load_revision)
        for node_name in node_names:
            if (node_index := self.node_table.index_by_name.get(node_name)) is not None:
                keys = {key for pod in view.list_node_pods(node_name) for key in get_volume_keys(view, pod)}
                self._replace_keys(node_index, keys)
        self._revision, self._load_revision, self._limits = view.revision, view.load_revision, {}

    def _replace_keys(self, node_index: int, keys: set[VolumeKey]) -> None:
        for key in keys ^ self._keys_by_node.get(node_index, set()):
            self._counts[key[0]][node_index] += 1 if key in keys else -1
            update_dict_index(self._nodes_by_key, key, node_index, key in keys or None)
        self._keys_by_node[node_index] = keys
