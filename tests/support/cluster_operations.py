"""Setup steps and queries shared by the tests that run on a real control plane."""

from tests.harness import objects
from tests.harness.chart import CHART_DIRECTORY


def install_crds(cluster):
    for crd_path in (CHART_DIRECTORY / "crds").iterdir():
        cluster.apply_file(crd_path)


def get_resources(pod):
    """Return the resources of the first container of `pod`."""
    return pod["spec"]["containers"][0]["resources"]


def get_requests(pod):
    return get_resources(pod)["requests"]


def get_vpa_status(cluster, namespace, name="web"):
    return cluster.api.get("VerticalPodAutoscaler", name, namespace).get("status", {})


def count_evictions(cluster, namespace):
    return len(cluster.audit.list_evictions(namespace=namespace))


def dry_run_replica(cluster, existing_pod):
    """Create another replica of `existing_pod` as a server-side dry run, and return it as admitted."""
    metadata = existing_pod["metadata"]
    pod = objects.build_pod("probe", metadata["namespace"], labels=metadata["labels"])
    pod["metadata"]["ownerReferences"] = metadata["ownerReferences"]
    return cluster.api.request("POST", f"/api/v1/namespaces/{metadata['namespace']}/pods?dryRun=All", pod)
