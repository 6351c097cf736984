"""The extension points of the scheduler model. Each call evaluates all nodes at once.

A plugin subclasses one or more of the base classes here, and is listed in `plugins/registry.py`. One instance serves
one incoming pod for a whole simulation: it computes its state once, and then updates it incrementally.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from trimtab.api.objects import Pod
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.pod_requests import PodRequests
from trimtab.scheduling.node_resources import NodeRequestTable, NodeResources
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, NodeTable
from trimtab.scheduling.profiles import ScoringStrategy
from trimtab.scheduling.spread_constraints import SpreadState

MAX_NODE_SCORE = 100


@dataclass(frozen=True, eq=False)
class FailureReason:
    """Why a filter rejects nodes. Instances are constants, and are compared by identity."""

    code: RefusalCode
    description: str  # Completes "3 nodes ..." in a fit error.
    resource: str = ""  # The resource that is insufficient, if that is the reason.


FilterResults = dict[FailureReason, NodeMask]  # The nodes that pass each check, in the order of evaluation.


class PodContext(NamedTuple):
    """The input of the plugins that is the same in every scheduling cycle of `pod`."""

    pod: Pod
    requests: PodRequests
    spread_states: Sequence[SpreadState]  # One for each constraint of `pod`; the simulation updates them.
    node_table: NodeTable
    request_table: NodeRequestTable
    scoring_strategy: ScoringStrategy


class CycleState(NamedTuple):
    """The input of the filters that differs between scheduling cycles."""

    node_resources: NodeResources
    volume_nodes: NodeMask  # The nodes that can access and attach the volumes of the pod.


class ScoreState(NamedTuple):
    """The input of the scores that differs between scheduling cycles."""

    node_resources: NodeResources
    node_indexes: IntArray  # The feasible nodes.
    sample_size: int  # How many of `node_indexes` kube-scheduler scores.
    steered_nodes: NodeMask | None = None  # The nodes for which admission adds a preferred node affinity term.


class Plugin:
    def __init__(self, context: PodContext) -> None:
        self.context = context

    @classmethod
    def is_applicable(cls, context: PodContext) -> bool:
        """Return False to omit the plugin for this pod, as the Skip status of kube-scheduler's PreFilter does."""
        return True


class StaticFilterPlugin(Plugin, ABC):
    """A filter that depends on no other pod. It runs once per incoming pod, before every `FilterPlugin`."""

    failure_reason: ClassVar[FailureReason]

    @abstractmethod
    def match_nodes(self) -> NodeMask:
        """Return the nodes that pass."""


class FilterPlugin(Plugin, ABC):
    @abstractmethod
    def filter_nodes(self, state: CycleState) -> FilterResults:
        """Return the nodes that pass each check, by its failure reason. Later updates must not change the masks."""


class ScorePlugin(Plugin, ABC):
    weight: ClassVar[int]  # As in kube-scheduler's default profile.
    reads_steered_nodes: ClassVar[bool] = False  # If set, the score is recomputed for each `steered_nodes`.

    @abstractmethod
    def score_nodes(self, state: ScoreState) -> FloatArray | None:
        """Return a score from 0 to `MAX_NODE_SCORE` for each of `state.node_indexes`, or `None` to skip scoring.

        A plugin whose formula depends on the Kubernetes version returns a row of scores for each formula.
        """

    def get_preferences(self) -> IntArray | None:
        """Return, by node, a preference of the pod that steering must not override. Higher is better."""
        return None


class StatefulPlugin(Plugin, ABC):
    """A plugin that keeps its own counts of other pods, like one with kube-scheduler's PreFilterExtensions."""

    @abstractmethod
    def update_pod_count(self, pod: Pod, node_index: int, delta: int) -> bool:
        """Add `delta` copies of `pod` to a node, and return whether that affects the incoming pod."""

    @abstractmethod
    def add_nominated_pod(self, pod: Pod, node_indexes: IntArray) -> None:
        """Account for `pod`, which may be bound to any of `node_indexes`.

        `pod` is not bound yet, so it can make nodes infeasible, but must not satisfy a filter or affect a score.
        """


def normalize_scores(values: IntArray) -> FloatArray:
    """Scale the non-negative `values` so that their maximum is `MAX_NODE_SCORE`, like DefaultNormalizeScore."""
    scores: FloatArray = np.floor(MAX_NODE_SCORE * values / max(values.max(), 1))
    return scores
