"""Prices, and the weight of pods that run to completion. `recommend` and `autoscaling.accounting` share them."""

from dataclasses import dataclass

from trimtab.units import DAY_S, GIB

HOURS_PER_MONTH = 730


@dataclass(frozen=True)
class ResourcePrices:
    core_hour: float
    gib_hour: float

    def compute_cost(self, core_hours: float, gib_hours: float) -> float:
        return core_hours * self.core_hour + gib_hours * self.gib_hour

    def compute_monthly_cost(self, cpu_millicores: int, memory_bytes: int) -> float:
        return HOURS_PER_MONTH * self.compute_cost(cpu_millicores / 1000, memory_bytes / GIB)


def compute_mean_pod_count(run_time_s: float, history_s: float) -> float:
    """Return the weight of pods that ran for a total of `run_time_s`. A run is assumed to recur at most daily."""
    return run_time_s / max(history_s, DAY_S)
