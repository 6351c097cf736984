"""RemovePodsHavingTooManyRestarts: replaces pods whose containers have restarted too often."""

import math
from typing import ClassVar

from trimtab.api.objects import Pod, WorkloadId
from trimtab.descheduling.plugin_arguments import RestartsArguments
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.descheduling.strategies.pod_status import PodStatusStrategy, StatusMatch, is_app_container


class RestartsStrategy(PodStatusStrategy):
    name: ClassVar[str] = RestartsArguments.PLUGIN

    def may_match(self, pod: Pod) -> bool:
        return bool(pod.container_statuses)

    def compute_expiry_s(self, workload: WorkloadId, now_s: float) -> float:
        return math.inf  # Time alone adds no restart.

    def match_pod(self, pod: Pod, profile: DeschedulerProfile) -> StatusMatch | None:
        arguments = profile.get_arguments(RestartsArguments)
        statuses = [
            status
            for status in pod.container_statuses
            if arguments.including_init_containers or is_app_container(pod, status.name)
        ]
        restart_count, threshold = sum(status.restart_count for status in statuses), arguments.pod_restart_threshold
        states = (pod.phase, *(status.waiting_reason for status in statuses))
        if restart_count < threshold or (arguments.states and arguments.states.isdisjoint(states)):
            return None
        reason = f"its containers have restarted {restart_count} times, and podRestartThreshold is {threshold}"
        return StatusMatch(-math.inf, reason, rank=-restart_count, is_failure=True)
