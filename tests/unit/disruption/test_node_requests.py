"""Surges that ask the node autoscaler for a node, in a full zone or for a larger size."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    build_node,
    build_pod_spec,
)
from tests.support.disruption_scenarios import SKEWED_NODES, SPREAD_TEMPLATE
from tests.support.surge_cluster import (
    ALL_NODES,
    SurgeCluster,
    assert_rolled_back,
    build_fillers,
    build_resize_cluster,
    build_skewed_cluster,
    build_surge_deployment,
)
from trimtab.api.policy import ResourceQuota
from trimtab.cluster.selectors import build_selector


def build_full_zone_cluster(**settings):
    return build_skewed_cluster(*build_fillers("c1 c2", 4000), **settings)


def test_full_zone_is_not_requested_without_flag():
    assert build_full_zone_cluster().run(5).calls == []


def test_full_zone_is_requested_and_used():
    cluster = build_full_zone_cluster(request_nodes=True).run(100)
    assert cluster.list_call_verbs() == ["release"]
    assert cluster.get_actions("intent")[0].steering_hint.target_domains == {"topology.kubernetes.io/zone": ("c",)}
    cluster.put_object(build_node("c3"))
    assert cluster.run(30).count_pods_by_zone() == [2, 2, 2]
    assert cluster.min_ready_count == 6


def test_stock_out_delays_only_further_node_requests():
    cluster = build_full_zone_cluster(request_nodes=True)
    assert cluster.run_minutes(9).get_actions("missed") == []
    assert cluster.run_minutes(3).list_action_codes("missed") == ["pending"]
    assert_rolled_back(cluster)
    assert cluster.list_call_verbs().count("release") == 1
    cluster.put_object(build_node("c3"))
    assert cluster.run_minutes(2).run(20).count_pods_by_zone() == [2, 2, 2]


def test_pending_replacement_loses_required_affinity_if_original_is_lost():
    cluster = build_full_zone_cluster(request_nodes=True).run(10)
    cluster.delete_object(cluster.list_released_pods()[0])
    cluster.settings = replace(cluster.settings, request_nodes=False)
    cluster.restart()
    assert cluster.run(10).count_ready_pods() == 6


def test_node_request_ends_when_original_becomes_unready():
    cluster = build_full_zone_cluster(request_nodes=True).run(5)
    cluster.put_object(replace(cluster.list_released_pods()[0], ready=False))
    assert cluster.run(1).list_call_verbs()[-1] == "undo"


def test_node_is_not_requested_for_pod_that_would_preempt():
    template = replace(SPREAD_TEMPLATE, priority=100)
    objects = (*build_surge_deployment(SKEWED_NODES, template=template), *build_fillers("c1 c2", 4000))
    assert SurgeCluster(*objects, rebalance=True, request_nodes=True).run(5).calls == []


def test_larger_size_requests_node():
    cluster = build_resize_cluster("a1", *build_fillers(ALL_NODES, 3800), request_nodes=True).run(100)
    assert cluster.list_call_verbs() == ["release"]
    cluster.put_object(build_node("a3"))
    assert [pod.node for pod in cluster.run(10).list_pods()] == ["a3"]
    assert cluster.min_ready_count == 1


OVERSIZED_TARGET = "6/128Mi"  # Each node has 4 CPUs.


def add_large_node(cluster):
    node = build_node("a3")
    cluster.put_object(replace(node, allocatable=node.allocatable | {"cpu": 8000}))


@pytest.mark.parametrize("mode", ["Recreate", "InPlaceOrRecreate"])
def test_size_above_every_node_requests_larger_node(mode):
    cluster = build_resize_cluster(target=OVERSIZED_TARGET, mode=mode, request_nodes=True).run(100)
    assert cluster.list_call_verbs() == ["release"]
    add_large_node(cluster)
    (pod,) = cluster.run(10).list_pods()
    assert (pod.node, pod.spec.containers[0].requests.cpu_millicores) == ("a3", 6000)
    assert cluster.min_ready_count == 1


def test_request_for_larger_node_is_rolled_back_with_backoff():
    cluster = build_resize_cluster(target=OVERSIZED_TARGET, request_nodes=True).run_minutes(20)
    assert cluster.list_action_codes("missed") == ["pending"]
    assert_rolled_back(cluster)


def test_oversized_replacement_is_replaced_if_original_is_lost():
    cluster = build_resize_cluster(target=OVERSIZED_TARGET, request_nodes=True).run(5)
    cluster.delete_object(cluster.list_released_pods()[0])
    assert cluster.run(20).count_ready_pods() == 1


@pytest.mark.parametrize(
    ("objects", "options"),
    [
        ([], {"request_nodes": False}),
        ([], {"mode": "InPlace"}),
        ([], {"deployment": {"max_surge": 0}}),
        ([], {"deployment": {"template": build_pod_spec(node_selector=build_selector(labels={HOSTNAME: "a1"}))}}),
        ([ResourceQuota(name="quota", namespace="shop", hard={"count/pods": 2})], {}),
    ],
)
def test_size_above_every_node_is_refused_without_node_request(objects, options):
    cluster = build_resize_cluster("a1 a1", *objects, target=OVERSIZED_TARGET, **{"request_nodes": True} | options)
    assert cluster.run(5).calls == []
    assert cluster.list_refusal_codes() == {"node-size"}
