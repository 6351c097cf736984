"""The move search finds the shortest sequence that minimizes the excess skew."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    ZONE,
    build_node,
    build_nodes,
    build_pod_spec,
    build_spread_constraint,
)
from tests.support.random_clusters import ALL_ZONES, ConstraintModel, PodModel, RandomCluster
from tests.support.spread_planning import (
    HARD_SPREAD_SPEC,
    build_filler_pod,
    build_spread_spec,
    build_web_deployment,
    compute_report,
    list_move_zones,
    update_pods,
)
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.api.annotations import EXEMPT
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY


@pytest.mark.parametrize("first_seed", range(1000, 1200, 50))
def test_search_matches_brute_force_on_random_clusters(first_seed):
    for seed in range(first_seed, first_seed + 50):
        cluster = RandomCluster.from_seed(seed, max_pod_count=6)
        view, optimum = cluster.build_view(), cluster.find_optimum()
        moves = plan_cluster(view, REBALANCE_POLICY, 0.0).moves
        final_nodes = [pod.node for pod in view.get_namespace("shop").pods.values()]
        assert (cluster.compute_objective(final_nodes), len(moves)) == optimum, seed
        assert plan_cluster(view, REBALANCE_POLICY, 0.0).moves == [], seed
        objectives = cluster.simulate_rebalancing(seed)
        assert (objectives[-1], len(objectives) - 1) == optimum, seed
        *earlier_objectives, final_objective = cluster.simulate_rebalancing(seed, can_steer=False)
        assert not earlier_objectives or final_objective < earlier_objectives[-1], seed


def test_tie_between_zone_and_node_costs_resolves_to_one_zone():
    free_capacities = {"a0": 0, "a1": 3, "a2": 0, "b0": 30, "b1": 0, "b2": 30, "c0": 0, "c1": 1, "c2": 30, "c3": 3}
    free_capacities |= {"d0": 3, "d1": 3, "d2": 30, "d3": 30, "d4": 0, "d5": 3}
    pod_nodes = ["d1", "d3", "c0", "c2", "d1", "c2", "d2", "c2", "c2", "c0", "a0", "a0", "c2", "c0", "d4", "d4"]
    cluster = RandomCluster(
        pod_capacities={node: free_count + pod_nodes.count(node) for node, free_count in free_capacities.items()},
        tainted_nodes=set(),
        constraints=[ConstraintModel(key, max_skew=1, is_hard=False, min_domains=1) for key in (ZONE, HOSTNAME)],
        pods=[PodModel(node, ALL_ZONES, "web") for node in pod_nodes],
        has_anti_affinity=False,
    )
    for move in plan_cluster(cluster.build_view(), REBALANCE_POLICY, 0.0).moves:
        assert len({node_name[0] for node_name in move.placement.node_names}) == 1


def test_move_without_immediate_gain_requires_feasible_next_move():
    objects = [*build_nodes("a1 b1 c1 d1"), *build_web_deployment("a1 a1 b1 b1")]
    assert list_move_zones(compute_report(*objects)) == ["ac", "bd"]
    objects = [*update_pods(objects, "web-2 web-3", annotations={EXEMPT: "true"}), build_filler_pod("d1", 4000)]
    assert list_move_zones(compute_report(*objects)) == []


def test_search_stops_at_max_skew():
    deployment = build_web_deployment("a1 " * 9, build_spread_spec(max_skew=3))
    assert len(compute_report(*build_nodes(), *deployment).moves) == 4


def test_victims_are_ordered_by_resize_then_priority_then_age():
    objects = [*build_nodes(), *update_pods(build_web_deployment("a1 a1 a1 b1 b1"), "web-1", created_s=9.0)]
    assert compute_report(*objects).moves[0].pod.name == "web-1"
    objects = update_pods(objects, "web-2", spec=replace(HARD_SPREAD_SPEC, priority=-5))
    assert compute_report(*objects).moves[0].pod.name == "web-2"
    assert compute_report(*objects, resize_pod_uids={"shop-web-0"}).moves[0].pod.name == "web-0"


def test_thousand_replicas_move_at_most_once():
    node_names = [f"{'abc'[index % 3]}{index}" for index in range(1000)]
    constraints = (build_spread_constraint(key=HOSTNAME), build_spread_constraint())
    template = build_pod_spec(topology_spread_constraints=constraints)
    objects = [*map(build_node, node_names), *build_web_deployment(" ".join(node_names[:200] * 5), template)]
    moves = plan_cluster(ClusterView.from_objects(objects), REBALANCE_POLICY, 0.0).moves
    assert len(moves) == len({move.placement.node_names[0] for move in moves}) == 800
