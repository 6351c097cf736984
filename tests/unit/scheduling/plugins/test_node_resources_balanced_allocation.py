"""The NodeResourcesBalancedAllocation plugin."""

import pytest

from tests.support.api_builders import build_nodes
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.scheduling.plugins.node_resources_balanced_allocation import NodeResourcesBalancedAllocation
from trimtab.units import GIB

OBJECTS = [*build_nodes("a1 b1"), build_pod("a1", cpu_millicores=2000, memory_bytes=0)]


@pytest.mark.parametrize(
    ("cpu_millicores", "memory_bytes", "expected_scores"),
    [
        (1000, 4 * GIB, [[75, 100], [75, 75]]),
        (0, 8 * GIB, [[100, 75], [87, 62]]),
        (4000, 0, [[50, 50], [62, 50]]),
        (None, None, None),
    ],
)
def test_score_prefers_equal_fractions(cpu_millicores, memory_bytes, expected_scores):
    """The first row is the score before Kubernetes 1.36, and the second that from 1.36."""
    pod = build_pod(cpu_millicores=cpu_millicores, memory_bytes=memory_bytes)
    assert PluginFixture(NodeResourcesBalancedAllocation, pod, OBJECTS).score_nodes() == expected_scores
