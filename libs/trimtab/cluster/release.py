"""Releasing a pod from its ReplicaSet, and finishing or undoing that from the pod alone.

A surge removes the pod's `pod-template-hash` label, so that the ReplicaSet disowns it and creates a replacement. The
same patch adds the annotation `trimtab.io/released`, so that no other state is needed to undo it.
"""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import msgspec

from trimtab.api.annotations import DELETION_COST, MANAGED_DELETION_COST, RELEASED
from trimtab.api.labels import POD_TEMPLATE_HASH_LABEL
from trimtab.api.objects import FrozenStruct, Owner, Pod, Workload, WorkloadId
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.view import ClusterView

_MIN_DELETION_COST = -(2**31 - 1)


class ReleaseMarker(FrozenStruct, frozen=True):
    """The value of the annotation `trimtab.io/released`."""

    pod_uid: str  # A copy of the pod inherits the annotation, but was not released.
    template_hash: str
    replica_set: str
    replica_set_uid: str
    newest_pod_created_s: float = 0.0  # No replacement was created before this time.

    @property
    def owner(self) -> Owner:
        return Owner("ReplicaSet", self.replica_set, self.replica_set_uid)

    @property
    def deployment_name(self) -> str:
        return self.replica_set.removesuffix(f"-{self.template_hash}")


class ReleaseRecovery(NamedTuple):
    """The next step for a released pod.

    - `undo`: patch `surplus_pod`, if any, with `build_surplus_patch`, and then the pod with `build_undo_patch`.
    - `evict`: use the Eviction API. If a PDB refuses and `is_deployment_deleted`, apply `build_owner_patch`.
    - `wait`: decide again after the cluster has changed.
    """

    step: Literal["undo", "evict", "wait"]
    reason: str
    surplus_pod: Pod | None = None  # The replacement, which the ReplicaSet must delete after it adopts the pod.
    is_deployment_deleted: bool = False


def decode_release_marker(pod: Pod) -> ReleaseMarker | None:
    """Return the marker of `pod`, or `None` if it has its hash label, or no valid marker of its own."""
    if POD_TEMPLATE_HASH_LABEL in pod.labels or RELEASED not in pod.annotations:
        return None
    try:
        marker = msgspec.json.decode(pod.annotations[RELEASED], type=ReleaseMarker)
    except (ValueError, RecursionError):
        return None
    return marker if marker.pod_uid == pod.uid else None


def build_release_patch(pod: Pod, newest_pod_created_s: float) -> dict[str, Any]:
    """Return the merge patch that releases `pod`, which must have passed `check_surge`."""
    assert pod.owner is not None, f"pod {pod.name} has no ReplicaSet"
    marker = ReleaseMarker(
        pod.uid, pod.labels[POD_TEMPLATE_HASH_LABEL], pod.owner.name, pod.owner.uid, newest_pod_created_s
    )
    return _build_metadata_patch(pod, None, msgspec.json.encode(marker).decode())


def build_undo_patch(pod: Pod) -> dict[str, Any]:
    """Return the merge patch that makes the ReplicaSet adopt the released `pod` again."""
    return _build_metadata_patch(pod, _get_marker(pod).template_hash, None)


def build_surplus_patch(pod: Pod) -> dict[str, Any]:
    """Return the merge patch that makes the ReplicaSet delete `pod` before any other Ready pod.

    Among Ready pods of equal cost, it would prefer those that share a node, which may be the original.
    """
    cost = str(_MIN_DELETION_COST)
    return {"metadata": {"uid": pod.uid, "annotations": {DELETION_COST: cost, MANAGED_DELETION_COST: cost}}}


def build_owner_patch(pod: Pod) -> dict[str, Any]:
    """Return the merge patch that makes the garbage collector delete the released `pod` if its ReplicaSet is gone."""
    owner = _get_marker(pod).owner
    reference = {"apiVersion": "apps/v1", "kind": owner.kind, "name": owner.name, "uid": owner.uid}
    return {"metadata": {"uid": pod.uid, "ownerReferences": [reference]}}


def plan_release_recovery(
    view: ClusterView, pod: Pod, replacement_uid: str = "", excluded_uids: Collection[str] = ()
) -> ReleaseRecovery:
    """Return how to end the release of `pod`, which no open action will finish.

    The release is undone whenever that gives `pod` an owner. Otherwise `pod` is evicted, as the garbage collector would
    have deleted it. `view` needs the pods, ReplicaSets and Deployments of its namespace. Without `replacement_uid`,
    the newest pod that is not in `excluded_uids` counts as the replacement.
    """
    marker, namespace = _get_marker(pod), view.get_namespace(pod.namespace)
    if pod.is_terminal:
        return ReleaseRecovery("evict", f"it has ended in phase {pod.phase}")
    siblings = [
        sibling
        for sibling in namespace.pods.values()
        if sibling.is_active and sibling.labels.get(POD_TEMPLATE_HASH_LABEL) == marker.template_hash
    ]
    # A ReplicaSet that was recreated under the same name has the same selector, so its UID does not matter.
    replica_set = namespace.get_workload("ReplicaSet", marker.replica_set)
    if replica_set and not _is_being_deleted(namespace, replica_set):
        owned_pods = [sibling for sibling in siblings if sibling.owner and sibling.owner.uid == replica_set.uid]
        has_surplus = len(owned_pods) >= (replica_set.replicas or 0)
        eligible_pods = [sibling for sibling in owned_pods if sibling.uid not in excluded_uids]
        surplus_pod = _find_replacement(eligible_pods, marker, replacement_uid) if has_surplus else None
        return ReleaseRecovery("undo", f"ReplicaSet {replica_set.name} adopts it again", surplus_pod)
    if replica_set:
        return ReleaseRecovery("wait", f"ReplicaSet {replica_set.name} is being deleted")
    if any(sibling.owner is None and sibling.name.startswith(f"{marker.replica_set}-") for sibling in siblings):
        return ReleaseRecovery("undo", f"ReplicaSet {marker.replica_set} was deleted, and its pods were orphaned")
    workload = WorkloadId(pod.namespace, "Deployment", marker.deployment_name)
    if (deployment := view.get_workload(workload)) is None or deployment.terminating:
        return ReleaseRecovery("evict", f"Deployment {workload.name} was deleted", is_deployment_deleted=True)
    ready_count = sum(other.ready and not other.is_released for other in view.list_active_pods(workload))
    if ready_count < (deployment.replicas or 0):
        return ReleaseRecovery("wait", f"Deployment {deployment.name} has only {ready_count} other Ready pods")
    return ReleaseRecovery("evict", f"ReplicaSet {marker.replica_set} was deleted")


def _is_being_deleted(namespace: NamespaceView, replica_set: Workload) -> bool:
    """Return whether the garbage collector may delete `replica_set` before it could adopt a pod."""
    deployment = namespace.get_owner(replica_set)
    is_owner_deleted = replica_set.owner is not None and (deployment is None or deployment.terminating)
    return replica_set.terminating or is_owner_deleted


def _find_replacement(owned_pods: list[Pod], marker: ReleaseMarker, replacement_uid: str) -> Pod | None:
    new_pods = (pod for pod in owned_pods if pod.created_s >= marker.newest_pod_created_s)
    return max(new_pods, key=lambda pod: (pod.uid == replacement_uid, pod.created_s, not pod.ready), default=None)


def _get_marker(pod: Pod) -> ReleaseMarker:
    marker = decode_release_marker(pod)
    assert marker is not None, f"pod {pod.name} is not released"
    return marker


def _build_metadata_patch(pod: Pod, template_hash: str | None, marker_json: str | None) -> dict[str, Any]:
    labels, annotations = {POD_TEMPLATE_HASH_LABEL: template_hash}, {RELEASED: marker_json}
    return {"metadata": {"uid": pod.uid, "labels": labels, "annotations": annotations}}
