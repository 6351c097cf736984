"""A console with a fake clock, and builders for the records that tests send to it."""

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tests.support import api_builders
from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.objects import KubeObject, Resources
from trimtab.api.records import (
    Action,
    GateRefusal,
    GateStatus,
    ObjectDeleted,
    PodMove,
    Recommendation,
    UsageBatch,
    Violation,
)
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import MIB
from trimtab_console.service import Console

START_S = 1_800_000_000.0


class ConsoleFixture:
    def __init__(self, *bodies, **settings):
        self.now_s, self.view = START_S, ClusterView()
        self.service = Console(ProcessorContext(self.view, Settings(**settings), get_time_s=lambda: self.now_s))
        self.send_records(*bodies)
        self.advance_clock(0)

    def send_records(self, *bodies):
        for body in bodies:
            record = api_builders.build_record(body, self.now_s)
            if not isinstance(body, KubeObject | ObjectDeleted):
                self.service.on_record(record)
            for change in self.view.apply_record(record):
                self.service.on_change(change)

    def advance_clock(self, duration_s, *, send_heartbeats=True):
        self.now_s += duration_s
        if send_heartbeats:
            api_builders.apply_heartbeats(self.view, self.now_s)
        self.service.compute_decisions(self.now_s)

    def send_samples(self, cpu_millicores, memory_bytes, workload=api_builders.WEB):
        """Send one sample, each from another pod, for every value in `cpu_millicores`."""
        sample_count = len(cpu_millicores)
        workload_names, pod_names = (
            [f"{workload.kind}/{workload.name}"] * sample_count,
            [f"pod-{index}" for index in range(sample_count)],
        )
        columns = (["app"] * sample_count, [self.now_s] * sample_count, cpu_millicores, [memory_bytes] * sample_count)
        self.send_records(UsageBatch(workload.namespace, workload_names, pod_names, *columns))

    def get_workload_report(self, name="web", kind=""):
        return self.service.build_report("shop", name, kind)

    def create_client(self):
        app = web.Application()
        app.add_routes(self.service.build_routes())
        return TestClient(TestServer(app, host="127.0.0.1"))


def build_spread_deployment(node_names="a1 a2 b1 b2 c1 c2", app="web", namespace="shop"):
    """Return a Deployment, spread by zone, with one pod of one core and 1Gi on each of `node_names`."""
    template = api_builders.build_pod_spec(
        1000, 1024 * MIB, topology_spread_constraints=(api_builders.build_spread_constraint(app),)
    )
    return api_builders.build_deployment(node_names, app=app, namespace=namespace, template=template)


def build_vpa(mode="Recreate", **fields):
    return VerticalPodAutoscaler(
        name="web", namespace="shop", uid="vpa", target=api_builders.WEB, update_mode=mode, **fields
    )


def build_recommendation(cpu_millicores=250, memory_bytes=300 * MIB, workload=api_builders.WEB, vpa_name="", **fields):
    target, lower_bound, upper_bound = (
        Resources(int(cpu_millicores * factor), int(memory_bytes * factor)) for factor in (1, 0.5, 2)
    )
    containers = (ContainerRecommendation("app", target, lower_bound, upper_bound, **fields),)
    return Recommendation(workload, containers, "adaptive", vpa_name, "vpa" if vpa_name else "")


def build_move(pod="web-0", source_node="a1"):
    return PodMove(
        "shop",
        pod,
        f"shop-{pod}",
        source_node,
        {api_builders.ZONE: ("c",)},
        reason="zone a has 3 pods and zone c has none",
    )


def build_violation(workload=api_builders.WEB, **fields):
    return Violation(workload, api_builders.ZONE, True, 1, 3, {"a": 3, "b": 3, "c": 0}, "zone c has no pod", **fields)


def build_action(phase, pod="web-0", **fields):
    defaults = {
        "id": pod,
        "verb": "evict",
        "workload": api_builders.WEB,
        "purposes": ("move",),
        "reason": "zone c has no pod",
    }
    return Action(phase=phase, pod=pod, pod_uid=f"shop-{pod}", **{**defaults, **fields})


def build_gate_status(**refusals):
    gate_refusals = {purpose: GateRefusal(refusal.code, refusal.reason) for purpose, refusal in refusals.items()}
    return GateStatus(api_builders.WEB, gate_refusals, START_S + 600)
