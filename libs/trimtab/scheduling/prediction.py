"""The bounded summary of a predicted placement that an action records, and its verification.

Thousands of nodes may be equally good, and a node that was predicted to be full may have capacity after all. So a
placement is verified by the pod count of its domain as well as by the domain's name.
"""

from collections.abc import Collection
from typing import NamedTuple

from trimtab.api.objects import Pod
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.simulation import PredictedPlacement
from trimtab.scheduling.spread_constraints import ConstraintSkew

_MAX_LISTED_NAMES = 20


class PlacementSummary(NamedTuple):
    domains: dict[str, tuple[str, ...]]  # By topology key.
    domain_pod_counts: dict[str, int]  # By topology key: the maximum number of other pods in a predicted domain.
    node_names: tuple[str, ...] = ()  # Empty if there are more than `_MAX_LISTED_NAMES`.


def summarize_placement(cache: SchedulerCache, victim: Pod, placement: PredictedPlacement) -> PlacementSummary:
    """Summarize `placement` before the eviction, while `cache` still counts `victim`."""
    pod_counts: dict[str, int] = {}
    for skew in cache.get_skews_counting_pod(victim):
        if (key := skew.constraint.topology_key) in placement.target_domains:
            max_count = _compute_max_other_pods(cache, skew, victim, set(placement.target_domains[key]))
            pod_counts[key] = pod_counts.get(key, 0) + max_count
    node_names = placement.node_names if placement.node_indexes.size <= _MAX_LISTED_NAMES else ()
    return PlacementSummary(placement.list_domains(_MAX_LISTED_NAMES), pod_counts, node_names)


def find_mispredicted_key(cache: SchedulerCache, pod: Pod, prediction: PlacementSummary) -> str | None:
    """Return a topology key for which the scheduled `pod` is in a worse domain than `prediction` allows.

    A key for which no constraint counts `pod` is never returned.
    """
    node = cache.view.nodes.get(pod.node)
    labels = node.labels if node else {}
    for key, max_count in prediction.domain_pod_counts.items():
        if (domain := labels.get(key)) in prediction.domains[key]:
            continue
        skews = [skew for skew in cache.get_skews_counting_pod(pod) if skew.constraint.topology_key == key]
        if domain is None or sum(_compute_max_other_pods(cache, skew, pod, (domain,)) for skew in skews) > max_count:
            return key
    return None


def _compute_max_other_pods(cache: SchedulerCache, skew: ConstraintSkew, pod: Pod, domains: Collection[str]) -> int:
    """Return the maximum pod count of `skew` over `domains`, excluding `pod`."""
    node_index = cache.node_table.index_by_name.get(pod.node)
    pod_domain_index = None if node_index is None else skew.domains.index_by_node_list[node_index]
    pod_counts = (
        pod_count - (domain_index == pod_domain_index)
        for domain_index, pod_count in skew.count_by_domain.items()
        if skew.domains.names[domain_index] in domains
    )
    return max(pod_counts, default=0)
