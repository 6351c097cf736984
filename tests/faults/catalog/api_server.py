"""Faults of the Kubernetes API server."""

import time

from tests.faults.catalog.injection import set_temporarily


def restart_api_server(run, rng):
    run.cluster.apiserver.restart()


def throttle_api(run, rng):
    with set_temporarily(run.api_proxy, "is_throttling"):
        time.sleep(rng.uniform(2, 14))


def hang_api(run, rng):
    with set_temporarily(run.api_proxy, "should_hang", lambda request: True):
        time.sleep(rng.uniform(8, 20))


def hang_watches(run, rng):
    """Block only the watches, so that the view becomes stale while every other request succeeds."""
    with set_temporarily(run.api_proxy, "should_hang", lambda request: request.query.get("watch")):
        time.sleep(rng.uniform(8, 20))


def expire_watches(run, rng):
    run.api_proxy.watch_generation += 1


def expire_tokens(run, rng):
    run.supervisor.renew_tokens()
