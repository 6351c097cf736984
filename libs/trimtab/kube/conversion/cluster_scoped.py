"""Conversion of nodes, volumes, namespaces, priority classes and upstream VPA's leases."""

import re
import sys
from datetime import datetime
from itertools import product

from msgspec import field

from trimtab.api.cluster_scoped import Lease, Namespace, Node, PersistentVolume, PriorityClass
from trimtab.api.objects import Labels, NodeAffinityTerm, SelectorRequirement, Taint
from trimtab.cluster.selectors import build_selector
from trimtab.kube.conversion.common import (
    ApiStruct,
    NodeSelector,
    ObjectMeta,
    Quantities,
    RawObject,
    convert_node_selector,
    convert_quantities,
    convert_timestamp_s,
    decode_json_as,
)
from trimtab.kube.conversion.csi import parse_csi_driver

# Not `vpa-recommender`, which upstream stopped using because GKE's own HPA controller holds a Lease of that name.
UPSTREAM_LEASES = frozenset({"vpa-admission-controller", "vpa-recommender-lease", "vpa-updater", "vpa-updater-lease"})

# The labels that bind a volume to a zone or a region. A deprecated label maps to its successor.
_TOPOLOGY_LABELS = {
    "topology.kubernetes.io/zone": None,
    "topology.kubernetes.io/region": None,
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}


class _ApiTaint(ApiStruct):
    key: str
    effect: str
    value: str = ""


class _NodeSpec(ApiStruct):
    unschedulable: bool = False
    taints: tuple[_ApiTaint, ...] = ()


class _NodeCondition(ApiStruct):
    type: str = ""
    status: str = ""


class _Image(ApiStruct):
    names: tuple[str, ...] | None = None
    size_bytes: int = 0


class _NodeInfo(ApiStruct):
    kubelet_version: str = ""


class _NodeStatus(ApiStruct):
    allocatable: Quantities = {}
    capacity: Quantities = {}
    conditions: tuple[_NodeCondition, ...] = ()
    images: tuple[_Image, ...] = ()
    node_info: _NodeInfo = field(default_factory=_NodeInfo)


class _VolumeAffinity(ApiStruct):
    required: NodeSelector | None = None


class _VolumeSpec(ApiStruct):
    node_affinity: _VolumeAffinity = field(default_factory=_VolumeAffinity)


class _LeaseSpec(ApiStruct):
    holder_identity: str | None = None
    renew_time: datetime | None = None


def convert_node(metadata: ObjectMeta, raw_object: RawObject) -> Node:
    spec, status = decode_json_as(raw_object.spec, _NodeSpec), decode_json_as(raw_object.status, _NodeStatus)
    return Node(
        **metadata.get_common_fields(),
        allocatable=convert_quantities(status.allocatable or status.capacity),
        taints=tuple(Taint(taint.key, taint.value, taint.effect) for taint in spec.taints),
        cordoned=spec.unschedulable or metadata.deletion_timestamp is not None,
        ready=any(condition.type == "Ready" and condition.status == "True" for condition in status.conditions),
        image_bytes={sys.intern(name): image.size_bytes for image in status.images for name in image.names or ()},
        kubelet_version=_parse_version(status.node_info.kubelet_version),
    )


def _parse_version(text: str) -> tuple[int, ...]:
    """Parse a version such as `v1.34.3-gke.100`. Return `()` if `text` has another form."""
    match = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})", text)
    return tuple(map(int, match.groups())) if match else ()


def convert_persistent_volume(metadata: ObjectMeta, raw_object: RawObject) -> PersistentVolume:
    terms = convert_node_selector(decode_json_as(raw_object.spec, _VolumeSpec).node_affinity.required)
    if zone_alternatives := _build_zone_alternatives(metadata.labels):
        # An empty term matches no node, and would match some if zone requirements were added to it.
        non_empty_terms = (
            [NodeAffinityTerm()]
            if terms is None
            else [term for term in terms if term.match_expressions or term.match_fields]
        )
        terms = tuple(
            NodeAffinityTerm(build_selector((*term.match_expressions, *zone_requirements)), term.match_fields)
            for term in non_empty_terms
            for zone_requirements in zone_alternatives
        )
    return PersistentVolume(
        **metadata.get_common_fields(), required_node_affinity=terms, csi_driver=parse_csi_driver(raw_object)
    )


def _build_zone_alternatives(labels: Labels) -> list[tuple[SelectorRequirement, ...]]:
    """Return the alternative sets of requirements by which a node matches a volume's zone and region `labels`."""
    alternatives_by_label = []
    for key, successor in _TOPOLOGY_LABELS.items():
        if key in labels:
            values = tuple(sorted(labels[key].split("__")))
            alternatives: list[tuple[SelectorRequirement, ...]] = [(SelectorRequirement(key, "In", values),)]
            if successor:
                alternatives.append(
                    (SelectorRequirement(key, "DoesNotExist"), SelectorRequirement(successor, "In", values))
                )
            alternatives_by_label.append(alternatives)
    if not alternatives_by_label:
        return []
    unlabelled_node_requirements = tuple(SelectorRequirement(key, "DoesNotExist") for key in _TOPOLOGY_LABELS)
    return [*(sum(alternatives, ()) for alternatives in product(*alternatives_by_label)), unlabelled_node_requirements]


def convert_namespace(metadata: ObjectMeta, raw_object: RawObject) -> Namespace:
    return Namespace(**metadata.get_common_fields(), terminating=metadata.deletion_timestamp is not None)


def convert_priority_class(metadata: ObjectMeta, raw_object: RawObject) -> PriorityClass:
    return PriorityClass(**metadata.get_common_fields(), value=decode_json_as(raw_object.value, int))


def convert_lease(metadata: ObjectMeta, raw_object: RawObject) -> Lease:
    spec = decode_json_as(raw_object.spec, _LeaseSpec)
    renewed_s = convert_timestamp_s(spec.renew_time or metadata.creation_timestamp) or 0.0
    is_released = spec.holder_identity == ""
    return Lease(name=metadata.name, lease_namespace=metadata.namespace, renewed_s=0.0 if is_released else renewed_s)
