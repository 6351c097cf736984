"""One seeded round of the fault harness in each mode. `make soak` runs every fault."""

import pytest

from tests.faults.catalog import api_server, cluster, embedded, evictor, kafka, records, workers
from tests.faults.plans import SoakPlan
from tests.faults.soak import SoakRun
from tests.faults.surge import steps as surge_steps
from tests.faults.surge.run import SurgeSoakRun

# No assertion depends on the machine's speed, so the timeout allows for a heavily loaded one.
pytestmark = pytest.mark.timeout(900)

LAYOUT = {
    "leader-1": "watcher evictor",
    "leader-2": "watcher evictor",
    "recommender-1": "recommender",
    "recommender-2": "recommender",
    "others": "updater topology admission",
}


def run_one_round(layout, outage, *minor_faults):
    with SoakRun(SoakPlan(layout, (outage,), minor_faults, len(minor_faults), is_small=True), seed=1) as run:
        run.run_rounds(round_count=1)
        assert run.violations == []
        assert run.fault_counts.total() == 1 + len(minor_faults)
        assert run.statistics["disruptions checked on the watch"] >= run.statistics["evictions"] > 0
        return run.statistics


def test_kafka_mode_keeps_invariants_under_faults():
    def kill_and_pause(run, rng):
        evictor.kill_between_call_and_record(run, rng)
        cluster.pause_workload(run, rng)

    statistics = run_one_round(
        LAYOUT,
        kill_and_pause,
        *(workers.freeze_partition_owner, kafka.expire_samples, api_server.expire_tokens, records.forge_proposals),
        *(
            records.duplicate_samples,
            records.duplicate_recommendations,
            records.inject_invalid_samples,
            records.inject_malformed_records,
        ),
    )
    assert statistics["usage records compared"] > 0
    assert statistics["pods of sized workloads created during a pause"] > 0


@pytest.mark.extended
def test_embedded_mode_keeps_invariants_across_restarts():
    def cap_and_restart_twice(run, rng):
        cluster.cap_memory(run, rng)
        embedded.terminate_during_eviction(run, rng)
        embedded.terminate_embedded(run, rng)

    statistics = run_one_round(
        {"trimtab": ""}, cap_and_restart_twice, api_server.expire_watches, api_server.expire_tokens
    )
    assert statistics["max replacement delay of a capped workload (s)"] > 0


@pytest.mark.extended
def test_surge_keeps_availability_and_leaks_no_pod_across_kills():
    steps = (surge_steps.kill_before_eviction, surge_steps.kill_before_label_is_restored)
    with SurgeSoakRun(uses_kafka=False, seed=1, steps=steps) as run:
        run.run_rounds(round_count=1)
        assert run.violations == []
        assert run.statistics["evictions"] == run.fault_counts.total() == 4
        assert run.statistics["steered pods at the end"] > 0
