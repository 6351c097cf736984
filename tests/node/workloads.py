"""Builders of workloads that run on the guest, and helpers that inspect their containers."""

import functools

from tests.harness import objects, waiting
from tests.support.kubelet_scenarios import POD_FIELDS

VPA = "VerticalPodAutoscaler"
EXTERNAL_RECOMMENDER = {"recommenders": [{"name": "external"}]}

wait_until = functools.partial(waiting.wait_until, timeout_s=900, interval_s=1)


def build_deployment(namespace, container, **pod_fields):
    return objects.build_deployment("web", namespace, containers=[container], **POD_FIELDS, **pod_fields)


def build_vpa(namespace, mode, resource, *, policy=None, **spec):
    """Return a VPA object that controls only `resource`, and may evict a single replica."""
    policies = [{"containerName": "*", "controlledResources": [resource], **(policy or {})}]
    return objects.build_vpa("web", namespace, mode=mode, policies=policies, updatePolicy={"minReplicas": 1}, **spec)


def set_external_target(cluster, namespace, **target):
    recommendation = {"containerName": "app", **dict.fromkeys(("target", "lowerBound", "upperBound"), target)}
    status = {"recommendation": {"containerRecommendations": [recommendation]}}
    cluster.api.patch(VPA, "web", namespace, {"status": status}, subresource="status")


def get_pod(cluster, namespace):
    """Return the only active pod of `namespace`. `wait_until` retries while there is not exactly one."""
    pods = cluster.api.list_active_pods(namespace)
    assert len(pods) == 1
    return pods[0]


def get_container_status(pod, name="app"):
    statuses = pod["status"].get("containerStatuses", []) + pod["status"].get("initContainerStatuses", [])
    return next((status for status in statuses if status["name"] == name), {})


def run_in_container(cluster, pod, script, container="app"):
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    return cluster.run_kubectl("exec", "-n", namespace, name, "-c", container, "--", "sh", "-c", script).strip()
