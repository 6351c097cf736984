"""Whether a pod of a given size fits on any eligible node that runs only its daemon pods."""

from collections.abc import Hashable, Mapping

from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import RESOURCES, NodeAffinityTerm, Pod, PodSpec, ResourceName, SelectorRequirement
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.caching import LastValueCache
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.pod_resources import format_resource_amount
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.node_table import NodeTable, NodeTerms, build_node_name_terms
from trimtab.scheduling.plugins.node_affinity import match_node_affinity
from trimtab.scheduling.plugins.taint_toleration import match_tolerations
from trimtab.scheduling.plugins.volume_binding import get_volume_node_affinities

_MAX_CACHE_SIZE = 8192


def find_insufficient_resource(spec: PodSpec, node: Node, reserved: Mapping[ResourceName, int]) -> ResourceName | None:
    """Return a resource of which `spec` requests more than the allocatable amount of `node` less `reserved`."""
    requested = compute_pod_requests(spec).requested
    for resource in RESOURCES:
        if requested.get(resource, 0) > max(0, node.allocatable.get(resource, 0) - reserved.get(resource, 0)):
            return resource
    return None


class NodeCapacityChecker:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        # By scheduling constraints: the view's node revision, and the largest eligible nodes at that revision.
        self._largest_nodes: dict[Hashable, tuple[int, list[Node]]] = {}
        self._node_table_cache = LastValueCache[NodeTable]()
        self._daemon_pods_cache = LastValueCache[list[Pod]]()

    def check_spec(self, pod: Pod, spec: PodSpec) -> Refusal | None:
        """Refuse if `pod` with the requests of `spec` would fit on no eligible node."""
        bindings = self._get_node_bindings(pod)
        key = (spec.node_selector, spec.required_node_affinity, spec.tolerations, bindings)
        revision, largest_nodes = self._largest_nodes.get(key, (-1, []))
        # One unchanged node that fits the pod is enough, however the other nodes have changed.
        if any(
            self._view.nodes.get(node.name) is node and self._can_fit_pod(node, pod, spec) for node in largest_nodes
        ):
            return None
        if revision != self._view.node_revision:
            if len(self._largest_nodes) >= _MAX_CACHE_SIZE:
                self._largest_nodes.clear()
            largest_nodes = _find_pareto_front(self._list_eligible_nodes(spec, bindings))
            self._largest_nodes[key] = (self._view.node_revision, largest_nodes)
        if not largest_nodes or any(self._can_fit_pod(node, pod, spec) for node in largest_nodes):
            return None
        return Refusal(
            RefusalCode.NODE_SIZE,
            f"no eligible node could fit {_format_amounts(compute_pod_requests(spec).requested)} beside its daemons; "
            f"the largest has {_format_amounts(largest_nodes[0].allocatable)}, so add larger nodes or set maxAllowed",
        )

    def _get_node_bindings(self, pod: Pod) -> tuple[NodeTerms, ...]:
        """Return the terms for the `nodeName` of `pod`, else the node affinity of each of its volumes."""
        if node_name := pod.spec.node_name:
            return (build_node_name_terms((node_name,)),)
        return get_volume_node_affinities(self._view, pod)

    def _list_eligible_nodes(self, spec: PodSpec, bindings: tuple[NodeTerms, ...]) -> list[Node]:
        """Return the matching nodes, or all nodes if none matches, since a node pool may be scaled to zero."""
        match spec.required_node_affinity:
            # Each pod of a DaemonSet names its own node, which needs no search.
            case (NodeAffinityTerm(match_fields=(SelectorRequirement("metadata.name", "In", (node_name,)),)),) if (
                node_name in self._view.nodes
            ):
                return [self._view.nodes[node_name]]
        table = self._node_table_cache.get_or_compute_value(
            self._view.node_revision, NodeTable, self._view.nodes.values()
        )
        eligible_mask = match_node_affinity(table, spec) & match_tolerations(table, spec)
        for terms in bindings:
            eligible_mask = eligible_mask & table.match_node_terms(terms)
        return [table.nodes[node_index] for node_index in eligible_mask.nonzero()[0].tolist()] or table.nodes

    def _can_fit_pod(self, node: Node, pod: Pod, spec: PodSpec) -> bool:
        """DaemonSet pods and static pods never leave `node`, so their requests are reserved."""
        reserved = dict.fromkeys(RESOURCES, 0)
        key = (node.name, self._view.revision)
        for daemon_pod in self._daemon_pods_cache.get_or_compute_value(key, self._list_daemon_pods, node.name):
            for resource in RESOURCES if daemon_pod.owner != pod.owner else ():
                reserved[resource] += compute_pod_requests(daemon_pod.spec).requested.get(resource, 0)
        return find_insufficient_resource(spec, node, reserved) is None

    def _list_daemon_pods(self, node_name: str) -> list[Pod]:
        pods = self._view.list_node_pods(node_name)
        return [pod for pod in pods if pod.owner and pod.owner.is_node_bound]


def _find_pareto_front(nodes: list[Node]) -> list[Node]:
    """Return the nodes that no other equals or exceeds in both CPU and memory, by descending memory."""
    front: list[Node] = []
    for node in sorted(nodes, key=lambda node: (-node.allocatable.get("memory", 0), -node.allocatable.get("cpu", 0))):
        if not front or node.allocatable.get("cpu", 0) > front[-1].allocatable.get("cpu", 0):
            front.append(node)
    return front


def _format_amounts(amounts: Mapping[str, int]) -> str:
    cpu, memory = (format_resource_amount(resource, amounts.get(resource, 0)) for resource in ("cpu", "memory"))
    return f"{cpu} of CPU and {memory} of memory"
