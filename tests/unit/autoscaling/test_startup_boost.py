"""The startup CPU boost and its removal."""

import pytest

from tests.support.sizing_fixture import (
    NOW_S,
    PRESERVE_RATIO_POLICIES,
    SizingFixture,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    get_container_sizes,
)
from trimtab.api.autoscaling import (
    ContainerResourcePolicy,
    StartupBoost,
)


@pytest.mark.parametrize(
    ("vpa_fields", "expected_boosted", "expected_final"),
    [
        (
            {"startup_boost": StartupBoost(factor=3, duration_s=60)},
            build_app_sizes("600m/300Mi", "2/-"),
            build_app_sizes("200m/300Mi", "2/-"),
        ),
        (
            {"startup_boost": StartupBoost(None, 1500, 60), "update_mode": "Off"},
            build_app_sizes("2500m/1Gi", "2752m/-"),
            build_app_sizes("1/1Gi", "2/-"),
        ),
        (
            {"startup_boost": StartupBoost(factor=3, duration_s=60), "container_policies": PRESERVE_RATIO_POLICIES},
            build_app_sizes("600m/300Mi", "1200m/-"),
            build_app_sizes("200m/300Mi", "400m/-"),
        ),
        (
            {
                "startup_boost": StartupBoost(None, 500, 60),
                "update_mode": "Off",
                "container_policies": PRESERVE_RATIO_POLICIES,
            },
            build_app_sizes("1500m/1Gi", "3/-"),
            build_app_sizes("1/1Gi", "2/-"),
        ),
        (
            {
                "container_policies": (
                    ContainerResourcePolicy(requests_only=True, startup_boost=StartupBoost(factor=50, duration_s=60)),
                )
            },
            build_app_sizes("1999m/300Mi", "2/-"),
            build_app_sizes("200m/300Mi", "2/-"),
        ),
    ],
)
def test_boost_ends_after_ready_duration(vpa_fields, expected_boosted, expected_final):
    fixture = SizingFixture(build_container("1/1Gi", "2/-"), node_names="a1", **vpa_fields)
    fixture.send_recommendation(build_container_recommendation("200m/300Mi"))
    pod = fixture.admit_new_pod()
    assert get_container_sizes(pod) == expected_boosted
    assert fixture.sizer.mutate_pod(pod) == pod, "a reinvoked webhook must not boost twice"
    assert fixture.update_pod(spec=pod.spec, annotations=pod.annotations, ready=False).evaluate_resize() is None
    assert fixture.update_pod(ready=True, ready_since_s=NOW_S).evaluate_resize() is None
    assert fixture.sizer.compute_next_check_s(fixture.pod, NOW_S) == NOW_S + 60
    resize = fixture.evaluate_resize(NOW_S + 60)
    assert (resize.is_in_place, get_container_sizes(resize)) == (True, expected_final)
    assert fixture.apply_resize(resize).evaluate_resize(NOW_S + 61) is None


def test_boost_is_capped_by_node_size():
    fixture = SizingFixture(build_container("1/1Gi"), startup_boost=StartupBoost(factor=10))
    assert 3990 <= fixture.admit_new_pod().spec.containers[0].requests.cpu_millicores <= 4000
