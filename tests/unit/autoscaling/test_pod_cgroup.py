"""OOM kills on a kubelet that raises the pod's cgroup limit only for a running container. The statuses are real."""

import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.kubelet_scenarios import load_recorded_pod
from tests.support.pod_statuses import copy_status
from tests.support.sizing_fixture import SizingFixture, build_container, build_container_recommendation
from trimtab.api.refusals import Refusal
from trimtab.kube.conversion import convert_dict


def evaluate_recorded_pod(name, kubelet_version="v1.34.3", mode="InPlaceOrRecreate", other_containers=()):
    recorded_pod = convert_dict(load_recorded_pod(name))
    killed_s = recorded_pod.container_statuses[0].oom_killed_s
    fixture = SizingFixture(build_container("10m/16Mi", "-/32Mi"), *other_containers, update_mode=mode)
    node = convert_dict(objects.build_node("a1") | {"status": {"nodeInfo": {"kubeletVersion": kubelet_version}}})
    fixture.put_object(replace(fixture.view.nodes["a1"], kubelet_version=node.kubelet_version))
    fixture.put_object(copy_status(recorded_pod, fixture.pod))
    fixture.send_recommendation(build_container_recommendation("10m/150Mi", oom_killed_s=killed_s))
    return fixture.evaluate_resize(killed_s + 1)


def describe_decision(decision):
    return "wait" if isinstance(decision, Refusal) else "resize" if decision.is_in_place else "evict"


@pytest.mark.parametrize(
    ("name", "expected"), [("oom-terminated", "wait"), ("oom-restarted", "resize"), ("oom-back-off", "evict")]
)
def test_only_a_running_container_is_resized_in_place(name, expected):
    assert describe_decision(evaluate_recorded_pod(name)) == expected


@pytest.mark.parametrize(
    ("kubelet_version", "expected"),
    [("v1.33.5-gke.1200", "evict"), ("v1.36.3", "evict"), ("v1.36.4-eks-1", "resize"), ("v1.37.0", "resize")],
)
def test_fixed_kubelet_resizes_a_container_in_back_off(kubelet_version, expected):
    assert describe_decision(evaluate_recorded_pod("oom-back-off", kubelet_version)) == expected


def test_pod_with_an_unlimited_container_has_no_cgroup_limit():
    decision = evaluate_recorded_pod("oom-back-off", other_containers=[build_container("10m/16Mi", name="proxy")])
    assert describe_decision(decision) == "resize"


def test_mode_that_never_evicts_names_the_cause():
    refusal = evaluate_recorded_pod("oom-back-off", mode="InPlace")
    assert "cannot raise the pod's memory limit while container app is not running" in refusal.reason
