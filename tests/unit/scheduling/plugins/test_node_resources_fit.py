"""The NodeResourcesFit plugin."""

import pytest

from tests.support.api_builders import build_nodes
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.scheduling.plugins.node_resources_fit import NodeResourcesFit
from trimtab.units import GIB

OBJECTS = [*build_nodes("a1 b1"), build_pod("a1", cpu_millicores=3000, memory_bytes=4 * GIB)]


@pytest.mark.parametrize(
    ("cpu_millicores", "memory_bytes", "expected_nodes", "expected_scores"),
    [
        pytest.param(1000, 4 * GIB, "a1 b1", [25, 75], id="exact-fit"),
        pytest.param(1001, 4 * GIB, "b1", [25, 74], id="insufficient-cpu"),
        pytest.param(1000, 17 * GIB, "", [0, 37], id="insufficient-memory"),
        pytest.param(None, None, "a1 b1", [47, 97], id="default-requests"),
    ],
)
def test_requests_filter_and_free_fraction_scores(cpu_millicores, memory_bytes, expected_nodes, expected_scores):
    pod = build_pod(cpu_millicores=cpu_millicores, memory_bytes=memory_bytes)
    fixture = PluginFixture(NodeResourcesFit, pod, OBJECTS)
    assert (fixture.filter_nodes(), fixture.score_nodes()) == (expected_nodes, expected_scores)


def test_reservation_affects_filter_but_not_score():
    fixture = PluginFixture(NodeResourcesFit, build_pod(cpu_millicores=1000, memory_bytes=4 * GIB), OBJECTS)
    fixture.node_resources.reserve_resources(fixture.plugin.context.requests, fixture.get_node_indexes("a1 b1"))
    assert (fixture.filter_nodes(), fixture.score_nodes()) == ("b1", [25, 75])


@pytest.mark.parametrize(("cpu_millicores", "expected_scores"), [(500, [68, 18]), (2000, [75, 37])])
def test_most_allocated_scores_requested_fraction(cpu_millicores, expected_scores):
    scheduler_name = "gke.io/optimize-utilization-scheduler"
    pod = build_pod(cpu_millicores=cpu_millicores, memory_bytes=4 * GIB, scheduler_name=scheduler_name)
    assert PluginFixture(NodeResourcesFit, pod, OBJECTS).score_nodes() == expected_scores
