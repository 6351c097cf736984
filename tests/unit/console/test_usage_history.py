import math

import pytest

from tests.support.api_builders import WEB
from trimtab.api.objects import Resources
from trimtab.api.records import UsageBatch
from trimtab.units import DAY_S, GIB, HOUR_S, MIB
from trimtab_console.report_schema import AmountChange, ResourceSeries, UsagePoint
from trimtab_console.store.request_history import RequestHistory
from trimtab_console.store.usage_history import UsageHistory
from trimtab_console.web.charts import build_chart

START_S = 1_800_000_000.0


def add_samples(history, offset_s, *cpu_millicores, name="web", received_s=None):
    sample_count, time_s = len(cpu_millicores), START_S + offset_s
    columns = (
        ["pod"] * sample_count,
        ["app"] * sample_count,
        [time_s] * sample_count,
        list(cpu_millicores),
        [GIB / 2] * sample_count,
    )
    history.add_batch(
        UsageBatch("shop", [f"Deployment/{name}"] * sample_count, *columns),
        time_s if received_s is None else received_s,
    )


def test_short_history_keeps_every_sample():
    history = UsageHistory()
    for index in range(24):
        add_samples(history, 5 * index, 100 + index, 300 + index)
    points = history.list_points(WEB, "app", "cpu")
    assert [point.mean for point in points] == pytest.approx([200 + index for index in range(24)], abs=0.2)
    assert [point.peak for point in points] == pytest.approx([300 + index for index in range(24)], abs=0.5)
    assert {point.mean for point in history.list_points(WEB, "app", "memory")} == {512 * MIB}


@pytest.mark.parametrize("flush_interval", [50, 10_000])
def test_long_history_is_downsampled_except_last_hour(flush_interval):
    history, minute_count = UsageHistory(), 12 * 24 * 60
    for minute in range(minute_count):
        add_samples(history, 60 * minute, 900 if minute == minute_count - 3000 else 100)
        if minute % flush_interval == 0:
            history.flush_samples()
    points, end_s = history.list_points(WEB, "app", "cpu"), START_S + 60 * minute_count
    assert len(points) < 150
    assert [point.time_s for point in points] == sorted(point.time_s for point in points)
    assert 6.9 * DAY_S < end_s - points[0].time_s < 8.1 * DAY_S
    assert sum(point.time_s > end_s - HOUR_S for point in points) >= 55
    (spike,) = (point for point in points if point.peak > 101)
    assert spike.peak == pytest.approx(900, abs=1)
    assert abs(spike.time_s - (end_s - 3000 * 60)) < 2 * HOUR_S


def test_current_usage_averages_latest_window_and_expires():
    history = UsageHistory()
    add_samples(history, 0, 900, 900)
    add_samples(history, 60, 100)
    add_samples(history, 65, 300)
    assert history.get_current_usage(WEB, "app", START_S + 70).cpu_millicores == pytest.approx(200)
    assert history.get_current_usage(WEB, "app", START_S + HOUR_S) is None


def test_invalid_samples_do_not_corrupt_history():
    history = UsageHistory()
    add_samples(history, 0, 100)
    add_samples(history, 10, math.nan, math.inf, -5)
    add_samples(history, 400 * DAY_S, 100, received_s=START_S + 20)
    assert [round(point.mean) for point in history.list_points(WEB, "app", "cpu")] == [100, 100]


def test_freed_series_is_cleared_before_reuse():
    history = UsageHistory()
    add_samples(history, 0, 700)
    history.prune_expired(START_S + HOUR_S, has_workload=lambda workload: False)
    add_samples(history, HOUR_S, 100, name="cart")
    assert history.list_points(WEB, "app", "cpu") == []
    assert [round(point.peak) for point in history.list_points(WEB._replace(name="cart"), "app", "cpu")] == [100]


def test_request_history_is_bounded_and_keeps_longest_values():
    history = RequestHistory()
    history.record_requests(WEB, "app", Resources(5000, GIB), START_S)
    for index in range(500):
        history.record_requests(WEB, "app", Resources(100 + index), START_S + DAY_S + index)
    changes = history.list_changes(WEB, "app", "cpu")
    assert len(changes) <= 64
    assert (changes[0].amount, changes[-1].amount) == (5000, 599)
    assert [change.amount for change in history.list_changes(WEB, "app", "memory")[:2]] == [GIB, None]


def test_chart_splits_usage_at_gaps_and_extends_request():
    points = [UsagePoint(START_S + 60 * minute, 100, 120) for minute in (*range(10), *range(40, 50))]
    chart = build_chart(ResourceSeries("cpu", points, [AmountChange(START_S, 1000)], []), [], START_S + 3000, None)
    assert chart.mean_path.count("M") == 2
    assert [tick.text for tick in chart.y_ticks] == ["0", "200m", "400m", "600m", "800m", "1 core"]
    assert chart.request_paths.recorded == "M0.0,9.09H100.0"
