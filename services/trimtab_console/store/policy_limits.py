"""Finds the settings of a resource policy that keep a request from following its container's usage."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from trimtab.api import annotations
from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.objects import RESOURCES, Container, ResourceName
from trimtab.autoscaling.implicit_vpa import ImplicitVpa
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES
from trimtab_console.formatters import format_amount
from trimtab_console.store.usage_history import CurrentUsage

_RECOMMENDATION_TOLERANCE = 1.1  # A request within this factor of the uncapped target is not far from it.
_MAX_USAGE_HEADROOM = 2.0  # Without a recommendation, a request over this multiple of usage is far from it.
# By status code: the field of a VPA object, and the annotation that replaces it under the update-mode label.
POLICY_SETTINGS = {
    "min-allowed": ("minAllowed", annotations.MIN_ALLOWED),
    "max-allowed": ("maxAllowed", annotations.MAX_ALLOWED),
    "controlled-resources": ("controlledResources", annotations.CONTROLLED_RESOURCES),
    "container-off": ("container mode Off", ""),
}


class PolicyLimit(NamedTuple):
    code: str  # a key of `POLICY_SETTINGS`
    setting: str
    description: str  # a clause
    is_short: bool  # The request is below what the container needs.
    is_excessive: bool


def list_policy_limits(
    vpa: VerticalPodAutoscaler | None,
    containers: Iterable[Container],
    recommendations: Mapping[str, ContainerRecommendation],
    usage: Mapping[str, CurrentUsage],
) -> list[PolicyLimit]:
    """Return one entry for each request in `containers` that `vpa` caps or excludes."""
    if vpa is None or not vpa.container_policies:
        return []
    return [
        limit
        for container in containers
        for resource in RESOURCES
        for limit in _find_limits(
            vpa, container, resource, recommendations.get(container.name), usage.get(container.name)
        )
    ]


def _find_limits(
    vpa: VerticalPodAutoscaler,
    container: Container,
    resource: ResourceName,
    recommendation: ContainerRecommendation | None,
    usage: CurrentUsage | None,
) -> Iterator[PolicyLimit]:
    policy, request = vpa.get_container_policy(container.name), container.requests.get_amount(resource) or 0
    subject = f"the {RESOURCE_DISPLAY_NAMES[resource]} request of container {container.name}"

    def build_limit(code: str, predicate: str, *, is_short: bool, is_excessive: bool) -> PolicyLimit:
        field_name, annotation = POLICY_SETTINGS[code]
        setting = annotation if isinstance(vpa, ImplicitVpa) else field_name
        return PolicyLimit(code, setting, f"{setting} {predicate}", is_short, is_excessive)

    if policy.is_off or resource not in policy.controlled_resources:
        predicate = f"leaves {subject} {f'at {format_amount(resource, request)}' if request else 'unset'}"
        used = usage and (usage.cpu_millicores if resource == "cpu" else usage.memory_bytes)
        yield build_limit(
            "container-off" if policy.is_off else "controlled-resources",
            predicate if used is None else f"{predicate}, and it uses {format_amount(resource, used)}",
            is_short=used is not None and used > request,
            is_excessive=used is not None and request > _MAX_USAGE_HEADROOM * used,
        )
    elif recommendation and (uncapped := recommendation.uncapped_target.get_amount(resource)):
        bound = policy.clamp_amount(resource, uncapped)
        if bound != uncapped:
            is_capped = bound < uncapped
            yield build_limit(
                "max-allowed" if is_capped else "min-allowed",
                f"keeps {subject} at {format_amount(resource, bound)} or {'less' if is_capped else 'more'}, "
                f"and it needs {format_amount(resource, uncapped)}",
                is_short=is_capped and uncapped > _RECOMMENDATION_TOLERANCE * request,
                is_excessive=not is_capped and request > _RECOMMENDATION_TOLERANCE * uncapped,
            )
