"""A move is planned only if its replacement is predicted to be scheduled in the target domain."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import (
    ZONE,
    build_node,
    build_nodes,
    build_pod_spec,
    build_replica,
)
from tests.support.spread_planning import (
    HARD_SPREAD_SPEC,
    HOST_ANTI_AFFINITY,
    SOFT_SPREAD_SPEC,
    build_cpu_mutator,
    build_filler_pod,
    build_nodes_with_loaded_zone_c,
    build_nodes_with_zone_c_capacity,
    build_web_deployment,
    compute_report,
    list_move_zones,
    list_refusal_codes,
    update_pods,
)
from trimtab.api.annotations import STEERED
from trimtab.api.cluster_scoped import CsiNode, PersistentVolume
from trimtab.api.objects import (
    Container,
    HostPort,
    NodeAffinityTerm,
    PersistentVolumeClaim,
    Pod,
    Resources,
    TopologySpreadConstraint,
)
from trimtab.api.records import CLUSTER_SCOPE, Heartbeat
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.placement_predictor import InFlightReplacement
from trimtab.units import GIB


def build_cluster_with_volumes(build_volume):
    """Return the default nodes and Deployment, with a claim for each pod that is bound to `build_volume(pod)`."""
    objects = build_nodes()
    for kube_object in build_web_deployment():
        if isinstance(kube_object, Pod):
            name = kube_object.name
            claim = PersistentVolumeClaim(name=name, namespace="shop", volume_name=name)
            objects += [claim, build_volume(kube_object), replace(kube_object, pvc_names=(name,))]
        else:
            objects.append(kube_object)
    return objects


def build_csi_cluster(zone_c_attachment_limit):
    csi_nodes = [
        CsiNode(name=node.name, attachment_limits={"disk": zone_c_attachment_limit if node.name[0] == "c" else 9})
        for node in build_nodes()
    ]
    return [*build_cluster_with_volumes(lambda pod: PersistentVolume(name=pod.name, csi_driver="disk")), *csi_nodes]


def test_terminating_pod_keeps_its_capacity():
    terminating_pod = build_filler_pod("c1", 4000, terminating=True)
    report = compute_report(*build_nodes("a1 a2 b1 b2 c1"), *build_web_deployment(), terminating_pod)
    assert list_refusal_codes(report) == ["no-room"]


@pytest.mark.parametrize(("cpu_millicores", "expected_move_count"), [(100, 1), (200, 0), (9000, 2)])
def test_pending_pod_reserves_capacity_unless_unschedulable(cpu_millicores, expected_move_count):
    template = build_pod_spec(cpu_millicores, node_selector=build_selector(labels={ZONE: "c"}))
    pending_pod = build_replica("new", "", app="new", template=template, owner=None)
    report = compute_report(*build_nodes_with_zone_c_capacity(2), *build_web_deployment(), pending_pod)
    assert len(report.moves) == expected_move_count


def test_in_flight_replacement_reserves_capacity():
    replacement = InFlightReplacement("victim", build_replica("other-0", "", app="other"), ("c1", "c2"))
    objects = [*build_nodes_with_zone_c_capacity(2), *build_web_deployment()]
    assert len(compute_report(*objects, in_flight_replacements=[replacement]).moves) == 1


def test_in_flight_replacement_in_same_spread_defers_moves():
    replacement = InFlightReplacement("victim", build_replica("web-9", "", uid=""), ("a1",))
    objects = [*build_nodes_with_zone_c_capacity(2), *build_web_deployment()]
    assert list_refusal_codes(compute_report(*objects, in_flight_replacements=[replacement])) == ["waiting"]


def test_reserved_node_remains_possible_placement():
    objects = [
        *build_nodes("a1 b1 c1"),
        build_filler_pod("c1", 3000, 14 * GIB),
        *build_web_deployment("a1 a1 a1 a1 b1 b1 b1 c1 c1", SOFT_SPREAD_SPEC),
    ]
    large_pod = build_replica("other-0", "", app="other", template=build_pod_spec(3700))
    replacements = [InFlightReplacement("victim", large_pod, ("a1", "b1"))]
    assert compute_report(*objects, in_flight_replacements=replacements, can_steer=False).moves == ()
    moves = compute_report(*objects, in_flight_replacements=replacements).moves
    assert [move.placement.is_steered for move in moves] == [True]


def test_replacement_is_simulated_with_mutated_requests():
    objects = [*build_nodes_with_zone_c_capacity(2), *build_web_deployment()]
    assert len(compute_report(*objects, mutate_pod=build_cpu_mutator(200)).moves) == 1


def test_replacement_includes_injected_sidecar():
    containers = (*HARD_SPREAD_SPEC.containers, Container("proxy", Resources(100)))
    deployment = update_pods(build_web_deployment("a1 " * 6), spec=replace(HARD_SPREAD_SPEC, containers=containers))
    assert len(compute_report(*build_nodes_with_zone_c_capacity(2), *deployment).moves) == 3


@pytest.mark.parametrize(
    "spec_fields",
    [{"pod_affinity_terms": (HOST_ANTI_AFFINITY,)}, {"containers": (Container("app", host_ports=(HostPort(80),)),)}],
    ids=["anti-affinity", "host-port"],
)
def test_mutually_exclusive_pods_move_only_to_empty_nodes(spec_fields):
    deployment = build_web_deployment("a1 a2 a3 b1 b2 b3", replace(HARD_SPREAD_SPEC, **spec_fields))
    assert list_move_zones(compute_report(*build_nodes("a1 a2 a3 b1 b2 b3 c1"), *deployment)) == ["ac"]


def test_anti_affinity_of_existing_pod_prevents_move():
    template = build_pod_spec(pod_affinity_terms=(replace(HOST_ANTI_AFFINITY, topology_key=ZONE),))
    existing_pod = build_replica("other-0", "c1", app="other", template=template)
    report = compute_report(*build_nodes(), *build_web_deployment(), existing_pod)
    assert list_refusal_codes(report) == ["anti-affinity"]


def test_only_pods_with_multi_zone_volumes_move():
    multi_zone_pod_names = ["web-2", "web-4"]

    def build_volume(pod):
        zones = f"{pod.node[0]}__c" if pod.name in multi_zone_pod_names else pod.node[0]
        return PersistentVolume(name=pod.name, labels={ZONE: zones})

    moves = compute_report(*build_cluster_with_volumes(build_volume)).moves
    assert [move.pod.name for move in moves] == multi_zone_pod_names


@pytest.mark.parametrize(("attachment_limit", "expected_move_count"), [(0, 0), (2, 2)])
def test_attachment_limit_prevents_move(attachment_limit, expected_move_count):
    assert len(compute_report(*build_csi_cluster(attachment_limit)).moves) == expected_move_count


def test_incoming_pod_reserves_last_attachment():
    view = ClusterView.from_objects(build_csi_cluster(1))
    attachments, pods = SchedulerCache(view).attachments, view.get_namespace("shop").pods
    node_index = attachments.node_table.index_by_name["c1"]
    assert attachments.find_nodes(pods["web-0"], [])[node_index]
    assert not attachments.find_nodes(pods["web-0"], [(pods["web-1"], [node_index])])[node_index]


def test_csi_volumes_block_eviction_while_csinodes_are_forbidden():
    view = ClusterView.from_objects(build_csi_cluster(9))
    view.get_freshness(CLUSTER_SCOPE).record_heartbeat(Heartbeat(CLUSTER_SCOPE, {}, {}, ("CSINode",)), 0)
    refusal = SchedulerCache(view).attachments.find_nodes(view.get_namespace("shop").pods["web-0"], [])
    assert "csinodes" in refusal.reason


def test_shared_read_write_once_volume_prevents_move():
    claim = PersistentVolumeClaim(name="data", namespace="shop", volume_name="volume", is_read_write_once=True)
    deployment = update_pods(build_web_deployment("a1 a1"), pvc_names=("data",))
    report = compute_report(*build_nodes(), claim, PersistentVolume(name="volume"), *deployment)
    assert list_refusal_codes(report) == ["volume"]


@pytest.mark.parametrize(
    "spec_fields", [{"scheduler_name": "volcano"}, {"has_resource_claims": True}, {"has_ephemeral_volumes": True}]
)
def test_unmodeled_scheduling_feature_prevents_move(spec_fields):
    report = compute_report(*build_nodes(), *build_web_deployment(template=replace(HARD_SPREAD_SPEC, **spec_fields)))
    assert (report.moves, set(list_refusal_codes(report))) == ((), {"unknown-placement"})


def test_selector_label_set_after_creation_prevents_move():
    constraint = TopologySpreadConstraint(ZONE, selector=build_selector(labels={"role": "follower"}))
    deployment = build_web_deployment("a1 a2 b1", build_pod_spec(topology_spread_constraints=(constraint,)))
    deployment = update_pods(deployment, "web-0 web-1", labels={"app": "web", "role": "follower"})
    assert set(list_refusal_codes(compute_report(*build_nodes(), *deployment))) == {"unknown-placement"}


def test_move_that_needs_steering_is_refused_without_it():
    objects = [*build_nodes_with_loaded_zone_c(), *build_web_deployment("a1 a2 a1 b1 b2 c1", SOFT_SPREAD_SPEC)]
    (move,) = compute_report(*objects).moves
    assert (move.placement.is_steered, move.placement.target_domains) == (True, {ZONE: ("c",)})
    report = compute_report(*objects, can_steer=False)
    assert (report.moves, list_refusal_codes(report)) == ((), ["needs-steering"])


def test_earlier_steering_preference_is_ignored():
    preference = NodeAffinityTerm(build_selector(labels={ZONE: "a"}), weight=100)
    deployment = update_pods(
        build_web_deployment("a1 a2 a1", SOFT_SPREAD_SPEC),
        spec=replace(SOFT_SPREAD_SPEC, preferred_node_affinity=(preference,)),
        annotations={STEERED: "true"},
    )
    assert sorted(list_move_zones(compute_report(*build_nodes(), *deployment, can_steer=False))) == ["ab", "ac"]


def test_node_sampling_prevents_soft_move_to_small_zone():
    def compute_large_cluster_report(zone_c_size, template):
        zone_sizes = {"a": 200, "b": 200, "c": zone_c_size}
        nodes = [build_node(f"{zone}{index}") for zone, size in zone_sizes.items() for index in range(size)]
        return compute_report(*nodes, *build_web_deployment(template=template))

    assert list_move_zones(compute_large_cluster_report(200, SOFT_SPREAD_SPEC)) == ["ac", "bc"]
    assert list_move_zones(compute_large_cluster_report(2, HARD_SPREAD_SPEC)) == ["ac", "bc"]
    report = compute_large_cluster_report(2, SOFT_SPREAD_SPEC)
    assert (report.moves, list_refusal_codes(report)) == ((), ["sampling"])
