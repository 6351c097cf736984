"""The reporter on a real API server."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from tests.harness import objects, staging
from tests.harness.api import get_condition
from tests.support.api_builders import apply_heartbeats, build_record
from tests.support.cluster_operations import install_crds
from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Lease
from trimtab.api.objects import Resources, WorkloadId
from trimtab.api.records import Action, Recommendation
from trimtab.cluster.view import ClusterView
from trimtab.kube.client import open_kube_client
from trimtab.kube.listing import list_cluster
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import MIB
from trimtab_reporter.service import Reporter

VPA = "VerticalPodAutoscaler"
TARGET = Resources(250, 300 * MIB)


@pytest.fixture(scope="module")
def cluster(module_cluster):
    install_crds(module_cluster)
    staging.add_nodes(module_cluster, objects.build_node("a1"))
    return module_cluster


@pytest.fixture
def namespace(cluster, request):
    """A namespace with a Deployment of two replicas."""
    name = f"n{request.node.location[1]}"
    cluster.api.create(objects.build_namespace(name), objects.build_deployment("web", name, replicas=2))
    staging.wait_for_ready_pods(cluster, name, "web", 2)
    return name


@asynccontextmanager
async def open_reporter(cluster, namespace, *extra_objects, **settings):
    """Yield a function that delivers records to a new reporter and runs one decision cycle."""
    async with open_kube_client(cluster.kubeconfig) as kube:
        view = ClusterView.from_objects([*(await list_cluster(kube, namespace)).objects, *extra_objects])
        reporter = Reporter(ProcessorContext(view, Settings(**settings), get_time_s=time.time), kube)

        async def run_cycle(*record_bodies):
            apply_heartbeats(view, time.time())
            for body in record_bodies:
                reporter.on_record(build_record(body(view) if callable(body) else body, started_s))
            reporter.compute_decisions(time.time())
            await reporter.apply_decisions(None)

        started_s = time.time()
        yield run_cycle


def make_recommendation_builder(namespace, target=TARGET, upper_millicores=1000):
    def build_recommendation(view):
        vpa = view.get_namespace(namespace).get_objects(VerticalPodAutoscaler)["web"]
        container_recommendation = ContainerRecommendation(
            "app", target, Resources(100, 250 * MIB), Resources(upper_millicores, 2**34), target
        )
        return Recommendation(vpa.target, (container_recommendation,), "adaptive", "web", vpa.uid, vpa.generation)

    return build_recommendation


def build_eviction(cluster, namespace, phase, **fields):
    pod = cluster.api.list_active_pods(namespace)[0]["metadata"]
    workload = WorkloadId(namespace, "Deployment", "web")
    return Action("1", phase, "evict", workload, pod["name"], pod["uid"], ("move",), "zone-c is empty", **fields)


def list_writes(cluster, namespace):
    return cluster.audit.list_writes(user="trimtab", namespace=namespace)


async def test_status_matches_upstream_and_ignores_small_changes(cluster, namespace):
    cluster.api.create(objects.build_vpa("web", namespace, mode="Off"))
    async with open_reporter(cluster, namespace) as run_cycle:
        await run_cycle(make_recommendation_builder(namespace))
        await run_cycle(make_recommendation_builder(namespace, upper_millicores=1050))
    # A restarted reporter, before and after the recommendation is republished.
    async with open_reporter(cluster, namespace) as run_cycle:
        await run_cycle()
        await run_cycle(make_recommendation_builder(namespace, upper_millicores=1050))
    assert len(list_writes(cluster, namespace)) == 1
    assert cluster.run_kubectl("get", "vpa", "-n", namespace).splitlines()[1].split()[:5] == [
        "web",
        "Off",
        "250m",
        "300Mi",
        "True",
    ]
    status = cluster.api.get(VPA, "web", namespace)["status"]
    assert status["observedGeneration"] == 1
    assert status["recommendation"]["containerRecommendations"] == [
        {
            "containerName": "app",
            "target": {"cpu": "250m", "memory": "300Mi"},
            "lowerBound": {"cpu": "100m", "memory": "250Mi"},
            "upperBound": {"cpu": "1", "memory": "16Gi"},
            "uncappedTarget": {"cpu": "250m", "memory": "300Mi"},
        }
    ]


async def test_inapplicable_size_gets_condition_with_reason(cluster, namespace):
    cluster.api.create(objects.build_vpa("web", namespace), objects.build_hpa("web", namespace, minReplicas=2))
    async with open_reporter(cluster, namespace) as run_cycle:
        await run_cycle(make_recommendation_builder(namespace, Resources(900, 128 * MIB)))
        condition = get_condition(cluster.api.get(VPA, "web", namespace), "SizeHeldBack")
        assert (condition["status"], condition["reason"]) == ("True", "Hpa")
        assert "HorizontalPodAutoscaler web" in condition["message"]
        await run_cycle(make_recommendation_builder(namespace, Resources(100, 64 * 1024 * MIB)))
        assert get_condition(cluster.api.get(VPA, "web", namespace), "SizeHeldBack")["reason"] == "NodeSize"


async def test_vpa_reassigned_to_external_recommender_is_not_written(cluster, namespace):
    cluster.api.create(objects.build_vpa("web", namespace))
    async with open_reporter(cluster, namespace) as run_cycle:
        cluster.api.patch(VPA, "web", namespace, {"spec": {"recommenders": [{"name": "external"}]}})
        await run_cycle(make_recommendation_builder(namespace))
    async with open_reporter(cluster, namespace) as run_cycle:
        await run_cycle(make_recommendation_builder(namespace))
    assert "status" not in cluster.api.get(VPA, "web", namespace)
    assert len(list_writes(cluster, namespace)) == 1


async def test_dry_run_and_active_upstream_suppress_writes(cluster, namespace):
    cluster.api.create(objects.build_vpa("web", namespace))
    async with open_reporter(cluster, namespace, dry_run=True) as run_cycle:
        await run_cycle(make_recommendation_builder(namespace), build_eviction(cluster, namespace, "done"))
    upstream_lease = Lease(name="vpa-admission-controller", renewed_s=time.time())
    async with open_reporter(cluster, namespace, upstream_lease) as run_cycle:
        await run_cycle(make_recommendation_builder(namespace))
    await asyncio.sleep(0.1)
    assert list_writes(cluster, namespace) == []


async def test_events_appear_in_kubectl_describe_without_duplicates(cluster, namespace):
    actions = [
        build_eviction(cluster, namespace, "done"),
        build_eviction(
            cluster, namespace, "missed", detail="the replacement stayed Pending", paused_until_s=time.time() + 600
        ),
    ]
    for _ in range(2):
        async with open_reporter(cluster, namespace) as run_cycle:
            await run_cycle(*actions, *actions)
    trimtab_events = [
        event for event in cluster.api.list("Event", namespace) if event["source"].get("component") == "trimtab"
    ]
    assert sorted((event["involvedObject"]["kind"], event["reason"], event["type"]) for event in trimtab_events) == [
        ("Deployment", "Evicted", "Normal"),
        ("Deployment", "Paused", "Warning"),
        ("Pod", "Evicted", "Normal"),
    ]
    describe_output = cluster.run_kubectl("describe", "deployment", "web", "-n", namespace)
    assert "zone-c is empty" in describe_output
    assert "Paused for 10m, since the replacement stayed Pending" in describe_output
