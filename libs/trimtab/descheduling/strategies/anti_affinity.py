"""RemovePodsViolatingInterPodAntiAffinity: moves pods away from those that their required terms exclude."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import ClassVar

from trimtab.api.objects import KubeObject, Pod, PodAffinityTerm, Selector, WorkloadId
from trimtab.cluster.selectors import SelectorIndex
from trimtab.descheduling.plugin_arguments import AntiAffinityArguments
from trimtab.descheduling.pod_strategy import PodStrategy, PodViolation
from trimtab.scheduling.plugins.inter_pod_affinity import is_required_anti_affinity, iter_term_pods

# By the `id` of a term, which is cheaper than its hash, and its namespace, then by domain: the pods that it selects.
_TermDomains = dict[tuple[int, str], dict[str, list[Pod]]]


class AntiAffinityStrategy(PodStrategy):
    """Workloads whose pods exclude each other form one problem, so that only one pod of a pair is evicted."""

    name: ClassVar[str] = AntiAffinityArguments.PLUGIN

    def find_affected_workloads(self, changed_objects: Iterable[KubeObject]) -> Iterator[WorkloadId]:
        for pod in (item for item in changed_objects if isinstance(item, Pod)):
            yield from (workload for workload, _ in self._selector_index.find_matching_keys(pod.labels))

    def find_violations(self, workload: WorkloadId, now_s: float) -> list[PodViolation]:
        violations: dict[str, PodViolation] = {}
        term_domains: _TermDomains = {}
        members = [workload]
        for member in members:
            pods = [pod for pod in self._view.list_workload_pods(member) if pod.spec.pod_affinity_terms]
            self._index_selectors(member, pods)
            for pod in pods:
                if not (other_pods := self._find_conflicts(pod, term_domains)):
                    continue
                violations[pod.uid] = self._build_violation(pod, other_pods)
                for other_pod in other_pods:
                    other_workload = self._view.get_workload_id(other_pod)
                    if other_workload not in members and pod in self._find_conflicts(other_pod, term_domains):
                        members.append(other_workload)
        return [violation._replace(precedence=_rank_cover(violation, violations)) for violation in violations.values()]

    def _build_violation(self, pod: Pod, other_pods: list[Pod]) -> PodViolation:
        other_pod = other_pods[0]
        reason = f"its required anti-affinity excludes pod {other_pod.namespace}/{other_pod.name} on {other_pod.node}"
        profiles = [
            profile for profile in self.list_selecting_profiles(pod) if any(map(profile.is_pod_selected, other_pods))
        ]
        uids = {other_pod.uid for other_pod in other_pods}
        return PodViolation(pod, profiles, reason, is_hard=True, conflict_uids=uids, min_conflict_count=1)

    def _find_conflicts(self, pod: Pod, term_domains: _TermDomains) -> list[Pod]:
        """Return the other pods that a required term of `pod` selects in its own domain, and a profile selects too."""
        if (node := self._view.nodes.get(pod.node)) is None:
            return []
        other_pods = {
            other_pod.uid: other_pod
            for term in pod.spec.pod_affinity_terms
            if is_required_anti_affinity(term) and (domain := node.labels.get(term.topology_key)) is not None
            for other_pod in self._group_by_domain(term, pod.namespace, term_domains).get(domain, ())
            if other_pod is not pod
        }
        if not other_pods:
            return []
        profiles = self.list_selecting_profiles(pod)
        return [other for other in other_pods.values() if any(profile.is_pod_selected(other) for profile in profiles)]

    def _group_by_domain(self, term: PodAffinityTerm, namespace: str, cache: _TermDomains) -> dict[str, list[Pod]]:
        if (pods_by_domain := cache.get((id(term), namespace))) is None:
            pods_by_domain, nodes = cache.setdefault((id(term), namespace), {}), self._view.nodes
            for pod in iter_term_pods(self._view, term, namespace):
                if pod.is_active and (node := nodes.get(pod.node)) and term.topology_key in node.labels:
                    pods_by_domain.setdefault(node.labels[term.topology_key], []).append(pod)
        return pods_by_domain

    def _index_selectors(self, workload: WorkloadId, pods: list[Pod]) -> None:
        """Record the selectors of `workload`, so that a change to a pod that they match plans it again."""
        terms = (term for spec in dict.fromkeys(pod.spec for pod in pods) for term in spec.pod_affinity_terms)
        selectors = list(dict.fromkeys(term.selector for term in terms if is_required_anti_affinity(term)))
        if (old_selectors := self._selectors_by_workload.pop(workload, [])) != selectors:
            for index in range(max(len(old_selectors), len(selectors))):
                selector = selectors[index] if index < len(selectors) else None
                self._selector_index.set_selector((workload, index), selector)
        if selectors:
            self._selectors_by_workload[workload] = selectors

    @cached_property
    def _selector_index(self) -> SelectorIndex[tuple[WorkloadId, int]]:
        return SelectorIndex()

    @cached_property
    def _selectors_by_workload(self) -> dict[WorkloadId, list[Selector | None]]:
        return {}


def _rank_cover(violation: PodViolation, violations: dict[str, PodViolation]) -> tuple[int, int]:
    """Rank first the only conflict of another pod, then the pod with the most conflicts: a greedy vertex cover."""
    is_only_conflict = any(
        uid in violations and violations[uid].conflict_uids == {violation.pod.uid} for uid in violation.conflict_uids
    )
    return -is_only_conflict, -len(violation.conflict_uids)
