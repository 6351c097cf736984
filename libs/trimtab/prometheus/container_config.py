"""Determines the current containers of one namespace's workloads, and their configuration."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import replace

from trimtab.prometheus.activity import NamespaceActivity, PodActivity, get_first_sample_s, get_last_sample_s
from trimtab.prometheus.client import PrometheusSeries
from trimtab.prometheus.hpas import ReportedHpa
from trimtab.prometheus.namespaces import NamespaceClient
from trimtab.prometheus.owners import OwnerResolver
from trimtab.prometheus.pod_specs import ReportedPodSpec, read_pod_specs
from trimtab.sizing.model import SeriesKey
from trimtab.sizing.usage import ContainerConfig
from trimtab.units import DAY_S, HOUR_S

# All pods of these kinds come from one template, so the newest pod shows which containers the workload has now.
_SINGLE_TEMPLATE_KINDS = (
    "CronJob",
    "DaemonSet",
    "Deployment",
    "DeploymentConfig",
    "ReplicaSet",
    "ReplicationController",
    "Rollout",
    "StatefulSet",
)
# By kind: a metric that exists as long as the workload does, even without pods, and the label with its name.
_EXISTENCE_METRICS = {
    "CronJob": ("kube_cronjob_info", "cronjob"),
    "DaemonSet": ("kube_daemonset_status_desired_number_scheduled", "daemonset"),
    "Deployment": ("kube_replicaset_owner", "owner_name"),
    "StatefulSet": ("kube_statefulset_replicas", "statefulset"),
}
_DEBUG_CONTAINER_PATTERN = re.compile(r"debugger-[a-z0-9]{5}")  # The default name under `kubectl debug`.
_MAX_SCRAPE_GAP_S = 300


async def read_container_configs(
    client: NamespaceClient,
    owners: OwnerResolver,
    activity: NamespaceActivity,
    workloads: list[str],
    hpas: Mapping[str, ReportedHpa],
    end_s: float,
) -> dict[SeriesKey, ContainerConfig]:
    """Return the configuration of each current container of `workloads`. Removed and ephemeral ones are omitted."""
    newest_pods = {
        workload: _list_reference_pods(workload, activity.pods_by_workload[workload], owners) for workload in workloads
    }
    last_samples_s = {
        pod: get_last_sample_s(activity.pods_by_workload[workload][pod])
        for workload, pods in newest_pods.items()
        for pod in pods
    }
    specs = await _read_latest_specs(client, last_samples_s, end_s)
    idle_workloads = [
        workload for workload, pods in newest_pods.items() if last_samples_s[pods[-1]] < end_s - _MAX_SCRAPE_GAP_S
    ]
    deleted_workloads = await _find_deleted_workloads(client, idle_workloads, end_s)
    configs: dict[SeriesKey, ContainerConfig] = {}
    for workload, pods in newest_pods.items():
        hpa = hpas.get(workload, ReportedHpa())
        for pod in pods:
            pod_activity, spec = activity.pods_by_workload[workload][pod], specs.get(pod, ReportedPodSpec())
            for container, config in _list_containers(pod_activity, spec, owners.is_batch_pod(pod)).items():
                configs[workload, container] = replace(
                    config,
                    hpa_resources=hpa.utilization_resources,
                    hpa_scaling=hpa.scaling,
                    hpa_name=hpa.name,
                    are_limits_known=pod in specs or owners.has_pod(pod),
                    is_workload_guessed=owners.is_guessed(pod),
                    is_workload_deleted=workload in deleted_workloads,
                    has_cpu_samples=(workload, container) in activity.series_with_cpu,
                )
    return configs


def _list_reference_pods(workload: str, pods: dict[str, PodActivity], owners: OwnerResolver) -> list[str]:
    """Return the pods that define the containers of `workload`, the newest last."""
    last_sample_s = max(map(get_last_sample_s, pods.values()))

    def get_sort_key(pod: str) -> tuple[bool, bool, float, int, str]:
        is_running = get_last_sample_s(pods[pod]) >= last_sample_s - _MAX_SCRAPE_GAP_S
        # A StatefulSet reuses its pod names, and updates the highest ordinal first.
        return owners.has_pod(pod), is_running, get_first_sample_s(pods[pod]), len(pod), pod

    sampled_pods = [pod for pod in pods if get_last_sample_s(pods[pod]) >= last_sample_s - DAY_S]
    if workload.split("/")[1] in _SINGLE_TEMPLATE_KINDS:
        return [max(sampled_pods, key=get_sort_key)]
    return sorted(sampled_pods, key=get_sort_key)


async def _read_latest_specs(
    client: NamespaceClient, last_samples_s: dict[str, float], end_s: float
) -> dict[str, ReportedPodSpec]:
    """Return the specs at `end_s`, and for each deleted pod in `last_samples_s` the spec on its last day."""
    specs = await read_pod_specs(client, end_s)
    ages_s = (end_s - last_s for pod, last_s in last_samples_s.items() if pod not in specs)
    for day_offset in sorted({min(age_s, client.source.history_s) // DAY_S for age_s in ages_s}):
        # The extra hour covers a pod that ended just before that day, since a sample lags by up to one step.
        specs = await read_pod_specs(client, end_s - day_offset * DAY_S, DAY_S + HOUR_S) | specs
    return specs


def _list_containers(activity: PodActivity, spec: ReportedPodSpec, is_batch_pod: bool) -> dict[str, ContainerConfig]:
    if spec.is_complete:
        return spec.containers
    # A pod may be recreated under its name with other containers, whereas those of a batch pod end at different times.
    min_last_s = get_last_sample_s(activity) - (DAY_S if is_batch_pod else _MAX_SCRAPE_GAP_S)
    sampled_containers = {
        container: ContainerConfig()
        for container, sample_range in activity.items()
        if sample_range.last_s >= min_last_s and not _DEBUG_CONTAINER_PATTERN.fullmatch(container)
    }
    return sampled_containers | spec.containers


async def _query_labels(
    client: NamespaceClient, metric: str, labels: str, span_s: float, end_s: float, *matchers: str
) -> list[PrometheusSeries]:
    return await client.query_instant(
        lambda select: f"group by ({labels}) (last_over_time({select(metric, *matchers)}[{span_s:.0f}s]))", end_s
    )


async def _find_deleted_workloads(client: NamespaceClient, workloads: list[str], end_s: float) -> set[str]:
    """Return the workloads that kube-state-metrics reported earlier, but not in the last hour."""
    deleted_workloads: set[str] = set()
    for kind in sorted(_EXISTENCE_METRICS.keys() & {workload.split("/")[1] for workload in workloads}):
        metric, label = _EXISTENCE_METRICS[kind]
        spans_s = client.source.history_s if kind == "CronJob" else DAY_S, HOUR_S
        results = await asyncio.gather(*(_query_labels(client, metric, label, span_s, end_s) for span_s in spans_s))
        earlier_names, current_names = ({series.metric.get(label) for series in result} for result in results)
        deleted_workloads.update(f"{client.namespace}/{kind}/{name}" for name in earlier_names - current_names)
    return deleted_workloads.intersection(workloads)
