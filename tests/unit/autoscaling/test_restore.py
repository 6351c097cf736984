"""Which sizes `trimtab restore` returns to, and which changes need a restart."""

import orjson
import pytest
from msgspec import Raw
from msgspec.structs import replace

from tests.support.api_builders import build_deployment
from tests.support.sizing_fixture import (
    build_app_sizes,
    build_container,
    get_container_sizes,
    parse_resources,
)
from trimtab.api.objects import ContainerStatus, PodSpec
from trimtab.api.policy import LimitRange, LimitRangeItem
from trimtab.autoscaling.restore import (
    RESTORE_STEPS,
    find_changed_fields,
    find_original_sizes,
    find_restart_reason,
    format_changes,
    plan_resize,
)
from trimtab.cluster.original_resources import encode_originals_annotation
from trimtab.cluster.pod_resources import ResizedFields, SizeField
from trimtab.cluster.view import ClusterView
from trimtab.kube.field_managers import get_resized_fields, get_restore_time_s

CPU_REQUEST, MEMORY_REQUEST = SizeField("app", "requests", "cpu"), SizeField("app", "requests", "memory")
MEMORY_LIMIT = SizeField("app", "limits", "memory")


def build_pod(template, current, *, admitted_from=None, by_trimtab=(), by_others=(), objects=(), **fields):
    """Return a pod with the containers `current`, and its original sizes."""
    *owners, pod = build_deployment("a1", template=PodSpec(tuple(template)))
    spec = PodSpec(tuple(current))
    annotations = encode_originals_annotation(PodSpec(tuple(admitted_from)), spec, spec) if admitted_from else {}
    pod = replace(pod, spec=spec, annotations=annotations, **fields)
    resized_fields = ResizedFields(frozenset(by_trimtab), frozenset(by_others))
    return pod, find_original_sizes(ClusterView.from_objects([*owners, pod, *objects]), pod, resized_fields)


def build_admitted_pod(original, current, **fields):
    return build_pod([original], [current], admitted_from=[original], **fields)


def get_planned_sizes(pod, originals, *steps):
    return get_container_sizes(replace(pod, spec=plan_resize(pod, originals, *steps)))


def test_unmodified_size_is_kept():
    assert find_changed_fields(*build_pod([build_container("100m/128Mi")], [build_container("300m/1Gi")])) == []


def test_in_place_resize_returns_to_template_with_defaults():
    limit_range = LimitRange(
        name="defaults",
        namespace="shop",
        container_limits=(LimitRangeItem(default_requests=parse_resources("50m/64Mi")),),
    )
    pod, originals = build_pod(
        [build_container("-/128Mi")], [build_container("300m/1Gi")], by_trimtab=[CPU_REQUEST], objects=[limit_range]
    )
    assert get_planned_sizes(pod, originals) == build_app_sizes("50m/1Gi")
    assert format_changes(pod, originals) == "app CPU request 300m -> 50m"
    assert find_restart_reason(pod, originals) is None


def test_annotation_restores_injected_sidecar_and_earlier_webhook_size():
    original_containers = [build_container("200m/128Mi"), build_container("10m/32Mi", name="proxy")]
    current = [build_container("400m/128Mi"), build_container("80m/64Mi", name="proxy")]
    pod, originals = build_pod(
        [build_container("100m/128Mi")], current, admitted_from=original_containers, by_trimtab=[CPU_REQUEST]
    )
    assert plan_resize(pod, originals).containers == tuple(original_containers)


def test_manual_resize_is_kept():
    pod, originals = build_admitted_pod(
        build_container("100m/128Mi"), build_container("400m/2Gi"), by_others=[MEMORY_REQUEST]
    )
    assert get_planned_sizes(pod, originals) == build_app_sizes("100m/2Gi")
    assert find_restart_reason(pod, originals) is None


def test_injected_sidecar_resized_in_place_has_unknown_original():
    current = [build_container("100m/128Mi"), build_container("80m/64Mi", name="proxy")]
    pod, originals = build_pod(current[:1], current, by_trimtab=[SizeField("proxy", "requests", "cpu")])
    assert plan_resize(pod, originals) == pod.spec
    assert find_restart_reason(pod, originals) == "no template declares container proxy"
    assert format_changes(pod, originals) == "proxy CPU request 80m -> unknown"


@pytest.mark.parametrize(
    ("original", "current", "expected", "reason"),
    [
        (("100m/128Mi", "-/256Mi"), ("400m/512Mi", "-/1Gi"), ("100m/128Mi", "-/1Gi"), "memory limit is never lowered"),
        (("1/1Gi", "1/1Gi"), ("2/2Gi", "2/2Gi"), ("1/2Gi", "1/2Gi"), "memory limit is never lowered"),
        (("100m/-", "-/-"), ("400m/512Mi", "-/-"), ("100m/512Mi", "-/-"), "cannot be removed"),
        (("-/-", "-/-"), ("400m/512Mi", "-/-"), ("400m/512Mi", "-/-"), "cannot be removed"),
        (("100m/128Mi", "1/1Gi"), ("1/1Gi", "1/1Gi"), ("1/1Gi", "1/1Gi"), "QoS class would change from Guaranteed"),
        (("1/1Gi", "1/1Gi"), ("500m/512Mi", "1/1Gi"), ("500m/1Gi", "1/1Gi"), "QoS class would change from Burstable"),
        (("2/4Gi", "2/4Gi"), ("1/1Gi", "1/1Gi"), ("2/4Gi", "2/4Gi"), None),
        (("100m/1Gi", "1/4Gi"), ("400m/200Mi", "4/800Mi"), ("100m/1Gi", "1/4Gi"), None),
    ],
)
def test_pod_is_restored_in_place_where_possible(original, current, expected, reason):
    pod, originals = build_admitted_pod(build_container(*original), build_container(*current))
    assert get_planned_sizes(pod, originals) == build_app_sizes(*expected)
    assert reason in find_restart_reason(pod, originals) if reason else find_restart_reason(pod, originals) is None


def test_resource_with_restart_container_policy_is_not_resized():
    policy = {"restart_on_resize": ("memory",)}
    pod, originals = build_admitted_pod(
        build_container("100m/128Mi", **policy), build_container("400m/512Mi", **policy)
    )
    assert get_planned_sizes(pod, originals) == build_app_sizes("100m/512Mi")
    assert "RestartContainer" in find_restart_reason(pod, originals)


def test_original_request_above_manual_limit_is_not_applied():
    pod, originals = build_admitted_pod(
        build_container("1/2Gi", "-/4Gi"), build_container("1/512Mi", "-/1Gi"), by_others=[MEMORY_LIMIT]
    )
    assert get_planned_sizes(pod, originals) == build_app_sizes("1/512Mi", "-/1Gi")
    assert find_restart_reason(pod, originals) == "the app memory request would exceed its limit"


def test_unapplied_limit_is_lowered_in_place():
    original, current = build_container("100m/128Mi", "-/256Mi"), build_container("100m/32Gi", "-/64Gi")
    status = ContainerStatus("app", requests=original.requests, limits=original.limits)
    for fields in ({"node": ""}, {"resize_status": "Infeasible", "container_statuses": (status,)}):
        pod, originals = build_admitted_pod(original, current, **fields)
        assert get_planned_sizes(pod, originals) == build_app_sizes("100m/128Mi", "-/256Mi")
        assert find_restart_reason(pod, originals) is None


def test_steps_without_request_increase_come_first():
    pod, originals = build_admitted_pod(build_container("100m/1Gi", "-/4Gi"), build_container("400m/200Mi", "-/800Mi"))
    assert get_planned_sizes(pod, originals, RESTORE_STEPS[:2]) == build_app_sizes("100m/200Mi", "-/4Gi")


@pytest.mark.parametrize(
    ("resize_status", "running_requests", "expected"),
    [
        ("Deferred", "50m/128Mi", "the kubelet answered Deferred"),
        ("Infeasible", "50m/128Mi", "the kubelet answered Infeasible"),
        ("InProgress", "50m/128Mi", None),
        ("Infeasible", "400m/128Mi", "the kubelet answered Infeasible"),
    ],
)
def test_resize_refused_by_kubelet_requires_restart(resize_status, running_requests, expected):
    containers, statuses = (
        [build_container("100m/128Mi")],
        (ContainerStatus("app", requests=parse_resources(running_requests)),),
    )
    pod, originals = build_pod(
        containers, containers, by_trimtab=[CPU_REQUEST], resize_status=resize_status, container_statuses=statuses
    )
    assert find_changed_fields(pod, originals) == [CPU_REQUEST]
    assert find_restart_reason(pod, originals) == expected


def test_rejection_counts_only_with_remaining_resize():
    original = build_container("100m/128Mi")
    assert find_restart_reason(*build_admitted_pod(original, build_container("1/128Mi")), "no API") == "no API"
    assert find_restart_reason(*build_admitted_pod(original, original), "no API") is None


def test_managed_fields_distinguish_trimtab_from_other_managers():
    def build_entry(manager, subresource, requirement, resource):
        resources = {"f:resources": {f"f:{requirement}": {f"f:{resource}": {}}}}
        fields = {"f:spec": {"f:containers": {'k:{"name":"app"}': resources}}}
        return {"manager": manager, "subresource": subresource, "time": "1970-01-01T00:01:00Z", "fieldsV1": fields}

    entries = [
        build_entry("kube-controller-manager", "", "limits", "cpu"),
        build_entry("trimtab", "resize", "requests", "cpu"),
        build_entry("trimtab-restore", "resize", "requests", "memory"),
        build_entry("kubectl-patch", "resize", "limits", "memory"),
    ]
    metadata = Raw(orjson.dumps({"managedFields": entries}))
    assert get_resized_fields(metadata) == ({CPU_REQUEST, MEMORY_REQUEST}, {MEMORY_LIMIT})
    assert (get_restore_time_s(metadata), get_restore_time_s(Raw(b"{}"))) == (60, None)
