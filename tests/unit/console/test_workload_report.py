import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.console_fixture import (
    START_S,
    ConsoleFixture,
    build_action,
    build_gate_status,
    build_move,
    build_recommendation,
    build_spread_deployment,
    build_violation,
    build_vpa,
)
from trimtab.api.autoscaling import HorizontalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.hpa import HpaPlan, HpaScaling, HpaSizing, HpaStep
from trimtab.api.objects import Owner, Workload
from trimtab.api.records import EffectiveSettings, ObjectDeleted, OomKill, Proposal, WorkloadBaseline
from trimtab.api.refusals import Refusal
from trimtab.api.topics import build_tombstone
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings
from trimtab.units import GIB, MIB
from trimtab_console.store import event_log

SKEWED_NODES = "a1 a1 a2 b1 b1 b2"
PDB_REFUSAL_FIELDS = {"code": "pdb", "detail": "PDB web allows no disruption now"}
NO_POLICY_REFUSAL = Refusal("no-policy", "pods move only under --policy or --rebalance")
HPA = HorizontalPodAutoscaler(name="web", namespace="shop", target=api_builders.WEB, utilization_metrics=(("cpu", ""),))


def mark_pods_just_started(objects):
    return [
        replace(kube_object, started_s=START_S) if kube_object.kind == "Pod" else kube_object for kube_object in objects
    ]


def build_hpa_bodies(phase, **fields):
    plan = HpaPlan(HpaScaling(2, 20, (("", 70),)), {"app": 250}, 7.5, 1500, 5000, 20_000, 6.0)
    baseline = WorkloadBaseline(
        api_builders.WEB, hpa_sizing=HpaSizing(phase, requests={"app": 1000}, plan=plan, **fields)
    )
    vpa = replace(build_vpa(), annotations={"trimtab.io/hpa-aware": "true"})
    return [vpa, HPA, baseline, build_recommendation(1000, GIB, vpa_name="web")]


def format_status(status):
    return " ".join((status.headline, *status.details))


@pytest.mark.parametrize(
    ("bodies", "expected_code", "expected_text"),
    [
        ([build_recommendation()], "no-vpa", "The recommendation for app is 250m of CPU (it requests 1 core)"),
        ([build_vpa("Off"), build_recommendation(vpa_name="web")], "mode-off", "recommendations only"),
        ([build_vpa("Initial"), build_recommendation(vpa_name="web")], "mode-initial", "never changes a running one"),
        (
            [build_vpa(validation_error="minAllowed is above maxAllowed")],
            "invalid-vpa",
            "minAllowed is above maxAllowed",
        ),
        ([build_vpa()], "no-advice", "first usage samples"),
        ([build_vpa(recommender="other"), build_recommendation()], "no-advice", "recommender other"),
        ([build_vpa(), build_recommendation(1000, GIB, vpa_name="web")], "right-sized", "match the recommendation"),
        (
            [build_vpa(), build_recommendation(vpa_name="web", can_scale_down=False)],
            "too-little-data",
            "Too little data",
        ),
        ([build_vpa(), build_recommendation(800, GIB, vpa_name="web")], "within-bounds", "not worth a change"),
        ([build_vpa(generation=2), build_recommendation(vpa_name="web")], "not-due", "has just changed"),
        ([build_vpa(), HPA, build_recommendation(250, GIB, vpa_name="web")], "hpa", "HorizontalPodAutoscaler web"),
        (build_hpa_bodies("steady"), "right-sized", "CPU capacity at maxReplicas (20) from 20 to 5 cores"),
        (build_hpa_bodies("stepping", step=HpaStep({"app": 2000}, 6, 0, 0)), "hpa-stepping", "from 2 cores to 1 core"),
        (
            build_hpa_bodies("reverted", detail="it led to 9 replicas"),
            "hpa-reverted",
            "reverted to 1 core, since it led to 9 replicas",
        ),
        ([build_vpa(), build_recommendation(vpa_name="web")], "due", "due for 6 of 6 pods"),
    ],
)
def test_size_status_explains_resize_decision(bodies, expected_code, expected_text):
    size = (
        ConsoleFixture(*api_builders.build_nodes(), *mark_pods_just_started(build_spread_deployment()), *bodies)
        .get_workload_report()
        .size
    )
    assert size.code == expected_code
    assert expected_text in format_status(size)


@pytest.mark.parametrize(
    ("bodies", "rebalance", "expected_code", "expected_text"),
    [
        (build_spread_deployment(), True, "within-max-skew", "2/2/2 by zone: skew 0, and maxSkew is 1"),
        (api_builders.build_deployment("a1 a2"), True, "no-constraints", "no topologySpreadConstraints"),
        (
            [*build_spread_deployment(SKEWED_NODES), build_violation(refusals=(NO_POLICY_REFUSAL,))],
            False,
            "no-policy",
            "there is no policy",
        ),
        (build_spread_deployment(SKEWED_NODES), True, "unreported", "3/3/0"),
        (
            [*build_spread_deployment(SKEWED_NODES), build_violation(refusals=(Refusal("no-room", "zone c is full"),))],
            True,
            "no-room",
            "c is full",
        ),
        (
            [*build_spread_deployment(SKEWED_NODES), build_violation(moves=(build_move(),))],
            True,
            "due",
            "1 move is due",
        ),
        (
            [
                *build_spread_deployment(SKEWED_NODES),
                build_violation(moves=(build_move(),)),
                build_gate_status(move=Refusal("pdb", PDB_REFUSAL_FIELDS["detail"])),
            ],
            True,
            "pdb",
            PDB_REFUSAL_FIELDS["detail"],
        ),
        (
            [*build_spread_deployment(SKEWED_NODES), build_violation(moves=(build_move(),)), build_action("done")],
            True,
            "under-way",
            "Evicted web-0",
        ),
    ],
)
def test_spread_status_explains_move_decision(bodies, rebalance, expected_code, expected_text):
    spread = ConsoleFixture(*api_builders.build_nodes(), *bodies, rebalance=rebalance).get_workload_report().spread
    assert spread.code == expected_code
    assert expected_text in format_status(spread)


@pytest.fixture
def skewed_console():
    return ConsoleFixture(
        *api_builders.build_nodes(),
        *build_spread_deployment(SKEWED_NODES),
        build_violation(moves=(build_move(), build_move("web-3", "b1"))),
        rebalance=True,
    )


def test_stale_view_is_reported_as_blocker(skewed_console):
    skewed_console.advance_clock(60, send_heartbeats=False)
    report = skewed_console.get_workload_report()
    assert report.stale_reason == "the watcher has sent no heartbeat for 60s"
    assert report.blocker.code == report.spread.code == "stale-view"


def test_backoff_and_pause_are_reported_as_blockers(skewed_console):
    skewed_console.send_records(
        build_action("missed", code="pending", detail="it stayed Pending", paused_until_s=skewed_console.now_s + 900)
    )
    assert "another 15m, since it stayed Pending" in format_status(skewed_console.get_workload_report().blocker)
    skewed_console.send_records(Namespace(name="trimtab", annotations={"trimtab.io/paused": "true"}))
    assert skewed_console.get_workload_report().blocker.code == "paused"


def test_evictor_settings_override_console_settings():
    console = ConsoleFixture(
        *api_builders.build_nodes(),
        *build_spread_deployment(),
        build_vpa(),
        build_recommendation(vpa_name="web"),
        EffectiveSettings(Settings(min_replicas=10)),
    )
    assert "minReplicas is 10" in format_status(console.get_workload_report().size)


def test_unanswered_proposal_is_reported(skewed_console):
    for _ in range(4):
        skewed_console.send_records(
            Proposal(api_builders.WEB, "web-0", "shop-web-0", "move", "", skewed_console.now_s + 300)
        )
        skewed_console.advance_clock(200)
    assert "proposed 13m ago, and the evictor has not responded" in format_status(
        skewed_console.get_workload_report().spread
    )


def test_plan_lists_moves_and_planned_zone_counts(skewed_console):
    report = skewed_console.get_workload_report()
    assert [step.description for step in report.plan] == [
        "Move web-0 from node a1 to zone c",
        "Move web-3 from node b1 to zone c",
    ]
    assert [(zone.name, zone.pod_count, zone.planned_count) for zone in report.zones] == [
        ("a", 3, 2),
        ("b", 3, 2),
        ("c", 0, 2),
    ]


def test_timeline_deduplicates_repeated_records(skewed_console):
    verified = build_action("verified", detail="replacement web-6 is Ready on c1")
    refusal = build_action("refused", "web-3", **PDB_REFUSAL_FIELDS)
    for body in (
        build_action("intent"),
        build_action("done"),
        refusal,
        refusal,
        verified,
        build_tombstone(build_violation()),
    ):
        skewed_console.advance_clock(5)
        skewed_console.send_records(body, body)
    timeline = skewed_console.get_workload_report().timeline
    assert [event.kind for event in timeline] == ["violation", "action", "refusal", "cured"]
    assert [transition.phase for transition in timeline[1].transitions] == ["intent", "done", "verified"]
    assert timeline[1].list_details() == [
        ("Reason", "Zone c has no pod."),
        ("Result", "Replacement web-6 is Ready on c1."),
    ]
    assert timeline[2].list_details()[0] == ("Blocked because", "PDB web allows no disruption now.")


def test_timeline_merges_skew_growth_only_within_window():
    console = ConsoleFixture(
        *build_spread_deployment(),
        replace(build_violation(), skew=2, domain_pod_counts={"a": 2, "b": 2, "c": 0}),
        build_violation(),
    )
    console.advance_clock(600)
    console.send_records(
        build_violation(), replace(build_violation(), skew=4, domain_pod_counts={"a": 4, "b": 3, "c": 0})
    )
    assert [event.title for event in console.get_workload_report().timeline] == [
        "Skewed by zone at 3/3/0",
        "Skewed by zone at 4/3/0",
    ]


def test_refusals_are_bounded_and_do_not_displace_actions(skewed_console, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_ENTRIES", 100)
    skewed_console.send_records(
        build_action("verified"),
        *(build_action("refused", f"web-{index}", **PDB_REFUSAL_FIELDS) for index in range(500)),
    )
    assert len(skewed_console.get_workload_report().timeline) == event_log.MAX_ENTRIES_PER_WORKLOAD + 1
    skewed_console.send_records(
        *(build_action("refused", workload=api_builders.WEB._replace(name=str(index))) for index in range(500))
    )
    assert [event.kind for event in skewed_console.get_workload_report().timeline] == ["action"]


def test_series_record_request_and_recommendation_changes():
    console = ConsoleFixture(*api_builders.build_nodes(), *build_spread_deployment(), build_recommendation())
    console.advance_clock(60)
    console.send_records(
        build_recommendation(400),
        *api_builders.build_deployment("a1 a2 b1 b2 c1 c2", template=api_builders.build_pod_spec(400)),
    )
    console.advance_clock(1)
    cpu_series = console.get_workload_report().containers[0].series[0]
    assert [change.amount for change in cpu_series.requests] == [1000, 400]
    assert [change.amount for change in cpu_series.recommendations] == [250, 400]


def test_risks_are_ordered_by_severity():
    console = ConsoleFixture(
        *api_builders.build_nodes(), *build_spread_deployment("a1 a2"), build_recommendation(250, 3 * GIB)
    )
    console.send_records(OomKill(api_builders.WEB, "web-0", "app", console.now_s - 300, limit_bytes=512 * MIB))
    assert console.get_workload_report().risks == [
        "OOM-killed 5m ago",
        "container app requests 1Gi memory and needs 3Gi",
        "all 2 pods are in zone a",
    ]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("web", ""), ("web", "deploy"), ("web", "Deployments.apps"), ("web-1", "rs"), ("web-2", ""), ("evicted", "pod")],
)
def test_lookup_accepts_kubectl_kinds_and_pod_names(name, kind):
    report = ConsoleFixture(*build_spread_deployment(), build_action("verified", "evicted")).get_workload_report(
        name, kind
    )
    assert (report.kind, report.name) == ("Deployment", "web")


def test_lookup_suggests_names_for_unknown_or_ambiguous_input():
    console = ConsoleFixture(*build_spread_deployment())
    with pytest.raises(InvalidInputError, match=r"did you mean shop/deployment/web\?"):
        console.get_workload_report("wbe")
    console.send_records(api_builders.build_replica("other-0", "a1", owner=Owner("StatefulSet", "web", "other")))
    with pytest.raises(InvalidInputError, match="give shop/deployment/web or shop/statefulset/web"):
        console.get_workload_report()


def test_lookup_failure_mentions_stale_view():
    console = ConsoleFixture()
    console.advance_clock(60, send_heartbeats=False)
    with pytest.raises(InvalidInputError, match="so far, but the watcher has sent no heartbeat"):
        console.get_workload_report()


def test_deleted_workload_keeps_timeline():
    console = ConsoleFixture(*build_spread_deployment(), build_action("verified"))
    console.send_records(
        *(ObjectDeleted(kube_object.kind, "shop", kube_object.name) for kube_object in build_spread_deployment())
    )
    report = console.get_workload_report()
    assert (report.size.code, report.pod_count, len(report.timeline)) == ("no-pods", 0, 1)


async def test_pods_are_counted_once_when_owner_arrives_late():
    job = Workload(workload_kind="Job", name="run-1", namespace="shop", uid="run-1")
    console = ConsoleFixture(api_builders.build_replica("run-1-x", "a1", owner=Owner("Job", "run-1", "run-1")))
    console.send_records(replace(job, owner=Owner("CronJob", "run", "run")))
    assert [(row.kind, row.pod_count) for row in await console.service.state.row_cache.list_rows(console.now_s)] == [
        ("CronJob", 1)
    ]
    console.send_records(ObjectDeleted("Job", "shop", "run-1"), ObjectDeleted("Pod", "shop", "run-1-x"))
    assert await console.service.state.row_cache.list_rows(console.now_s) == []


def test_simulated_action_is_deleted_with_pod():
    console = ConsoleFixture(*build_spread_deployment(), build_action("simulated"))
    assert console.service.state.activity.action_history.is_simulated("shop-web-0")
    console.send_records(ObjectDeleted("Pod", "shop", "web-0"))
    assert not console.service.state.activity.action_history.is_simulated("shop-web-0")
