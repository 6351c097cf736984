"""The canary, with a real recommender, gate and admission service."""

import pytest
from msgspec.structs import replace

from tests.support.admission_fixture import admit_object, build_raw_pod, get_annotations
from tests.support.api_builders import WEB, build_deployment, build_node, build_record
from tests.support.labelled_cluster import (
    CANARY_DURATION_S,
    LabelledCluster,
    build_labelled_namespace,
    get_cpu_request,
)
from tests.support.recommender_fixture import build_vpa
from tests.support.sizing_fixture import build_container, build_oom_statuses, parametrize_update_mode
from trimtab.api.annotations import CANARY
from trimtab.api.objects import ContainerStatus, PodSpec
from trimtab.api.records import OomKill
from trimtab.autoscaling.canary_trial import RETRY_AFTER_S
from trimtab_admission.service import Admission

TEMPLATE_CPU = 1000


def build_cluster(mode="InPlace", node_names="a1 b1 c1", *objects, limits="-/-", **settings):
    template = PodSpec((build_container("1/1Gi", limits),))
    namespace = build_labelled_namespace(mode, controlled_values="RequestsAndLimits")
    # The gate may then resize every pod at once.
    settings = {"max_unavailable_percent": 100, **settings}
    return LabelledCluster(
        namespace, *build_deployment(node_names, template=template), *objects, **settings
    ).send_history()


def list_lowered_pods(cluster):
    return [pod for pod in cluster.list_pods() if pod.is_active and get_cpu_request(pod) < TEMPLATE_CPU]


def start_canary(cluster):
    cluster.run_until(lambda: any(pod.ready for pod in list_lowered_pods(cluster)))
    (canary,) = list_lowered_pods(cluster.run(1))
    return canary


@parametrize_update_mode
def test_siblings_are_lowered_only_after_canary_passes(mode):
    cluster = build_cluster(mode)
    canary = start_canary(cluster)
    assert list_lowered_pods(cluster.run(CANARY_DURATION_S - 3)) == [canary]
    assert get_cpu_request(cluster.admit_replica(canary)) == TEMPLATE_CPU
    assert "canary" in cluster.list_refusal_codes()
    cluster.run_until(lambda: len(list_lowered_pods(cluster)) == 3)
    assert cluster.list_cpu_requests() == [get_cpu_request(canary)] * 3
    assert get_cpu_request(cluster.admit_replica(canary)) == get_cpu_request(canary)
    assert len(cluster.calls) == 3


def test_sibling_is_not_evicted_to_proven_size_while_canary_runs():
    cluster = build_cluster("Recreate")
    for pod in cluster.list_pods():  # As after an earlier increase. The template's requests are the proven ones.
        cluster.update_pod(pod, spec=replace(pod.spec, containers=(build_container("2/1Gi"),)))
    start_canary(cluster)
    cluster.run_until(lambda: len(list_lowered_pods(cluster)) == 3, 200)
    assert len(cluster.calls) == 3


def throttle_pod(cluster, pod):
    for _ in range(2):
        cluster.run(1).send_usage([pod], pod.spec.containers[0].limits.cpu_millicores)


def report_oom_kill(cluster, pod):
    cluster.recommender.on_record(build_record(OomKill(WEB, pod.name, "app", cluster.now_s), cluster.now_s))


FAILURES = {
    "restarted": lambda cluster, pod: cluster.update_pod(pod, container_statuses=(ContainerStatus("app", 1),)),
    "was OOM-killed": lambda cluster, pod: cluster.update_pod(
        pod, container_statuses=build_oom_statuses(cluster.now_s)
    ),
    "was OOM-killed;": report_oom_kill,
    "lost readiness": lambda cluster, pod: cluster.update_pod(pod, ready=False),
    "lost readiness;": lambda cluster, pod: cluster.update_pod(pod, ready_since_s=cluster.now_s + 1),
    "was throttled": throttle_pod,
}


@pytest.mark.parametrize(
    ("mode", "cause"),
    [*(("InPlace", cause) for cause in FAILURES), ("Recreate", "lost readiness"), ("Recreate", "restarted")],
)
def test_failed_canary_is_restored_and_sets_floor(mode, cause):
    cluster = build_cluster(mode, limits="2/2Gi")
    canary = start_canary(cluster)
    FAILURES[cause](cluster, canary)
    cluster.run_until(lambda: not list_lowered_pods(cluster))
    cluster.restart_recommender()
    cluster.run(CANARY_DURATION_S + 10)
    assert {pod.spec.containers for pod in cluster.list_pods()} == {(build_container("1/1Gi", "2/2Gi"),)}
    assert len(cluster.calls) == 2
    assert get_cpu_request(cluster.admit_replica(canary)) == TEMPLATE_CPU
    refusal = cluster.sizer.evaluate_resize(cluster.list_pods()[0], cluster.now_s)
    assert refusal.code == "canary-failed" and f"{canary.name} {cause}" in refusal.reason


def test_retry_after_a_week_stays_above_failed_size():
    cluster = build_cluster()
    canary = start_canary(cluster)
    FAILURES["restarted"](cluster, canary)
    cluster.run_until(lambda: not list_lowered_pods(cluster))
    cluster.now_s += RETRY_AFTER_S
    cluster.send_history().run_until(lambda: len(list_lowered_pods(cluster)) == 3, 200)
    assert min(cluster.list_cpu_requests()) >= 1.25 * get_cpu_request(canary)


def test_mode_off_clears_floor():
    cluster = build_cluster()
    FAILURES["restarted"](cluster, start_canary(cluster))
    cluster.run_until(lambda: not list_lowered_pods(cluster))
    for mode in ("Off", "InPlace"):
        cluster.put_object(build_labelled_namespace(mode))
        cluster.run(1)
    assert start_canary(cluster)


def test_trial_survives_restarts_and_never_passes_without_recommender():
    cluster = build_cluster()
    canary = start_canary(cluster)
    cluster.is_recommender_running = False
    cluster.restart()
    assert list_lowered_pods(cluster.run(2 * CANARY_DURATION_S)) == [canary]
    cluster.restart_recommender()
    cluster.is_recommender_running = True
    cluster.run_until(lambda: len(list_lowered_pods(cluster)) == 3, CANARY_DURATION_S - 5)


def test_restart_during_recommender_outage_fails_canary():
    cluster = build_cluster()
    canary = start_canary(cluster)
    cluster.is_recommender_running = False
    FAILURES["restarted"](cluster, canary)
    cluster.run(CANARY_DURATION_S).restart_recommender()
    cluster.is_recommender_running = True
    cluster.run_until(lambda: not list_lowered_pods(cluster))


def test_deleted_canary_is_succeeded_by_another():
    cluster = build_cluster()
    canary = start_canary(cluster)
    cluster.run(CANARY_DURATION_S - 10).delete_object(canary)
    successor = start_canary(cluster)
    assert list_lowered_pods(cluster.run(CANARY_DURATION_S - 5)) == [successor]


def test_node_failure_does_not_fail_canary():
    cluster = build_cluster()
    canary = start_canary(cluster)
    cluster.put_object(build_node(canary.node, ready=False))
    cluster.update_pod(canary, ready=False)
    cluster.run(5).put_object(build_node(canary.node))
    cluster.update_pod(canary, ready=True, ready_since_s=cluster.now_s)
    cluster.run_until(lambda: len(list_lowered_pods(cluster)) == 3)


def test_single_replica_is_its_own_canary():
    cluster = build_cluster(node_names="a1")
    FAILURES["restarted"](cluster, start_canary(cluster))
    cluster.run_until(lambda: cluster.list_cpu_requests() == [TEMPLATE_CPU])


@pytest.mark.parametrize(
    ("objects", "settings"), [([build_vpa(update_mode="InPlace")], {}), ([], {"canary_duration_s": 0})]
)
def test_vpa_object_and_zero_duration_need_no_canary(objects, settings):
    assert len(list_lowered_pods(build_cluster("InPlace", "a1 b1 c1", *objects, **settings).run(5))) == 3


def test_admission_lowers_one_pod_of_a_burst():
    cluster = build_cluster("Initial").run(1)
    admission = Admission(cluster.context)
    for record in cluster.records:
        admission.on_record(record)
    admission.compute_decisions(cluster.now_s)
    pods = [admit_object(admission, build_raw_pod(cpu="1", memory="1Gi")) for _ in range(3)]
    assert [CANARY in get_annotations(pod) for pod in pods] == [True, False, False]
    assert [pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "1" for pod in pods] == [False, True, True]
    assert admit_object(admission, pods[0]) == pods[0]  # A reinvocation of the webhook.


def test_replacement_that_never_becomes_ready_fails():
    cluster = build_cluster("Initial").run(1)
    canary = replace(cluster.admit_replica(cluster.list_pods()[0]), name="new", uid="new", node="a2")
    cluster.put_object(canary)
    cluster.run_minutes(12)
    assert "was not Ready after" in cluster.sizer._store.get_baseline(WEB).canaries[0].floors[0].cause
