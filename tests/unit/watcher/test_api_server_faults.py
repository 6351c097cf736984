"""The watcher against a fake API server, for faults that cannot be injected into a real one."""

import asyncio
import json
import re
import weakref
from collections import Counter, defaultdict

import pytest
from aiohttp import web

from tests.harness import objects
from tests.harness.waiting import wait_until_async
from tests.support.api_builders import build_record
from tests.support.watcher_fixture import run_watcher
from trimtab.api.objects import Pod
from trimtab.api.records import DeadLetter, ListCompleted, ObjectDeleted
from trimtab.kube import list_watch
from trimtab_watcher import record_publisher, reflector, service, watch_session


class FakeApiServer:
    def __init__(self):
        self.objects_by_resource = defaultdict(list)
        self.call_counts = Counter()
        self.error_statuses = defaultdict(list)
        self.streams = {}
        self.watch_versions = {}

    async def handle_request(self, request):
        plural = request.path.rpartition("/")[2]
        if "metrics.k8s.io" in request.path:
            return web.Response(status=404)
        verb = "watch" if "watch" in request.query else "list"
        self.call_counts[verb, plural] += 1
        if self.error_statuses[verb, plural]:
            return web.Response(status=self.error_statuses[verb, plural].pop(0))
        if verb == "list":
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": self.objects_by_resource[plural]})
        response = web.StreamResponse()
        await response.prepare(request)
        self.streams[plural], self.watch_versions[plural] = response, request.query["resourceVersion"]
        return await asyncio.Future()

    async def send_event(self, plural, event_type, item):
        await self.streams[plural].write(json.dumps({"type": event_type, "object": item}).encode() + b"\n")

    def abort_watch(self, plural):
        self.streams.pop(plural)._req.transport.abort()


@pytest.fixture
async def server(tmp_path, monkeypatch):
    monkeypatch.setattr(watch_session, "HEARTBEAT_INTERVAL_S", 0.05)
    monkeypatch.setattr(service, "MIN_RELIST_DELAY_S", 0.2)
    fake_server = FakeApiServer()
    runner = web.ServerRunner(web.Server(fake_server.handle_request, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    fake_server.kubeconfig = tmp_path / "config"
    cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}}
    contexts = [{"name": "c", "context": {"cluster": "c"}}]
    fake_server.kubeconfig.write_text(json.dumps({"current-context": "c", "clusters": [cluster], "contexts": contexts}))
    yield fake_server
    await runner.cleanup()


def build_pod(name, version="2", **options):
    item = objects.build_pod(name, **options)
    item["metadata"] |= {"uid": name, "resourceVersion": version}
    return item


def list_pod_names(consumer):
    return sorted(consumer.view.get_namespace("default").pods)


async def test_throttled_or_expired_list_is_retried(server):
    server.objects_by_resource["pods"], server.error_statuses["list", "pods"] = [build_pod("a")], [429, 410]
    async with run_watcher(server.kubeconfig) as consumer:
        assert list_pod_names(consumer) == ["a"]


async def test_multi_megabyte_event_is_received(server):
    async with run_watcher(server.kubeconfig) as consumer:
        await server.send_event("pods", "ADDED", build_pod("big", annotations={"blob": "x" * 6_000_000}))
        await wait_until_async(lambda: list_pod_names(consumer) == ["big"])


async def test_aborted_watch_resumes_from_bookmark_without_relist(server):
    async with run_watcher(server.kubeconfig) as consumer:
        await server.send_event("pods", "BOOKMARK", {"metadata": {"resourceVersion": "77"}})
        await server.streams["pods"].write(b'{"type": "ADDED", "object": {"metad')
        await asyncio.sleep(0.1)
        server.abort_watch("pods")
        await wait_until_async(lambda: "pods" in server.streams)
        await consumer.wait_until_fresh()
    assert (server.watch_versions["pods"], server.call_counts["list", "pods"]) == ("77", 1)


@pytest.mark.parametrize("line", [b'{"type": "ERROR", "object": {"code": 410, "message": "too old"}}\n', b"<html>\n"])
async def test_expired_or_malformed_watch_relists_and_publishes_deletions(server, line):
    server.objects_by_resource["pods"] = [build_pod("a"), build_pod("b")]
    async with run_watcher(server.kubeconfig) as consumer:
        start_index = len(consumer.records)
        server.objects_by_resource["pods"] = [build_pod("b"), build_pod("c")]
        await server.streams["pods"].write(line)
        await wait_until_async(lambda: list_pod_names(consumer) == ["b", "c"])
        await consumer.wait_until_fresh()
    assert [body.name for body in consumer.get_bodies(Pod | ObjectDeleted, start_index)] == ["c", "a"]


async def test_hung_watch_makes_view_stale(server, monkeypatch):
    async with run_watcher(server.kubeconfig) as consumer:
        # Patched after startup, so that the watcher starts with a fresh view.
        monkeypatch.setitem(reflector._WATCH_DURATIONS_S, "Node", 0)
        monkeypatch.setattr(list_watch, "WATCH_GRACE_S", 0.2)
        server.abort_watch("nodes")
        await wait_until_async(
            lambda: re.search("cannot watch Node objects.*request timed out", consumer.get_stale_reason() or "")
        )


async def test_unreadable_object_makes_view_stale_without_failing_list(server):
    unreadable_pod = build_pod("bad-cpu", cpu="lots")
    unreadable_limit_range = objects.build_limit_range(max={"cpu": "lots"})
    server.objects_by_resource["pods"] = [
        unreadable_pod,
        build_pod("valid"),
        {"metadata": {"name": "bad-labels", "namespace": "default", "labels": 1}},
    ]
    async with run_watcher(server.kubeconfig) as consumer:
        assert list_pod_names(consumer) == ["bad-cpu", "bad-labels", "valid"]
        await server.send_event("limitranges", "ADDED", unreadable_limit_range)
        assert "'lots' is not a quantity" in await wait_until_async(consumer.get_stale_reason)
        await server.send_event("limitranges", "DELETED", unreadable_limit_range)
        await consumer.wait_until_fresh()


async def test_publish_failure_causes_one_relist_without_loss(server):
    server.objects_by_resource["pods"] = [build_pod("a")]
    async with run_watcher(server.kubeconfig) as consumer:
        consumer.is_unavailable, server.objects_by_resource["pods"] = True, [build_pod("b")]
        await server.send_event("pods", "DELETED", build_pod("a"))
        await wait_until_async(lambda: consumer.failed_publish_count > 1)
        assert server.call_counts["list", "pods"] == 1
        consumer.is_unavailable = False
        await wait_until_async(lambda: list_pod_names(consumer) == ["b"])
        await consumer.wait_until_fresh()
    assert ObjectDeleted("Pod", "default", "a") in consumer.get_bodies(ObjectDeleted)
    assert server.call_counts["list", "pods"] == 2


async def test_publish_timeout_causes_relist(server, monkeypatch):
    monkeypatch.setattr(record_publisher, "PUBLISH_TIMEOUT_S", 0.1)
    async with run_watcher(server.kubeconfig) as consumer:
        consumer.publish_enabled.clear()
        server.objects_by_resource["pods"] = [build_pod("a")]
        await wait_until_async(lambda: consumer.watcher._session._publisher._failure_reason == "publish timed out")
        consumer.publish_enabled.set()
        await wait_until_async(lambda: list_pod_names(consumer) == ["a"])


async def test_only_object_dead_letters_cause_one_relist(server):
    async with run_watcher(server.kubeconfig) as consumer:
        consumer.watcher.on_record(build_record(DeadLetter("metrics", 0, 1, "malformed")))
        await asyncio.sleep(0.3)
        assert server.call_counts["list", "pods"] == 1
        consumer.view.get_freshness(0).mark_record_lost()
        for offset in range(50):
            consumer.watcher.on_record(build_record(DeadLetter("objects", 0, offset, "malformed")))
        await consumer.wait_until_fresh()
    assert consumer.get_bodies(ListCompleted).count(ListCompleted(0, "Pod")) == 2


async def test_previous_view_is_freed_before_relist(server, monkeypatch):
    view_references, is_alive_flags = [], []

    class TrackingPublisher(service.RecordPublisher):
        def __init__(self, *arguments):
            is_alive_flags.extend(reference() is not None for reference in view_references)
            super().__init__(*arguments)
            view_references.append(weakref.ref(self.view))

    monkeypatch.setattr(service, "RecordPublisher", TrackingPublisher)
    monkeypatch.setattr(service, "MIN_RELIST_DELAY_S", 0.0)
    async with run_watcher(server.kubeconfig) as consumer:
        consumer.watcher.on_record(build_record(DeadLetter("objects", 0, 1, "malformed")))
        await wait_until_async(lambda: is_alive_flags)
    assert not any(is_alive_flags)
