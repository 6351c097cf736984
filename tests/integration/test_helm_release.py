"""The chart on the real API server, in a namespace that enforces the `restricted` Pod Security profile."""

import json
from uuid import uuid4

import pytest
import yaml

from tests.harness import objects
from tests.harness.api import HarnessApiError, is_ready
from tests.harness.chart import CHART_DIRECTORY, NAMESPACE, RELEASE_LABEL, ROOT, install_chart
from tests.harness.staging import add_nodes
from tests.harness.waiting import wait_until

KAFKA_VALUES = {"kafka": {"brokers": "kafka:9092"}, "store": {"url": "s3://state"}}
RELEASE_KINDS = """Deployment Job CronJob Service ServiceAccount Secret ConfigMap Lease PersistentVolumeClaim
    NetworkPolicy PodDisruptionBudget Role RoleBinding ClusterRole ClusterRoleBinding MutatingWebhookConfiguration
    ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding"""
UPSTREAM_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": "verticalpodautoscalers.autoscaling.k8s.io",
        "annotations": {"api-approved.kubernetes.io": "https://github.com/kubernetes/kubernetes/pull/63797"},
    },
    "spec": {
        "group": "autoscaling.k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "VerticalPodAutoscaler", "plural": "verticalpodautoscalers"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}


@pytest.fixture(scope="module")
def cluster(module_cluster):
    add_nodes(module_cluster)
    return module_cluster


def uninstall_release(cluster):
    """Uninstall the release, and return the kinds that still have objects with its label."""
    cluster.run_program("helm", "uninstall", "trimtab", f"--namespace={NAMESPACE}")
    return [kind for kind in RELEASE_KINDS.split() if cluster.api.list(kind, labels=RELEASE_LABEL)]


def is_denied(send_request):
    try:
        send_request()
    except HarnessApiError as error:
        return "may change only a pod's deletion cost" in str(error)
    return False


@pytest.mark.extended
def test_release_upgrades_through_all_layouts_and_keeps_only_pvc(cluster):
    def list_pods():
        return cluster.api.list_active_pods(NAMESPACE)

    install_chart(cluster)
    wait_until(lambda: len(list_pods()) == 1)
    install_chart(cluster, policy=objects.build_descheduler_policy(), settings={"settle": "2m"})
    wait_until(lambda: ["--settle=2m" in pod["spec"]["containers"][0]["args"] for pod in list_pods()] == [True])
    install_chart(cluster, **KAFKA_VALUES)
    wait_until(lambda: sum(map(is_ready, list_pods())) == len(list_pods()) == 15)
    install_chart(
        cluster,
        **KAFKA_VALUES,
        services={"topology": {"replicas": 3}},
        networkPolicy={"egress": [{"ports": [{"port": 443}]}]},
    )
    wait_until(lambda: sum(map(is_ready, list_pods())) == len(list_pods()) == 16)
    for kind in ("CronJob", "Job", "Job"):
        install_chart(cluster, kind=kind, rebalance=True)
        wait_until(lambda kind=kind: len(cluster.api.list(kind, NAMESPACE, RELEASE_LABEL)) == 1)
    install_chart(cluster)
    assert uninstall_release(cluster) == ["PersistentVolumeClaim"]


def test_evictor_can_patch_only_deletion_cost(cluster):
    install_chart(cluster, **KAFKA_VALUES, deletionCost=True)
    cluster.api.create(objects.build_pod("web", annotations={"team": "shop"}), objects.build_pod("plain"))
    evictor_api = cluster.create_client(cluster.create_token("trimtab-evictor", NAMESPACE))

    def build_patch_call(patch_body, pod_name="web"):
        return lambda: evictor_api.patch("Pod", pod_name, "default", patch_body, strategic=True)

    # The API server enforces a new ValidatingAdmissionPolicy only after a delay.
    wait_until(lambda: is_denied(build_patch_call({"metadata": {"labels": {"app": uuid4().hex}}})))
    assert is_denied(build_patch_call({"spec": {"containers": [{"name": "app", "image": "other"}]}}))
    assert is_denied(build_patch_call({"metadata": {"annotations": {"team": None}}}))
    assert is_denied(build_patch_call({"metadata": {"annotations": {"team": "other"}}}))
    assert is_denied(build_patch_call({"metadata": {"finalizers": ["trimtab.io/hold"]}}))
    cost_annotations = {"controller.kubernetes.io/pod-deletion-cost": "-2", "trimtab.io/deletion-cost": "-2"}
    cost_patch = {"metadata": {"annotations": cost_annotations}}
    removal_patch = {"metadata": {"annotations": dict.fromkeys(cost_annotations)}}
    assert build_patch_call(cost_patch)()["metadata"]["annotations"] == cost_annotations | {"team": "shop"}
    assert build_patch_call(cost_patch, "plain")()["metadata"]["annotations"] == cost_annotations
    assert "annotations" not in build_patch_call(removal_patch, "plain")()["metadata"]
    assert set(uninstall_release(cluster)) <= {"PersistentVolumeClaim"}


@pytest.mark.parametrize("helm_program", [pytest.param("helm@3", marks=pytest.mark.extended), "helm"])
def test_release_creates_missing_crds_and_never_changes_or_deletes_existing_ones(cluster, helm_program):
    def run_helm(command, *arguments):
        cluster.run_program(helm_program, command, "trimtab", *arguments, f"--namespace={NAMESPACE}")

    def get_crds():
        """Omit the status and `resourceVersion`, which the API server's controllers change."""
        return {
            crd["spec"]["names"]["kind"]: (crd["spec"], crd["metadata"]["uid"], crd["metadata"]["annotations"])
            for crd in cluster.api.list("CustomResourceDefinition")
        }

    cluster.run_kubectl("delete", "customresourcedefinitions", "--all")
    # Helm 4 overwrites this field manager's fields silently, and reports a conflict with any other's.
    cluster.run_program(
        "kubectl", "apply", "--server-side", "--field-manager=helm", "--filename=-", stdin=json.dumps(UPSTREAM_CRD)
    )
    upstream_crds = get_crds()
    install_chart(cluster, helm_program)
    installed_crds = get_crds()
    assert installed_crds["VerticalPodAutoscaler"] == upstream_crds["VerticalPodAutoscaler"]
    assert "VerticalPodAutoscalerCheckpoint" in installed_crds
    install_chart(cluster, helm_program, rebalance=True)
    run_helm("rollback", "1")
    run_helm("uninstall")
    assert get_crds() == installed_crds

    cluster.run_kubectl("delete", "customresourcedefinitions", "--all")
    install_chart(cluster, helm_program, installCrds=False)
    assert not get_crds()
    install_chart(cluster, helm_program)
    run_helm("uninstall")
    expected_crd = yaml.safe_load((CHART_DIRECTORY / "crds/verticalpodautoscalers.yaml").read_text())
    assert get_crds()["VerticalPodAutoscaler"][0]["versions"] == expected_crd["spec"]["versions"]


def test_static_manifest_applies(cluster):
    cluster.run_kubectl("apply", "--filename", CHART_DIRECTORY / "crds", "--filename", ROOT / "deploy/trimtab.yaml")
    wait_until(lambda: cluster.api.list_active_pods(NAMESPACE, "app.kubernetes.io/component=embedded"))
