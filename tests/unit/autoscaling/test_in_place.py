"""In-place resizes, and the fallback to eviction."""

import pytest
from msgspec.structs import replace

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
from trimtab.api.autoscaling import ContainerResourcePolicy
from trimtab.api.objects import Container, ContainerStatus, PodSpec, Resources
from trimtab.api.policy import ResourceQuota
from trimtab.api.records import ContainerResources
from trimtab.autoscaling.in_place import build_resize_patch, repeats_resize
from trimtab.cluster.pod_resources import get_running_spec
from trimtab.units import DAY_S, GIB


def test_in_place_resize_changes_only_triggered_resources():
    fixture = SizingFixture(build_container("1/1Gi", restart_on_resize=("memory",)), update_mode="InPlace")
    fixture.send_recommendation(build_container_recommendation("500m/800Mi", **WIDE_BOUNDS))
    assert (get_container_sizes(fixture.evaluate_resize()), fixture.evaluate_resize().restarts_container) == (
        build_app_sizes("500m/1Gi"),
        False,
    )
    assert (get_container_sizes(fixture.evaluate_resize(DAY_S)), fixture.evaluate_resize(DAY_S).restarts_container) == (
        build_app_sizes("500m/800Mi"),
        True,
    )


def test_in_place_limit_ratio_comes_from_template():
    fixture = SizingFixture(
        build_container("1/1Gi", "2/-"), update_mode="InPlace", container_policies=PRESERVE_RATIO_POLICIES
    )
    fixture.send_recommendation(build_container_recommendation("100m/1Gi", peak="1/-"))
    fixture.apply_resize(fixture.evaluate_resize()).send_recommendation(
        build_container_recommendation("900m/1Gi", peak="1/-")
    )
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("900m/1Gi", "1800m/-")


def test_in_place_resize_keeps_pod_burstable():
    fixture = SizingFixture(
        build_container("500m/1Gi", "1/1Gi"),
        update_mode="InPlace",
        container_policies=(ContainerResourcePolicy(requests_only=True),),
    )
    fixture.send_recommendation(build_container_recommendation("2/1Gi"))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("999m/1Gi", "1/1Gi")


def test_qos_class_change_requires_eviction():
    fixture = SizingFixture(build_container("-/-"), update_mode="InPlaceOrRecreate")
    fixture.send_recommendation(build_container_recommendation("1/1Gi"))
    assert not fixture.evaluate_resize().is_in_place
    fixture = SizingFixture(build_container("-/-"), update_mode="InPlace")
    fixture.send_recommendation(build_container_recommendation("1/1Gi"))
    assert fixture.evaluate_resize().code == "qos-change"


def test_rejected_resize_falls_back_only_if_mode_allows():
    def evaluate_resize(mode):
        fixture = SizingFixture(build_container("1/1Gi"), update_mode=mode)
        fixture.send_recommendation(build_container_recommendation("2/1Gi"))
        return fixture.evaluate_resize(
            rejected_sizes=(ContainerResources("app", parse_resources("2/1Gi"), parse_resources("-/-")),)
        )

    assert not evaluate_resize("InPlaceOrRecreate").is_in_place
    assert evaluate_resize("InPlace").code == "resize-rejected"


def test_partial_in_place_increase_requires_oom_kill():
    quota = ResourceQuota(name="team", namespace="shop", hard={"memory": 4 * GIB}, used={"memory": 3 * GIB})
    fixture = SizingFixture(build_container("100m/1Gi"), update_mode="InPlace", extra_objects=[quota])
    fixture.send_recommendation(build_container_recommendation("100m/3Gi", oom_killed_s=NOW_S))
    assert fixture.evaluate_resize().code == "quota"
    fixture.update_pod(container_statuses=build_oom_statuses())
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("100m/2Gi")


@pytest.mark.parametrize("used", [{}, {"memory": GIB}])
def test_stale_quota_usage_blocks_eviction(used):
    stale_quota = ResourceQuota(name="team", namespace="shop", hard={"memory": 4 * GIB}, used=used)
    fixture = SizingFixture(build_container("100m/1Gi"), extra_objects=[stale_quota])
    fixture.send_recommendation(build_container_recommendation("100m/3Gi"))
    assert fixture.evaluate_resize().code == "quota"
    for name in ("web-1", "web-2"):
        fixture.put_object(
            replace(fixture.view.get_namespace("shop").pods[name], spec=PodSpec((build_container("100m/512Mi"),)))
        )
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("100m/3Gi")


def build_pending_resize_fixture(mode, resize_status, **bounds):
    """Return a fixture whose pod has an incomplete resize from one CPU to two."""
    fixture = SizingFixture(build_container("1/1Gi"), update_mode=mode)
    fixture.send_recommendation(build_container_recommendation("2/1Gi", **bounds))
    stale_statuses = (ContainerStatus("app", requests=parse_resources("1/1Gi")),)
    return fixture.apply_resize(fixture.evaluate_resize()).update_pod(
        resize_status=resize_status, resize_since_s=NOW_S, container_statuses=stale_statuses
    )


@pytest.mark.parametrize(("resize_status", "timeout_s"), [("Deferred", 300), ("Error", 300), ("InProgress", 3600)])
def test_pending_resize_falls_back_after_timeout(resize_status, timeout_s):
    fixture = build_pending_resize_fixture("InPlaceOrRecreate", resize_status)
    assert fixture.evaluate_resize(NOW_S + timeout_s - 1).code == "resize-pending"
    assert fixture.sizer.compute_next_check_s(fixture.pod, NOW_S + timeout_s - 1) == NOW_S + timeout_s
    assert not fixture.evaluate_resize(NOW_S + timeout_s).is_in_place


def test_infeasible_resize_falls_back_only_with_eviction_trigger():
    assert not build_pending_resize_fixture("InPlaceOrRecreate", "Infeasible").evaluate_resize().is_in_place
    assert (
        build_pending_resize_fixture("InPlaceOrRecreate", "Infeasible", **WIDE_BOUNDS).evaluate_resize().code
        == "resize-pending"
    )


@pytest.mark.parametrize("resize_status", ["Deferred", "Infeasible", "Error", "InProgress"])
def test_in_place_mode_never_evicts(resize_status):
    assert "never evicts" in build_pending_resize_fixture("InPlace", resize_status).evaluate_resize(DAY_S).reason


def test_infeasible_resize_retries_only_smaller_size():
    fixture = build_pending_resize_fixture("InPlace", "Infeasible")
    fixture.send_recommendation(build_container_recommendation("3/1Gi"))
    assert fixture.evaluate_resize().code == "resize-pending"
    fixture.send_recommendation(build_container_recommendation("1500m/1Gi"))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("1500m/1Gi")


def refuse_resize(fixture, resize_status):
    """Request the resize that `fixture.pod` needs, let the kubelet refuse it, and return its sizes."""
    resize = fixture.evaluate_resize()
    (running,) = get_running_spec(fixture.pod).containers
    statuses = (ContainerStatus("app", requests=running.requests, limits=running.limits),)
    fixture.apply_resize(resize)
    fixture.update_pod(resize_status=resize_status, resize_since_s=0.0, container_statuses=statuses)
    return get_container_sizes(resize)


@pytest.mark.parametrize("resize_status", ["Infeasible", "Deferred", "Error"])
@pytest.mark.parametrize("cpu", ["500m", "2"])
def test_memory_is_tried_alone_once_after_refused_resize(resize_status, cpu):
    fixture = SizingFixture(build_container("1/1Gi"), update_mode="InPlace")
    fixture.send_recommendation(build_container_recommendation(f"{cpu}/2Gi"))
    assert refuse_resize(fixture, resize_status) == build_app_sizes(f"{cpu}/2Gi")
    assert refuse_resize(fixture, resize_status) == build_app_sizes("1/2Gi")
    assert fixture.evaluate_resize().code == fixture.evaluate_resize(DAY_S).code == "resize-pending"


@pytest.mark.parametrize("mode", ["InPlace", "InPlaceOrRecreate"])
@pytest.mark.parametrize("is_rejected", [False, True])
def test_oom_fix_is_in_place_after_refused_cpu_decrease(mode, is_rejected):
    fixture = SizingFixture(build_container("2/1Gi", "-/1Gi"), update_mode=mode)
    fixture.send_recommendation(build_container_recommendation("1/1Gi"))
    rejected_sizes = fixture.evaluate_resize().sizes if is_rejected else ()
    if not is_rejected:
        refuse_resize(fixture, "Infeasible")
    (oom_status,) = build_oom_statuses()
    fixture.update_pod(container_statuses=(replace(oom_status, requests=parse_resources("2/1Gi")),))
    fixture.send_recommendation(build_container_recommendation("1/2Gi", oom_killed_s=NOW_S))
    resize = fixture.evaluate_resize(rejected_sizes=rejected_sizes)
    assert (resize.is_in_place, resize.sizes[0].requests) == (True, parse_resources("2/2Gi"))


def test_unacknowledged_resize_is_not_repeated():
    assert build_pending_resize_fixture("InPlaceOrRecreate", "").evaluate_resize() is None


def test_resize_patch_has_uid_and_changed_containers():
    fixture = SizingFixture(
        build_container("1/1Gi", "-/2Gi", "mesh", role="sidecar"), build_container("1/1Gi"), update_mode="InPlace"
    )
    fixture.send_recommendation(
        build_container_recommendation("1/1Gi"), build_container_recommendation("50m/64Mi", "mesh")
    )
    resize = fixture.evaluate_resize()
    resources = {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "2Gi"}}
    assert build_resize_patch(fixture.pod, resize.sizes) == {
        "metadata": {"uid": fixture.pod.uid},
        "spec": {"initContainers": [{"name": "mesh", "resources": resources}]},
    }


def test_resize_that_frees_refused_resource_is_not_repetition():
    running_spec, refused_spec, desired_spec = (
        PodSpec(
            containers=(Container("app", Resources(app_millicores)), Container("proxy", Resources(proxy_millicores)))
        )
        for app_millicores, proxy_millicores in ((1000, 2000), (2000, 2000), (2000, 500))
    )
    assert not repeats_resize(running_spec, refused_spec, desired_spec)
    assert repeats_resize(running_spec, desired_spec, desired_spec)


@pytest.mark.parametrize(
    ("mode", "restart_on_resize", "target", "is_resized"),
    [
        ("InPlace", (), "13m/1Gi", True),
        ("InPlace", (), "14m/1Gi", False),
        ("InPlace", ("cpu",), "10m/1Gi", False),
        ("Recreate", (), "10m/1Gi", False),
        ("Recreate", (), "25m/1Gi", True),
    ],
)
def test_minimum_cpu_change_is_smaller_without_disruption(mode, restart_on_resize, target, is_resized):
    fixture = SizingFixture(build_container("15m/1Gi", restart_on_resize=restart_on_resize), update_mode=mode)
    fixture.send_recommendation(build_container_recommendation(target))
    resize = fixture.evaluate_resize(DAY_S)
    assert (resize and get_container_sizes(resize)) == (build_app_sizes(target) if is_resized else None)


def test_small_refused_resize_counts_as_repeated():
    running_spec, refused_spec = (
        PodSpec(containers=(build_container(requests),)) for requests in ("15m/1Gi", "18m/1Gi")
    )
    assert repeats_resize(running_spec, refused_spec, refused_spec)
