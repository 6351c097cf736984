"""The recommendation for a DaemonSet's pod on its type of node, and the capacity that the node has for it."""

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import RESOURCES, Container, Pod, PodSpec, ResourceName
from trimtab.api.records import Recommendation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests, get_effective_spec
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES, get_containers_by_name, get_running_spec
from trimtab.cluster.sizing_groups import find_daemon_node, is_daemon_pod
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.node_table import NodeTable
from trimtab.scheduling.plugins.node_affinity import match_node_affinity


def select_node_type_recommendations(
    recommendation: Recommendation, node_type: str, template_spec: PodSpec
) -> tuple[ContainerRecommendation, ...]:
    """Return the recommendations for the pods on `node_type`.

    Until that type has enough history to lower a container, the recommendation for the busiest node may lower it.
    That one never raises it, since it may come from a much larger node.
    """
    by_node_type = recommendation.by_node_type or {}
    if by_node_type.keys() == {node_type}:
        return recommendation.containers
    selected = {container.container: container for container in by_node_type.get(node_type, ())}
    templates = get_containers_by_name(template_spec)
    for busiest in recommendation.containers:
        own, template = selected.get(busiest.container), templates.get(busiest.container)
        if not (own and own.can_scale_down) and template and _is_decrease(busiest, template):
            selected[busiest.container] = busiest
    return tuple(selected.values())


class DaemonCapacityChecker:
    """Refuses to raise a request of the DaemonSet's `pod` into capacity that other pods of its node need."""

    def __init__(self, view: ClusterView, pod: Pod) -> None:
        self._view, self._pod = view, pod
        self._base_requests = compute_pod_requests(get_running_spec(pod)).requested
        self._spare_amounts: dict[ResourceName, int] | None = None

    def check_spec(self, spec: PodSpec) -> Refusal | None:
        requested = compute_pod_requests(spec).requested
        for resource in RESOURCES:
            increase = requested.get(resource, 0) - self._base_requests.get(resource, 0)
            if increase <= 0 or (node := find_daemon_node(self._view, self._pod)) is None:
                continue
            self._spare_amounts = self._spare_amounts or self._compute_spare_amounts(node)
            if increase > max(self._spare_amounts[resource], 0):
                reason = f"the other pods of node {node.name} need the rest of its {RESOURCE_DISPLAY_NAMES[resource]}"
                return Refusal(RefusalCode.NODE_SIZE, reason)
        return None

    def _compute_spare_amounts(self, node: Node) -> dict[ResourceName, int]:
        """Return what `node` has left beside the pod's current requests, its other pods and Pending ones that fit.

        Taints are ignored, since a new node has some until its daemons run.
        """
        load = self._view.get_node_load(node.name).requested
        own_requests = [
            compute_pod_requests(get_effective_spec(pod)).requested
            for pod in self._view.list_node_pods(node.name)
            if pod.owner == self._pod.owner
        ]
        spare_amounts = {
            resource: node.allocatable.get(resource, 0)
            - load.get(resource, 0)
            + sum(requests.get(resource, 0) for requests in own_requests)
            - self._base_requests.get(resource, 0)
            for resource in RESOURCES
        }
        table = NodeTable([node]) if self._view.pending_pods else None
        for pod in sorted(self._view.pending_pods.values(), key=lambda pod: (pod.created_s, pod.uid)):
            if table is None or pod.owner == self._pod.owner or not self._is_eligible(pod, node, table):
                continue
            requests = compute_pod_requests(pod.spec).requested
            if all(requests.get(resource, 0) <= max(spare_amounts[resource], 0) for resource in RESOURCES):
                spare_amounts = {
                    resource: spare_amounts[resource] - requests.get(resource, 0) for resource in RESOURCES
                }
        return spare_amounts

    def _is_eligible(self, pod: Pod, node: Node, table: NodeTable) -> bool:
        if is_daemon_pod(pod):
            return find_daemon_node(self._view, pod) is node
        return bool(match_node_affinity(table, pod.spec)[0])


def _is_decrease(recommendation: ContainerRecommendation, template: Container) -> bool:
    return recommendation.can_scale_down and all(
        (recommendation.target.get_amount(resource) or 0) <= (template.requests.get_amount(resource) or 0)
        for resource in RESOURCES
    )
