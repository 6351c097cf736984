"""A reason that the console shows is the one that applies now."""

import msgspec
import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.console_fixture import (
    START_S,
    ConsoleFixture,
    build_action,
    build_gate_status,
    build_recommendation,
    build_spread_deployment,
    build_vpa,
)
from tests.support.fake_cluster import FakeCluster
from trimtab.api.autoscaling import ContainerResourcePolicy
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import ContainerStatus, Resources
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import CLUSTER_SCOPE, AdmissionAck, GateStatus, UsageFailure
from trimtab.api.refusals import Refusal
from trimtab.api.topics import build_tombstone
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.units import GIB
from trimtab_cli.explain.client import _decode_report
from trimtab_console.reports.cluster_health import build_admission_status

PAUSED_NAMESPACE = Namespace(name="shop", annotations={"trimtab.io/paused": "true"})


def build_console(*bodies, **settings):
    return ConsoleFixture(*api_builders.build_nodes(), *build_spread_deployment(), *bodies, **settings)


def list_published_codes(cluster):
    statuses = CompactedTable(GateStatus)
    for record in cluster.records:
        statuses.on_record(record)
    return [status.refusals["resize"].code for status in statuses.list_for_workload(api_builders.WEB)]


@pytest.fixture
def blocked_cluster():
    selector = api_builders.build_spread_constraint("web").selector
    pdb = PodDisruptionBudget(name="web", namespace="shop", selector=selector, min_available=3)
    cluster = FakeCluster(*api_builders.build_deployment("a1 b1 c1"), pdb, Namespace(name="shop"))
    cluster.proposed_purposes = ("resize",)
    assert list_published_codes(cluster.send_recommendation("200m/256Mi").run(3)) == ["pdb"]
    return cluster


def test_evictor_republishes_refusal_after_pause(blocked_cluster):
    blocked_cluster.put_object(PAUSED_NAMESPACE)
    assert list_published_codes(blocked_cluster.run(1)) == ["paused"]
    blocked_cluster.put_object(Namespace(name="shop"))
    assert list_published_codes(blocked_cluster.run(1)) == ["pdb"]
    assert blocked_cluster.list_action_codes("refused") == ["pdb", "paused"]


def test_unchanged_refusal_is_only_renewed(blocked_cluster):
    records = blocked_cluster.run_minutes(20).records
    statuses = [record.body for record in records if isinstance(record.body, GateStatus)]
    assert len(statuses) <= 5
    assert statuses[-1].expires_s > blocked_cluster.now_s


def test_new_leader_withdraws_refusal_without_proposal(blocked_cluster):
    blocked_cluster.proposed_purposes = ()
    blocked_cluster.restart()
    assert list_published_codes(blocked_cluster.run(1)) == []


def test_refusal_under_in_place_mode_has_resize_verb():
    cluster = FakeCluster(*api_builders.build_deployment("a1 b1"), PAUSED_NAMESPACE)
    cluster.proposed_purposes = ("resize",)
    cluster.send_recommendation("200m/256Mi", mode="InPlace").run(2)
    assert [action.verb for action in cluster.get_actions("refused")] == ["resize"]


def test_size_status_follows_gate_status():
    console = build_console(build_vpa(), build_recommendation(vpa_name="web"))
    status = build_gate_status(resize=Refusal("pdb", "PDB web allows no disruption now"))
    console.send_records(status, build_action("refused", code="paused", purposes=("resize",)))
    assert console.get_workload_report().size.code == "pdb"
    console.send_records(build_tombstone(status))
    assert console.get_workload_report().size.code == "due"
    console.send_records(status)
    console.advance_clock(601)
    assert console.get_workload_report().size.code == "due"


def test_outage_is_reported_and_blocks_no_approved_action():
    down_nodes = [replace(node, ready=False) for node in api_builders.build_nodes() if node.name[0] == "c"]
    action = build_action("done", verb="resize", purposes=("resize",), started_s=START_S)
    report = build_console(*down_nodes, build_vpa(), build_recommendation(vpa_name="web"), action).get_workload_report()
    assert (report.blocker.code, report.size.code) == ("breaker", "under-way")
    assert [notice.headline for notice in report.notices] == ["Zone c is down"]
    assert report.timeline[0].title == "Requested the resize of web-0"


@pytest.mark.parametrize(
    ("policy", "needed_millicores", "expected_code", "expected_setting", "is_at_risk"),
    [
        ({"max_allowed": Resources(1000)}, 3000, "max-allowed", "maxAllowed", True),
        ({"min_allowed": Resources(1000)}, 100, "min-allowed", "minAllowed", False),
        ({"controlled_resources": ("memory",)}, 3000, "controlled-resources", "controlledResources", True),
        ({"controlled_resources": ("memory",)}, 100, "controlled-resources", "controlledResources", False),
        ({"controlled_resources": ("memory",)}, 900, "right-sized", "controlledResources", False),
        ({"is_off": True}, 900, "container-off", "mode Off", False),
    ],
)
def test_size_status_names_binding_setting(policy, needed_millicores, expected_code, expected_setting, is_at_risk):
    recommendation = build_recommendation(1000, GIB, vpa_name="web", uncapped_target=Resources(needed_millicores, GIB))
    if policy.get("is_off"):
        recommendation = replace(recommendation, containers=())
    console = build_console(build_vpa(container_policies=(ContainerResourcePolicy(**policy),)), recommendation)
    console.send_samples([needed_millicores], 0.9 * GIB)
    report = console.get_workload_report()
    assert report.size.code == expected_code
    assert expected_setting in " ".join(report.size.details)
    assert any(expected_setting in risk for risk in report.risks) == is_at_risk


def test_binding_setting_precedes_insufficient_history():
    fields = {"uncapped_target": Resources(3000, GIB // 4), "can_scale_down": False}
    vpa = build_vpa(container_policies=(ContainerResourcePolicy(max_allowed=Resources(1000)),))
    console = build_console(vpa, build_recommendation(1000, GIB // 4, vpa_name="web", **fields))
    assert console.get_workload_report().size.code == "max-allowed"


def test_wide_bounds_of_early_estimate_are_not_reported_as_good():
    recommendation = build_recommendation(1900, GIB, vpa_name="web", can_scale_down=False)
    pods = [replace(item, started_s=START_S) for item in build_spread_deployment() if item.kind == "Pod"]
    size = build_console(*pods, build_vpa(), recommendation).get_workload_report().size
    assert (size.style, size.headline) == ("quiet", "Waiting for more usage history")


@pytest.mark.parametrize("resize_status", ["Deferred", "Infeasible", "Error", "InProgress"])
def test_unapplied_resize_is_pending(resize_status):
    pod = next(item for item in build_spread_deployment() if item.kind == "Pod")
    pod = replace(pod, resize_status=resize_status, resize_since_s=START_S, resize_message="Node is full")
    pod = replace(pod, container_statuses=(ContainerStatus("app", requests=Resources(500, GIB)),))
    console = build_console(pod, build_vpa("InPlace"), build_recommendation(1000, GIB, vpa_name="web"))
    size = console.get_workload_report().size
    assert (size.code, size.headline) == ("resize-pending", "A resize is pending for 1 of 6 pods")
    assert f"({resize_status}): Node is full" in size.details[0]
    assert "app: CPU 500m → 1 core" in size.details[1]


async def test_failing_metrics_api_is_not_reported_as_absent():
    console = build_console()
    console.send_samples([100], GIB)
    freshness = console.view.get_freshness(CLUSTER_SCOPE)
    failure = UsageFailure(START_S, "503 Service Unavailable")
    freshness.heartbeat = replace(freshness.heartbeat, absent_apis=("metrics.k8s.io",), usage_failure=failure)
    async with console.create_client() as client:
        text = await (await client.get("/")).text()
        listing = await (await client.get("/api/workloads")).json()
    assert "failing since 08:00:00" in text
    assert "install metrics-server" not in text
    assert "View is fresh" not in text
    assert [notice["code"] for notice in listing["notices"]] == ["usage-failing"]


def test_admission_status_requires_call_from_api_server():
    console = build_console()

    def send_ack(last_review_s=None, replica="one"):
        console.advance_clock(3)
        console.send_records(AdmissionAck(replica, (), START_S, last_review_s))
        return build_admission_status(console.service.state, console.now_s).code

    assert send_ack() == "unconfirmed"
    console.send_records(replace(api_builders.build_replica("new", "a1"), created_s=console.now_s))
    assert send_ack() == "unreachable"
    assert send_ack(START_S + 3, replica="two") == "serving"


def test_dry_run_is_not_serving():
    console = build_console(AdmissionAck("one"), dry_run=True)
    assert build_admission_status(console.service.state, console.now_s).headline == "Not serving"


def test_explain_client_accepts_unknown_enum_values():
    report = build_console(build_action("verified", detail="it is Ready")).get_workload_report()
    body = msgspec.json.encode(report)
    assert _decode_report(body).timeline == report.timeline
    (event,) = _decode_report(body.replace(b'"evict"', b'"migrate"').replace(b'"good"', b'"new"')).timeline
    assert (event.title, event.list_details()[-1][1]) == ("Evicted web-0", "It is Ready.")
