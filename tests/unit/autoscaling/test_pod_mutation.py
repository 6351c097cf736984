"""The requests and limits that admission sets on a new pod."""

import pytest

from tests.support.sizing_fixture import (
    PRESERVE_RATIO_POLICIES,
    SizingFixture,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    get_container_sizes,
    parse_resources,
)
from trimtab.api.autoscaling import (
    ContainerResourcePolicy,
)


def test_new_pod_gets_target_with_preserved_ratio():
    fixture = SizingFixture(build_container("100m/100Mi", "300m/200Mi"), container_policies=PRESERVE_RATIO_POLICIES)
    fixture.send_recommendation(build_container_recommendation("250m/400Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("250m/400Mi", "750m/800Mi")


def test_min_allowed_above_limit_preserves_ratio():
    policy = ContainerResourcePolicy(min_allowed=parse_resources("-/2Gi"), preserves_limit_ratio=True)
    fixture = SizingFixture(build_container("100m/128Mi", "-/256Mi"), container_policies=(policy,))
    fixture.send_recommendation(build_container_recommendation("100m/200Mi", peak="-/150Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("100m/2Gi", "-/4Gi")


def test_best_effort_pod_gets_requests_only():
    fixture = SizingFixture(build_container("-/-"))
    fixture.send_recommendation(build_container_recommendation("250m/400Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("250m/400Mi")


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (ContainerResourcePolicy(is_off=True), build_app_sizes("100m/100Mi", "300m/200Mi")),
        (ContainerResourcePolicy(controlled_resources=("memory",)), build_app_sizes("100m/400Mi", "300m/440Mi")),
        (ContainerResourcePolicy(requests_only=True), build_app_sizes("250m/200Mi", "300m/200Mi")),
        (
            ContainerResourcePolicy(min_allowed=parse_resources("1/-"), max_allowed=parse_resources("-/300Mi")),
            build_app_sizes("1/300Mi", "1100m/300Mi"),
        ),
        (
            ContainerResourcePolicy(
                min_allowed=parse_resources("1/-"), max_allowed=parse_resources("-/300Mi"), preserves_limit_ratio=True
            ),
            build_app_sizes("1/300Mi", "3/600Mi"),
        ),
        (ContainerResourcePolicy("other", is_off=True), build_app_sizes("250m/400Mi", "300m/440Mi")),
    ],
)
def test_container_policy_is_applied(policy, expected):
    fixture = SizingFixture(build_container("100m/100Mi", "300m/200Mi"), container_policies=(policy,))
    fixture.send_recommendation(build_container_recommendation("250m/400Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == expected


def test_limits_stay_above_peaks():
    fixture = SizingFixture(build_container("1/1Gi", "2/2Gi"), container_policies=PRESERVE_RATIO_POLICIES)
    fixture.send_recommendation(build_container_recommendation("200m/300Mi", peak="1500m/1100Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("200m/300Mi", "1500m/1155Mi")


def test_guaranteed_pod_keeps_qos_class_and_covers_peaks():
    fixture = SizingFixture(build_container("4/2Gi", "4/2Gi"), container_policies=PRESERVE_RATIO_POLICIES)
    fixture.send_recommendation(build_container_recommendation("1/300Mi", peak="1500m/1100Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("2/1155Mi", "2/1155Mi")


def test_short_history_allows_only_increase():
    fixture = SizingFixture(build_container("1/100Mi", "2/200Mi"), container_policies=PRESERVE_RATIO_POLICIES)
    fixture.send_recommendation(build_container_recommendation("200m/300Mi", can_scale_down=False))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("1/300Mi", "2/600Mi")


def test_zero_limit_blocks_request():
    fixture = SizingFixture(build_container("0/128Mi", "0/-"))
    fixture.send_recommendation(build_container_recommendation("500m/128Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("0/128Mi", "0/-")
    assert fixture.evaluate_resize().code == "zero-limit"


def test_one_byte_request_gives_capped_limit():
    fixture = SizingFixture(build_container("1/100m", "-/64Gi"), container_policies=PRESERVE_RATIO_POLICIES)
    fixture.send_recommendation(build_container_recommendation("1/1Gi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("1/1Gi", "-/1Pi")
