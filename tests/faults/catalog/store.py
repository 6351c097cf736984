"""Faults of the object store and its snapshots."""

import time

from tests.faults.catalog.injection import set_temporarily


def _enable_store_fault(run, rng, flag_name):
    with set_temporarily(run.store_proxy, flag_name):
        time.sleep(rng.uniform(2, 6))


def disconnect_store(run, rng):
    _enable_store_fault(run, rng, "is_unreachable")


def fill_store(run, rng):
    _enable_store_fault(run, rng, "is_full")


def drop_store_responses(run, rng):
    _enable_store_fault(run, rng, "drops_responses")


def corrupt_snapshot(run, rng):
    with run.supervisor.stop_temporarily(*run.supervisor.list_process_names("recommender")):
        run.snapshots.corrupt_latest_snapshot(rng.randrange(run.partition_count), rng)


def block_directory(run, rng):
    """Replace the store's directory with a file. Without a durable intent, no pod may be disrupted."""
    directory, backup_directory = run.supervisor.store / "default", run.supervisor.store / "backup"
    with run.supervisor.suspend_temporarily("trimtab"):
        directory.rename(backup_directory)
        directory.touch()
    start_s = time.time()
    time.sleep(rng.uniform(8, 12))
    run.checker.forbid_disruptions("no durable intent", start_s + 6, time.time())
    with run.supervisor.suspend_temporarily("trimtab"):
        directory.unlink()
        backup_directory.rename(directory)
