"""Fits the targets of a whole pod within its LimitRanges, ResourceQuotas and node sizes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from trimtab.api.objects import RESOURCES, Container, Pod, PodSpec, ResourceName, Resources
from trimtab.api.policy import LimitRange, ResourceQuota
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.container_resources import ROUNDING_UNITS, ResourceCalculator, has_size_changed
from trimtab.autoscaling.daemon_sizing import DaemonCapacityChecker
from trimtab.autoscaling.node_capacity import NodeCapacityChecker
from trimtab.autoscaling.pod_level import check_pod_level_resources, cover_containers
from trimtab.autoscaling.targets import MILLICORES_PER_CORE, ResourceTargets
from trimtab.cluster.limit_ranges import check_limit_ranges, compute_container_range, list_limit_ranges
from trimtab.cluster.pod_resources import (
    POD_LEVEL,
    ContainerResourceKey,
    get_containers_by_name,
    get_qos_class,
    has_pod_level_resources,
    list_containers_with_pod_level,
    replace_containers,
    resize_container,
)
from trimtab.cluster.resource_quotas import QuotaEvaluator
from trimtab.cluster.sizing_groups import is_daemon_pod
from trimtab.cluster.view import ClusterView

PodSpecCheck = Callable[[PodSpec], Refusal | None]
ResourceRefusals = dict[ContainerResourceKey, Refusal]

_BISECTION_STEPS = 14


class FittedSpec(NamedTuple):
    spec: PodSpec
    refusals: ResourceRefusals  # Why a container resource is not at its target.


class SizingConstraints(NamedTuple):
    limit_ranges: Sequence[LimitRange]
    capacity_checks: Sequence[PodSpecCheck] = ()  # Of quotas and node sizes.

    def check_spec(self, spec: PodSpec) -> Refusal | None:
        return check_limit_ranges(spec, self.limit_ranges) or next(
            filter(None, (check(spec) for check in self.capacity_checks)), None
        )


class ConstraintBuilder:
    """Collects the constraints on a pod from the view."""

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._node_checker = NodeCapacityChecker(view)

    def build_constraints(
        self, pod: Pod, replaced_pod: Pod | None, *, is_in_place: bool = False, needs_larger_node: bool = False
    ) -> SizingConstraints:
        """Return the constraints on the size of `pod`. The quota that `replaced_pod` uses counts as available."""
        checks: list[PodSpecCheck] = [] if needs_larger_node else [partial(self._node_checker.check_spec, pod)]
        if is_daemon_pod(pod):
            checks.append(DaemonCapacityChecker(self._view, pod).check_spec)
        if has_pod_level_resources(pod.spec):
            checks.append(check_pod_level_resources)
        if (namespace := self._view.get_namespace(pod.namespace)).get_objects(ResourceQuota):
            pod_count = 1 if is_in_place else self._count_missing_replicas(pod, replaced_pod)
            checks.insert(0, QuotaEvaluator(namespace, replaced_pod, pod_count, is_in_place).check_spec)
        return SizingConstraints(list_limit_ranges(namespace), checks)

    def _count_missing_replicas(self, pod: Pod, replaced_pod: Pod | None) -> int:
        """Count the pods still to be created, so that the first of a scale-up leaves enough quota for the last."""
        workload_id = self._view.get_workload_id(pod)
        workload = self._view.get_workload(workload_id)
        replaced_uid = replaced_pod.uid if replaced_pod else None
        replicas = self._view.list_workload_pods(workload_id)
        remaining_count = sum(replica.is_active and replica.uid != replaced_uid for replica in replicas)
        return max(1, ((workload.replicas or 0) if workload else 0) - remaining_count)


def fit_to_targets(
    spec: PodSpec, targets: ResourceTargets, constraints: SizingConstraints, template_spec: PodSpec | None = None
) -> FittedSpec:
    """Size the `spec` of a new pod or, given the `template_spec` that it was created from, a running pod in place."""
    is_guaranteed, is_in_place = get_qos_class(spec) == "Guaranteed", template_spec is not None
    template_containers = get_containers_by_name(template_spec or spec)
    sized_containers, refusals = {}, {}
    has_pod_level = has_pod_level_resources(spec)  # Then only that level decides the QoS class.
    for container in get_containers_by_name(spec).values():
        template, is_pod_level = template_containers.get(container.name, container), container.name == POD_LEVEL
        for resource in RESOURCES:
            if target := targets.get((container.name, resource)):
                allowed_range = compute_container_range(() if is_pod_level else constraints.limit_ranges, resource)
                request, limit, refusal = ResourceCalculator(
                    container,
                    template,
                    resource,
                    target,
                    allowed_range,
                    is_guaranteed and is_pod_level == has_pod_level,
                    is_in_place,
                ).compute_size()
                container = resize_container(container, resource, request, limit)
                if refusal:
                    refusals[container.name, resource] = refusal
        sized_containers[container.name] = container
    desired_spec = replace_containers(
        spec, (sized_containers.get(container.name, container) for container in list_containers_with_pod_level(spec))
    )
    if has_pod_level and targets:
        desired_spec = cover_containers(desired_spec, is_guaranteed=is_guaranteed)
    probes = {
        key: probe for key, target in targets.items() if (probe := target.cpu_limit_probe) and probe.limit_millicores
    }
    if probes and constraints.check_spec(desired_spec):
        halved_targets = {
            key: targets[key]._replace(cpu_limit_probe=probe.halve_step()) for key, probe in probes.items()
        }
        return fit_to_targets(spec, targets | halved_targets, constraints, template_spec)
    clamped_fit = clamp_to_constraints(spec, desired_spec, constraints)
    return FittedSpec(clamped_fit.spec, refusals | clamped_fit.refusals)


def clamp_to_constraints(original_spec: PodSpec, desired_spec: PodSpec, constraints: SizingConstraints) -> FittedSpec:
    """Return the spec closest to `desired_spec` that satisfies `constraints`, provided that `original_spec` does."""
    refusal = None if desired_spec == original_spec else constraints.check_spec(desired_spec)
    if refusal is None:
        return FittedSpec(desired_spec, {})
    # Decreases come first, since they free capacity for the increases.
    start_specs = [
        _apply_decreases(original_spec, desired_spec, resources) for resources in (RESOURCES, ("memory",), ("cpu",), ())
    ]
    spec = next((start_spec for start_spec in start_specs if not constraints.check_spec(start_spec)), None)
    if spec is None:
        spec = original_spec if check_limit_ranges(start_specs[0], constraints.limit_ranges) else start_specs[0]
        return FittedSpec(spec, dict.fromkeys(_list_changed_keys(spec, desired_spec, RESOURCES), refusal))
    refusals: ResourceRefusals = {}
    for resource in reversed(RESOURCES):  # Memory comes first, since a shortage of it causes OOM kills.
        end_spec = _interpolate_spec(spec, desired_spec, resource, 1.0)
        if refusal := constraints.check_spec(end_spec):
            spec = _bisect_spec(spec, desired_spec, resource, constraints)
            refusals |= dict.fromkeys(_list_changed_keys(spec, desired_spec, (resource,)), refusal)
        else:
            spec = end_spec
    return FittedSpec(spec, refusals)


def _apply_decreases(original_spec: PodSpec, desired_spec: PodSpec, resources: Sequence[ResourceName]) -> PodSpec:
    def select_lower(original: Resources, desired_container: Resources, resource: ResourceName) -> int | None:
        amount, desired_amount = original.get_amount(resource), desired_container.get_amount(resource)
        return amount if amount is None or desired_amount is None else min(amount, desired_amount)

    containers = []
    for container, desired_container in _zip_containers(original_spec, desired_spec):
        for resource in resources:
            request = select_lower(container.requests, desired_container.requests, resource)
            limit = select_lower(container.limits, desired_container.limits, resource)
            container = resize_container(container, resource, request, limit)
        containers.append(container)
    return replace_containers(original_spec, containers)


def _bisect_spec(
    start_spec: PodSpec, end_spec: PodSpec, resource: ResourceName, constraints: SizingConstraints
) -> PodSpec:
    """Return the valid spec closest to `end_spec`. Constraints bound sums or ratios, so valid specs are contiguous."""
    best_spec, valid_fraction, invalid_fraction = start_spec, 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        fraction = (valid_fraction + invalid_fraction) / 2
        candidate_spec = _interpolate_spec(start_spec, end_spec, resource, fraction)
        if constraints.check_spec(candidate_spec):
            invalid_fraction = fraction
        else:
            best_spec, valid_fraction = candidate_spec, fraction
    return best_spec


def _interpolate_spec(start_spec: PodSpec, end_spec: PodSpec, resource: ResourceName, fraction: float) -> PodSpec:
    preserves_whole_cores = resource == "cpu" and get_qos_class(start_spec) == "Guaranteed"

    def interpolate_amount(start: int | None, end: int | None, round_amount: Callable[[float], int]) -> int | None:
        if start == end or end is None or fraction == 1:
            return end
        start = start or 0
        is_whole_cores = preserves_whole_cores and start % MILLICORES_PER_CORE == end % MILLICORES_PER_CORE == 0
        unit = MILLICORES_PER_CORE if is_whole_cores else ROUNDING_UNITS[resource]
        minimum, maximum = sorted((start, end))
        return min(maximum, max(minimum, round_amount((start + (end - start) * fraction) / unit) * unit))

    containers = []
    for start, end in _zip_containers(start_spec, end_spec):
        # The request and the limit are rounded toward each other, so that their ratio stays within its maximum.
        request = interpolate_amount(start.requests.get_amount(resource), end.requests.get_amount(resource), math.ceil)
        limit = interpolate_amount(start.limits.get_amount(resource), end.limits.get_amount(resource), math.floor)
        request = min(request, limit) if request and limit else request
        containers.append(resize_container(start, resource, request, limit))
    return replace_containers(start_spec, containers)


def _zip_containers(spec: PodSpec, other_spec: PodSpec) -> Iterator[tuple[Container, Container]]:
    return zip(list_containers_with_pod_level(spec), list_containers_with_pod_level(other_spec), strict=True)


def _list_changed_keys(
    spec: PodSpec, desired_spec: PodSpec, resources: Sequence[ResourceName]
) -> list[ContainerResourceKey]:
    return [
        (container.name, resource)
        for container, desired_container in _zip_containers(spec, desired_spec)
        for resource in resources
        if has_size_changed(container, desired_container, resource)
    ]
