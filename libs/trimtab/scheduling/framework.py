"""Runs the plugins: which nodes kube-scheduler would accept for a pod, and which it could select."""

from collections.abc import Sequence

import numpy as np

from trimtab.api.objects import SCORE_LEVELING_CONSTRAINT, Pod
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.scheduling.interface import (
    CycleState,
    FilterPlugin,
    FilterResults,
    PodContext,
    ScorePlugin,
    ScoreState,
    StatefulPlugin,
    StaticFilterPlugin,
)
from trimtab.scheduling.node_resources import NodeRequestTable, NodeResources
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, intersect_masks
from trimtab.scheduling.plugins.pod_topology_spread import PodTopologySpread
from trimtab.scheduling.plugins.registry import PLUGINS
from trimtab.scheduling.profiles import ScoringStrategy
from trimtab.scheduling.sampling import compute_guaranteed_score, compute_sample_size
from trimtab.scheduling.spread_constraints import SpreadState

_TIE_BREAK_PRIME = 2_654_435_761  # Any large prime.
_SAMPLING_MARGIN = 2  # In score points. kube-scheduler normalizes scores within the sample, not over all nodes.


class IncomingPod:
    """A pod to schedule, with its plugin instances. `spread_states` are those of its own constraints."""

    def __init__(
        self,
        request_table: NodeRequestTable,
        pod: Pod,
        spread_states: Sequence[SpreadState],
        scoring_strategy: ScoringStrategy,
    ) -> None:
        self.pod, self.node_table, self.spread_states = pod, request_table.node_table, spread_states
        self.requests = compute_pod_requests(pod.spec)
        context = PodContext(pod, self.requests, spread_states, self.node_table, request_table, scoring_strategy)
        plugins = [plugin_type(context) for plugin_type in PLUGINS if plugin_type.is_applicable(context)]
        self.static_filters: FilterResults = {
            plugin.failure_reason: plugin.match_nodes() for plugin in plugins if isinstance(plugin, StaticFilterPlugin)
        }
        self._filter_plugins = [plugin for plugin in plugins if isinstance(plugin, FilterPlugin)]
        self._score_plugins = [plugin for plugin in plugins if isinstance(plugin, ScorePlugin)]
        self._stateful_plugins = [plugin for plugin in plugins if isinstance(plugin, StatefulPlugin)]

    def run_scheduling_cycle(self, node_resources: NodeResources, volume_nodes: NodeMask) -> "SchedulingCycle":
        """Run the filters. `volume_nodes` are the nodes that can access and attach the volumes of the pod."""
        state, filters = CycleState(node_resources, volume_nodes), self.static_filters.copy()
        for plugin in self._filter_plugins:
            filters |= plugin.filter_nodes(state)
        return SchedulingCycle(filters, self._score_plugins, node_resources)

    def update_pod_count(self, pod: Pod, node_index: int, delta: int) -> bool:
        """Add `delta` copies of `pod` to a node in each stateful plugin, and return whether any is affected."""
        is_affected = False
        for plugin in self._stateful_plugins:
            is_affected |= plugin.update_pod_count(pod, node_index, delta)
        return is_affected

    def add_nominated_pod(self, pod: Pod, node_indexes: IntArray) -> None:
        """Apply the host ports and required anti-affinity of the unbound `pod` to every node in `node_indexes`."""
        for plugin in self._stateful_plugins:
            plugin.add_nominated_pod(pod, node_indexes)

    def get_preference_scores(self, plugin_types: tuple[type[ScorePlugin], ...] = (ScorePlugin,)) -> list[IntArray]:
        """Return, by node, each preference of the pod that steering must not override. Higher is better."""
        plugins = (plugin for plugin in self._score_plugins if isinstance(plugin, plugin_types))
        return [scores for plugin in plugins if (scores := plugin.get_preferences()) is not None]

    def try_level_spread_score(self) -> bool:
        """Score as if admission added `SCORE_LEVELING_CONSTRAINT`. Return False if it cannot add that."""
        constraints = self.pod.spec.topology_spread_constraints
        if any(constraint.topology_key == SCORE_LEVELING_CONSTRAINT.topology_key for constraint in constraints):
            return False
        self._score_plugins = [plugin for plugin in self._score_plugins if not isinstance(plugin, PodTopologySpread)]
        return True


class SchedulingCycle:
    """One attempt to schedule a pod. Scores are lazy: call `compute_scores` before the simulation changes."""

    def __init__(
        self, filters: FilterResults, score_plugins: Sequence[ScorePlugin], node_resources: NodeResources
    ) -> None:
        self.filters, self._score_plugins, self._node_resources = filters, score_plugins, node_resources
        self.feasible_nodes = intersect_masks(list(filters.values()))
        self.node_indexes: IntArray = self.feasible_nodes.nonzero()[0]
        self._sample_size = min(self.node_indexes.size, compute_sample_size(self.feasible_nodes.size))
        self.is_sampled = self._sample_size < self.node_indexes.size
        self._base_scores: FloatArray | None = None  # The sum of the scores that do not depend on steering.

    @property
    def feasible_ignoring_resources(self) -> NodeMask:
        return intersect_masks([mask for reason, mask in self.filters.items() if not reason.resource])

    def has_stateful_scores(self) -> bool:
        """Return whether a pod on a node outside `node_indexes` can affect the scores, other than through a spread."""
        state = ScoreState(self._node_resources, self.node_indexes, self._sample_size)
        stateful_plugins = (plugin for plugin in self._score_plugins if isinstance(plugin, StatefulPlugin))
        return any(plugin.score_nodes(state) is not None for plugin in stateful_plugins)

    def compute_scores(self, steered_nodes: NodeMask | None = None) -> FloatArray:
        """Return the weighted sum of all scores for each of `node_indexes`, which must not be empty.

        The result has a row for each formula that a supported version of kube-scheduler uses.
        """
        state = ScoreState(self._node_resources, self.node_indexes, self._sample_size, steered_nodes)
        if self._base_scores is None:
            zeros = np.zeros((1, self.node_indexes.size))
            self._base_scores = self._add_scores(zeros, state, reads_steered_nodes=False)
        return self._add_scores(self._base_scores, state, reads_steered_nodes=True)

    def get_selectable_nodes(self, steered_nodes: NodeMask | None = None) -> IntArray:
        """Return the nodes that can be selected under any version, tie-break and sample, the most likely first."""
        if self.node_indexes.size < 2:
            return self.node_indexes
        scores = self.compute_scores(steered_nodes)
        best_index = int(scores[0].argmax())
        if self.is_sampled:
            # A sample can start anywhere. Always predicting the first tied node would leave the unused nodes
            # adjacent in search order, where one sample could miss all of them.
            tied_indexes = (scores[0] == scores[0, best_index]).nonzero()[0]
            best_index = int(tied_indexes[_TIE_BREAK_PRIME % tied_indexes.size])
            min_scores = (
                np.array([compute_guaranteed_score(row, self._sample_size) for row in scores]) - _SAMPLING_MARGIN
            )
        else:
            min_scores = scores.max(axis=1)
        is_selectable = (scores >= min_scores[:, np.newaxis]).any(axis=0)
        is_selectable[best_index] = False
        return np.concatenate((self.node_indexes[best_index : best_index + 1], self.node_indexes[is_selectable]))

    def _add_scores(self, totals: FloatArray, state: ScoreState, *, reads_steered_nodes: bool) -> FloatArray:
        for plugin in self._score_plugins:
            if plugin.reads_steered_nodes == reads_steered_nodes and (scores := plugin.score_nodes(state)) is not None:
                totals = totals + (scores if plugin.weight == 1 else plugin.weight * scores)
        return totals
