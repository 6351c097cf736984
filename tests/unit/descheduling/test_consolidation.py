"""The plans of HighNodeUtilization and `--consolidate`. Nodes have 4 CPUs, and a zone is a name's first letter."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    WEB,
    ZONE,
    build_deployment,
    build_node,
    build_nodes,
    build_pod_spec,
    build_replica,
    build_spread_constraint,
)
from tests.support.consolidation import (
    build_app,
    build_filler,
    build_low_arguments,
    build_policy,
    list_moves,
    plan_nodes,
)
from tests.support.plugin_planning import ANTI_AFFINITY, NOW_S, TAINTS, build_anti_affinity, build_tainted_node
from tests.support.sizing_fixture import build_container_recommendation
from tests.support.surge_cluster import build_surge_deployment
from trimtab.api.annotations import DO_NOT_DISRUPT, EXEMPT, PAUSED, SCALE_DOWN_DISABLED
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import (
    Container,
    HostPort,
    NodeAffinityTerm,
    Owner,
    PodAffinityTerm,
    Taint,
)
from trimtab.api.policy import PodDisruptionBudget
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView

WEB_SELECTOR = build_selector(labels={"app": "web"})
FOUR_NODES = [*build_nodes("a1 a2 b1 b2"), build_filler("a1"), build_filler("b1")]
BOTH_MOVES = [("a2", "a1"), ("b2", "b1")]


def build_high_policy(cpu=25, **arguments):
    return build_policy(HighNodeUtilization={"thresholds": {"cpu": cpu}, **arguments})


def list_codes(plan):
    return {refusal.code for _, refusal in plan.refusals}


def test_nodes_with_fewest_pods_are_freed_when_all_are_underutilized():
    objects = [
        *build_nodes("a1 a2 b1 b2"),
        *build_app("a1 b1"),
        *build_app("a1 b1", app="api"),
        *build_app("a2 b2", app="auth"),
    ]
    plan = plan_nodes(objects, policy=build_high_policy())
    assert (sorted(plan.freed_nodes), list_moves(plan)) == (["a2", "b2"], BOTH_MOVES)


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [
        ({}, 2),
        ({"cpu": 5}, 0),
        ({"numberOfNodes": 1}, 2),
        ({"numberOfNodes": 2}, 0),
        ({"evictableNamespaces": {"exclude": ["shop"]}}, 0),
        ({"evictionModes": ["OnlyThresholdingResources"]}, 2),
    ],
)
def test_arguments_select_nodes_and_pods(arguments, expected_count):
    plan = plan_nodes([*FOUR_NODES, *build_app("a2 b2")], policy=build_high_policy(**arguments))
    assert len(plan.freed_nodes) == expected_count


def test_only_thresholding_resources_spares_pod_without_such_request():
    objects = [*FOUR_NODES, *build_app("a2 b2", None)]
    assert plan_nodes(objects, policy=build_high_policy()).moves
    assert not plan_nodes(objects, policy=build_high_policy(evictionModes=["OnlyThresholdingResources"])).moves


@pytest.mark.parametrize(("percent", "expected_count"), [(90, 2), (89, 0)])
def test_destination_stays_within_max_utilization(percent, expected_count):
    plan = plan_nodes([*FOUR_NODES, *build_app("a2 b2", 1600)], max_node_utilization_percent=percent)
    assert len(plan.moves) == expected_count


def test_pooled_capacity_is_not_enough():
    objects = [
        *build_nodes("a1 a2 b1 c1"),
        build_filler("a1", 3000),
        build_filler("a2", 3000),
        *build_app("b1 c1", 900),
    ]
    plan = plan_nodes(objects, policy=build_high_policy())
    assert (plan.moves, list_codes(plan)) == ([], {"no-room"})


@pytest.mark.parametrize(("running", "recommended", "expected_count"), [(1900, 400, 2), (400, 1900, 0)])
def test_plan_uses_size_of_replacement(running, recommended, expected_count):
    recommendations = (build_container_recommendation(f"{recommended}m/128Mi"),)
    vpa = VerticalPodAutoscaler(
        name="web", namespace="shop", uid="vpa", target=WEB, update_mode="Initial", recommendations=recommendations
    )
    assert len(plan_nodes([*FOUR_NODES, *build_app("a2 b2", running), vpa]).moves) == expected_count


@pytest.mark.parametrize(
    ("objects", "expected_code"),
    [
        ([build_filler("a2", 100)], "no-owner"),
        (build_app("a2", app="single"), "too-few-replicas"),
        (build_deployment("a1 a2", app="db", annotations={EXEMPT: "true"}), "exempt"),
        (build_deployment("a1 a2", app="db", annotations={PAUSED: "true"}), "paused"),
        (build_deployment("a1 a2", app="dns", namespace="kube-system"), "needs-steering"),
        (build_deployment("a1 a2", app="db", is_rolling_out=True), "rollout"),
        (
            [
                *build_deployment("a1 a2", app="db"),
                PodDisruptionBudget(
                    name="db", namespace="shop", selector=build_selector(labels={"app": "db"}), min_available=2
                ),
            ],
            "pdb",
        ),
    ],
)
def test_one_unmovable_pod_keeps_whole_node(objects, expected_code):
    plan = plan_nodes([*FOUR_NODES, *build_app("a2 b2"), *objects], policy=build_high_policy())
    assert plan.freed_nodes == ["b2"]
    assert list_codes(plan) == {expected_code}


def test_daemon_set_and_static_pods_stay():
    owners = Owner("DaemonSet", "agent", "agent"), Owner("Node", "a2", "node-a2")
    pods = [build_replica(owner.kind, "a2", app="agent", owner=owner) for owner in owners]
    assert list_moves(plan_nodes([*FOUR_NODES, *build_app("a2 b2"), *pods])) == BOTH_MOVES


@pytest.mark.parametrize(
    "fields",
    [
        {"annotations": {DO_NOT_DISRUPT: "true"}},
        {"annotations": {SCALE_DOWN_DISABLED: "true"}},
        {"created_s": NOW_S - 599},
        {"taints": (Taint("DeletionCandidateOfClusterAutoscaler", "", "PreferNoSchedule"),)},
    ],
)
def test_protected_node_is_not_emptied(fields):
    assert plan_nodes([*FOUR_NODES, build_node("a2", **fields), *build_app("a2 b2")]).freed_nodes == ["b2"]


def test_policy_plugin_empties_young_node():
    objects = [*FOUR_NODES, build_node("a2", created_s=NOW_S), *build_app("a2 b2")]
    assert len(plan_nodes(objects, policy=build_high_policy()).freed_nodes) == 2


def test_consolidate_keeps_protections_of_policy():
    policy = build_policy(evictor={"labelSelector": {"matchLabels": {"movable": "yes"}}}, RemoveDuplicates={})
    assert not plan_nodes([*FOUR_NODES, *build_app("a2 b2")], policy=policy, consolidate=True).moves


@pytest.mark.parametrize(
    "plugins",
    [
        {"RemoveDuplicates": {"namespaces": {"exclude": ["shop"]}}},
        {
            "RemoveDuplicates": {},
            "HighNodeUtilization": {"thresholds": {"cpu": 20}, "evictableNamespaces": {"exclude": ["shop"]}},
        },
    ],
)
def test_consolidate_keeps_excluded_namespaces_of_policy(plugins):
    assert not plan_nodes([*FOUR_NODES, *build_app("a2 b2")], policy=build_policy(**plugins), consolidate=True).moves


@pytest.mark.parametrize(("plugin", "expected_moves"), [("RemoveFailedPods", []), ("RemoveDuplicates", BOTH_MOVES)])
def test_protection_disabled_for_failed_pods_still_applies_to_consolidate(plugin, expected_moves):
    policy = build_policy(evictor={"evictLocalStoragePods": True}, **{plugin: {}})
    objects = [*FOUR_NODES, *build_app("a2 b2", has_local_storage=True)]
    assert list_moves(plan_nodes(objects, policy=policy, consolidate=True)) == expected_moves


@pytest.mark.parametrize(("filler_millicores", "expected_node"), [(2000, "a1"), (3900, "a3")])
def test_pod_leaves_tainted_node_for_empty_one_only_if_others_are_full(filler_millicores, expected_node):
    nodes = [*build_nodes("a1 a3"), build_tainted_node("a2"), build_filler("a1", filler_millicores)]
    plan = plan_nodes([*nodes, *build_app("a2")], policy=build_policy(**{TAINTS: {}}), consolidate=True)
    assert list_moves(plan) == [("a2", expected_node)]


def test_pod_with_anti_affinity_conflict_may_use_empty_node():
    pods = build_app("a1 a1", pod_affinity_terms=(build_anti_affinity("web"),))
    plan = plan_nodes([*build_nodes("a1 a2"), *pods], policy=build_policy(**{ANTI_AFFINITY: {}}), consolidate=True)
    assert list_moves(plan) == [("a1", "a2")]


def test_utilization_limit_does_not_keep_zone_constraint_violated():
    nodes = [*build_nodes("a1 a2 b1"), build_filler("a1"), build_filler("a2"), build_filler("b1", 3500)]
    pods = build_app("a1 a1", topology_spread_constraints=(build_spread_constraint("web", ZONE, is_hard=False),))
    assert list_moves(plan_nodes([*nodes, *pods], rebalance=True)) == [("a1", "b1")]


@pytest.mark.parametrize(
    ("nodes", "web_nodes", "expected_moves"),
    [
        ("a1 a2 b1", "a2 b1", [("a2", "a1")]),  # Zone b keeps its pod.
        ("c1 a1 b1", "a1 b1 b1", [("a1", "c1")]),  # Another zone is as good.
        ("a1 a2", "a1 a2", []),  # Several nodes stay several.
        ("a1 b1", "b1 b1", [("b1", "a1")] * 2),  # One node may stay one.
    ],
)
def test_workload_keeps_zone_count_and_several_nodes(nodes, web_nodes, expected_moves):
    assert (
        list_moves(plan_nodes([*build_nodes(nodes), build_filler(nodes[:2]), *build_app(web_nodes)])) == expected_moves
    )


@pytest.mark.parametrize(
    "spec_fields",
    [
        {"pod_affinity_terms": (PodAffinityTerm(HOSTNAME, WEB_SELECTOR, True),)},
        {"pod_affinity_terms": (PodAffinityTerm(HOSTNAME, WEB_SELECTOR, True, weight=1),)},
        {"topology_spread_constraints": (build_spread_constraint(key=HOSTNAME, is_hard=False),)},
        {"containers": (Container("app", host_ports=(HostPort(80),)),)},
    ],
)
def test_replicas_that_repel_each_other_get_separate_nodes(spec_fields):
    objects = [*build_nodes("a1 a2 a3 a4 a5"), build_filler("a1"), build_filler("a2")]
    plan = plan_nodes([*objects, *build_app("a3 a4 a5", **spec_fields)])
    assert sorted(target for _, target in list_moves(plan)) == ["a1", "a2"]


def test_required_pod_affinity_restricts_destination():
    term = PodAffinityTerm(ZONE, build_selector(labels={"app": "db"}))
    objects = [
        *FOUR_NODES,
        build_replica("db", "b1", app="db", owner=None),
        *build_app("b2 b2", pod_affinity_terms=(term,)),
    ]
    assert list_moves(plan_nodes(objects)) == [("b2", "b1")] * 2


def test_preferred_node_is_not_left():
    term = NodeAffinityTerm(build_selector(labels={HOSTNAME: "a2"}), weight=1)
    assert not plan_nodes([*FOUR_NODES, *build_app("a2 a2", preferred_node_affinity=(term,))]).moves


def test_node_that_pending_pod_would_take_is_not_emptied():
    pending_pod = build_replica("big", "", app="big", template=build_pod_spec(3900), owner=None, phase="Pending")
    assert not plan_nodes([*FOUR_NODES, *build_app("a2 b2"), pending_pod]).moves


def test_consolidation_creates_no_duplicates():
    objects = [*build_nodes("a1 a2 a3"), build_filler("a1"), *build_app("a1 a2 a3")]
    assert plan_nodes(objects).moves
    assert not plan_nodes(objects, policy=build_policy(RemoveDuplicates={}), consolidate=True).moves


def test_empty_node_is_refilled_only_without_consolidation():
    objects = [*build_nodes("a1 a2"), build_filler("a1"), *build_app("a1 a1")]
    for policy in (build_policy(RemoveDuplicates={}), build_policy(LowNodeUtilization=build_low_arguments())):
        assert plan_nodes(objects, policy=policy).moves
        assert not plan_nodes(objects, policy=policy, consolidate=True).moves


def test_spread_may_use_zone_that_has_only_empty_nodes():
    objects = [
        *build_nodes("a1 b1 c1"),
        *build_app("a1 a1 b1 b1", topology_spread_constraints=(build_spread_constraint(),)),
    ]
    assert [target for _, target in list_moves(plan_nodes(objects, rebalance=True))] == ["c1"]


@pytest.mark.parametrize(("target", "expected_count"), [(60, 2), (59, 0)])
def test_consolidation_stays_within_targets_of_low_utilization(target, expected_count):
    view = ClusterView.from_objects([*FOUR_NODES, *build_app("a2 b2")])
    settings = {"policy": build_policy(LowNodeUtilization=build_low_arguments(target=target)), "consolidate": True}
    assert len(plan_nodes(view, **settings).moves) == expected_count
    assert not plan_nodes(view, **settings).moves


def test_large_cluster_leaves_enough_destinations_for_sampling():
    """With 150 nodes, the scheduler scores 100, and could miss a single destination."""
    nodes = [build_node(f"a{index}") for index in range(150)]
    for destination_count, expected_count in ((2, 0), (20, 2)):
        fillers = [build_filler(f"a{index}", 2000 if index <= destination_count else 3500) for index in range(1, 150)]
        assert len(plan_nodes([*nodes, *fillers, *build_app("a0 a0")]).moves) == expected_count


@pytest.mark.parametrize(("max_surge", "expected_nodes"), [(1, ["a2"]), (0, [])])
def test_surge_lifts_min_replicas(max_surge, expected_nodes):
    objects = [*build_nodes("a1 a2"), build_filler("a1"), *build_surge_deployment("a2", max_surge=max_surge)]
    assert plan_nodes(objects, surge=True).freed_nodes == expected_nodes


def test_cordoned_node_is_no_destination():
    nodes = [replace(node, cordoned=node.name == "a1") for node in build_nodes("a1 a2")]
    assert not plan_nodes([*nodes, build_filler("a1"), *build_app("a2 a2")]).moves
