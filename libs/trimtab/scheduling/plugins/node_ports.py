"""NodePorts: a node must have the host ports of a pod free."""

import numpy as np

from trimtab.api.objects import HostPort, Pod
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.scheduling.interface import (
    CycleState,
    FailureReason,
    FilterPlugin,
    FilterResults,
    PodContext,
    StatefulPlugin,
)
from trimtab.scheduling.node_table import IntArray

_PORT_CONFLICT = FailureReason(RefusalCode.HOST_PORT, "with its host port in use")
_WILDCARD_ADDRESS = "0.0.0.0"


class NodePorts(FilterPlugin, StatefulPlugin):
    def __init__(self, context: PodContext) -> None:
        super().__init__(context)
        self._conflict_counts: IntArray = np.zeros(context.node_table.node_count, dtype=np.int64)
        for port, count_by_node in context.request_table.host_port_counts.items():
            if self._is_conflicting(port):
                self._conflict_counts[list(count_by_node)] += np.array(list(count_by_node.values()))

    @classmethod
    def is_applicable(cls, context: PodContext) -> bool:
        return bool(context.requests.host_ports)

    def filter_nodes(self, state: CycleState) -> FilterResults:
        return {_PORT_CONFLICT: self._conflict_counts == 0}

    def update_pod_count(self, pod: Pod, node_index: int, delta: int) -> bool:
        conflict_count = self._count_conflicts(pod)
        self._conflict_counts[node_index] += conflict_count * delta
        return conflict_count > 0

    def add_nominated_pod(self, pod: Pod, node_indexes: IntArray) -> None:
        self._conflict_counts[node_indexes] += self._count_conflicts(pod)

    def _count_conflicts(self, pod: Pod) -> int:
        return sum(map(self._is_conflicting, compute_pod_requests(pod.spec).host_ports))

    def _is_conflicting(self, port: HostPort) -> bool:
        return any(
            (port.port, port.protocol) == (requested_port.port, requested_port.protocol)
            and (port.host_ip == requested_port.host_ip or _WILDCARD_ADDRESS in (port.host_ip, requested_port.host_ip))
            for requested_port in self.context.requests.host_ports
        )
