"""Consolidation and LowNodeUtilization with the real scheduler. Each test has its own namespace and node pool."""

import contextlib
import time
from collections import Counter

import pytest

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.product import TrimtabInstance
from tests.harness.prometheus import PrometheusServer
from tests.harness.staging import add_nodes, create_bound_workload
from tests.harness.waiting import wait_until
from tests.support.consolidation import build_low_arguments
from tests.support.plugin_planning import build_policy_text
from tests.support.readiness_monitor import ReadinessMonitor
from trimtab.api.records import SteeringHint
from trimtab_admission.patches import build_score_leveling_patch, build_steering_patch

HIGH_ARGUMENTS = {"HighNodeUtilization": {"thresholds": {"cpu": 25}}}


class NodePool:
    """Nodes with 4 CPUs, whose zone is the first letter of their short name."""

    def __init__(self, cluster, name, short_names):
        self.cluster, self.name = cluster, name
        cluster.api.create(objects.build_namespace(name))
        nodes = (
            objects.build_node(f"{name}-{node}", f"zone-{node[0]}", labels={"pool": name})
            for node in short_names.split()
        )
        add_nodes(cluster, *nodes)

    def create_deployment(self, app, short_names, cpu="300m", namespace=None):
        nodes = [f"{self.name}-{node}" for node in short_names.split()]
        options = {"replicas": len(nodes), "cpu": cpu, "nodeSelector": {"pool": self.name}}
        create_bound_workload(self.cluster, objects.build_deployment(app, namespace or self.name, **options), nodes)

    def list_pods(self):
        pods = self.cluster.api.list_active_pods()
        return [pod for pod in pods if pod["spec"].get("nodeSelector") == {"pool": self.name}]

    def count_ready_pods(self):
        return Counter(
            pod["spec"]["nodeName"].removeprefix(f"{self.name}-") for pod in self.list_pods() if is_ready(pod)
        )

    def count_evictions(self):
        return sum(call.namespace.startswith(self.name) for call in self.cluster.audit.list_evictions())

    def wait_for_counts(self, expected_counts):
        wait_until(
            lambda: self.count_ready_pods() == expected_counts, 90, description=f"the pods are {expected_counts}"
        )

    @contextlib.contextmanager
    def run_trimtab(self, directory, arguments_by_plugin, *flags, kafka=None, **policy_fields):
        policy_path = directory / "policy.yaml"
        policy_path.write_text(
            build_policy_text(arguments_by_plugin, nodeSelector=f"pool={self.name}", **policy_fields)
        )
        services = {"services": ("watcher", "topology console", "evictor", "admission")} if kafka else {}
        with TrimtabInstance(
            self.cluster, f"--policy={policy_path}", "--settle=0s", *flags, kafka=kafka, **services
        ) as trimtab:
            yield trimtab
            time.sleep(1)  # allow time for any unnecessary eviction to occur


def test_steering_to_full_node_needs_leveled_spread_score(module_cluster, tmp_path):
    api, pool = module_cluster.api, NodePool(module_cluster, "level", "a1 a2 a3 b1")
    pool.create_deployment("db", "a3", cpu="3500m")
    pool.create_deployment("web", "a1 " * 8 + "a2 a2 a3")
    hint = SteeringHint("", 0, {objects.HOSTNAME: ("level-a1",)}, 0.0)

    def schedule_replica(name, is_leveled):
        """The Service gives a pod without an owner the default constraints of a replica."""
        pod = objects.build_pod(name, "level", labels={"app": "web"}, cpu="300m", nodeSelector={"pool": "level"})
        for operation in build_steering_patch(pod, hint) + (build_score_leveling_patch(pod) if is_leveled else []):
            pod["spec"][operation["path"].removeprefix("/spec/")] = operation["value"]
        api.create(pod)
        node = wait_until(lambda: api.get("Pod", name, "level")["spec"].get("nodeName"))
        api.delete("Pod", name, "level", gracePeriodSeconds=0)
        return node

    spec = {"selector": {"app": "web"}, "clusterIP": "None"}
    api.create({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web", "namespace": "level"}, "spec": spec})
    assert schedule_replica("leveled", is_leveled=True) == "level-a1"
    assert schedule_replica("plain", is_leveled=False) == "level-b1"

    with ReadinessMonitor(api) as monitor, pool.run_trimtab(tmp_path, HIGH_ARGUMENTS) as trimtab:
        pool.wait_for_counts({"a1": 10, "a3": 2})
        assert "HighNodeUtilization" in trimtab.fetch_path("/workloads/level/web")
    assert (pool.count_evictions(), monitor.get_max_unavailable("level")) == (2, 1)
    assert not any(node["spec"].get("taints") for node in api.list("Node", labels="pool=level"))


@pytest.mark.extended
def test_successor_on_kafka_finishes_nodes_shared_by_namespaces(module_cluster, kafka, tmp_path):
    pool = NodePool(module_cluster, "kafka", "a1 a2 b1 b2")
    pool.create_deployment("db", "a1 b1", cpu="2")
    for index in range(3):
        module_cluster.api.create(objects.build_namespace(namespace := f"kafka-{index}"))
        module_cluster.kubelet.set_behaviour(namespace, ready_delay_s=1)
        pool.create_deployment("web", "a2 b2", namespace=namespace)
    with pool.run_trimtab(tmp_path, HIGH_ARGUMENTS, "--partitions=4", kafka=kafka) as trimtab:
        wait_until(pool.count_evictions, 60)
        trimtab.processes["evictor"].kill()
        trimtab.processes["evictor"].start()
        pool.wait_for_counts({"a1": 4, "b1": 4})
    assert pool.count_evictions() == 6


@pytest.mark.extended
def test_surge_consolidates_single_replica(module_cluster, tmp_path):
    pool = NodePool(module_cluster, "surge", "a1 a2")
    pool.create_deployment("db", "a1", cpu="2")
    pool.create_deployment("web", "a2")
    with ReadinessMonitor(module_cluster.api) as monitor, pool.run_trimtab(tmp_path, HIGH_ARGUMENTS, "--surge"):
        pool.wait_for_counts({"a1": 2})
    assert (pool.count_evictions(), monitor.get_max_unavailable("surge")) == (1, 0)


@pytest.mark.extended
def test_low_utilization_compares_usage_from_metrics_api(module_cluster, tmp_path):
    pool, metrics = NodePool(module_cluster, "usage", "a1 a2"), module_cluster.metrics
    pool.create_deployment("web", "a1 a1 a1", cpu="100m")
    busiest_name = pool.list_pods()[1]["metadata"]["name"]
    metrics.install()
    metrics.node_usage = {"usage-a1": {"cpu": "3", "memory": "1Gi"}, "usage-a2": {"cpu": "100m", "memory": "1Gi"}}
    metrics.set_usage("usage", "web", cpu="500m", memory="100Mi")
    metrics.set_usage("usage", busiest_name, cpu="1500m", memory="100Mi")
    plugins = {"LowNodeUtilization": build_low_arguments(metricsUtilization={"source": "KubernetesMetrics"})}
    with pool.run_trimtab(tmp_path, plugins, metricsProviders=[{"source": "KubernetesMetrics"}]):
        pool.wait_for_counts({"a1": 2, "a2": 1})
    assert [call.name for call in module_cluster.audit.list_evictions(namespace="usage")] == [busiest_name]


@pytest.mark.extended
def test_low_utilization_compares_result_of_prometheus_query(module_cluster, tmp_path):
    pool = NodePool(module_cluster, "query", "a1 a2")
    pool.create_deployment("web", "a1 a1 a1 a1", cpu="100m")
    loads = {"query-a1": 0.9, "query-a2": 0.1}
    history = "".join(f'node_load{{instance="{node}"}} {load} {time.time() - 5:.0f}\n' for node, load in loads.items())
    metrics = {"source": "Prometheus", "prometheus": {"query": "last_over_time(node_load[1h])"}}
    plugins = {"LowNodeUtilization": build_low_arguments(resource="MetricResource", metricsUtilization=metrics)}
    with PrometheusServer(history) as prometheus:
        providers = [{"source": "Prometheus", "prometheus": {"url": prometheus.url}}]
        with pool.run_trimtab(tmp_path, plugins, metricsProviders=providers):
            pool.wait_for_counts({"a1": 3, "a2": 1})
    assert pool.count_evictions() == 1
