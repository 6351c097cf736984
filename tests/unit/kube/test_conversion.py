"""Conversion of API objects to their stored forms."""

import msgspec
import pytest

from tests.harness import objects
from trimtab.api.annotations import EXEMPT, UNREADABLE, is_annotation_enabled
from trimtab.api.autoscaling import StartupBoost
from trimtab.api.hpa import HpaScaling
from trimtab.api.objects import HostPort, Resources, SelectorRequirement, WorkloadId
from trimtab.api.records import AnyObject
from trimtab.cluster.selectors import build_selector, match_selector
from trimtab.kube.conversion import convert_dict
from trimtab.units import GIB, MIB

NOON, NOON_S = "2026-01-01T12:00:00Z", 1767268800.0


def convert_and_round_trip(item, *, metadata=None, **parts):
    converted = convert_dict({**item, "metadata": item["metadata"] | (metadata or {}), **parts})
    assert msgspec.json.decode(msgspec.json.encode(converted), type=AnyObject) == converted
    return converted


def test_replicas_share_spec_despite_different_nodes_and_claims():
    first_pod, second_pod = (
        convert_and_round_trip(
            objects.build_pod(
                name, nodeName=name, volumes=[{"name": name, "persistentVolumeClaim": {"claimName": name}}]
            )
        )
        for name in "ab"
    )
    assert first_pod.spec is second_pod.spec
    assert (second_pod.node, second_pod.pvc_names, second_pod.spec.node_name) == ("b", ("b",), "")


def test_template_receives_pod_defaults():
    app = objects.build_container(
        cpu=None, memory=None, limits={"cpu": 0.5, "nvidia.com/gpu": 1}, ports=[{"containerPort": 80}]
    )
    init_containers = [objects.build_container("setup"), objects.build_sidecar()]
    template = convert_and_round_trip(
        objects.build_deployment(containers=[app], initContainers=init_containers, hostNetwork=True)
    ).template
    assert [container.role for container in template.containers] == ["init", "sidecar", "app"]
    app_container = template.containers[-1]
    assert (app_container.requests, app_container.other_requests) == (Resources(500), (("nvidia.com/gpu", 1),))
    assert app_container.host_ports == (HostPort(80),)


def test_admission_pod_may_have_no_name_and_null_fields():
    metadata = {"generateName": "web-", "creationTimestamp": None, "labels": None}
    pod = convert_dict(
        {"kind": "Pod", "metadata": metadata, "spec": objects.build_pod_spec(affinity=None, tolerations=None)}
    )
    assert (pod.name, pod.phase, pod.ready, pod.annotations) == ("", "Pending", False, {})
    assert pod.spec.containers[0].requests == Resources(100, 128 * MIB)


def test_empty_selector_differs_from_missing_selector():
    assert convert_and_round_trip(objects.build_pdb(selector={})).selector == ()
    assert convert_and_round_trip(objects.build_pdb(selector=None)).selector is None


def test_container_status_keeps_only_differences_from_spec():
    spec_amounts = {"cpu": "0.1", "memory": "128Mi"}
    actuated_status = {"name": "app", "allocatedResources": spec_amounts, "resources": {"requests": spec_amounts}}
    assert (
        convert_and_round_trip(
            objects.build_pod("a"), status={"containerStatuses": [actuated_status]}
        ).container_statuses
        == ()
    )
    lagging_status = actuated_status | {"resources": {"requests": {"cpu": "50m", "memory": "128Mi"}}}
    resize_condition = {
        "type": "PodResizePending",
        "status": "True",
        "reason": "Infeasible",
        "lastTransitionTime": NOON,
    }
    pod = convert_and_round_trip(
        objects.build_pod("a"), status={"containerStatuses": [lagging_status], "conditions": [resize_condition]}
    )
    assert (pod.resize_status, pod.resize_since_s) == ("Infeasible", NOON_S)
    assert (pod.container_statuses[0].requests, pod.container_statuses[0].allocated) == (Resources(50, 128 * MIB), None)


def test_container_messages_and_urls_are_removed():
    crashed_status = {"name": "app", "state": {"waiting": {"reason": "CrashLoopBackOff", "message": "hunter2"}}}
    unschedulable_condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    unschedulable_condition["message"] = "no capacity, see https://me:hunter2@extender.invalid/fit"
    pod = convert_and_round_trip(
        objects.build_pod("a"),
        status={"message": "hunter2", "containerStatuses": [crashed_status], "conditions": [unschedulable_condition]},
    )
    assert pod.unschedulable_message == "no capacity, see [address]"
    assert "hunter2" not in repr(pod)


REVISIONS = {"currentRevision": "1", "updateRevision": "2"}


@pytest.mark.parametrize(
    ("build_workload", "status", "expected_rolling_out"),
    [
        (objects.build_deployment, {"replicas": 3, "updatedReplicas": 3, "readyReplicas": 2}, False),
        (objects.build_deployment, {"replicas": 2, "updatedReplicas": 2}, False),
        (objects.build_deployment, {"replicas": 4, "updatedReplicas": 3}, True),
        (objects.build_deployment, {"replicas": 3}, True),
        (objects.build_deployment, {"replicas": 3, "updatedReplicas": 3, "observedGeneration": 1}, True),
        (objects.build_stateful_set, {"replicas": 3, "updatedReplicas": 1, **REVISIONS}, True),
        (objects.build_stateful_set, {"replicas": 3, "updatedReplicas": 3, **REVISIONS}, False),
        (objects.build_stateful_set, {"replicas": 3, "updatedReplicas": 2, **REVISIONS, "currentRevision": "2"}, False),
        (objects.build_daemon_set, {"currentNumberScheduled": 3, "updatedNumberScheduled": 2}, True),
        (
            objects.build_daemon_set,
            {"desiredNumberScheduled": 3, "currentNumberScheduled": 2, "updatedNumberScheduled": 2},
            False,
        ),
    ],
)
def test_rollout_requires_outdated_pods(build_workload, status, expected_rolling_out):
    workload = convert_and_round_trip(
        build_workload(replicas=3), metadata={"generation": 2}, status={"observedGeneration": 2, **status}
    )
    assert workload.is_rolling_out is expected_rolling_out


def test_cron_job_selector_uses_template_labels():
    cron_job = convert_and_round_trip(objects.build_cron_job())
    assert (cron_job.selector, cron_job.replicas) == (build_selector(labels={"app": "batch"}), None)


@pytest.mark.parametrize(
    ("node_labels", "expected_match"),
    [
        ({objects.ZONE: "b", "disk": "ssd"}, True),
        ({"failure-domain.beta.kubernetes.io/zone": "a", "disk": "ssd"}, True),
        ({"disk": "ssd"}, True),
        ({objects.ZONE: "c", "disk": "ssd"}, False),
        ({objects.ZONE: "a"}, False),
    ],
)
def test_volume_requires_both_zone_labels_and_node_affinity(node_labels, expected_match):
    term = {"matchExpressions": [{"key": "disk", "operator": "In", "values": ["ssd"]}]}
    metadata = {"name": "v", "labels": {"failure-domain.beta.kubernetes.io/zone": "a__b"}}
    spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": [term, {}]}}}
    volume = convert_and_round_trip({"kind": "PersistentVolume", "metadata": metadata, "spec": spec})
    assert (
        any(match_selector(term.match_expressions, node_labels) for term in volume.required_node_affinity)
        is expected_match
    )


def test_vpa_accepts_target_ref_or_selector():
    policy = {"containerName": "*", "maxAllowed": {"memory": "1Gi"}, "controlledResources": ["memory"]}
    boost = {"cpu": {"type": "Quantity", "quantity": "2", "durationSeconds": 30}}
    target_vpa = convert_and_round_trip(objects.build_vpa(mode="Auto", policies=[policy], startupBoost=boost))
    assert (target_vpa.target, target_vpa.update_mode, target_vpa.validation_error) == (
        WorkloadId("default", "Deployment", "web"),
        "Recreate",
        "",
    )
    assert (
        target_vpa.get_container_policy("app").max_allowed,
        target_vpa.get_container_policy("app").controlled_resources,
    ) == (
        Resources(None, GIB),
        ("memory",),
    )
    assert target_vpa.startup_boost == StartupBoost(quantity_millicores=2000, duration_s=30)
    selector_vpa = convert_and_round_trip(objects.build_vpa(), spec={"selector": {"matchLabels": {"app": "web"}}})
    assert (selector_vpa.target, selector_vpa.selector) == (None, build_selector(labels={"app": "web"}))


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"mode": "Sometimes"}, "updateMode must be one of"),
        ({"updatePolicy": {"minReplicas": 0}}, "minReplicas must be at least 1"),
        ({"updatePolicy": {"minReplicas": "two"}}, "spec.updatePolicy.minReplicas"),
        ({"recommenders": [{"name": "a"}, {"name": "b"}]}, "only one recommender"),
        ({"targetRef": None}, "targetRef is required"),
        ({"policies": [{"mode": "Off"}]}, "needs a containerName"),
        ({"policies": [{"containerName": "*", "minAllowed": {"cpu": 2}, "maxAllowed": {"cpu": 1}}]}, "is below"),
        ({"policies": [{"containerName": "*", "minAllowed": {"memory": "100m"}}]}, "not a whole number of bytes"),
        ({"policies": [{"containerName": "*", "maxAllowed": {"memory": "1GB"}}]}, "'1GB' is not a quantity"),
        ({"policies": [{"containerName": "*", "controlledResources": ["gpu"]}]}, "controlledResources"),
        ({"startupBoost": {"cpu": {"type": "Factor", "quantity": 1}}}, "needs a factor"),
    ],
)
def test_invalid_vpa_spec_sets_mode_off_and_validation_error(options, expected_error):
    autoscaler = convert_and_round_trip(objects.build_vpa(**options))
    assert autoscaler.update_mode == "Off"
    assert expected_error in autoscaler.validation_error


def test_hpa_keeps_only_utilization_metrics():
    absolute_metric = {"type": "Resource", "resource": {"name": "cpu", "target": {"averageValue": "1"}}}
    container_metric = {
        "containerResource": {"name": "memory", "container": "app", "target": {"averageUtilization": 80}}
    }
    assert convert_and_round_trip(
        objects.build_hpa(metrics=[absolute_metric, container_metric])
    ).utilization_metrics == (("memory", "app"),)
    assert convert_and_round_trip(objects.build_hpa(metrics=[])).utilization_metrics == (("cpu", ""),)


def test_hpa_scaling_has_bounds_targets_and_tolerances():
    cpu_metric = {"containerResource": {"name": "cpu", "container": "app", "target": {"averageUtilization": 60}}}
    queue_metric = {"external": {"metric": {"name": "queue"}, "target": {"averageValue": "5"}}}
    behavior = {"scaleUp": {"tolerance": "50m"}, "scaleDown": {"stabilizationWindowSeconds": 60}}
    hpa = objects.build_hpa(metrics=[cpu_metric, queue_metric], minReplicas=3, behavior=behavior)
    assert convert_and_round_trip(hpa).scaling == HpaScaling(3, 10, (("app", 60),), True, 0.05, 0.1)
    assert convert_and_round_trip(objects.build_hpa(metrics=[])).scaling == HpaScaling(1, 10, (("", 80),))
    assert convert_and_round_trip(objects.build_hpa(resource="memory")).scaling is None


def test_quota_uses_millicores_and_minimum_of_spec_and_status():
    item = objects.build_resource_quota(hard={"requests.cpu": "4", "pods": "9"}, scopes=["NotTerminating"])
    quota = convert_and_round_trip(item, status={"hard": {"requests.cpu": "2"}, "used": {"requests.cpu": "1500m"}})
    assert (quota.hard, quota.used) == ({"requests.cpu": 2000, "pods": 9}, {"requests.cpu": 1500})
    assert quota.scopes == (SelectorRequirement("NotTerminating", "Exists"),)


def test_unreadable_object_yields_conservative_placeholder():
    pod = convert_and_round_trip(objects.build_pod("a", cpu="lots", nodeName="n"))
    assert (pod.node, pod.ready, is_annotation_enabled(pod.annotations, EXEMPT)) == ("n", False, True)
    assert "'lots' is not a quantity" in pod.annotations[UNREADABLE]
    budget = convert_and_round_trip(objects.build_pdb(minAvailable="most"))
    assert (budget.selector, budget.max_unavailable, budget.disruptions_allowed) == ((), 0, 0)
    assert convert_and_round_trip(objects.build_node("n", cpu="lots")).cordoned
    assert convert_and_round_trip(objects.build_deployment(replicas="many")).is_rolling_out


@pytest.mark.parametrize(("version", "kind"), [("v1", "Secret"), ("longhorn.io/v1beta2", "Node")])
def test_unsupported_kinds_and_groups_are_skipped(version, kind):
    assert convert_dict({"apiVersion": version, "kind": kind, "metadata": {"name": "x"}}) is None
