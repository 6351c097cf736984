"""Which proposals the updater makes, and when."""

from msgspec.structs import replace

from tests.support.api_builders import apply_heartbeats
from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_container,
    build_container_recommendation,
    build_oom_statuses,
)
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import Change
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import HOUR_S
from trimtab_updater.service import Updater

ALL_POD_NAMES = ["web-0", "web-1", "web-2"]


def build_updater(fixture, *recommendations):
    updater = Updater(ProcessorContext(fixture.view, Settings()))
    updater.on_change(Change(None, fixture.vpa))
    updater.on_record(fixture.build_recommendation_record(*recommendations))
    return updater


def list_proposed_pods(updater, now_s=NOW_S):
    apply_heartbeats(updater.view, now_s)
    return sorted(proposal.pod for proposal in updater.compute_decisions(now_s))


def test_proposal_is_published_once_and_renewed_before_expiry():
    updater = build_updater(SizingFixture(build_container("1/1Gi")), build_container_recommendation("200m/1Gi"))
    assert [list_proposed_pods(updater, NOW_S + offset_s) for offset_s in (0, 1, 100, 200)] == [
        ALL_POD_NAMES,
        [],
        [],
        ALL_POD_NAMES,
    ]


def test_stale_view_postpones_proposals():
    updater = build_updater(SizingFixture(build_container("1/1Gi")), build_container_recommendation("200m/1Gi"))
    assert not updater.compute_decisions(NOW_S + 60)
    assert not updater.is_idle(NOW_S + 60)
    assert list_proposed_pods(updater, NOW_S + 61) == ALL_POD_NAMES


def test_refusal_is_proposed_for_gate_to_publish():
    fixture = SizingFixture(build_container("1/1Gi"), node_names="a1")
    updater = build_updater(fixture, build_container_recommendation("200m/1Gi"))
    assert "minReplicas" in updater.compute_decisions(NOW_S)[0].reason


def test_timer_proposes_long_lived_pod():
    fixture = SizingFixture(build_container("1/1Gi"))
    updater = build_updater(fixture, build_container_recommendation("800m/1Gi", upper="2/2Gi"))
    assert [list_proposed_pods(updater, now_s) for now_s in (NOW_S, 12 * HOUR_S - 1, 12 * HOUR_S)] == [
        [],
        [],
        ALL_POD_NAMES,
    ]


def test_proposal_is_republished_when_urgent():
    fixture = SizingFixture(build_container("100m/100Mi"))
    updater = build_updater(fixture, build_container_recommendation("200m/300Mi", oom_killed_s=NOW_S))
    assert list_proposed_pods(updater) == ALL_POD_NAMES
    updater.on_change(fixture.put_object(replace(fixture.pod, container_statuses=build_oom_statuses())))
    assert list_proposed_pods(updater) == ["web-0"]


def test_deleted_pod_is_dropped_and_recreated_pod_is_reevaluated():
    fixture = SizingFixture(build_container("1/1Gi"))
    updater, deleted_pod = build_updater(fixture, build_container_recommendation("200m/1Gi")), fixture.pod
    assert list_proposed_pods(updater) == ALL_POD_NAMES
    updater.on_change(fixture.view.store_object("Pod", "shop", "web-0", None))
    assert list_proposed_pods(updater, NOW_S + 200) == ["web-1", "web-2"]
    updater.on_change(fixture.put_object(replace(deleted_pod, uid="recreated")))
    assert [proposal.pod_uid for proposal in updater.compute_decisions(NOW_S + 201)] == ["recreated"]


def test_mode_off_stops_proposal_renewal():
    fixture = SizingFixture(build_container("1/1Gi"), target=None, selector=build_selector(labels={"app": "web"}))
    updater = build_updater(fixture, build_container_recommendation("200m/1Gi"))
    assert list_proposed_pods(updater) == ALL_POD_NAMES
    updater.on_change(fixture.put_object(replace(fixture.vpa, update_mode="Off")))
    assert list_proposed_pods(updater, NOW_S + 200) == []
