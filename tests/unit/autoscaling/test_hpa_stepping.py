"""The recommender, the sizer and a simulated HPA in a closed loop."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support.hpa_simulation import HpaSimulation, build_cpu_hpa
from tests.support.sizing_fixture import build_container, parametrize_update_mode
from trimtab.api.autoscaling import ContainerResourcePolicy
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.objects import RESOURCES, Resources
from trimtab.units import DAY_S
from trimtab_recommender import hpa_controller

APP = build_container("2/256Mi")
SIDECAR = build_container("500m/256Mi", name="proxy", role="sidecar")


def build_shrunk_simulation(*containers, **options):
    return HpaSimulation(*(containers or [APP]), **options).record_history(400).run_load(400, 8)


def build_labelled_simulation(mode):
    simulation = HpaSimulation(APP, hpa=build_cpu_hpa(min_replicas=4, max_replicas=60))
    simulation.delete_objects(simulation.vpa)
    simulation.put_objects(Namespace(name="shop", labels={UPDATE_MODE_LABEL: mode}))
    return simulation


@parametrize_update_mode
def test_idle_workload_shrinks_in_one_step_and_scales_out(mode):
    simulation = build_shrunk_simulation(build_container("2/256Mi", "3/-"), update_mode=mode)
    (request,) = simulation.get_cpu_requests()
    assert 200 / 0.7 * 1.1 < request < 400 and set(simulation.replica_counts) == {2}
    assert len(simulation.resizes) == 2 and simulation.sizing.phase == "steady"
    assert {pod.spec.containers[0].limits.cpu_millicores for pod in simulation.pods} == {3000}
    assert simulation.get_container_recommendation().target.cpu_millicores == request
    assert simulation.diagnose_vpa() is None
    simulation.run_load(1200, 10)
    assert simulation.get_cpu_requests() == {request} and len(simulation.pods) in (5, 6)


@pytest.mark.parametrize(
    ("cpu_targets", "resources", "expected"),
    [((("", 70),), RESOURCES, False), ((("proxy", 70),), ("cpu",), False), ((("proxy", 70),), RESOURCES, True)],
)
def test_resources_are_resized_jointly_only_if_both_are_applied(cpu_targets, resources, expected):
    policies = (ContainerResourcePolicy("app", controlled_resources=resources),)
    simulation = HpaSimulation(APP, hpa=build_cpu_hpa(cpu_targets=cpu_targets), container_policies=policies)
    assert simulation.run_load(400, 1, is_scaled=False).service.model.tuning["is_resized_jointly"][0] == expected


def test_samples_from_before_and_after_scale_out_are_not_summed():
    simulation = build_shrunk_simulation(hpa=build_cpu_hpa(max_replicas=10))
    requests = simulation.get_cpu_requests()
    simulation.run_load(1100, 1)
    new_pods = [replace(pod, ready_since_s=simulation.now_s + 10) for pod in simulation.pods[2:]]
    simulation.put_objects(*new_pods)
    simulation.now_s += 30
    for pod in new_pods:
        simulation.send_sample(400, 2**20, pod=pod.name, containers=["app"])
    simulation.reconcile_pods()
    assert len(new_pods) >= 2 and simulation.get_cpu_requests() == requests


def test_vpa_without_annotation_keeps_request():
    simulation = build_shrunk_simulation(annotations={})
    assert simulation.get_cpu_requests() == {2000} and simulation.sizing is None
    assert "trimtab.io/hpa-aware" in simulation.diagnose_vpa().reason


def test_step_under_label_follows_load_while_canary_runs():
    simulation = build_labelled_simulation("InPlace")
    canary_request, sibling_request = sorted(simulation.record_history(800).run_load(800, 3).get_cpu_requests())
    assert canary_request < 400 and sibling_request == 2000
    (request,) = simulation.run_load(2000, 14).get_cpu_requests()
    assert request < 700 and max(simulation.replica_counts) <= 5


def test_fluctuating_load_does_not_evict_canary_repeatedly():
    simulation = build_labelled_simulation("Recreate").record_history(800)
    for load_millicores in (800, 6500) * 4:
        simulation.run_load(load_millicores, 1, is_scaled=False)
    assert simulation.eviction_count == 2 and simulation.get_cpu_requests() == {2000}


def test_step_does_not_rely_on_brief_dip():
    simulation = HpaSimulation(APP, update_mode="Off").record_history(400).run_load(2000, 10)
    simulation.put_objects(replace(simulation.vpa, update_mode="InPlace"))
    assert 2000 / 3 / 0.7 <= max(simulation.run_load(100, 1).get_cpu_requests()) < 2000


def test_steps_resume_from_running_requests_after_mode_off():
    simulation = HpaSimulation(build_container("500m/256Mi"), hpa=build_cpu_hpa(max_replicas=10))
    (request,) = simulation.record_history(400).run_load(3300, 4).get_cpu_requests()
    simulation.put_objects(replace(simulation.vpa, update_mode="Off"))
    simulation.run_load(3300, 2).put_objects(simulation.vpa)
    assert min(simulation.run_load(3300, 2).get_cpu_requests()) >= request > 900


def test_other_metric_sets_replica_count_so_request_is_never_raised_for_cost():
    hpa = build_cpu_hpa(min_replicas=1, max_replicas=40, has_other_metrics=True)
    simulation = HpaSimulation(build_container("500m/8Gi"), hpa=hpa, replicas=8).record_history(800).reconcile_pods()
    assert 100 / 0.7 < max(simulation.get_cpu_requests()) < 200 and simulation.sizing.step.predicted_replicas == 8


def test_removed_annotation_restores_template_request():
    simulation = build_shrunk_simulation()
    simulation.put_objects(replace(simulation.vpa, annotations={}))
    assert simulation.run_load(400, 1).get_cpu_requests() == {2000}


def test_plan_beyond_cycle_limit_is_computed_in_next_cycle(monkeypatch):
    simulation = HpaSimulation(APP).record_history(400)
    with monkeypatch.context() as patch:
        patch.setattr(hpa_controller, "_MAX_PLANS_PER_CYCLE", 0)
        assert simulation.reconcile_pods().get_cpu_requests() == {2000}
    assert not simulation.service.is_idle(simulation.now_s)
    assert max(simulation.reconcile_pods().get_cpu_requests()) < 400 and simulation.service.is_idle(simulation.now_s)


def test_short_history_keeps_request():
    simulation = HpaSimulation(APP).record_history(400, hours=20).run_load(400, 2)
    assert simulation.get_cpu_requests() == {2000}
    assert "less than 24 hours" in simulation.diagnose_vpa().reason


@pytest.mark.extended
def test_each_step_adds_at_most_a_quarter_of_the_replicas():
    simulation = HpaSimulation(APP, hpa=build_cpu_hpa(max_replicas=60), update_mode="InPlace")
    for _ in range(4):
        simulation.record_history(200, hours=7).record_history(2700, hours=1)
    simulation.run_load(2700, 60)
    counts = simulation.replica_counts
    assert 8 < counts[-1] <= 30
    assert all(later <= -(-earlier * 5 // 4) for earlier, later in pairwise([2, *counts]))
    assert all(len(set(counts[index : index + 5])) <= 2 for index in range(len(counts)))


def test_wrong_prediction_reverts_step_and_backs_off():
    simulation = HpaSimulation(APP).record_history(400).run_load(400, 2)
    assert simulation.sizing.step.predicted_replicas == 2
    simulation.run_load(1300, 7)
    assert simulation.sizing.phase == "reverted" and simulation.get_cpu_requests() == {2000}
    simulation.restart()
    assert simulation.record_history(400, hours=5).run_load(400, 2).get_cpu_requests() == {2000}
    assert max(simulation.record_history(400, hours=1).run_load(400, 2).get_cpu_requests()) < 500


def test_load_within_known_peak_does_not_revert_step():
    simulation = HpaSimulation(APP).record_history(400).record_history(4000, hours=1).record_history(400, hours=2)
    requests = simulation.run_load(400, 2).get_cpu_requests()
    assert simulation.run_load(3800, 12).sizing.failure_count == 0
    assert len(simulation.pods) > 3 and max(simulation.get_cpu_requests()) <= max(requests) < 2000


def test_pods_are_evicted_for_raise_although_none_has_used_its_request():
    hpa = build_cpu_hpa(max_replicas=10, cpu_targets=(("", 50),))
    simulation = HpaSimulation(build_container("500m/256Mi"), hpa=hpa, replicas=9, update_mode="Recreate")
    assert min(simulation.run_load(2250, 1).get_cpu_requests()) >= 900


def test_recurring_spike_keeps_raised_request():
    simulation = HpaSimulation(APP).record_history(400).run_load(400, 8)
    for expected_backoff_days in (1, 14):
        simulation.run_load(4000, 1)
        assert simulation.sizing.backoff_until_s == simulation.now_s + expected_backoff_days * DAY_S
        simulation.run_load(400, 4).record_history(400, hours=24).run_load(400, 1)
    assert min(simulation.get_cpu_requests()) >= 4000 / 10 / 0.7


def test_request_rises_at_once_near_max_replicas():
    simulation = build_shrunk_simulation()
    simulation.run_load(4000, 1)
    assert simulation.sizing.phase == "raised" and simulation.replica_counts[-1] <= 10
    assert min(simulation.get_cpu_requests()) >= 4000 / 10 / 0.7


def test_runaway_from_idle_usage_stops_below_max_replicas():
    simulation = build_shrunk_simulation()
    simulation.idle_millicores = 300
    simulation.run_load(0, 15)
    assert max(simulation.replica_counts) < 20 and simulation.replica_counts[-1] <= 10


def test_saturated_single_threaded_pods_stay_above_target():
    hpa = build_cpu_hpa(max_replicas=10)
    simulation = HpaSimulation(build_container("500m/256Mi"), hpa=hpa, replicas=10)
    simulation.idle_millicores = 1000
    simulation.run_load(0, 5)
    assert 1000 < max(simulation.get_cpu_requests()) <= 1000 / 0.7 / 1.2 and set(simulation.replica_counts) == {10}


@pytest.mark.parametrize(
    ("cpu_targets", "policies", "expected_app", "expected_proxy"),
    [
        ((("", 70),), (), (315, 360), (60, 75)),
        ((("", 70),), (ContainerResourcePolicy("proxy", is_off=True),), (200, 220), (500, 500)),
        ((("app", 50),), (), (440, 500), (40, 80)),
        ((("", 80), ("app", 50)), (), (440, 500), (50, 65)),
        ((("", 70),), (ContainerResourcePolicy("app", min_allowed=Resources(600)),), (600, 600), (40, 60)),
    ],
)
def test_sidecar_counts_in_metrics_that_include_it(cpu_targets, policies, expected_app, expected_proxy):
    hpa = build_cpu_hpa(cpu_targets=cpu_targets)
    simulation = build_shrunk_simulation(SIDECAR, APP, hpa=hpa, container_policies=policies)
    for name, (minimum, maximum) in {"app": expected_app, "proxy": expected_proxy}.items():
        (request,) = simulation.get_cpu_requests(name)
        assert minimum <= request <= maximum
    assert set(simulation.replica_counts) == {2}


@pytest.mark.extended
def test_mixed_sizes_delay_verification_and_add_no_replicas():
    simulation = HpaSimulation(APP, hpa=build_cpu_hpa(min_replicas=4)).record_history(800)
    simulation.min_resize_interval_s = 180
    simulation.run_load(800, 8)
    assert len(simulation.get_cpu_requests()) == 2 and simulation.sizing.step.applied_s is None
    assert simulation.run_load(800, 10).sizing.phase == "steady" and set(simulation.replica_counts) == {4}


def test_unapplied_step_follows_current_load():
    simulation = HpaSimulation(APP, update_mode="Initial").record_history(400).run_load(400, 1)
    assert simulation.admit_new_pod().spec.containers[0].requests.cpu_millicores < 400
    simulation.run_load(2000, 1)
    assert simulation.admit_new_pod().spec.containers[0].requests.cpu_millicores >= 2000 / 3 / 0.7


def test_deleted_hpa_keeps_requests_until_it_returns():
    simulation = build_shrunk_simulation()
    simulation.delete_objects(simulation.hpa)
    simulation.run_load(400, 2).put_objects(simulation.hpa)
    assert len(simulation.run_load(400, 2).resizes) == 2


@pytest.mark.parametrize(
    ("containers", "extra_objects", "expected_reason"),
    [
        ([build_container("2/256Mi", "2/256Mi")], [], "Guaranteed"),
        ([build_container("-/256Mi", name="proxy"), APP], [], "proxy has no CPU request"),
        ([APP], [build_cpu_hpa(name="second")], "2 HPAs"),
    ],
)
def test_unsupported_workload_keeps_request(containers, extra_objects, expected_reason):
    simulation = HpaSimulation(*containers)
    simulation.put_objects(*extra_objects)
    simulation.record_history(400).reconcile_pods()
    assert simulation.get_cpu_requests() == {2000} and expected_reason in simulation.diagnose_vpa().reason
