"""Scores `trimtab recommend` under simulated HPAs: python -m benchmarks.hpa TRACE.csv.gz

Each series of the trace, which has five-minute samples, is a workload's total demand. Its HPA and original request are
random. `recommend` gets per-pod usage for 7 days, and its requests are scored on the remaining days.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from trimtab.sizing.table import FloatArray

STEP_S = 300
TRAINING_SAMPLES = 7 * 288
CORE_PRICE, GIB_PRICE = 0.03, 0.004
MEMORY_UTILIZATION = 0.9


class Fleet(NamedTuple):
    """One row per workload, in each field."""

    min_replicas: FloatArray
    max_replicas: FloatArray
    target_percent: FloatArray
    request_cores: FloatArray
    memory_gib: FloatArray


def read_demand(path: str) -> FloatArray:
    """Return cores by workload and time. A missing sample is 0."""
    table = pyarrow.csv.read_csv(path)
    workloads = table["workload"].combine_chunks().dictionary_encode()
    rows = np.argsort(np.argsort(workloads.dictionary.to_pylist()))[workloads.indices.to_numpy()]
    time_s = table["time"].to_numpy()
    columns = (time_s - time_s.min()) // STEP_S
    demand = np.zeros((rows.max() + 1, columns.max() + 1))
    demand[rows, columns] = table["cpu_cores"].to_numpy()
    return demand


def build_fleet(demand: FloatArray) -> Fleet:
    random, rows = np.random.default_rng(1), []
    for mean_cores in demand.mean(axis=1):
        minimum, maximum, percent = (random.choice(values) for values in ([2, 3, 4], [10, 20, 30], [50, 60, 70, 80]))
        request = random.lognormal(np.log(3), 1.0) * mean_cores / (minimum * percent / 100)
        rows.append((minimum, maximum, percent, max(0.05, round(request, 2)), random.choice([0.25, 0.5, 1])))
    return Fleet(*np.array(rows).T[:, :, None])


def simulate_replicas(fleet: Fleet, demand: FloatArray, requests: FloatArray) -> FloatArray:
    """Return replicas by time, workload and column of `requests`. The HPA has a tolerance of 10% and lags one step."""
    loads = demand.T[:, :, None] / (requests * fleet.target_percent / 100)
    counts = np.clip(np.ceil(loads), fleet.min_replicas, fleet.max_replicas)
    replicas = counts[0].copy()
    for count, load in zip(counts, loads, strict=True):
        count[:], replicas = replicas, np.where(np.abs(load / replicas - 1) > 0.1, count, replicas)
    return np.asarray(counts)


def compute_costs(fleet: Fleet, counts: FloatArray, requests: FloatArray) -> FloatArray:
    return np.asarray(counts.mean(axis=0) * (requests * CORE_PRICE + fleet.memory_gib * GIB_PRICE))


def find_reference_requests(fleet: Fleet, demand: FloatArray) -> FloatArray:
    """Return the cheapest request that fits the peak in half of `maxReplicas`, with no other rule."""
    peak_replicas = np.maximum(fleet.min_replicas, fleet.max_replicas // 2)
    minimums = np.maximum(0.01, demand.max(axis=1, keepdims=True) / (peak_replicas * fleet.target_percent / 100))
    grid = minimums * 1.04 ** np.arange(60)
    costs = [compute_costs(fleet, simulate_replicas(fleet, demand, part), part) for part in np.hsplit(grid, 10)]
    return np.take_along_axis(grid, np.hstack(costs).argmin(axis=1, keepdims=True), axis=1)


def run_recommend(fleet: Fleet, demand: FloatArray) -> FloatArray:
    counts = simulate_replicas(fleet, demand, fleet.request_cores)[:, :, 0].astype(np.int64)
    steps, workloads = (np.repeat(indexes.ravel(), counts.ravel()) for indexes in np.indices(counts.shape))
    columns = {
        "time": 1_767_225_600 + steps * STEP_S,
        "workload": workloads,
        "cpu_cores": np.round(demand[workloads, steps] / counts[steps, workloads], 6),
        "memory_bytes": np.round(fleet.memory_gib[workloads, 0] * 2**30 * MEMORY_UTILIZATION),
        "request_cpu_cores": fleet.request_cores[workloads, 0],
        "hpa_min_replicas": fleet.min_replicas[workloads, 0],
        "hpa_max_replicas": fleet.max_replicas[workloads, 0],
        "hpa_cpu_target_percent": fleet.target_percent[workloads, 0],
    }
    with tempfile.TemporaryDirectory() as directory:
        pyarrow.csv.write_csv(pa.table(columns), path := Path(directory, "usage.csv"))
        output = subprocess.check_output([sys.executable, "-m", "trimtab_cli", "recommend", path, "-o", "json"])
    recommendations = json.loads(output)["recommendations"]
    millicores = [recommendations[str(index)]["app"]["target"]["cpu_millicores"] for index in range(len(demand))]
    return np.array(millicores)[:, None] / 1000


def main(path: str) -> None:
    demand = read_demand(path)
    fleet = build_fleet(demand)
    training_demand, scored_demand = np.hsplit(demand, [TRAINING_SAMPLES])
    for label, requests in (
        ("original", fleet.request_cores),
        ("reference", find_reference_requests(fleet, training_demand)),
        ("trimtab", run_recommend(fleet, training_demand)),
    ):
        counts = simulate_replicas(fleet, scored_demand, requests)
        shortfall = (scored_demand.T[:, :, None] > counts * requests).mean()
        cost, at_maximum = compute_costs(fleet, counts, requests).sum(), (counts == fleet.max_replicas).mean()
        print(f"{label:10} cost {cost:7.3f}  shortfall {shortfall:.3%}  at maxReplicas {at_maximum:.3%}")


if __name__ == "__main__":
    main(sys.argv[1])
