"""Volume attachment limits in the model and in the real kube-scheduler."""

import asyncio
from unittest.mock import AsyncMock

from tests.harness import objects, staging
from tests.harness.api import get_condition
from tests.harness.waiting import wait_until
from trimtab.cluster.view import ClusterView
from trimtab.kube import kinds
from trimtab.kube.client import open_kube_client
from trimtab.kube.conversion import convert_dict
from trimtab.kube.sources import ResourceSource
from trimtab.scheduling.cache import SchedulerCache
from trimtab_watcher.reflector import Reflector

KINDS = ["Node", "CSINode", "Pod", "PersistentVolume", "PersistentVolumeClaim"]


def test_model_matches_scheduler_on_attachment_limits(module_cluster):
    api = module_cluster.api
    staging.add_nodes(module_cluster, objects.build_node("node-1", "zone-a"))
    driver = {"name": "disk.invalid", "nodeID": "node-1", "allocatable": {"count": 2}}
    api.create(
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSINode",
            "metadata": {"name": "node-1"},
            "spec": {"drivers": [driver]},
        }
    )
    for name in "abc":
        api.create(objects.build_zonal_volume(name, "zone-a", claim_name=name, namespace="default"))
        api.create(objects.build_pvc(name, "default", volumeName=name))
    wait_until(lambda: all(claim["status"]["phase"] == "Bound" for claim in api.list("PersistentVolumeClaim")))
    cache = SchedulerCache(
        ClusterView.from_objects(convert_dict(manifest) for kind in KINDS for manifest in api.list(kind))
    )

    for name, claim_name, is_schedulable in (
        ("p1", "a", True),
        ("p2", "b", True),
        ("p3", "c", False),
        ("p4", "a", True),
    ):
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim_name}}]
        pod = convert_dict(api.create(objects.build_pod(name, "default", volumes=volumes)))
        assert cache.attachments.find_nodes(pod, []).tolist() == [is_schedulable]
        wait_until(lambda name=name: get_condition(api.get("Pod", name, "default"), "PodScheduled"))
        actual_pod = convert_dict(api.get("Pod", name, "default"))
        assert bool(actual_pod.node) == is_schedulable
        cache.view.store_object("Pod", "default", name, actual_pod)


async def test_watcher_stays_healthy_without_csinode_list_permission(module_cluster):
    async with open_kube_client(
        module_cluster.write_kubeconfig(module_cluster.create_token("default", "default"))
    ) as kube:
        reflector = Reflector(kube, ResourceSource(kinds.API_RESOURCES["CSINode"]), AsyncMock(), lambda: None)
        task = asyncio.create_task(reflector.run(fail_fast=True))
        await asyncio.wait_for(reflector.first_attempt_event.wait(), 30)
        task.cancel()
    assert (reflector.is_absent, reflector.unhealthy_reason) == (True, "")
