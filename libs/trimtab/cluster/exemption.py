"""The `trimtab.io/exempt` annotation, which stops evictions and resizes of the pods in its scope."""

from trimtab.api.annotations import EXEMPT, UNREADABLE, is_annotation_enabled
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import KubeObject, Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView


def check_exemption(view: ClusterView, pod: Pod) -> Refusal | None:
    """Return a refusal if `pod`, its owner, its workload or its namespace is exempt. No setting overrides this."""
    namespace = view.get_namespace(pod.namespace)
    owner = namespace.get_owner(pod)
    # A Deployment or a Rollout copies its annotations to its ReplicaSets and never removes them.
    if owner and owner.kind == "ReplicaSet" and namespace.get_owner(owner) and UNREADABLE not in owner.annotations:
        owner = None
    scopes: tuple[KubeObject | None, ...] = (
        pod,
        owner,
        view.get_workload(namespace.get_workload_id(pod)),
        view.get_objects(Namespace).get(pod.namespace),
    )
    for scope in scopes:
        if scope is not None and is_annotation_enabled(scope.annotations, EXEMPT):
            return Refusal(RefusalCode.EXEMPT, f"{scope.kind} {scope.name} is annotated {EXEMPT}", pod.name)
    return None
