"""PodLifeTime, RemovePodsHavingTooManyRestarts and RemoveFailedPods on a real control plane."""

import contextlib
import json
import time
from types import SimpleNamespace

import pytest

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.control_plane import ControlPlane
from tests.harness.product import TrimtabInstance
from tests.harness.staging import add_nodes, wait_for_ready_pods
from tests.harness.waiting import wait_until
from tests.support.plugin_planning import FAILED, LIFETIME, RESTARTS, build_policy_text
from tests.support.readiness_monitor import ReadinessMonitor

REPLICA_COUNT = 3
# By namespace. Every pod of "broken" crashes, and so does each replacement.
EXPECTED_EVICTION_COUNTS = {"expired": REPLICA_COUNT, "crashing": 1, "broken": 1, "failed": 1}
POLICY_TEXT = build_policy_text(
    {
        # Only the first pods get this label, so that their replacements do not expire during the test.
        LIFETIME: {
            "maxPodLifeTimeSeconds": 2,
            "conditions": [{"type": "Ready", "status": "True", "minTimeSinceLastTransitionSeconds": 1}],
            "labelSelector": {"matchLabels": {"expires": "true"}},
        },
        RESTARTS: {"podRestartThreshold": 2},
        FAILED: {"minPodLifetimeSeconds": 0, "reasons": ["Evicted"]},
    }
)


def create_workloads(cluster):
    """Create a Deployment in each namespace, with its fault. Return the pod names by namespace."""
    api, kubelet = cluster.api, cluster.kubelet
    for namespace in EXPECTED_EVICTION_COUNTS:
        api.create(objects.build_namespace(namespace))
        api.create(objects.build_deployment("web", namespace, replicas=REPLICA_COUNT))
    pod_names = {
        namespace: [pod["metadata"]["name"] for pod in wait_for_ready_pods(cluster, namespace, "web", REPLICA_COUNT)]
        for namespace in EXPECTED_EVICTION_COUNTS
    }
    kubelet.set_behaviour("expired", ready_delay_s=0.5)
    for name in pod_names["expired"]:
        api.patch("Pod", name, "expired", {"metadata": {"labels": {"expires": "true"}}})
    kubelet.set_behaviour("crashing", pod_names["crashing"][0], is_crashing=True)
    kubelet.set_behaviour("broken", is_crashing=True, is_ready=False)
    kubelet.evict_for_memory("failed", pod_names["failed"][0])
    return pod_names


def count_evictions(cluster):
    return {namespace: len(cluster.audit.list_evictions(namespace=namespace)) for namespace in EXPECTED_EVICTION_COUNTS}


@pytest.fixture(scope="module", params=["embedded", pytest.param("kafka", marks=pytest.mark.extended)])
def run(request, tmp_path_factory):
    policy_path = tmp_path_factory.mktemp("policy") / "policy.yaml"
    policy_path.write_text(POLICY_TEXT)
    kafka = request.getfixturevalue("kafka") if request.param == "kafka" else None
    with ControlPlane() as cluster:
        add_nodes(cluster)
        pod_names = create_workloads(cluster)
        instance = TrimtabInstance(cluster, f"--policy={policy_path}", "--settle=1s", kafka=kafka)
        with ReadinessMonitor(cluster.api) as monitor, instance:
            with contextlib.suppress(AssertionError):  # the tests report which case failed
                wait_until(lambda: count_evictions(cluster) == EXPECTED_EVICTION_COUNTS, 60, interval_s=0.5)
            time.sleep(3)  # allow time for any unnecessary eviction to occur
            yield SimpleNamespace(cluster=cluster, monitor=monitor, pod_names=pod_names, instance=instance)


def list_pod_names(run, namespace):
    return {pod["metadata"]["name"] for pod in run.cluster.api.list("Pod", namespace)}


def test_each_fault_costs_expected_evictions(run):
    assert count_evictions(run.cluster) == EXPECTED_EVICTION_COUNTS


def test_expired_pods_are_replaced_one_by_one(run):
    assert list_pod_names(run, "expired").isdisjoint(run.pod_names["expired"])
    assert all(map(is_ready, run.cluster.api.list_active_pods("expired")))
    assert run.monitor.get_max_unavailable("expired") == 1


@pytest.mark.parametrize("namespace", ["crashing", "failed"])
def test_only_faulty_pod_is_evicted(run, namespace):
    assert set(run.pod_names[namespace]) - list_pod_names(run, namespace) == {run.pod_names[namespace][0]}


def test_event_console_and_metrics_name_strategy(run):
    messages = [event["message"] for event in run.cluster.api.list("Event", "failed") if event["reason"] == "Evicted"]
    assert any(f"for {FAILED}: it has failed (Evicted)" in message for message in messages)
    report = json.loads(run.instance.fetch_path("/api/workloads/broken/web"))
    assert f"Violates {RESTARTS}" in json.dumps(report["spread"])
    assert f"{RESTARTS}: pod web-" in run.instance.fetch_path("/")
    assert f'trimtab_strategy_violations{{strategy="{RESTARTS}"}} 1.0' in run.instance.fetch_path("/metrics")
