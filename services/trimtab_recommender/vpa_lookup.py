"""Maps VPA objects to the workloads that they cover, and to the algorithm and tuning of the sizing model."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from trimtab.api.autoscaling import DEFAULT_CONTAINER_POLICY, VerticalPodAutoscaler
from trimtab.api.objects import RESOURCES, Pod, Workload, WorkloadId
from trimtab.autoscaling.policy import (
    SizingPolicy,
    build_sizing_policy,
    check_hpa_exclusion,
    get_configured_algorithm,
    list_served_vpas,
)
from trimtab.cluster.selectors import match_selector
from trimtab.cluster.sizing_groups import is_job_group
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.sizing.algorithm import Tuning, UpdateMethod
from trimtab.sizing.model import SizingModel
from trimtab_recommender.history_keys import NodeTypeIndex, get_history_key

_METHOD_BY_MODE = {
    "InPlace": UpdateMethod.IN_PLACE,
    "InPlaceOrRecreate": UpdateMethod.IN_PLACE,
    "Off": UpdateMethod.MANUAL,
}
_TUNING_FIELDS = ("oom_bump_ratio", "oom_min_bump_bytes", "memory_window_s", "memory_window_count")


def get_algorithm_name(vpa: VerticalPodAutoscaler | None, model: SizingModel) -> str:
    """Return the algorithm that `vpa` names, else the default of `model`."""
    return (get_configured_algorithm(vpa) if vpa else "") or model.default_algorithm


def list_vpa_workloads(view: ClusterView, vpa: VerticalPodAutoscaler) -> list[WorkloadId]:
    """Return the target of `vpa`, or the workloads that its label selector matches."""
    if vpa.target:
        return [vpa.target]
    namespace = view.get_namespace(vpa.namespace)
    matches: list[Pod | Workload] = list(namespace.select_pods(vpa.selector))
    if not matches:  # A CronJob needs a recommendation before its next pod exists.
        matches = [
            workload
            for objects in namespace.by_kind.values()
            for workload in objects.values()
            if isinstance(workload, Workload) and match_selector(vpa.selector, workload.template_labels)
        ]
    return sorted(set(map(namespace.get_workload_id, matches)))


def apply_tuning(model: SizingModel, view: ClusterView, settings: Settings, workloads: Iterable[WorkloadId]) -> None:
    """Register the algorithms of `workloads` in `model`, and tune their series by their sizing policies."""
    series_by_tuning: dict[Tuning, list[int]] = {}
    node_types = NodeTypeIndex(model)
    for workload in workloads:
        if is_job_group(workload):  # Its Jobs tune its series.
            continue
        vpas = list_served_vpas(view, settings, workload)
        for vpa in vpas:
            model.get_or_add_algorithm(get_algorithm_name(vpa, model))
        policy = build_sizing_policy(view, vpas[0], workload) if vpas else None
        method = _get_update_method(view, policy) if policy else UpdateMethod.MANUAL
        series_by_container = model.workloads.get(get_history_key(model, view, workload), {})
        if any(hpa.scaling for hpa in view.get_namespace(workload.namespace).find_hpas(workload)):
            model.demand.track_series(np.array(list(series_by_container.values()), np.int64))
        type_series = (model.workloads[key].items() for key in node_types.get_keys(workload).values())
        for container_name, series_index in chain(series_by_container.items(), *type_series):
            container_policy = policy.get_container_policy(container_name) if policy else DEFAULT_CONTAINER_POLICY
            overrides = {
                name: value for name in _TUNING_FIELDS if (value := getattr(container_policy, name)) is not None
            }
            is_resized_jointly = policy is None or _are_both_resources_applied(policy, container_name)
            tuning = Tuning(method, is_resized_jointly=is_resized_jointly, **overrides)
            series_by_tuning.setdefault(tuning, []).append(series_index)
    for tuning, series_indexes in series_by_tuning.items():
        model.set_tuning(np.array(series_indexes), tuning)


def _are_both_resources_applied(policy: SizingPolicy, container_name: str) -> bool:
    controlled_resources = policy.get_container_policy(container_name).controlled_resources
    return all(
        resource in controlled_resources and not check_hpa_exclusion(policy.hpas, (container_name, resource))
        for resource in RESOURCES
    )


def _get_update_method(view: ClusterView, policy: SizingPolicy) -> UpdateMethod:
    method = _METHOD_BY_MODE.get(policy.update_mode, UpdateMethod.EVICTION)
    workload = view.get_workload(policy.workload)
    containers = workload.template.containers if workload and workload.template else ()
    # A resize that restarts a container is as disruptive as an eviction.
    if method == UpdateMethod.IN_PLACE and any(container.restart_on_resize for container in containers):
        return UpdateMethod.EVICTION
    return method
