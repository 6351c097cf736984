"""How the gate paces and verifies the evictions of the per-pod plugins."""

import asyncio
import itertools
import json

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, build_deployment, build_node, build_replica
from tests.support.disruption_scenarios import LIMITED_TEMPLATE, build_web_pdb, start_oom_loop
from tests.support.fake_cluster import FakeCluster
from tests.support.plugin_planning import (
    ANTI_AFFINITY,
    DUPLICATES,
    FAILED,
    LIFETIME,
    RESTARTS,
    TAINTS,
    build_anti_affinity,
    build_policy_text,
    build_tainted_node,
)
from tests.support.spread_planning import update_pods
from trimtab.api.objects import ContainerStatus, Owner, Workload
from trimtab.api.records import Action
from trimtab.descheduling.background_evictions import (
    EVICTION_IN_PROGRESS_ANNOTATION,
    REQUEST_EVICT_ONLY_ANNOTATION,
    parse_feature_gates,
)
from trimtab.errors import InvalidInputError
from trimtab.kube.responses import ApiResponse
from trimtab_evictor.cluster_client import KubeCluster

RESTARTS_POLICY = build_policy_text({RESTARTS: {"podRestartThreshold": 5}})
CRASH_STATUSES = (ContainerStatus("app", restart_count=9, waiting_reason="CrashLoopBackOff"),)
BACKGROUND_GATE = ("EvictionsInBackground=true",)


def list_call_gaps_s(cluster):
    times_s = [time_s for time_s, _, _ in cluster.calls]
    return [later_s - earlier_s for earlier_s, later_s in itertools.pairwise(times_s)]


def test_replicas_that_expire_together_are_replaced_one_by_one():
    policy = build_policy_text({LIFETIME: {"maxPodLifeTimeSeconds": 500}})
    cluster = FakeCluster(*build_deployment("a1 b1 c1"), policy=policy).run(60)
    assert cluster.get_evicted_pod_names() == ["web-0", "web-1", "web-2"]
    assert min(list_call_gaps_s(cluster)) > cluster.ready_after_s
    assert [action.strategy for action in cluster.get_actions("verified")] == [LIFETIME] * 3


def test_replacement_that_never_starts_costs_one_pod():
    policy = build_policy_text({LIFETIME: {"maxPodLifeTimeSeconds": 500, "states": ["Pending"]}})
    cluster = FakeCluster(*update_pods(build_deployment("a1 b1 c1"), phase="Pending", ready=False), policy=policy)
    cluster.ready_after_s = float("inf")
    assert cluster.run_minutes(20).get_evicted_pod_names() == ["web-0"]


def test_unready_crashing_replicas_are_replaced_one_by_one():
    deployment = update_pods(build_deployment("a1 b1 c1"), ready=False, container_statuses=CRASH_STATUSES)
    cluster = FakeCluster(*deployment, policy=RESTARTS_POLICY).run(60)
    assert len(cluster.calls) == 3 and min(list_call_gaps_s(cluster)) > cluster.ready_after_s


def test_fault_that_follows_pod_backs_off_across_restarts():
    cluster = FakeCluster(*build_deployment("a1 b1 c1"), policy=RESTARTS_POLICY)
    for _ in range(18):
        for pod in cluster.list_pods():
            cluster.put_object(replace(pod, ready=False, container_statuses=CRASH_STATUSES))
        cluster.restart()
        cluster.run(2).now_s += 3
        cluster.run(3).now_s += 292
        cluster.run(3).now_s += 7
    # Each replacement is Ready at first, so the three original pods are replaced before the first back-off.
    *_, first_backoff_s, second_backoff_s = list_call_gaps_s(cluster)
    assert len(cluster.calls) == 5 and first_backoff_s >= 900 and second_backoff_s >= 3600


def test_pdb_that_crashes_have_broken_is_reported_with_remedy():
    deployment = update_pods(build_deployment("a1 b1 c1"), ready=False, container_statuses=CRASH_STATUSES)
    cluster = FakeCluster(*deployment, build_web_pdb(2), policy=RESTARTS_POLICY).run(10)
    assert not cluster.calls and "AlwaysAllow" in cluster.get_actions("refused")[0].detail


def test_oom_loop_is_resized_in_place_and_not_evicted():
    policy = build_policy_text({RESTARTS: {"podRestartThreshold": 1}})
    cluster = FakeCluster(*build_deployment("a1 b1", template=LIMITED_TEMPLATE), policy=policy)
    assert start_oom_loop(cluster, "InPlaceOrRecreate").run(30).list_call_verbs() == ["resize"] * 2


def test_one_eviction_moves_and_resizes():
    cluster = FakeCluster(*build_deployment("a1 b1"), build_tainted_node("a1"), policy=build_policy_text({TAINTS: {}}))
    cluster.select_node = lambda victim: "c1"
    cluster.send_recommendation("500m/512Mi").run(30)
    assert [action.purposes for action in cluster.get_actions("verified")] == [("move", "resize"), ("resize",)]


def test_mutual_anti_affinity_of_two_workloads_costs_one_eviction():
    objects = [
        item
        for app, other_app in (("api", "web"), ("web", "api"))
        for item in build_deployment(
            "a1", app=app, template=replace(LIMITED_TEMPLATE, pod_affinity_terms=(build_anti_affinity(other_app),))
        )
    ]
    cluster = FakeCluster(*objects, policy=build_policy_text({ANTI_AFFINITY: {}}))
    cluster.select_node = lambda victim: "c1"
    assert cluster.run(30).get_evicted_pod_names() == ["api-0"]


@pytest.mark.parametrize(
    ("policy_fields", "settings", "expected_count"),
    [
        ({}, {}, 3),
        ({"maxNoOfPodsToEvictTotal": 2}, {}, 2),
        ({}, {"evictions_per_minute": 1}, 1),
        ({}, {"dry_run": True}, 0),
    ],
)
def test_failed_pods_are_removed_within_limits(policy_fields, settings, expected_count):
    failed_pods = [build_replica(f"failed-{index}", "a1", phase="Failed", ready=False) for index in range(3)]
    policy = build_policy_text({FAILED: {"minPodLifetimeSeconds": 0}}, **policy_fields)
    cluster = FakeCluster(*build_deployment("a1"), *failed_pods, build_web_pdb(1), policy=policy, **settings)
    cluster.proposed_purposes = ("move", "cleanup")
    assert cluster.run(30).list_call_verbs() == ["remove"] * expected_count
    assert len(cluster.get_actions("verified")) == expected_count
    assert len(cluster.get_actions("simulated")) == (3 if settings.get("dry_run") else 0)
    assert len(cluster.list_pods()) == 4 - expected_count


def start_migration(feature_gates=BACKGROUND_GATE, **annotations):
    """Return a cluster with a virtual machine on a tainted node. An eviction leaves its pod running."""
    owner = Workload(workload_kind="VirtualMachineInstance", name="vm", namespace="shop", uid="vm")
    annotations = {REQUEST_EVICT_ONLY_ANNOTATION: "", **annotations}
    pod = build_replica("launcher", "a1", owner=Owner(owner.kind, "vm", "vm"), annotations=annotations)
    policy = build_policy_text({TAINTS: {}})
    cluster = FakeCluster(owner, pod, build_tainted_node("a1"), policy=policy, feature_gates=feature_gates)
    cluster.is_call_applied = False
    return cluster.run(5), pod


def test_background_eviction_is_requested_once_and_verified():
    cluster, pod = start_migration()
    cluster.restart()
    cluster.run_minutes(5).put_object(replace(pod, name="target", uid="target", node="b1", created_s=cluster.now_s))
    cluster.put_object(replace(pod, phase="Succeeded", ready=False))
    assert [action.target_node for action in cluster.run(5).get_actions("verified")] == ["b1"]
    assert cluster.get_evicted_pod_names() == ["launcher"]


def test_cancelled_or_slow_background_eviction_backs_off():
    cluster, pod = start_migration()
    cluster.put_object(replace(pod, annotations=pod.annotations | {EVICTION_IN_PROGRESS_ANNOTATION: ""}))
    cluster.run(2).put_object(pod)
    assert "was cancelled" in cluster.run(10).get_actions("missed")[0].detail and len(cluster.calls) == 1
    assert "took over 20m" in start_migration()[0].run_minutes(21).get_actions("missed")[0].detail


def test_background_eviction_needs_gate_and_idle_pod():
    assert start_migration(())[0].list_refusal_codes() == {"protected"}
    assert start_migration(**{EVICTION_IN_PROGRESS_ANNOTATION: ""})[0].list_refusal_codes() == {"eviction-in-progress"}


@pytest.mark.parametrize(
    ("is_background", "message", "is_started"),
    [
        (True, "denied: Eviction triggered evacuation of VMI", True),
        (False, "denied: Eviction triggered evacuation of VMI", False),
        (True, "too many requests", False),
    ],
)
def test_evacuation_response_counts_as_started(is_background, message, is_started):
    class EvacuatingServer:
        async def send_request(self, *arguments, **options):
            return ApiResponse(429, json.dumps({"kind": "Status", "message": message}).encode())

    action = Action("id", "intent", "evict", WEB, "web-0", "uid", ("move",), "", is_background=is_background)
    call = KubeCluster(EvacuatingServer()).execute_action(action, build_replica("web-0", "a1"), None, lambda: True)
    assert (asyncio.run(call) is None) == is_started


def test_feature_gates_have_descheduler_syntax():
    assert parse_feature_gates(("ContextualLogging=true, EvictionsInBackground=True",))
    assert not parse_feature_gates(("AllAlpha=true", "EvictionsInBackground=false"))
    with pytest.raises(InvalidInputError, match="must be EvictionsInBackground=true"):
        parse_feature_gates(("EvictionInBackground=true",))


def test_replacement_that_completes_is_verified():
    policy = build_policy_text({LIFETIME: {"maxPodLifeTimeSeconds": 500}})
    cluster = FakeCluster(*build_deployment("a1"), policy=policy)
    cluster.run_until(lambda: cluster.get_actions("placed"))
    cluster.put_object(replace(cluster.list_pods()[0], phase="Succeeded"))
    assert "has completed" in cluster.run(1).get_actions("verified")[0].detail


def test_sibling_moves_in_place_of_recent_replacement():
    *objects, sibling = build_deployment("a1 b1")
    objects += [replace(sibling, name="web-z"), *map(build_tainted_node, ("a1", "a2", "b2", "c1", "c2"))]
    cluster = FakeCluster(*objects, policy=build_policy_text({TAINTS: {}, DUPLICATES: {}}))
    cluster.select_node = lambda victim: "b1" if victim.node == "a1" else "c1"
    cluster.run(10).put_object(build_node("c1"))
    assert cluster.run(130).get_evicted_pod_names() == ["web-0", "web-z"]
