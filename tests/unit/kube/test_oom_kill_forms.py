"""Which terminations of a container count as OOM kills."""

import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.harness.pod_status import format_timestamp
from tests.support.api_builders import build_deployment
from tests.support.pod_statuses import build_condition, build_terminated_state, convert_pod_with_status
from trimtab.cluster.view import ClusterView
from trimtab_watcher.oom_kill_detector import OomKillDetector

KILLED_S = 10_000
LIMITS = {"memory": "128Mi"}
PROBE = {"tcpSocket": {"port": 80}}
DELETED = {"deletionTimestamp": format_timestamp(KILLED_S)}


def is_counted(reason, exit_code, uptime_s=600, *, container=None, status=None, metadata=None, **pod_options):
    state = build_terminated_state(reason, exit_code, KILLED_S - uptime_s, KILLED_S)
    pod = convert_pod_with_status(
        {"containerStatuses": [{"name": "app", "restartCount": 1, "lastState": state}], **(status or {})},
        metadata,
        **{"containers": [objects.build_container(**{"limits": LIMITS, **(container or {})})], **pod_options},
    )
    return pod.container_statuses[0].oom_killed_s == KILLED_S


@pytest.mark.parametrize(
    ("exit_code", "metadata", "expected"),
    [
        (137, None, True),
        (137, DELETED, True),
        (1, None, True),
        (0, None, True),
        (143, None, False),
        (0, DELETED, False),
    ],
)
def test_oom_killed_reason_is_ignored_after_requested_stop(exit_code, metadata, expected):
    assert is_counted("OOMKilled", exit_code, metadata=metadata) == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"container": {"readinessProbe": PROBE}},
        {"container": {"livenessProbe": PROBE}, "uptime_s": 29},
        {"container": {"livenessProbe": PROBE}, "terminationGracePeriodSeconds": 601},
        {
            "restartPolicy": "Never",
            "status": {"conditions": [build_condition("PodReadyToStartContainers", "False", KILLED_S + 1)]},
        },
    ],
)
def test_sigkill_counts_if_kubelet_cannot_have_sent_it(options):
    assert is_counted("Error", 137, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"container": {"limits": None}},
        {"container": {"livenessProbe": PROBE}, "uptime_s": 30},
        {"container": {"startupProbe": PROBE | {"terminationGracePeriodSeconds": 1}}, "uptime_s": 5},
        {"container": {"lifecycle": {"postStart": {"sleep": {"seconds": 1}}}}},
        {"container": {"resizePolicy": [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]}},
        {"metadata": DELETED, "uptime_s": 5},
        {"status": {"reason": "DeadlineExceeded"}},
        {"status": {"conditions": [build_condition("DisruptionTarget", "True", KILLED_S - 30)]}},
        {"status": {"conditions": [build_condition("PodReadyToStartContainers", "True", KILLED_S + 1)]}},
        {"status": {"conditions": [build_condition("PodReadyToStartContainers", "False", KILLED_S - 30)]}},
        {
            "restartPolicy": "Never",
            "containers": [objects.build_container("job")],
            "initContainers": [objects.build_sidecar("app", limits=LIMITS)],
        },
    ],
)
def test_sigkill_with_another_possible_cause_is_ignored(options):
    assert not is_counted("Error", 137, **options)


@pytest.mark.parametrize(("reason", "exit_code"), [("Error", 1), ("ContainerStatusUnknown", 137), ("Unknown", 255)])
def test_other_terminations_are_ignored(reason, exit_code):
    assert not is_counted(reason, exit_code, uptime_s=1)


@pytest.mark.parametrize(
    ("reason", "memory_limit", "expected_kill_count"),
    [("Error", "128Mi", 1), ("Error", "256Mi", 0), ("OOMKilled", "256Mi", 1)],
)
def test_sigkill_alone_raises_template_limit_only_once(reason, memory_limit, expected_kill_count):
    state = build_terminated_state(reason, 137, KILLED_S - 5, KILLED_S)
    status = {"containerStatuses": [{"name": "app", "restartCount": 1, "lastState": state}]}
    template_pod, killed_pod = (
        convert_pod_with_status(status, None, containers=[objects.build_container(limits={"memory": limit})])
        for limit in ("128Mi", memory_limit)
    )
    *owners, pod = build_deployment("a1", template=template_pod.spec)
    pod = replace(pod, spec=killed_pod.spec, container_statuses=killed_pod.container_statuses)
    assert len(OomKillDetector().detect_kills(pod, None, ClusterView.from_objects(owners))) == expected_kill_count
