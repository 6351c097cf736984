"""How LimitRanges, ResourceQuotas and node sizes constrain the size of a pod."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, ZONE, build_node, build_replica
from tests.support.sizing_fixture import (
    NOW_S,
    PRESERVE_RATIO_POLICIES,
    SizingFixture,
    build_app_sizes,
    build_container,
    build_container_recommendation,
    get_container_sizes,
    parse_resources,
)
from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.objects import (
    NodeAffinityTerm,
    Owner,
    PersistentVolumeClaim,
    PodSpec,
    SelectorRequirement,
)
from trimtab.api.policy import LimitRange, LimitRangeItem, ResourceQuota
from trimtab.cluster.selectors import build_selector
from trimtab.units import GIB, MIB


def build_limit_range(**items):
    return LimitRange(name="limits", namespace="shop", **{field_name: (item,) for field_name, item in items.items()})


def build_quota(hard_gib, used_gib, name="requests.memory", **fields):
    hard, used = {name: int(hard_gib * GIB)}, {name: int(used_gib * GIB)}
    return ResourceQuota(name="team", namespace="shop", hard=hard, used=used, **fields)


def sum_memory_mib(pod, field):
    return sum(getattr(container, field).memory_bytes for container in pod.spec.containers) / MIB


def test_container_limit_range_scales_request_and_limit():
    limit_range = build_limit_range(
        container_limits=LimitRangeItem(minimum=parse_resources("50m/-"), maximum=parse_resources("-/1Gi"))
    )
    fixture = SizingFixture(
        build_container("100m/100Mi", "200m/200Mi"),
        extra_objects=[limit_range],
        container_policies=PRESERVE_RATIO_POLICIES,
    )
    fixture.send_recommendation(build_container_recommendation("10m/2Gi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("50m/512Mi", "100m/1Gi")


def test_max_ratio_raises_request_with_limit():
    limit_range = build_limit_range(container_limits=LimitRangeItem(max_ratio=(("cpu", 2.0),)))
    fixture = SizingFixture(
        build_container("1/1Gi", "2/-"), extra_objects=[limit_range], container_policies=PRESERVE_RATIO_POLICIES
    )
    fixture.send_recommendation(build_container_recommendation("100m/1Gi", peak="1500m/-"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("750m/1Gi", "1500m/-")


def test_pod_limit_range_caps_total_limit():
    containers = [build_container("100m/512Mi", "-/1Gi", name) for name in ("app", "proxy")]
    fixture = SizingFixture(
        *containers, extra_objects=[build_limit_range(pod_limits=LimitRangeItem(maximum=parse_resources("-/4Gi")))]
    )
    fixture.send_recommendation(
        build_container_recommendation("100m/2Gi"), build_container_recommendation("100m/2Gi", "proxy")
    )
    pod = fixture.admit_new_pod()
    assert 4090 <= sum_memory_mib(pod, "limits") <= 4096


def test_pod_limit_range_floors_total_request():
    fixture = SizingFixture(
        build_container("1/1Gi"),
        extra_objects=[build_limit_range(pod_limits=LimitRangeItem(minimum=parse_resources("500m/-")))],
    )
    fixture.send_recommendation(build_container_recommendation("100m/300Mi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("500m/300Mi")


def test_oversized_target_blocks_eviction_and_caps_new_pods():
    small_nodes = [build_node(name, memory_bytes=7 * GIB) for name in "a1 a2 b1 b2 c1 c2".split()]  # noqa: SIM905
    fixture = SizingFixture(
        build_container("100m/1Gi"), build_container("100m/1Gi", name="cache"), extra_objects=small_nodes
    )
    fixture.send_recommendation(
        build_container_recommendation("100m/5Gi"), build_container_recommendation("100m/5Gi", "cache")
    )
    assert 7000 < sum_memory_mib(fixture.admit_new_pod(), "requests") <= 7168
    assert fixture.evaluate_resize().code == "node-size"
    assert "the largest has 4 cores of CPU and 7Gi" in fixture.sizer.diagnose_vpa(fixture.vpa, NOW_S).reason


def test_node_size_uses_eligible_nodes_less_daemon_requests():
    daemon_pod = build_replica(
        "agent", "a1", template=PodSpec((build_container("-/2Gi"),)), owner=Owner("DaemonSet", "agent", "ds")
    )
    spec_fields = {"node_selector": build_selector(labels={ZONE: "a"})}
    fixture = SizingFixture(
        build_container("100m/1Gi"),
        spec_fields=spec_fields,
        extra_objects=[build_node("z1", memory_bytes=64 * GIB), daemon_pod],
    )
    fixture.view.store_object("Node", "", "a2", None)
    fixture.send_recommendation(build_container_recommendation("100m/30Gi"))
    assert 14300 < sum_memory_mib(fixture.admit_new_pod(), "requests") <= 14 * 1024
    fixture.put_object(build_node("a3", memory_bytes=32 * GIB))
    assert sum_memory_mib(fixture.admit_new_pod(), "requests") == 30 * 1024


def test_daemon_pod_is_capped_by_own_node():
    node_affinity = (NodeAffinityTerm(match_fields=(SelectorRequirement("metadata.name", "In", ("z1",)),)),)
    fixture = SizingFixture(
        build_container("100m/1Gi"),
        spec_fields={"required_node_affinity": node_affinity},
        extra_objects=[build_node("z1", memory_bytes=2 * GIB)],
    )
    fixture.send_recommendation(build_container_recommendation("100m/3Gi"))
    assert 2040 < sum_memory_mib(fixture.admit_new_pod(), "requests") <= 2048


def test_node_fit_counts_sidecars_and_skips_init_containers():
    init_containers = (
        build_container("1/1Gi", name="setup", role="init"),
        build_container("-/1Gi", name="mesh", role="sidecar"),
    )
    fixture = SizingFixture(*init_containers, build_container("1/1Gi"))
    fixture.send_recommendation(
        build_container_recommendation("1/2Gi"),
        build_container_recommendation("50m/64Mi", "mesh"),
        build_container_recommendation("2/2Gi", "setup"),
    )
    sizes = get_container_sizes(fixture.admit_new_pod())
    assert (sizes["mesh"][0], sizes["setup"][0]) == (parse_resources("50m/64Mi"), parse_resources("1/1Gi"))
    fixture.send_recommendation(
        build_container_recommendation("1/10Gi"), build_container_recommendation("50m/10Gi", "mesh")
    )
    assert fixture.evaluate_resize().code == "node-size"


def test_insufficient_quota_blocks_eviction():
    fixture = SizingFixture(build_container("100m/1Gi"), extra_objects=[build_quota(4, 3)])
    fixture.send_recommendation(build_container_recommendation("100m/3Gi"))
    assert fixture.evaluate_resize().code == "quota"
    assert "needs 2Gi more of requests.memory, and ResourceQuota team has 1Gi left" in fixture.evaluate_resize().reason
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("100m/1Gi")


def test_replacement_reuses_quota_of_victim():
    fixture = SizingFixture(build_container("100m/1Gi"), extra_objects=[build_quota(4, 3)])
    fixture.send_recommendation(build_container_recommendation("100m/2Gi"))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("100m/2Gi")


def test_scale_up_reserves_quota_for_missing_replicas():
    fixture = SizingFixture(build_container("100m/1Gi"), extra_objects=[build_quota(9, 3)])
    fixture.send_recommendation(build_container_recommendation("100m/3Gi"))
    fixture.put_object(replace(fixture.view.get_workload(WEB), replicas=7))
    assert sum_memory_mib(fixture.admit_new_pod(), "requests") == 1536


def test_quota_of_other_scope_is_ignored():
    scoped_quota = build_quota(1, 1, scopes=(SelectorRequirement("PriorityClass", "In", ("batch",)),))
    fixture = SizingFixture(build_container("100m/1Gi"), extra_objects=[scoped_quota])
    fixture.send_recommendation(build_container_recommendation("100m/3Gi"))
    assert get_container_sizes(fixture.evaluate_resize()) == build_app_sizes("100m/3Gi")


def test_best_effort_pod_stays_outside_full_quota():
    full_quota = build_quota(0, 0, "pods", scopes=(SelectorRequirement("NotBestEffort", "Exists"),))
    fixture = SizingFixture(build_container("-/-"), extra_objects=[full_quota])
    fixture.send_recommendation(build_container_recommendation("100m/1Gi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("-/-")


def test_reinvocation_accounts_for_injected_sidecar():
    fixture = SizingFixture(
        build_container("100m/1Gi", "-/1Gi"),
        extra_objects=[build_limit_range(pod_limits=LimitRangeItem(maximum=parse_resources("-/4Gi")))],
    )
    admitted_pod = fixture.send_recommendation(build_container_recommendation("100m/4Gi")).admit_new_pod()
    injected_spec = replace(
        admitted_pod.spec, containers=(*admitted_pod.spec.containers, build_container("-/1Gi", "-/1Gi", "mesh"))
    )
    assert 4090 <= sum_memory_mib(fixture.sizer.mutate_pod(replace(admitted_pod, spec=injected_spec)), "limits") <= 4096


@pytest.mark.parametrize("binding_fields", [{"node": "small"}, {"pvc_names": ("data",)}])
def test_bound_pod_is_capped_by_its_node(binding_fields):
    node_affinity = (NodeAffinityTerm((SelectorRequirement(ZONE, "In", ("s",)),)),)
    volume_objects = (
        PersistentVolume(name="disk", required_node_affinity=node_affinity),
        PersistentVolumeClaim(name="data", namespace="shop", volume_name="disk"),
    )
    fixture = SizingFixture(
        build_container("1/1Gi"), extra_objects=[build_node("small", memory_bytes=2 * GIB), *volume_objects]
    )
    fixture.send_recommendation(build_container_recommendation("1/8Gi"))
    assert get_container_sizes(fixture.admit_new_pod()) == build_app_sizes("1/8Gi")
    assert get_container_sizes(
        fixture.sizer.mutate_pod(replace(fixture.pod, **{"name": "", "node": "", **binding_fields}))
    ) == build_app_sizes("1/2Gi")
