import json

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support import vpa_vectors
from trimtab.analysis.usage_files.reader import read_usage_file
from trimtab.api.autoscaling import HistogramCheckpoint
from trimtab.errors import InvalidInputError
from trimtab.sizing.checkpoint import import_checkpoint
from trimtab.sizing.histogram import CPU_BUCKETS, MEMORY_BUCKETS
from trimtab.sizing.model import SizingModel


def get_estimates_json(model):
    estimates = model.compute_estimates(np.arange(len(model.series.keys)), 0)
    estimates_json = {}
    for index, (workload, container) in enumerate(model.series.keys):
        amounts = estimates.target[index], estimates.lower[index], estimates.upper[index]
        estimates_json.setdefault(workload, {})[container] = vpa_vectors.build_estimate_json(*amounts)
    return estimates_json


def assert_stages_match(model, case):
    usage, start = read_usage_file(vpa_vectors.VECTORS_DIRECTORY / f"{case}.csv.gz"), 0
    for stage in vpa_vectors.load_expected_stages(case):
        stop = int(np.searchsorted(usage.time_s, stage["time"], "right"))
        usage.add_to_model(model, start, stop)
        start = stop
        assert get_estimates_json(model) == stage["recommendations"]


@pytest.mark.parametrize("case", vpa_vectors.CASES)
def test_estimates_match_upstream(case):
    assert_stages_match(SizingModel("vpa"), case)


def test_checkpoint_import_matches_upstream():
    model = SizingModel("vpa")
    import_checkpoint(model, ("diurnal", "app"), vpa_vectors.load_checkpoint())
    assert get_estimates_json(model) == vpa_vectors.load_expected("checkpoint/loaded")["final"]["recommendations"]
    assert_stages_match(model, "checkpoint/continued")


def test_weights_match_upstream_exactly():
    model = SizingModel("vpa")
    read_usage_file(vpa_vectors.VECTORS_DIRECTORY / "02-diurnal.csv.gz").add_to_model(model)
    assert (
        model.algorithms["vpa"].cpu_histograms.total_weights[0]
        == vpa_vectors.load_checkpoint().cpu_histogram.total_weight
    )


def test_bucket_starts_match_upstream():
    expected_starts = json.loads((vpa_vectors.VECTORS_DIRECTORY / "bucket-starts.json").read_text())
    assert [CPU_BUCKETS.starts.tolist(), MEMORY_BUCKETS.starts.tolist()] == list(expected_starts.values())


def test_checkpoint_without_older_history_is_ignored():
    model = SizingModel("vpa")
    read_usage_file(vpa_vectors.VECTORS_DIRECTORY / "02-diurnal.csv.gz").add_to_model(model)
    import_checkpoint(model, ("diurnal", "app"), vpa_vectors.load_checkpoint())
    assert get_estimates_json(model) == vpa_vectors.load_expected("02-diurnal")["final"]["recommendations"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"version": "v2"},
        {"cpu_histogram": HistogramCheckpoint(0, 1, {176: 1})},
        {"memory_histogram": HistogramCheckpoint(0, -1, {3: 1})},
    ],
)
def test_invalid_checkpoint_error_names_checkpoint(overrides):
    with pytest.raises(InvalidInputError, match="diurnal-app"):
        import_checkpoint(SizingModel("vpa"), ("diurnal", "app"), replace(vpa_vectors.load_checkpoint(), **overrides))
