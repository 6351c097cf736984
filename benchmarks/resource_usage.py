"""The CPU time and memory of a process, from Linux's accounting."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.harness.processes import build_clean_environment
from tests.harness.product import TRIMTAB_EXECUTABLE
from tests.harness.waiting import wait_until

# A child inherits the peak RSS of its parent, so a small intermediate process spawns the command.
_LAUNCHER = """
import os, sys, time
started_s = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{usage.ru_utime + usage.ru_stime} {time.perf_counter() - started_s} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ProcessCost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mib: float
    output: str


def measure_process(*command):
    """Run `command` to completion and return its cost."""
    with tempfile.NamedTemporaryFile("r") as report_file:
        launcher = [sys.executable, "-IS", "-c", _LAUNCHER, report_file.name, *map(str, command)]
        completed_process = subprocess.run(launcher, env=build_clean_environment(), capture_output=True, text=True)
        assert completed_process.returncode == 0, f"{command} failed: {completed_process.stderr}"
        cpu_s, wall_s, peak_kib = map(float, report_file.read().split())
    return ProcessCost(cpu_s, wall_s, peak_kib / 1024, completed_process.stdout)


def measure_trimtab(*arguments):
    return measure_process(TRIMTAB_EXECUTABLE, *arguments)


def get_median(costs):
    sorted_costs = sorted(costs)
    return sorted_costs[len(sorted_costs) // 2]


def read_cpu_s(process):
    """Return the CPU time that the running `process` has used."""
    return time.clock_gettime(~process.pid << 3 | 2)  # The clock ID that clock_getcpuclockid(3) returns.


def read_resident_mib(process):
    return _read_status_mib(process, "VmRSS")


def read_peak_mib(process):
    return _read_status_mib(process, "VmHWM")


def wait_until_idle(*processes, max_cores=0.1):
    def is_idle():
        initial_cpu_s = sum(map(read_cpu_s, processes))
        time.sleep(2)
        return sum(map(read_cpu_s, processes)) - initial_cpu_s < 2 * max_cores

    wait_until(is_idle, 600, description="the processes are idle")


def _read_status_mib(process, field):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024
