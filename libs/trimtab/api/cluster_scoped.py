"""Stored forms of the objects that belong to no namespace, which every partition receives."""

from msgspec import field

from trimtab.api.objects import (
    FrozenStruct,
    HostPort,
    KubeObject,
    Labels,
    NodeAffinityTerm,
    PodAffinityTerm,
    Resources,
    Taint,
)


class Node(KubeObject, frozen=True, kw_only=True):
    KIND = "Node"
    allocatable: dict[str, int] = {}  # by resource name; CPU is in millicores
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    ready: bool = True
    image_bytes: dict[str, int] = {}
    kubelet_version: tuple[int, ...] = ()  # major, minor and patch; empty if unknown


class NodeType(FrozenStruct, frozen=True):
    """The labels and the lasting taints that some nodes of one zone have in common."""

    labels: Labels
    taints: tuple[Taint, ...]
    last_seen_s: float


class ZoneHistory(KubeObject, frozen=True, kw_only=True):
    """The node types that the zone `name` has had in the last 7 days. It outlives its nodes, and is never listed."""

    KIND = "ZoneHistory"
    node_types: tuple[NodeType, ...] = ()
    ignored_label_keys: tuple[str, ...] = ()  # Left out of `node_types`, since they have too many values.
    updated_s: float = 0.0


class ExistingPodTerm(FrozenStruct, frozen=True):
    """An affinity or anti-affinity term of the pods on a node."""

    namespace: str
    term: PodAffinityTerm
    pod_count: int = field(default=1, name="pods")


class NodeLoad(KubeObject, frozen=True, kw_only=True):
    """The aggregate of a node's pods, for views that contain only some namespaces. `name` is the node's name."""

    KIND = "NodeLoad"
    requested: dict[str, int] = {}  # keyed like `Node.allocatable`, `pods` included
    # The requests that the scheduler scores with, in which a missing request has a default value.
    non_zero_requested: Resources = field(default=Resources(0, 0), name="scored")
    host_ports: tuple[HostPort, ...] = ()
    existing_pod_terms: tuple[ExistingPodTerm, ...] = field(default=(), name="residents")
    workload_pod_count: int = 0  # the active pods that are neither static nor a DaemonSet's


class PersistentVolume(KubeObject, frozen=True, kw_only=True, tag="Volume"):
    KIND = "PersistentVolume"
    required_node_affinity: tuple[NodeAffinityTerm, ...] | None = field(default=None, name="required_nodes")
    csi_driver: str = ""


class CsiNode(KubeObject, frozen=True, kw_only=True):
    """`name` is the node's name."""

    KIND = "CSINode"
    attachment_limits: dict[str, int] = {}  # by CSI driver; a driver that is not listed has no limit


class Namespace(KubeObject, frozen=True, kw_only=True):
    KIND = "Namespace"
    terminating: bool = False


class PriorityClass(KubeObject, frozen=True, kw_only=True):
    KIND = "PriorityClass"
    value: int = 0


class Lease(KubeObject, frozen=True, kw_only=True):
    """A lease of an upstream VPA component, which shows that the component is still running."""

    KIND = "Lease"
    # `namespace` stays empty, so that every consumer receives the lease.
    lease_namespace: str = field(default="", name="held_in")
    renewed_s: float = 0.0
