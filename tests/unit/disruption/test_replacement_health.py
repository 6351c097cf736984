"""Faults that affect only new pods: each costs one eviction, or none if the view already shows it."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import ZONE, build_deployment, build_pod_spec, build_spread_constraint
from tests.support.disruption_scenarios import (
    LIMITED_TEMPLATE,
    SKEWED_NODES,
    build_spread_deployment,
    run_with_reverted_moves,
)
from tests.support.fake_cluster import FakeCluster
from tests.support.sizing_fixture import build_oom_statuses
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.cluster_scoped import PriorityClass
from trimtab.api.objects import Container, ContainerStatus, Resources
from trimtab.api.policy import ResourceQuota
from trimtab.cluster.selectors import build_selector
from trimtab.units import DAY_S

LARGE_WORKLOAD_NODES = "a1 b1 c1 " * 7  # `maxUnavailable` is 2 for these 21 pods.


class MutatingWebhookCluster(FakeCluster):
    """Runs `mutate_pod` after Trimtab's webhook. It returns the mutated pod, or `None` to reject the pod."""

    def __init__(self, mutate_pod, *objects, **settings):
        self.mutate_pod, self.seen_uids = mutate_pod, {item.uid for item in objects}
        super().__init__(*objects, **settings)

    def put_object(self, item):
        if item.kind == "Pod" and item.uid not in self.seen_uids:
            self.seen_uids.add(item.uid)
            item = self.mutate_pod(item)
        if item:
            super().put_object(item)

    def run_days(self, day_count):
        for _ in range(day_count):
            self.run(70).now_s += DAY_S
        return self.run(20)


def replace_spec(pod, **fields):
    return replace(pod, spec=replace(pod.spec, **fields))


@pytest.mark.parametrize(
    ("mutate_pod", "expected_code"),
    [
        (lambda pod: None, "not-replaced"),
        (lambda pod: replace(pod, node=""), "pending"),
        (
            lambda pod: replace(pod, container_statuses=(ContainerStatus("app", waiting_reason="ImagePullBackOff"),)),
            "not-ready",
        ),
        (lambda pod: pod, "not-ready"),
    ],
)
def test_failing_new_pods_cost_one_eviction(mutate_pod, expected_code):
    cluster = MutatingWebhookCluster(mutate_pod, *build_deployment(LARGE_WORKLOAD_NODES)).send_recommendation(
        "200m/256Mi"
    )
    cluster.ready_after_s = 100 * DAY_S
    assert len(cluster.run_days(2).get_evicted_pod_names()) == 1
    assert cluster.list_action_codes("missed") == [expected_code]
    assert "new-pods-fail" in cluster.list_refusal_codes()


def test_failing_newest_pod_blocks_evictions():
    cluster = FakeCluster(*build_deployment(LARGE_WORKLOAD_NODES)).send_recommendation("200m/256Mi")
    newest_pod = replace(cluster.list_pods()[0], created_s=100.0)
    statuses = (ContainerStatus("app", waiting_reason="CreateContainerConfigError"),)
    cluster.put_object(replace(newest_pod, phase="Pending", ready=False, container_statuses=statuses))
    assert cluster.run(20).get_evicted_pod_names() == []
    cluster.put_object(newest_pod)
    assert cluster.run(10).get_evicted_pod_names()


@pytest.mark.parametrize("is_quota_exhausted", [False, True])
def test_missing_replica_blocks_evictions_unless_quota_is_exhausted(is_quota_exhausted):
    quota = ResourceQuota(
        name="quota", namespace="shop", hard={"requests.cpu": 21_000 if is_quota_exhausted else 99_000}
    )
    cluster = FakeCluster(
        *build_deployment("a1 a2 b1 b2 c1 c2 " * 3 + "a1 b1 c1", template=build_pod_spec(1000), replicas=22), quota
    )
    assert bool(cluster.send_recommendation("200m/128Mi").run(10).get_evicted_pod_names()) == is_quota_exhausted


@pytest.mark.parametrize("is_ordered", [False, True])
def test_missing_replica_blocks_oom_fix_unless_owner_is_ordered(is_ordered):
    deployment, owner, pod = build_deployment("a1", template=LIMITED_TEMPLATE, replicas=3)
    cluster = FakeCluster(
        deployment,
        replace(owner, is_ordered_ready=is_ordered),
        replace(pod, ready=False, container_statuses=build_oom_statuses(600.0)),
    )
    cluster.send_recommendation("100m/300Mi", lower="50m/100Mi", oom_killed_s=600.0)
    assert bool(cluster.run(10).get_evicted_pod_names()) == is_ordered


def test_size_override_blocks_evictions_until_pod_is_deleted():
    cluster = MutatingWebhookCluster(
        lambda pod: replace(pod, spec=build_pod_spec()), *build_deployment("a1 b1 c1")
    ).send_recommendation("200m/256Mi")
    assert len(cluster.run_days(3).get_evicted_pod_names()) == 1
    assert cluster.list_action_codes("missed") == ["overridden"]
    cluster.mutate_pod = lambda pod: pod
    cluster.put_object(replace(cluster.list_pods()[-1], terminating=True))
    assert len(cluster.run(60).get_evicted_pod_names()) == 3


def test_injected_sidecar_is_not_wrong_size():
    def inject_sidecar(pod):
        return replace_spec(pod, containers=(pod.spec.containers[0], Container("proxy", Resources(1, 1))))

    cluster = MutatingWebhookCluster(inject_sidecar, *build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    (recommendation,) = [record.body for record in cluster.records]
    cluster.publish_record(
        replace(
            recommendation,
            containers=(*recommendation.containers, replace(recommendation.containers[0], container="proxy")),
        )
    )
    assert cluster.run(10).get_evicted_pod_names()
    assert cluster.get_actions("placed")[0].pod == cluster.get_evicted_pod_names()[0]


def test_injected_node_selector_costs_one_eviction():
    def add_zone_selector(pod):
        return replace(replace_spec(pod, node_selector=build_selector(labels={ZONE: "a"})), node="a2")

    cluster = MutatingWebhookCluster(
        add_zone_selector,
        *build_deployment(
            SKEWED_NODES, template=build_pod_spec(topology_spread_constraints=(build_spread_constraint(is_hard=False),))
        ),
        rebalance=True,
    )
    assert len(cluster.run_days(2).get_evicted_pod_names()) == 1
    assert cluster.list_action_codes("missed") == ["wrong-place"]


def test_deleted_priority_class_blocks_evictions():
    template = build_pod_spec(topology_spread_constraints=(build_spread_constraint(),), priority_class_name="gone")
    cluster = FakeCluster(
        *build_deployment(SKEWED_NODES, template=template), PriorityClass(name="other", value=1), rebalance=True
    )
    assert cluster.send_recommendation("200m/256Mi").run(20).get_evicted_pod_names() == []
    assert "priority-class" in cluster.list_refusal_codes()


def test_vpa_deletion_during_eviction_starts_no_backoff():
    cluster = FakeCluster(*build_deployment("a1 b1 c1")).send_recommendation("200m/256Mi")
    cluster.on_call = lambda *_: cluster.delete_object(
        cluster.view.get_namespace("shop").get_objects(VerticalPodAutoscaler)["web"]
    )
    assert (len(cluster.run(20).get_evicted_pod_names()), len(cluster.get_actions("verified"))) == (1, 1)


@pytest.mark.parametrize(
    ("owner_key", "expected_code"), [(("Deployment", "web"), "wrong-place"), (("ReplicaSet", "web-1"), "wrong-size")]
)
def test_generation_change_does_not_hide_failure(owner_key, expected_code):
    def increment_generation(*_):
        owner = cluster.view.get_namespace("shop").get_workload(*owner_key)
        cluster.put_object(replace(owner, generation=owner.generation + 1))

    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    cluster.on_call, cluster.select_node = increment_generation, lambda victim: victim.node
    cluster.is_admission_reachable = False
    if expected_code == "wrong-size":
        cluster.send_recommendation("200m/256Mi")
    assert (len(cluster.run(60).get_evicted_pod_names()), cluster.list_action_codes("missed")) == (1, [expected_code])


def test_repeated_removal_of_replacement_starts_backoff():
    cluster = FakeCluster(*build_spread_deployment(), rebalance=True)
    for _ in range(60):
        for pod in cluster.run(1).list_pods():
            if pod.is_active and pod.node[0] == "c" and pod.created_s < cluster.now_s:
                cluster.delete_object(pod)
                restored_name = f"{pod.name}-back"
                cluster.put_object(
                    replace(pod, name=restored_name, uid=restored_name, node="a1", phase="Running", ready=True)
                )
    assert (len(cluster.get_evicted_pod_names()), cluster.list_action_codes("missed")) == (2, ["removed"])


@pytest.mark.parametrize("should_restart", [False, True])
def test_reverted_moves_back_off_exponentially(should_restart):
    cluster = run_with_reverted_moves(90, on_revert=lambda cluster, _: should_restart and cluster.restart())
    first_s, second_s, third_s, fourth_s = (time_s for time_s, _, _ in cluster.calls)
    assert second_s - first_s < 120
    assert 900 < third_s - second_s < 1020
    assert 3600 < fourth_s - third_s < 3720
    assert ("moves-undone" in cluster.list_refusal_codes(), cluster.get_actions("missed")) == (True, [])


def test_reverted_moves_do_not_block_resize():
    cluster = run_with_reverted_moves(3)
    assert len(cluster.get_evicted_pod_names()) == 2
    assert len(cluster.send_recommendation("200m/256Mi").run(90).get_evicted_pod_names()) == 2 + 6


@pytest.mark.parametrize("cause", ["outage", "scaling", "rollout"])
def test_skew_with_new_cause_is_rebalanced_without_backoff(cause):
    def apply_cause(cluster, pod):
        owner = cluster.view.get_namespace("shop").get_workload("ReplicaSet", "web-1")
        if cause == "outage":
            node = cluster.view.nodes[pod.node]
            cluster.put_object(replace(node, ready=False))
            cluster.put_object(node)
        elif cause == "scaling":
            cluster.put_object(replace(owner, generation=owner.generation + 1))
        else:  # This rollout prunes as many generations as it adds.
            cluster.put_object(
                replace(owner, name="web-2", uid=pod.uid, replicas=0, generation=0, created_s=cluster.now_s)
            )

    assert len(run_with_reverted_moves(6, on_revert=apply_cause).get_evicted_pod_names()) == 6
