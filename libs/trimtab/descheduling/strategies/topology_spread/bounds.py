"""Lower bounds on the excess skew and on the move count. A sequence that meets both is optimal, and needs no search."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trimtab.scheduling.node_table import FloatArray
from trimtab.scheduling.simulation import SchedulingSimulation, Victim, get_node_indexes
from trimtab.scheduling.spread_constraints import SpreadState


def compute_min_excess(simulation: SchedulingSimulation, spread: SpreadState, victims: Sequence[Victim]) -> int:
    """Return the excess of `spread` if `victims` could move to any free capacity, ignoring all other constraints."""
    if not spread.excess:
        return 0
    pod_counts, domain_by_node = spread.domain_pod_counts, spread.domains.index_by_node
    domain_count, total_count, max_skew = pod_counts.size, int(pod_counts.sum()), spread.constraint.max_skew
    counted_victims = (victim for victim in victims if spread in victim.equivalence_class.counting_spreads)
    victim_counts = np.bincount(domain_by_node[get_node_indexes(counted_victims)], minlength=domain_count + 1)
    incoming_counts = np.bincount(
        domain_by_node, _count_max_incoming_pods(simulation, spread, victims), domain_count + 1
    )
    lower_bounds, upper_bounds = pod_counts - victim_counts[:domain_count], pod_counts + incoming_counts[:domain_count]
    if spread.constraint.is_hard:  # The scheduler fills no domain to more than maxSkew above the emptiest.
        max_schedulable_count = (0 if spread.is_below_min_domains else upper_bounds.min()) + max_skew
        upper_bounds = np.minimum(upper_bounds, np.maximum(pod_counts, max_schedulable_count))

    def is_feasible_maximum(count: int) -> bool:
        return bool(np.minimum(upper_bounds, count).sum() >= total_count)

    def is_infeasible_minimum(count: int) -> bool:
        return bool(count > upper_bounds.min() or np.maximum(lower_bounds, count).sum() > total_count)

    count_range = range(spread.count_range[1] + 1)
    lowest_maximum = bisect_left(count_range, True, int(lower_bounds.max()), key=is_feasible_maximum)
    highest_minimum = (
        0 if spread.is_below_min_domains else bisect_left(count_range, True, key=is_infeasible_minimum) - 1
    )
    return max(0, lowest_maximum - highest_minimum - max_skew)


def compute_min_moves(spread: SpreadState, target_excess: int) -> int:
    """Return a lower bound on the moves that reduce the excess of `spread` to `target_excess`.

    Every domain's pod count must end within one interval. At best, a move takes one pod from a domain above that
    interval and adds one to a domain below it.
    """
    if spread.excess <= target_excess:
        return 0
    width, domain_count = spread.constraint.max_skew + target_excess, spread.domain_pod_counts.size
    frequencies = np.bincount(spread.domain_pod_counts).tolist()
    histogram = [(pod_count, frequency) for pod_count, frequency in enumerate(frequencies) if frequency]
    total_count = sum(pod_count * frequency for pod_count, frequency in histogram)
    mean_floor, mean_ceiling = total_count // domain_count, -(-total_count // domain_count)
    interval_starts = (0,) if spread.is_below_min_domains else range(max(0, mean_ceiling - width), mean_floor + 1)

    def count_surplus(start: int) -> int:
        end = start + width
        return sum((pod_count - end) * frequency for pod_count, frequency in histogram if pod_count > end)

    def count_deficit(start: int) -> int:
        return sum((start - pod_count) * frequency for pod_count, frequency in histogram if pod_count < start)

    # The surplus falls and the deficit rises with the start, so their maximum is lowest where they cross.
    index = bisect_left(interval_starts, True, key=lambda start: count_deficit(start) >= count_surplus(start))
    closest_starts = interval_starts[max(0, index - 1) : index + 1]
    return min(max(count_surplus(start), count_deficit(start)) for start in closest_starts)


def compute_moves_to_gain(spreads: Sequence[SpreadState]) -> int:
    """Return a lower bound on the moves that reduce the excess of any of the violated `spreads`."""
    return min(compute_min_moves(spread, spread.excess - 1) for spread in spreads)


def _count_max_incoming_pods(
    simulation: SchedulingSimulation, spread: SpreadState, victims: Sequence[Victim]
) -> FloatArray:
    """Return, for each node, an upper bound on the replacements that it can take of the `victims` in `spread`."""
    count_by_class = Counter(
        victim.equivalence_class for victim in victims if spread in victim.equivalence_class.counting_spreads
    )
    incoming_counts = np.zeros(simulation.node_table.node_count)
    for pod_class, victim_count in count_by_class.items():
        fitting_counts = simulation.node_resources.count_fitting_pods(pod_class.incoming_pod.requests)
        # A victim of another size may release capacity for several pods of this class.
        other_victims = (victim for victim in victims if victim.pod.spec != pod_class.incoming_pod.pod.spec)
        fitting_counts[get_node_indexes(other_victims)] = victim_count
        incoming_counts += np.minimum(fitting_counts, victim_count) * pod_class.reachable_nodes
    return incoming_counts
