"""Imports the usage history in the Vertical Pod Autoscaler's checkpoints."""

import math

import numpy as np

from trimtab.api.autoscaling import HistogramCheckpoint, VpaCheckpoint
from trimtab.errors import InvalidInputError
from trimtab.sizing.algorithm import History
from trimtab.sizing.histogram import BUCKET_COUNT, CPU_BUCKETS, MEMORY_BUCKETS, compute_distribution
from trimtab.sizing.model import SeriesKey, SizingModel
from trimtab.sizing.table import FloatArray
from trimtab.sizing.vpa import Vpa


def import_checkpoint(
    model: SizingModel, key: SeriesKey, checkpoint: VpaCheckpoint, max_time_s: float = math.inf
) -> None:
    """Add the history in `checkpoint` to the series `key`.

    Do nothing if the series already has imported history, or a sample as old as the checkpoint's first. Raise
    `InvalidInputError` if `checkpoint` is malformed or has a sample after `max_time_s`.
    """
    if checkpoint.version != "v3":
        raise InvalidInputError(
            f"checkpoint {checkpoint.name} has version {checkpoint.version!r}, and only v3 can be read"
        )
    cpu_weights, memory_weights = (
        _decode_weights(histogram, checkpoint.name)
        for histogram in (checkpoint.cpu_histogram, checkpoint.memory_histogram)
    )
    first_s, last_s = checkpoint.first_sample_s, checkpoint.last_sample_s
    if first_s is None or last_s is None or not checkpoint.sample_count:
        return
    if not 0 < first_s <= last_s <= max_time_s:
        raise InvalidInputError(
            f"checkpoint {checkpoint.name} has sample times {first_s} to {last_s}, "
            "which are in the future or out of order"
        )
    series_index = int(model.get_or_add_series([key])[0])
    if model.series_metadata["imported"][series_index] or model.series_metadata["first_s"][series_index] <= first_s:
        return
    model.series_metadata["imported"][series_index] = True
    series_indexes, time_range_s = np.array([series_index, series_index]), np.array([first_s, last_s], np.float64)
    model.extend_time_range(series_indexes, time_range_s)
    history = History(
        first_s,
        last_s,
        *compute_distribution(CPU_BUCKETS, cpu_weights),
        *compute_distribution(MEMORY_BUCKETS, memory_weights),
    )
    for algorithm in model.algorithms.values():
        if not isinstance(algorithm, Vpa):
            algorithm.seed(series_index, history)
            continue
        algorithm.record_sample_counts(series_indexes, time_range_s, np.array([checkpoint.sample_count, 0]))
        for histograms, histogram, weights in (
            (algorithm.cpu_histograms, checkpoint.cpu_histogram, cpu_weights),
            (algorithm.memory_histograms, checkpoint.memory_histogram, memory_weights),
        ):
            if histogram.reference_s is not None and weights.any():
                histograms.merge_weights(series_index, weights, histogram.total_weight, histogram.reference_s)


def _decode_weights(histogram: HistogramCheckpoint, checkpoint_name: str) -> FloatArray:
    """Return the bucket weights. A checkpoint stores integers proportional to them, and their total."""
    are_buckets_valid = all(
        0 <= index < BUCKET_COUNT and weight >= 0 for index, weight in histogram.bucket_weights.items()
    )
    if not are_buckets_valid or not 0 <= histogram.total_weight < math.inf:
        raise InvalidInputError(
            f"checkpoint {checkpoint_name} has a negative weight, or a bucket outside 0 to {BUCKET_COUNT - 1}"
        )
    weights = np.zeros(BUCKET_COUNT)
    weights[list(histogram.bucket_weights)] = list(histogram.bucket_weights.values())
    return weights * (histogram.total_weight / (weights.sum() or 1))
