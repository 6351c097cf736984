"""Embedded `trimtab run` on a real API server, and the descheduler on the same one."""

import time
from dataclasses import replace

from benchmarks.clusters import GeneratedCluster
from benchmarks.descheduler import measure_cycle
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import measure_trimtab, read_cpu_s, read_peak_mib
from benchmarks.seeding import start_seeded_control_plane
from benchmarks.spread import COMPARISON_SHAPES, time_plan_pass
from tests.harness import objects
from tests.harness.product import TrimtabInstance
from tests.harness.waiting import wait_until

_PAGES = ("/", "/workloads", "/drill?zone=zone-a", "/metrics")


def measure_embedded(options):
    """1,000 nodes, 20,000 pods and 2,000 VPA objects on a real API server, with both jobs live in one process."""
    shapes = list(COMPARISON_SHAPES.items())
    for name, shape in shapes if options.descheduler else shapes[:1]:
        shape = replace(shape.scale_by(options.scale), has_vpas=True)
        with start_seeded_control_plane(GeneratedCluster(shape)) as control_plane:
            descheduler_cycle = options.descheduler and measure_cycle(
                control_plane, options.descheduler, objects.build_descheduler_policy()
            )
            plan_cost = measure_trimtab("plan", f"--kubeconfig={control_plane.kubeconfig}")
            used_mib, note = _measure_run(control_plane, shape)
        yield Measurement(
            f"plan on the live cluster, {name}", plan_cost.cpu_s, "CPU s", note=f"{plan_cost.peak_mib:.0f} MiB"
        )
        yield Measurement(f"Peak memory of run, {name}", used_mib * 2**20 / 1e6, "MB", maximum=480, note=note)
        if descheduler_cycle:
            pass_s, plan = time_plan_pass(shape)
            note = f"{descheduler_cycle.cpu_s:.1f} against {pass_s:.2f} CPU s; "
            note += f"{descheduler_cycle.move_count} against {len(plan.moves)} moves"
            yield Measurement(
                "The descheduler's pass", descheduler_cycle.cpu_s / pass_s, "times ours", minimum=2, note=note
            )
            note = f"{descheduler_cycle.peak_mib * 2**20 / 1e6:,.0f} MB"
            yield Measurement(
                "The descheduler's memory", descheduler_cycle.peak_mib / used_mib, "times ours", minimum=2, note=note
            )


def _measure_run(control_plane, shape):
    """Run Trimtab through three polls, all status writes, a resize, its pages and a snapshot; return peak MiB."""
    flags = ("--rebalance", "--settle=5s", "--metrics-interval=10s", "--snapshot-interval=20s")
    with TrimtabInstance(control_plane, *flags) as trimtab:
        (process,) = trimtab.processes.values()
        started_s = time.time()

        def is_work_done():
            written_names = {
                call.name
                for call in control_plane.audit.list_calls(resource="verticalpodautoscalers/status", status=200)
            }
            return (
                len(written_names) == shape.workload_count
                and control_plane.audit.list_resizes()
                and time.time() - started_s > 25
            )

        wait_until(is_work_done, 600, interval_s=2, description="every status is written and pods are resized")
        for page in _PAGES:
            wait_until(lambda page=page: trimtab.fetch_path(page), description=f"{page} is served")
        audit = control_plane.audit
        note = f"{read_cpu_s(process):.1f} CPU s in {time.time() - started_s:.0f} s; "
        note += f"{len(audit.list_evictions())} evictions, {len(audit.list_resizes())} resizes"
        return read_peak_mib(process), note
