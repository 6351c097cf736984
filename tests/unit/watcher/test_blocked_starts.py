"""A memory limit too low to start a container is treated as an OOM kill. The messages are those of real runtimes."""

import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import WEB, build_deployment, build_node
from tests.support.fake_cluster import FakeCluster
from tests.support.pod_statuses import build_condition, build_terminated_state, convert_pod_with_status, copy_status
from tests.support.sizing_fixture import NOW_S, SizingFixture, build_container, build_container_recommendation
from trimtab.api.records import OomKill
from trimtab.autoscaling.pod_cgroup import check_limit_increase
from trimtab.cluster.view import ClusterView
from trimtab.units import DAY_S, MIB
from trimtab_watcher.oom_kill_detector import OomKillDetector

RUNC_OOM_MESSAGE = "unable to start container process: container init was OOM-killed (memory limit too low?): unknown"
DEAD_SANDBOX_MESSAGE = "unable to create new parent process: namespace path: lstat /proc/1475/ns/ipc: no such file"
INVALID_COMMAND_MESSAGE = 'unable to start container process: exec: "serve": executable file not found in $PATH'
CRI_O_MESSAGE = "set memory limit 1048576 too low; should be at least 12582912"
STARTED_S = 100.0
DEADLINE_S = STARTED_S + 120


def build_waiting_pod(limit="1Mi", waiting=None, last_state=None, *, has_sandbox=False, **pod_options):
    app_status = {"name": "app", "state": {"waiting": waiting or {"reason": "ContainerCreating"}}}
    status = {
        "phase": "Running" if last_state else "Pending",
        "conditions": [build_condition("PodReadyToStartContainers", str(has_sandbox), STARTED_S)],
        "containerStatuses": [app_status | {"lastState": last_state or {}}],
    }
    return convert_pod_with_status(status, memory=limit, limits={"memory": limit}, **pod_options)


def build_start_error_pod(limit, message):
    last_state = build_terminated_state("StartError", 128, 0, 500, message=message)
    return build_waiting_pod(limit, {"reason": "CrashLoopBackOff"}, last_state, has_sandbox=True)


def build_view(source_pod):
    """Return a view of a Deployment whose only pod has the spec and status of `source_pod`, and that pod."""
    *owners, pod = build_deployment("a1", template=source_pod.spec)
    pod = copy_status(source_pod, pod)
    return ClusterView.from_objects([*owners, pod]), pod


@pytest.mark.parametrize(
    ("limit", "message", "expected_kill_times_s"),
    [
        ("1Mi", RUNC_OOM_MESSAGE, [500]),
        ("32Mi", RUNC_OOM_MESSAGE, [500]),
        ("4Mi", DEAD_SANDBOX_MESSAGE, [500]),
        ("128Mi", DEAD_SANDBOX_MESSAGE, []),
        ("4Mi", INVALID_COMMAND_MESSAGE, []),
    ],
)
def test_start_error_is_a_kill_only_if_limit_explains_it(limit, message, expected_kill_times_s):
    detector, (view, pod) = OomKillDetector(), build_view(build_start_error_pod(limit, message))
    kills = detector.detect_kills(pod, None, view) + detector.pop_blocked_starts(view, NOW_S)
    assert [kill.killed_s for kill in kills] == expected_kill_times_s


@pytest.mark.parametrize(
    "options", [{}, {"waiting": {"reason": "CreateContainerError", "message": CRI_O_MESSAGE}, "has_sandbox": True}]
)
def test_blocked_start_is_reported_at_deadline_and_then_daily(options):
    detector, (view, pod) = OomKillDetector(), build_view(build_waiting_pod(**options))
    assert detector.detect_kills(pod, None, view) == detector.pop_blocked_starts(view, DEADLINE_S - 1) == []
    assert detector.pop_blocked_starts(view, DEADLINE_S) == [OomKill(WEB, "web-0", "app", DEADLINE_S, MIB, MIB)]
    assert detector.pop_blocked_starts(view, DEADLINE_S + DAY_S - 1) == []
    assert len(detector.pop_blocked_starts(view, DEADLINE_S + DAY_S)) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"limit": "16Mi"},
        {"waiting": {"reason": "ImagePullBackOff"}, "has_sandbox": True},
        {"containers": [objects.build_container(limits={"memory": "1Mi"}), objects.build_container("unlimited")]},
    ],
)
def test_other_waits_are_not_blocked_starts(options):
    assert build_waiting_pod(**options).container_statuses[0].start_blocked_s is None


@pytest.mark.parametrize("started_pod_name", ["web-0", "web-1"])
def test_start_of_any_replica_with_same_limit_cancels_report(started_pod_name):
    detector, (view, pod) = OomKillDetector(), build_view(build_waiting_pod("10Mi"))
    detector.detect_kills(pod, None, view)
    started_pod = replace(pod, name=started_pod_name, phase="Running", ready=True, container_statuses=())
    view.store_object("Pod", "shop", started_pod_name, started_pod)
    assert detector.pop_blocked_starts(view, DEADLINE_S) == []


@pytest.mark.parametrize("source_pod", [build_waiting_pod(), build_start_error_pod("1Mi", RUNC_OOM_MESSAGE)])
@pytest.mark.parametrize(
    ("mode", "verb"), [("Recreate", "evict"), ("InPlaceOrRecreate", "evict"), ("InPlace", "resize")]
)
def test_blocked_pods_get_higher_limit(source_pod, mode, verb):
    cluster = FakeCluster(*build_deployment("a1 b1", template=source_pod.spec))
    for pod in cluster.list_pods():
        cluster.put_object(copy_status(source_pod, pod))
    cluster.send_recommendation("100m/112Mi", mode=mode, lower="-/1Mi", oom_killed_s=500, oom_limit_bytes=MIB)
    assert cluster.run(60).list_call_verbs() == [verb] * 2
    assert all(pod.spec.containers[0].limits.memory_bytes >= 112 * MIB for pod in cluster.list_pods())


def test_ineffective_resize_of_pod_without_sandbox_is_refused():
    pod, node = build_waiting_pod(), build_node("a1", kubelet_version=(1, 34, 3))
    assert "cannot raise" in check_limit_increase(pod, pod.spec, build_waiting_pod("112Mi").spec, node).reason


def test_blocked_start_is_urgent_from_deadline_until_it_ends():
    fixture = SizingFixture(build_container("100m/1Mi", "-/1Mi"), evict_after_oom_s=60)
    fixture.put_object(copy_status(build_waiting_pod(), fixture.pod))
    fixture.send_recommendation(build_container_recommendation("100m/112Mi", oom_killed_s=DEADLINE_S))
    assert fixture.evaluate_resize(DEADLINE_S - 1) is None
    assert fixture.sizer.compute_next_check_s(fixture.pod, DEADLINE_S - 1) == DEADLINE_S
    resize = fixture.evaluate_resize(7 * DAY_S)
    assert resize.fixes_unready_pod
    assert resize.reason.endswith("as it is too low to start")
