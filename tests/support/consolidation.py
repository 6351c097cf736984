"""Random clusters to consolidate, the rules that a plan must keep, and an exact solver for the same rules."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import highspy
from msgspec.structs import replace

from tests.support.api_builders import (
    HOSTNAME,
    build_deployment,
    build_node,
    build_pod_spec,
    build_replica,
    build_spread_constraint,
)
from tests.support.plugin_planning import NOW_S, build_policy_text
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.api.objects import Owner, PodAffinityTerm
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
from trimtab.settings import Settings
from trimtab.units import GIB, MIB

_MAX_UTILIZATION = 0.9


@dataclass(frozen=True)
class ClusterShape:
    node_count: int = 30
    node_sizes: tuple = ((4000, 16),)  # Millicores and GiB.
    utilization: float = 0.45  # Of whichever resource is scarcer.
    millicores: tuple = (100, 250, 500, 750, 1000)
    memory_mib: tuple = (256, 512, 1024, 2048, 4096)
    replicas: tuple = (2, 8)
    constrained_share: float = 0.3  # Of the workloads: these have anti-affinity, a spread constraint or a node pool.
    pinned_share: float = 0.1  # Of the nodes: these have an ownerless pod.


class App(NamedTuple):
    requests: tuple  # Millicores and bytes.
    rule: str  # "", "anti-affinity", "spread" or "pool".
    node_names: list


class RandomCluster:
    """Each node has a DaemonSet's pod, and every third one is in the pool that some workloads select."""

    def __init__(self, shape, seed):
        draw = random.Random(seed)
        self.allocatable = {}
        for index in range(shape.node_count):
            millicores, gib = draw.choice(shape.node_sizes)
            self.allocatable[f"{'abc'[index % 3]}{index}"] = (millicores, gib * GIB)
        self.pool = {name for index, name in enumerate(self.allocatable) if index // 3 % 3 == 0}
        self.pinned_nodes = {name for name in self.allocatable if draw.random() < shape.pinned_share}
        self.base_requests = {
            name: (150, 192 * MIB) if name in self.pinned_nodes else (50, 64 * MIB) for name in self.allocatable
        }
        self.apps = {}
        totals = [sum(amounts) for amounts in zip(*self.allocatable.values(), strict=True)]
        while True:
            loads = self._compute_loads({name: app.node_names for name, app in self.apps.items()})
            if any(sum(load[row] for load in loads.values()) > shape.utilization * totals[row] for row in (0, 1)):
                break
            requests = draw.choice(shape.millicores), draw.choice(shape.memory_mib) * MIB
            rule = draw.choice(("anti-affinity", "spread", "pool")) if draw.random() < shape.constrained_share else ""
            app = App(requests, rule, [])
            for _ in range(draw.randint(*shape.replicas)):
                if node_names := self._list_feasible_nodes(app, loads):
                    app.node_names.append(name := draw.choice(node_names))
                    loads[name] = [loads[name][row] + requests[row] for row in (0, 1)]
            if len(app.node_names) > 1:
                self.apps[f"app{len(self.apps)}"] = app

    def build_objects(self):
        for name, (millicores, memory_bytes) in self.allocatable.items():
            labels = {"pool": "yes"} if name in self.pool else {}
            yield build_node(name, cpu_millicores=millicores, memory_bytes=memory_bytes, labels=labels)
            owner, spec = Owner("DaemonSet", "agent", "agent"), build_pod_spec(50, 64 * MIB)
            yield build_replica(f"agent-{name}", name, app="agent", template=spec, owner=owner)
            if name in self.pinned_nodes:
                yield build_replica(f"bare-{name}", name, app="bare", owner=None)
        for name, app in self.apps.items():
            fields = {
                "": {},
                "pool": {"node_selector": build_selector(labels={"pool": "yes"})},
                "spread": {"topology_spread_constraints": (build_spread_constraint(name),)},
                "anti-affinity": {
                    "pod_affinity_terms": (PodAffinityTerm(HOSTNAME, build_selector(labels={"app": name}), True),)
                },
            }[app.rule]
            yield from build_deployment(
                " ".join(app.node_names), app=name, template=build_pod_spec(*app.requests, **fields)
            )

    def assert_valid_plan(self, plan):
        """Check the state after each move, without any of Trimtab's code."""
        placements = {name: list(app.node_names) for name, app in self.apps.items()}
        for move in plan.moves:
            name, target = move.workload.name, move.build_record().target_domains[HOSTNAME][0]
            app, node_names = self.apps[name], placements[name]
            assert move.pod.node in plan.freed_nodes and target not in plan.freed_nodes
            node_names.remove(move.pod.node)
            node_names.append(target)
            assert _count_zones(node_names) >= _count_zones(app.node_names)
            assert len(set(node_names)) > 1 or len(set(app.node_names)) == 1
            assert app.rule != "pool" or target in self.pool
            assert app.rule != "anti-affinity" or node_names.count(target) == 1
            assert app.rule != "spread" or _compute_skew(node_names) <= 1
        loads = self._compute_loads(placements)
        for target in {move.placement.node_names[0] for move in plan.moves}:
            assert all(loads[target][row] <= _MAX_UTILIZATION * self.allocatable[target][row] for row in (0, 1))
        used_nodes = self.pinned_nodes.union(*placements.values())
        assert not used_nodes & set(plan.freed_nodes)

    def solve_exactly(self):
        """Return the most nodes that can be freed, and the fewest evictions that free as many."""
        solver = highspy.Highs()
        solver.silent()
        solver.setOptionValue("threads", 1)
        solver.setOptionValue("mip_rel_gap", 0)
        pod_counts = Counter(name for app in self.apps.values() for name in app.node_names)
        nodes = [name for name in self.allocatable if pod_counts[name] or name in self.pinned_nodes]
        is_freed = {name: solver.addIntegral(0, int(name not in self.pinned_nodes)) for name in nodes}
        arrivals = {name: self._add_app(solver, app, is_freed) for name, app in self.apps.items()}
        loads = self._compute_loads({name: app.node_names for name, app in self.apps.items()})
        for node in nodes:
            for row, unit in enumerate((1, MIB)):
                free_amount = max(0, int(_MAX_UTILIZATION * self.allocatable[node][row]) - loads[node][row]) // unit
                added_amount = sum(app.requests[row] // unit * arrivals[name][node] for name, app in self.apps.items())
                solver.addConstr(added_amount + free_amount * is_freed[node] <= free_amount)
        solver.maximize(sum((pod_counts.total() + 1 - pod_counts[node]) * is_freed[node] for node in nodes))
        assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
        freed_nodes = [node for node in nodes if solver.val(is_freed[node]) > 0.5]
        return len(freed_nodes), sum(pod_counts[node] for node in freed_nodes)

    def _add_app(self, solver, app, is_freed):
        """Add the rules of `app`, and return the variable for its pods that arrive on each node."""
        replica_count = len(app.node_names)
        arrivals = {
            node: solver.addIntegral(0, replica_count if app.rule != "pool" or node in self.pool else 0)
            for node in is_freed
        }
        counts = {node: arrivals[node] + app.node_names.count(node) * (1 - is_freed[node]) for node in is_freed}
        solver.addConstr(sum(counts.values()) == replica_count)
        for count in counts.values():
            solver.addConstr(
                count <= (1 if app.rule == "anti-affinity" else replica_count - (len(set(app.node_names)) > 1))
            )
        zone_counts = [sum(count for node, count in counts.items() if node[0] == zone) for zone in "abc"]
        is_present = [solver.addBinary() for _ in zone_counts]
        solver.addConstr(sum(is_present) >= _count_zones(app.node_names))
        for index, zone_count in enumerate(zone_counts):
            solver.addConstr(zone_count >= is_present[index])
            for other_count in zone_counts if app.rule == "spread" else ():
                if other_count is not zone_count:
                    solver.addConstr(zone_count - other_count <= 1)
        return arrivals

    def _compute_loads(self, placements):
        loads = {name: list(requests) for name, requests in self.base_requests.items()}
        for name, node_names in placements.items():
            for node in node_names:
                loads[node] = [loads[node][row] + self.apps[name].requests[row] for row in (0, 1)]
        return loads

    def _list_feasible_nodes(self, app, loads):
        return [
            name
            for name, allocatable in self.allocatable.items()
            if all(loads[name][row] + app.requests[row] <= allocatable[row] for row in (0, 1))
            and (app.rule != "pool" or name in self.pool)
            and (app.rule != "anti-affinity" or name not in app.node_names)
            and (app.rule != "spread" or _compute_skew([*app.node_names, name]) <= 1)
        ]


def _count_zones(node_names):
    return len({name[0] for name in node_names})


def _compute_skew(node_names):
    counts = [sum(name[0] == zone for name in node_names) for zone in "abc"]
    return max(counts) - min(counts)


def plan_nodes(objects, **settings):
    """Plan for `objects`, or on a view, under `--consolidate` unless `settings` has a policy."""
    view = objects if isinstance(objects, ClusterView) else ClusterView.from_objects(objects)
    settings = replace(Settings(consolidate="policy" not in settings), **settings)
    return plan_cluster(view, resolve_descheduler_policy(settings), NOW_S, settings=settings)


def build_policy(*, evictor=None, providers=(), **arguments_by_plugin):
    return build_policy_text(arguments_by_plugin, evictor=evictor, metricsProviders=list(providers))


def build_low_arguments(threshold=20, target=50, resource="cpu", **arguments):
    return {"thresholds": {resource: threshold}, "targetThresholds": {resource: target}, **arguments}


def build_filler(node_name, cpu_millicores=2000):
    """Return an ownerless pod, which keeps its node in use."""
    return build_replica(
        f"filler-{node_name}", node_name, app="filler", template=build_pod_spec(cpu_millicores), owner=None
    )


def build_app(node_names, cpu_millicores=400, app="web", **spec_fields):
    return build_deployment(node_names, app=app, template=build_pod_spec(cpu_millicores, **spec_fields))


def list_moves(plan):
    return sorted((move.pod.node, move.placement.node_names[0]) for move in plan.moves)
