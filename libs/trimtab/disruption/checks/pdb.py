"""Refuses a disruption that the pod's PodDisruptionBudgets do not allow now."""

from collections.abc import Hashable

from msgspec.structs import replace

from trimtab.api.objects import Pod
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.refusals import Refusal
from trimtab.cluster.pdb import check_pdb
from trimtab.cluster.view import ClusterView
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class PdbCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.is_disruptive

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        """Return the names of the selecting PDBs in place of the pod's labels, which may be unique to it."""
        pod = candidate.pod
        return pod.ready, pod.phase, *[budget.name for budget in _find_budgets(context.view, pod)]

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        budgets = _find_budgets(context.view, candidate.pod)
        if candidate.is_surge:  # Its eviction comes after the replacement has become healthy.
            budgets = [
                replace(budget, disruptions_allowed=budget.current_healthy + 1 - budget.desired_healthy)
                for budget in budgets
            ]
        return check_pdb(candidate.pod, budgets)

    def affects_victim_selection(self, context: GateContext) -> bool:
        return not context.open_actions


def _find_budgets(view: ClusterView, pod: Pod) -> list[PodDisruptionBudget]:
    return view.get_namespace(pod.namespace).find_selecting_objects(PodDisruptionBudget, pod.labels)
