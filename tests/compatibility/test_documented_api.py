"""Code written against the docs of release 0.1.0 still runs. It is stored in strings, which refactoring tools skip."""

import json
import sys
from operator import attrgetter

from tests.compatibility.serialized_names import run_command
from tests.replay.conftest import replay  # noqa: F401

PLUGIN_SOURCE = """
import numpy as np

from trimtab.sizing.algorithm import Algorithm, Estimates
from trimtab.sizing.table import Column


class Peak(Algorithm):
    series_columns = {"peak": Column(shape=(2,))}  # millicores and bytes

    def observe(self, samples):
        used = np.column_stack([samples.cpu_millicores, samples.memory_bytes])
        np.fmax.at(self.series["peak"], samples.series, used)

    def estimate(self, series, now_s):
        peak = self.series["peak"][series].astype(np.int64)
        target = peak * 6 // 5
        sure = np.ones(len(series))
        return Estimates(target, peak, 2 * target, peak, sure, sure > 0, lambda row: "the peak plus 20%")
"""


def test_documented_algorithm_plugin_runs(tmp_path, monkeypatch):
    (tmp_path / "released_plugin.py").write_text(PLUGIN_SOURCE)
    (metadata_directory := tmp_path / "released_plugin-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: released-plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[trimtab.algorithms]\npeak = released_plugin:Peak\n")
    (usage_path := tmp_path / "usage.csv").write_text("time,workload,cpu_cores,memory_bytes\n0,web,0.5,1000000000\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    document = json.loads(run_command("recommend", usage_path, "--algorithm", "peak", "-o", "json"))

    (sizes,) = document["recommendations"]["web"].values()
    assert sizes["target"] == {"cpu_millicores": 600, "memory_bytes": 1_200_000_000}


def test_replay_fixture_keeps_documented_attributes(replay):  # noqa: F811
    result = replay("skewed-zones-v1.jsonl.gz", **dict.fromkeys(["rebalance"], True))
    assert all(attrgetter("recommendations", "violations", "actions", "view")(result))
    assert "" in map(attrgetter("code"), attrgetter("actions")(result))
