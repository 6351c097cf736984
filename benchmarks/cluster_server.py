"""A fake API server for generated clusters that are too large for a real one on a shared two-core machine."""

import asyncio
import bisect
import contextlib
import functools
import itertools
import json
import ssl
import tempfile
import threading
import time
from base64 import b64decode
from collections import Counter, defaultdict
from pathlib import Path

from aiohttp import ClientError, ClientSession, ClientTimeout, web

from benchmarks.clusters import CONTAINERS
from tests.harness.objects import HOSTNAME
from tests.harness.pod_status import format_timestamp
from trimtab.kube.kinds import API_RESOURCES

_KIND_BY_PLURAL = {kind.plural: kind.name for kind in API_RESOURCES.values()}
_EVENTS_PER_REPLACEMENT = 5


class GeneratedClusterServer:
    """Implements list, watch, pod metrics, status writes, resize, eviction and admission. Stores any other object.

    kubeconfig           the path of a kubeconfig for this server
    calls                request and event counts by type, such as "polls" and "evictions"
    recommended_targets  by workload name, the targets in the last VPA status written
    """

    def __init__(self, cluster, *, polls_on_demand=False, event_interval_s=0.3):
        """`event_interval_s` is the time between the events of one replacement."""
        self.cluster, self._event_interval_s = cluster, event_interval_s
        self.calls, self.recommended_targets = Counter(), {}
        self._allowed_polls = asyncio.Queue() if polls_on_demand else None
        self._versions = itertools.count(2)
        self._events = defaultdict(list)  # By kind: (resource version, event type, template, fields).
        self._lists, self._stored_objects, self._tasks = {}, {}, set()
        self._workloads = {workload["app"]: workload for workload in cluster.workloads}
        self._starting_pod_names = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        port = self._run_coroutine(self._start_server())
        self._directory = tempfile.TemporaryDirectory(prefix="trimtab-generator-")
        self.kubeconfig = Path(self._directory.name, "kubeconfig")
        clusters = [{"name": "generated", "cluster": {"server": f"http://127.0.0.1:{port}"}}]
        contexts = [{"name": "generated", "context": {"cluster": "generated"}}]
        self.kubeconfig.write_text(
            json.dumps({"current-context": "generated", "clusters": clusters, "contexts": contexts})
        )
        return self

    def __exit__(self, *_):
        self._run_coroutine(self._stop_server())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._directory.cleanup()

    def allow_poll(self, time_s, factor=1.0):
        """Allow one metrics request, and answer it with `factor` times the normal usage at `time_s`."""
        self._loop.call_soon_threadsafe(self._allowed_polls.put_nowait, (time_s, factor))

    def start_churn(self, events_per_s):
        """Start replacing random pods within their zones, at `events_per_s` watch events per second."""
        self._loop.call_soon_threadsafe(self._start_task, self._run_churn(events_per_s / _EVENTS_PER_REPLACEMENT))

    def _run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _start_task(self, coroutine):
        self._tasks.add(task := self._loop.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    async def _start_server(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle_request, handler_cancellation=True), shutdown_timeout=0.1
        )
        self._client = ClientSession(timeout=ClientTimeout(3))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return self._runner.addresses[0][1]

    async def _stop_server(self):
        for task in list(self._tasks):
            task.cancel()
        await self._client.close()
        await self._runner.cleanup()

    async def _handle_request(self, request):
        match request.method, request.path.split("/")[1:]:
            case "GET", ["version"]:
                return _build_json_response("{}")
            case "GET", ["apis", "metrics.k8s.io", *_]:
                return await self._handle_metrics()
            case "GET", (["api", _, plural] | ["apis", _, _, plural]) if plural in _KIND_BY_PLURAL:
                return await (self._handle_watch if "watch" in request.query else self._handle_list)(
                    request, _KIND_BY_PLURAL[plural]
                )
            case "PATCH", [*_, "verticalpodautoscalers", name, "status"]:
                return self._write_status(self._workloads[name], (await request.json())[-1]["value"])
            case _, ["api", "v1", "namespaces", _, "pods", name, *action]:
                return await self._handle_pod(request, name, action)
        return await self._handle_stored_object(request)

    async def _handle_metrics(self):
        time_s, factor = await self._allowed_polls.get() if self._allowed_polls else (time.time(), 1.0)
        items = await asyncio.to_thread(",".join, self.cluster.render_pod_metrics(time_s, factor))
        self.calls["polls"] += 1
        return _build_json_response(f'{{"kind":"PodMetricsList","metadata":{{}},"items":[{items}]}}')

    async def _handle_list(self, request, kind):
        start, limit = int(request.query.get("continue", 0)), int(request.query["limit"])
        if not start:
            self._lists[kind] = next(self._versions), self.cluster.list_objects(kind)
        version, objects = self._lists[kind]
        metadata = {"resourceVersion": str(version), "continue": str(start + limit) * (start + limit < len(objects))}
        items = ",".join(self.cluster.render_object(kind, fields) for fields in objects[start : start + limit])
        return _build_json_response(f'{{"metadata":{json.dumps(metadata)},"items":[{items}]}}')

    async def _handle_watch(self, request, kind):
        events, response = self._events[kind], web.StreamResponse()
        sent_count = bisect.bisect_right(events, int(request.query["resourceVersion"]), key=lambda event: event[0])
        await response.prepare(request)
        deadline_s = time.monotonic() + int(request.query["timeoutSeconds"])
        with contextlib.suppress(ConnectionError):
            while time.monotonic() < deadline_s:
                new_events, sent_count = events[sent_count:], len(events)
                for version, event_type, template, fields in new_events:
                    text = self.cluster.render_object(template, fields | {"version": version})
                    await response.write(f'{{"type":"{event_type}","object":{text}}}\n'.encode())
                await asyncio.sleep(0.01 if events else 0.2)
        return response

    def _publish_event(self, kind, event_type, template, fields):
        self.calls[f"{kind} events"] += 1
        self._events[kind].append((next(self._versions), event_type, template, fields))

    def _write_status(self, workload, status):
        self.calls["status writes"] += 1
        workload["status"] = json.dumps(status)
        if recommendations := status["recommendation"].get("containerRecommendations"):
            self.recommended_targets[workload["app"]] = [recommendation["target"] for recommendation in recommendations]
        self._publish_event("VerticalPodAutoscaler", "MODIFIED", "VerticalPodAutoscaler", workload)
        return _build_json_response(self.cluster.render_object("VerticalPodAutoscaler", workload))

    async def _handle_pod(self, request, name, action):
        if (pod := self.cluster.pods.get(name)) is None or name in self._starting_pod_names:
            return _build_json_response(json.dumps({"message": f'pods "{name}" not found'}), 404)
        if action == ["eviction"]:
            self.calls["evictions"] += 1
            zones = pod["workload"]["zones"]
            self._start_task(self._replace_pod(pod, min(zones, key=zones.get)))
            return _build_json_response("{}", 201)
        if action == ["resize"]:
            self.calls["resizes"] += 1
            for container in (await request.json())["spec"]["containers"]:
                pod |= _build_resource_fields(container["name"], container["resources"])
            self._publish_event("Pod", "MODIFIED", "Pod", pod)
        return _build_json_response(self.cluster.render_object("Pod", pod))

    async def _handle_stored_object(self, request):
        path = request.path
        if request.method in ("POST", "PUT"):
            stored_object = await request.json()
            stored_object["metadata"]["resourceVersion"] = str(next(self._versions))
            path += f"/{stored_object['metadata'].get('name')}" if request.method == "POST" else ""
            self._stored_objects[path] = stored_object
        stored_object = (
            self._stored_objects.pop(path, None) if request.method == "DELETE" else self._stored_objects.get(path)
        )
        return _build_json_response(json.dumps(stored_object or {}), 200 if stored_object else 404)

    async def _run_churn(self, replacements_per_s):
        started_s, names = time.monotonic(), []
        for index in itertools.count():
            await asyncio.sleep(started_s + index / replacements_per_s - time.monotonic())
            names = names or self.cluster.random.sample(list(self.cluster.pods), len(self.cluster.pods))
            if (pod := self.cluster.pods.get(names.pop())) and pod["name"] not in self._starting_pod_names:
                self._start_task(self._replace_pod(pod, pod["zone"]))

    async def _replace_pod(self, old_pod, zone):
        self.cluster.remove_pod(old_pod)
        new_pod = self.cluster.add_pod(old_pod["workload"], zone)
        new_pod["created"] = format_timestamp(time.time())
        self._starting_pod_names.add(new_pod["name"])
        self._publish_event("Pod", "MODIFIED", "Terminating", old_pod)
        value_by_path = await self._call_webhook(new_pod)
        for index, name in enumerate(CONTAINERS):
            if resources := value_by_path.get(f"/spec/containers/{index}/resources"):
                new_pod |= _build_resource_fields(name, resources)
        if node_names := _list_preferred_nodes(value_by_path.get("/spec/affinity", {})):
            self.cluster.move_pod(new_pod, node_names[0])
        for event in (
            ("ADDED", "Unbound", new_pod),
            ("MODIFIED", "Starting", new_pod),
            ("DELETED", "Terminating", old_pod),
        ):
            self._publish_event("Pod", *event)
            await asyncio.sleep(self._event_interval_s)
        self._publish_event("Pod", "MODIFIED", "Pod", new_pod)
        self._starting_pod_names.discard(new_pod["name"])

    async def _call_webhook(self, pod):
        """Return the values that the webhook sets on `pod`, by JSON Patch path."""
        configurations = [
            stored_object for stored_object in self._stored_objects.values() if "webhooks" in stored_object
        ]
        if not configurations:
            return {}
        client_config = configurations[-1]["webhooks"][0]["clientConfig"]
        unbound_pod = json.loads(self.cluster.render_object("Unbound", pod))
        review = {"request": {"uid": "review", "operation": "CREATE", "object": unbound_pod}}
        try:
            async with self._client.post(
                client_config["url"], json=review, ssl=_build_ssl_context(client_config["caBundle"])
            ) as response:
                patch = json.loads(b64decode((await response.json())["response"].get("patch", "")) or "[]")
        except (ClientError, TimeoutError):
            return {}
        self.calls["admissions"] += 1
        return {operation["path"]: operation["value"] for operation in patch}


@functools.cache
def _build_ssl_context(ca_bundle):
    return ssl.create_default_context(cadata=b64decode(ca_bundle).decode())


def _list_preferred_nodes(affinity):
    """Return the nodes that a steering term names. A term that names only zones selects the emptiest one anyway."""
    terms = affinity.get("nodeAffinity", {}).get("preferredDuringSchedulingIgnoredDuringExecution", [])
    expressions = (expression for term in terms for expression in term["preference"]["matchExpressions"])
    return next((expression["values"] for expression in expressions if expression["key"] == HOSTNAME), [])


def _build_resource_fields(container, resources):
    sizes = resources["requests"] | {"memory_limit": resources["limits"]["memory"]}
    return sizes if container == "app" else {f"{container}_{key}": value for key, value in sizes.items()}


def _build_json_response(text, status=200):
    return web.Response(body=text.encode(), status=status, content_type="application/json")
