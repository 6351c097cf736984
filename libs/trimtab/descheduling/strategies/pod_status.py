"""The base of the strategies that evict a pod for its age or its status, wherever it runs."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

from trimtab.api.objects import ContainerState, Pod, WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.descheduling.pod_strategy import PodStrategy, PodViolation
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.descheduling.strategy import PlannedRemoval


class StatusMatch(NamedTuple):
    since_s: float
    reason: str
    rank: float
    is_failure: bool = False  # Whether it is a fault if the replacement matches too, even while it is Ready.


class PodStatusStrategy(PodStrategy):
    """A subclass only matches one pod against one profile."""

    changes_placement: ClassVar[bool] = False

    @abstractmethod
    def match_pod(self, pod: Pod, profile: DeschedulerProfile) -> StatusMatch | None:
        """Return from when `pod` matches `profile` if its status stays as it is, or `None` if it never does."""

    def find_violations(self, workload: WorkloadId, now_s: float) -> Iterator[PodViolation]:
        for pod in self._view.list_workload_pods(workload):
            if self.may_match(pod) and (violation := self._find_pod_violation(pod, now_s)):
                yield violation

    def may_match(self, pod: Pod) -> bool:
        """A cheap filter that runs before `match_pod`."""
        return True

    def compute_expiry_s(self, workload: WorkloadId, now_s: float) -> float:
        pods = filter(self.may_match, self._view.list_workload_pods(workload))
        times_s = (match.since_s for pod in pods for _, match in self._list_matches(pod))
        return min((time_s for time_s in times_s if time_s > now_s), default=math.inf)

    def is_status_relevant(self, pod: Pod) -> bool:
        return self.may_match(pod) and bool(self._list_matches(pod))

    def plan_removal(self, pod: Pod, now_s: float) -> PlannedRemoval | None:
        violation = self._find_pod_violation(pod, now_s) if pod.is_terminal and self.may_match(pod) else None
        if violation is None or isinstance(self.check_violation(violation, now_s), Refusal):
            return None
        return PlannedRemoval(self._view.get_workload_id(pod), pod, violation.reason, self.name)

    def _list_matches(self, pod: Pod) -> list[tuple[DeschedulerProfile, StatusMatch]]:
        profiles = self.list_selecting_profiles(pod)
        return [(profile, match) for profile in profiles if (match := self.match_pod(pod, profile))]

    def _find_pod_violation(self, pod: Pod, now_s: float) -> PodViolation | None:
        if not (matches := [(profile, match) for profile, match in self._list_matches(pod) if match.since_s <= now_s]):
            return None
        match, profiles = matches[0][1], [profile for profile, _ in matches]
        is_pod_failing = not pod.is_terminal and (match.is_failure or not pod.ready)
        refusal = _check_oom_loop(pod) if is_pod_failing else None
        return PodViolation(
            pod, profiles, match.reason, refusal=refusal, rank=match.rank, is_pod_failing=is_pod_failing
        )


def list_container_states(pod: Pod, *, includes_init: bool, includes_ephemeral: bool = False) -> list[ContainerState]:
    """Return the states of the waiting and terminated containers. Without details, only the former are known."""
    if pod.status_details:
        states: Iterable[ContainerState] = pod.status_details.container_states
    else:
        states = (
            ContainerState("app" if is_app_container(pod, status.name) else "init", status.waiting_reason)
            for status in pod.container_statuses
            if status.waiting_reason
        )
    is_included = {"app": True, "init": includes_init, "ephemeral": includes_ephemeral}
    return [state for state in states if is_included[state.role]]


def is_app_container(pod: Pod, name: str) -> bool:
    return any(container.name == name and container.role == "app" for container in pod.spec.containers)


def get_status_reason(pod: Pod) -> str:
    return pod.status_details.reason if pod.status_details else ""


def _check_oom_loop(pod: Pod) -> Refusal | None:
    for status in pod.container_statuses:
        if status.oom_killed_s is not None and not status.is_oom_inferred:
            remedy = "it needs more memory, which a VPA object or the label trimtab.io/update-mode lets Trimtab set"
            reason = f"container {status.name} was OOM-killed, as a replacement of the same size would be; {remedy}"
            return Refusal(RefusalCode.OOM_LOOP, reason, pod.name)
    return None
