"""Measures a descheduler binary on a control plane."""

import json
import re
from typing import NamedTuple

from benchmarks.resource_usage import read_cpu_s, read_peak_mib, wait_until_idle
from tests.harness import objects
from tests.harness.waiting import wait_until

_CYCLE_END = re.compile(r"totalEvicted=(\d+)|evictedPods=(\d+)")


class CycleCost(NamedTuple):
    cpu_s: float
    peak_mib: float
    move_count: int


def build_chart_policy():
    """Return a policy with the plugins and arguments that the descheduler's Helm chart enables by default."""
    resources = ("cpu", "memory", "pods")
    deschedule_args = {
        "RemovePodsHavingTooManyRestarts": {"podRestartThreshold": 100, "includingInitContainers": True},
        "RemovePodsViolatingNodeTaints": {},
        "RemovePodsViolatingNodeAffinity": {"nodeAffinityType": ["requiredDuringSchedulingIgnoredDuringExecution"]},
        "RemovePodsViolatingInterPodAntiAffinity": {},
    }
    balance_args = {
        "RemoveDuplicates": {},
        "RemovePodsViolatingTopologySpreadConstraint": {},
        "LowNodeUtilization": {
            "thresholds": dict.fromkeys(resources, 20),
            "targetThresholds": dict.fromkeys(resources, 50),
        },
    }
    protections = {"defaultDisabled": ["PodsWithLocalStorage"], "extraEnabled": ["PodsWithPVC"]}
    all_args = {"DefaultEvictor": {"podProtections": protections}} | deschedule_args | balance_args
    profile = {
        "name": "default",
        "pluginConfig": [{"name": name, "args": args} for name, args in all_args.items()],
        "plugins": {"deschedule": {"enabled": list(deschedule_args)}, "balance": {"enabled": list(balance_args)}},
    }
    return objects.build_descheduler_policy(profiles=[profile])


def measure_cycle(control_plane, binary_path, policy):
    """Return the cost of the second dry-run cycle, since the first sees only part of the cluster."""
    policy_path = control_plane.directory / "policy.json"
    policy_path.write_text(json.dumps(policy))
    command = [
        binary_path,
        f"--kubeconfig={control_plane.kubeconfig}",
        f"--policy-config-file={policy_path}",
        "--dry-run",
        "-v=1",
    ]
    command += ["--descheduling-interval=15s", "--bind-address=127.0.0.1", "--secure-port=0", "--disable-metrics"]
    process = control_plane.add_process("descheduler", command).start()

    def find_cycle_end_lines(cycle_count):
        if not process.is_alive:
            raise RuntimeError(f"the descheduler exited:\n{process.read_log_tail()}")
        lines = [line for line in process.log.splitlines() if "Number of evictions/requests" in line]
        return lines[cycle_count - 1 :]

    try:
        wait_until(lambda: find_cycle_end_lines(1), 3600, interval_s=0.5)
        wait_until_idle(process)
        initial_cpu_s = read_cpu_s(process)
        line, *_ = wait_until(lambda: find_cycle_end_lines(2), 3600, interval_s=0.5)
        move_count = int(next(filter(None, _CYCLE_END.search(line).groups())))
        return CycleCost(read_cpu_s(process) - initial_cpu_s, read_peak_mib(process), move_count)
    finally:
        process.kill()
