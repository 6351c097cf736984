import numpy as np
import pytest

from trimtab.sizing.hpa.demand import BUCKET_S
from trimtab.sizing.model import SizingModel
from trimtab.sizing.snapshot import merge_models, restore_model, save_model
from trimtab.units import DAY_S

START_S = 1_767_225_600


def add_rows(model, rows, workload="web", batch_size=10**6):
    """Add `rows` of a pod name, seconds since `START_S` and millicores, in order of time."""
    model.demand.track_series(model.get_or_add_series([(workload, "app")]))
    rows = sorted(rows, key=lambda row: row[1])
    for start in range(0, len(rows), batch_size):
        pods, offsets_s, cpu = zip(*rows[start : start + batch_size], strict=True)
        instances = model.get_or_add_instances([(workload, pod, "app") for pod in pods])
        model.add_samples(instances, np.array(offsets_s, float) + START_S, np.array(cpu, float), np.ones(len(cpu)))
    return model


def get_demand(model, workload="web"):
    index = model.workloads[workload]["app"]
    return model.demand.get_demand(index, model.demand.get_latest_bucket(index) + 1)


def list_totals(model, workload="web"):
    totals = get_demand(model, workload).totals
    return totals[~np.isnan(totals)].tolist()


def build_rows(pods, times_s, millicores=100):
    return [(pod, time_s, millicores) for pod in pods for time_s in times_s]


@pytest.mark.parametrize("batch_size", [7, 10**6])
@pytest.mark.parametrize("interval_s", [15, 60, 120, 300, 3600])
def test_total_is_independent_of_interval_offsets_and_batches(interval_s, batch_size):
    times_s = np.arange(0, 4 * max(interval_s, 300), interval_s)
    rows = [row for pod, offset_s in zip("abc", (0, 4, 9), strict=True) for row in build_rows(pod, times_s + offset_s)]
    totals = list_totals(add_rows(SizingModel("vpa"), rows, batch_size=batch_size))
    assert totals == pytest.approx([300] * 4, rel=0.01)


def test_rollout_within_bucket_does_not_double_total():
    rows = build_rows("ab", range(0, 420, 60)) + build_rows("cd", range(420, 900, 60))
    assert list_totals(add_rows(SizingModel("vpa"), rows)) == pytest.approx([200] * 3, rel=0.01)


@pytest.mark.parametrize(("day_count", "expected_peak"), [(10, 900), (17, 100)])
def test_peak_outlives_totals_until_it_is_two_weeks_old(day_count, expected_peak):
    model = add_rows(SizingModel("vpa"), [("a", -3600, 900), ("a", -1800, 100)])
    add_rows(model, build_rows("a", range(0, day_count * DAY_S, 6 * 3600)), batch_size=20)
    assert get_demand(model).peak == pytest.approx(expected_peak, rel=0.01)
    assert list_totals(model) == pytest.approx([100] * 28, rel=0.01)


@pytest.mark.parametrize(("burst_pods", "expected"), [("bcd", 800), ("b", 0)])
def test_startup_burst_counts_if_most_new_pods_have_it(burst_pods, expected):
    rows = build_rows("a", range(0, 20_000, BUCKET_S))
    for pod, start_s in zip("bcd", (3000, 6000, 9000), strict=True):
        rows += [(pod, start_s, 800 if pod in burst_pods else 100)]
        rows += build_rows(pod, range(start_s + BUCKET_S, 20_000, BUCKET_S))
    assert get_demand(add_rows(SizingModel("vpa"), rows)).pod_startup == expected


def test_snapshot_and_merge_keep_open_bucket_and_only_tracked_series():
    model = SizingModel("vpa")
    model.get_or_add_series([("untracked", "app")])
    add_rows(model, build_rows("x", [0], 700), "deleted")
    add_rows(model, build_rows("ab", [0, 60]))
    model.delete_series(model.get_or_add_series([("deleted", "app")]))
    restored_model, _ = restore_model(save_model(model, set()), "vpa", 1.0)
    add_rows(restored_model, build_rows("y", [0], 50), "reused")
    assert restored_model.demand.series.row_count == 2 and get_demand(restored_model, "untracked") is None
    other_model = add_rows(SizingModel("vpa"), build_rows("z", [0], 30), "other")
    merged_model = add_rows(
        merge_models(other_model, restored_model, lambda _: True), build_rows("ab", [120, 180], 300)
    )
    totals = [total for name in ("web", "reused", "other") for total in list_totals(merged_model, name)]
    assert totals == pytest.approx([400, 50, 30], rel=0.01)
