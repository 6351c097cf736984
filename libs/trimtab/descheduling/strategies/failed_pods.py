"""RemoveFailedPods: evicts pods in phase Failed, which need no replacement."""

from typing import ClassVar

from trimtab.api.objects import Pod
from trimtab.descheduling.plugin_arguments import FailedPodsArguments
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.descheduling.strategies.pod_status import (
    PodStatusStrategy,
    StatusMatch,
    get_status_reason,
    list_container_states,
)


class FailedPodsStrategy(PodStatusStrategy):
    name: ClassVar[str] = FailedPodsArguments.PLUGIN
    removes_terminal_pods: ClassVar[bool] = True

    def may_match(self, pod: Pod) -> bool:
        return pod.phase == "Failed"

    def match_pod(self, pod: Pod, profile: DeschedulerProfile) -> StatusMatch | None:
        arguments = profile.get_arguments(FailedPodsArguments)
        states = list_container_states(pod, includes_init=arguments.including_init_containers)
        reasons = [reason for reason in (get_status_reason(pod), *(state.reason for state in states)) if reason]
        if (
            (pod.owner and pod.owner.base_kind in arguments.exclude_owner_kinds)
            or (arguments.reasons and arguments.reasons.isdisjoint(reasons))
            or (arguments.exit_codes and arguments.exit_codes.isdisjoint(state.exit_code for state in states))
        ):
            return None
        reason = f"it has failed ({reasons[0]})" if reasons else "it has failed"
        return StatusMatch(pod.created_s + arguments.min_pod_lifetime_seconds, reason, rank=pod.created_s)
