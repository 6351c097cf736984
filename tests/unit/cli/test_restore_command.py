"""The arguments of `trimtab restore`, the objects that it pauses, and its evictions."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import build_deployment
from tests.support.cli_runner import run_cli_in_process
from tests.support.fake_cluster import FakeCluster
from tests.support.sizing_fixture import build_container
from tests.support.surge_cluster import build_surge_deployment
from trimtab.api.annotations import EXEMPT, PAUSED
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import ContainerStatus, Owner, Pod, PodSpec, WorkloadId
from trimtab.api.policy import PodDisruptionBudget
from trimtab.autoscaling.restore import find_original_sizes
from trimtab.cluster.original_resources import encode_originals_annotation
from trimtab.cluster.pod_resources import ResizedFields
from trimtab.cluster.release import build_release_patch
from trimtab.errors import InvalidInputError
from trimtab.stream.processor import ProcessorContext
from trimtab_cli.restore.eviction import RestoreEvictor
from trimtab_cli.restore.pause import DetectedInstallations, plan_cluster_pause
from trimtab_cli.restore.scope import parse_workload
from trimtab_cli.restore.sizer import RestartRequest

NAMESPACES = {"default", "ops", "shop"}
TEMPLATE_SPEC = PodSpec((build_container("100m/128Mi", "-/256Mi"),))
RESIZED_SPEC = PodSpec((build_container("100m/512Mi", "-/1Gi"),))


@pytest.mark.parametrize(
    ("text", "namespace", "expected"),
    [
        ("web", None, [("current", "web", "")]),
        ("web", "shop", [("shop", "web", "")]),
        ("shop/web", None, [("shop", "web", "")]),
        ("shop/web", "shop", [("shop", "web", "")]),
        ("deploy/web", "shop", [("shop", "web", "deploy")]),
        ("deployment.apps/web", None, [("current", "web", "deployment.apps")]),
        ("jobs/web", None, [("current", "web", "jobs"), ("jobs", "web", "")]),
        ("shop/sts/web", None, [("shop", "web", "sts")]),
    ],
)
def test_workload_accepts_explain_and_kubectl_syntax(text, namespace, expected):
    assert parse_workload(text, namespace, "current") == expected


@pytest.mark.parametrize(
    ("text", "namespace"), [("", None), ("/web", None), ("a/b/c/d", None), ("web", ""), ("maps/sts/web", "shop")]
)
def test_empty_or_contradictory_name_is_rejected(text, namespace):
    with pytest.raises(InvalidInputError):
        parse_workload(text, namespace, "current")


@pytest.mark.parametrize(
    "arguments", [("web", "-A"), ("-n", "shop", "-A"), ("--timeout", "soon"), ("--surges-only", "--evict")]
)
def test_invalid_flags_exit_with_2_before_any_connection(arguments, tmp_path):
    result = run_cli_in_process("restore", *arguments, "--kubeconfig", tmp_path / "missing")
    assert result.exit_code == 2
    assert "kubeconfig" not in result.stderr


@pytest.mark.parametrize(
    ("detected", "has_unknown", "flag", "namespaces", "expected"),
    [
        ({"ops"}, False, None, NAMESPACES, {"ops"}),
        ({"ops"}, False, "shop", NAMESPACES, {"ops", "shop"}),
        ({"deleted"}, False, None, NAMESPACES, NAMESPACES),
        (set(), True, None, NAMESPACES, NAMESPACES),
        (set(), True, "ops", NAMESPACES, {"ops"}),
        (set(), False, None, NAMESPACES, {"shop"}),
        (set(), False, None, NAMESPACES | {"trimtab"}, {"shop", "trimtab"}),
    ],
)
def test_cluster_pause_covers_every_installation(detected, has_unknown, flag, namespaces, expected):
    plan = plan_cluster_pause(DetectedInstallations(detected, has_unknown), flag, namespaces, {"shop"})
    assert {target.name for target in plan.targets} == expected


def test_missing_own_namespace_is_rejected():
    with pytest.raises(InvalidInputError, match="typo does not exist"):
        plan_cluster_pause(DetectedInstallations(set(), has_unknown=False), "typo", NAMESPACES, ())


class RestoreCluster(FakeCluster):
    """A paused Deployment whose pods all have a raised memory limit, and the evictor of `restore --evict`."""

    def __init__(self, *objects, node_names="a1 b1 c1", annotations=None, **pod_fields):
        workload = build_deployment(
            node_names, template=TEMPLATE_SPEC, annotations={PAUSED: "true", **(annotations or {})}
        )
        pod_fields |= {
            "spec": RESIZED_SPEC,
            "annotations": encode_originals_annotation(TEMPLATE_SPEC, RESIZED_SPEC, RESIZED_SPEC),
        }
        workload = [
            replace(kube_object, **pod_fields) if isinstance(kube_object, Pod) else kube_object
            for kube_object in workload
        ]
        super().__init__(*workload, *objects, ignore_pause=True)
        self.is_admission_running, self.is_admission_reachable, self.proposed_purposes = False, False, ()

    def restart(self):
        requests = {
            pod.uid: RestartRequest(pod, find_original_sizes(self.view, pod, ResizedFields()))
            for pod in self.list_pods()
        }
        context = ProcessorContext(self.view, self.settings, get_time_s=lambda: self.now_s)
        self.evictor = RestoreEvictor(context, self, requests, lambda action: None)

    def get_refusal_codes(self):
        return [text.partition(":")[0] for text in self.evictor.get_results(self.now_s).refusals.values()]


def test_each_pod_is_evicted_once_without_admission():
    cluster = RestoreCluster().run(60)
    assert cluster.get_evicted_pod_names() == ["web-0", "web-1", "web-2"]
    assert [action.phase for action in cluster.evictor.get_results(cluster.now_s).evictions.values()] == [
        "verified"
    ] * 3
    assert cluster.evictor.is_idle(cluster.now_s)


def test_unready_replacement_stops_evictions():
    cluster = RestoreCluster()
    cluster.ready_after_s = 10_000
    assert cluster.run(60).get_evicted_pod_names() == ["web-0"]
    assert cluster.get_refusal_codes() == ["pacing"] * 2


def test_admission_ignoring_pause_stops_after_one_eviction():
    cluster = RestoreCluster()
    cluster.is_admission_reachable = True
    cluster.send_recommendation("100m/2Gi", mode="Initial")
    assert cluster.run(60).get_evicted_pod_names() == ["web-0"]
    assert cluster.get_refusal_codes() == ["still-sizing"] * 2


def test_crash_looping_pods_are_replaced_although_none_is_ready():
    cluster = RestoreCluster(
        ready=False, container_statuses=(ContainerStatus("app", restart_count=5, waiting_reason="CrashLoopBackOff"),)
    )
    assert len(cluster.run(60).get_evicted_pod_names()) == 3


@pytest.mark.parametrize(
    ("objects", "options", "expected"),
    [
        ([PodDisruptionBudget(name="web", namespace="shop", selector=(), min_available=3)], {}, "pdb"),
        ([], {"annotations": {EXEMPT: "true"}}, "exempt"),
        ([], {"node_names": "a1"}, "too-few-replicas"),
        (
            [
                VerticalPodAutoscaler(
                    name="web", namespace="shop", target=WorkloadId("shop", "Deployment", "web"), min_replicas=4
                )
            ],
            {},
            "too-few-replicas",
        ),
        ([], {"owner": None}, "no-owner"),
        ([], {"owner": Owner("Job", "batch", "job-uid")}, "job"),
    ],
)
def test_gate_refusal_terminates_command(objects, options, expected):
    cluster = RestoreCluster(*objects, **options).run(130)
    assert (cluster.get_evicted_pod_names(), set(cluster.get_refusal_codes())) == ([], {expected})
    assert cluster.evictor.is_idle(cluster.now_s)


def test_evictions_leave_surge_of_another_workload_alone():
    deployment, replica_set, pod = build_surge_deployment("a2", app="other")
    marker = build_release_patch(pod, 0.0)["metadata"]["annotations"]
    cluster = RestoreCluster()
    for item in (deployment, replica_set, replace(pod, labels={"app": "other"}, annotations=marker, is_released=True)):
        cluster.put_object(item)
    cluster.run(60)
    assert (len(cluster.calls), "recovered" in cluster.list_action_codes("abandoned")) == (3, False)
