"""Advances the canaries of labelled workloads, and watches their usage for OOM kills and throttling."""

import numpy as np
import structlog

from trimtab.api.canary import CanaryState, CanaryTrial
from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import OomKill, UsageBatch, WorkloadBaseline
from trimtab.autoscaling.canary import (
    find_unproven_requests,
    get_request,
    get_spec_requests,
    group_by_node_type,
    iter_requests,
)
from trimtab.autoscaling.canary_trial import TrialEvaluator, is_during_trial
from trimtab.autoscaling.implicit_vpa import ImplicitVpa
from trimtab.autoscaling.policy import find_workload_vpa
from trimtab.cluster.pod_resources import get_containers_by_name
from trimtab.cluster.sizing_groups import UNKNOWN_NODE_TYPE, get_daemon_node_type, list_group_members, list_group_pods
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.sizing.adaptive.usage_history import is_at_limit
from trimtab.workqueue import WorkQueue
from trimtab_recommender.retention import has_workload

log = structlog.get_logger()

_MIN_THROTTLED_SAMPLE_COUNT = 2  # Consecutive. A single one may be a warm-up burst.


class _WatchedTrial:
    def __init__(self, group: WorkloadId, trial: CanaryTrial) -> None:
        self.group, self.trial = group, trial
        self.throttled_times_s: dict[str, set[float]] = {}  # By container, since its last sample below the limit.


class CanaryTracker:
    """Enqueues a workload in `dirty_workloads` whenever its canaries may have to advance."""

    def __init__(self, view: ClusterView, settings: Settings, dirty_workloads: WorkQueue[WorkloadId]) -> None:
        self._view, self._settings, self._dirty_workloads = view, settings, dirty_workloads
        self._trials: dict[str, dict[str, _WatchedTrial]] = {}  # By namespace, then by pod name.
        self._reported_failures: dict[str, str] = {}  # By pod UID.

    def on_usage(self, body: UsageBatch | OomKill) -> None:
        if isinstance(body, OomKill):
            watched = self._trials.get(body.workload.namespace, {}).get(body.pod)
            if watched and is_during_trial(body.killed_s, watched.trial):
                self._report_failure(watched, "was OOM-killed")
        elif trials := self._trials.get(body.namespace):
            for index, pod_name in enumerate(body.pods):
                if watched := trials.get(pod_name):
                    self._observe_cpu(watched, body.containers[index], body.times_s[index], body.cpu_millicores[index])

    def is_affected_by(self, pod: Pod, baseline: WorkloadBaseline | None) -> bool:
        """Return whether a change to `pod` may advance a canary of `baseline`. It reads no other pod."""
        node_type = get_daemon_node_type(self._view, pod)
        state = next((state for state in (baseline.canaries if baseline else ()) if state.node_type == node_type), None)
        if state is None or pod.name in self._trials.get(pod.namespace, ()):
            return True
        requests = get_spec_requests(pod.spec)
        if requests == state.proven_requests:
            return False
        has_new_request = not all(get_request(state.proven_requests, key) for key, _ in iter_requests(requests))
        return has_new_request or bool(find_unproven_requests(requests, state))

    def watch_trials(self, previous: WorkloadBaseline | None, current: WorkloadBaseline | None) -> None:
        """Replace the trials of `previous` with those of `current`, which are baselines of one workload."""
        old_trials, new_trials = (
            {state.trial.pod: state.trial for state in baseline.canaries if state.trial} if baseline else {}
            for baseline in (previous, current)
        )
        if not (old_trials or new_trials) or (baseline := current or previous) is None:
            return
        trials = self._trials.setdefault(baseline.workload.namespace, {})
        for pod_name, trial in old_trials.items():
            if new_trials.get(pod_name) != trial:
                trials.pop(pod_name, None)
                self._reported_failures.pop(trial.pod_uid, None)
        for pod_name, trial in new_trials.items():
            trials.setdefault(pod_name, _WatchedTrial(baseline.workload, trial))
        if not trials:
            del self._trials[baseline.workload.namespace]

    def compute_states(self, baseline: WorkloadBaseline, now_s: float) -> tuple[CanaryState, ...]:
        """Return the successors of `baseline.canaries`. They are discarded once the label no longer applies."""
        group = baseline.workload
        newest_member = next(reversed(list_group_members(self._view, group)), group)
        vpa = find_workload_vpa(self._view, self._settings, newest_member)
        is_interrupted = vpa.validation_error if vpa else not has_workload(self._view, newest_member)
        if is_interrupted:
            return baseline.canaries
        if not isinstance(vpa, ImplicitVpa) or vpa.update_mode == "Off" or not self._settings.canary_duration_s:
            return ()
        pods_by_type = group_by_node_type(self._view, list_group_pods(self._view, group))
        states = {node_type: CanaryState(node_type=node_type) for node_type in pods_by_type or ("",)}
        states |= {state.node_type: state for state in baseline.canaries}
        states.pop(UNKNOWN_NODE_TYPE, None)
        evaluator = TrialEvaluator(self._view, self._settings.canary_duration_s, self._reported_failures, now_s)
        template_requests = {size.container: size.requests for size in baseline.sizes}
        new_states = []
        for node_type, state in sorted(states.items()):
            new_states.append(evaluator.advance_state(state, pods_by_type.get(node_type, []), template_requests))
            _log_failure(group, state, new_states[-1])
        check_times_s = (
            evaluator.compute_next_check_s(state, pods_by_type.get(state.node_type, [])) for state in new_states
        )
        self._dirty_workloads.set_timer(group, min(filter(None, check_times_s), default=None))
        return tuple(new_states)

    def _observe_cpu(self, watched: _WatchedTrial, container_name: str, time_s: float, cpu_millicores: float) -> None:
        trial = watched.trial
        if (
            trial.started_s is None
            or time_s < trial.started_s
            or not get_request(trial.requests, (container_name, "cpu"))
        ):
            return
        pod = self._view.get_namespace(watched.group.namespace).pods.get(trial.pod)
        container = get_containers_by_name(pod.spec).get(container_name) if pod else None
        limit = container.limits.cpu_millicores if container else None
        if not limit or not is_at_limit(np.array(cpu_millicores), np.array(limit)):
            watched.throttled_times_s.pop(container_name, None)
            return
        times_s = watched.throttled_times_s.setdefault(container_name, set())
        times_s.add(time_s)
        if len(times_s) >= _MIN_THROTTLED_SAMPLE_COUNT:
            self._report_failure(watched, "was throttled")

    def _report_failure(self, watched: _WatchedTrial, cause: str) -> None:
        self._reported_failures.setdefault(watched.trial.pod_uid, cause)
        self._dirty_workloads.enqueue_key(watched.group)


def _log_failure(group: WorkloadId, previous: CanaryState, current: CanaryState) -> None:
    if floor := next((floor for floor in current.floors if floor.retry_s and floor not in previous.floors), None):
        log.warning("canary failed", workload=str(group), cause=floor.cause)
