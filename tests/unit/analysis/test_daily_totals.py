"""The daily totals, and the report that sums them."""

import csv
import io
import json
import random

import pytest
from msgspec.structs import replace

from tests.support.accounting_fixture import AccountingFixture
from tests.support.api_builders import WEB, build_deployment, build_nodes, build_pod_spec, build_record
from tests.support.cli_runner import run_cli_in_process
from tests.support.console_fixture import build_action, build_vpa
from trimtab.analysis.accounting import day_accumulator
from trimtab.analysis.accounting.recorder import TotalsRecorder
from trimtab.analysis.accounting.report_csv import format_report_csv
from trimtab.api.canary import CanaryFloor, CanaryState
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import ContainerStatus
from trimtab.api.records import DailyTotals, WorkloadBaseline
from trimtab.api.topics import get_record_address
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.runner import ServiceDefinition
from trimtab.units import DAY_S, GIB, HOUR_S
from trimtab_cli.report.table import format_report_table
from trimtab_console.service import Console

RECORDING = "examples/zone-outage.jsonl.gz"
SMALL_POD = build_pod_spec(250, GIB // 2)


def build_fixture(*objects, **labels):
    deployment = build_deployment("a1 b1", template=build_pod_spec(1000, GIB), labels=labels)
    return AccountingFixture(*build_nodes(), *deployment, build_vpa("InPlace"), *objects)


def update_pod(fixture, name, **fields):
    fixture.put_objects(replace(fixture.view.get_namespace("shop").pods[name], **fields))


def test_savings_are_integrated_per_day_and_priced():
    fixture = build_fixture().advance_clock(12 * HOUR_S - 1)
    for name in ("web-0", "web-1"):
        update_pod(fixture, name, spec=SMALL_POD)
    report = fixture.advance_clock(1).advance_clock(36 * HOUR_S).get_report(cpu_price=0.03, memory_price=0.004)
    totals = report.namespaces["shop"]
    assert [day.totals.actual_cpu_millicores for day in report.days] == [1250, 500]
    assert (totals.original_cpu_millicores, totals.saved_core_hours, totals.saved_gib_hours) == (2000, 54, 36)
    assert totals.saved_cost == pytest.approx(54 * 0.03 + 36 * 0.004)
    assert (totals.pod_hours_before, totals.pod_hours_after) == (24, 72)
    assert report.totals == totals
    assert fixture.get_report(since="1d").totals.saved_core_hours == 36


@pytest.mark.parametrize(("downtime_s", "expected_hours"), [(360, 2.1), (5 * HOUR_S, 2)])
def test_restart_fills_only_a_short_gap(downtime_s, expected_hours):
    fixture = build_fixture().advance_clock(HOUR_S)
    fixture.now_s += downtime_s
    report = fixture.restart().advance_clock(HOUR_S).get_report()
    assert (report.measured_hours, report.totals.actual_cpu_millicores) == (expected_hours, 2000)


@pytest.mark.parametrize("seed", range(8))
def test_each_action_counts_once_under_redelivery_restart_and_failover(seed, monkeypatch):
    monkeypatch.setattr(day_accumulator, "_MAX_EVENT_IDS", 5)
    rng, fixture, expected = random.Random(seed), build_fixture(), {"evict": 0, "resize": 0}
    fixture.now_s += DAY_S - 4 * HOUR_S
    for index in range(40):
        expected[verb := rng.choice(list(expected))] += 1
        action = build_action("intent", id=str(index), verb=verb, started_s=fixture.now_s)
        fixture.send_records(*(replace(action, phase=phase) for phase in ("intent", "done", "done", "verified")))
        for record in rng.sample(fixture.records, 3):
            fixture.deliver_record(record)
        if rng.random() < 0.15:
            fixture.restart()
        elif rng.random() < 0.15:  # A standby takes over, before or after the leader has published.
            fixture.processors.append(standby := fixture.start_processor(TotalsRecorder, is_leader=lambda: False))
            fixture.send_records(build_action("done", id=f"{index}-unpublished", verb=verb))
            expected[verb] += 1
            fixture.advance_clock(rng.choice([0, 1]))
            fixture.processors.remove(fixture.recorder)
            fixture.recorder = standby
        fixture.advance_clock(rng.choice([1, 60, 2000]))
    report = fixture.advance_clock(600).get_report()
    assert (report.namespaces["shop"].evictions, report.namespaces["shop"].resizes) == tuple(expected.values())
    fixture.console = fixture.start_processor(Console)  # Another replica.
    assert fixture.get_report() == report


@pytest.mark.parametrize(
    ("phases", "fields", "expected_counts"),
    [
        (["refused"], {}, (0, 0)),
        (["intent", "simulated"], {"dry_run": True}, (0, 0)),
        (["done", "simulated"], {}, (0, 0)),
        (["done"], {"verb": "remove"}, (0, 0)),
        (["done", "missed"], {}, (1, 0)),
        (["released", "done", "verified"], {"is_surge": True}, (1, 0)),
        (["released", "missed"], {"is_surge": True}, (0, 1)),
    ],
)
def test_only_effects_are_counted(phases, fields, expected_counts):
    fixture = build_fixture()
    for phase in phases:
        fixture.send_records(build_action(phase, **fields))
        fixture.advance_clock(10)
    totals = fixture.get_report().totals
    assert (totals.evictions, totals.rollbacks) == expected_counts


def test_failed_canary_is_one_rollback():
    fixture = build_fixture()
    floors = tuple(CanaryFloor("app", resource, 2, 1, "crashed", 9.0) for resource in ("cpu", "memory"))
    for state in (CanaryState(), CanaryState(floors=floors), CanaryState(floors=floors)):
        fixture.send_records(WorkloadBaseline(WEB, canaries=(state,)))
        fixture.advance_clock(3 * HOUR_S)
    assert fixture.restart().advance_clock(10).get_report().totals.rollbacks == 1


def test_oom_kills_count_once_by_the_size_of_the_killed_pod():
    fixture = build_fixture().advance_clock(10)
    update_pod(fixture, "web-0", spec=SMALL_POD)
    statuses = (ContainerStatus("app", 1, oom_killed_s=fixture.now_s),)
    for name in ("web-0", "web-1"):
        update_pod(fixture, name, container_statuses=statuses, spec=SMALL_POD)
    totals = fixture.advance_clock(10).restart().advance_clock(10).get_report().totals
    assert (totals.oom_kills_before, totals.oom_kills_after) == (1, 1)


def test_node_is_freed_once_consolidation_has_emptied_it():
    fixture = build_fixture().advance_clock(10)
    fixture.send_records(build_action("done", strategy="HighNodeUtilization", source_node="a1"))
    assert fixture.advance_clock(10).get_report().nodes.freed_count == 0
    update_pod(fixture, "web-0", node="b1")
    assert fixture.advance_clock(10).restart().advance_clock(10).get_report().nodes.freed_count == 1


def test_groups_use_workload_then_namespace_labels_and_stay_text():
    objects = [*build_deployment("a1", app="api"), *build_deployment("a1", namespace="other")]
    fixture = build_fixture(Namespace(name="shop", labels={"team": "=1+1"}), *objects, team="<b>").advance_clock(60)
    groups = fixture.get_report(group_by="team").groups
    assert {name: totals.actual_cpu_millicores for name, totals in groups.items()} == {
        "": 100,
        "<b>": 2000,
        "=1+1": 100,
    }
    assert list(fixture.get_report(namespace="other").namespaces) == ["other"]
    rows = csv.reader(io.StringIO(fixture.fetch_path("/report.csv?group_by=team")[1]))
    assert [row[0] for row in rows] == ["team", "", "<b>", "'=1+1"]
    assert "&lt;b&gt;" in fixture.fetch_path("/report?group_by=team")[1]
    assert "<i>" not in fixture.fetch_path("/report?group_by=<i>&namespace=<i>")[1]


def test_row_limit_drops_the_label_with_most_values(monkeypatch):
    monkeypatch.setattr(day_accumulator, "MAX_ROWS", 5)
    objects = [
        item
        for index in range(20)
        for item in build_deployment("a1", app=f"app{index}", labels={"team": f"team{index % 2}"})
    ]
    fixture = AccountingFixture(*build_nodes(), *objects).advance_clock(60)
    assert [totals.actual_cpu_millicores for totals in fixture.get_report(group_by="team").groups.values()] == [
        1000
    ] * 2
    report = fixture.get_report(group_by="app")
    assert (list(report.groups), report.groups[""].actual_cpu_millicores) == ([""], 2000)
    assert "label app was not kept" in report.notes[0]


def test_absent_group_label_has_note():
    fixture = build_fixture().advance_clock(60)
    assert fixture.get_report(group_by="typo").notes == ["no workload or namespace had the label typo in this period"]
    assert fixture.get_report(group_by="app").notes == []


def test_page_does_not_round_short_period_to_zero():
    text = build_fixture().advance_clock(600).fetch_path("/report")[1]
    assert "measured for 10m" in text
    assert "in 0.33 pod-hours" in text


async def test_embedded_store_and_topic_keep_400_days(tmp_path):
    def build_driver():
        return EmbeddedDriver(
            [ServiceDefinition("console", Console, Console)], Settings(), StorageBucket(str(tmp_path))
        )

    driver = build_driver()
    records = [
        build_record(DailyTotals(day, revision, covered_s=revision)) for day in range(450) for revision in (2, 1)
    ]
    for start_index in range(0, len(records), 15):
        await driver.send_records(records[start_index : start_index + 15])
    for journal, _ in driver._journals:
        await journal.prune_segments(450 * DAY_S)
    restarted_driver = build_driver()
    await restarted_driver._read_journal()
    by_day = restarted_driver.get_processor(Console).state.requests.daily_totals.by_day
    assert {day: totals.covered_s for day, totals in by_day.items()} == dict.fromkeys(range(49, 450), 2)
    assert len(await driver.bucket.list_sequence_numbers("default/totals")) == 1
    assert len({get_record_address(record.body).key for record in records}) == 401


def test_formats_agree():
    fixture = build_fixture().advance_clock(HOUR_S)
    update_pod(fixture, "web-0", spec=SMALL_POD)
    fixture.send_records(build_action("done", verb="resize"))
    report = fixture.advance_clock(DAY_S).get_report(cpu_price=1.0)
    totals = json.loads(fixture.fetch_path("/api/report?cpu_price=1")[1])["namespaces"]["shop"]
    (row,) = csv.DictReader(io.StringIO(format_report_csv(report)))
    assert row == {"namespace": "shop"} | {name: str(value) for name, value in totals.items()}
    cells = next(line for line in format_report_table(report).splitlines() if line.startswith("shop")).split()
    assert cells[1:3] == ["2000m", f"{totals['actual_cpu_millicores']}m"]
    assert cells[5:] == ["0", "1", "0", "0", "0", f"{totals['saved_cost']:.2f}"]


def test_command_reads_recording():
    totals = json.loads(run_cli_in_process("report", "--recording", RECORDING, "-o", "json").stdout)["namespaces"][
        "shop"
    ]
    assert (totals["evictions"], totals["resizes"]) == (4, 0)
    assert totals["actual_cpu_millicores"] < totals["original_cpu_millicores"]


@pytest.mark.parametrize("flag", ["--since=soon", "--since=0s", "--cpu-price=-1", "--memory-price=nan"])
def test_invalid_flag_is_named(flag):
    result = run_cli_in_process("report", "--recording", RECORDING, flag)
    assert (result.exit_code, flag.partition("=")[0] in result.stderr) == (2, True)


@pytest.mark.parametrize("query", ["since=soon", "cpu_price=abc", "memory_price=inf"])
def test_invalid_parameter_is_named(query):
    status, text = build_fixture().fetch_path(f"/api/report?{query}")
    assert (status, query.partition("=")[0] in text) == (400, True)
