"""Backs off from moves that another controller keeps reverting, since each retry would be a needless eviction."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.rollouts import compute_workload_generation
from trimtab.descheduling.node_labels import get_scheduling_label_keys
from trimtab.disruption.action_trackers import CompletedMove
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.units import format_duration


class RevertBackoffCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return "move" in candidate.purposes

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        move = _find_last_reverted_move(context)
        if move is None or context.now_s >= move.retry_s:
            return None
        reason = (
            f"{move.prior_revert_count + 1} moves in a row were undone, the last when {move.pod_name} was removed from "
            f"{move.node_name}; the next waits {format_duration(move.retry_s - context.now_s)}. "
            "Look for a tool that evicts these pods"
        )
        return Refusal(RefusalCode.MOVES_UNDONE, reason, until_s=move.retry_s)

    def affects_victim_selection(self, context: GateContext) -> bool:
        return True


def count_consecutive_reverts(context: GateContext) -> int:
    move = _find_last_reverted_move(context)
    return move.prior_revert_count + 1 if move else 0


def _find_last_reverted_move(context: GateContext) -> CompletedMove | None:
    """Return the last move whose replacement was removed for no known cause.

    A node outage, a drain, a rollout or scaling explains the removal, and is a new reason to move a pod.
    """
    view, workload = context.view, context.workload
    if not (moves := context.history.moves.get_completed_moves(workload)):
        return None
    active_uids, generation = {pod.uid for pod in context.active_pods}, compute_workload_generation(view, workload)
    removed_moves = [move for uid, move in moves.items() if uid not in active_uids and move.generation == generation]
    if not removed_moves:
        return None
    label_keys = get_scheduling_label_keys(context.candidate_builder.cache, workload)
    # A complete rollout can leave the generation unchanged, by pruning one ReplicaSet as it adds another.
    owners = view.get_namespace(workload.namespace).list_workload_objects(workload)
    last_rollout_s = max((owner.created_s for owner in owners), default=0.0)

    def is_reverted(move: CompletedMove) -> bool:
        node = view.nodes.get(move.node_name)
        return node is not None and max(view.get_node_changed_s(node, label_keys), last_rollout_s) <= move.time_s

    reverted_moves = filter(is_reverted, removed_moves)
    return max(reverted_moves, key=lambda move: (move.prior_revert_count, move.time_s), default=None)
