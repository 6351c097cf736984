"""Delays a move until the workload, its nodes and one target node have been unchanged for `settle_s`."""

import heapq

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.descheduling.node_labels import get_scheduling_label_keys
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.units import format_duration


class StabilizationCheck(GateCheck):
    """Ignores other nodes, or an autoscaled cluster would never be stable.

    It also ignores the replacements of Trimtab's own evictions, and node labels that do not affect scheduling.
    """

    def applies_to(self, candidate: Candidate) -> bool:
        return "move" in candidate.purposes

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        view, workload, now_s, window_s = context.view, context.workload, context.now_s, context.settings.settle_s
        if window_s <= 0:
            return None
        builder, nodes = context.candidate_builder, view.nodes
        label_keys = get_scheduling_label_keys(builder.cache, workload, builder.policy)

        def get_node_change(name: str) -> tuple[float, str]:
            node = nodes.get(name)
            return view.get_node_changed_s(node, label_keys) if node else now_s, f"node {name} changed"

        # There may be thousands of target nodes, and the first stable one is sufficient.
        target_names = candidate.placement.node_names if candidate.placement else ()
        stable_name = next((name for name in target_names if get_node_change(name)[0] + window_s <= now_s), None)
        owners = view.get_namespace(workload.namespace).list_workload_objects(workload)
        is_replacement = context.history.replacements.is_recent_replacement
        pods = context.active_pods
        creations = [(pod.created_s, pod.name) for pod in pods if not is_replacement(pod.uid)]
        changes = [
            *((view.changed_s.get(owner.uid, 0.0), f"{owner.kind} {owner.name} changed") for owner in owners),
            *((created_s, f"pod {name} was created") for created_s, name in heapq.nlargest(1, creations)),
            *map(get_node_change, {pod.node for pod in pods if pod.node}),
            min(map(get_node_change, [stable_name] if stable_name else target_names), default=(0.0, "")),
        ]
        changed_s, description = max(changes)
        if now_s >= changed_s + window_s:
            return None
        reason = f"{description} within the last {format_duration(window_s)}, and moves wait until it is stable"
        return Refusal(RefusalCode.STABILIZING, reason, until_s=changed_s + window_s)
