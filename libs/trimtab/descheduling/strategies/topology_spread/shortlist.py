"""Limits the planning of a large group's next moves to a few pods of each kind.

The evictor plans again after each eviction, so only the first moves of a plan are ever executed. Replicas are mostly
interchangeable, so those moves can be found without evaluating every pod.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.api.objects import Pod
from trimtab.descheduling.strategies.topology_spread.bounds import compute_min_moves, compute_moves_to_gain
from trimtab.descheduling.strategies.topology_spread.node_classes import refine_classes
from trimtab.descheduling.strategies.topology_spread.search import MAX_SEARCHED_MOVES
from trimtab.scheduling.cache import SchedulerCache, get_equivalence_key, get_representative_pods
from trimtab.scheduling.plugins.volume_binding import get_volume_node_affinities
from trimtab.scheduling.spread_constraints import ConstraintSkew, SpreadState

_MIN_HORIZON = 4
_SPARE_PODS_PER_KIND = 4  # Alternatives to pods that the gate blocks.


class Shortlist(NamedTuple):
    pods: list[Pod]  # Evictable pods, enough for `horizon` moves from any domain.
    horizon: int  # The number of moves to plan.


def get_victim_rank(pod: Pod) -> tuple[int, float, str]:
    """Return a sort key that puts the lowest priority first, and then the newest pod."""
    return pod.spec.priority, -pod.created_s, pod.name


def compute_horizon(pods: list[Pod], skews: Sequence[ConstraintSkew], violated_skews: Sequence[ConstraintSkew]) -> int:
    """Return how many moves must be planned to be sure of the first one. `skews` are all those of `pods`."""
    spreads = list(map(SpreadState, violated_skews))
    remaining_count = max(compute_min_moves(spread, 0) for spread in spreads)
    if remaining_count <= MAX_SEARCHED_MOVES and (len(skews) > 1 or len(get_representative_pods(pods)) > 1):
        return remaining_count  # If the greedy algorithm needs more, a complete search may improve on it.
    # Where many domains are equally full, it takes many moves to lower the skew at all.
    return max(_MIN_HORIZON, compute_moves_to_gain(spreads))


def select_shortlisted_pods(
    cache: SchedulerCache,
    pods: list[Pod],
    skews: Sequence[ConstraintSkew],
    horizon: int,
    is_evictable: Callable[[Pod], bool],
) -> list[Pod]:
    """Return the best-ranked evictable `pods` of each kind. Pods of one kind have the same effect on `skews`."""
    node_table = cache.node_table
    coarse_domains = [skew.domains.index_by_node for skew in skews if not skew.domains.is_per_node]
    node_classes = refine_classes(np.zeros(node_table.node_count, dtype=np.int64), coarse_domains)
    class_by_node = dict(zip(node_table.names, node_classes.tolist(), strict=True))
    # For a constraint on single nodes, what matters is the pod count of a pod's node when its turn comes.
    count_by_node = Counter(pod.node for pod in pods) if len(coarse_domains) < len(skews) else None
    limit = horizon + _SPARE_PODS_PER_KIND
    count_by_kind: dict[Hashable, int] = {}
    shortlisted_pods = []
    spec = owner = class_index = None
    class_indexes: dict[Hashable, int] = {}
    for pod in sorted(pods, key=get_victim_rank):
        if pod.spec is not spec or pod.owner is not owner:  # The view interns both.
            spec, owner = pod.spec, pod.owner
            class_index = class_indexes.setdefault(get_equivalence_key(pod), len(class_indexes))
        node_pod_count = 0
        if count_by_node is not None:
            node_pod_count = count_by_node[pod.node] = count_by_node[pod.node] - 1
        volumes = pod.pvc_names and get_volume_node_affinities(cache.view, pod)
        kind = class_index, class_by_node.get(pod.node), node_pod_count, pod.ready, volumes
        if (count := count_by_kind.get(kind, 0)) < limit and is_evictable(pod):
            count_by_kind[kind] = count + 1
            shortlisted_pods.append(pod)
    return shortlisted_pods
