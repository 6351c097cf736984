"""Decides when to publish a zone's history: when its node types change, and at each refresh interval."""

from collections.abc import Iterable

from trimtab.api.cluster_scoped import Node, ZoneHistory
from trimtab.api.labels import ZONE_LABEL
from trimtab.cluster.view import Change, ClusterView
from trimtab.cluster.zone_history import ZONE_REFRESH_INTERVAL_S, get_node_type_keys, update_zone_history


class ZoneTracker:
    """`view` must contain the histories that earlier watchers published."""

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._changed_nodes: dict[str, Node] = {}
        self._published_histories: dict[str, ZoneHistory] = {}  # On Kafka, `view` receives these with a delay.

    def on_change(self, change: Change) -> None:
        old_node, new_node = change
        if not isinstance(new_node, Node):
            if isinstance(old_node, Node):
                self._changed_nodes.pop(old_node.name, None)
        elif not isinstance(old_node, Node) or (old_node.labels, old_node.taints) != (new_node.labels, new_node.taints):
            self._changed_nodes[new_node.name] = new_node

    def compute_records(self, now_s: float) -> list[ZoneHistory]:
        """Return the histories to publish. Call this only while `view` is fresh."""
        histories = dict(self._view.get_objects(ZoneHistory))
        for zone, history in self._published_histories.items():
            histories[zone] = max(histories.get(zone, history), history, key=lambda version: version.updated_s)
        changed_zones = {
            zone
            for zone, nodes in _group_by_zone(self._changed_nodes.values()).items()
            if (history := histories.setdefault(zone, ZoneHistory(name=zone)))
            and get_node_type_keys(update_zone_history(history, nodes, now_s)) != get_node_type_keys(history)
        }
        self._changed_nodes.clear()
        changed_zones.update(
            zone
            for zone, history in histories.items()
            if history.node_types and now_s >= history.updated_s + ZONE_REFRESH_INTERVAL_S
        )
        nodes_by_zone = _group_by_zone(self._view.nodes.values()) if changed_zones else {}
        records = [
            # A view ignores an older `updated_s`, and the previous watcher's clock may have been ahead.
            update_zone_history(histories[zone], nodes_by_zone.get(zone, ()), max(now_s, histories[zone].updated_s))
            for zone in sorted(changed_zones)
        ]
        self._published_histories.update((history.name, history) for history in records)
        return records


def _group_by_zone(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    nodes_by_zone: dict[str, list[Node]] = {}
    for node in nodes:
        if zone := node.labels.get(ZONE_LABEL):
            nodes_by_zone.setdefault(zone, []).append(node)
    return nodes_by_zone
