"""The predicted placement of the replacement of a pod that is evicted for a resize."""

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
    build_web_deployment,
    update_pods,
)
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.placement_predictor import PlacementPredictor


def predict_resized_placement(*objects, cpu_millicores):
    """Predict the placement of the replacement of web-0, to which admission gives `cpu_millicores`."""
    view = ClusterView.from_objects(objects)
    predictor = PlacementPredictor(view, build_cpu_mutator(cpu_millicores))
    return predictor.predict_placement(view.get_namespace("shop").pods["web-0"], can_steer=True)


def test_oversized_replacement_is_refused_with_fit_error():
    refusal = predict_resized_placement(*build_nodes(), *build_web_deployment("a1 b1 c1"), cpu_millicores=5000)
    assert refusal.code == "no-room"
    assert refusal.reason.endswith("6 nodes without enough free cpu")


def test_replacement_is_steered_only_to_preserve_declared_spread():
    nodes, pod_nodes = build_nodes_with_loaded_zone_c(), "c1 c2 a1 a2 b1 b2"
    placement = predict_resized_placement(
        *nodes, *build_web_deployment(pod_nodes, SOFT_SPREAD_SPEC), cpu_millicores=200
    )
    assert (placement.is_steered, placement.target_domains) == (True, {ZONE: ("c",)})
    placement = predict_resized_placement(
        *nodes, *build_web_deployment(pod_nodes, build_pod_spec()), cpu_millicores=200
    )
    assert not placement.is_steered


def test_replacement_reuses_victim_capacity_only_without_contention():
    def predict_on_full_node(template, *other_pods):
        objects = [build_node("a1"), build_filler_pod("a1", 3000), *build_web_deployment("a1", template), *other_pods]
        return predict_resized_placement(*objects, cpu_millicores=900)

    pending_pod = build_replica(
        "other-0", "", app="other", template=build_pod_spec(500), owner=None, unschedulable_message="0/1"
    )
    assert predict_on_full_node(build_pod_spec(800)).node_names == ("a1",)
    assert predict_on_full_node(build_pod_spec(800, priority=9)).code == "no-room"
    assert predict_on_full_node(build_pod_spec(800), pending_pod).code == "no-room"


def test_high_priority_replacement_waits_if_preemption_cannot_help():
    deployment = build_web_deployment("a1 b1", build_pod_spec(pod_affinity_terms=(HOST_ANTI_AFFINITY,), priority=9))
    assert predict_resized_placement(*build_nodes("a1 b1"), *deployment, cpu_millicores=200).node_names == ("a1",)


def test_oversized_pending_pod_is_schedulable_after_downsize():
    template = build_pod_spec(9000, topology_spread_constraints=HARD_SPREAD_SPEC.topology_spread_constraints)
    deployment = update_pods(build_web_deployment("a1 a1", template), node="", unschedulable_message="0/6")
    assert len(predict_resized_placement(*build_nodes(), *deployment, cpu_millicores=500).node_names) == 6
