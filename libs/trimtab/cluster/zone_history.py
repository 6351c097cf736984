"""Maintains each zone's `ZoneHistory`. Its size depends on the number of node types, and not on the workloads."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from trimtab.api.cluster_scoped import Node, NodeType, ZoneHistory
from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.cluster.node_autoscalers import is_transient_taint
from trimtab.units import DAY_S, HOUR_S

ZONE_RETENTION_S = 7 * DAY_S
ZONE_REFRESH_INTERVAL_S = 6 * HOUR_S  # A node type that still exists has a `last_seen_s` at most this old.
MAX_NODE_TYPES = 64  # Per zone.


def update_zone_history(history: ZoneHistory, nodes: Iterable[Node], now_s: float) -> ZoneHistory:
    """Return `history` with the types of `nodes` seen at `now_s`, and without the types that have expired."""
    oldest_s = now_s - ZONE_RETENTION_S - ZONE_REFRESH_INTERVAL_S
    node_types = [node_type for node_type in history.node_types if node_type.last_seen_s > oldest_s]
    ignored_keys = {HOSTNAME_LABEL, *(history.ignored_label_keys if node_types else ())}
    node_types += (
        NodeType(node.labels, tuple(taint for taint in node.taints if not is_transient_taint(taint)), now_s)
        for node in nodes
    )
    while len(node_types := _merge_node_types(node_types, ignored_keys)) > MAX_NODE_TYPES:
        if (key := _find_most_varied_key(node_types)) is None:
            node_types = sorted(node_types, key=lambda node_type: node_type.last_seen_s)[-MAX_NODE_TYPES:]
            break
        ignored_keys.add(key)
    return replace(
        history, node_types=tuple(node_types), ignored_label_keys=tuple(sorted(ignored_keys)), updated_s=now_s
    )


def get_node_type_keys(history: ZoneHistory) -> list[object]:
    """Return the node types of `history` without their timestamps, for comparison."""
    return [(node_type.labels, node_type.taints) for node_type in history.node_types]


def _merge_node_types(node_types: Iterable[NodeType], ignored_keys: Collection[str]) -> list[NodeType]:
    """Remove the labels in `ignored_keys`, and merge the types that are then equal. The order is kept."""
    merged_types: dict[object, NodeType] = {}
    for node_type in node_types:
        labels = {key: value for key, value in node_type.labels.items() if key not in ignored_keys}
        type_key = frozenset(labels.items()), frozenset(node_type.taints)
        earlier_type = merged_types.get(type_key)
        if earlier_type is None or node_type.last_seen_s > earlier_type.last_seen_s:
            merged_types[type_key] = replace(
                earlier_type or node_type, labels=labels, last_seen_s=node_type.last_seen_s
            )
    return list(merged_types.values())


def _find_most_varied_key(node_types: Iterable[NodeType]) -> str | None:
    """Return the label with the most distinct values, such as an instance ID, or `None` if no label has two."""
    values_by_key: dict[str, set[str]] = {}
    for node_type in node_types:
        for key, value in node_type.labels.items():
            values_by_key.setdefault(key, set()).add(value)
    varied_keys = (key for key in sorted(values_by_key) if len(values_by_key[key]) > 1)
    return max(varied_keys, key=lambda key: len(values_by_key[key]), default=None)
