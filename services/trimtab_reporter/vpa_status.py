"""Computes the desired status of a VPA object, and whether it differs enough to be written."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from trimtab.api.autoscaling import Condition, ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.objects import RESOURCES, Pod
from trimtab.api.records import Recommendation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.policy import is_external_recommender
from trimtab.cluster.pod_resources import format_quantities
from trimtab.cluster.view import ClusterView

SIZE_HELD_BACK = "SizeHeldBack"
BOUNDS_TOLERANCE = 0.1
_QUANTITY_PATTERN = re.compile(r"[0-9][0-9.]*[A-Za-z]*")


class VpaStatus(NamedTuple):
    generation: int
    recommendations: tuple[ContainerRecommendation, ...]
    conditions: tuple[Condition, ...]

    @classmethod
    def from_vpa(cls, vpa: VerticalPodAutoscaler) -> "VpaStatus":
        return cls(vpa.observed_generation, vpa.recommendations, vpa.conditions)


def compute_desired_status(
    view: ClusterView,
    vpa: VerticalPodAutoscaler,
    current: VpaStatus,
    recommendation: Recommendation | None,
    refusal: Refusal | None,
    now_s: float,
) -> VpaStatus:
    namespace, target = view.get_namespace(vpa.namespace), vpa.target
    pods = namespace.list_workload_pods(target) if target else list(namespace.select_pods(vpa.selector))
    config_error = vpa.validation_error or _check_target(view, vpa, pods)
    recommendations = recommendation.containers if recommendation else ()
    if not recommendations and not config_error and current.generation in (0, vpa.generation):
        recommendations = current.recommendations  # Keep the stored ones until there is a recommendation.
    has_matching_pods = not config_error and any(pod.phase != "Pending" for pod in pods)
    since_s = {(condition.type, condition.status): condition.since_s for condition in current.conditions}
    conditions = tuple(
        replace(condition, since_s=since_s.get((condition.type, condition.status)) or now_s)
        for condition in _build_conditions(vpa, config_error, has_matching_pods, bool(recommendations), refusal)
    )
    return VpaStatus(vpa.generation, recommendations, conditions)


def build_external_status(current: VpaStatus, refusal: Refusal | None, now_s: float) -> VpaStatus:
    """Return another recommender's status, with our condition only while the cluster refuses its size."""
    conditions = tuple(condition for condition in current.conditions if condition.type != SIZE_HELD_BACK)
    if refusal and refusal.code == RefusalCode.SIZE_REFUSED:
        own_condition = next((condition for condition in current.conditions if condition.type == SIZE_HELD_BACK), None)
        added = Condition(SIZE_HELD_BACK, "True", convert_to_camel_case(refusal.code), refusal.reason, now_s)
        conditions = current.conditions if own_condition else (*conditions, added)
    return current._replace(conditions=conditions)


def _check_target(view: ClusterView, vpa: VerticalPodAutoscaler, pods: list[Pod]) -> str:
    if (target := vpa.target) is None:
        return ""
    workload = view.get_workload(target)
    if workload is None:
        hint = "for a custom kind, see --workload-kind"
        return "" if pods else f"{target.kind} {target.name} was not found in namespace {target.namespace} ({hint})"
    if (owner := view.get_workload_id(workload)) != target:
        return f"{target.kind} {target.name} belongs to {owner.kind} {owner.name}, which targetRef should name instead"
    return ""


def _build_conditions(
    vpa: VerticalPodAutoscaler,
    config_error: str,
    has_matching_pods: bool,
    has_recommendation: bool,
    refusal: Refusal | None,
) -> Iterator[Condition]:
    """Yield the conditions sorted by type, as upstream writes them."""
    no_pods = ("NoPodsMatched", "No running pod matches this object")
    if config_error:
        yield Condition("ConfigUnsupported", "True", "", config_error)
    if refusal and refusal.code == RefusalCode.INITIAL_DELAY:
        yield Condition("InitialDelayActive", "True", "", refusal.reason)
    if not has_matching_pods:
        yield Condition("NoPodsMatched", "True", *no_pods)
    if has_recommendation:
        yield Condition("RecommendationProvided", "True")
    else:
        no_usage = ("NoUsage", "No usage has been measured yet for a container that this object controls")
        yield Condition("RecommendationProvided", "False", *(no_usage if has_matching_pods else no_pods))
    if refusal:
        yield Condition(SIZE_HELD_BACK, "True", convert_to_camel_case(refusal.code), refusal.reason)
    if vpa.unknown_fields:
        names = ", ".join(f"spec.updatePolicy.{name}" for name in vpa.unknown_fields)
        yield Condition("UnknownFields", "True", "Ignored", f"Trimtab does not know, and ignores: {names}"[:1000])


def convert_to_camel_case(code: str) -> str:
    return code.title().replace("-", "")


def is_material_change(old_status: VpaStatus, new_status: VpaStatus) -> bool:
    """Ignore small changes of the bounds and of the quantities in a message, which occur with every sample."""
    return (
        old_status.generation != new_status.generation
        or len(old_status.recommendations) != len(new_status.recommendations)
        or any(map(_has_recommendation_changed, old_status.recommendations, new_status.recommendations))
        or (
            old_status.conditions != new_status.conditions
            and _get_comparison_key(old_status.conditions) != _get_comparison_key(new_status.conditions)
        )
    )


def _has_recommendation_changed(previous: ContainerRecommendation, current: ContainerRecommendation) -> bool:
    if (previous.container, previous.target, previous.uncapped_target) != (
        current.container,
        current.target,
        current.uncapped_target,
    ):
        return True
    return not all(
        math.isclose(before.get_amount(resource) or 0, after.get_amount(resource) or 0, rel_tol=BOUNDS_TOLERANCE)
        for before, after in ((previous.lower_bound, current.lower_bound), (previous.upper_bound, current.upper_bound))
        for resource in RESOURCES
    )


def _get_comparison_key(conditions: tuple[Condition, ...]) -> list[tuple[str, ...]]:
    return [
        (condition.type, condition.status, condition.reason, _QUANTITY_PATTERN.sub("", condition.message))
        for condition in conditions
    ]


def build_status_patch(vpa: VerticalPodAutoscaler, status: VpaStatus) -> list[dict[str, Any]]:
    """Return a JSON Patch that fails if `vpa` was replaced or edited, as it may then name another recommender."""
    recommendations = [_format_recommendation(container) for container in status.recommendations]
    fields = {
        "observedGeneration": status.generation,
        "recommendation": {"containerRecommendations": recommendations} if recommendations else {},
        "conditions": [_format_condition(container) for container in status.conditions],
    }
    return [
        {"op": "test", "path": "/metadata/uid", "value": vpa.uid},
        {"op": "test", "path": "/metadata/generation", "value": vpa.generation},
        *(
            _build_condition_patch(vpa, status)
            if is_external_recommender(vpa.recommender)
            else [{"op": "add", "path": "/status", "value": fields}]
        ),
    ]


def _build_condition_patch(vpa: VerticalPodAutoscaler, status: VpaStatus) -> list[dict[str, Any]]:
    """Add or remove our condition, and leave the rest of the status as its recommender wrote it."""
    path, types = "/status/conditions", [condition.type for condition in vpa.conditions]
    if SIZE_HELD_BACK in types:
        own_path = f"{path}/{types.index(SIZE_HELD_BACK)}"
        return [{"op": "test", "path": f"{own_path}/type", "value": SIZE_HELD_BACK}, {"op": "remove", "path": own_path}]
    added = [_format_condition(condition) for condition in status.conditions if condition.type == SIZE_HELD_BACK]
    return [
        {"op": "add", "path": f"{path}/-" if types else path, "value": condition if types else [condition]}
        for condition in added
    ]


def _format_recommendation(recommendation: ContainerRecommendation) -> dict[str, Any]:
    bounds = {
        "lowerBound": recommendation.lower_bound,
        "upperBound": recommendation.upper_bound,
        "uncappedTarget": recommendation.uncapped_target,
    }
    present = {name: quantities for name, amounts in bounds.items() if (quantities := format_quantities(amounts))}
    return {"containerName": recommendation.container, "target": format_quantities(recommendation.target), **present}


def _format_condition(condition: Condition) -> dict[str, str]:
    fields = {
        "type": condition.type,
        "status": condition.status,
        "reason": condition.reason,
        "message": condition.message,
        "lastTransitionTime": format_timestamp(condition.since_s),
    }
    return {name: value for name, value in fields.items() if value}


@lru_cache(maxsize=1024)  # Most conditions share a few timestamps.
def format_timestamp(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
