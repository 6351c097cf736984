"""The cost of the remaining commands and console pages, at a base size and at ten times that size."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import yaml

from benchmarks.cluster_server import GeneratedClusterServer
from benchmarks.clusters import ClusterShape, GeneratedCluster
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import measure_trimtab, read_cpu_s, wait_until_idle
from tests.harness.processes import fetch_url
from tests.harness.product import TrimtabInstance
from tests.harness.waiting import wait_until
from trimtab.units import DAY_S

_BASE_SHAPE = ClusterShape(node_count=100, workload_count=200, namespace_count=20, has_vpas=True)
_BASE_SERIES_COUNT = 50
_SCALE_FACTOR = 10
_PAGES = ("/", "/workloads", "/api/workloads", "/workloads.csv", "/workloads.json", "/drill?zone=zone-a", "/metrics")


def measure_commands(options):
    """100 nodes and 2,000 pods, or 50 workloads' usage over ten days, then ten times that: growth in cost."""
    for measure_costs in (_measure_cluster_commands, _measure_usage_commands):
        with tempfile.TemporaryDirectory() as base_directory, tempfile.TemporaryDirectory() as scaled_directory:
            base_costs = dict(measure_costs(Path(base_directory), options.scale))
            scaled_costs = dict(measure_costs(Path(scaled_directory), options.scale * _SCALE_FACTOR))
        for name in base_costs:
            yield _compute_growth(name, base_costs[name], scaled_costs[name])
    for trace in sorted(options.traces.glob("*.csv*")) if options.traces else ():
        for command in ("recommend", "backtest"):
            cost = measure_trimtab(command, trace)
            yield Measurement(f"{command} {trace.name}", cost.cpu_s, "CPU s", note=f"{cost.peak_mib:.0f} MiB")


def _compute_growth(name, base_cost, scaled_cost):
    """Return the ratio of two costs, which are CPU seconds for a page and `ProcessCost` values for a command."""
    if isinstance(base_cost, float):
        growth, note = scaled_cost / base_cost, f"{base_cost * 1000:.1f} and {scaled_cost * 1000:.1f} CPU ms"
    else:
        growth = max(scaled_cost.cpu_s / base_cost.cpu_s, scaled_cost.peak_mib / base_cost.peak_mib)
        note = f"{base_cost.cpu_s:.2f} and {scaled_cost.cpu_s:.2f} CPU s, "
        note += f"{base_cost.peak_mib:.0f} and {scaled_cost.peak_mib:.0f} MiB"
    return Measurement(name, growth, "times", maximum=_SCALE_FACTOR, note=note)


def _measure_cluster_commands(directory, scale):
    cluster = GeneratedCluster(_BASE_SHAPE.scale_by(scale), managed_fields=False)
    workload = "{namespace}/{app}".format(**cluster.workloads[0])
    json_path, yaml_path, recording_path = (
        directory / name for name in ("dump.json", "dump.yaml", "recording.jsonl.gz")
    )
    json_path.write_text(cluster.render_dump())
    yaml_path.write_text(_render_yaml_dump(cluster))
    yield "plan, JSON", measure_trimtab("plan", json_path)
    yield "plan, YAML", measure_trimtab("plan", yaml_path)
    yield "plan --lose", measure_trimtab("plan", json_path, "--lose=topology.kubernetes.io/zone=zone-a")
    with GeneratedClusterServer(cluster) as api:
        flags = (f"--kubeconfig={api.kubeconfig}", "--rebalance", "--metrics-interval=2s")
        yield "record, four polls", measure_trimtab("record", recording_path, "--duration=7s", *flags)
        yield "replay", measure_trimtab("replay", recording_path)
        yield "explain --recording", measure_trimtab("explain", workload, f"--recording={recording_path}")
        with TrimtabInstance(api, "--rebalance", "--settle=1h", "--metrics-interval=1h", webhook=False) as trimtab:
            wait_until(
                lambda: len(api.recommended_targets) == cluster.shape.workload_count,
                300,
                description="every VPA status has a recommendation",
            )
            yield "explain, from a console", measure_trimtab("explain", workload, f"--server={trimtab.url}")
            wait_until_idle(*trimtab.processes.values())
            for page in (*_PAGES, f"/workloads/{workload}"):
                yield f"GET {page.replace(workload, 'NAMESPACE/NAME')}", _measure_page_cpu_s(trimtab, page)


def _measure_page_cpu_s(trimtab, page):
    """Return the CPU time of the first request for `page`, when no cache is warm."""
    (process,) = trimtab.processes.values()
    initial_cpu_s = read_cpu_s(process)
    assert fetch_url(trimtab.url + page, timeout_s=120), f"{page} is not served"
    return read_cpu_s(process) - initial_cpu_s


def _render_yaml_dump(cluster):
    items = (yaml.dump([json.loads(text)], Dumper=yaml.CSafeDumper) for text in cluster.render_objects())
    return "apiVersion: v1\nkind: List\nitems:\n" + "".join(items)


def _measure_usage_commands(directory, scale):
    usage_path, series_count = directory / "usage.csv", math.ceil(_BASE_SERIES_COUNT * scale)
    rng = np.random.default_rng(7)
    cores, size_bytes = rng.lognormal(-1.5, 1, series_count), rng.lognormal(20, 1, series_count)
    with usage_path.open("w") as usage_file:
        usage_file.write("time,workload,cpu_cores,memory_bytes\n")
        for time_s in range(1_700_000_000, 1_700_000_000 + 10 * DAY_S, 300):
            cpu = cores * (1.5 + math.sin(time_s / DAY_S * math.tau)) * rng.lognormal(0, 0.2, series_count)
            samples = zip(cpu.tolist(), (size_bytes * rng.lognormal(0, 0.02, series_count)).tolist(), strict=True)
            usage_file.writelines(
                f"{time_s},app-{index},{cpu:.3f},{memory:.0f}\n" for index, (cpu, memory) in enumerate(samples)
            )
    yield "recommend", measure_trimtab("recommend", usage_path)
    yield "backtest", measure_trimtab("backtest", usage_path)
