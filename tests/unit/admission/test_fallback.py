"""Admission keeps the template's size after the creation of a sized pod fails, and while a scope is paused."""

import pytest
from msgspec.structs import replace

from tests.support.admission_fixture import (
    EVICTION,
    RECOMMENDED_MEMORY,
    STEERING_HINT,
    TEMPLATE_MEMORY,
    AdmissionFixture,
    build_raw_pod,
    get_annotations,
    get_memory_request,
    send_review,
)
from tests.support.api_builders import WEB, build_record
from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_container,
    build_container_recommendation,
    build_oom_statuses,
)
from trimtab.api.annotations import ORIGINAL_SIZES, PAUSED, SIZE_REFUSED
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.policy import ResourceQuota
from trimtab.units import DAY_S, GIB


def test_failed_creation_triggers_fallback_and_stops_resizing():
    fixture = AdmissionFixture()
    replica_set = fixture.sizing.view.get_namespace("shop").get_owner(fixture.sizing.pod)
    fixture.sizing.put_object(replace(replica_set, creation_failure="policy cap denied the request"))
    assert [get_memory_request(fixture.attempt_creation(after_s)) for after_s in (0, 1, 3)] == [RECOMMENDED_MEMORY] * 3
    fallback_pod = fixture.attempt_creation(1)
    assert get_memory_request(fallback_pod) == TEMPLATE_MEMORY
    fixture.store_pod(fallback_pod)
    refusal = fixture.sizing.evaluate_resize()
    assert refusal.code == fixture.sizing.sizer.diagnose_vpa(fixture.sizing.vpa, NOW_S).code == "size-refused"
    assert "app: memory request 2Gi" in refusal.reason and "policy cap denied the request" in refusal.reason


def test_refusal_survives_restart_until_vpa_changes():
    fixture = AdmissionFixture()
    fixture.refuse_sized_pod()
    restarted_fixture = AdmissionFixture(fixture.sizing)
    pod = restarted_fixture.attempt_creation(60)
    assert get_memory_request(pod) == TEMPLATE_MEMORY and SIZE_REFUSED in get_annotations(pod)
    fixture.sizing.put_object(replace(fixture.sizing.vpa, generation=2))
    restarted_fixture.store_pod(pod)
    assert get_memory_request(restarted_fixture.attempt_creation()) == RECOMMENDED_MEMORY


def test_successful_retry_after_one_day_resumes_resizing():
    fixture = AdmissionFixture()
    fixture.refuse_sized_pod()
    retried_pod = fixture.attempt_creation(DAY_S + 1)
    assert get_memory_request(retried_pod) == RECOMMENDED_MEMORY
    assert fixture.sizing.evaluate_resize(fixture.now_s).code == "size-refused"
    fixture.store_pod(retried_pod)
    assert fixture.sizing.evaluate_resize(fixture.now_s).sizes


def test_created_pods_and_dry_runs_cause_no_fallback():
    fixture = AdmissionFixture()
    fixture.store_pod(fixture.attempt_creation())
    send_review(fixture.admission, build_raw_pod(), dryRun=True)
    assert get_memory_request(fixture.attempt_creation(60)) == RECOMMENDED_MEMORY


def test_failure_of_both_sizes_records_no_refusal():
    fixture = AdmissionFixture()
    attempts = [fixture.attempt_creation(after_s) for after_s in (0, 5, 10, 20)]
    assert list(map(get_memory_request, attempts)) == [RECOMMENDED_MEMORY, TEMPLATE_MEMORY] * 2
    assert get_annotations(attempts[-1]) == {}
    fixture.store_pod(attempts[-1])
    assert ORIGINAL_SIZES in get_annotations(fixture.attempt_creation())


def test_full_quota_causes_no_fallback():
    full_quota = ResourceQuota(name="team", namespace="shop", hard={"memory": 8 * GIB, "pods": 3}, used={"pods": 3})
    fixture = AdmissionFixture(SizingFixture(build_container("100m/128Mi"), extra_objects=[full_quota]))
    assert not any(SIZE_REFUSED in get_annotations(fixture.attempt_creation(after_s)) for after_s in (0, 5, 10))


def test_stale_view_falls_back_only_after_attempt_burst():
    fixture = AdmissionFixture()
    fixture.store_pod(fixture.attempt_creation())
    attempts = [fixture.attempt_creation(after_s, has_heartbeat=False) for after_s in (60, *[2] * 7)]
    assert list(map(get_memory_request, attempts)) == [RECOMMENDED_MEMORY] * 7 + [TEMPLATE_MEMORY]
    assert SIZE_REFUSED not in get_annotations(attempts[-1])


@pytest.mark.parametrize(("refused_target", "is_fixed"), [("50m/128Mi", True), ("100m/2Gi", False)])
def test_in_place_oom_fix_proceeds_unless_memory_increase_was_refused(refused_target, is_fixed):
    fixture = AdmissionFixture(SizingFixture(build_container("100m/128Mi"), update_mode="InPlace"))
    fixture.admission.on_record(
        fixture.sizing.build_recommendation_record(build_container_recommendation(refused_target))
    )
    fixture.refuse_sized_pod()
    resize_result = (
        fixture.sizing.send_recommendation(build_container_recommendation("100m/1Gi", oom_killed_s=NOW_S))
        .update_pod(container_statuses=build_oom_statuses())
        .evaluate_resize()
    )
    assert getattr(resize_result, "is_urgent", False) == is_fixed


@pytest.mark.parametrize("scope", ["trimtab", "shop", "workload"])
def test_paused_pod_is_neither_sized_nor_steered(scope):
    fixture, pause_annotations = AdmissionFixture(), {PAUSED: "true"}
    fixture.admission.on_record(build_record(replace(EVICTION, steering_hint=STEERING_HINT, phase="done"), NOW_S))
    scope_object = fixture.sizing.view.get_workload(WEB) if scope == "workload" else Namespace(name=scope)
    fixture.sizing.put_object(replace(scope_object, annotations=pause_annotations))
    assert fixture.attempt_creation() == build_raw_pod()
    assert fixture.sizing.sizer.diagnose_vpa(fixture.sizing.vpa, NOW_S).code == "paused"
    fixture.sizing.put_object(scope_object)
    assert get_memory_request(fixture.attempt_creation()) == RECOMMENDED_MEMORY
