"""Decides whether a policy allows a pod to be evicted, as the descheduler's DefaultEvictor plugin does."""

from collections.abc import Iterator, Sequence
from itertools import islice

from trimtab.api.annotations import SAFE_TO_EVICT_VOLUMES
from trimtab.api.cluster_scoped import PriorityClass
from trimtab.api.objects import PersistentVolumeClaim, Pod
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.exemption import check_exemption
from trimtab.cluster.node_autoscalers import check_do_not_disrupt, check_node_drain, is_drain_taint
from trimtab.cluster.pdb import check_blocking_pdb
from trimtab.cluster.selectors import match_selector
from trimtab.cluster.view import ClusterView, get_namespace_labels
from trimtab.descheduling.policy import SYSTEM_CRITICAL_PRIORITY, DeschedulerPolicy, DeschedulerProfile, PodProtection
from trimtab.descheduling.scratch_volumes import has_only_scratch_volumes
from trimtab.scheduling.node_table import NodeMask, NodeTable
from trimtab.units import format_duration

EVICT_ANNOTATION = "descheduler.alpha.kubernetes.io/evict"
PREFER_NO_EVICTION_ANNOTATION = "descheduler.alpha.kubernetes.io/prefer-no-eviction"


def find_allowing_profiles(
    view: ClusterView, policy: DeschedulerPolicy, pod: Pod, now_s: float, *, is_surge: bool = False
) -> list[DeschedulerProfile] | Refusal:
    """Return the profiles that allow moving `pod`, or a refusal from the profile with the fewest reasons against it.

    With `is_surge`, no replica is unavailable, so neither `minReplicas` nor a PDB that needs every pod prevents it.
    """
    if refusal := check_exemption(view, pod) or (
        _check_global_policy(view, policy, pod)
        if pod.is_terminal  # Its eviction disrupts nothing.
        else check_do_not_disrupt(view, pod, now_s)
        or check_node_drain(view, pod)
        or _check_global_policy(view, policy, pod)
        or (None if is_surge else check_blocking_pdb(view, pod))
    ):
        return refusal
    reasons_by_profile = [
        (profile, list(_find_exclusion_reasons(view, profile, pod, now_s, is_surge=is_surge)))
        for profile in policy.profiles
    ]
    if allowing_profiles := [profile for profile, reasons in reasons_by_profile if not reasons]:
        return allowing_profiles
    fewest_reasons = min(
        (reasons for _, reasons in reasons_by_profile), key=len, default=["no profile runs the plugin"]
    )
    return Refusal(RefusalCode.PROTECTED, "; ".join(fewest_reasons), pod.name)


def compute_target_nodes(
    node_table: NodeTable, policy: DeschedulerPolicy, profiles: Sequence[DeschedulerProfile]
) -> NodeMask:
    """Return the nodes to which `policy` and any of its `profiles` allow a move, and that no tool drains."""
    profile_nodes = node_table.match_selector(profiles[0].target_selector)
    for profile in profiles[1:]:
        profile_nodes = profile_nodes | node_table.match_selector(profile.target_selector)
    policy_nodes = node_table.ready_nodes & node_table.match_selector(policy.node_selector)
    return policy_nodes & profile_nodes & ~find_drained_nodes(node_table, includes_candidates=False)


def find_drained_nodes(node_table: NodeTable, *, includes_candidates: bool) -> NodeMask:
    """Return the nodes that another tool drains. A `PreferNoSchedule` taint marks only a candidate for that."""
    nodes = ~node_table.all_nodes
    for taint, node_indexes in node_table.node_indexes_by_taint.items():
        if is_drain_taint(taint) and (includes_candidates or taint.effect != "PreferNoSchedule"):
            nodes[node_indexes] = True
    return nodes


def _check_global_policy(view: ClusterView, policy: DeschedulerPolicy, pod: Pod) -> Refusal | None:
    """Apply the rules that hold for every profile."""
    node = view.nodes.get(pod.node)
    if 0 in (policy.max_per_node, policy.max_per_namespace, policy.max_total):
        return Refusal(RefusalCode.POLICY_LIMIT_ZERO, "the policy limits evictions to 0", pod.name)
    if node is None or not node.ready:
        return Refusal(RefusalCode.NODE_NOT_READY, f"its node {pod.node} is not Ready", pod.name)
    if not match_selector(policy.node_selector, node.labels):
        return Refusal(RefusalCode.PROTECTED, f"its node {pod.node} is outside the policy's nodeSelector", pod.name)
    return None


def _find_exclusion_reasons(
    view: ClusterView, profile: DeschedulerProfile, pod: Pod, now_s: float, *, is_surge: bool
) -> Iterator[str]:
    if not profile.is_namespace_selected(pod.namespace):
        yield "the policy's namespaces exclude it"
    if not match_selector(profile.pod_selector, pod.labels):
        yield "the plugin's labelSelector excludes it"
    if profile.namespace_selector and not match_selector(
        profile.namespace_selector, get_namespace_labels(view, pod.namespace)
    ):
        yield "the policy's namespaceLabelSelector excludes it"
    if EVICT_ANNOTATION in pod.annotations:  # As in the descheduler, it overrides all the remaining rules.
        return
    if not match_selector(profile.evictor_selector, pod.labels):
        yield "DefaultEvictor's labelSelector excludes it"
    if profile.honors_prefer_no_eviction and PREFER_NO_EVICTION_ANNOTATION in pod.annotations:
        yield f"it is annotated {PREFER_NO_EVICTION_ANNOTATION}, and noEvictionPolicy is Mandatory"
    if profile.min_pod_age_s is not None and (pod.started_s is None or now_s - pod.started_s < profile.min_pod_age_s):
        yield f"it is younger than minPodAge ({format_duration(profile.min_pod_age_s)})"
    has_min_replicas = profile.min_replicas > 1 and not pod.has_multiple_owners and not is_surge
    if has_min_replicas and _count_owner_pods(view, pod, profile.min_replicas) < profile.min_replicas:
        yield f"its owner has fewer pods than minReplicas ({profile.min_replicas})"
    yield from _find_protection_reasons(view, profile, pod)


def _find_protection_reasons(view: ClusterView, profile: DeschedulerProfile, pod: Pod) -> Iterator[str]:
    protections = profile.protections
    if pod.owner is None and (pod.phase != "Failed" or PodProtection.FAILED_BARE in protections):
        yield f"it has no owner ({PodProtection.FAILED_BARE})" if pod.phase == "Failed" else "it has no owner"
    if pod.owner and pod.owner.base_kind == "DaemonSet" and PodProtection.DAEMON_SET in protections:
        yield f"it belongs to a DaemonSet ({PodProtection.DAEMON_SET})"
    if pod.spec.has_local_storage and PodProtection.LOCAL_STORAGE in protections:
        if not profile.ignores_scratch_volumes:
            yield f"it has an emptyDir or hostPath volume ({PodProtection.LOCAL_STORAGE})"
        elif not has_only_scratch_volumes(view, pod):
            remedy = "" if pod.spec.has_host_path else f"; if its data may be lost, list it in {SAFE_TO_EVICT_VOLUMES}"
            yield f"it has an emptyDir or hostPath volume that may hold data ({PodProtection.LOCAL_STORAGE}){remedy}"
    if pod.pvc_names and PodProtection.PVC in protections and _has_protected_pvc(view, profile, pod):
        yield f"it has a persistent volume claim ({PodProtection.PVC})"
    if pod.spec.has_resource_claims and PodProtection.RESOURCE_CLAIMS in protections:
        yield f"it has a resource claim ({PodProtection.RESOURCE_CLAIMS})"
    if PodProtection.WITHOUT_PDB in protections and not view.get_namespace(pod.namespace).find_selecting_objects(
        PodDisruptionBudget, pod.labels
    ):
        yield f"no PDB covers it ({PodProtection.WITHOUT_PDB})"
    if PodProtection.SYSTEM_CRITICAL not in protections:
        return
    threshold = profile.priority_threshold
    if isinstance(threshold, str):
        if (priority_class := view.get_objects(PriorityClass).get(threshold)) is None:
            yield f"priorityThreshold names the priority class {threshold}, which was not found"
            return
        threshold = priority_class.value
    if pod.spec.priority >= SYSTEM_CRITICAL_PRIORITY:
        yield f"it is system-critical ({PodProtection.SYSTEM_CRITICAL})"
    elif pod.spec.priority >= threshold:
        yield f"its priority {pod.spec.priority} is not below priorityThreshold ({threshold})"


def _has_protected_pvc(view: ClusterView, profile: DeschedulerProfile, pod: Pod) -> bool:
    storage_classes = profile.protected_storage_classes
    claims = map(view.get_namespace(pod.namespace).get_objects(PersistentVolumeClaim).get, pod.pvc_names)
    return not storage_classes or any(
        not claim or not claim.storage_class or claim.storage_class in storage_classes for claim in claims
    )


def _count_owner_pods(view: ClusterView, pod: Pod, limit: int) -> int:
    """Count up to `limit`, so that the cost does not grow with the size of the workload."""
    list_pods = view.list_workload_pods if pod.is_terminal else view.list_active_pods
    siblings = (sibling for sibling in list_pods(view.get_workload_id(pod)) if sibling.owner == pod.owner)
    return len(list(islice(siblings, limit)))
