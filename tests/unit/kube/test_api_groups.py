"""A custom kind that has the name of a built-in kind is distinguished by its API group."""

import json

import msgspec
import pytest

from tests.harness import objects
from tests.support.cli_runner import run_cli_in_process
from trimtab.analysis.outage_simulation import simulate_outage
from trimtab.api.objects import WorkloadId
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.workload_stability import has_replicated_owner
from trimtab.kube.conversion import convert_dict, convert_object
from trimtab_console.store.workload_lookup import match_workloads

KRUISE = "apps.kruise.io/v1beta1"
KRUISE_STATEFUL_SET = "StatefulSet.apps.kruise.io"


def build_reference(api_version, kind):
    return {"apiVersion": api_version, "kind": kind, "name": "db", "uid": f"{api_version}/{kind}", "controller": True}


def build_manifest(api_version, kind, owner=None, **fields):
    metadata = {"name": "db", "namespace": "shop", "uid": f"{api_version}/{kind}", "ownerReferences": owner and [owner]}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def build_owned_pod(name, api_version, kind, **spec):
    pod = objects.build_pod(name, "shop", labels={"app": "web"}, nodeName="a1", **spec)
    pod["metadata"] |= {"uid": name, "ownerReferences": [build_reference(api_version, kind)]}
    return pod | {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}


def convert_custom(kind, manifest):
    return convert_object(kind, msgspec.json.encode(manifest))


@pytest.mark.parametrize(
    ("api_version", "kind", "expected_kind"),
    [
        (KRUISE, "StatefulSet", KRUISE_STATEFUL_SET),
        ("batch.volcano.sh/v1alpha1", "Job", "Job.batch.volcano.sh"),
        ("serving.knative.dev/v1", "Service", "Service.serving.knative.dev"),
        ("longhorn.io/v1beta2", "Node", "Node.longhorn.io"),
        ("argoproj.io/v1alpha1", "Rollout", "Rollout"),
        ("apps/v1", "StatefulSet", "StatefulSet"),
        ("extensions/v1beta1", "Deployment", "Deployment"),
        ("v1", "Deployment", "Deployment"),
        (None, "Deployment", "Deployment"),
    ],
)
def test_owner_and_autoscaler_targets_have_same_identity(api_version, kind, expected_kind):
    reference = build_reference(api_version, kind)
    pod = convert_dict(build_owned_pod("db-0", api_version, kind))
    vpa = convert_dict(build_manifest("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", spec={"targetRef": reference}))
    hpa = convert_dict(build_manifest("autoscaling/v2", "HorizontalPodAutoscaler", spec={"scaleTargetRef": reference}))
    workload = ClusterView.from_objects([pod]).get_workload_id(pod)
    assert workload == vpa.target == hpa.target == WorkloadId("shop", expected_kind, "db")


def test_workload_owned_through_custom_service_resolves_to_it():
    knative, kind = "serving.knative.dev/v1", "Service.serving.knative.dev"
    pod = convert_dict(build_owned_pod("db-0", "apps/v1", "Deployment"))
    deployment = convert_dict(build_manifest("apps/v1", "Deployment", build_reference(knative, "Service")))
    services = convert_custom(kind, build_manifest(knative, "Service")), convert_dict(build_manifest("v1", "Service"))
    view = ClusterView.from_objects([pod, deployment, *services])
    assert view.get_workload_id(pod) == WorkloadId("shop", kind, "db")
    assert view.list_workload_pods(view.get_workload_id(pod)) == [pod]


@pytest.mark.parametrize(
    ("text", "expected_kinds"),
    [
        ("", {"StatefulSet", KRUISE_STATEFUL_SET}),
        ("StatefulSet", {"StatefulSet"}),
        ("sts.v1.apps", {"StatefulSet"}),
        (KRUISE_STATEFUL_SET, {KRUISE_STATEFUL_SET}),
        ("statefulsets.v1beta1.apps.kruise.io", {KRUISE_STATEFUL_SET}),
        ("statefulsets.example.com", set()),
    ],
)
def test_lookup_distinguishes_workloads_with_same_name(text, expected_kinds):
    pods = [build_owned_pod("db-0", "apps/v1", "StatefulSet"), build_owned_pod("db-1", KRUISE, "StatefulSet")]
    namespace = ClusterView.from_objects(map(convert_dict, pods)).get_namespace("shop")
    matches = match_workloads(namespace, set(namespace.list_workload_ids()), "db", text)
    assert {workload.kind for workload in matches} == expected_kinds


def test_custom_stateful_set_has_conventional_fields():
    manifest = build_manifest(KRUISE, "StatefulSet", spec={"updateStrategy": {"type": "OnDelete"}})
    workload = convert_custom(KRUISE_STATEFUL_SET, manifest)
    assert (workload.api_version, workload.is_ordered_ready, workload.updates_on_delete) == (KRUISE, True, True)


def test_custom_daemon_set_pod_is_neither_moved_nor_rescheduled():
    status = {"observedGeneration": 0, "desiredNumberScheduled": 2, "currentNumberScheduled": 2}
    daemon_set = convert_custom("DaemonSet.apps.kruise.io", build_manifest(KRUISE, "DaemonSet", status=status))
    pod = convert_dict(build_owned_pod("db-0", KRUISE, "DaemonSet"))
    view = ClusterView.from_objects([daemon_set, pod, convert_dict(objects.build_node("a1", "a"))])
    assert (daemon_set.replicas, daemon_set.is_rolling_out) == (2, True)
    assert not has_replicated_owner(view, pod)
    assert simulate_outage(view, objects.ZONE, "a").impacts == ()


def test_plan_of_dump_keeps_custom_and_built_in_owner_apart(tmp_path):
    constraints = [objects.build_spread_constraint()]
    items = [
        *(objects.build_node(f"{zone}1", zone) for zone in "ab"),
        build_manifest("apps/v1", "StatefulSet", spec={"replicas": 7}),
        build_manifest(KRUISE, "StatefulSet", spec={"replicas": 2}),
        *(build_owned_pod(f"db-{index}", KRUISE, "StatefulSet", constraints=constraints) for index in range(2)),
    ]
    for node in items[:2]:
        node["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
    (tmp_path / "dump.json").write_text(json.dumps({"kind": "List", "items": items}))
    plan = json.loads(run_cli_in_process("plan", "-o", "json", tmp_path / "dump.json").stdout)
    assert ([violation["kind"] for violation in plan["violations"]], len(plan["moves"])) == ([KRUISE_STATEFUL_SET], 1)
    assert any(f"no {KRUISE_STATEFUL_SET} objects were read" in note for note in plan["notes"])


@pytest.mark.parametrize("has_built_in_duplicate", [False, True])
def test_workload_is_found_by_kind_without_group_if_unique(has_built_in_duplicate):
    api_versions = [KRUISE, "apps/v1"] if has_built_in_duplicate else [KRUISE]
    pods = [build_owned_pod(f"db-{index}", version, "StatefulSet") for index, version in enumerate(api_versions)]
    workloads = ClusterView.from_objects(map(convert_dict, pods)).get_namespace("shop").find_qualified_workloads()
    expected_workloads = {WorkloadId("shop", "StatefulSet", "db"): WorkloadId("shop", KRUISE_STATEFUL_SET, "db")}
    assert workloads == ({} if has_built_in_duplicate else expected_workloads)
