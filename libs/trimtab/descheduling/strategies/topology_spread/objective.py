"""What the search minimizes: the excess skew of a state, and the cost of each node for the next move."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from trimtab.scheduling.node_table import IntArray
from trimtab.scheduling.simulation import Victim
from trimtab.scheduling.spread_constraints import SpreadState

_HARD_WEIGHT = 1 << 24  # Exceeds any pod count, so that hard constraints take precedence over soft ones.

ExcessBySpread = Mapping[SpreadState, int]  # The skew above maxSkew.


def get_constraint_weight(spread: SpreadState) -> int:
    return _HARD_WEIGHT if spread.constraint.is_hard else 1


def compute_objective(excesses: ExcessBySpread) -> tuple[int, int]:
    """Return the total excess of the hard constraints, then that of the soft ones. Lower is better."""
    hard_excess = sum(excess for spread, excess in excesses.items() if spread.constraint.is_hard)
    return hard_excess, sum(excesses.values()) - hard_excess


def compute_node_costs(victim: Victim, spreads: Sequence[SpreadState]) -> IntArray:
    """Return the weighted pod count of each node's domains, over the `spreads` that count `victim`.

    A move to a node of lower cost reduces the sum of the squared pod counts.
    """
    costs = np.zeros(victim.equivalence_class.target_nodes.size, dtype=np.int64)
    for spread in spreads:
        if spread in victim.equivalence_class.counting_spreads:
            costs += spread.count_by_node * get_constraint_weight(spread)
    return costs


@contextmanager
def assume_pod(spreads: Sequence[SpreadState], node_index: int) -> Iterator[None]:
    """Count one more pod on the node `node_index` in each of `spreads`, within the `with` block."""
    for spread in spreads:
        spread.update_pod_count(node_index, 1)
    yield
    for spread in spreads:
        spread.update_pod_count(node_index, -1)
