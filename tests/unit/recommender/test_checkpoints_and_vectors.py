"""The recommender's import of VPA checkpoints, and its agreement with upstream's results."""

import numpy as np
import pytest
from msgspec.structs import astuple, replace

from tests.support import api_builders, vpa_vectors
from tests.support.api_builders import WEB
from tests.support.recommender_fixture import RecommenderFixture, build_vpa, build_web_objects
from trimtab.analysis.usage_files.reader import read_usage_file
from trimtab.api.objects import Workload
from trimtab.api.records import OomKill, UsageBatch
from trimtab.units import DAY_S, GIB

ALGORITHMS = ["vpa", "adaptive"]


def send_usage(recommender, usage, start, stop):
    recommender.now_s = usage.time_s[stop - 1]
    oom_kill_indexes = start + np.flatnonzero(usage.oom_request_bytes[start:stop] >= 0)
    for end in [*(oom_kill_indexes + 1).tolist(), stop]:
        keys = [usage.keys[index] for index in usage.instance[start:end]]
        names = [f"Deployment/{key[0]}" for key in keys], [key[1] for key in keys], [key[2] for key in keys]
        values = (column[start:end].tolist() for column in (usage.time_s, usage.cpu_millicores, usage.memory_bytes))
        recommender.send_record(UsageBatch("shop", *names, *values))
        if keys and (request := usage.oom_request_bytes[end - 1]) >= 0:
            workload, pod, container = keys[-1]
            recommender.send_record(
                OomKill(WEB._replace(name=workload), pod, container, usage.time_s[end - 1], int(request))
            )
        start = end


def get_published_json(recommender):
    recommender.run_cycle()
    return {
        workload.name: {
            recommendation.container: vpa_vectors.build_estimate_json(
                astuple(recommendation.target), astuple(recommendation.lower_bound), astuple(recommendation.upper_bound)
            )
            for recommendation in recommender.published.list_for_workload(workload)[0].containers
        }
        for workload in recommender.published.by_workload
    }


def assert_stages_match(recommender, case):
    usage, start = read_usage_file(vpa_vectors.VECTORS_DIRECTORY / f"{case}.csv.gz"), 0
    for workload, pod, _ in usage.keys:
        recommender.put_objects(Workload(workload_kind="Deployment", namespace="shop", name=workload))
        recommender.put_objects(
            api_builders.build_replica(pod, "a1", app=workload, template=api_builders.build_pod_spec())
        )
    for stage in vpa_vectors.load_expected_stages(case):
        stop = int(np.searchsorted(usage.time_s, stage["time"], "right"))
        send_usage(recommender, usage, start, stop)
        start = stop
        assert get_published_json(recommender) == stage["recommendations"]
        recommender.restart()


@pytest.mark.parametrize("case", vpa_vectors.CASES)
def test_streamed_results_match_upstream_across_restarts(case):
    assert_stages_match(RecommenderFixture(), case)


def build_diurnal_recommender(algorithm):
    target = WEB._replace(name="diurnal")
    checkpoint = replace(vpa_vectors.load_checkpoint(), namespace="shop")
    recommender = RecommenderFixture(
        checkpoint,
        build_vpa("diurnal", target=target),
        *api_builders.build_deployment("a1", app="diurnal"),
        algorithm=algorithm,
    )
    recommender.now_s = checkpoint.last_sample_s
    return recommender, target


def test_checkpoint_is_imported_once():
    recommender, _ = build_diurnal_recommender("vpa")
    assert get_published_json(recommender) == vpa_vectors.load_expected("checkpoint/loaded")["final"]["recommendations"]
    recommender.restart()
    assert_stages_match(recommender, "checkpoint/continued")


def test_adaptive_imports_checkpoint():
    recommender, target = build_diurnal_recommender("adaptive")
    recommendation = recommender.get_container_recommendation(target)
    assert recommendation.can_scale_down
    assert 1000 < recommendation.target.cpu_millicores < 3000
    assert GIB < recommendation.target.memory_bytes < 3 * GIB


@pytest.mark.parametrize(
    "overrides",
    [
        {"version": "v2", "first_sample_s": 1.7e9, "last_sample_s": 1.7e9},
        {"first_sample_s": 1.7e9, "last_sample_s": 4e9},
    ],
)
def test_invalid_checkpoint_is_skipped(overrides):
    recommender = RecommenderFixture(
        replace(vpa_vectors.load_checkpoint(), namespace="shop", vpa_name="web", **overrides),
        build_vpa(),
        *build_web_objects(),
    )
    recommender.simulate_usage()
    assert recommender.get_container_recommendation().target.cpu_millicores < 700


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_old_oom_kill_allows_checkpoint_import_but_not_scale_down(algorithm):
    checkpoint = replace(vpa_vectors.load_checkpoint(), namespace="shop", vpa_name="web")
    recommender = RecommenderFixture(build_vpa(), *build_web_objects(), algorithm=algorithm)
    recommender.now_s = checkpoint.last_sample_s
    recommender.send_oom_kill(GIB, killed_s=checkpoint.first_sample_s - 60 * DAY_S)
    assert not recommender.get_container_recommendation().can_scale_down
    recommender.put_objects(checkpoint)
    assert recommender.get_container_recommendation().target.cpu_millicores > 1000
