"""Which workloads are planned together, and whether their pod counts are stable enough to plan."""

from collections.abc import Collection, Iterable

from trimtab.api.objects import WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.workload_stability import check_workload_stability, has_replicated_owner
from trimtab.scheduling.cache import SchedulerCache, get_representative_pods
from trimtab.scheduling.spread_constraints import ConstraintSkew


def find_spread_group(
    cache: SchedulerCache, workload: WorkloadId, skews: list[ConstraintSkew]
) -> dict[WorkloadId, list[ConstraintSkew]]:
    """Return `workload` with its `skews`, and every workload that shares a constraint with it, transitively.

    Workloads whose constraints count each other's pods must be planned together, or each would correct the whole skew.
    """
    view, group = cache.view, {workload: skews}
    members, visited_constraints = [workload], set()
    for member in members:
        active_pods = view.list_active_pods(member)
        if not active_pods or not has_replicated_owner(view, member_pod := active_pods[-1]):
            continue
        for skew in group[member]:
            if skew.constraint.is_default or skew.constraint in visited_constraints:
                continue
            visited_constraints.add(skew.constraint)
            for pod in get_representative_pods(skew.selected_pods):
                if (
                    pod.spec.topology_spread_constraints
                    and (other_workload := view.get_workload_id(pod)) not in group
                    and has_replicated_owner(view, pod)
                ):
                    other_skews = cache.get_workload_skews(other_workload)
                    if any(other_skew.constraint.is_pod_counted(member_pod) for other_skew in other_skews):
                        group[other_workload] = other_skews
                        members.append(other_workload)
    return dict(sorted(group.items()))


def check_group_stability(
    view: ClusterView, group: Collection[WorkloadId], skews: Iterable[ConstraintSkew]
) -> Refusal | None:
    """Refuse while a workload of `group` is unstable, or another workload that `skews` count is in a rollout."""
    for workload in group:
        if refusal := check_workload_stability(view, workload):
            return refusal
    counted_workloads = {
        view.get_workload_id(pod) for skew in skews for pod in get_representative_pods(skew.selected_pods)
    }
    refusals = (check_workload_stability(view, workload) for workload in sorted(counted_workloads.difference(group)))
    return next((refusal for refusal in refusals if refusal and refusal.code == RefusalCode.ROLLOUT), None)
