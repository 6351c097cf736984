"""Surges on the real control plane. One Trimtab serves all scenarios, each in its own namespace and node pool."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.control_plane import ControlPlane
from tests.harness.node_autoscaler import FakeNodeAutoscaler
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.staging import create_bound_workload, wait_for_ready_pods
from tests.harness.waiting import wait_until
from tests.support.cluster_operations import count_evictions, get_requests, install_crds
from tests.support.readiness_monitor import ReadinessMonitor
from trimtab.units import parse_millicores

FLAGS = ("--settle=1s", "--metrics-interval=500ms", "--evictions-per-minute=200", "--rebalance")
SKEWED_NODES = "a1 a1 a1 b1 b1 b1"


def create_pool(cluster, name, node_names, pod_nodes, *, cpu="4", **options):
    """Create the namespace `name`, its nodes, and a Deployment `web` that may use only those."""
    cluster.api.create(objects.build_namespace(name))
    cluster.api.create(
        *(
            objects.build_node(f"{name}-{node}", f"zone-{node[0]}", cpu=cpu, labels={"pool": name})
            for node in node_names.split()
        )
    )
    options = {"replicas": len(pod_nodes.split()), "nodeSelector": {"pool": name}, **options}
    deployment = objects.build_deployment("web", name, **options)
    create_bound_workload(cluster, deployment, [f"{name}-{node}" for node in pod_nodes.split()])
    cluster.kubelet.set_behaviour(name, ready_delay_s=0.5, stop_delay_s=0.3)


def recommend_cpu(cluster, namespace, cpu):
    """Create a VPA object whose recommendation is exactly `cpu`."""
    policy = {
        "containerName": "*",
        "controlledResources": ["cpu"],
        "minAllowed": {"cpu": cpu},
        "maxAllowed": {"cpu": cpu},
    }
    cluster.metrics.set_usage(namespace, cpu=cpu, memory="100Mi")
    cluster.api.create(objects.build_vpa("web", namespace, policies=[policy]))


def occupy_node(cluster, node_name, cpu):
    cluster.api.create(objects.build_pod(f"filler-{node_name}", cpu=cpu, nodeName=node_name))


def list_pod_uids(cluster, namespace, **annotations):
    metadata = (pod["metadata"] for pod in cluster.api.list_active_pods(namespace))
    return {item["uid"] for item in metadata if annotations.items() <= item.get("annotations", {}).items()}


def list_released_pods(cluster, namespace):
    return [pod for pod in cluster.api.list_active_pods(namespace) if "ownerReferences" not in pod["metadata"]]


def count_pods_by_zone(cluster, namespace):
    zones = {node["metadata"]["name"]: node["metadata"]["labels"][objects.ZONE] for node in cluster.api.list("Node")}
    pod_zones = [
        zones.get(pod["spec"].get("nodeName")) for pod in cluster.api.list_active_pods(namespace) if is_ready(pod)
    ]
    return [pod_zones.count(f"zone-{zone}") for zone in "abc"]


def wait_for_log(trimtab, *fragments):
    def has_line():
        lines = (line for process in trimtab.processes.values() for line in process.log.splitlines())
        return any(all(fragment in line for fragment in fragments) for line in lines)

    wait_until(has_line, 60, description=f"a log line with {fragments}")


def assert_pods_survive(cluster, namespace, original_uids):
    """Wait until exactly the original pods remain, and check that they are owned, Ready and were never evicted."""
    wait_until(
        lambda: list_pod_uids(cluster, namespace) == original_uids and not list_released_pods(cluster, namespace), 60
    )
    for pod in cluster.api.list_active_pods(namespace):
        assert is_ready(pod) and pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"
        assert "trimtab.io/released" not in pod["metadata"].get("annotations", {})
    assert count_evictions(cluster, namespace) == 0


def create_scenarios(cluster):
    hard, soft = objects.build_spread_constraint(), objects.build_spread_constraint(is_hard=False)
    create_pool(cluster, "single", "a1", "a1", spec={"minReadySeconds": 1})
    cluster.api.create(objects.build_pdb("web", "single", minAvailable=1))
    recommend_cpu(cluster, "single", "500m")

    create_pool(cluster, "skewed", "a1 b1 c1", SKEWED_NODES, constraints=[hard])
    cluster.api.create(objects.build_pdb("web", "skewed", minAvailable="100%"))
    per_revision = soft | {"matchLabelKeys": ["pod-template-hash"]}
    create_pool(cluster, "steered", "a1 b1 c1", SKEWED_NODES, constraints=[per_revision])

    for name in ("no-capacity", "larger"):
        create_pool(cluster, name, "a1", "a1")
        occupy_node(cluster, f"{name}-a1", "3")
        recommend_cpu(cluster, name, "2")

    create_pool(cluster, "oversized", "a1", "a1", cpu="1")
    recommend_cpu(cluster, "oversized", "2")

    create_pool(cluster, "never-ready", "a1", "a1")
    (original,) = cluster.api.list_active_pods("never-ready")
    cluster.kubelet.set_behaviour("never-ready", original["metadata"]["name"], is_ready=True)
    cluster.kubelet.set_behaviour("never-ready", is_ready=False)
    recommend_cpu(cluster, "never-ready", "500m")

    for name in ("lost-zone", "stock-out", "full-zone"):
        create_pool(cluster, name, "a1 b1 c1", "a1 a1 b1 b1", constraints=[hard])
        occupy_node(cluster, f"{name}-c1", "4")
        if name != "full-zone":
            cluster.api.patch("Node", f"{name}-c1", None, {"spec": {"unschedulable": True}})


@pytest.fixture(scope="module")
def run():
    with ControlPlane() as cluster, contextlib.ExitStack() as stack:
        install_crds(cluster)
        cluster.metrics.install()
        with cluster.suspend_scheduler():
            create_scenarios(cluster)
        autoscalers = {
            name: stack.enter_context(FakeNodeAutoscaler(cluster, namespace=name, labels={"pool": name}))
            for name in ("larger", "oversized", "lost-zone", "stock-out", "full-zone")
        }
        autoscalers["stock-out"].set_stock_out()
        namespaces = ("no-capacity", "never-ready", "stock-out")
        original_uids = {name: list_pod_uids(cluster, name) for name in namespaces}
        monitor = stack.enter_context(ReadinessMonitor(cluster.api))
        trimtab = stack.enter_context(TrimtabInstance(cluster, *FLAGS, "--request-nodes", "--surge-timeout=8s"))
        for name in ("lost-zone", "stock-out"):
            cluster.api.delete("Node", f"{name}-c1")
        yield SimpleNamespace(
            cluster=cluster, trimtab=trimtab, monitor=monitor, autoscalers=autoscalers, original_uids=original_uids
        )


@pytest.mark.parametrize(
    ("namespace", "cpu_millicores", "node_count"), [("single", 500, 0), ("larger", 2000, 1), ("oversized", 2000, 1)]
)
def test_single_replica_is_resized_without_unavailability(run, namespace, cpu_millicores, node_count):
    wait_until(lambda: count_evictions(run.cluster, namespace), 60)
    (pod,) = wait_for_ready_pods(run.cluster, namespace, "web", 1)
    assert parse_millicores(get_requests(pod)["cpu"]) == cpu_millicores
    assert pod["spec"]["nodeName"].count("auto-") == node_count
    assert run.monitor.get_max_unavailable(namespace) == 0
    assert count_evictions(run.cluster, namespace) == 1
    assert run.cluster.api.get("Deployment", "web", namespace)["metadata"]["generation"] == 1


@pytest.mark.parametrize("namespace", ["skewed", "steered"])
def test_skewed_workload_is_rebalanced_without_unavailability(run, namespace):
    wait_until(lambda: count_pods_by_zone(run.cluster, namespace) == [2, 2, 2], 60)
    assert run.monitor.get_max_unavailable(namespace) == 0
    assert count_evictions(run.cluster, namespace) == 2
    assert not list_released_pods(run.cluster, namespace)


@pytest.mark.parametrize("namespace", ["lost-zone", "full-zone"])
def test_zone_without_capacity_gets_node_and_pod(run, namespace):
    wait_until(lambda: sorted(counts := count_pods_by_zone(run.cluster, namespace)) == [1, 1, 2] and counts[2] == 1, 60)
    assert len(run.autoscalers[namespace].created_nodes) == 1
    assert run.monitor.get_max_unavailable(namespace) == 0
    assert count_evictions(run.cluster, namespace) == 1


@pytest.mark.parametrize(
    ("namespace", "cause"),
    [("no-capacity", "stayed Pending"), ("never-ready", "was not available"), ("stock-out", "stayed Pending")],
)
def test_original_survives_rollback(run, namespace, cause):
    wait_for_log(run.trimtab, "evict missed", f"{namespace}/", cause)
    assert_pods_survive(run.cluster, namespace, run.original_uids[namespace])
    assert run.monitor.get_max_unavailable(namespace) == 0
    wait_for_log(run.trimtab, "evict refused", f"{namespace}/", "paused for another")


@pytest.fixture(scope="module")
def cluster(module_cluster):
    install_crds(module_cluster)
    module_cluster.metrics.install()
    return module_cluster


@pytest.mark.extended
class TestInterruptions:
    """Each test interrupts a resize whose replacement is Ready, but not yet for its `minReadySeconds`."""

    @contextlib.contextmanager
    def start_surge(self, cluster, namespace):
        # The ReplicaSet would rather delete one of the two pods on a1 than a replacement that is alone on b1.
        create_pool(cluster, namespace, "a1 b1", "a1 a1", spec={"minReadySeconds": 300})
        recommend_cpu(cluster, namespace, "500m")
        original_uids = list_pod_uids(cluster, namespace)
        with TrimtabInstance(cluster, *FLAGS, "--surge") as trimtab:
            wait_for_ready_pods(cluster, namespace, "web", 3)
            yield trimtab, original_uids
            trimtab.stop()
        cluster.api.delete("VerticalPodAutoscaler", "web", namespace)

    def test_pause_deletes_ready_replacement(self, cluster):
        with self.start_surge(cluster, "paused") as (_, original_uids):
            cluster.api.patch(
                "Deployment", "web", "paused", {"metadata": {"annotations": {"trimtab.io/paused": "true"}}}
            )
            assert_pods_survive(cluster, "paused", original_uids)

    def test_shutdown_rolls_back(self, cluster):
        with self.start_surge(cluster, "stopped") as (trimtab, original_uids):
            trimtab.stop()
            assert_pods_survive(cluster, "stopped", original_uids)

    def test_rollout_returns_pod_to_old_replica_set(self, cluster):
        with self.start_surge(cluster, "rollout") as (trimtab, original_uids):
            patch = {"spec": {"template": {"metadata": {"annotations": {"revision": "2"}}}}}
            cluster.api.patch("Deployment", "web", "rollout", patch)
            wait_for_log(trimtab, "evict abandoned", "rollout/", "being rolled out")
            # The rollout's first new pod stays unavailable for minReadySeconds.
            (new_uid,) = wait_until(lambda: list_pod_uids(cluster, "rollout", revision="2"))
            wait_until(lambda: all(map(is_ready, cluster.api.list_active_pods("rollout"))))
            assert_pods_survive(cluster, "rollout", original_uids | {new_uid})

    def test_scale_down_then_pause_keeps_an_original_pod(self, cluster):
        with self.start_surge(cluster, "scaled-down") as (_, original_uids):
            patch = {"metadata": {"annotations": {"trimtab.io/paused": "true"}}, "spec": {"replicas": 1}}
            cluster.api.patch("Deployment", "web", "scaled-down", patch)
            wait_until(lambda: not list_released_pods(cluster, "scaled-down"), 60)
            (pod,) = wait_for_ready_pods(cluster, "scaled-down", "web", 1)
            assert pod["metadata"]["uid"] in original_uids

    def test_scale_to_zero_deletes_released_pod(self, cluster):
        with self.start_surge(cluster, "zero"):
            cluster.api.patch("Deployment", "web", "zero", {"spec": {"replicas": 0}})
            wait_until(lambda: not cluster.api.list_active_pods("zero"), 60)
            assert count_evictions(cluster, "zero") == 0

    def test_pod_of_deleted_deployment_is_removed_despite_pdb(self, cluster):
        with self.start_surge(cluster, "deleted"):
            cluster.api.create(objects.build_pdb("web", "deleted", minAvailable=2))
            cluster.api.delete("Deployment", "web", "deleted")
            wait_until(lambda: not cluster.api.list_active_pods("deleted"), 60)

    def test_successor_without_store_or_flag_rolls_back(self, cluster):
        with self.start_surge(cluster, "killed") as (trimtab, original_uids):
            trimtab.kill()
            assert len(list_released_pods(cluster, "killed")) == 1
            with TrimtabInstance(cluster, webhook=False):
                assert_pods_survive(cluster, "killed", original_uids)


@pytest.mark.extended
def test_surge_on_kafka_is_reproduced_by_replay(cluster, kafka, tmp_path):
    create_pool(cluster, "replayed", "a1 b1 c1", SKEWED_NODES, constraints=[objects.build_spread_constraint()])
    recording, services = tmp_path / "run.jsonl", ("watcher", "topology updater", "admission")
    with (
        ReadinessMonitor(cluster.api) as monitor,
        TrimtabInstance(cluster, *FLAGS, "--surge", kafka=kafka, services=services) as trimtab,
    ):
        trimtab.add_service("evictor", "evictor", f"--record={recording}").start()
        wait_until(lambda: count_pods_by_zone(cluster, "replayed") == [2, 2, 2], 60)
        wait_for_ready_pods(cluster, "replayed", "web", 6)
        trimtab.stop()
    assert monitor.get_max_unavailable("replayed") == 0
    evicted_names = [call.name for call in cluster.audit.list_evictions(namespace="replayed")]
    actions = json.loads(run_trimtab("replay", recording, "--settle=0s", "-o", "json").stdout)["actions"]
    names_by_phase = {
        phase: {action["pod"] for action in actions if action["surge"] and action["phase"] == phase}
        for phase in ("released", "verified", "missed")
    }
    # The replay may have no tick between the first eviction and the second release.
    assert evicted_names[0] in names_by_phase["verified"]
    assert names_by_phase["released"] <= set(evicted_names)
    assert names_by_phase["missed"] == set()
