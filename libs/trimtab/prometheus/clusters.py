"""Rejects a selection with series of several clusters, whose workloads may have the same names.

No label name is standard, and nodes, scrape jobs and Prometheus replicas also add labels with several values. So a
label counts as a cluster label if its name says so, or if the series show it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from trimtab.errors import InvalidInputError
from trimtab.prometheus.client import PrometheusClient, PrometheusSeries, get_pod_and_container
from trimtab.prometheus.namespaces import CONTAINER_MATCHERS, MEMORY_METRIC, POD_LABELS, NamespaceClient
from trimtab.prometheus.owners import OwnerResolver
from trimtab.prometheus.source import PrometheusSource, format_matcher, get_matcher_label
from trimtab.units import DAY_S

_CLUSTER_LABEL_PATTERN = re.compile(r"(.*_)?cluster(_?(name|id|uid))?", re.I)
# Labels that vary within one cluster.
_LOCAL_LABEL_PATTERN = re.compile(
    r"__name__|id|name|instance|(.*_)?(pod|container|image|uid|node|host|hostname|replica|replicaset|shard)(_.*)?"
)
_MIN_OVERLAP_S = 900  # Exceeds the 5 minutes for which the series of a replaced pod remains visible.
_MAX_DUPLICATE_RATIO = 1.1  # Between the means of two scrapes of one container's memory.


async def check_cluster_labels(client: PrometheusClient, end_s: float) -> None:
    """Raise `InvalidInputError` if a label such as `cluster` or `k8s_cluster_name` has several values."""
    source = client.source
    arguments = source.build_selector(MEMORY_METRIC, *CONTAINER_MATCHERS), end_s - source.history_s, end_s
    labels = filter(_CLUSTER_LABEL_PATTERN.fullmatch, await client.list_label_names(*arguments))
    _reject_clusters(source, {label: await client.get_label_values(label, *arguments) for label in labels})


async def check_namespace_series(client: NamespaceClient, owners: OwnerResolver, time_s: float) -> None:
    """Raise `InvalidInputError` if the series of one namespace at `time_s` come from several clusters."""
    containers = await client.query_instant(
        lambda select: "avg_over_time({0}[{1}s]) and {0} and {0} offset {1}s".format(
            select(MEMORY_METRIC, *CONTAINER_MATCHERS), _MIN_OVERLAP_S
        ),
        time_s,
    )
    pods = await client.query_instant(lambda select: select("kube_pod_owner"), time_s)
    values_by_label = {label: _find_name_collision(containers, label) for label in _list_varying_labels(containers)}
    for label in _list_varying_labels(pods):
        if not values_by_label.get(label):
            values_by_label[label] = await _find_split_workload(client, owners, pods, label, time_s)
    _reject_clusters(client.source, values_by_label)


def _list_varying_labels(series_list: list[PrometheusSeries]) -> list[str]:
    return [
        label
        for label in {label for series in series_list for label in series.metric}
        if label.isidentifier()  # `--prometheus-selector` accepts no other name.
        and not label.startswith("owner_")
        and not _LOCAL_LABEL_PATTERN.fullmatch(label)
        and len({series.metric.get(label) for series in series_list}) > 1
    ]


def _find_name_collision(containers: list[PrometheusSeries], label: str) -> set[str]:
    """Return the values of `label` under which different containers have the same pod and container name."""
    groups: defaultdict[tuple[str, str], defaultdict[str, list[PrometheusSeries]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for series in containers:
        groups[get_pod_and_container(series)][series.metric.get(label, "")].append(series)
    return {value for group in groups.values() if _are_different_containers(group.values()) for value in group}


def _are_different_containers(series_lists: Collection[list[PrometheusSeries]]) -> bool:
    """Compare the cgroup paths, which contain the pod's UID, or else the memory usage."""
    if len(series_lists) == 1:
        return False
    cgroups = [{series.metric.get("id", "") for series in series_list} for series_list in series_lists]
    if not any("" in paths for paths in cgroups):
        return not set.intersection(*cgroups)
    means_bytes = [max(series.value[1] for series in series_list) for series_list in series_lists]
    return max(means_bytes) > _MAX_DUPLICATE_RATIO * min(means_bytes)


async def _find_split_workload(
    client: NamespaceClient, owners: OwnerResolver, pods: list[PrometheusSeries], label: str, time_s: float
) -> set[str]:
    """Return the values of `label` that partition the pods of a workload, in kube-state-metrics and cAdvisor alike.

    A node's label is only on cAdvisor's series, and duplicate scrapes give each pod all values.
    """
    values_by_pod = _group_values_by_pod(pods, label)
    if not _find_partition_values(owners, values_by_pod):
        return set()
    usage = await client.query_instant(
        lambda select: (
            f"group by ({POD_LABELS}, {label}) (last_over_time({select(MEMORY_METRIC, *CONTAINER_MATCHERS)}[{DAY_S}s]))"
        ),
        time_s,
    )
    usage_values_by_pod = _group_values_by_pod(usage, label)
    common_pods = values_by_pod.keys() & usage_values_by_pod.keys()
    matching_values = {pod: values_by_pod[pod] for pod in common_pods if values_by_pod[pod] == usage_values_by_pod[pod]}
    return _find_partition_values(owners, matching_values)


def _group_values_by_pod(series_list: list[PrometheusSeries], label: str) -> dict[str, set[str]]:
    values_by_pod: dict[str, set[str]] = {}
    for series in series_list:
        values_by_pod.setdefault(series.metric.get("pod", ""), set()).add(series.metric.get(label, ""))
    return values_by_pod


def _find_partition_values(owners: OwnerResolver, values_by_pod: dict[str, set[str]]) -> set[str]:
    values_by_workload: defaultdict[str, set[str]] = defaultdict(set)
    for pod, values in values_by_pod.items():
        if len(values) == 1:
            values_by_workload[owners.get_workload_key(pod)] |= values
    return {value for values in values_by_workload.values() if len(values) > 1 for value in values}


def _reject_clusters(source: PrometheusSource, values_by_label: Mapping[str, Collection[str]]) -> None:
    """Raise if a label has several values, unless the selector names such a label and so combines them on purpose."""
    labels = sorted(label for label, values in values_by_label.items() if len(values) > 1)
    if not labels or any(get_matcher_label(matcher) in labels for matcher in source.matchers):
        return
    label = max(labels, key=lambda label: len(values_by_label[label]))
    values = sorted(values_by_label[label], key=lambda value: (not value, value))
    raise InvalidInputError(
        f"Prometheus at {source.redacted_url} holds {len(values)} clusters, which differ in the "
        f"label{'s' * (len(labels) > 1)} {', '.join(labels)}; "
        f"choose one, as in --prometheus-selector {format_matcher(label, values[0])!r}"
    )
