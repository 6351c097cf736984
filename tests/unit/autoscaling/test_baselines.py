"""A raised template is a floor, and an HPA counts for a day after its deletion."""

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.sizing_fixture import (
    PRESERVE_RATIO_POLICIES,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    build_external_vpa_fields,
    build_hpa,
    get_container_sizes,
    parse_resources,
)
from tests.support.sizing_simulation import SizingSimulation
from trimtab.api.objects import Owner, PodSpec
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.settings import Settings
from trimtab.units import DAY_S, HOUR_S

EXTERNAL_VPA_FIELDS = build_external_vpa_fields(build_container_recommendation("100m/350Mi"))
CPU_HPA = build_hpa("cpu")


def restart_from_snapshot(simulation):
    """Restart the recommender and the sizer without Kafka, so that only the snapshot survives."""
    simulation.topic_records.clear()
    simulation.sizer = PodSizer(simulation.view, Settings())
    simulation.restart()
    return simulation.advance_clock(1)


def test_raised_request_is_floor_for_seven_days_across_restarts():
    simulation = SizingSimulation(build_container("1/512Mi"), **EXTERNAL_VPA_FIELDS).reconcile_pods()
    simulation.set_template(build_container("1/4Gi"))
    assert get_container_sizes(simulation.admit_new_pod()) == build_app_sizes("100m/4Gi"), (
        "before the recommender has seen the change"
    )
    simulation.reconcile_pods().recreate_pod(simulation.pods[0])
    restart_from_snapshot(simulation.advance_clock(7 * DAY_S - HOUR_S))
    assert get_container_sizes(simulation.admit_new_pod()) == build_app_sizes("100m/4Gi")
    assert simulation.sizer.evaluate_resize(simulation.pods[-1], simulation.now_s).code == "template-raised"
    assert get_container_sizes(simulation.advance_clock(2 * HOUR_S).admit_new_pod()) == build_app_sizes("100m/350Mi")


def test_raised_limit_is_floor_for_limit_only():
    simulation = SizingSimulation(
        build_container("1/512Mi", "-/512Mi"), container_policies=PRESERVE_RATIO_POLICIES, **EXTERNAL_VPA_FIELDS
    )
    simulation.reconcile_pods()
    simulation.set_template(build_container("1/512Mi", "-/4Gi"))
    assert get_container_sizes(simulation.advance_clock(60).admit_new_pod()) == build_app_sizes("100m/350Mi", "-/4Gi")


def test_floor_follows_lowered_template():
    simulation = SizingSimulation(build_container("1/512Mi"), **EXTERNAL_VPA_FIELDS).reconcile_pods()
    for memory in ("4Gi", "2Gi"):
        simulation.set_template(build_container(f"1/{memory}"))
        simulation.advance_clock(60)
    assert get_container_sizes(simulation.admit_new_pod()) == build_app_sizes("100m/2Gi")


@pytest.mark.parametrize(
    "new_revision",
    [
        {"owner": Owner("ReplicaSet", "web-2", "new"), "labels": {"pod-template-hash": "2"}},
        {"labels": {"controller-revision-hash": "2"}},
    ],
    ids=["deployment", "stateful-set"],
)
def test_raised_template_is_floor_before_view_update(new_revision):
    simulation = SizingSimulation(build_container("1/512Mi"), **EXTERNAL_VPA_FIELDS).reconcile_pods()
    pod = api_builders.build_replica("", "", template=PodSpec((build_container("1/4Gi"),)), **new_revision)
    assert get_container_sizes(simulation.sizer.mutate_pod(pod)) == build_app_sizes("100m/4Gi")


def test_request_raised_by_other_webhook_is_not_floor():
    simulation = SizingSimulation(build_container("1/512Mi"), **EXTERNAL_VPA_FIELDS).reconcile_pods()
    pod = api_builders.build_replica("", "", template=PodSpec((build_container("1/4Gi"),)))
    assert get_container_sizes(simulation.sizer.mutate_pod(pod)) == build_app_sizes("100m/350Mi")


@pytest.mark.parametrize(("age_days", "expected"), [(2, "100m/4Gi"), (8, "100m/350Mi")])
def test_earlier_replica_set_reveals_increase_before_first_start(age_days, expected):
    simulation = SizingSimulation(build_container("1/4Gi"), **EXTERNAL_VPA_FIELDS)
    current_replica_set = simulation.view.get_namespace("shop").get_workload("ReplicaSet", "web-1")
    earlier_replica_set = replace(
        current_replica_set, name="web-0", uid="earlier", replicas=0, template=PodSpec((build_container("1/512Mi"),))
    )
    simulation.put_objects(
        earlier_replica_set, replace(current_replica_set, created_s=simulation.now_s - age_days * DAY_S)
    )
    assert get_container_sizes(simulation.advance_clock(1).admit_new_pod()) == build_app_sizes(expected)


@pytest.mark.parametrize("mode", ["Recreate", "InPlaceOrRecreate"])
def test_deleted_hpa_counts_for_one_day_and_restores_request_on_return(mode):
    simulation = SizingSimulation(
        build_container("300m/350Mi"), update_mode=mode, extra_objects=[CPU_HPA], **EXTERNAL_VPA_FIELDS
    )
    simulation.reconcile_pods()
    simulation.delete_objects(CPU_HPA)
    assert simulation.sizer.evaluate_resize(simulation.pods[0], simulation.now_s).code == "hpa", (
        "before the recommender has seen the deletion"
    )
    restart_from_snapshot(simulation.advance_clock(25).advance_clock(DAY_S - HOUR_S))
    assert simulation.reconcile_pods().resizes == []
    simulation.advance_clock(2 * HOUR_S).reconcile_pods()
    assert {get_container_sizes(pod)["app"][0] for pod in simulation.pods} == {parse_resources("100m/350Mi")}
    simulation.put_objects(CPU_HPA)
    simulation.reconcile_pods()
    simulation.reconcile_pods()
    assert {get_container_sizes(pod)["app"][0] for pod in simulation.pods} == {parse_resources("300m/350Mi")}
    assert len(simulation.resizes) == 6


def test_hpa_without_utilization_metric_releases_resource():
    simulation = SizingSimulation(build_container("300m/350Mi"), extra_objects=[CPU_HPA], **EXTERNAL_VPA_FIELDS)
    simulation.reconcile_pods()
    simulation.put_objects(replace(CPU_HPA, utilization_metrics=()))
    assert get_container_sizes(simulation.admit_new_pod()) == build_app_sizes("100m/350Mi")
