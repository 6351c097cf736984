"""Under the update-mode label, lowers one pod of a workload below its proven requests, and blocks the others.

The canary is whichever pod the view shows below the proven requests, so the others stay blocked while the
recommender is down. `canary_trial` decides whether it passes.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trimtab.api.canary import CanaryFloor, CanaryState, RequestsByContainer
from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, Pod, PodSpec, WorkloadId
from trimtab.api.records import ContainerResources
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.caching import LastValueCache
from trimtab.autoscaling.policy import SizingPolicy
from trimtab.autoscaling.recommendations import RecommendationStore
from trimtab.autoscaling.targets import RequestFloor, ResourceTargets
from trimtab.autoscaling.templates import TemplateResolver
from trimtab.cluster.pod_resources import (
    RESOURCE_DISPLAY_NAMES,
    ContainerResourceKey,
    format_resource_amount,
    get_change_direction,
    get_containers_by_name,
)
from trimtab.cluster.sizing_groups import get_daemon_node_type, get_group_id, list_group_pods
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.units import format_duration

_NO_STATE = CanaryState()


class CanaryKey(NamedTuple):
    """The pods that share one canary."""

    group: WorkloadId
    node_type: str


def get_request(requests: RequestsByContainer, key: ContainerResourceKey) -> int | None:
    return requests.get(key[0], UNSET_RESOURCES).get_amount(key[1])


def get_spec_requests(spec: PodSpec) -> RequestsByContainer:
    return {name: container.requests for name, container in get_containers_by_name(spec).items()}


def iter_requests(requests: RequestsByContainer) -> Iterator[tuple[ContainerResourceKey, int]]:
    for name, amounts in requests.items():
        for resource in RESOURCES:
            if amount := amounts.get_amount(resource):
                yield (name, resource), amount


def find_unproven_requests(requests: RequestsByContainer, state: CanaryState) -> dict[ContainerResourceKey, int]:
    """Return those of `requests` that are significantly lower than the proven ones."""
    return {
        key: amount
        for key, amount in iter_requests(requests)
        if get_change_direction(key[1], get_request(state.proven_requests, key), amount) < 0
    }


def iter_unproven_pods(pods: Iterable[Pod], state: CanaryState) -> Iterator[Pod]:
    """Yield the active `pods` that have an unproven request."""
    last_containers, is_unproven = None, False
    for pod in pods:
        if (containers := (pod.spec.containers, pod.spec.pod_requests)) != last_containers:
            last_containers, is_unproven = containers, bool(find_unproven_requests(get_spec_requests(pod.spec), state))
        if is_unproven and pod.is_active:
            yield pod


class CanaryGuard:
    def __init__(
        self,
        view: ClusterView,
        settings: Settings,
        store: RecommendationStore,
        templates: TemplateResolver,
        *,
        assumes_success: bool = False,
    ) -> None:
        """With `assumes_success`, only the floors from failed canaries apply."""
        self._assumes_success = assumes_success
        self._view, self._settings, self._store, self._templates = view, settings, store, templates
        self._canaries_cache = LastValueCache[dict[str, list[Pod]]]()

    def get_key(self, pod: Pod, policy: SizingPolicy | None) -> CanaryKey | None:
        """Return `None` if `policy` requires no canary."""
        if policy is None or not policy.is_implicit or not self._settings.canary_duration_s:
            return None
        return CanaryKey(get_group_id(policy.workload), get_daemon_node_type(self._view, pod))

    def is_canary_size(self, pod: Pod, policy: SizingPolicy | None, sizes: Iterable[ContainerResources]) -> bool:
        """Return whether `pod` would be a canary if it had `sizes`."""
        key = self.get_key(pod, policy)
        return key is not None and bool(
            find_unproven_requests({size.container: size.requests for size in sizes}, self._get_state(key))
        )

    def restrict_targets(
        self, pod: Pod, policy: SizingPolicy, targets: ResourceTargets, *, replaced_uid: str, may_be_canary: bool
    ) -> ResourceTargets:
        """Return `targets` with a floor on each request that `pod` may not have yet, or that a canary failed with.

        The pod with `replaced_uid` is about to be resized or evicted, so it does not count as another canary.
        """
        if not targets or (canary_key := self.get_key(pod, policy)) is None:
            return targets
        state, requests = self._get_state(canary_key), get_spec_requests(pod.spec)
        floors: dict[ContainerResourceKey, RequestFloor] = {}
        for key, target in () if self._assumes_success else targets.items():
            if target.skip_reason or not (
                target.recommendation.can_scale_down or target.policy.max_allowed.get_amount(key[1])
            ):
                continue  # Nothing lowers this request.
            request, proven_request = get_request(requests, key), get_request(state.proven_requests, key)
            if get_change_direction(key[1], proven_request or request, target.amount) >= 0:
                continue
            if refusal := self._check_canary_eligibility(
                canary_key, replaced_uid, may_be_canary and proven_request is not None
            ):
                floors[key] = RequestFloor(min(filter(None, (request, proven_request))), refusal)
        for floor in state.floors:
            key = floor.container, floor.resource
            if key in targets and (key not in floors or floors[key].amount <= floor.amount):
                template_requests = get_spec_requests(self._templates.get_template_spec(pod, policy.workload))
                amount = min(floor.amount, get_request(template_requests, key) or floor.amount)
                floors[key] = RequestFloor(amount, _build_failure_refusal(floor, amount))
        return (
            targets | {key: targets[key]._replace(floor=floor) for key, floor in floors.items()} if floors else targets
        )

    def _get_state(self, key: CanaryKey) -> CanaryState:
        states = self._store.get_baseline(key.group).canaries
        return next((state for state in states if state.node_type == key.node_type), _NO_STATE)

    def _check_canary_eligibility(self, key: CanaryKey, replaced_uid: str, may_be_canary: bool) -> Refusal | None:
        """Refuse unless the pod may become the canary of `key`, or already is."""
        cache_key = (self._view.revision, self._store.revision, key.group)
        canaries = self._canaries_cache.get_or_compute_value(cache_key, self._find_canaries, key.group)
        canary = next((pod for pod in canaries.get(key.node_type, ()) if pod.uid != replaced_uid), None)
        if canary is None and may_be_canary:
            return None
        subject = f"the canary {canary.name}" if canary else "one Ready pod, the canary,"
        duration = format_duration(self._settings.canary_duration_s)
        return Refusal(RefusalCode.CANARY, f"{subject} must first stay healthy for {duration} with the lower requests")

    def _find_canaries(self, group: WorkloadId) -> dict[str, list[Pod]]:
        states = {state.node_type: state for state in self._store.get_baseline(group).canaries}
        pods_by_type = group_by_node_type(self._view, list_group_pods(self._view, group))
        return {
            node_type: list(iter_unproven_pods(pods_by_type.get(node_type, ()), state))
            for node_type, state in states.items()
        }


def group_by_node_type(view: ClusterView, pods: list[Pod]) -> dict[str, list[Pod]]:
    """Group the `pods` of one workload by `get_daemon_node_type`."""
    if not pods or not get_daemon_node_type(view, pods[0]):
        return {"": pods} if pods else {}
    pods_by_type: dict[str, list[Pod]] = {}
    for pod in pods:
        pods_by_type.setdefault(get_daemon_node_type(view, pod), []).append(pod)
    return pods_by_type


def _build_failure_refusal(floor: CanaryFloor, amount: int) -> Refusal:
    label = f"the {RESOURCE_DISPLAY_NAMES[floor.resource]} request of container {floor.container}"
    reason = (
        f"{label} stays at {format_resource_amount(floor.resource, amount)} or more, since with "
        f"{format_resource_amount(floor.resource, floor.failed_amount)} the canary {floor.cause}"
    )
    return Refusal(RefusalCode.CANARY_FAILED, f"{reason}; to try again, set the workload's update mode to Off and back")
