"""Decaying histograms with the Vertical Pod Autoscaler's buckets, one per row of a table.

Rounding decides ties between percentiles, so the order of the floating-point operations must match upstream's.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trimtab.sizing.table import Column, FloatArray, IntArray, Table
from trimtab.units import DAY_S

BUCKET_COUNT = 176
MIN_BUCKET_WEIGHT = 1e-4
HALF_LIFE_S = DAY_S
_BUCKET_GROWTH_RATIO = 1.05
_RESCALE_AFTER_S = 100 * HALF_LIFE_S


def _compute_power(base: float, exponent: int) -> float:
    """Exponentiate by squaring, as Go's `math.Pow` does. `**` rounds differently."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def compute_exp2(exponents: FloatArray) -> FloatArray:
    """Return 2 ** `exponents` by fdlibm's approximation. `np.exp2` differs in the last bit, and between CPUs."""
    integer_part = np.trunc(exponents + np.copysign(0.5, exponents))
    high = (exponents - integer_part) * 6.93147180369123816490e-01
    low = (integer_part - exponents) * 1.90821492927058770002e-10
    remainder = high - low
    square = remainder * remainder
    polynomial = -1.65339022054652515390e-06 + square * 4.13813679705723846039e-08
    for coefficient in (6.61375632143793436117e-05, -2.77777777770155933842e-03, 1.66666666666666657415e-01):
        polynomial = coefficient + square * polynomial
    correction = remainder - square * polynomial
    return np.ldexp(1 - ((low - remainder * correction / (2 - correction)) - high), integer_part.astype(np.int32))


class ExponentialBuckets:
    """Buckets that each are 5% wider than the previous one.

    `first_bucket_size` is in base units (cores or bytes). All other values are amounts (millicores or bytes).
    """

    def __init__(self, first_bucket_size: float, amounts_per_unit: int) -> None:
        self._first_bucket_size, self._amounts_per_unit = first_bucket_size, amounts_per_unit
        starts = np.array(
            [
                first_bucket_size * (_compute_power(_BUCKET_GROWTH_RATIO, index) - 1) / (_BUCKET_GROWTH_RATIO - 1)
                for index in range(BUCKET_COUNT)
            ]
        )
        self.starts: FloatArray = np.floor(starts * amounts_per_unit)
        self.ends: FloatArray = np.append(self.starts[1:], self.starts[-1])

    def find_bucket_indexes(self, amounts: FloatArray) -> IntArray:
        values = amounts / self._amounts_per_unit
        indexes = np.log(values * (_BUCKET_GROWTH_RATIO - 1) / self._first_bucket_size + 1) / np.log(
            _BUCKET_GROWTH_RATIO
        )
        return np.where(values < self._first_bucket_size, 0, np.minimum(indexes, BUCKET_COUNT - 1)).astype(np.int64)


CPU_BUCKETS = ExponentialBuckets(0.01, amounts_per_unit=1000)
MEMORY_BUCKETS = ExponentialBuckets(1e7, amounts_per_unit=1)


def compute_distribution(buckets: ExponentialBuckets, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the bucket ends and their probabilities, omitting buckets of negligible weight."""
    is_significant = weights > weights.sum() * 1e-6
    return buckets.ends[is_significant], weights[is_significant] / weights[is_significant].sum()


def build_histogram_columns(name: str) -> dict[str, Column]:
    return {name: Column(shape=(BUCKET_COUNT,)), f"{name}_total": Column(), f"{name}_reference_s": Column(fill=-np.inf)}


@dataclass(frozen=True)
class DecayingHistograms:
    """A view of three columns. Instead of decaying old weights, new ones double per half-life after `reference_s`."""

    buckets: ExponentialBuckets
    weights: FloatArray
    total_weights: FloatArray
    reference_s: FloatArray

    @classmethod
    def from_table(cls, table: Table, name: str, buckets: ExponentialBuckets) -> "DecayingHistograms":
        return cls(buckets, table[name], table[f"{name}_total"], table[f"{name}_reference_s"])

    def add_samples(
        self, series_indexes: IntArray, amounts: FloatArray, weights: FloatArray, time_s: FloatArray
    ) -> None:
        """Add the samples in order. A negative weight subtracts an earlier sample."""
        while (overflow_indexes := np.flatnonzero(time_s > self.reference_s[series_indexes] + _RESCALE_AFTER_S)).size:
            shifted_series, first_indexes = np.unique(series_indexes[overflow_indexes], return_index=True)
            shift_indexes = np.full(len(self.total_weights), len(series_indexes))
            shift_indexes[shifted_series] = overflow_indexes[first_indexes]
            is_before_shift = np.arange(len(series_indexes)) < shift_indexes[series_indexes]
            self._add_weights(
                series_indexes[is_before_shift],
                amounts[is_before_shift],
                weights[is_before_shift],
                time_s[is_before_shift],
            )
            self._shift_reference_time(
                shifted_series, np.floor(time_s[overflow_indexes[first_indexes]] / HALF_LIFE_S + 0.5) * HALF_LIFE_S
            )
            series_indexes, amounts, weights, time_s = (
                series_indexes[~is_before_shift],
                amounts[~is_before_shift],
                weights[~is_before_shift],
                time_s[~is_before_shift],
            )
        self._add_weights(series_indexes, amounts, weights, time_s)

    def merge_weights(self, series_index: int, weights: FloatArray, total_weight: float, reference_s: float) -> None:
        if reference_s > self.reference_s[series_index]:
            self._shift_reference_time(np.array([series_index]), np.array([reference_s]))
        scale = np.exp2(np.round((reference_s - self.reference_s[series_index]) / HALF_LIFE_S))
        self.weights[series_index] += weights * scale
        self.total_weights[series_index] += total_weight * scale

    def compute_percentiles(self, series_indexes: IntArray, quantiles: tuple[float, ...]) -> list[FloatArray]:
        """Return, per quantile, the end of the bucket that contains it; 0 for an empty histogram."""
        weights = self.weights[series_indexes]
        is_nonempty = weights >= MIN_BUCKET_WEIGHT
        min_bucket, max_bucket = is_nonempty.argmax(axis=1), BUCKET_COUNT - 1 - is_nonempty[:, ::-1].argmax(axis=1)
        weights[np.arange(BUCKET_COUNT) < min_bucket[:, None]] = 0
        cumulative_weights = np.cumsum(weights, axis=1, out=weights)
        quantile_buckets = [
            (cumulative_weights < (quantile * self.total_weights[series_indexes])[:, None]).sum(axis=1)
            for quantile in quantiles
        ]
        return [
            self.buckets.ends[np.clip(bucket, min_bucket, max_bucket)] * is_nonempty.any(axis=1)
            for bucket in quantile_buckets
        ]

    def _shift_reference_time(self, series_indexes: IntArray, reference_s: FloatArray) -> None:
        scale = np.exp2(np.round((self.reference_s[series_indexes] - reference_s) / HALF_LIFE_S))
        self.weights[series_indexes] *= scale[:, None]
        self.total_weights[series_indexes] *= scale
        self.reference_s[series_indexes] = reference_s

    def _add_weights(
        self, series_indexes: IntArray, amounts: FloatArray, weights: FloatArray, time_s: FloatArray
    ) -> None:
        weights = weights * compute_exp2((time_s - self.reference_s[series_indexes]) / HALF_LIFE_S)
        flat_indexes = series_indexes * BUCKET_COUNT + self.buckets.find_bucket_indexes(amounts)
        _accumulate_weights(self.weights.reshape(-1), flat_indexes, weights)
        _accumulate_weights(self.total_weights, series_indexes, weights)


def _accumulate_weights(sums: FloatArray, flat_indexes: IntArray, weights: FloatArray) -> None:
    if not (weights < 0).any():
        np.add.at(sums, flat_indexes, weights)
        return
    # A subtraction may leave only rounding error, which must be zeroed before the next addition.
    sums_view: Any = sums.data
    for flat_index, weight in zip(flat_indexes.tolist(), weights.tolist(), strict=True):
        total = sums_view[flat_index] + weight
        sums_view[flat_index] = 0.0 if weight < 0 and total < MIN_BUCKET_WEIGHT else total
