"""One pass over the spread of a whole cluster, and `trimtab plan` on a dump."""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.clusters import ClusterShape, GeneratedCluster
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import get_median, measure_process, measure_trimtab
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab_cli.plan.sources import load_cluster_from_files

COMPARISON_SHAPES = {
    "50 namespaces": ClusterShape(),
    "one namespace": ClusterShape(namespace_count=1),
    "third zone full": ClusterShape(has_full_zone=True),
}
WORST_CASE_SHAPE = ClusterShape(
    namespace_count=1, has_hostname_spread=True, has_anti_affinity=True, has_unique_labels=True
)
ALL_SHAPES = COMPARISON_SHAPES | {
    "hostname constraints too": ClusterShape(has_hostname_spread=True),
    "anti-affinity": ClusterShape(has_anti_affinity=True),
    "a unique label on each pod": ClusterShape(has_unique_labels=True),
    "all of these at once": WORST_CASE_SHAPE,
}
_JSON_LOAD_SCRIPT = """
import json, sys, time
started_s = time.process_time()
loaded = json.load(open(sys.argv[1]))
print(time.process_time() - started_s)
"""


def measure_spread(options):
    """One full pass over 1,000 nodes and 20,000 pods: the call that `plan` makes once it has read the cluster."""
    for name, shape in ALL_SHAPES.items():
        cpu_s, plan = time_plan_pass(shape.scale_by(options.scale))
        note = f"{len(plan.violations)} violations, {len(plan.moves)} moves"
        yield Measurement(f"One pass, {name}", cpu_s, "CPU s", maximum=0.8, note=note)


def time_plan_pass(shape, policy=REBALANCE_POLICY):
    with tempfile.NamedTemporaryFile("w") as dump:
        dump.write(GeneratedCluster(shape, managed_fields=False).render_dump())
        dump.flush()
        view = load_cluster_from_files([dump.name], policy).view
    gc.collect()
    started_s = time.process_time()
    plan = plan_cluster(view, policy, time.time())
    return time.process_time() - started_s, plan


def measure_plan(options):
    """`trimtab plan` on that cluster's dump as a whole process, against `json.load` alone. Medians of three."""
    with tempfile.TemporaryDirectory() as directory:
        dump = Path(directory, "dump.json")
        for name, managed_fields in (("as kubectl gives it", False), ("with managedFields", True)):
            dump.write_text(
                GeneratedCluster(ClusterShape().scale_by(options.scale), managed_fields=managed_fields).render_dump()
            )
            cost_pairs = [
                (measure_trimtab("plan", dump, "-o", "json"), _measure_json_load_s(dump))
                for _ in range(options.scale_count(3))
            ]
            plan_cost, json_load_s = (get_median(column) for column in zip(*cost_pairs, strict=True))
            move_count = len(json.loads(plan_cost.output)["moves"])
            note = f"{plan_cost.cpu_s:.2f} against {json_load_s:.2f} CPU s; "
            note += f"{plan_cost.peak_mib:.0f} MiB; {move_count} moves"
            size = f"{dump.stat().st_size / 1e6:.0f} MB"
            yield Measurement(
                f"plan, {size} {name}", plan_cost.cpu_s / json_load_s, "json.loads", maximum=0.6, note=note
            )


def measure_startup(options):
    """Wall time of short commands. Medians of nine."""
    with tempfile.NamedTemporaryFile("w") as dump:
        dump.write(
            GeneratedCluster(
                ClusterShape(node_count=6, workload_count=10, replica_count=6, namespace_count=2)
            ).render_dump()
        )
        dump.flush()
        commands = [("trimtab --help", ["--help"], 0.25), ("plan, 6 nodes and 60 pods", ["plan", dump.name], 0.6)]
        for name, arguments, target_s in commands:
            cost = get_median(measure_trimtab(*arguments) for _ in range(options.scale_count(9)))
            yield Measurement(name, cost.wall_s, "s", maximum=target_s, note=f"{cost.cpu_s:.2f} CPU s")


def _measure_json_load_s(dump):
    return float(measure_process(sys.executable, "-c", _JSON_LOAD_SCRIPT, dump).output)
