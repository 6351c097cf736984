"""The HPA controller's arithmetic, for many candidate requests at once."""

from collections.abc import Sequence

import numpy as np

from trimtab.api.hpa import HpaScaling
from trimtab.sizing.table import FloatArray

# The history is split into segments that are simulated in parallel, each from the equilibrium of its first sample.
_SEGMENT_LENGTH = 96


def compute_loads(
    scaling: HpaScaling, containers: Sequence[str], usage: FloatArray, requests: FloatArray
) -> FloatArray:
    """Return the fractional replica count at which the highest CPU metric would be exactly at its target.

    `usage` is summed over pods and `requests` are per pod. Both have one column for each of `containers`. The result
    has a row for each row of `usage`, and a column for each row of `requests`.
    """
    loads = np.zeros((len(usage), len(requests)))
    for metric_container, percent in scaling.cpu_targets:
        is_included = np.array([metric_container in ("", name) for name in containers], np.float64)
        capacities = np.maximum(requests @ is_included, 1) * percent / 100
        np.maximum(loads, np.outer(usage @ is_included, 1 / capacities), out=loads)
    return loads


def compute_next_replicas(scaling: HpaScaling, loads: FloatArray, replicas: FloatArray) -> FloatArray:
    """Return the replica counts after the HPA has seen `loads` on `replicas` pods."""
    is_outside_tolerance = (loads > replicas * (1 + scaling.scale_up_tolerance)) | (
        loads < replicas * (1 - scaling.scale_down_tolerance)
    )
    desired_replicas = np.where(is_outside_tolerance, np.ceil(loads), replicas)
    return np.asarray(np.minimum(np.maximum(desired_replicas, max(scaling.min_replicas, 1)), scaling.max_replicas))


def simulate_replicas(scaling: HpaScaling, loads: FloatArray) -> FloatArray:
    """Return the replica count that serves each of `loads`, whose rows are times. The HPA reacts one row late."""
    row_count, candidate_count = loads.shape
    segments = np.pad(loads, ((0, -row_count % _SEGMENT_LENGTH), (0, 0))).reshape(-1, _SEGMENT_LENGTH, candidate_count)
    counts = np.empty_like(segments)
    preceding_loads = np.concatenate((segments[:1, 0], segments[:-1, -1]))
    replicas = compute_next_replicas(scaling, preceding_loads, np.zeros_like(preceding_loads))
    for index in range(_SEGMENT_LENGTH):
        counts[:, index] = replicas
        replicas = compute_next_replicas(scaling, segments[:, index], replicas)
    return counts.reshape(-1, candidate_count)[:row_count]
