"""Scores slack, shortfall and change rate, comparing each sample with its container's request at that time."""

import numpy as np
from msgspec import Struct, field

from trimtab.analysis.backtest.timeline import BacktestTimeline
from trimtab.errors import InvalidInputError
from trimtab.sizing.algorithm import CPU, MEMORY
from trimtab.sizing.table import IntArray

LARGE_CHANGE_RATIO = 0.1


class AggregateRatio(Struct, frozen=True):
    weighted: float = field(name="fleet")  # Weighted by the size of each series.
    mean: float  # The unweighted mean over series.


class ResourceScore(Struct, frozen=True):
    slack: AggregateRatio  # The unused fraction of the request.
    shortfall: AggregateRatio  # CPU: the fraction of samples above the request. Memory: of days with such a sample.
    unmet_usage_ratio: float = field(name="unmet")  # The fraction of total usage above the request.
    request_to_usage_ratio: float = field(name="reserved")


class BacktestScore(Struct, frozen=True):
    cpu: ResourceScore
    memory: ResourceScore
    changes_per_day: float  # Per workload, to either resource.
    large_changes_per_day: float = field(name="big_changes_per_day")  # Those above `LARGE_CHANGE_RATIO`.


def compute_score(timeline: BacktestTimeline, requests: IntArray) -> BacktestScore:
    """Score `requests`, which are [series, scored hour, resource], against the usage in `timeline`."""
    change_ratios = (abs(np.diff(requests, axis=1)) / np.maximum(requests[:, :-1], 1)).max(axis=2)
    return BacktestScore(
        cpu=_score_resource(timeline, requests, CPU),
        memory=_score_resource(timeline, requests, MEMORY),
        changes_per_day=24 * float((change_ratios > 0).mean()),
        large_changes_per_day=24 * float((change_ratios > LARGE_CHANGE_RATIO).mean()),
    )


def _score_resource(timeline: BacktestTimeline, requests: IntArray, resource: int) -> ResourceScore:
    series, hours, amounts = timeline.get_scored_samples(resource)
    if not amounts.any():
        raise InvalidInputError(f"there is no {('CPU', 'memory')[resource]} usage after the first 48h to score")
    sample_requests = requests[series, hours, resource]
    sampled_series = np.flatnonzero(np.bincount(series))
    total_usage, total_requests, covered_usage = (
        np.bincount(series, weights)[sampled_series]
        for weights in (amounts, sample_requests, np.minimum(amounts, sample_requests))
    )

    is_exceeded = amounts > sample_requests
    if resource == MEMORY:
        day_count = len(timeline.scored_hours) // 24
        series_days = series * day_count + hours // 24
        sampled_days = np.flatnonzero(np.bincount(series_days))
        series, is_exceeded = sampled_days // day_count, np.bincount(series_days, is_exceeded)[sampled_days] > 0
    shortfall_ratios = np.bincount(series, is_exceeded)[sampled_series] / np.bincount(series)[sampled_series]

    return ResourceScore(
        slack=AggregateRatio(
            float(1 - covered_usage.sum() / total_requests.sum()), float(1 - (covered_usage / total_requests).mean())
        ),
        shortfall=AggregateRatio(
            float(np.average(shortfall_ratios, weights=total_usage)), float(shortfall_ratios.mean())
        ),
        unmet_usage_ratio=float(1 - covered_usage.sum() / total_usage.sum()),
        request_to_usage_ratio=float(total_requests.sum() / total_usage.sum()),
    )
