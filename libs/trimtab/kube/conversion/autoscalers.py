"""Conversion of VerticalPodAutoscalers, their checkpoints, and HorizontalPodAutoscalers."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from msgspec import field

from trimtab.api.autoscaling import (
    Condition,
    ContainerRecommendation,
    HistogramCheckpoint,
    HorizontalPodAutoscaler,
    VerticalPodAutoscaler,
    VpaCheckpoint,
)
from trimtab.api.hpa import DEFAULT_TOLERANCE, HpaScaling
from trimtab.api.objects import RESOURCES, ResourceName
from trimtab.kube.conversion.common import (
    ApiCondition,
    ApiStruct,
    ObjectMeta,
    Quantities,
    Quantity,
    RawObject,
    TargetReference,
    convert_resources,
    convert_timestamp_s,
    decode_json_as,
    sanitize_message,
)
from trimtab.kube.conversion.vpa_spec import parse_vpa_spec
from trimtab.units import parse_measurement

_DEFAULT_CPU_PERCENT = 80
# In autoscaling/v1, which `kubectl` may still print, metrics other than CPU are stored in this annotation.
_V1_METRICS_ANNOTATION = "autoscaling.alpha.kubernetes.io/metrics"


class _ApiContainerRecommendation(ApiStruct):
    container_name: str = ""
    target: Quantities = {}
    lower_bound: Quantities = {}
    upper_bound: Quantities = {}
    uncapped_target: Quantities = {}


class _ApiRecommendation(ApiStruct):
    container_recommendations: tuple[_ApiContainerRecommendation, ...] = ()


class _VpaStatus(ApiStruct):
    observed_generation: int = 0
    recommendation: _ApiRecommendation = field(default_factory=_ApiRecommendation)
    conditions: tuple[ApiCondition, ...] = ()


class _ApiHistogram(ApiStruct):
    reference_timestamp: datetime | None = None
    total_weight: float = 0.0
    bucket_weights: dict[str, int] = {}


class _CheckpointSpec(ApiStruct):
    vpa_object_name: str = ""
    container_name: str = ""


class _CheckpointStatus(ApiStruct):
    version: str = ""
    first_sample_start: datetime | None = None
    last_sample_start: datetime | None = None
    total_samples_count: int = 0
    cpu_histogram: _ApiHistogram = field(default_factory=_ApiHistogram)
    memory_histogram: _ApiHistogram = field(default_factory=_ApiHistogram)


class _MetricTarget(ApiStruct):
    average_utilization: int | None = None


class _ResourceMetric(ApiStruct):
    name: str
    container: str = ""
    target: _MetricTarget = field(default_factory=_MetricTarget)
    target_average_utilization: int | None = None  # before autoscaling/v2beta2


class _Metric(ApiStruct):
    resource: _ResourceMetric | None = None
    container_resource: _ResourceMetric | None = None


class _ScalingRules(ApiStruct):
    tolerance: Quantity | None = None


class _HpaBehavior(ApiStruct):
    scale_up: _ScalingRules | None = None
    scale_down: _ScalingRules | None = None


class _HpaSpec(ApiStruct):
    scale_target_ref: TargetReference
    min_replicas: int = 1
    max_replicas: int = 0
    behavior: _HpaBehavior = field(default_factory=_HpaBehavior)
    metrics: tuple[_Metric, ...] = ()
    v1_cpu_percent: int | None = field(default=None, name="targetCPUUtilizationPercentage")


def convert_vpa(metadata: ObjectMeta, raw_object: RawObject) -> VerticalPodAutoscaler:
    status: dict[str, Any] = {}
    with suppress(ValueError):  # An unreadable status yields no recommendation.
        status = _convert_status_fields(decode_json_as(raw_object.status, _VpaStatus))
    spec = parse_vpa_spec(raw_object.spec, metadata.namespace)
    return VerticalPodAutoscaler(**metadata.get_common_fields(), generation=metadata.generation, **spec, **status)


def _convert_status_fields(status: _VpaStatus) -> dict[str, Any]:
    return {
        "observed_generation": status.observed_generation,
        "recommendations": tuple(map(_convert_recommendation, status.recommendation.container_recommendations)),
        "conditions": tuple(
            Condition(
                condition.type,
                condition.status,
                condition.reason,
                sanitize_message(condition.message),
                convert_timestamp_s(condition.last_transition_time) or 0.0,
            )
            for condition in status.conditions
        ),
    }


def _convert_recommendation(recommendation: _ApiContainerRecommendation) -> ContainerRecommendation:
    sizes = [
        convert_resources(quantities)
        for quantities in (
            recommendation.target,
            recommendation.lower_bound,
            recommendation.upper_bound,
            recommendation.uncapped_target,
        )
    ]
    if any((size.get_amount(resource) or 0) < 0 for size in sizes for resource in RESOURCES):
        raise ValueError(f"the recommendation for container {recommendation.container_name!r} has a negative amount")
    target, lower_bound, upper_bound, uncapped_target = sizes
    return ContainerRecommendation(recommendation.container_name, target, lower_bound, upper_bound, uncapped_target)


def convert_vpa_checkpoint(metadata: ObjectMeta, raw_object: RawObject) -> VpaCheckpoint:
    spec, status = (
        decode_json_as(raw_object.spec, _CheckpointSpec),
        decode_json_as(raw_object.status, _CheckpointStatus),
    )
    return VpaCheckpoint(
        **metadata.get_common_fields(),
        vpa_name=spec.vpa_object_name,
        container=spec.container_name,
        version=status.version,
        first_sample_s=convert_timestamp_s(status.first_sample_start),
        last_sample_s=convert_timestamp_s(status.last_sample_start),
        sample_count=status.total_samples_count,
        cpu_histogram=_convert_histogram(status.cpu_histogram),
        memory_histogram=_convert_histogram(status.memory_histogram),
    )


def _convert_histogram(histogram: _ApiHistogram) -> HistogramCheckpoint:
    weights = {int(bucket): weight for bucket, weight in histogram.bucket_weights.items()}
    return HistogramCheckpoint(convert_timestamp_s(histogram.reference_timestamp), histogram.total_weight, weights)


def convert_hpa(metadata: ObjectMeta, raw_object: RawObject) -> HorizontalPodAutoscaler:
    spec = decode_json_as(raw_object.spec, _HpaSpec)
    metrics = list(spec.metrics)
    if v1_metrics := metadata.annotations.get(_V1_METRICS_ANNOTATION):
        metrics += decode_json_as(v1_metrics.encode(), list[_Metric])
    # Each is a resource, a container name and a percentage.
    targets: list[tuple[ResourceName, str, int]] = []
    if spec.v1_cpu_percent or not metrics:
        targets.append(("cpu", "", spec.v1_cpu_percent or _DEFAULT_CPU_PERCENT))
    metric_count = len(targets) + len(metrics)
    for metric in metrics:
        source = metric.resource or metric.container_resource
        if source and (percent := source.target.average_utilization or source.target_average_utilization):
            targets += [(resource, source.container, percent) for resource in RESOURCES if resource == source.name]
    cpu_targets = tuple((container, percent) for resource, container, percent in targets if resource == "cpu")
    scaling = HpaScaling(
        spec.min_replicas,
        spec.max_replicas,
        cpu_targets,
        has_other_metrics=metric_count > len(cpu_targets),
        scale_up_tolerance=_convert_tolerance(spec.behavior.scale_up),
        scale_down_tolerance=_convert_tolerance(spec.behavior.scale_down),
    )
    return HorizontalPodAutoscaler(
        **metadata.get_common_fields(),
        target=spec.scale_target_ref.get_workload_id(metadata.namespace),
        utilization_metrics=tuple((resource, container) for resource, container, _ in targets),
        scaling=scaling if cpu_targets and spec.max_replicas > 0 else None,
    )


def _convert_tolerance(rules: _ScalingRules | None) -> float:
    return DEFAULT_TOLERANCE if rules is None or rules.tolerance is None else parse_measurement(rules.tolerance)
