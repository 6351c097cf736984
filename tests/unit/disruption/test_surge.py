"""The surge procedure: when it applies, that it costs no availability, and that it leaks no pod."""

import pytest
import yaml
from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    build_pod_spec,
    build_spread_constraint,
)
from tests.support.disruption_scenarios import SPREAD_TEMPLATE, build_web_pdb
from tests.support.fake_cluster import SimulatedCrashError
from tests.support.plugin_planning import (
    ALL_CONSTRAINTS,
    DUPLICATES,
    LIFETIME,
    TAINTS,
    build_policy_text,
    build_tainted_node,
)
from tests.support.surge_cluster import (
    ALL_NODES,
    TARGET,
    SurgeCluster,
    assert_rolled_back,
    build_fillers,
    build_resize_cluster,
    build_skewed_cluster,
    build_surge_deployment,
    start_surge,
)
from trimtab.api.annotations import DO_NOT_DISRUPT, EXEMPT, MAINTENANCE_WINDOW, PAUSED
from trimtab.api.objects import (
    Container,
    ContainerStatus,
    HostPort,
    Owner,
    PersistentVolumeClaim,
    PodAffinityTerm,
    Resources,
    Service,
    Workload,
)
from trimtab.api.policy import ResourceQuota
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.selectors import build_selector
from trimtab.units import MIB

WEB_SELECTOR = build_selector(labels={"app": "web"})
HASH_SELECTOR = build_selector(labels={"pod-template-hash": "1"})
ANTI_AFFINITY = (PodAffinityTerm(HOSTNAME, WEB_SELECTOR, is_anti_affinity=True),)


def test_single_replica_under_pdb_is_evicted_after_min_ready_seconds():
    cluster = build_resize_cluster("a1", build_web_pdb(1), deployment={"min_ready_s": 20}).run(60)
    (pod,) = cluster.list_pods()
    assert cluster.list_call_verbs() == ["release", "evict"]
    assert cluster.calls[-1][0] >= pod.ready_since_s + 20
    assert pod.spec.containers[0].requests == Resources(500, 128 * MIB)
    assert cluster.min_ready_count == 1
    assert cluster.list_action_codes("verified") == [""]


def test_skewed_workload_is_rebalanced_despite_pdb_and_policy_min_replicas():
    policy = build_policy_text(ALL_CONSTRAINTS, evictor={"minReplicas": 10})
    cluster = build_skewed_cluster(build_web_pdb(6), policy=policy).run(60)
    assert cluster.count_pods_by_zone() == [2, 2, 2]
    assert cluster.list_call_verbs() == ["release", "evict"] * 2
    assert cluster.min_ready_count == 6


@pytest.mark.parametrize(
    ("plugins", "node_names"),
    [({TAINTS: {}}, "c2"), ({DUPLICATES: {}}, "a1 a1"), ({LIFETIME: {"maxPodLifeTimeSeconds": 500}}, "a1")],
    ids=["taints", "duplicates", "lifetime"],
)
def test_move_of_any_strategy_surges(plugins, node_names):
    objects = (*build_surge_deployment(node_names), build_tainted_node("c2"), build_web_pdb(len(node_names.split())))
    cluster = SurgeCluster(*objects, policy=build_policy_text(plugins, evictor={"minReplicas": 3}))
    cluster.select_node = lambda pod: "b1"
    assert cluster.run(15).list_call_verbs() == ["release", "evict"]
    assert cluster.list_action_codes("verified") == [""]
    assert cluster.min_ready_count == len(cluster.initial_uids)


@pytest.mark.parametrize(("max_pod_count", "expected_verbs"), [(4, ["release", "evict"]), (3, [])])
def test_consolidation_moves_single_replica_only_by_surge(max_pod_count, expected_verbs):
    quota = ResourceQuota(name="quota", namespace="shop", hard={"count/pods": max_pod_count})
    large_objects = build_surge_deployment("a2 a2", app="api", template=build_pod_spec(1200))
    cluster = SurgeCluster(*build_surge_deployment("a1"), *large_objects, quota, consolidate=True)
    cluster.proposed_purposes, cluster.select_node = (), lambda pod: "a2"
    assert [verb for _, verb, pod in cluster.run(30).calls if pod.name == "web-0"] == expected_verbs


@pytest.mark.parametrize(("template", "expected_count"), [(build_pod_spec(), 3), (SPREAD_TEMPLATE, 1)])
def test_concurrent_surges_stay_within_max_surge(template, expected_count):
    cluster = build_resize_cluster(ALL_NODES, deployment={"max_surge": 3, "template": template})
    cluster.ready_after_s = 12
    released_counts = [len(cluster.run(1).list_released_pods()) for _ in range(100)]
    assert max(released_counts) == expected_count
    assert not cluster.get_active_uids() & cluster.initial_uids
    assert cluster.min_ready_count == 6


def test_rate_limit_applies_to_evictions_that_become_due_together():
    objects = [item for app in "abcd" for item in build_surge_deployment("a1", app=app)]
    cluster = SurgeCluster(*objects, evictions_per_minute=2)
    cluster.ready_after_s = 1000
    for app in "abcd":
        cluster.send_recommendation(TARGET, app)
    assert len(cluster.run(90).list_released_pods()) == 4
    for pod in cluster.list_pods():
        cluster.put_object(replace(pod, phase="Running", ready=True))
    assert len(cluster.run(55).get_evicted_pod_names()) == 2
    assert len(cluster.run(15).get_evicted_pod_names()) == 4


HOST_PORT_TEMPLATE = build_pod_spec(
    containers=(Container("app", Resources(100, 128 * MIB), host_ports=(HostPort(80),)),)
)
EXCLUSIONS = {
    "allows no extra pod": ([], {"max_surge": 0}),
    "host port 80": ([], {"template": HOST_PORT_TEMPLATE}),
    "Service web selects": ([Service(name="web", namespace="shop", selector=HASH_SELECTOR)], {}),
    "PodDisruptionBudget web selects": ([replace(build_web_pdb(0), selector=HASH_SELECTOR)], {}),
    "ReplicationController old would adopt": (
        [Workload(workload_kind="ReplicationController", name="old", namespace="shop", selector=WEB_SELECTOR)],
        {},
    ),
    "ResourceQuota": ([ResourceQuota(name="quota", namespace="shop", hard={"count/pods": 6})], {}),
    "anti-affinity": ([], {"template": build_pod_spec(pod_affinity_terms=ANTI_AFFINITY)}),
    "no suitable node": (build_fillers(ALL_NODES, 3450), {}),
}


@pytest.mark.parametrize("cause", EXCLUSIONS)
def test_excluded_pod_falls_back_to_eviction_and_min_replicas(cause):
    objects, deployment = EXCLUSIONS[cause]
    cluster = build_resize_cluster(ALL_NODES, *objects, deployment=deployment).run(2)
    assert cluster.list_call_verbs()[0] == "evict"
    assert cause in cluster.get_actions("intent")[0].surge_refusal

    cluster = build_resize_cluster(ALL_NODES, *objects, deployment=deployment, min_replicas=7).run(2)
    assert cluster.calls == []
    (refused,) = cluster.get_actions("refused")
    assert refused.code == "too-few-replicas" and cause in refused.detail


def test_move_without_quota_for_second_copy_respects_policy_min_replicas():
    policy = build_policy_text(ALL_CONSTRAINTS, evictor={"minReplicas": 10})
    cluster = build_skewed_cluster(*EXCLUSIONS["ResourceQuota"][0], policy=policy).run(5)
    assert cluster.calls == []
    assert cluster.list_refusal_codes() == {"protected"}


@pytest.mark.parametrize("access_mode", ["is_read_write_once", "is_read_write_once_pod"])
def test_exclusive_volume_prevents_surge(access_mode):
    cluster = build_resize_cluster("a1", PersistentVolumeClaim(name="data", namespace="shop", **{access_mode: True}))
    cluster.put_object(replace(cluster.list_pods()[0], pvc_names=("data",)))
    assert cluster.run(2).calls == []
    assert "data is ReadWriteOnce" in cluster.get_actions("refused")[0].detail


@pytest.mark.parametrize("max_unavailable", [0, "0%"])
def test_pdb_with_zero_max_unavailable_means_never(max_unavailable):
    cluster = build_resize_cluster("a1 b1", replace(build_web_pdb(2), max_unavailable=max_unavailable)).run(5)
    assert cluster.calls == []
    assert "means never" in cluster.get_actions("refused")[0].detail


def test_quota_for_one_extra_pod_is_shared_without_falling_back():
    quota = ResourceQuota(name="quota", namespace="shop", hard={"count/pods": 5})
    cluster = build_resize_cluster("a1 b1", *build_surge_deployment("a1 b1", app="api"), quota)
    cluster.send_recommendation(TARGET, "api").run(100)
    assert not cluster.get_active_uids() & cluster.initial_uids
    assert cluster.min_ready_count == 4


@pytest.mark.parametrize(("match_label_keys", "expected_verb"), [((), "evict"), (("pod-template-hash",), "release")])
def test_released_pod_counts_toward_spread_unless_hash_is_in_match_label_keys(match_label_keys, expected_verb):
    """Zone c is full, so with the original counted, the hard constraint allows no second pod in zone a or b."""
    constraint = build_spread_constraint(match_label_keys=match_label_keys)
    deployment = {"template": build_pod_spec(topology_spread_constraints=(constraint,))}
    cluster = build_resize_cluster("a1 b1", *build_fillers("c1 c2", 4000), deployment=deployment).run(2)
    assert cluster.list_call_verbs() == [expected_verb]


FAILURES = {
    "not-replaced": {"can_create_pods": False},
    "pending": {"select_node": lambda pod: None},
    "wrong-place": {"select_node": lambda pod: "a2", "ready_after_s": 0},
    "not-ready": {"ready_after_s": 10_000},
    "eviction-blocked": {"scripted_responses": [None, *[Refusal(RefusalCode.PDB, "429", retry_after_s=999)]]},
}


@pytest.mark.parametrize("code", FAILURES)
def test_failed_replacement_is_rolled_back_with_backoff(code):
    cluster = build_skewed_cluster(surge_timeout_s=30)
    vars(cluster).update(FAILURES[code])
    assert cluster.run(60).list_action_codes("missed") == [code]
    assert_rolled_back(cluster)
    assert cluster.list_call_verbs().count("release") == 1
    assert "back-off" in cluster.list_refusal_codes()


def test_replacement_of_wrong_size_is_rolled_back():
    cluster = build_resize_cluster()
    cluster.is_admission_reachable = False
    assert cluster.run(10).list_action_codes("missed") == ["wrong-size"]
    assert_rolled_back(cluster)


def test_replacement_with_error_is_rolled_back_before_surge_timeout():
    cluster = start_surge(build_resize_cluster())
    statuses = (ContainerStatus("app", waiting_reason="ImagePullBackOff"),)
    cluster.put_object(replace(cluster.list_pods()[-1], container_statuses=statuses))
    assert cluster.run(65).list_action_codes("missed") == ["not-ready"]
    assert_rolled_back(cluster)


@pytest.mark.parametrize(
    ("annotation", "value", "code"),
    [
        (PAUSED, "true", "paused"),
        (EXEMPT, "true", "exempt"),
        (MAINTENANCE_WINDOW, "12:00-13:00", "window"),
        (DO_NOT_DISRUPT, "true", "do-not-disrupt"),
    ],
)
def test_protection_added_midway_deletes_ready_replacement(annotation, value, code):
    """Without a deletion cost, the ReplicaSet would delete one of the two originals, which share a node."""
    cluster = start_surge(build_resize_cluster("a1 a1", deployment={"min_ready_s": 100}), ready_after_s=0).run(2)
    if annotation == DO_NOT_DISRUPT:
        for pod in cluster.list_pods():
            cluster.put_object(replace(pod, annotations=pod.annotations | {annotation: value}))
    else:
        cluster.update_workload("Deployment", "web", annotations={annotation: value})
    assert cluster.run(5).list_action_codes("abandoned") == [code]
    assert_rolled_back(cluster)


def test_rollout_midway_restores_label():
    cluster = start_surge(build_resize_cluster())
    cluster.can_create_pods = False
    old_replica_set = cluster.view.get_namespace("shop").get_workload("ReplicaSet", "web-1")
    cluster.put_object(replace(old_replica_set, name="web-2", uid="web-2"))
    assert cluster.run(5).list_action_codes("abandoned") == ["rollout"]
    assert_rolled_back(cluster)


@pytest.mark.parametrize("replicas", [0, 5, 8])
def test_scaling_during_move_restores_label(replicas):
    cluster = start_surge(build_skewed_cluster())
    cluster.scale_deployment(replicas)
    assert cluster.run(2).list_action_codes("abandoned") == ["scaling"]
    assert "undo" in cluster.list_call_verbs() and "evict" not in cluster.list_call_verbs()
    assert cluster.count_ready_pods() == min(replicas, 6)


def test_released_pod_serves_until_lost_sibling_is_replaced():
    cluster = start_surge(build_resize_cluster("a1 b1"), ready_after_s=5)
    cluster.ready_after_s = 20
    cluster.delete_object(cluster.view.get_namespace("shop").pods["web-1"])
    assert cluster.run(15).list_call_verbs() == ["release"]
    assert cluster.count_ready_pods() == 2
    assert cluster.run(10).list_call_verbs() == ["release", "evict"]


def test_resize_continues_after_scale_up():
    cluster = start_surge(build_resize_cluster(), ready_after_s=5)
    cluster.scale_deployment(2)
    assert cluster.run(15).list_call_verbs() == ["release", "evict"]


@pytest.mark.parametrize(("is_orphaning", "expected_verb"), [(False, "evict"), (True, "undo")])
def test_owner_deletion_treats_released_pod_like_its_siblings(is_orphaning, expected_verb):
    cluster = start_surge(build_resize_cluster())
    for owner in cluster.view.get_namespace("shop").list_workload_objects(cluster.get_actions("intent")[0].workload):
        cluster.delete_object(owner)
    replacement = cluster.list_pods()[-1]
    cluster.put_object(replace(replacement, owner=None)) if is_orphaning else cluster.delete_object(replacement)
    assert cluster.run(5).list_call_verbs() == ["release", expected_verb]
    assert cluster.list_released_pods() == []


def test_pod_of_pruned_replica_set_runs_until_new_revision_is_ready():
    cluster = start_surge(build_resize_cluster())
    replica_set = cluster.view.get_namespace("shop").get_workload("ReplicaSet", "web-1")
    cluster.delete_object(cluster.list_pods()[-1])
    cluster.delete_object(replica_set)
    cluster.ready_after_s = 10
    labels = {"app": "web", "pod-template-hash": "2"}
    cluster.put_object(replace(replica_set, name="web-2", uid="web-2", template_labels=labels))
    assert [pod.owner for pod in cluster.run(40).list_pods()] == [Owner("ReplicaSet", "web-2", "web-2")]
    assert cluster.min_ready_count == 1


@pytest.mark.parametrize("fault", ["crash-before", "crash-after", "lost-before", "lost-after"])
@pytest.mark.parametrize("call_index", [0, 1])
def test_surge_finishes_after_fault_in_any_call(fault, call_index):
    cluster = build_resize_cluster("a1", build_web_pdb(1))
    cluster.scripted_responses = [None] * call_index + [fault]
    assert cluster.run(60).list_call_verbs() == ["release", "evict"]
    assert cluster.list_action_codes("verified") == [""]
    assert cluster.min_ready_count == 1


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.parametrize("record_index", range(6))
def test_successor_without_surge_leaks_no_pod_after_crash_at_any_record(record_index, has_store):
    cluster = build_resize_cluster(deployment={"min_ready_s": 3})
    publish_record, crash_count = cluster.publish_record, len(cluster.records) + record_index

    def publish_or_crash(body):
        if len(cluster.records) < crash_count:
            return publish_record(body)
        cluster.publish_record, cluster.settings = publish_record, replace(cluster.settings, surge=False)
        cluster.records = cluster.records if has_store else []
        raise SimulatedCrashError

    cluster.publish_record = publish_or_crash
    (pod,) = cluster.run(60).list_pods()
    assert not cluster.settings.surge
    assert not pod.is_released and cluster.min_ready_count == 1


def test_successor_without_right_to_patch_evicts_once_replacement_is_available():
    cluster = start_surge(build_resize_cluster(), ready_after_s=5)

    async def refuse_patch(*_):
        return Refusal(RefusalCode.FORBIDDEN, "cannot patch resource pods")

    cluster.records, cluster.patch_pod = [], refuse_patch
    cluster.restart()
    assert cluster.run(30).list_call_verbs() == ["release", "evict"]
    assert cluster.min_ready_count == 1


def test_shutdown_waits_for_rollback():
    cluster = start_surge(build_resize_cluster())
    assert not cluster.evictor.is_idle(cluster.now_s)
    cluster.evictor.begin_shutdown()
    assert cluster.evictor.get_pending_work() == "the surge of shop/web-0"
    assert cluster.run(3).evictor.get_pending_work() is None
    assert_rolled_back(cluster)


def test_dry_run_neither_releases_nor_recovers():
    cluster = build_resize_cluster("a1", build_web_pdb(1), dry_run=True).run(20)
    assert [action.is_surge for action in cluster.get_actions("simulated")] == [True]
    assert cluster.calls == []

    cluster = start_surge(build_resize_cluster())
    cluster.settings = replace(cluster.settings, dry_run=True)
    cluster.restart()
    assert cluster.run(5).list_call_verbs() == ["release"]


def test_fallback_respects_min_replicas_of_profile_that_found_violation():
    policy = yaml.safe_load(build_policy_text({LIFETIME: {"maxPodLifeTimeSeconds": 500}}, evictor={"minReplicas": 3}))
    (other_profile,) = yaml.safe_load(build_policy_text({LIFETIME: {"maxPodLifeTimeSeconds": 9999}}))["profiles"]
    policy["profiles"].append(other_profile | {"name": "other"})
    quota = ResourceQuota(name="quota", namespace="shop", hard={"count/pods": 2})
    cluster = SurgeCluster(*build_surge_deployment("a1 b1"), quota, policy=yaml.safe_dump(policy))
    assert cluster.run(5).calls == []
    assert "minReplicas (3)" in cluster.get_actions("refused")[0].detail


@pytest.mark.parametrize(("min_available", "is_fenced_by_pdb"), [(None, False), (1, False), (2, True)])
def test_eviction_relies_on_pdb_only_if_it_would_refuse_after_rollback(min_available, is_fenced_by_pdb):
    cluster = build_resize_cluster("a1 b1", *([build_web_pdb(min_available)] if min_available else []))
    cluster.run_until(cluster.get_evicted_pod_names)
    assert cluster.was_fenced_by_pdb == is_fenced_by_pdb
