"""Whether a pod fits within a namespace's ResourceQuotas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, Pod, PodSpec, Selector, SelectorRequirement
from trimtab.api.policy import ResourceQuota
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.limit_ranges import compute_pod_totals
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.pod_resources import format_resource_amount, get_qos_class
from trimtab.cluster.selectors import is_requirement_met


@dataclass(frozen=True)
class _ScopedUsage:
    """Computes a pod's usage of a quota with `scopes`: empty if the pod is outside them. Equal scopes hash alike."""

    scopes: Selector

    def __call__(self, spec: PodSpec) -> Mapping[str, int]:
        return _compute_usage(spec) if all(_is_in_scope(scope, spec) for scope in self.scopes) else {}


class QuotaEvaluator(NamedTuple):
    namespace: NamespaceView
    replaced_pod: Pod | None = None  # the pod whose usage is released
    pod_count: int = 1  # how many such pods are about to be created
    is_in_place: bool = False  # only an increase is charged, so a pod may shrink even if the quota is exceeded

    def check_spec(self, spec: PodSpec) -> Refusal | None:
        """Return a refusal if `pod_count` pods with `spec` would violate a quota."""
        for _, quota in sorted(self.namespace.get_objects(ResourceQuota).items()):
            get_usage = _ScopedUsage(quota.scopes)
            if not (usage := get_usage(spec)):
                continue
            if name := _find_missing_resource(quota, spec):
                return Refusal(RefusalCode.QUOTA, f"ResourceQuota {quota.name} needs every container to set {name}")
            released_usage = get_usage(self.replaced_pod.spec) if self.replaced_pod else {}
            other_usage = self._get_other_pods_usage(get_usage)
            for name, amount_per_pod in usage.items():
                if name not in quota.hard or not amount_per_pod:
                    continue
                # `status.used` can be too low: it may already exclude the replaced pod, and it omits pods created
                # before the quota's first sync until the next resync, which an eviction triggers.
                used = max(quota.used.get(name, 0), other_usage.get(name, 0) + released_usage.get(name, 0))
                required = amount_per_pod * self.pod_count - released_usage.get(name, 0)
                remaining = quota.hard[name] - used
                if required > remaining and not (self.is_in_place and required <= 0):
                    return Refusal(RefusalCode.QUOTA, _format_shortage(quota, name, required, remaining))
        return None

    def _get_other_pods_usage(self, get_usage: _ScopedUsage) -> Mapping[str, int]:
        total = self.namespace.get_total_usage(get_usage)
        replaced_usage: Mapping[str, int] = {}
        if self.replaced_pod:
            stored_pod = self.namespace.pods.get(self.replaced_pod.name)
            if stored_pod and stored_pod.is_active and stored_pod.uid == self.replaced_pod.uid:
                replaced_usage = get_usage(stored_pod.spec)
        return {name: amount - replaced_usage.get(name, 0) for name, amount in total.items()}


def _format_shortage(quota: ResourceQuota, name: str, required: int, remaining: int) -> str:
    if remaining < 0:
        return f"ResourceQuota {quota.name} is exceeded for {name}; raise it"
    resource = name.rpartition(".")[2]
    required_text, remaining_text = (
        format_resource_amount(resource, amount) if resource in RESOURCES else str(amount)
        for amount in (required, remaining)
    )
    return (
        f"the new size needs {required_text} more of {name}, "
        f"and ResourceQuota {quota.name} has {remaining_text} left; raise it"
    )


def _compute_usage(spec: PodSpec) -> dict[str, int]:
    usage = {"count/pods": 1}
    for name, amount in compute_pod_requests(spec).requested.items():
        usage[name] = usage[f"requests.{name}"] = amount
    _, limits = compute_pod_totals(spec)
    for resource in RESOURCES:
        if limit := limits.get_amount(resource):
            usage[f"limits.{resource}"] = limit + (spec.overhead.get_amount(resource) or 0)
    return usage


def _find_missing_resource(quota: ResourceQuota, spec: PodSpec) -> str | None:
    """Return a CPU or memory key of `quota` that a container of `spec` leaves unset, which the quota forbids."""
    if (spec.pod_requests, spec.pod_limits) != (UNSET_RESOURCES, UNSET_RESOURCES):
        return None
    for container in spec.containers:
        for prefix, amounts in (
            ("", container.requests),
            ("requests.", container.requests),
            ("limits.", container.limits),
        ):
            for resource in RESOURCES:
                if prefix + resource in quota.hard and amounts.get_amount(resource) is None:
                    return prefix + resource
    return None


def _is_in_scope(scope: SelectorRequirement, spec: PodSpec) -> bool:
    match scope.key:
        case "BestEffort" | "NotBestEffort":
            return (get_qos_class(spec) == "BestEffort") == (scope.key == "BestEffort")
        case "Terminating" | "NotTerminating":
            return spec.has_active_deadline == (scope.key == "Terminating")
        case "PriorityClass":
            return is_requirement_met(scope, spec.priority_class_name or None)
        case "CrossNamespacePodAffinity":
            return any(term.namespaces or term.namespace_selector is not None for term in spec.pod_affinity_terms)
    return False  # The scope applies to another kind, such as PersistentVolumeClaim.
