"""A namespace label alone sizes a mixed namespace, on a real control plane that has no VPA CRD."""

import contextlib

import pytest

from tests.harness import objects
from tests.harness.api import HarnessApiError, is_ready
from tests.harness.control_plane import ControlPlane
from tests.harness.kafka import KafkaBroker
from tests.harness.pod_status import get_workload_name
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.programs import KUBERNETES_VERSION
from tests.harness.staging import add_nodes
from tests.harness.waiting import wait_until
from tests.support.cluster_operations import get_requests
from tests.support.kubernetes_features import requires_in_place_resize
from tests.support.sidecar_injector import INJECT_LABELS, run_sidecar_injector
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.units import HOUR_S, parse_millicores

pytestmark = requires_in_place_resize

CANARY_DURATION_S = 3
HAS_POD_LEVEL_RESOURCES = KUBERNETES_VERSION >= (1, 34)
SIZE = {"cpu": "1", "memory": "1Gi"}
MODES = {"shop": "InPlaceOrRecreate", "fragile": "InPlace", "shared": "InPlaceOrRecreate", "typo": "inplace"}
POD_COUNT = 17


def build_workloads():
    shared_containers = [objects.build_container(), objects.build_container("log", cpu=None, memory=None)]
    shared_resources = {"requests": SIZE, "limits": {"memory": "2Gi"}}
    return [
        objects.build_deployment("web", "shop", replicas=3, **SIZE),
        objects.build_hpa("web", "shop", minReplicas=3, maxReplicas=20),
        objects.build_deployment("single", "shop", **SIZE),
        objects.build_stateful_set("db", "shop", replicas=2, **SIZE),
        objects.build_daemon_set("agent", "shop", **SIZE),
        objects.build_deployment("meshed", "shop", replicas=2, labels={"app": "meshed"} | INJECT_LABELS, **SIZE),
        objects.build_cron_job("report", "shop", schedule="0 0 29 2 *", **SIZE),
        objects.build_deployment("web", "fragile", replicas=3, **SIZE),
        objects.build_deployment("web", "shared", replicas=2, containers=shared_containers, resources=shared_resources),
        objects.build_deployment("web", "typo", **SIZE),
    ]


def start_cron_job_run(cluster, name):
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "report", "controller": True}
    job = objects.build_job(name, "shop", **SIZE)
    uid = cluster.api.get("CronJob", "report", "shop")["metadata"]["uid"]
    job["metadata"]["ownerReferences"] = [owner | {"uid": uid}]
    cluster.api.create(job)


@pytest.fixture(scope="module", params=["embedded", pytest.param("kafka", marks=pytest.mark.extended)])
def trimtab(request):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(ControlPlane(runs_hpa=True))
        kafka = stack.enter_context(KafkaBroker()) if request.param == "kafka" else None
        stack.enter_context(run_sidecar_injector(cluster))
        add_nodes(cluster, objects.build_node("small", cpu="8"), objects.build_node("large", cpu="96", memory="384Gi"))
        cluster.metrics.install()
        cluster.kubelet.set_behaviour("fragile", required_memory="900Mi")
        for name, mode in MODES.items():
            cluster.api.create(objects.build_namespace(name, labels={UPDATE_MODE_LABEL: mode}))
            cluster.metrics.set_usage(name, cpu="100m", memory="100Mi")
        cluster.api.create(*build_workloads())
        start_cron_job_run(cluster, "report-1")
        wait_until(lambda: sum(map(is_ready, cluster.api.list_active_pods())) == POD_COUNT)
        (large_agent,) = (pod for pod in list_pods(cluster, "agent") if pod["spec"]["nodeName"] == "large")
        cluster.metrics.set_usage("shop", large_agent["metadata"]["name"], cpu="1500m", memory="100Mi")
        cluster.metrics.backdate_samples(36 * HOUR_S, step_s=2 * HOUR_S)
        flags = "--metrics-interval=200ms", f"--canary-duration={CANARY_DURATION_S}s", "--settle=0s"
        instance = stack.enter_context(TrimtabInstance(cluster, *flags, kafka=kafka))
        instance.cluster = cluster
        yield instance


@pytest.fixture
def cluster(trimtab):
    return trimtab.cluster


def list_pods(cluster, name, namespace="shop"):
    return [pod for pod in cluster.api.list_active_pods(namespace) if get_workload_name(pod) == name]


def list_cpu_requests(pods):
    containers = (container for pod in pods for container in pod["spec"]["containers"])
    return [parse_millicores(container["resources"]["requests"]["cpu"]) for container in containers]


def wait_for_event_message(cluster, namespace, reason):
    def find_message():
        events = cluster.api.list("Event", namespace)
        return next((event["message"] for event in events if event["reason"] == reason), None)

    return wait_until(find_message, description=f"{namespace} has an Event with reason {reason}")


def test_label_sizes_every_cpu_request_of_a_mixed_namespace(cluster):
    # The templates and the injector request 1 CPU and 500m. Usage is 100m, except for the agent on the large node.
    def check_requests():
        requests = sorted(list_cpu_requests(cluster.api.list_active_pods("shop")))
        assert len(requests) == 13 and requests[-2] < 400 and requests[-1] >= 1500, requests
        return True

    wait_until(check_requests)
    assert cluster.audit.list_evictions(namespace="shop") == []
    assert {call.resource for call in cluster.audit.list_writes(user="trimtab", namespace="shop")} <= {
        "events",
        "pods/resize",
    }


def test_siblings_wait_for_the_canary(cluster):
    wait_until(lambda: max(list_cpu_requests(list_pods(cluster, "db"))) < 400)
    resizes = [call for call in cluster.audit.list_resizes(namespace="shop") if call.name.startswith("db-")]
    first_sibling_resize = next(call for call in resizes if call.name != resizes[0].name)
    assert first_sibling_resize.time_s - resizes[0].time_s >= CANARY_DURATION_S


def test_new_pods_are_admitted_with_the_proven_size(cluster):
    old_pods = [*list_pods(cluster, "agent"), *list_pods(cluster, "meshed")]
    expected_requests = sorted(list_cpu_requests(old_pods))
    for pod in old_pods:
        cluster.api.delete("Pod", pod["metadata"]["name"], "shop")
    start_cron_job_run(cluster, "report-2")

    def list_new_pods():
        pods = cluster.api.list_active_pods("shop")
        new_pods = [pod for pod in pods if "trimtab.io/original-sizes" in pod["metadata"].get("annotations", {})]
        return len(new_pods) == len(old_pods) + 1 and new_pods

    requests = sorted(list_cpu_requests(wait_until(list_new_pods)))
    assert requests[-1] == pytest.approx(expected_requests[-1], rel=0.2) and requests[-2] < 400


def test_oom_killed_canary_is_restored_and_spares_its_siblings(cluster):
    assert "was OOM-killed" in wait_for_event_message(cluster, "fragile", "HeldBackCanaryFailed")
    wait_until(
        lambda: all(is_ready(pod) and get_requests(pod)["cpu"] == "1" for pod in list_pods(cluster, "web", "fragile"))
    )
    lowering_calls = [
        call for call in cluster.audit.list_resizes(namespace="fragile") if 'm"' in str(call.body).replace("'", '"')
    ]
    assert len({call.name for call in lowering_calls}) == 1


@pytest.mark.skipif(not HAS_POD_LEVEL_RESOURCES, reason="pod-level resources are off by default")
def test_pod_level_resources_are_sized_by_eviction(cluster):
    def list_sized_pods():
        pods = [pod for pod in list_pods(cluster, "web", "shared") if pod["spec"]["resources"]["requests"] != SIZE]
        return len(pods) == 2 and pods

    pod = wait_until(list_sized_pods)[0]
    assert 200 <= parse_millicores(pod["spec"]["resources"]["requests"]["cpu"]) < 500
    assert pod["spec"]["resources"]["limits"] == {"memory": "2Gi"}
    assert len(cluster.audit.list_evictions(namespace="shared")) == 2
    assert cluster.audit.list_writes(namespace="shared", resource="pods/resize") == []
    patch = {"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "50m"}}}]}}
    with pytest.raises(HarnessApiError, match="pod-level resources"):
        cluster.api.patch("Pod", pod["metadata"]["name"], "shared", patch, subresource="resize", strategic=True)


def test_invalid_label_sizes_nothing_and_is_explained(cluster, trimtab):
    assert "not 'inplace'" in wait_for_event_message(cluster, "typo", "HeldBackInvalidPolicy")
    assert "'inplace'" in run_trimtab("explain", "typo/web", f"--server={trimtab.url}").stdout
    assert list_cpu_requests(cluster.api.list_active_pods("typo")) == [1000]


@pytest.mark.extended
def test_restore_returns_labelled_workload_to_its_template(cluster):
    wait_until(lambda: max(list_cpu_requests(list_pods(cluster, "db"))) < 400)
    result = run_trimtab("restore", "shop/db", f"--kubeconfig={cluster.kubeconfig}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [get_requests(pod) for pod in list_pods(cluster, "db")] == [SIZE] * 2
