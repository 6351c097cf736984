"""A large workload is planned a few moves at a time, and ends as if each plan had been complete."""

import random

import pytest
from msgspec.structs import replace

from tests.support.api_builders import HOSTNAME, WEB, ZONE, build_node, build_pod_spec, build_spread_constraint
from tests.support.plugin_planning import TAINTS, build_policy_text, build_tainted_node
from tests.support.random_clusters import RandomCluster
from tests.support.spread_planning import (
    HARD_SPREAD_SPEC,
    build_filler_pod,
    build_strategy,
    build_web_deployment,
    compute_report,
    list_move_zones,
    list_refusal_codes,
    update_pods,
)
from trimtab.api.annotations import EXEMPT, STEERED
from trimtab.api.objects import NodeAffinityTerm
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.replacement import STEER_WEIGHT
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy_file import parse_policy
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab.descheduling.strategies.node_taints import NodeTaintsStrategy
from trimtab.descheduling.strategies.topology_spread import planner
from trimtab.descheduling.strategies.topology_spread.strategy import TopologySpreadStrategy
from trimtab.descheduling.strategy import PlanningContext
from trimtab.scheduling.cache import get_representative_pods
from trimtab.scheduling.placement_predictor import PlacementPredictor
from trimtab.settings import Settings

NODE_NAMES = [f"{zone}{index}" for zone in "abc" for index in range(10)]
CONTEXT = PlanningContext(can_steer=True)


def build_skewed_cluster(replica_count=600, template=HARD_SPREAD_SPEC):
    """Return 30 nodes, and a Deployment whose pods are spread evenly over zones a and b."""
    pod_nodes = " ".join(NODE_NAMES[index % 20] for index in range(replica_count))
    return [*map(build_node, NODE_NAMES), *build_web_deployment(pod_nodes, template)]


def build_random_cluster(seed):
    """Return 210 pods of two sizes with some exempt, in uneven zones of which one may lack capacity."""
    generator = random.Random(seed)
    keys = (ZONE, HOSTNAME)[: 1 + seed % 2]
    constraints = tuple(build_spread_constraint(key=key, is_hard=generator.random() < 0.5) for key in keys)
    template = build_pod_spec(topology_spread_constraints=constraints)
    pod_nodes = generator.choices(NODE_NAMES, [5] * 10 + [4] * 10 + [3] * 10, k=210)
    objects = build_web_deployment(" ".join(pod_nodes), template)
    exempt_names, small_names = (" ".join(f"web-{index}" for index in generator.sample(range(210), 30)) for _ in "12")
    objects = update_pods(objects, exempt_names, annotations={EXEMPT: "true"})
    objects = update_pods(objects, small_names, spec=replace(template, containers=build_pod_spec(50).containers))
    fillers = [build_filler_pod(name, 3350) for name in NODE_NAMES[20:] if seed % 3 == 0]
    return [*map(build_node, NODE_NAMES), *objects, *fillers]


def rebalance(objects):
    """Execute the next move until there is none. Return the move count and the excess of each constraint."""
    view = ClusterView.from_objects(objects)
    predictor, move_count = PlacementPredictor(view), 0
    strategy = TopologySpreadStrategy(predictor, REBALANCE_POLICY)
    while move := strategy.build_problem(WEB, 0.0).compute_plan(CONTEXT).move:
        move_count += 1
        pod = replace(move.pod, spec=move.replacement.spec, node=move.placement.node_names[0], created_s=move_count)
        view.store_object(pod.kind, pod.namespace, pod.name, pod)
    return move_count, [skew.excess for skew in predictor.cache.get_workload_skews(WEB)]


@pytest.mark.parametrize("seed", [4, *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(5, 12))])
def test_outcome_matches_complete_planning(seed, monkeypatch):
    objects = build_random_cluster(seed)
    outcome = rebalance(objects)
    monkeypatch.setattr(planner, "MAX_FULLY_PLANNED_PODS", len(objects))
    assert outcome == rebalance(objects)


def test_outcome_matches_brute_force_on_small_clusters(monkeypatch):
    monkeypatch.setattr(planner, "MAX_FULLY_PLANNED_PODS", 0)
    for seed in range(1000, 1025):
        cluster = RandomCluster.from_seed(seed, max_pod_count=6)
        objectives = cluster.simulate_rebalancing(seed)
        assert (objectives[-1], len(objectives) - 1) == cluster.find_optimum(), seed


def test_next_moves_start_the_complete_plan_and_need_few_pods():
    problem = build_strategy(ClusterView.from_objects(build_skewed_cluster())).build_problem(WEB, 0.0)
    report, all_moves = problem.compute_reports(CONTEXT)[WEB], problem.compute_moves(CONTEXT)
    assert len(problem.evictable_pods) < 20
    assert len(all_moves) == 200
    assert [move.pod for move in report.moves] == [move.pod for move in all_moves[:4]]
    assert not report.refusals


def test_protected_pods_do_not_hide_evictable_ones():
    names = " ".join(f"web-{index}" for index in range(600) if index != 599)
    report = compute_report(*update_pods(build_skewed_cluster(), names, annotations={EXEMPT: "true"}))
    assert [move.pod.name for move in report.moves] == ["web-599"]


def test_full_zone_is_diagnosed():
    report = compute_report(*build_skewed_cluster(), *(build_filler_pod(name, 4000) for name in NODE_NAMES[20:]))
    assert (list_move_zones(report), list_refusal_codes(report)) == ([], [RefusalCode.NO_CAPACITY])


def test_no_move_is_planned_toward_an_unreachable_gain():
    """Twenty nodes are equally full, and one of those keeps all its pods. Of the empty nodes, one has no capacity."""
    template = build_pod_spec(topology_spread_constraints=(build_spread_constraint(key=HOSTNAME, is_hard=False),))
    names = " ".join(f"web-{index}" for index in range(0, 220, 20))
    objects = update_pods(build_skewed_cluster(220, template), names, annotations={EXEMPT: "true"})
    assert compute_report(*objects).moves
    assert not compute_report(*objects, build_filler_pod("c0", 4000)).moves


def test_dry_run_proceeds_beyond_the_first_moves():
    predictor = PlacementPredictor(ClusterView.from_objects(build_skewed_cluster(210)))
    problem = TopologySpreadStrategy(predictor, REBALANCE_POLICY, Settings(dry_run=True)).build_problem(WEB, 0.0)
    uids = [move.pod.uid for move in problem.compute_moves(CONTEXT)]
    assert set(uids) <= {pod.uid for pod in problem.evictable_pods}
    assert problem.compute_plan(CONTEXT._replace(simulated_pod_uids=uids[:-1])).move.pod.uid == uids[-1]
    assert problem.compute_plan(CONTEXT._replace(simulated_pod_uids=uids)).move is None


def test_steering_terms_do_not_split_an_equivalence_class():
    def steer_pod(pod):
        term = NodeAffinityTerm(build_selector(labels={HOSTNAME: pod.node}), weight=STEER_WEIGHT)
        return replace(pod, spec=replace(pod.spec, preferred_node_affinity=(term,)), annotations={STEERED: "true"})

    first_pod, *other_pods = build_web_deployment()[2:]
    assert len(get_representative_pods([first_pod, *map(steer_pod, other_pods)])) == 1


def test_gain_beyond_the_capacity_of_many_nodes_plans_no_move():
    """The 110 full nodes could all lose a pod only if each of the 110 empty ones had capacity."""
    names = [f"a{index}" for index in range(220)]
    template = build_pod_spec(topology_spread_constraints=(build_spread_constraint(key=HOSTNAME),))
    objects = [*map(build_node, names), *build_web_deployment(" ".join(names[:110] * 2), template)]
    report = compute_report(*objects, *(build_filler_pod(name, 4000) for name in names[110:113]))
    assert not report.moves and report.refusals


def build_tainted_cluster():
    """Return 250 pods on tainted nodes, and capacity for 40 elsewhere."""
    deployment = build_web_deployment(" ".join(NODE_NAMES[:10] * 25), build_pod_spec())
    return [*map(build_tainted_node, NODE_NAMES[:10]), build_node("b0"), *deployment]


def build_taint_problem(objects):
    policy = parse_policy(build_policy_text({TAINTS: {}}))
    return NodeTaintsStrategy(PlacementPredictor(ClusterView.from_objects(objects)), policy).build_problem(WEB, 0.0)


def test_pod_strategy_plans_few_moves_but_counts_every_violation():
    problem = build_taint_problem(build_tainted_cluster())
    report, all_moves = problem.compute_reports(CONTEXT)[WEB], problem.compute_moves(CONTEXT)
    assert (len(problem.evictable_pods), report.violations[0].pod_count, len(all_moves)) == (8, 250, 40)
    assert [move.pod for move in report.moves] == [move.pod for move in all_moves[:8]]


def test_pod_strategy_looks_beyond_pods_that_do_not_fit():
    objects = update_pods(update_pods(build_tainted_cluster(), pvc_names=("unbound",)), "web-99", pvc_names=())
    problem = build_taint_problem(objects)
    assert problem.compute_plan(CONTEXT).move.pod.name == "web-99"
    assert [move.pod.name for move in problem.compute_reports(CONTEXT)[WEB].moves] == ["web-99"]
