"""The checks of the gate, each exercised through an evictor in a fake cluster."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, ZONE, build_deployment, build_node, build_pod_spec, build_spread_constraint
from tests.support.disruption_scenarios import LIMITED_TEMPLATE, SKEWED_NODES, build_spread_deployment, build_web_pdb
from tests.support.fake_cluster import FakeCluster
from tests.support.sizing_fixture import build_container, build_oom_statuses
from trimtab.api.annotations import DELETION_COST, EXEMPT, MAINTENANCE_WINDOW, PAUSED
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import PodSpec
from trimtab.api.records import AdmissionAck, Proposal
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.selectors import build_selector


def oom_kill_pod(cluster, *, is_ready):
    """OOM-kill the first pod, recommend more memory, and return the name of that pod."""
    pod = cluster.list_pods()[0]
    cluster.put_object(replace(pod, ready=is_ready, container_statuses=build_oom_statuses(cluster.now_s)))
    cluster.send_recommendation("100m/300Mi", lower="50m/100Mi", oom_killed_s=cluster.now_s)
    return pod.name


def test_no_action_without_policy_or_vpa():
    cluster = FakeCluster(*build_spread_deployment()).run(60)
    assert cluster.calls == []
    assert cluster.list_refusal_codes() == {"no-policy"}


def test_skewed_workload_is_rebalanced_by_two_verified_evictions():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True).run(120)
    assert (len(cluster.get_evicted_pod_names()), cluster.count_pods_by_zone()) == (2, [2, 2, 2])
    assert [action.actual_domains for action in cluster.get_actions("verified")] == [{ZONE: "c"}] * 2


def test_forged_proposal_does_not_evict_protected_pod():
    cluster = FakeCluster(
        *build_deployment(
            SKEWED_NODES,
            template=build_pod_spec(topology_spread_constraints=(build_spread_constraint(),), has_local_storage=True),
        ),
        rebalance=True,
    ).run(60)
    assert cluster.calls == []
    assert cluster.list_refusal_codes() == {"protected"}


def test_pdb_blocks_second_eviction_until_replacement_is_ready():
    cluster = FakeCluster(*build_spread_deployment(), build_web_pdb(5), rebalance=True)
    cluster.ready_after_s = 40
    assert len(cluster.run(30).get_evicted_pod_names()) == 1
    assert "pdb" in cluster.list_refusal_codes()
    assert len(cluster.run(30).get_evicted_pod_names()) == 2


def test_overlapping_pdbs_are_refused_without_api_call():
    cluster = FakeCluster(*build_spread_deployment(), build_web_pdb(1), build_web_pdb(1, "other"), rebalance=True)
    assert (cluster.run(30).calls, cluster.list_refusal_codes()) == ([], {"pdb-overlap"})


def test_eviction_is_retried_after_429():
    cluster = FakeCluster(*build_spread_deployment("a1 a2 b1"), rebalance=True)
    cluster.scripted_responses = [
        Refusal(RefusalCode.PDB, "too many requests"),
        Refusal(RefusalCode.PDB, "too many requests", retry_after_s=10),
    ]
    assert len(cluster.run(120).get_evicted_pod_names()) == 1
    first_s, second_s, third_s = (action.started_s for action in cluster.get_actions("intent"))
    assert first_s < second_s <= third_s - 10


def test_max_unavailable_applies_after_first_replacement_is_ready():
    cluster = FakeCluster(*build_deployment("a1 b1 c1 " * 10)).send_recommendation("200m/256Mi")
    cluster.ready_after_s = 40
    assert len(cluster.run(35).get_evicted_pod_names()) == 1
    assert len(cluster.run(35).get_evicted_pod_names()) == 1 + 3
    assert "pacing" in cluster.list_refusal_codes()


def test_unready_sibling_counts_toward_max_unavailable():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.put_object(replace(cluster.list_pods()[-1], ready=False, spec=build_pod_spec(has_local_storage=True)))
    assert (cluster.run(60).calls, cluster.list_refusal_codes()) == ([], {"pacing"})


def test_rate_limit_applies_to_3000_proposals_across_restart():
    apps = [f"app{index}" for index in range(1000)]
    small_template = build_pod_spec(1, 1, topology_spread_constraints=())
    cluster = FakeCluster(
        *(item for app in apps for item in build_deployment("a1 b1 c1", app=app, template=small_template)),
        evictions_per_minute=5,
    )
    for name in cluster.view.nodes.copy():
        cluster.put_object(replace(build_node(name), allocatable={"cpu": 10**6, "memory": 2**44, "pods": 5000}))
    for app in apps:
        cluster.send_recommendation("200m/256Mi", app)
    cluster.proposed_purposes = ("resize",)
    assert len(cluster.run(20).get_evicted_pod_names()) == 5
    cluster.restart()
    assert len(cluster.run(35).get_evicted_pod_names()) == 5
    assert len(cluster.run(30).get_evicted_pod_names()) == 10


def test_expired_proposal_is_ignored():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.proposed_purposes = ()
    cluster.publish_record(Proposal(WEB, "web-0", "shop-web-0", "move", "old", cluster.now_s - 1))
    assert cluster.run(30).calls == []


def test_proposal_with_stale_pod_uid_is_ignored():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.proposed_purposes = ()
    cluster.publish_record(Proposal(WEB, "web-0", "the-uid-before", "move", "redelivered", cluster.now_s + 300))
    assert cluster.run(30).get_actions("intent") == []


def test_exhausted_pdb_allows_only_crash_looping_pod():
    cluster = FakeCluster(*build_deployment("a1 b1 c1", template=LIMITED_TEMPLATE), build_web_pdb(2))
    name = oom_kill_pod(cluster, is_ready=False)
    assert cluster.run(120).get_evicted_pod_names() == [name]


def test_closed_window_blocks_downsize_but_not_oom_fix():
    cluster = FakeCluster(
        *build_deployment("a1 b1 c1", template=LIMITED_TEMPLATE),
        *build_deployment("a1 b1", app="big", template=build_pod_spec(2000)),
        maintenance_window="22:00-06:00",
    )
    cluster.now_s = datetime(2027, 1, 4, 12, tzinfo=UTC).timestamp()
    cluster.send_recommendation("100m/128Mi", "big")
    name = oom_kill_pod(cluster, is_ready=True)
    assert cluster.run(60).get_evicted_pod_names() == [name]
    assert "window" in cluster.list_refusal_codes()
    cluster.now_s += 10 * 3600
    assert {"big-0", "big-1"} <= set(cluster.run(60).get_evicted_pod_names())


def test_window_of_vpa_with_label_selector_applies():
    vpa = VerticalPodAutoscaler(
        name="by-label",
        namespace="shop",
        selector=build_selector(labels={"app": "web"}),
        annotations={MAINTENANCE_WINDOW: "22:00-06:00"},
        update_mode="Off",
    )
    cluster = FakeCluster(*build_spread_deployment(), vpa, rebalance=True)
    cluster.now_s = datetime(2027, 1, 4, 12, tzinfo=UTC).timestamp()
    assert (cluster.run(60).calls, cluster.list_refusal_codes()) == ([], {"window"})


def test_malformed_window_counts_as_closed():
    cluster = FakeCluster(*build_spread_deployment(annotations={MAINTENANCE_WINDOW: "at night"}), rebalance=True)
    assert (cluster.run(30).calls, cluster.list_refusal_codes()) == ([], {"window"})


@pytest.mark.parametrize(("min_available", "expected"), [(1, (2, set())), (6, (0, {"pdb"}))])
def test_dry_run_decisions_match_live_run(min_available, expected):
    live_cluster, dry_cluster = (
        FakeCluster(*build_spread_deployment(), build_web_pdb(min_available), rebalance=True, dry_run=dry_run).run(120)
        for dry_run in (False, True)
    )
    assert dry_cluster.calls == []
    assert sorted(action.pod for action in dry_cluster.get_actions("simulated")) == sorted(
        live_cluster.get_evicted_pod_names()
    )
    assert (
        len(live_cluster.get_evicted_pod_names()),
        {code[:3] for code in dry_cluster.list_refusal_codes()},
    ) == expected
    assert live_cluster.list_refusal_codes() - {"pacing"} == dry_cluster.list_refusal_codes()


def test_admission_outage_blocks_eviction_for_resize():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    cluster.is_admission_running = False
    assert (cluster.run(60).calls, cluster.list_refusal_codes()) == ([], {"no-admission", "no-policy"})


def test_missing_ack_from_one_replica_blocks_eviction():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    for _ in range(30):
        cluster.publish_record(AdmissionAck("two"))
        cluster.run(1)
    assert cluster.calls == []
    assert cluster.get_actions("abandoned")[0].code == "no-admission"


def test_wrong_size_backoff_grows_and_survives_restart():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    cluster.is_admission_reachable = False
    assert len(cluster.run(100).get_evicted_pod_names()) == 1
    cluster.restart()
    assert len(cluster.run(700).get_evicted_pod_names()) == 1
    assert len(cluster.run(400).get_evicted_pod_names()) == 2
    assert [round(action.paused_until_s - action.started_s, -2) for action in cluster.get_actions("missed")] == [
        900,
        3600,
    ]


def test_unreachable_webhook_opens_breaker_after_three_evictions():
    apps = [f"app{index}" for index in range(10)]
    cluster = FakeCluster(*(item for app in apps for item in build_deployment("a1 b1", app=app)))
    for app in apps:
        cluster.send_recommendation("200m/256Mi", app)
    cluster.is_admission_reachable = False
    assert len(cluster.run(300).get_evicted_pod_names()) == 3
    assert "breaker" in cluster.list_refusal_codes()


@pytest.mark.parametrize(
    ("select_node", "code"), [(lambda victim: victim.node, "wrong-place"), (lambda _: "", "pending")]
)
def test_mispredicted_placement_starts_backoff(select_node, code):
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.select_node = select_node
    assert len(cluster.run(600).get_evicted_pod_names()) == 1
    assert cluster.list_action_codes("missed") == [code]


@pytest.mark.parametrize("fault", ["lost-before", "lost-after", "crash-before", "crash-after"])
def test_unresolved_intent_blocks_further_actions(fault):
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.scripted_responses = [fault]
    assert (len(cluster.run(120).get_evicted_pod_names()), cluster.count_pods_by_zone()) == (2, [2, 2, 2])
    assert len(cluster.get_actions("verified")) == 2


def test_lost_lease_blocks_api_calls():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.is_leader = False
    assert cluster.run(30).calls == []


def test_unready_sibling_missing_from_view_blocks_eviction():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)

    async def get_pod(namespace, name):
        pod = cluster.view.get_namespace(namespace).pods[name]
        return replace(pod, ready=False) if name == "web-5" else pod

    cluster.get_pod = get_pod
    assert cluster.run(30).calls == []


def test_stabilization_delays_move_but_ignores_own_replacements():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True, settle_s=30)
    cluster.put_object(build_node("a1", memory_bytes=2**35))
    assert cluster.run(29).calls == []
    assert len(cluster.run(1).get_evicted_pod_names()) == 1
    assert len(cluster.run(15).get_evicted_pod_names()) == 2


def test_policy_limit_counts_moves_per_five_minutes():
    policy = """
apiVersion: descheduler/v1alpha2
kind: DeschedulerPolicy
maxNoOfPodsToEvictPerNamespace: 1
profiles:
- name: spread
  pluginConfig: [{name: RemovePodsViolatingTopologySpreadConstraint}]
  plugins: {balance: {enabled: [RemovePodsViolatingTopologySpreadConstraint]}}
"""
    cluster = FakeCluster(*build_spread_deployment(), policy=policy)
    assert len(cluster.run(290).get_evicted_pod_names()) == 1
    assert len(cluster.run(20).get_evicted_pod_names()) == 2


@pytest.mark.parametrize(
    ("objects", "code"),
    [
        ([Namespace(name="trimtab", annotations={PAUSED: "true"})], "paused"),
        ([Namespace(name="shop", annotations={EXEMPT: "true"})], "exempt"),
        ([build_node("d1", ready=False), build_node("d2", ready=False)], "breaker"),
    ],
)
def test_pause_exemption_and_breaker_block_moves_and_resizes(objects, code):
    cluster = (
        FakeCluster(*build_spread_deployment(), *objects, rebalance=True).send_recommendation("200m/256Mi").run(30)
    )
    assert (cluster.calls, cluster.list_refusal_codes()) == ([], {code})


def test_stale_view_blocks_all_actions():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.is_watcher_running = False
    assert (cluster.run(30).calls, cluster.list_refusal_codes()) == ([], {"stale-view"})


def test_in_place_resize_needs_neither_pdb_nor_admission():
    cluster = FakeCluster(*build_deployment("a1 b1 c1"), build_web_pdb(3)).send_recommendation(
        "200m/256Mi", mode="InPlaceOrRecreate"
    )
    cluster.is_admission_running = False
    assert cluster.run(30).list_call_verbs() == ["resize"] * 3


def test_pdb_blocks_resize_that_restarts_container():
    template = PodSpec((build_container("100m/128Mi", restart_on_resize=("memory",)),))
    cluster = FakeCluster(*build_deployment("a1 b1 c1", template=template), build_web_pdb(3)).send_recommendation(
        "200m/256Mi", mode="InPlace"
    )
    assert (cluster.run(30).calls, cluster.list_refusal_codes()) == ([], {"pdb", "no-policy"})


@pytest.mark.parametrize(("mode", "eviction_count"), [("InPlaceOrRecreate", 2), ("InPlace", 0)])
def test_rejected_resize_falls_back_to_eviction_if_mode_allows(mode, eviction_count):
    cluster = FakeCluster(*build_deployment("a1 b1")).send_recommendation("200m/256Mi", mode=mode)
    execute_action = cluster.execute_action

    async def reject_resizes(action, *arguments):
        return (
            Refusal(RefusalCode.RESIZE_REJECTED, "no")
            if action.verb == "resize"
            else await execute_action(action, *arguments)
        )

    cluster.execute_action = reject_resizes
    assert len(cluster.run(120).get_evicted_pod_names()) == eviction_count
    assert {action.pod for action in cluster.get_actions("abandoned")} == {"web-0", "web-1"}


@pytest.mark.parametrize(
    ("is_enabled", "existing_annotations", "expected_cost"),
    [(True, {}, "-1"), (False, {}, None), (True, {DELETION_COST: "7"}, "7")],
)
def test_deletion_cost_is_opt_in_and_keeps_existing_value(is_enabled, existing_annotations, expected_cost):
    cluster = FakeCluster(*build_spread_deployment(), deletion_cost=is_enabled)
    cluster.put_object(replace(cluster.list_pods()[0], annotations=existing_annotations))
    cluster.publish_record(
        Proposal(WEB, "web-0", "shop-web-0", "deletion-cost", "rank", cluster.now_s + 300, deletion_cost=-1)
    )
    assert cluster.run(30).view.get_namespace("shop").pods["web-0"].annotations.get(DELETION_COST) == expected_cost
    assert len(cluster.calls) == (expected_cost == "-1")
