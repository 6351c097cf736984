"""What follows when the kubelet or the API server refuses an in-place resize."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support.api_builders import build_deployment
from tests.support.disruption_scenarios import LIMITED_TEMPLATE, start_oom_loop
from tests.support.fake_cluster import FakeCluster
from tests.support.pod_statuses import build_condition, convert_pod_with_status, copy_status
from tests.support.sizing_fixture import build_container
from trimtab.api.objects import PodSpec
from trimtab.kube.responses import ApiResponse
from trimtab_evictor.cluster_client import KubeCluster

RESIZE_CONDITION_TYPES = {
    "Infeasible": "PodResizePending",
    "Deferred": "PodResizePending",
    "Error": "PodResizeInProgress",
}


def build_pending_resize_cluster(reason, target, mode="InPlaceOrRecreate", *, generation=2, **condition_fields):
    """Return a cluster in which only web-0 needs `target`. It runs with one CPU, and has requested three."""
    condition = build_condition(RESIZE_CONDITION_TYPES[reason], "True", 0, reason=reason, **condition_fields)
    status = {
        "phase": "Running",
        "conditions": [build_condition("Ready", "True", 0), condition],
        "containerStatuses": [{"name": "app", "resources": {"requests": {"cpu": "1", "memory": "1Gi"}}}],
    }
    source_pod = convert_pod_with_status(status, {"generation": generation}, cpu="3", memory="1Gi")
    cluster = FakeCluster(*build_deployment("a1 b1", template=PodSpec((build_container(target),))))
    cluster.put_object(replace(copy_status(source_pod, cluster.list_pods()[0]), spec=source_pod.spec))
    return cluster.send_recommendation(target, mode=mode)


@pytest.mark.parametrize("reason", RESIZE_CONDITION_TYPES)
@pytest.mark.parametrize(("observed_generation", "expected_verbs"), [(2, []), (3, ["evict"]), (None, ["evict"])])
def test_condition_of_older_generation_causes_no_eviction(reason, observed_generation, expected_verbs):
    cluster = build_pending_resize_cluster(reason, "3/1Gi", generation=3, observedGeneration=observed_generation)
    assert cluster.run(30).list_call_verbs() == expected_verbs


@pytest.mark.parametrize(("is_actuated", "expected_verbs"), [(True, ["resize"]), (False, ["resize", "evict"])])
def test_kubelet_without_observed_generation_has_time_to_respond(is_actuated, expected_verbs):
    cluster = build_pending_resize_cluster("Infeasible", "2/1Gi")
    assert cluster.run(50).list_call_verbs() == ["resize"]
    if is_actuated:
        cluster.put_object(replace(cluster.list_pods()[0], resize_status="", container_statuses=()))
    assert cluster.run(40).list_call_verbs() == expected_verbs


@pytest.mark.parametrize("reason", RESIZE_CONDITION_TYPES)
def test_kubelet_message_is_reported_without_urls(reason):
    message = 'Resize is infeasible alongside CPU Manager policy "static", see https://me:hunter2@docs.invalid'
    cluster = build_pending_resize_cluster(reason, "2/1Gi", "InPlace", message=message).run(80)
    (failure,) = cluster.get_actions("missed")
    refusal = next(action for action in cluster.get_actions("refused") if action.code == "resize-pending")
    for detail in (failure.detail, refusal.detail):
        assert 'CPU Manager policy "static", see [address]' in detail
        assert "too small" not in detail
    assert "hunter2" not in repr(cluster.list_pods())


def deny_resizes(cluster, message, until_s):
    """Respond to each resize before `until_s` with status 403. Return the list that collects the times of those."""
    denial_times_s, execute_action = [], cluster.execute_action

    async def send_request(*_, **__):
        denial_times_s.append(cluster.now_s)
        return ApiResponse(403, json.dumps({"message": f'pods "web-0" is forbidden: {message}'}).encode())

    async def execute_or_deny_action(action, *arguments):
        if action.verb == "resize" and cluster.now_s < until_s:
            return await KubeCluster(SimpleNamespace(send_request=send_request)).execute_action(action, *arguments)
        return await execute_action(action, *arguments)

    cluster.execute_action = execute_or_deny_action
    return denial_times_s


@pytest.mark.parametrize("message", ["not yet ready to handle request", "status unknown for quota: team"])
def test_transient_denial_is_retried_without_eviction(message):
    cluster = FakeCluster(*build_deployment("a1 b1")).send_recommendation("200m/256Mi", mode="InPlaceOrRecreate")
    deny_resizes(cluster, message, cluster.now_s + 10)
    assert cluster.run(40).list_call_verbs() == ["resize"] * 2


def test_rejected_oom_fix_is_retried_with_backoff_across_restarts():
    cluster = start_oom_loop(FakeCluster(*build_deployment("a1", template=LIMITED_TEMPLATE)), "InPlace")
    denial_times_s = deny_resizes(cluster, "exceeded quota: team", cluster.now_s + 900)
    cluster.run_minutes(10).restart()
    assert cluster.run_minutes(20).list_call_verbs() == ["resize"]
    first_s, second_s, third_s = denial_times_s
    assert second_s - first_s >= 60
    assert third_s - second_s >= 240
    assert cluster.calls[0][0] - third_s >= 960
