"""Verification of evictions with a slow startup, a wrong size, or a lost API call."""

import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import build_deployment, build_pod_spec
from tests.support.disruption_scenarios import build_spread_deployment
from tests.support.fake_cluster import FakeCluster
from trimtab.api.annotations import EXEMPT
from trimtab.api.objects import ContainerStatus
from trimtab.kube.conversion import convert_dict

APPS = ("web", "api", "db")


def build_three_workload_cluster(**fields):
    cluster = FakeCluster(*(item for app in APPS for item in build_deployment("a1 b1", app=app, **fields)))
    for app in APPS:
        cluster.send_recommendation("200m/256Mi", app)
    return cluster


@pytest.mark.parametrize("estimate_source", ["siblings", "deadline", "probe"])
def test_expected_slow_startup_is_verified_and_blocks_only_next_pod(estimate_source):
    fields = {
        "deadline": {"progress_deadline_s": 1800},
        "probe": {"template": build_pod_spec(startup_probe_timeout_s=1800)},
    }
    cluster = build_three_workload_cluster(**fields.get(estimate_source, {}))
    for pod in cluster.list_pods() if estimate_source == "siblings" else ():
        cluster.put_object(replace(pod, started_s=-1000.0, ready_since_s=0.0))
    cluster.ready_after_s = 1500
    assert len(cluster.run(20).run_minutes(24).get_evicted_pod_names()) == 3
    assert len(cluster.run_minutes(30).get_actions("verified")) == 6
    assert (cluster.list_action_codes("missed"), cluster.list_refusal_codes()) == ([], {"pacing", "no-policy"})


def test_unexpected_slow_startups_open_breaker_until_ready():
    cluster = build_three_workload_cluster()
    cluster.ready_after_s = 800
    assert "breaker" in cluster.run(20).run_minutes(13).list_refusal_codes()
    assert (len(cluster.run_minutes(1).get_evicted_pod_names()), cluster.list_action_codes("missed")) == (6, [])


@pytest.mark.parametrize(
    ("status", "timeout_minutes"),
    [({"waiting_reason": "ImagePullBackOff"}, 10), ({"restart_count": 3}, 10), ({"restart_count": 1}, 70)],
)
def test_unready_replacement_times_out_sooner_if_failing(status, timeout_minutes):
    cluster = FakeCluster(*build_deployment("a1 b1")).send_recommendation("200m/256Mi")
    cluster.ready_after_s = 10**6
    cluster.run(20).put_object(replace(cluster.list_pods()[-1], container_statuses=(ContainerStatus("app", **status),)))
    assert cluster.run_minutes(timeout_minutes - 1).list_action_codes("missed") == []
    assert cluster.run_minutes(1).list_action_codes("missed") == ["not-ready"]
    assert len(cluster.get_evicted_pod_names()) == 1


def test_progress_deadline_and_startup_probes_are_converted():
    probe = {"startupProbe": {"initialDelaySeconds": 60, "periodSeconds": 30, "failureThreshold": 40}}
    containers = [objects.build_container(**probe), objects.build_container("quick", startupProbe={})]
    manifest = objects.build_deployment(
        "web", "shop", containers=containers, initContainers=[objects.build_sidecar("mesh") | probe]
    )
    manifest["spec"]["progressDeadlineSeconds"] = 3600
    workload = convert_dict(manifest)
    assert (workload.progress_deadline_s, workload.template.startup_probe_timeout_s) == (3600, 2520)


def test_replacement_with_template_size_costs_one_eviction():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi").run(60)
    cluster.is_admission_reachable = False
    assert len(cluster.send_recommendation("400m/512Mi").run(120).get_evicted_pod_names()) == 3 + 1
    assert cluster.list_action_codes("missed") == ["wrong-size"]


def test_node_rejecting_replacements_costs_one_eviction():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    for _ in range(120):
        for pod in cluster.run(1).list_pods():
            if pod.is_active and pod.node[0] == "c" and pod.created_s < cluster.now_s:
                cluster.put_object(replace(pod, phase="Failed"))
                recreated_name = f"{pod.name}-again"
                cluster.put_object(
                    replace(pod, name=recreated_name, uid=recreated_name, node="a1", phase="Running", ready=True)
                )
    assert (len(cluster.get_evicted_pod_names()), cluster.list_action_codes("missed")) == (1, ["failed"])


def crash_after_eviction(cluster):
    """Crash the evictor and the webhook right after the next eviction, and return the resulting back-off."""
    eviction_count = len(cluster.get_evicted_pod_names())
    cluster.scripted_responses, cluster.is_admission_reachable = ["crash-after"], False
    cluster.run_until(lambda: len(cluster.get_evicted_pod_names()) > eviction_count)
    cluster.run(1).is_admission_reachable = True
    return cluster.run(2).get_actions("missed")[-1].paused_until_s - cluster.now_s


def test_admission_outage_shortens_only_first_backoff():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    assert 55 < crash_after_eviction(cluster) <= 60
    assert 3595 < crash_after_eviction(cluster) <= 3600
    cluster.run_minutes(62)
    assert len(set(cluster.get_evicted_pod_names())) == len(cluster.get_evicted_pod_names()) == 3 + 2


@pytest.mark.parametrize(("stuck_apps", "eviction_count"), [(("api",), 1 + 4), (APPS, 2)])
def test_stuck_canary_blocks_other_workloads_until_second_canary(stuck_apps, eviction_count):
    cluster = build_three_workload_cluster()
    cluster.is_stuck_terminating = lambda pod: pod.labels["app"] in stuck_apps
    assert len(cluster.run_minutes(1).get_evicted_pod_names()) == 1
    assert len(cluster.run_minutes(6).get_evicted_pod_names()) == eviction_count


def lose_next_call(cluster):
    """Crash the evictor between its intent and its API call, and return the pod of that call."""
    cluster.scripted_responses = ["crash-before"]
    (intent,) = cluster.run_until(lambda: cluster.get_actions("intent"))
    return cluster.view.get_namespace("shop").pods[intent.pod]


def test_pod_with_unconfirmed_call_counts_as_unavailable_for_ten_minutes():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    cluster.put_object(replace(lose_next_call(cluster), annotations={EXEMPT: "true"}))
    cluster.run_minutes(5).restart()
    assert cluster.run_minutes(5).calls == []
    assert len(cluster.run_minutes(4).get_evicted_pod_names()) == 2


@pytest.mark.parametrize("purpose", ["resize", "move"])
def test_pod_with_unconfirmed_call_is_evicted_first(purpose):
    cluster = FakeCluster(*build_spread_deployment(), rebalance=purpose == "move")
    if purpose == "resize":
        cluster.send_recommendation("200m/256Mi")
    first_pod = cluster.list_pods()[0]
    cluster.put_object(replace(first_pod, annotations={EXEMPT: "true"}))
    unconfirmed_pod = lose_next_call(cluster)
    cluster.put_object(first_pod)
    assert cluster.run(60).get_evicted_pod_names()[:1] == [unconfirmed_pod.name]
    assert len(cluster.run(60).get_evicted_pod_names()) == (6 if purpose == "resize" else 2)


def test_shutdown_verifies_open_eviction_and_starts_no_other():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    cluster.run_until(cluster.get_evicted_pod_names)
    cluster.evictor.begin_shutdown()
    assert (len(cluster.run(60).get_evicted_pod_names()), len(cluster.get_actions("verified"))) == (1, 1)
