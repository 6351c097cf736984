"""The NodeAffinity plugin."""

import pytest

from tests.support.api_builders import ZONE, build_node
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.api.objects import (
    NodeAffinityTerm,
    SelectorRequirement,
)
from trimtab.cluster.selectors import build_selector
from trimtab.scheduling.plugins.node_affinity import NodeAffinity

NODES = [build_node(name, labels={"generation": name[1]}) for name in ("a1", "b2", "c3")]


def build_term(key, operator, *values, weight=0):
    return NodeAffinityTerm((SelectorRequirement(key, operator, values),), weight=weight)


@pytest.mark.parametrize(
    ("node_selector", "terms", "expected_nodes"),
    [
        pytest.param({}, None, "a1 b2 c3", id="no-requirement"),
        pytest.param({ZONE: "b"}, None, "b2", id="node-selector"),
        pytest.param({}, (build_term(ZONE, "In", "a"), build_term(ZONE, "In", "c")), "a1 c3", id="any-term"),
        pytest.param({ZONE: "a"}, (build_term(ZONE, "NotIn", "a"),), "", id="selector-and-term"),
        pytest.param({}, (build_term("generation", "Gt", "1"),), "b2 c3", id="greater-than"),
        pytest.param({}, (NodeAffinityTerm(),), "", id="empty-term"),
    ],
)
def test_filter_matches_selector_and_required_terms(node_selector, terms, expected_nodes):
    pod = build_pod(node_selector=build_selector(labels=node_selector), required_node_affinity=terms)
    assert PluginFixture(NodeAffinity, pod, NODES).filter_nodes() == expected_nodes


@pytest.mark.parametrize(
    ("weight_by_zone", "steered_node_names", "expected_scores"),
    [
        ({}, "", None),
        ({"a": 10, "b": 40}, "", [25, 100, 0]),
        ({}, "c3", [0, 0, 100]),
        ({"a": 50}, "c3", [50, 0, 100]),
    ],
)
def test_score_normalizes_preferred_and_steering_weights(weight_by_zone, steered_node_names, expected_scores):
    terms = tuple(build_term(ZONE, "In", zone, weight=weight) for zone, weight in weight_by_zone.items())
    fixture = PluginFixture(NodeAffinity, build_pod(preferred_node_affinity=terms), NODES)
    assert fixture.score_nodes(steered_node_names) == expected_scores
