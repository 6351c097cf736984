"""Reads the containers of one namespace's pods from kube-state-metrics."""

import asyncio
import math
from dataclasses import dataclass, field, replace

from trimtab.api.objects import RESOURCES
from trimtab.prometheus.client import PrometheusSeries, get_pod_and_container
from trimtab.prometheus.namespaces import CONTAINER_LABELS, NamespaceClient, SelectorBuilder
from trimtab.sizing.usage import ContainerConfig

CONTAINER_METRIC_PREFIXES = {"app": "kube_pod_container", "init": "kube_pod_init_container"}
_AMOUNTS_PER_UNIT = {"cpu": 1000, "memory": 1}


@dataclass
class ReportedPodSpec:
    containers: dict[str, ContainerConfig] = field(default_factory=dict)
    is_complete: bool = False  # Without `kube_pod_container_info`, containers without resources are missing.


async def read_pod_specs(client: NamespaceClient, end_s: float, span_s: int = 0) -> dict[str, ReportedPodSpec]:
    """Return the pods that existed at `end_s`, or within `span_s` before it, by name."""

    async def query_metric(metric: str) -> list[PrometheusSeries]:
        def build_query(select: SelectorBuilder) -> str:
            vector = f"last_over_time({select(metric)}[{span_s}s])" if span_s else select(metric)
            return f"max by ({CONTAINER_LABELS}, resource, restart_policy, image) ({vector})"

        return await client.query_instant(build_query, end_s)

    metrics = [
        (role, suffix)
        for role in CONTAINER_METRIC_PREFIXES
        for suffix in ("resource_requests", "resource_limits", "info")
    ]
    results = await asyncio.gather(
        *(query_metric(f"{CONTAINER_METRIC_PREFIXES[role]}_{suffix}") for role, suffix in metrics)
    )
    specs: dict[str, ReportedPodSpec] = {}
    for (role, suffix), result in zip(metrics, results, strict=True):
        for series in result:
            pod, container = get_pod_and_container(series)
            spec = specs.setdefault(pod, ReportedPodSpec())
            spec.is_complete |= (role, suffix) == ("app", "info")
            config = replace(spec.containers.get(container, ContainerConfig()), role=role)
            spec.containers[container] = _update_config(config, suffix, series)
    return specs


def _update_config(config: ContainerConfig, suffix: str, series: PrometheusSeries) -> ContainerConfig:
    if suffix == "info":
        role = "sidecar" if config.role == "init" and series.metric.get("restart_policy") == "Always" else config.role
        return replace(config, role=role, image=series.metric.get("image", ""))
    resource = next((resource for resource in RESOURCES if resource == series.metric.get("resource")), None)
    if resource is None:
        return config
    amount = math.ceil(round(series.value[1] * _AMOUNTS_PER_UNIT[resource], 3))
    if suffix == "resource_requests":
        return replace(config, requests=config.requests.replace_amount(resource, amount))
    return replace(config, limits=config.limits.replace_amount(resource, amount))
