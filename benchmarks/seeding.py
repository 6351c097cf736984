"""Loads a generated cluster into a real control plane."""

import base64
import contextlib
import itertools
import json
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

from tests.harness import objects
from tests.harness.control_plane import ControlPlane
from tests.harness.metrics_api import FakeMetricsApi

_CRD_DIRECTORY = Path(__file__).parents[1] / "deploy/helm/trimtab/crds"
_ETCD_KEY_FORMATS = {
    "Namespace": "namespaces/%(namespace)s",
    "Node": "minions/%(node)s",
    "Deployment": "deployments/%(namespace)s/%(app)s",
    "ReplicaSet": "replicasets/%(namespace)s/%(app)s-%(revision)s",
    "PodDisruptionBudget": "poddisruptionbudgets/%(namespace)s/%(app)s",
    "VerticalPodAutoscaler": "autoscaling.k8s.io/verticalpodautoscalers/%(namespace)s/%(app)s",
    "Pod": "pods/%(namespace)s/%(name)s",
}
_PUTS_PER_TRANSACTION = 100


def install_crds(control_plane):
    for path in _CRD_DIRECTORY.glob("*.yaml"):
        control_plane.apply_file(path)


@contextlib.contextmanager
def start_seeded_control_plane(cluster):
    """Yield a real API server and etcd that contain `cluster`. No controller runs, so the objects do not change.

    The objects are written directly to etcd, which is ten times as fast as creating them through the API.
    """
    with ControlPlane() as control_plane:
        install_crds(control_plane)
        control_plane.api.create(objects.build_namespace("trimtab"))
        control_plane.cleanup.close()
        for process in (control_plane.scheduler, control_plane.controller_manager, control_plane.apiserver):
            process.kill()
        _write_to_etcd(control_plane, cluster)
        control_plane.apiserver.start()
        with _build_metrics_api(control_plane, cluster) as metrics_api:
            metrics_api.install()
            yield control_plane


def _write_to_etcd(control_plane, cluster):
    url = next(flag for flag in control_plane.etcd.command if flag.startswith("--listen-client-urls")).partition("=")[2]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    puts = (
        _build_put_request(cluster, kind, fields) for kind in _ETCD_KEY_FORMATS for fields in cluster.list_objects(kind)
    )
    while batch := list(itertools.islice(puts, _PUTS_PER_TRANSACTION)):
        opener.open(f"{url}/v3/kv/txn", json.dumps({"success": batch}).encode()).close()


def _build_put_request(cluster, kind, fields):
    key = "/registry/" + _ETCD_KEY_FORMATS[kind] % (fields.get("workload", {}) | fields)
    parts = {"key": key, "value": cluster.render_object(kind, fields)}
    return {"request_put": {name: base64.b64encode(text.encode()).decode() for name, text in parts.items()}}


def _build_metrics_api(control_plane, cluster):
    class GeneratedMetrics(FakeMetricsApi):
        def _build_response(self, url):
            status, response = super()._build_response(url)
            if "items" in response:
                response["items"] = list(map(json.loads, cluster.render_pod_metrics(time.time())))
            return status, response

    return GeneratedMetrics(control_plane.api, SimpleNamespace(list_running_pods=list), control_plane.certificate)
