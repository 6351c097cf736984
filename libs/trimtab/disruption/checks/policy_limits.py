"""Applies the descheduler policy's `maxNoOfPodsToEvict*` limits to the moves of the last five minutes."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext

_WINDOW_S = 300.0
_PURPOSES = frozenset({"move", "cleanup"})


class PolicyLimitsCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return not _PURPOSES.isdisjoint(candidate.purposes)

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return candidate.pod.node

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        if (policy := context.candidate_builder.policy) is None:
            return None
        disruptions = context.history.disruptions.list_entries_since(context.now_s - _WINDOW_S)
        moves = [entry for entry in disruptions if not _PURPOSES.isdisjoint(entry.action.purposes)]
        namespace_moves = [entry for entry in moves if entry.action.workload.namespace == context.workload.namespace]
        node_moves = [entry for entry in moves if entry.action.source_node == candidate.pod.node]
        for scope, limit, counted_moves in (
            ("Total", policy.max_total, moves),
            ("PerNamespace", policy.max_per_namespace, namespace_moves),
            ("PerNode", policy.max_per_node, node_moves),
        ):
            if limit is not None and len(counted_moves) >= limit:
                until_s = min((entry.time_s + _WINDOW_S for entry in counted_moves), default=None)
                reason = f"the policy's maxNoOfPodsToEvict{scope} allows {limit} in five minutes"
                return Refusal(RefusalCode.POLICY_LIMIT, reason, until_s=until_s)
        return None

    def affects_victim_selection(self, context: GateContext) -> bool:
        """Return whether there is a per-node limit, the only one that another victim can avoid."""
        policy = context.candidate_builder.policy
        return policy is not None and policy.max_per_node is not None
