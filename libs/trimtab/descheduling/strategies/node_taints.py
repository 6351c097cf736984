"""RemovePodsViolatingNodeTaints: moves pods off the nodes whose taints they do not tolerate."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import Pod, Taint, WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.node_autoscalers import check_node_drain
from trimtab.descheduling.plugin_arguments import NodeTaintsArguments
from trimtab.descheduling.pod_strategy import PodStrategy, PodViolation
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.scheduling.eviction_simulation import EvictionSimulation
from trimtab.scheduling.node_table import IntArray, NodeMask
from trimtab.scheduling.plugins.taint_toleration import is_taint_tolerated
from trimtab.scheduling.simulation import SchedulingSimulation, Victim

_CORDON_TAINT = "node.kubernetes.io/unschedulable"
# These mirror a node's condition or its startup, and end by themselves.
_TRANSIENT_TAINT_PREFIXES = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "node.cilium.io/agent-not-ready",
    "karpenter.sh/unregistered",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "status-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
)


class NodeTaintsStrategy(PodStrategy):
    name: ClassVar[str] = NodeTaintsArguments.PLUGIN

    def find_violations(self, workload: WorkloadId, now_s: float) -> Iterator[PodViolation]:
        if not self._cache.node_table.node_indexes_by_taint:
            return
        nodes = self._view.nodes
        for pod in self._view.list_workload_pods(workload):
            if (node := nodes.get(pod.node)) is None or not node.taints or not node.ready:
                continue
            matches = [
                (profile, taint)
                for taint in node.taints
                if not is_taint_tolerated(pod.spec, taint)
                for profile in self.list_selecting_profiles(pod)
                if _is_taint_selected(profile, taint)
            ]
            if matches:
                yield self._build_violation(pod, node, matches)

    def select_nodes(self, violation: PodViolation, eviction: EvictionSimulation) -> NodeMask:
        nodes = super().select_nodes(violation, eviction)
        if (penalties := eviction.penalties.get(self.name)) is not None and not violation.is_hard:
            nodes &= penalties == 0
        return nodes

    def compute_penalties(self, simulation: SchedulingSimulation, victim: Victim) -> IntArray | None:
        """Return 1 for a selected PreferNoSchedule taint, and 2 for a NoSchedule taint."""
        profiles = self.list_selecting_profiles(victim.pod)
        if not any(profile.get_arguments(NodeTaintsArguments).include_prefer_no_schedule for profile in profiles):
            return None  # The scheduler itself avoids the other taints.
        penalties = np.zeros(simulation.node_table.node_count, dtype=np.int64)
        spec = victim.equivalence_class.incoming_pod.pod.spec
        for taint, node_indexes in simulation.node_table.node_indexes_by_taint.items():
            if not is_taint_tolerated(spec, taint) and any(_is_taint_selected(profile, taint) for profile in profiles):
                penalties[node_indexes] = np.maximum(penalties[node_indexes], 1 + (taint.effect == "NoSchedule"))
        return penalties

    def _build_violation(self, pod: Pod, node: Node, matches: list[tuple[DeschedulerProfile, Taint]]) -> PodViolation:
        enforced_matches = [match for match in matches if _is_taint_enforced(*match)]
        taint = min((taint for _, taint in enforced_matches or matches), key=lambda taint: taint.effect != "NoSchedule")
        refusal = check_node_drain(self._view, pod)
        if refusal is None and (node.cordoned or any(item.key == _CORDON_TAINT for item in node.taints)):
            reason = f"node {node.name} is cordoned, which asks for no eviction; kubectl drain empties it"
            refusal = Refusal(RefusalCode.CORDON, reason, pod.name)
        elif refusal is None and not enforced_matches:
            reason = f"the taint {taint.key} usually ends by itself; list it in includedTaints to move pods for it"
            refusal = Refusal(RefusalCode.TAINT, reason, pod.name)
        profiles = list({id(profile): profile for profile, _ in enforced_matches or matches}.values())
        reason = f"it does not tolerate the taint {_format_taint(taint)}:{taint.effect} of node {node.name}"
        return PodViolation(pod, profiles, reason, refusal is None and taint.effect == "NoSchedule", refusal)


def _is_taint_selected(profile: DeschedulerProfile, taint: Taint) -> bool:
    arguments = profile.get_arguments(NodeTaintsArguments)
    if taint.effect != "NoSchedule" and not (
        taint.effect == "PreferNoSchedule" and arguments.include_prefer_no_schedule
    ):
        return False
    names, included_taints = (taint.key, _format_taint(taint)), arguments.included_taints
    return arguments.excluded_taints.isdisjoint(names) and (
        included_taints is None or not included_taints.isdisjoint(names)
    )


def _is_taint_enforced(profile: DeschedulerProfile, selected_taint: Taint) -> bool:
    is_listed = bool(profile.get_arguments(NodeTaintsArguments).included_taints)
    return is_listed or not selected_taint.key.startswith(_TRANSIENT_TAINT_PREFIXES)


def _format_taint(taint: Taint) -> str:
    return f"{taint.key}={taint.value}" if taint.value else taint.key
