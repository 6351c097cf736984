"""Builds clusters with spread constraints, and runs the topology spread strategy on them."""

from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    WEB,
    build_deployment,
    build_nodes,
    build_pod_spec,
    build_replica,
    build_spread_constraint,
)
from trimtab.api.objects import Pod, PodAffinityTerm
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab.descheduling.strategies.topology_spread.strategy import TopologySpreadStrategy
from trimtab.descheduling.strategy import PlanningContext
from trimtab.scheduling.placement_predictor import PlacementPredictor
from trimtab.units import GIB


def build_spread_spec(app="web", **constraint_fields):
    return build_pod_spec(topology_spread_constraints=(build_spread_constraint(app, **constraint_fields),))


HARD_SPREAD_SPEC = build_spread_spec()
SOFT_SPREAD_SPEC = build_spread_spec(is_hard=False)
NODES_OUTSIDE_ZONE_C = "a1 a1 a2 b1 b1 b2"  # The node of each of six replicas: 3, 3 and 0 per zone.
HOST_ANTI_AFFINITY = PodAffinityTerm(HOSTNAME, build_selector(labels={"app": "web"}), is_anti_affinity=True)


def build_web_deployment(node_names=NODES_OUTSIDE_ZONE_C, template=HARD_SPREAD_SPEC, **fields):
    return build_deployment(node_names, template=template, **fields)


def build_filler_pod(node_name, cpu_millicores, memory_bytes=GIB, **fields):
    """Return a pod with no owner, which only takes capacity on `node_name`."""
    template = build_pod_spec(cpu_millicores, memory_bytes)
    return build_replica(f"filler-{node_name}", node_name, app="filler", template=template, owner=None, **fields)


def build_nodes_with_zone_c_capacity(pod_count):
    """Return the default nodes, with filler pods that leave capacity for `pod_count` default pods in zone c."""
    return [*build_nodes(), build_filler_pod("c1", 3950 - 100 * pod_count), build_filler_pod("c2", 4000)]


def build_nodes_with_loaded_zone_c():
    """Return the default nodes, with filler pods that lower the scheduler's score of zone c without filling it."""
    return [*build_nodes(), build_filler_pod("c1", 3000, 14 * GIB), build_filler_pod("c2", 3000, 14 * GIB)]


def update_pods(objects, pod_names=None, **fields):
    """Return `objects` with `fields` set on the pods in the space-separated `pod_names` (by default, all pods)."""
    return [
        replace(kube_object, **fields)
        if isinstance(kube_object, Pod) and (pod_names is None or kube_object.name in pod_names.split())
        else kube_object
        for kube_object in objects
    ]


def add_pod_labels(objects, **labels):
    return [
        replace(kube_object, labels=kube_object.labels | labels) if isinstance(kube_object, Pod) else kube_object
        for kube_object in objects
    ]


def build_cpu_mutator(cpu_millicores):
    """Return a `mutate_pod` function that sets the CPU request to `cpu_millicores`."""
    containers = build_pod_spec(cpu_millicores).containers
    return lambda pod: replace(pod, spec=replace(pod.spec, containers=containers))


def build_strategy(view, policy=REBALANCE_POLICY, mutate_pod=lambda pod: pod):
    return TopologySpreadStrategy(PlacementPredictor(view, mutate_pod), policy)


def compute_workload_report(strategy, workload=WEB, *, now_s=0.0, can_steer=True, **context_fields):
    problem = strategy.build_problem(workload, now_s)
    return problem.compute_reports(PlanningContext(can_steer, **context_fields))[workload]


def compute_report(*objects, policy=REBALANCE_POLICY, mutate_pod=lambda pod: pod, **options):
    """Return the report of the workload `WEB` in a cluster of `objects`."""
    return compute_workload_report(build_strategy(ClusterView.from_objects(objects), policy, mutate_pod), **options)


def list_move_zones(report):
    """Return the source zone and the target zone of each move: "ac" is a move from zone a to zone c."""
    return [move.pod.node[0] + move.placement.node_names[0][0] for move in report.moves]


def list_refusal_codes(report):
    return [refusal.code for refusal in report.refusals]
