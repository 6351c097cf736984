"""Evaluations that the evictor skips, since they could not change a decision."""

from msgspec.structs import replace

from tests.support.api_builders import build_deployment
from tests.support.fake_cluster import FakeCluster
from trimtab.disruption.gate import Gate


def test_in_place_resize_triggers_no_unproposed_move():
    cluster = FakeCluster(*build_deployment("a1 a1 a2 b1 b1 b2"), rebalance=True).send_recommendation(
        "200m/256Mi", mode="InPlaceOrRecreate"
    )
    cluster.proposed_purposes = ("resize",)
    assert cluster.run(60).list_call_verbs() == ["resize"] * 6


def test_rate_limited_workload_is_not_reevaluated_on_pod_change(monkeypatch):
    cluster = FakeCluster(*build_deployment("a1 b1 c1"), evictions_per_minute=1).send_recommendation("200m/256Mi")
    cluster.proposed_purposes = ("resize",)
    cluster.run(20)
    evaluations, evaluate_workload = [], Gate.evaluate_workload
    monkeypatch.setattr(
        Gate, "evaluate_workload", lambda *arguments: evaluations.append(arguments) or evaluate_workload(*arguments)
    )
    cluster.put_object(replace(cluster.list_pods()[0], annotations={"trimtab.io/note": "changed"}))
    assert (len(cluster.run(5).get_evicted_pod_names()), evaluations) == (1, [])
    assert len(cluster.run(50).get_evicted_pod_names()) == 2
