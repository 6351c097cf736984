"""Live rebalancing of one workload with thousands of replicas, none of which starts in the third zone."""

import contextlib
import time
from dataclasses import replace

from benchmarks.cluster_server import GeneratedClusterServer
from benchmarks.clusters import ZONES, ClusterShape, GeneratedCluster
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import read_cpu_s
from tests.harness.product import TrimtabInstance
from tests.harness.waiting import wait_until

_SHAPE = ClusterShape(workload_count=1, namespace_count=1, has_vpas=True)
_FLAGS = ("--rebalance", "--settle=1s", "--evictions-per-minute=10000")
_WARM_UP_EVICTIONS, _MEASURED_EVICTIONS = 5, 50
_PROBE_INTERVAL_S = 0.02
_PROGRESS_TIMEOUT_S = 120


def measure_large_workload(options):
    """One skewed workload on 1,000 nodes of a fake API server, with all services live in one process."""
    yield measure_eviction_cost(_build_shape(options, 2000), "CPU per eviction, 2,000 replicas", options)
    shape = replace(_build_shape(options, 2000), has_hostname_spread=True)
    yield measure_eviction_cost(shape, "  with a hostname constraint too", options)
    yield from measure_convergence(_build_shape(options, 5000))


def measure_eviction_cost(shape, label, options):
    with _start_rebalancing(shape) as (api, trimtab):
        (process,) = trimtab.processes.values()

        def wait_for_evictions(count):
            wait_until(lambda: api.calls["evictions"] >= count, 600, description=f"{count} pods are evicted")
            return api.calls["evictions"], read_cpu_s(process)

        initial_count, initial_cpu_s = wait_for_evictions(_WARM_UP_EVICTIONS)
        final_count, final_cpu_s = wait_for_evictions(initial_count + options.scale_count(_MEASURED_EVICTIONS))
    eviction_count = final_count - initial_count
    cpu_s = (final_cpu_s - initial_cpu_s) / eviction_count
    return Measurement(label, cpu_s, "CPU s", maximum=0.1, note=f"mean of {eviction_count} evictions")


def measure_convergence(shape):
    """Rebalance to the end, while probing the event loop that also serves the webhook and renews the Lease."""
    with _start_rebalancing(shape, event_interval_s=0.02) as (api, trimtab):
        (process,), zone_counts = trimtab.processes.values(), api.cluster.workloads[0]["zones"]
        started_s = progressed_s = time.monotonic()
        eviction_count, max_stall_s, max_stall_cpu_s = 0, 0, 0
        # The last iterations show that no further pod is evicted.
        while time.monotonic() - progressed_s < (_PROGRESS_TIMEOUT_S if _compute_skew(zone_counts) > 1 else 3):
            probe_started_s, initial_cpu_s = time.monotonic(), read_cpu_s(process)
            time.sleep(_PROBE_INTERVAL_S)
            trimtab.fetch_path("/healthz")
            max_stall_s = max(max_stall_s, time.monotonic() - probe_started_s)
            max_stall_cpu_s = max(max_stall_cpu_s, read_cpu_s(process) - initial_cpu_s)
            if api.calls["evictions"] > eviction_count:
                eviction_count, progressed_s = api.calls["evictions"], time.monotonic()
        note = f"after {progressed_s - started_s:.0f} s and {read_cpu_s(process):.0f} CPU s"
        lost_lease_count = process.log.count("lease lost")
    yield Measurement("Final zone skew, 5,000 replicas", _compute_skew(zone_counts), "pods", maximum=1, note=note)
    yield Measurement("Evictions for that", eviction_count, "pods", maximum=shape.replica_count // len(ZONES))
    note = f"at most {max_stall_cpu_s * 1000:.0f} CPU ms"
    yield Measurement("Longest time between probe responses", max_stall_s * 1000, "ms", maximum=250, note=note)
    yield Measurement("Leases lost", lost_lease_count, "", maximum=0)


def _build_shape(options, replica_count):
    node_count, replica_count = options.scale_count(_SHAPE.node_count, 9), options.scale_count(replica_count, 30)
    return replace(_SHAPE, node_count=node_count, replica_count=replica_count)


@contextlib.contextmanager
def _start_rebalancing(shape, **server_options):
    with (
        GeneratedClusterServer(GeneratedCluster(shape), **server_options) as api,
        TrimtabInstance(api, *_FLAGS) as trimtab,
    ):
        yield api, trimtab


def _compute_skew(zone_counts):
    return max(zone_counts.values()) - min(zone_counts.values())
