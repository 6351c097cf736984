"""PodLifeTime, RemovePodsHavingTooManyRestarts and RemoveFailedPods, from the API's JSON to the planned evictions."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import build_deployment, build_node, build_nodes
from tests.support.cli_runner import run_cli_in_process
from tests.support.plugin_planning import (
    FAILED,
    LIFETIME,
    NOW_S,
    RESTARTS,
    build_policy_text,
    count_refusal_codes,
    plan_objects,
)
from tests.support.spread_planning import build_filler_pod, update_pods
from trimtab.api.objects import Owner, Workload
from trimtab.descheduling.policy_file import parse_policy
from trimtab.errors import InvalidInputError
from trimtab.kube.conversion import convert_dict, convert_raw_object
from trimtab.kube.conversion.common import RawObject

HOUR_AGO = "1970-01-02T02:46:40Z"  # Before `NOW_S`.
UNREADY_CONDITION = {"type": "Ready", "status": "False", "reason": "ContainersNotReady", "lastTransitionTime": HOUR_AGO}
BARE_PODS_EVICTOR = {"evictFailedBarePods": True}


def build_status(phase="Running", **states_by_container):
    """Return a pod's status. Each keyword is `app`, `init` or `debug`, with that container's status fields."""
    keys = {"app": "containerStatuses", "init": "initContainerStatuses", "debug": "ephemeralContainerStatuses"}
    return {"phase": phase} | {keys[name]: [{"name": name, **fields}] for name, fields in states_by_container.items()}


def build_waiting(reason, **fields):
    return {"state": {"waiting": {"reason": reason}}, **fields}


def build_terminated(reason="Error", exit_code=1, key="state", **fields):
    return {key: {"terminated": {"reason": reason, "exitCode": exit_code, "finishedAt": HOUR_AGO}}, **fields}


def build_api_pod(status):
    pod = objects.build_pod("web-0", "shop", initContainers=[objects.build_container("init")], nodeName="a1")
    pod["metadata"] |= {"uid": "uid", "creationTimestamp": HOUR_AGO}
    return pod | {"status": status}


def plan_pod(plugin, arguments, status, *, evictor=None, **pod_fields):
    """Plan for one pod of a Deployment, which is an hour old and has `status`."""
    raw_object = msgspec.json.decode(json.dumps(build_api_pod(status)), type=RawObject)
    includes_details = parse_policy(build_policy_text({plugin: arguments})).reads_status_details
    pod = convert_raw_object("Pod", raw_object, includes_status_details=includes_details)
    *owners, template_pod = build_deployment("a1", template=pod.spec)
    pod = replace(pod, **{"owner": template_pod.owner, "labels": template_pod.labels, **pod_fields})
    return plan_objects({plugin: arguments}, *build_nodes("a1 b1"), *owners, pod, evictor=evictor)


@pytest.mark.parametrize(
    ("arguments", "status", "is_evicted"),
    [
        ({"maxPodLifeTimeSeconds": 3599}, build_status(), True),
        ({"maxPodLifeTimeSeconds": 3600}, build_status(), False),
        ({"maxPodLifeTimeSeconds": 1, "states": ["Pending"]}, build_status(), False),
        ({"maxPodLifeTimeSeconds": 1, "states": ["Pending"]}, build_status("Pending"), True),
        ({"maxPodLifeTimeSeconds": 1, "ownerKinds": {"include": ["Job"]}}, build_status(), False),
        ({"maxPodLifeTimeSeconds": 1, "ownerKinds": {"include": ["ReplicaSet"]}}, build_status(), True),
        ({"maxPodLifeTimeSeconds": 1, "ownerKinds": {"exclude": ["ReplicaSet"]}}, build_status(), False),
        ({"states": ["ImagePullBackOff"]}, build_status(app=build_waiting("ImagePullBackOff")), True),
        ({"states": ["Completed"]}, build_status(init=build_terminated("Completed", 0)), False),
        ({"states": ["Error"], "includingInitContainers": True}, build_status(init=build_terminated()), True),
        ({"states": ["Error"]}, build_status(debug=build_terminated()), False),
        ({"states": ["Error"], "includingEphemeralContainers": True}, build_status(debug=build_terminated()), True),
        ({"states": ["NodeLost"]}, build_status("Unknown") | {"reason": "NodeLost"}, True),
        ({"exitCodes": [1]}, build_status(app=build_terminated()), True),
        ({"exitCodes": [1]}, build_status(app=build_terminated(key="lastState")), False),
        ({"exitCodes": [1], "includingEphemeralContainers": True}, build_status(debug=build_terminated()), False),
    ],
)
def test_lifetime_filters_must_all_hold(arguments, status, is_evicted):
    plan = plan_pod(LIFETIME, arguments, status)
    assert len(plan.violations) == len(plan.moves) == is_evicted


@pytest.mark.parametrize(
    ("condition_filter", "is_evicted"),
    [
        ({"type": "Ready", "status": "False"}, True),
        ({"type": "Ready", "status": "True"}, False),
        ({"reason": "PodCompleted"}, False),
        ({"type": "Ready", "minTimeSinceLastTransitionSeconds": 3600}, True),
        ({"type": "Ready", "minTimeSinceLastTransitionSeconds": 3601}, False),
    ],
)
def test_lifetime_condition_measures_time_in_state(condition_filter, is_evicted):
    plan = plan_pod(LIFETIME, {"conditions": [condition_filter]}, build_status() | {"conditions": [UNREADY_CONDITION]})
    assert len(plan.moves) == is_evicted


def test_lifetime_removes_succeeded_pod():
    plan = plan_pod(LIFETIME, {"states": ["Succeeded"]}, build_status("Succeeded"))
    assert (plan.moves, [removal.pod.name for removal in plan.removals]) == ([], ["web-0"])


def test_lifetime_evicts_oldest_first_and_needs_feasible_replacement():
    deployment = update_pods(build_deployment("a1 a1"), "web-0", created_s=NOW_S - 700)
    plugins = {LIFETIME: {"maxPodLifeTimeSeconds": 600}}
    assert [move.pod.name for move in plan_objects(plugins, build_node("a1"), *deployment).moves] == ["web-1", "web-0"]
    nodes = [build_node("a1", cordoned=True), build_node("b1"), build_filler_pod("b1", 4000, created_s=NOW_S)]
    plan = plan_objects(plugins, *nodes, *deployment)
    assert (plan.moves, count_refusal_codes(plan)) == ([], {"no-room": 2})


@pytest.mark.parametrize(
    ("kind", "evictor", "expected_move_count"),
    [("Job", {}, 1), ("DaemonSet", {}, 0), ("DaemonSet", {"evictDaemonSetPods": True}, 1)],
)
def test_lifetime_renews_pods_that_no_strategy_moves(kind, evictor, expected_move_count):
    owner = Workload(workload_kind=kind, name="task", namespace="shop", uid="task")
    pod = replace(build_deployment("a1")[-1], owner=Owner(kind, "task", "task"))
    plan = plan_objects({LIFETIME: {"maxPodLifeTimeSeconds": 1}}, *build_nodes(), owner, pod, evictor=evictor)
    assert len(plan.moves) == expected_move_count


@pytest.mark.parametrize(
    ("arguments", "status", "is_evicted"),
    [
        ({}, build_status(app={"restartCount": 5}), True),
        ({}, build_status(app={"restartCount": 4}, init={"restartCount": 1}), False),
        ({"includingInitContainers": True}, build_status(app={"restartCount": 4}, init={"restartCount": 1}), True),
        ({"states": ["CrashLoopBackOff"]}, build_status(app={"restartCount": 5}), False),
        ({"states": ["CrashLoopBackOff"]}, build_status(app=build_waiting("CrashLoopBackOff", restartCount=5)), True),
        ({"states": ["Running"]}, build_status(app={"restartCount": 5}), True),
        ({}, build_status("Failed", app={"restartCount": 5}), False),
    ],
)
def test_restart_arguments_select_pods(arguments, status, is_evicted):
    plan = plan_pod(RESTARTS, {"podRestartThreshold": 5} | arguments, status)
    assert len(plan.violations) == len(plan.moves) == is_evicted


def test_oom_loop_is_left_to_resize():
    status = build_status(app=build_terminated("OOMKilled", 137, key="lastState", restartCount=9))
    plan = plan_pod(RESTARTS, {"podRestartThreshold": 5}, status)
    assert (plan.moves, list(count_refusal_codes(plan))) == ([], ["oom-loop"])


@pytest.mark.parametrize(
    ("arguments", "status", "is_removed"),
    [
        ({}, build_status("Failed"), True),
        ({}, build_status("Succeeded"), False),
        ({"minPodLifetimeSeconds": 3601}, build_status("Failed"), False),
        ({"excludeOwnerKinds": ["ReplicaSet"]}, build_status("Failed"), False),
        ({"reasons": ["OutOfcpu"]}, build_status("Failed") | {"reason": "OutOfcpu"}, True),
        ({"reasons": ["Error"]}, build_status("Failed", app=build_terminated()), True),
        ({"reasons": ["Error"]}, build_status("Failed", init=build_terminated()), False),
        (
            {"reasons": ["Error"], "includingInitContainers": True},
            build_status("Failed", init=build_terminated()),
            True,
        ),
        ({"reasons": ["Error"], "exitCodes": [2]}, build_status("Failed", app=build_terminated()), False),
        ({"exitCodes": [1]}, build_status("Failed", app=build_terminated()), True),
    ],
)
def test_failed_pod_arguments_select_pods(arguments, status, is_removed):
    plan = plan_pod(FAILED, arguments, status)
    assert (plan.moves, len(plan.removals)) == ([], is_removed)


@pytest.mark.parametrize(
    ("evictor", "owner", "is_removed"),
    [({}, None, False), (BARE_PODS_EVICTOR, None, True), (BARE_PODS_EVICTOR, Owner("Node", "a1", "uid"), False)],
)
def test_failed_bare_pod_is_protected_by_default(evictor, owner, is_removed):
    plan = plan_pod(FAILED, {}, build_status("Failed"), evictor=evictor, owner=owner)
    assert (len(plan.removals), len(plan.refusals)) == (is_removed, not is_removed)


def test_only_failed_pod_has_status_details_by_default():
    phases = ("Running", "Succeeded", "Failed")
    pods = [convert_dict(build_api_pod(build_status(phase, app=build_terminated()))) for phase in phases]
    assert [pod.status_details is not None for pod in pods] == [False, False, True]


def test_plan_command_lists_removal_with_strategy(tmp_path):
    node = objects.build_node("a1") | {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    pod = build_api_pod(build_status("Failed") | {"reason": "OutOfcpu"})
    (tmp_path / "dump.json").write_text(json.dumps({"kind": "List", "items": [node, pod]}))
    (tmp_path / "policy.yaml").write_text(build_policy_text({FAILED: {}}, evictor=BARE_PODS_EVICTOR))
    arguments = ("plan", tmp_path / "dump.json", "--policy", tmp_path / "policy.yaml")
    (move,) = json.loads(run_cli_in_process(*arguments, "-o", "json").stdout)["moves"]
    assert (move["pod"], move["strategy"], move["to"]) == ("web-0", FAILED, {})
    rows = [" ".join(line.split()) for line in run_cli_in_process(*arguments).stdout.splitlines()]
    assert f"shop/web-0 {FAILED} pod web-0: it has failed (OutOfcpu)" in rows
    assert f"1 shop/web-0 a1 (removed) {FAILED}" in rows


LOW = {"thresholds": {"cpu": 20}, "targetThresholds": {"cpu": 50}}


@pytest.mark.parametrize(
    ("plugin", "arguments", "expected_message"),
    [
        (LIFETIME, {}, "set at least one of maxPodLifeTimeSeconds"),
        (LIFETIME, {"states": ["Runing"]}, "args.states[0]: invalid enum value 'Runing'"),
        (LIFETIME, {"conditions": [{}]}, "args.conditions[0]: set at least one of type"),
        (RESTARTS, {}, "missing required field `podRestartThreshold`"),
        (RESTARTS, {"podRestartThreshold": 0}, "args.podRestartThreshold: expected `int` >= 1"),
        (FAILED, {"reason": []}, "args.reason: unknown key"),
        ("RemovePodsViolatingNodeTaints", {"includedTaints": ["a"], "excludedTaints": ["b"]}, "not both"),
        ("RemovePodsViolatingNodeAffinity", {"nodeAffinityType": []}, "args.nodeAffinityType: expected"),
        ("HighNodeUtilization", {"thresholds": {"cpu": 101}}, "expected `float` <= 100"),
        ("LowNodeUtilization", LOW | {"thresholds": {"cpu": 60}}, "thresholds.cpu is greater"),
        ("LowNodeUtilization", LOW | {"thresholds": {"pods": 1}}, "must name the same resources"),
        ("LowNodeUtilization", LOW | {"evictableNamespaces": {"include": ["a"]}}, "takes only exclude"),
        ("LowNodeUtilization", LOW | {"metricsUtilization": {"source": "Prometheus"}}, "needs prometheus.query"),
    ],
)
def test_invalid_argument_is_named(plugin, arguments, expected_message):
    with pytest.raises(InvalidInputError) as error:
        parse_policy(build_policy_text({plugin: arguments}))
    assert expected_message in str(error.value)
