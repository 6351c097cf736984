"""Cases in which Trimtab must not evict, or must stop evicting after a failed prediction."""

import contextlib
import time

import pytest

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.staging import add_nodes, create_bound_workload, wait_for_ready_pods
from tests.harness.waiting import assert_remains_true, wait_until
from tests.support.cluster_operations import count_evictions, install_crds
from tests.support.kubernetes_features import requires_in_place_resize
from trimtab.api.objects import WorkloadId
from trimtab.api.records import Action
from trimtab.kube.client import open_kube_client
from trimtab.kube.responses import ApiStatusError
from trimtab_evictor.cluster_client import KubeCluster

SKEWED_NODE_NAMES = ("a1", "a1", "a2", "b1", "b1", "b2")


@pytest.fixture(scope="module")
def cluster(module_cluster):
    install_crds(module_cluster)
    module_cluster.metrics.install()
    add_nodes(module_cluster)
    return module_cluster


@pytest.fixture
def namespace(cluster, request):
    name = f"test-{request.node.location[1]}"
    cluster.api.create(objects.build_namespace(name))
    yield name
    for deployment in cluster.api.list("Deployment", name):
        cluster.api.delete("Deployment", deployment["metadata"]["name"], name)
    wait_until(lambda: not cluster.api.list_active_pods(name))


@contextlib.contextmanager
def run_instance(cluster, *flags, **options):
    """Yield a running Trimtab, then stop it gracefully so that it releases its leases and unregisters its webhook."""
    with TrimtabInstance(cluster, "--settle=1s", "--metrics-interval=500ms", *flags, **options) as trimtab:
        yield trimtab
        trimtab.stop()


def create_spread_workload(cluster, namespace, node_names=SKEWED_NODE_NAMES, name="web", is_hard=True, **options):
    constraints = [objects.build_spread_constraint(name, is_hard=is_hard)]
    create_bound_workload(
        cluster,
        objects.build_deployment(name, namespace, replicas=len(node_names), constraints=constraints, **options),
        node_names,
    )


def count_ready_pods_by_zone(cluster, namespace):
    nodes = [pod["spec"].get("nodeName", "?") for pod in cluster.api.list_active_pods(namespace) if is_ready(pod)]
    return [sum(node[0] == zone for node in nodes) for zone in "abc"]


def list_pending_pods(cluster, namespace):
    return [pod for pod in cluster.api.list_active_pods(namespace) if "nodeName" not in pod["spec"]]


def list_event_messages(cluster, namespace, reason):
    return [event["message"] for event in cluster.api.list("Event", namespace) if event["reason"] == reason]


def explain_workload(trimtab, namespace, name="web"):
    return " ".join(run_trimtab("explain", f"{namespace}/{name}", f"--server={trimtab.url}").stdout.split())


def test_default_configuration_recommends_without_evicting(cluster, namespace):
    create_spread_workload(cluster, namespace)
    cluster.metrics.set_usage(namespace, cpu="900m", memory="900Mi")
    with run_instance(cluster) as trimtab:
        wait_until(
            lambda: "3/3/0" in (output := explain_workload(trimtab, namespace)) and "recommendation for app" in output
        )
        assert_remains_true(lambda: not cluster.audit.list_calls(resource="pods/eviction", namespace=namespace), 3)


def test_dry_run_reports_decisions_without_writes(cluster, namespace):
    create_spread_workload(cluster, namespace)
    create_spread_workload(cluster, namespace, name="guarded")
    cluster.api.create(objects.build_pdb("guarded", namespace, minAvailable=6), objects.build_vpa("web", namespace))
    cluster.api.create(objects.build_vpa("guarded", namespace))
    cluster.metrics.set_usage(namespace, cpu="200m", memory="400Mi")
    start_s = time.time()
    with run_instance(cluster, "--rebalance", "--dry-run") as trimtab:
        wait_until(lambda: "dry run" in explain_workload(trimtab, namespace).lower())
        wait_until(lambda: "PDB guarded allows no disruption" in explain_workload(trimtab, namespace, "guarded"))
    assert [call for call in cluster.audit.list_writes(user="trimtab") if call.time_s > start_s] == []


def test_replacement_in_original_zone_pauses_workload(cluster, namespace):
    create_spread_workload(cluster, namespace, is_hard=False)
    with cluster.suspend_scheduler(), run_instance(cluster, "--rebalance"):
        (pending_pod,) = wait_until(lambda: list_pending_pods(cluster, namespace))
        cluster.api.bind_pod(pending_pod["metadata"]["name"], namespace, "a1")
        assert "not in zone-c" in wait_until(lambda: list_event_messages(cluster, namespace, "Paused"))[0]
        assert_remains_true(lambda: count_evictions(cluster, namespace) == 1, 4)


def test_bypassed_webhook_causes_only_one_eviction(cluster, namespace):
    create_spread_workload(cluster, namespace, ("a1", "b1", "c1"))
    cluster.metrics.set_usage(namespace, cpu="200m", memory="400Mi")
    # The API server calls no webhook for this namespace, though admission is live and confirms each size.
    with run_instance(cluster):
        (configuration,) = cluster.api.list("MutatingWebhookConfiguration")
        for webhook in configuration["webhooks"]:
            webhook["matchConditions"] = [{"name": "skip-pods", "expression": "request.resource.resource != 'pods'"}]
        cluster.api.replace(configuration)
        time.sleep(1)
        cluster.api.create(objects.build_vpa("web", namespace))
        assert "webhook" in wait_until(lambda: list_event_messages(cluster, namespace, "Paused"))[0]
        assert_remains_true(lambda: count_evictions(cluster, namespace) == 1, 4)


def test_missing_webhook_blocks_eviction_and_emits_event(cluster, namespace):
    create_spread_workload(cluster, namespace, ("a1", "b1", "c1"))
    cluster.metrics.set_usage(namespace, cpu="200m", memory="400Mi")
    cluster.api.create(objects.build_vpa("web", namespace))
    with run_instance(cluster, webhook=False):
        assert "admission" in wait_until(lambda: list_event_messages(cluster, namespace, "HeldBackNoAdmission"))[0]
    assert cluster.audit.list_evictions(namespace=namespace) == []


def test_exhausted_pdb_allows_only_crash_looping_pod_eviction(cluster, namespace):
    create_spread_workload(cluster, namespace, ("a1", "b1", "c1"), limits={"memory": "128Mi"})
    cluster.api.create(objects.build_pdb("web", namespace, minAvailable=2), objects.build_vpa("web", namespace))
    victim = cluster.api.list_active_pods(namespace)[0]["metadata"]["name"]
    cluster.kubelet.set_behaviour(namespace, victim, required_memory="200Mi")
    wait_until(lambda: sum(count_ready_pods_by_zone(cluster, namespace)) == 2)
    with run_instance(cluster):
        wait_until(lambda: cluster.audit.list_evictions(namespace=namespace))
        wait_for_ready_pods(cluster, namespace, "web", 3)
        assert_remains_true(
            lambda: [call.name for call in cluster.audit.list_evictions(namespace=namespace)] == [victim], 4
        )


@requires_in_place_resize
def test_deferred_oom_fix_in_full_pool_evicts_one_pod(cluster, namespace):
    def add_pool_node(name):
        taints = [{"key": "pool", "effect": "NoSchedule"}]
        add_nodes(cluster, objects.build_node(name, None, memory="1Gi", labels={"pool": "small"}, taints=taints))

    pool_placement = {"nodeSelector": {"pool": "small"}, "tolerations": [{"key": "pool", "operator": "Exists"}]}
    add_pool_node("pool-1")
    # An older kubelet cannot resize a container that is backing off, so no resize would be requested.
    node_status = {"status": {"nodeInfo": {"kubeletVersion": "v1.37.0"}}}
    cluster.api.patch("Node", "pool-1", None, node_status, subresource="status")
    cluster.api.create(objects.build_deployment("load", namespace, memory="750Mi", **pool_placement))
    cluster.api.create(
        objects.build_deployment("web", namespace, replicas=2, limits={"memory": "128Mi"}, **pool_placement)
    )
    wait_for_ready_pods(cluster, namespace, "load", 1)
    for pod in wait_for_ready_pods(cluster, namespace, "web", 2):
        cluster.kubelet.set_behaviour(namespace, pod["metadata"]["name"], required_memory="200Mi")
    cluster.api.create(objects.build_vpa("web", namespace, mode="InPlaceOrRecreate"))
    with run_instance(cluster):
        wait_until(lambda: list_pending_pods(cluster, namespace))
        assert cluster.audit.list_calls(resource="pods/resize", namespace=namespace)
        assert_remains_true(
            lambda: count_evictions(cluster, namespace) == len(list_pending_pods(cluster, namespace)) == 1, 3
        )
        add_pool_node("pool-2")
        wait_for_ready_pods(cluster, namespace, "web", 2)
    assert list_event_messages(cluster, namespace, "Paused") == []


def test_deletion_costs_balance_scale_in_without_eviction(cluster, namespace):
    create_spread_workload(cluster, namespace, ["a1", "a2", "b1", "b2"] * 2 + ["c1"] * 4)
    with run_instance(cluster, "--rebalance", "--deletion-cost"):
        wait_until(
            lambda: sum("annotations" in pod["metadata"] for pod in cluster.api.list_active_pods(namespace)) >= 9
        )
        cluster.api.patch("Deployment", "web", namespace, {"spec": {"replicas": 6}})
        wait_for_ready_pods(cluster, namespace, "web", 6)
    assert count_ready_pods_by_zone(cluster, namespace) == [2, 2, 2]
    assert cluster.audit.list_evictions(namespace=namespace) == []


async def test_eviction_times_out_if_caller_stalls_after_last_check(cluster, namespace, monkeypatch):
    create_spread_workload(cluster, namespace, ("a1",))

    def stall_and_confirm():
        # Stall for ten round trips and ten times the server timeout, so that even a busy server has the headers.
        for _ in range(10):
            cluster.api.list_active_pods(namespace)
            time.sleep(0.1)
        return True

    async with open_kube_client(cluster.kubeconfig) as kube:
        cluster_client = KubeCluster(kube)
        pod = await cluster_client.get_pod(namespace, cluster.api.list_active_pods(namespace)[0]["metadata"]["name"])
        eviction = Action(
            "one", "intent", "evict", WorkloadId(namespace, "Deployment", "web"), pod.name, pod.uid, (), ""
        )
        assert (await cluster_client.execute_action(eviction, pod, None, lambda: False)).code == "too-slow"
        with monkeypatch.context() as patch, pytest.raises(ApiStatusError) as error_info:
            patch.setattr("trimtab_evictor.cluster_client._SERVER_TIMEOUT", "100ms")
            await cluster_client.execute_action(eviction, pod, None, stall_and_confirm)
        assert error_info.value.status == 504
        assert (await cluster_client.get_pod(namespace, pod.name)).is_active
        assert await cluster_client.execute_action(eviction, pod, None, lambda: True) is None
