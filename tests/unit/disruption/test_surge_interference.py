"""Surges during which a user, a controller or the API server changes the conditions."""

import asyncio
from types import SimpleNamespace

import orjson
import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.disruption_scenarios import build_web_pdb
from tests.support.surge_cluster import assert_rolled_back, build_resize_cluster, start_surge
from trimtab.api.annotations import PAUSED, RELEASED
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.release import build_release_patch
from trimtab.kube.conversion import convert_dict
from trimtab.kube.responses import ApiResponse
from trimtab_evictor.cluster_client import KubeCluster


@pytest.mark.parametrize("max_unavailable", [0, "0%"])
def test_pdb_with_zero_max_unavailable_added_midway_causes_rollback(max_unavailable):
    cluster = start_surge(build_resize_cluster(), ready_after_s=5)
    cluster.put_object(replace(build_web_pdb(1), max_unavailable=max_unavailable))
    assert_rolled_back(cluster.run(15))
    assert cluster.list_action_codes("abandoned") == ["pdb"]


def test_max_surge_set_to_zero_midway_causes_rollback():
    cluster = start_surge(build_resize_cluster())
    cluster.update_workload("Deployment", "web", max_surge=0)
    assert_rolled_back(cluster.run(5))


@pytest.mark.parametrize("delay_s", [0, 3])
def test_label_restored_by_another_controller_starts_backoff(delay_s):
    cluster = build_resize_cluster()
    cluster.ready_after_s = 1000
    for _ in range(200):
        for pod in cluster.run(1).list_released_pods():
            labels = pod.labels | {"pod-template-hash": "1"}
            cluster.run(delay_s).put_object(replace(pod, labels=labels, is_released=False))
    assert cluster.list_call_verbs() == ["release"]


def test_rollback_waits_until_ready_replacement_has_deletion_cost():
    cluster = start_surge(build_resize_cluster("a1 a1", deployment={"min_ready_s": 100}), ready_after_s=0).run(2)
    cluster.scripted_responses = [Refusal(RefusalCode.THROTTLED, "429")]
    cluster.update_workload("Deployment", "web", annotations={PAUSED: "true"})
    assert_rolled_back(cluster.run(5))


def test_successor_without_store_deletes_replacement_of_each_concurrent_surge():
    cluster = build_resize_cluster("a1 a1 a1", deployment={"max_surge": 2, "min_ready_s": 100})
    cluster.ready_after_s = 0
    cluster.run_until(lambda: cluster.count_ready_pods() == 5)
    cluster.records = []
    cluster.restart()
    assert_rolled_back(cluster.run(8))


@pytest.mark.parametrize("has_deployment", [False, True])
def test_garbage_collector_gets_pod_that_pdb_blocks_only_if_deployment_is_deleted(has_deployment):
    cluster = start_surge(build_resize_cluster("a1", build_web_pdb(1)), ready_after_s=1)
    cluster.evict_released_pod = lambda *_, **__: asyncio.sleep(0, Refusal(RefusalCode.PDB, "429"))
    namespace = cluster.run(2).view.get_namespace("shop")
    cluster.update_workload("Deployment", "web", replicas=0)
    cluster.delete_object(namespace.get_workload("ReplicaSet", "web-1"))
    cluster.delete_object(cluster.list_pods()[-1])
    if not has_deployment:
        cluster.delete_object(namespace.get_workload("Deployment", "web"))
    assert len(cluster.run(5).list_pods()) == has_deployment


def test_label_is_not_restored_for_replica_set_that_awaits_garbage_collection():
    """If the ReplicaSet were deleted before the adoption, the pod would have neither an owner nor its annotation."""
    cluster = start_surge(build_resize_cluster())
    namespace = cluster.view.get_namespace("shop")
    cluster.delete_object(namespace.get_workload("Deployment", "web"))
    assert cluster.run(2).list_call_verbs() == ["release"]
    cluster.delete_object(namespace.get_workload("ReplicaSet", "web-1"))
    cluster.delete_object(cluster.list_pods()[-1])
    assert cluster.run(5).list_pods() == []


@pytest.mark.parametrize(("is_rolled_back", "expected_fields"), [(False, ["uid"]), (True, None)])
def test_eviction_is_retried_without_resource_version_only_if_pod_is_still_released(is_rolled_back, expected_fields):
    raw_pod = objects.build_pod("web-0", "shop", labels={"pod-template-hash": "1"})
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1", "uid": "web-1", "controller": True}
    raw_pod["metadata"] |= {"uid": "web-0", "resourceVersion": "7", "ownerReferences": [owner]}
    marker = build_release_patch(convert_dict(raw_pod), 0.0)["metadata"]["annotations"][RELEASED]
    released_pod = raw_pod | {"metadata": raw_pod["metadata"] | {"labels": {}, "annotations": {RELEASED: marker}}}
    precondition_fields = []

    async def send_request(method, path, body=None, **_):
        if method == "GET":
            return ApiResponse(200, orjson.dumps(raw_pod if is_rolled_back and precondition_fields else released_pod))
        precondition_fields.append(list(body["deleteOptions"]["preconditions"]))
        return ApiResponse(409 if "resourceVersion" in precondition_fields[-1] else 201, b"{}")

    client = KubeCluster(SimpleNamespace(send_request=send_request))
    refusal = asyncio.run(client.evict_released_pod(convert_dict(released_pod), None, lambda: True))
    assert precondition_fields == [["uid", "resourceVersion"], *filter(None, [expected_fields])]
    assert (refusal is not None) == is_rolled_back
