"""Moves that depend on other pods: shared constraints, reserved capacity, ordered StatefulSets and many targets."""

import pytest
from msgspec.structs import replace

from tests.harness.objects import build_stateful_set
from tests.support.api_builders import (
    HOSTNAME,
    ZONE,
    build_deployment,
    build_node,
    build_pod_spec,
    build_replica,
    build_spread_constraint,
)
from tests.support.disruption_scenarios import SPREAD_TEMPLATE, build_spread_deployment
from tests.support.fake_cluster import FakeCluster
from trimtab.api.annotations import MAINTENANCE_WINDOW
from trimtab.api.objects import Owner, Pod, TopologySpreadConstraint, Workload, WorkloadId
from trimtab.api.policy import ResourceQuota
from trimtab.api.records import Proposal
from trimtab.cluster.selectors import build_selector
from trimtab.kube.conversion import convert_dict

SHARED_CONSTRAINT_TEMPLATE = build_pod_spec(
    topology_spread_constraints=(TopologySpreadConstraint(ZONE, selector=build_selector(labels={"tier": "front"})),)
)
HOST_SPREAD_TEMPLATE = build_pod_spec(topology_spread_constraints=(build_spread_constraint(key=HOSTNAME),))
CLOSED_WINDOW = {MAINTENANCE_WINDOW: "22:00-23:00"}
ONE_PER_NODE_POLICY = """
apiVersion: descheduler/v1alpha2
kind: DeschedulerPolicy
maxNoOfPodsToEvictPerNode: 1
profiles:
- pluginConfig: [{name: RemovePodsViolatingTopologySpreadConstraint}]
  plugins: {balance: {enabled: [RemovePodsViolatingTopologySpreadConstraint]}}
"""


def build_shared_deployment(node_names, app, **fields):
    objects = build_deployment(node_names, app=app, template=SHARED_CONSTRAINT_TEMPLATE, **fields)
    return [
        replace(item, labels=item.labels | {"tier": "front"}) if isinstance(item, Pod) else item for item in objects
    ]


def propose_moves(cluster, *pod_names):
    """Propose a move once for each of `pod_names`, as the topology service does for one pod per constraint."""
    cluster.proposed_purposes = ()
    for name in pod_names:
        workload = WorkloadId("shop", "Deployment", name.partition("-")[0])
        cluster.publish_record(Proposal(workload, name, f"shop-{name}", "move", "skewed", cluster.now_s + 300))
    return cluster


def get_app_names(pod_names):
    return sorted(name.partition("-")[0] for name in pod_names)


@pytest.mark.parametrize(("node_names", "move_count"), [("b1 " * 6, 2), ("a1 " * 6, 6)])
def test_blocked_workload_limits_moves_of_workloads_with_shared_constraint(node_names, move_count):
    cluster = FakeCluster(
        *build_shared_deployment("a1 " * 6, "api", annotations=CLOSED_WINDOW),
        *build_shared_deployment(node_names, "web"),
        rebalance=True,
    )
    cluster.select_node = lambda _: min(
        ("b1", "c1"), key=lambda name: sum(pod.node == name and pod.is_active for pod in cluster.list_pods())
    )
    assert get_app_names(propose_moves(cluster, "api-0").run(120).get_evicted_pod_names()) == ["web"] * move_count
    assert "window" in cluster.list_refusal_codes() and not cluster.get_actions("missed")


def test_dry_run_simulates_moves_of_all_workloads_with_shared_constraint():
    cluster = FakeCluster(
        *build_shared_deployment("a1 " * 6, "api"),
        *build_shared_deployment("b1 " * 6, "web"),
        rebalance=True,
        dry_run=True,
    )
    simulated = propose_moves(cluster, "api-0").run(30).get_actions("simulated")
    assert get_app_names(action.pod for action in simulated) == ["api", "api", "web", "web"]


def test_per_node_limit_selects_victim_on_other_node():
    cluster = FakeCluster(*build_spread_deployment("a1 a1 a1 a2 a2 a2"), policy=ONE_PER_NODE_POLICY).run(60)
    assert sorted(pod.node for _, _, pod in cluster.calls) == ["a1", "a2"]


def test_unready_victim_is_evicted_first():
    cluster = FakeCluster(*build_spread_deployment("a1 a1 a2 a2 b1 b1 b2 b2 a1"), rebalance=True)
    cluster.put_object(replace(cluster.view.get_namespace("shop").pods["web-7"], ready=False))
    evicted_names = cluster.run(60).get_evicted_pod_names()
    assert (evicted_names[0], len(evicted_names), cluster.count_pods_by_zone()) == ("web-7", 3, [3, 3, 3])


def test_move_waiting_for_reserved_capacity_runs_before_idle():
    small_nodes = [build_node(name, cpu_millicores=150) for name in ("c1", "c2")]
    objects = [item for app in ("api", "web") for item in build_spread_deployment("a1 a2 b1", app)]
    cluster = propose_moves(FakeCluster(*objects, *small_nodes, rebalance=True), "api-0", "web-0")
    cluster.ready_after_s, cluster.select_node = 1, lambda _: ("c1", "c2")[len(cluster.calls) - 1]
    while not cluster.run(1).evictor.is_idle(cluster.now_s):
        pass
    assert get_app_names(cluster.get_evicted_pod_names()) == ["api", "web"]


@pytest.mark.parametrize(("actual_node", "phase"), [("a999", "verified"), ("a2", "missed"), ("a1", "missed")])
def test_truncated_prediction_accepts_any_equivalent_node(actual_node, phase):
    nodes = [build_node(f"a{index}") for index in range(1000)]
    cluster = propose_moves(
        FakeCluster(*nodes, *build_deployment("a1 a1 a2", template=HOST_SPREAD_TEMPLATE), rebalance=True), "web-0"
    )
    cluster.select_node = lambda _: actual_node
    (action,) = cluster.run(10).get_actions(phase)
    assert (len(action.predicted_domains[HOSTNAME]), action.reserved_nodes) == (20, ())
    assert actual_node not in action.predicted_domains[HOSTNAME]


def test_replacement_on_equivalent_new_node_is_verified():
    cluster = propose_moves(
        FakeCluster(*build_deployment("a1 a1", template=HOST_SPREAD_TEMPLATE), rebalance=True), "web-0"
    )
    cluster.on_call, cluster.select_node = lambda *_: cluster.put_object(build_node("c3")), lambda _: "c3"
    assert [action.actual_domains for action in cluster.run(10).get_actions("verified")] == [{HOSTNAME: "c3"}]


@pytest.mark.parametrize(("is_ordered", "expected_names"), [(True, []), (False, ["web-19"])])
def test_ordered_stateful_set_with_unready_pod_blocks_eviction(is_ordered, expected_names):
    owner = Owner("StatefulSet", "web", "set")
    workload = Workload(workload_kind="StatefulSet", name="web", namespace="shop", uid="set", replicas=20)
    node_names = ["c1"] * 6 + ["b1"] * 6 + ["a1"] * 8
    pods = [
        build_replica(
            f"web-{ordinal}", node_name, template=SPREAD_TEMPLATE, owner=owner, created_s=ordinal, ready=ordinal != 2
        )
        for ordinal, node_name in enumerate(node_names)
    ]
    cluster = FakeCluster(replace(workload, is_ordered_ready=is_ordered), *pods, rebalance=True)
    assert cluster.run(30).get_evicted_pod_names() == expected_names


@pytest.mark.parametrize(("policy", "is_ordered"), [(None, True), ("OrderedReady", True), ("Parallel", False)])
def test_stateful_set_defaults_to_ordered_ready(policy, is_ordered):
    manifest = build_stateful_set()
    del manifest["spec"]["podManagementPolicy"]
    manifest["spec"] |= {"podManagementPolicy": policy} if policy else {}
    assert convert_dict(manifest).is_ordered_ready == is_ordered


@pytest.mark.parametrize("resource_name", ["pods", "count/pods"])
def test_exceeded_pod_quota_blocks_move(resource_name):
    quota = ResourceQuota(name="team", namespace="shop", hard={resource_name: 2}, used={resource_name: 3})
    cluster = FakeCluster(*build_deployment("a1 a1 a1", template=HOST_SPREAD_TEMPLATE), quota, rebalance=True).run(30)
    assert (cluster.calls, cluster.list_refusal_codes()) == ([], {"quota"})
