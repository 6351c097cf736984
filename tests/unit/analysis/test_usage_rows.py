"""The assignment of a usage file's rows to replicas and containers."""

import random

import pytest

from trimtab.analysis.backtest.scoring import compute_score
from trimtab.analysis.backtest.simulation import simulate_requests
from trimtab.analysis.backtest.timeline import BacktestTimeline
from trimtab.analysis.sizing_report import build_sizing_report
from trimtab.analysis.usage_files.reader import read_usage_file
from trimtab.api.objects import Resources
from trimtab.errors import InvalidInputError
from trimtab.sizing import usage as sizing_usage
from trimtab.sizing.algorithm import UpdateMethod
from trimtab.sizing.model import SizingModel

START_S = 1768471200
TIMES_S = range(START_S, START_S + 50 * 3600, 1800)
HEADER = "time,workload,cpu_cores,memory_bytes"
REPLICAS = {"a": "1.5,1Gi", "b": "0.1,200Mi"}


@pytest.fixture
def row_reader(tmp_path):
    def read_rows(extra_columns, rows):
        path = tmp_path / "usage.csv"
        path.write_text("\n".join([HEADER + extra_columns, *rows]), encoding="utf-8")
        return read_usage_file(path)

    return read_rows


def build_report(usage, algorithm="adaptive"):
    model = SizingModel(algorithm)
    usage.add_to_model(model)
    return build_sizing_report(model, usage.container_configs, usage.time_s[-1])


def list_samples(usage):
    return [
        (*usage.keys[index][::2], cpu_millicores)
        for index, cpu_millicores in zip(usage.instance, usage.cpu_millicores, strict=True)
    ]


@pytest.fixture
def named_usage(row_reader):
    return row_reader(
        ",pod", [f"{time_s},web,{values},{pod}" for time_s in TIMES_S for pod, values in REPLICAS.items()]
    )


@pytest.fixture(params=["busiest first", "busiest last", "shuffled"])
def unnamed_usage(row_reader, request):
    rows = [f"{time_s},web,{values}" for time_s in TIMES_S for values in REPLICAS.values()]
    orders = {"busiest first": rows, "busiest last": rows[::-1], "shuffled": random.Random(0).sample(rows, len(rows))}
    return row_reader("", orders[request.param])


@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
@pytest.mark.parametrize("batch_row_count", [7, 100_000])
def test_simultaneous_rows_are_reported_as_replicas(
    named_usage, unnamed_usage, algorithm, batch_row_count, monkeypatch
):
    expected = build_report(named_usage, algorithm)
    monkeypatch.setattr(sizing_usage, "_BATCH_ROWS", batch_row_count)
    assert build_report(unnamed_usage, algorithm) == expected
    assert expected[0].replica_count == 2


@pytest.mark.parametrize("method", ["adaptive", "vpa", "krr"])
def test_simultaneous_rows_are_backtested_as_replicas(named_usage, unnamed_usage, method):
    expected, actual = (
        compute_score(timeline, simulate_requests(method, timeline, UpdateMethod.IN_PLACE))
        for timeline in map(BacktestTimeline.from_usage, (named_usage, unnamed_usage))
    )
    assert actual == expected


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("batch_row_count", [7, 100_000])
def test_highest_duplicate_of_named_pod_is_used(row_reader, step, batch_row_count, monkeypatch):
    rows = [f"{time_s},web,{values},a" for time_s in TIMES_S for values in REPLICAS.values()]
    expected = build_report(row_reader(",pod", rows[::2]))
    monkeypatch.setattr(sizing_usage, "_BATCH_ROWS", batch_row_count)
    assert build_report(row_reader(",pod", rows[::step])) == expected


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("pods", [("a", "b"), ("b", "a"), ("", "")])
def test_current_request_is_maximum_of_latest(row_reader, step, pods):
    rows = ["1,web,1,1,,9", f"2,web,1,1,{pods[0]},2", f"2,web,1,1,{pods[1]},3"]
    usage = row_reader(",pod,request_cpu_cores", rows[::step])
    assert usage.container_configs["web", "app"].requests == Resources(3000, None)


def test_separate_cpu_memory_and_oom_rows_are_one_replica(row_reader):
    usage = row_reader(",oom", ["1,web,,,1", "1,web,2,,", "1,web,-1,5,"])
    assert len(usage.keys) == 1
    assert [*usage.cpu_millicores, *usage.memory_bytes, *usage.oom_request_bytes] == [2000, 5, 0]


@pytest.mark.parametrize("name", ["app", "server"])
@pytest.mark.parametrize("label", ["", "  ", '""', "NULL", "#N/A", "POD", " Pod ", "pod", "POD\u00a0"])
def test_pod_total_and_sandbox_rows_are_ignored(row_reader, name, label):
    usage = row_reader(",container,request_cpu_cores", [f"1,web,1,1,{name},1", f"2,web,9,9,{label},9"])
    assert list_samples(usage) == [("web", name, 1000)]
    assert {key: config.requests for key, config in usage.container_configs.items()} == {
        ("web", name): Resources(1000, None)
    }


def test_pod_totals_are_used_without_named_containers(row_reader):
    usage = row_reader(",container", ["1,db,3,1,", "1,db,0.001,1,POD", "2,web,1,1,app", "2,Web,9,1,"])
    assert list_samples(usage) == [("db", "app", 3000), ("web", "app", 1000)]
    assert [config.has_name for config in usage.container_configs.values()] == [False, True]


def test_empty_container_column_equals_no_container_column(row_reader):
    assert build_report(row_reader(",container", ["1,web,1,1,"])) == build_report(row_reader("", ["1,web,1,1"]))


def test_file_with_only_sandbox_rows_is_rejected(row_reader):
    with pytest.raises(InvalidInputError, match="only sandbox rows"):
        row_reader(",container", ["1,web,1,1,POD"])


def test_oom_kill_on_pod_total_row_requires_container(row_reader):
    rows = ["1,web,1,1,server,", "1,web,1,1,,1"]
    with pytest.raises(InvalidInputError, match="line 3: oom is 1, but the row names no container"):
        row_reader(",container,oom", rows)
    assert row_reader(",container,oom", [*rows, "1,web,,,server,1"]).oom_request_bytes.tolist() == [0]
