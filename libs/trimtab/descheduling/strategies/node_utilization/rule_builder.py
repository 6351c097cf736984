"""Translates what ties a pod to other pods into move rules: spread, affinity, host ports, zones and duplicates."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from trimtab.api.labels import HOSTNAME_LABEL, ZONE_LABEL
from trimtab.api.objects import Pod, PodAffinityTerm
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.descheduling.plugin_arguments import DuplicatesArguments
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.strategies.duplicates import is_owner_included
from trimtab.descheduling.strategies.node_utilization.move_rules import (
    MoveCounter,
    MoveRule,
    NodeLimit,
    NodePodCounter,
    SameDomainRule,
    SpreadRule,
    ZoneRule,
)
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.node_table import NodeMask
from trimtab.scheduling.plugins.inter_pod_affinity import iter_term_pods, match_namespace
from trimtab.scheduling.plugins.node_affinity import match_node_affinity
from trimtab.scheduling.plugins.taint_toleration import match_tolerations

T = TypeVar("T")


@dataclass
class PodRules:
    rules: list[MoveRule] = field(default_factory=list)
    counters: list[MoveCounter] = field(default_factory=list)  # That count the pod's move.
    node_masks: list[NodeMask] = field(default_factory=list)  # That a destination must be in.
    depends_on_node: bool = False  # Whether another replica, on another node, may have other masks.


class RuleBuilder:
    """Pods that count each other share their counters, so one builder serves one plan.

    `origin_nodes` holds, by UID, the node that a recently moved pod came from.
    """

    def __init__(self, cache: SchedulerCache, policy: DeschedulerPolicy, origin_nodes: Mapping[str, str]) -> None:
        self._cache, self._view, self._node_table = cache, cache.view, cache.node_table
        self._origin_nodes = origin_nodes
        self._protects_default_constraints = policy.includes_default_constraints
        self._duplicates_profiles = policy.select_plugin(DuplicatesArguments.PLUGIN).profiles
        self._shared_values: dict[Hashable, Any] = {}

    def build_rules(self, pod: Pod, replacement: Pod) -> PodRules:
        rules = PodRules()
        self._add_workload_rules(rules, pod)
        self._add_spread_rules(rules, pod)
        self._add_affinity_rules(rules, pod, replacement)
        self._add_host_port_rules(rules, replacement)
        return rules

    def _get_or_build(self, key: Hashable, build_value: Callable[[], T]) -> T:
        if key not in self._shared_values:
            self._shared_values[key] = build_value()
        value: T = self._shared_values[key]
        return value

    def _add_workload_rules(self, rules: PodRules, pod: Pod) -> None:
        """A workload ends in no fewer zones, stays on several nodes, and gets no duplicate that a policy removes."""

        def build_workload_rules() -> PodRules:
            pods = [sibling for sibling in self._view.list_workload_pods(workload) if sibling.is_active]
            node_indexes = self._node_table.list_indexes(sibling.node for sibling in pods)
            # An earlier move of the same plan may have spread the workload further, which need not last.
            origin_indexes = self._node_table.list_indexes(self._origin_nodes.get(item.uid, item.node) for item in pods)
            zones, counter = self._node_table.get_domains(ZONE_LABEL), NodePodCounter(Counter(node_indexes))
            zone_count = min(
                len({zones.index_by_node_list[index] for index in indexes} - {len(zones.names)})
                for indexes in (node_indexes, origin_indexes)
            )
            limit = len(node_indexes) - (len(set(origin_indexes)) > 1)
            if any(
                profile.is_pod_selected(pod) and is_owner_included(profile, pod)
                for profile in self._duplicates_profiles
            ):
                nodes = match_node_affinity(self._node_table, pod.spec) & match_tolerations(self._node_table, pod.spec)
                limit = min(limit, -(-len(node_indexes) // max(1, int(np.count_nonzero(nodes)))))
            workload_rules = PodRules([NodeLimit(counter, limit)], [counter])
            if zone_count > 1:
                workload_rules.rules.append(zone_rule := ZoneRule(zones, node_indexes, zone_count))
                workload_rules.counters.append(zone_rule)
            return workload_rules

        workload = self._view.get_workload_id(pod)
        shared_rules = self._get_or_build(workload, build_workload_rules)
        rules.rules += shared_rules.rules
        rules.counters += shared_rules.counters

    def _add_spread_rules(self, rules: PodRules, pod: Pod) -> None:
        if not (self._protects_default_constraints or self._has_declared_spread(pod)):
            return
        # A constraint that does not count its own pod still filters the nodes.
        own_skews = self._cache.get_pod_skews(pod)
        for skew in dict.fromkeys((*own_skews, *self._cache.get_skews_counting_pod(pod))):
            constraint, domains = skew.constraint, skew.domains
            if constraint.is_default and not self._protects_default_constraints:
                continue
            counter: MoveCounter
            if constraint.topology_key == HOSTNAME_LABEL and len(skew.count_by_domain) < len(domains.names):
                # The global minimum is 0, so the constraint is a limit per node.
                pod_counts = Counter(self._node_table.list_indexes(selected.node for selected in skew.selected_pods))
                counter = node_counter = self._get_or_build(constraint, partial(NodePodCounter, pod_counts))
                rules.rules.append(NodeLimit(node_counter, constraint.max_skew))
            else:
                counter = spread_rule = self._get_or_build((constraint, "rule"), partial(SpreadRule, skew))
                rules.rules.append(spread_rule)
            if skew in own_skews and not constraint.is_default and not domains.covered_nodes.all():
                rules.node_masks.append(domains.covered_nodes)
            if constraint.is_pod_counted(pod):
                rules.counters.append(counter)

    def _has_declared_spread(self, pod: Pod) -> bool:
        namespace = self._view.get_namespace(pod.namespace)
        return bool(pod.spec.topology_spread_constraints or namespace.find_pods_with_matching_spread(pod.labels))

    def _add_affinity_rules(self, rules: PodRules, pod: Pod, replacement: Pod) -> None:
        """Add the terms that `replacement` declares, and those of other pods that select it."""
        request_table = self._cache.request_table
        own_keys = [(pod.namespace, term) for term in replacement.spec.pod_affinity_terms]
        selecting_keys = [
            (namespace, term)
            for namespace, term in request_table.existing_term_index.find_matching_keys(replacement.labels)
            if match_namespace(self._view, term, namespace, pod.namespace)
        ]
        for key in dict.fromkeys((*own_keys, *selecting_keys)):
            namespace, term = key
            if (counters := self._shared_values.get(key)) is None:
                nodes = (other.node for other in iter_term_pods(self._view, term, namespace) if not other.is_terminal)
                counters = self._shared_values[key] = (
                    NodePodCounter(request_table.existing_term_counts.get(key, {})),
                    NodePodCounter(Counter(self._node_table.list_indexes(nodes))),
                )
            declaring_counter, selected_counter = counters
            is_declaring, is_selected = key in own_keys, key in selecting_keys
            if is_declaring:
                self._add_term_rules(rules, pod, term, selected_counter, is_counted=is_selected, is_own=True)
                rules.counters.append(declaring_counter)
            if is_selected:
                self._add_term_rules(rules, pod, term, declaring_counter, is_counted=is_declaring, is_own=False)
                rules.counters.append(selected_counter)

    def _add_term_rules(
        self,
        rules: PodRules,
        pod: Pod,
        term: PodAffinityTerm,
        counter: NodePodCounter,
        *,
        is_counted: bool,
        is_own: bool,
    ) -> None:
        """`counter` counts the other party of `term`, which includes `pod` if `is_counted`.

        A preferred term is as binding as a required one, since its score is as high as that of steering. Under a key
        whose domains are larger than a node, a pod stays in its domain, so that no move changes the counts.
        """
        domains = self._node_table.get_domains(term.topology_key)
        if domains.is_per_node and term.is_anti_affinity:
            rules.rules.append(NodeLimit(counter, 1))
            return
        rules.depends_on_node, counts = True, np.zeros(len(domains.names) + 1)
        for node_index, pod_count in counter.initial_counts.items():
            counts[domains.index_by_node_list[node_index]] += pod_count
        counts[domains.index_by_node_list[self._node_table.index_by_name[pod.node]]] -= is_counted
        counts[-1] = 0
        if term.is_anti_affinity:
            is_allowed = counts == (counts[:-1].min(initial=np.inf) if term.weight else 0)
        elif is_own and not term.weight:
            is_allowed = counts > 0
        else:
            is_allowed = counts == counts.max()
        rules.node_masks.append(is_allowed.take(domains.index_by_node))
        if not domains.is_per_node:
            rules.rules.append(SameDomainRule(domains))

    def _add_host_port_rules(self, rules: PodRules, replacement: Pod) -> None:
        """Treat equal ports as conflicting whatever their addresses."""
        for port in compute_pod_requests(replacement.spec).host_ports:
            pod_counts: Counter[int] = Counter()
            for used_port, count_by_node in self._cache.request_table.host_port_counts.items():
                if (used_port.port, used_port.protocol) == (port.port, port.protocol):
                    pod_counts.update(count_by_node)
            counter = self._get_or_build((port.port, port.protocol), partial(NodePodCounter, pod_counts))
            rules.rules.append(NodeLimit(counter, 1))
            rules.counters.append(counter)
