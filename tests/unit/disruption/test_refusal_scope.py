"""A refusal applies to every pod that its cause concerns, and to no other."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, ZONE, build_deployment, build_node, build_pod_spec, build_spread_constraint
from tests.support.disruption_scenarios import SPREAD_TEMPLATE, build_spread_deployment, run_with_reverted_moves
from tests.support.fake_cluster import FakeCluster
from trimtab.api.annotations import SIZE_REFUSED
from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.objects import NodeAffinityTerm, Owner, PersistentVolumeClaim, Pod, PodAffinityTerm
from trimtab.api.policy import PodDisruptionBudget
from trimtab.cluster.selectors import build_selector

RACK_SELECTOR = build_selector(labels={"rack": "0"})


@pytest.mark.parametrize("has_canary_pod", [True, False])
def test_unwatched_owner_with_several_replica_sets_is_rolling_out(has_canary_pod):
    _, stable, *pods = build_deployment("a1 b1 c1")
    stable = replace(stable, owner=Owner("Rollout", "web", "rollout"))
    canary = replace(stable, name="web-2", uid="canary", replicas=1)
    canary_pod = replace(pods[0], name="canary", uid="canary-0", owner=Owner("ReplicaSet", "web-2", "canary"))
    cluster = FakeCluster(stable, canary, *pods, *[canary_pod] * has_canary_pod).send_recommendation("200m/256Mi")
    (vpa,) = cluster.view.get_namespace("shop").by_kind["VerticalPodAutoscaler"].values()
    cluster.put_object(replace(vpa, target=WEB._replace(kind="Rollout")))
    cluster.proposed_purposes = ("resize",)
    assert (cluster.run(30).calls, cluster.list_refusal_codes()) == ([], {"rollout"})
    cluster.put_object(replace(canary, replicas=0))
    if has_canary_pod:
        cluster.delete_object(canary_pod)
    assert len(cluster.run(60).get_evicted_pod_names()) == 3


def test_pdb_of_one_pod_does_not_block_siblings():
    primary_selector = build_selector(labels={"role": "primary"})
    cluster = FakeCluster(
        *build_deployment("a1 b1 c1"),
        PodDisruptionBudget(name="primary", namespace="shop", selector=primary_selector, min_available=1),
    )
    cluster.put_object(replace(cluster.list_pods()[0], labels={"app": "web", "role": "primary"}))
    assert cluster.send_recommendation("200m/256Mi").run(60).get_evicted_pod_names() == ["web-1", "web-2"]


def test_exhausted_pdb_of_one_pod_selects_sibling_as_victim():
    budget = PodDisruptionBudget(
        name="guarded", namespace="shop", selector=build_selector(labels={"role": "primary"}), min_available=1
    )
    cluster = FakeCluster(*build_spread_deployment("a1 a2 b1"), budget, rebalance=True)
    cluster.put_object(replace(cluster.list_pods()[0], labels={"app": "web", "role": "primary"}))
    cluster.put_object(
        Pod(name="other", namespace="shop", labels={"app": "x", "role": "primary"}, spec=build_pod_spec(), ready=False)
    )
    assert cluster.run(30).get_evicted_pod_names() == ["web-1"]


def test_unavailable_pod_is_evicted_while_siblings_are_blocked():
    cluster = FakeCluster(*build_deployment("a1 b1 c1", min_ready_s=300))
    cluster.put_object(replace(cluster.list_pods()[2], ready_since_s=cluster.now_s))
    assert cluster.send_recommendation("200m/256Mi").run(5).get_evicted_pod_names() == ["web-2"]


def run_with_churn(cluster, apply_change):
    for index in range(4):
        apply_change(index)
        cluster.run(20)
    return cluster


def relabel_nodes(cluster, key, index):
    for node in list(cluster.view.nodes.values()):
        cluster.put_object(replace(node, labels=node.labels | {key: str(index)}))


def test_irrelevant_node_label_does_not_delay_move():
    cluster = FakeCluster(*build_spread_deployment("a1 a2 b1"), rebalance=True, settle_s=30)
    assert (
        len(run_with_churn(cluster, lambda index: relabel_nodes(cluster, "heartbeat", index)).get_evicted_pod_names())
        == 1
    )


def test_deployment_annotation_does_not_delay_move():
    def annotate_deployment(index):
        cluster.put_object(replace(cluster.view.get_workload(WEB), generation=index + 2, is_rolling_out=True))
        cluster.run(1).put_object(replace(cluster.view.get_workload(WEB), is_rolling_out=False))

    cluster = FakeCluster(*build_spread_deployment("a1 a2 b1"), rebalance=True, settle_s=30)
    assert len(run_with_churn(cluster, annotate_deployment).get_evicted_pod_names()) == 1


RACK_AFFINITY_TERM = NodeAffinityTerm((replace(RACK_SELECTOR[0], operator="NotIn", values=("none",)),))
WEB_ANTI_AFFINITY_TERM = PodAffinityTerm("rack", build_selector(labels={"app": "web"}), is_anti_affinity=True, weight=1)


@pytest.mark.parametrize(
    ("spec_fields", "objects"),
    [
        ({"node_selector": RACK_AFFINITY_TERM.match_expressions}, []),
        ({"required_node_affinity": (RACK_AFFINITY_TERM,)}, []),
        ({"preferred_node_affinity": (replace(RACK_AFFINITY_TERM, weight=1),)}, []),
        ({"pod_affinity_terms": (WEB_ANTI_AFFINITY_TERM,)}, []),
        (
            {
                "topology_spread_constraints": (
                    build_spread_constraint(),
                    build_spread_constraint(key="rack", is_hard=False),
                )
            },
            [],
        ),
        (
            {},
            build_deployment("b2", app="other", template=build_pod_spec(pod_affinity_terms=(WEB_ANTI_AFFINITY_TERM,))),
        ),
        (
            {},
            build_deployment(
                "b2",
                app="other",
                template=build_pod_spec(
                    topology_spread_constraints=(build_spread_constraint(key="rack", is_hard=False),)
                ),
            ),
        ),
        (
            {},
            [
                PersistentVolumeClaim(name="data", namespace="shop", volume_name="disk"),
                PersistentVolume(name="disk", required_node_affinity=(RACK_AFFINITY_TERM,)),
            ],
        ),
    ],
)
def test_scheduling_node_label_delays_move(spec_fields, objects):
    workload = build_deployment("a1 a2 b1", template=replace(SPREAD_TEMPLATE, **spec_fields))
    pvc_names = tuple(item.name for item in objects if isinstance(item, PersistentVolumeClaim))
    workload = [replace(item, pvc_names=pvc_names) if item.kind == "Pod" else item for item in workload]
    cluster = FakeCluster(*workload, *objects, rebalance=True, settle_s=30)
    assert run_with_churn(cluster, lambda index: relabel_nodes(cluster, "rack", index)).calls == []
    assert len(cluster.run(15).get_evicted_pod_names()) == 1


def test_node_label_history_is_bounded_and_keeps_time_of_dropped_key():
    cluster = FakeCluster()
    cluster.put_object(build_node("a1", labels={ZONE: "d"}))
    for index in range(100):
        cluster.now_s += 1
        cluster.put_object(build_node("a1", labels={ZONE: "d", f"unique-{index}": ""}))
    assert 600 <= cluster.view.get_node_changed_s(build_node("a1"), {ZONE}) < 690


def test_irrelevant_node_label_does_not_explain_reverted_move():
    cluster = run_with_reverted_moves(
        6, on_revert=lambda cluster, pod: relabel_nodes(cluster, "heartbeat", cluster.now_s)
    )
    assert (len(cluster.get_evicted_pod_names()), "moves-undone" in cluster.list_refusal_codes()) == (2, True)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_refused_size_fails_eviction_but_keeps_admission_verified(is_scaled):
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    cluster.is_admission_reachable = False
    assert len(cluster.run(1).get_evicted_pod_names()) == 1
    replica_set = cluster.view.get_namespace("shop").get_workload("ReplicaSet", "web-1")
    cluster.put_object(replace(replica_set, template_annotations={SIZE_REFUSED: "{}"}, generation=1 + is_scaled))
    history = cluster.evictor._history
    history.admission._last_result_s, history.admission._has_succeeded = cluster.now_s, True
    (failure,) = cluster.run(10).get_actions("missed")
    assert (failure.code, "webhook" in failure.detail) == ("size-refused", False)
    assert history.admission.is_verified(cluster.now_s)
