"""Known failure modes of other autoscalers, simulated from the usage samples to the size of the pod."""

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.recommender_fixture import START_S
from tests.support.sizing_fixture import (
    PRESERVE_RATIO_POLICIES,
    build_container,
    build_hpa,
    parametrize_update_mode,
    parse_resources,
)
from tests.support.sizing_simulation import MINUTES_PER_HOUR, SizingSimulation
from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.objects import Owner, Workload, WorkloadId
from trimtab.api.policy import LimitRange, LimitRangeItem, ResourceQuota
from trimtab.api.records import UsageBatch
from trimtab.units import DAY_S, GIB, MIB

HALF_HOURLY = {"interval_s": 1800}


def list_amounts(simulation, field, resource):
    """Return the amount of `resource` in `field` ("requests" or "limits") of the first container of each pod."""
    return [getattr(pod.spec.containers[0], field).get_amount(resource) for pod in simulation.pods]


def backdate_pods(simulation):
    simulation.put_objects(*(replace(pod, started_s=START_S - 7 * DAY_S) for pod in simulation.pods))
    return simulation


@parametrize_update_mode
def test_small_usage_oscillation_causes_no_resize(mode):
    simulation = SizingSimulation(build_container("1/1Gi"), update_mode=mode)

    def get_oscillating_usage(_):
        return 100 + 8 * (simulation.now_s // 3600 % 2), 300

    initial_resize_count = len(
        simulation.run_minutes(50 * MINUTES_PER_HOUR, get_oscillating_usage, **HALF_HOURLY).resizes
    )
    assert max(list_amounts(simulation, "requests", "cpu")) < 150
    simulation.run_minutes(24 * MINUTES_PER_HOUR, get_oscillating_usage, **HALF_HOURLY)
    assert len(simulation.resizes) == initial_resize_count


def test_initial_safety_margin_causes_no_eviction():
    simulation = backdate_pods(SizingSimulation(build_container("450m/512Mi")))
    assert simulation.run_minutes(50 * MINUTES_PER_HOUR, (400, 430), **HALF_HOURLY).resizes == []


def test_only_sustained_cpu_shortfall_causes_eviction():
    simulation = SizingSimulation(build_container("150m/512Mi")).run_minutes(1, (2000, 430), interval_s=15)
    assert simulation.run_minutes(30, (100, 430), interval_s=60).resizes == []
    assert (
        SizingSimulation(build_container("150m/512Mi")).run_minutes(10, (2000, 430), interval_s=60).eviction_count == 3
    )


def test_small_pod_is_not_evicted_for_algorithm_minimum():
    simulation = SizingSimulation(build_container("20m/64Mi"))
    simulation.run_minutes(30 * MINUTES_PER_HOUR, (15, 12), **HALF_HOURLY)
    assert simulation.resizes == []


@parametrize_update_mode
@pytest.mark.parametrize(("requests", "minutes"), [("50m/64Mi", 5), ("3/12Gi", 25 * MINUTES_PER_HOUR)])
def test_large_deviation_takes_one_resize_per_pod(mode, requests, minutes):
    simulation = SizingSimulation(build_container(requests), update_mode=mode).run_minutes(minutes, (300, 500))
    assert len(simulation.resizes) == 3
    assert all(300 <= cpu <= 450 for cpu in list_amounts(simulation, "requests", "cpu"))
    assert all(500 * MIB <= memory <= 750 * MIB for memory in list_amounts(simulation, "requests", "memory"))


@parametrize_update_mode
def test_startup_oom_kill_doubles_limit_once(mode):
    simulation = SizingSimulation(build_container("100m/100Mi", "-/100Mi"), update_mode=mode)
    victim, killed_s = simulation.pods[0], simulation.now_s
    simulation.now_s += 600
    simulation.report_container_status(victim, oom_killed_s=killed_s).reconcile_pods()
    limits = sorted(list_amounts(simulation, "limits", "memory"))
    assert simulation.eviction_count <= 1 and 200 * MIB <= limits[2] < 300 * MIB
    simulation.send_oom_kill(100 * MIB, victim.name, killed_s)
    assert sorted(list_amounts(simulation.reconcile_pods(), "limits", "memory")) == limits
    assert simulation.admit_new_pod().spec.containers[0].limits.memory_bytes == limits[2]


def test_single_oom_kill_replaces_only_killed_pod():
    simulation = SizingSimulation(build_container("120m/512Mi", "-/512Mi"), node_names="a1 b1 c1 a2 " * 5)
    simulation.run_minutes(3 * MINUTES_PER_HOUR, (100, 420), **HALF_HOURLY)
    simulation.report_container_status(simulation.pods[0], oom_killed_s=simulation.now_s).reconcile_pods()
    assert simulation.eviction_count == 1 and max(list_amounts(simulation, "requests", "memory")) > 612 * MIB


def test_node_pressure_eviction_bumps_memory_from_usage():
    simulation = SizingSimulation(build_container("200m/256Mi", "-/8Gi")).run_minutes(10, (150, 200))
    simulation.report_container_status(
        simulation.pods[0], evicted_s=simulation.now_s, eviction_usage_bytes=300 * MIB
    ).reconcile_pods()
    assert 400 * MIB <= simulation.admit_new_pod().spec.containers[0].requests.memory_bytes < 512 * MIB


@parametrize_update_mode
def test_limits_stay_above_past_peaks_while_requests_decrease(mode):
    simulation = SizingSimulation(build_container("2/2Gi", "3/2Gi"), update_mode=mode).run_minutes(
        MINUTES_PER_HOUR, (100, 300)
    )
    simulation.run_minutes(1, (1500, 1100), interval_s=60).run_minutes(
        6 * 24 * MINUTES_PER_HOUR, (100, 300), interval_s=3600
    )
    assert (
        max(list_amounts(simulation, "requests", "cpu")) < 500
        and max(list_amounts(simulation, "requests", "memory")) < 1536 * MIB
    )
    assert (
        min(list_amounts(simulation, "limits", "cpu")) >= 1500
        and min(list_amounts(simulation, "limits", "memory")) > 1100 * MIB
    )


@parametrize_update_mode
def test_ten_minute_history_allows_only_increase(mode):
    simulation = backdate_pods(SizingSimulation(build_container("2/128Mi"), update_mode=mode)).run_minutes(
        10, (100, 600), interval_s=60
    )
    assert "too little data" in simulation.get_container_recommendation().reason
    assert (
        list_amounts(simulation, "requests", "cpu") == [2000] * 3
        and min(list_amounts(simulation, "requests", "memory")) >= 600 * MIB
    )


def test_cron_job_request_covers_daily_peak():
    workload_id = WorkloadId("shop", "CronJob", "report")
    template = api_builders.build_pod_spec(memory_bytes=256 * MIB)
    cron_job = Workload(workload_kind="CronJob", name="report", namespace="shop", uid="report", template=template)
    simulation = SizingSimulation(build_container("1/1Gi"), target=workload_id, extra_objects=[cron_job])
    for day in range(1, 6):
        for memory_mib in (100, 800, 100):
            simulation.now_s += 60
            simulation.send_record(
                UsageBatch(
                    "shop", ["CronJob/report"], [f"run-{day}"], ["app"], [simulation.now_s], [50], [memory_mib * MIB]
                )
            )
        simulation.now_s += DAY_S - 180
        simulation.run_cycle()
        pod = api_builders.build_replica(
            "", "", app="report", template=template, owner=Owner("Job", f"report-{day}", f"job-{day}")
        )
        assert simulation.sizer.mutate_pod(pod).spec.containers[0].requests.memory_bytes >= 800 * MIB


@parametrize_update_mode
def test_standby_is_sized_for_leader_usage(mode):
    simulation = SizingSimulation(build_container("100m/4Gi", "-/4Gi"), update_mode=mode)
    simulation.run_minutes(50 * MINUTES_PER_HOUR, lambda pod: (80, 2048 if pod.node == "a1" else 200), interval_s=3600)
    assert all(2 * GIB <= memory < 3 * GIB for memory in list_amounts(simulation, "requests", "memory"))
    assert all(resize.sizes[0].requests.memory_bytes >= 2 * GIB for _, _, resize in simulation.resizes)


def test_external_target_does_not_lower_limit_below_usage():
    simulation = SizingSimulation(
        build_container("100m/1Gi", "-/1Gi"), recommender="external", container_policies=PRESERVE_RATIO_POLICIES
    )
    simulation.run_minutes(10, (80, 600))
    simulation.put_objects(
        replace(simulation.vpa, recommendations=(ContainerRecommendation("app", parse_resources("100m/400Mi")),))
    )
    assert list_amounts(simulation.reconcile_pods(), "requests", "memory") == [400 * MIB] * 3
    assert min(list_amounts(simulation, "limits", "memory")) >= 630 * MIB


def test_oversized_pod_is_not_evicted_and_status_reports_node_size():
    small_nodes = [api_builders.build_node(name, memory_bytes=7 * GIB) for name in ("a1", "b1", "c1")]
    simulation = SizingSimulation(
        build_container("100m/1Gi"), build_container("100m/1Gi", name="mesh"), nodes=small_nodes
    )
    simulation.run_minutes(10, (80, 4096))
    assert simulation.resizes == [] and simulation.diagnose_vpa().code == "node-size"
    assert (
        6 * GIB
        < sum(container.requests.memory_bytes for container in simulation.admit_new_pod().spec.containers)
        <= 7 * GIB
    )


def test_native_sidecar_is_sized_and_counted_in_node_fit():
    containers = build_container("100m/128Mi", name="mesh", role="sidecar"), build_container("100m/128Mi")
    assert min(list_amounts(SizingSimulation(*containers).run_minutes(5, (80, 4096)), "requests", "memory")) >= 4 * GIB
    simulation = SizingSimulation(*containers).run_minutes(5, (80, 7168))
    assert simulation.resizes == [] and simulation.diagnose_vpa().code == "node-size"


@parametrize_update_mode
def test_insufficient_quota_blocks_resize(mode):
    quota = ResourceQuota(name="team", namespace="shop", hard={"memory": 4 * GIB}, used={"memory": 3 * GIB})
    simulation = SizingSimulation(build_container("100m/1Gi"), update_mode=mode, extra_objects=[quota])
    simulation.run_minutes(10, (80, 2400))
    assert simulation.resizes == [] and simulation.diagnose_vpa().code == "quota"


@parametrize_update_mode
def test_total_limit_stays_within_limit_range(mode):
    limit_range = LimitRange(
        name="cap", namespace="shop", pod_limits=(LimitRangeItem(maximum=parse_resources("-/4Gi")),)
    )
    containers = (build_container("100m/256Mi", "-/1Gi", name) for name in ("app", "mesh"))
    simulation = SizingSimulation(
        *containers, update_mode=mode, extra_objects=[limit_range], container_policies=PRESERVE_RATIO_POLICIES
    )
    simulation.run_minutes(MINUTES_PER_HOUR, (80, 900))
    assert len(simulation.resizes) == 3
    assert all(
        3 * GIB < sum(container.limits.memory_bytes for container in pod.spec.containers) <= 4 * GIB
        for pod in simulation.pods
    )


@parametrize_update_mode
def test_cpu_hpa_restricts_sizing_to_memory(mode):
    hpa = build_hpa("cpu")
    simulation = SizingSimulation(build_container("100m/128Mi"), update_mode=mode, extra_objects=[hpa])
    simulation.run_minutes(MINUTES_PER_HOUR, (900, 600))
    assert (
        list_amounts(simulation, "requests", "cpu") == [100] * 3
        and min(list_amounts(simulation, "requests", "memory")) >= 600 * MIB
    )
    assert len(simulation.resizes) == 3 and simulation.diagnose_vpa().code == "hpa"


def test_new_pod_size_survives_owner_loss_and_restart():
    simulation = SizingSimulation(build_container("100m/128Mi")).run_minutes(3 * MINUTES_PER_HOUR, (500, 600))
    expected_pod, resize_count = simulation.admit_new_pod(), len(simulation.resizes)
    owners = [
        simulation.view.get_workload(api_builders.WEB),
        simulation.view.get_namespace("shop").get_owner(simulation.pods[0]),
    ]
    simulation.delete_objects(*owners)
    simulation.now_s += 60
    simulation.reconcile_pods().put_objects(*owners)
    assert simulation.reconcile_pods().admit_new_pod() == expected_pod
    simulation.restart()
    assert simulation.reconcile_pods().admit_new_pod() == expected_pod and len(simulation.resizes) == resize_count
