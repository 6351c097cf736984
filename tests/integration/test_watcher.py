"""The watcher on a real control plane."""

import asyncio
from pathlib import Path

import pytest

from tests.harness import objects, staging
from tests.harness.waiting import wait_until_async
from tests.support.watcher_fixture import FakeConsumer, run_watcher
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Lease, NodeLoad
from trimtab.api.objects import KubeObject, Pod, WorkloadId
from trimtab.api.records import CLUSTER_SCOPE, ObjectDeleted, OomKill, UsageBatch
from trimtab.cluster.selectors import build_selector
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.kube import list_watch
from trimtab.kube.client import open_kube_client
from trimtab.kube.dump import read_dump
from trimtab.kube.listing import list_cluster
from trimtab.units import GIB, MIB
from trimtab_watcher import reflector, usage_poller

CRD_DIRECTORY = Path(__file__).parents[2] / "deploy/helm/trimtab/crds"


@pytest.fixture(scope="module")
def cluster(module_cluster):
    staging.add_nodes(module_cluster)
    return module_cluster


@pytest.fixture(autouse=True)
def short_retries_and_small_pages(monkeypatch):
    monkeypatch.setattr(reflector, "ABSENT_RETRY_S", 0.2)
    monkeypatch.setattr(usage_poller, "ABSENT_RETRY_S", 0.2)
    monkeypatch.setattr(list_watch, "PAGE_SIZE", 2)


def create_deployment(cluster, namespace, replicas=2, **options):
    cluster.api.create(
        objects.build_namespace(namespace), objects.build_deployment("web", namespace, replicas=replicas, **options)
    )
    return [pod["metadata"]["name"] for pod in staging.wait_for_ready_pods(cluster, namespace, "web", replicas)]


async def test_watch_list_and_dump_agree_and_omit_secrets(cluster, tmp_path):
    container_with_secrets = objects.build_container(
        env=[{"name": "KEY", "value": "hunter2"}], args=["--password=hunter2"]
    )
    create_deployment(cluster, "agree", 3, containers=[container_with_secrets], annotations={"note": "hunter2"})
    cluster.api.create(objects.build_hpa("web", "agree"), objects.build_limit_range("agree", max={"cpu": "2"}))
    (tmp_path / "dump.yaml").write_text(cluster.run_kubectl("get", "pods,limitranges,nodes", "-A", "-o", "yaml"))
    dumped_objects = read_dump([tmp_path / "dump.yaml"]).objects
    async with open_kube_client(cluster.kubeconfig) as kube:
        listed_objects = (await list_cluster(kube)).objects
    async with run_watcher(cluster.kubeconfig) as consumer:
        published_objects = consumer.get_bodies(KubeObject)
    assert len(dumped_objects) >= 10
    assert all(item in listed_objects and item in published_objects for item in dumped_objects)
    assert "hunter2" not in repr(consumer.records)


async def test_only_relevant_changes_and_node_loads_are_published(cluster):
    first_pod, second_pod = create_deployment(cluster, "changes", cpu="300m", nodeSelector={objects.HOSTNAME: "c2"})
    async with run_watcher(cluster.kubeconfig, FakeConsumer(partition_count=3)) as consumer:
        loads = consumer.view.get_objects(NodeLoad)
        assert loads["c2"] == consumer.view.get_node_load("c2")
        initial_cpu_millicores, start_index = loads["c2"].requested["cpu"], len(consumer.records)
        cluster.api.patch("Pod", first_pod, "changes", {"metadata": {"annotations": {"unlisted": "x"}}})
        cluster.api.patch("Pod", second_pod, "changes", {"metadata": {"labels": {"new": "x"}}})
        assert [pod.name for pod in await wait_until_async(lambda: consumer.get_bodies(Pod, start_index))] == [
            second_pod
        ]
        cluster.api.patch("Deployment", "web", "changes", {"spec": {"replicas": 1}})
        await wait_until_async(lambda: loads["c2"].requested["cpu"] == initial_cpu_millicores - 300)
        await consumer.wait_until_fresh()


async def test_deletion_while_no_watcher_ran_is_published(cluster):
    cluster.api.create(objects.build_namespace("deletions"), objects.build_pdb("web", "deletions", minAvailable=1))
    async with run_watcher(cluster.kubeconfig) as consumer:
        assert ObjectDeleted("PodDisruptionBudget", "deletions", "web") not in consumer.get_bodies(ObjectDeleted)
    cluster.api.delete("PodDisruptionBudget", "web", "deletions")
    async with run_watcher(cluster.kubeconfig, consumer):
        assert ObjectDeleted("PodDisruptionBudget", "deletions", "web") in consumer.get_bodies(ObjectDeleted)


async def test_oom_kills_before_and_after_start_are_reported_once(cluster):
    first_pod, second_pod = create_deployment(cluster, "kills", limits={"memory": "256Mi"})
    cluster.kubelet.inject_oom_kill("kills", first_pod)
    await wait_until_async(
        lambda: cluster.api.get("Pod", first_pod, "kills")["status"]["containerStatuses"][0]["restartCount"]
    )
    async with run_watcher(cluster.kubeconfig) as consumer:
        cluster.kubelet.evict_for_memory("kills", second_pod, usage="1Gi")
        await wait_until_async(lambda: len(consumer.get_bodies(OomKill)) >= 2)
    workload_id = WorkloadId("kills", "Deployment", "web")
    assert [
        (kill.workload, kill.pod, kill.request_bytes, kill.limit_bytes, kill.evicted)
        for kill in consumer.get_bodies(OomKill)
    ] == [
        (workload_id, first_pod, 128 * MIB, 256 * MIB, False),
        (workload_id, second_pod, GIB, 256 * MIB, True),
    ]


async def test_metrics_api_and_vpa_crd_are_discovered_after_start(cluster):
    pods = create_deployment(cluster, "late")
    async with run_watcher(cluster.kubeconfig) as consumer:
        freshness = consumer.view.get_freshness(CLUSTER_SCOPE)
        await wait_until_async(
            lambda: {"VerticalPodAutoscaler", "metrics.k8s.io"} <= set(freshness.heartbeat.absent_apis)
        )
        cluster.metrics.set_usage("late", cpu="1500000n", memory="10Mi")
        await asyncio.to_thread(cluster.metrics.install)
        for crd_path in CRD_DIRECTORY.glob("*.yaml"):
            await asyncio.to_thread(cluster.apply_file, crd_path)
        cluster.api.create(objects.build_vpa("web", "late", mode="Initial"))
        vpas = await wait_until_async(lambda: consumer.view.get_namespace("late").get_objects(VerticalPodAutoscaler))
        assert vpas["web"].update_mode == "Initial"
        batch = (await wait_until_async(lambda: consumer.get_bodies(UsageBatch)))[0]
        await consumer.wait_until_fresh()
    assert (batch.namespace, sorted(batch.pods), batch.workloads) == ("late", sorted(pods), ["Deployment/web"] * 2)
    assert (batch.cpu_millicores, batch.memory_bytes) == ([1.5] * 2, [10 * MIB] * 2)


async def test_custom_kind_reads_selector_and_replicas_from_scale(cluster):
    widget = {
        "apiVersion": "example.com/v1",
        "kind": "Widget",
        "metadata": {"name": "w", "namespace": "default"},
        "spec": {"size": 4, "template": {"spec": objects.build_pod_spec()}},
        "status": {"pods": "app=w"},
    }
    async with run_watcher(cluster.kubeconfig, workload_kinds=["widgets.example.com"]) as consumer:
        await asyncio.to_thread(cluster.api.create, objects.build_widget_crd(), widget)
        workload = await wait_until_async(lambda: consumer.view.get_workload(WorkloadId("default", "Widget", "w")))
        await consumer.wait_until_fresh()
    assert (workload.replicas, workload.selector) == (4, build_selector(labels={"app": "w"}))
    assert workload.template.containers[0].requests.cpu_millicores == 100
    async with run_watcher(cluster.kubeconfig, consumer):
        assert ObjectDeleted("Widget", "default", "w") in consumer.get_bodies(ObjectDeleted)


async def test_custom_kind_with_built_in_name_is_watched_separately(cluster):
    built_in_set = objects.build_stateful_set("db", replicas=0)
    custom_set = built_in_set | {"apiVersion": "apps.kruise.io/v1", "spec": built_in_set["spec"] | {"size": 3}}
    crd = objects.build_widget_crd("StatefulSet", "apps.kruise.io")
    await asyncio.to_thread(cluster.api.create, crd, built_in_set, custom_set)
    async with run_watcher(cluster.kubeconfig, workload_kinds=["statefulsets.apps.kruise.io"]) as consumer:
        kinds = "StatefulSet", "StatefulSet.apps.kruise.io"
        workloads = [consumer.view.get_workload(WorkloadId("default", kind, "db")) for kind in kinds]
    assert [(item.api_version, item.replicas) for item in workloads] == [("apps/v1", 0), ("apps.kruise.io/v1", 3)]


async def test_two_custom_kinds_with_same_name_are_rejected(cluster):
    groups = "a.example.com", "b.example.com"
    await asyncio.to_thread(cluster.api.create, *(objects.build_widget_crd("Gadget", group) for group in groups))
    async with open_kube_client(cluster.kubeconfig, None) as kube:
        with pytest.raises(InvalidInputError, match=r"gadgets\.b\.example\.com has the same name as Gadget\.a\."):
            await list_cluster(kube, workload_kinds=[f"gadgets.{group}" for group in groups])


async def test_only_upstream_vpa_leases_are_published(cluster):
    expected_names = ["vpa-admission-controller", "vpa-updater-lease"]
    for name in (*expected_names, "unrelated"):
        metadata = {"name": name, "namespace": "kube-system"}
        cluster.api.create({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata})
    async with run_watcher(cluster.kubeconfig) as consumer:
        assert [(lease.name, lease.lease_namespace) for lease in consumer.get_bodies(Lease)] == [
            (name, "kube-system") for name in expected_names
        ]


async def test_missing_permissions_fail_startup_with_one_line(cluster):
    with pytest.raises(UnavailableError, match=r"^cannot list \w+: permission denied: .* is forbidden[^\n]*$"):
        async with run_watcher(cluster.write_kubeconfig(cluster.create_token("default", "default"))):
            pass
