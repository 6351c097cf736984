"""The cost of the watcher, recommender and reporter in one process, which together replace VPA's recommender."""

import time

from benchmarks.cluster_server import GeneratedClusterServer
from benchmarks.clusters import ClusterShape, GeneratedCluster
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import read_cpu_s, read_peak_mib
from tests.harness.product import TrimtabInstance
from tests.harness.waiting import wait_until
from trimtab.units import HOUR_S

_SHAPE = ClusterShape(node_count=1000, workload_count=10_000, replica_count=3, namespace_count=200, has_vpas=True)
_FLAGS = ("--metrics-interval=1s", "--snapshot-interval=1h")


def measure_autoscalers(options):
    """10,000 VPA objects and 30,000 pods on a fake API server: a cold start, then an update of every status."""
    shape = _SHAPE.scale_by(options.scale)
    with GeneratedClusterServer(GeneratedCluster(shape), polls_on_demand=True) as api:
        api.allow_poll(time.time() - HOUR_S)
        with TrimtabInstance(api, *_FLAGS, services=("watcher", "recommender", "reporter"), webhook=False) as trimtab:
            (process,) = trimtab.processes.values()
            wait_until(
                lambda: len(api.recommended_targets) == shape.workload_count,
                600,
                description="every VPA status has a recommendation",
            )
            cold_start_s, initial_targets, write_count = (
                read_cpu_s(process),
                dict(api.recommended_targets),
                api.calls["status writes"],
            )
            note = f"{write_count:,} status writes, {read_peak_mib(process):.0f} MiB; VPA: 35"
            yield Measurement(
                "Cold start, until every status has a recommendation", cold_start_s, "CPU s", maximum=10, note=note
            )

            api.allow_poll(time.time(), factor=3)
            wait_until(
                lambda: all(api.recommended_targets[name] != initial_targets[name] for name in initial_targets),
                600,
                description="every recommendation changes",
            )
            process.popen.terminate()  # SIGTERM triggers a snapshot.
            wait_until(lambda: any(trimtab.store.glob("*/recommender/*/*[0-9]")), interval_s=0.01)
            round_s = read_cpu_s(process) - cold_start_s
            note = f"{api.calls['status writes'] - write_count:,} status writes; VPA: 47"
            yield Measurement("One round, with every status and a snapshot", round_s, "CPU s", maximum=5, note=note)
