"""Builds recommendations from estimates under a VPA object's policies, and detects significant changes."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple, replace

from trimtab.api.autoscaling import DEFAULT_CONTAINER_POLICY, ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.objects import Resources, WorkloadId
from trimtab.api.records import Recommendation
from trimtab.autoscaling.resize_triggers import MIN_CONFIDENCE
from trimtab.sizing.model import SizingModel
from trimtab.sizing.recommendations import build_container_recommendations
from trimtab_recommender.history_keys import NodeTypeIndex

_PEAK_TOLERANCE = 0.02
_CONFIDENCE_TOLERANCE = 0.1


class RecommendationScope(NamedTuple):
    """The workloads and the VPA object that one recommendation applies to."""

    workloads: Sequence[WorkloadId]  # Several only under a label selector.
    vpa: VerticalPodAutoscaler | None
    history_keys: Sequence[str]  # In the model, one for each of `workloads`.


def build_recommendations(
    model: SizingModel, algorithm: str, scopes: Sequence[RecommendationScope], now_s: float
) -> Iterator[Recommendation]:
    """Yield a recommendation for each of `scopes` that has samples."""
    node_types, by_node_type = NodeTypeIndex(model), {}
    # The `vpa` algorithm gives a DaemonSet one size, as upstream does.
    for scope in scopes if algorithm != "vpa" else ():
        if len(scope.workloads) == 1 and (keys := node_types.get_keys(scope.workloads[0])):
            by_node_type[scope.workloads[0], scope.vpa.name if scope.vpa else ""] = _build_by_node_type(
                model, algorithm, scope, keys, now_s
            )
    for recommendation in _build_pooled_recommendations(model, algorithm, scopes, now_s):
        sizes = by_node_type.get((recommendation.workload, recommendation.vpa_name))
        yield replace(recommendation, by_node_type=sizes) if sizes else recommendation


def _build_by_node_type(
    model: SizingModel, algorithm: str, scope: RecommendationScope, keys: dict[str, str], now_s: float
) -> dict[str, tuple[ContainerRecommendation, ...]]:
    if len(keys) == 1:
        return dict.fromkeys(keys, ())
    type_scopes = {node_type: scope._replace(history_keys=[key]) for node_type, key in keys.items()}
    type_scopes = {
        name: type_scope for name, type_scope in type_scopes.items() if _group_series_by_container(model, type_scope)
    }
    recommendations = _build_pooled_recommendations(model, algorithm, list(type_scopes.values()), now_s)
    return {name: recommendation.containers for name, recommendation in zip(type_scopes, recommendations, strict=True)}


def _build_pooled_recommendations(
    model: SizingModel, algorithm: str, scopes: Sequence[RecommendationScope], now_s: float
) -> Iterator[Recommendation]:
    series_by_scope = [_group_series_by_container(model, scope) for scope in scopes]
    series_groups = [series for containers in series_by_scope for series in containers.values()]
    series_indexes = np.array([index for series in series_groups for index in series.values()], np.int64)
    container_counts = [
        len(containers) for containers in series_by_scope for series in containers.values() for _ in series
    ]
    estimates = build_container_recommendations(model, series_indexes, now_s, algorithm, container_counts)
    for (workloads, vpa, _), containers in zip(scopes, series_by_scope, strict=True):
        by_container = [{workload: next(estimates) for workload in series} for series in containers.values()]
        recommendations = [
            _merge_recommendations(list(estimates_by_workload.values())) for estimates_by_workload in by_container
        ]
        if recommendations and vpa:
            capped_recommendations = tuple(
                _apply_container_policy(recommendation, vpa) for recommendation in recommendations
            )
            # The `vpa` algorithm pools the workloads of a selector, as upstream does.
            is_pooled = vpa.target is not None or algorithm == "vpa"
            by_workload = None if is_pooled else _group_by_workload(by_container, vpa)
            identity = vpa.name, vpa.uid, vpa.generation
            yield Recommendation(workloads[0], capped_recommendations, algorithm, *identity, by_workload)
        elif recommendations:
            yield Recommendation(workloads[0], tuple(recommendations), algorithm)


def _group_by_workload(
    by_container: list[dict[WorkloadId, ContainerRecommendation]], vpa: VerticalPodAutoscaler
) -> dict[str, tuple[ContainerRecommendation, ...]]:
    containers_by_workload: dict[str, tuple[ContainerRecommendation, ...]] = {}
    for by_workload in by_container:
        for workload, recommendation in by_workload.items():
            key = f"{workload.kind}/{workload.name}"
            containers_by_workload[key] = (
                *containers_by_workload.get(key, ()),
                _apply_container_policy(recommendation, vpa),
            )
    return containers_by_workload


def is_significant_change(previous: Recommendation, current: Recommendation, bounds_tolerance: float) -> bool:
    """Return whether `current` differs enough from `previous` to be published."""
    if _get_identity(previous) != _get_identity(current):
        return True
    old_containers, new_containers = (
        chain(recommendation.containers, *_get_subsets(recommendation).values())
        for recommendation in (previous, current)
    )
    return any(
        _has_container_changed(*pair, bounds_tolerance) for pair in zip(old_containers, new_containers, strict=True)
    )


def _get_subsets(recommendation: Recommendation) -> dict[str, tuple[ContainerRecommendation, ...]]:
    return (recommendation.by_workload or {}) | (recommendation.by_node_type or {})


def _get_identity(recommendation: Recommendation) -> object:
    """Return the parts of `recommendation` that are compared exactly."""
    container_counts = [(key, len(containers)) for key, containers in _get_subsets(recommendation).items()]
    header = replace(recommendation, containers=(), by_workload=None, by_node_type=None)
    return header, len(recommendation.containers), container_counts


def _group_series_by_container(model: SizingModel, scope: RecommendationScope) -> dict[str, dict[WorkloadId, int]]:
    series_by_container: dict[str, dict[WorkloadId, int]] = {}
    last_s = model.series_metadata["last_s"]
    for workload, history_key in zip(scope.workloads, scope.history_keys, strict=True):
        for container, series_index in model.workloads.get(history_key, {}).items():
            policy = scope.vpa.get_container_policy(container) if scope.vpa else DEFAULT_CONTAINER_POLICY
            if not policy.is_off and last_s[series_index] > -math.inf:
                series_by_container.setdefault(container, {})[workload] = series_index
    return dict(sorted(series_by_container.items()))


def _merge_recommendations(recommendations: list[ContainerRecommendation]) -> ContainerRecommendation:
    """Return one recommendation that is sufficient for each of `recommendations`."""
    if len(recommendations) == 1:
        return recommendations[0]

    def get_maximum(field: str) -> Resources:
        amounts = [astuple(getattr(recommendation, field)) for recommendation in recommendations]
        return Resources(*(max(filter(None, column), default=None) for column in zip(*amounts, strict=True)))

    oom_times_s = (recommendation.oom_killed_s for recommendation in recommendations)
    return replace(
        max(recommendations, key=lambda recommendation: recommendation.target.memory_bytes or 0),
        **{
            field: get_maximum(field)
            for field in ("target", "lower_bound", "upper_bound", "peak_usage", "recent_usage")
        },
        can_scale_down=all(recommendation.can_scale_down for recommendation in recommendations),
        oom_killed_s=max((time_s for time_s in oom_times_s if time_s is not None), default=None),
        oom_limit_bytes=max(recommendation.oom_limit_bytes for recommendation in recommendations),
        throttled_millicores=max(
            filter(None, (recommendation.throttled_millicores for recommendation in recommendations)), default=None
        ),
        confidence=min(recommendation.confidence for recommendation in recommendations),
    )


def _apply_container_policy(
    recommendation: ContainerRecommendation, vpa: VerticalPodAutoscaler
) -> ContainerRecommendation:
    policy = vpa.get_container_policy(recommendation.container)
    is_integer_cpu = (
        vpa.annotations.get(f"vpa-post-processor.kubernetes.io/{recommendation.container}_integerCPU") == "true"
    )

    def filter_controlled(amounts: Resources) -> Resources:
        cpu = amounts.cpu_millicores if "cpu" in policy.controlled_resources else None
        memory = amounts.memory_bytes if "memory" in policy.controlled_resources else None
        return Resources(-(-cpu // 1000) * 1000 if cpu and is_integer_cpu else cpu, memory)

    def clamp_to_policy(amounts: Resources) -> Resources:
        cpu, memory = astuple(filter_controlled(amounts))
        return Resources(
            None if cpu is None else policy.clamp_amount("cpu", cpu),
            None if memory is None else policy.clamp_amount("memory", memory),
        )

    return replace(
        recommendation,
        target=clamp_to_policy(recommendation.target),
        lower_bound=clamp_to_policy(recommendation.lower_bound),
        upper_bound=clamp_to_policy(recommendation.upper_bound),
        uncapped_target=filter_controlled(recommendation.target),
    )


def _has_container_changed(
    previous: ContainerRecommendation, current: ContainerRecommendation, bounds_tolerance: float
) -> bool:
    old_usage, new_usage = previous.recent_usage.memory_bytes or 0, current.recent_usage.memory_bytes or 0
    return (
        (previous.container, previous.target, previous.uncapped_target)
        != (current.container, current.target, current.uncapped_target)
        or (previous.can_scale_down, previous.oom_killed_s, previous.oom_limit_bytes)
        != (current.can_scale_down, current.oom_killed_s, current.oom_limit_bytes)
        or previous.throttled_millicores != current.throttled_millicores
        or _exceeds_tolerance(previous.lower_bound, current.lower_bound, bounds_tolerance)
        or _exceeds_tolerance(previous.upper_bound, current.upper_bound, bounds_tolerance)
        or _exceeds_tolerance(previous.peak_usage, current.peak_usage, _PEAK_TOLERANCE)
        or abs(previous.confidence - current.confidence) > _CONFIDENCE_TOLERANCE
        or (previous.confidence < MIN_CONFIDENCE) != (current.confidence < MIN_CONFIDENCE)
        # A memory limit is never resized below current usage, so an increase has a smaller tolerance.
        or not 0.75 * old_usage <= new_usage <= 1.05 * old_usage
    )


def _exceeds_tolerance(old_amounts: Resources, new_amounts: Resources, tolerance: float) -> bool:
    return old_amounts != new_amounts and not (
        math.isclose(old_amounts.cpu_millicores or 0, new_amounts.cpu_millicores or 0, rel_tol=tolerance)
        and math.isclose(old_amounts.memory_bytes or 0, new_amounts.memory_bytes or 0, rel_tol=tolerance)
    )
