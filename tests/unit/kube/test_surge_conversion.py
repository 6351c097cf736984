"""The fields of Deployments and pods on which a surge depends."""

import pytest

from tests.harness import objects
from trimtab.api.objects import Owner
from trimtab.cluster.release import build_release_patch
from trimtab.kube.conversion import convert_dict


@pytest.mark.parametrize(
    ("strategy", "expected_count"),
    [
        ({}, 3),
        ({"type": "Recreate"}, 0),
        ({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0}}, 0),
        ({"rollingUpdate": {"maxSurge": "0%"}}, 0),
        ({"rollingUpdate": {"maxSurge": "1%"}}, 1),
        ({"rollingUpdate": {"maxSurge": 4}}, 4),
    ],
)
def test_max_surge_is_resolved_to_pods(strategy, expected_count):
    assert convert_dict(objects.build_deployment(replicas=10, spec={"strategy": strategy})).max_surge == expected_count


@pytest.mark.parametrize(
    ("metadata", "is_released"),
    [
        ({}, True),
        ({"uid": "copy"}, False),
        ({"labels": {"pod-template-hash": "abc"}}, False),
        ({"annotations": {"trimtab.io/released": "[]"}}, False),
    ],
)
def test_released_pod_keeps_its_owner_only_with_own_valid_marker(metadata, is_released):
    raw_pod = objects.build_pod("web-abc-1", labels={"pod-template-hash": "abc"})
    owner_reference = {"kind": "ReplicaSet", "name": "web-abc", "uid": "rs", "controller": True}
    raw_pod["metadata"] |= {"uid": "original", "ownerReferences": [owner_reference]}
    annotations = build_release_patch(convert_dict(raw_pod), 0.0)["metadata"]["annotations"]
    raw_pod["metadata"] |= {"labels": {}, "ownerReferences": [], "annotations": annotations} | metadata
    pod = convert_dict(raw_pod)
    assert pod.is_released == is_released
    assert pod.owner == (Owner("ReplicaSet", "web-abc", "rs") if is_released else None)
