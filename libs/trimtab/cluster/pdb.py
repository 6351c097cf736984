"""PodDisruptionBudget arithmetic, and the Eviction API's checks of a pod against its budgets."""

import math
from collections.abc import Iterable, Sequence

from trimtab.api.objects import Pod
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.selectors import match_selector
from trimtab.cluster.view import ClusterView


def check_pdb(pod: Pod, budgets: Iterable[PodDisruptionBudget]) -> Refusal | None:
    """Return the refusal that the Eviction API would give now for `pod`, under those of `budgets` that select it.

    Checking first avoids an API call that must fail, and gives a dry run the same result as a live run.
    """
    matching_budgets = [budget for budget in budgets if match_selector(budget.selector, pod.labels)]
    if not matching_budgets or pod.phase == "Pending":
        return None
    if len(matching_budgets) > 1:
        return Refusal(RefusalCode.PDB_OVERLAP, _format_overlap(matching_budgets))
    budget = matching_budgets[0]
    if not pod.ready and (budget.always_allow_unhealthy or budget.current_healthy >= budget.desired_healthy > 0):
        return None
    if not budget.is_status_current:
        return Refusal(RefusalCode.PDB, f"PDB {budget.name} has changed and its controller has not caught up")
    if budget.disruptions_allowed < 1:
        reason = f"PDB {budget.name} allows no disruption now: it keeps {budget.desired_healthy} pods healthy"
        remedy = "" if pod.ready else "; unhealthyPodEvictionPolicy: AlwaysAllow would release this unready pod"
        return Refusal(RefusalCode.PDB, reason + remedy)
    return None


def check_blocking_pdb(view: ClusterView, pod: Pod) -> Refusal | None:
    """Return a refusal if the budgets of `pod` would block its eviction even with every pod Ready.

    A budget that only delays the eviction passes; `check_pdb` applies it when the eviction is due.
    """
    budgets = view.get_namespace(pod.namespace).find_selecting_objects(PodDisruptionBudget, pod.labels)
    if len(budgets) > 1:
        return Refusal(RefusalCode.PDB_OVERLAP, _format_overlap(budgets), pod.name)
    for budget in budgets:
        pod_count = count_expected_pods(view, budget)
        if compute_desired_healthy(budget, pod_count) >= pod_count:
            reason = f"PDB {budget.name} allows no disruption even with all {pod_count} pods Ready"
            return Refusal(RefusalCode.PDB, reason, pod.name)
    return None


def compute_desired_healthy(budget: PodDisruptionBudget, expected_pods: int) -> int:
    """Return how many of `expected_pods` must stay healthy under `budget`: all of them if its value is malformed."""
    try:
        if budget.max_unavailable is not None:
            return max(0, expected_pods - resolve_int_or_percent(budget.max_unavailable, expected_pods))
        return resolve_int_or_percent(budget.min_available or 0, expected_pods)
    except ValueError:
        return expected_pods


def count_expected_pods(view: ClusterView, budget: PodDisruptionBudget) -> int:
    """Return `status.expectedPods` of `budget` or, if that is unset, the number of active pods that it selects."""
    selected_pods = view.get_namespace(budget.namespace).select_pods(budget.selector)
    return budget.expected_pods or sum(pod.is_active for pod in selected_pods)


def resolve_int_or_percent(value: int | str, total: int) -> int:
    """Return `value` as a count. A percentage of `total` rounds up, as for a PDB or `maxSurge`."""
    return value if isinstance(value, int) else math.ceil(int(value.removesuffix("%")) * total / 100)


def _format_overlap(budgets: Sequence[PodDisruptionBudget]) -> str:
    names = " and ".join(sorted(budget.name for budget in budgets))
    return f"PDBs {names} cover the same pod, so Kubernetes refuses to evict it; keep only one"
