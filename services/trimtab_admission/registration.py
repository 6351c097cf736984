"""Reconciles the MutatingWebhookConfiguration with the webhook's certificate."""

import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

import orjson

from trimtab.errors import UnavailableError
from trimtab.kube.client import KubeClient
from trimtab_admission.certificates import ServerTls, TlsCredentials, read_credentials, renew_if_due
from trimtab_admission.options import WEBHOOK_PATH, WebhookOptions

CONFIGURATIONS_PATH = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
TIMEOUT_S = 3
_SECRET_KEYS = ("tls.crt", "tls.key", "ca.crt")

JsonObject = dict[str, Any]


class NotRegisteredError(UnavailableError):
    """The API server is reachable, but no configuration directs it to this webhook."""


class WriteConflictError(Exception):
    """Another replica wrote first; the next reconciliation reads its version."""


class WebhookRegistration:
    def __init__(
        self, kube: KubeClient | None, options: WebhookOptions, namespace: str, skipped_namespaces: Sequence[str]
    ) -> None:
        self.tls = ServerTls()
        self._kube, self._options, self._namespace, self._skipped_namespaces = (
            kube,
            options,
            namespace,
            skipped_namespaces,
        )
        self._server_name = options.get_server_name(namespace)
        self._issued_credentials: TlsCredentials | None = None
        self._name = options.configuration
        if options.url:
            # A distinct name, so that a process outside the cluster never replaces the installed configuration.
            self._name += "-" + re.sub("[^a-z0-9]+", "-", options.url.lower().removeprefix("https://")).strip("-")

    async def reconcile_webhook(self, now_s: float) -> None:
        if self._options.cert_dir and not self._options.url:
            self.tls.load_credentials(read_credentials(self._options.cert_dir))  # its issuer also sets the bundle
            return
        # Read before the Secret, so that a replica with an outdated Secret loses the race to write the bundle.
        path = f"{CONFIGURATIONS_PATH}/{self._name}"
        configuration = await self._send_request("GET", path)
        credentials = await self._get_credentials(now_s)
        bundle = b64encode(credentials.bundle).decode()
        webhooks = configuration.get("webhooks", []) if configuration else []
        is_trusted = bool(webhooks) and all(webhook["clientConfig"].get("caBundle") == bundle for webhook in webhooks)
        # A renewed certificate is served only from the next reconciliation, once every API server has its bundle.
        if is_trusted or self.tls.certificate is None or self.tls.certificate not in credentials.bundle:
            self.tls.load_credentials(credentials)
        if is_trusted:
            return
        if self._options.url:
            desired = self._build_configuration(bundle)
            if configuration:
                desired["metadata"]["resourceVersion"] = configuration["metadata"]["resourceVersion"]
            await self._send_request(
                "PUT" if configuration else "POST", path if configuration else CONFIGURATIONS_PATH, desired
            )
        elif configuration and webhooks:
            for webhook in webhooks:
                webhook["clientConfig"]["caBundle"] = bundle
            await self._send_request("PUT", path, configuration)
        else:
            raise NotRegisteredError(
                f"there is no MutatingWebhookConfiguration {self._name}; the Helm chart creates it"
            )

    async def unregister_webhook(self) -> None:
        if self._options.url:
            await self._send_request("DELETE", f"{CONFIGURATIONS_PATH}/{self._name}")

    async def _get_credentials(self, now_s: float) -> TlsCredentials:
        if self._options.cert_dir:
            return read_credentials(self._options.cert_dir)
        if self._options.url:
            self._issued_credentials = renew_if_due(self._issued_credentials, self._server_name, now_s)
            return self._issued_credentials
        path = f"/api/v1/namespaces/{self._namespace}/secrets/{self._options.secret}"
        secret = await self._send_request("GET", path)
        if secret is None:
            raise NotRegisteredError(
                f"there is no Secret {self._namespace}/{self._options.secret}; the Helm chart creates it"
            )
        stored = TlsCredentials(*(b64decode(secret.get("data", {}).get(key) or "") for key in _SECRET_KEYS))
        credentials = renew_if_due(stored, self._server_name, now_s)
        if credentials != stored:
            data = {key: b64encode(value).decode() for key, value in zip(_SECRET_KEYS, credentials, strict=True)}
            await self._send_request("PUT", path, secret | {"data": data})
        return credentials

    def _build_configuration(self, bundle: str) -> JsonObject:
        common = {
            "clientConfig": {"url": f"{self._options.url}".rstrip("/") + WEBHOOK_PATH, "caBundle": bundle},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "timeoutSeconds": TIMEOUT_S,
        }
        namespace_requirement = {
            "key": "kubernetes.io/metadata.name",
            "operator": "NotIn",
            "values": list(self._skipped_namespaces),
        }
        pod_webhook = {
            "name": "pods.trimtab.io",
            "rules": [_build_rule("", "pods", "CREATE")],
            "namespaceSelector": {"matchExpressions": [namespace_requirement]},
            "reinvocationPolicy": "IfNeeded",
        }
        vpa_webhook = {
            "name": "autoscalers.trimtab.io",
            "rules": [_build_rule("autoscaling.k8s.io", "verticalpodautoscalers", "CREATE", "UPDATE")],
        }
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "MutatingWebhookConfiguration",
            "metadata": {"name": self._name, "labels": {"app.kubernetes.io/name": "trimtab"}},
            "webhooks": [common | pod_webhook, common | vpa_webhook],
        }

    async def _send_request(self, method: str, path: str, body: JsonObject | None = None) -> JsonObject | None:
        """Return the decoded response, or `None` if the object at `path` does not exist."""
        if self._kube is None:
            raise NotRegisteredError("admission needs a cluster to register its webhook with; give --kubeconfig")
        response = await self._kube.send_request(method, path, body=body)
        if response.ok:
            response_object: JsonObject = orjson.loads(response.body)
            return response_object
        if response.status == 404 and body is None:
            return None
        if response.status == 409:
            raise WriteConflictError
        error_type = UnavailableError if response.status == 429 or response.status >= 500 else NotRegisteredError
        raise error_type(f"cannot register the webhook: {response.message}")


def _build_rule(group: str, resource: str, *operations: str) -> JsonObject:
    return {"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": list(operations)}
