"""JSON Patch operations that give a new pod its size and its steering hint."""

from typing import Any

import orjson

from trimtab.api.annotations import CANARY, OBSERVED_CONTAINERS, ORIGINAL_SIZES, REQUIRED_DOMAINS, STEERED
from trimtab.api.objects import RESOURCES, SCORE_LEVELING_CONSTRAINT, Container, Pod, Resources
from trimtab.api.records import SteeringHint
from trimtab.cluster.original_resources import decode_originals, restore_originals
from trimtab.cluster.pod_resources import (
    POD_LEVEL,
    build_resource_fields,
    format_quantities,
    get_containers_by_name,
    iter_long_running_containers,
)
from trimtab.cluster.replacement import STEER_WEIGHT
from trimtab.cluster.required_domains import encode_required_domains

JsonObject = dict[str, Any]

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def build_add_operation(path: str, value: object) -> JsonObject:
    """Return a JSON Patch `add`, which also replaces an existing value at `path`."""
    return {"op": "add", "path": path, "value": value}


def build_size_patch(raw_pod: JsonObject, pod: Pod, admitted: Pod) -> list[JsonObject]:
    old_containers, new_containers = get_containers_by_name(pod.spec), get_containers_by_name(admitted.spec)
    patch = [
        build_add_operation(
            f"/spec/{field}/{index}/resources",
            _merge_resources(container.get("resources") or {}, old_containers[name], new_containers[name]),
        )
        for field in ("initContainers", "containers")
        for index, container in enumerate(raw_pod["spec"].get(field) or ())
        if (name := container["name"]) in old_containers and old_containers[name] != new_containers[name]
    ]
    if old_containers.get(POD_LEVEL) != new_containers.get(POD_LEVEL):
        resources = _merge_resources(raw_pod["spec"]["resources"], old_containers[POD_LEVEL], new_containers[POD_LEVEL])
        patch.append(build_add_operation("/spec/resources", resources))
    return patch


def build_size_annotations(admitted: Pod, vpa_name: str) -> dict[str, str]:
    """Return Trimtab's annotations and those of upstream's webhook, on which dashboards and scripts rely."""
    originals = decode_originals(admitted)
    before = get_containers_by_name(restore_originals(admitted.spec, originals))
    containers = sorted(iter_long_running_containers(admitted.spec), key=lambda container: container.role != "app")
    annotations = {OBSERVED_CONTAINERS: ", ".join(container.name for container in containers)}
    if originals:
        changes = (
            f"container {index}: {_format_changes(before[container.name], container)}"
            for index, container in enumerate(containers)
        )
        annotations["vpaUpdates"] = f"Pod resources updated by {vpa_name}: {'; '.join(changes)}"
        annotations[ORIGINAL_SIZES] = admitted.annotations[ORIGINAL_SIZES]
    if CANARY in admitted.annotations:
        annotations[CANARY] = admitted.annotations[CANARY]
    for name, original in originals.items():
        if "cpu" in original and original["cpu"].boosted_request:
            fields = build_resource_fields(before[name].requests, before[name].limits)
            annotations[f"vpaCpuStartupBoost/{name}"] = orjson.dumps(fields).decode()
    return annotations


def build_steering_patch(raw_pod: JsonObject, hint: SteeringHint) -> list[JsonObject]:
    """Add `hint` as a node affinity. Unless `hint.is_required`, it is preferred, and cannot leave a pod Pending."""
    expressions = [
        {"key": key, "operator": "In", "values": list(domains)}
        for key, domains in hint.target_domains.items()
        if domains
    ]
    term = {"weight": STEER_WEIGHT, "preference": {"matchExpressions": expressions}}
    affinity = raw_pod["spec"].get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    if hint.is_required:
        return _build_required_affinity_patch(affinity, expressions)
    preferred = node_affinity.get(_PREFERRED) or []
    if not expressions or (term in preferred and STEERED in (raw_pod["metadata"].get("annotations") or {})):
        return []
    return [
        build_add_operation(
            "/spec/affinity", affinity | {"nodeAffinity": node_affinity | {_PREFERRED: [*preferred, term]}}
        )
    ]


def build_score_leveling_patch(raw_pod: JsonObject) -> list[JsonObject]:
    """Add `SCORE_LEVELING_CONSTRAINT`, unless the API server would reject it for repeating a topology key."""
    constraints = raw_pod["spec"].get("topologySpreadConstraints") or []
    key, max_skew = SCORE_LEVELING_CONSTRAINT.topology_key, SCORE_LEVELING_CONSTRAINT.max_skew
    if any(constraint.get("topologyKey") == key for constraint in constraints):
        return []
    constraint = {"topologyKey": key, "maxSkew": max_skew, "whenUnsatisfiable": "ScheduleAnyway"}
    return [build_add_operation("/spec/topologySpreadConstraints", [*constraints, constraint])]


def build_steering_annotations(hint: SteeringHint) -> dict[str, str]:
    annotations = {
        STEERED: "; ".join(f"{key}={','.join(domains[:10])}" for key, domains in hint.target_domains.items())
    }
    return {REQUIRED_DOMAINS: encode_required_domains(hint.target_domains)} if hint.is_required else annotations


def build_annotation_patch(raw_pod: JsonObject, annotations: dict[str, str]) -> list[JsonObject]:
    existing = raw_pod["metadata"].get("annotations") or {}
    return (
        []
        if annotations.items() <= existing.items()
        else [build_add_operation("/metadata/annotations", existing | annotations)]
    )


def _build_required_affinity_patch(affinity: JsonObject, expressions: list[JsonObject]) -> list[JsonObject]:
    """Add `expressions` to every required term, since a node needs to match only one term."""
    node_affinity = affinity.get("nodeAffinity") or {}
    old_terms = (node_affinity.get(_REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    terms = []
    for term in old_terms:
        own_expressions = term.get("matchExpressions") or []
        added_expressions = [expression for expression in expressions if expression not in own_expressions]
        terms.append(term | {"matchExpressions": [*own_expressions, *added_expressions]})
    value = affinity | {"nodeAffinity": node_affinity | {_REQUIRED: {"nodeSelectorTerms": terms}}}
    return [] if terms == old_terms else [build_add_operation("/spec/affinity", value)]


def _merge_resources(raw_resources: JsonObject, old_container: Container, new_container: Container) -> JsonObject:
    def merge_quantities(name: str, before: Resources, after: Resources) -> JsonObject:
        changed = [resource for resource in RESOURCES if before.get_amount(resource) != after.get_amount(resource)]
        unchanged = {key: value for key, value in (raw_resources.get(name) or {}).items() if key not in changed}
        return unchanged | {key: value for key, value in format_quantities(after).items() if key in changed}

    return raw_resources | {
        "requests": merge_quantities("requests", old_container.requests, new_container.requests),
        "limits": merge_quantities("limits", old_container.limits, new_container.limits),
    }


def _format_changes(old_container: Container, new_container: Container) -> str:
    fields = (
        ("request", old_container.requests, new_container.requests),
        ("limit", old_container.limits, new_container.limits),
    )
    return ", ".join(
        f"{resource} {field}"
        for field, before, after in fields
        for resource in RESOURCES
        if before.get_amount(resource) != after.get_amount(resource)
    )
