"""Pods that set `spec.resources`."""

import pytest

from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_container,
    build_container_recommendation,
    build_oom_statuses,
    parametrize_update_mode,
    parse_resources,
)
from trimtab.autoscaling.restore import find_original_sizes, find_restart_reason
from trimtab.cluster.pod_resources import ResizedFields


def build_fixture(requests="2/2Gi", limits="-/4Gi", *, app=("-/-",), init="-/-", target="200m/200Mi", **fields):
    mode = fields.pop("mode", "Recreate")
    containers = (
        build_container(init, name="init", role="init"),
        build_container(*app),
        build_container("-/-", name="log"),
    )
    spec_fields = {"pod_requests": parse_resources(requests), "pod_limits": parse_resources(limits)}
    return SizingFixture(*containers, spec_fields=spec_fields, update_mode=mode).send_recommendation(
        build_container_recommendation(target, **fields), build_container_recommendation("50m/50Mi", "log")
    )


@pytest.mark.parametrize(
    ("options", "expected_requests", "expected_limits", "expected_app_requests"),
    [
        ({}, "250m/250Mi", "-/4Gi", "-/-"),
        ({"app": ("1/1Gi",)}, "250m/250Mi", "-/4Gi", "200m/200Mi"),
        ({"init": "500m/-"}, "500m/250Mi", "-/4Gi", "-/-"),
        ({"can_scale_down": False}, "2/2Gi", "-/4Gi", "-/-"),
        ({"limits": "2/2Gi"}, "2/2Gi", "2/2Gi", "-/-"),  # Guaranteed
        ({"target": "200m/4950Mi"}, "250m/5000Mi", "-/5500Mi", "-/-"),
        ({"requests": "-/2Gi", "limits": "-/-", "app": ("1/-",)}, "-/250Mi", "-/-", "200m/-"),
    ],
)
def test_pod_gets_sum_of_targets(options, expected_requests, expected_limits, expected_app_requests):
    spec = build_fixture(**options).admit_new_pod().spec
    actual = spec.pod_requests, spec.pod_limits, spec.containers[1].requests, spec.containers[2].requests
    assert actual == tuple(map(parse_resources, (expected_requests, expected_limits, expected_app_requests, "-/-")))


def test_container_without_recommendation_or_request_keeps_pod_size():
    fixture = build_fixture().send_recommendation(build_container_recommendation("200m/200Mi"))
    assert fixture.admit_new_pod().spec.pod_requests == parse_resources("2/2Gi")


@parametrize_update_mode
def test_running_pod_is_evicted_once(mode):
    fixture = build_fixture(mode=mode)
    resize = fixture.evaluate_resize()
    assert not resize.is_in_place and "(pod): CPU request from 2 cores to 250m" in resize.reason
    assert fixture.apply_resize(resize).evaluate_resize() is None
    originals = find_original_sizes(fixture.view, fixture.pod, ResizedFields())
    assert "pod-level resources" in find_restart_reason(fixture.pod, originals)


def test_in_place_mode_reports_why_it_cannot_resize():
    assert build_fixture(mode="InPlace").evaluate_resize().code == "pod-level-resources"


def test_oom_kill_raises_pod_limit():
    oom_fields = {"oom_killed_s": NOW_S - 1, "oom_limit_bytes": 2**30}
    fixture = build_fixture("250m/512Mi", "-/1Gi", target="200m/1200Mi", **oom_fields)
    resize = fixture.update_pod(container_statuses=build_oom_statuses()).evaluate_resize()
    assert resize.is_urgent and fixture.apply_resize(resize).pod.spec.pod_limits.memory_bytes > 1250 * 2**20


def test_low_container_request_within_sufficient_pod_request_evicts_nothing():
    assert build_fixture("250m/250Mi", app=("10m/10Mi",)).evaluate_resize() is None
