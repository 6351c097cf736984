import re
import sys
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import pytest

from trimtab.errors import InvalidInputError
from trimtab.sizing.model import SizingModel
from trimtab.sizing.recommendations import build_container_recommendations
from trimtab.sizing.snapshot import restore_model, save_model
from trimtab.sizing.usage import UsageColumns
from trimtab.units import GIB, MIB

ALGORITHMS = ["vpa", "adaptive"]
TESTS_DIRECTORY = Path(__file__).parents[2]
START_S = 1_767_225_600


def generate_irregular_usage(seed, row_count=1500):
    """Return three days of six instances, with duplicates, gaps, late rows and OOM kills."""
    rng = np.random.default_rng(seed)
    keys = [(workload, pod, "app") for workload in "ab" for pod in "123"]
    time_s = START_S + np.cumsum(rng.choice([0, 60, 600], row_count)) - rng.choice([0, 900], row_count, p=[0.95, 0.05])
    cpu, memory = (
        np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(mean, 0.5, row_count)) for mean in (6, 20)
    )
    oom_requests = np.where(rng.random(row_count) < 0.01, GIB, np.nan)
    return UsageColumns(keys, rng.integers(len(keys), size=row_count), time_s.astype(float), cpu, memory, oom_requests)


def list_recommendations(model, algorithm=None):
    series_indexes = model.get_or_add_series(sorted(model.series.index_by_key))
    return list(
        build_container_recommendations(model, series_indexes, model.series_metadata["last_s"].max(), algorithm)
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("seed", range(3))
def test_batching_and_restarts_do_not_change_results(algorithm, seed):
    usage, unbatched_model, batched_model = (
        generate_irregular_usage(seed),
        SizingModel(algorithm),
        SizingModel(algorithm),
    )
    usage.add_to_model(unbatched_model)
    batch_boundaries = [0, *sorted(np.random.default_rng(seed).integers(1500, size=25).tolist()), 1500]
    for start, stop in pairwise(batch_boundaries):
        usage.add_to_model(batched_model, start, stop)
        batched_model, _ = restore_model(save_model(batched_model, set()), algorithm, 1.0)
    assert list_recommendations(batched_model) == list_recommendations(unbatched_model)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_redelivered_samples_count_once(algorithm):
    time_s = START_S + 60.0 * np.arange(600)
    oom_requests = np.where(np.arange(600) == 590, GIB, np.nan)
    usage = UsageColumns(
        [("a", "1", "app")], np.zeros(600, int), time_s, time_s % 700, 100 * MIB + time_s % 999 * MIB, oom_requests
    )
    expected_model, redelivered_model = SizingModel(algorithm), SizingModel(algorithm)
    usage.add_to_model(expected_model)
    for start, stop in ((0, 400), (200, 600), (0, 600)):
        usage.add_to_model(redelivered_model, start, stop)
    assert list_recommendations(redelivered_model) == list_recommendations(expected_model)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reused_index_has_no_previous_state(algorithm):
    reused_model, new_model = SizingModel(algorithm), SizingModel(algorithm)
    generate_irregular_usage(1).add_to_model(reused_model)
    reused_model.delete_series(np.arange(2))
    for model in (reused_model, new_model):
        generate_irregular_usage(2).add_to_model(model)
    assert list_recommendations(reused_model) == list_recommendations(new_model)
    assert len(reused_model.instances.keys) == 6


def test_version_1_snapshot_is_restored():
    model, backfilled_namespaces = restore_model(
        (TESTS_DIRECTORY / "data" / "model-snapshot-v1.msgpack").read_bytes(), "adaptive", 1.0
    )
    assert backfilled_namespaces == {"shop"}
    (recommendation,) = list_recommendations(model, "vpa")
    assert (recommendation.target.cpu_millicores, recommendation.target.memory_bytes) == (2162, 1836551791)
    (recommendation,) = list_recommendations(model)
    assert recommendation.can_scale_down and GIB < recommendation.target.memory_bytes < 3 * GIB


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"version": 2, "series": "of another shape"}, "format version 2"),
        ({"algorithms": {"vpa": 9}}, "version 9 of the algorithm 'vpa'"),
        ({"algorithms": {"custom": 1}}, "'custom'; install it"),
        ({"keys_zstd": b"not zstd"}, "corrupt"),
    ],
)
def test_incompatible_snapshot_is_rejected(overrides, expected_message):
    snapshot = msgspec.msgpack.decode(save_model(SizingModel("vpa"), set()))
    with pytest.raises(InvalidInputError, match=expected_message):
        restore_model(msgspec.msgpack.encode(snapshot | overrides), "vpa", 1.0)


def test_documented_algorithm_loads_through_entry_point(tmp_path, monkeypatch):
    documentation = (TESTS_DIRECTORY.parent / "docs" / "recommend.md").read_text()
    (tmp_path / "my_sizing.py").write_text(re.search(r"```python\n(.*?)```", documentation, re.S)[1])
    (metadata := tmp_path / "my_sizing-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-sizing\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[trimtab.algorithms]\npeak = my_sizing:Peak\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    model = SizingModel("peak")
    model.add_samples(
        model.get_or_add_instances([("a", "1", "app")] * 2),
        np.array([1, 2]),
        np.array([500, 100]),
        np.array([100, np.nan]),
    )
    restored_model, _ = restore_model(save_model(model, set()), "peak", 1.0)
    assert msgspec.structs.astuple(list_recommendations(restored_model)[0].target) == (600, 120)


def test_unknown_algorithm_error_lists_choices():
    with pytest.raises(InvalidInputError, match="adaptive, vpa"):
        SizingModel("krr?")
