"""The evictor runs the node strategies: one node at a time, each move revalidated, across restarts."""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.api_builders import HOSTNAME, build_node
from tests.support.consolidation import (
    ClusterShape,
    RandomCluster,
    build_app,
    build_filler,
    build_low_arguments,
    build_policy,
    plan_nodes,
)
from tests.support.fake_cluster import FakeCluster
from tests.support.plugin_planning import TAINTS, build_tainted_node
from trimtab.api.annotations import SCALE_DOWN_DISABLED
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import Violation
from trimtab.api.topics import Topic, get_record_address
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.selectors import build_selector
from trimtab.descheduling.strategies.node_utilization.utilization import MeasuredUsage

FILLERS = [build_filler("a1"), build_filler("b1")]
THREE_APPS = [item for app in ("web", "api", "auth") for item in build_app("a2 b2", app=app)]


class SteeredCluster(FakeCluster):
    """Binds each replacement to the first node of its prediction. Only the evictor proposes moves."""

    def __init__(self, *objects, **settings):
        super().__init__(*objects, **({"consolidate": "policy" not in settings} | settings))
        self.proposed_purposes = ("resize",)
        self.select_node = lambda victim: next(
            action.reserved_nodes[0] for action in self.get_actions("done") if action.pod_uid == victim.uid
        )

    def list_sources(self):
        return [pod.node for _, verb, pod in self.calls if verb == "evict"]

    def count_pods_by_node(self):
        return Counter(pod.node for pod in self.list_pods() if pod.owner and pod.owner.kind == "ReplicaSet")

    def list_violations(self):
        table = CompactedTable(Violation)
        for record in self.records:
            if get_record_address(record.body).topic is Topic.VIOLATIONS:
                table.on_record(record)
        return [violation for violations in table.by_workload.values() for violation in violations]


def test_nodes_are_emptied_one_at_a_time():
    cluster = SteeredCluster(*FILLERS, *THREE_APPS).run(3)
    assert {violation.strategy for violation in cluster.list_violations()} == {"HighNodeUtilization"}
    sources = cluster.run(90).list_sources()
    assert sources in (["a2"] * 3 + ["b2"] * 3, ["b2"] * 3 + ["a2"] * 3)
    assert cluster.count_pods_by_node() == {"a1": 3, "b1": 3}
    assert cluster.list_action_codes("verified") == [""] * 6
    assert {violation.workload.name for violation in cluster.list_violations()} <= {"filler-a1", "filler-b1"}
    assert cluster.evictor.is_idle(cluster.now_s)


@pytest.mark.parametrize(("max_count", "expected_count"), [(0, 0), (1, 1), (2, 2)])
def test_max_draining_nodes(max_count, expected_count):
    cluster = SteeredCluster(
        *FILLERS, *build_app("a2 a2"), *build_app("b2 b2", app="api"), max_draining_nodes=max_count
    )
    cluster.ready_after_s = 100
    assert len(cluster.run(30).list_sources()) == expected_count


def test_node_waits_for_moves_of_other_strategies_until_timeout():
    policy = build_policy(**{TAINTS: {}})
    cluster = SteeredCluster(*FILLERS, build_tainted_node("c1"), *build_app("c1"), policy=policy, consolidate=True)
    cluster.proposed_purposes, cluster.ready_after_s = ("move",), 200
    cluster.run_until(cluster.list_sources)
    for item in build_app("a2 a2", app="api"):
        cluster.put_object(item)
    assert cluster.run(110).list_sources() == ["c1"]
    assert cluster.run(20).list_sources() == ["c1", "a2"]


def test_successor_finishes_started_node_first():
    cluster = SteeredCluster(*FILLERS, *THREE_APPS)
    first_node = cluster.run_until(cluster.list_sources)[0]
    for item in build_app("c1 a1", 100, app="cheap"):
        cluster.put_object(item)
    for _ in range(10):
        cluster.restart()
        cluster.run(3)
    assert cluster.list_sources()[:3] == [first_node] * 3


def test_workload_on_one_node_may_end_on_one_node():
    cluster = SteeredCluster(build_filler("b1"), *build_app("a2 a2 a2")).run(60)
    assert cluster.count_pods_by_node() == {"b1": 3}


@pytest.mark.parametrize("cause", ["unmovable pod", "no capacity", "annotation"])
def test_moves_stop_once_node_cannot_be_emptied(cause):
    cluster = SteeredCluster(build_filler("a1"), *build_app("a2 a2 a2"))
    cluster.run_until(cluster.list_sources)
    changes = {
        "unmovable pod": build_filler("a2", 100),
        "no capacity": build_filler("a1", 2500),
        "annotation": build_node("a2", annotations={SCALE_DOWN_DISABLED: "true"}),
    }
    cluster.put_object(changes[cause])
    assert cluster.run(30).run_minutes(12).list_sources() == ["a2"]
    assert cluster.list_violations()


def test_no_eviction_while_gate_would_refuse_another_pod_of_node():
    budget = PodDisruptionBudget(
        name="api", namespace="shop", selector=build_selector(labels={"app": "api"}), min_available=1
    )
    cluster = SteeredCluster(
        build_filler("a1"),
        build_filler("a3"),
        build_node("a3"),
        *build_app("a2 a2"),
        *build_app("a1 a2", app="api"),
        budget,
    )
    ready_pod = cluster.list_pods("api")[0]
    cluster.put_object(replace(ready_pod, ready=False))
    assert not cluster.run(30).list_sources()
    cluster.put_object(ready_pod)
    assert cluster.run(60).list_sources() == ["a2"] * 3


def test_wrong_placement_stops_node():
    cluster = SteeredCluster(build_filler("a1"), *build_app("a2 a2"), *build_app("a2 a2", app="api"))
    cluster.select_node = lambda victim: "c1"
    assert cluster.run(60).list_sources() == ["a2"]
    assert cluster.list_action_codes("missed") == ["wrong-place"]


def test_refilled_node_is_not_emptied_again_at_once():
    cluster = SteeredCluster(build_filler("a1"), *build_app("a2 a2")).run(30)
    for item in build_app("a2 a2", app="api"):
        cluster.put_object(item)
    assert len(cluster.run_minutes(30).list_sources()) == 2
    assert len(cluster.run_minutes(40).list_sources()) == 4


def test_spread_score_is_leveled_only_where_steering_would_lose():
    for pod_count, is_leveled in ((1, False), (8, True)):
        cluster = SteeredCluster(
            build_filler("a1", 100), build_filler("b1"), *build_app("a1 " * pod_count + "a2 b1", 300)
        )
        cluster.put_object(build_filler("b1", 3300))
        (action,) = cluster.run(20).get_actions("verified")
        assert action.steering_hint.target_domains[HOSTNAME] == ("a1",)
        assert action.steering_hint.levels_spread_score == is_leveled


def test_resize_is_steered_away_from_empty_nodes():
    cluster = SteeredCluster(*FILLERS, *build_app("a1 b1")).send_recommendation("900m/128Mi").run(60)
    assert len(cluster.list_sources()) == 2
    assert set(cluster.count_pods_by_node()) <= {"a1", "b1"}


def test_dry_run_simulates_one_plan():
    cluster = SteeredCluster(*THREE_APPS, *build_app("a1 b1", app="db"), dry_run=True).run(120)
    assert [action.workload.name for action in cluster.get_actions("simulated")] == ["db", "db"]
    assert not cluster.calls


@pytest.mark.parametrize(("dry_run", "expected_count"), [(False, 0), (True, 6)])
def test_only_dry_run_plans_without_admission(dry_run, expected_count):
    cluster = SteeredCluster(*FILLERS, *THREE_APPS, dry_run=dry_run)
    cluster.is_admission_running = False
    assert sum(len(violation.moves) for violation in cluster.run(20).list_violations()) == expected_count
    assert not cluster.calls


def test_live_run_frees_nodes_of_offline_plan():
    objects = list(RandomCluster(ClusterShape(node_count=12), seed=1).build_objects())
    cluster = SteeredCluster(*objects, evictions_per_minute=1000)
    for node in [node for node in cluster.view.nodes.values() if node not in objects]:
        cluster.delete_object(node)
    plan = plan_nodes(objects)
    assert sorted(cluster.run(150).list_sources()) == sorted(move.pod.node for move in plan.moves)
    assert not set(plan.freed_nodes) & set(cluster.count_pods_by_node())


def test_low_utilization_follows_plan_past_thresholds():
    policy = build_policy(LowNodeUtilization=build_low_arguments())
    fillers = [build_filler(name, 1000) for name in ("b1", "b2", "c1", "c2")]
    cluster = SteeredCluster(*fillers, *build_app("a1 " * 9), policy=policy).run(90)
    assert cluster.count_pods_by_node() == {"a1": 5, "a2": 4}


def test_low_utilization_moves_pod_with_highest_usage_once():
    arguments = build_low_arguments(metricsUtilization={"source": "KubernetesMetrics"})
    policy = build_policy(LowNodeUtilization=arguments, providers=[{"source": "KubernetesMetrics"}])
    cluster = SteeredCluster(*build_app("a1 a1 a1", 100), policy=policy)
    assert not cluster.run(20).calls
    by_node = {name: {"cpu": 3000 if name == "a1" else 0} for name in cluster.view.nodes}
    by_pod_uid = {pod.uid: {"cpu": 1500 if pod.name == "web-1" else 500} for pod in cluster.list_pods()}
    cluster.evictor._gate.strategies[-1].usage["KubernetesMetrics"] = MeasuredUsage(by_node, by_pod_uid)
    assert cluster.run(120).get_evicted_pod_names() == ["web-1"]


@pytest.mark.parametrize(("target_usage", "expected_sources"), [(0.25, ["a2", "a2"]), (0.35, [])])
def test_consolidation_keeps_prometheus_metric_within_target(target_usage, expected_sources):
    """Each of the two pods on a2 adds 0.1 to a1, whose target is 0.5."""
    metrics = {"source": "Prometheus", "prometheus": {"query": "load"}}
    policy = build_policy(
        LowNodeUtilization=build_low_arguments(resource="MetricResource", metricsUtilization=metrics),
        providers=[{"source": "Prometheus", "prometheus": {"url": "https://127.0.0.1:9090"}}],
    )
    cluster = SteeredCluster(build_filler("a1"), *build_app("a2 a2"), policy=policy, consolidate=True)
    by_node = {"a1": {"MetricResource": target_usage}, "a2": {"MetricResource": 0.2}}
    cluster.evictor._gate.strategies[-1].usage["load"] = MeasuredUsage(by_node)
    assert cluster.run(40).list_sources() == expected_sources
