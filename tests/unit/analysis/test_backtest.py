"""`trimtab backtest`, on usage that is either small enough to score by hand or generated from a seed."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.cli_runner import run_cli_in_process
from trimtab.analysis.backtest.krr import compute_krr_requests
from trimtab.analysis.backtest.scoring import AggregateRatio, compute_score
from trimtab.analysis.backtest.timeline import BacktestTimeline
from trimtab.analysis.usage_files.reader import read_usage_file
from trimtab.units import DAY_S, HOUR_S, MIB

START_S = 20_000 * DAY_S
HEADER = ("time", "workload", "cpu_cores", "memory_bytes")


def write_csv(path, rows, header=HEADER):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def generate_rows(days, names=("web", "batch", "cache")):
    """Yield a noisy daily cycle with a different amplitude for each of `names`."""
    rng = np.random.default_rng(1)
    for time_s in range(0, days * DAY_S, 300):
        for index, name in enumerate(names):
            cycle = 1 + np.sin(2 * np.pi * time_s / DAY_S) / (1.5 + index)
            cpu, memory = rng.lognormal(0, [0.04, 0.01]) * [cycle * (1 + index), 900 * MIB]
            yield START_S + time_s, name, round(cpu, 3), round(memory)


@pytest.fixture(scope="module")
def usage_path(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("usage") / "usage.csv", generate_rows(5))


def run_backtest(*arguments):
    result = run_cli_in_process("backtest", *arguments, "-o", "json")
    assert (result.exit_code, result.stderr) == (0, "")
    return json.loads(result.stdout)["scores"]


def test_scores_match_definitions(tmp_path):
    rows = [(0, "big", 9, 9), (0, "gone", 9, 9)]  # In the warm-up, so neither counts.
    rows += [
        (48 * HOUR_S + hour * HOUR_S, "big", 3 if hour < 12 else 1, 300 if hour == 0 else 100) for hour in range(48)
    ]
    rows += [(48 * HOUR_S, "small", 0.5, 50), (49 * HOUR_S, "small", 0.5, "")]
    timeline = BacktestTimeline.from_usage(read_usage_file(write_csv(tmp_path / "usage.csv", rows)))
    requests = np.tile([2000, 200], (3, 48, 1))
    requests[1, 10:, 0], requests[1, 20:, 1] = 2100, 400
    score = compute_score(timeline, requests)

    assert score.cpu.slack.weighted == pytest.approx(1 - (60 + 1) / (96 + 4))
    assert score.cpu.slack.mean == pytest.approx((36 / 96 + 3 / 4) / 2)
    assert score.cpu.shortfall == AggregateRatio(pytest.approx(0.25 * 72 / 73), 0.125)
    assert (score.cpu.unmet_usage_ratio, score.cpu.request_to_usage_ratio) == pytest.approx((12 / 73, 100 / 73))
    assert score.memory.shortfall == AggregateRatio(pytest.approx(0.5 * 5000 / 5050), 0.25)
    assert (score.changes_per_day, score.large_changes_per_day) == pytest.approx((24 * 2 / 141, 24 / 141))


def test_krr_uses_maximum_of_per_pod_statistics(tmp_path):
    rows = [(minute * 60, "db", minute / 100, 1000 * MIB, "old") for minute in range(101)]
    rows += [(hour * HOUR_S, "db", 0.2, 50 * MIB, "new") for hour in range(15 * 24)]
    requests = compute_krr_requests(
        BacktestTimeline.from_usage(read_usage_file(write_csv(tmp_path / "usage.csv", rows, (*HEADER, "pod")))), 1
    )
    assert requests[0, 0].tolist() == [950, 1150 * MIB]
    assert requests[0, -1].tolist() == [200, 100 * MIB]


def test_adaptive_in_place_has_less_slack_than_vpa(usage_path):
    scores = run_backtest(usage_path)
    assert list(scores) == ["adaptive", "vpa", "krr"]
    assert scores["adaptive"]["cpu"]["slack"]["fleet"] < 0.8 * scores["vpa"]["cpu"]["slack"]["fleet"]
    assert scores["adaptive"]["cpu"]["shortfall"]["fleet"] < 0.01
    assert scores["adaptive"]["memory"]["shortfall"]["fleet"] == 0


def test_evict_mode_has_low_change_rate(usage_path):
    scores = run_backtest(usage_path, "--mode", "evict")
    assert scores["adaptive"]["changes_per_day"] <= scores["vpa"]["changes_per_day"] / 3
    assert scores["krr"]["changes_per_day"] <= 1


@pytest.mark.parametrize(
    ("algorithm", "mode"), [("adaptive", "in-place"), ("adaptive", "evict"), ("vpa", "evict"), ("krr", "in-place")]
)
def test_truncated_input_gives_same_earlier_requests(tmp_path, usage_path, algorithm, mode):
    cutoff_s = START_S + 60 * HOUR_S
    truncated_path = write_csv(tmp_path / "short.csv", (row for row in generate_rows(3) if row[0] < cutoff_s))
    request_rows = []
    for input_path in (usage_path, truncated_path):
        run_backtest(input_path, "--algorithm", algorithm, "--mode", mode, "--requests", tmp_path / "out.csv")
        request_rows.append([row for row in read_csv(tmp_path / "out.csv") if int(row["time"]) <= cutoff_s])
    assert len(request_rows[0]) == 3 * 13
    assert request_rows[0] == request_rows[1]


def test_requests_file_matches_scores(tmp_path, usage_path):
    scores = run_backtest(usage_path, "--algorithm", "adaptive", "--requests", tmp_path / "out.csv")
    cpu_requests = {
        (int(row["time"]), row["workload"]): float(row["cpu_cores"]) for row in read_csv(tmp_path / "out.csv")
    }
    scored_rows = [row for row in generate_rows(5) if row[0] >= START_S + 2 * DAY_S]
    pairs = np.array([(cpu, cpu_requests[time_s - time_s % HOUR_S, name]) for time_s, name, cpu, _ in scored_rows])
    assert len(cpu_requests) == 3 * 72
    assert scores["adaptive"]["cpu"]["slack"]["fleet"] == pytest.approx(1 - pairs.min(axis=1).sum() / pairs[:, 1].sum())


def test_containers_are_scored_separately_and_names_escaped(tmp_path):
    names = ("=cmd()", "<script>&\x01")
    rows = [(*row, container) for row in generate_rows(3, names) for container in ("app", "proxy")]
    input_path, requests_path, plot_path = (tmp_path / name for name in ("usage.csv", "out.csv", "out.svg"))
    result = run_cli_in_process(
        "backtest",
        write_csv(input_path, rows, (*HEADER, "container")),
        "--requests",
        requests_path,
        "--plot",
        plot_path,
    )

    assert "Containers: 4." in result.stdout
    assert [line.split()[0] for line in result.stdout.splitlines()[2:6]] == ["METHOD", "adaptive", "vpa", "krr"]
    assert ("'=cmd()", "proxy") in {(row["workload"], row["container"]) for row in read_csv(requests_path)}
    assert {"<script>&?/app: CPU cores", "adaptive", "krr"} <= set(ElementTree.parse(plot_path).getroot().itertext())


@pytest.mark.parametrize(
    ("last_row", "flags", "expected_message"),
    [
        ((DAY_S, "web", 1, MIB), [], "first 48h"),
        ((START_S, "web", 1, MIB), [], "at most 400d"),
        ((3 * DAY_S, "web", "", MIB), [], "no CPU usage"),
        ((3 * DAY_S, "web", 1, MIB), ["--algorithm", "best"], "choose from adaptive, vpa, krr"),
        ((3 * DAY_S, "web", 1, MIB), ["--requests", "usage.csv"], "named twice"),
        ((3 * DAY_S, "web", 1, MIB), ["--plot", "missing/out.svg"], "cannot write"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, monkeypatch, last_row, flags, expected_message):
    monkeypatch.chdir(tmp_path)
    original_content = write_csv(tmp_path / "usage.csv", [(0, "web", 1, MIB), last_row]).read_bytes()
    result = run_cli_in_process("backtest", "usage.csv", *flags)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert expected_message in result.stderr
    assert (tmp_path / "usage.csv").read_bytes() == original_content
