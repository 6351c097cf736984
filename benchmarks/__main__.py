"""Run the benchmarks and print each measurement with its target. Exit with 1 if one is missed. Requires Linux."""

import argparse
import os
import platform
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.measurement import BenchmarkOptions

# The benchmark NAME is the generator function `measure_NAME` in its module, with underscores for hyphens.
MODULE_BY_BENCHMARK = {
    "startup": "spread",
    "spread": "spread",
    "strategies": "strategies",
    "plan": "spread",
    "consolidate": "consolidation",
    "embedded": "side_by_side",
    "churn": "churn",
    "large-workload": "large_workload",
    "autoscalers": "autoscalers",
    "partitions": "partitions",
    "latency": "latency",
    "largest": "largest",
    "compact": "largest",
    "single": "largest",
    "commands": "commands",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"any of {', '.join(MODULE_BY_BENCHMARK)}; by default all"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every input size by this factor")
    parser.add_argument(
        "--descheduler", type=Path, metavar="PATH", help="run this binary beside `strategies` and `embedded`"
    )
    parser.add_argument("--traces", type=Path, metavar="DIR", help="time `commands` on these usage files too")
    parser.add_argument(
        "--default-update-mode",
        default="",
        metavar="MODE",
        help="run `largest`, `compact` and `single` with this flag, and without VPA objects",
    )
    arguments = parser.parse_args()
    if unknown_names := [benchmark for benchmark in arguments.rows if benchmark not in MODULE_BY_BENCHMARK]:
        parser.error(f"there is no row {unknown_names[0]!r}; the rows are {', '.join(MODULE_BY_BENCHMARK)}")
    for path in filter(None, (arguments.descheduler, arguments.traces)):
        if not path.exists():
            parser.error(f"{path} does not exist")
    options = BenchmarkOptions(
        arguments.scale,
        arguments.descheduler and arguments.descheduler.resolve(),
        arguments.traces,
        arguments.default_update_mode,
    )

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has cached bytecode.
    print(f"{_get_cpu_model()}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}")
    if options.scale != 1:
        print(f"Inputs are scaled by {options.scale}; names and targets are those of the full size.")
    missed_measurements = [
        measurement
        for benchmark in arguments.rows or MODULE_BY_BENCHMARK
        for measurement in _run_benchmark(benchmark, options)
        if measurement.is_off_target
    ]
    print(
        f"\nMissed: {'; '.join(measurement.name for measurement in missed_measurements)}"
        if missed_measurements
        else "\nEvery target is met."
    )
    return 1 if missed_measurements else 0


def _run_benchmark(benchmark, options):
    run_measurements, started_s = (
        getattr(
            import_module(f"benchmarks.{MODULE_BY_BENCHMARK[benchmark]}"), f"measure_{benchmark.replace('-', '_')}"
        ),
        time.monotonic(),
    )
    print(f"\n{benchmark}: {run_measurements.__doc__}", flush=True)
    for measurement in run_measurements(options):
        print(measurement, flush=True)
        yield measurement
    print(f"  ({time.monotonic() - started_s:.0f} s; load average {os.getloadavg()[0]:.1f})", flush=True)


def _get_cpu_model():
    names = (line.partition(":")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    return next(names, platform.machine()).strip()


if __name__ == "__main__":
    sys.exit(main())
