"""Throttling, limits and owners in reports and backfill from a real Prometheus."""

import json

import pytest
import yaml
from msgspec.structs import replace

from tests.harness.prometheus import PrometheusServer
from tests.support import api_builders
from tests.support.cli_runner import run_cli_in_process
from tests.support.hpa_simulation import build_cpu_hpa
from tests.support.prometheus_history import NOW_S, OOM_KILL_S, START_S, OpenMetricsBuilder
from tests.support.recommender_fixture import RecommenderFixture, build_vpa
from trimtab.api.annotations import HPA_AWARE
from trimtab.prometheus.source import PrometheusSource
from trimtab.units import DAY_S, GIB, MIB, parse_amount, parse_millicores
from trimtab_recommender import backfill


def add_workload(history, name, cores, memory_bytes, requests, limits):
    pod = f"{name}-1-a"
    history.add_container(pod, cores, memory_bytes)
    history.add_owner("pod", pod, "ReplicaSet", f"{name}-1")
    history.add_owner("replicaset", f"{name}-1", "Deployment", name)
    for field, amounts in (("requests", requests), ("limits", limits)):
        for resource, amount in amounts.items():
            history.add_resource(field, pod, resource, amount)
    return {"pod": pod, "container": "app"}


def build_history():
    history = OpenMetricsBuilder()
    for name, throttled_s in (("bursty", DAY_S), ("starting", 240)):
        labels = add_workload(history, name, 0.2, GIB, {"cpu": 1}, {"cpu": 1})
        history.add_series("container_cpu_cfs_periods_total", lambda time_s: (time_s - START_S) * 10, labels)
        history.add_series(
            "container_cpu_cfs_throttled_periods_total",
            lambda time_s, throttled_s=throttled_s: min(time_s - START_S, throttled_s) * 6,
            labels,
        )
    add_workload(history, "web", 0.5, GIB, {"cpu": 0.25}, {"cpu": 0.5})
    add_workload(history, "guaranteed", 2.3, 3 * GIB, *[{"cpu": 4, "memory": 8 * GIB}] * 2)
    labels = add_workload(history, "scaled", 0.3, 700 * MIB, {"cpu": 0.5, "memory": GIB}, {"memory": GIB})
    history.add_series("kube_pod_container_status_restarts_total", lambda time_s: int(time_s >= OOM_KILL_S), labels)
    history.add_series(
        "kube_pod_container_status_last_terminated_reason", 1, labels | {"reason": "OOMKilled"}, (OOM_KILL_S, NOW_S)
    )
    hpa_labels = {"horizontalpodautoscaler": "scaled"}
    target = {"scaletargetref_kind": "Deployment", "scaletargetref_name": "scaled"}
    history.add_series("kube_horizontalpodautoscaler_info", 1, hpa_labels | target)
    metric = {"metric_name": "memory", "metric_target_type": "utilization"}
    history.add_series("kube_horizontalpodautoscaler_spec_target_metric", 70, hpa_labels | metric)
    add_workload(history, "idle", 0.2, 300 * MIB, {"cpu": 2, "memory": GIB}, {})
    hpa_labels = {"horizontalpodautoscaler": "keda-hpa-idle"}
    history.add_series("kube_horizontalpodautoscaler_info", 1, hpa_labels | target | {"scaletargetref_name": "idle"})
    history.add_series(
        "kube_horizontalpodautoscaler_spec_target_metric", 50, hpa_labels | metric | {"metric_name": "cpu"}
    )
    history.add_series("kube_horizontalpodautoscaler_spec_min_replicas", 1, hpa_labels)
    history.add_series("kube_horizontalpodautoscaler_spec_max_replicas", 8, hpa_labels)
    history.add_container("unowned-x7k2p", 0.25, GIB)
    return "".join(line for lines in history.lines.values() for line in lines)


@pytest.fixture(scope="module")
def server():
    with PrometheusServer(build_history()) as prometheus_server:
        yield prometheus_server


def run_recommend(server, *flags):
    return run_cli_in_process("recommend", "--prometheus", server.url, "--prometheus-history", "2d", *flags)


def get_patched_resources(server, *flags):
    return {
        document["metadata"]["name"]: document["spec"]["template"]["spec"]["containers"][0]["resources"]
        for document in yaml.safe_load_all(run_recommend(server, "-o", "patch", *flags).stdout)
    }


@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
def test_sustained_throttling_keeps_cpu_request(server, algorithm):
    report = json.loads(run_recommend(server, "--algorithm", algorithm, "-o", "json").stdout)
    assert report["recommendations"]["shop/bursty"]["app"]["target"]["cpu_millicores"] == 1000
    assert "throttling" in report["details"]["shop/bursty"]["app"]["reason"]
    assert report["recommendations"]["shop/starting"]["app"]["target"]["cpu_millicores"] < 300


def test_patch_preserves_guaranteed_qos(server):
    expected = {"cpu": "4", "memory": "8Gi"}
    assert get_patched_resources(server)["guaranteed"] == {"requests": expected, "limits": expected}


@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
def test_oom_kill_under_hpa_raises_only_memory_limit(server, algorithm):
    resources = get_patched_resources(server, "--algorithm", algorithm)["scaled"]
    assert "memory" not in resources["requests"]
    assert 1.2 * GIB <= parse_amount(resources["limits"]["memory"]) < 2 * GIB


def test_patch_omits_guessed_workload(server):
    result = run_recommend(server, "-o", "patch")
    assert "unowned" not in result.stdout
    assert "shop/DaemonSet/unowned: its kind and name are guessed" in result.stderr


async def test_backfill_detects_cpu_throttling(server):
    prometheus = backfill.SharedPrometheusSource(PrometheusSource(server.url, history_s=2 * DAY_S))
    recommender = RecommenderFixture(*api_builders.build_deployment("a1"), algorithm="adaptive", prometheus=prometheus)
    recommender.now_s = NOW_S
    recommender.run_cycle()
    await recommender.service.serve(None)
    assert recommender.get_container_recommendation().throttled_millicores == (500, 500)


def test_hpa_from_kube_state_metrics_gets_plan_and_keda_advice(server):
    details = json.loads(run_recommend(server, "-o", "json").stdout)["details"]["shop/idle"]["app"]["hpa"]
    assert (details["min_replicas"], details["max_replicas"], details["cpu_target_percent"]) == (1, 8, 50)
    assert details["capacity_at_max_replicas_millicores"]["current"] == 16_000
    assert 460 <= parse_millicores(get_patched_resources(server)["idle"]["requests"]["cpu"]) <= 500
    patches = run_recommend(server, "-o", "patch").stdout
    assert "Change its ScaledObject" in patches and "kind: HorizontalPodAutoscaler" not in patches


async def test_backfill_supplies_demand_under_hpa(server):
    prometheus = backfill.SharedPrometheusSource(PrometheusSource(server.url, history_s=2 * DAY_S))
    workload = api_builders.WEB._replace(name="idle")
    objects = api_builders.build_deployment("a1", app="idle", template=api_builders.build_pod_spec(2000))
    hpa = replace(build_cpu_hpa(min_replicas=1), target=workload)
    vpa = build_vpa(target=workload, update_mode="Off", annotations={HPA_AWARE: "true"})
    recommender = RecommenderFixture(*objects, hpa, vpa, prometheus=prometheus)
    recommender.now_s = NOW_S
    recommender.run_cycle()
    await recommender.service.serve(None)
    assert 329 <= recommender.get_container_recommendation(workload).target.cpu_millicores <= 360
