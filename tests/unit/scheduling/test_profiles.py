"""Scheduler names and scoring strategies, and when a move relies on scores."""

import msgspec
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
from tests.support.cli_runner import run_cli_in_process
from tests.support.scheduling_fixture import build_cache, build_pod
from tests.support.spread_planning import (
    HARD_SPREAD_SPEC,
    SOFT_SPREAD_SPEC,
    build_filler_pod,
    build_spread_spec,
    build_web_deployment,
    compute_report,
    list_move_zones,
    list_refusal_codes,
)
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.analysis.outage_simulation import simulate_outage
from trimtab.api.objects import SelectorRequirement
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab.errors import InvalidInputError
from trimtab.scheduling.profiles import parse_schedulers
from trimtab.scheduling.simulation import SchedulingSimulation
from trimtab.settings import Settings
from trimtab.units import GIB

GKE_SCHEDULER = "gke.io/optimize-utilization-scheduler"
SOFT_HOST_SPREAD_SPEC = build_spread_spec(key=HOSTNAME, is_hard=False)


def list_steering(report):
    return [move.placement.is_steered for move in report.moves]


def test_declarations_extend_and_override_defaults():
    strategies = parse_schedulers(["example.com/packer=MostAllocated", "default-scheduler=MostAllocated"])
    assert strategies == dict.fromkeys(["default-scheduler", GKE_SCHEDULER, "example.com/packer"], "MostAllocated")


@pytest.mark.parametrize(
    "declarations",
    ["packer", "=MostAllocated", "packer=", "packer=RequestedToCapacityRatio", "a=MostAllocated a=LeastAllocated"],
)
def test_invalid_declaration_is_rejected(declarations):
    with pytest.raises(InvalidInputError, match=r"--scheduler .*MostAllocated"):
        parse_schedulers(declarations.split())


def test_gke_scheduler_is_supported_by_default():
    deployment = build_web_deployment(template=replace(HARD_SPREAD_SPEC, scheduler_name=GKE_SCHEDULER))
    assert sorted(list_move_zones(compute_report(*build_nodes(), *deployment))) == ["ac", "bc"]


def test_undeclared_scheduler_is_refused_with_flag_name():
    deployment = build_web_deployment(template=replace(HARD_SPREAD_SPEC, scheduler_name="packer"))
    report = compute_report(*build_nodes(), *deployment)
    assert (report.moves, set(list_refusal_codes(report))) == ((), {"unknown-placement"})
    assert "packer, which --scheduler does not declare" in report.refusals[0].reason


def test_selectable_nodes_cover_both_balanced_allocation_formulas():
    """Before 1.36 the balanced node a1 has the highest score. From 1.36 it is b1, whose balance the pod improves."""
    fillers = build_filler_pod("a1", 1000, 4 * GIB), build_filler_pod("b1", 0, 8 * GIB)
    simulation = SchedulingSimulation(build_cache([*build_nodes("a1 b1"), *fillers]))
    cycle = simulation.add_incoming_pod(build_pod(cpu_millicores=400, memory_bytes=1)).run_scheduling_cycle(
        simulation.node_resources, simulation.node_table.all_nodes
    )
    assert [simulation.node_table.names[index] for index in cycle.get_selectable_nodes()] == ["a1", "b1"]


@pytest.mark.parametrize(
    ("template", "can_steer", "expected_steering"),
    [
        pytest.param(HARD_SPREAD_SPEC, True, [False, False], id="forced-by-filters"),
        pytest.param(SOFT_SPREAD_SPEC, True, [True, True], id="depends-on-scores"),
        pytest.param(SOFT_SPREAD_SPEC, False, [False, False], id="no-admission"),
    ],
)
def test_move_is_steered_unless_filters_force_it(template, can_steer, expected_steering):
    report = compute_report(*build_nodes(), *build_web_deployment(template=template), can_steer=can_steer)
    assert list_steering(report) == expected_steering


@pytest.mark.parametrize(("scheduler_name", "expected_move_count"), [("default-scheduler", 1), (GKE_SCHEDULER, 0)])
def test_unsteered_move_follows_scoring_strategy(scheduler_name, expected_move_count):
    template = replace(build_pod_spec(10), topology_spread_constraints=SOFT_SPREAD_SPEC.topology_spread_constraints)
    objects = [
        *build_nodes("a1 b1"),
        build_filler_pod("a1", 3000, 10 * GIB),
        *build_web_deployment("a1 " * 11 + "b1 " * 9, replace(template, scheduler_name=scheduler_name)),
    ]
    report = compute_report(*objects, can_steer=False)
    assert len(report.moves) == expected_move_count
    assert list_refusal_codes(report) == ([] if expected_move_count else ["needs-steering"])
    assert list_steering(compute_report(*objects)) == [True]


def test_steering_names_nodes_if_scores_would_choose_within_zone():
    constraints = tuple(build_spread_constraint(key=key, is_hard=False) for key in (ZONE, HOSTNAME))
    deployment = build_web_deployment("a1 a1 a2 b1", build_pod_spec(topology_spread_constraints=constraints))
    (move,) = compute_report(*build_nodes("a1 a2 b1 b2"), *deployment).moves
    assert (move.placement.is_steered, move.placement.target_domains) == (True, {ZONE: ("b",), HOSTNAME: ("b2",)})


def test_steered_nodes_do_not_depend_on_unrelated_nodes():
    nodes = [build_node(f"a{index:03}") for index in range(400)]

    def compute_steered_names(*fillers):
        (move,) = compute_report(*nodes, *fillers, *build_web_deployment("a000 a000", SOFT_HOST_SPREAD_SPEC)).moves
        assert move.placement.is_steered
        return set(move.placement.target_domains[HOSTNAME])

    steered_names = compute_steered_names()
    other_names = sorted({node.name for node in nodes[1:]} - steered_names)
    assert len(steered_names) == 100
    assert compute_steered_names(*(build_filler_pod(name, 4000) for name in other_names[::50])) == steered_names


@pytest.mark.parametrize(("prefix", "has_compute_class"), [("gk3-", False), ("gke-", True)])
def test_gke_restricted_pod_is_steered_only_by_zone(prefix, has_compute_class):
    compute_class = SelectorRequirement("cloud.google.com/compute-class", "In", ("batch",))
    nodes = [build_node(prefix + zone, labels={ZONE: zone, compute_class.key: "batch"}) for zone in "ab"]
    for template, expected_steering in ((SOFT_SPREAD_SPEC, [True]), (SOFT_HOST_SPREAD_SPEC, [False])):
        spec = replace(template, scheduler_name=GKE_SCHEDULER, node_selector=(compute_class,) * has_compute_class)
        report = compute_report(*nodes, *build_web_deployment(f"{prefix}a {prefix}a", spec))
        assert list_steering(report) == expected_steering


@pytest.mark.parametrize("command", [["run"], ["plan"], ["restore"], ["replay", "recording.jsonl"]])
def test_command_validates_scheduler_flag(command):
    result = run_cli_in_process(*command, "--scheduler", "packer")
    assert (result.exit_code, "--scheduler 'packer' must be NAME=LeastAllocated" in result.stderr) == (2, True)


def test_declared_scheduler_is_used_by_plan_and_outage_simulation():
    objects = [*build_nodes(), *build_web_deployment(template=replace(SOFT_SPREAD_SPEC, scheduler_name="packer"))]
    recorded_settings = msgspec.json.encode(Settings(schedulers=("packer=MostAllocated",)))
    view, settings = ClusterView.from_objects(objects), msgspec.json.decode(recorded_settings, type=Settings)
    assert simulate_outage(view, ZONE, "a", settings).impacts[0].unschedulable_pods == ()
    assert len(plan_cluster(view, REBALANCE_POLICY, 0.0, settings=settings).moves) == 2
