import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from tests.support import api_builders
from tests.support.console_fixture import START_S, build_action, build_gate_status
from trimtab.analysis.harm_metrics import HarmMetricsCollector
from trimtab.api.annotations import ORIGINAL_SIZES, PAUSED
from trimtab.api.canary import CanaryFloor, CanaryState
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import ContainerStatus, KubeObject
from trimtab.api.records import AdmissionAck, WorkloadBaseline
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.refused_sizes import RefusedSize
from trimtab.cluster.pod_resources import get_spec_sizes
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import DAY_S

POD = replace(
    api_builders.build_replica("web-0", "a1"),
    uid="shop-web-0",
    spec=api_builders.build_pod_spec(100),
    created_s=START_S - 600,
)
LOWERED_POD = replace(POD, annotations={ORIGINAL_SIZES: '{"app":{"cpu":{"request":1000}}}'})
OOM_KILL = {"container_statuses": (ContainerStatus("app", oom_killed_s=START_S - 60),)}
CRASH_LOOP = {"container_statuses": (ContainerStatus("app", waiting_reason="CrashLoopBackOff"),)}
FAILED_CANARY = CanaryState(floors=(CanaryFloor("app", "cpu", 200, 100, "restarted", START_S + DAY_S),))


def build_resize(old_millicores, started_s=START_S - 300):
    old_sizes, sizes = get_spec_sizes(api_builders.build_pod_spec(old_millicores)), get_spec_sizes(POD.spec)
    return build_action("done", verb="resize", old_sizes=old_sizes, sizes=sizes, started_s=started_s)


def scrape_metric(bodies, name, labels, **settings):
    view = ClusterView()
    collector = HarmMetricsCollector(ProcessorContext(view, Settings(**settings)))
    for body in bodies:
        record = api_builders.build_record(body, START_S)
        if isinstance(body, KubeObject):
            collector.on_change(*view.apply_record(record))
        else:
            collector.on_record(record)
    api_builders.apply_heartbeats(view, START_S)
    collector.update_gauges(START_S)
    return REGISTRY.get_sample_value(f"trimtab_{name}", labels)


@pytest.mark.parametrize(
    ("bodies", "cause", "expected_count"),
    [
        ([replace(LOWERED_POD, **OOM_KILL)], "oom-kill", 1),
        ([replace(LOWERED_POD, **CRASH_LOOP)], "crash-loop", 1),
        ([replace(LOWERED_POD, **CRASH_LOOP), LOWERED_POD], "crash-loop", 0),
        ([replace(LOWERED_POD, created_s=START_S - 2 * DAY_S, **OOM_KILL)], "oom-kill", 0),
        ([replace(POD, **OOM_KILL)], "oom-kill", 0),
        ([replace(POD, **OOM_KILL), build_resize(1000)], "oom-kill", 1),
        ([replace(POD, **OOM_KILL), build_resize(1000, started_s=START_S - 30)], "oom-kill", 0),
        ([replace(POD, **OOM_KILL), build_resize(50)], "oom-kill", 0),
    ],
)
def test_only_failures_after_decrease_are_counted(bodies, cause, expected_count):
    assert scrape_metric(bodies, "failing_pods", {"cause": cause}) == expected_count


@pytest.mark.parametrize(
    ("bodies", "name", "labels"),
    [
        (
            [replace(POD, annotations=RefusedSize("vpa", 1, START_S, "").encode_annotation())],
            "size_refused_workloads",
            {},
        ),
        ([build_action("missed", is_surge=True)], "rollbacks", {"kind": "surge"}),
        ([WorkloadBaseline(api_builders.WEB, canaries=(FAILED_CANARY,))], "rollbacks", {"kind": "canary"}),
        ([POD, AdmissionAck("one", serving_since_s=START_S - 900)], "webhook_unreachable", {}),
        ([replace(node, ready=False) for node in api_builders.build_nodes()], "breaker_open", {}),
        ([Namespace(name="trimtab", annotations={PAUSED: "true"})], "paused", {"scope": "cluster"}),
        ([Namespace(name="shop", annotations={PAUSED: "true"})], "paused", {"scope": "namespace"}),
    ],
)
def test_fault_sets_its_gauge(bodies, name, labels):
    assert (scrape_metric(bodies, name, labels), scrape_metric([], name, labels)) == (1, 0)


def test_namespace_metrics_need_flag():
    arguments = [build_gate_status(resize=Refusal("pdb", ""))], "namespace_blocked_workloads"
    labels = {"namespace": "shop", "code": "pdb"}
    assert (scrape_metric(*arguments, labels), scrape_metric(*arguments, labels, namespace_metrics=True)) == (None, 1)
