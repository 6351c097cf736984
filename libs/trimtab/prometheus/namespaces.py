"""Lists namespaces and queries their series, under either label convention.

A scrape job without `honor_labels` overwrites `namespace`, `pod` and `container` with those of the exporter's own pod,
and renames each label that it overwrites to `exported_*`.
"""

import asyncio
from collections.abc import Callable
from itertools import chain
from typing import Protocol

from trimtab.prometheus.client import PrometheusClient, PrometheusSeries
from trimtab.prometheus.source import PrometheusSource, format_matcher, format_selector, get_matcher_label

MEMORY_METRIC = "container_memory_working_set_bytes"
CONTAINER_MATCHERS = ('container!=""', 'container!="POD"', 'pod!=""')  # Excludes the totals of pods and nodes.
POD_LABELS = "pod, exported_pod"  # For `by` clauses.
CONTAINER_LABELS = f"{POD_LABELS}, container, exported_container"
_EXPORTED_NAMESPACE = "exported_namespace"
_STATE_METRICS = ("kube_pod_owner", "kube_pod_container_resource_requests")


class SelectorBuilder(Protocol):
    def __call__(self, metric: str, *matchers: str) -> str: ...


QueryBuilder = Callable[[SelectorBuilder], str]


class NamespaceClient:
    """Runs each query once per label convention. Results have the original `pod` and `container` labels."""

    def __init__(self, client: PrometheusClient, namespace: str, has_exported_labels: bool) -> None:
        self.namespace, self.source = namespace, client.source
        self._client = client
        namespace_labels = ("namespace", _EXPORTED_NAMESPACE) if has_exported_labels else ("namespace",)
        self._selector_builders = [
            _create_selector_builder(client.source, label, format_matcher(label, namespace))
            for label in namespace_labels
        ]

    async def query_instant(self, build_query: QueryBuilder, time_s: float) -> list[PrometheusSeries]:
        queries = map(build_query, self._selector_builders)
        return _merge_results(await asyncio.gather(*(self._client.query_instant(query, time_s) for query in queries)))

    async def query_range(self, build_query: QueryBuilder, start_s: float, end_s: float) -> list[PrometheusSeries]:
        queries = map(build_query, self._selector_builders)
        return _merge_results(
            await asyncio.gather(*(self._client.query_range(query, start_s, end_s) for query in queries))
        )


async def list_namespaces(client: PrometheusClient, end_s: float) -> dict[str, NamespaceClient]:
    """Return a client for each namespace with usage in the history before `end_s`, sorted by name."""

    async def list_values(label: str, metric: str, *matchers: str) -> set[str]:
        selector = _create_selector_builder(client.source, label)(metric, *matchers)
        return set(await client.get_label_values(label, selector, end_s - client.source.history_s, end_s))

    names = await list_values("namespace", MEMORY_METRIC, *CONTAINER_MATCHERS)
    exported_names = await list_values(_EXPORTED_NAMESPACE, MEMORY_METRIC, *CONTAINER_MATCHERS)
    names |= exported_names
    for metric in _STATE_METRICS:
        exported_names |= await list_values(_EXPORTED_NAMESPACE, metric)
    return {name: NamespaceClient(client, name, name in exported_names) for name in sorted(names)}


def _create_selector_builder(source: PrometheusSource, namespace_label: str, *scope: str) -> SelectorBuilder:
    """Return a builder of selectors for the series whose original namespace is in `namespace_label`."""
    source_matchers = [
        matcher.replace("namespace", namespace_label, 1) if get_matcher_label(matcher) == "namespace" else matcher
        for matcher in source.matchers
    ]
    if namespace_label != _EXPORTED_NAMESPACE:
        scope += (format_matcher(_EXPORTED_NAMESPACE, ""),)
    return lambda metric, *matchers: format_selector(metric, *scope, *matchers, *source_matchers)


def _merge_results(results: list[list[PrometheusSeries]]) -> list[PrometheusSeries]:
    return list(chain.from_iterable(map(_restore_labels, results)))


def _restore_labels(result: list[PrometheusSeries]) -> list[PrometheusSeries]:
    """Undo the renaming. A series that lacks a label which the others export is a total, and is dropped."""
    for label in ("pod", "container"):
        exported_label = f"exported_{label}"
        if exported_series := [series for series in result if exported_label in series.metric]:
            for series in exported_series:
                series.metric[label] = series.metric.pop(exported_label)
            result = [series for series in exported_series if series.metric[label] != "POD"]
    return result
