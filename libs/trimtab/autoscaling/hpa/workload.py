"""Describes a workload under an HPA for the planner: the containers that the HPA measures, and their bounds."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trimtab.api.hpa import HpaScaling
from trimtab.api.objects import UNSET_RESOURCES, Container, Pod, PodSpec
from trimtab.api.records import WorkloadBaseline
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.policy import SizingPolicy
from trimtab.cluster.limit_ranges import apply_limit_range_defaults, compute_container_range, list_limit_ranges
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.original_resources import decode_originals, restore_originals
from trimtab.cluster.pod_resources import build_spec, get_containers_by_name, get_qos_class
from trimtab.sizing.hpa.planner import DEFAULT_CORES_PER_GIB, HpaWorkload, PodOverhead

RequestBounds = tuple[int, int | None]  # The lowest and the highest CPU request in millicores.


def build_live_workload(
    namespace: NamespaceView,
    policy: SizingPolicy,
    baseline: WorkloadBaseline,
    scaling: HpaScaling,
    pod: Pod,
    get_pod_peak: Callable[[str], float],
) -> HpaWorkload | Refusal:
    """Return the workload of `pod` within the bounds of `policy`, its LimitRanges and its template."""
    if (pod.spec.pod_requests, pod.spec.pod_limits) != (UNSET_RESOURCES, UNSET_RESOURCES):
        return Refusal(RefusalCode.HPA, "its pods set pod-level resources")
    limit_ranges = list_limit_ranges(namespace)
    allowed_range = compute_container_range(limit_ranges, "cpu")
    declared_spec = apply_limit_range_defaults(build_spec(baseline.undeclared_sizes + baseline.sizes), limit_ranges)
    declared_containers = get_containers_by_name(declared_spec)
    admitted_containers = get_containers_by_name(restore_originals(pod.spec, decode_originals(pod)))
    containers = [declared_containers.get(name, container) for name, container in admitted_containers.items()]
    raised_names = {
        increase.container
        for increase in baseline.increases
        if (increase.resource, increase.field) == ("cpu", "requests")
    }
    canary_floors = {
        floor.container: floor.amount
        for state in baseline.canaries
        for floor in state.floors
        if floor.resource == "cpu"
    }
    bounds: dict[str, RequestBounds] = {}
    for container in containers:
        request, limit = container.requests.cpu_millicores, container.limits.cpu_millicores
        if request is None and scaling.get_target_percent(container.name):
            reason = f"container {container.name} has no CPU request, without which the HPA does not scale on CPU"
            return Refusal(RefusalCode.HPA, reason)
        container_policy = policy.get_container_policy(container.name)
        if container_policy.is_off or "cpu" not in container_policy.controlled_resources:
            bounds[container.name] = request or 0, request or 0
            continue
        minimums = (
            container_policy.min_allowed.cpu_millicores,
            allowed_range.minimum,
            request if container.name in raised_names else min(request or 0, canary_floors.get(container.name, 0)),
            math.ceil(limit / allowed_range.max_ratio) if limit and allowed_range.max_ratio else 0,
        )
        maximums = (container_policy.max_allowed.cpu_millicores, allowed_range.maximum)
        bounds[container.name] = max(filter(None, minimums), default=0), min(filter(None, maximums), default=None)
    return build_hpa_workload(scaling, containers, bounds, get_pod_peak)


def build_hpa_workload(
    scaling: HpaScaling,
    containers: Sequence[Container],
    bounds: Mapping[str, RequestBounds],
    get_pod_peak: Callable[[str], float],
) -> HpaWorkload | Refusal:
    """Return the workload whose pods have the long-running `containers`, with their original sizes.

    CPU limits are never changed, so each is also an upper bound.
    """
    if missing_names := {name for name, _ in scaling.cpu_targets} - {"", *(container.name for container in containers)}:
        return Refusal(RefusalCode.HPA, f"the HPA measures container {min(missing_names)}, which its pods do not have")
    if get_qos_class(PodSpec(tuple(containers))) == "Guaranteed":
        return Refusal(RefusalCode.HPA, "its pods are Guaranteed, so their CPU limits would have to change too")
    rows = {}
    for container in containers:
        if scaling.get_target_percent(container.name):
            minimum, maximum = bounds.get(container.name, (0, None))
            upper_bound = min(math.inf if maximum is None else maximum, container.limits.cpu_millicores or math.inf)
            request = container.requests.cpu_millicores
            original = math.nan if request is None else request
            rows[container.name] = original, min(minimum, upper_bound), upper_bound, get_pod_peak(container.name)
    names = tuple(sorted(rows))
    return HpaWorkload(scaling, names, *np.array([rows[name] for name in names], np.float64).T)


def compute_pod_overhead(
    workload: HpaWorkload, containers: Sequence[Container], cores_per_gib: float = DEFAULT_CORES_PER_GIB
) -> PodOverhead:
    """Sum the requests of the long-running `containers`, except for the CPU that the HPA measures."""
    unmeasured_containers = (container for container in containers if container.name not in workload.containers)
    return PodOverhead(
        sum(container.requests.cpu_millicores or 0 for container in unmeasured_containers),
        sum(container.requests.memory_bytes or 0 for container in containers),
        cores_per_gib,
    )
