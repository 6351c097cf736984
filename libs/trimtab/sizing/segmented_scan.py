"""Vectorized running maxima within groups of rows, such as the samples of one instance."""

import numpy as np

from trimtab.sizing.table import FloatArray, IntArray


def compute_exclusive_maximum(groups: IntArray, values: FloatArray) -> FloatArray:
    """Return, per row, the maximum of `values` in the earlier rows of its group, or -inf. `groups` must ascend."""
    # NumPy orders complex numbers by real part first, so the running maximum restarts with every group.
    pairs = np.empty(len(groups), np.complex128)
    pairs.real, pairs.imag = groups, values
    maxima = np.full(len(groups), -np.inf)
    maxima[1:] = np.where(groups[1:] == groups[:-1], np.maximum.accumulate(pairs).imag[:-1], -np.inf)
    return maxima


def advance_timestamps(latest_s: FloatArray, indexes: IntArray, times_s: FloatArray, order: IntArray) -> FloatArray:
    """Raise `latest_s[indexes]` to `times_s` in place, and return its value before each row.

    `order` must sort `indexes` stably.
    """
    previous_s = np.empty(len(indexes))
    previous_s[order] = compute_exclusive_maximum(indexes[order], times_s[order])
    np.maximum(previous_s, latest_s[indexes], out=previous_s)
    np.maximum.at(latest_s, indexes, times_s)
    return previous_s
