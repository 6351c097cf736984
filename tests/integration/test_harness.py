"""Tests of the harness, on which every end-to-end result depends."""

import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest

from tests.harness import objects
from tests.harness.api import HarnessApiError, get_condition, is_ready
from tests.harness.cases import CASES
from tests.harness.dumps import build_dump
from tests.harness.staging import add_nodes, create_bound_workload, create_cases, wait_for_ready_pods
from tests.harness.waiting import wait_until
from tests.support.kubelet_scenarios import SCENARIOS, complete_scenario, create_scenario_pod

NAMESPACE_NUMBERS = itertools.count()


@pytest.fixture
def namespace(module_cluster):
    """A namespace, with a four-CPU node of the same name."""
    name = f"test-{next(NAMESPACE_NUMBERS)}"
    module_cluster.api.create(objects.build_namespace(name))
    add_nodes(module_cluster, objects.build_node(name))
    return name


def start_pod(cluster, namespace, name="web", **options):
    cluster.api.create(objects.build_pod(name, namespace, nodeName=namespace, **options))
    return wait_for_ready_pods(cluster, namespace, name, 1)[0]


def resize_pod(cluster, namespace, **requests):
    patch = {"spec": {"containers": [{"name": "app", "resources": {"requests": requests}}]}}
    cluster.api.patch("Pod", "web", namespace, patch, subresource="resize", strategic=True)


def get_container_status(cluster, namespace):
    return cluster.api.get("Pod", "web", namespace)["status"]["containerStatuses"][0]


def count_placements(pods):
    return Counter((pod["spec"]["nodeName"], pod["metadata"]["labels"]["app"], is_ready(pod)) for pod in pods)


def test_created_cases_match_dumps(module_cluster):
    cases = [CASES[name] for name in ("d-hard-pdb", "g-oldskew", "i-down-420", "j-protected", "m-zonalpv-hard")]
    create_cases(module_cluster, *cases)
    for case in cases:
        assert case.read_spread(module_cluster.api) == case.initial_spread
        dumped_pods = [item for item in build_dump(case)["items"] if item["kind"] == "Pod"]
        assert count_placements(module_cluster.api.list_active_pods(case.namespace)) == count_placements(dumped_pods)


def test_audit_log_lists_only_successful_evictions(module_cluster, namespace):
    create_bound_workload(
        module_cluster, objects.build_deployment("web", namespace, replicas=2), [namespace, namespace]
    )
    kept_pod, evicted_pod = (pod["metadata"]["name"] for pod in module_cluster.api.list_active_pods(namespace))
    with pytest.raises(HarnessApiError, match="403"):
        module_cluster.create_client(module_cluster.create_token("default", namespace)).evict_pod(kept_pod, namespace)
    module_cluster.api.evict_pod(kept_pod, namespace, dryRun=["All"])
    module_cluster.api.evict_pod(evicted_pod, namespace)
    evictions = wait_until(lambda: module_cluster.audit.list_evictions(namespace=namespace))
    assert [call.name for call in evictions] == [evicted_pod]
    assert len(module_cluster.audit.list_writes(namespace=namespace)) == 3


def test_resize_state_depends_on_node_capacity(module_cluster, namespace):
    def get_pending_reason():
        return get_condition(module_cluster.api.get("Pod", "web", namespace), "PodResizePending").get("reason")

    start_pod(module_cluster, namespace, "neighbour", cpu="3")
    start_pod(module_cluster, namespace)
    resize_pod(module_cluster, namespace, cpu="5")
    wait_until(lambda: get_pending_reason() == "Infeasible")
    resize_pod(module_cluster, namespace, cpu="2")
    wait_until(lambda: get_pending_reason() == "Deferred")
    assert get_container_status(module_cluster, namespace)["allocatedResources"]["cpu"] == "100m"
    module_cluster.api.delete("Pod", "neighbour", namespace)
    wait_until(lambda: get_container_status(module_cluster, namespace)["resources"]["requests"]["cpu"] == "2")
    assert get_pending_reason() is None


def test_resize_applies_restart_policy(module_cluster, namespace):
    policy = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]
    start_pod(module_cluster, namespace, containers=[objects.build_container(resizePolicy=policy)])
    module_cluster.kubelet.set_behaviour(namespace, resize_state="InProgress")
    resize_pod(module_cluster, namespace, memory="1Gi")
    wait_until(lambda: get_condition(module_cluster.api.get("Pod", "web", namespace), "PodResizeInProgress"))
    status = get_container_status(module_cluster, namespace)
    assert (status["allocatedResources"]["memory"], status["resources"]["requests"]["memory"]) == ("1Gi", "128Mi")
    module_cluster.kubelet.set_behaviour(namespace, resize_state=None)
    wait_until(lambda: get_container_status(module_cluster, namespace)["restartCount"] == 1)


def test_container_crash_loops_below_required_memory(module_cluster, namespace):
    start_pod(module_cluster, namespace)
    module_cluster.kubelet.set_behaviour(namespace, "web", required_memory="200Mi", back_off_s=0.1)
    wait_until(lambda: get_container_status(module_cluster, namespace)["restartCount"] >= 2)
    assert get_container_status(module_cluster, namespace)["lastState"]["terminated"]["reason"] == "OOMKilled"
    resize_pod(module_cluster, namespace, memory="256Mi")
    wait_for_ready_pods(module_cluster, namespace, "web", 1)


def test_resize_during_back_off_leaves_the_pod_limit_unchanged(module_cluster, namespace):
    def summarize_container():
        status = get_container_status(module_cluster, namespace)
        return status["restartCount"], status["resources"]["limits"]["memory"], status["ready"]

    start_pod(module_cluster, namespace, limits={"memory": "128Mi"})
    module_cluster.kubelet.set_behaviour(namespace, "web", required_memory="200Mi", back_off_s=600)
    wait_until(lambda: "waiting" in get_container_status(module_cluster, namespace)["state"])
    patch = {"spec": {"containers": [{"name": "app", "resources": {"limits": {"memory": "256Mi"}}}]}}
    module_cluster.api.patch("Pod", "web", namespace, patch, subresource="resize", strategic=True)
    wait_until(lambda: summarize_container() == (2, "256Mi", False))


@pytest.mark.parametrize("name", SCENARIOS)
def test_fake_kubelet_reports_the_recorded_status(module_cluster, namespace, name):
    if not module_cluster.kubelet.version.startswith("v1.34."):
        pytest.skip("the statuses were recorded on Kubernetes 1.34")
    start_pod(module_cluster, namespace, "neighbour")
    module_cluster.kubelet.set_behaviour(namespace, name, back_off_s=60, **SCENARIOS[name].fake_behaviour)
    create_scenario_pod(module_cluster.api, name, namespace, namespace)
    complete_scenario(module_cluster.api, name, namespace, timeout_s=30)


def test_kubelet_simulates_unready_pod_oom_kill_and_node_failure(module_cluster, namespace):
    kubelet = module_cluster.kubelet
    start_pod(module_cluster, namespace)
    kubelet.set_behaviour(namespace, "web", is_ready=False)
    wait_until(lambda: not is_ready(module_cluster.api.get("Pod", "web", namespace)))
    kubelet.inject_oom_kill(namespace, "web")
    assert (
        wait_until(lambda: get_container_status(module_cluster, namespace)["lastState"])["terminated"]["exitCode"]
        == 137
    )
    kubelet.fail_nodes([namespace])
    assert module_cluster.api.list_active_pods(namespace) == []
    kubelet.recover_nodes([namespace])
    wait_until(lambda: module_cluster.api.get("Node", namespace)["spec"] == {})


def test_memory_pressure_eviction_fails_pod_and_creates_event(module_cluster, namespace):
    start_pod(module_cluster, namespace)
    module_cluster.kubelet.evict_for_memory(namespace, "web", usage="900Mi")
    wait_until(lambda: module_cluster.api.get("Pod", "web", namespace)["status"].get("reason") == "Evicted")
    (event,) = (event for event in module_cluster.api.list("Event", namespace) if event["reason"] == "Evicted")
    assert event["metadata"]["annotations"]["offending_containers_usage"] == "900Mi"


def test_backdated_samples_advance_to_current_time(module_cluster, namespace):
    start_pod(module_cluster, namespace)
    metrics = module_cluster.metrics
    metrics.set_usage(namespace, "web", cpu="20m", memory=lambda _: "50Mi")
    metrics.install()
    metrics.backdate_samples(3 * 3600, step_s=3600)
    samples = [module_cluster.api.list("metrics.k8s.io/v1beta1/Pod", namespace)[0] for _ in range(5)]
    hours_ago = [
        round((time.time() - datetime.fromisoformat(sample["timestamp"]).timestamp()) / 3600) for sample in samples
    ]
    assert hours_ago == [3, 2, 1, 0, 0]
    assert samples[0]["containers"] == [{"name": "app", "usage": {"cpu": "20m", "memory": "50Mi"}}]


def test_kubelet_reconnects_after_api_server_restart(module_cluster, namespace):
    module_cluster.apiserver.restart()
    assert is_ready(start_pod(module_cluster, namespace))


def test_suspended_child_exits_when_parent_is_killed(tmp_path):
    script = f"""
import pathlib, time
from tests.harness.processes import ChildProcess
child = ChildProcess("child", ["sleep", "100"], pathlib.Path({str(tmp_path)!r})).start()
child.suspend()
print(child.pid, flush=True)
time.sleep(100)
"""
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", script], cwd=root, stdout=subprocess.PIPE) as parent:
        child_pid = parent.stdout.readline().decode().strip()
        os.kill(parent.pid, signal.SIGKILL)
    assert child_pid.isdigit()
    ps_command = ["ps", "-o", "stat=", "-p", child_pid]
    wait_until(lambda: subprocess.run(ps_command, capture_output=True, text=True).stdout.strip()[:1] in ("", "Z"))
