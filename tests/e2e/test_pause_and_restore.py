"""The pause and `trimtab restore` on a real control plane, embedded and on Kafka. The last test uninstalls Trimtab."""

import asyncio
import re
import time
from types import SimpleNamespace

import pytest

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.control_plane import ControlPlane
from tests.harness.pod_status import get_workload_name
from tests.harness.product import TrimtabInstance
from tests.harness.staging import add_nodes, wait_for_ready_pods
from tests.harness.waiting import assert_remains_true, wait_until
from tests.support.cli_runner import run_cli_in_process
from tests.support.cluster_operations import dry_run_replica, get_requests, get_resources, install_crds
from tests.support.kubernetes_features import HAS_IN_PLACE_RESIZE, requires_in_place_resize
from tests.support.readiness_monitor import ReadinessMonitor
from trimtab.api.objects import WorkloadId
from trimtab.api.records import Action
from trimtab.kube.client import open_kube_client
from trimtab_evictor.cluster_client import KubeCluster

OWN_NAMESPACE = "ops"
ADMIN_USER = "system:serviceaccount:default:admin"
PAUSED = "trimtab.io/paused"
VPA = "VerticalPodAutoscaler"
TEMPLATE_REQUESTS = {"cpu": "100m", "memory": "128Mi"}
TARGET_REQUESTS = {"cpu": "400m", "memory": "512Mi"}
LIMITS = {"memory": "256Mi"}  # below TARGET_REQUESTS, so Trimtab raises it and only a restart lowers it
# By namespace and name: the update mode, and the options of the Deployment.
WORKLOADS = {
    ("pause", "own"): ("Initial", {}),
    ("pause", "namespace"): ("Initial", {}),
    ("pause", "workload"): ("Initial", {}),
    ("shop", "resized"): ("InPlace", {}),
    ("shop", "admitted"): ("Recreate", {}),
    ("guarded", "web"): ("InPlace", {"limits": LIMITS, "replicas": 3}),
    ("legacy", "web"): ("InPlace", {"limits": LIMITS}),
    ("legacy", "single"): ("InPlace", {"limits": LIMITS, "replicas": 1}),
    ("legacy", "deferred"): ("InPlace", {"cpu": "1"}),
    ("quota", "web"): ("InPlace", {"cpu": "1"}),
}


@pytest.fixture(scope="module", params=["embedded", pytest.param("kafka", marks=pytest.mark.extended)])
def installation(request):
    options = {}
    if request.param == "kafka":
        options = {
            "kafka": request.getfixturevalue("kafka"),
            "services": ("watcher updater evictor", "recommender admission"),
        }
    with ControlPlane() as cluster:
        install_crds(cluster)
        add_nodes(cluster, *(objects.build_node(f"n{index}", cpu="64", memory="64Gi") for index in (1, 2)))
        cluster.api.create(*map(objects.build_namespace, {OWN_NAMESPACE, *(namespace for namespace, _ in WORKLOADS)}))
        cluster.run_kubectl("create", "serviceaccount", "admin")
        cluster.run_kubectl(
            "create", "clusterrolebinding", "admin", "--clusterrole=cluster-admin", "--serviceaccount=default:admin"
        )
        for (namespace, name), (mode, fields) in WORKLOADS.items():
            cluster.api.create(objects.build_deployment(name, namespace, **{"replicas": 2, **fields}))
            cluster.api.create(objects.build_vpa(name, namespace, mode=mode, recommenders=[{"name": "external"}]))
            status = {
                "recommendation": {"containerRecommendations": [{"containerName": "app", "target": TARGET_REQUESTS}]}
            }
            cluster.api.patch(VPA, name, namespace, {"status": status}, subresource="status")
        for (namespace, name), (_, fields) in WORKLOADS.items():
            wait_for_ready_pods(cluster, namespace, name, fields.get("replicas", 2))
        with TrimtabInstance(cluster, f"--own-namespace={OWN_NAMESPACE}", **options) as trimtab:
            for (namespace, name), (mode, _) in WORKLOADS.items():
                if mode == "Recreate" or (mode == "InPlace" and HAS_IN_PLACE_RESIZE):
                    wait_for_requests(cluster, namespace, name, TARGET_REQUESTS)
            yield SimpleNamespace(cluster=cluster, trimtab=trimtab)


@pytest.fixture
def cluster(installation):
    return installation.cluster


def list_pods(cluster, namespace, name):
    return [pod for pod in cluster.api.list_active_pods(namespace) if get_workload_name(pod) == name]


def wait_for_requests(cluster, namespace, name, expected):
    replicas = WORKLOADS[namespace, name][1].get("replicas", 2)

    def has_requests():
        pods = [pod for pod in list_pods(cluster, namespace, name) if is_ready(pod)]
        containers = [
            pod["status"]["containerStatuses"][0] if HAS_IN_PLACE_RESIZE else pod["spec"]["containers"][0]
            for pod in pods
        ]
        return [container["resources"]["requests"] for container in containers] == [expected] * replicas

    wait_until(has_requests, description=f"the pods of {namespace}/{name} request {expected}")


def get_admitted_requests(cluster, namespace, name):
    return get_requests(dry_run_replica(cluster, list_pods(cluster, namespace, name)[0]))


def is_paused(cluster, kind, name, namespace=None):
    return cluster.api.get(kind, name, namespace)["metadata"].get("annotations", {}).get(PAUSED) == "true"


def run_restore(cluster, *arguments, context_namespace="default", token=None):
    kubeconfig = cluster.write_kubeconfig(
        token or cluster.create_token("admin", "default"), namespace=context_namespace
    )
    exit_code, stdout, stderr = run_cli_in_process("restore", *arguments, f"--kubeconfig={kubeconfig}")
    rows = (re.split(r" {3,}", line) for line in stdout.splitlines())
    statuses = sorted(row[2] for row in rows if len(row) == 4 and row[0] != "NAMESPACE")
    return SimpleNamespace(returncode=exit_code, stdout=stdout, stderr=stderr, statuses=statuses)


def list_writes(cluster, since_s):
    return [call for call in cluster.audit.list_writes(user=ADMIN_USER) if call.time_s > since_s]


async def try_eviction(cluster, namespace, name):
    """Reread and evict a pod as the live evictor does after gate approval. Return the refusal, if any."""
    async with open_kube_client(cluster.kubeconfig) as kube:
        cluster_client = KubeCluster(kube)
        pod = await cluster_client.get_pod(namespace, name)
        action = Action("id", "intent", "evict", WorkloadId(namespace, "Pod", name), name, pod.uid, (), "")
        return await cluster_client.execute_action(action, pod, None, lambda: True)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("own", ("Namespace", OWN_NAMESPACE, None)),
        ("namespace", ("Namespace", "pause", None)),
        ("workload", ("Deployment", "workload", "pause")),
    ],
    ids=["own-namespace", "namespace", "workload"],
)
def test_pause_stops_admission_and_evictions_until_removed(cluster, name, target):
    wait_until(lambda: get_admitted_requests(cluster, "pause", name) == TARGET_REQUESTS)
    cluster.api.patch(*target, {"metadata": {"annotations": {PAUSED: "true"}}})
    wait_until(lambda: get_admitted_requests(cluster, "pause", name) == TEMPLATE_REQUESTS)
    assert get_admitted_requests(cluster, "shop", "resized") == (
        TEMPLATE_REQUESTS if name == "own" else TARGET_REQUESTS
    )
    eviction_count = len(cluster.audit.list_evictions())
    cluster.api.patch(VPA, name, "pause", {"spec": {"updatePolicy": {"updateMode": "Recreate"}}})
    assert_remains_true(lambda: len(cluster.audit.list_evictions()) == eviction_count, 1.5)
    cluster.api.patch(*target, {"metadata": {"annotations": {PAUSED: None}}})
    wait_for_requests(cluster, "pause", name, TARGET_REQUESTS)


@requires_in_place_resize
def test_dry_run_lists_pods_without_writes(cluster):
    start_s = time.time()
    result = run_restore(cluster, "-A", "--dry-run", "--evict")
    assert (result.returncode, result.statuses.count("needs restart")) == (0, 6), result.stdout
    assert result.statuses.count("would restore") >= 4
    assert f"Would pause namespace {OWN_NAMESPACE}." in result.stdout
    assert list_writes(cluster, start_s) == []


@requires_in_place_resize
def test_restore_keeps_manual_resize_and_is_idempotent(cluster):
    manually_resized_pod, other_pod = (pod["metadata"]["name"] for pod in list_pods(cluster, "shop", "resized"))
    patch = {"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "410m"}}}]}}
    cluster.api.patch("Pod", manually_resized_pod, "shop", patch, subresource="resize", strategic=True)

    result = run_restore(cluster, "deployment/resized", context_namespace="shop")
    assert (result.returncode, result.statuses) == (0, ["restored"] * 2), result.stdout
    assert "To resume: kubectl annotate deployment resized -n shop trimtab.io/paused-" in result.stdout
    assert is_paused(cluster, "Deployment", "resized", "shop")
    requests = {pod["metadata"]["name"]: get_requests(pod) for pod in cluster.api.list_active_pods("shop")}
    assert (requests.pop(manually_resized_pod), requests.pop(other_pod)) == (
        TEMPLATE_REQUESTS | {"cpu": "410m"},
        TEMPLATE_REQUESTS,
    )
    assert list(requests.values()) == [TARGET_REQUESTS] * 2

    start_s = time.time()
    assert run_restore(cluster, "shop/resized").returncode == 0
    assert list_writes(cluster, start_s) == []

    # An evictor's view can show the restored pod before the pause.
    assert asyncio.run(try_eviction(cluster, "shop", other_pod)).code == "paused"


def test_unknown_scope_exits_with_2_without_writes(cluster):
    start_s = time.time()
    misspelled_result, missing_result = run_restore(cluster, "shop/admited"), run_restore(cluster, "-n", "nowhere")
    assert (misspelled_result.returncode, missing_result.returncode) == (2, 2)
    assert "did you mean shop/deployment/admitted?" in misspelled_result.stderr
    assert "namespace nowhere does not exist" in missing_result.stderr
    assert list_writes(cluster, start_s) == []


@requires_in_place_resize
def test_namespace_scoped_user_restores_admitted_pods(cluster):
    cluster.run_kubectl("create", "serviceaccount", "oncall", "-n", "shop")
    resources = "pods,pods/resize,limitranges,rc,deploy,rs,sts,ds,jobs,cronjobs"
    cluster.run_kubectl("create", "role", "oncall", "-n", "shop", "--verb=get,list,patch", f"--resource={resources}")
    cluster.run_kubectl(
        "create", "rolebinding", "oncall", "-n", "shop", "--role=oncall", "--serviceaccount=shop:oncall"
    )
    eviction_count = len(cluster.audit.list_evictions())
    result = run_restore(cluster, "admitted", "-n", "shop", token=cluster.create_token("oncall", "shop"))
    assert (result.returncode, result.statuses) == (0, ["restored"] * 2), result.stdout + result.stderr
    wait_for_requests(cluster, "shop", "admitted", TEMPLATE_REQUESTS)
    assert len(cluster.audit.list_evictions()) == eviction_count


@requires_in_place_resize
def test_evict_honours_pdb_and_replaces_pods_sequentially(cluster):
    cluster.api.create(objects.build_pdb("web", "guarded", minAvailable=3))
    result = run_restore(cluster, "-n", "guarded", "--evict", "--timeout=3s")
    assert (result.returncode, result.statuses) == (1, ["blocked"] * 3), result.stdout + result.stderr
    assert result.stdout.count("(pdb: ") == 3
    assert is_paused(cluster, "Namespace", "guarded")
    assert cluster.audit.list_calls(resource="pods/eviction", namespace="guarded") == []
    assert [get_requests(pod) for pod in cluster.api.list_active_pods("guarded")] == [TEMPLATE_REQUESTS] * 3

    cluster.api.patch("PodDisruptionBudget", "web", "guarded", {"spec": {"minAvailable": 1}})
    cluster.kubelet.set_behaviour("guarded", ready_delay_s=0.3)
    with ReadinessMonitor(cluster.api) as monitor:
        result = run_restore(cluster, "-n", "guarded", "--evict")
    assert (result.returncode, result.statuses) == (0, ["replaced"] * 3), result.stdout + result.stderr
    assert [get_resources(pod) for pod in cluster.api.list_active_pods("guarded")] == [
        {"requests": TEMPLATE_REQUESTS, "limits": LIMITS}
    ] * 3
    assert len(cluster.audit.list_evictions(namespace="guarded")) == 3
    assert monitor.get_max_unavailable("guarded") == 1


@requires_in_place_resize
def test_restore_works_after_uninstall(installation, cluster):
    installation.trimtab.stop()
    for lease in cluster.api.list("Lease", OWN_NAMESPACE):
        cluster.api.delete("Lease", lease["metadata"]["name"], OWN_NAMESPACE)
    cluster.api.delete("CustomResourceDefinition", "verticalpodautoscalers.autoscaling.k8s.io")
    cluster.kubelet.set_behaviour("legacy", "deferred", resize_state="Deferred")
    cluster.api.create(objects.build_resource_quota("quota", hard={"requests.cpu": "900m"}))
    wait_until(lambda: cluster.api.get("ResourceQuota", "quota", "quota")["status"].get("used"))
    result = run_restore(cluster, "-A", "--evict")
    assert result.returncode == 1, result.stdout + result.stderr
    assert [status for status in result.statuses if status != "restored"] == ["blocked"] * 3 + ["replaced"] * 4
    assert (result.stdout.count("(too-few-replicas: "), result.stdout.count("(quota: ")) == (1, 2)
    assert is_paused(cluster, "Namespace", "legacy")
    assert {get_requests(pod)["memory"] for pod in cluster.api.list_active_pods()} == {TEMPLATE_REQUESTS["memory"]}
    assert [get_resources(pod)["limits"] for pod in list_pods(cluster, "legacy", "web")] == [LIMITS] * 2
