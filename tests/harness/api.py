"""A small synchronous Kubernetes client on plain dicts. It shares no code with the product under test."""

import http.client
import ssl
import threading
import urllib.parse

import orjson

from tests.harness.waiting import wait_until

KINDS_BY_API_VERSION = {
    "v1": "Pod Node Namespace Service ServiceAccount Secret ConfigMap Event LimitRange ResourceQuota "
    "PersistentVolume PersistentVolumeClaim ReplicationController",
    "apps/v1": "Deployment ReplicaSet StatefulSet DaemonSet",
    "batch/v1": "Job CronJob",
    "policy/v1": "PodDisruptionBudget",
    "autoscaling/v2": "HorizontalPodAutoscaler",
    "autoscaling.k8s.io/v1": "VerticalPodAutoscaler VerticalPodAutoscalerCheckpoint",
    "coordination.k8s.io/v1": "Lease",
    "scheduling.k8s.io/v1": "PriorityClass",
    "storage.k8s.io/v1": "StorageClass CSINode",
    "networking.k8s.io/v1": "NetworkPolicy",
    "rbac.authorization.k8s.io/v1": "Role RoleBinding ClusterRole ClusterRoleBinding",
    "apiextensions.k8s.io/v1": "CustomResourceDefinition",
    "apiregistration.k8s.io/v1": "APIService",
    "admissionregistration.k8s.io/v1": "MutatingWebhookConfiguration ValidatingWebhookConfiguration "
    "ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding",
}
API_VERSIONS = {kind: version for version, kinds in KINDS_BY_API_VERSION.items() for kind in kinds.split()}
CONNECTION_ERRORS = (OSError, http.client.HTTPException)


class HarnessApiError(Exception):
    def __init__(self, status, request, body):
        super().__init__(f"{request}: {status} {body}")
        self.status = status


def build_api_path(kind, name=None, namespace=None, subresource=None):
    """Return the URL path of `kind`. A custom kind includes its API version, as in `example.com/v1/Widget`."""
    version, _, kind = kind.rpartition("/")
    version = version or API_VERSIONS[kind]
    singular = kind.lower()
    plural = (
        singular + "es"
        if singular.endswith("s")
        else singular[:-1] + "ies"
        if singular.endswith("cy")
        else singular + "s"
    )
    scope = namespace and f"namespaces/{namespace}"
    return "/" + "/".join(
        filter(None, ["apis" if "/" in version else "api", version, scope, plural, name, subresource])
    )


def _get_qualified_kind(item):
    return f"{item['apiVersion']}/{item['kind']}"


class HarnessApiClient:
    """Thread-safe: each thread has its own connection."""

    def __init__(self, port, ca_file, token):
        self._port = port
        self._tls_context = ssl.create_default_context(cafile=ca_file)
        self._token = token
        self._thread_local = threading.local()

    def request(self, method, url, body=None, content_type="application/json"):
        idle_connection = getattr(self._thread_local, "connection", None)
        self._thread_local.connection = None
        connection = idle_connection or self._open_connection(60)
        try:
            response = self._send_request(connection, method, url, body, content_type)
            response_body = response.read()
        except CONNECTION_ERRORS:
            connection.close()
            if not idle_connection:
                raise
            # The server closed an idle connection, or was restarted.
            return self.request(method, url, body, content_type)
        self._thread_local.connection = connection
        if response.status >= 300:
            raise HarnessApiError(response.status, f"{method} {url}", response_body.decode())
        return (
            orjson.loads(response_body) if "json" in response.getheader("Content-Type", "") else response_body.decode()
        )

    def get(self, kind, name, namespace=None):
        """Return the object, or None if it does not exist."""
        return self._request_or_none("GET", build_api_path(kind, name, namespace))

    def list(self, kind, namespace=None, labels=None):
        query = "?" + urllib.parse.urlencode({"labelSelector": labels}) if labels else ""
        response = self.request("GET", build_api_path(kind, namespace=namespace) + query)
        return [
            {"apiVersion": response["apiVersion"], "kind": kind.rpartition("/")[2]} | item for item in response["items"]
        ]

    def list_active_pods(self, namespace=None, labels=None):
        """Return the pods that are neither finished nor being deleted."""
        return [
            pod
            for pod in self.list("Pod", namespace, labels)
            if "deletionTimestamp" not in pod["metadata"] and pod["status"]["phase"] not in ("Failed", "Succeeded")
        ]

    def create(self, *items):
        """Create objects in order and return the last. A namespace or a CRD is usable when this returns."""
        created_item = None
        for item in items:
            created_item = self.request(
                "POST", build_api_path(_get_qualified_kind(item), namespace=item["metadata"].get("namespace")), item
            )
            self._wait_until_usable(created_item)
        return created_item

    def replace(self, item, subresource=None):
        metadata = item["metadata"]
        return self.request(
            "PUT",
            build_api_path(_get_qualified_kind(item), metadata["name"], metadata.get("namespace"), subresource),
            item,
        )

    def patch(self, kind, name, namespace, patch, *, subresource=None, strategic=False):
        """Apply a merge patch, or a JSON patch if `patch` is a list."""
        patch_type = "json" if isinstance(patch, list) else "strategic-merge" if strategic else "merge"
        return self.request(
            "PATCH", build_api_path(kind, name, namespace, subresource), patch, f"application/{patch_type}-patch+json"
        )

    def delete(self, kind, name, namespace=None, **options):
        return self._request_or_none("DELETE", build_api_path(kind, name, namespace), options or None)

    def bind_pod(self, pod, namespace, node):
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": node}}
        self.request("POST", build_api_path("Pod", pod, namespace, "binding"), binding)

    def evict_pod(self, pod, namespace, **options):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}, "deleteOptions": options}
        self.request("POST", build_api_path("Pod", pod, namespace, "eviction"), eviction)

    def watch(self, kind, namespace=None, resource_version="", timeout_s=300):
        """Yield (type, object) until the server ends the watch. Without `resource_version`, start with all objects."""
        query = f"?watch=1&resourceVersion={resource_version}&timeoutSeconds={timeout_s}"
        connection = self._open_connection(timeout_s + 30)
        try:
            response = self._send_request(connection, "GET", build_api_path(kind, namespace=namespace) + query)
            if response.status != 200:
                raise HarnessApiError(response.status, f"watch {kind}", response.read().decode())
            for line in response:
                if line.endswith(b"\n"):
                    event = orjson.loads(line)
                    yield event["type"], event["object"]
        finally:
            connection.close()

    def _wait_until_usable(self, item):
        name = item["metadata"]["name"]
        if item["kind"] == "Namespace":
            # The API server rejects pods until a controller has created the default ServiceAccount.
            wait_until(lambda: self.get("ServiceAccount", "default", name), interval_s=0.02)
        elif item["kind"] == "CustomResourceDefinition":
            wait_until(lambda: get_condition(self.get(item["kind"], name), "Established").get("status") == "True")

    def _request_or_none(self, *request):
        try:
            return self.request(*request)
        except HarnessApiError as error:
            if error.status != 404:
                raise
            return None

    def _open_connection(self, timeout_s):
        return http.client.HTTPSConnection("127.0.0.1", self._port, context=self._tls_context, timeout=timeout_s)

    def _send_request(self, connection, method, url, body=None, content_type="application/json"):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        connection.request(method, url, None if body is None else orjson.dumps(body), headers)
        return connection.getresponse()


def get_condition(item, condition_type):
    """Return the status condition of `item` that has `condition_type`, or {}."""
    return next(
        (
            condition
            for condition in item.get("status", {}).get("conditions") or []
            if condition["type"] == condition_type
        ),
        {},
    )


def is_ready(item):
    return get_condition(item, "Ready").get("status") == "True"
