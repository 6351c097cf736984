"""The adaptive algorithm's targets and bounds, tested through `SizingModel`."""

from itertools import pairwise

import numpy as np
import pytest

from tests.support.series_simulation import START_S, SeriesSimulation, parametrize_update_method
from trimtab.cluster.pod_resources import get_change_direction
from trimtab.sizing.algorithm import CPU, MEMORY, History, UpdateMethod
from trimtab.units import DAY_S, GIB, HOUR_S, MIB


def compute_daily_cycle(times_s):
    return 600 - 400 * np.cos(2 * np.pi * times_s / DAY_S)


def add_noise(level, seed=0, sigma=0.03):
    rng = np.random.default_rng(seed)
    return lambda times_s: (level(times_s) if callable(level) else level) * rng.lognormal(0, sigma, len(times_s))


def count_changes(targets):
    return int(np.diff(targets, axis=0).any(axis=1).sum())


def test_in_place_cpu_target_tracks_daily_cycle():
    simulation = SeriesSimulation(UpdateMethod.IN_PLACE)
    simulation.add_usage(5 * DAY_S, cpu=add_noise(compute_daily_cycle))
    targets = simulation.collect_hourly_targets(24, cpu=add_noise(compute_daily_cycle, 1))
    next_peaks = compute_daily_cycle(HOUR_S * (np.arange(1, 25)[:, None] + np.arange(12) / 12)).max(axis=1)
    assert (targets[:, CPU] >= next_peaks).all()
    assert targets[:, CPU].mean() < 1.35 * 600


@parametrize_update_method
@pytest.mark.parametrize("cpu_scale", [0.03, 1])
def test_updater_applies_every_target_change(update_method, cpu_scale):
    """The backtest relies on this. In place, each resource is resized on its own; an eviction resizes both."""
    usage = {
        "cpu": add_noise(lambda times_s: cpu_scale * compute_daily_cycle(times_s) * times_s / DAY_S / 2),
        "memory": add_noise(lambda times_s: 200 * MIB * (1 + times_s / DAY_S)),
    }
    simulation, is_in_place = SeriesSimulation(update_method), update_method == UpdateMethod.IN_PLACE
    simulation.add_usage(2 * DAY_S + HOUR_S, **usage)
    targets = simulation.collect_hourly_targets(48, **usage)
    assert np.diff(targets, axis=0).any(axis=0).all()
    for old_target, new_target in pairwise(targets):
        is_changed = old_target != new_target
        is_applied = [
            bool(get_change_direction(resource, old_amount, new_amount, is_in_place=is_in_place))
            for resource, old_amount, new_amount in zip(("cpu", "memory"), old_target, new_target, strict=True)
        ]
        assert is_applied == is_changed.tolist() if is_in_place else any(is_applied) == is_changed.any()


@pytest.mark.parametrize("is_resized_jointly", [True, False])
def test_memory_change_moves_cpu_target_only_if_both_are_applied(is_resized_jointly):
    simulation = SeriesSimulation(is_resized_jointly=is_resized_jointly)
    simulation.add_usage(3 * DAY_S, cpu=120, memory=400 * MIB)
    old_target = simulation.add_usage(12 * DAY_S, cpu=100, memory=400 * MIB).target
    new_target = simulation.add_usage(2 * HOUR_S, cpu=100, memory=old_target[MEMORY] * 0.995).target
    assert new_target[MEMORY] > old_target[MEMORY]
    assert (new_target[CPU] != old_target[CPU]) == is_resized_jointly


def test_in_place_target_follows_small_container():
    simulation = SeriesSimulation(UpdateMethod.IN_PLACE)
    assert 20 < simulation.add_usage(3 * DAY_S, cpu=20).target[CPU] <= 22
    assert 14 < simulation.add_usage(DAY_S, cpu=14).target[CPU] <= 16


@pytest.mark.parametrize(("interval_hours", "is_covered"), [(3, True), (48, False)])
def test_cpu_burst_is_covered_only_if_frequent(interval_hours, is_covered):
    def compute_bursts(times_s):
        return np.where(times_s % (interval_hours * HOUR_S) // 900 == 1, 500, 100)

    assert (SeriesSimulation().add_usage(5 * DAY_S, cpu=compute_bursts).target[CPU] >= 500) == is_covered


@pytest.mark.parametrize("update_method", [UpdateMethod.EVICTION, UpdateMethod.MANUAL])
def test_eviction_and_manual_targets_cover_daily_peak(update_method):
    simulation = SeriesSimulation(update_method)
    simulation.add_usage(2 * DAY_S, cpu=add_noise(compute_daily_cycle))
    targets = simulation.collect_hourly_targets(48, cpu=add_noise(compute_daily_cycle, 1))
    assert count_changes(targets) == 0
    assert 1000 <= targets[0, CPU] <= 1250


@parametrize_update_method
@pytest.mark.parametrize("period_s", [600, 2 * HOUR_S, DAY_S])
def test_small_oscillation_does_not_change_target(update_method, period_s):
    def compute_oscillation(times_s):
        return np.where(times_s % period_s < period_s / 2, 100, 108)

    simulation = SeriesSimulation(update_method)
    simulation.add_usage(2 * DAY_S, cpu=compute_oscillation)
    targets = simulation.collect_hourly_targets(26, cpu=compute_oscillation)
    assert count_changes(targets) == 0
    assert 108 <= targets[0, CPU] <= 130


def test_target_is_stable_in_first_hour():
    simulation = SeriesSimulation(UpdateMethod.IN_PLACE)
    targets = np.array([simulation.add_usage(60, cpu=cpu, interval_s=60).target for cpu in [100, 108] * 25])
    assert count_changes(targets) == 0


def test_first_sample_sets_lower_bound():
    estimate = SeriesSimulation().add_usage(60, cpu=800, memory=GIB, interval_s=60)
    assert (estimate.target >= [800, GIB]).all()
    assert estimate.lower[MEMORY] > 400 * MIB
    assert (estimate.lower < [600, 800 * MIB]).all()  # One sample may be a start-up burst.


def test_short_history_prevents_scale_down():
    estimate = SeriesSimulation().add_usage(600, interval_s=60)
    assert not estimate.enough_data
    assert "too little data" in estimate.reason
    assert (estimate.upper > [1_000_000, 1024 * GIB]).all()


def test_upper_bound_narrows_with_history():
    simulation = SeriesSimulation()
    estimate_2h, estimate_6h, estimate_48h = (simulation.add_usage(hours * HOUR_S) for hours in (2, 4, 42))
    assert estimate_48h.enough_data and not estimate_6h.enough_data
    assert 2000 > estimate_2h.upper[CPU] > estimate_6h.upper[CPU] > estimate_48h.upper[CPU]
    assert estimate_2h.confidence < estimate_6h.confidence < 0.5 < estimate_48h.confidence < 1
    assert (estimate_48h.upper < [200, 400 * MIB]).all()


def test_first_day_bounds_are_wider_for_eviction():
    in_place_estimate, eviction_estimate = (
        SeriesSimulation(update_method).add_usage(3 * HOUR_S, cpu=1000)
        for update_method in (UpdateMethod.IN_PLACE, UpdateMethod.EVICTION)
    )
    assert 400 < eviction_estimate.lower[CPU] < 800 < in_place_estimate.lower[CPU]
    assert eviction_estimate.upper[CPU] > 1.5 * in_place_estimate.upper[CPU]


@pytest.mark.parametrize(("update_method", "within_s"), [(UpdateMethod.IN_PLACE, 600), (UpdateMethod.EVICTION, 3300)])
def test_cpu_spike_raises_target_within_hour(update_method, within_s):
    simulation = SeriesSimulation(update_method)
    initial_estimate = simulation.add_usage(3 * DAY_S)
    spike_estimate = simulation.add_usage(within_s, cpu=900, interval_s=60)
    assert spike_estimate.lower[CPU] > initial_estimate.target[CPU]
    assert spike_estimate.target[CPU] >= 900
    simulation.add_usage(HOUR_S - within_s, cpu=900, interval_s=60)
    assert (simulation.collect_hourly_targets(12, cpu=900)[:, CPU] >= 900).all()


def test_short_cpu_burst_raises_only_peak():
    simulation = SeriesSimulation()
    initial_estimate = simulation.add_usage(3 * DAY_S)
    simulation.add_usage(120, cpu=1500, interval_s=60)
    final_estimate = simulation.add_usage(DAY_S)
    assert (final_estimate.target == initial_estimate.target).all()
    assert 1500 <= final_estimate.peak[CPU] <= 1510


@pytest.mark.parametrize("period_s", [DAY_S, 7 * DAY_S])
def test_recurring_batch_changes_target_once(period_s):
    def compute_batch_usage(times_s):
        return np.where(times_s % period_s < HOUR_S, 1500, 100)

    simulation = SeriesSimulation()
    simulation.add_usage(7 * DAY_S)
    targets = []
    for _ in range(3):
        targets += [
            simulation.add_usage(HOUR_S, cpu=compute_batch_usage).target,
            simulation.add_usage(period_s - HOUR_S, cpu=compute_batch_usage).target,
        ]
    assert targets[0][CPU] >= 1500
    assert count_changes(np.array(targets)) == 0


def test_memory_spike_raises_target_immediately():
    simulation = SeriesSimulation()
    initial_estimate = simulation.add_usage(3 * DAY_S)
    final_estimate = simulation.add_usage(60, memory=500 * MIB, interval_s=60)
    assert final_estimate.target[MEMORY] > final_estimate.lower[MEMORY] > initial_estimate.target[MEMORY]
    assert 500 * MIB < final_estimate.target[MEMORY] < 620 * MIB
    simulation.add_usage(HOUR_S - 60)
    assert (simulation.collect_hourly_targets(20)[:, MEMORY] == final_estimate.target[MEMORY]).all()


@parametrize_update_method
def test_old_memory_spike_affects_only_peak(update_method):
    simulation = SeriesSimulation(update_method)
    simulation.add_usage(DAY_S)
    simulation.add_usage(300, memory=1100 * MIB)
    estimate = simulation.add_usage(10 * DAY_S)
    assert estimate.target[MEMORY] < 400 * MIB
    assert 1100 * MIB <= estimate.peak[MEMORY] <= 1110 * MIB


def test_weekly_memory_peak_stays_covered():
    def compute_weekly_peak(times_s):
        return np.where(times_s // DAY_S % 7 == 0, 800 * MIB, 200 * MIB)

    simulation = SeriesSimulation()
    simulation.add_usage(8 * DAY_S, memory=compute_weekly_peak, interval_s=HOUR_S)
    for _ in range(8):
        assert simulation.add_usage(DAY_S, memory=compute_weekly_peak, interval_s=HOUR_S).target[MEMORY] >= 800 * MIB


@parametrize_update_method
def test_memory_peak_on_every_third_day_stays_covered(update_method):
    def compute_peaks(times_s):
        return np.where(times_s // DAY_S % 3 == 0, 2 * GIB, 200 * MIB)

    simulation, usage = SeriesSimulation(update_method), {"memory": compute_peaks, "interval_s": HOUR_S}
    simulation.add_usage(10 * DAY_S, **usage)
    assert all(simulation.add_usage(DAY_S, **usage).target[MEMORY] >= 2 * GIB for _ in range(6))


@parametrize_update_method
def test_moderate_memory_peak_stays_covered_for_a_week(update_method):
    simulation = SeriesSimulation(update_method)
    simulation.add_usage(3 * DAY_S, memory=GIB, interval_s=HOUR_S)
    simulation.add_usage(HOUR_S, memory=1.4 * GIB)
    assert simulation.add_usage(7 * DAY_S, memory=GIB, interval_s=HOUR_S).target[MEMORY] >= 1.4 * GIB


def test_weekly_busy_day_stays_covered_after_two_weeks():
    def build_weekly_usage(base_usage):
        return lambda times_s: (
            np.where((times_s // DAY_S % 7 == 1) & (times_s % DAY_S >= 10 * HOUR_S), 3, 1) * base_usage
        )

    simulation, usage = (
        SeriesSimulation(),
        {"cpu": build_weekly_usage(300), "memory": build_weekly_usage(300 * MIB), "interval_s": HOUR_S},
    )
    simulation.add_usage(9 * DAY_S, **usage)
    targets = np.array([simulation.add_usage(6 * HOUR_S, **usage).target for _ in range(8 * 4)])
    assert (targets >= [900, 900 * MIB]).all()


def test_sustained_decrease_lowers_target():
    simulation = SeriesSimulation()
    simulation.add_usage(14 * DAY_S, cpu=1000, memory=2 * GIB, interval_s=HOUR_S)
    assert simulation.add_usage(10 * DAY_S, cpu=200, memory=500 * MIB, interval_s=HOUR_S).target[MEMORY] < 800 * MIB
    assert simulation.add_usage(4 * DAY_S, cpu=200, memory=500 * MIB, interval_s=HOUR_S).target[CPU] < 300


def test_oom_kill_without_samples_raises_memory_target():
    estimate = SeriesSimulation().add_oom_kill(limit=100 * MIB)
    assert 200 * MIB <= estimate.target[MEMORY] <= 256 * MIB
    assert not estimate.enough_data
    assert "OOM" in estimate.reason


def test_duplicate_oom_kills_count_once():
    simulation = SeriesSimulation()
    simulation.add_usage(3 * DAY_S, memory=400 * MIB)
    first_estimate = simulation.add_oom_kill(limit=512 * MIB, offset_s=DAY_S)
    assert first_estimate.target[MEMORY] > 1.2 * 512 * MIB
    assert simulation.add_oom_kill(limit=512 * MIB, offset_s=DAY_S).target[MEMORY] == first_estimate.target[MEMORY]
    for pod in range(20):
        assert simulation.add_oom_kill(f"web-{pod}", limit=512 * MIB).target[MEMORY] == first_estimate.target[MEMORY]


@parametrize_update_method
@pytest.mark.parametrize("history_s", [600, 3 * HOUR_S, 3 * DAY_S])
def test_oom_kill_of_one_replica_raises_memory_target(update_method, history_s):
    pods = {f"web-{index}": (100, 1000 * MIB) for index in range(20)}
    simulation = SeriesSimulation(update_method)
    initial_estimate = simulation.add_usage(history_s, pods=pods)
    assert simulation.add_oom_kill("web-7").target[MEMORY] > initial_estimate.target[MEMORY]


@pytest.mark.parametrize("history_s", [0, 600, 3 * DAY_S])
def test_oom_kill_does_not_raise_lower_bound(history_s):
    simulation = SeriesSimulation()
    if history_s:
        simulation.add_usage(history_s, memory=90 * MIB)
    for estimate in (
        simulation.add_oom_kill("web-1", limit=128 * MIB),
        simulation.add_usage(2 * HOUR_S, memory=90 * MIB),
    ):
        assert estimate.lower[MEMORY] <= 128 * MIB < 228 * MIB <= estimate.target[MEMORY]


def test_oom_target_expires_after_two_weeks():
    simulation = SeriesSimulation()
    simulation.add_usage(DAY_S, memory=400 * MIB, interval_s=HOUR_S)
    simulation.add_oom_kill(limit=GIB)
    assert simulation.add_usage(13 * DAY_S, memory=400 * MIB, interval_s=HOUR_S).target[MEMORY] > 1.2 * GIB
    expired_estimate = simulation.add_usage(2 * DAY_S, memory=400 * MIB, interval_s=HOUR_S)
    assert expired_estimate.target[MEMORY] < GIB < expired_estimate.peak[MEMORY]
    assert simulation.add_usage(14 * DAY_S, memory=400 * MIB, interval_s=6 * HOUR_S).peak[MEMORY] < 410 * MIB


def test_old_oom_kill_does_not_extend_history():
    killed_simulation, control_simulation = SeriesSimulation(), SeriesSimulation()
    killed_simulation.add_oom_kill(limit=GIB, offset_s=-40 * DAY_S)
    killed_simulation.now_s = control_simulation.now_s = HOUR_S - 180
    actual, expected = (
        simulation.add_usage(360, interval_s=60) for simulation in (killed_simulation, control_simulation)
    )
    assert not actual.enough_data
    assert actual.confidence == expected.confidence
    assert (actual.target == expected.target).all() and (actual.peak == expected.peak).all()


@parametrize_update_method
@pytest.mark.parametrize("interval_days", [1, 7, 31])
def test_cronjob_target_covers_peak_between_runs(update_method, interval_days):
    simulation = SeriesSimulation(update_method)
    for run_index in range(6):
        startup_estimate = simulation.add_usage(30, pods={f"job-{run_index}": (50, 20 * MIB)}, interval_s=15)
        assert run_index == 0 or startup_estimate.target[MEMORY] >= 800 * MIB
        simulation.add_usage(60, pods={f"job-{run_index}": (900, 800 * MIB)}, interval_s=15)
        simulation.now_s += interval_days * DAY_S - 90
        assert simulation.get_estimate().target[MEMORY] >= 800 * MIB
    assert simulation.get_estimate().enough_data


@parametrize_update_method
def test_short_daily_memory_peak_stays_covered(update_method):
    def compute_backup_usage(times_s):
        return np.where(times_s % DAY_S == 3 * HOUR_S, 800 * MIB, 50 * MIB)

    simulation = SeriesSimulation(update_method)
    simulation.add_usage(DAY_S, memory=compute_backup_usage, interval_s=60)
    assert (
        simulation.collect_hourly_targets(30, memory=compute_backup_usage, interval_s=60)[:, MEMORY] >= 800 * MIB
    ).all()


@parametrize_update_method
def test_target_covers_leader_among_standbys(update_method):
    pods = {f"web-{index}": (20, 200 * MIB) for index in range(30)} | {"leader": (1500, 2 * GIB)}
    simulation = SeriesSimulation(update_method)
    assert (simulation.add_usage(300, pods=pods).target >= [1500, 2 * GIB]).all()
    assert (simulation.collect_hourly_targets(50, pods=pods) >= [1500, 2 * GIB]).all()


def test_rollouts_do_not_grow_state():
    def get_state_bytes():
        tables = [*simulation.model.get_series_tables().values(), *simulation.model.get_instance_tables().values()]
        return sum(column.nbytes for table in tables for column in table.save(len(table)).values())

    simulation, state_sizes = SeriesSimulation(), []
    for rollout in range(1000):
        instances = simulation.model.get_or_add_instances(
            [("shop/web", f"web-{rollout}-{index}", "app") for index in range(3)]
        )
        simulation.model.add_samples(instances, *np.full((3, 3), [[START_S + 60.0 * rollout], [100], [200 * MIB]]))
        simulation.model.delete_instances(instances)
        if rollout in (0, 999):
            state_sizes.append(get_state_bytes())
    assert state_sizes[1] <= 1.1 * state_sizes[0]


@parametrize_update_method
def test_target_is_independent_of_sampling_interval(update_method):
    samples_15s = np.random.default_rng(3).lognormal(0, 0.5, 3 * DAY_S // 15) * compute_daily_cycle(
        np.arange(0, 3 * DAY_S, 15)
    )
    targets = []
    for interval_s in (15, 60, 300):
        means = samples_15s.reshape(-1, interval_s // 15).mean(axis=1)
        targets.append(
            SeriesSimulation(update_method)
            .add_usage(3 * DAY_S, cpu=lambda _, means=means: means, interval_s=interval_s)
            .target
        )
    assert np.allclose(targets, targets[0], rtol=0.025)


@parametrize_update_method
def test_target_increases_with_safety(update_method):
    usage = [(safety, add_noise(500, sigma=0.2), add_noise(GIB, sigma=0.1)) for safety in (0.5, 1, 2)]
    targets = [
        SeriesSimulation(update_method, safety).add_usage(2 * DAY_S, cpu, memory).target
        for safety, cpu, memory in usage
    ]
    assert (np.diff(targets, axis=0) > 0).all()


@pytest.mark.parametrize(("cpu", "memory"), [(0, 0), (1e14, 1e14), (np.nan, GIB), (500, np.nan)])
@parametrize_update_method
def test_extreme_or_missing_amounts_give_valid_target(update_method, cpu, memory):
    with np.errstate(all="raise", under="ignore"):
        estimate = SeriesSimulation(update_method).add_usage(25 * HOUR_S, cpu, memory)
    assert (estimate.target >= [10, 100 * MIB]).all()
    assert estimate.enough_data == (not np.isnan(cpu + memory))


def test_empty_series_has_no_lower_bound_or_peak():
    estimate = SeriesSimulation().get_estimate()
    assert not estimate.enough_data
    assert not estimate.lower.any() and not estimate.peak.any()


def test_seeded_history_is_used_and_exported():
    distribution = np.array([400.0, 500]), np.array([0.7, 0.3]), np.array([900.0 * MIB, GIB]), np.array([0.5, 0.5])
    simulation = SeriesSimulation()
    simulation.model.get_or_add_algorithm("adaptive").seed(0, History(START_S - 7 * DAY_S, START_S - 60, *distribution))
    simulation.model.extend_time_range(np.array([0, 0]), np.array([START_S - 7 * DAY_S, START_S - 60]))
    for estimate in (simulation.get_estimate(), simulation.add_usage(2 * HOUR_S, cpu=50)):
        assert estimate.enough_data
        assert (estimate.target >= [500, GIB]).all() and (estimate.target <= [650, 1.3 * GIB]).all()
    vpa_target = simulation.model.compute_estimates(simulation.series, START_S + simulation.now_s, "vpa").target[0]
    assert (vpa_target >= [500, GIB]).all() and (vpa_target <= [650, 1.3 * GIB]).all()
