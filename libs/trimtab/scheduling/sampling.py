"""percentageOfNodesToScore: in a large cluster, kube-scheduler scores only a sample of the feasible nodes."""

import math

import numpy as np

from trimtab.scheduling.node_table import FloatArray, IntArray

_MIN_FEASIBLE_NODES_TO_FIND = 100
_MAX_MISS_PROBABILITY = 0.001
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def compute_sample_size(node_count: int) -> int:
    """Return the number of feasible nodes at which kube-scheduler stops its search, like numFeasibleNodesToFind."""
    return max(_MIN_FEASIBLE_NODES_TO_FIND, node_count * max(5, 50 - node_count // 125) // 100)


def compute_required_node_count(feasible_count: int, sample_size: int) -> int:
    """Return how many of `feasible_count` nodes a set needs, so that a random sample almost surely has one of them."""
    if feasible_count <= sample_size:
        return 1
    return min(feasible_count, math.ceil(math.log(_MAX_MISS_PROBABILITY) / math.log(1 - sample_size / feasible_count)))


def compute_guaranteed_score(scores: FloatArray, sample_size: int) -> float:
    """Return the highest of `scores` that the best node of every sample reaches.

    A sample is a circular window of `sample_size` feasible nodes in search order, at any offset. The order is known
    across zones but not within one, so the nodes with that score must also be too many for a random sample to miss.
    """
    node_count = scores.size
    required_count = compute_required_node_count(node_count, sample_size)
    threshold = float(np.partition(scores, node_count - required_count)[node_count - required_count])
    indexes = (scores >= threshold).nonzero()[0]
    if max((indexes[1:] - indexes[:-1]).max(initial=0), indexes[0] + node_count - indexes[-1]) <= sample_size:
        return threshold
    # Compute the maximum of each window by doubling the window length.
    window_maxima, window_length = scores, 1
    while window_length < sample_size:
        step = min(window_length, sample_size - window_length)
        window_maxima = np.maximum(window_maxima, np.concatenate((window_maxima[step:], window_maxima[:step])))
        window_length += step
    return float(window_maxima.min())


def compute_dispersion_ranks(node_indexes: IntArray) -> FloatArray:
    """Return a fixed rank for each index, such that the lowest ranks are evenly distributed in search order."""
    return np.asarray(node_indexes * _GOLDEN_RATIO % 1, np.float64)
