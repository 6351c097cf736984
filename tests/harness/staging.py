"""Creates nodes and pods with a fixed placement on a real control plane."""

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.cases import build_rollout_patch
from tests.harness.pod_status import get_workload_name
from tests.harness.waiting import wait_until


def add_nodes(cluster, *nodes):
    """Create nodes and wait until they are schedulable. By default a1, a2, b1, b2, c1 and c2, in zone-a to zone-c."""
    nodes = nodes or [objects.build_node(f"{zone}{number}", f"zone-{zone}") for zone in "abc" for number in (1, 2)]
    cluster.api.create(*nodes)
    cluster.kubelet.wait_for_nodes([node["metadata"]["name"] for node in nodes])


def create_bound_workload(cluster, workload, nodes):
    """Create a workload with one pod on each of `nodes`, bypassing the scheduler."""
    namespace, name = workload["metadata"]["namespace"], workload["metadata"]["name"]
    with cluster.suspend_scheduler():
        cluster.api.create(workload)
        _bind_pods(cluster.api, namespace, name, nodes)
    wait_for_ready_pods(cluster, namespace, name, len(nodes))


def wait_for_ready_pods(cluster, namespace, workload, pod_count):
    """Wait until a workload has exactly `pod_count` pods, all Ready, and return them."""

    def list_ready_pods():
        pods = [pod for pod in cluster.api.list_active_pods(namespace) if get_workload_name(pod) == workload]
        return len(pods) == pod_count and all(map(is_ready, pods)) and pods

    return wait_until(list_ready_pods, 120, description=f"{pod_count} Ready pods of {namespace}/{workload}")


def create_cases(cluster, *cases):
    """Create `cases`, each with its own namespace and nodes, and wait until all are in their initial state."""
    api = cluster.api
    workloads = [(case, workload) for case in cases for workload in case.workloads]
    api.create(*(objects.build_namespace(case.namespace) for case in cases))
    add_nodes(cluster, *(node for case in cases for node in case.build_nodes()))
    with cluster.suspend_scheduler():
        for case in cases:
            api.create(*case.build_other_objects(), *map(case.build_workload, case.workloads))
        for case, workload in workloads:
            _bind_pods(
                api,
                case.namespace,
                workload.name,
                [case.get_node_name(short_name) for short_name in workload.node_names.split()],
            )
        for case, workload in workloads:
            _wait_for_ready_replicas(api, case, workload, len(workload.node_names.split()))
            if surge_nodes := [case.get_node_name(short_name) for short_name in workload.surge_node_names.split()]:
                api.patch("Deployment", workload.name, case.namespace, {"spec": build_rollout_patch(workload)})
                _bind_pods(api, case.namespace, workload.name, surge_nodes)
                _wait_for_ready_replicas(api, case, workload, len(workload.node_names.split()) + len(surge_nodes))
    claims = [
        item["metadata"] for case in cases for item in case.build_other_objects() if item["kind"].endswith("Claim")
    ]
    wait_until(lambda: all(api.get("PersistentVolumeClaim", **claim)["status"]["phase"] == "Bound" for claim in claims))
    for case in cases:
        if case.is_zone_c_down:
            cluster.kubelet.fail_zone("zone-c", f"case={case.name}")
        if case.pdb:
            wait_until(
                lambda case=case: api.get("PodDisruptionBudget", "web", case.namespace)["status"]["disruptionsAllowed"]
            )


def _bind_pods(api, namespace, workload, nodes):
    def list_unbound_names():
        pods = [
            pod
            for pod in api.list_active_pods(namespace)
            if get_workload_name(pod) == workload and "nodeName" not in pod["spec"]
        ]
        return len(pods) == len(nodes) and [pod["metadata"]["name"] for pod in pods]

    names = wait_until(list_unbound_names, 120, description=f"{len(nodes)} unbound pods of {namespace}/{workload}")
    # Shorter names first, so that a StatefulSet's web-2 comes before web-10.
    for name, node in zip(sorted(names, key=lambda name: (len(name), name)), nodes, strict=True):
        api.bind_pod(name, namespace, node)


def _wait_for_ready_replicas(api, case, workload, ready_count):
    kind = case.build_workload(workload)["kind"]
    wait_until(lambda: api.get(kind, workload.name, case.namespace)["status"].get("readyReplicas") == ready_count, 120)
