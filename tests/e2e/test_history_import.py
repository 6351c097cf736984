"""A new installation recommends from VPA checkpoints and Prometheus history, on a real control plane."""

import json

from tests.harness import objects
from tests.harness.product import TrimtabInstance
from tests.harness.prometheus import PrometheusServer
from tests.harness.waiting import wait_until
from tests.support import vpa_vectors
from tests.support.cluster_operations import get_vpa_status, install_crds
from tests.support.prometheus_history import build_two_cluster_history
from trimtab.units import GIB, parse_amount, parse_millicores


def get_target(cluster, name, namespace):
    status = get_vpa_status(cluster, namespace, name)
    for recommendation in status.get("recommendation", {}).get("containerRecommendations", []):
        return parse_millicores(recommendation["target"]["cpu"]), parse_amount(recommendation["target"]["memory"])
    return None


def test_imported_history_gives_recommendations_and_survives_restart(cluster):
    install_crds(cluster)
    cluster.api.create(objects.build_namespace("shop"))
    for name, namespace in (("web", "shop"), ("diurnal", "default")):
        cluster.api.create(
            objects.build_deployment(name, namespace, replicas=0), objects.build_vpa(name, namespace, mode="Off")
        )
    cluster.api.create(json.loads(vpa_vectors.CHECKPOINT_PATH.read_text()))
    expected_target = vpa_vectors.load_expected("checkpoint/loaded")["final"]["recommendations"]["diurnal"]["app"][
        "target"
    ]

    with PrometheusServer(build_two_cluster_history()) as prometheus:
        flags = "--algorithm=vpa", f"--prometheus={prometheus.url}", "--prometheus-selector=cluster=prod"
        with TrimtabInstance(cluster, *flags, services=("recommender", "reporter")) as trimtab:
            assert wait_until(lambda: get_target(cluster, "diurnal", "default")) == tuple(expected_target.values())
            cpu_millicores, memory_bytes = wait_until(lambda: get_target(cluster, "web", "shop"))
            assert cpu_millicores == 587 and GIB < memory_bytes < 1.25 * GIB

            trimtab.processes["trimtab"].stop()
            prometheus.stop()
            cluster.api.create(objects.build_vpa("web", "shop", mode="Off", name="second"))
            trimtab.processes["trimtab"].start()
            assert wait_until(lambda: get_target(cluster, "second", "shop")) == (cpu_millicores, memory_bytes)
