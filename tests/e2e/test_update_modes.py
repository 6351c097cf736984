"""Every update mode and kind of target, side by side on one real control plane. Each case has its own namespace."""

import json
import time
from pathlib import Path

import pytest

from tests.harness import objects
from tests.harness.api import HarnessApiError, get_condition, is_ready
from tests.harness.pod_status import format_timestamp
from tests.harness.product import TrimtabInstance
from tests.harness.staging import add_nodes, wait_for_ready_pods
from tests.harness.waiting import assert_remains_true, wait_until
from tests.support.cluster_operations import (
    count_evictions,
    dry_run_replica,
    get_requests,
    get_resources,
    get_vpa_status,
    install_crds,
)
from tests.support.kubernetes_features import requires_in_place_resize
from trimtab.units import MIB, parse_amount, parse_millicores

ROOT = Path(__file__).parents[2]
VPA = "VerticalPodAutoscaler"
USAGE = {"cpu": "500m", "memory": "400Mi"}
TEMPLATE_REQUESTS = {"cpu": "100m", "memory": "128Mi"}
MODES = {
    "off": "Off",
    "initial": "Initial",
    "recreate": "Recreate",
    "auto": "Auto",
    "in-place-first": "InPlaceOrRecreate",
    "deferred": "InPlaceOrRecreate",
    "infeasible": "InPlaceOrRecreate",
    "in-place": "InPlace",
    "in-place-infeasible": "InPlace",
}


def build_workload(namespace, builder=objects.build_deployment, **options):
    return builder("web", namespace, **{"replicas": 2, **options})


def build_cases_with_usage():
    """Return the objects, by namespace, of the cases whose usage far exceeds their requests."""
    cases = {name: [build_workload(name), objects.build_vpa("web", name, mode=mode)] for name, mode in MODES.items()}
    selector_vpa = objects.build_vpa("web", "selector", selector={"matchLabels": {"app": "web"}})
    del selector_vpa["spec"]["targetRef"]
    widget_vpa = objects.build_vpa(
        "web", "widget", targetRef={"apiVersion": "example.com/v1", "kind": "Widget", "name": "web"}
    )
    memory_limit = {"limits": {"memory": "512Mi"}}
    return cases | {
        "selector": [build_workload("selector"), selector_vpa | {"apiVersion": "autoscaling.k8s.io/v1beta1"}],
        "widget": [widget_vpa],
        "stateful": [
            build_workload("stateful", objects.build_stateful_set),
            objects.build_vpa("web", "stateful", kind="StatefulSet"),
        ],
        "daemons": [objects.build_daemon_set("web", "daemons"), objects.build_vpa("web", "daemons", kind="DaemonSet")],
        "single": [build_workload("single", replicas=1), objects.build_vpa("web", "single")],
        "scaled": [build_workload("scaled"), objects.build_hpa("web", "scaled"), objects.build_vpa("web", "scaled")],
        "quota": [
            build_workload("quota"),
            objects.build_resource_quota("quota", hard={"memory": "400Mi"}),
            objects.build_vpa("web", "quota"),
        ],
        # The second replacement fits the quota only after the evicted pod is deleted.
        "tight": [
            build_workload("tight"),
            objects.build_resource_quota("tight", hard={"memory": "1100Mi"}),
            objects.build_vpa("web", "tight"),
        ],
        "capped": [
            objects.build_limit_range("capped", type="Pod", max={"memory": "2Gi"}),
            build_workload("capped", initContainers=[objects.build_sidecar(**memory_limit)], **memory_limit),
            objects.build_vpa(
                "web", "capped", policies=[{"containerName": "*", "controlledValues": "RequestsAndLimits"}]
            ),
        ],
    }


def build_cases_without_usage():
    checkpoint = json.loads((ROOT / "tests/data/vpa-vectors/checkpoint/checkpoint.json").read_text())
    checkpoint["metadata"]["namespace"] = "imported"
    checkpoint["status"] |= {
        "firstSampleStart": format_timestamp(time.time() - 5 * 86400),
        "lastSampleStart": format_timestamp(time.time() - 60),
    }
    boost = {"cpu": {"type": "Factor", "factor": 3, "durationSeconds": 1}}
    return {
        "external": [
            build_workload("external"),
            objects.build_vpa("web", "external", recommenders=[{"name": "external"}]),
        ],
        "oom": [build_workload("oom", limits={"memory": "128Mi"}), objects.build_vpa("web", "oom")],
        "imported": [
            build_workload("imported"),
            objects.build_vpa("web", "imported", name="diurnal", mode="Off", recommenders=[{"name": "vpa"}]),
            checkpoint,
        ],
        "boost": [objects.build_vpa("web", "boost", mode="Off", startupBoost=boost)],
    }


def create_widget(api):
    """Create a custom workload that owns a ReplicaSet, as an Argo Rollout does."""
    metadata = {"name": "web", "namespace": "widget"}
    spec_and_status = {"spec": {"size": 2}, "status": {"size": 2, "pods": "app=web"}}
    api.create({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, **spec_and_status})
    uid = api.get("example.com/v1/Widget", "web", "widget")["metadata"]["uid"]
    owner = {"apiVersion": "example.com/v1", "kind": "Widget", "name": "web", "uid": uid, "controller": True}
    api.create(build_workload("widget") | {"kind": "ReplicaSet", "metadata": metadata | {"ownerReferences": [owner]}})


@pytest.fixture(scope="module")
def trimtab(module_cluster):
    cluster, cases_with_usage = module_cluster, build_cases_with_usage()
    cases = cases_with_usage | build_cases_without_usage()
    install_crds(cluster)
    add_nodes(cluster, *(objects.build_node(f"n{index}", cpu="64", memory="64Gi") for index in (1, 2)))
    cluster.api.create(objects.build_widget_crd(), *map(objects.build_namespace, cases))
    cluster.api.create(*(manifest for manifests in cases.values() for manifest in manifests))
    create_widget(cluster.api)
    cluster.metrics.install()
    for namespace in cases_with_usage:
        cluster.metrics.set_usage(namespace, **USAGE)
    for namespace in ("deferred", "infeasible", "in-place-infeasible"):
        cluster.kubelet.set_behaviour(namespace, resize_state=namespace.rpartition("-")[2].title())
    # A pod created after the first recommendation would be sized at admission, and would need no eviction.
    for namespace in cases.keys() - {"boost"}:
        wait_for_ready_pods(cluster, namespace, "web", 1 if namespace == "single" else 2)
    flags = ["--metrics-interval=1s", "--evictions-per-minute=600", "--workload-kind=widgets.example.com"]
    with TrimtabInstance(cluster, *flags) as instance:
        yield instance


@pytest.fixture
def cluster(module_cluster, trimtab):
    return module_cluster


def is_sized(pod):
    requests = get_requests(pod)
    return parse_millicores(requests["cpu"]) >= 500 and parse_amount(requests["memory"]) >= 400 * MIB


def wait_for_matching_pods(cluster, namespace, predicate=is_sized):
    """Wait until `namespace` has exactly two pods, both Ready and satisfying `predicate`, and return them."""

    def get_matching_pods():
        pods = cluster.api.list_active_pods(namespace)
        return len(pods) == 2 and all(is_ready(pod) and predicate(pod) for pod in pods) and pods

    return wait_until(get_matching_pods, description=f"the pods of {namespace} are Ready and match the predicate")


def wait_for_target(cluster, namespace, name="web"):
    def get_recommendation():
        return get_vpa_status(cluster, namespace, name).get("recommendation", {})

    return wait_until(lambda: get_recommendation().get("containerRecommendations"))[0]["target"]


def wait_for_condition_message(cluster, namespace, reason):
    """Wait for a VPA condition with `reason`, and return its message."""

    def get_message():
        conditions = get_vpa_status(cluster, namespace).get("conditions", [])
        return next((condition["message"] for condition in conditions if condition.get("reason") == reason), None)

    return wait_until(get_message, description=f"the VPA in {namespace} has a condition with reason {reason}")


def count_disruptions(cluster, namespace):
    """Return the eviction count and the resize count of `namespace`."""
    return count_evictions(cluster, namespace), len(cluster.audit.list_resizes(namespace=namespace))


def admit_replica(cluster, namespace):
    return dry_run_replica(cluster, cluster.api.list_active_pods(namespace)[0])


@pytest.mark.parametrize("case", ["recreate", "auto", "selector", "widget", "stateful", "daemons", "tight"])
def test_pods_are_evicted_once_and_recreated_at_target(cluster, case):
    pods = wait_for_matching_pods(cluster, case)
    assert [get_requests(pod) for pod in pods] == [wait_for_target(cluster, case)] * 2
    assert pods[0]["metadata"]["annotations"]["vpaUpdates"].startswith("Pod resources updated by web: container 0: cpu")
    assert count_disruptions(cluster, case) == (2, 0)


def test_v1beta1_selector_is_preserved_and_kubectl_shows_columns(cluster):
    target = wait_for_target(cluster, "selector")
    assert cluster.api.get(VPA, "web", "selector")["spec"]["selector"] == {"matchLabels": {"app": "web"}}
    header, row = (line.split() for line in cluster.run_kubectl("get", "vpa", "-n", "selector").splitlines())
    assert header == ["NAME", "MODE", "CPU", "MEM", "PROVIDED", "AGE"]
    assert row[:5] == ["web", "Recreate", target["cpu"], target["memory"], "True"]


def test_off_only_recommends_and_initial_sizes_only_new_pods(cluster):
    assert parse_millicores(wait_for_target(cluster, "off")["cpu"]) >= 500
    wait_until(lambda: get_requests(admit_replica(cluster, "initial")) == wait_for_target(cluster, "initial"))
    assert get_requests(admit_replica(cluster, "off")) == TEMPLATE_REQUESTS
    assert count_disruptions(cluster, "off") == count_disruptions(cluster, "initial") == (0, 0)


@pytest.mark.parametrize("case", ["in-place-first", "in-place"])
@requires_in_place_resize
def test_pods_are_resized_in_place(cluster, case):
    pods = wait_for_matching_pods(
        cluster, case, lambda pod: is_sized(pod) and not get_condition(pod, "PodResizeInProgress")
    )
    assert [get_requests(pod) for pod in pods] == [wait_for_target(cluster, case)] * 2
    assert count_disruptions(cluster, case) == (0, 2)


@requires_in_place_resize
def test_deferred_resize_completes_without_eviction(cluster):
    assert "Deferred" in wait_for_condition_message(cluster, "deferred", "ResizePending")
    cluster.kubelet.set_behaviour("deferred", resize_state=None)
    wait_for_matching_pods(
        cluster, "deferred", lambda pod: is_sized(pod) and not get_condition(pod, "PodResizePending")
    )
    assert count_disruptions(cluster, "deferred") == (0, 2)


@requires_in_place_resize
def test_infeasible_resize_evicts_only_if_mode_allows(cluster):
    wait_for_matching_pods(
        cluster, "infeasible", lambda pod: is_sized(pod) and "vpaUpdates" in pod["metadata"].get("annotations", {})
    )
    assert count_disruptions(cluster, "infeasible") == (2, 2)
    assert "never evicts" in wait_for_condition_message(cluster, "in-place-infeasible", "ResizePending")
    # Each pod gets at most two requests: for both resources, then for memory alone.
    assert count_disruptions(cluster, "in-place-infeasible") in [(0, resize_count) for resize_count in range(1, 5)]


@pytest.mark.parametrize(("case", "reason"), [("single", "TooFewReplicas"), ("quota", "Quota")])
def test_unsafe_eviction_is_refused_with_status_reason(cluster, case, reason):
    assert wait_for_condition_message(cluster, case, reason)
    assert count_disruptions(cluster, case) == (0, 0)


def test_hpa_target_gets_only_memory_sized(cluster):
    memory = wait_for_target(cluster, "scaled")["memory"]
    wait_for_matching_pods(cluster, "scaled", lambda pod: get_requests(pod) == {"cpu": "100m", "memory": memory})
    assert "HorizontalPodAutoscaler web" in wait_for_condition_message(cluster, "scaled", "Hpa")
    assert count_disruptions(cluster, "scaled") == (2, 0)


def test_sidecar_is_sized_within_limit_range(cluster):
    (pod, _) = wait_for_matching_pods(cluster, "capped", lambda pod: get_requests(pod) != TEMPLATE_REQUESTS)
    containers = pod["spec"]["initContainers"] + pod["spec"]["containers"]
    assert [parse_amount(container["resources"]["limits"]["memory"]) // MIB for container in containers] in (
        [1024] * 2,
        [1023] * 2,
    )
    assert count_disruptions(cluster, "capped") == (2, 0)


def test_external_recommendation_is_applied_and_status_preserved(cluster):
    target = {"cpu": "300m", "memory": "200Mi"}
    recommendation = {"containerName": "app", "target": target, "lowerBound": target, "upperBound": target}
    status = {"recommendation": {"containerRecommendations": [recommendation]}}
    cluster.api.patch(VPA, "web", "external", {"status": status}, subresource="status")
    wait_for_matching_pods(cluster, "external", lambda pod: get_requests(pod) == target)
    assert cluster.api.get(VPA, "web", "external")["status"] == status


def test_oom_killed_pods_get_higher_limit(cluster):
    cluster.kubelet.set_behaviour("oom", required_memory="200Mi")
    wait_for_matching_pods(
        cluster,
        "oom",
        lambda pod: parse_amount(get_resources(pod)["limits"]["memory"]) > 200 * MIB,
    )
    assert count_disruptions(cluster, "oom") == (2, 0)


@requires_in_place_resize
def test_startup_boost_is_applied_at_admission_and_reverted_in_place(cluster):
    cluster.kubelet.set_behaviour("boost", is_ready=False)
    cluster.api.create(build_workload("boost"))
    wait_until(lambda: [get_requests(pod)["cpu"] for pod in cluster.api.list_active_pods("boost")] == ["300m"] * 2)
    cluster.kubelet.set_behaviour("boost", is_ready=True)
    wait_for_matching_pods(cluster, "boost", lambda pod: get_requests(pod) == TEMPLATE_REQUESTS)
    # The audit log records a call only after it has taken effect.
    wait_until(lambda: count_disruptions(cluster, "boost") == (0, 2))


def test_imported_checkpoint_reproduces_upstream_target(cluster):
    assert wait_for_target(cluster, "imported", "diurnal") == {"cpu": "2162m", "memory": "1836551791"}


def test_webhook_validates_and_defaults_vpa(cluster):
    bounds = {"containerName": "*", "minAllowed": {"cpu": "2"}, "maxAllowed": {"cpu": "1"}}
    with pytest.raises(HarnessApiError, match="maxAllowed cpu 1 is below minAllowed 2"):
        cluster.api.create(objects.build_vpa(policies=[bounds]))
    vpa_without_policy = objects.build_vpa()
    del vpa_without_policy["spec"]["updatePolicy"]
    cluster.api.create(vpa_without_policy)
    assert cluster.api.get(VPA, "web", "default")["spec"]["updatePolicy"] == {"updateMode": "Recreate"}


def test_active_upstream_lease_suspends_sizing(cluster, trimtab):
    wait_for_target(cluster, "initial")
    spec = {"holderIdentity": "upstream", "renewTime": format_timestamp(time.time()).replace("Z", ".000000Z")}
    metadata = {"name": "vpa-admission-controller", "namespace": "kube-system"}
    cluster.api.create({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec})
    try:
        wait_until(lambda: "the Vertical Pod Autoscaler still runs" in trimtab.format_logs())
        assert get_requests(admit_replica(cluster, "initial")) == TEMPLATE_REQUESTS
    finally:
        cluster.api.delete("Lease", **metadata)
    wait_until(lambda: is_sized(admit_replica(cluster, "initial")))


def test_evictions_stop_and_shutdown_unregisters_webhook(cluster, trimtab):
    initial_evictions = cluster.audit.list_evictions()
    assert_remains_true(lambda: cluster.audit.list_evictions() == initial_evictions, 2)
    assert len(cluster.api.list("MutatingWebhookConfiguration")) == 1
    trimtab.stop()
    assert cluster.api.list("MutatingWebhookConfiguration") == []
