"""Workloads and faults that several tests of the gate set up in a `FakeCluster`."""

from msgspec.structs import replace

from tests.support.api_builders import build_deployment, build_pod_spec, build_spread_constraint
from tests.support.fake_cluster import FakeCluster
from tests.support.sizing_fixture import build_container, build_oom_statuses
from trimtab.api.objects import PodSpec
from trimtab.api.policy import PodDisruptionBudget
from trimtab.cluster.selectors import build_selector

SKEWED_NODES = "a1 a1 a2 b1 b1 b2"  # Zone c is empty, so rebalancing takes two moves.
SPREAD_TEMPLATE = build_pod_spec(topology_spread_constraints=(build_spread_constraint(),))
LIMITED_TEMPLATE = PodSpec((build_container("100m/128Mi", "-/128Mi"),))
RESTARTING_TEMPLATE = PodSpec((build_container("100m/128Mi", "-/128Mi", restart_on_resize=("memory",)),))


def build_spread_deployment(node_names=SKEWED_NODES, app="web", **fields):
    """Return the objects of a Deployment with a zone spread constraint, and one pod on each of `node_names`."""
    template = build_pod_spec(topology_spread_constraints=(build_spread_constraint(app),))
    return build_deployment(node_names, app=app, template=template, **fields)


def build_web_pdb(min_available, name="web"):
    selector = build_selector(labels={"app": "web"})
    return PodDisruptionBudget(name=name, namespace="shop", selector=selector, min_available=min_available)


def start_oom_loop(cluster, mode, app="web", *, target="100m/300Mi", is_ready=False):
    """OOM-kill every pod of `app`, recommend `target` under the update `mode`, and return `cluster`."""
    for pod in cluster.list_pods(app):
        cluster.put_object(replace(pod, ready=is_ready, container_statuses=build_oom_statuses(cluster.now_s)))
    return cluster.send_recommendation(target, app, mode=mode, lower="50m/100Mi", oom_killed_s=cluster.now_s)


def run_with_reverted_moves(minute_count, *, on_revert=lambda cluster, pod: None):
    """Run a skewed cluster in which, every minute, the Ready replacements in zone c are put back in zone a."""
    cluster = FakeCluster(*build_spread_deployment("a1 a1 a2 b1 b2 c1"), rebalance=True)
    for _ in range(minute_count):
        cluster.run(20).now_s += 40
        for pod in cluster.list_pods():
            if pod.ready and "new" in pod.name and pod.node[0] == "c":
                cluster.delete_object(pod)
                cluster.put_object(replace(pod, name=f"{pod.name}-back", uid=f"{pod.uid}-back", node="a1"))
                on_revert(cluster, pod)
    return cluster
