"""The plans of LowNodeUtilization. Nodes have 4 CPUs, and a zone is a name's first letter."""

import pytest

from tests.support.api_builders import HOSTNAME, build_node, build_nodes, build_spread_constraint
from tests.support.consolidation import (
    build_app,
    build_filler,
    build_low_arguments,
    build_policy,
    list_moves,
    plan_nodes,
)
from tests.support.plugin_planning import ALL_CONSTRAINTS, build_tainted_node
from trimtab.api.objects import Toleration
from trimtab.cluster.selectors import build_selector

BUSY_NODE = [*build_nodes("a1 b1 c1"), *build_app("a1 " * 9)]


def plan_low(objects, **arguments):
    return plan_nodes(objects, policy=build_policy(LowNodeUtilization=build_low_arguments(**arguments)))


def test_overutilized_node_is_brought_to_target():
    plan = plan_low(BUSY_NODE)
    assert list_moves(plan) == [("a1", "b1")] * 2 + [("a1", "c1")] * 2
    assert {move.strategy for move in plan.moves} == {"LowNodeUtilization"}
    assert not plan.freed_nodes


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [
        ({"target": 90}, 0),
        ({"numberOfNodes": 1}, 4),
        ({"numberOfNodes": 2}, 0),
        ({"evictionLimits": {"node": 3}}, 3),
        ({"evictionLimits": {"node": 0}}, 0),
        ({"evictableNamespaces": {"exclude": ["shop"]}}, 0),
        ({"resource": "pods", "threshold": 1, "target": 7}, 2),
        ({"useDeviationThresholds": True, "threshold": 10, "target": 10}, 5),  # The mean is 30%.
        ({"useDeviationThresholds": True, "threshold": 10, "target": 60}, 0),
    ],
)
def test_arguments_determine_eviction_count(arguments, expected_count):
    assert len(plan_low(BUSY_NODE, **arguments).moves) == expected_count


def test_one_large_pod_moves_instead_of_several_small_ones():
    objects = [*build_nodes("a1 a2"), *build_app("a1 " * 6, 200), *build_app("a1 a1", 900, app="api")]
    assert [move.workload.name for move in plan_low(objects, target=55).moves] == ["api"]


def test_lower_priority_moves_first():
    objects = [*build_nodes("a1 a2"), *build_app("a1 a1 a1", priority=10), *build_app("a1 a1 a1", app="batch")]
    assert [move.workload.name for move in plan_low(objects).moves] == ["batch"]


@pytest.mark.parametrize(
    ("objects", "expected_code"),
    [
        ([*build_nodes("a1 a2 b1"), *build_app("a1 a2", 3000)], "no-room"),
        (
            [*build_nodes("a1 b1"), *build_app("a1 " * 8, node_selector=build_selector(labels={HOSTNAME: "a1"}))],
            "node-affinity",
        ),
        ([*build_nodes("a1 b1"), build_filler("a1", 3000), *build_app("a1 a1", None)], "no-owner"),
    ],
)
def test_useless_eviction_is_reported_instead(objects, expected_code):
    plan = plan_low(objects)
    assert (plan.moves, {refusal.code for _, refusal in plan.refusals}) == ([], {expected_code})


def test_cordoned_node_is_not_underutilized():
    plan = plan_low([build_node("a1"), build_node("b1", cordoned=True), *build_app("a1 " * 9)])
    assert not plan.moves
    assert all(violation.is_spread for violation in plan.violations)


def test_vetoed_pod_does_not_hide_spread_move_of_its_sibling():
    """Only a move off a1 would leave an underutilized node beside the overutilized b1."""
    constraints = (build_spread_constraint("web", is_hard=False),)
    fillers = [build_filler("a1", 500), build_filler("a2", 1000), build_filler("b1", 1800)]
    policy = build_policy(**ALL_CONSTRAINTS, LowNodeUtilization=build_low_arguments())
    for node_names in ("a1 a2", "a2 a1"):
        pods = build_app(node_names, topology_spread_constraints=constraints)
        assert list_moves(plan_nodes([*build_nodes("a1 a2 b1"), *fillers, *pods], policy=policy)) == [("a2", "b1")]


@pytest.mark.parametrize("plugins", [{"LowNodeUtilization": build_low_arguments()}, {"RemoveDuplicates": {}}])
@pytest.mark.parametrize(("taint_key", "expected_count"), [("karpenter.sh/disrupted", 0), ("dedicated", 4)])
def test_pod_that_tolerates_every_taint_is_not_moved_to_drained_node(plugins, taint_key, expected_count):
    pods = build_app("a1 " * 9, tolerations=(Toleration(operator="Exists"),))
    plan = plan_nodes([build_node("a1"), build_tainted_node("b1", taint_key), *pods], policy=build_policy(**plugins))
    assert len(plan.moves) == expected_count


def test_other_strategy_takes_no_node_past_target():
    objects = [*build_nodes("a1 a2 a3"), build_filler("a2", 1900), *build_app("a1 a1")]
    policy = build_policy(RemoveDuplicates={}, LowNodeUtilization=build_low_arguments())
    assert [move.placement.acceptable_nodes.tolist() for move in plan_nodes(objects, policy=policy).moves] == [
        [False, False, True]
    ]
