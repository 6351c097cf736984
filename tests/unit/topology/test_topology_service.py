"""What the topology service publishes, and which workloads it replans after a change."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from tests.support.api_builders import (
    WEB,
    ZONE,
    apply_heartbeats,
    build_deployment,
    build_node,
    build_nodes,
    build_pod_spec,
    build_record,
    build_replica,
    build_spread_constraint,
)
from tests.support.console_fixture import build_recommendation
from tests.support.plugin_planning import (
    ANTI_AFFINITY,
    FAILED,
    LIFETIME,
    RESTARTS,
    build_anti_affinity,
    build_policy_text,
)
from tests.support.spread_planning import (
    HARD_SPREAD_SPEC,
    SOFT_SPREAD_SPEC,
    build_spread_spec,
    build_web_deployment,
    update_pods,
)
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.api.annotations import DELETION_COST, MANAGED_DELETION_COST, PAUSED
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import ContainerStatus
from trimtab.api.records import AdmissionAck, Proposal, Tombstone, Violation
from trimtab.api.topics import Topic
from trimtab.cluster.pod_requests import compute_node_load
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab.descheduling.registry import STRATEGY_TYPES
from trimtab.descheduling.strategies.topology_spread.strategy import TopologySpreadStrategy
from trimtab.descheduling.strategy import ViolationReport
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import GIB
from trimtab_topology.service import Topology

SKEWED_DEPLOYMENT = build_web_deployment("a1 a1 a2 b1 b2")
FILLER_POD = build_replica("filler", "c1", app="filler", namespace="other", template=build_pod_spec(4000), owner=None)


class TopologyFixture:
    """A topology service with a fake clock, which receives the records that it publishes."""

    def __init__(self, *objects, has_all_namespaces=True, **settings):
        self.view = ClusterView(has_all_namespaces=has_all_namespaces)
        self.service = Topology(ProcessorContext(self.view, Settings(**settings)))
        self.now_s = 0.0
        self.store_objects(*objects)

    def store_objects(self, *objects, is_deleted=False):
        for kube_object in objects:
            new_object = None if is_deleted else kube_object
            if change := self.view.store_object(kube_object.kind, kube_object.namespace, kube_object.name, new_object):
                self.service.on_change(change)

    def compute_decisions(self, record_type=object, elapsed_s=1.0):
        """Advance the clock by `elapsed_s`, and return the published records of `record_type`."""
        self.now_s += elapsed_s
        apply_heartbeats(self.view, self.now_s)
        bodies = list(self.service.compute_decisions(self.now_s))
        for body in bodies:
            self.service.on_record(build_record(body, self.now_s))
        return [body for body in bodies if isinstance(body, record_type)]

    def trace_planned_workloads(self, elapsed_s=1.0):
        """Call `compute_decisions`, and return the names of the workloads that it plans."""
        build_problem = TopologySpreadStrategy.build_problem
        with patch.object(TopologySpreadStrategy, "build_problem", autospec=True, side_effect=build_problem) as spy:
            self.compute_decisions(elapsed_s=elapsed_s)
        return sorted(call.args[1].name for call in spy.call_args_list)

    def apply_deletion_costs(self):
        """Annotate the pods with the proposed deletion costs, and return the number of proposals."""
        proposals = self.compute_decisions(Proposal)
        for proposal in proposals:
            annotations = dict.fromkeys((DELETION_COST, MANAGED_DELETION_COST), str(proposal.deletion_cost))
            self.store_objects(replace(self.view.get_namespace("shop").pods[proposal.pod], annotations=annotations))
        return len(proposals)


@pytest.mark.parametrize(
    ("arguments", "expected_count"), [({"exitCodes": [1]}, 1), ({"maxPodLifeTimeSeconds": 600}, 0)]
)
def test_watcher_without_policy_is_logged_once_if_status_filter_needs_it(arguments, expected_count):
    with capture_logs() as logs:
        TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT, policy=build_policy_text({LIFETIME: arguments}))
    assert sum("--policy to the watcher" in entry["event"] for entry in logs) == expected_count


def test_violation_is_published_once_without_policy():
    topology = TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT)
    (violation,) = topology.compute_decisions()
    assert (violation.workload, violation.domain_pod_counts) == (WEB, {"a": 3, "b": 2, "c": 0})
    assert topology.compute_decisions() == [] and topology.service.is_idle(topology.now_s)


def test_violation_is_republished_after_topic_loss():
    topology = TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT)
    published_records = topology.compute_decisions()
    topology.service.on_records_lost(Topic.VIOLATIONS)
    assert (topology.compute_decisions(), topology.compute_decisions()) == (published_records, [])


def test_first_move_is_proposed_and_resolved_violation_is_deleted():
    topology = TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT, rebalance=True)
    proposals = topology.compute_decisions(Proposal)
    assert [(proposal.pod, proposal.purpose) for proposal in proposals] == [("web-0", "move")]
    replacement = build_replica("web-9", "c1", template=HARD_SPREAD_SPEC)
    topology.store_objects(replace(SKEWED_DEPLOYMENT[2], terminating=True), replacement)
    assert [type(body) for body in topology.compute_decisions()] == [Tombstone]


def test_reports_of_all_strategies_are_published(monkeypatch):
    rack_violation = Violation(WEB, "rack", True, 1, 2, {}, "skew on rack is 2")

    class FakeStrategy(TopologySpreadStrategy):
        name = "Fake"

        def build_problem(self, workload, now_s):
            reports = {workload: ViolationReport((rack_violation,))}
            return SimpleNamespace(evictable_pods=(), compute_reports=lambda context: reports)

    monkeypatch.setitem(STRATEGY_TYPES, FakeStrategy.name, FakeStrategy)
    violations = TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT).compute_decisions()
    assert sorted(violation.topology_key for violation in violations) == ["rack", ZONE]


def test_stale_view_defers_queued_workloads():
    topology = TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT, rebalance=True)
    assert not topology.service.compute_decisions(0.0)
    assert topology.compute_decisions(Proposal)


@pytest.mark.parametrize(("deployment", "expected_types"), [(SKEWED_DEPLOYMENT, []), ((), [Tombstone])])
def test_violation_from_before_restart_is_deleted_only_if_resolved(deployment, expected_types):
    (violation,) = TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT).compute_decisions()
    topology = TopologyFixture(*build_nodes(), *deployment)
    topology.service.on_record(build_record(violation))
    assert [type(body) for body in topology.compute_decisions()] == expected_types


def test_new_zone_triggers_replanning():
    topology = TopologyFixture(*build_nodes("a1 a2 b1 b2"), *SKEWED_DEPLOYMENT, rebalance=True)
    assert topology.compute_decisions() == []
    topology.store_objects(build_node("c1"))
    assert topology.compute_decisions(Proposal)


def test_released_capacity_retries_blocked_workload():
    topology = TopologyFixture(*build_nodes("a1 a2 b1 b2 c1"), *SKEWED_DEPLOYMENT, FILLER_POD, rebalance=True)
    assert topology.compute_decisions(Proposal) == []
    topology.store_objects(FILLER_POD, is_deleted=True)
    assert topology.compute_decisions(Proposal)


def test_partial_view_reads_capacity_from_node_loads():
    objects = [*build_nodes("a1 a2 b1 b2 c1"), *SKEWED_DEPLOYMENT, compute_node_load("c1", [FILLER_POD])]
    topology = TopologyFixture(*objects, has_all_namespaces=False, rebalance=True)
    assert topology.compute_decisions(Violation)[0].refusals[0].code == "no-room"
    topology.store_objects(compute_node_load("c1", []))
    assert topology.compute_decisions(Proposal)


def test_steered_move_is_proposed_once_admission_is_live():
    deployment = build_web_deployment("a1 a2 a1 b1 b2 c1", SOFT_SPREAD_SPEC)
    filler_pod = replace(FILLER_POD, spec=build_pod_spec(3000, 14 * GIB))
    topology = TopologyFixture(*build_nodes("a1 a2 b1 b2 c1"), *deployment, filler_pod, rebalance=True)
    assert topology.compute_decisions(Proposal) == []
    topology.service.on_record(build_record(AdmissionAck("admission-0"), topology.now_s))
    assert topology.compute_decisions(Proposal)


def test_pod_change_replans_only_workloads_that_count_it():
    objects = []
    for app in (f"app-{index}" for index in range(20)):
        objects += build_deployment("a1 b1", app=app, template=build_spread_spec(app))
    topology = TopologyFixture(*build_nodes(), *objects, rebalance=True)
    topology.compute_decisions()
    topology.store_objects(replace(objects[2], ready=False), build_node("a1", image_bytes={"web:1": GIB}))
    assert topology.trace_planned_workloads() == []
    topology.store_objects(build_replica("bare", "a1", app="app-7", owner=None))
    assert topology.trace_planned_workloads() == ["app-7", "bare"]


def test_retries_of_blocked_workloads_are_rate_limited():
    blocked_objects = []
    for app in (f"app-{index}" for index in range(100)):
        template = build_pod_spec(1, 1, topology_spread_constraints=(build_spread_constraint(app),))
        blocked_objects += build_deployment("a1 " * 5 + "b1 " * 5, app=app, template=template)
    topology = TopologyFixture(*build_nodes("a1 b1 c1"), *blocked_objects, FILLER_POD, rebalance=True)
    topology.compute_decisions()
    retry_count = 0
    for change_index in range(300):
        topology.store_objects(build_replica("churn", "a1", app="churn", owner=None), is_deleted=change_index % 2)
        retry_count += topology.trace_planned_workloads(elapsed_s=0.01).count("app-0")
    assert 1 <= retry_count <= 2


def test_new_recommendation_replans_violation_at_its_retry_interval():
    topology = TopologyFixture(*build_nodes(), *build_web_deployment("a1 a2 a1 a2"), rebalance=True)
    topology.compute_decisions()
    planned_workloads = []
    for cpu_millicores, elapsed_s in ((100, 5), (200, 0.01), (300, 0.01), (400, 5)):
        topology.service.on_record(build_record(build_recommendation(cpu_millicores), topology.now_s))
        planned_workloads.append(topology.trace_planned_workloads(elapsed_s))
    assert planned_workloads == [["web"], [], [], ["web"]]


def test_deletion_costs_balance_scale_down_and_are_written_once():
    objects = [*build_nodes(), *build_web_deployment("a1 a1 a1 a1 b1 b2 b1 b2 c1 c2 c1 c2")]
    assert TopologyFixture(*objects).apply_deletion_costs() == 0
    topology = TopologyFixture(*objects, deletion_cost=True)
    assert [topology.apply_deletion_costs(), topology.apply_deletion_costs()] == [9, 0]
    pods = sorted(topology.view.list_workload_pods(WEB), key=lambda pod: -int(pod.annotations.get(DELETION_COST, 0)))
    for replica_count in (3, 6, 9):
        zones = [topology.view.nodes[pod.node].labels[ZONE] for pod in pods[:replica_count]]
        assert sorted(zones) == sorted("abc" * (replica_count // 3))


def test_unmanaged_deletion_cost_is_preserved():
    annotations = {DELETION_COST: "7", MANAGED_DELETION_COST: "-1"}
    deployment = update_pods(build_web_deployment("a1 a1 b1 b1 c1 c1"), "web-0 web-1", annotations=annotations)
    proposals = TopologyFixture(*build_nodes(), *deployment, deletion_cost=True).compute_decisions(Proposal)
    assert sorted(proposal.pod for proposal in proposals) == ["web-3", "web-5"]


def test_many_violations_are_planned_over_several_calls():
    apps = [f"app-{index}" for index in range(40)]
    deployments = [item for app in apps for item in build_web_deployment("a1 a2", build_spread_spec(app), app=app)]
    topology = TopologyFixture(*build_nodes(), *deployments, rebalance=True)
    first_proposals = topology.compute_decisions(Proposal)
    assert topology.service.has_backlog
    assert len(first_proposals) < len(first_proposals + topology.compute_decisions(Proposal)) == len(apps)
    assert not topology.service.has_backlog


def test_node_loads_of_large_cluster_are_computed_over_several_calls():
    nodes = build_nodes(" ".join(f"{zone}{index}" for zone in "abc" for index in range(200)))
    topology = TopologyFixture(*nodes, *build_web_deployment("a1 a2 a1 a2"), rebalance=True)
    assert (topology.compute_decisions(), topology.service.has_backlog) == ([], True)
    assert len(topology.compute_decisions(Violation)) == 1


def test_paused_namespace_gets_no_proposal():
    paused_namespace = Namespace(name="shop", annotations={PAUSED: "true"})
    topology = TopologyFixture(*build_nodes(), *SKEWED_DEPLOYMENT, paused_namespace, rebalance=True)
    (violation,) = topology.compute_decisions()
    assert {refusal.code for refusal in violation.refusals} == {"paused"}
    topology.store_objects(Namespace(name="shop"))
    assert len(topology.compute_decisions(Proposal)) == 1


@pytest.mark.parametrize(("namespace", "expected_move_count"), [("shop", 1), ("kube-system", 0), ("tools", 0)])
def test_namespace_skipped_by_admission_gets_no_steered_move(namespace, expected_move_count):
    objects = [
        *build_nodes(),
        *build_web_deployment("a1 a2 a1 b1 b2 c1", SOFT_SPREAD_SPEC, namespace=namespace),
        *build_deployment("c1 c2", app="load", namespace="other", template=build_pod_spec(3000, 14 * GIB)),
    ]
    topology = TopologyFixture(*objects, rebalance=True, namespace="tools")
    topology.service.on_record(build_record(AdmissionAck("admission-0")))
    violations = topology.compute_decisions(Violation)
    (violation,) = [violation for violation in violations if not violation.is_default_constraint]
    assert [move.is_steered for move in violation.moves] == [True] * expected_move_count
    view = ClusterView.from_objects(objects)
    cluster_plan = plan_cluster(view, REBALANCE_POLICY, 0.0, settings=Settings(namespace="tools"))
    assert len(cluster_plan.moves) == expected_move_count


def test_pod_is_proposed_when_its_lifetime_ends():
    policy = build_policy_text({LIFETIME: {"maxPodLifeTimeSeconds": 600}})
    topology = TopologyFixture(*build_nodes(), *build_web_deployment("a1 b1 c1"), policy=policy)
    assert topology.compute_decisions() == []
    topology.now_s = 601.0
    assert [proposal.pod for proposal in topology.compute_decisions(Proposal)] == ["web-0"]


def test_status_change_alone_triggers_plugin():
    policy = build_policy_text({RESTARTS: {"podRestartThreshold": 5}, FAILED: {"minPodLifetimeSeconds": 0}})
    deployment = build_web_deployment("a1 b1 c1")
    topology = TopologyFixture(*build_nodes(), *deployment, policy=policy)
    assert topology.compute_decisions() == []
    topology.store_objects(replace(deployment[-1], container_statuses=(ContainerStatus("app", restart_count=5),)))
    assert [(proposal.pod, proposal.purpose) for proposal in topology.compute_decisions(Proposal)] == [
        ("web-2", "move")
    ]
    topology.store_objects(build_replica("failed", "a1", phase="Failed"))
    assert [proposal.purpose for proposal in topology.compute_decisions(Proposal)] == ["cleanup"]


def test_label_change_of_other_pod_triggers_anti_affinity():
    template = build_pod_spec(pod_affinity_terms=(build_anti_affinity("db"),))
    other_pod = build_replica("other", "a1", app="api", owner=None)
    objects = [*build_nodes(), *build_web_deployment("a1", template), other_pod]
    topology = TopologyFixture(*objects, policy=build_policy_text({ANTI_AFFINITY: {}}))
    assert topology.compute_decisions() == []
    topology.store_objects(replace(other_pod, labels={"app": "db"}))
    assert [violation.strategy for violation in topology.compute_decisions(Violation)] == [ANTI_AFFINITY]
