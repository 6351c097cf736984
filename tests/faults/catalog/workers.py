"""Faults of the services that have no leader election."""

import time

from tests.faults.supervisor import TIMEOUT_S
from tests.faults.topic_client import PARTITION_COUNT
from tests.harness.waiting import wait_until

_WORKERS = ("recommender", "updater", "topology", "admission", "reporter")


def _choose_worker(run, rng):
    """Return the name of a random worker. One admission replica always stays ready, as its PDB would ensure."""
    name = rng.choice(run.supervisor.list_process_names(rng.choice(_WORKERS)))
    if name in (replicas := run.supervisor.list_process_names("admission")):
        run.supervisor.wait_until_ready(*replicas)
    return name


def kill_worker(run, rng):
    run.supervisor.kill(_choose_worker(run, rng))


def restart_worker(run, rng):
    with run.supervisor.stop_temporarily(_choose_worker(run, rng), is_graceful=True):
        time.sleep(rng.uniform(0, 3))


def freeze_worker(run, rng):
    with run.supervisor.suspend_temporarily(_choose_worker(run, rng)):
        time.sleep(rng.uniform(1, 8))


def skew_worker(run, rng):
    name = _choose_worker(run, rng)
    # A recommender rejects samples that are over five minutes in the future.
    skew_s = 120 if name in run.supervisor.list_process_names("recommender") else 1200
    with run.supervisor.skew_clock(name, rng.choice([-skew_s, skew_s])):
        time.sleep(3)


def freeze_partition_owner(run, rng):
    """Suspend a recommender until its successor has saved newer snapshots, so that it resumes with stale state."""

    def list_snapshot_offsets():
        return [
            max((snapshot.offset for snapshot in run.snapshots.list_snapshots(partition)), default=0)
            for partition in range(PARTITION_COUNT)
        ]

    run.supervisor.wait_until_ready(*run.supervisor.list_process_names("recommender"))
    with run.supervisor.suspend_temporarily(run.supervisor.wait_for_partition_owner("recommender")):
        expected_offsets = [
            len(run.topics.read_samples(partition)) and run.topics.read_samples(partition)[-1].offset + 4
            for partition in range(PARTITION_COUNT)
        ]
        wait_until(
            lambda: all(map(int.__ge__, list_snapshot_offsets(), expected_offsets)),
            TIMEOUT_S,
            description="the other recommender saves every partition",
            interval_s=1,
        )
