"""Which VPA object controls a pod, and what excludes a pod or a resource from sizing."""

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.api_builders import build_replica
from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    build_hpa,
    get_container_sizes,
)
from tests.support.sizing_simulation import SizingSimulation
from trimtab.api.autoscaling import (
    VerticalPodAutoscaler,
)
from trimtab.api.cluster_scoped import Lease
from trimtab.api.objects import (
    Owner,
    Workload,
    WorkloadId,
)
from trimtab.api.records import CLUSTER_SCOPE, Heartbeat, HpaBaseline, WorkloadBaseline
from trimtab.autoscaling.policy import build_sizing_policy
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.sizing.algorithm import UpdateMethod
from trimtab.units import MIB


def test_recommendation_of_deleted_vpa_is_ignored():
    fixture = SizingFixture(build_container("1/1Gi"))
    fixture.send_recommendation(build_container_recommendation("200m/300Mi"), vpa_uid="earlier")
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("1/1Gi")


def test_status_is_applied_only_for_external_recommender():
    recommendations = (build_container_recommendation("200m/300Mi"),)
    fixture = SizingFixture(build_container("1/1Gi"), recommender="external", recommendations=recommendations)
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("200m/300Mi")
    fixture = SizingFixture(build_container("1/1Gi"), recommender="vpa", recommendations=recommendations)
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("1/1Gi")


@pytest.mark.parametrize(
    ("older_vpa_fields", "expected_name"),
    [({}, "older"), ({"update_mode": "Off"}, "web"), ({"validation_error": "bad"}, "web")],
)
def test_oldest_active_vpa_controls_pod(older_vpa_fields, expected_name):
    older_vpa = VerticalPodAutoscaler(
        name="older", namespace="shop", created_s=-1, selector=build_selector(labels={"app": "web"}), **older_vpa_fields
    )
    fixture = SizingFixture(build_container("1/1Gi"), extra_objects=[older_vpa])
    assert fixture.sizer.get_policy(fixture.pod).vpa.name == expected_name
    assert bool(fixture.sizer.diagnose_vpa(fixture.vpa, NOW_S)) == (expected_name == "older")


def test_cron_job_pod_is_sized_before_job_is_observed():
    cron_job = Workload(workload_kind="CronJob", name="report", namespace="shop")
    fixture = SizingFixture(extra_objects=[cron_job], target=WorkloadId("shop", "CronJob", "report"))
    fixture.send_recommendation(build_container_recommendation("1/800Mi"))
    pod = build_replica("", "", owner=Owner("Job", "report-29000000", "new"))
    assert get_container_sizes(fixture.sizer.mutate_pod(pod)) == build_app_sizes("1/800Mi")


def test_hpa_excludes_cpu_with_reason():
    hpa = build_hpa("cpu", "front")
    fixture = SizingFixture(build_container("1/1Gi"), extra_objects=[hpa])
    fixture.send_recommendation(build_container_recommendation("200m/300Mi"))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("1/300Mi")
    assert "HorizontalPodAutoscaler front" in fixture.sizer.diagnose_vpa(fixture.vpa, NOW_S).reason
    assert fixture.apply_resize(fixture.evaluate_resize()).evaluate_resize().code == "hpa"


def test_upstream_lease_blocks_sizing():
    lease = Lease(name="vpa-admission-controller", lease_namespace="kube-system", renewed_s=NOW_S - 10)
    fixture = SizingFixture(build_container("1/1Gi"), extra_objects=[lease])
    fixture.send_recommendation(build_container_recommendation("200m/300Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("1/1Gi")
    assert fixture.evaluate_resize().code == fixture.sizer.diagnose_vpa(fixture.vpa, NOW_S).code == "upstream-active"
    assert get_container_sizes(fixture.evaluate_resize(NOW_S + 51)) == build_app_sizes("200m/300Mi")


def test_initial_delay_blocks_sizing_until_expiry():
    fixture = SizingFixture(build_container("1/1Gi"), initial_delay_s=1000)
    fixture.send_recommendation(build_container_recommendation("2/2Gi"))
    assert fixture.evaluate_resize() is None and get_container_sizes(fixture.admit_new_pod()) == build_app_sizes(
        "1/1Gi"
    )
    assert fixture.sizer.diagnose_vpa(fixture.vpa, NOW_S).code == "initial-delay"
    assert fixture.sizer.compute_next_check_s(fixture.pod, NOW_S) == 1000
    api_builders.apply_heartbeats(fixture.view, 1000)
    assert (
        get_container_sizes(fixture.evaluate_resize(1000))
        == get_container_sizes(fixture.admit_new_pod())
        == build_app_sizes("2/2Gi")
    )


def test_missing_resize_subresource_applies_eviction_rules():
    def build_fixture(mode, recommended):
        fixture = SizingFixture(build_container("1/1Gi"), update_mode=mode).send_recommendation(recommended)
        fixture.view.apply_record(
            api_builders.build_record(Heartbeat(CLUSTER_SCOPE, absent_apis=("pods/resize",)), NOW_S)
        )
        return fixture

    assert (
        build_fixture(
            "InPlaceOrRecreate", build_container_recommendation("800m/1Gi", lower="1m/1Mi", upper="9/9Gi")
        ).evaluate_resize()
        is None
    )
    resize = build_fixture("InPlaceOrRecreate", build_container_recommendation("2/1Gi")).evaluate_resize()
    assert isinstance(resize, PlannedResize) and not resize.is_in_place
    assert (
        build_fixture("InPlace", build_container_recommendation("2/1Gi")).evaluate_resize().code == "resize-unsupported"
    )


def test_missing_resize_subresource_tunes_model_for_eviction():
    simulation = SizingSimulation(build_container("1/1Gi"), update_mode="InPlaceOrRecreate").run_minutes(10, (900, 900))
    assert simulation.service.model.tuning["pace"][0] == UpdateMethod.IN_PLACE
    simulation.view.apply_record(
        api_builders.build_record(Heartbeat(CLUSTER_SCOPE, absent_apis=("pods/resize",)), simulation.now_s)
    )
    simulation.service.compute_decisions(simulation.now_s)
    assert simulation.service.model.tuning["pace"][0] == UpdateMethod.EVICTION


@pytest.mark.parametrize(("algorithm", "is_pooled"), [("adaptive", False), ("vpa", True)])
def test_selector_pools_workloads_only_under_vpa_algorithm(algorithm, is_pooled):
    api_objects = api_builders.build_deployment("a1 b1", app="api")
    simulation = SizingSimulation(
        build_container("100m/128Mi"), extra_objects=api_objects, algorithm=algorithm, target=None, selector=()
    )
    simulation.simulate_usage(100, 400 * MIB, minutes=5)
    simulation.simulate_usage(100, 2000 * MIB, minutes=5, app="api")
    simulation.run_cycle()
    web_memory, api_memory = (
        get_container_sizes(simulation.sizer.mutate_pod(simulation.view.get_namespace("shop").pods[name]))["app"][
            0
        ].memory_bytes
        for name in ("web-0", "api-0")
    )
    assert api_memory > 2000 * MIB
    assert web_memory == api_memory if is_pooled else 400 * MIB < web_memory < 600 * MIB


def test_cached_policy_follows_baseline_records():
    fixture = SizingFixture(build_container("1/1Gi"))
    assert fixture.sizer.get_policy(fixture.pod).hpas == ()
    deleted_hpa = HpaBaseline("web", (("cpu", ""),), expires_s=NOW_S + 60)
    fixture.sizer.on_record(api_builders.build_record(WorkloadBaseline(api_builders.WEB, hpas=(deleted_hpa,)), NOW_S))
    assert fixture.sizer.get_policy(fixture.pod).hpas == (deleted_hpa,)


def test_cached_policy_follows_heartbeats():
    fixture = SizingFixture(build_container("1/1Gi"), update_mode="InPlaceOrRecreate")
    assert fixture.sizer.get_policy(fixture.pod).update_mode == "InPlaceOrRecreate"
    fixture.view.apply_record(api_builders.build_record(Heartbeat(CLUSTER_SCOPE, absent_apis=("pods/resize",)), NOW_S))
    assert fixture.sizer.get_policy(fixture.pod).update_mode == "Recreate"


def test_hpa_of_deployment_applies_to_its_custom_owner():
    deployment, *descendants = api_builders.build_deployment("a1")
    custom_owner = replace(deployment, workload_kind="Shop", uid="shop-1")
    deployment = replace(deployment, owner=Owner("Shop", "web", "shop-1"))
    workload = WorkloadId("shop", "Shop", "web")
    vpa, hpa = VerticalPodAutoscaler(name="web", namespace="shop", target=workload), build_hpa("cpu")
    view = ClusterView.from_objects([custom_owner, deployment, *descendants, vpa, hpa])
    assert view.get_workload_id(descendants[-1]) == workload
    assert build_sizing_policy(view, vpa, workload).hpas == (hpa,)
