"""Reads the HorizontalPodAutoscalers of one namespace from kube-state-metrics."""

import asyncio
from typing import NamedTuple

from trimtab.api.hpa import HpaScaling
from trimtab.api.objects import RESOURCES, ResourceName
from trimtab.prometheus.client import PrometheusSeries
from trimtab.prometheus.namespaces import NamespaceClient
from trimtab.units import DAY_S

_NAME_LABEL = "horizontalpodautoscaler"
_CURRENT_SPAN_S = 900  # A restarted exporter leaves series with outdated values, which a longer span would include.


class ReportedHpa(NamedTuple):
    name: str = ""
    utilization_resources: tuple[ResourceName, ...] = ()  # Within the last day, since a deleted HPA may return.
    scaling: HpaScaling | None = None  # Set if it scales on CPU utilisation now.


async def read_hpas(client: NamespaceClient, end_s: float) -> dict[str, ReportedHpa]:
    """Return the HPAs by the key of their workload."""

    async def query_metric(suffix: str, span_s: int, *labels: str) -> list[PrometheusSeries]:
        metric, grouping = f"kube_{_NAME_LABEL}_{suffix}", ", ".join((_NAME_LABEL, *labels))
        return await client.query_instant(
            lambda select: f"max by ({grouping}) (last_over_time({select(metric)}[{span_s}s]))", end_s
        )

    if not (infos := await query_metric("info", DAY_S, "scaletargetref_kind", "scaletargetref_name")):
        return {}
    metric_labels = "metric_name", "metric_target_type"
    results = await asyncio.gather(
        query_metric("spec_target_metric", DAY_S, *metric_labels),
        query_metric("spec_target_metric", _CURRENT_SPAN_S, *metric_labels),
        query_metric("spec_min_replicas", _CURRENT_SPAN_S),
        query_metric("spec_max_replicas", _CURRENT_SPAN_S),
    )
    recent_targets, targets, min_replicas, max_replicas = map(_index_values, results)
    hpas: dict[str, ReportedHpa] = {}
    for labels in (series.metric for series in infos):
        name = labels.get(_NAME_LABEL, "")
        workload = f"{client.namespace}/{labels.get('scaletargetref_kind')}/{labels.get('scaletargetref_name')}"
        percent = targets.get(name, {}).get(("cpu", "utilization"))
        minimum, maximum = (replicas.get(name, {}).get(("", ""), 0) for replicas in (min_replicas, max_replicas))
        scaling = None
        if percent and maximum >= max(minimum, 1):
            scaling = HpaScaling(max(minimum, 1), maximum, (("", percent),), len(targets[name]) > 1)
        other_hpa = hpas.get(workload, ReportedHpa())  # As after a rename.
        resources = tuple(
            resource
            for resource in RESOURCES
            if (resource, "utilization") in recent_targets.get(name, {}) or resource in other_hpa.utilization_resources
        )
        hpas[workload] = (
            other_hpa._replace(utilization_resources=resources)
            if other_hpa.scaling
            else ReportedHpa(name, resources, scaling)
        )
    return hpas


def _index_values(result: list[PrometheusSeries]) -> dict[str, dict[tuple[str, str], int]]:
    """Return the values by HPA name, then by the name and the type of the metric target, which may be empty."""
    values: dict[str, dict[tuple[str, str], int]] = {}
    for series in result:
        labels, value = series.metric, series.value[1]
        key = labels.get("metric_name", ""), labels.get("metric_target_type", "")
        values.setdefault(labels.get(_NAME_LABEL, ""), {})[key] = round(value) if 0 < value < 2**31 else 0
    return values
