"""Deletes the state of deleted pods, containers and workloads, so that it is bounded by the cluster's size."""

import numpy as np

from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import WorkloadId, get_base_kind
from trimtab.cluster.sizing_groups import is_job_group
from trimtab.cluster.view import ClusterView
from trimtab.sizing.adaptive import usage_history
from trimtab.sizing.model import SizingModel
from trimtab.units import DAY_S, HOUR_S
from trimtab_recommender.history_keys import is_node_type_key, parse_workload_key

_POD_GRACE_S = 600  # For samples that are still in transit.
_OOM_GRACE_S = 2 * HOUR_S  # Exceeds the TTL of an Event, so that a repeated OOM kill is deduplicated.
_SERIES_GRACE_S = HOUR_S
_MIN_RETENTION_S = usage_history.HISTORY_DAYS * DAY_S  # The span of the daily peaks that `adaptive` uses.
_ONE_OFF_KINDS = ("Pod", "Job")  # Their names are rarely reused, whereas a Deployment may be installed again.


def has_workload(view: ClusterView, workload: WorkloadId) -> bool:
    return view.get_workload(workload) is not None or bool(view.list_workload_pods(workload))


def prune_expired_state(model: SizingModel, view: ClusterView, now_s: float) -> list[WorkloadId]:
    """Delete expired instances and series from `model`, and return the workloads that lost a series."""
    metadata = model.instance_metadata
    is_inactive = model.get_last_sample_times_s() < now_s - _POD_GRACE_S
    expired_instances = []
    is_candidate = is_inactive & (metadata["oom_s"] < now_s - _OOM_GRACE_S) & (metadata["series"] >= 0)
    for index in np.flatnonzero(is_candidate).tolist():
        if instance := model.instances.keys[index]:
            pod = view.get_namespace(parse_workload_key(instance[0]).namespace).pods.get(instance[1])
            # A terminated pod's status keeps its OOM kill, which the watcher reports again after every restart.
            if pod is None or (pod.is_terminal and np.isinf(metadata["oom_s"][index])):
                expired_instances.append(index)
    model.delete_instances(np.array(expired_instances, np.int64))

    inactive_series = np.flatnonzero(model.series_metadata["last_s"] < now_s - _SERIES_GRACE_S).tolist()
    keys = {
        index: key for index in inactive_series if index < len(model.series.keys) and (key := model.series.keys[index])
    }
    expired_series = {
        index: parse_workload_key(key[0])
        for index, key in keys.items()
        if _has_expired(model, view, index, *key, now_s)
    }
    if expired_series:
        model.delete_series(np.array(list(expired_series)))
    return list(expired_series.values())


def _has_expired(
    model: SizingModel, view: ClusterView, index: int, workload_key: str, container_name: str, now_s: float
) -> bool:
    workload, last_s = parse_workload_key(workload_key), model.series_metadata["last_s"]
    if is_job_group(workload) or is_node_type_key(workload_key):  # No object shows whether these will return.
        return bool(last_s[index] < now_s - _MIN_RETENTION_S)
    if not has_workload(view, workload):
        # A VPA object declares that its target will return, as a monthly Job does; their number bounds this state.
        if view.get_namespace(workload.namespace).find_autoscalers(VerticalPodAutoscaler, workload):
            return False
        memory_window_s = model.tuning["memory_window_s"][index] * model.tuning["memory_window_count"][index]
        return get_base_kind(workload.kind) in _ONE_OFF_KINDS or bool(
            last_s[index] < now_s - max(memory_window_s, _MIN_RETENTION_S)
        )
    # Expire only if another container has newer samples: an idle CronJob has no pod that lists its injected sidecar.
    if last_s[index] >= max(last_s[sibling] for sibling in model.workloads[workload_key].values()) - _SERIES_GRACE_S:
        return False
    workload_object = view.get_workload(workload)
    specs = [workload_object and workload_object.template, *(pod.spec for pod in view.list_workload_pods(workload))]
    return not any(
        container.name == container_name and container.role != "init"
        for spec in specs
        if spec
        for container in spec.containers
    )
