"""The watcher, the client and leases while a real API server fails."""

import asyncio
import json
import sys
import time
from contextlib import suppress

import pytest

from tests.harness import objects
from tests.harness.waiting import wait_until_async
from tests.support.watcher_fixture import run_watcher
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import ListCompleted, ObjectDeleted
from trimtab.errors import UnavailableError
from trimtab.kube import leader_election
from trimtab.kube.client import KubeClient, open_kube_client
from trimtab.kube.kinds import API_RESOURCES
from trimtab.kube.leader_election import LeaderElector
from trimtab.kube.list_watch import watch_resource
from trimtab.kube.responses import ApiStatusError
from trimtab.kube.sources import ResourceSource
from trimtab_watcher import watch_session
from trimtab_watcher.reflector import Reflector

LEASE_KIND = "coordination.k8s.io/v1/Lease"


@pytest.fixture
async def kube(module_cluster):
    async with open_kube_client(module_cluster.kubeconfig) as kube:
        yield kube


@pytest.fixture
async def elector_factory(kube, monkeypatch):
    """A function that starts a `LeaderElector` and returns it with its task. The default lease outlasts any test."""
    monkeypatch.setattr(leader_election, "_RELEASE_TIMEOUT_S", 60)
    tasks = []

    def start_elector(name, namespace="default", duration_s=600):
        monkeypatch.setattr(leader_election, "_RENEWALS_PER_LEASE", duration_s / 0.3)
        elector = LeaderElector(kube, namespace, name, duration_s=duration_s)
        tasks.append(asyncio.create_task(elector.run()))
        return elector, tasks[-1]

    yield start_elector
    for task in tasks:
        await cancel_task(task)


async def cancel_task(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def test_lease_has_one_holder_and_release_transfers_it_early(elector_factory):
    contenders = [elector_factory("handover"), elector_factory("handover")]
    await wait_until_async(lambda: any(elector.is_held for elector, _ in contenders))
    await asyncio.sleep(0.6)
    (leader, task), (standby, _) = sorted(contenders, key=lambda contender: not contender[0].is_held)
    assert not standby.is_held
    await cancel_task(task)
    assert not leader.is_held
    await wait_until_async(lambda: standby.is_held)
    assert standby.epoch > leader.epoch


async def test_lease_release_is_retried_after_conflicting_renewal(module_cluster, kube, elector_factory, monkeypatch):
    leader, task = elector_factory("conflict")
    await wait_until_async(lambda: leader.is_held)
    send_request, pending_renewals = kube.send_request, [{"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}]

    async def send_after_renewal(method, path, **options):
        if method == "PUT" and not options["body"]["spec"]["holderIdentity"] and pending_renewals:
            module_cluster.api.patch(LEASE_KIND, "conflict", "default", pending_renewals.pop())
        return await send_request(method, path, **options)

    monkeypatch.setattr(kube, "send_request", send_after_renewal)
    await cancel_task(task)
    assert not pending_renewals
    assert not module_cluster.api.get(LEASE_KIND, "conflict", "default")["spec"]["holderIdentity"]


def inject_first_request_timeouts(monkeypatch):
    send_request, requested_paths = KubeClient.send_request, set()

    async def send_with_first_timeout(kube, method, path, **options):
        if path not in requested_paths:
            requested_paths.add(path)
            options["timeout_s"] = 1e-9
        return await send_request(kube, method, path, **options)

    monkeypatch.setattr(KubeClient, "send_request", send_with_first_timeout)


async def test_startup_timeouts_only_delay_elector_and_watcher(module_cluster, elector_factory, monkeypatch):
    inject_first_request_timeouts(monkeypatch)
    leader, task = elector_factory("slow")
    await wait_until_async(lambda: leader.is_held or task.done())
    assert leader.is_held
    async with run_watcher(module_cluster.kubeconfig) as consumer:
        assert consumer.get_bodies(ListCompleted)


async def test_missing_permission_fails_startup_after_timeout(module_cluster, monkeypatch):
    module_cluster.api.create(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "nobody", "namespace": "default"}}
    )
    kubeconfig = module_cluster.write_kubeconfig(module_cluster.create_token("nobody", "default"))
    inject_first_request_timeouts(monkeypatch)
    async with open_kube_client(kubeconfig) as kube:
        with pytest.raises(UnavailableError, match="forbidden"):
            await LeaderElector(kube, "default", "refused").run()
        with pytest.raises(UnavailableError, match="forbidden"):
            await Reflector(kube, ResourceSource(API_RESOURCES["Pod"]), None, lambda: None).run(fail_fast=True)


async def test_deleted_lease_keeps_single_leader_and_increases_epoch(module_cluster, elector_factory):
    leader, _ = elector_factory("deleted")
    await wait_until_async(lambda: leader.is_held)
    first_epoch, (standby, _) = leader.epoch, elector_factory("deleted")
    await wait_until_async(lambda: standby._other_holder_version)  # It must first observe the holder.
    module_cluster.api.delete(LEASE_KIND, "deleted", "default")

    def has_epoch_increased():
        assert not (leader.is_held and standby.is_held)
        return max(leader.epoch, standby.epoch) > first_epoch

    await wait_until_async(has_epoch_increased)


async def test_suspended_leader_detects_lease_expiry_immediately(elector_factory):
    leader, _ = elector_factory("suspended", duration_s=2)
    await wait_until_async(lambda: leader.is_held)
    epoch = leader.epoch
    time.sleep(1.4)  # noqa: ASYNC251 (blocks the event loop, like SIGSTOP)
    assert not leader.is_held
    await wait_until_async(lambda: leader.is_held)
    assert leader.epoch > epoch


async def test_lease_falls_back_to_default_namespace_and_yields_to_installation(module_cluster, elector_factory):
    external_elector, _ = elector_factory("fallback", "trimtab")
    await wait_until_async(lambda: external_elector.is_held)
    assert module_cluster.api.get(LEASE_KIND, "fallback", "default")
    module_cluster.api.create(objects.build_namespace("ops"))
    installed_elector, _ = elector_factory("fallback", "ops")
    await wait_until_async(lambda: installed_elector.is_held and not external_elector.is_held)


async def test_rejected_token_is_refreshed_by_exec_plugin(module_cluster, tmp_path):
    api, credential_path = module_cluster.api, tmp_path / "credential.json"
    version = "client.authentication.k8s.io/v1"

    def write_credential(token):
        credential_path.write_text(
            json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}})
        )

    write_credential("expired")
    plugin = {
        "apiVersion": version,
        "command": sys.executable,
        "args": ["-c", f"print(open({str(credential_path)!r}).read())"],
    }
    async with open_kube_client(module_cluster.write_kubeconfig(user={"exec": plugin})) as kube:
        assert (await kube.send_request("GET", "/api")).status == 401
        await wait_until_async(lambda: api.get("ServiceAccount", "default", "default"))
        write_credential(module_cluster.create_token("default", "default"))
        await asyncio.sleep(1.05)
        assert (await kube.send_request("GET", "/api")).ok


async def test_suspended_server_makes_view_stale_until_resumed(module_cluster, monkeypatch):
    monkeypatch.setattr(watch_session, "HEARTBEAT_INTERVAL_S", 0.1)
    async with run_watcher(module_cluster.kubeconfig) as consumer:
        monkeypatch.setattr(watch_session, "PROBE_TIMEOUT_S", 0.5)
        module_cluster.apiserver.suspend()
        try:
            await wait_until_async(lambda: "request timed out" in (consumer.get_stale_reason() or ""))
        finally:
            monkeypatch.undo()
            module_cluster.apiserver.resume()
        await consumer.wait_until_fresh()


async def test_server_restart_relists_and_publishes_only_differences(module_cluster, kube):
    api = module_cluster.api
    api.create(objects.build_pdb("kept", minAvailable=1), objects.build_pdb("removed", minAvailable=1))
    async with run_watcher(module_cluster.kubeconfig) as consumer:
        start_index = len(consumer.records)
        module_cluster.apiserver.kill()
        await wait_until_async(lambda: "cannot reach the cluster" in (consumer.get_stale_reason() or ""))
        with pytest.raises(UnavailableError, match=r"cannot reach the cluster at https://127\S+: connection refused$"):
            await kube.send_request("GET", "/api")
        # These block the event loop, so the watcher sees neither the deletion nor the server's restart.
        module_cluster.apiserver.start()
        api.delete("PodDisruptionBudget", "removed", "default")
        await wait_until_async(
            lambda: (
                ObjectDeleted("PodDisruptionBudget", "default", "removed")
                in consumer.get_bodies(ObjectDeleted, start_index)
            )
        )
        await consumer.wait_until_fresh()
    assert list(consumer.view.get_namespace("default").get_objects(PodDisruptionBudget)) == ["kept"]
    assert not consumer.get_bodies(ListCompleted, start_index)
    assert not [body for body in consumer.get_bodies(object, start_index) if getattr(body, "kind", "") == "Namespace"]
    with pytest.raises(ApiStatusError) as error_info:
        _ = [batch async for batch in watch_resource(kube, API_RESOURCES["Namespace"], "1", 5)]
    assert error_info.value.status == 410
