"""Resolves VPA objects, the update-mode label and HPAs into the sizing policy of a pod, which decision code reads."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from trimtab.api.annotations import HPA_AWARE
from trimtab.api.autoscaling import (
    ContainerResourcePolicy,
    EvictionRequirement,
    HorizontalPodAutoscaler,
    StartupBoost,
    UpdateMode,
    VerticalPodAutoscaler,
)
from trimtab.api.cluster_scoped import Lease
from trimtab.api.objects import Container, Pod, ResourceName, WorkloadId
from trimtab.api.records import CLUSTER_SCOPE, HpaBaseline
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.implicit_vpa import ImplicitVpa, build_implicit_vpa, has_implicit_vpas
from trimtab.autoscaling.recommendations import RecommendationStore
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES, ContainerResourceKey
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.sizing.algorithm import list_algorithm_names

UPSTREAM_LEASE_S = 60.0
RESIZE_SUBRESOURCE = "pods/resize"
_DEFAULT_RECOMMENDER_NAMES = ("", "default")

LiveOrDeletedHpa = HorizontalPodAutoscaler | HpaBaseline


class SizingPolicy(NamedTuple):
    """How the pods of one workload are sized, at one revision of the view and one heartbeat."""

    workload: WorkloadId
    vpa: VerticalPodAutoscaler  # The source. Other modules read only its metadata and status.
    update_mode: UpdateMode  # The effective mode: InPlaceOrRecreate is Recreate in a cluster without `pods/resize`.
    algorithm: str  # That of the stored recommendation, else the configured recommender; "" for the default.
    has_external_recommender: bool
    min_replicas: int | None  # `None` defers to `Settings.min_replicas`.
    initial_delay_end_s: float | None  # `None` unless the delay is active.
    evict_after_oom_s: int | None
    eviction_requirements: tuple[EvictionRequirement, ...]
    has_startup_boost: bool
    hpas: tuple[LiveOrDeletedHpa, ...]

    @property
    def is_implicit(self) -> bool:
        """Whether the policy comes from the update-mode label or `--default-update-mode`, and not a VPA object."""
        return isinstance(self.vpa, ImplicitVpa)

    @property
    def is_hpa_aware(self) -> bool:
        """Whether CPU requests are sized under an HPA on CPU utilisation."""
        is_enabled = self.is_implicit or self.vpa.annotations.get(HPA_AWARE, "").lower() == "true"
        return is_enabled and not self.has_external_recommender

    def get_container_policy(self, container_name: str) -> ContainerResourcePolicy:
        return self.vpa.get_container_policy(container_name)

    def is_ratio_preserved(self, container_name: str) -> bool:
        """Return whether the container's limits scale with its requests."""
        return self.algorithm == "vpa" or self.vpa.get_container_policy(container_name).preserves_limit_ratio

    def get_startup_boost(self, container: Container) -> StartupBoost | None:
        """Return the boost of `container`, or `None` if it has none or removing the boost would restart it."""
        container_policy = self.vpa.get_container_policy(container.name)
        if container_policy.is_off or "cpu" in container.restart_on_resize:
            return None
        return container_policy.startup_boost or self.vpa.startup_boost

    def find_skip_reason(self, pod: Pod, key: ContainerResourceKey) -> Refusal | None:
        """Return why the container resource `key` of `pod` is excluded from sizing, if it is."""
        return check_hpa_exclusion(self.hpas, key)


def has_sizing_policies(view: ClusterView, settings: Settings, namespace: str) -> bool:
    """Return whether any workload in `namespace` may have a real or an implicit VPA, in constant time."""
    has_vpas = bool(view.get_namespace(namespace).get_objects(VerticalPodAutoscaler))
    return has_vpas or has_implicit_vpas(view, settings, namespace)


def resolve_sizing_policy(
    view: ClusterView, settings: Settings, pod: Pod, store: RecommendationStore
) -> SizingPolicy | None:
    """Return the policy under which `pod` is sized, or `None` if nothing may change it."""
    if not has_sizing_policies(view, settings, pod.namespace):
        return None
    workload = view.get_namespace(pod.namespace).get_admitted_workload_id(pod)
    vpa = find_reported_vpa(view, settings, workload, pod)
    return build_sizing_policy(view, vpa, workload, store) if vpa and _can_change_pods(vpa) else None


def build_sizing_policy(
    view: ClusterView, vpa: VerticalPodAutoscaler, workload: WorkloadId, store: RecommendationStore | None = None
) -> SizingPolicy:
    """Return the policy that `vpa` defines for `workload`, whether or not `vpa` controls its pods.

    `store` supplies the recently deleted HPAs, and the algorithm that computed the current recommendation.
    """
    is_external = is_external_recommender(vpa.recommender)
    recommendation = store.get_recommendation(vpa) if store and not is_external else None
    live_hpas = view.get_namespace(workload.namespace).find_hpas(workload)
    baseline_hpas = store.get_baseline(workload).hpas if store else ()
    deleted_hpas = [hpa for hpa in baseline_hpas if all(hpa.name != live_hpa.name for live_hpa in live_hpas)]
    always_evicts = vpa.update_mode == "InPlaceOrRecreate" and not is_resize_supported(view)
    return SizingPolicy(
        workload=workload,
        vpa=vpa,
        update_mode="Recreate" if always_evicts else vpa.update_mode,
        algorithm=recommendation.algorithm if recommendation else get_configured_algorithm(vpa),
        has_external_recommender=is_external,
        min_replicas=vpa.min_replicas,
        initial_delay_end_s=vpa.created_s + vpa.initial_delay_s if is_initial_delay_active(view, vpa) else None,
        evict_after_oom_s=vpa.evict_after_oom_s,
        eviction_requirements=vpa.eviction_requirements,
        has_startup_boost=_has_startup_boost(vpa),
        hpas=(*live_hpas, *deleted_hpas),
    )


def find_reported_vpa(
    view: ClusterView, settings: Settings, workload: WorkloadId, pod: Pod
) -> VerticalPodAutoscaler | None:
    """Return the VPA object that controls `pod`, else one that is invalid or in mode Off, else the implicit one."""
    vpas = _list_matching_vpas(view.get_namespace(workload.namespace), workload, (pod.labels,))
    if not vpas:
        return _find_implicit_vpa(view, settings, workload, pod)
    return min(filter(_can_change_pods, vpas), key=_get_precedence, default=vpas[0])


def list_served_vpas(view: ClusterView, settings: Settings, workload: WorkloadId) -> list[VerticalPodAutoscaler]:
    """Return those of `list_workload_vpas` that are valid and that Trimtab recommends for, or the implicit one."""
    vpas = list_workload_vpas(view, workload)
    if not vpas and (implicit_vpa := _find_implicit_vpa(view, settings, workload)):
        vpas = [implicit_vpa]
    return [vpa for vpa in vpas if not vpa.validation_error and not is_external_recommender(vpa.recommender)]


def find_workload_vpa(view: ClusterView, settings: Settings, workload: WorkloadId) -> VerticalPodAutoscaler | None:
    """Return the first of `list_workload_vpas`, else the implicit VPA. It may be invalid."""
    return next(iter(list_workload_vpas(view, workload)), None) or _find_implicit_vpa(view, settings, workload)


def list_workload_vpas(view: ClusterView, workload: WorkloadId) -> list[VerticalPodAutoscaler]:
    """Return the VPA objects that target `workload` or select its pods, by precedence, with mode Off last."""
    namespace = view.get_namespace(workload.namespace)
    label_sets: list[Mapping[str, str]] = []
    if namespace.has_selectors(VerticalPodAutoscaler):
        label_sets = [pod.labels for pod in namespace.list_workload_pods(workload)]
        if not label_sets and (workload_object := view.get_workload(workload)):
            label_sets = [workload_object.template_labels]
    vpa_by_name = {vpa.name: vpa for vpa in _list_matching_vpas(namespace, workload, label_sets)}
    return sorted(vpa_by_name.values(), key=lambda vpa: (vpa.update_mode == "Off", _get_precedence(vpa)))


def get_configured_algorithm(vpa: VerticalPodAutoscaler) -> str:
    """Return the recommender that `vpa` names, or "" for the default."""
    return "" if vpa.recommender in _DEFAULT_RECOMMENDER_NAMES else vpa.recommender


@cache
def is_external_recommender(recommender: str) -> bool:
    return recommender not in _DEFAULT_RECOMMENDER_NAMES and recommender not in list_algorithm_names()


def is_resize_supported(view: ClusterView) -> bool:
    heartbeat = view.get_freshness(CLUSTER_SCOPE).heartbeat
    return heartbeat is None or RESIZE_SUBRESOURCE not in heartbeat.absent_apis


def is_initial_delay_active(view: ClusterView, vpa: VerticalPodAutoscaler) -> bool:
    """Compare `initialDelaySeconds` with the watcher's clock, on which admission and the evictor agree."""
    delay_s = vpa.initial_delay_s
    return delay_s > 0 and view.get_freshness(CLUSTER_SCOPE).heartbeat_s < vpa.created_s + delay_s


def check_implicit_vpa(view: ClusterView, settings: Settings, pod: Pod) -> Refusal | None:
    """Refuse if the label or an annotation that applies to `pod` is invalid. Unlike a VPA object, it has no status."""
    if not has_implicit_vpas(view, settings, pod.namespace):
        return None
    vpa = find_reported_vpa(view, settings, view.get_namespace(pod.namespace).get_admitted_workload_id(pod), pod)
    if not isinstance(vpa, ImplicitVpa) or not vpa.validation_error:
        return None
    return Refusal(RefusalCode.INVALID_POLICY, f"nothing is sized under {vpa.source}: {vpa.validation_error}", pod.name)


def check_hpa_exclusion(hpas: Iterable[LiveOrDeletedHpa], key: ContainerResourceKey) -> Refusal | None:
    """Refuse to size the container resource `key` if one of `hpas` scales on its utilisation."""
    container_name, resource = key
    for hpa in hpas:
        if (resource, "") in hpa.utilization_metrics or (resource, container_name) in hpa.utilization_metrics:
            return Refusal(RefusalCode.HPA, _format_hpa_reason(hpa, RESOURCE_DISPLAY_NAMES[resource]))
    return None


def check_unnamed_hpa(hpa_resources: Collection[ResourceName], resource: ResourceName) -> Refusal | None:
    """Apply `check_hpa_exclusion` to a usage history, which records only the resources that an HPA scales on."""
    if not hpa_resources:
        return None
    hpa = HpaBaseline("", tuple((hpa_resource, "") for hpa_resource in hpa_resources))
    return check_hpa_exclusion((hpa,), ("", resource))


def check_upstream_vpa(view: ClusterView, now_s: float) -> Refusal | None:
    """Refuse while the upstream VPA renews a Lease, since two autoscalers would revert each other's changes."""
    for name, lease in sorted(view.get_objects(Lease).items()):
        if now_s - lease.renewed_s < UPSTREAM_LEASE_S:
            return Refusal(
                RefusalCode.UPSTREAM_ACTIVE,
                f"the Vertical Pod Autoscaler still runs (Lease {name} in {lease.lease_namespace} is being renewed); "
                "Trimtab takes over a minute after it is uninstalled",
            )
    return None


def _list_matching_vpas(
    namespace: NamespaceView, workload: WorkloadId, label_sets: Iterable[Mapping[str, str]]
) -> list[VerticalPodAutoscaler]:
    """Return the VPA objects that target `workload`, then those whose selector matches each of `label_sets`."""
    vpas = namespace.find_autoscalers(VerticalPodAutoscaler, workload)
    for labels in label_sets:
        vpas += namespace.find_selecting_objects(VerticalPodAutoscaler, labels)
    return vpas


def _find_implicit_vpa(
    view: ClusterView, settings: Settings, workload: WorkloadId, pod: Pod | None = None
) -> ImplicitVpa | None:
    """A VPA object also overrides the label if it targets a descendant, such as a custom resource's Deployment."""
    vpa, namespace = build_implicit_vpa(view, settings, workload, pod), view.get_namespace(workload.namespace)
    if vpa and namespace.get_objects(VerticalPodAutoscaler):
        targets = (WorkloadId(workload.namespace, *key) for key in namespace.list_owner_keys(workload))
        if any(namespace.find_autoscalers(VerticalPodAutoscaler, target) for target in targets):
            return None
    return vpa


def _get_precedence(vpa: VerticalPodAutoscaler) -> tuple[float, str]:
    return vpa.created_s, vpa.name


def _can_change_pods(vpa: VerticalPodAutoscaler) -> bool:
    return not vpa.validation_error and (vpa.update_mode != "Off" or _has_startup_boost(vpa))


def _has_startup_boost(vpa: VerticalPodAutoscaler) -> bool:
    return vpa.startup_boost is not None or any(policy.startup_boost for policy in vpa.container_policies)


def _format_hpa_reason(hpa: LiveOrDeletedHpa, resource_label: str) -> str:
    if not hpa.name:
        return "an HPA scales on its utilisation"
    prefix = f"{resource_label} is not sized, since HorizontalPodAutoscaler {hpa.name}"
    if isinstance(hpa, HpaBaseline):
        return f"{prefix} scaled on its utilisation in the last 24 hours, and may return"
    remedy = "give it an AverageValue target"
    if resource_label == RESOURCE_DISPLAY_NAMES["cpu"]:
        remedy = f'annotate the VPA object with {HPA_AWARE}: "true"'
    return f"{prefix} scales on its utilisation; {remedy} to have {resource_label} sized"
