"""The annotations `trimtab.io/paused` and `trimtab.io/exempt`, at each scope."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, build_deployment, build_pod_spec, build_spread_constraint
from tests.support.disruption_scenarios import build_spread_deployment
from tests.support.fake_cluster import FakeCluster
from trimtab.api.annotations import EXEMPT, PAUSED
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import SelectorRequirement
from trimtab.api.records import Proposal

SCOPES = ("trimtab", "shop", "web")


def set_pause(cluster, scope, *, is_paused=True):
    target = cluster.view.get_workload(WEB) if scope == "web" else Namespace(name=scope)
    cluster.put_object(replace(target, annotations={PAUSED: "true"} if is_paused else {}))


def build_cluster(purpose, **settings):
    objects = build_spread_deployment()
    cluster = FakeCluster(*objects, rebalance=purpose == "move", deletion_cost=True, **settings)
    if purpose == "deletion-cost":
        cluster.publish_record(
            Proposal(WEB, "web-0", "shop-web-0", purpose, "rank", cluster.now_s + 300, deletion_cost=-1)
        )
    elif purpose != "move":
        cluster.send_recommendation("200m/256Mi", mode=purpose)
    return cluster


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("purpose", ["move", "Recreate", "InPlace", "deletion-cost"])
def test_pause_blocks_every_action_until_removed(scope, purpose):
    cluster = build_cluster(purpose)
    set_pause(cluster, scope)
    assert (cluster.run(100).calls, cluster.list_refusal_codes()) == ([], {"paused"})
    set_pause(cluster, scope, is_paused=False)
    assert cluster.run(1).calls


def test_ignore_pause_overrides_pause_of_own_namespace():
    cluster = build_cluster("InPlace", ignore_pause=True)
    set_pause(cluster, "trimtab")
    assert len(cluster.run(30).calls) == 6


def test_paused_workload_does_not_block_workload_with_shared_constraint():
    template = build_pod_spec(
        topology_spread_constraints=(
            replace(build_spread_constraint(), selector=(SelectorRequirement("app", "Exists"),)),
        )
    )
    paused_objects = build_deployment("a1 a1 a2 a2", template=template, annotations={PAUSED: "true"})
    paused_objects = [replace(item, created_s=5.0) for item in paused_objects]  # The planner prefers the youngest pods.
    cluster = FakeCluster(*paused_objects, *build_deployment("a1 b1", app="api", template=template), rebalance=True)
    cluster.select_node = lambda victim: "c1"
    assert cluster.run(60).get_evicted_pod_names() == ["api-0"]


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("purpose", ["move", "Recreate"])
def test_pause_supersedes_eviction_in_flight(scope, purpose):
    cluster = build_cluster(purpose)
    cluster.is_admission_reachable, cluster.select_node = False, lambda victim: victim.node
    cluster.on_call = lambda action, pod: set_pause(cluster, scope)
    assert len(cluster.run(30).get_evicted_pod_names()) == 1
    assert cluster.get_actions("missed") == []
    assert cluster.list_action_codes("verified") == ["superseded"]


@pytest.mark.parametrize("annotation", [EXEMPT, PAUSED])
def test_annotation_on_replica_set_is_ignored(annotation):
    owner, replica_set, *pods = build_spread_deployment()
    cluster = FakeCluster(owner, replace(replica_set, annotations={annotation: "true"}), *pods, rebalance=True)
    assert len(cluster.run(60).get_evicted_pod_names()) == 2
