"""Conversion of pods that a real kubelet reported."""

import pytest

from tests.support.kubelet_scenarios import FIXTURE_DIRECTORY, load_recorded_pod
from trimtab.cluster.pod_resources import get_running_spec
from trimtab.kube.conversion import convert_dict


def convert_recorded_pod(name):
    return convert_dict(load_recorded_pod(name))


def test_only_the_expected_pods_have_an_oom_kill_or_a_blocked_start():
    statuses = [
        (file.stem, status)
        for file in FIXTURE_DIRECTORY.glob("*.json")
        for status in convert_recorded_pod(file.stem).container_statuses
    ]
    killed_names = {name for name, status in statuses if status.oom_killed_s}
    assert killed_names == {"oom-terminated", "oom-restarted", "oom-back-off", "start-error"}
    assert {name for name, status in statuses if status.start_blocked_s} == {"sandbox-not-created", "start-error"}


@pytest.mark.parametrize(
    ("name", "expected_status", "expected_text"),
    [
        ("resize-deferred", "Deferred", "enough resource: cpu"),
        ("resize-infeasible", "Infeasible", "enough capacity: memory"),
        ("resize-infeasible-static-cpu", "Infeasible", "CPU Manager policy"),
        ("resize-error", "Error", "below current usage"),
    ],
)
def test_refused_resize_keeps_the_old_size_and_the_kubelet_message(name, expected_status, expected_text):
    pod = convert_recorded_pod(name)
    assert pod.resize_status == expected_status
    assert expected_text in pod.resize_message
    assert get_running_spec(pod) != pod.spec
