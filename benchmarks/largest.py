"""The largest cluster that Kubernetes supports, under the descheduler chart's default policy and --consolidate."""

import contextlib
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.cluster_server import GeneratedClusterServer
from benchmarks.clusters import ClusterShape, GeneratedCluster
from benchmarks.descheduler import build_chart_policy
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import read_cpu_s, read_peak_mib, read_resident_mib
from tests.harness.kafka import KafkaBroker
from tests.harness.processes import fetch_url
from tests.harness.product import SERVICES, TrimtabInstance
from tests.harness.waiting import wait_until

_SHAPE = ClusterShape(node_count=5000, workload_count=15_000, replica_count=10, namespace_count=500, has_vpas=True)
_EVENTS_PER_S = 100
_FOUR_PROCESSES = ("watcher", "recommender updater topology", "evictor reporter console", "admission")
_WARM_UP_S = 45


def measure_largest(options):
    """5,000 nodes, 150,000 pods and 15,000 VPA objects on a fake API server, live, with a process per service."""
    with KafkaBroker() as kafka, _run_under_load(options, kafka, SERVICES) as (api, trimtab):
        yield from _measure_steady_state(api, kafka, trimtab.processes, minutes=2)
        yield from _measure_peak_memory("All services, the sum of their peaks", trimtab)
        yield _measure_restart("the evictor", trimtab, ["evictor"])
        yield _measure_restart("all eight at once", trimtab, list(trimtab.processes))
        time.sleep(_WARM_UP_S)
        yield from _measure_peak_memory("The same since the restart", trimtab)


def measure_compact(options):
    """The same cluster with the services in four processes, so that they hold four views of it."""
    with KafkaBroker() as kafka, _run_under_load(options, kafka, _FOUR_PROCESSES) as (api, trimtab):
        yield from _measure_steady_state(api, kafka, trimtab.processes, minutes=1)
        yield from _measure_peak_memory("All services, the sum of their peaks", trimtab)


def measure_single(options):
    """The same cluster in one process with no Kafka, which is what the chart installs by default."""
    with _run_under_load(options, None, SERVICES) as (api, trimtab):
        yield from _measure_steady_state(api, None, trimtab.processes, minutes=1)
        yield from _measure_peak_memory("Its peak", trimtab)


@contextlib.contextmanager
def _run_under_load(options, kafka, services):
    shape = replace(_SHAPE.scale_by(options.scale), has_vpas=not options.default_update_mode)
    flags = ["--consolidate", "--metrics-interval=60s"]
    flags += [] if shape.has_vpas else [f"--default-update-mode={options.default_update_mode}"]
    with contextlib.ExitStack() as stack:
        policy_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "policy.json")
        policy_path.write_text(json.dumps(build_chart_policy()))
        api = stack.enter_context(GeneratedClusterServer(GeneratedCluster(shape)))
        trimtab = stack.enter_context(
            TrimtabInstance(api, f"--policy={policy_path}", *flags, kafka=kafka, services=services)
        )
        wait_until(
            lambda: _count_recommendations(api, trimtab, shape) >= shape.workload_count,
            600,
            interval_s=1,
            description="every workload has a recommendation",
        )
        api.start_churn(_EVENTS_PER_S)
        time.sleep(_WARM_UP_S)
        yield api, trimtab


def _count_recommendations(api, trimtab, shape):
    """Without VPA statuses, count the recommender's records: a baseline, then a recommendation, per workload."""
    if shape.has_vpas:
        return len(api.recommended_targets)
    process_name = next(name for name in trimtab.urls if name == "trimtab" or "recommender" in name)
    lines = _fetch_record_metrics(trimtab, process_name)
    return sum(float(line.split()[-1]) for line in lines if 'topic="recommendations"' in line) - shape.workload_count


def _measure_steady_state(api, kafka, processes, minutes):
    """Measure CPU usage over whole `minutes`, since polls and snapshots occur once a minute."""
    duration_s = 60 * minutes
    all_processes = processes | ({"broker": kafka.broker} if kafka else {})
    initial_cpu_s = {name: read_cpu_s(process) for name, process in all_processes.items()}
    initial_calls, started_s = api.calls.copy(), time.time()
    time.sleep(duration_s)
    cores = {
        name: (read_cpu_s(process) - initial_cpu_s[name]) / (time.time() - started_s)
        for name, process in all_processes.items()
    }
    for name, process in all_processes.items():
        note = f"{read_resident_mib(process):,.0f} MiB, at its peak {read_peak_mib(process):,.0f}"
        yield Measurement(
            name if name in processes else "(Kafka's broker, not counted)", cores[name], "cores", note=note
        )
    assert all(api.calls[name] > initial_calls[name] for name in ("evictions", "admissions")), (
        "no eviction or no admission occurred"
    )
    call_summary = ", ".join(f"{count:,} {name}" for name, count in sorted((api.calls - initial_calls).items()))
    yield Measurement(
        "All services", sum(map(cores.get, processes)), "cores", maximum=0.5, note=f"in {duration_s} s: {call_summary}"
    )


def _measure_peak_memory(label, trimtab):
    """Measure after serving all metrics and console pages, then after an outage simulation, which copies the view."""
    metrics_urls = (f"{url}/metrics" for url in trimtab.urls.values())
    yield _measure_peak_memory_after([*metrics_urls, trimtab.url, f"{trimtab.url}/workloads"], label, trimtab)
    yield _measure_peak_memory_after([f"{trimtab.url}/drill?zone=zone-a"], "  and after an outage drill", trimtab)


def _measure_peak_memory_after(urls, label, trimtab):
    for url in urls:
        wait_until(lambda url=url: fetch_url(url, timeout_s=300), 600, description=f"{url} is served")
    peaks_mib = {name: read_peak_mib(process) for name, process in trimtab.processes.items()}
    note = ", ".join(f"{name} {mib:.0f}" for name, mib in peaks_mib.items())
    return Measurement(label, sum(peaks_mib.values()) / 1024, "GiB", maximum=3, note=f"MiB: {note}")


def _measure_restart(label, trimtab, process_names):
    processes = [trimtab.processes[name] for name in process_names]
    for process in reversed(processes):
        process.stop()
    started_s = time.time()
    for process in processes:
        process.start(wait=False)
    wait_until(
        lambda: _is_caught_up(trimtab, process_names), 600, interval_s=0.5, description="every process has caught up"
    )
    note = f"{sum(map(read_cpu_s, processes)):.0f} CPU s"
    return Measurement(f"Caught up after a restart of {label}", time.time() - started_s, "s", maximum=60, note=note)


def _is_caught_up(trimtab, process_names):
    """Also wait for a metrics record: the previous watcher's heartbeat can make services ready before the relist."""
    if "watcher" in process_names and 'topic="metrics"' not in "".join(_fetch_record_metrics(trimtab, "watcher")):
        return False
    return all(trimtab.fetch_path("/readyz", name) is not None for name in process_names)


def _fetch_record_metrics(trimtab, process_name):
    lines = (trimtab.fetch_path("/metrics", process_name) or "").splitlines()
    return [line for line in lines if line.startswith("trimtab_records_total")]
