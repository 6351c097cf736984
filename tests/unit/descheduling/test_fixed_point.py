"""With every plugin enabled, random clusters reach a fixed point, and no pod is evicted twice."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    ZONE,
    build_deployment,
    build_node,
    build_pod_spec,
    build_spread_constraint,
)
from tests.support.consolidation import plan_nodes
from tests.support.fake_cluster import FakeCluster
from tests.support.plugin_planning import (
    ALL_CONSTRAINTS,
    ANTI_AFFINITY,
    BOTH_AFFINITY_TYPES,
    DUPLICATES,
    FAILED,
    LIFETIME,
    NODE_AFFINITY,
    NOW_S,
    RESTARTS,
    TAINTS,
    build_anti_affinity,
    build_node_term,
    build_policy_text,
)
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.api.objects import ContainerStatus, Taint
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.plugin_arguments import ARGUMENT_TYPES
from trimtab.descheduling.policy_file import parse_policy

HIGH_UTILIZATION = "HighNodeUtilization"
NODE_CPU_MILLICORES = 4000
SKIP_DURATION_S = 600  # Of a node whose task could not start.
ALL_PLUGINS = ALL_CONSTRAINTS | {
    ANTI_AFFINITY: {},
    DUPLICATES: {},
    FAILED: {},
    LIFETIME: {"maxPodLifeTimeSeconds": 7200},
    NODE_AFFINITY: BOTH_AFFINITY_TYPES,
    RESTARTS: {"podRestartThreshold": 10},
    TAINTS: {"includePreferNoSchedule": True},
    "LowNodeUtilization": {"thresholds": {"cpu": 30}, "targetThresholds": {"cpu": 70}},
    HIGH_UTILIZATION: {"thresholds": {"cpu": 20}},
}
POLICY_TEXT = build_policy_text(ALL_PLUGINS)
POLICY = parse_policy(POLICY_TEXT)


def build_random_node(rng, name):
    effect = rng.choice([None] * 8 + ["NoSchedule", "PreferNoSchedule"])
    taints = (Taint("maintenance", "", effect),) if effect else ()
    return build_node(name, labels={"disk": rng.choice(["hdd", "ssd", "ssd", "nvme"])}, taints=taints)


def build_random_template(rng, app, other_app):
    def choose_optional(probability, *values):
        return rng.choice(values) if rng.random() < probability else ()

    zone_constraint, host_constraint = (
        build_spread_constraint(app, key, is_hard=rng.random() < 0.5) for key in (ZONE, HOSTNAME)
    )
    ssd_term, nvme_term = build_node_term(20, disk="ssd"), build_node_term(60, disk="nvme")
    return build_pod_spec(
        rng.choice([100, 250, 500, 1000]),
        topology_spread_constraints=choose_optional(
            0.5, (zone_constraint,), (host_constraint,), (zone_constraint, host_constraint)
        ),
        node_selector=choose_optional(0.15, build_selector(labels={"disk": "ssd"})),
        preferred_node_affinity=choose_optional(0.2, (ssd_term,), (ssd_term, nvme_term)),
        pod_affinity_terms=choose_optional(0.2, (build_anti_affinity(app),), (build_anti_affinity(other_app),)),
    )


def build_random_objects(seed):
    """Return a cluster whose pods were placed with regard only to capacity."""
    rng = random.Random(seed)
    names = [f"{zone}{number}" for zone in "abc" for number in range(rng.randint(1, 4))]
    objects = [build_random_node(rng, name) for name in names]
    free_millicores, weights = dict.fromkeys(names, NODE_CPU_MILLICORES), [rng.choice([1, 2, 6]) for _ in names]
    app_count = rng.randint(len(names) // 2 + 1, len(names) + 3)
    for index in range(app_count):
        template = build_random_template(rng, f"app{index}", f"app{rng.randrange(app_count)}")
        request, pod_nodes = template.containers[0].requests.cpu_millicores, []
        for name in rng.choices(names, weights, k=rng.randint(1, 7)):
            if free_millicores[name] >= request:
                free_millicores[name] -= request
                pod_nodes.append(name)
        deployment, replica_set, *pods = build_deployment(" ".join(pod_nodes), app=f"app{index}", template=template)
        objects += [deployment, replica_set]
        for pod in pods:
            statuses = (ContainerStatus("app", restart_count=50),) if rng.random() < 0.04 else ()
            age_s = 9000 if rng.random() < 0.04 else 3000
            objects.append(replace(pod, created_s=NOW_S - age_s, container_statuses=statuses))
    return objects


def run_evictor(seed):
    """Run the evictor until it is idle, with a scheduler that selects any of the predicted nodes."""
    objects, rng = build_random_objects(seed), random.Random(seed)
    cluster = FakeCluster(*objects, policy=POLICY_TEXT, evictions_per_minute=1000)
    for node in [node for node in cluster.view.nodes.values() if node not in objects]:
        cluster.delete_object(node)
    nodes_by_uid = {}
    cluster.now_s, cluster.ready_after_s, cluster.proposed_purposes = NOW_S, 1, ("move",)
    cluster.on_call = lambda action, pod: nodes_by_uid.update({pod.uid: action.reserved_nodes})
    cluster.select_node = lambda victim: rng.choice(nodes_by_uid[victim.uid])
    pause_s = 120
    for _ in range(30):
        call_count = len(cluster.calls)
        cluster.run(10)
        if len(cluster.calls) == call_count and pause_s == SKIP_DURATION_S:
            return cluster
        pause_s = SKIP_DURATION_S if len(cluster.calls) == call_count else 120
        cluster.now_s += pause_s
    raise AssertionError(f"the evictor is not idle after {len(cluster.calls)} evictions")


def list_drained_nodes(cluster):
    return {action.source_node for action in cluster.get_actions("verified") if action.strategy == HIGH_UTILIZATION}


def parametrize_seeds(default_seeds, seed_count, extended_seeds=()):
    """Run `default_seeds` in the default tier. The extended one adds `extended_seeds` and those below `seed_count`."""
    seeds = [seed for seed in (*range(seed_count), *extended_seeds) if seed not in default_seeds]
    parameters = [pytest.param(seed, marks=pytest.mark.extended) for seed in seeds]
    return pytest.mark.parametrize("seed", [*default_seeds, *parameters])


def test_policy_enables_every_plugin():
    assert sorted(POLICY.list_plugins()) == sorted(ARGUMENT_TYPES)


@parametrize_seeds([*range(10), 59, 65, 108, 178, 262, 394, 2020], 300)
def test_random_cluster_reaches_fixed_point(seed):
    view = ClusterView.from_objects(build_random_objects(seed))
    plan = plan_cluster(view, POLICY, NOW_S)  # This applies its moves to `view`.
    assert max(Counter(move.pod.uid for move in plan.moves).values(), default=1) == 1
    assert {move.pod.node for move in plan.moves if move.strategy == HIGH_UTILIZATION} == set(plan.freed_nodes)
    assert all(view.get_node_load(name).requested.get("cpu", 0) <= NODE_CPU_MILLICORES for name in view.nodes)
    assert [move.build_record() for move in plan_cluster(view, POLICY, NOW_S).moves] == []


@pytest.mark.extended
def test_random_cluster_reaches_fixed_point_under_consolidate():
    view = ClusterView.from_objects(build_random_objects(1014))
    assert plan_nodes(view, policy=POLICY_TEXT, consolidate=True).moves
    assert not plan_nodes(view, policy=POLICY_TEXT, consolidate=True).moves


@parametrize_seeds([5, 8, 16, 23, 2020, 2023, 2050], 42, extended_seeds=[2013, 2017, 3037])
def test_evictor_evicts_no_replacement_and_leaves_no_move(seed):
    cluster = run_evictor(seed)
    initial_view = ClusterView.from_objects(build_random_objects(seed))
    assert cluster.calls or not plan_cluster(initial_view, POLICY, NOW_S).moves
    assert [name for name in cluster.get_evicted_pod_names() if "new" in name] == []
    assert not cluster.get_actions("missed")
    assert not {pod.node for pod in cluster.list_pods()} & list_drained_nodes(cluster)
    assert [move.build_record() for move in plan_cluster(cluster.view, POLICY, cluster.now_s).moves] == []
