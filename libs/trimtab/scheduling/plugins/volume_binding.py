"""VolumeBinding: the nodes from which the bound volumes of a pod are accessible."""

from collections.abc import Iterator

from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.objects import PersistentVolumeClaim, Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.interface import CycleState, FailureReason, FilterPlugin, FilterResults
from trimtab.scheduling.node_table import NodeMask, NodeTable, NodeTerms, build_node_name_terms
from trimtab.scheduling.plugins.volume_zone import get_topology_labels, match_topology_labels

_VOLUME_CONFLICT = FailureReason(RefusalCode.VOLUME, "without access to its volumes or at the volume attachment limit")


class VolumeBinding(FilterPlugin):
    """Applies `CycleState.volume_nodes`, the combined result of VolumeBinding, VolumeZone and NodeVolumeLimits.

    The replicas of a StatefulSet share their plugin instances but not their claims, so the caller computes that mask
    for each pod, with `filter_nodes_by_volumes` or, to include attachment limits, `AttachmentTable.find_nodes`.
    """

    def filter_nodes(self, state: CycleState) -> FilterResults:
        return {_VOLUME_CONFLICT: state.volume_nodes}


def resolve_claim(
    view: ClusterView, namespace: str, claim_name: str
) -> tuple[PersistentVolumeClaim | None, PersistentVolume | None]:
    """Return the claim and its bound volume, with `None` for whichever `view` lacks."""
    claim = view.get_namespace(namespace).get_objects(PersistentVolumeClaim).get(claim_name)
    return claim, view.get_objects(PersistentVolume).get(claim.volume_name) if claim else None


def get_volume_node_affinities(view: ClusterView, pod: Pod) -> tuple[NodeTerms, ...]:
    """Return the required node affinity of each bound volume of `pod` that has one."""
    volumes = (resolve_claim(view, pod.namespace, claim_name)[1] for claim_name in pod.pvc_names)
    return tuple(volume.required_node_affinity for volume in volumes if volume and volume.required_node_affinity)


def has_shared_attachment(view: ClusterView, pod: Pod) -> bool:
    """Return whether another scheduled pod uses a ReadWriteOnce claim of `pod`."""
    claims = (resolve_claim(view, pod.namespace, claim_name)[0] for claim_name in pod.pvc_names)
    return any(claim and claim.is_read_write_once and any(_iter_attached_nodes(view, pod, claim)) for claim in claims)


def filter_nodes_by_volumes(view: ClusterView, node_table: NodeTable, pod: Pod) -> NodeMask | Refusal:
    """Return the nodes that can access every volume of `pod`, or a refusal if a claim is unbound or terminating."""
    feasible_nodes = node_table.all_nodes
    for claim_name in pod.pvc_names:
        claim, volume = resolve_claim(view, pod.namespace, claim_name)
        if claim is None or volume is None or claim.terminating:
            state = "is being deleted" if claim and claim.terminating else "is not bound to a known volume"
            return Refusal(RefusalCode.UNKNOWN_PLACEMENT, f"its claim {claim_name} {state}", pod.name)
        volume_nodes = _match_volume_topology(node_table, volume)
        if claim.is_read_write_once or claim.is_read_write_once_pod:
            # kube-scheduler ignores where a ReadWriteOnce volume is attached, but the pod can start only there.
            for node_name in _iter_attached_nodes(view, pod, claim):
                terms = build_node_name_terms(() if claim.is_read_write_once_pod else (node_name,))
                volume_nodes = volume_nodes & node_table.match_node_terms(terms)
        feasible_nodes = volume_nodes if feasible_nodes is node_table.all_nodes else feasible_nodes & volume_nodes
    return feasible_nodes


def _match_volume_topology(node_table: NodeTable, volume: PersistentVolume) -> NodeMask:
    terms, labels = volume.required_node_affinity, get_topology_labels(volume)

    def compute_mask() -> NodeMask:
        matching_nodes = node_table.match_node_terms(terms)
        return matching_nodes & match_topology_labels(node_table, labels) if labels else matching_nodes

    return node_table.get_or_compute_value(("volume", terms, labels), compute_mask)


def _iter_attached_nodes(view: ClusterView, pod: Pod, claim: PersistentVolumeClaim) -> Iterator[str]:
    """Yield the node name of each scheduled, non-terminal pod other than `pod` that uses `claim`."""
    for other_pod in view.get_namespace(pod.namespace).list_pvc_pods(claim.name):
        if other_pod.name != pod.name and other_pod.node and not other_pod.is_terminal:
            yield other_pod.node
