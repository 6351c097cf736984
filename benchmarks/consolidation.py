"""`trimtab plan --consolidate` on large dumps."""

import json
import tempfile

from benchmarks.clusters import ClusterShape, GeneratedCluster
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import measure_trimtab

_TARGETS_S = {
    ClusterShape(): 5,
    ClusterShape(node_count=5000, workload_count=15_000, namespace_count=500): 30,
}


def measure_consolidate(options):
    """`trimtab plan --consolidate -o json` as a whole process, on 1,000 and on 5,000 nodes."""
    for shape, target_s in _TARGETS_S.items():
        with tempfile.NamedTemporaryFile("w") as dump:
            dump.write(GeneratedCluster(shape.scale_by(options.scale), managed_fields=False).render_dump())
            dump.flush()
            cost = measure_trimtab("plan", dump.name, "--consolidate", "-o", "json")
        plan = json.loads(cost.output)
        assert plan["freed_nodes"], "no node was freed"
        note = f"{len(plan['freed_nodes']):,} nodes freed, {len(plan['moves']):,} moves, {cost.peak_mib:,.0f} MiB"
        name = f"{shape.node_count:,} nodes and {shape.pod_count:,} pods"
        yield Measurement(name, cost.cpu_s, "CPU s", maximum=target_s, note=note)
