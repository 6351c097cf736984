"""How long a pod may take to become Ready, and how a failing start differs from a slow one."""

from trimtab.api.objects import ContainerStatus, Pod
from trimtab.cluster.view import ClusterView
from trimtab.units import HOUR_S

DEFAULT_STARTUP_S = 600.0  # also a Deployment's default progress deadline
# A brief unready period makes a pod's measured startup days long, and "no deadline" is written as 2**31 - 1.
_MAX_STARTUP_S = 6.0 * HOUR_S
_SIBLING_STARTUP_FACTOR = 2
_NORMAL_WAITING_REASONS = ("", "ContainerCreating", "PodInitializing")
_BLOCKED_START_TIMEOUT_S = 120.0  # until then, the pod may be waiting for a volume, the network or an image
_CRASH_LOOP_RESTARTS = 3  # fewer are common while a pod waits for its dependencies


def estimate_slow_startup_s(view: ClusterView, pod: Pod) -> float:
    """Return the expected maximum startup time of `pod`, or 0 if that does not exceed `DEFAULT_STARTUP_S`."""
    workload_id = view.get_workload_id(pod)
    workload = view.get_workload(workload_id)
    sibling_startups_s = (
        sibling.ready_since_s - sibling.started_s
        for sibling in view.list_workload_pods(workload_id)
        if sibling.ready_since_s is not None and sibling.started_s is not None
    )
    # The fastest sibling is the least likely to have been unready since its start.
    sibling_estimate_s = _SIBLING_STARTUP_FACTOR * min(sibling_startups_s, default=0.0)
    expected_s = max(
        sibling_estimate_s, pod.spec.startup_probe_timeout_s, workload.progress_deadline_s if workload else 0
    )
    return min(float(expected_s), _MAX_STARTUP_S) if expected_s > DEFAULT_STARTUP_S else 0.0


def find_waiting_reason(pod: Pod) -> str | None:
    """Return why the kubelet is not running a container of `pod`, unless it is starting normally."""
    blocked_statuses = (
        status for status in pod.container_statuses if status.waiting_reason not in _NORMAL_WAITING_REASONS
    )
    return next((f"container {status.name} is in {status.waiting_reason}" for status in blocked_statuses), None)


def find_crash_loop_reason(new_pod: Pod) -> str | None:
    crashing_statuses = (
        status for status in new_pod.container_statuses if status.restart_count >= _CRASH_LOOP_RESTARTS
    )
    return next(
        (f"container {status.name} has restarted {status.restart_count} times" for status in crashing_statuses), None
    )


def compute_start_deadline_s(status: ContainerStatus) -> float | None:
    """Return from when a blocked start counts as an OOM kill, or `None` if `status` shows no blocked start."""
    return None if status.start_blocked_s is None else status.start_blocked_s + _BLOCKED_START_TIMEOUT_S
