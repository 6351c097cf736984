"""Sizing rules in combination: injected sidecars, external recommenders, capping policies and bare pods."""

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.admission_fixture import (
    RECOMMENDED_MEMORY,
    TEMPLATE_MEMORY,
    AdmissionFixture,
    admit_object,
    build_raw_pod,
    get_annotations,
    get_memory_request,
)
from tests.support.disruption_scenarios import RESTARTING_TEMPLATE, start_oom_loop
from tests.support.fake_cluster import FakeCluster
from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    build_external_vpa_fields,
    build_hpa,
    build_oom_statuses,
    get_container_sizes,
    parse_resources,
)
from tests.support.sizing_simulation import SizingSimulation
from trimtab.api.annotations import PAUSED, SAFE_TO_EVICT, SIZE_REFUSED
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import Owner, PodSpec, Workload, WorkloadId
from trimtab.api.records import WorkloadBaseline
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.refused_sizes import RefusedSize
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.cluster.pod_resources import get_spec_sizes
from trimtab.cluster.selectors import build_selector
from trimtab.units import MIB

EXTERNAL_VPA_FIELDS = build_external_vpa_fields(build_container_recommendation("100m/350Mi"))
CPU_HPA = build_hpa("cpu")


def get_saturating_usage(pod):
    return 100, pod.spec.containers[-1].limits.memory_bytes * 0.98 / MIB


def inject_sidecar(simulation, sidecar):
    simulation.put_objects(*(replace(pod, spec=PodSpec((*pod.spec.containers, sidecar))) for pod in simulation.pods))


def get_max_limit_mib(simulation):
    return max(pod.spec.containers[-1].limits.memory_bytes for pod in simulation.pods) // MIB


@pytest.mark.parametrize("vpa_fields", [{}, EXTERNAL_VPA_FIELDS], ids=["trimtab", "external"])
def test_cache_memory_limit_is_bounded(vpa_fields):
    simulation = SizingSimulation(build_container("100m/512Mi", "-/1Gi"), update_mode="InPlace", **vpa_fields)
    assert get_max_limit_mib(simulation.run_minutes(120, get_saturating_usage)) <= 2048


def test_injected_sidecar_memory_limit_is_bounded():
    simulation = SizingSimulation(build_container("100m/512Mi", "-/1Gi"), update_mode="InPlace")
    sidecar = build_container("100m/512Mi", "-/1Gi", name="injected")
    inject_sidecar(simulation, sidecar)
    assert get_max_limit_mib(simulation.run_minutes(120, get_saturating_usage)) <= 2048


def test_memory_limit_is_bounded_without_owner_template():
    simulation = SizingSimulation(build_container("100m/512Mi", "-/1Gi"), update_mode="InPlace")
    simulation.put_objects(
        *(
            replace(owner, template=None)
            for owner in simulation.view.get_namespace("shop").list_workload_objects(api_builders.WEB)
        )
    )
    assert get_max_limit_mib(simulation.run_minutes(120, get_saturating_usage)) <= 2048


def test_memory_limit_is_bounded_after_template_decrease():
    simulation = SizingSimulation(build_container("100m/512Mi", "-/1Gi"), update_mode="InPlace")
    simulation.run_minutes(120, get_saturating_usage)
    simulation.set_template(build_container("100m/512Mi", "-/768Mi"))
    assert get_max_limit_mib(simulation.run_minutes(120, get_saturating_usage)) <= 2048


def test_hpa_restores_injected_sidecar_request():
    vpa_fields = build_external_vpa_fields(
        build_container_recommendation("100m/350Mi"), build_container_recommendation("10m/64Mi", "injected")
    )
    simulation = SizingSimulation(build_container("300m/350Mi"), update_mode="InPlace", **vpa_fields)
    sidecar = build_container("300m/64Mi", name="injected")
    inject_sidecar(simulation, sidecar)
    simulation.reconcile_pods().put_objects(CPU_HPA)
    simulation.reconcile_pods()
    simulation.reconcile_pods()
    assert get_container_sizes(simulation.pods[0])["injected"][0] == parse_resources("300m/64Mi")


@pytest.mark.parametrize("mode", ["Recreate", "InPlace"])
def test_guaranteed_pod_under_cpu_hpa_keeps_cpu_request(mode):
    simulation = SizingSimulation(
        build_container("500m/512Mi", "500m/512Mi"), update_mode=mode, extra_objects=[CPU_HPA]
    )
    simulation.run_minutes(180, (600, 300), interval_s=60)
    assert {pod.spec.containers[0].requests.cpu_millicores for pod in simulation.pods} == {500}
    assert simulation.eviction_count == 0


def test_pause_annotation_of_unwatched_rollout_applies():
    """Argo Rollouts copies a Rollout's annotations to its ReplicaSet, which is the only owner in the view."""
    rollout = WorkloadId("shop", "Rollout", "web")
    fixture = SizingFixture(
        build_container("100m/128Mi"),
        target=rollout,
        recommender="external",
        recommendations=(build_container_recommendation("1/1Gi"),),
    )
    replica_set = fixture.view.get_namespace("shop").get_owner(fixture.pod)
    fixture.view.store_object("Deployment", "shop", "web", None)
    fixture.put_object(replace(replica_set, owner=Owner("Rollout", "web", "rollout-uid")))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("1/1Gi")
    fixture.put_object(replace(replica_set, owner=Owner("Rollout", "web", "rollout-uid"), annotations={PAUSED: "true"}))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("100m/128Mi")


def annotate_refusal(cluster, pod):
    refused_size = RefusedSize("vpa-web", 0, cluster.now_s, "app: memory limit 700Mi", raised_memory=True)
    vpa = cluster.view.get_namespace("shop").get_objects(VerticalPodAutoscaler)["web"]
    refused_size = replace(refused_size, vpa_generation=vpa.generation)
    cluster.put_object(replace(pod, annotations=refused_size.encode_annotation()))


def test_move_does_not_lower_memory_limit_below_usage():
    template = PodSpec(
        (build_container("100m/128Mi", "-/128Mi"),),
        topology_spread_constraints=(api_builders.build_spread_constraint(),),
    )
    cluster = FakeCluster(*api_builders.build_deployment("a1 a2 a1 a2", template=template), rebalance=True)
    cluster.send_recommendation("100m/640Mi", usage="-/450Mi", peak="-/550Mi")
    for pod in cluster.list_pods()[:3]:
        cluster.put_object(replace(pod, spec=replace(template, containers=(build_container("100m/500Mi", "-/590Mi"),))))
    annotate_refusal(cluster, cluster.list_pods()[3])
    cluster.run(120)
    limits_mib = sorted(pod.spec.containers[0].limits.memory_bytes // MIB for pod in cluster.list_pods())
    assert limits_mib == [128, 590, 590, 590], cluster.get_evicted_pod_names()


def test_refused_size_outlasts_annotated_pod():
    simulation = SizingSimulation(build_container("1/1Gi"), **EXTERNAL_VPA_FIELDS)
    refused_size = RefusedSize("web", 0, simulation.now_s, "app: CPU request 100m")
    simulation.put_objects(
        pod := api_builders.build_replica("web-new", "a1", annotations=refused_size.encode_annotation())
    )
    simulation.reconcile_pods().delete_objects(pod)
    assert simulation.reconcile_pods().resizes == []
    assert simulation.diagnose_vpa().code == "size-refused"


def test_single_creation_failure_causes_no_fallback():
    """One creation fails for another cause, and is not retried. The next pod is created ten minutes later."""
    fixture = AdmissionFixture()
    fixture.attempt_creation()
    assert SIZE_REFUSED not in get_annotations(fixture.attempt_creation(600))


def build_selector_fixture():
    selector = build_selector(labels={"app": "web"})
    vpa_fields = build_external_vpa_fields(build_container_recommendation(f"100m/{RECOMMENDED_MEMORY}"))
    return AdmissionFixture(SizingFixture(build_container("100m/128Mi"), target=None, selector=selector, **vpa_fields))


def attempt_bare_pod(fixture, after_s, **metadata):
    fixture.now_s += after_s
    api_builders.apply_heartbeats(fixture.sizing.view, fixture.now_s)
    fixture.admission.compute_decisions(fixture.now_s)
    pod = build_raw_pod()
    del pod["metadata"]["ownerReferences"]
    pod["metadata"] |= metadata
    return admit_object(fixture.admission, pod)


def test_created_bare_pod_with_generated_name_causes_no_fallback():
    fixture = build_selector_fixture()
    first_pod = attempt_bare_pod(fixture, 0, generateName="task-")
    assert get_memory_request(first_pod) == RECOMMENDED_MEMORY
    fixture.store_pod(first_pod)
    assert SIZE_REFUSED not in get_annotations(attempt_bare_pod(fixture, 30, generateName="task-"))


def test_refused_bare_pods_with_unique_names_cause_fallback():
    fixture = build_selector_fixture()
    attempts = [attempt_bare_pod(fixture, 10, name=f"task-{index}") for index in range(30)]
    assert TEMPLATE_MEMORY in map(get_memory_request, attempts)


def test_job_backoff_reaches_fallback_with_stale_view():
    fixture = AdmissionFixture()
    fixture.store_pod(fixture.attempt_creation())
    delays_s = (60, 1, 2, 4, 8, 16, 32, *[60] * 30)
    assert TEMPLATE_MEMORY in [
        get_memory_request(fixture.attempt_creation(delay_s, has_heartbeat=False)) for delay_s in delays_s
    ]


def test_oom_fix_proceeds_after_cpu_cap_refusal():
    fixture = AdmissionFixture(SizingFixture(build_container("100m/128Mi", "-/128Mi"), update_mode="InPlace"))
    fixture.admission.on_record(
        fixture.sizing.build_recommendation_record(build_container_recommendation("8/160Mi"))
    )  # The policy caps CPU.
    fixture.refuse_sized_pod()
    decision = (
        fixture.sizing.send_recommendation(build_container_recommendation("100m/300Mi", oom_killed_s=NOW_S))
        .update_pod(container_statuses=build_oom_statuses(), ready=False)
        .evaluate_resize()
    )
    assert isinstance(decision, PlannedResize), decision


def test_restarting_resize_fixes_oom_loop_despite_safe_to_evict_false():
    cluster = FakeCluster(*api_builders.build_deployment("a1 b1", template=RESTARTING_TEMPLATE))
    for pod in cluster.list_pods():
        cluster.put_object(replace(pod, annotations={SAFE_TO_EVICT: "false"}))
    assert len(start_oom_loop(cluster, "InPlace").run(30).calls) == 2, cluster.list_refusal_codes()


def test_lowered_template_is_not_floor_for_previous_replica_set():
    simulation = SizingSimulation(build_container("1/4Gi"), update_mode="InPlace", **EXTERNAL_VPA_FIELDS)
    simulation.reconcile_pods()
    simulation.put_objects(
        replace(simulation.view.get_workload(api_builders.WEB), template=PodSpec((build_container("1/512Mi"),)))
    )
    simulation.advance_clock(60)
    simulation.put_objects(replace(simulation.vpa, recommendations=(build_container_recommendation("100m/450Mi"),)))
    assert get_container_sizes(simulation.reconcile_pods().pods[0]) == build_app_sizes("100m/450Mi")


def count_listed_pods(pod_count):
    workload = WorkloadId("shop", "StatefulSet", "db")
    fixture = SizingFixture(
        build_container("100m/128Mi"),
        target=workload,
        recommender="external",
        recommendations=(build_container_recommendation("100m/128Mi"),),
    )
    fixture.put_object(
        Workload(
            workload_kind="StatefulSet",
            name="db",
            namespace="shop",
            uid="db",
            replicas=pod_count,
            template=api_builders.build_pod_spec(),
        )
    )
    owner = Owner("StatefulSet", "db", "db")
    labels = {"controller-revision-hash": "1"}
    pods = [
        api_builders.build_replica(f"db-{index}", "a1", owner=owner, labels=labels | {"pod-index": str(index)})
        for index in range(pod_count)
    ]
    for pod in pods:
        fixture.put_object(pod)
    fixture.sizer.on_record(
        api_builders.build_record(
            WorkloadBaseline(workload, sizes=get_spec_sizes(api_builders.build_pod_spec())), NOW_S
        )
    )
    namespace = fixture.view.get_namespace("shop")
    list_workload_pods, pod_counts = namespace.list_workload_pods, []

    def list_and_count_pods(workload_id):
        listed_pods = list_workload_pods(workload_id)
        pod_counts.append(len(listed_pods))
        return listed_pods

    namespace.list_workload_pods = list_and_count_pods
    for pod in pods:
        fixture.sizer.evaluate_resize(pod, NOW_S)
    return sum(pod_counts)


def test_evaluation_is_linear_in_stateful_set_size():
    assert count_listed_pods(500) <= 10 * 500


def test_memory_limit_is_bounded_two_weeks_after_oom_kill():
    simulation = SizingSimulation(build_container("100m/512Mi", "-/1Gi"), update_mode="InPlace", node_names="a1 b1")
    simulation.run_minutes(120, get_saturating_usage)
    simulation.report_container_status(
        simulation.pods[0], oom_killed_s=simulation.now_s, oom_started_s=simulation.now_s - 600
    ).run_minutes(120, get_saturating_usage)
    bound_mib = get_max_limit_mib(simulation.run_minutes(13 * 24 * 60, get_saturating_usage, interval_s=7200))
    assert get_max_limit_mib(simulation.run_minutes(3 * 24 * 60, get_saturating_usage, interval_s=7200)) <= bound_mib


def test_oom_fix_is_attempted_after_larger_resize_is_rejected():
    cluster = FakeCluster(
        *api_builders.build_deployment("a1", template=PodSpec((build_container("100m/128Mi", "-/128Mi"),)))
    )
    cluster.scripted_responses = [Refusal("resize-rejected", "memory is capped at 600Mi")]
    cluster.send_recommendation("100m/2Gi", mode="InPlace").run(30)
    assert cluster.calls == []
    start_oom_loop(cluster, "InPlace", target="100m/300Mi").run(1500)
    assert len(cluster.calls) == 1, cluster.list_refusal_codes()
