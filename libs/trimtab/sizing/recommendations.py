"""Converts a model's estimates to one `ContainerRecommendation` per series."""

import math
from collections.abc import Iterator, Sequence

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.objects import Resources
from trimtab.sizing.model import OOM_LIMIT_RETENTION_S, SizingModel
from trimtab.sizing.table import IntArray


def build_container_recommendations(
    model: SizingModel,
    series_indexes: IntArray,
    now_s: float,
    algorithm: str | None = None,
    container_counts: Sequence[int] | None = None,
) -> Iterator[ContainerRecommendation]:
    """Yield a recommendation for each of `series_indexes`. The arguments are those of `compute_estimates`."""
    estimates = model.compute_estimates(series_indexes, now_s, algorithm, container_counts)
    amounts = (
        estimates.target,
        estimates.lower,
        estimates.upper,
        estimates.peak,
        model.get_recent_usage(series_indexes),
    )
    # Rounded down, because evictions start at a confidence threshold.
    confidence_percent = (estimates.confidence * 100 + 1e-9) // 1
    throttled_limits = {} if estimates.throttled is None else _index_nonzero_pairs(estimates.throttled)
    columns = (
        series_indexes,
        *amounts,
        estimates.enough_data,
        model.series_metadata["oom_s"][series_indexes],
        confidence_percent / 100,
    )
    for index, values in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        series_index, target, lower, upper, peak, recent_usage, has_enough_data, oom_s, confidence = values
        key = model.series.keys[series_index]
        assert key is not None
        yield ContainerRecommendation(
            container=key[1],
            target=Resources(*target),
            lower_bound=Resources(*lower),
            upper_bound=Resources(*upper),
            peak_usage=Resources(peak[0] or None, peak[1] or None),
            recent_usage=Resources(recent_usage[0], recent_usage[1] or None),
            can_scale_down=has_enough_data,
            oom_killed_s=oom_s if oom_s > -math.inf else None,
            oom_limit_bytes=int(model.series_metadata["oom_limit_bytes"][series_index])
            if oom_s > now_s - OOM_LIMIT_RETENTION_S
            else 0,
            confidence=confidence,
            reason=estimates.reason(index),
            throttled_millicores=throttled_limits.get(index),
        )


def _index_nonzero_pairs(pairs: IntArray) -> dict[int, tuple[int, int]]:
    return {index: (int(pairs[index, 0]), int(pairs[index, 1])) for index in pairs[:, 0].nonzero()[0].tolist()}
