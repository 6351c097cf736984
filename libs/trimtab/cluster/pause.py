"""The `trimtab.io/paused` annotation, which stops every change to the pods in its scope."""

from trimtab.api.annotations import PAUSED, is_annotation_enabled
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import KubeObject, Pod, WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings


def check_pause(view: ClusterView, settings: Settings, pod: Pod) -> Refusal | None:
    """Refuse if Trimtab's own namespace, the namespace of `pod`, its workload or `pod` itself is paused.

    A Deployment copies its annotations to its ReplicaSets and never removes them, so only the topmost owner counts.
    """
    workload = view.get_namespace(pod.namespace).get_admitted_workload_id(pod)
    return _check_scopes(settings, (*_get_scopes(view, settings, workload), pod), pod.name)


def check_workload_pause(view: ClusterView, settings: Settings, workload: WorkloadId | None) -> Refusal | None:
    """Like `check_pause`, for all pods of `workload`. With `None`, check only Trimtab's own namespace."""
    return _check_scopes(settings, _get_scopes(view, settings, workload), "")


def _get_scopes(view: ClusterView, settings: Settings, workload: WorkloadId | None) -> tuple[KubeObject | None, ...]:
    namespaces = view.get_objects(Namespace)
    own_namespace = namespaces.get(settings.namespace)
    if workload is None:
        return (own_namespace,)
    if top_owner := view.get_workload(workload):
        return own_namespace, namespaces.get(workload.namespace), top_owner
    # For a kind that is not watched, such as an Argo Rollout, only the copies on its ReplicaSets are visible.
    owners = view.get_namespace(workload.namespace).list_workload_objects(workload)
    return own_namespace, namespaces.get(workload.namespace), *(owner for owner in owners if owner.replicas)


def _check_scopes(settings: Settings, scopes: tuple[KubeObject | None, ...], pod_name: str) -> Refusal | None:
    if settings.ignore_pause:
        return None
    for scope in scopes:
        if scope is not None and is_annotation_enabled(scope.annotations, PAUSED):
            kind = "namespace" if isinstance(scope, Namespace) else scope.kind
            reason = f"{kind} {scope.name} is annotated {PAUSED}; remove the annotation to resume"
            return Refusal(RefusalCode.PAUSED, reason, pod_name)
    return None
