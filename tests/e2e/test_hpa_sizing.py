"""CPU requests under the real HPA controller."""

import pytest

from tests.harness import objects
from tests.harness.control_plane import ControlPlane
from tests.harness.pod_status import get_workload_name
from tests.harness.product import TrimtabInstance
from tests.harness.staging import add_nodes, wait_for_ready_pods
from tests.harness.waiting import assert_remains_true, wait_until
from tests.support.cluster_operations import count_evictions, get_requests, install_crds
from tests.support.kubernetes_features import requires_in_place_resize
from trimtab.units import HOUR_S, parse_millicores

MIN_REPLICAS, MAX_REPLICAS = 2, 10


@pytest.fixture
def cluster():
    with ControlPlane(runs_hpa=True) as control_plane:
        yield control_plane


@requires_in_place_resize
@pytest.mark.parametrize("uses_kafka", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_idle_workload_shrinks_and_scales_out_on_tripled_load(cluster, request, uses_kafka):
    kafka = request.getfixturevalue("kafka") if uses_kafka else None
    options = {"kafka": kafka, "services": ("watcher", "recommender", "updater evictor", "admission")} if kafka else {}
    total_millicores, replica_counts = [200], []

    def get_pod_usage(_):
        pod_count = sum(get_workload_name(pod) == "web" for pod in cluster.kubelet.list_running_pods())
        return f"{total_millicores[0] // max(pod_count, 1)}m"

    def get_replicas():
        replica_counts.append(cluster.api.get("Deployment", "web", "shop")["spec"]["replicas"])
        return replica_counts[-1]

    def list_cpu_requests():
        get_replicas()
        return [parse_millicores(get_requests(pod)["cpu"]) for pod in cluster.api.list("Pod", "shop")]

    add_nodes(cluster, objects.build_node("n1", cpu="64", memory="64Gi"))
    install_crds(cluster)
    vpa = objects.build_vpa("web", "shop", mode="InPlace")
    vpa["metadata"]["annotations"] = {"trimtab.io/hpa-aware": "true"}
    workload = objects.build_deployment("web", "shop", replicas=MIN_REPLICAS, cpu="2")
    cluster.api.create(objects.build_namespace("shop"), workload, vpa)
    cluster.metrics.install()
    cluster.metrics.set_usage("shop", cpu=get_pod_usage, memory="100Mi")
    wait_for_ready_pods(cluster, "shop", "web", MIN_REPLICAS)
    cluster.api.create(objects.build_hpa("web", "shop", minReplicas=MIN_REPLICAS, maxReplicas=MAX_REPLICAS))
    hpa_spec = cluster.api.get("HorizontalPodAutoscaler", "web", "shop")["spec"]
    cluster.metrics.backdate_samples(36 * HOUR_S, step_s=2 * HOUR_S)

    with TrimtabInstance(cluster, "--metrics-interval=200ms", "--canary-duration=1s", **options) as trimtab:
        wait_until(lambda: max(list_cpu_requests()) < 200, 60)
        if kafka:
            trimtab.processes["recommender"].restart()
        assert_remains_true(lambda: get_replicas() == MIN_REPLICAS, 2)
        total_millicores[0] *= 3
        wait_until(lambda: get_replicas() > 2 * MIN_REPLICAS)
        wait_for_ready_pods(cluster, "shop", "web", get_replicas())
        assert_remains_true(lambda: max(list_cpu_requests()) < 250, 2)

    assert max(replica_counts) <= 3 * MIN_REPLICAS < MAX_REPLICAS
    assert count_evictions(cluster, "shop") == 0
    assert cluster.api.get("HorizontalPodAutoscaler", "web", "shop")["spec"] == hpa_spec
