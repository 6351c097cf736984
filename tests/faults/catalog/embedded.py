"""Faults of the embedded process, which has no log from which to replay lost samples."""

import time

from tests.faults import snapshot_checker
from tests.faults.catalog.injection import intercept_request
from tests.faults.proxies import Interceptor, is_eviction
from tests.faults.supervisor import TIMEOUT_S
from tests.harness.waiting import wait_until


def _restart_and_check_history(run, is_graceful, max_loss_s):
    """Stop the process late in a snapshot interval, and check that at most `max_loss_s` of usage is lost."""

    def get_latest_snapshot_paths():
        return [snapshot.path for snapshot in run.snapshots.list_snapshots(0)[-1:]]

    initial_paths = get_latest_snapshot_paths()
    wait_until(lambda: get_latest_snapshot_paths() != initial_paths, TIMEOUT_S, description="a snapshot is saved")
    poll_count = len(run.api_proxy.poll_times_s) + run.snapshot_interval_s - 1
    wait_until(
        lambda: len(run.api_proxy.poll_times_s) >= poll_count, TIMEOUT_S, description="the metrics API is polled"
    )
    run.history_start_s = (
        run.history_start_s or snapshot_checker.get_sample_time_range_s(run.snapshots.list_snapshots(0)[-1])[0]
    )
    # The watcher polls again only after it has published the previous response.
    last_published_s = run.api_proxy.poll_times_s[-2]
    with run.supervisor.stop_temporarily("trimtab", is_graceful=is_graceful):
        first_sample_s, last_sample_s = snapshot_checker.get_sample_time_range_s(run.snapshots.list_snapshots(0)[-1])
    # Measure from the first lost poll: while the API server was throttling, no usage was read, so none was lost.
    lost_polls_s = [poll_s for poll_s in run.api_proxy.poll_times_s if last_sample_s < poll_s <= last_published_s]
    lost_s = last_published_s - lost_polls_s[0] + 1 if lost_polls_s else 0.0
    statistic = f"max usage lost to {'SIGTERM' if is_graceful else 'SIGKILL'} (s)"
    run.statistics[statistic] = max(run.statistics[statistic], lost_s)
    assert lost_s <= max_loss_s, f"{lost_s:.0f} s of usage were lost, expected at most {max_loss_s} s"
    assert first_sample_s == run.history_start_s, f"history starts at {first_sample_s}, expected {run.history_start_s}"


def terminate_embedded(run, rng):
    _restart_and_check_history(run, is_graceful=True, max_loss_s=0)


def kill_embedded(run, rng):
    # The 3 s allow for sample timestamps in whole seconds and for the duration of a save.
    _restart_and_check_history(run, is_graceful=False, max_loss_s=run.snapshot_interval_s + 3)


def _is_resize_eviction(request):
    return is_eviction(request) and request.path.split("/")[-2].startswith(("web", "guarded", "db"))


def terminate_during_eviction(run, rng):
    """Send SIGTERM during an eviction. The replacement is created seconds later, and must still be sized."""
    process = run.supervisor.processes["trimtab"]
    terminated_processes = []

    def terminate_process(_):
        terminated_processes.append(process.popen)
        process.popen.terminate()

    intercept_request(
        run,
        Interceptor(terminate_process, _is_resize_eviction, forward_delay_s=rng.uniform(1, 3), returns_response=True),
    )
    wait_until(lambda: terminated_processes[0].poll() is not None, TIMEOUT_S, description="the process exits")
    assert terminated_processes[0].returncode == 0


def kill_before_replacement(run, rng):
    intercept_request(run, Interceptor(run.supervisor.kill, _is_resize_eviction, forward_delay_s=0.1))


def skew_embedded(run, rng):
    start_s, skew_s = time.time(), rng.choice([-5, 5])
    with run.supervisor.skew_clock("trimtab", skew_s):
        time.sleep(10)
    run.checker.allow_clock_skew(skew_s, start_s, time.time())
