"""Builds the victims of a search: for which constraints each pod may be evicted, and to which nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.default_evictor import compute_target_nodes
from trimtab.descheduling.policy import DeschedulerPolicy, DeschedulerProfile
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.placement_predictor import PlacementPredictor, VictimCandidates
from trimtab.scheduling.simulation import PodEquivalenceClass, SchedulingSimulation, Victim
from trimtab.scheduling.spread_constraints import ResolvedConstraint, SpreadState


class EvictionPermissions:
    """What the policy says about each pod that has been passed to `is_evictable`, by pod name."""

    def __init__(self, find_allowing_profiles: Callable[[Pod], Sequence[DeschedulerProfile] | Refusal]) -> None:
        self._find_allowing_profiles = find_allowing_profiles
        self.profiles_by_pod: dict[str, Sequence[DeschedulerProfile]] = {}
        self.refusals_by_pod: dict[str, Refusal] = {}

    def is_evictable(self, pod: Pod) -> bool:
        if pod.name not in self.profiles_by_pod and pod.name not in self.refusals_by_pod:
            if isinstance(result := self._find_allowing_profiles(pod), Refusal):
                self.refusals_by_pod[pod.name] = result
            else:
                self.profiles_by_pod[pod.name] = result
        return pod.name in self.profiles_by_pod


def build_spread_victims(
    predictor: PlacementPredictor,
    simulation: SchedulingSimulation,
    policy: DeschedulerPolicy,
    pods: Sequence[Pod],
    profiles_by_pod: Mapping[str, Sequence[DeschedulerProfile]],
) -> VictimCandidates:
    """Add `pods` to `simulation`, each restricted by the profiles that `profiles_by_pod` lists under its name."""
    unrestricted_victims, refusals = predictor.build_victims(
        simulation, pods, partial(_check_selector_labels, predictor.view)
    )
    classes: dict[object, PodEquivalenceClass] = {}
    victims = []
    for pod, node_index, unrestricted_class in unrestricted_victims:
        profiles = profiles_by_pod[pod.name]
        if (class_key := (unrestricted_class, *map(id, profiles))) not in classes:
            classes[class_key] = replace(
                unrestricted_class,
                target_nodes=compute_target_nodes(simulation.node_table, policy, profiles),
                evictable_for=_find_enabled_constraints(predictor.cache, pod, profiles),
            )
        victims.append(Victim(pod, node_index, classes[class_key]))
    return VictimCandidates(victims, refusals)


def filter_relocatable_victims(victims: list[Victim], spreads: list[SpreadState]) -> list[Victim]:
    """Drop the victims that cannot leave their domain of any of `spreads`, such as those with a zonal volume."""
    reachable_domains = {
        (pod_class, spread): spread.domains.index_by_node[pod_class.reachable_nodes & spread.domains.covered_nodes]
        for pod_class in {victim.equivalence_class for victim in victims}
        for spread in spreads
        if spread.constraint in pod_class.evictable_for
    }
    index_ranges = {key: (indexes.min(), indexes.max()) for key, indexes in reachable_domains.items() if indexes.size}

    def can_leave_domain(victim: Victim, spread: SpreadState) -> bool:
        domain_index = spread.domains.index_by_node_list[victim.node_index or 0]
        index_range = index_ranges.get((victim.equivalence_class, spread))
        return domain_index < spread.domain_pod_counts.size and index_range not in (None, (domain_index, domain_index))

    return [victim for victim in victims if any(can_leave_domain(victim, spread) for spread in spreads)]


def _check_selector_labels(view: ClusterView, pod: Pod) -> Refusal | None:
    """Refuse if a constraint of `pod` selects by a label that is set after creation, like an operator's leader label.

    Such a label is absent from the template, and differs between the pods of one owner.
    """
    owner = view.get_namespace(pod.namespace).get_owner(pod)
    selector_keys = {
        requirement.key
        for constraint in pod.spec.topology_spread_constraints
        for requirement in constraint.selector or ()
    }
    for key in sorted(selector_keys.intersection(pod.labels).difference(owner.template_labels if owner else ())):
        if any(
            sibling.is_active and sibling.owner == pod.owner and sibling.labels.get(key) != pod.labels[key]
            for sibling in view.list_workload_pods(view.get_workload_id(pod))
        ):
            return Refusal(
                RefusalCode.UNKNOWN_PLACEMENT,
                f"its constraint selects by the label {key}, which its replacement may not have when it is scheduled",
            )
    return None


def _find_enabled_constraints(
    cache: SchedulerCache, pod: Pod, profiles: Sequence[DeschedulerProfile]
) -> frozenset[ResolvedConstraint]:
    constraints = [skew.constraint for skew in cache.get_pod_skews(pod) if skew.constraint.is_pod_counted(pod)]
    return frozenset(
        constraint
        for constraint in constraints
        for profile in profiles
        if profile.is_constraint_enabled(is_hard=constraint.is_hard, is_default=constraint.is_default)
    )
