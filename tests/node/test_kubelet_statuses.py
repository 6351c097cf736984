"""The real kubelet still reports the statuses in tests/data/pod-statuses, which the fast tests rely on."""

import pytest

from tests.node.guest import NODE_NAME
from tests.support.kubelet_scenarios import SCENARIOS, complete_scenario, create_scenario_pod


@pytest.fixture(scope="module", autouse=True)
def scenario_pods(cluster):
    for name in SCENARIOS:
        create_scenario_pod(cluster.api, name, "default", NODE_NAME)


@pytest.mark.parametrize("name", SCENARIOS)
def test_real_kubelet_reports_the_recorded_status(cluster, name):
    complete_scenario(cluster.api, name, "default", timeout_s=600, interval_s=0.5)
    if not SCENARIOS[name].resize:  # A failing pod slows the guest down.
        cluster.api.delete("Pod", name, "default")
