"""A pod that is unready after an OOM kill gets its fix, and no other pod is disrupted for it."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    build_deployment,
    build_node,
    build_pod_spec,
    build_replica,
    build_spread_constraint,
)
from tests.support.disruption_scenarios import LIMITED_TEMPLATE, RESTARTING_TEMPLATE, build_web_pdb, start_oom_loop
from tests.support.fake_cluster import FakeCluster
from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.objects import NodeAffinityTerm, PersistentVolumeClaim, Taint
from trimtab.cluster.selectors import build_selector
from trimtab.units import GIB

FAILED_NODES = (build_node("c1", ready=False), build_node("c2", ready=False))


@pytest.mark.parametrize(
    ("mode", "template", "verb"),
    [
        ("InPlace", LIMITED_TEMPLATE, "resize"),
        ("InPlace", RESTARTING_TEMPLATE, "resize"),
        ("Recreate", LIMITED_TEMPLATE, "evict"),
    ],
)
def test_open_breaker_allows_oom_fix_of_unready_pods(mode, template, verb):
    cluster = FakeCluster(*build_deployment("a1 a2 b1 b2", template=template), *FAILED_NODES)
    assert start_oom_loop(cluster, mode).run(30).list_call_verbs() == [verb] * 4


@pytest.mark.parametrize(("mode", "template"), [("InPlace", RESTARTING_TEMPLATE), ("Recreate", LIMITED_TEMPLATE)])
@pytest.mark.parametrize(("node_names", "is_ready"), [("a1 b1", True), ("c1 c2", False)])
def test_open_breaker_blocks_disruption_of_ready_pods_and_on_unready_nodes(mode, template, node_names, is_ready):
    cluster = FakeCluster(*build_deployment(node_names, template=template), *FAILED_NODES)
    start_oom_loop(cluster, mode, is_ready=is_ready).run(30)
    assert (cluster.calls, cluster.list_refusal_codes()) == ([], {"breaker"})


@pytest.mark.parametrize(("target", "resize_count"), [("2/2Gi", 2), ("2/256Mi", 0), ("100m/1Gi", 0)])
def test_open_breaker_allows_only_upsize(target, resize_count):
    cluster = FakeCluster(
        *build_deployment("a1 b1", template=build_pod_spec(1000, GIB)), *FAILED_NODES
    ).send_recommendation(target, mode="InPlace")
    assert cluster.run(30).list_call_verbs() == ["resize"] * resize_count
    assert "breaker" in cluster.list_refusal_codes()


def test_restart_of_unready_pods_ignores_pdb_and_rate_limit():
    cluster = FakeCluster(
        *build_deployment("a1 a2 b1 b2", template=RESTARTING_TEMPLATE), build_web_pdb(3), evictions_per_minute=1
    )
    assert start_oom_loop(cluster, "InPlace").run(10).list_call_verbs() == ["resize"] * 4


def test_oom_kill_supersedes_restarting_resize():
    cluster = (
        FakeCluster(*build_deployment("a1 b1", template=RESTARTING_TEMPLATE))
        .send_recommendation("100m/200Mi", mode="InPlace")
        .run(1)
    )
    ((_, _, resized_pod),) = cluster.calls
    start_oom_loop(cluster, "InPlace", target="100m/400Mi").run(15)
    assert [pod.name for _, _, pod in cluster.calls].count(resized_pod.name) == 2


@pytest.mark.parametrize(("mode", "template"), [("InPlace", RESTARTING_TEMPLATE), ("Recreate", LIMITED_TEMPLATE)])
def test_backoff_after_failed_move_allows_oom_fix(mode, template):
    cluster = FakeCluster(
        *build_deployment(
            "a1 a2 b1", template=replace(template, topology_spread_constraints=(build_spread_constraint(),))
        ),
        rebalance=True,
    )
    cluster.select_node = lambda victim: victim.node
    assert cluster.run(20).list_action_codes("missed") == ["wrong-place"]
    assert len(start_oom_loop(cluster, mode).run(30).calls) == 1 + 3


def test_backoff_after_failed_oom_fix_blocks_eviction():
    cluster = FakeCluster(*build_deployment("a1 b1 c1", template=LIMITED_TEMPLATE))
    cluster.is_admission_reachable = False
    assert len(start_oom_loop(cluster, "Recreate").run(120).get_evicted_pod_names()) == 1
    assert "back-off" in cluster.list_refusal_codes()


def build_full_cluster(*objects, apps=("web",), template=LIMITED_TEMPLATE, is_ready=False, pvc_names=()):
    """Return a cluster in an OOM loop, whose nodes have capacity for their pods of 128Mi and for none of 2Gi."""
    workload_objects = [item for app in apps for item in build_deployment("a1 b1 c1", app=app, template=template)]
    cluster = FakeCluster(
        *(replace(item, pvc_names=pvc_names) if item.kind == "Pod" else item for item in workload_objects), *objects
    )
    for name in cluster.view.nodes:
        cluster.put_object(
            build_replica(name, name, namespace="other", template=build_pod_spec(100, 15 * GIB), owner=None)
        )
    cluster.proposed_purposes = ("resize",)
    cluster.select_node = lambda victim: ""
    for app in apps:
        start_oom_loop(cluster, "Recreate", app, target="100m/2Gi", is_ready=is_ready)
    return cluster


def test_full_cluster_allows_one_pending_replacement():
    cluster = build_full_cluster()
    assert (len(cluster.run(10).run_minutes(5).get_evicted_pod_names()), cluster.get_actions("missed")) == (1, [])
    assert cluster.evictor.is_idle(cluster.now_s)
    cluster.restart()
    assert len(cluster.run_minutes(90).get_evicted_pod_names()) == 1
    assert cluster.list_action_codes("missed") == ["pending"]
    cluster.restart()
    assert len(cluster.run(30).get_evicted_pod_names()) == 1
    assert "awaiting-node" in cluster.list_refusal_codes()


@pytest.mark.parametrize(("wait_minutes", "failure_count"), [(2, 0), (33, 1)])
def test_next_pod_is_evicted_after_replacement_is_scheduled(wait_minutes, failure_count):
    cluster = build_full_cluster().run(10).run_minutes(wait_minutes)
    (pending_pod,) = cluster.view.pending_pods.values()
    cluster.put_object(build_node("a3", memory_bytes=3 * GIB))
    cluster.put_object(replace(pending_pod, node="a3"))
    assert len(cluster.run(90).get_evicted_pod_names()) == 2
    assert len(cluster.get_actions("missed")) == failure_count


def test_pending_replacements_do_not_open_breaker():
    cluster = build_full_cluster(*build_deployment("a2 b2", app="small"), apps=("web", "api", "db"))
    assert len(cluster.run(30).run_minutes(33).get_actions("missed")) == 3
    cluster.select_node = lambda victim: victim.node
    assert {"small-0", "small-1"} <= set(
        cluster.send_recommendation("200m/64Mi", "small").run(60).get_evicted_pod_names()
    )
    assert "breaker" not in cluster.list_refusal_codes()


def test_replacement_awaiting_node_reserves_no_capacity():
    cluster = build_full_cluster(*build_deployment("a2 b2", app="small"))
    cluster.is_stuck_terminating = lambda pod: pod.labels["app"] == "web"
    cluster.send_recommendation("200m/64Mi", "small").run(1)
    assert cluster.get_evicted_pod_names() == ["web-0"]
    assert cluster.run(250).get_evicted_pod_names() == ["web-0", "small-0"]


NODE_A1_SELECTOR = build_selector(labels={HOSTNAME: "a1"})
LOCAL_VOLUME = PersistentVolume(
    name="disk", required_node_affinity=(NodeAffinityTerm(build_selector(labels={"csi.invalid/node": "a1"})),)
)


@pytest.mark.parametrize(
    ("objects", "options"),
    [
        ([], {"is_ready": True}),
        ([], {"template": replace(LIMITED_TEMPLATE, node_selector=NODE_A1_SELECTOR)}),
        ([], {"template": replace(LIMITED_TEMPLATE, node_selector=build_selector(labels={"pool": "deleted"}))}),
        (
            [build_node(zone + number, taints=(Taint("gpu", "", "NoSchedule"),)) for zone in "abc" for number in "12"],
            {},
        ),
        ([build_node(zone + number, cordoned=True) for zone in "abc" for number in "12"], {}),
        (
            [
                build_node("a1", labels={"csi.invalid/node": "a1"}),
                LOCAL_VOLUME,
                PersistentVolumeClaim(name="data", namespace="shop", volume_name="disk"),
            ],
            {"pvc_names": ("data",)},
        ),
    ],
    ids=["ready", "pinned", "selector", "taint", "cordon", "local-volume"],
)
def test_full_cluster_blocks_eviction_if_pod_is_ready_or_new_node_would_not_help(objects, options):
    cluster = build_full_cluster(*objects, **options).run(30)
    assert cluster.calls == []
    assert cluster.list_refusal_codes()
