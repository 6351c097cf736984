"""Mechanisms that the faults of several components share."""

import contextlib
import time

from tests.faults.supervisor import TIMEOUT_S
from tests.harness.waiting import wait_until

LEASE_DURATION_S = 15


@contextlib.contextmanager
def set_temporarily(target, name, value=True):
    """Set the attribute `name` of `target` to `value` within the context, and to None afterwards."""
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, None)


def intercept_request(run, interceptor, trigger=lambda: None):
    """Install `interceptor`, call `trigger`, wait for a matching request, and return the name of its process."""
    run.api_proxy.interceptor = interceptor
    trigger()
    try:
        return interceptor.caller_future.result(TIMEOUT_S)
    except TimeoutError:
        raise AssertionError(f"the evictor sent no matching request within {TIMEOUT_S} s") from None


def resume_after_lease_expiry(run, name, service):
    """Resume the suspended process `name` after its lease has expired and a standby, if any, has become the leader."""
    time.sleep(LEASE_DURATION_S + 1)
    if standby_names := [other_name for other_name in run.supervisor.list_process_names(service) if other_name != name]:
        leader_series = f'trimtab_leader{{component="{service}"}}'
        wait_until(
            lambda: run.supervisor.read_gauge(standby_names[0], leader_series),
            TIMEOUT_S,
            description=f"{standby_names[0]} is the leader",
            interval_s=0.5,
        )
        time.sleep(3)
    run.supervisor.processes[name].resume()


def elect_skewed_leader(run, service, skew_s):
    """Transfer the leadership of `service` to a standby whose clock is offset by `skew_s`."""
    leader = run.supervisor.wait_for_leader(service)
    standby = next(name for name in run.supervisor.list_process_names(service) if name != leader)
    with run.supervisor.skew_clock(standby, skew_s), run.supervisor.stop_temporarily(leader, is_graceful=True):
        run.supervisor.wait_for_leader(service)
        time.sleep(5)
