"""Pod deletion costs that make a ReplicaSet remove pods from its fullest domains first when it scales down."""

from collections import Counter

from trimtab.api.annotations import DELETION_COST, MANAGED_DELETION_COST
from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Proposal
from trimtab.cluster.exemption import check_exemption
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.workload_stability import check_workload_stability
from trimtab.scheduling.cache import SchedulerCache

_PROPOSAL_REASON = "scaling down should take pods from the fullest domain first"


def is_deletion_cost_managed(pod: Pod) -> bool:
    """Return whether the deletion cost of `pod` is unset or was set by Trimtab."""
    deletion_cost = pod.annotations.get(DELETION_COST)
    return deletion_cost is None or deletion_cost == pod.annotations.get(MANAGED_DELETION_COST)


def build_deletion_cost_proposals(
    cache: SchedulerCache, policy: DeschedulerPolicy | None, workload: WorkloadId
) -> list[Proposal]:
    """Return a proposal for each pod of `workload` whose deletion cost should change.

    A pod's cost is its negated rank within its domain, and the ReplicaSet deletes the pod with the lowest cost first.
    """
    view = cache.view
    pods = [
        pod
        for pod in view.list_workload_pods(workload)
        if pod.is_active and pod.owner and pod.owner.kind == "ReplicaSet"
    ]
    if not pods:
        return []
    includes_defaults = policy is not None and policy.includes_default_constraints
    skews = [
        skew
        for skew in cache.get_pod_skews(pods[0])
        if (includes_defaults or not skew.constraint.is_default)
        and len(skew.domains.names) > 1
        and skew.constraint.is_pod_counted(pods[0])
    ]
    if not skews or check_workload_stability(view, workload):
        return []
    coarsest_domains = min(skews, key=lambda skew: len(skew.domains.names)).domains
    pods_by_domain: dict[int, list[Pod]] = {}
    for pod in pods:
        if (node_index := cache.node_table.index_by_name.get(pod.node)) is not None:
            pods_by_domain.setdefault(coarsest_domains.index_by_node_list[node_index], []).append(pod)
    return [
        Proposal(workload, pod.name, pod.uid, "deletion-cost", _PROPOSAL_REASON, 0.0, deletion_cost=deletion_cost)
        for domain_pods in pods_by_domain.values()
        for pod, deletion_cost in _assign_unused_costs(domain_pods)
        if not check_exemption(view, pod)
    ]


def _assign_unused_costs(domain_pods: list[Pod]) -> list[tuple[Pod, int]]:
    """Return the changed costs. A pod keeps a valid cost, so adding or removing one pod updates at most one other."""
    unused_costs = {str(-rank): -rank for rank in range(len(domain_pods))}
    unranked_pods = []
    count_by_node: Counter[str] = Counter()
    for pod in sorted(filter(is_deletion_cost_managed, domain_pods), key=lambda pod: (pod.created_s, pod.name)):
        count_by_node[pod.node] += 1
        if unused_costs.pop(pod.annotations.get(DELETION_COST, "0"), None) is None:
            unranked_pods.append((count_by_node[pod.node], pod))
    # Within a domain, the pods that share a node get the lowest costs.
    unranked_pods.sort(key=lambda entry: entry[0])
    return [(pod, cost) for (_, pod), cost in zip(unranked_pods, unused_costs.values(), strict=False)]
