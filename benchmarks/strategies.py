"""One pass under the default policy of the descheduler's chart, beside the descheduler itself."""

import json

from benchmarks.clusters import GeneratedCluster
from benchmarks.descheduler import build_chart_policy, measure_cycle
from benchmarks.measurement import Measurement
from benchmarks.seeding import start_seeded_control_plane
from benchmarks.spread import ALL_SHAPES, time_plan_pass
from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
from trimtab.settings import Settings


def measure_strategies(options):
    """One pass of seven plugins over 1,000 nodes and 20,000 pods. Only --descheduler gives it a target."""
    document = build_chart_policy()
    policy = resolve_descheduler_policy(Settings(policy=json.dumps(document)))
    for name, shape in ALL_SHAPES.items():
        shape = shape.scale_by(options.scale)
        cpu_s, plan = time_plan_pass(shape, policy)
        note = f"{len(plan.violations)} violations, {len(plan.moves)} moves"
        yield Measurement(f"Chart policy, {name}", cpu_s, "CPU s", note=note)
        if options.descheduler:
            with start_seeded_control_plane(GeneratedCluster(shape)) as control_plane:
                cycle = measure_cycle(control_plane, options.descheduler, document)
            note = f"{cycle.cpu_s:.1f} CPU s, {cycle.move_count} evictions"
            yield Measurement("  against the descheduler", cpu_s / cycle.cpu_s, "of its CPU", maximum=0.25, note=note)
