"""The target of each container resource: its recommendation with the sizing policy applied."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.autoscaling import ContainerRecommendation, ContainerResourcePolicy
from trimtab.api.hpa import HpaSizing
from trimtab.api.objects import Pod
from trimtab.api.records import ResourceField
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.caching import LastValueCache, get_replica_key
from trimtab.autoscaling.cpu_limit_probe import CpuLimitProbe, build_cpu_limit_probe
from trimtab.autoscaling.daemon_sizing import select_node_type_recommendations
from trimtab.autoscaling.pod_level import add_pod_level_targets
from trimtab.autoscaling.policy import SizingPolicy
from trimtab.autoscaling.recommendations import RecommendationStore
from trimtab.autoscaling.templates import TemplateResolver
from trimtab.cluster.pod_resources import (
    ContainerResourceKey,
    get_containers_by_name,
    has_pod_level_resources,
)
from trimtab.cluster.sizing_groups import get_daemon_node_type
from trimtab.cluster.view import ClusterView

MILLICORES_PER_CORE = 1000
_DEFAULT_BOUND_RATIO = 1.5  # Between the target and each bound that an external recommender omits.
_THROTTLE_HEADROOM = 1.1


class RequestFloor(NamedTuple):
    """A minimum request that overrides the target and `maxAllowed`."""

    amount: int
    refusal: Refusal


class ResourceTarget(NamedTuple):
    """The desired request of one container resource, within `minAllowed` and `maxAllowed`."""

    amount: int  # In millicores or bytes, as are the bounds.
    lower_bound: int
    upper_bound: int
    recommendation: ContainerRecommendation
    policy: ContainerResourcePolicy
    # Trimtab's recommendation, for its peaks and OOM kills. It is `recommendation` unless the recommender is external.
    measured: ContainerRecommendation
    preserves_ratio: bool = False  # The limit scales with the request.
    raised_fields: tuple[ResourceField, ...] = ()  # The template's value of each is a floor.
    skip_reason: Refusal | None = None
    cpu_limit_probe: CpuLimitProbe | None = None
    floor: RequestFloor | None = None  # Set by `CanaryGuard`.


ResourceTargets = dict[ContainerResourceKey, ResourceTarget]


class TargetResolver:
    """Computes the targets of a pod from the stored recommendations."""

    def __init__(self, view: ClusterView, store: RecommendationStore, templates: TemplateResolver) -> None:
        self._view, self._store, self._templates = view, store, templates
        self._cache = LastValueCache[ResourceTargets]()

    def get_targets(self, pod: Pod, policy: SizingPolicy) -> ResourceTargets:
        """Return the targets of `pod`, which are empty in mode Off and during the initial delay. Do not mutate them."""
        if policy.update_mode == "Off" or policy.initial_delay_end_s is not None:
            return {}
        spec, replica_key = pod.spec, (get_replica_key(self._view, pod), get_daemon_node_type(self._view, pod))
        key = (replica_key, self._store.revision, policy, spec.containers, spec.pod_requests, spec.pod_limits)
        return self._cache.get_or_compute_value(key, self._compute_targets, pod, policy)

    def get_recommendations(self, pod: Pod, policy: SizingPolicy) -> tuple[ContainerRecommendation, ...]:
        """Return the recommendations to apply: Trimtab's, or those that an external recommender wrote to the status."""
        if policy.has_external_recommender:
            return policy.vpa.recommendations
        recommendation = self._store.get_recommendation(policy.vpa)
        if recommendation and recommendation.by_node_type:
            template_spec = self._templates.get_template_spec(pod, policy.workload)
            return select_node_type_recommendations(
                recommendation, get_daemon_node_type(self._view, pod), template_spec
            )
        containers = recommendation.get_containers(policy.workload) if recommendation else ()
        group_recommendation = None if containers else self._store.get_group_recommendation(policy.workload)
        return group_recommendation.containers if group_recommendation else containers

    def is_recommendation_stale(self, policy: SizingPolicy) -> bool:
        """Return whether the VPA object was edited after its stored recommendation was computed."""
        recommendation = None if policy.has_external_recommender else self._store.get_recommendation(policy.vpa)
        return recommendation is not None and recommendation.vpa_generation < policy.vpa.generation

    def _compute_targets(self, pod: Pod, policy: SizingPolicy) -> ResourceTargets:
        measurements = recommendations = self.get_recommendations(pod, policy)
        if policy.has_external_recommender:
            # A VPA status has no peaks or OOM kills, but Trimtab's own recommendation for the workload does.
            measurements = self._store.list_container_recommendations(
                policy.workload, get_daemon_node_type(self._view, pod)
            )
        measured_by_container = {measured.container: measured for measured in measurements}
        raised_fields = self._templates.get_raised_fields(pod, policy.workload)
        targets = {}
        for recommendation in recommendations:
            container_name = recommendation.container
            container_policy = policy.get_container_policy(container_name)
            for resource in () if container_policy.is_off else container_policy.controlled_resources:
                if not (amount := recommendation.target.get_amount(resource)):
                    continue
                if resource == "cpu":
                    amount = _add_throttle_headroom(amount, recommendation, pod)
                lower_bound = recommendation.lower_bound.get_amount(resource)
                lower_bound = int(amount / _DEFAULT_BOUND_RATIO) if lower_bound is None else lower_bound
                upper_bound = recommendation.upper_bound.get_amount(resource) or int(amount * _DEFAULT_BOUND_RATIO)
                skip_reason = policy.find_skip_reason(pod, (container_name, resource))
                targets[container_name, resource] = ResourceTarget(
                    container_policy.clamp_amount(resource, amount),
                    container_policy.clamp_amount(resource, lower_bound),
                    container_policy.clamp_amount(resource, max(amount, upper_bound)),
                    recommendation,
                    container_policy,
                    measured_by_container.get(container_name, recommendation),
                    policy.is_ratio_preserved(container_name),
                    raised_fields.get((container_name, resource), ()),
                    skip_reason,
                    build_cpu_limit_probe(recommendation) if resource == "cpu" and not skip_reason else None,
                )
        if policy.hpas and policy.is_hpa_aware:
            sizing = self._store.get_baseline(policy.workload).hpa_sizing or HpaSizing(detail="it has no samples yet")
            targets = {key: _apply_hpa_sizing(key, target, sizing) for key, target in targets.items()}
        if not has_pod_level_resources(pod.spec):
            return targets
        return {
            key: target._replace(raised_fields=raised_fields.get(key, ()))
            for key, target in add_pod_level_targets(pod.spec, targets).items()
        }


def _apply_hpa_sizing(key: ContainerResourceKey, target: ResourceTarget, sizing: HpaSizing) -> ResourceTarget:
    """Replace a CPU `target` that an HPA excludes with the request of `sizing`. The CPU limit stays as it is."""
    container_name, resource = key
    if resource != "cpu" or target.skip_reason is None or target.skip_reason.code != RefusalCode.HPA:
        return target
    if not (amount := sizing.requests.get(container_name)):
        reason = f"CPU is not sized under its HPA, since {sizing.detail or 'the container is new'}"
        return target._replace(skip_reason=Refusal(RefusalCode.HPA, reason))
    amount = target.policy.clamp_amount("cpu", amount)
    # An HPA keeps a pod's peak low, so `find_deferral_reason` must not rely on it. With no peak, it defers nothing.
    peak = None if sizing.phase in ("raised", "reverted") else amount
    recommendation = target.recommendation.pin_cpu(amount)
    return target._replace(
        amount=amount,
        lower_bound=amount,
        upper_bound=amount,
        recommendation=replace(recommendation, peak_usage=recommendation.peak_usage.replace_amount("cpu", peak)),
        policy=replace(target.policy, requests_only=True),
        skip_reason=None,
    )


def _add_throttle_headroom(target_millicores: int, recommendation: ContainerRecommendation, pod: Pod) -> int:
    """Add headroom if the CPU limit equals the request, since usage cannot show demand above the limit."""
    container = get_containers_by_name(pod.spec).get(recommendation.container)
    limit = container.limits.cpu_millicores if container else None
    if not container or not limit or limit != container.requests.cpu_millicores:
        return target_millicores
    if target_millicores % MILLICORES_PER_CORE == 0:  # The static CPU manager pins only whole cores.
        return target_millicores
    peak_millicores = recommendation.peak_usage.cpu_millicores or 0
    return max(target_millicores, math.ceil(min(peak_millicores, target_millicores) * _THROTTLE_HEADROOM))
