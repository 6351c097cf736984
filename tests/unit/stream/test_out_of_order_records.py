"""A record that a broker repeats or delivers late must not undo a newer one."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, ZONE, apply_heartbeats, build_deployment, build_record, build_replica
from tests.support.recommender_fixture import RecommenderFixture
from tests.support.sizing_fixture import NOW_S, SizingFixture, build_container, build_container_recommendation
from trimtab.api.records import CLUSTER_SCOPE, Action, Heartbeat, ListCompleted, ObjectDeleted, SteeringHint
from trimtab.api.topics import build_tombstone
from trimtab.cluster.view import ClusterView
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.action_trackers import OUTCOME_WINDOW_S
from trimtab_admission.pending_evictions import PendingEvictions

POD = build_replica("a", "a1")
HEARTBEAT = Heartbeat(0, {"Pod": 1})
EVICTION = Action("one", "intent", "evict", WEB, "web-0", "shop-web-0", ("move",), "test", started_s=NOW_S)


def build_view(*sequenced_bodies):
    """Return a fresh view after applying `sequenced_bodies`, which are pairs of a sequence number and a body."""
    view = ClusterView()
    for sequence, body in [
        (1, POD),
        (2, ListCompleted(0, "Pod")),
        (3, HEARTBEAT),
        (4, Heartbeat(CLUSTER_SCOPE)),
        *sequenced_bodies,
    ]:
        view.apply_record(build_record(body, epoch=1, generation=1, sequence=sequence))
    return view


def test_late_duplicate_does_not_revert_pod_readiness():
    view = build_view((5, replace(POD, ready=False)), (1, POD))
    assert not view.get_namespace("shop").pods["a"].ready


def test_late_duplicate_does_not_restore_deleted_pod():
    assert not build_view((5, ObjectDeleted("Pod", "shop", "a")), (1, POD)).get_namespace("shop").pods


def test_reordered_record_makes_view_stale_until_relist():
    view = build_view((6, HEARTBEAT), (5, replace(POD, ready=False)), (7, HEARTBEAT))
    assert "a record was lost" in view.get_stale_reason(0)
    for sequence, body in enumerate([POD, ListCompleted(0, "Pod"), HEARTBEAT], 8):
        view.apply_record(build_record(body, epoch=1, generation=2, sequence=sequence))
    assert view.get_stale_reason(0) is None


def test_late_heartbeat_does_not_hide_watch_failure():
    view = build_view((5, replace(HEARTBEAT, unhealthy_kinds={"Pod": "refused"})), (3, HEARTBEAT))
    assert "refused" in view.get_stale_reason(0)


def test_new_epoch_restarts_sequence():
    view = build_view()
    assert view.apply_record(build_record(replace(POD, ready=False), epoch=2, generation=1, sequence=1))


@pytest.mark.parametrize(("age_s", "generation"), [(300, 2), (1, 1)])
def test_late_recommendation_triggers_no_resize(age_s, generation):
    fixture = SizingFixture(build_container("200m/128Mi")).send_recommendation(
        build_container_recommendation("200m/128Mi"), vpa_generation=2
    )
    outdated = fixture.build_recommendation_record(
        build_container_recommendation("900m/128Mi"), vpa_generation=generation
    )
    fixture.sizer.on_record(replace(outdated, time_s=NOW_S - age_s))
    assert fixture.evaluate_resize() is None


def test_future_recommendation_does_not_block_later_ones():
    fixture = SizingFixture(build_container("200m/128Mi"))
    fixture.sizer.on_record(
        replace(fixture.build_recommendation_record(build_container_recommendation("200m/128Mi")), time_s=NOW_S + 3600)
    )
    apply_heartbeats(fixture.view, NOW_S)
    assert fixture.send_recommendation(build_container_recommendation("900m/128Mi")).evaluate_resize()


def test_recommender_overwrites_foreign_records():
    fixture = RecommenderFixture(*build_deployment("a1"))
    fixture.simulate_usage(100)
    (outdated,) = fixture.run_cycle()
    fixture.simulate_usage(2000, minutes=5)
    (latest,) = fixture.run_cycle()
    for foreign_body in (outdated, build_tombstone(latest)):
        fixture.send_record(foreign_body)
        assert fixture.run_cycle() == [latest]
        assert fixture.run_cycle() == []
    orphan = replace(outdated, workload=WEB._replace(name="deleted"))
    fixture.send_record(orphan)
    assert fixture.run_cycle() == [build_tombstone(orphan)]


def test_late_intent_does_not_reopen_pruned_action():
    history = ActionHistory()
    history.record_action(replace(EVICTION, phase="verified"), NOW_S)
    history.prune_expired(NOW_S + OUTCOME_WINDOW_S + 1)
    history.record_action(EVICTION, NOW_S)
    assert not history.open_actions
    history.record_action(replace(EVICTION, id="two", started_s=NOW_S + 700), NOW_S + 700)
    assert list(history.open_actions) == ["two"]


def test_late_intent_does_not_restore_steering_hint():
    fixture = SizingFixture(build_container("200m/128Mi"))
    pending_evictions = PendingEvictions(fixture.view, fixture.sizer, ())
    steered_eviction = replace(EVICTION, steering_hint=SteeringHint("shop-web-1", 1, {ZONE: ("c",)}, NOW_S + 3600))
    for action in (steered_eviction, replace(steered_eviction, phase="placed"), steered_eviction):
        pending_evictions.on_record(build_record(action, NOW_S))
    assert pending_evictions.get_steering_hint(fixture.pod, NOW_S) is None
    pending_evictions.on_record(build_record(replace(steered_eviction, id="two", started_s=NOW_S + 1), NOW_S + 1))
    assert pending_evictions.get_steering_hint(fixture.pod, NOW_S + 1)
