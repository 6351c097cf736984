"""The annotations and taints of Karpenter and Cluster Autoscaler."""

import json

import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import build_deployment, build_node, build_nodes
from tests.support.disruption_scenarios import (
    LIMITED_TEMPLATE,
    SPREAD_TEMPLATE,
    build_spread_deployment,
    start_oom_loop,
)
from tests.support.fake_cluster import FakeCluster
from tests.support.sizing_fixture import build_container
from trimtab.analysis.cluster_plan import plan_cluster
from trimtab.api.objects import PodSpec, Taint
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY
from trimtab.kube.conversion import convert_dict

DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
POLICY = json.dumps(objects.build_descheduler_policy())
UNLIMITED_RESTARTING_TEMPLATE = PodSpec((build_container("100m/128Mi", restart_on_resize=("memory",)),))
DRAINING_TAINT = Taint("ToBeDeletedByClusterAutoscaler", "1", "NoSchedule")
DELETION_CANDIDATE_TAINT = Taint("DeletionCandidateOfClusterAutoscaler", "1", "PreferNoSchedule")


def build_workload(annotations, template=SPREAD_TEMPLATE):
    """Return a skewed Deployment whose pods have `annotations`, and started 600 s before the test's clock."""
    retained_annotations = convert_dict(objects.build_pod("web", annotations=annotations)).annotations
    workload = build_deployment("a1 a1 a1 b1", template=template)
    return [replace(item, annotations=retained_annotations) if item.kind == "Pod" else item for item in workload]


@pytest.mark.parametrize(
    "annotations",
    [{DO_NOT_DISRUPT: "true"}, {DO_NOT_DISRUPT: "1h"}, {SAFE_TO_EVICT: "false"}, {SAFE_TO_EVICT: "on-completion"}],
    ids=str,
)
def test_annotated_pod_allows_only_resize_without_restart(annotations):
    blocked_clusters = [
        FakeCluster(*build_workload(annotations), rebalance=True),
        FakeCluster(*build_workload(annotations | {"descheduler.alpha.kubernetes.io/evict": ""}), policy=POLICY),
        FakeCluster(*build_workload(annotations), rebalance=True).send_recommendation("200m/256Mi"),
        FakeCluster(*build_workload(annotations, UNLIMITED_RESTARTING_TEMPLATE), rebalance=True).send_recommendation(
            "100m/256Mi", mode="InPlace"
        ),
    ]
    for cluster in blocked_clusters:
        assert cluster.run(15).calls == []
        assert "do-not-disrupt" in cluster.list_refusal_codes()
    view = ClusterView.from_objects([*build_nodes(), *build_workload(annotations)])
    assert plan_cluster(view, REBALANCE_POLICY, 600.0).moves == []
    cluster = FakeCluster(*build_workload(annotations), rebalance=True).send_recommendation(
        "200m/256Mi", mode="InPlaceOrRecreate"
    )
    assert cluster.run(15).list_call_verbs() == ["resize"] * 4


@pytest.mark.parametrize("annotations", [{DO_NOT_DISRUPT: "false"}, {DO_NOT_DISRUPT: "9m"}, {SAFE_TO_EVICT: "true"}])
def test_permissive_or_expired_annotation_blocks_nothing(annotations):
    assert FakeCluster(*build_workload(annotations), rebalance=True).run(5).get_evicted_pod_names()


@pytest.mark.parametrize(
    ("node_fields", "code"),
    [
        ({"annotations": {DO_NOT_DISRUPT: "true"}}, "do-not-disrupt"),
        ({"taints": (DRAINING_TAINT,)}, "node-draining"),
        ({"taints": (DELETION_CANDIDATE_TAINT,)}, "node-draining"),
        ({"taints": (Taint("karpenter.sh/disrupted", "", "NoSchedule"),)}, "node-draining"),
        ({"taints": (Taint("aws-node-termination-handler/spot-itn", "", "NoSchedule"),)}, "node-draining"),
    ],
)
def test_only_pods_on_other_nodes_are_evicted(node_fields, code):
    cluster = (
        FakeCluster(*build_workload({}), build_node("a1", **node_fields), rebalance=True)
        .send_recommendation("200m/256Mi")
        .run(60)
    )
    assert cluster.get_evicted_pod_names() == ["web-3"]
    assert code in cluster.list_refusal_codes()


def test_drain_blocks_move_of_sibling():
    cluster = FakeCluster(
        *build_spread_deployment("a1 a2 b1"), build_node("a1", taints=(DRAINING_TAINT,)), rebalance=True
    )
    assert (cluster.run(30).calls, cluster.list_refusal_codes()) == ([], {"node-draining"})


def test_oom_fix_of_unready_pod_ignores_pending_node_removal():
    cluster = FakeCluster(
        *build_deployment("a1 a1", template=LIMITED_TEMPLATE), build_node("a1", taints=(DELETION_CANDIDATE_TAINT,))
    )
    assert len(start_oom_loop(cluster, "Recreate").run(30).get_evicted_pod_names()) == 2
