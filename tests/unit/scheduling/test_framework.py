"""The plugin registry, and the combination of plugin results in a scheduling cycle."""

import importlib
import pkgutil

from tests.support.api_builders import build_node, build_nodes
from tests.support.scheduling_fixture import build_cache, build_pod, format_nodes
from trimtab.api.objects import Taint
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.scheduling import framework, plugins
from trimtab.scheduling.fit_error import build_fit_error
from trimtab.scheduling.interface import FailureReason, Plugin, StaticFilterPlugin
from trimtab.scheduling.plugins.registry import PLUGINS
from trimtab.scheduling.simulation import SchedulingSimulation


def run_cycle(nodes):
    simulation = SchedulingSimulation(build_cache(nodes))
    incoming_pod, node_table = simulation.add_incoming_pod(build_pod()), simulation.node_table
    return node_table, incoming_pod.run_scheduling_cycle(simulation.node_resources, node_table.all_nodes)


def test_registry_lists_every_plugin():
    modules = [
        importlib.import_module(f"{plugins.__name__}.{module.name}")
        for module in pkgutil.iter_modules(plugins.__path__)
    ]
    plugin_types = {
        member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type) and member.__module__ == module.__name__ and issubclass(member, Plugin)
    }
    assert plugin_types == set(PLUGINS)


def test_fit_error_attributes_node_to_first_rejecting_filter():
    taints = (Taint("team", "x", "NoSchedule"),)
    nodes = [
        build_node("a1", cordoned=True, taints=taints),
        build_node("a2", cordoned=True),
        build_node("b1", taints=taints),
        build_node("c1", cpu_millicores=50),
    ]
    node_table, cycle = run_cycle(nodes)
    expected_reason = "2 nodes cordoned, 1 node with a taint that it does not tolerate, 1 node without enough free cpu"
    assert build_fit_error(cycle.filters, node_table.all_nodes) == Refusal(RefusalCode.NO_CAPACITY, expected_reason)
    assert format_nodes(node_table, cycle.feasible_ignoring_resources) == "c1"


def test_registered_filter_supplies_refusal_code_and_text(monkeypatch):
    class RejectAll(StaticFilterPlugin):
        failure_reason = FailureReason(RefusalCode.POLICY, "rejected by the test")

        def match_nodes(self):
            return ~self.context.node_table.all_nodes

    monkeypatch.setattr(framework, "PLUGINS", (*PLUGINS, RejectAll))
    node_table, cycle = run_cycle(build_nodes("a1"))
    expected_refusal = Refusal(RefusalCode.POLICY, "1 node rejected by the test")
    assert build_fit_error(cycle.filters, node_table.all_nodes) == expected_refusal
