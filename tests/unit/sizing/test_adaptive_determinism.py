"""The adaptive algorithm's state depends only on each series' own samples."""

import numpy as np
import pytest

from tests.support.series_simulation import START_S
from trimtab.sizing.algorithm import Tuning, UpdateMethod
from trimtab.sizing.model import SizingModel
from trimtab.sizing.snapshot import restore_model, save_model
from trimtab.units import HOUR_S, MIB


def generate_irregular_columns(seed):
    """Return six workloads of three replicas with clock skew, gaps, bursts and OOM kills, in arrival order."""
    rng = np.random.default_rng(seed)
    instance, time_s = np.tile(np.arange(18), 700), START_S + 150.0 * np.arange(700).repeat(18)
    time_s += rng.uniform(-400, 400, 18)[instance]
    cpu, memory = (scale * (1 + instance) * rng.lognormal(0, 0.7, len(instance)) for scale in (30, 40 * MIB))
    cpu[rng.random(len(cpu)) < 0.1] = np.nan
    oom_requests = np.where(rng.random(len(cpu)) < 0.001, 300 * MIB, np.nan)
    return [
        column[(time_s // 7000 + instance // 3) % 5 != 0] for column in (instance, time_s, cpu, memory, oom_requests)
    ]


def build_model(columns, batch_boundaries=(), after_batch=lambda model, now_s: model):
    model = SizingModel()
    model.get_or_add_instances([(f"w{index // 3}", f"p{index}", "app") for index in range(18)])
    model.set_tuning(np.arange(0, 6, 2), Tuning(update_method=UpdateMethod.IN_PLACE))
    for batch in zip(*(np.split(column, batch_boundaries) for column in columns), strict=True):
        model.add_samples(*batch)
        model = after_batch(model, batch[1].max())
    return model


def get_series_state(model, series=slice(None)):
    return {
        name: column[series].tolist() for name, column in model.get_or_add_algorithm("adaptive").series.save(6).items()
    }


@pytest.mark.parametrize("seed", range(2))
def test_batching_estimates_and_restarts_do_not_change_state(seed):
    def estimate_and_restore(model, now_s):
        model.compute_estimates(np.arange(6), now_s + HOUR_S)
        restored_model = restore_model(save_model(model, set()), "adaptive", 1.0)[0]
        restored_model.set_tuning(np.arange(0, 6, 2), Tuning(update_method=UpdateMethod.IN_PLACE))
        return restored_model

    columns = generate_irregular_columns(seed)
    batch_boundaries = np.unique(np.random.default_rng(seed).integers(1, len(columns[0]), 40))
    assert get_series_state(build_model(columns, batch_boundaries, estimate_and_restore)) == get_series_state(
        build_model(columns)
    )


def test_series_are_independent():
    columns = generate_irregular_columns(2)
    shared_model = build_model(columns)
    for series in (0, 5):
        isolated_model = build_model([column[columns[0] // 3 == series] for column in columns])
        assert get_series_state(isolated_model, series) == get_series_state(shared_model, series)
