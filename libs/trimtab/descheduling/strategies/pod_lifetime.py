"""PodLifeTime: replaces pods that are too old or in a given state, and removes those that have ended."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

from trimtab.api.objects import Pod
from trimtab.descheduling.plugin_arguments import ConditionFilter, PodLifeTimeArguments
from trimtab.descheduling.policy import DeschedulerProfile
from trimtab.descheduling.strategies.pod_status import (
    PodStatusStrategy,
    StatusMatch,
    get_status_reason,
    list_container_states,
)
from trimtab.units import format_duration


class PodLifeTimeStrategy(PodStatusStrategy):
    name: ClassVar[str] = PodLifeTimeArguments.PLUGIN
    removes_terminal_pods: ClassVar[bool] = True

    def is_status_relevant(self, pod: Pod) -> bool:
        return self.policy.reads_status_details and super().is_status_relevant(pod)

    def match_pod(self, pod: Pod, profile: DeschedulerProfile) -> StatusMatch | None:
        arguments = profile.get_arguments(PodLifeTimeArguments)
        if not arguments.owner_kinds.match_name(pod.owner.base_kind if pod.owner else ""):
            return None
        since_s, causes = -math.inf, []
        if (max_age_s := arguments.max_pod_life_time_seconds) is not None:
            since_s = pod.created_s + max_age_s + 1  # The age in whole seconds must be greater.
            causes.append(f"is older than {format_duration(max_age_s)}")
        if arguments.has_status_filter:
            if (status_causes := _match_states(pod, arguments)) is None:
                return None
            causes += status_causes
        if arguments.conditions:
            if (condition_match := min(_iter_condition_matches(pod, arguments.conditions), default=None)) is None:
                return None
            since_s = max(since_s, condition_match[0])
            causes.append(f"has the condition {condition_match[1]}")
        # With no time limit, a replacement that matches would be evicted at once, again and again.
        return StatusMatch(since_s, f"it {' and '.join(causes)}", pod.created_s, is_failure=since_s == -math.inf)


def _match_states(pod: Pod, arguments: PodLifeTimeArguments) -> list[str] | None:
    """Return how `pod` matches `states` and `exitCodes`, or `None` if it does not."""
    states = list_container_states(
        pod,
        includes_init=arguments.including_init_containers,
        includes_ephemeral=arguments.including_ephemeral_containers,
    )
    names = arguments.states.intersection((pod.phase, get_status_reason(pod), *(state.reason for state in states)))
    exit_codes = arguments.exit_codes.intersection(state.exit_code for state in states if state.role != "ephemeral")
    if (arguments.states and not names) or (arguments.exit_codes and not exit_codes):
        return None
    return [
        *(f"is in the state {name}" for name in sorted(names)[:1]),
        *(f"has the exit code {exit_code}" for exit_code in sorted(exit_codes)[:1]),
    ]


def _iter_condition_matches(pod: Pod, filters: Sequence[ConditionFilter]) -> Iterator[tuple[float, str]]:
    """Yield each condition of `pod` that matches one of `filters`, after the time from which it does."""
    for condition in pod.status_details.conditions if pod.status_details else ():
        for condition_filter in filters:
            if (
                condition_filter.type in ("", condition.type)
                and condition_filter.status in ("", condition.status)
                and condition_filter.reason in ("", condition.reason)
            ):
                description = f"{condition.type}={condition.status}"
                if (min_time_s := condition_filter.min_time_since_last_transition_seconds) is None:
                    yield -math.inf, description
                elif condition.changed_s is not None:
                    yield condition.changed_s + min_time_s, description
