"""Selects the nodes to empty: as many as possible, and then those that need the fewest evictions.

A greedy pass empties the cheapest nodes first, and its cost is linear in the number of pods. In a small cluster, where
one node is a large share of the result, a local search then exchanges nodes and repacks their pods.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.descheduling.strategies.node_utilization.node_ranking import NodeRanking
from trimtab.descheduling.strategies.node_utilization.packing import NodePacker, PackingItem
from trimtab.scheduling.node_table import FloatArray

MAX_SEARCHED_NODES = 100
_SEARCH_STEPS_PER_POD = 150
_MAX_SEARCH_STEPS = 15_000
_NODE_COUNT_STEP_SHARE = 0.75  # The rest of the steps reduce the evictions.
_REPACK_STEPS = 15  # For one set of nodes, in addition to one for each unassigned pod.
_MAX_EJECTION_NODES = 12
_EXCHANGE_DRAW_COUNT = 4
_STEP_COST = 3  # In the unit of `ViolationReport.search_cost`.

# Returns all the pods that must leave a node, or `None` if one of them cannot. It is called once per node.
ItemLoader = Callable[[int], list[PackingItem] | None]


class _Snapshot(NamedTuple):
    emptied_indexes: list[int]
    targets: dict[PackingItem, int]


class NodeSearch:
    """Its generators yield the cost of each step, so that a caller can interleave other work."""

    def __init__(self, packer: NodePacker, ranking: NodeRanking, load_items: ItemLoader) -> None:
        self._packer, self._load_items = packer, load_items
        self._initial_targets = packer.target_nodes.copy()
        self._initial_free_amounts = packer.free_amounts * packer.target_nodes
        self._total_free_amounts: FloatArray = self._initial_free_amounts.sum(axis=1)
        self._spare_amounts = self._total_free_amounts.copy()  # What is left once the emptied nodes' pods have moved.
        self._items_by_source: dict[int, list[PackingItem]] = {}
        self._lost_amounts: dict[int, FloatArray] = {}  # By node: its free capacity plus the demand of its pods.
        self._weights: dict[PackingItem, float] = {}
        self._random = random.Random(0)
        self._remaining_steps = 0
        self.emptied_indexes: dict[int, None] = {}  # An ordered set.
        self.unassignable_items: dict[int, PackingItem] = {}  # By node: a pod for which the greedy pass found no node.
        self._ranked_indexes, self._rank_by_node, self.kept_nodes = ranking

    def get_items(self, node_index: int) -> list[PackingItem]:
        return self._items_by_source[node_index]

    def iter_greedy_steps(self, max_node_count: int | None = None) -> Iterator[int]:
        for node_index in self._ranked_indexes:
            if len(self.emptied_indexes) == max_node_count:
                return
            if not (items := self._load_items(node_index)):
                self.kept_nodes[node_index] = True
                yield _STEP_COST
                continue
            self._items_by_source[node_index] = items
            demand = np.add.reduce([item.demand for item in items])[:, 0]
            self._lost_amounts[node_index] = self._initial_free_amounts[:, node_index] + demand
            if (unassignable_item := self._try_empty_node(node_index)) is not None:
                self.unassignable_items[node_index], self.kept_nodes[node_index] = unassignable_item, True
            yield 2 * _STEP_COST * len(items)

    def iter_search_steps(self) -> Iterator[int]:
        """Improve the result of a complete greedy pass."""
        items = [item for items in self._items_by_source.values() for item in items]
        self._weights = {item: self._packer.compute_size(item) for item in items}
        self.kept_nodes[:] = True
        step_count = min(_SEARCH_STEPS_PER_POD * len(items), _MAX_SEARCH_STEPS)
        self._remaining_steps = int(step_count * _NODE_COUNT_STEP_SHARE)
        yield from self._iter_node_count_steps()
        self._remaining_steps = int(step_count * (1 - _NODE_COUNT_STEP_SHARE))
        yield from self._iter_eviction_count_steps()

    def _try_empty_node(self, node_index: int) -> PackingItem | None:
        """Assign all pods of a node. If one has no destination, change nothing and return it."""
        packer = self._packer
        if (self._lost_amounts[node_index] > self._spare_amounts).any():
            return max(self._items_by_source[node_index], key=packer.compute_size)
        incoming_items = list(packer.items_by_target[node_index])
        items = self._mark_emptied(node_index)
        for item in sorted(items, key=packer.compute_size, reverse=True):
            if not self._try_assign_item(item):
                packer.unassign_items(items)
                self._mark_kept(node_index)
                for incoming_item in incoming_items:
                    packer.assign_item(incoming_item, node_index)
                return item
        return None

    def _try_assign_item(self, item: PackingItem) -> bool:
        if is_assigned := self._packer.try_assign_item(item, self.kept_nodes, self._rank_by_node):
            self.kept_nodes[item.target_index] = True
        return is_assigned

    def _mark_emptied(self, node_index: int) -> list[PackingItem]:
        """Return the pods of a node and those that were assigned to it, which now all need a destination."""
        packer = self._packer
        incoming_items = list(packer.items_by_target[node_index])
        packer.unassign_items(incoming_items)
        packer.target_nodes[node_index] = False
        self.emptied_indexes[node_index] = None
        self._spare_amounts -= self._lost_amounts[node_index]
        return [*self._items_by_source[node_index], *incoming_items]

    def _mark_kept(self, node_index: int) -> None:
        self._packer.unassign_items(self._items_by_source[node_index])
        self._packer.target_nodes[node_index] = self._initial_targets[node_index]
        del self.emptied_indexes[node_index]
        self._spare_amounts += self._lost_amounts[node_index]

    def _iter_node_count_steps(self) -> Iterator[int]:
        """Empty one more node at a time. While its pods do not fit, exchange emptied nodes for kept ones."""
        best = self._create_snapshot()
        while self._remaining_steps > 0 and (pending_items := self._add_node()) is not None:
            yield from self._iter_repack_steps(pending_items)
            while pending_items and self._remaining_steps > 0:
                previous, previous_items = self._create_snapshot(), pending_items.copy()
                self._exchange_random_node(pending_items)
                yield from self._iter_repack_steps(pending_items)
                if self._sum_sizes(pending_items) > self._sum_sizes(previous_items) * self._random.uniform(1, 1.5):
                    self._restore_snapshot(previous)
                    pending_items = previous_items
            if not pending_items:
                best = self._create_snapshot()
        self._restore_snapshot(best)

    def _iter_eviction_count_steps(self) -> Iterator[int]:
        """Exchange emptied nodes for kept ones that have fewer pods, the largest saving first."""
        failed_exchanges: set[tuple[int, int]] = set()
        while self._remaining_steps > 0:
            savings = {
                (kept_index, emptied_index): len(self.get_items(kept_index)) - len(self.get_items(emptied_index))
                for kept_index in self.emptied_indexes
                for emptied_index in self._list_fitting_nodes(self._spare_amounts + self._lost_amounts[kept_index])
                if (kept_index, emptied_index) not in failed_exchanges
            }
            if max(savings.values(), default=0) <= 0:
                return
            exchange, previous = max(savings, key=savings.__getitem__), self._create_snapshot()
            self._mark_kept(exchange[0])
            pending_items = self._mark_emptied(exchange[1])
            yield from self._iter_repack_steps(pending_items)
            if pending_items:
                failed_exchanges.add(exchange)
                self._restore_snapshot(previous)

    def _list_fitting_nodes(self, spare_amounts: FloatArray) -> list[int]:
        """Return the kept nodes, cheapest first, whose pods would fit if `spare_amounts` were pooled."""
        indexes = [index for index in self._items_by_source if index not in self.emptied_indexes]
        if not indexes:
            return []
        lost_amounts = np.array([self._lost_amounts[index] for index in indexes])
        return [indexes[row] for row in np.flatnonzero((lost_amounts <= spare_amounts).all(axis=1))]

    def _add_node(self) -> list[PackingItem] | None:
        """Mark one more node as emptied, and return the unassigned pods; `None` if pooled capacity does not suffice.

        Nodes may differ in shape, so others are exchanged for as long as that reduces the lack of pooled capacity.
        """
        kept_indexes = [index for index in self._items_by_source if index not in self.emptied_indexes]
        if not kept_indexes:
            return None
        emptied_indexes = list(self.emptied_indexes)
        scales = 1 / np.maximum(self._total_free_amounts, 1)
        spare_amounts, deficit = self._spare_amounts, np.inf
        while kept_indexes and deficit > 0:
            # The first iteration adds a node, and each later one exchanges two.
            regained_amounts = np.array(
                [0 * scales] if deficit == np.inf else [self._lost_amounts[index] for index in emptied_indexes]
            )
            lost_amounts = np.array([self._lost_amounts[index] for index in kept_indexes])
            results = spare_amounts + regained_amounts[:, np.newaxis] - lost_amounts
            deficits = np.maximum(-results, 0) @ scales
            row, column = divmod(int(deficits.argmin()), len(kept_indexes))
            if deficits[row, column] >= deficit:
                break
            if deficit != np.inf:
                kept_indexes.append(emptied_indexes.pop(row))
            emptied_indexes.append(kept_indexes.pop(column))
            spare_amounts, deficit = results[row, column], deficits[row, column]
        return None if deficit > 0 else self._replace_emptied_nodes(emptied_indexes)

    def _replace_emptied_nodes(self, node_indexes: Sequence[int]) -> list[PackingItem]:
        for index in [index for index in self.emptied_indexes if index not in node_indexes]:
            self._mark_kept(index)
        return [
            item for index in node_indexes if index not in self.emptied_indexes for item in self._mark_emptied(index)
        ]

    def _exchange_random_node(self, pending_items: list[PackingItem]) -> None:
        """Keep an emptied node, often one whose pod has no destination, and empty another instead."""
        rng = self._random
        is_targeted = rng.random() < 0.5
        kept_index = rng.choice(pending_items).source_index if is_targeted else rng.choice(list(self.emptied_indexes))
        if indexes := self._list_fitting_nodes(self._spare_amounts + self._lost_amounts[kept_index]):
            drawn_indexes = rng.choices(indexes, k=rng.randint(1, _EXCHANGE_DRAW_COUNT))
            emptied_index = min(drawn_indexes, key=self._get_max_weight)
            self._mark_kept(kept_index)
            pending_items[:] = [item for item in pending_items if item.source_index != kept_index]
            pending_items += self._mark_emptied(emptied_index)

    def _get_max_weight(self, node_index: int) -> float:
        return max(self._weights[item] for item in self._items_by_source[node_index])

    def _iter_repack_steps(self, pending_items: list[PackingItem]) -> Iterator[int]:
        """Assign `pending_items`, ejecting others where needed. Those that are left stay in the list.

        A pod gains weight each time it has no destination, so that the search ejects the pods that are easy to assign.
        """
        for _ in range(len(pending_items) + _REPACK_STEPS):
            if not pending_items:
                break
            item = max(pending_items, key=self._weights.__getitem__)
            self._remaining_steps -= 1
            if not self._try_assign_item(item):
                self._weights[item] += self._packer.compute_size(item)
                if not (ejected_items := self._select_ejected_items(item)):
                    break
                self._packer.unassign_items(ejected_items)
                pending_items += ejected_items
                if not self._try_assign_item(item):
                    continue
            pending_items.remove(item)
            yield _STEP_COST
        self._remaining_steps -= 1
        pending_items[:] = [item for item in pending_items if not self._try_assign_item(item)]

    def _select_ejected_items(self, item: PackingItem) -> list[PackingItem]:
        """Return the one or two assigned pods of least weight whose capacity `item` needs, or all of one node."""
        packer = self._packer
        fits_alone = (self._initial_free_amounts >= item.demand).all(axis=0) & item.allowed_nodes & packer.target_nodes
        indexes = (packer.find_allowed_nodes(item) & fits_alone).nonzero()[0].tolist()
        if len(indexes) > _MAX_EJECTION_NODES:
            indexes = self._random.sample(indexes, _MAX_EJECTION_NODES)
        if others := [other for index in indexes for other in packer.items_by_target[index]]:
            targets = np.array([other.target_index for other in others])
            demands = np.concatenate([other.demand for other in others], axis=1)
            weights = np.array([self._weights[other] for other in others])
            first, second = (targets[:, np.newaxis] == targets).nonzero()
            is_pair = first != second
            free_amounts = packer.free_amounts[:, targets[first]] + demands[:, first] + demands[:, second] * is_pair
            costs = np.where(
                (free_amounts >= item.demand).all(axis=0), weights[first] + weights[second] * is_pair, np.inf
            )
            if costs[best := costs.argmin()] < np.inf:
                return [others[index] for index in sorted({first[best], second[best]})]
        indexes = indexes or fits_alone.nonzero()[0].tolist()
        return list(packer.items_by_target[self._random.choice(indexes)]) if indexes else []

    def _sum_sizes(self, items: Sequence[PackingItem]) -> float:
        return sum(map(self._packer.compute_size, items))

    def _create_snapshot(self) -> _Snapshot:
        targets = {item: index for index, items in self._packer.items_by_target.items() for item in items}
        return _Snapshot(list(self.emptied_indexes), targets)

    def _restore_snapshot(self, snapshot: _Snapshot) -> None:
        self._replace_emptied_nodes(snapshot.emptied_indexes)
        targets = self._create_snapshot().targets
        self._packer.unassign_items(item for item, index in targets.items() if snapshot.targets.get(item) != index)
        for item, index in snapshot.targets.items():
            if item.target_index != index:
                self._packer.assign_item(item, index)
