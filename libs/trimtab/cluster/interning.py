"""Interns the equal parts of stored objects, which greatly reduces the memory of a large cluster's view.

A field is only ever replaced by an equal value, so readers of an object observe no change.
"""

from collections.abc import Callable, Hashable
from sys import intern
from typing import Any, TypeVar

from msgspec.structs import force_setattr

from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import (
    Container,
    KubeObject,
    Labels,
    Owner,
    Pod,
    PodSpec,
    Selector,
    Service,
    Workload,
    WorkloadId,
)
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import Recommendation
from trimtab.cluster.cpython_compat import delete_unreferenced_entries

ValueT = TypeVar("ValueT", bound=Hashable)

_NO_LABELS: Labels = {}
_MIN_SWEEP_SIZE = 10_000


class _InternPool(dict[Any, Any]):
    """One instance of each value. Structs support no weak references, so unused values are swept as it grows."""

    _next_sweep_size = _MIN_SWEEP_SIZE

    def intern_value(self, value: ValueT) -> ValueT:
        interned: ValueT = self.setdefault(value, value)
        if len(self) >= self._next_sweep_size:
            delete_unreferenced_entries(self)
            self._next_sweep_size = max(_MIN_SWEEP_SIZE, len(self) * 5 // 4)
        return interned


_pool = _InternPool()
_intern_value = _pool.intern_value


def intern_pod(pod: Pod, sibling: Pod | None, owner: Workload | None) -> None:
    """Intern the fields of `pod`. Comparing with `sibling`, which is usually equal, is cheaper than a lookup."""
    force_setattr(pod, "node", intern(pod.node))
    force_setattr(pod, "phase", intern(pod.phase))
    if pod.started_s == pod.created_s:
        force_setattr(pod, "started_s", pod.created_s)
    for field, intern_field in _POD_FIELD_INTERNERS:
        value = getattr(pod, field)
        force_setattr(
            pod,
            field,
            sibling_value if sibling and value == (sibling_value := getattr(sibling, field)) else intern_field(value),
        )
    if owner and pod.labels == owner.template_labels:
        force_setattr(pod, "labels", owner.template_labels)


def intern_name(item: KubeObject, previous_version: KubeObject) -> None:
    """Reuse the name string of `previous_version`, which the indexes still reference."""
    force_setattr(item, "name", previous_version.name)


def intern_object(item: KubeObject) -> None:
    """Intern the fields of `item`, which is of any kind but Pod."""
    _set_fields(item, namespace=intern(item.namespace), name=intern(item.name))
    _set_fields(item, labels=_intern_labels(item.labels), annotations=item.annotations or _NO_LABELS)
    if isinstance(item, Workload):
        has_same_labels = item.template_labels == item.labels
        _set_fields(
            item,
            uid=intern(item.uid),
            owner=_intern_owner(item.owner),
            workload_kind=intern(item.workload_kind),
            api_version=intern(item.api_version),
            selector=_intern_selector(item.selector),
            template=item.template and _intern_spec(item.template),
            template_labels=item.labels if has_same_labels else _intern_labels(item.template_labels),
            template_annotations=item.template_annotations or _NO_LABELS,
        )
    elif isinstance(item, VerticalPodAutoscaler):
        _set_fields(item, target=item.target and _intern_workload_id(item.target), update_mode=intern(item.update_mode))
        _set_fields(
            item, uid=intern(item.uid), recommender=intern(item.recommender), conditions=_intern_value(item.conditions)
        )
        _intern_container_recommendations(item.recommendations)
    elif isinstance(item, PodDisruptionBudget | Service):
        _set_fields(item, selector=_intern_selector(item.selector))
    elif isinstance(item, Node):
        _set_fields(item, image_bytes={intern(name): _intern_value(size) for name, size in item.image_bytes.items()})


def _intern_workload_id(workload: WorkloadId) -> WorkloadId:
    return WorkloadId(*map(intern, workload))


def intern_recommendation(recommendation: Recommendation) -> None:
    _set_fields(
        recommendation,
        workload=_intern_workload_id(recommendation.workload),
        algorithm=intern(recommendation.algorithm),
    )
    _set_fields(recommendation, vpa_name=intern(recommendation.vpa_name), vpa_uid=intern(recommendation.vpa_uid))
    _intern_container_recommendations(recommendation.containers)


def _intern_container_recommendations(recommendations: tuple[ContainerRecommendation, ...]) -> None:
    for recommendation in recommendations:
        _set_fields(recommendation, container=intern(recommendation.container), reason=intern(recommendation.reason))
        _set_fields(
            recommendation,
            target=_intern_value(recommendation.target),
            uncapped_target=_intern_value(recommendation.uncapped_target),
        )


def _intern_spec(spec: PodSpec) -> PodSpec:
    """Intern containers separately, since owners and pods share them, and most workloads share their sidecars."""
    if (interned := _pool.get(spec)) is not None:
        return interned  # type: ignore[no-any-return]
    _set_fields(
        spec,
        containers=tuple(map(_intern_container, spec.containers)),
        tolerations=_intern_value(spec.tolerations),
        node_selector=_intern_selector(spec.node_selector),
        required_node_affinity=_intern_value(spec.required_node_affinity),
        scheduler_name=intern(spec.scheduler_name),
        priority_class_name=intern(spec.priority_class_name),
    )
    for constraint in spec.topology_spread_constraints:
        _set_fields(
            constraint,
            topology_key=intern(constraint.topology_key),
            selector=_intern_selector(constraint.selector),
            match_label_keys=_intern_value(constraint.match_label_keys),
        )
    return _intern_value(spec)


def _intern_container(container: Container) -> Container:
    if (interned := _intern_value(container)) is container:
        _set_fields(container, name=intern(container.name), image=intern(container.image))
    return interned


def _intern_selector(selector: Selector | None) -> Selector | None:
    for requirement in selector or ():
        if requirement not in _pool:
            _set_fields(
                requirement,
                key=intern(requirement.key),
                operator=intern(requirement.operator),
                values=tuple(map(intern, requirement.values)),
            )
    return selector and tuple(map(_intern_value, selector))


def _intern_owner(owner: Owner | None) -> Owner | None:
    return owner and Owner(intern(owner.kind), intern(owner.name), intern(owner.uid))


def _intern_labels(labels: Labels) -> Labels:
    return {intern(key): intern(value) for key, value in labels.items()} if labels else _NO_LABELS


def _set_fields(item: Any, **equal_values: object) -> None:
    for field, value in equal_values.items():
        force_setattr(item, field, value)


_POD_FIELD_INTERNERS: tuple[tuple[str, Callable[[Any], Any]], ...] = (
    ("spec", _intern_spec),
    ("labels", _intern_labels),
    ("annotations", _intern_labels),
    ("owner", _intern_owner),
    ("namespace", intern),
)
