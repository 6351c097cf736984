"""The view's handling of lists, heartbeats, epochs and node loads."""

import random

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, build_deployment, build_node, build_pod_spec, build_record, build_replica
from tests.support.spread_planning import HOST_ANTI_AFFINITY
from trimtab.api.cluster_scoped import NodeLoad
from trimtab.api.objects import Container, HostPort, Owner
from trimtab.api.records import CLUSTER_SCOPE, Heartbeat, ListCompleted, ObjectDeleted
from trimtab.api.topics import Partitioner
from trimtab.cluster.pod_requests import compute_node_load
from trimtab.cluster.view import ClusterView

POD_A, POD_B, POD_C = (build_replica(name, "a1") for name in "abc")
LIST_COMPLETED = ListCompleted(0, "Pod")


def apply_records(view, *bodies, epoch=1, generation=1, time_s=0.0):
    records = (build_record(body, time_s, epoch=epoch, generation=generation) for body in bodies)
    return [change for record in records for change in view.apply_record(record)]


def build_heartbeat(pod_count, **fields):
    return Heartbeat(0, {"Pod": pod_count}, **fields)


def list_pod_names(view):
    return sorted(view.get_namespace("shop").pods)


@pytest.fixture
def view():
    view = ClusterView()
    apply_records(view, POD_A, POD_B, LIST_COMPLETED, build_heartbeat(2), Heartbeat(CLUSTER_SCOPE))
    assert view.get_stale_reason(0) is None
    return view


def test_relist_deletes_unlisted_objects_and_is_stale_until_complete(view):
    assert apply_records(view, POD_B, generation=2) == []
    assert "being listed" in view.get_stale_reason(0)
    assert apply_records(view, LIST_COMPLETED, build_heartbeat(1), generation=2) == [(POD_A, None)]
    assert view.get_stale_reason(0) is None


def test_empty_list_deletes_all_objects(view):
    apply_records(view, LIST_COMPLETED, generation=2)
    assert list_pod_names(view) == []


def test_duplicate_list_marker_deletes_nothing(view):
    assert apply_records(view, LIST_COMPLETED) == []
    assert list_pod_names(view) == ["a", "b"]


def test_list_marker_affects_only_its_kind_and_partition():
    view = ClusterView(Partitioner("default", 2))
    other_namespace = next(
        f"n{index}" for index in range(99) if view.get_partition(f"n{index}") != view.get_partition("shop")
    )
    apply_records(view, *build_deployment("a1"), build_replica("x", "a1", namespace=other_namespace))
    apply_records(view, ListCompleted(view.get_partition("shop"), "Pod"), generation=2)
    assert (list_pod_names(view), list(view.get_namespace(other_namespace).pods)) == ([], ["x"])
    assert view.get_workload(WEB)


def test_records_of_older_epoch_are_ignored(view):
    apply_records(view, POD_A, POD_B, LIST_COMPLETED, build_heartbeat(2), epoch=2)
    assert (
        apply_records(
            view,
            POD_C,
            ObjectDeleted("Pod", "shop", "a"),
            LIST_COMPLETED,
            build_heartbeat(2),
            epoch=1,
            generation=9,
            time_s=100,
        )
        == []
    )
    apply_records(view, Heartbeat(CLUSTER_SCOPE), epoch=2, time_s=100)
    assert "no heartbeat" in view.get_stale_reason(100)


def test_record_of_older_generation_is_ignored(view):
    apply_records(view, POD_B, LIST_COMPLETED, generation=2)
    assert apply_records(view, POD_A, generation=1) == []


def test_heartbeat_count_detects_lost_record(view):
    apply_records(view, build_heartbeat(3))
    assert "a record was lost" in view.get_stale_reason(0)


def test_lost_record_keeps_view_stale_until_relist(view):
    view.get_freshness(0).mark_record_lost()
    apply_records(view, build_heartbeat(2))
    assert "a record was lost" in view.get_stale_reason(0)
    apply_records(view, POD_A, POD_B, LIST_COMPLETED, build_heartbeat(2), generation=2)
    assert view.get_stale_reason(0) is None


def test_missing_heartbeat_clock_skew_or_failed_watch_makes_view_stale(view):
    assert "first list" in ClusterView().get_stale_reason(0)
    assert "ahead of this process's" in view.get_stale_reason(-60)
    apply_records(view, build_heartbeat(2, unhealthy_kinds={"Pod": "watch timed out"}))
    assert "watch timed out" in view.get_stale_reason(0)


def test_compacted_topic_may_have_list_marker_before_updates():
    view = ClusterView()
    apply_records(view, POD_C)
    apply_records(view, POD_B, LIST_COMPLETED, POD_A, build_heartbeat(2), Heartbeat(CLUSTER_SCOPE), generation=2)
    assert (list_pod_names(view), view.get_stale_reason(0)) == (["a", "b"], None)


def test_pod_change_updates_only_its_node_load(view):
    apply_records(view, build_node("a1"), build_node("a2"))
    revision = view.load_revision
    assert view.get_node_load("a1").requested["cpu"] == 200
    apply_records(view, replace(POD_A, terminating=True), replace(POD_B, phase="Succeeded"), build_replica("p", ""))
    assert view.get_node_load("a1").requested["cpu"] == 100
    assert list(view.iter_nodes_with_changed_load(revision)) == ["a1"]
    assert [pod.name for pod in view.pending_pods.values()] == ["p"]


def test_updated_node_load_equals_recomputed_load():
    container = Container("app", other_requests=(("gpu", 1),), host_ports=(HostPort(80),))
    spec = build_pod_spec(containers=(container,), pod_affinity_terms=(HOST_ANTI_AFFINITY,))
    view, generator = ClusterView.from_objects([build_node("a1")]), random.Random(0)
    for _ in range(100):
        for name in generator.choices("abc", k=generator.randrange(1, 5)):
            pods = (None, build_replica(name, "a1"), build_replica(name, "a1", template=spec))
            view.store_object("Pod", "shop", name, generator.choice(pods))
        assert view.get_node_load("a1") == compute_node_load("a1", view.list_node_pods("a1"))


def test_workload_of_pod_follows_change_of_owner():
    deployment, replica_set, pod = build_deployment("a1")
    view = ClusterView.from_objects([deployment, replica_set, pod])
    assert view.get_workload_id(pod) == WEB
    view.store_object("ReplicaSet", "shop", replica_set.name, replace(replica_set, owner=None))
    assert view.get_workload_id(pod).kind == "ReplicaSet"


def test_partial_view_keeps_published_loads_after_dropping_partition():
    view = ClusterView(has_all_namespaces=False)
    apply_records(view, build_node("a1"), POD_A, NodeLoad(name="a1", requested={"cpu": 900}))
    view.drop_partition(0)
    assert (view.get_node_load("a1").requested, list_pod_names(view), list(view.nodes)) == ({"cpu": 900}, [], ["a1"])


def test_pod_resolves_to_deployment_without_replica_set():
    pod = build_replica("x", "a1", labels={"pod-template-hash": "5d9"}, owner=Owner("ReplicaSet", "web-5d9", "1"))
    assert ClusterView.from_objects([pod]).get_workload_id(pod) == WEB
