"""The VPA object that the label `trimtab.io/update-mode`, or `--default-update-mode`, implies for a workload.

It exists only in memory, and is built on each request. `policy` decides whether a real VPA object overrides it.
"""

import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from trimtab.api.annotations import CONTROLLED_RESOURCES, CONTROLLED_VALUES, MAX_ALLOWED, MIN_ALLOWED, UNREADABLE
from trimtab.api.autoscaling import ContainerResourcePolicy, UpdateMode, VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, KubeObject, Pod, Resources, Workload, WorkloadId
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.view import Change, ClusterView
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings, get_skipped_namespaces
from trimtab.units import MIB, parse_amount, parse_millicores

UPDATE_MODES = (*get_args(UpdateMode), "Auto")
_POLICY_ANNOTATIONS = (MIN_ALLOWED, MAX_ALLOWED, CONTROLLED_RESOURCES, CONTROLLED_VALUES)
_CONTROLLED_VALUES = ("RequestsAndLimits", "RequestsOnly")
# `cpu=500` and `memory=512` lack a unit.
_VALID_AMOUNTS = {"cpu": range(1, 500_000), "memory": range(MIB, 2**50)}
_MAX_MINIMUM_MILLICORES = 49_999  # So does `cpu=50` as a minimum, which would raise every container at once.
_MAX_ERROR_LENGTH = 500


class ImplicitVpa(VerticalPodAutoscaler, frozen=True, kw_only=True):
    """`name` is `Kind/name`, which no real object can have. `uid` is a checksum of the mode and the annotations."""

    source: str  # What sets the mode, as the subject of a sentence.


class _Scope(NamedTuple):
    kind: str
    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]


def has_implicit_vpas(view: ClusterView, settings: Settings, namespace: str) -> bool:
    """Return whether any workload in `namespace` may have an implicit VPA, in constant time."""
    namespace_object = view.get_objects(Namespace).get(namespace)
    return bool(
        _get_default_mode(settings, namespace)
        or (namespace_object and UPDATE_MODE_LABEL in namespace_object.labels)
        or view.get_namespace(namespace).update_mode_label_count
    )


def build_implicit_vpa(
    view: ClusterView, settings: Settings, workload: WorkloadId, pod: Pod | None = None
) -> ImplicitVpa | None:
    """Return the implicit VPA of `workload`, if any. `pod` is one of its pods, which the view may lack.

    The label and each annotation are resolved separately: the nearest scope that has one supplies its value.
    """
    if not has_implicit_vpas(view, settings, workload.namespace):
        return None
    namespace = view.get_namespace(workload.namespace)
    subject = _find_subject(namespace, workload, pod)
    if subject is None or (subject.owner and subject.owner.kind == "Node"):  # A static pod cannot be resized.
        return None
    scopes = _list_scopes(view, namespace, workload, subject)
    if scope := next((scope for scope in scopes if UPDATE_MODE_LABEL in scope.labels), None):
        mode, source = scope.labels[UPDATE_MODE_LABEL], f"the label {UPDATE_MODE_LABEL} on {scope.kind} {scope.name}"
    elif mode := _get_default_mode(settings, workload.namespace):
        source = "--default-update-mode"
    else:
        return None
    if UNREADABLE in subject.annotations or (_is_unwatched(workload, subject) and scope is not scopes[0]):
        mode, source = "Off", f"{source}, without a readable {workload.kind} to override it (see --workload-kind),"
    annotations = {key: value for scope in reversed(scopes) for key, value in scope.annotations.items()}
    return ImplicitVpa(
        name=f"{workload.kind}/{workload.name}",
        namespace=workload.namespace,
        created_s=subject.created_s,
        target=workload,
        source=source,
        **_parse_policy_fields(mode, *map(annotations.get, _POLICY_ANNOTATIONS)),
    )


def has_policy_metadata_changed(change: Change) -> bool:
    """Return whether `change` sets, edits or removes the label or one of its annotations."""
    return _get_policy_metadata(change.old) != _get_policy_metadata(change.new)


def describe_vpa(vpa: VerticalPodAutoscaler) -> str:
    return vpa.source if isinstance(vpa, ImplicitVpa) else f"VerticalPodAutoscaler {vpa.name}"


def parse_update_mode(text: str, name: str) -> str:
    """Return the `UpdateMode` for `text`. Raise `InvalidInputError` that mentions `name` if there is none."""
    if text not in UPDATE_MODES:
        raise InvalidInputError(f"{name} must be one of {', '.join(UPDATE_MODES)}, not {text!r}")
    return "Recreate" if text == "Auto" else text


def _get_default_mode(settings: Settings, namespace: str) -> str:
    return "" if namespace in get_skipped_namespaces(settings) else settings.default_update_mode


def _get_policy_metadata(item: KubeObject | None) -> list[str | None]:
    if item is None or (isinstance(item, Pod) and not item.annotations and UPDATE_MODE_LABEL not in item.labels):
        return []
    values = [item.labels.get(UPDATE_MODE_LABEL), *map(item.annotations.get, _POLICY_ANNOTATIONS)]
    if isinstance(item, Workload):
        values += [
            item.template_labels.get(UPDATE_MODE_LABEL),
            *map(item.template_annotations.get, _POLICY_ANNOTATIONS),
        ]
    return values if any(value is not None for value in values) else []


def _find_subject(namespace: NamespaceView, workload: WorkloadId, pod: Pod | None) -> Workload | Pod | None:
    """Return the object of `workload`, else one of its pods."""
    workload_object = namespace.get_workload(workload.kind, workload.name)
    return workload_object or pod or next(reversed(namespace.list_workload_pods(workload)), None)


def _is_unwatched(workload: WorkloadId, subject: Workload | Pod) -> bool:
    """Return whether the labels of `workload` are unknown. A Job's first pod can precede it, so it is exempt."""
    return isinstance(subject, Pod) and workload.kind not in ("Pod", "Job")


def _list_scopes(
    view: ClusterView, namespace: NamespaceView, workload: WorkloadId, subject: Workload | Pod
) -> list[_Scope]:
    """Return the metadata that may carry the label and the annotations, nearest first."""
    items: list[KubeObject] = [subject]
    if workload.kind not in ("Deployment", "CronJob"):  # A custom resource may own a Deployment or a StatefulSet.
        children = namespace.list_workload_objects(workload)[1:] if isinstance(subject, Workload) else ()
        items[:0] = (child for child in children if child.kind not in ("ReplicaSet", "Job"))
    scopes = []
    for item in items:
        scopes.append(_Scope(item.kind, item.name, item.labels, item.annotations))
        if isinstance(item, Workload):
            scopes.append(_Scope(item.kind, item.name, item.template_labels, item.template_annotations))
    if namespace_object := view.get_objects(Namespace).get(workload.namespace):
        scopes.append(_Scope("namespace", workload.namespace, namespace_object.labels, namespace_object.annotations))
    return scopes


@lru_cache(maxsize=1024)
def _parse_policy_fields(mode: str, *annotation_values: str | None) -> dict[str, Any]:
    """Return fields for an `ImplicitVpa`. An invalid value gives mode Off and a `validation_error`."""
    fields: dict[str, Any] = {"uid": f"implicit-{zlib.crc32(repr((mode, annotation_values)).encode()):08x}"}
    try:
        fields["update_mode"] = parse_update_mode(mode, f"the label {UPDATE_MODE_LABEL}")
        if any(value is not None for value in annotation_values):
            fields["container_policies"] = (_parse_container_policy(*annotation_values),)
    except InvalidInputError as error:
        fields |= {"update_mode": "Off", "validation_error": str(error)[:_MAX_ERROR_LENGTH]}
    return fields


def _parse_container_policy(
    min_text: str | None, max_text: str | None, resources_text: str | None, controlled_values: str | None
) -> ContainerResourcePolicy:
    minimum, maximum = _parse_bound(min_text, MIN_ALLOWED), _parse_bound(max_text, MAX_ALLOWED)
    if (minimum.cpu_millicores or 0) > _MAX_MINIMUM_MILLICORES:
        raise InvalidInputError(
            f"the annotation {MIN_ALLOWED} must be under 50 cores, not {min_text!r}; write millicores as in 'cpu=100m'"
        )
    for resource in RESOURCES:
        if (minimum.get_amount(resource) or 0) > (maximum.get_amount(resource) or float("inf")):
            raise InvalidInputError(
                f"{resource} is higher in {MIN_ALLOWED} ({min_text}) than in {MAX_ALLOWED} ({max_text})"
            )
    names = set(RESOURCES) if resources_text is None else set(_split_entries(resources_text))
    if not names <= set(RESOURCES):
        raise InvalidInputError(
            f"the annotation {CONTROLLED_RESOURCES} must be 'cpu', 'memory' or 'cpu,memory', not {resources_text!r}"
        )
    controlled_values = controlled_values and controlled_values.strip()
    if controlled_values not in (None, *_CONTROLLED_VALUES):
        raise InvalidInputError(
            f"the annotation {CONTROLLED_VALUES} must be {' or '.join(_CONTROLLED_VALUES)}, not {controlled_values!r}"
        )
    return ContainerResourcePolicy(
        min_allowed=minimum,
        max_allowed=maximum,
        controlled_resources=tuple(resource for resource in RESOURCES if resource in names),
        requests_only=controlled_values == "RequestsOnly",
        preserves_limit_ratio=controlled_values == "RequestsAndLimits",
    )


def _split_entries(text: str) -> list[str]:
    """Split `text` at commas and line breaks, as in a YAML block scalar."""
    return re.split(r"\s*[,\n]\s*", text.strip().removesuffix(",").strip())


def _parse_bound(text: str | None, annotation: str) -> Resources:
    """Parse a value such as `cpu=100m,memory=128Mi`."""
    if text is None:
        return UNSET_RESOURCES
    error = InvalidInputError(f"the annotation {annotation} must be like 'cpu=100m,memory=128Mi', not {text!r}")
    amounts: dict[str, int] = {}
    for entry in _split_entries(text):
        name, _, quantity = map(str.strip, entry.partition("="))
        try:
            amount = parse_millicores(quantity) if name == "cpu" else parse_amount(quantity)
        except InvalidInputError:
            raise error from None
        if name in amounts or amount not in _VALID_AMOUNTS.get(name, ()):
            raise error
        amounts[name] = amount
    return Resources(amounts.get("cpu"), amounts.get("memory"))
