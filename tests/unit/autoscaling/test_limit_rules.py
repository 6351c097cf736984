"""When a limit may change, under every recommender."""

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.sizing_fixture import (
    NOW_S,
    PRESERVE_RATIO_POLICIES,
    SizingFixture,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    build_hpa,
    build_oom_statuses,
    get_container_sizes,
    parametrize_update_mode,
    parse_resources,
)
from tests.support.sizing_simulation import MINUTES_PER_HOUR, SizingSimulation
from trimtab.api.autoscaling import ContainerRecommendation, ContainerResourcePolicy
from trimtab.api.policy import LimitRange, LimitRangeItem, ResourceQuota
from trimtab.api.records import Recommendation
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.units import GIB, MIB

EXTERNAL_VPA_FIELDS = {"recommender": "external"}
MEMORY_HPA = build_hpa("memory")


def get_app_sizes(simulation):
    (sizes,) = {get_container_sizes(pod)["app"] for pod in simulation.pods}
    return sizes


@pytest.mark.parametrize(
    ("requests", "limits", "recommendation", "expected"),
    [
        (
            "1/2Gi",
            "2/4Gi",
            build_container_recommendation("100m/300Mi", peak="200m/250Mi"),
            build_app_sizes("100m/300Mi", "2/4Gi"),
        ),
        (
            "100m/256Mi",
            "-/1Gi",
            build_container_recommendation("100m/780Mi", peak="-/600Mi"),
            build_app_sizes("100m/780Mi", "-/1Gi"),
        ),
        (
            "100m/256Mi",
            "500m/1Gi",
            build_container_recommendation("1/2000Mi"),
            build_app_sizes("1/2000Mi", "1100m/2200Mi"),
        ),
        (
            "100m/256Mi",
            "-/1000Mi",
            build_container_recommendation("100m/990Mi", peak="-/899Mi"),
            build_app_sizes("100m/990Mi", "-/1000Mi"),
        ),
        (
            "100m/256Mi",
            "-/1000Mi",
            build_container_recommendation("100m/990Mi", peak="-/920Mi"),
            build_app_sizes("100m/990Mi", "-/1150Mi"),
        ),
        (
            "100m/256Mi",
            "-/1000Mi",
            build_container_recommendation("100m/400Mi", oom_limit_bytes=1000 * MIB),
            build_app_sizes("100m/400Mi", "-/1500Mi"),
        ),
        (
            "100m/1Gi",
            "200m/-",
            build_container_recommendation("150m/1Gi", throttled_millicores=(200, 200)),
            build_app_sizes("150m/1Gi", "800m/-"),
        ),
        (
            "100m/1Gi",
            "200m/-",
            build_container_recommendation("50m/1Gi", peak="201m/-"),
            build_app_sizes("50m/1Gi", "200m/-"),
        ),
        (
            "2/4Gi",
            "2/4Gi",
            build_container_recommendation("100m/300Mi", peak="200m/250Mi"),
            build_app_sizes("2/4Gi", "2/4Gi"),
        ),
        ("2/1Gi", "2/1Gi", build_container_recommendation("2200m/1200Mi"), build_app_sizes("3/1200Mi", "3/1200Mi")),
        (
            "1500m/1Gi",
            "1500m/1Gi",
            build_container_recommendation("2200m/1Gi"),
            build_app_sizes("2200m/1Gi", "2200m/1Gi"),
        ),
    ],
    ids=[
        "limits-stay-when-requests-fall",
        "limit-stays-when-request-rises",
        "request-passes-limit",
        "peak-under-90-percent",
        "peak-over-90-percent",
        "oom-kill",
        "throttling",
        "burst-at-cpu-limit",
        "guaranteed-is-not-lowered",
        "guaranteed-whole-cores",
        "guaranteed-fractional-cores",
    ],
)
def test_default_limit_rule(requests, limits, recommendation, expected):
    fixture = SizingFixture(build_container(requests, limits))
    fixture.send_recommendation(recommendation)
    assert get_container_sizes(fixture.admit_new_pod()) == expected


@pytest.mark.parametrize(
    ("algorithm", "vpa_fields", "expected_limits"),
    [
        ("adaptive", {}, "2/4Gi"),
        ("adaptive", {"container_policies": PRESERVE_RATIO_POLICIES}, "200m/600Mi"),
        ("vpa", {}, "200m/600Mi"),
        ("vpa", EXTERNAL_VPA_FIELDS, "2/4Gi"),
        ("adaptive", EXTERNAL_VPA_FIELDS | {"container_policies": PRESERVE_RATIO_POLICIES}, "200m/600Mi"),
    ],
)
def test_limits_preserve_ratio_only_if_requested(algorithm, vpa_fields, expected_limits):
    recommendations = (build_container_recommendation("100m/300Mi"),)
    fixture = SizingFixture(build_container("1/2Gi", "2/4Gi"), recommendations=recommendations, **vpa_fields)
    fixture.sizer.on_record(
        api_builders.build_record(Recommendation(api_builders.WEB, recommendations, algorithm, "web", "vpa-1"), NOW_S)
    )
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("100m/300Mi", expected_limits)


def test_guaranteed_pod_is_not_lowered_and_status_names_setting():
    fixture = SizingFixture(build_container("2/4Gi", "2/4Gi"))
    fixture.send_recommendation(build_container_recommendation("100m/300Mi"))
    assert fixture.evaluate_resize().code == "guaranteed"
    assert "controlledValues" in fixture.sizer.diagnose_vpa(fixture.vpa, NOW_S).reason


@pytest.mark.parametrize(
    ("policy", "extra_objects", "target", "expected"),
    [
        (ContainerResourcePolicy(preserves_limit_ratio=True), [], "2490m/1Gi", "3/1Gi"),
        (ContainerResourcePolicy(preserves_limit_ratio=True), [], "26m/1Gi", "1/1Gi"),
        (
            ContainerResourcePolicy(preserves_limit_ratio=True, max_allowed=parse_resources("2500m/-")),
            [],
            "2400m/1Gi",
            "2/1Gi",
        ),
        (ContainerResourcePolicy(requests_only=True), [], "100m/100Mi", "2/2Gi"),
        (
            ContainerResourcePolicy(),
            [ResourceQuota(name="team", namespace="shop", hard={"cpu": 9500})],
            "4/2Gi",
            "3/2Gi",
        ),
        (
            ContainerResourcePolicy(),
            [
                LimitRange(
                    name="cap", namespace="shop", container_limits=(LimitRangeItem(maximum=parse_resources("3500m/-")),)
                )
            ],
            "4/2Gi",
            "3/2Gi",
        ),
    ],
)
def test_guaranteed_pod_keeps_qos_class_and_whole_cores(policy, extra_objects, target, expected):
    fixture = SizingFixture(
        build_container("2/2Gi", "2/2Gi"), container_policies=(policy,), extra_objects=extra_objects
    )
    fixture.send_recommendation(build_container_recommendation(target))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes(expected, expected)


@pytest.mark.parametrize(
    ("heap_fields", "expected_limit"),
    [({"heap_bytes": 2 * GIB}, "2560Mi"), ({"heap_bytes": 3500 * MIB}, "4Gi"), ({"has_unknown_heap": True}, "4Gi")],
)
@pytest.mark.parametrize("is_guaranteed", [False, True])
def test_limit_never_falls_below_declared_heap(heap_fields, expected_limit, is_guaranteed):
    template = build_container("1/4Gi" if is_guaranteed else "1/2Gi", "1/4Gi", **heap_fields)
    fixture = SizingFixture(template, container_policies=PRESERVE_RATIO_POLICIES)
    fixture.send_recommendation(build_container_recommendation("1/300Mi"))
    expected_request = expected_limit if is_guaranteed else "300Mi"
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes(
        f"1/{expected_request}", f"1/{expected_limit}"
    )


@pytest.mark.parametrize(("restart_on_resize", "expected_limit"), [((), "-/2Gi"), (("memory",), "-/600Mi")])
def test_memory_limit_is_lowered_in_place_only_with_restart(restart_on_resize, expected_limit):
    template = build_container("100m/1Gi", "-/2Gi", restart_on_resize=restart_on_resize)
    fixture = SizingFixture(template, update_mode="InPlaceOrRecreate", container_policies=PRESERVE_RATIO_POLICIES)
    fixture.send_recommendation(build_container_recommendation("100m/300Mi"))
    resize = fixture.evaluate_resize()
    assert (resize.is_in_place, get_container_sizes(resize)) == (True, build_app_sizes("100m/300Mi", expected_limit))
    assert fixture.apply_resize(resize).evaluate_resize() is None


def test_guaranteed_pod_is_not_evicted_to_lower_memory_limit():
    fixture = SizingFixture(
        build_container("1/2Gi", "1/2Gi"), update_mode="InPlaceOrRecreate", container_policies=PRESERVE_RATIO_POLICIES
    )
    fixture.send_recommendation(build_container_recommendation("1/300Mi"))
    assert fixture.evaluate_resize().code == "running-limit"


def test_limit_below_template_is_restored_in_place():
    fixture = SizingFixture(build_container("100m/1Gi", "-/4Gi"), update_mode="InPlace")
    fixture.send_recommendation(build_container_recommendation("100m/1Gi"))
    fixture.update_pod(spec=replace(fixture.pod.spec, containers=(build_container("100m/1Gi", "-/1284Mi"),)))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("100m/1Gi", "-/4Gi")


def test_peak_near_limit_raises_limit_in_place():
    fixture = SizingFixture(build_container("100m/1000Mi", "-/1000Mi"), update_mode="InPlace")
    fixture.send_recommendation(build_container_recommendation("100m/1000Mi", peak="-/960Mi"))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("100m/1000Mi", "-/1200Mi")
    assert fixture.apply_resize(fixture.evaluate_resize()).evaluate_resize() is None


def test_max_allowed_caps_limit_headroom():
    fixture = SizingFixture(
        build_container("100m/256Mi", "-/512Mi"),
        container_policies=(ContainerResourcePolicy(max_allowed=parse_resources("-/1Gi")),),
    )
    fixture.send_recommendation(build_container_recommendation("100m/1Gi", peak="-/1000Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("100m/1Gi", "-/1Gi")


@parametrize_update_mode
@pytest.mark.parametrize("fill_fraction", [0.92, 0.99])
def test_proportional_usage_at_most_doubles_limit(mode, fill_fraction):
    def get_usage(pod):
        return 400, fill_fraction * pod.spec.containers[0].limits.memory_bytes / MIB

    simulation = SizingSimulation(build_container("450m/1Gi", "-/1Gi"), node_names="a1 b1", update_mode=mode)
    for _ in range(10):
        simulation.run_minutes(6 * MINUTES_PER_HOUR, get_usage, interval_s=3600).recreate_pod(simulation.pods[0])
    assert max(get_container_sizes(pod)["app"][1].memory_bytes for pod in simulation.pods) <= 2 * GIB


@parametrize_update_mode
def test_oom_kill_raises_limit_under_external_recommender(mode):
    recommendations = (ContainerRecommendation("app", parse_resources("100m/256Mi")),)
    simulation = SizingSimulation(
        build_container("100m/256Mi", "-/1Gi"),
        node_names="a1 b1",
        update_mode=mode,
        recommendations=recommendations,
        **EXTERNAL_VPA_FIELDS,
    )
    simulation.report_container_status(simulation.pods[0], oom_killed_s=simulation.now_s).reconcile_pods()
    resize = simulation.resizes[0][2]
    assert simulation.eviction_count == (mode == "Recreate")
    assert resize.is_urgent and resize.sizes[0].requests == parse_resources("100m/256Mi")
    assert resize.sizes[0].limits.memory_bytes > 1.2 * GIB


@parametrize_update_mode
@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
def test_oom_kill_under_memory_hpa_raises_only_limit(mode, algorithm):
    simulation = SizingSimulation(
        build_container("100m/256Mi", "-/512Mi"),
        node_names="a1 b1",
        update_mode=mode,
        extra_objects=[MEMORY_HPA],
        algorithm=algorithm,
    )
    assert simulation.run_minutes(10, (80, 480)).resizes == []
    simulation.report_container_status(
        simulation.pods[0], oom_killed_s=simulation.now_s
    ).reconcile_pods().reconcile_pods()
    ((_, _, resize),) = simulation.resizes
    assert resize.is_urgent and resize.sizes[0].requests.memory_bytes == 256 * MIB
    assert resize.sizes[0].limits.memory_bytes > 612 * MIB
    assert get_container_sizes(simulation.admit_new_pod())["app"][1] == resize.sizes[0].limits


@pytest.mark.parametrize(("mode", "restart_on_resize"), [("Recreate", ()), ("InPlace", ("memory",))])
def test_min_replicas_ignores_unready_replica(mode, restart_on_resize):
    fixture = SizingFixture(
        build_container("100m/100Mi", "-/100Mi", restart_on_resize=restart_on_resize), node_names="a1", update_mode=mode
    )
    fixture.send_recommendation(build_container_recommendation("100m/200Mi", oom_killed_s=NOW_S))
    fixture.update_pod(container_statuses=build_oom_statuses())
    assert fixture.evaluate_resize().code == "too-few-replicas"
    assert fixture.update_pod(ready=False).evaluate_resize().fixes_unready_pod


@parametrize_update_mode
@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
def test_scale_down_requires_24_hours_of_history(mode, algorithm):
    simulation = SizingSimulation(build_container("2/4Gi"), update_mode=mode, algorithm=algorithm)
    simulation.run_minutes(23 * MINUTES_PER_HOUR, (20, 300))
    assert simulation.resizes == [] and get_container_sizes(simulation.admit_new_pod()) == build_app_sizes("2/4Gi")
    assert (
        not simulation.get_container_recommendation().can_scale_down
        and "until history covers 24 hours" in simulation.get_container_recommendation().reason
    )
    assert simulation.run_minutes(70, (20, 300)).get_container_recommendation().can_scale_down
    assert get_app_sizes(simulation)[0].memory_bytes < GIB


@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
def test_interval_without_samples_is_not_history(algorithm):
    simulation = SizingSimulation(build_container("2/4Gi"), algorithm=algorithm).run_minutes(150, (20, 300))
    simulation.now_s += 3 * 86400
    simulation.restart()
    assert simulation.run_minutes(10 * MINUTES_PER_HOUR, (20, 300)).resizes == []
    assert simulation.run_minutes(6 * MINUTES_PER_HOUR, (20, 300)).get_container_recommendation().can_scale_down


@pytest.mark.parametrize(("image", "is_evicted"), [("db:15", True), ("db:16", False)])
def test_oom_fix_does_not_upgrade_on_delete_pod(image, is_evicted):
    running_container = build_container("100m/100Mi", "-/100Mi", image="db:15")
    fixture = SizingFixture(running_container)
    fixture.send_recommendation(build_container_recommendation("100m/200Mi", oom_killed_s=NOW_S))
    fixture.update_pod(container_statuses=build_oom_statuses(), ready=False)
    owner = fixture.view.get_namespace("shop").get_owner(fixture.pod)
    template = replace(owner.template, containers=(replace(running_container, image=image),))
    fixture.put_object(replace(owner, template=template, updates_on_delete=True, is_rolling_out=True))
    assert isinstance(fixture.evaluate_resize(), PlannedResize) == is_evicted
