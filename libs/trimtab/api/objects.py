"""Base types for the stored forms of Kubernetes objects, and the forms of pods, workloads, Services and claims.

A stored form has only the fields that decisions need: no env values, commands or unlisted annotations. Times are Unix
seconds. `field(name=...)` and `tag=` pin serialized names, which must not change between releases.
"""

from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct, field

Labels = dict[str, str]
ResourceName = Literal["cpu", "memory"]
RESOURCES: tuple[ResourceName, ...] = ("cpu", "memory")
_TERMINAL_PHASES = ("Succeeded", "Failed")


class FrozenStruct(Struct, frozen=True, omit_defaults=True, gc=False):
    """Immutable and acyclic, so that the garbage collector need not traverse a large cluster's objects."""


def get_base_kind(kind: str) -> str:
    """Return `kind` without the API group that a custom kind has if it shares the name of a built-in kind.

    `DaemonSet.apps.kruise.io` is a separate kind, but its pods are assumed to behave like those of a `DaemonSet`.
    """
    return kind.partition(".")[0]


class WorkloadId(NamedTuple):
    """A pod's topmost owner. A pod with no owner is a workload of kind `Pod`."""

    namespace: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class SelectorRequirement(FrozenStruct, frozen=True, array_like=True, cache_hash=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


# All requirements must be met, so the empty selector matches everything. `None` stands for nil and matches nothing.
# `matchLabels` become `In` requirements; the tuple is sorted and deduplicated, so equal selectors compare equal.
Selector = tuple[SelectorRequirement, ...]


class Resources(FrozenStruct, frozen=True):
    """CPU and memory. `None` means not set, which Kubernetes distinguishes from zero."""

    cpu_millicores: int | None = None
    memory_bytes: int | None = None

    def get_amount(self, resource: ResourceName) -> int | None:
        return self.cpu_millicores if resource == "cpu" else self.memory_bytes

    def replace_amount(self, resource: ResourceName, amount: int | None) -> "Resources":
        return Resources(amount, self.memory_bytes) if resource == "cpu" else Resources(self.cpu_millicores, amount)


UNSET_RESOURCES = Resources()


class HostPort(FrozenStruct, frozen=True, array_like=True):
    port: int
    protocol: str = "TCP"
    host_ip: str = "0.0.0.0"


class Container(FrozenStruct, frozen=True):
    name: str
    requests: Resources = UNSET_RESOURCES
    limits: Resources = UNSET_RESOURCES
    other_requests: tuple[tuple[str, int], ...] = ()  # ephemeral storage, hugepages, extended resources
    role: Literal["app", "sidecar", "init"] = "app"
    # The resources whose resize policy is RestartContainer.
    restart_on_resize: tuple[ResourceName, ...] = field(default=(), name="restarts_on")
    host_ports: tuple[HostPort, ...] = ()
    image: str = ""
    heap_bytes: int = 0  # the largest heap that its env, command or args declare
    has_unknown_heap: bool = False  # a heap is a fraction of the memory limit, or its size comes from `valueFrom`


class Taint(FrozenStruct, frozen=True, array_like=True):
    key: str
    value: str
    effect: str


class Toleration(FrozenStruct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class NodeAffinityTerm(FrozenStruct, frozen=True):
    """Matches a node that meets all of `match_expressions` and `match_fields`; an empty term matches none."""

    match_expressions: Selector = field(default=(), name="labels")
    match_fields: Selector = field(default=(), name="fields")
    weight: int = 0  # of a preferred term


class PodAffinityTerm(FrozenStruct, frozen=True, cache_hash=True):
    """One pod affinity or anti-affinity term."""

    topology_key: str
    selector: Selector | None = None
    is_anti_affinity: bool = field(default=False, name="anti")
    weight: int = 0  # 0 for a required term
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class TopologySpreadConstraint(FrozenStruct, frozen=True):
    topology_key: str
    max_skew: int = 1
    is_hard: bool = field(default=True, name="hard")
    selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    honor_affinity: bool = True
    honor_taints: bool = False


# Admission adds this soft constraint where the PodTopologySpread score would outweigh a steering term. The scheduler
# adds `max_skew` to the raw score of every node, so the normalized scores differ by at most 1. Stored pods omit it.
SCORE_LEVELING_CONSTRAINT = TopologySpreadConstraint("kubernetes.io/os", max_skew=1_000_000, is_hard=False)


class EmptyDir(FrozenStruct, frozen=True):
    name: str
    is_scratch: bool = False  # memory-backed, or mounted only under directories for temporary files


class PodSpec(FrozenStruct, frozen=True, cache_hash=True):
    """The fields that a workload's replicas have in common. The view interns one instance for all of them."""

    containers: tuple[Container, ...] = ()  # init containers and sidecars in their order, then the application's
    pod_requests: Resources = UNSET_RESOURCES
    pod_limits: Resources = UNSET_RESOURCES
    overhead: Resources = UNSET_RESOURCES
    node_selector: Selector = ()
    # At least one term must match.
    required_node_affinity: tuple[NodeAffinityTerm, ...] | None = field(default=None, name="required_nodes")
    preferred_node_affinity: tuple[NodeAffinityTerm, ...] = field(default=(), name="preferred_nodes")
    pod_affinity_terms: tuple[PodAffinityTerm, ...] = field(default=(), name="pod_terms")
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[TopologySpreadConstraint, ...] = field(default=(), name="spread")
    scheduler_name: str = field(default="default-scheduler", name="scheduler")
    priority: int = 0
    priority_class_name: str = field(default="", name="priority_class")
    node_name: str = field(default="", name="pinned_node")  # a template's `nodeName`
    # Any emptyDir or hostPath volume. Earlier releases omit `empty_dirs` and `has_host_path`.
    has_local_storage: bool = field(default=False, name="local_storage")
    empty_dirs: tuple[EmptyDir, ...] = ()
    has_host_path: bool = False
    # Whether `activeDeadlineSeconds` is set, by which quotas can be scoped.
    has_active_deadline: bool = field(default=False, name="has_deadline")
    has_resource_claims: bool = field(default=False, name="resource_claims")
    has_scheduling_gates: bool = field(default=False, name="scheduling_gates")
    has_ephemeral_volumes: bool = field(default=False, name="ephemeral_claims")
    # Cloud, iSCSI or RBD disks that are declared in the pod, on which the scheduler also filters.
    has_inline_disks: bool = field(default=False, name="inline_disks")
    startup_probe_timeout_s: int = field(default=0, name="startup_probes_s")  # the total over its startup probes


class ContainerStatus(FrozenStruct, frozen=True):
    name: str
    restart_count: int = field(default=0, name="restarts")
    waiting_reason: str = field(default="", name="waiting")  # a reason such as CrashLoopBackOff
    oom_killed_s: float | None = None  # when the current or last termination, an OOM kill, finished
    oom_started_s: float | None = None  # when the killed container had started
    evicted_s: float | None = None  # when the kubelet evicted the pod for this container's memory usage
    eviction_usage_bytes: int = field(default=0, name="evicted_using_bytes")
    # What the kubelet reports, only where it differs from the spec.
    allocated: Resources | None = None
    requests: Resources | None = None
    limits: Resources | None = None
    start_blocked_s: float | None = None  # since when it has waited to start under a memory limit that may be too low
    is_terminated: bool = False  # It has exited, and the kubelet has not yet restarted it or reported a back-off.
    is_oom_inferred: bool = False  # `oom_killed_s` rests only on exit code 137, which any SIGKILL produces


class ContainerState(FrozenStruct, frozen=True, array_like=True):
    """The current state of a container that is waiting or has terminated."""

    role: Literal["app", "init", "ephemeral"]  # A native sidecar is an init container.
    reason: str
    exit_code: int | None = None  # `None` while it is waiting.


class PodCondition(FrozenStruct, frozen=True, array_like=True):
    type: str
    status: str
    reason: str = ""
    changed_s: float | None = None


class StatusDetails(FrozenStruct, frozen=True):
    """The fields of a pod's status that only the plugins PodLifeTime and RemoveFailedPods read."""

    reason: str = ""
    container_states: tuple[ContainerState, ...] = ()
    conditions: tuple[PodCondition, ...] = ()


class Owner(FrozenStruct, frozen=True, array_like=True, cache_hash=True):
    kind: str
    name: str
    uid: str

    @property
    def base_kind(self) -> str:
        return get_base_kind(self.kind)

    @property
    def is_node_bound(self) -> bool:
        """Whether its pods belong to their nodes, as static pods and those of a DaemonSet do."""
        return self.kind == "Node" or self.base_kind == "DaemonSet"


class KubeObject(FrozenStruct, frozen=True, kw_only=True, tag=True):
    """The metadata of any stored object. `namespace` is empty for a cluster-scoped object."""

    name: str
    namespace: str = ""
    uid: str = ""
    created_s: float = 0.0
    labels: Labels = {}
    annotations: Labels = {}

    KIND: ClassVar[str]

    @property
    def kind(self) -> str:
        return self.KIND


class Pod(KubeObject, frozen=True, kw_only=True):
    KIND = "Pod"
    spec: PodSpec
    owner: Owner | None = None  # the controller, else the first owner
    has_multiple_owners: bool = field(default=False, name="several_owners")
    pvc_names: tuple[str, ...] = field(default=(), name="claims")
    node: str = ""
    nominated_node: str = ""
    phase: str = "Running"
    ready: bool = True
    terminating: bool = False
    # The scheduler's message, while the pod is unschedulable.
    unschedulable_message: str = field(default="", name="unschedulable")
    started_s: float | None = None
    ready_since_s: float | None = None
    resize_status: Literal["", "Deferred", "Infeasible", "InProgress", "Error"] = field(default="", name="resize")
    resize_since_s: float | None = None
    # Only the statuses that have a non-default field.
    container_statuses: tuple[ContainerStatus, ...] = field(default=(), name="statuses")
    resize_message: str = ""  # the kubelet's explanation of `resize_status`
    # Set for a Failed pod. To save memory, other pods have it only under a policy that reads it.
    status_details: StatusDetails | None = None
    # A surge has removed its `pod-template-hash`. `owner` is then its former ReplicaSet, so it stays in its workload.
    is_released: bool = False

    @property
    def is_terminal(self) -> bool:
        return self.phase in _TERMINAL_PHASES

    @property
    def is_active(self) -> bool:
        return not self.terminating and self.phase not in _TERMINAL_PHASES


class Workload(KubeObject, frozen=True, kw_only=True):
    """A direct or indirect owner of pods: a Deployment, its ReplicaSets, a CronJob, a custom kind."""

    workload_kind: str
    api_version: str = "apps/v1"
    owner: Owner | None = None
    generation: int = 0
    replicas: int | None = None  # desired; `None` for Jobs and CronJobs
    selector: Selector | None = None
    template: PodSpec | None = None
    template_labels: Labels = {}
    template_annotations: Labels = {}
    min_ready_s: int = 0
    progress_deadline_s: int = 0  # 0 for Kubernetes' default
    # A StatefulSet that creates a pod only while all pods with lower ordinals are available.
    is_ordered_ready: bool = field(default=False, name="ordered")
    updates_on_delete: bool = False  # a pod gets the latest template only when someone deletes it
    # Also true while a rollout is paused, and until the controller has observed the latest spec.
    is_rolling_out: bool = field(default=False, name="rolling_out")
    terminating: bool = False
    creation_failure: str = ""  # the message of its ReplicaFailure condition
    max_surge: int = 0  # in pods, for a Deployment with the RollingUpdate strategy

    @property
    def kind(self) -> str:
        return self.workload_kind


class Service(KubeObject, frozen=True, kw_only=True):
    KIND = "Service"
    selector: Selector | None = None


class PersistentVolumeClaim(KubeObject, frozen=True, kw_only=True, tag="Claim"):
    KIND = "PersistentVolumeClaim"
    volume_name: str = field(default="", name="volume")  # empty until bound
    storage_class: str = ""
    is_read_write_once_pod: bool = field(default=False, name="single_pod")  # ReadWriteOncePod
    is_read_write_once: bool = field(default=False, name="single_node")  # ReadWriteOnce alone
    terminating: bool = False
