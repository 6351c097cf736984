"""Objects as a real API server returned them (samples/), turned into `%` templates for one shape of cluster."""

import json
from pathlib import Path

from tests.harness import objects

_SAMPLE_DIRECTORY = Path(__file__).with_name("samples")
_PLACEHOLDERS = {
    '"t"': '"%(namespace)s"',
    "checkout": "%(app)s",
    "6fdd4bcc4f": "%(revision)s",
    "34cf15d7": "%(serial)s",
    "495e3279": "%(serial)s",
    "c6657945": "%(serial)s",
    "f038fb40": "%(serial)s",
    "5cb19bb9": "%(pod_serial)s",
    "169908f5": "%(pod_serial)s",
    "6bb7b6ff": "%(pod_serial)s",
    "59ts7": "%(suffix)s",
    "dvlzx": "%(suffix)s",
    '"n0"': '"%(node)s"',
    '"n1"': '"%(node)s"',
    "zone-b": "%(zone)s",
    '"cpu":"16"': '"cpu":"%(cpu)s"',
    '"50m"': '"%(proxy_cpu)s"',
    '"64Mi"': '"%(proxy_memory)s"',
    '"128Mi"': '"%(proxy_memory_limit)s"',
    '"250m"': '"%(cpu)s"',
    '"512Mi"': '"%(memory)s"',
    '"1Gi"': '"%(memory_limit)s"',
    '"<replicas>"': "%(replicas)d",
    '"<fewer>"': "%(fewer)d",
}
_STATUS_MANAGED_FIELDS = {"f:status": {".": {}, "f:conditions": {}, "f:observedGeneration": {}, "f:recommendation": {}}}


def build_templates(shape, *, managed_fields=True):
    """Return the templates by kind, plus the pod states `Terminating`, `Unbound` and `Starting`."""
    manifests = {
        "Node": _load_sample("node"),
        "Namespace": _build_namespace(),
        "Deployment": _build_workload("deployment", shape),
        "ReplicaSet": _build_workload("replicaset", shape),
        "PodDisruptionBudget": _build_pdb(),
        "VerticalPodAutoscaler": _build_vpa(),
        **{state: _build_pod(shape, state) for state in ("Pod", "Terminating", "Unbound", "Starting")},
    }
    for manifest in manifests.values():
        manifest["metadata"]["resourceVersion"] = "%(version)d"
        if not managed_fields:
            manifest["metadata"].pop("managedFields", None)
    return {kind: _insert_placeholders(manifest) for kind, manifest in manifests.items()}


def _load_sample(name):
    return json.loads((_SAMPLE_DIRECTORY / f"{name}.json").read_text().replace("%", "%%"))


def _insert_placeholders(manifest):
    text = json.dumps(manifest, separators=(",", ":"))
    for sample_value, placeholder in _PLACEHOLDERS.items():
        text = text.replace(sample_value, placeholder)
    # With a fixed timestamp, the age of an object would depend on the clock, and could be negative.
    for timestamp in ("2027-01-02T09:59:19Z", "2027-01-02T09:59:20Z"):
        text = text.replace(timestamp, "%(created)s")
    return text.replace('"<status>"', "%(status)s")


def _add_constraints(spec, shape):
    if shape.has_hostname_spread:
        spec["topologySpreadConstraints"].append(
            objects.build_spread_constraint("checkout", objects.HOSTNAME, is_hard=False)
        )
    if shape.has_anti_affinity:
        term = {"topologyKey": objects.HOSTNAME, "labelSelector": {"matchLabels": {"app": "checkout"}}}
        spec["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def _build_workload(name, shape):
    manifest = _load_sample(name)
    _add_constraints(manifest["spec"]["template"]["spec"], shape)
    for section in (manifest["spec"], manifest["status"]):
        section |= {key: "<replicas>" for key in section if key.lower().endswith("replicas")}
    return manifest


def _build_pod(shape, state):
    manifest = _load_sample("pod")
    _add_constraints(manifest["spec"], shape)
    if shape.has_unique_labels:
        manifest["metadata"]["labels"]["instance"] = "checkout-5cb19bb9"
    if state == "Terminating":
        manifest["metadata"] |= {"deletionTimestamp": "%(created)s", "deletionGracePeriodSeconds": 30}
    if state in ("Unbound", "Starting"):
        manifest["status"] = {"phase": "Pending", "qosClass": "Burstable"}
    if state == "Unbound":
        del manifest["spec"]["nodeName"]
    return manifest


def _build_pdb():
    manifest = _load_sample("pdb")
    manifest["status"] |= {"currentHealthy": "<replicas>", "expectedPods": "<replicas>", "desiredHealthy": "<fewer>"}
    return manifest


def _build_namespace():
    manifest = objects.build_namespace("t", labels={"kubernetes.io/metadata.name": "t"})
    manifest["metadata"] |= {"uid": "%(serial)s-0000-4000-8000-000000000000", "creationTimestamp": "%(created)s"}
    return manifest | {"spec": {"finalizers": ["kubernetes"]}, "status": {"phase": "Active"}}


def _build_vpa():
    manifest = objects.build_vpa("checkout", "t", mode="%(mode)s")
    manager = {
        "manager": "trimtab",
        "operation": "Update",
        "fieldsType": "FieldsV1",
        "fieldsV1": _STATUS_MANAGED_FIELDS,
    }
    manifest["metadata"] |= {
        "uid": "%(serial)s-0000-4000-8000-000000000001",
        "generation": 1,
        "creationTimestamp": "%(created)s",
        "managedFields": [manager | {"apiVersion": manifest["apiVersion"], "subresource": "status"}],
    }
    return manifest | {"status": "<status>"}
