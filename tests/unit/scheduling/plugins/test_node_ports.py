"""The NodePorts plugin."""

import pytest

from tests.support.api_builders import build_nodes
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.api.objects import (
    Container,
    HostPort,
)
from trimtab.scheduling.plugins.node_ports import NodePorts


def build_pod_with_port(port, node_name=""):
    return build_pod(node_name, containers=(Container("app", host_ports=(port,)),))


@pytest.mark.parametrize(
    ("existing_port", "requested_port", "expected_nodes"),
    [
        (HostPort(80), HostPort(80), "b1"),
        (HostPort(80), HostPort(81), "a1 b1"),
        (HostPort(80), HostPort(80, "UDP"), "a1 b1"),
        (HostPort(80), HostPort(80, host_ip="192.0.2.1"), "b1"),
        (HostPort(80, host_ip="192.0.2.2"), HostPort(80, host_ip="192.0.2.1"), "a1 b1"),
    ],
)
def test_filter_rejects_port_conflict(existing_port, requested_port, expected_nodes):
    objects = [*build_nodes("a1 b1"), build_pod_with_port(existing_port, "a1")]
    assert PluginFixture(NodePorts, build_pod_with_port(requested_port), objects).filter_nodes() == expected_nodes


def test_filter_tracks_removed_and_nominated_pods():
    existing_pod = build_pod_with_port(HostPort(80), "a1")
    fixture = PluginFixture(NodePorts, build_pod_with_port(HostPort(80)), [*build_nodes("a1 b1 c1"), existing_pod])
    assert fixture.plugin.update_pod_count(existing_pod, fixture.node_table.index_by_name["a1"], -1)
    fixture.plugin.add_nominated_pod(existing_pod, fixture.get_node_indexes("b1"))
    assert fixture.filter_nodes() == "a1 c1"
