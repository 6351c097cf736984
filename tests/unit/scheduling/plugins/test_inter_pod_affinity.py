"""The InterPodAffinity plugin."""

import pytest

from tests.support.api_builders import HOSTNAME, ZONE, build_nodes
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.api.objects import (
    PodAffinityTerm,
)
from trimtab.cluster.selectors import build_selector
from trimtab.scheduling.plugins.inter_pod_affinity import InterPodAffinity

NODES = build_nodes("a1 a2 b1")


def build_terms(app, topology_key=ZONE, **fields):
    return (PodAffinityTerm(topology_key, build_selector(labels={"app": app}), **fields),)


@pytest.mark.parametrize(
    ("incoming_terms", "existing_terms", "expected_nodes", "expected_scores"),
    [
        pytest.param(build_terms("db"), (), "a1 a2", None, id="affinity"),
        pytest.param(build_terms("db", HOSTNAME), (), "a1", None, id="hostname-affinity"),
        pytest.param(build_terms("db", namespaces=("other",)), (), "", None, id="other-namespace"),
        pytest.param(build_terms("web"), (), "a1 a2 b1", None, id="first-pod-of-group"),
        pytest.param(build_terms("db", is_anti_affinity=True), (), "b1", None, id="anti-affinity"),
        pytest.param((), build_terms("web", is_anti_affinity=True), "b1", None, id="existing-anti-affinity"),
        pytest.param((), build_terms("web", HOSTNAME), "a1 a2 b1", [100, 0, 0], id="existing-affinity"),
        pytest.param(build_terms("db", weight=5), (), "a1 a2 b1", [100, 100, 0], id="preferred"),
        pytest.param(
            build_terms("db", weight=5, is_anti_affinity=True), (), "a1 a2 b1", [0, 0, 100], id="preferred-anti"
        ),
    ],
)
def test_required_terms_filter_and_weights_score(incoming_terms, existing_terms, expected_nodes, expected_scores):
    objects = [*NODES, build_pod("a1", app="db", pod_affinity_terms=existing_terms)]
    fixture = PluginFixture(InterPodAffinity, build_pod(pod_affinity_terms=incoming_terms), objects)
    assert (fixture.filter_nodes(), fixture.score_nodes()) == (expected_nodes, expected_scores)


@pytest.mark.parametrize(
    ("is_anti_affinity", "expected_if_nominated", "expected_if_bound"), [(False, "", "b1"), (True, "a1 a2", "a1 a2")]
)
def test_nominated_pod_counts_only_for_anti_affinity(is_anti_affinity, expected_if_nominated, expected_if_bound):
    pod = build_pod(pod_affinity_terms=build_terms("db", is_anti_affinity=is_anti_affinity))
    fixture = PluginFixture(InterPodAffinity, pod, NODES)
    fixture.plugin.add_nominated_pod(build_pod(app="db"), fixture.get_node_indexes("b1"))
    assert fixture.filter_nodes() == expected_if_nominated
    assert fixture.plugin.update_pod_count(build_pod(app="db"), fixture.node_table.index_by_name["b1"], 1)
    assert fixture.filter_nodes() == expected_if_bound
