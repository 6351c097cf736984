"""Builds descheduler policies of any plugins, and plans clusters under them."""

import json
from collections import Counter

from tests.support.api_builders import build_node
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.api.objects import NodeAffinityTerm, PodAffinityTerm, Taint
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.plugin_arguments import ARGUMENT_TYPES, PREFERRED_AFFINITY, REQUIRED_AFFINITY
from trimtab.descheduling.policy import SPREAD_PLUGIN
from trimtab.descheduling.policy_file import parse_policy

NOW_S = 100_000.0
TAINTS = "RemovePodsViolatingNodeTaints"
NODE_AFFINITY = "RemovePodsViolatingNodeAffinity"
ANTI_AFFINITY = "RemovePodsViolatingInterPodAntiAffinity"
DUPLICATES = "RemoveDuplicates"
RESTARTS = "RemovePodsHavingTooManyRestarts"
LIFETIME = "PodLifeTime"
FAILED = "RemoveFailedPods"
BOTH_AFFINITY_TYPES = {"nodeAffinityType": [REQUIRED_AFFINITY, PREFERRED_AFFINITY]}
ALL_CONSTRAINTS = {SPREAD_PLUGIN: {"constraints": ["DoNotSchedule", "ScheduleAnyway"]}}


def build_policy_text(arguments_by_plugin, *, evictor=None, **top_level_fields):
    plugins = {}
    for name in arguments_by_plugin:
        plugins.setdefault(ARGUMENT_TYPES[name].EXTENSION_POINT, {"enabled": []})["enabled"].append(name)
    arguments_by_plugin = {"DefaultEvictor": evictor or {}} | arguments_by_plugin
    configs = [{"name": name, "args": arguments} for name, arguments in arguments_by_plugin.items()]
    profile = {"name": "test", "pluginConfig": configs, "plugins": plugins}
    document = {"apiVersion": "descheduler/v1alpha2", "kind": "DeschedulerPolicy", "profiles": [profile]}
    return json.dumps(document | top_level_fields)


def plan_objects(arguments_by_plugin, *objects, **policy_options):
    policy = parse_policy(build_policy_text(arguments_by_plugin, **policy_options))
    return plan_cluster(ClusterView.from_objects(objects), policy, NOW_S)


def list_moves(plan):
    """Return the source node and the most likely target node of each move, such as "a1>b1"."""
    return [f"{move.pod.node}>{move.placement.node_names[0]}" for move in plan.moves]


def count_refusal_codes(plan):
    return Counter(refusal.code for _, refusal in plan.refusals)


def build_tainted_node(name, key="maintenance", value="", effect="NoSchedule", **fields):
    return build_node(name, taints=(Taint(key, value, effect),), **fields)


def build_node_term(weight=0, **labels):
    return NodeAffinityTerm(build_selector(labels=labels), weight=weight)


def build_anti_affinity(app, topology_key="kubernetes.io/hostname", **fields):
    return PodAffinityTerm(topology_key, build_selector(labels={"app": app}), is_anti_affinity=True, **fields)
