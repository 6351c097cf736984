"""Injects faults into Trimtab on a temporary cluster, and exits with 1 if an invariant is violated."""

import argparse
import dataclasses
import logging
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.faults.plans import EMBEDDED, ON_KAFKA
from tests.faults.soak import SoakRun
from tests.faults.surge.run import SurgeSoakRun
from tests.faults.surge.steps import STEPS

PLANS = {"kafka": ON_KAFKA, "embedded": EMBEDDED}
FAULTS_BY_NAME = {fault.__name__: fault for plan in PLANS.values() for fault in plan.outages + plan.minor_faults}
STEPS_BY_NAME = {step.__name__: step for step in STEPS}


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    fault_options = {"nargs": "+", "choices": FAULTS_BY_NAME, "metavar": "FAULT"}
    parser.add_argument("--seed", type=int, default=1, help="determines the faults, their order and their durations")
    parser.add_argument("--mode", choices=PLANS, help="default: both, concurrently")
    parser.add_argument("--rounds", type=int, help="default: enough to inject every fault")
    parser.add_argument("--outages", **fault_options, help="inject only these outages, one per round")
    parser.add_argument("--minor-faults", **fault_options, help="inject only these minor faults during the outages")
    parser.add_argument(
        "--surge",
        nargs="*",
        choices=STEPS_BY_NAME,
        metavar="STEP",
        help="run under --surge instead, and kill the evictor at these steps of a surge; default: at every step",
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="copy Trimtab's logs to this directory")
    return parser.parse_args()


def _build_run(mode, arguments):
    """Return the run, and the number of rounds that injects each of its faults."""
    if arguments.surge is not None:
        steps = [STEPS_BY_NAME[name] for name in arguments.surge or STEPS_BY_NAME]
        return SurgeSoakRun(uses_kafka=mode == "kafka", seed=arguments.seed, steps=steps), 1
    selections = {"outages": arguments.outages, "minor_faults": arguments.minor_faults}
    overrides = {field: tuple(FAULTS_BY_NAME[name] for name in names) for field, names in selections.items() if names}
    plan = dataclasses.replace(PLANS[mode], **overrides)
    return SoakRun(plan, arguments.seed), len(plan.outages)


def _run_soak(mode, arguments):
    """Return the report, and whether no invariant was violated."""
    (run, round_count), start_s = _build_run(mode, arguments), time.monotonic()
    with run:
        try:
            run.run_rounds(arguments.rounds or round_count)
        finally:
            for process in run.supervisor.processes.values() if arguments.logs else ():
                arguments.logs.mkdir(parents=True, exist_ok=True)
                shutil.copy(process.log_path, arguments.logs)
    fault_summary = f"{run.fault_counts.total()} faults of {len(run.fault_counts)} kinds"
    lines = [f"\n{mode}, seed {arguments.seed}: {fault_summary} in {(time.monotonic() - start_s) / 60:.1f} min"]
    lines += [f"{value:8g} {name}" for name, value in run.statistics.items()]
    lines += [f"VIOLATION {violation}" for violation in run.violations] or ["No invariant was violated."]
    return "\n".join(lines), not run.violations


def main():
    arguments = _parse_arguments()
    logging.disable(logging.CRITICAL)  # The harness's Kafka clients would log every injected outage.
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(_run_soak, mode, arguments) for mode in ([arguments.mode] if arguments.mode else PLANS)]
        try:
            reports, success_flags = zip(*(future.result() for future in futures), strict=True)
        except KeyboardInterrupt:
            os._exit(130)  # The threads cannot be interrupted; the harness's reaper kills their processes.
    print("\n".join(reports))
    sys.exit(0 if all(success_flags) else 1)


main()
