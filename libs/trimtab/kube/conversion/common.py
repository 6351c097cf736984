"""Decoding and conversion of the fields that API objects of every kind have in common."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from trimtab.api.annotations import filter_annotations
from trimtab.api.objects import (
    UNSET_RESOURCES,
    Labels,
    NodeAffinityTerm,
    Owner,
    Resources,
    Selector,
    SelectorRequirement,
    WorkloadId,
)
from trimtab.cluster.selectors import build_selector
from trimtab.kube.kinds import qualify_kind
from trimtab.units import parse_amount, parse_millicores

DecodedT = TypeVar("DecodedT")
Quantity = str | int | float
Quantities = dict[str, Quantity]

EMPTY_JSON_OBJECT = Raw(b"{}")
NO_LABELS: Labels = {}
_MAX_MESSAGE_LENGTH = 1000
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,20}://\S+")
# Far beyond any machine, yet sums of many such amounts still fit in 64 bits.
_MAX_AMOUNT = 2**56


class ApiStruct(Struct, rename="camel", gc=False):
    """The fields that Trimtab needs from one part of an API object. The decoder skips all others."""


class RawObject(ApiStruct):
    """Any object or list of objects. Its parts stay undecoded until its kind is known."""

    kind: str = ""
    api_version: str = ""
    metadata: Raw = EMPTY_JSON_OBJECT
    spec: Raw = EMPTY_JSON_OBJECT
    status: Raw = EMPTY_JSON_OBJECT
    value: Raw = Raw(b"0")  # of a PriorityClass


class OwnerReference(Struct, frozen=True, rename="camel", gc=False):
    kind: str
    name: str
    uid: str = ""
    controller: bool = False
    api_version: str = ""


class ObjectMeta(ApiStruct):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: Labels = {}
    annotations: Labels = {}
    owner_references: tuple[OwnerReference, ...] = ()

    def get_common_fields(self) -> dict[str, Any]:
        """Return the fields of `KubeObject`."""
        return {
            "name": self.name,
            "namespace": self.namespace,
            "uid": self.uid,
            "created_s": convert_timestamp_s(self.creation_timestamp) or 0.0,
            "labels": self.labels or NO_LABELS,
            "annotations": self.get_filtered_annotations(),
        }

    def get_filtered_annotations(self) -> Labels:
        return (self.annotations and filter_annotations(self.annotations)) or NO_LABELS


class ApiCondition(ApiStruct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    observed_generation: int = 0


class MatchExpression(ApiStruct):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class LabelSelector(ApiStruct):
    match_labels: Labels = {}
    match_expressions: tuple[MatchExpression, ...] = ()


class NodeSelectorTerm(ApiStruct):
    match_expressions: tuple[MatchExpression, ...] = ()
    match_fields: tuple[MatchExpression, ...] = ()


class NodeSelector(ApiStruct):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class TargetReference(ApiStruct):
    kind: str
    name: str
    api_version: str = ""

    def get_workload_id(self, namespace: str) -> WorkloadId:
        return WorkloadId(namespace, qualify_kind(self.kind, self.api_version), self.name)


_decoders: dict[type, "msgspec.json.Decoder[Any]"] = {}


def decode_json_as(data: bytes | Raw, target_type: type[DecodedT]) -> DecodedT:
    """Decode the JSON `data` as `target_type`, treating a null field as unset."""
    decoder = _decoders.get(target_type) or _decoders.setdefault(target_type, msgspec.json.Decoder(target_type))
    try:
        decoded: DecodedT = decoder.decode(data)
    except msgspec.ValidationError:
        # In Kubernetes, null means unset. It is rare, so it is handled here and not in every field's type.
        decoded = decoder.decode(msgspec.json.encode(_remove_nulls(msgspec.json.decode(data) or {})))
    return decoded


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(child) for key, child in value.items() if child is not None}
    return [_remove_nulls(child) for child in value] if isinstance(value, list) else value


def convert_timestamp_s(timestamp: datetime | None) -> float | None:
    return timestamp.timestamp() if timestamp else None


def sanitize_message(message: str) -> str:
    """Truncate another program's `message` and redact its URLs, which may contain a password or a token."""
    return _URL.sub("[address]", message[:_MAX_MESSAGE_LENGTH])


@lru_cache(maxsize=4096)
def convert_owner(references: tuple[OwnerReference, ...]) -> Owner | None:
    if not references:
        return None
    owner = next((reference for reference in references if reference.controller), references[0])
    return Owner(qualify_kind(owner.kind, owner.api_version), owner.name, owner.uid)


@lru_cache(maxsize=4096)
def convert_quantity(resource: str, quantity: Quantity) -> int:
    """Return `quantity` in millicores if `resource` is one of the names for CPU, else in whole units."""
    is_cpu = resource in ("cpu", "requests.cpu", "limits.cpu")
    return min(parse_millicores(quantity) if is_cpu else parse_amount(quantity), _MAX_AMOUNT)


def convert_quantities(quantities: Quantities) -> dict[str, int]:
    return {resource: convert_quantity(resource, quantity) for resource, quantity in quantities.items()}


def convert_resources(quantities: Quantities) -> Resources:
    return _build_resources(quantities.get("cpu"), quantities.get("memory")) if quantities else UNSET_RESOURCES


@lru_cache(maxsize=4096)
def _build_resources(cpu: Quantity | None, memory: Quantity | None) -> Resources:
    return Resources(
        None if cpu is None else convert_quantity("cpu", cpu),
        None if memory is None else convert_quantity("memory", memory),
    )


def convert_requirements(expressions: tuple[MatchExpression, ...], labels: Labels | None = None) -> Selector:
    if not expressions and not labels:
        return ()
    return build_selector(
        (
            SelectorRequirement(expression.key, expression.operator, tuple(sorted(set(expression.values))))
            for expression in expressions
        ),
        labels,
    )


def convert_label_selector(selector: LabelSelector | None) -> Selector | None:
    return None if selector is None else convert_requirements(selector.match_expressions, selector.match_labels)


def convert_node_term(term: NodeSelectorTerm, weight: int = 0) -> NodeAffinityTerm:
    return NodeAffinityTerm(
        convert_requirements(term.match_expressions), convert_requirements(term.match_fields), weight
    )


def convert_node_selector(selector: NodeSelector | None) -> tuple[NodeAffinityTerm, ...] | None:
    return None if selector is None else tuple(map(convert_node_term, selector.node_selector_terms))
