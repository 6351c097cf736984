"""Extended resources that a device plugin or DRA serves."""

import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import build_node
from tests.support.spread_planning import HARD_SPREAD_SPEC, build_web_deployment, compute_report, list_refusal_codes
from trimtab.analysis.outage_simulation import simulate_outage
from trimtab.cluster.view import ClusterView
from trimtab.kube.conversion import convert_dict

GPU = "example.com/gpu"


def build_gpu_cluster(resource, amounts):
    """Return nodes with `amounts` of `resource` (`None` omits it), and two pods on a1 that request it."""
    nodes = [build_node(name) for name in ("a1", "b1")]
    for node, amount in zip(nodes, amounts, strict=True):
        node.allocatable.update({} if amount is None else {resource: amount})
    container = replace(HARD_SPREAD_SPEC.containers[0], other_requests=((resource, 1),))
    return [*nodes, *build_web_deployment("a1 a1", replace(HARD_SPREAD_SPEC, containers=(container,)))]


@pytest.mark.parametrize(
    ("resource", "amounts", "expected_codes"),
    [
        pytest.param(GPU, (None, None), {"unknown-placement"}, id="dra"),
        pytest.param("deviceclass.resource.kubernetes.io/gpu", (None, None), {"unknown-placement"}, id="implicit-name"),
        pytest.param(GPU, (0, 0), {"unknown-placement"}, id="migrated-to-dra"),
        pytest.param(GPU, (None, 2), {"unknown-placement"}, id="dra-and-device-plugin"),
        pytest.param(GPU, (2, None), {"no-room"}, id="device-plugin-on-one-node"),
        pytest.param(GPU, (0, 2), set(), id="failed-device-plugin"),
        pytest.param("hugepages-2Mi", (None, None), {"no-room"}, id="native-resource"),
    ],
)
def test_only_device_plugin_resource_is_reported_as_missing_capacity(resource, amounts, expected_codes):
    assert set(list_refusal_codes(compute_report(*build_gpu_cluster(resource, amounts)))) == expected_codes


def test_outage_reports_dra_resource_as_unpredictable():
    view = ClusterView.from_objects(build_gpu_cluster(GPU, (None, None)))
    (impact,) = simulate_outage(view, objects.ZONE, "a").impacts
    assert [refusal.code for refusal in impact.unschedulable_pods] == ["unknown-placement"] * 2
    assert f"requests {GPU}, which may be served by DRA" in impact.unschedulable_pods[0].reason


def test_claim_generated_for_extended_resource_counts_as_resource_claim():
    pod = objects.build_pod("web")
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "web-extended-resources-x7k2p"}}
    assert [convert_dict(item).spec.has_resource_claims for item in (pod, pod | {"status": status})] == [False, True]
