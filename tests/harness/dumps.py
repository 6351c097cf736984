"""Cases as `kubectl get -o json` would print them, with the controllers simulated."""

import copy
import uuid

from tests.harness import objects
from tests.harness.cases import build_rollout_patch
from tests.harness.pod_status import build_node_conditions, build_pod_status, build_sandbox, format_timestamp

CREATED_S = 1_767_225_600  # 2026-01-01
TOLERATIONS = [
    {"key": f"node.kubernetes.io/{taint_name}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    for taint_name in ("not-ready", "unreachable")
]


def build_dump(*cases):
    items = [item for case in cases for item in _build_case_items(case)]
    # Builders share nested dicts. The deep copy lets a test edit a single object, and keeps anchors out of YAML.
    return {"apiVersion": "v1", "kind": "List", "items": [copy.deepcopy(item) for item in items]}


def _build_case_items(case):
    yield _build_stored_object(
        objects.build_namespace(case.namespace, labels={"kubernetes.io/metadata.name": case.namespace})
    )
    for node in case.build_nodes():
        yield _build_node(
            node, is_ready=not (case.is_zone_c_down and node["metadata"]["labels"][objects.ZONE] == "zone-c")
        )
    for workload in case.workloads:
        yield from (_build_stateful_set_items if workload.has_zonal_volumes else _build_deployment_items)(
            case, workload
        )
    for item in case.build_other_objects():
        if item["kind"] == "Pod":
            yield _build_running_pod(item)
        elif item["kind"] == "PodDisruptionBudget":
            yield _build_stored_object(item, **_build_pdb_status(item["spec"], sum(case.initial_spread)))
        else:
            yield _build_stored_object(item, phase="Bound")


def _build_stored_object(item, owner=None, **status):
    metadata = item["metadata"]
    uid = uuid.uuid5(uuid.NAMESPACE_URL, f"{item['kind']}/{metadata.get('namespace')}/{metadata['name']}")
    metadata |= {
        "uid": str(uid),
        "creationTimestamp": format_timestamp(CREATED_S),
        "resourceVersion": "1",
        "generation": 1,
    }
    if owner:
        reference = {key: (owner | owner["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}
        metadata["ownerReferences"] = [reference | {"controller": True}]
    return item | {"status": item.get("status", {}) | status}


def _build_node(node, is_ready):
    taint_states = {"unschedulable": node["spec"].get("unschedulable"), "not-ready": not is_ready}
    if taints := [
        {"key": f"node.kubernetes.io/{name}", "effect": "NoSchedule"} for name, is_set in taint_states.items() if is_set
    ]:
        node["spec"]["taints"] = node["spec"].get("taints", []) + taints
    return _build_stored_object(node, conditions=build_node_conditions(CREATED_S, is_ready))


def _build_replica_counts(replicas, **overrides):
    names = ("replicas", "readyReplicas", "availableReplicas", "updatedReplicas")
    return dict.fromkeys(names, replicas) | {"observedGeneration": 1} | overrides


def _build_deployment_items(case, workload):
    old_nodes, surge_nodes = workload.node_names.split(), workload.surge_node_names.split()
    counts = _build_replica_counts(
        len(old_nodes) + len(surge_nodes),
        availableReplicas=len(old_nodes),
        updatedReplicas=len(surge_nodes or old_nodes),
    )
    deployment = _build_stored_object(case.build_workload(workload), **counts)
    yield from _build_replica_set_items(case, deployment, 1, old_nodes, available_count=len(old_nodes))
    if surge_nodes:
        patch, spec = build_rollout_patch(workload), deployment["spec"]
        spec["template"]["metadata"] |= patch.pop("template")["metadata"]
        spec |= patch
        yield from _build_replica_set_items(case, deployment, 2, surge_nodes, available_count=0)
    deployment["metadata"]["annotations"] = {"deployment.kubernetes.io/revision": "2" if surge_nodes else "1"}
    yield deployment


def _build_replica_set_items(case, deployment, revision, nodes, available_count):
    template_hash, template = f"5d8f7c{revision}", copy.deepcopy(deployment["spec"]["template"])
    name = f"{deployment['metadata']['name']}-{template_hash}"
    labels = template["metadata"]["labels"]
    labels["pod-template-hash"] = template_hash
    annotations = {"deployment.kubernetes.io/revision": str(revision)}
    metadata = {"name": name, "namespace": case.namespace, "labels": labels, "annotations": annotations}
    spec = {"replicas": len(nodes), "selector": {"matchLabels": labels}, "template": template}
    counts = _build_replica_counts(len(nodes), availableReplicas=available_count)
    del counts["updatedReplicas"]
    item = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": spec}
    yield (replica_set := _build_stored_object(item, deployment, **counts))
    for index, node in enumerate(nodes):
        yield _build_running_pod(_build_pod(replica_set, f"{name}-{index:05}", case.get_node_name(node)), replica_set)


def _build_stateful_set_items(case, workload):
    nodes, revision = workload.node_names.split(), f"{workload.name}-5d8f7c1"
    counts = _build_replica_counts(
        len(nodes), currentReplicas=len(nodes), currentRevision=revision, updateRevision=revision
    )
    yield (stateful_set := _build_stored_object(case.build_workload(workload), **counts))
    for index, node in enumerate(nodes):
        pod = _build_pod(stateful_set, f"{workload.name}-{index}", case.get_node_name(node))
        pod["metadata"]["labels"]["controller-revision-hash"] = revision
        pod["spec"]["volumes"] = [
            {"name": "data", "persistentVolumeClaim": {"claimName": f"data-{workload.name}-{index}"}}
        ]
        yield _build_running_pod(pod, stateful_set)


def _build_pod(owner, name, node):
    template = copy.deepcopy(owner["spec"]["template"])
    metadata = template["metadata"] | {"name": name, "namespace": owner["metadata"]["namespace"]}
    for constraint in template["spec"].get("topologySpreadConstraints", []):
        # The API server merges these labels into the stored pod's selector.
        for key in constraint.get("matchLabelKeys", []):
            expression = {"key": key, "operator": "In", "values": [metadata["labels"][key]]}
            constraint["labelSelector"].setdefault("matchExpressions", []).append(expression)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] | {"nodeName": node}}


def _build_running_pod(pod, owner=None):
    defaults = {
        "schedulerName": "default-scheduler",
        "restartPolicy": "Always",
        "priority": 0,
        "tolerations": TOLERATIONS,
    }
    pod = _build_stored_object(pod | {"spec": defaults | pod["spec"]}, owner, qosClass="Burstable")
    return pod | {"status": build_pod_status(pod, build_sandbox(pod, CREATED_S, CREATED_S), CREATED_S)}


def _build_pdb_status(spec, pod_count):
    desired_count = spec.get("minAvailable") or pod_count - spec["maxUnavailable"]
    pod_counts = {"currentHealthy": pod_count, "desiredHealthy": desired_count, "expectedPods": pod_count}
    return pod_counts | {"disruptionsAllowed": pod_count - desired_count, "observedGeneration": 1}
