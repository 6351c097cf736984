"""Builders of stored objects and records, for tests that need no API server."""

from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import (
    Container,
    Owner,
    Pod,
    PodSpec,
    Resources,
    TopologySpreadConstraint,
    Workload,
    WorkloadId,
)
from trimtab.api.records import CLUSTER_SCOPE, SCHEMA_VERSION, Heartbeat, Record
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.units import GIB, MIB

ZONE = "topology.kubernetes.io/zone"
HOSTNAME = "kubernetes.io/hostname"
WEB = WorkloadId("shop", "Deployment", "web")


def build_record(body, time_s=0.0, **record_fields):
    return Record(SCHEMA_VERSION, "default", time_s, body, **record_fields)


def build_node(name, *, cpu_millicores=4000, memory_bytes=16 * GIB, labels=None, **fields):
    """Build a node whose zone is the first letter of `name`."""
    return Node(
        name=name,
        uid=f"node-{name}",
        labels={HOSTNAME: name, ZONE: name[0], **(labels or {})},
        allocatable={"cpu": cpu_millicores, "memory": memory_bytes, "pods": 110},
        **fields,
    )


def build_nodes(names="a1 a2 b1 b2 c1 c2"):
    return [build_node(name) for name in names.split()]


def build_spread_constraint(app="web", key=ZONE, **fields):
    return TopologySpreadConstraint(key, selector=build_selector(labels={"app": app}), **fields)


def build_pod_spec(cpu_millicores=100, memory_bytes=128 * MIB, **fields):
    return PodSpec(**{"containers": (Container("app", Resources(cpu_millicores, memory_bytes)),), **fields})


def build_replica(name, node_name, *, app="web", namespace="shop", template=None, **fields):
    owner = Owner("ReplicaSet", f"{app}-1", f"{namespace}-{app}-1")
    defaults = {"uid": f"{namespace}-{name}", "labels": {"app": app}, "owner": owner, "started_s": 0.0}
    return Pod(
        name=name, namespace=namespace, node=node_name, spec=template or build_pod_spec(), **{**defaults, **fields}
    )


def build_deployment(node_names, *, app="web", namespace="shop", template=None, **fields):
    """Build a Deployment, its ReplicaSet, and one pod on each of the space-separated `node_names`."""
    pod_nodes = node_names.split()
    common_fields = {
        "namespace": namespace,
        "generation": 1,
        "replicas": len(pod_nodes),
        "selector": build_selector(labels={"app": app}),
        "template": template or build_pod_spec(),
        "template_labels": {"app": app},
    }
    deployment = Workload(workload_kind="Deployment", name=app, uid=f"{namespace}-{app}", **{**common_fields, **fields})
    owner = Owner("Deployment", app, deployment.uid)
    replica_set = Workload(
        workload_kind="ReplicaSet", name=f"{app}-1", uid=f"{deployment.uid}-1", owner=owner, **common_fields
    )
    pods = [
        build_replica(f"{app}-{index}", node_name, app=app, namespace=namespace, template=template)
        for index, node_name in enumerate(pod_nodes)
    ]
    return [deployment, replica_set, *pods]


def apply_heartbeats(view: ClusterView, now_s):
    """Make every partition of `view` fresh at `now_s`."""
    for partition in (CLUSTER_SCOPE, *range(view.partitioner.partition_count)):
        view.apply_record(build_record(Heartbeat(partition), now_s))
