"""The webhook's certificates and registration, with a real API server as the client."""

import time
from base64 import b64encode

import orjson
import pytest
import trustme

from tests.harness import objects
from tests.harness.processes import reserve_port
from tests.harness.waiting import wait_until_async
from trimtab.errors import InvalidInputError
from trimtab.kube.client import open_kube_client
from trimtab.units import DAY_S
from trimtab_admission.options import WebhookOptions
from trimtab_admission.registration import NotRegisteredError, WebhookRegistration
from trimtab_admission.server import serve_webhook

CONFIGURATION_KIND = "MutatingWebhookConfiguration"
PODS_PATH = "/api/v1/namespaces/default/pods"


def add_marker_label(body):
    patch = b64encode(orjson.dumps([{"op": "add", "path": "/metadata/labels", "value": {"seen": "yes"}}])).decode()
    response = {"uid": orjson.loads(body)["request"]["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
    return orjson.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})


@pytest.fixture
async def kube(module_cluster):
    async with open_kube_client(module_cluster.kubeconfig) as kube:
        yield kube
    for configuration in module_cluster.api.list(CONFIGURATION_KIND):
        module_cluster.api.delete(CONFIGURATION_KIND, configuration["metadata"]["name"])


async def is_webhook_called(kube, registration, port):
    """Return True once the API server accepts the certificate of `registration` on a new connection; fail at 60 s."""

    async def is_probe_pod_labelled():
        response = await kube.send_request("POST", PODS_PATH, body=objects.build_pod("probe"), params={"dryRun": "All"})
        assert response.ok, "the webhook fails open"
        return "labels" in orjson.loads(response.body)["metadata"]

    async with serve_webhook(add_marker_label, "127.0.0.1", port, registration.tls.context):
        return await wait_until_async(is_probe_pod_labelled, 60)


def create_chart_objects(api, port):
    metadata = {"name": "trimtab-webhook", "namespace": "default"}
    webhook = {
        "name": "pods.trimtab.io",
        "clientConfig": {"service": metadata | {"port": port, "path": "/admit"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
    }
    service_spec = {"type": "ExternalName", "externalName": "localhost"}
    api.create(
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service_spec},
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": CONFIGURATION_KIND,
            "metadata": {"name": "trimtab"},
            "webhooks": [webhook],
        },
    )


async def test_replicas_share_certificate_and_stay_trusted_during_renewal(module_cluster, kube):
    port, now_s = reserve_port(), time.time()
    first_replica, second_replica = (
        WebhookRegistration(kube, WebhookOptions(service="trimtab-webhook"), "default", ()) for _ in range(2)
    )
    with pytest.raises(NotRegisteredError, match="there is no Secret default/trimtab-webhook"):
        await first_replica.reconcile_webhook(now_s)
    create_chart_objects(module_cluster.api, port)
    for replica in (first_replica, second_replica):
        await replica.reconcile_webhook(now_s - 300 * DAY_S)
    old_certificate = first_replica.tls.certificate
    assert second_replica.tls.certificate == old_certificate
    assert await is_webhook_called(kube, second_replica, port)

    await first_replica.reconcile_webhook(now_s)
    assert first_replica.tls.certificate == old_certificate, (
        "the new certificate is served only after the API server trusts it"
    )
    await first_replica.reconcile_webhook(now_s)
    assert first_replica.tls.certificate != old_certificate
    assert await is_webhook_called(kube, first_replica, port)
    assert await is_webhook_called(kube, second_replica, port)
    await second_replica.reconcile_webhook(now_s)
    assert second_replica.tls.certificate == first_replica.tls.certificate


async def test_url_webhook_is_recreated_after_deletion_and_unregistered(module_cluster, kube):
    port, api = reserve_port(), module_cluster.api
    registration = WebhookRegistration(kube, WebhookOptions(url=f"https://127.0.0.1:{port}"), "absent", ("absent",))
    await registration.reconcile_webhook(time.time())
    api.delete(CONFIGURATION_KIND, f"trimtab-127-0-0-1-{port}")
    await registration.reconcile_webhook(time.time())
    assert await is_webhook_called(kube, registration, port)
    await registration.unregister_webhook()
    assert api.list(CONFIGURATION_KIND) == []


async def test_mounted_certificate_is_reloaded_and_mismatched_pair_is_rejected(kube, tmp_path):
    port, authority = reserve_port(), trustme.CA()
    options = WebhookOptions(url=f"https://127.0.0.1:{port}", cert_dir=tmp_path)
    registration = WebhookRegistration(kube, options, "default", ("kube-system",))
    with pytest.raises(InvalidInputError, match="cannot read the webhook's certificate"):
        await registration.reconcile_webhook(time.time())
    old_certificate, new_certificate = authority.issue_cert("127.0.0.1"), authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    old_certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    old_certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    await registration.reconcile_webhook(time.time())

    new_certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    with pytest.raises(InvalidInputError, match="not a certificate and its key"):
        await registration.reconcile_webhook(time.time())
    assert await is_webhook_called(kube, registration, port)
    new_certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    await registration.reconcile_webhook(time.time())
    assert registration.tls.certificate == new_certificate.cert_chain_pems[0].bytes()
    assert await is_webhook_called(kube, registration, port)
