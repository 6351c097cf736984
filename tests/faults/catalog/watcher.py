"""Faults of the watcher."""

from tests.faults.catalog.injection import elect_skewed_leader, resume_after_lease_expiry


def kill_watcher(run, rng):
    run.supervisor.kill(run.supervisor.wait_for_leader("watcher"))


def freeze_watcher(run, rng):
    name = run.supervisor.wait_for_leader("watcher")
    run.supervisor.suspend(name)
    resume_after_lease_expiry(run, name, "watcher")


def skew_watcher(run, rng):
    elect_skewed_leader(run, "watcher", rng.choice([-60, 60]))
