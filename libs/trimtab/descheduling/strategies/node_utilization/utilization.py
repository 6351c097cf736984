"""Classifies nodes by the thresholds of the two utilization plugins, as the descheduler does."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from trimtab.descheduling.plugin_arguments import METRIC_RESOURCE, LowNodeUtilizationArguments
from trimtab.scheduling.node_table import FloatArray, NodeMask, NodeTable

Amounts = Mapping[str, float]  # By resource name. CPU is in millicores, and `METRIC_RESOURCE` is a fraction of 1.
_TOLERANCE = 1e-9  # Of a percentage, so that rounding does not put a node past a threshold that it equals.


class MeasuredUsage(NamedTuple):
    """What one metrics provider reported."""

    by_node: Mapping[str, Amounts]
    by_pod_uid: Mapping[str, Amounts] = {}  # Only for the pods of overutilized nodes.


class Utilization:
    """The arrays have a row for each resource in `thresholds`, and a column for each node."""

    def __init__(
        self, node_table: NodeTable, thresholds: Mapping[str, float], get_used_amounts: Callable[[str], FloatArray]
    ) -> None:
        self.resources, shape = list(thresholds), (len(thresholds), node_table.node_count)
        self.used_amounts: FloatArray = np.array([get_used_amounts(name) for name in thresholds]).reshape(shape)
        self.allocatable: FloatArray = np.array(
            [
                np.ones(node_table.node_count) if name == METRIC_RESOURCE else node_table.get_nonzero_allocatable(name)
                for name in thresholds
            ]
        ).reshape(shape)
        self.percents: FloatArray = 100 * self.used_amounts / self.allocatable

    def build_column(self, amounts: Amounts) -> FloatArray:
        return np.array([amounts.get(name, 0) for name in self.resources], dtype=np.float64).reshape(-1, 1)

    def find_nodes_within(self, percents: FloatArray) -> NodeMask:
        """Return the nodes on which every resource is at or below its row of `percents`."""
        return np.asarray((self.percents <= percents + _TOLERANCE).all(axis=0))

    def describe_node(self, node_index: int) -> str:
        percents = zip(self.resources, self.percents[:, node_index].tolist(), strict=True)
        return ", ".join(f"{percent:.0f}% of {name}" for name, percent in percents)


class NodeClasses(NamedTuple):
    """LowNodeUtilization's view of the nodes."""

    utilization: Utilization
    under_nodes: NodeMask
    over_nodes: NodeMask
    headroom: FloatArray  # Up to `targetThresholds`; negative where a node is past them.


def classify_nodes(
    node_table: NodeTable,
    arguments: LowNodeUtilizationArguments,
    nodes: NodeMask,
    get_requested_amounts: Callable[[str], FloatArray],
    usage: MeasuredUsage | None = None,
) -> NodeClasses:
    """Classify `nodes` by their requests or, under a metrics source, by `usage`. A node with no sample is neither."""

    def get_used_amounts(resource: str) -> FloatArray:
        if arguments.metrics_source is None or resource not in ("cpu", "memory", METRIC_RESOURCE):
            return get_requested_amounts(resource)
        by_node = usage.by_node if usage else {}
        return np.array([by_node.get(name, {}).get(resource, np.nan) for name in node_table.names], dtype=np.float64)

    utilization = Utilization(node_table, arguments.thresholds, get_used_amounts)
    nodes = nodes & ~np.isnan(utilization.percents).any(axis=0)
    low_percents, target_percents = map(utilization.build_column, (arguments.thresholds, arguments.target_thresholds))
    if arguments.use_deviation_thresholds and nodes.any():
        mean_percents = utilization.percents[:, nodes].mean(axis=1, keepdims=True)
        low_percents, target_percents = np.clip((mean_percents - low_percents, mean_percents + target_percents), 0, 100)
    under_nodes = nodes & ~node_table.cordoned_nodes & utilization.find_nodes_within(low_percents)
    over_nodes = nodes & ~utilization.find_nodes_within(target_percents)
    headroom = (target_percents + _TOLERANCE) * utilization.allocatable / 100 - utilization.used_amounts
    return NodeClasses(utilization, under_nodes, over_nodes, np.where(nodes, headroom, 0))
