"""The VPA status patches and the Events that the reporter writes, against a fake API server."""

import json

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, apply_heartbeats, build_deployment, build_nodes, build_record
from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Lease
from trimtab.api.objects import Resources, WorkloadId
from trimtab.api.records import Action, Recommendation
from trimtab.cluster.view import Change, ClusterView
from trimtab.kube.responses import ApiResponse
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import MIB
from trimtab_reporter.service import Reporter

VPA = VerticalPodAutoscaler(name="web", namespace="shop", uid="vpa", generation=1, target=WEB, update_mode="Off")
RECOMMENDATION = Recommendation(
    WEB, (ContainerRecommendation("app", Resources(250, 300 * MIB)),), "adaptive", "web", "vpa", 1
)


class ReporterFixture:
    """A reporter and a fake API client that returns the queued `responses`, then status 200."""

    def __init__(self, *cluster_objects):
        self.now_s, self.is_leader, self.responses, self.request_bodies = 3600.0, True, [], []
        self.view = ClusterView.from_objects([*build_nodes(), *cluster_objects])
        context = ProcessorContext(
            self.view, Settings(), get_time_s=lambda: self.now_s, is_leader=lambda: self.is_leader
        )
        self.reporter = Reporter(context, self)

    async def send_request(self, method, path, *, body, content_type):
        self.request_bodies.append(json.loads(json.dumps(body)))
        return self.responses.pop(0) if self.responses else ApiResponse(200)

    def store_object(self, cluster_object):
        self.reporter.on_change(
            self.view.store_object(cluster_object.kind, cluster_object.namespace, cluster_object.name, cluster_object)
            or Change(cluster_object, cluster_object)
        )

    async def run_cycle(self, *record_bodies, after_s=0.0):
        """Advance the clock by `after_s`, deliver `record_bodies`, and return the bodies of the requests sent."""
        self.now_s, self.request_bodies = self.now_s + after_s, []
        apply_heartbeats(self.view, self.now_s)
        for body in record_bodies:
            self.reporter.on_record(build_record(body, self.now_s))
        self.reporter.compute_decisions(self.now_s)
        await self.reporter.apply_decisions(None)
        return self.request_bodies


def get_conditions(patch):
    return {condition["type"]: condition for condition in patch[-1]["value"]["conditions"]}


def build_action(index, phase, code=""):
    return Action(str(index), phase, "evict", WEB, f"web-{index}", f"uid-{index}", ("move",), "test", code)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"validation_error": "minReplicas must be at least 1"}, "minReplicas must be at least 1"),
        ({"target": WorkloadId("shop", "Deployment", "wbe")}, "Deployment wbe was not found"),
        ({"target": WorkloadId("shop", "ReplicaSet", "web-1")}, "belongs to Deployment web"),
    ],
)
async def test_unsupported_vpa_reports_cause(fields, expected_message):
    [patch] = await ReporterFixture(*build_deployment("a1"), replace(VPA, **fields)).run_cycle()
    conditions = get_conditions(patch)
    assert list(conditions) == ["ConfigUnsupported", "NoPodsMatched", "RecommendationProvided"]
    assert expected_message in conditions["ConfigUnsupported"]["message"]


async def test_no_pods_condition_clears_and_other_conditions_are_unchanged():
    *owners, pod = build_deployment("a1")
    fixture = ReporterFixture(*owners, VPA)
    [first_patch] = await fixture.run_cycle(RECOMMENDATION)
    fixture.store_object(pod)
    [second_patch] = await fixture.run_cycle(after_s=5)
    assert "NoPodsMatched" in get_conditions(first_patch)
    assert get_conditions(second_patch) == {
        "RecommendationProvided": get_conditions(first_patch)["RecommendationProvided"]
    }


async def test_unobserved_status_write_is_not_repeated():
    fixture = ReporterFixture(*build_deployment("a1"), VPA)
    assert len(await fixture.run_cycle(RECOMMENDATION)) == 1
    fixture.store_object(replace(VPA, recommendations=RECOMMENDATION.containers))
    assert await fixture.run_cycle(RECOMMENDATION, after_s=5) == []


async def test_status_waits_for_current_vpa_generation():
    fixture = ReporterFixture(*build_deployment("a1"), replace(VPA, generation=2))
    assert await fixture.run_cycle(RECOMMENDATION) == []
    assert len(await fixture.run_cycle(replace(RECOMMENDATION, vpa_generation=2))) == 1


async def test_status_is_written_one_minute_after_upstream_stops():
    fixture = ReporterFixture(*build_deployment("a1"), VPA, Lease(name="vpa-updater", renewed_s=3600.0))
    assert await fixture.run_cycle(RECOMMENDATION) == []
    assert len(await fixture.run_cycle(after_s=61)) == 1


async def test_throttled_write_honours_retry_after():
    fixture = ReporterFixture(*build_deployment("a1"), VPA)
    fixture.responses = [ApiResponse(429, retry_after_s=10)]
    assert [len(await fixture.run_cycle(RECOMMENDATION, after_s=wait_s)) for wait_s in (0, 9, 2, 2)] == [1, 0, 1, 0]


async def test_non_leader_writes_nothing():
    fixture = ReporterFixture(*build_deployment("a1"), VPA)
    fixture.is_leader = False
    assert await fixture.run_cycle(RECOMMENDATION, build_action(1, "done")) == []


async def test_refusal_event_omits_a_reason_that_repeats_the_refusal():
    action = replace(build_action(1, "refused", "resize-pending"), reason="it is Deferred", detail="it is Deferred")
    events = await ReporterFixture(*build_deployment("a1")).run_cycle(action)
    assert {event["message"].count("it is Deferred") for event in events} == {1}


async def test_repeated_refusals_emit_one_event_per_half_hour():
    fixture, refusals = (
        ReporterFixture(*build_deployment("a1")),
        [build_action(index, "refused", "pdb") for index in range(50)],
    )
    events = await fixture.run_cycle(*refusals)
    assert [(event["involvedObject"]["kind"], event["reason"]) for event in events] == [
        ("Deployment", "HeldBackPdb"),
        ("Pod", "HeldBackPdb"),
    ]
    assert [len(await fixture.run_cycle(*refusals, after_s=wait_s)) for wait_s in (60, 1800)] == [0, 2]


async def test_event_names_custom_kind_without_its_group():
    workload = replace(build_deployment("a1")[0], workload_kind="Deployment.example.com", api_version="example.com/v1")
    action = replace(build_action(0, "refused", "pdb"), workload=WEB._replace(kind=workload.kind))
    involved_object = (await ReporterFixture(workload).run_cycle(action))[0]["involvedObject"]
    assert (involved_object["apiVersion"], involved_object["kind"]) == ("example.com/v1", "Deployment")


async def test_events_are_rate_limited_and_pause_has_priority():
    fixture, refusals = (
        ReporterFixture(*build_deployment("a1")),
        [build_action(index, "refused", f"code-{index}") for index in range(500)],
    )
    first_events = await fixture.run_cycle(*refusals, replace(build_action(0, "missed"), paused_until_s=9999.0))
    assert (len(first_events), first_events[0]["reason"]) == (50, "Paused")
    assert len(await fixture.run_cycle(after_s=1)) == 10
    assert await fixture.run_cycle(after_s=700) == []
