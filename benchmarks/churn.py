"""Trimtab on the worst-case cluster shape, under a high rate of pod replacement."""

import re
import time
from dataclasses import replace

from benchmarks.cluster_server import GeneratedClusterServer
from benchmarks.clusters import GeneratedCluster
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import read_cpu_s, read_peak_mib, read_resident_mib
from benchmarks.spread import WORST_CASE_SHAPE
from tests.harness.product import TrimtabInstance
from tests.harness.waiting import wait_until

_EVENTS_PER_S = 500
_WARM_UP_S, _DURATION_S = 30, 90


def measure_churn(options):
    """20,000 pods in one namespace, in the worst-case shape, on a fake API server; 100 are replaced each second."""
    shape = replace(WORST_CASE_SHAPE.scale_by(options.scale), has_vpas=True)
    with GeneratedClusterServer(GeneratedCluster(shape)) as api, TrimtabInstance(api, "--rebalance") as trimtab:
        (process,) = trimtab.processes.values()
        wait_until(
            lambda: len(api.recommended_targets) == shape.workload_count,
            600,
            description="every VPA status has a recommendation",
        )
        api.start_churn(options.scale_count(_EVENTS_PER_S))
        time.sleep(_WARM_UP_S)
        initial_mib, initial_counters = read_resident_mib(process), _read_counters(api, trimtab)
        time.sleep(_DURATION_S)
        wall_s, used_cpu_s, event_count, record_count = (
            final - initial for final, initial in zip(_read_counters(api, trimtab), initial_counters, strict=True)
        )
        note = f"{used_cpu_s / event_count * 1000:.1f} CPU ms for each of {event_count:,} pod events"
        yield Measurement("Both jobs in one process", used_cpu_s / wall_s, "cores", note=note)
        yield Measurement("Pod events taken in meanwhile", 100 * record_count / event_count, "%", minimum=95)
        note = f"from {initial_mib:.0f} to {read_resident_mib(process):.0f} MiB"
        yield Measurement("Peak memory", read_peak_mib(process) * 2**20 / 1e6, "MB", maximum=480, note=note)


def _read_counters(api, trimtab):
    """Return the time, the CPU seconds, the pod events served, and the `objects` records other than VPA statuses."""
    (process,) = trimtab.processes.values()
    page = wait_until(lambda: trimtab.fetch_path("/metrics"), description="/metrics is served")
    record_count = float(re.search(r'^trimtab_records_total\{topic="objects"\} (\S+)', page, re.MULTILINE)[1])
    return time.monotonic(), read_cpu_s(process), api.calls["Pod events"], record_count - api.calls["status writes"]
