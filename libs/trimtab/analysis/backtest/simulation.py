"""Runs a sizing method over a timeline. Each hour's request is computed from earlier samples only."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trimtab.analysis.backtest.krr import compute_krr_requests
from trimtab.analysis.backtest.timeline import WARM_UP_HOURS, BacktestTimeline
from trimtab.errors import InvalidInputError
from trimtab.sizing.algorithm import Estimates, Tuning, UpdateMethod, list_algorithm_names
from trimtab.sizing.model import SizingModel
from trimtab.sizing.table import BoolArray, IntArray
from trimtab.sizing.vpa import Vpa

KRR = "krr"
_MIN_EVICTION_CHANGE_RATIO = 0.1
_POD_LIFETIME_THRESHOLD_HOURS = 12


def select_methods(method: str | None) -> list[str]:
    """Return `[method]`, or all built-in methods if `method` is `None`."""
    if method is not None and method not in (known_methods := [*list_algorithm_names(), KRR]):
        raise InvalidInputError(f"there is no algorithm named {method!r}; choose from {', '.join(known_methods)}")
    return [method] if method else ["adaptive", "vpa", KRR]


def simulate_requests(
    method: str,
    timeline: BacktestTimeline,
    update_method: UpdateMethod,
    safety: float = 1.0,
    on_hour: Callable[[], None] = lambda: None,
) -> IntArray:
    """Return the requests of `method` as [series, scored hour, resource], calling `on_hour` after each hour.

    In place, each hour's target is applied. Otherwise the rules of VPA's updater decide; KRR has no updater, and is
    applied daily.
    """
    if method == KRR:
        return compute_krr_requests(timeline, interval_hours=1 if update_method == UpdateMethod.IN_PLACE else 24)
    requests = np.empty((len(timeline.keys), len(timeline.scored_hours), 2), np.int64)
    pod_start_hours = np.zeros(len(timeline.keys), np.int64)
    for hour, estimates in enumerate(_generate_hourly_estimates(SizingModel(method, safety), timeline, update_method)):
        requests[:, hour] = estimates.target
        if hour and update_method != UpdateMethod.IN_PLACE:
            is_unchanged = ~_should_evict(requests[:, hour - 1], hour - pod_start_hours, estimates)
            requests[is_unchanged, hour] = requests[is_unchanged, hour - 1]
            pod_start_hours[~is_unchanged] = hour
        on_hour()
    return requests


def _generate_hourly_estimates(
    model: SizingModel, timeline: BacktestTimeline, update_method: UpdateMethod
) -> Iterator[Estimates]:
    series = model.get_or_add_series(timeline.keys)
    model.set_tuning(series, Tuning(update_method=update_method))
    algorithm, usage = model.get_or_add_algorithm(model.default_algorithm), timeline.usage
    if isinstance(algorithm, Vpa):
        # VPA ignores the rest of a day that begins with no memory in use, which no running container would report.
        usage = replace(usage, memory_bytes=np.where(usage.memory_bytes == 0, 1, usage.memory_bytes))
    for hour in range(timeline.scored_hours.stop):
        if hour >= WARM_UP_HOURS:
            yield model.compute_estimates(series, timeline.get_hour_start_s(hour))
        usage.add_to_model(model, timeline.hour_offsets[hour], timeline.hour_offsets[hour + 1])
        if isinstance(algorithm, Vpa):
            # In a cluster VPA samples each minute. Its bounds must not widen because a file is coarser than that.
            algorithm.series["cpu_samples"][series] += 60


def _should_evict(request: IntArray, age_hours: IntArray, estimates: Estimates) -> BoolArray:
    is_out_of_bounds = ((request < estimates.lower) | (request > estimates.upper)).any(axis=1)
    is_significant_change = (abs(estimates.target - request) / np.maximum(request, 1)).sum(
        axis=1
    ) >= _MIN_EVICTION_CHANGE_RATIO
    return np.asarray(is_out_of_bounds | (is_significant_change & (age_hours >= _POD_LIFETIME_THRESHOLD_HOURS)))
