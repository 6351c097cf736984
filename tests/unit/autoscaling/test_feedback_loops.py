"""Workloads whose usage depends on their size or their age, which can cause an autoscaler to evict repeatedly."""

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.recommender_fixture import START_S
from tests.support.sizing_fixture import (
    NOW_S,
    PRESERVE_RATIO_POLICIES,
    SizingFixture,
    build_container,
    build_container_recommendation,
    get_container_sizes,
    parametrize_update_mode,
    parse_resources,
)
from tests.support.sizing_simulation import MINUTES_PER_HOUR, SizingSimulation
from trimtab.api.annotations import ORIGINAL_SIZES
from trimtab.api.autoscaling import ContainerResourcePolicy
from trimtab.api.objects import PodSpec
from trimtab.units import DAY_S, GIB, HOUR_S, MIB

GUARANTEED, BURSTABLE = build_container("100m/512Mi", "100m/512Mi"), build_container("50m/512Mi", "100m/-")
parametrize_qos_class = pytest.mark.parametrize("container", [GUARANTEED, BURSTABLE], ids=["guaranteed", "burstable"])


def build_two_replica_simulation(container, **fields):
    return SizingSimulation(container, node_names="a1 b1", **fields)


def get_app_container(pod):
    return pod.spec.containers[0]


def get_cpu_limits(simulation):
    return {get_app_container(pod).limits.cpu_millicores for pod in simulation.pods}


def get_pod_age_s(simulation, pod):
    return simulation.now_s - pod.started_s


@parametrize_update_mode
@parametrize_qos_class
def test_throttled_pod_recovers_within_three_evictions(mode, container):
    simulation = build_two_replica_simulation(container, update_mode=mode).run_minutes(
        2 * MINUTES_PER_HOUR, (1000, 430)
    )
    assert min(get_cpu_limits(simulation)) > 1000
    simulation.run_minutes(3 * 24 * MINUTES_PER_HOUR, (1000, 430), interval_s=3600)
    assert all(1000 < get_app_container(pod).requests.cpu_millicores < 1300 for pod in simulation.pods)
    # A Burstable pod's fourth eviction removes the first day's safety margin, as it would without throttling.
    assert simulation.eviction_count <= (0 if mode != "Recreate" else 3 if container is GUARANTEED else 4) * 2


def test_tenfold_load_recovers_in_three_evictions_across_restarts():
    simulation = build_two_replica_simulation(GUARANTEED).run_minutes(50 * MINUTES_PER_HOUR, (80, 430), interval_s=3600)
    initial_eviction_count = simulation.eviction_count
    for _ in range(5):
        simulation.run_minutes(MINUTES_PER_HOUR, (1000, 430)).restart()
    assert min(get_cpu_limits(simulation)) > 1000
    simulation.run_minutes(2 * 24 * MINUTES_PER_HOUR, (1000, 430), interval_s=3600)
    assert max(get_cpu_limits(simulation)) < 1300 and simulation.eviction_count - initial_eviction_count == 3 * 2


@parametrize_update_mode
@parametrize_qos_class
def test_busy_loop_stops_at_growth_ceiling(mode, container):
    nodes = [api_builders.build_node(name, cpu_millicores=64_000) for name in ("a1", "b1")]
    simulation = build_two_replica_simulation(container, update_mode=mode, nodes=nodes)
    simulation.run_minutes(5 * MINUTES_PER_HOUR, (10**6, 430))
    # In place, the first recommendation raises the limit before throttling is detected.
    assert (
        max(get_cpu_limits(simulation)) <= (1600 if mode == "Recreate" else 16 * 143)
        and simulation.eviction_count <= 3 * 2
    )
    assert simulation.diagnose_vpa().code == "insatiable"


@pytest.mark.parametrize("interval_s", [15, 60])
def test_in_place_ceiling_is_independent_of_sample_interval_and_lag(interval_s):
    def get_usage(pod):
        limits.setdefault(pod.name, []).append(get_app_container(pod).limits.cpu_millicores)
        return limits[pod.name][-2:][0], 430

    limits, nodes = {}, [api_builders.build_node(name, cpu_millicores=256_000) for name in ("a1", "b1")]
    simulation = build_two_replica_simulation(BURSTABLE, update_mode="InPlace", nodes=nodes)
    simulation.run_minutes(MINUTES_PER_HOUR, get_usage, interval_s=interval_s)
    assert get_cpu_limits(simulation) == {16 * 143}


def test_recreated_pod_with_same_name_uses_new_limit():
    simulation = build_two_replica_simulation(GUARANTEED)
    simulation.reuses_names = True
    assert min(get_cpu_limits(simulation.run_minutes(2 * MINUTES_PER_HOUR, (1000, 430)))) > 1000


def test_higher_template_limit_raises_ceiling():
    nodes = [api_builders.build_node(name, cpu_millicores=64_000) for name in ("a1", "b1")]
    simulation = build_two_replica_simulation(GUARANTEED, nodes=nodes).run_minutes(2 * MINUTES_PER_HOUR, (9000, 430))
    replica_set = simulation.view.get_namespace("shop").get_owner(simulation.pods[0])
    simulation.put_objects(replace(replica_set, template=PodSpec((build_container("16/512Mi", "16/512Mi"),))))
    simulation.resizes.clear()
    assert (
        min(get_cpu_limits(simulation.run_minutes(3 * MINUTES_PER_HOUR, (9000, 430)))) > 9000
        and simulation.eviction_count <= 2 * 2
    )


def test_throttling_does_not_lower_limit_below_peak():
    fixture = SizingFixture(BURSTABLE)
    fixture.send_recommendation(
        build_container_recommendation("2/512Mi", peak="3/400Mi", throttled_millicores=(100, 100))
    )
    assert get_container_sizes(fixture.admit_new_pod())["app"][1].cpu_millicores == pytest.approx(3000, rel=0.02)


def test_restarts_do_not_raise_ceiling():
    simulation = build_two_replica_simulation(GUARANTEED).run_minutes(2 * MINUTES_PER_HOUR, (10**6, 430))
    for _ in range(10):
        simulation.run_minutes(5, (10**6, 430)).recreate_pod(simulation.pods[0])
    assert get_cpu_limits(simulation) == {1600}


@parametrize_update_mode
def test_throttled_pod_is_lowered_to_max_allowed(mode):
    two_core_policies, one_core_policies = (
        (ContainerResourcePolicy(max_allowed=parse_resources(maximum), preserves_limit_ratio=True),)
        for maximum in ("2/-", "1/-")
    )
    simulation = build_two_replica_simulation(
        build_container("2/512Mi", "2/512Mi"), update_mode=mode, container_policies=two_core_policies
    )
    simulation.run_minutes(2 * MINUTES_PER_HOUR, (9000, 430))
    simulation.put_objects(replace(simulation.vpa, container_policies=one_core_policies))
    assert get_cpu_limits(simulation.run_minutes(10, (9000, 430))) == {1000}


def test_probe_step_shrinks_to_fit_node():
    simulation = build_two_replica_simulation(build_container("2/512Mi", "2/512Mi")).run_minutes(
        MINUTES_PER_HOUR, (2500, 430)
    )
    assert simulation.eviction_count == 2 and 2500 < min(get_cpu_limits(simulation)) <= 4000


@pytest.mark.parametrize(
    ("policy", "limit"),
    [
        ({"max_allowed": parse_resources("150m/-")}, 150),
        ({"max_allowed": parse_resources("150m/-"), "preserves_limit_ratio": True}, 300),
        ({"requests_only": True}, 100),
    ],
    ids=str,
)
def test_container_policy_bounds_throttled_limit(policy, limit):
    simulation = build_two_replica_simulation(BURSTABLE, container_policies=(ContainerResourcePolicy(**policy),))
    simulation.run_minutes(3 * MINUTES_PER_HOUR, (1000, 430))
    assert max(get_cpu_limits(simulation)) == pytest.approx(limit, rel=0.01) and simulation.eviction_count <= 2 * 2


def test_startup_bursts_are_not_throttling():
    simulation = build_two_replica_simulation(build_container("1/512Mi", "1/512Mi"))
    for _ in range(4):
        simulation.run_minutes(
            50, lambda pod: (5000 if get_pod_age_s(simulation, pod) <= 240 else 900, 430), interval_s=120
        )
        for pod in simulation.pods:
            simulation.recreate_pod(pod)
    assert simulation.resizes == [] and simulation.get_container_recommendation().throttled_millicores is None


def test_limit_fitted_to_recurring_burst_is_not_throttling():
    simulation = build_two_replica_simulation(
        build_container("2100m/512Mi", "2100m/512Mi"),
        update_mode="InPlaceOrRecreate",
        container_policies=PRESERVE_RATIO_POLICIES,
    )
    simulation.run_minutes(30, (1000, 430))
    simulation.run_minutes(30 * MINUTES_PER_HOUR, (100, 430), interval_s=3600)
    assert max(get_cpu_limits(simulation)) < 1100
    assert simulation.run_minutes(30, (1000, 430)).get_container_recommendation().throttled_millicores is None


@pytest.mark.parametrize("reuses_names", [False, True])
def test_startup_bursts_do_not_repeat_rolling_eviction(reuses_names):
    simulation = SizingSimulation(build_container("100m/128Mi"), node_names="a1 b1 c1 " * 3).run_minutes(70, (80, 100))
    simulation.min_resize_interval_s, simulation.reuses_names = 300, reuses_names
    simulation.run_minutes(
        100, lambda pod: (3000 if get_pod_age_s(simulation, pod) <= 240 else 80, 400), interval_s=100
    )
    assert simulation.eviction_count == 9


def test_startup_burst_at_hour_boundary_causes_no_eviction():
    simulation = build_two_replica_simulation(build_container("150m/600Mi"))
    simulation.now_s += HOUR_S - 180
    assert (
        simulation.run_minutes(2, (2000, 430), interval_s=30).run_minutes(70, (100, 430), interval_s=60).resizes == []
    )


def test_startup_memory_peak_is_retained_while_pods_run():
    def get_usage(pod):
        return 100, 1500 if get_pod_age_s(simulation, pod) <= 6 * HOUR_S else 500

    simulation = build_two_replica_simulation(build_container("120m/1700Mi"))
    simulation.run_minutes(2 * MINUTES_PER_HOUR, (100, 500), interval_s=1800)
    for pod in simulation.pods:
        simulation.recreate_pod(pod)
    simulation.run_minutes(5, get_usage).run_minutes(30 * 24 * MINUTES_PER_HOUR, get_usage, interval_s=6 * HOUR_S)
    assert all(resize.sizes[0].requests.memory_bytes >= 1500 * MIB for _, _, resize in simulation.resizes)


def test_proportional_heap_has_bounded_limit():
    def get_usage(pod):
        return 400, 0.75 * get_app_container(pod).limits.memory_bytes / MIB

    simulation = build_two_replica_simulation(build_container("450m/512Mi", "-/1Gi"))
    simulation.run_minutes(3 * 24 * MINUTES_PER_HOUR, get_usage, interval_s=3600)
    assert all(get_app_container(pod).limits.memory_bytes <= 3.1 * GIB for pod in simulation.pods)
    assert simulation.eviction_count <= 5 * 2


def test_cache_limit_is_raised_once():
    def get_usage(pod):
        return 400, 0.98 * get_app_container(pod).limits.memory_bytes / MIB

    simulation = build_two_replica_simulation(build_container("450m/1Gi", "-/1Gi"))
    simulation.run_minutes(4 * 24 * MINUTES_PER_HOUR, get_usage, interval_s=3600)
    assert simulation.eviction_count == 2 and "as a cache does" in simulation.diagnose_vpa().reason


def test_gradual_memory_growth_has_bounded_evictions():
    simulation = build_two_replica_simulation(build_container("120m/512Mi"))
    simulation.run_minutes(50 * MINUTES_PER_HOUR, (100, 430), interval_s=3600)
    start_s = simulation.now_s
    simulation.run_minutes(
        20 * MINUTES_PER_HOUR, lambda _: (100, min(430 + (simulation.now_s - start_s) / 25, 1290)), interval_s=900
    )
    assert simulation.eviction_count <= 5 * 2
    assert all(get_app_container(pod).requests.memory_bytes > 1290 * MIB for pod in simulation.pods)


def test_idle_pod_is_not_evicted_for_algorithm_minimum():
    simulation = build_two_replica_simulation(build_container("10m/64Mi"))
    simulation.run_minutes(30 * MINUTES_PER_HOUR, (3, 45), interval_s=3600)
    assert simulation.resizes == []


@pytest.mark.parametrize(("algorithm", "max_eviction_count"), [("adaptive", 4), ("vpa", 8)])
def test_crash_loop_evicts_healthy_replica_once(algorithm, max_eviction_count):
    def get_usage(pod):
        return 90, min(10_240, 0.95 * get_app_container(pod).limits.memory_bytes / MIB) if pod.node == "a1" else 880

    nodes = [api_builders.build_node(name, memory_bytes=32 * GIB) for name in ("a1", "b1")]
    simulation = build_two_replica_simulation(build_container("100m/1Gi", "-/1Gi"), nodes=nodes, algorithm=algorithm)
    simulation.put_objects(*(replace(pod, started_s=START_S - DAY_S) for pod in simulation.pods))
    simulation.run_minutes(30 * MINUTES_PER_HOUR, (90, 880), interval_s=3600).resizes.clear()
    for _ in range(20):
        leader = next(pod for pod in simulation.run_minutes(2, get_usage, interval_s=60).pods if pod.node == "a1")
        if get_app_container(leader).limits.memory_bytes < 10 * GIB:
            simulation.report_container_status(leader, oom_killed_s=simulation.now_s).reconcile_pods()
    assert get_app_container(leader).limits.memory_bytes >= 10 * GIB
    evicted_pod_nodes = [pod.node for _, pod, _ in simulation.resizes]
    assert evicted_pod_nodes.count("a1") <= max_eviction_count and evicted_pod_nodes.count("b1") == 1


@pytest.mark.parametrize(
    ("recommendation", "expected_reason"),
    [
        (build_container_recommendation("1/2Gi", oom_killed_s=NOW_S - 60), "until 15 minutes after the last OOM kill"),
        (build_container_recommendation("1/2Gi", peak="900m/500Mi"), "25% above its highest known use"),
        (build_container_recommendation("800m/1Gi", peak="700m/900Mi"), "until the pod is 12 hours old"),
    ],
)
def test_status_reports_deferral_reason(recommendation, expected_reason):
    def diagnose_vpa(mode):
        fixture = SizingFixture(build_container("1/1Gi"), node_names="a1 b1", update_mode=mode)
        fixture.send_recommendation(recommendation)
        for pod in list(fixture.view.list_workload_pods(api_builders.WEB)):
            fixture.put_object(replace(pod, annotations={ORIGINAL_SIZES: "{}"}))
        return fixture.sizer.diagnose_vpa(fixture.vpa, NOW_S)

    assert expected_reason in diagnose_vpa("Recreate").reason
    assert diagnose_vpa("Initial") is None and diagnose_vpa("InPlace") is None


def test_unschedulable_pod_is_not_deferred():
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.send_recommendation(build_container_recommendation("800m/1Gi", peak="700m/900Mi"))
    fixture.update_pod(
        node="", phase="Pending", unschedulable_message=True, started_s=None, annotations={ORIGINAL_SIZES: "{}"}
    )
    assert fixture.evaluate_resize().fixes_unready_pod
