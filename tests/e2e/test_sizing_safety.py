"""The limit rules and the fallback under a capping policy, on the real control plane, embedded and on Kafka."""

import contextlib

import pytest

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.control_plane import ControlPlane
from tests.harness.product import TrimtabInstance
from tests.harness.staging import add_nodes, wait_for_ready_pods
from tests.harness.waiting import assert_remains_true, wait_until
from tests.support.cli_runner import run_cli_in_process
from tests.support.cluster_operations import count_evictions, get_resources, get_vpa_status, install_crds
from tests.support.kubernetes_features import requires_in_place_resize

VPA = "VerticalPodAutoscaler"
LIMIT_RATIO_POLICIES = [{"containerName": "*", "controlledValues": "RequestsAndLimits"}]
EXTERNAL_RECOMMENDER = {"recommenders": [{"name": "external"}]}
EXTERNAL_TARGET = {"cpu": "100m", "memory": "350Mi"}
EXTERNAL_CASES = ("unspecified", "jvm", "in-place", "guaranteed", "hotfix", "capped-external")
CAPPED_KINDS = {"capped": "Deployment", "capped-stateful": "StatefulSet", "capped-initial": "Deployment"}


def build_cases():
    """Return the objects of each namespace. Trimtab's own algorithm lowers nothing on its first day."""

    def build_case(namespace, vpa_fields, builder=objects.build_deployment, **container_fields):
        workload = builder("web", namespace, replicas=2, containers=[objects.build_container(**container_fields)])
        return namespace, [workload, objects.build_vpa("web", namespace, kind=workload["kind"], **vpa_fields)]

    large_container = {"memory": "2Gi", "limits": {"memory": "4Gi"}}
    small_container = {"memory": "256Mi", "limits": {"memory": "512Mi"}}
    ratio_vpa_fields = EXTERNAL_RECOMMENDER | {"policies": LIMIT_RATIO_POLICIES}
    future_fields = {"initialDelaySeconds": 3600, "futureField": 1}
    return dict(
        [
            build_case("unspecified", EXTERNAL_RECOMMENDER, **large_container),
            build_case(
                "jvm", ratio_vpa_fields, env=[{"name": "JAVA_TOOL_OPTIONS", "value": "-Xmx3g"}], **large_container
            ),
            build_case("in-place", ratio_vpa_fields | {"mode": "InPlaceOrRecreate"}, **large_container),
            build_case("guaranteed", EXTERNAL_RECOMMENDER, cpu="2", memory="4Gi", limits={"cpu": "2", "memory": "4Gi"}),
            build_case("hotfix", EXTERNAL_RECOMMENDER, memory="350Mi"),
            build_case("growing", {}, memory="256Mi", limits={"memory": "1Gi"}),
            build_case("first-day", {"mode": "InPlaceOrRecreate"}, cpu="2", memory="4Gi"),
            build_case("delayed", {"updatePolicy": future_fields}, **small_container),
            build_case("capped", {}, **small_container),
            build_case("capped-stateful", {}, objects.build_stateful_set, **small_container),
            # A third eviction that ends in a refused size would open the circuit breaker.
            build_case("capped-initial", {"mode": "Initial"}, **small_container),
            build_case("capped-external", EXTERNAL_RECOMMENDER | {"mode": "Initial"}, memory="128Mi"),
        ]
    )


@contextlib.contextmanager
def start_cluster(cases, **control_plane_options):
    with ControlPlane(**control_plane_options) as cluster:
        install_crds(cluster)
        add_nodes(cluster, objects.build_node("n1", cpu="64", memory="256Gi"))
        cluster.api.create(*map(objects.build_namespace, cases))
        cluster.api.create(*(manifest for manifests in cases.values() for manifest in manifests))
        cluster.metrics.install()
        for namespace in cases:
            cluster.metrics.set_usage(namespace, cpu="50m", memory="300Mi" if namespace in EXTERNAL_CASES else "600Mi")
            wait_for_ready_pods(cluster, namespace, "web", 2)
        yield cluster


@pytest.fixture(scope="module", params=["embedded", pytest.param("kafka", marks=pytest.mark.extended)])
def installation(request):
    kafka = request.getfixturevalue("kafka") if request.param == "kafka" else None
    with start_cluster(build_cases()) as cluster:
        cluster.api.create(
            *(manifest for name in CAPPED_KINDS for manifest in objects.build_memory_cap_policy(name, "600Mi"))
        )
        cluster.api.create(*objects.build_memory_cap_policy("capped-external", "300Mi"))
        bounds = dict.fromkeys(("target", "lowerBound", "upperBound"), EXTERNAL_TARGET)
        status = {"recommendation": {"containerRecommendations": [{"containerName": "app", **bounds}]}}
        for namespace in EXTERNAL_CASES:
            cluster.api.patch(VPA, "web", namespace, {"status": status}, subresource="status")
        services = ("watcher recommender", "updater reporter console", "evictor", "admission")
        flags = ("--metrics-interval=1s", "--evictions-per-minute=600")
        with TrimtabInstance(cluster, *flags, kafka=kafka, **({"services": services} if kafka else {})) as trimtab:
            yield cluster, trimtab


@pytest.fixture
def cluster(installation):
    return installation[0]


def wait_for_memory(cluster, namespace, request, limit, pod_count=2):
    def get_matching_pods():
        pods = cluster.api.list_active_pods(namespace)
        actual_memory = [
            (resources["requests"]["memory"], resources.get("limits", {}).get("memory"))
            for resources in map(get_resources, pods)
        ]
        assert actual_memory == [(request, limit)] * pod_count
        return all(map(is_ready, pods)) and pods

    return wait_until(get_matching_pods, 60)


def wait_for_condition(cluster, namespace, condition_type, reason=None):
    def get_message():
        conditions = get_vpa_status(cluster, namespace).get("conditions", [])
        matching_conditions = (condition for condition in conditions if condition["type"] == condition_type)
        return next(
            (condition["message"] for condition in matching_conditions if reason in (None, condition.get("reason"))),
            None,
        )

    return wait_until(get_message, 60)


@pytest.mark.parametrize(
    ("namespace", "expected_request", "expected_limit", "expected_evictions"),
    [
        ("unspecified", "350Mi", "4Gi", 2),
        ("jvm", "350Mi", "3840Mi", 2),
        pytest.param("in-place", "350Mi", "4Gi", 0, marks=requires_in_place_resize),
        ("growing", "780Mi", "1Gi", 2),
        ("guaranteed", "4Gi", "4Gi", 0),
        ("first-day", "4Gi", None, 0),
    ],
)
def test_limit_rules(cluster, namespace, expected_request, expected_limit, expected_evictions):
    wait_for_memory(cluster, namespace, expected_request, expected_limit)
    assert count_evictions(cluster, namespace) == expected_evictions


def test_hotfix_applies_to_all_new_pods(cluster):
    cluster.run_kubectl("set", "resources", "deployment/web", "-n", "hotfix", "--requests=memory=4Gi")
    wait_for_memory(cluster, "hotfix", "4Gi", None)
    assert count_evictions(cluster, "hotfix") == 0


def test_conditions_report_initial_delay_and_unknown_field(cluster):
    assert "initialDelaySeconds" in wait_for_condition(cluster, "delayed", "InitialDelayActive")
    assert "spec.updatePolicy.futureField" in wait_for_condition(cluster, "delayed", "UnknownFields")
    wait_for_memory(cluster, "delayed", "256Mi", "512Mi")
    assert count_evictions(cluster, "delayed") == 0


@pytest.mark.parametrize("namespace", CAPPED_KINDS)
def test_capping_policy_triggers_reported_fallback(installation, namespace):
    cluster, trimtab = installation
    if namespace == "capped-initial":
        wait_until(lambda: cluster.api.get(VPA, "web", namespace)["status"].get("recommendation"))
        cluster.run_kubectl("delete", "pods", "--all", "-n", namespace)
    message = wait_for_condition(cluster, namespace, "SizeHeldBack", "SizeRefused")
    assert "memory request 780Mi" in message
    assert ("memory is capped at 600Mi" in message) == (CAPPED_KINDS[namespace] == "Deployment")
    cluster.run_kubectl("scale", f"{CAPPED_KINDS[namespace]}/web", "-n", namespace, "--replicas=4")
    wait_for_memory(cluster, namespace, "256Mi", "512Mi", pod_count=4)
    assert count_evictions(cluster, namespace) == (namespace != "capped-initial")

    def has_warning_event():
        events = cluster.api.list("Event", namespace)
        return any((event["type"], event["reason"]) == ("Warning", "HeldBackSizeRefused") for event in events)

    wait_until(has_warning_event, 60)
    page_path = f"/workloads/{namespace}/{CAPPED_KINDS[namespace]}/web"
    wait_until(lambda: "The cluster refused the new size" in (trimtab.fetch_path(page_path) or ""), 60)


def test_external_status_shows_refusal_until_vpa_changes(cluster):
    cluster.run_kubectl("delete", "pods", "--all", "-n", "capped-external")
    assert "memory request 350Mi" in wait_for_condition(cluster, "capped-external", "SizeHeldBack", "SizeRefused")
    cluster.api.patch(VPA, "web", "capped-external", {"spec": {"updatePolicy": {"updateMode": "Off"}}})
    wait_until(lambda: not cluster.api.get(VPA, "web", "capped-external")["status"]["conditions"], 60)
    assert cluster.api.get(VPA, "web", "capped-external")["status"]["recommendation"]["containerRecommendations"]


def test_eviction_count_is_stable(cluster):
    evictions = cluster.audit.list_evictions()
    assert_remains_true(lambda: cluster.audit.list_evictions() == evictions, 3)
    assert not any(
        cluster.audit.list_resizes(namespace=namespace) for namespace in ("guaranteed", "first-day", "delayed")
    )


def test_missing_resize_subresource_falls_back_to_eviction():
    cases = {
        "old": [
            objects.build_deployment("web", "old", replicas=2),
            objects.build_vpa("web", "old", mode="InPlaceOrRecreate"),
        ]
    }
    with start_cluster(cases, apiserver_flags=["--feature-gates=InPlacePodVerticalScaling=false"]) as cluster:
        with TrimtabInstance(cluster, "--metrics-interval=1s"):
            pods = wait_for_memory(cluster, "old", "780Mi", None)
        assert all("vpaUpdates" in pod["metadata"]["annotations"] for pod in pods)
        assert cluster.audit.list_calls(resource="pods/resize") == []

        exit_code, stdout, stderr = run_cli_in_process(
            "restore", "-n", "old", "--evict", f"--kubeconfig={cluster.kubeconfig}"
        )
        assert exit_code == 0, stdout + stderr
        wait_for_memory(cluster, "old", "128Mi", None)
