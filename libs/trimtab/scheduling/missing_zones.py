"""The zones that had an eligible node for a pod in the last 7 days, and have none now.

kube-scheduler counts only the zones of existing nodes, so it takes 5/4/0 for a skew of 1 once the third has no node.
"""

from typing import NamedTuple

import numpy as np

from trimtab.api.cluster_scoped import Node, ZoneHistory
from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import Pod, PodSpec, WorkloadId
from trimtab.cluster.node_autoscalers import is_transient_taint
from trimtab.scheduling.cache import SchedulerCache, get_representative_pods
from trimtab.scheduling.node_table import NodeTable
from trimtab.scheduling.plugins.node_affinity import match_node_affinity
from trimtab.scheduling.plugins.taint_toleration import is_taint_tolerated
from trimtab.scheduling.spread_constraints import ConstraintSkew


class MissingZoneSkew(NamedTuple):
    """A zone constraint that is violated if each of `missing_zones` counts as a domain with no pod."""

    existing_skew: ConstraintSkew  # As kube-scheduler computes it.
    missing_zones: tuple[str, ...]
    skew: int  # The pod count of the fullest zone.


def find_missing_zones(cache: SchedulerCache, pod: Pod) -> tuple[str, ...]:
    """Return the sorted missing zones of `pod`. The result is cached for all pods with the same node requirements."""
    histories, spec = cache.view.get_objects(ZoneHistory).values(), pod.spec
    if not histories:
        return ()
    node_table, versions = cache.node_table, tuple((history.name, history.updated_s) for history in histories)

    def build_history_table() -> NodeTable:
        return NodeTable(
            Node(name=f"{history.name}/{index}", labels=node_type.labels, taints=node_type.taints)
            for history in histories
            for index, node_type in enumerate(history.node_types)
        )

    def compute_missing_zones() -> tuple[str, ...]:
        history_table = node_table.get_or_compute_value(("zone history", versions), build_history_table)
        return tuple(sorted(_find_eligible_zones(history_table, spec) - _find_eligible_zones(node_table, spec)))

    cache_key = "missing zones", versions, spec.node_selector, spec.required_node_affinity, spec.tolerations
    return node_table.get_or_compute_value(cache_key, compute_missing_zones)


def list_missing_zone_skews(cache: SchedulerCache, workload: WorkloadId) -> list[MissingZoneSkew]:
    """Return each zone constraint of `workload` that its missing zones violate."""
    if not cache.view.get_objects(ZoneHistory):
        return []
    results: dict[ConstraintSkew, MissingZoneSkew] = {}
    for pod in get_representative_pods([pod for pod in cache.view.list_workload_pods(workload) if pod.is_active]):
        missing_zones = find_missing_zones(cache, pod)
        for skew in cache.get_pod_skews(pod) if missing_zones else ():
            max_count = max(skew.count_by_domain.values(), default=0)
            if skew.constraint.topology_key == ZONE_LABEL and max_count > skew.constraint.max_skew:
                # Other pods that the constraint counts may run in such a zone, on nodes that `pod` cannot use.
                used_zones = {skew.domains.names[index] for index in skew.count_by_domain}
                if empty_zones := tuple(zone for zone in missing_zones if zone not in used_zones):
                    results[skew] = MissingZoneSkew(skew, empty_zones, max_count)
    return list(results.values())


def _find_eligible_zones(node_table: NodeTable, spec: PodSpec) -> set[str]:
    """Return the zones with a node that `spec` may use, even if that node is now full, cordoned or not Ready."""
    eligible_nodes = match_node_affinity(node_table, spec).copy()
    for taint, node_indexes in node_table.node_indexes_by_taint.items():
        if not (taint.effect == "PreferNoSchedule" or is_transient_taint(taint) or is_taint_tolerated(spec, taint)):
            eligible_nodes[node_indexes] = False
    zones = node_table.get_domains(ZONE_LABEL)
    return {zones.names[index] for index in np.flatnonzero(zones.find_present_domains(eligible_nodes)[:-1])}
