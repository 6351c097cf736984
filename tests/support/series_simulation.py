"""Drives the adaptive algorithm with synthetic usage of one series."""

import numpy as np
import pytest

from trimtab.sizing.algorithm import Tuning, UpdateMethod
from trimtab.sizing.model import SizingModel
from trimtab.units import DAY_S, HOUR_S, MIB

START_S = 20_000 * DAY_S
parametrize_update_method = pytest.mark.parametrize("update_method", [UpdateMethod.IN_PLACE, UpdateMethod.EVICTION])


class SeriesSimulation:
    """A model with one series. Usage is a constant, or a function of the seconds since `START_S`."""

    def __init__(self, update_method=UpdateMethod.EVICTION, safety=1.0, **tuning_fields):
        self.model, self.now_s = SizingModel("adaptive", safety), 0
        self.series = self.model.get_or_add_series([("shop/web", "app")])
        self.model.set_tuning(self.series, Tuning(update_method, **tuning_fields))

    def add_usage(self, duration_s, cpu=100, memory=200 * MIB, interval_s=300, pods=None):
        times_s = np.arange(self.now_s, self.now_s + duration_s, interval_s, dtype=float)
        pods = pods or {"web-0": (cpu, memory)}
        instances = self.model.get_or_add_instances([("shop/web", pod, "app") for pod in pods])
        usage = [
            [value(times_s) if callable(value) else value + 0 * times_s for value in pair] for pair in pods.values()
        ]
        columns = np.array(usage, float).transpose(1, 2, 0).reshape(2, -1)
        self.model.add_samples(np.tile(instances, len(times_s)), START_S + times_s.repeat(len(pods)), *columns)
        self.now_s += duration_s
        return self.get_estimate()

    def collect_hourly_targets(self, hours, **usage):
        return np.array([self.add_usage(HOUR_S, **usage).target for _ in range(hours)])

    def add_oom_kill(self, pod="web-0", request=0, limit=0, offset_s=None):
        time_s = START_S + (self.now_s if offset_s is None else offset_s)
        columns = np.array([[time_s], [np.nan], [np.nan], [request], [limit]])
        self.model.add_samples(self.model.get_or_add_instances([("shop/web", pod, "app")]), *columns)
        return self.get_estimate()

    def get_estimate(self):
        return SeriesEstimate(self.model.compute_estimates(self.series, START_S + self.now_s))


class SeriesEstimate:
    def __init__(self, estimates):
        self.target, self.peak = estimates.target[0], estimates.peak[0]
        self.lower, self.upper = estimates.lower[0], estimates.upper[0]
        self.enough_data, self.confidence = estimates.enough_data[0], estimates.confidence[0]
        self.reason = estimates.reason(0)
        assert (self.lower <= self.target).all() and (self.target <= self.upper).all()
