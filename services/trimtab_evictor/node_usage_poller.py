"""Polls the `metricsProviders` of the policy for the node usage that LowNodeUtilization compares."""

import asyncio
import base64
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import structlog

from trimtab.api.objects import Pod
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.pod_requests import is_workload_pod
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.plugin_arguments import METRIC_RESOURCE
from trimtab.descheduling.policy import MetricsProvider
from trimtab.descheduling.strategies.node_utilization.low_utilization import LowUtilizationStrategy
from trimtab.descheduling.strategies.node_utilization.utilization import Amounts, MeasuredUsage
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.conversion.common import ApiStruct, Quantity, decode_json_as
from trimtab.kube.kinds import POD_METRICS
from trimtab.kube.responses import ApiStatusError
from trimtab.prometheus.client import open_client
from trimtab.prometheus.source import PrometheusSource
from trimtab.units import parse_measurement

POLL_INTERVAL_S = 30.0
_SMOOTHING_WEIGHT = 0.5  # Of a new sample. The descheduler's 0.1 every 5 s adds up to 0.47 in 30 s.
_MAX_SAMPLED_NODES = 8  # Whose pods are sampled in one poll.
_NODE_METRICS_PATH = "/apis/metrics.k8s.io/v1beta1/nodes"
_TOKEN_SECRET_KEY = "prometheusAuthToken"
_SERVICE_ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")

T = TypeVar("T")
log = structlog.get_logger()


class _Usage(ApiStruct):
    cpu: Quantity
    memory: Quantity


class _Metadata(ApiStruct):
    name: str


class _NodeMetrics(ApiStruct):
    metadata: _Metadata
    usage: _Usage


class _NodeMetricsList(ApiStruct):
    items: list[_NodeMetrics] | None = None


class _ContainerMetrics(ApiStruct):
    usage: _Usage


class _PodMetrics(ApiStruct):
    containers: tuple[_ContainerMetrics, ...] = ()


class _Secret(ApiStruct):
    data: dict[str, str] = {}


class NodeUsagePoller:
    """Sets `strategy.usage`. `prometheus` is `--prometheus`, whose credentials serve a provider with the same URL."""

    def __init__(
        self, kube: KubeClient, view: ClusterView, strategy: LowUtilizationStrategy, prometheus: PrometheusSource | None
    ) -> None:
        self._kube, self._view, self._strategy, self._prometheus = kube, view, strategy, prometheus
        self._last_errors: dict[str, str] = {}  # By query.

    async def run(self, get_time_s: Callable[[], float]) -> None:
        while True:
            await self.poll_providers(get_time_s())
            await asyncio.sleep(POLL_INTERVAL_S)

    async def poll_providers(self, now_s: float) -> None:
        """A provider that fails has no usage, so no pod is moved on outdated samples."""
        for query, provider in self._strategy.list_usage_queries().items():
            try:
                if provider.source == "Prometheus":
                    self._strategy.usage[query] = await self._query_prometheus(provider, query, now_s)
                else:
                    await self._poll_metrics_api()
                self._last_errors.pop(query, None)
            except (UnavailableError, InvalidInputError, ValueError) as error:
                self._strategy.usage.pop(query, None)
                if self._last_errors.get(query) != str(error):
                    self._last_errors[query] = str(error)
                    log.warning(
                        "node usage unavailable; node strategies wait", source=provider.source, cause=str(error)
                    )

    async def _poll_metrics_api(self) -> None:
        usage = self._strategy.usage
        previous = usage.get("KubernetesMetrics", MeasuredUsage({}))
        by_node: dict[str, Amounts] = {}
        for item in (await self._get_object(_NODE_METRICS_PATH, _NodeMetricsList, "list node metrics")).items or ():
            amounts = _sum_usage([item.usage])
            old_amounts = previous.by_node.get(item.metadata.name, amounts)
            by_node[item.metadata.name] = {
                name: old_amounts[name] + _SMOOTHING_WEIGHT * (amount - old_amounts[name])
                for name, amount in amounts.items()
            }
        usage["KubernetesMetrics"] = MeasuredUsage(by_node, previous.by_pod_uid)
        nodes = self._select_sampled_nodes(self._strategy.list_overutilized_nodes())
        pods = [pod for node in nodes for pod in self._view.list_node_pods(node) if is_workload_pod(pod)]
        by_pod_uid = {pod.uid: pod_amounts for pod in pods if (pod_amounts := await self._get_pod_usage(pod))}
        usage["KubernetesMetrics"] = MeasuredUsage(by_node, by_pod_uid)

    def _select_sampled_nodes(self, nodes: Sequence[str]) -> list[str]:
        """Return the nodes of the current plan, then those of `nodes` that it has not found to be blocked."""
        plan = self._strategy.active_plan
        blocked_nodes = {
            pod.node for pod, _, refusal in plan.blocked_pods if refusal.code is not RefusalCode.INSUFFICIENT_HISTORY
        }
        ordered_nodes = (*(task.node for task in plan.tasks), *sorted(nodes, key=blocked_nodes.__contains__))
        return list(dict.fromkeys(ordered_nodes))[:_MAX_SAMPLED_NODES]

    async def _get_pod_usage(self, pod: Pod) -> Amounts | None:
        try:
            metrics = await self._get_object(
                POD_METRICS.build_path(pod.namespace, pod.name), _PodMetrics, "get pod metrics"
            )
        except ApiStatusError as error:
            if error.status == 404:  # The pod is new, or has been deleted.
                return None
            raise
        return _sum_usage([container.usage for container in metrics.containers])

    async def _query_prometheus(self, provider: MetricsProvider, query: str, now_s: float) -> MeasuredUsage:
        by_node = {}
        async with open_client(await self._build_source(provider)) as client:
            for series in await client.query_instant(query, now_s):
                node, value = series.metric.get("instance", ""), series.value[1]
                if not (0 <= value <= 1 or math.isnan(value)):
                    raise InvalidInputError(f"prometheus.query returned {value:g} for {node!r}, expected 0 to 1")
                by_node[node] = {METRIC_RESOURCE: value}
        if not by_node.keys() & self._view.nodes.keys():
            raise InvalidInputError("no series of prometheus.query has a node's name in the label instance")
        return MeasuredUsage(by_node)

    async def _build_source(self, provider: MetricsProvider) -> PrometheusSource:
        url = provider.prometheus_url
        if self._prometheus and self._prometheus.redacted_url.rstrip("/") == url.rstrip("/"):
            return self._prometheus
        # The service account's token can evict pods, so it is never sent in clear text.
        token_file = _SERVICE_ACCOUNT_DIRECTORY / "token"
        has_service_account = url.startswith("https:") and token_file.exists()
        if provider.token_secret is None and has_service_account:
            return PrometheusSource(url, token_file, ca_file=_SERVICE_ACCOUNT_DIRECTORY / "ca.crt")
        if provider.token_secret is None:
            return PrometheusSource(url)
        namespace, name = provider.token_secret
        path = f"/api/v1/namespaces/{namespace}/secrets/{name}"
        secret = await self._get_object(path, _Secret, f"get the Secret {namespace}/{name}")
        if _TOKEN_SECRET_KEY not in secret.data:
            raise InvalidInputError(f"Secret {namespace}/{name} has no key {_TOKEN_SECRET_KEY}")
        token = base64.b64decode(secret.data[_TOKEN_SECRET_KEY]).decode().strip()
        return PrometheusSource(url, headers={"Authorization": f"Bearer {token}"})

    async def _get_object(self, path: str, object_type: type[T], operation: str) -> T:
        response = await self._kube.send_request("GET", path)
        if not response.ok:
            raise ApiStatusError(operation, response)
        return decode_json_as(response.body, object_type)


def _sum_usage(usages: Sequence[_Usage]) -> Amounts:
    return {
        "cpu": sum(parse_measurement(usage.cpu, 1000) for usage in usages),
        "memory": sum(parse_measurement(usage.memory) for usage in usages),
    }
