"""Whether a pod may be replaced by a surge, which starts the replacement before the eviction."""

from msgspec.structs import replace

from trimtab.api.labels import POD_TEMPLATE_HASH_LABEL
from trimtab.api.objects import Labels, PersistentVolumeClaim, Pod, Service, Workload
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.pdb import check_blocking_pdb, compute_desired_healthy, count_expected_pods
from trimtab.cluster.resource_quotas import QuotaEvaluator
from trimtab.cluster.selectors import match_selector
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings


def can_surge(view: ClusterView, settings: Settings, pod: Pod) -> bool:
    return settings.is_surge_enabled and check_surge(view, pod) is None


def check_surge(view: ClusterView, pod: Pod) -> Refusal | None:
    """Return why `--surge` would not apply to `pod`, which is then evicted first, or `None` if it may apply.

    The gate also needs quota and a node for the second copy, which depend on the size of the replacement.
    """
    namespace = view.get_namespace(pod.namespace)
    refusal = (
        _check_owner(namespace, pod)
        or _check_exclusive_resources(namespace, pod)
        or _check_selectors(namespace, pod)
        or check_surge_budgets(view, pod)
    )
    if refusal is None and not pod.ready:
        refusal = Refusal(RefusalCode.NO_SURGE, "it is not Ready, so its eviction costs no availability")
    return refusal and Refusal(refusal.code, refusal.reason, pod.name)


def check_surge_quota(view: ClusterView, replacement: Pod) -> Refusal | None:
    """Refuse if a ResourceQuota would reject `replacement` while the pod that it replaces still runs."""
    refusal = QuotaEvaluator(view.get_namespace(replacement.namespace)).check_spec(replacement.spec)
    return refusal and Refusal(refusal.code, f"for a second copy, {refusal.reason}")


def check_deployment_strategy(deployment: Workload) -> Refusal | None:
    if deployment.max_surge:
        return None
    reason = f"Deployment {deployment.name} allows no extra pod; that needs RollingUpdate with maxSurge above 0"
    return Refusal(RefusalCode.NO_SURGE, reason)


def check_surge_budgets(view: ClusterView, pod: Pod) -> Refusal | None:
    """Refuse if the PDBs of `pod` forbid its eviction even after a replacement has become available."""
    budgets = view.get_namespace(pod.namespace).find_selecting_objects(PodDisruptionBudget, pod.labels)
    if len(budgets) > 1:
        return check_blocking_pdb(view, pod)
    for budget in budgets:
        if budget.max_unavailable in (0, "0%"):
            return Refusal(RefusalCode.PDB, f"PDB {budget.name} has maxUnavailable: 0, which means never")
        pod_count = count_expected_pods(view, budget)
        if compute_desired_healthy(budget, pod_count) > pod_count:
            return Refusal(RefusalCode.PDB, f"PDB {budget.name} requires more than its {pod_count} pods")
    return None


def append_surge_refusal(refusal: Refusal, surge_refusal: Refusal | None) -> Refusal:
    """Return `refusal`, which a surge would lift, with the reason that none applies."""
    if surge_refusal is None:
        return refusal
    return replace(refusal, reason=f"{refusal.reason}; it cannot surge, since {surge_refusal.reason}")


def get_released_labels(pod: Pod) -> Labels:
    return {key: value for key, value in pod.labels.items() if key != POD_TEMPLATE_HASH_LABEL}


def _check_owner(namespace: NamespaceView, pod: Pod) -> Refusal | None:
    replica_set = namespace.get_owner(pod)
    deployment = replica_set and namespace.get_owner(replica_set)
    if not (replica_set and deployment and (replica_set.kind, deployment.kind) == ("ReplicaSet", "Deployment")):
        return Refusal(RefusalCode.NO_SURGE, "only a Deployment's pod can run beside its replacement")
    if pod.is_released:
        return Refusal(RefusalCode.NO_SURGE, "its replacement has already been started")
    if pod.has_multiple_owners:
        return Refusal(RefusalCode.NO_SURGE, "it has several owners")
    if refusal := check_deployment_strategy(deployment):
        return refusal
    if match_selector(replica_set.selector, get_released_labels(pod)):
        return Refusal(RefusalCode.NO_SURGE, f"ReplicaSet {replica_set.name} does not select on pod-template-hash")
    return None


def _check_exclusive_resources(namespace: NamespaceView, pod: Pod) -> Refusal | None:
    for container in pod.spec.containers:
        if container.host_ports:
            return Refusal(RefusalCode.HOST_PORT, f"it uses host port {container.host_ports[0].port}")
    if pod.spec.has_inline_disks:
        return Refusal(RefusalCode.VOLUME, "it mounts a disk that two pods may be unable to share")
    for name in pod.pvc_names:
        claim = namespace.get_objects(PersistentVolumeClaim).get(name)
        if claim is None:
            return Refusal(RefusalCode.VOLUME, f"the access modes of PersistentVolumeClaim {name} are not known")
        if claim.is_read_write_once or claim.is_read_write_once_pod:
            mode = "ReadWriteOncePod" if claim.is_read_write_once_pod else "ReadWriteOnce"
            return Refusal(RefusalCode.VOLUME, f"PersistentVolumeClaim {name} is {mode}")
    return None


def _check_selectors(namespace: NamespaceView, pod: Pod) -> Refusal | None:
    """Refuse if the release would change which Services and PDBs select `pod`, or let another controller adopt it."""
    released_labels = get_released_labels(pod)
    for kind in (Service, PodDisruptionBudget):
        names_before, names_after = (
            {item.name for item in namespace.find_selecting_objects(kind, labels)}
            for labels in (pod.labels, released_labels)
        )
        if names := names_before ^ names_after:
            return Refusal(RefusalCode.HASH_SELECTOR, f"{kind.KIND} {min(names)} selects on pod-template-hash")
    for controller in namespace.standalone_controllers.values():
        if match_selector(controller.selector, released_labels):
            return Refusal(RefusalCode.NO_SURGE, f"{controller.kind} {controller.name} would adopt it")
    return None
