"""Clusters for the descheduler's plugins other than topology spread, each with its fewest evictions and final pods."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tests.harness import objects
from tests.harness.cases import SIX_NODES, ZONE_HARD, CaseWorkload, SpreadCase


class PolicyPlugin(NamedTuple):
    name: str
    extension_point: str
    args: dict


@dataclass(frozen=True, kw_only=True)
class StrategyCase(SpreadCase):
    """`expected_spread` counts the pods on each of `nodes`, fillers excluded. `None` accepts any count."""

    plugin: PolicyPlugin
    node_options: dict = field(default_factory=dict)
    """The `labels` and `taints` of a node, by its short name."""

    def is_expected_spread(self, counts):
        return all(expected in (None, count) for expected, count in zip(self.expected_spread, counts, strict=True))

    def build_nodes(self):
        nodes = super().build_nodes()
        for short_name, node in zip(self.nodes.split(), nodes, strict=True):
            options = self.node_options.get(short_name, {})
            node["metadata"]["labels"] |= options.get("labels", {})
            node["spec"]["taints"] = options.get("taints", [])
        return nodes

    def build_profile(self, **extra_args):
        name, extension_point, args = self.plugin
        config = {"name": name, "args": args | extra_args}
        return {"name": self.name, "pluginConfig": [config], "plugins": {extension_point: {"enabled": [name]}}}


def build_policy_document(*profiles, **fields):
    return objects.build_descheduler_policy(profiles=list(profiles), **fields)


def _build_case(name, expected_evictions, final_pods, pod_nodes, *, nodes="a1 b1 c1", fillers=None, **options):
    """`pod_nodes` is the node of each pod, or a dict of those by workload. `fillers` gives CPU requests by node."""
    expected_counts = {node: int(count) for node, count in (entry.split("=") for entry in final_pods.split())}
    node_options, constraints = options.pop("node_options", {}), options.pop("constraints", [])
    nodes_by_workload = pod_nodes if isinstance(pod_nodes, dict) else {"web": pod_nodes}
    return StrategyCase(
        name,
        expected_evictions,
        tuple(map(expected_counts.get, nodes.split())),
        [
            CaseWorkload(node_names, constraints, workload, options)
            for workload, node_names in nodes_by_workload.items()
        ],
        nodes,
        fillers={node: (cpu, "128Mi") for node, cpu in (fillers or {}).items()},
        is_per_node=True,
        plugin=_PLUGIN_BY_PREFIX[name.partition("-")[0]],
        node_options=node_options,
    )


def _taint_a1(key="maintenance"):
    return {"node_options": {"a1": {"taints": [{"key": key, "effect": "NoSchedule"}]}}}


def _require_node(short_name):
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [_FAST_POOL_TERM]}}}
    return {"affinity": affinity, "node_options": {short_name: _FAST_POOL}}


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_PLUGIN_BY_PREFIX = {
    "taint": PolicyPlugin("RemovePodsViolatingNodeTaints", "deschedule", {}),
    "affinity": PolicyPlugin(
        "RemovePodsViolatingNodeAffinity", "deschedule", {"nodeAffinityType": [_REQUIRED, _PREFERRED]}
    ),
    "anti": PolicyPlugin("RemovePodsViolatingInterPodAntiAffinity", "deschedule", {}),
    "duplicates": PolicyPlugin("RemoveDuplicates", "balance", {}),
    "low": PolicyPlugin("LowNodeUtilization", "balance", {"thresholds": {"cpu": 20}, "targetThresholds": {"cpu": 50}}),
    "high": PolicyPlugin("HighNodeUtilization", "balance", {"thresholds": {"cpu": 25}}),
}
_FAST_POOL = {"labels": {"pool": "fast"}}
_FAST_POOL_TERM = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["fast"]}]}
_PREFERS_C1 = {
    "affinity": {"nodeAffinity": {_PREFERRED: [{"weight": 100, "preference": _FAST_POOL_TERM}]}},
    "node_options": {"c1": _FAST_POOL},
}
_HOST_TERM = {"topologyKey": objects.HOSTNAME, "labelSelector": {"matchLabels": {"app": "web"}}}
_ONE_PER_NODE = {"affinity": {"podAntiAffinity": {_REQUIRED: [_HOST_TERM]}}}
_FULL, _ONE_SLOT = "3950m", "3850m"  # Filler requests that leave capacity for no default pod, and for one.
_TWO_ZONES, _TWO_IN_A = "a1 a2 b1 b2", "a1 a2 b1 c1"

_ALL_CASES = [
    _build_case("taint-room", 1, "a1=0", "a1 b1 c1", **_taint_a1()),
    _build_case("taint-full", 0, "a1=3", "a1 " * 3, fillers={"b1": _FULL, "c1": _FULL}, **_taint_a1()),
    _build_case("taint-one-slot", 1, "a1=2 b1=1", "a1 " * 3, fillers={"b1": _ONE_SLOT, "c1": _FULL}, **_taint_a1()),
    _build_case("taint-all-replicas", 4, "a1=0", "a1 " * 4, **_taint_a1()),
    _build_case("taint-autoscaler", 0, "a1=2", "a1 a1 b1", **_taint_a1("karpenter.sh/disrupted")),
    _build_case("affinity-required", 2, "b1=3", "a1 a1 b1", **_require_node("b1")),
    _build_case("affinity-preferred-full", 0, "c1=0", "a1 a1 b1 b1", fillers={"c1": _FULL}, **_PREFERS_C1),
    _build_case("affinity-preferred-slot", 1, "c1=1", "a1 a1 b1 b1", fillers={"c1": _ONE_SLOT}, **_PREFERS_C1),
    _build_case("anti-affinity-room", 1, "a1=1 b1=1 c1=1", "a1 a1 b1", **_ONE_PER_NODE),
    _build_case("anti-affinity-full", 0, "a1=2", "a1 a1 b1", fillers={"c1": _FULL}, **_ONE_PER_NODE),
    _build_case("duplicates-room", 4, "a1=1 a2=1 b1=1 b2=1 c1=1 c2=1", "a1 b1 " * 3, nodes=SIX_NODES),
    _build_case("duplicates-full", 0, "a1=3", "a1 " * 3, fillers={"b1": _FULL, "c1": _FULL}),
    _build_case(
        "duplicates-zone-spread",
        0,
        "b1=4 c1=4",
        "a1 a2 a3 a4" + " b1 c1" * 4,
        nodes="a1 a2 a3 a4 b1 c1",
        constraints=[ZONE_HARD],
    ),
    _build_case("low-basic", 4, "a1=5", "a1 " * 9, cpu="400m"),
    _build_case("low-large-pod", 0, "a1=1 a2=1", "a1 a2", nodes=_TWO_IN_A, cpu="3"),
    _build_case("low-pinned", 0, "a1=8", "a1 " * 8, cpu="400m", **_require_node("a1")),
    _build_case(
        "high-default-scheduler", 2, "a1=1 b1=1", "a2 b2", nodes=_TWO_ZONES, fillers={"a1": "2", "b1": "2"}, cpu="400m"
    ),
    _build_case(
        "high-all-underused",
        2,
        "a1=3 b1=3",
        {"web": "a1 b1", "api": "a1 b1", "auth": "a2 b2"},
        nodes=_TWO_ZONES,
        cpu="400m",
    ),
    _build_case(
        "high-unmovable-pod",
        0,
        "b1=2",
        "b1 b1",
        nodes="a1 a2 b1",
        fillers={"a1": "2", "a2": "2", "b1": "100m"},
        cpu="300m",
    ),
    _build_case(
        "high-fragmented",
        0,
        "b1=1 c1=1",
        "b1 c1",
        nodes=_TWO_IN_A,
        fillers={"a1": "3300m", "a2": "3300m"},
        cpu="900m",
        **_ONE_PER_NODE,
    ),
]
STRATEGY_CASES = {case.name: case for case in _ALL_CASES}
