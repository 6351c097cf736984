"""Faults of the evictor, most of them at a chosen step of an eviction: intent, API call, record."""

import time

from tests.faults.catalog.injection import elect_skewed_leader, intercept_request, resume_after_lease_expiry
from tests.faults.proxies import Interceptor, is_pod_read


def kill_evictor(run, rng):
    run.supervisor.kill(run.supervisor.wait_for_leader("evictor"))


def kill_between_intent_and_call(run, rng):
    intercept_request(run, Interceptor(run.supervisor.kill, forward_delay_s=None))


def kill_between_call_and_record(run, rng):
    intercept_request(run, Interceptor(run.supervisor.kill))


def kill_and_delay_call(run, rng):
    intercept_request(run, Interceptor(run.supervisor.kill, forward_delay_s=rng.uniform(18, 24)))


def drop_call_response(run, rng):
    intercept_request(run, Interceptor(lambda _: None))


def freeze_evictor_before_intent(run, rng):
    interceptor = Interceptor(run.supervisor.suspend, is_pod_read, returns_response=True)
    resume_after_lease_expiry(run, intercept_request(run, interceptor), "evictor")


def freeze_evictor_during_call(run, rng):
    """Delay the call until the next leader has timed it out and resumed work."""
    interceptor = Interceptor(run.supervisor.suspend, forward_delay_s=rng.uniform(35, 45), returns_response=True)
    run.supervisor.processes[intercept_request(run, interceptor)].resume()


def freeze_evictor_before_record(run, rng):
    resume_after_lease_expiry(
        run, intercept_request(run, Interceptor(run.supervisor.suspend, returns_response=True)), "evictor"
    )


def skew_evictor_slightly(run, rng):
    start_s, skew_s = time.time(), rng.choice([-5, 5])
    elect_skewed_leader(run, "evictor", skew_s)
    run.checker.allow_clock_skew(skew_s, start_s, time.time())


def skew_evictor_far_ahead(run, rng):
    elect_skewed_leader(run, "evictor", 1200)
