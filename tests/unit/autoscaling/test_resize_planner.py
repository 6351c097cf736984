"""When a running pod is resized, and whether in place or by eviction."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import build_record
from tests.support.sizing_fixture import (
    NOW_S,
    PRESERVE_RATIO_POLICIES,
    WIDE_BOUNDS,
    SizingFixture,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    build_oom_statuses,
    get_container_sizes,
    parse_resources,
)
from trimtab.api.autoscaling import ContainerRecommendation, ContainerResourcePolicy, EvictionRequirement
from trimtab.api.objects import Owner, Workload
from trimtab.api.policy import ResourceQuota
from trimtab.api.records import CLUSTER_SCOPE, Heartbeat
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.settings import Settings
from trimtab.units import DAY_S


def test_request_outside_bounds_triggers_eviction():
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.send_recommendation(build_container_recommendation("200m/1Gi"))
    resize = fixture.evaluate_resize()
    assert (resize.is_in_place, resize.is_urgent, resize.fixes_unready_pod, get_container_sizes(resize)) == (
        False,
        False,
        False,
        build_app_sizes("200m/1Gi"),
    )
    assert resize.reason == "app: CPU request from 1 core to 200m, as it is above the upper bound"


@pytest.mark.parametrize("mode", ["Off", "Initial"])
def test_off_and_initial_modes_do_not_resize(mode):
    fixture = SizingFixture(build_container("-/-"), update_mode=mode)
    fixture.send_recommendation(build_container_recommendation("200m/1Gi"))
    assert fixture.evaluate_resize() is None


@pytest.mark.parametrize("mode", ["Recreate", "InPlace"])
def test_change_under_ten_percent_is_ignored(mode):
    fixture = SizingFixture(build_container("100m/1Gi"), update_mode=mode)
    fixture.send_recommendation(build_container_recommendation("108m/1Gi"))
    assert fixture.evaluate_resize(DAY_S) is None


def test_drift_eviction_waits_twelve_hours():
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.send_recommendation(build_container_recommendation("800m/1Gi", **WIDE_BOUNDS))
    assert fixture.evaluate_resize() is None
    assert get_container_sizes(
        fixture.evaluate_resize(fixture.sizer.compute_next_check_s(fixture.pod, NOW_S))
    ) == build_app_sizes("800m/1Gi")


def test_drift_resize_in_place_is_immediate():
    fixture = SizingFixture(build_container("1/1Gi"), update_mode="InPlace")
    fixture.send_recommendation(build_container_recommendation("800m/1Gi", **WIDE_BOUNDS))
    assert fixture.evaluate_resize().is_in_place


def test_low_confidence_drift_causes_no_restart_or_memory_decrease():
    early_recommendation = build_container_recommendation("500m/512Mi", confidence=0.2, **WIDE_BOUNDS)
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.send_recommendation(early_recommendation)
    assert fixture.evaluate_resize(DAY_S) is None
    fixture = SizingFixture(build_container("1/1Gi"), update_mode="InPlace")
    fixture.send_recommendation(early_recommendation)
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("500m/1Gi")


def test_sidecar_drift_does_not_evict_large_pod():
    fixture = SizingFixture(build_container("2/4Gi"), build_container("100m/100Mi", name="mesh"))
    fixture.send_recommendation(
        build_container_recommendation("2/4Gi"), build_container_recommendation("50m/50Mi", "mesh", **WIDE_BOUNDS)
    )
    assert fixture.evaluate_resize(DAY_S) is None


def test_short_history_refuses_scale_down():
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.send_recommendation(build_container_recommendation("200m/1Gi", can_scale_down=False))
    assert fixture.evaluate_resize().code == "too-little-data"


def test_short_history_blocks_eviction_to_smaller_template():
    fixture = SizingFixture(build_container("100m/100Mi"))
    fixture.send_recommendation(build_container_recommendation("100m/2Gi"))
    fixture.apply_resize(fixture.evaluate_resize()).send_recommendation(
        build_container_recommendation("500m/300Mi", can_scale_down=False)
    )
    assert fixture.evaluate_resize().code == "too-little-data"


def test_stale_recommendation_is_ignored():
    fixture = SizingFixture(build_container("1/1Gi"), generation=2)
    fixture.send_recommendation(build_container_recommendation("200m/1Gi"), vpa_generation=1)
    assert fixture.evaluate_resize() is None
    fixture.send_recommendation(build_container_recommendation("200m/1Gi"), vpa_generation=2)
    assert isinstance(
        fixture.evaluate_resize(),
        PlannedResize,
    )


def test_oom_kill_is_urgent_once_target_accounts_for_it():
    fixture = SizingFixture(build_container("100m/100Mi", "-/100Mi"))
    fixture.update_pod(container_statuses=build_oom_statuses(started_s=-30 * DAY_S), ready=False)
    fixture.send_recommendation(build_container_recommendation("100m/120Mi", **WIDE_BOUNDS))
    assert fixture.evaluate_resize() is None
    fixture.send_recommendation(build_container_recommendation("100m/200Mi", oom_killed_s=NOW_S - 1, **WIDE_BOUNDS))
    resize = fixture.evaluate_resize()
    assert (resize.is_urgent, resize.fixes_unready_pod, get_container_sizes(resize)) == (
        True,
        True,
        build_app_sizes("100m/200Mi", "-/220Mi"),
    )
    assert fixture.evaluate_resize(NOW_S + 2 * 3600) is None, "the OOM kill is no longer recent"


def test_evict_after_oom_seconds_limits_urgency():
    fixture = SizingFixture(build_container("100m/100Mi"), evict_after_oom_s=60)
    fixture.send_recommendation(build_container_recommendation("100m/200Mi", oom_killed_s=NOW_S, **WIDE_BOUNDS))
    assert fixture.update_pod(container_statuses=build_oom_statuses(started_s=0)).evaluate_resize() is None
    assert fixture.update_pod(container_statuses=build_oom_statuses(started_s=NOW_S - 30)).evaluate_resize().is_urgent


def test_oom_kill_without_higher_limit_causes_no_eviction():
    fixture = SizingFixture(
        build_container("100m/50Mi", "-/100Mi"), container_policies=(ContainerResourcePolicy(requests_only=True),)
    )
    fixture.update_pod(container_statuses=build_oom_statuses())
    fixture.send_recommendation(build_container_recommendation("100m/200Mi", oom_killed_s=NOW_S, **WIDE_BOUNDS))
    assert fixture.evaluate_resize().code == "requests-only"


def test_starting_pod_is_resized_only_after_oom_kill():
    fixture = SizingFixture(build_container("1/100Mi", "-/100Mi")).update_pod(phase="Pending", ready=False)
    fixture.send_recommendation(build_container_recommendation("200m/200Mi", oom_killed_s=NOW_S))
    assert fixture.evaluate_resize() is None
    assert fixture.update_pod(container_statuses=build_oom_statuses()).evaluate_resize().fixes_unready_pod


def test_unschedulable_pod_is_evicted_only_for_smaller_size():
    fixture = SizingFixture(build_container("3/1Gi"))
    fixture.update_pod(node="", phase="Pending", ready=False, unschedulable_message="Insufficient cpu")
    assert fixture.send_recommendation(build_container_recommendation("3/2Gi")).evaluate_resize() is None
    assert fixture.send_recommendation(build_container_recommendation("1/1Gi")).evaluate_resize().fixes_unready_pod


@pytest.mark.parametrize(("target", "is_allowed"), [("2/1Gi", True), ("200m/1Gi", False), ("200m/2Gi", True)])
def test_eviction_requirements_restrict_direction(target, is_allowed):
    requirements = (EvictionRequirement(("cpu", "memory"), requires_higher_target=True),)
    fixture = SizingFixture(build_container("1/1Gi"), eviction_requirements=requirements)
    fixture.send_recommendation(build_container_recommendation(target))
    decision = fixture.evaluate_resize()
    assert isinstance(decision, PlannedResize) if is_allowed else decision.code == "eviction-requirements"


def test_min_replicas_blocks_disruption_of_single_replica():
    def evaluate_resize(restart_on_resize=(), **vpa_fields):
        fixture = SizingFixture(
            build_container("1/1Gi", restart_on_resize=restart_on_resize), node_names="a1", **vpa_fields
        )
        fixture.send_recommendation(build_container_recommendation("200m/1Gi"))
        return fixture.evaluate_resize()

    assert evaluate_resize(update_mode="InPlaceOrRecreate").is_in_place
    assert "set spec.updatePolicy.minReplicas to 1" in evaluate_resize().reason
    assert evaluate_resize(("cpu",), update_mode="InPlace").code == "too-few-replicas"
    assert evaluate_resize(("cpu",), update_mode="InPlace", min_replicas=1).restarts_container
    assert not evaluate_resize(min_replicas=1).is_in_place


def test_single_replica_gets_in_place_changes_without_restart():
    fixture = SizingFixture(
        build_container("1/1Gi", restart_on_resize=("memory",)), node_names="a1", update_mode="InPlace"
    )
    fixture.send_recommendation(build_container_recommendation("2/2Gi"))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("2/1Gi")
    assert fixture.apply_resize(fixture.evaluate_resize()).evaluate_resize().code == "too-few-replicas"


def test_job_and_ownerless_pods_are_not_evicted():
    job = Workload(workload_kind="Job", name="web", namespace="shop", uid="job")
    fixture = SizingFixture(build_container("1/1Gi"), extra_objects=[job], target=None, selector=(), min_replicas=1)
    fixture.send_recommendation(build_container_recommendation("200m/1Gi"))
    assert fixture.update_pod(owner=Owner("Job", "web", "job")).evaluate_resize().code == "job"
    assert fixture.update_pod(owner=None).evaluate_resize().code == "no-owner"


def test_skipped_namespace_blocks_eviction():
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.sizer = PodSizer(fixture.view, Settings(namespace="shop"))
    fixture.send_recommendation(build_container_recommendation("200m/1Gi"))
    assert fixture.evaluate_resize().code == "not-admitted"


def test_unobserved_container_causes_no_eviction():
    fixture = SizingFixture(build_container("1/1Gi"), build_container("1/1Gi", name="late"))
    fixture.send_recommendation(build_container_recommendation("200m/1Gi", "late"))
    assert fixture.update_pod(annotations={"vpaObservedContainers": "app"}).evaluate_resize() is None


def test_recommendation_is_not_awaited_without_metrics_api():
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.view.apply_record(build_record(Heartbeat(CLUSTER_SCOPE, absent_apis=("metrics.k8s.io",)), NOW_S))
    assert not fixture.sizer.is_awaiting_recommendation(fixture.pod, NOW_S)


def test_first_recommendation_is_awaited_until_timeout():
    fixture = SizingFixture(build_container("1/1Gi"))
    assert fixture.sizer.is_awaiting_recommendation(fixture.pod, NOW_S)
    assert not fixture.sizer.is_awaiting_recommendation(fixture.pod, NOW_S + 181)
    fixture.send_recommendation(build_container_recommendation("1/1Gi"))
    assert not fixture.sizer.is_awaiting_recommendation(fixture.pod, NOW_S)


@pytest.mark.parametrize("mode", ["InPlace", "InPlaceOrRecreate", "Recreate"])
def test_memory_limit_is_not_lowered_below_usage(mode):
    restarting_container = build_container("100m/1Gi", "-/1Gi", restart_on_resize=("memory",))
    fixture = SizingFixture(
        restarting_container,
        update_mode=mode,
        recommender="external",
        recommendations=(build_container_recommendation("100m/400Mi"),),
        container_policies=PRESERVE_RATIO_POLICIES,
    )
    fixture.send_recommendation(build_container_recommendation("100m/700Mi", usage="50m/600Mi"), vpa_name="")
    decision = fixture.evaluate_resize()
    assert decision.reason == "the memory limit of container app would fall to 400Mi, and it uses 600Mi"


def test_terminating_pod_is_not_resized():
    fixture = SizingFixture(build_container("1/1Gi")).send_recommendation(build_container_recommendation("200m/1Gi"))
    assert fixture.sizer.evaluate_resize(replace(fixture.pod, terminating=True), NOW_S) is None


@pytest.mark.parametrize(
    ("target", "is_resized"), [("200m/-", True), ("50m/-", True), ("130m/-", False), ("80m/-", False)]
)
def test_status_without_bounds_uses_default_bounds(target, is_resized):
    fixture = SizingFixture(
        build_container("100m/1Gi"),
        recommender="external",
        recommendations=(ContainerRecommendation("app", parse_resources(target)),),
    )
    assert isinstance(fixture.evaluate_resize(), PlannedResize) == is_resized
    assert isinstance(fixture.evaluate_resize(DAY_S), PlannedResize)


def test_min_allowed_overrides_deferral():
    policy = ContainerResourcePolicy(min_allowed=parse_resources("-/100Mi"))
    recommendation = build_container_recommendation("100m/100Mi", peak="50m/12Mi")
    assert SizingFixture(build_container("100m/64Mi")).send_recommendation(recommendation).evaluate_resize() is None
    fixture = SizingFixture(build_container("100m/64Mi"), container_policies=(policy,))
    fixture.send_recommendation(recommendation)
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("100m/100Mi")


def test_cpu_shortage_does_not_block_oom_fix():
    recommendation = build_container_recommendation("3/2Gi", oom_killed_s=NOW_S)
    full_quota = ResourceQuota(name="team", namespace="shop", hard={"cpu": 3000}, used={"cpu": 3000})
    fixture = SizingFixture(build_container("1/1Gi"), extra_objects=[full_quota]).send_recommendation(recommendation)
    assert fixture.evaluate_resize().code == "quota"
    fixture.update_pod(container_statuses=build_oom_statuses())
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("1/2Gi")

    fixture = SizingFixture(build_container("1/1Gi"), update_mode="InPlace")
    fixture.send_recommendation(recommendation)
    fixture.update_pod(container_statuses=build_oom_statuses())
    assert get_container_sizes(resize := fixture.evaluate_resize()) == build_app_sizes("1/2Gi")
    assert get_container_sizes(fixture.apply_resize(resize).evaluate_resize()) == build_app_sizes("3/2Gi")
