"""Which sizes a pod had before Trimtab changed them, and how far it can return to them in place."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.objects import RESOURCES, Pod, PodSpec, ResourceName
from trimtab.autoscaling import in_place, pod_level
from trimtab.cluster.limit_ranges import apply_limit_range_defaults, list_limit_ranges
from trimtab.cluster.original_resources import decode_originals
from trimtab.cluster.pod_resources import (
    RESOURCE_FIELDS,
    ResizedFields,
    SizeField,
    format_resource_amount,
    get_containers_by_name,
    get_qos_class,
    get_running_spec,
    has_pod_level_resources,
    resize_container,
)
from trimtab.cluster.view import ClusterView

REFUSED_RESIZE_STATES = ("Deferred", "Infeasible")


class OriginalSizes(NamedTuple):
    """The fields of a pod that Trimtab has written."""

    amounts: Mapping[SizeField, int | None]  # In millicores or bytes; `None` if the field was not set.
    unrecorded_fields: tuple[SizeField, ...] = ()  # Resized in place, in a container that no template declares.


class RestoreStep(NamedTuple):
    resource: ResourceName
    raises_requests: bool


# The API server and the kubelet accept all of a resize or none of it. Separate calls keep a refused change from
# blocking the others, and the changes that need no capacity go first because they free some.
RESTORE_STEPS = (
    RestoreStep("memory", raises_requests=False),
    RestoreStep("cpu", raises_requests=False),
    RestoreStep("memory", raises_requests=True),
    RestoreStep("cpu", raises_requests=True),
)


def find_original_sizes(view: ClusterView, pod: Pod, resized_fields: ResizedFields) -> OriginalSizes:
    """Return the original amounts, from admission's annotation or, after an in-place resize, the owner's template.

    A field that Trimtab never wrote, or that someone else has resized since, is omitted.
    """
    recorded_originals, template = decode_originals(pod), _get_template_spec(view, pod)
    amounts: dict[SizeField, int | None] = {}
    unrecorded_fields = []
    for container_name in get_containers_by_name(pod.spec):
        for resource in RESOURCES:
            original = recorded_originals.get(container_name, {}).get(resource)
            for requirement in RESOURCE_FIELDS:
                field = SizeField(container_name, requirement, resource)
                if field in resized_fields.by_others:
                    continue
                if original is not None:
                    amounts[field] = original.request if requirement == "requests" else original.limit
                elif field in resized_fields.by_trimtab and container_name in get_containers_by_name(template):
                    amounts[field] = field.get_amount(template)
                elif field in resized_fields.by_trimtab:
                    unrecorded_fields.append(field)
    return OriginalSizes(amounts, tuple(unrecorded_fields))


def find_changed_fields(pod: Pod, originals: OriginalSizes) -> list[SizeField]:
    """Return the fields that differ from `originals`, in the spec of `pod` or in its running containers."""
    specs = (pod.spec, get_running_spec(pod))
    changed_fields = [
        field for field, amount in originals.amounts.items() if any(field.get_amount(spec) != amount for spec in specs)
    ]
    return [*changed_fields, *originals.unrecorded_fields]


def plan_resize(pod: Pod, originals: OriginalSizes, steps: Collection[RestoreStep] = RESTORE_STEPS) -> PodSpec:
    """Return the spec of `pod` after `steps`, each going as far toward `originals` as it can without disruption."""
    spec, running_spec = pod.spec, get_running_spec(pod)
    for step in () if has_pod_level_resources(spec) else steps:
        for container_name in get_containers_by_name(spec):
            request_field, limit_field = (
                SizeField(container_name, "requests", step.resource),
                SizeField(container_name, "limits", step.resource),
            )
            request = _get_reachable_amount(pod, spec, originals, request_field)
            limit = _get_reachable_amount(pod, spec, originals, limit_field)
            if not step.raises_requests and (request or 0) > (request_field.get_amount(running_spec) or 0):
                request = request_field.get_amount(spec)
            containers = (
                resize_container(container, step.resource, request, limit)
                if container.name == container_name
                else container
                for container in spec.containers
            )
            candidate_spec = replace(spec, containers=tuple(containers))
            is_valid = not limit or (request or 0) <= limit
            requires_restart = (
                bool(pod.node)
                and in_place.is_restart_required(spec, candidate_spec)
                and in_place.is_restart_required(running_spec, candidate_spec)
            )
            if is_valid and not requires_restart and get_qos_class(candidate_spec) == get_qos_class(spec):
                spec = candidate_spec
    return spec


def find_restart_reason(pod: Pod, originals: OriginalSizes, rejection: str = "") -> str | None:
    """Return why only a new pod can have `originals`, or `None` if resizing `pod` in place is enough.

    `rejection` is why the API server does not resize `pod`, if it does not.
    """
    planned_spec = plan_resize(pod, originals)
    unreachable_fields = [
        field for field, amount in originals.amounts.items() if field.get_amount(planned_spec) != amount
    ]
    reasons = [_explain_unreachable_field(pod, originals, field) for field in unreachable_fields]
    reasons += [f"no template declares container {field.container}" for field in originals.unrecorded_fields]
    if rejection and planned_spec != pod.spec:
        reasons.append(rejection)
    if pod.resize_status in REFUSED_RESIZE_STATES and any(
        field.get_amount(pod.spec) == amount != field.get_amount(get_running_spec(pod))
        for field, amount in originals.amounts.items()
    ):
        reasons.append(in_place.append_kubelet_message(f"the kubelet answered {pod.resize_status}", pod))
    return "; ".join(dict.fromkeys(reasons)) or None


def format_changes(pod: Pod, originals: OriginalSizes) -> str:
    """Describe each field whose running amount is not the original, as in `app CPU request 400m -> 100m`."""
    running_spec, changes = get_running_spec(pod), []
    for field in find_changed_fields(pod, originals):
        current_amount, original_text = field.get_amount(running_spec), "unknown"
        if field in originals.amounts:
            original_text = format_resource_amount(field.resource, originals.amounts[field])
            if current_amount == originals.amounts[field]:  # Only the spec differs, since a resize is pending.
                current_amount = field.get_amount(pod.spec)
        changes.append(f"{field} {format_resource_amount(field.resource, current_amount)} -> {original_text}")
    return ", ".join(changes)


def _get_template_spec(view: ClusterView, pod: Pod) -> PodSpec:
    namespace = view.get_namespace(pod.namespace)
    owner = namespace.get_owner(pod)
    if owner is None or owner.template is None:
        return PodSpec()
    return apply_limit_range_defaults(owner.template, list_limit_ranges(namespace))


def _get_reachable_amount(pod: Pod, spec: PodSpec, originals: OriginalSizes, field: SizeField) -> int | None:
    """Return the original amount of `field`, or its amount in `spec` if it cannot be set in place."""
    original = originals.amounts.get(field)
    return field.get_amount(spec) if original is None or _is_memory_limit_decrease(pod, field, original) else original


def _is_memory_limit_decrease(pod: Pod, field: SizeField, amount: int) -> bool:
    if not pod.node or (field.requirement, field.resource) != ("limits", "memory"):
        return False
    running_limit = field.get_amount(get_running_spec(pod))
    return not running_limit or 0 < amount < running_limit


def _explain_unreachable_field(pod: Pod, originals: OriginalSizes, field: SizeField) -> str:
    original = originals.amounts[field]
    limit_field = field._replace(requirement="limits")
    limit = originals.amounts.get(limit_field, limit_field.get_amount(pod.spec))
    request_field = field._replace(requirement="requests")
    request = originals.amounts.get(request_field, request_field.get_amount(pod.spec))
    if has_pod_level_resources(pod.spec):
        return pod_level.IN_PLACE_REFUSAL.reason
    if original is None:
        return "a request or limit cannot be removed in place"
    if limit and _is_memory_limit_decrease(pod, limit_field, limit):
        return "a running container's memory limit is never lowered in place"
    if pod.node and field.resource in get_containers_by_name(pod.spec)[field.container].restart_on_resize:
        return f"the resizePolicy of container {field.container} is RestartContainer"
    if limit and (request or 0) > limit:
        return f"the {request_field} would exceed its limit"
    return f"the QoS class would change from {get_qos_class(pod.spec)}"
