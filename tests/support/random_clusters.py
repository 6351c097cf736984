"""Small random clusters, and their optimal spread by brute force. The oracle shares no code with the planner."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from tests.support.api_builders import HOSTNAME, ZONE, build_deployment, build_node, build_pod_spec
from tests.support.spread_planning import build_strategy, compute_workload_report
from trimtab.api.annotations import EXEMPT
from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.objects import PersistentVolumeClaim, PodAffinityTerm, Taint, TopologySpreadConstraint
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView

ALL_ZONES = "abcd"
RACK = "rack"  # A topology key whose domains span zones.
# A node's name is its zone followed by its rack, such as "a0".
DOMAIN_GETTERS = {ZONE: lambda node: node[0], RACK: lambda node: node[1], HOSTNAME: lambda node: node}


class ConstraintModel(NamedTuple):
    topology_key: str
    max_skew: int
    is_hard: bool
    min_domains: int


class PodModel(NamedTuple):
    node: str
    reachable_zones: str  # The zones in which its volume is available; empty if the pod is exempt.
    app: str


@dataclass(eq=False)
class RandomCluster:
    """In its methods, `pod_nodes` is a placement: the node name of each pod."""

    pod_capacities: dict[str, int]  # By node name.
    tainted_nodes: set[str]
    constraints: list[ConstraintModel]
    pods: list[PodModel]
    has_anti_affinity: bool  # Required, by hostname.

    @classmethod
    def from_seed(cls, seed, max_pod_count=8):
        rng = random.Random(seed)
        zones = ALL_ZONES[: rng.randint(2, 4)]
        nodes = [f"{zone}{rack}" for zone in zones for rack in range(rng.choice([1, 1, 2, 2, 3]))]
        has_anti_affinity = rng.random() < 0.1
        pod_nodes = occupied_nodes = rng.sample(nodes, rng.randint(1, len(nodes) - 1))
        if not has_anti_affinity:
            pod_nodes = [rng.choice(occupied_nodes) for _ in range(rng.randint(3, max_pod_count))]
        exemption_probability, apps = rng.choice([0, 0, 0.3]), rng.choice([["web"], ["web"], ["web", "canary"]])
        volume_zones = rng.choice([[ALL_ZONES]] * 4 + [["ab", "bc", "cd", "ac"]])
        zones_by_pod = [
            "" if rng.random() < exemption_probability else node[0] + rng.choice(volume_zones) for node in pod_nodes
        ]
        pods = [
            PodModel(node, "".join(sorted(set(pod_zones))), rng.choice(apps))
            for node, pod_zones in zip(pod_nodes, zones_by_pod, strict=True)
        ]
        pod_capacities = {node: pod_nodes.count(node) + rng.choice([0, 1, 1, 2, 9, 9, 9]) for node in nodes}
        constraints = []
        for topology_key in rng.choice([[ZONE], [HOSTNAME], [ZONE, HOSTNAME], [ZONE, HOSTNAME], [ZONE, RACK]]):
            is_hard, max_skew = rng.random() < 0.5, rng.choice([1, 1, 1, 2, 3])
            min_domains = rng.choice([1] * 7 + [4]) if is_hard else 1
            constraints.append(ConstraintModel(topology_key, max_skew, is_hard, min_domains))
        tainted_nodes = {node for node in nodes if rng.random() < 0.08}
        return cls(pod_capacities, tainted_nodes, constraints, pods, has_anti_affinity)

    def build_view(self):
        selector = build_selector(labels={"tier": "front"})
        anti_affinity = PodAffinityTerm(HOSTNAME, selector, is_anti_affinity=True)
        template = build_pod_spec(
            topology_spread_constraints=tuple(
                TopologySpreadConstraint(topology_key, max_skew, is_hard, selector, min_domains=min_domains)
                for topology_key, max_skew, is_hard, min_domains in self.constraints
            ),
            pod_affinity_terms=(anti_affinity,) if self.has_anti_affinity else (),
        )
        objects = [
            build_node(
                node,
                cpu_millicores=100 * pod_capacity + 50,
                labels={RACK: node[1]},
                taints=(Taint("maintenance", "", "NoSchedule"),) if node in self.tainted_nodes else (),
            )
            for node, pod_capacity in self.pod_capacities.items()
        ]
        for app in sorted({model.app for model in self.pods}):
            models = [model for model in self.pods if model.app == app]
            node_names = " ".join(model.node for model in models)
            deployment, replica_set, *pods = build_deployment(node_names, app=app, template=template)
            objects += [deployment, replica_set]
            for pod, (_, zones, _) in zip(pods, models, strict=True):
                pod_fields = {"labels": {"app": app, "tier": "front"}}
                if not zones:
                    pod_fields["annotations"] = {EXEMPT: "true"}
                elif zones != ALL_ZONES:
                    pod_fields["pvc_names"] = (zones,)
                    objects.append(PersistentVolumeClaim(name=zones, namespace="shop", volume_name=zones))
                    objects.append(PersistentVolume(name=zones, labels={ZONE: "__".join(zones)}))
                objects.append(replace(pod, **pod_fields))
        return ClusterView.from_objects(objects)

    def compute_excess_skews(self, pod_nodes):
        """Return the skew above maxSkew for each constraint."""
        return self._compute_sorted_excess_skews(tuple(sorted(pod_nodes)))

    def compute_objective(self, pod_nodes):
        """Return the total excess skew of the hard constraints, then that of the soft ones."""
        excesses = self.compute_excess_skews(pod_nodes)
        hard_excess = sum(
            excess for excess, constraint in zip(excesses, self.constraints, strict=True) if constraint.is_hard
        )
        return hard_excess, sum(excesses) - hard_excess

    @cache  # noqa: B019 (The instances are few and small.)
    def is_move_allowed(self, pod_nodes, source_node, target_node):
        """Return whether the scheduler would accept the move, and it worsens no constraint."""
        other_nodes = list(pod_nodes)
        other_nodes.remove(source_node)
        if target_node == source_node or target_node in self.tainted_nodes:
            return False
        target_pod_count = other_nodes.count(target_node)
        if target_pod_count >= self.pod_capacities[target_node] or (self.has_anti_affinity and target_pod_count):
            return False
        for constraint in self.constraints:
            count_by_node, min_count = self._count_domain_pods(constraint, tuple(sorted(other_nodes)))
            if constraint.is_hard and count_by_node[target_node] + 1 - min_count > constraint.max_skew:
                return False
        old_excesses = self.compute_excess_skews(pod_nodes)
        new_excesses = self.compute_excess_skews([*other_nodes, target_node])
        return all(new_excess <= old_excess for old_excess, new_excess in zip(old_excesses, new_excesses, strict=True))

    def find_optimum(self):
        """Return the lowest reachable objective and the fewest moves that reach it, by breadth-first search."""
        initial_state = tuple(sorted((pod.node, pod.reachable_zones) for pod in self.pods))
        optimum = (self.compute_objective(_get_pod_nodes(initial_state)), 0)
        states, move_count = {initial_state}, 0
        while states and optimum[0] != (0, 0):
            move_count += 1
            states = {next_state for state in states for next_state in self._generate_next_states(state)}
            optimum = min([optimum, *((self.compute_objective(_get_pod_nodes(state)), move_count) for state in states)])
        return optimum

    def simulate_rebalancing(self, seed, *, can_steer=True):
        """Apply the first move and plan again, as the evictor does, with a scheduler that breaks ties at random.

        Return the objective before each move and after the last.
        """
        rng, view = random.Random(seed), self.build_view()
        strategy, namespace = build_strategy(view), view.get_namespace("shop")
        objectives = []
        while len(objectives) < 4 * len(self.pods):
            pod_nodes = tuple(pod.node for pod in namespace.pods.values())
            objectives.append(self.compute_objective(pod_nodes))
            reports = [
                compute_workload_report(strategy, workload, can_steer=can_steer)
                for workload in namespace.list_workload_ids()
            ]
            if (move := next((report.moves[0] for report in reports if report.moves), None)) is None:
                return objectives
            assert all(self.is_move_allowed(pod_nodes, move.pod.node, node) for node in move.placement.node_names)
            replacement = replace(move.pod, node=rng.choice(move.placement.node_names), created_s=len(objectives))
            view.store_object("Pod", "shop", replacement.name, replacement)
        raise AssertionError(f"rebalancing did not converge; objectives: {objectives}")

    def _generate_next_states(self, state):
        """Yield the result of each allowed move. A state is the sorted (node, reachable zones) of all pods."""
        pod_nodes = _get_pod_nodes(state)
        for source_node, reachable_zones in set(state):
            other_pods = list(state)
            other_pods.remove((source_node, reachable_zones))
            for target_node in self.pod_capacities:
                if target_node[0] in reachable_zones and self.is_move_allowed(pod_nodes, source_node, target_node):
                    yield tuple(sorted([*other_pods, (target_node, "")]))  # No reachable zones: a pod moves only once.

    @cache  # noqa: B019
    def _count_domain_pods(self, constraint, sorted_pod_nodes):
        """Return the pod count of each node's domain, and the global minimum as the scheduler defines it."""
        get_domain = DOMAIN_GETTERS[constraint.topology_key]
        count_by_domain = Counter(map(get_domain, sorted_pod_nodes))
        count_by_node = {node: count_by_domain[get_domain(node)] for node in self.pod_capacities}
        has_min_domains = len(set(map(get_domain, self.pod_capacities))) >= constraint.min_domains
        return count_by_node, min(count_by_node.values()) if has_min_domains else 0

    @cache  # noqa: B019
    def _compute_sorted_excess_skews(self, sorted_pod_nodes):
        excesses = []
        for constraint in self.constraints:
            count_by_node, min_count = self._count_domain_pods(constraint, sorted_pod_nodes)
            excesses.append(max(0, max(count_by_node.values()) - min_count - constraint.max_skew))
        return excesses


def _get_pod_nodes(state):
    return tuple(node for node, _ in state)
