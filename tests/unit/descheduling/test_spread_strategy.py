"""When the topology spread strategy plans moves, for which workloads, and what it reports otherwise."""

from collections import Counter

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
)
from tests.support.spread_planning import (
    HARD_SPREAD_SPEC,
    add_pod_labels,
    build_filler_pod,
    build_nodes_with_zone_c_capacity,
    build_spread_spec,
    build_strategy,
    build_web_deployment,
    compute_report,
    compute_workload_report,
    list_move_zones,
    list_refusal_codes,
    update_pods,
)
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.api.objects import (
    Owner,
    Taint,
    TopologySpreadConstraint,
    Workload,
    WorkloadId,
)
from trimtab.api.policy import PodDisruptionBudget
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy import DeschedulerPolicy, DeschedulerProfile
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab.descheduling.strategy import EvictionPlan, PlanningContext

API = WorkloadId("shop", "Deployment", "api")
TIER_SELECTOR = build_selector(labels={"tier": "front"})


def apply_cluster_plan(*objects):
    """Return the number of moves, and the resulting pod count for each "APP-ZONE"."""
    view = ClusterView.from_objects(objects)
    moves = plan_cluster(view, REBALANCE_POLICY, 0.0).moves
    pods = view.get_namespace("shop").pods.values()
    return len(moves), Counter(f"{pod.labels['app']}-{pod.node[:1]}" for pod in pods)


def build_shared_selector_cluster():
    template = build_pod_spec(topology_spread_constraints=(TopologySpreadConstraint(ZONE, selector=TIER_SELECTOR),))
    deployments = [
        *build_web_deployment("a1 " * 6, template),
        *build_deployment("b1 " * 6, app="api", template=template),
    ]
    return [*build_nodes(), *add_pod_labels(deployments, tier="front")]


def compute_plan(objects, workload=WEB, **context_fields):
    problem = build_strategy(ClusterView.from_objects(objects)).build_problem(workload, 0.0)
    return problem.compute_plan(PlanningContext(can_steer=True, **context_fields))


def test_rollout_defers_moves_until_complete():
    report = compute_report(*build_nodes(), *build_web_deployment("a1 a1 a2 b1 b2", is_rolling_out=True))
    assert list_refusal_codes(report) == ["rollout"]
    assert list_move_zones(compute_report(*build_nodes(), *build_web_deployment("a1 a1 a2 b1 b2"))) == ["ac"]


def test_missing_replica_defers_moves():
    report = compute_report(*build_nodes(), *build_web_deployment("a1 a2 b1 b2", replicas=5))
    assert list_refusal_codes(report) == ["scaling"]


def test_pending_pod_during_zone_outage_defers_moves():
    failed_node = build_node("c1", ready=False, taints=(Taint("node.kubernetes.io/unreachable", "", "NoSchedule"),))
    deployment = update_pods(build_web_deployment("a1 a1 a1 b1 b1"), "web-4", node="", unschedulable_message="0/3")
    report = compute_report(*build_nodes("a1 b1"), failed_node, *deployment)
    assert (report.moves, list_refusal_codes(report)) == ((), ["pending"])


def test_terminating_pods_are_not_counted():
    old_pods = [build_replica(f"old-{index}", "a1", template=HARD_SPREAD_SPEC, terminating=True) for index in range(3)]
    assert compute_report(*build_nodes(), *build_web_deployment("a1 a2 b1 b2 c1 c2"), *old_pods).violations == ()


@pytest.mark.parametrize(
    ("owner_kind", "template"), [("Job", HARD_SPREAD_SPEC), ("Job", build_pod_spec()), ("ReplicaSet", build_pod_spec())]
)
def test_job_and_unconstrained_pods_are_counted_but_not_moved(owner_kind, template):
    replicas = None if owner_kind == "Job" else 4
    workload = Workload(workload_kind=owner_kind, name="other", namespace="shop", uid="other", replicas=replicas)
    owner = Owner(owner_kind, workload.name, workload.uid)
    other_pods = [build_replica(f"other-{index}", "a1", template=template, owner=owner) for index in range(4)]
    view = ClusterView.from_objects([*build_nodes(), *build_web_deployment("a2 a2 b1 c1"), workload, *other_pods])
    cluster_plan = plan_cluster(view, REBALANCE_POLICY, 0.0)
    assert cluster_plan.violations[0].domain_pod_counts == {"a": 6, "b": 1, "c": 1}
    assert sorted(move.pod.name for move in cluster_plan.moves) == ["web-0", "web-1"]


def test_pods_blocked_by_hard_constraint_are_reported_with_remedy():
    deployment = update_pods(build_web_deployment("a1 b1 c1 c1 c1"), "web-2 web-3 web-4", node="")
    report = compute_report(*build_nodes_with_zone_c_capacity(0), *deployment)
    (violation,) = report.violations
    assert (violation.pending_pod_count, violation.skew, report.moves) == (3, 1, ())
    assert "3 pods Pending" in violation.reason and "ScheduleAnyway" in violation.reason


def test_default_constraints_are_reported_but_enforced_only_on_opt_in():
    objects = [*build_nodes(), *build_web_deployment("a1 a2 " * 6, build_pod_spec())]
    report = compute_report(*objects)
    assert [
        (violation.topology_key, violation.max_skew, violation.is_default_constraint) for violation in report.violations
    ] == [(HOSTNAME, 3, True), (ZONE, 5, True)]
    assert (report.moves, list_refusal_codes(report)) == ((), ["policy"])
    view = ClusterView.from_objects(objects)
    policy = DeschedulerPolicy(profiles=(DeschedulerProfile(includes_default=True),))
    assert len(plan_cluster(view, policy, 0.0).moves) == 5
    assert plan_cluster(view, policy, 0.0).violations == []


def test_violation_lists_each_protected_pod_with_its_protection():
    deployment = build_web_deployment(template=replace(HARD_SPREAD_SPEC, has_local_storage=True))
    (violation,) = compute_report(*build_nodes(), *deployment).violations
    assert [refusal.pod for refusal in violation.refusals] == [f"web-{index}" for index in range(6)]
    assert all("PodsWithLocalStorage" in refusal.reason for refusal in violation.refusals)


def test_violation_is_only_reported_without_policy():
    report = compute_report(*build_nodes(), *build_web_deployment(), policy=None)
    assert (len(report.violations), report.moves, list_refusal_codes(report)) == (1, (), ["no-policy"])


@pytest.mark.parametrize(
    ("pdb_fields", "expected_move_count"),
    [({"min_available": 5}, 2), ({"min_available": "90%"}, 0), ({"max_unavailable": 0}, 0)],
)
def test_pdb_prevents_moves_only_if_it_never_allows_disruption(pdb_fields, expected_move_count):
    selector = build_selector(labels={"app": "web"})
    pdb = PodDisruptionBudget(name="web", namespace="shop", selector=selector, **pdb_fields)
    assert len(compute_report(*build_nodes(), *build_web_deployment(), pdb).moves) == expected_move_count


def test_workloads_with_shared_selector_are_planned_together():
    objects = build_shared_selector_cluster()
    assert apply_cluster_plan(*objects) == (4, {"web-a": 4, "web-c": 2, "api-b": 4, "api-c": 2})
    report = compute_report(*objects)
    assert (report.moves, list_refusal_codes(report)) == ((), ["waiting"])


def test_plan_returns_move_of_other_workload_as_follow_up():
    objects = build_shared_selector_cluster()
    plan = compute_plan(objects)
    assert (plan.move, plan.refusal.code, plan.follow_up.workload) == (None, "waiting", API)
    assert compute_plan(objects, API).move.pod == plan.follow_up.pod


def test_plan_skips_moves_that_dry_run_has_simulated():
    objects = [*build_nodes(), *build_web_deployment()]
    first_uid, second_uid = (move.pod.uid for move in compute_report(*objects).moves)
    assert compute_plan(objects, simulated_pod_uids={first_uid}).move.pod.uid == second_uid
    assert compute_plan(objects, simulated_pod_uids={first_uid, second_uid}) == EvictionPlan()


def test_move_never_worsens_constraint_of_other_workload():
    tier_constraint = TopologySpreadConstraint(ZONE, selector=TIER_SELECTOR, is_hard=False)
    api_template = build_pod_spec(topology_spread_constraints=(tier_constraint,))
    deployments = [*build_web_deployment("a1 a1"), *build_deployment("b1 b1", app="api", template=api_template)]
    report = compute_report(*build_nodes("a1 b1"), *add_pod_labels(deployments, tier="front"))
    assert (list_move_zones(report), list_refusal_codes(report)) == ([], ["worsens"])


def test_hard_constraint_gets_scarce_capacity_before_soft_constraint():
    api_deployment = build_deployment("a1 a2 b1 b2", app="api", template=build_spread_spec("api", is_hard=False))
    move_count, pod_counts = apply_cluster_plan(
        *build_nodes_with_zone_c_capacity(1), *api_deployment, *build_web_deployment("a1 a2 b1 b2")
    )
    assert (move_count, pod_counts["web-c"], pod_counts["api-c"]) == (1, 1, 0)


def test_capacity_released_by_one_workload_is_used_by_another():
    api_deployment = build_deployment("a1 a1", app="api", template=build_spread_spec("api"))
    move_count, pod_counts = apply_cluster_plan(
        *build_nodes("a1 b1"), build_filler_pod("b1", 3800), *api_deployment, *build_web_deployment("b1 b1")
    )
    assert (move_count, pod_counts["api-b"], pod_counts["web-a"]) == (2, 1, 1)


def test_strategy_follows_node_and_capacity_changes():
    view = ClusterView.from_objects([*build_nodes("a1 a2 b1 b2"), *build_web_deployment()])
    strategy, move_counts = build_strategy(view), []
    for kube_object in (
        build_node("c1"),
        build_filler_pod("c1", 3900),
        build_node("c1", cordoned=True),
        build_node("c1", cpu_millicores=8000),
    ):
        view.store_object(kube_object.kind, kube_object.namespace, kube_object.name, kube_object)
        move_counts.append(len(compute_workload_report(strategy).moves))
    assert move_counts == [2, 1, 0, 2]
