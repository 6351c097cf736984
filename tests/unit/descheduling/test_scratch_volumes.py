"""Which local volumes protect a pod from a move."""

import json

import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import build_deployment, build_nodes, build_pod_spec, build_spread_constraint
from tests.support.spread_planning import compute_report, update_pods
from trimtab.descheduling.policy_file import parse_policy
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab.kube.conversion import convert_dict

SAFE_VOLUMES_ANNOTATION = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
EMPTY_DIR = {"name": "work", "emptyDir": {}}
HOST_PATH = {"name": "host", "hostPath": {"path": "/tmp"}}


def build_pod(volumes, *mount_paths, annotations=None, **options):
    mounts = [{"name": volumes[0]["name"], "mountPath": path} for path in mount_paths]
    containers = [objects.build_container(volumeMounts=mounts or None)]
    options |= {"containers": containers, "volumes": volumes, "constraints": [objects.build_spread_constraint()]}
    return convert_dict(objects.build_pod("web", annotations=annotations, **options))


def is_movable(pod, template=None, policy=REBALANCE_POLICY):
    deployment = build_deployment("a1 a2 b1", template=template or pod.spec)
    deployment = update_pods(deployment, spec=pod.spec, annotations=pod.annotations)
    return bool(compute_report(*build_nodes(), *deployment, policy=policy, now_s=600.0).moves)


@pytest.mark.parametrize(
    "pod",
    [
        build_pod([{"name": "work", "emptyDir": {"medium": "Memory"}}], "/data"),
        build_pod([EMPTY_DIR], "/tmp", "/var/tmp/", "/run/lock", "/var/run/app", "/var/cache/nginx"),
        build_pod([EMPTY_DIR]),
        build_pod([EMPTY_DIR], "/data", annotations={SAFE_VOLUMES_ANNOTATION: "other, work"}),
    ],
)
def test_scratch_volume_protects_only_under_policy_file(pod):
    assert is_movable(pod)
    assert not is_movable(pod, policy=parse_policy(json.dumps(objects.build_descheduler_policy())))


INIT_CONTAINER = objects.build_container("init", volumeMounts=[{"name": "work", "mountPath": "/data"}])


@pytest.mark.parametrize(
    "pod",
    [
        build_pod([EMPTY_DIR], "/tmp", "/data"),
        build_pod([EMPTY_DIR], "/tmpdata"),
        build_pod([EMPTY_DIR], "/tmp/../data"),
        build_pod([EMPTY_DIR], "/tmp", initContainers=[INIT_CONTAINER]),
        build_pod([EMPTY_DIR], "/data", annotations={SAFE_VOLUMES_ANNOTATION: "workspace"}),
        build_pod([EMPTY_DIR, HOST_PATH], "/tmp", annotations={SAFE_VOLUMES_ANNOTATION: "host"}),
    ],
)
def test_non_scratch_volume_protects_pod(pod):
    assert not is_movable(pod)


def test_empty_dir_is_scratch_if_absent_from_template():
    pod = build_pod([EMPTY_DIR], "/etc/istio/proxy")
    assert is_movable(pod, build_pod([]).spec)
    assert not is_movable(pod, build_pod([EMPTY_DIR], "/tmp").spec)
    assert not is_movable(build_pod([HOST_PATH], "/tmp"), build_pod([]).spec)


def test_spec_without_volume_details_protects_pod():
    legacy_spec = build_pod_spec(topology_spread_constraints=(build_spread_constraint(),), has_local_storage=True)
    pod = build_pod([EMPTY_DIR], "/data")
    assert not is_movable(replace(pod, spec=legacy_spec), build_pod([]).spec)
    assert not is_movable(pod, legacy_spec)


def test_replicas_share_spec_despite_different_token_volumes():
    first_pod, second_pod = (
        build_pod([{"name": volume_name, "projected": {}}, EMPTY_DIR], "/var/run/token")
        for volume_name in ("token-a", "token-b")
    )
    assert first_pod.spec is second_pod.spec
