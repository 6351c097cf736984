"""The plugins that move a pod to a better node, with the cases in which the descheduler evicts in vain."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import (
    WEB,
    ZONE,
    build_deployment,
    build_node,
    build_nodes,
    build_pod_spec,
    build_replica,
    build_spread_constraint,
)
from tests.support.plugin_planning import (
    ALL_CONSTRAINTS,
    ANTI_AFFINITY,
    BOTH_AFFINITY_TYPES,
    DUPLICATES,
    LIFETIME,
    NODE_AFFINITY,
    TAINTS,
    build_anti_affinity,
    build_node_term,
    build_policy_text,
    build_tainted_node,
    count_refusal_codes,
    list_moves,
    plan_objects,
)
from tests.support.spread_planning import HARD_SPREAD_SPEC, build_filler_pod, update_pods
from trimtab.api.annotations import STEERED
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import Owner, Toleration
from trimtab.api.records import Action
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.plugin_arguments import PREFERRED_AFFINITY, REQUIRED_AFFINITY
from trimtab.descheduling.policy_file import parse_policy
from trimtab.descheduling.registry import build_strategies, verify_move_outcome
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.placement_predictor import PlacementPredictor
from trimtab.settings import Settings

PREFERRING_SPEC = build_pod_spec(preferred_node_affinity=(build_node_term(50, disk="ssd"),))
SELF_EXCLUDING_SPEC = build_pod_spec(pod_affinity_terms=(build_anti_affinity("web"),))
SSD = {"disk": "ssd"}


def build_fillers(free_pod_counts):
    """Return the pods that leave capacity for the given number of default pods on each otherwise empty node."""
    return [build_filler_pod(node, 3950 - 100 * pod_count) for node, pod_count in free_pod_counts.items()]


@pytest.mark.parametrize(("free_pod_count", "expected_moves"), [(0, []), (1, ["a1>b1"]), (3, ["a1>b1"] * 3)])
def test_taint_moves_only_pods_that_fit(free_pod_count, expected_moves):
    objects = [build_tainted_node("a1"), build_node("b1"), *build_fillers({"b1": free_pod_count})]
    plan = plan_objects({TAINTS: {}}, *objects, *build_deployment("a1 a1 a1"))
    assert list_moves(plan) == expected_moves
    assert count_refusal_codes(plan)["no-room"] == 3 - free_pod_count
    assert [(violation.strategy, violation.pod_count) for violation in plan.violations] == [(TAINTS, 3)]


@pytest.mark.parametrize(
    ("arguments", "taint", "expected_move_count"),
    [
        ({}, {"effect": "NoExecute"}, 0),
        ({}, {"effect": "PreferNoSchedule"}, 0),
        ({"includePreferNoSchedule": True}, {"effect": "PreferNoSchedule"}, 1),
        ({"excludedTaints": ["maintenance"]}, {"value": "x"}, 0),
        ({"excludedTaints": ["maintenance=x"]}, {"value": "x"}, 0),
        ({"excludedTaints": ["maintenance=y"]}, {"value": "x"}, 1),
        ({"includedTaints": ["maintenance=x"]}, {"value": "x"}, 1),
        ({"includedTaints": ["other"]}, {}, 0),
        ({"includedTaints": []}, {}, 0),
        ({"includedTaints": ["node.kubernetes.io/disk-pressure"]}, {"key": "node.kubernetes.io/disk-pressure"}, 1),
        ({"namespaces": {"exclude": ["shop"]}}, {}, 0),
        ({"labelSelector": {"matchLabels": {"app": "api"}}}, {}, 0),
        ({}, {"key": "tolerated"}, 0),
    ],
)
def test_taint_arguments_select_taints(arguments, taint, expected_move_count):
    deployment = build_deployment("a1", template=build_pod_spec(tolerations=(Toleration("tolerated", "Exists"),)))
    plan = plan_objects({TAINTS: arguments}, build_tainted_node("a1", **taint), build_node("b1"), *deployment)
    assert len(plan.moves) == len(plan.violations) == expected_move_count


@pytest.mark.parametrize(
    ("node_fields", "expected_code"),
    [
        ({"key": "node.kubernetes.io/unschedulable", "cordoned": True}, "cordon"),
        ({"key": "upgrade", "cordoned": True}, "cordon"),
        ({"key": "karpenter.sh/disrupted"}, "node-draining"),
        ({"key": "ToBeDeletedByClusterAutoscaler"}, "node-draining"),
        ({"key": "node.kubernetes.io/memory-pressure"}, "taint"),
    ],
)
def test_cordon_and_system_taints_drain_nothing(node_fields, expected_code):
    nodes = [build_tainted_node("a1", **node_fields), build_node("b1")]
    plan = plan_objects({TAINTS: {}}, *nodes, *build_deployment("a1"))
    assert (plan.moves, list(count_refusal_codes(plan))) == ([], [expected_code])


def test_soft_taint_is_not_exchanged_for_another():
    nodes = [build_tainted_node(name, effect="PreferNoSchedule") for name in ("a1", "b1")]
    plan = plan_objects({TAINTS: {"includePreferNoSchedule": True}}, *nodes, *build_deployment("a1"))
    assert (plan.moves, list(count_refusal_codes(plan))) == ([], ["no-gain"])


def test_node_outage_is_no_taint_violation():
    nodes = [build_tainted_node("a1", "node.kubernetes.io/unreachable", ready=False), build_node("b1")]
    assert not plan_objects({TAINTS: {}}, *nodes, *build_deployment("a1")).violations


def test_daemon_set_pod_violates_no_taint():
    pod = build_replica("agent", "a1", owner=Owner("DaemonSet", "agent", "uid"))
    assert not plan_objects({TAINTS: {}}, build_tainted_node("a1"), build_node("b1"), pod).violations


@pytest.mark.parametrize(
    "spec_fields",
    [{"node_selector": build_selector(labels=SSD)}, {"required_node_affinity": (build_node_term(**SSD),)}],
)
@pytest.mark.parametrize(
    ("affinity_type", "expected_moves"), [(REQUIRED_AFFINITY, ["a1>b1"]), (PREFERRED_AFFINITY, [])]
)
def test_required_affinity_includes_node_selector(spec_fields, affinity_type, expected_moves):
    deployment = build_deployment("a1 b1", template=build_pod_spec(**spec_fields))
    nodes = [build_node("a1"), build_node("b1", labels=SSD), build_node("c1")]
    plan = plan_objects({NODE_AFFINITY: {"nodeAffinityType": [affinity_type]}}, *nodes, *deployment)
    assert list_moves(plan) == expected_moves


@pytest.mark.parametrize(
    ("preferred_node", "free_pod_count", "expected_moves"),
    [
        (build_node("c1", labels=SSD), 0, []),
        (build_node("c1", labels=SSD), 1, ["a1>c1"]),
        (build_tainted_node("c1", labels=SSD), 9, []),
        (build_node("c1", labels=SSD, cordoned=True), 9, []),
    ],
)
def test_preferred_affinity_needs_better_node_that_fits(preferred_node, free_pod_count, expected_moves):
    objects = [*build_nodes("a1 b1"), preferred_node, *build_fillers({"c1": free_pod_count})]
    deployment = build_deployment("a1 a1 b1", template=PREFERRING_SPEC)
    assert list_moves(plan_objects({NODE_AFFINITY: BOTH_AFFINITY_TYPES}, *objects, *deployment)) == expected_moves


def test_preferred_affinity_selects_best_node_at_once():
    template = build_pod_spec(
        preferred_node_affinity=(build_node_term(10, disk="ssd"), build_node_term(20, disk="nvme"))
    )
    nodes = [build_node("a1"), build_node("b1", labels=SSD), build_node("c1", labels={"disk": "nvme"})]
    plan = plan_objects({NODE_AFFINITY: BOTH_AFFINITY_TYPES}, *nodes, *build_deployment("a1", template=template))
    assert list_moves(plan) == ["a1>c1"]


def test_steering_term_is_no_preference_of_pod():
    steered_spec = build_pod_spec(preferred_node_affinity=(build_node_term(100, **{ZONE: "b"}),))
    deployment = update_pods(build_deployment("a1"), spec=steered_spec, annotations={STEERED: "true"})
    assert not plan_objects({NODE_AFFINITY: BOTH_AFFINITY_TYPES}, *build_nodes(), *deployment).violations


@pytest.mark.parametrize(("free_pod_count", "expected_moves"), [(0, []), (5, ["a1>c1"])])
def test_anti_affinity_moves_one_of_pair_if_it_fits(free_pod_count, expected_moves):
    objects = [*build_nodes("a1 b1 c1"), *build_fillers({"c1": free_pod_count})]
    plan = plan_objects({ANTI_AFFINITY: {}}, *objects, *build_deployment("a1 a1 b1", template=SELF_EXCLUDING_SPEC))
    assert list_moves(plan) == expected_moves
    assert bool(plan.refusals) != bool(expected_moves)


def test_anti_affinity_checks_whole_zone_of_target():
    template = build_pod_spec(pod_affinity_terms=(build_anti_affinity("web", ZONE),))
    deployment = build_deployment("a1 a2 b1", template=template)
    assert not plan_objects({ANTI_AFFINITY: {}}, *build_nodes("a1 a2 b1 b2"), *deployment).moves
    assert list_moves(plan_objects({ANTI_AFFINITY: {}}, *build_nodes("a1 a2 b1 c1"), *deployment)) == ["a1>c1"]


def test_anti_affinity_ignores_terminating_pods_and_preferred_terms():
    terminating = update_pods(build_deployment("a1 a1", template=SELF_EXCLUDING_SPEC), "web-0", terminating=True)
    preferring = build_deployment(
        "a1 a1", app="api", template=build_pod_spec(pod_affinity_terms=(build_anti_affinity("api", weight=100),))
    )
    assert not plan_objects({ANTI_AFFINITY: {}}, *build_nodes(), *terminating, *preferring).violations


def build_excluding_deployment(app, *other_apps, **spec_fields):
    terms = tuple(map(build_anti_affinity, other_apps))
    return build_deployment("a1", app=app, template=build_pod_spec(pod_affinity_terms=terms, **spec_fields))


def test_mutual_anti_affinity_moves_lower_priority():
    objects = [*build_excluding_deployment("api", "web", priority=5), *build_excluding_deployment("web", "api")]
    plan = plan_objects({ANTI_AFFINITY: {}}, *build_nodes(), *objects)
    assert ([move.pod.name for move in plan.moves], len(plan.violations), plan.refusals) == (["web-0"], 2, [])


def test_anti_affinity_chain_takes_fewest_moves():
    other_apps = {"m": "n", "n": "ma", "a": "no", "o": "ap", "p": "o"}
    objects = [item for app, others in other_apps.items() for item in build_excluding_deployment(app, *others)]
    plan = plan_objects({ANTI_AFFINITY: {}}, *build_nodes(), *objects)
    assert sorted(move.pod.name for move in plan.moves) == ["n-0", "o-0"]


@pytest.mark.parametrize(("arguments", "expected_move_count"), [({}, 1), ({"namespaces": {"include": ["shop"]}}, 0)])
def test_anti_affinity_honours_namespace_selector(arguments, expected_move_count):
    term = build_anti_affinity("db", namespace_selector=build_selector(labels={"team": "data"}))
    objects = [
        Namespace(name="data", labels={"team": "data"}),
        *build_deployment("a1", app="db", namespace="data"),
        *build_deployment("a1", template=build_pod_spec(pod_affinity_terms=(term,))),
    ]
    assert len(plan_objects({ANTI_AFFINITY: arguments}, *build_nodes(), *objects).moves) == expected_move_count


def test_duplicates_are_steered_to_empty_nodes():
    plan = plan_objects({DUPLICATES: {}}, *build_nodes(), *build_deployment("a1 a1 a1 b1 b1 b1"))
    assert sorted(move[3:] for move in list_moves(plan)) == ["a2", "b2", "c1", "c2"]
    assert all(move.placement.is_steered for move in plan.moves)


def test_duplicates_stay_if_other_nodes_are_full():
    objects = [*build_nodes("a1 b1 c1"), *build_fillers({"b1": 0, "c1": 0}), *build_deployment("a1 a1 a1")]
    plan = plan_objects({DUPLICATES: {}}, *objects)
    assert (plan.moves, list(count_refusal_codes(plan))) == ([], ["no-room"])


@pytest.mark.parametrize(("is_hard", "expected_code"), [(True, "hard-constraint"), (False, "worsens")])
def test_duplicates_stay_for_zone_constraint(is_hard, expected_code):
    template = build_pod_spec(topology_spread_constraints=(build_spread_constraint(is_hard=is_hard),))
    deployment = build_deployment("a1 a2 a3 b1 b1", template=template)
    plan = plan_objects({DUPLICATES: {}}, *build_nodes("a1 a2 a3 a4 b1"), *deployment)
    assert (plan.moves, list(count_refusal_codes(plan))) == ([], [expected_code])


def test_duplicates_stay_on_preferred_node():
    nodes = [build_node("a1", labels=SSD), build_node("b1")]
    plan = plan_objects({DUPLICATES: {}}, *nodes, *build_deployment("a1 a1", template=PREFERRING_SPEC))
    assert (plan.moves, list(count_refusal_codes(plan))) == ([], ["preference"])


def test_duplicates_need_same_images_included_owner_and_two_nodes():
    deployment = build_deployment("a1 a1")
    other_spec = build_pod_spec(containers=(replace(build_pod_spec().containers[0], image="other"),))
    assert plan_objects({DUPLICATES: {}}, *build_nodes(), *deployment).violations
    assert not plan_objects(
        {DUPLICATES: {}}, *build_nodes(), *update_pods(deployment, "web-0", spec=other_spec)
    ).violations
    assert not plan_objects({DUPLICATES: {"excludeOwnerKinds": ["ReplicaSet"]}}, *build_nodes(), *deployment).violations
    assert not plan_objects({DUPLICATES: {}}, build_node("a1"), build_tainted_node("b1"), *deployment).violations


def test_move_creates_no_violation_of_another_strategy():
    objects = [build_tainted_node("a1"), *build_nodes("b1 c1"), *build_fillers({"c1": 0}), *build_deployment("a1 b1")]
    assert list_moves(plan_objects({TAINTS: {}}, *objects)) == ["a1>b1"]
    plan = plan_objects({TAINTS: {}, DUPLICATES: {}}, *objects)
    assert not plan.moves and plan.refusals[0][1].reason.endswith(f"would violate {DUPLICATES}")


def test_spread_move_avoids_nodes_that_another_strategy_vetoes():
    nodes = [build_node("a1"), build_tainted_node("b1", effect="PreferNoSchedule")]
    objects = [*nodes, *build_deployment("a1 a1 a1", template=HARD_SPREAD_SPEC)]
    assert list_moves(plan_objects(ALL_CONSTRAINTS, *objects)) == ["a1>b1"]
    plan = plan_objects(ALL_CONSTRAINTS | {TAINTS: {"includePreferNoSchedule": True}}, *objects)
    assert not plan.moves and plan.refusals[0][1].reason.endswith(f"would violate {TAINTS}")


def test_one_eviction_serves_every_strategy():
    deployment = update_pods(build_deployment("a1 a1 b1", template=HARD_SPREAD_SPEC), "web-1 web-2", created_s=99_990.0)
    plugins = ALL_CONSTRAINTS | {DUPLICATES: {}, LIFETIME: {"maxPodLifeTimeSeconds": 600}}
    plan = plan_objects(plugins, *build_nodes("a1 b1 c1"), *deployment)
    assert (len(plan.violations), list_moves(plan), plan.refusals) == (3, ["a1>c1"], [])


def test_resize_replacement_avoids_vetoed_nodes():
    view = ClusterView.from_objects([*build_nodes("a1 b1 c1"), *build_deployment("a1 b1")])
    predictor = PlacementPredictor(view)
    build_strategies(predictor, parse_policy(build_policy_text({DUPLICATES: {}})), Settings())
    placement = predictor.predict_placement(view.list_workload_pods(WEB)[0], can_steer=True)
    assert placement.is_steered and sorted(placement.target_domains[ZONE]) == ["a", "c"]


@pytest.mark.parametrize(
    ("strategy", "node_name", "is_failure"),
    [
        (TAINTS, "a1", True),
        (TAINTS, "b1", False),
        (DUPLICATES, "b1", True),
        (DUPLICATES, "c1", False),
        (NODE_AFFINITY, "b1", True),
        (NODE_AFFINITY, "c1", False),
        (LIFETIME, "a1", False),
    ],
)
def test_only_planning_strategy_verifies_outcome(strategy, node_name, is_failure):
    *objects, replacement = build_deployment(f"a1 b1 {node_name}", template=PREFERRING_SPEC)
    view = ClusterView.from_objects([*build_nodes("a1 b1"), build_node("c1", labels=SSD), *objects, replacement])
    action = Action("id", "done", "evict", WEB, "web-9", "uid", ("move",), "", source_node="a1", strategy=strategy)
    assert bool(verify_move_outcome(SchedulerCache(view), action, replacement)) == is_failure
