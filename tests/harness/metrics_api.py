"""A fake metrics-server, reached through the real API server's aggregation layer."""

import contextlib
import re
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import orjson

from tests.harness.api import HarnessApiError
from tests.harness.pod_status import format_timestamp, get_long_running_containers, get_workload_name
from tests.harness.waiting import wait_until

API_VERSION = "metrics.k8s.io/v1beta1"
API_SERVICE_NAME = "v1beta1.metrics.k8s.io"
PODS_URL = re.compile(rf"/apis/{API_VERSION}(?:/namespaces/([^/]+))?/pods(?:/([^/]+))?")
DISCOVERY = {
    "kind": "APIResourceList",
    "apiVersion": "v1",
    "groupVersion": API_VERSION,
    "resources": [{"name": "pods", "singularName": "", "namespaced": True, "kind": "PodMetrics", "verbs": ["list"]}],
}


class MetricsApiServer:
    """Serves the result of `list_pod_metrics`, which subclasses implement."""

    def __init__(self, api, certificate):
        self._api, self._certificate = api, certificate
        self.is_failing = False
        """While true, every poll returns HTTP 503."""

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.build_response = self._build_response
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._certificate.configure_cert(tls_context)
        self._server.socket = tls_context.wrap_socket(
            self._server.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=self._server.serve_forever, args=[0.2], daemon=True, name="metrics").start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def install(self):
        # Endpoints reject loopback addresses; an ExternalName Service does not.
        service = {"name": "metrics-server", "namespace": "kube-system"}
        spec = {
            "group": "metrics.k8s.io",
            "version": "v1beta1",
            "service": service | {"port": self._server.server_address[1]},
            "insecureSkipTLSVerify": True,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
        }
        loopback_spec = {"type": "ExternalName", "externalName": "localhost"}
        self._api.create(
            {"apiVersion": "v1", "kind": "Service", "metadata": service, "spec": loopback_spec},
            {
                "apiVersion": "apiregistration.k8s.io/v1",
                "kind": "APIService",
                "metadata": {"name": API_SERVICE_NAME},
                "spec": spec,
            },
        )
        wait_until(self._is_served, description="the metrics API is served")

    def uninstall(self):
        self._api.delete("APIService", API_SERVICE_NAME)
        self._api.delete("Service", "metrics-server", "kube-system")

    def list_pod_metrics(self):
        raise NotImplementedError

    def list_selected_metrics(self, selector):
        """Return the metrics of the pods with the labels in `selector`, as the HPA controller requests them."""
        raise NotImplementedError

    def list_node_metrics(self):
        return []

    def _is_served(self):
        with contextlib.suppress(HarnessApiError):
            return self._api.request("GET", f"/apis/{API_VERSION}")
        return False

    def _build_response(self, path):
        url, _, query = path.partition("?")
        if url == f"/apis/{API_VERSION}":
            return 200, DISCOVERY
        if url == f"/apis/{API_VERSION}/nodes" and not self.is_failing:
            return 200, {"kind": "NodeMetricsList", "apiVersion": API_VERSION, "items": self.list_node_metrics()}
        match = PODS_URL.fullmatch(url)
        if not match or self.is_failing:
            status_code = 503 if match else 404
            return status_code, {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status_code}
        selector = dict(term.split("=") for term in parse_qs(query).get("labelSelector", [""])[0].split(",") if term)
        items = self.list_selected_metrics(selector) if selector else self.list_pod_metrics()
        items = [item for item in items if match[1] in (None, item["metadata"]["namespace"])]
        if match[2]:
            responses = ((200, item) for item in items if item["metadata"]["name"] == match[2])
            return next(responses, (404, {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": 404}))
        return 200, {"kind": "PodMetricsList", "apiVersion": API_VERSION, "metadata": {}, "items": items}


class FakeMetricsApi(MetricsApiServer):
    """Reports the usage given to `set_usage` for every matching running pod."""

    def __init__(self, api, kubelet, certificate):
        super().__init__(api, certificate)
        self._kubelet = kubelet
        self._usage = {}
        self.node_usage = {}
        """By node name, such as `{"cpu": "1", "memory": "1Gi"}`."""
        self._clock_s = None
        self._step_s = 0
        self.poll_count = 0

    def set_usage(self, namespace, name=None, *, cpu, memory, container=None):
        """Set the usage of a namespace, workload or pod: quantities, or functions from sample time to quantity."""
        self._usage[namespace, name, container] = {"cpu": cpu, "memory": memory}

    def backdate_samples(self, history_s, step_s=60):
        """Backdate the next poll by `history_s`, and advance each later one by `step_s` up to the current time."""
        self._clock_s, self._step_s = time.time() - history_s, step_s

    @property
    def is_caught_up(self):
        return self._clock_s is None

    def list_pod_metrics(self):
        return self._list_metrics_at(self._advance_clock())

    def list_selected_metrics(self, selector):
        """Use the current time, so that the HPA controller neither sees nor consumes backdated samples."""
        items = self._list_metrics_at(time.time())
        return [item for item in items if selector.items() <= (item["metadata"]["labels"] or {}).items()]

    def _list_metrics_at(self, time_s):
        items = (self._build_pod_metrics(pod, time_s) for pod in self._kubelet.list_running_pods())
        return [item for item in items if item["containers"]]

    def list_node_metrics(self):
        return [{"metadata": {"name": name}, "usage": usage} for name, usage in self.node_usage.items()]

    def _advance_clock(self):
        self.poll_count += 1
        time_s = self._clock_s or time.time()
        self._clock_s = time_s + self._step_s if self._clock_s and time_s + self._step_s < time.time() else None
        return time_s

    def _build_pod_metrics(self, pod, time_s):
        metadata = {key: pod["metadata"].get(key) for key in ("name", "namespace", "labels")}
        containers = [
            {
                "name": spec["name"],
                "usage": {key: quantity(time_s) if callable(quantity) else quantity for key, quantity in usage.items()},
            }
            for spec in get_long_running_containers(pod)
            if (usage := self._get_usage(pod, spec["name"]))
        ]
        return {"metadata": metadata, "timestamp": format_timestamp(time_s), "window": "15s", "containers": containers}

    def _get_usage(self, pod, container):
        names = (pod["metadata"]["name"], get_workload_name(pod), None)
        keys = (
            (pod["metadata"]["namespace"], name, container_name)
            for name in names
            for container_name in (container, None)
        )
        return next((self._usage[key] for key in keys if key in self._usage), None)


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        with contextlib.suppress(OSError):  # A killed API server drops its connections.
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        status_code, payload = self.server.build_response(self.path)
        body = orjson.dumps(payload)
        self.send_response(status_code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
