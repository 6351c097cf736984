"""Each function starts the surge of `workload`, and calls `stop_evictor` at one step of it.

`stop_evictor` returns a context manager, within which the evictor is dead. Most steps are found by the API call that
the evictor is making, which the proxy drops, or forwards before or after the kill (see `Interceptor`).
"""

import contextlib

from tests.faults.catalog.injection import intercept_request
from tests.faults.proxies import Interceptor
from tests.faults.supervisor import TIMEOUT_S
from tests.harness.waiting import wait_until


def _kill_at_call(run, stop_evictor, trigger, method, matches_path, *, forward_delay_s):
    """Call `trigger`, and kill the evictor at its next `method` request whose path after `/pods/` matches."""

    def kill_evictor(_):
        with stop_evictor():
            pass

    def matches_request(request):
        return request.method == method and matches_path(request.path.partition("/pods/")[2])

    interceptor = Interceptor(kill_evictor, matches_request, forward_delay_s)
    intercept_request(run, interceptor, trigger)


def _kill_at_forward_call(run, workload, stop_evictor, method, *, forward_delay_s):
    def matches_path(path):
        return path.startswith(f"{workload.name}-")

    _kill_at_call(
        run, stop_evictor, lambda: workload.set_exempt(False), method, matches_path, forward_delay_s=forward_delay_s
    )


@contextlib.contextmanager
def _start_waiting_surge(workload):
    """Yield the name of the released pod, whose replacement is not Ready within the context."""
    with workload.keep_new_pods_unready():
        workload.set_exempt(False)
        yield workload.wait_for_surge()


def _kill_in_rollback(run, workload, stop_evictor, *, is_for_released_pod, forward_delay_s):
    """Make an exemption roll the surge back, and check that exactly the original pods survive."""
    original_names = workload.list_pod_names()
    with _start_waiting_surge(workload) as released_name:
        (pod_name,) = [released_name] if is_for_released_pod else workload.list_pod_names() - original_names
        _kill_at_call(
            run,
            stop_evictor,
            lambda: workload.set_exempt(True),
            "PATCH",
            pod_name.__eq__,
            forward_delay_s=forward_delay_s,
        )
    # The replacement now becomes Ready, so only the rollback's own patches make the ReplicaSet delete it.
    wait_until(workload.is_settled, TIMEOUT_S, description=f"{workload.name} is rolled back", interval_s=0.25)
    assert (names := workload.list_pod_names()) == original_names, f"{names} survived, expected {original_names}"
    workload.set_exempt(False)


def kill_before_intent(run, workload, stop_evictor):
    _kill_at_forward_call(run, workload, stop_evictor, "GET", forward_delay_s=None)


def kill_before_release(run, workload, stop_evictor):
    _kill_at_forward_call(run, workload, stop_evictor, "PATCH", forward_delay_s=None)


def kill_after_release(run, workload, stop_evictor):
    _kill_at_forward_call(run, workload, stop_evictor, "PATCH", forward_delay_s=0.0)


def kill_while_replacement_starts(run, workload, stop_evictor):
    with _start_waiting_surge(workload), stop_evictor():
        pass


def kill_before_eviction(run, workload, stop_evictor):
    _kill_at_forward_call(run, workload, stop_evictor, "POST", forward_delay_s=None)


def kill_after_eviction(run, workload, stop_evictor):
    _kill_at_forward_call(run, workload, stop_evictor, "POST", forward_delay_s=0.0)


def kill_and_delay_eviction(run, workload, stop_evictor):
    """The call arrives at about the time when the successor finishes the surge, or rolls it back."""
    _kill_at_forward_call(run, workload, stop_evictor, "POST", forward_delay_s=4.0)


def kill_before_rollback(run, workload, stop_evictor):
    _kill_in_rollback(run, workload, stop_evictor, is_for_released_pod=False, forward_delay_s=None)


def kill_before_label_is_restored(run, workload, stop_evictor):
    _kill_in_rollback(run, workload, stop_evictor, is_for_released_pod=True, forward_delay_s=None)


def kill_after_label_is_restored(run, workload, stop_evictor):
    _kill_in_rollback(run, workload, stop_evictor, is_for_released_pod=True, forward_delay_s=0.0)


def kill_and_roll_out(run, workload, stop_evictor):
    """The new revision is not Ready when the successor starts, so the released pod is still needed."""
    with _start_waiting_surge(workload) as released_name:
        with stop_evictor():
            workload.patch_deployment({"spec": {"template": {"metadata": {"annotations": {"revision": "2"}}}}})
        wait_until(
            lambda: (
                not any(
                    pod["metadata"]["name"] == released_name and not pod["metadata"].get("ownerReferences")
                    for pod in workload.list_pods()
                )
            ),
            TIMEOUT_S,
            description=f"the release of {released_name} has ended",
            interval_s=0.25,
        )


def kill_and_scale_up(run, workload, stop_evictor):
    with _start_waiting_surge(workload), stop_evictor():
        workload.replicas += 1
        workload.max_evictions += 1  # The webhook of an embedded process cannot size the new pod.
        workload.patch_deployment({"spec": {"replicas": workload.replicas}})


def kill_and_delete_owner(run, workload, stop_evictor):
    with _start_waiting_surge(workload), stop_evictor():
        workload.delete()


STEPS = (
    kill_before_intent,
    kill_before_release,
    kill_after_release,
    kill_while_replacement_starts,
    kill_before_eviction,
    kill_after_eviction,
    kill_and_delay_eviction,
    kill_before_rollback,
    kill_before_label_is_restored,
    kill_after_label_is_restored,
    kill_and_roll_out,
    kill_and_scale_up,
    kill_and_delete_owner,
)
