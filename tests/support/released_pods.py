"""Puts a Deployment into the middle of a surge, as an evictor that was killed leaves it."""

from tests.harness import objects
from tests.harness.staging import wait_for_ready_pods
from tests.harness.waiting import wait_until
from trimtab.cluster.release import build_release_patch
from trimtab.kube.conversion import convert_dict


def release_pod(api, pod):
    """Apply the evictor's own patch to `pod`, and return the patched pod."""
    stored_pod = convert_dict(pod)
    patch = build_release_patch(stored_pod, stored_pod.created_s)
    return api.patch("Pod", stored_pod.name, stored_pod.namespace, patch)


def create_released_pod(cluster, namespace, name="web"):
    """Create a Deployment of one replica, release its pod, and return the pod's name once the replacement is Ready."""
    cluster.api.create(objects.build_deployment(name, namespace))
    (pod,) = wait_for_ready_pods(cluster, namespace, name, 1)
    release_pod(cluster.api, pod)
    wait_for_ready_pods(cluster, namespace, name, 2)
    return pod["metadata"]["name"]


def wait_until_adopted(cluster, namespace, pod_name, name="web"):
    """Wait until `pod_name` is the only pod of the Deployment `name`, and has an owner and no trace of its release."""

    def is_adopted():
        pods = [pod["metadata"] for pod in cluster.api.list_active_pods(namespace, f"app={name}")]
        assert [pod["name"] for pod in pods] == [pod_name]
        return pods[0].get("ownerReferences") and "trimtab.io/released" not in pods[0].get("annotations", {})

    wait_until(is_adopted, 30)
