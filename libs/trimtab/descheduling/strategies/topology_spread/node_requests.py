"""Plans a surge into a zone that has no node or no capacity, so that a node autoscaler sees a Pending pod there."""

from collections.abc import Sequence

from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal
from trimtab.descheduling.strategy import NodeRequest, PlanningContext
from trimtab.scheduling.missing_zones import find_missing_zones
from trimtab.scheduling.node_requirements import get_volume_requirements, is_tied_to_existing_nodes
from trimtab.scheduling.placement_predictor import PlacementPredictor
from trimtab.scheduling.spread_constraints import ConstraintSkew
from trimtab.scheduling.surge_placement import simulate_surge


def plan_zone_request(
    predictor: PlacementPredictor, skew: ConstraintSkew, movable_pods: Sequence[Pod], context: PlanningContext
) -> NodeRequest | None:
    """Return a request for the emptiest zones that violate the zone constraint `skew` and lack only a node."""
    view, constraint = predictor.view, skew.constraint
    pod_counts = skew.get_domain_pod_counts(max_empty_domains=len(skew.domains.names))
    max_count = max(pod_counts.values(), default=0)
    victims = (pod for pod in movable_pods if pod_counts.get(_get_zone(predictor, pod)) == max_count)
    victim = min(
        victims, key=lambda pod: (pod.uid not in context.resize_pod_uids, -pod.created_s, pod.name), default=None
    )
    if victim is None or any(get_volume_requirements(view, victim)) or is_tied_to_existing_nodes(view, victim):
        return None
    if isinstance(simulation := simulate_surge(predictor, victim, context.in_flight_replacements), Refusal):
        return None

    # An empty zone satisfies no required pod affinity.
    needs_other_pod = any(not (term.is_anti_affinity or term.weight) for term in victim.spec.pod_affinity_terms)
    missing_zones = () if needs_other_pod else find_missing_zones(predictor.cache, victim)
    requestable_counts = {zone: 0 for zone in missing_zones if not pod_counts.get(zone)}
    # A required affinity leaves fewer domains than minDomains, which limits the zone to maxSkew pods.
    count_limit = constraint.max_skew if constraint.min_domains > 1 else max_count
    for index, zone in enumerate(skew.domains.names):
        if pod_counts[zone] < min(max_count - constraint.max_skew, count_limit) and simulation.is_new_node_sufficient(
            skew.domains.index_by_node == index
        ):
            requestable_counts[zone] = pod_counts[zone]
    min_count = min(requestable_counts.values(), default=max_count)
    if max_count - min_count <= constraint.max_skew:
        return None
    zones = tuple(sorted(zone for zone, count in requestable_counts.items() if count == min_count))
    reason = (
        f"skew on {ZONE_LABEL} is {max_count - min_count}, over maxSkew {constraint.max_skew}, "
        f"and {' or '.join(zones)} needs a new node"
    )
    return NodeRequest(victim, {ZONE_LABEL: zones}, {ZONE_LABEL: min_count}, reason)


def _get_zone(predictor: PlacementPredictor, pod: Pod) -> str:
    node = predictor.view.nodes.get(pod.node)
    return node.labels.get(ZONE_LABEL, "") if node else ""
