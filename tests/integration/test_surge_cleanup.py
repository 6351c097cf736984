"""The right to release pods, and the ways to end a surge without the evictor, on a real control plane."""

from uuid import uuid4

import pytest

from tests.harness import objects
from tests.harness.api import HarnessApiError
from tests.harness.chart import NAMESPACE, RELEASE_LABEL, install_chart, run_hook_job
from tests.harness.staging import add_nodes, wait_for_ready_pods
from tests.harness.waiting import wait_until
from tests.support.cli_runner import run_cli_in_process
from tests.support.readiness_monitor import ReadinessMonitor
from tests.support.released_pods import create_released_pod, release_pod, wait_until_adopted
from trimtab.cluster.release import build_owner_patch
from trimtab.kube.conversion import convert_dict

KAFKA_VALUES = {"kafka": {"brokers": "kafka:9092"}, "store": {"url": "s3://state"}}
HOOK_KINDS = ("Job", "ServiceAccount", "ClusterRole", "ClusterRoleBinding", "ValidatingAdmissionPolicy")
FORBIDDEN_PATCHES = [
    {"spec": {"containers": [{"name": "app", "image": "other"}]}},
    {"metadata": {"labels": {"app": None}}},
    {"metadata": {"labels": {"pod-template-hash": None, "tier": "front"}}},
    {"metadata": {"annotations": {"team": "other"}}},
    {"metadata": {"annotations": {"trimtab.io/exempt": "false"}}},
    {"metadata": {"finalizers": ["trimtab.io/hold"]}},
    {"metadata": {"ownerReferences": None}},
]


@pytest.fixture(scope="module")
def cluster(module_cluster):
    add_nodes(module_cluster, objects.build_node("a1", cpu="64", memory="64Gi"))
    return module_cluster


@pytest.fixture
def namespace(cluster):
    return cluster.api.create(objects.build_namespace(f"test-{uuid4().hex[:8]}"))["metadata"]["name"]


def run_restore(cluster, *arguments):
    return run_cli_in_process("restore", *arguments, f"--kubeconfig={cluster.kubeconfig}")


def get_denial(api, pod, patch):
    """Return why the API server refuses a dry run of `patch`, or "" if it does not."""
    url = "/api/v1/namespaces/{namespace}/pods/{name}?dryRun=All".format(**pod["metadata"])
    try:
        api.request("PATCH", url, patch, "application/strategic-merge-patch+json")
    except HarnessApiError as error:
        return str(error)
    return ""


def list_kinds_with_object(cluster, name):
    return [kind for kind in HOOK_KINDS if any(item["metadata"]["name"] == name for item in cluster.api.list(kind))]


@pytest.mark.parametrize(
    ("helm_program", "values", "account"),
    [
        ("helm", {"surge": True}, "trimtab"),
        pytest.param("helm@3", KAFKA_VALUES | {"requestNodes": True}, "trimtab-evictor", marks=pytest.mark.extended),
    ],
)
def test_evictor_can_only_release_and_uninstall_undoes_it(cluster, namespace, helm_program, values, account):
    install_chart(cluster, helm_program, **values)
    cluster.api.create(objects.build_deployment("web", namespace))
    (pod,) = wait_for_ready_pods(cluster, namespace, "web", 1)
    evictor_api = cluster.create_client(cluster.create_token(account, NAMESPACE))
    # The API server enforces a new ValidatingAdmissionPolicy only after a delay.
    wait_until(lambda: "Trimtab may change only" in get_denial(evictor_api, pod, FORBIDDEN_PATCHES[0]), 30)
    assert [patch for patch in FORBIDDEN_PATCHES if "may change only" not in get_denial(evictor_api, pod, patch)] == []
    cost_patch = {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}}
    assert get_denial(evictor_api, pod, cost_patch) == ""

    with ReadinessMonitor(cluster.api) as monitor:
        release_pod(evictor_api, pod)
        wait_for_ready_pods(cluster, namespace, "web", 2)
        with run_hook_job(cluster) as hook:
            cluster.run_program(helm_program, "uninstall", "trimtab", f"--namespace={NAMESPACE}")
        wait_until_adopted(cluster, namespace, pod["metadata"]["name"])
    assert "Surges: 1 rolled back." in hook.result()
    assert monitor.get_max_unavailable(namespace) == 0
    wait_until(lambda: list_kinds_with_object(cluster, "trimtab-end-surges") == [], 30)


@pytest.mark.extended
@pytest.mark.parametrize("new_values", [{}, {"surge": True, "dryRun": True}, KAFKA_VALUES | {"deletionCost": True}])
def test_upgrade_that_turns_surge_off_undoes_release(cluster, namespace, new_values):
    install_chart(cluster, surge=True)
    pod_name = create_released_pod(cluster, namespace)
    install_chart(cluster, surge=True, rebalance=True)  # No hook runs while surge stays on, or this would time out.
    with run_hook_job(cluster):
        install_chart(cluster, **new_values)
    wait_until_adopted(cluster, namespace, pod_name)
    install_chart(cluster, **new_values)  # Nor does one run again.
    cluster.run_program("helm", "uninstall", "trimtab", f"--namespace={NAMESPACE}")
    assert cluster.api.list("ClusterRole", labels=RELEASE_LABEL) == []


def test_restore_rolls_back_or_finishes_surges_in_its_scope(cluster, namespace):
    pod_names = {name: create_released_pod(cluster, namespace, name) for name in ("web", "deleted", "other")}
    cluster.api.delete("Deployment", "deleted", namespace)
    wait_until(lambda: len(cluster.api.list("ReplicaSet", namespace)) == 2)

    result = run_restore(cluster, f"--namespace={namespace}", "--surges-only", "--dry-run")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "Surges: 2 would roll back, 1 would finish.")
    assert cluster.audit.list_writes(namespace=namespace) == []

    result = run_restore(cluster, f"{namespace}/web")
    assert (result.exit_code, "Surges: 1 rolled back." in result.stdout) == (0, True)
    wait_until_adopted(cluster, namespace, pod_names["web"])
    assert len(cluster.api.list_active_pods(namespace, "!pod-template-hash")) == 2

    result = run_restore(cluster, f"--namespace={namespace}", "--surges-only")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "Surges: 1 rolled back, 1 finished.")
    wait_until_adopted(cluster, namespace, pod_names["other"], "other")
    assert cluster.api.list_active_pods(namespace, "app=deleted") == []


@pytest.mark.extended
def test_restore_exits_with_1_while_released_pod_has_no_replacement(cluster, namespace):
    pod_name = create_released_pod(cluster, namespace)
    cluster.kubelet.set_behaviour(namespace, pod_name, is_ready=True)
    cluster.kubelet.set_behaviour(namespace, is_ready=False)
    (replica_set,) = cluster.api.list("ReplicaSet", namespace)
    cluster.api.patch("Deployment", "web", namespace, {"spec": {"template": {"metadata": {"labels": {"v": "2"}}}}})
    wait_until(lambda: len(cluster.api.list("ReplicaSet", namespace)) == 2)
    cluster.api.delete("ReplicaSet", replica_set["metadata"]["name"], namespace)
    result = run_restore(cluster, f"--namespace={namespace}", "--surges-only", "--timeout=1s")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "Surges: 1 blocked.")
    assert f"{pod_name}   blocked   Deployment web has only 0 other Ready pods" in result.stdout
    cluster.api.delete("Pod", pod_name, namespace)


@pytest.mark.extended
def test_pod_of_deleted_deployment_is_garbage_collected_despite_pdb(cluster, namespace):
    install_chart(cluster, surge=True)
    evictor_api = cluster.create_client(cluster.create_token("trimtab", NAMESPACE))
    pod = cluster.api.get("Pod", create_released_pod(cluster, namespace), namespace)
    cluster.api.create(objects.build_pdb("web", namespace, minAvailable=1))
    wait_until(lambda: "may change only" in get_denial(evictor_api, pod, FORBIDDEN_PATCHES[0]), 30)
    owner_patch = build_owner_patch(convert_dict(pod))
    assert get_denial(evictor_api, pod, owner_patch) == ""
    (reference,) = owner_patch["metadata"]["ownerReferences"]
    (owned_pod,) = cluster.api.list_active_pods(namespace, "pod-template-hash")
    for target_pod, fields in [(pod, {"name": "other"}), (pod, {"kind": "Deployment"}), (owned_pod, {"uid": "other"})]:
        patch = {"metadata": {"ownerReferences": [reference | fields]}}
        assert "may change only" in get_denial(evictor_api, target_pod, patch)

    cluster.api.delete("Deployment", "web", namespace)
    wait_until(lambda: cluster.api.get("PodDisruptionBudget", "web", namespace)["status"]["currentHealthy"] == 1)
    wait_until(lambda: len(cluster.api.list_active_pods(namespace)) == 1)
    result = run_restore(cluster, f"--namespace={namespace}", "--surges-only")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "Surges: 1 finished.")
    assert cluster.api.list_active_pods(namespace) == []
    assert cluster.audit.list_evictions(namespace=namespace) == []
    cluster.run_program("helm", "uninstall", "trimtab", f"--namespace={NAMESPACE}", "--no-hooks")
