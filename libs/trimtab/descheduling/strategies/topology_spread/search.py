"""Finds the shortest sequence of moves that minimizes the excess skew.

The greedy algorithm (fullest domain to emptiest) is optimal for one constraint and equivalent pods. With more of either
it usually still meets the lower bounds; where it does not, a depth-first search with a fixed budget tries to beat it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.descheduling.strategies.topology_spread.bounds import (
    compute_min_excess,
    compute_min_moves,
    compute_moves_to_gain,
)
from trimtab.descheduling.strategies.topology_spread.node_classes import (
    compute_base_classes,
    get_spread_feature,
    refine_classes,
)
from trimtab.descheduling.strategies.topology_spread.objective import (
    ExcessBySpread,
    assume_pod,
    compute_node_costs,
    compute_objective,
    get_constraint_weight,
)
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.node_table import IntArray, NodeMask, intersect_masks
from trimtab.scheduling.simulation import (
    PredictedPlacement,
    SchedulingSimulation,
    Victim,
    get_node_indexes,
)
from trimtab.scheduling.spread_constraints import SpreadState

_MAX_FAILED_PLACEMENTS = 32  # Per greedy step.
_SEARCH_BUDGET = 1500  # The options evaluated in one search, which take about 0.1 s.
MAX_SEARCHED_MOVES = 100
# Moves that equalize the pod counts cannot form a cycle, however often the plan is recomputed. A non-improving move
# only enables later ones. A sequence has at most one, found with a far smaller budget than the next plan will have, so
# that the next plan finds the rest of the sequence instead of reverting that move.
_NON_IMPROVING_SEARCH_BUDGET = 300
_MAX_NODES_FOR_NON_IMPROVING_MOVES = 32


class SearchStep(NamedTuple):
    victim: Victim
    placement: PredictedPlacement
    reason: str

    @property
    def node_index(self) -> int:
        """The node that later steps assume the replacement to be on."""
        return int(self.placement.node_indexes[0])


class _MoveOption(NamedTuple):
    min_remaining_moves: int
    tie_breaker: tuple[int, int]
    victim_index: int
    acceptable_nodes: NodeMask
    is_non_improving: bool


_Path = list[tuple[int, SearchStep]]  # Each step, with the index of its victim.


class MoveSearch:
    """Reduces the excess of the violated `spreads`. `victims` are in order of preference; each moves at most once."""

    def __init__(
        self,
        simulation: SchedulingSimulation,
        victims: Sequence[Victim],
        spreads: Sequence[SpreadState],
        *,
        can_steer: bool,
    ) -> None:
        self._simulation, self._victims, self._spreads, self._can_steer = simulation, victims, spreads, can_steer
        node_indexes = get_node_indexes(victims)
        self._victim_domains = {spread: spread.domains.index_by_node.take(node_indexes) for spread in spreads}
        self._evictable_masks = {
            spread: np.array([spread.constraint in victim.equivalence_class.evictable_for for victim in victims], bool)
            for spread in spreads
        }
        self._base_classes = compute_base_classes(simulation, victims)
        self._unmoved_mask = np.ones(len(victims), dtype=bool)
        self._path: _Path = []
        self._best_path: _Path = []
        self._best_excesses = self._get_excesses()
        self._best_objective = compute_objective(self._best_excesses)
        self._min_excesses: ExcessBySpread = dict.fromkeys(spreads, 0)
        self._remaining_budget = 0
        self.spent_budget = 0

    def find_moves(self) -> list[SearchStep]:
        """Return the best sequence found, and leave it applied to the simulation."""
        if self._is_greedy_optimal():
            self._run_greedy(self._min_excesses)
        else:
            self._min_excesses = self._compute_min_excesses()
            self._run_all_phases()
        self._restore_path(self._best_path)
        return [step for _, step in self._best_path]

    def find_next_moves(self, horizon: int) -> list[SearchStep] | None:
        """Return the start of the greedy sequence, up to the first gain at or after `horizon` moves.

        Return `None` if only a complete search with all victims can tell whether these moves are the best start.
        """
        if horizon <= MAX_SEARCHED_MOVES or self._compute_min_excesses() != self._best_excesses:
            self._run_greedy(self._min_excesses, horizon)
        if not self._path:
            return None if self.find_moves() else []
        step_count, move_count = len(self._path), len(self._best_path)
        self._restore_path([])
        # It did not run out of victims, and the first gain is too distant for the depth-first search.
        if not move_count and step_count < horizon and compute_moves_to_gain(self._spreads) > MAX_SEARCHED_MOVES:
            return []
        is_stuck = move_count < horizon and any(self._best_excesses.values())
        if not move_count or (is_stuck and not self._is_greedy_optimal()):
            return None
        # With several violations, a move could serve only one whose excess never falls.
        if len(self._spreads) > 1 and move_count > _compute_min_move_count(self._best_excesses):
            return None
        return [step for _, step in self._best_path]

    def _compute_min_excesses(self) -> ExcessBySpread:
        return {spread: compute_min_excess(self._simulation, spread, self._victims) for spread in self._spreads}

    def _is_greedy_optimal(self) -> bool:
        pod_classes = {victim.equivalence_class for victim in self._victims}
        return len(self._simulation.spread_states) == 1 and len(pod_classes) == 1

    def _run_all_phases(self) -> None:
        min_move_count = _compute_min_move_count(self._min_excesses)
        self._run_greedy(self._min_excesses)
        if self._best_excesses == self._min_excesses and len(self._best_path) == min_move_count:
            return
        # Repeating a phase with the excesses that it reached drops the moves made for a target that it did not reach.
        if self._best_path and self._best_excesses != self._min_excesses:
            self._run_greedy(self._best_excesses)
        self._run_depth_first(self._min_excesses)
        if self._best_path and self._best_excesses != self._min_excesses:
            self._run_depth_first(self._best_excesses)
        reachable_nodes = np.logical_or.reduce([victim.equivalence_class.reachable_nodes for victim in self._victims])
        if np.count_nonzero(reachable_nodes) <= _MAX_NODES_FOR_NON_IMPROVING_MOVES:
            self._run_depth_first(self._min_excesses, max_non_improving_moves=1, budget=_NON_IMPROVING_SEARCH_BUDGET)

    def _run_greedy(self, targets: ExcessBySpread, horizon: float = math.inf) -> None:
        self._restore_path([])
        while (
            len(self._best_path) < horizon
            and (unmet_spreads := self._list_unmet_spreads(targets))
            and (entry := self._find_greedy_step(unmet_spreads))
        ):
            self._push_step(*entry)

    def _find_greedy_step(self, unmet_spreads: list[SpreadState]) -> tuple[int, SearchStep] | None:
        """Return the first possible step with its victim's index, trying the victims in the fullest domains first."""
        sort_keys, eligible_mask = np.zeros(len(self._victims), np.int64), np.zeros(len(self._victims), bool)
        for spread in unmet_spreads:
            pod_counts = spread.get_pod_counts(self._victim_domains[spread])
            sort_keys -= pod_counts * get_constraint_weight(spread)
            eligible_mask |= self._evictable_masks[spread] & (pod_counts > spread.count_range[0] + 1)
        sorted_indexes = sort_keys.argsort(kind="stable")
        pruned_keys: set[object] = set()
        failure_count = veto_count = 0
        for index in sorted_indexes[(eligible_mask & self._unmoved_mask).take(sorted_indexes)].tolist():
            victim = self._victims[index]
            if pruned_keys and self._get_equivalence_key(victim) in pruned_keys:
                continue
            with EvictionSimulation(self._simulation, victim) as eviction:
                costs = compute_node_costs(victim, unmet_spreads)
                cheaper_nodes = costs < costs[victim.node_index]
                improving_nodes = self._find_improving_nodes(eviction, victim) & cheaper_nodes
                can_improve = improving_nodes.any()
                is_vetoed = not can_improve and eviction.check_penalties(cheaper_nodes, "a cheaper node") is not None
                placement = self._find_best_placement(eviction, victim, improving_nodes, costs) if can_improve else None
            if placement:
                return index, SearchStep(victim, placement, self._format_reason(victim))
            # A veto depends on the victim's own node, so it may not apply to an equivalent victim.
            if is_vetoed and (veto_count := veto_count + 1) < _MAX_FAILED_PLACEMENTS:
                continue
            if not can_improve:
                pruned_keys.add(self._get_equivalence_key(victim))
            elif (failure_count := failure_count + 1) >= _MAX_FAILED_PLACEMENTS:
                break
        return None

    def _find_best_placement(
        self, eviction: EvictionSimulation, victim: Victim, improving_nodes: NodeMask, costs: IntArray
    ) -> PredictedPlacement | None:
        if eviction.has_resource_contention():
            return None
        cheapest_nodes = improving_nodes & (costs == costs[improving_nodes].min())
        placement, acceptable_nodes = self._predict_tie_broken_placement(eviction, cheapest_nodes)
        if placement:
            # Nodes of equal cost may differ in their count per key, and later moves are planned for the first node.
            first_index, spreads = placement.node_indexes[0], victim.equivalence_class.counting_spreads
            equal_count_masks = (spread.count_by_node == spread.count_by_node[first_index] for spread in spreads)
            equivalent_nodes = intersect_masks([acceptable_nodes, *equal_count_masks])
            if not equivalent_nodes.take(placement.node_indexes).all() and (
                narrower_placement := eviction.predict_placement(equivalent_nodes, steering=self._can_steer)
            ):
                placement, acceptable_nodes = narrower_placement, equivalent_nodes
        else:
            # The cheapest nodes cannot be guaranteed. Accept any improving node, and assume the costliest from here on.
            acceptable_nodes = improving_nodes
            if (placement := eviction.predict_placement(acceptable_nodes, steering=self._can_steer)) is None:
                return None
            node_indexes = placement.node_indexes
            placement.node_indexes = node_indexes[(-costs.take(node_indexes)).argsort(kind="stable")]
        base_classes = self._base_classes.take(placement.node_indexes)
        if (base_classes == base_classes[0]).all():
            return placement
        # Later moves may depend on the node's class, so either it is certain or this move reduces the excess by itself.
        first_class_nodes = acceptable_nodes & (self._base_classes == base_classes[0])
        if narrower_placement := eviction.predict_placement(first_class_nodes, steering=self._can_steer):
            return narrower_placement
        return placement if self._is_excess_always_reduced(eviction, victim, placement.node_indexes) else None

    def _predict_tie_broken_placement(
        self, eviction: EvictionSimulation, nodes: NodeMask
    ) -> tuple[PredictedPlacement | None, NodeMask]:
        """Return a placement in `nodes`, and the subset of them for which it was predicted."""
        for acceptable_nodes in eviction.list_tie_broken_masks(nodes):
            if placement := eviction.predict_placement(acceptable_nodes, steering=self._can_steer):
                return placement, acceptable_nodes
        return None, nodes

    def _is_excess_always_reduced(self, eviction: EvictionSimulation, victim: Victim, node_indexes: IntArray) -> bool:
        """Return whether the total excess falls on whichever of `node_indexes` the replacement is scheduled."""
        spreads = [spread for spread in self._spreads if spread in victim.equivalence_class.counting_spreads]
        initial_excess = sum(map(eviction.get_initial_excess, spreads))
        node_classes = refine_classes(self._base_classes, map(get_spread_feature, spreads)).take(node_indexes)
        for node_index in node_indexes[np.unique(node_classes, return_index=True)[1]].tolist():
            with assume_pod(spreads, node_index):
                if sum(spread.excess for spread in spreads) >= initial_excess:
                    return False
        return True

    def _find_improving_nodes(self, eviction: EvictionSimulation, victim: Victim) -> NodeMask:
        """Return the nodes that worsen no constraint, and lower the total cost of those that can still improve."""
        spreads = [
            spread for spread in self._spreads if eviction.get_initial_excess(spread) > self._min_excesses[spread]
        ]
        costs = compute_node_costs(victim, spreads)
        return eviction.apply_penalties(eviction.spread_preserving_nodes & (costs < costs[victim.node_index]))

    def _run_depth_first(
        self, targets: ExcessBySpread, *, max_non_improving_moves: int = 0, budget: int = _SEARCH_BUDGET
    ) -> None:
        self._restore_path([])
        if _compute_min_move_count(targets) <= MAX_SEARCHED_MOVES:
            self._remaining_budget = budget
            self._expand_path(targets, set(), max_non_improving_moves)
            self.spent_budget += budget - self._remaining_budget

    def _expand_path(self, targets: ExcessBySpread, visited_states: set[object], max_non_improving_moves: int) -> None:
        """Try each next move recursively, starting with the one that has the lowest bound on the remaining moves."""
        objective = compute_objective(targets)
        if len(self._path) >= 2 * MAX_SEARCHED_MOVES or self._can_prune(objective, _compute_min_move_count(targets)):
            return
        options = self._generate_options(targets, allows_non_improving=max_non_improving_moves > 0)
        for option in sorted(options, key=lambda option: option[:3]):
            if self._remaining_budget <= 0 or self._can_prune(objective, 1 + option.min_remaining_moves):
                return
            self._remaining_budget -= 2
            victim = self._victims[option.victim_index]
            with EvictionSimulation(self._simulation, victim) as eviction:
                if eviction.has_resource_contention():
                    continue
                placement, _ = self._predict_tie_broken_placement(eviction, option.acceptable_nodes)
            if placement:
                self._push_step(option.victim_index, SearchStep(victim, placement, self._format_reason(victim)))
                victim_indexes = tuple(sorted(index for index, _ in self._path))
                node_indexes = tuple(sorted(step.node_index for _, step in self._path))
                if (state := (victim_indexes, node_indexes)) not in visited_states:
                    visited_states.add(state)
                    self._expand_path(targets, visited_states, max_non_improving_moves - option.is_non_improving)
                self._pop_step()

    def _can_prune(self, objective: tuple[int, int], remaining_moves: int) -> bool:
        """Return whether reaching `objective` after `remaining_moves` more would be no better than the best path."""
        return self._best_objective <= objective and len(self._path) + remaining_moves >= len(self._best_path)

    def _generate_options(self, targets: ExcessBySpread, *, allows_non_improving: bool) -> Iterator[_MoveOption]:
        """Yield one option for each pair of a class of victims and a class of nodes."""
        if not (unmet_spreads := self._list_unmet_spreads(targets)):
            return
        evictable_mask = np.logical_or.reduce([self._evictable_masks[spread] for spread in unmet_spreads])
        eligible_indexes = (evictable_mask & self._unmoved_mask).nonzero()[0].tolist()
        # In reverse, so that the most preferred victim of each class is the one that remains.
        index_by_key = {self._get_equivalence_key(self._victims[index]): index for index in reversed(eligible_indexes)}
        for index in index_by_key.values():
            victim = self._victims[index]
            if self._remaining_budget <= 0:
                return
            self._remaining_budget -= 1
            with EvictionSimulation(self._simulation, victim) as eviction:
                improving_nodes = self._find_improving_nodes(eviction, victim)
                allowed_nodes = (
                    improving_nodes | eviction.non_worsening_nodes if allows_non_improving else improving_nodes
                )
                features = map(get_spread_feature, victim.equivalence_class.counting_spreads)
                class_by_node = refine_classes(self._base_classes, features)
                for node_class in set(class_by_node[allowed_nodes].tolist()) - {class_by_node[victim.node_index]}:
                    self._remaining_budget -= 1
                    class_nodes = allowed_nodes & (class_by_node == node_class)
                    node_index = int(class_nodes.argmax())
                    score = self._score_option(targets, victim, node_index)
                    yield _MoveOption(*score, index, class_nodes, not improving_nodes[node_index])

    def _score_option(self, targets: ExcessBySpread, victim: Victim, node_index: int) -> tuple[int, tuple[int, int]]:
        """Return the `min_remaining_moves` and the `tie_breaker` of a move of `victim` to the node `node_index`."""
        costs = compute_node_costs(victim, self._spreads)
        with assume_pod(victim.equivalence_class.counting_spreads, node_index):
            min_move_counts = [compute_min_moves(spread, excess) for spread, excess in targets.items()]
        return max(min_move_counts), (sum(min_move_counts), int(costs[node_index] - costs[victim.node_index]))

    def _get_equivalence_key(self, victim: Victim) -> object:
        """Return a key that is equal for victims whose moves change the pod counts in the same way."""
        pod_class, node_index = victim.equivalence_class, victim.node_index
        features = (get_spread_feature(spread)[node_index] for spread in pod_class.counting_spreads)
        return pod_class, self._base_classes[node_index], *features

    def _format_reason(self, victim: Victim) -> str:
        evictable_for = victim.equivalence_class.evictable_for
        main_spread = max(
            (spread for spread in self._spreads if spread.excess and spread.constraint in evictable_for),
            key=lambda spread: (
                spread.count_by_node[victim.node_index] > spread.count_range[0] + 1,
                spread.constraint.is_hard,
            ),
        )
        (min_count, max_count), constraint = main_spread.count_range, main_spread.constraint
        return f"skew on {constraint.topology_key} is {max_count - min_count}, over maxSkew {constraint.max_skew}"

    def _list_unmet_spreads(self, targets: ExcessBySpread) -> list[SpreadState]:
        return [spread for spread in self._spreads if spread.excess > targets[spread]]

    def _get_excesses(self) -> ExcessBySpread:
        return {spread: spread.excess for spread in self._spreads}

    def _push_step(self, victim_index: int, step: SearchStep) -> None:
        """Apply `step`. Only a strictly better path becomes the best, so the best never ends in a useless move."""
        self._simulation.move_pod(step.victim, step.node_index)
        self._unmoved_mask[victim_index] = False
        self._path.append((victim_index, step))
        objective = compute_objective(excesses := self._get_excesses())
        if (objective, len(self._path)) < (self._best_objective, len(self._best_path)):
            self._best_path, self._best_objective, self._best_excesses = list(self._path), objective, excesses

    def _pop_step(self) -> None:
        victim_index, step = self._path.pop()
        self._simulation.move_pod(step.victim, step.node_index, -1)
        self._unmoved_mask[victim_index] = True

    def _restore_path(self, path: _Path) -> None:
        """Undo steps back to the common prefix of the current path and `path`, then apply the rest of `path`."""
        while self._path and (len(self._path) > len(path) or self._path[-1] is not path[len(self._path) - 1]):
            self._pop_step()
        for victim_index, step in path[len(self._path) :]:
            self._push_step(victim_index, step)


def _compute_min_move_count(targets: ExcessBySpread) -> int:
    return max(compute_min_moves(spread, excess) for spread, excess in targets.items())
