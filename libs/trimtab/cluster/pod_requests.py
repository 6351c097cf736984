"""The requests of pods and their totals per node, as the scheduler computes them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain, repeat
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.cluster_scoped import ExistingPodTerm, NodeLoad
from trimtab.api.objects import RESOURCES, Container, HostPort, Pod, PodSpec, ResourceName, Resources
from trimtab.units import MIB

# The scheduler's scores use these amounts for a missing request.
_NON_ZERO_DEFAULTS = {"cpu": 100, "memory": 200 * MIB}


class PodRequests(NamedTuple):
    requested: Mapping[str, int]  # keyed like `Node.allocatable`, `pods` included
    non_zero_requested: Resources
    host_ports: tuple[HostPort, ...]


@lru_cache(maxsize=32768)
def compute_pod_requests(spec: PodSpec) -> PodRequests:
    requested: dict[str, int] = {}
    non_zero_amounts = []
    for resource in RESOURCES:
        amounts = [container.requests.get_amount(resource) for container in spec.containers]
        requested[resource] = compute_resource_request(spec, resource, [amount or 0 for amount in amounts])
        non_zero_amount = requested[resource]
        if None in amounts:
            defaulted_amounts = [_NON_ZERO_DEFAULTS[resource] if amount is None else amount for amount in amounts]
            non_zero_amount = compute_resource_request(spec, resource, defaulted_amounts)
        non_zero_amounts.append(non_zero_amount)
    other_requests = [dict(container.other_requests) for container in spec.containers]
    for name in chain(*other_requests):
        requested[name] = _sum_container_amounts(spec, [requests.get(name, 0) for requests in other_requests])
    ports = tuple(port for container in spec.containers if container.role != "init" for port in container.host_ports)
    requested = {name: amount for name, amount in requested.items() if amount > 0}
    return PodRequests({**requested, "pods": 1}, Resources(*non_zero_amounts), ports)


def compute_resource_request(spec: PodSpec, resource: ResourceName, container_amounts: Iterable[int]) -> int:
    """Return the pod's request for `resource` if its containers, in order, requested `container_amounts`."""
    amount = spec.pod_requests.get_amount(resource)
    if amount is None:
        amount = _sum_container_amounts(spec, container_amounts)
    return amount + (spec.overhead.get_amount(resource) or 0)


def _sum_container_amounts(spec: PodSpec, container_amounts: Iterable[int]) -> int:
    running_total = init_peak = 0
    for container, amount in zip(spec.containers, container_amounts, strict=True):
        if container.role == "init":  # runs together with only the sidecars that are declared before it
            init_peak = max(init_peak, running_total + amount)
        else:
            running_total += amount
    return max(running_total, init_peak)


def get_effective_spec(pod: Pod) -> PodSpec:
    """Return the spec that the scheduler counts for a bound `pod`: during a resize, the maximum of its requests."""
    if not pod.container_statuses:
        return pod.spec
    resizing_statuses = {
        status.name: status for status in pod.container_statuses if status.requests or status.allocated
    }
    if not resizing_statuses:
        return pod.spec

    def apply_max_requests(container: Container) -> Container:
        if (status := resizing_statuses.get(container.name)) is None:
            return container
        sizes = [status.requests or container.requests, status.allocated or container.requests]
        if pod.resize_status != "Infeasible":
            sizes.append(container.requests)
        max_amounts = (
            max((amount for size in sizes if (amount := size.get_amount(resource)) is not None), default=None)
            for resource in RESOURCES
        )
        return replace(container, requests=Resources(*max_amounts))

    return replace(pod.spec, containers=tuple(map(apply_max_requests, pod.spec.containers)))


def is_workload_pod(pod: Pod) -> bool:
    """Return whether `pod` keeps its node from being empty, which static pods and those of a DaemonSet do not."""
    # The test for the commonest kind is only faster.
    return not pod.terminating and (pod.owner is None or pod.owner.kind == "ReplicaSet" or not pod.owner.is_node_bound)


def compute_node_load(node: str, pods: Iterable[Pod]) -> NodeLoad:
    """Sum the load of `pods`. A terminating pod keeps its requests, ports and anti-affinity until it is deleted."""
    return update_node_load(NodeLoad(name=node), zip(pods, repeat(1)))


def update_node_load(load: NodeLoad, changes: Iterable[tuple[Pod, int]]) -> NodeLoad:
    """Return `load` after `changes`: each is a pod, with 1 if it is added and -1 if it is removed."""
    requested = defaultdict(int, load.requested)
    non_zero_millicores = load.non_zero_requested.cpu_millicores or 0
    non_zero_bytes = load.non_zero_requested.memory_bytes or 0
    ports, workload_pod_count = list(load.host_ports), load.workload_pod_count
    terms = {(existing.namespace, existing.term): existing for existing in load.existing_pod_terms}
    for pod, delta in changes:
        workload_pod_count += delta * is_workload_pod(pod)
        spec = get_effective_spec(pod) if pod.container_statuses else pod.spec
        amounts, non_zero_amounts, host_ports = compute_pod_requests(spec)
        for resource, amount in amounts.items():
            requested[resource] += delta * amount
        non_zero_millicores += delta * (non_zero_amounts.cpu_millicores or 0)
        non_zero_bytes += delta * (non_zero_amounts.memory_bytes or 0)
        for port in host_ports:
            (ports.append if delta > 0 else ports.remove)(port)
        for term in spec.pod_affinity_terms:
            existing = terms.pop(key := (pod.namespace, term), None)
            if pod_count := delta + (existing.pod_count if existing else 0):
                terms[key] = ExistingPodTerm(pod.namespace, term, pod_count)
    return NodeLoad(
        name=load.name,
        workload_pod_count=workload_pod_count,
        requested={resource: amount for resource, amount in requested.items() if amount},
        non_zero_requested=Resources(non_zero_millicores, non_zero_bytes),
        host_ports=tuple(ports),
        existing_pod_terms=tuple(terms.values()),
    )
