"""The benchmarks that need neither Kafka nor a control plane, at a small scale. Targets are not checked."""

import json
import sys

import pytest

from benchmarks.autoscalers import measure_autoscalers
from benchmarks.clusters import ClusterShape, GeneratedCluster
from benchmarks.large_workload import measure_convergence
from benchmarks.measurement import BenchmarkOptions, Measurement
from benchmarks.spread import measure_plan, measure_spread
from benchmarks.strategies import measure_strategies
from trimtab.api.annotations import UNREADABLE
from trimtab.kube.conversion import convert_dict

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
SMALL_SCALE_OPTIONS = BenchmarkOptions(scale=0.01)


def test_generated_objects_are_readable_with_unique_uids():
    cluster = GeneratedCluster(
        ClusterShape(has_vpas=True, has_anti_affinity=True, has_unique_labels=True).scale_by(SMALL_SCALE_OPTIONS.scale)
    )
    objects = [
        convert_dict(json.loads(text))
        for text in (*cluster.render_objects(), *cluster.render_objects(["VerticalPodAutoscaler"]))
    ]
    assert not [kube_object.name for kube_object in objects if UNREADABLE in kube_object.annotations]
    assert len({kube_object.uid for kube_object in objects}) == len(objects)


def test_spread_benchmark_plans_moves_unless_zone_is_full():
    notes = {measurement.name: measurement.note for measurement in measure_spread(SMALL_SCALE_OPTIONS)}
    assert notes.pop("One pass, third zone full") == "2 violations, 0 moves"
    assert set(notes.values()) == {"2 violations, 6 moves"}


def test_strategies_benchmark_plans_moves_in_every_shape():
    notes = {measurement.name: measurement.note for measurement in measure_strategies(SMALL_SCALE_OPTIONS)}
    # No spread move is possible here. LowNodeUtilization moves three pods off each of two overloaded nodes.
    assert notes.pop("Chart policy, third zone full") == "10 violations, 6 moves"
    assert set(notes.values()) == {"2 violations, 6 moves"}


@pytest.mark.extended
def test_large_workload_converges_with_fewest_evictions():
    final_skew, evictions, *_ = measure_convergence(ClusterShape(9, workload_count=1, replica_count=210))
    assert (final_skew.value, evictions.value) == (0, 70)


def test_plan_benchmark_reports_moves_of_subprocess():
    assert [measurement.note.endswith("6 moves") for measurement in measure_plan(SMALL_SCALE_OPTIONS)] == [True, True]


def test_autoscalers_benchmark_rewrites_every_status():
    cold_start, one_round = measure_autoscalers(SMALL_SCALE_OPTIONS)
    assert cold_start.value > 0 and one_round.note.startswith("100 status writes")


def test_measurement_is_formatted_with_target():
    line = str(Measurement("Pass", 0.9, "CPU s", maximum=0.8))
    assert line.split() == ["Pass", "0.9", "CPU", "s", "<=", "0.8", "MISSED"]
    assert not Measurement("Samples", 600_000, "per CPU s", minimum=500_000).is_off_target
