"""The records that services exchange.

`field(name=...)` and `tag=` pin serialized names, which must not change between releases.
"""

from typing import Literal

import msgspec

from trimtab.api.autoscaling import (
    ContainerRecommendation,
    HorizontalPodAutoscaler,
    VerticalPodAutoscaler,
    VpaCheckpoint,
)
from trimtab.api.canary import CanaryState
from trimtab.api.cluster_scoped import (
    CsiNode,
    Lease,
    Namespace,
    Node,
    NodeLoad,
    PersistentVolume,
    PriorityClass,
    ZoneHistory,
)
from trimtab.api.hpa import HpaSizing
from trimtab.api.objects import (
    FrozenStruct,
    Labels,
    PersistentVolumeClaim,
    Pod,
    ResourceName,
    Resources,
    Service,
    Workload,
    WorkloadId,
)
from trimtab.api.policy import LimitRange, PodDisruptionBudget, ResourceQuota
from trimtab.api.refusals import Refusal
from trimtab.settings import Settings

AnyObject = (
    Pod
    | Workload
    | PodDisruptionBudget
    | VerticalPodAutoscaler
    | VpaCheckpoint
    | HorizontalPodAutoscaler
    | Service
    | LimitRange
    | ResourceQuota
    | PersistentVolumeClaim
    | Node
    | NodeLoad
    | PersistentVolume
    | CsiNode
    | Namespace
    | PriorityClass
    | Lease
    | ZoneHistory
)


SCHEMA_VERSION = 1

# The strategy of a violation or a move that names none, as in the records of earlier releases.
SPREAD_PLUGIN = "RemovePodsViolatingTopologySpreadConstraint"

# The `partition` of a `ListCompleted` or a `Heartbeat` on the `nodes` topic.
CLUSTER_SCOPE = -1


class Message(FrozenStruct, frozen=True, tag=True):
    """Any body of a record that is not a Kubernetes object."""


class ObjectDeleted(Message, frozen=True, tag="Gone"):
    """An object was deleted."""

    kind: str
    namespace: str
    name: str


class ListCompleted(Message, frozen=True, tag="Listed"):
    """Ends the list of `kind` in `partition`. Objects that the list did not include no longer exist."""

    partition: int
    kind: str


class UsageFailure(FrozenStruct, frozen=True):
    """The metrics API is registered, but every poll since `since_s` has failed."""

    since_s: float
    error: str


class Heartbeat(Message, frozen=True):
    """The watcher is alive, and has published every change that it observed before this record."""

    partition: int
    # By listed kind. A view compares these with its own counts to detect a lost record.
    object_counts: dict[str, int] = msgspec.field(default={}, name="counts")
    # The error of each kind that cannot be listed or watched now.
    unhealthy_kinds: dict[str, str] = msgspec.field(default={}, name="unhealthy")
    # Optional APIs that this cluster does not serve.
    absent_apis: tuple[str, ...] = msgspec.field(default=(), name="absent")
    usage_failure: UsageFailure | None = None  # only on the `nodes` topic


class UsageBatch(Message, frozen=True, tag="Usage"):
    """One namespace's samples as columns of equal length, one row per container.

    The watcher resolves each row's workload, so that a sample does not depend on the reader's view.
    """

    namespace: str
    workloads: list[str]  # "Kind/name"
    pods: list[str]
    containers: list[str]
    times_s: list[float]
    cpu_millicores: list[float]
    memory_bytes: list[float]

    def __post_init__(self) -> None:
        columns = (self.pods, self.containers, self.times_s, self.cpu_millicores, self.memory_bytes)
        if any(len(column) != len(self.workloads) for column in columns):
            raise ValueError("the columns of a usage record differ in length")


class OomKill(Message, frozen=True):
    workload: WorkloadId
    pod: str
    container: str
    killed_s: float
    request_bytes: int = 0  # for an eviction under memory pressure, the usage that the kubelet reported
    limit_bytes: int = 0
    evicted: bool = False


class Recommendation(Message, frozen=True):
    """Sizes for one VPA, with its policies applied, or informational sizes for a workload that has no VPA."""

    workload: WorkloadId  # for a VPA object with a label selector, the first workload that it matches
    containers: tuple[ContainerRecommendation, ...]
    algorithm: str
    vpa_name: str = msgspec.field(default="", name="autoscaler")
    vpa_uid: str = msgspec.field(default="", name="autoscaler_uid")
    vpa_generation: int = msgspec.field(default=0, name="autoscaler_generation")
    # Under a label selector, each workload's own sizes by "Kind/name". `containers` then covers all, for the status.
    by_workload: dict[str, tuple[ContainerRecommendation, ...]] | None = None
    # A DaemonSet's sizes by node type, or () for a sole type. `containers` then covers the busiest node.
    by_node_type: dict[str, tuple[ContainerRecommendation, ...]] | None = None

    def get_containers(self, workload: WorkloadId, node_type: str = "") -> tuple[ContainerRecommendation, ...]:
        if self.by_workload is None:
            return (self.by_node_type and self.by_node_type.get(node_type)) or self.containers
        return self.by_workload.get(f"{workload.kind}/{workload.name}", ())

    def list_workloads(self) -> list[WorkloadId]:
        others = (WorkloadId(self.workload.namespace, *key.split("/", 1)) for key in self.by_workload or ())
        return list(dict.fromkeys((self.workload, *others)))


class ContainerResources(FrozenStruct, frozen=True):
    container: str
    requests: Resources
    limits: Resources


ResourceField = Literal["requests", "limits"]


class TemplateIncrease(FrozenStruct, frozen=True):
    """A request or a limit that a user raised in the template. The template's value is a floor until `expires_s`."""

    container: str
    resource: ResourceName
    field: ResourceField
    expires_s: float


class HpaBaseline(FrozenStruct, frozen=True):
    """A HorizontalPodAutoscaler that scales on utilisation. Once deleted, it still counts until `expires_s`."""

    name: str
    utilization_metrics: tuple[tuple[ResourceName, str], ...] = msgspec.field(name="utilization_of")
    expires_s: float | None = None


class WorkloadBaseline(Message, frozen=True, tag="Baseline"):
    """A workload's template and HPAs as the recommender last saw them, so that a later change can be recognised."""

    workload: WorkloadId
    sizes: tuple[ContainerResources, ...] = ()
    increases: tuple[TemplateIncrease, ...] = msgspec.field(default=(), name="raised")
    hpas: tuple[HpaBaseline, ...] = msgspec.field(default=(), name="scalers")
    # The original sizes of the containers that no template declares, from the pod that was created at `sampled_s`.
    undeclared_sizes: tuple[ContainerResources, ...] = ()
    sampled_s: float | None = None
    refused_size: str = ""  # The latest `trimtab.io/size-refused` annotation, retained after its pod is deleted.
    hpa_sizing: HpaSizing | None = None
    canaries: tuple[CanaryState, ...] = ()  # Only under the update-mode label.


class PodMove(FrozenStruct, frozen=True):
    namespace: str
    pod: str
    pod_uid: str
    source_node: str = msgspec.field(name="from_node")
    # By topology key: the domains to which the replacement may be scheduled.
    target_domains: dict[str, tuple[str, ...]] = msgspec.field(name="to")
    is_steered: bool = msgspec.field(default=False, name="steered")
    reason: str = ""
    strategy: str = SPREAD_PLUGIN
    is_removal: bool = False  # The pod has ended, so it has no replacement and no `target_domains`.


class Violation(Message, frozen=True):
    """One workload's violation of `strategy`. Only topology spread sets the key, the skews and the domain counts."""

    workload: WorkloadId
    topology_key: str
    is_hard: bool = msgspec.field(name="hard")
    max_skew: int
    skew: int
    # Only the first few empty domains are included.
    domain_pod_counts: dict[str, int] = msgspec.field(name="counts")
    reason: str
    # One of the scheduler's default constraints, which apply to pods that declare none.
    is_default_constraint: bool = msgspec.field(default=False, name="default")
    pending_pod_count: int = msgspec.field(default=0, name="pending_pods")
    moves: tuple[PodMove, ...] = ()
    refusals: tuple[Refusal, ...] = msgspec.field(default=(), name="blocked")
    # The zones that had an eligible node in the last 7 days and have none now. `skew` counts each as empty.
    missing_zones: tuple[str, ...] = ()
    strategy: str = SPREAD_PLUGIN
    pod_count: int = 0  # For the other strategies: the number of pods that violate it.

    @property
    def is_spread(self) -> bool:
        return self.strategy == SPREAD_PLUGIN


class GateRefusal(FrozenStruct, frozen=True):
    code: str  # a `RefusalCode`, possibly of a later release
    reason: str


class GateStatus(Message, frozen=True):
    """Why the gate refuses to act on `workload` now. The evictor renews it, and withdraws it with the last refusal."""

    workload: WorkloadId
    refusals: dict[str, GateRefusal]  # by `ActionPurpose`
    expires_s: float
    dry_run: bool = False


CompactedValue = Recommendation | WorkloadBaseline | Violation | GateStatus


class Tombstone(Message, frozen=True, tag="Withdrawn"):
    """Deletes the record with this `key` from a compacted `topic`."""

    topic: str
    namespace: str
    key: str


ActionPurpose = Literal["move", "resize", "deletion-cost", "cleanup"]


class Proposal(Message, frozen=True):
    """A request that the evictor evaluate one pod. It is republished for as long as it applies."""

    workload: WorkloadId
    pod: str
    pod_uid: str
    purpose: ActionPurpose
    reason: str
    expires_s: float
    deletion_cost: int | None = None
    is_urgent: bool = msgspec.field(default=False, name="urgent")  # an OOM fix, which the evictor evaluates first


class SteeringHint(FrozenStruct, frozen=True):
    """Instructs admission to give the owner's next pod a node affinity for `target_domains`."""

    owner_uid: str
    owner_generation: int  # a rollout or a change of scale raises the generation, which cancels the hint
    target_domains: dict[str, tuple[str, ...]] = msgspec.field(name="to")
    expires_s: float
    is_required: bool = False  # a node autoscaler ignores a preferred affinity
    levels_spread_score: bool = False  # admission also adds `SCORE_LEVELING_CONSTRAINT`


# "remove" evicts a pod that has already ended, so it disrupts nothing and has no replacement.
ActionVerb = Literal["evict", "resize", "annotate", "remove"]
ActionPhase = Literal[
    "refused",  # not allowed now; `code` and `detail` give the cause
    "prepared",  # waits until every admission replica has acknowledged `sizes` and `steering_hint`
    "intent",  # durable before the API call
    "released",  # only in a surge: the pod has left its ReplicaSet, and is evicted once its replacement is available
    "done",  # the API accepted it
    "placed",  # the replacement has a node
    "verified",  # the outcome is as predicted
    "missed",  # verification failed, and the workload is paused
    "abandoned",  # prepared or intended, but the pod was not disrupted
    "simulated",  # would have been executed, but this is a dry run or a replay
]
IN_PROGRESS_PHASES: tuple[ActionPhase, ...] = ("prepared", "intent", "released", "done", "placed")


class Action(Message, frozen=True):
    """One entry of the audit log. Every phase of an action repeats its `id` and all fields that are set so far."""

    id: str
    phase: ActionPhase
    verb: ActionVerb
    workload: WorkloadId
    pod: str
    pod_uid: str
    purposes: tuple[ActionPurpose, ...]
    reason: str  # why the action was proposed
    code: str = ""
    detail: str = ""  # why it was refused, abandoned or missed, or what was verified
    started_s: float = 0.0
    source_node: str = msgspec.field(default="", name="from_node")
    # By topology key: the most probable domains of the replacement.
    predicted_domains: dict[str, tuple[str, ...]] = msgspec.field(default={}, name="predicted")
    # By topology key: a domain that has at most this many other pods is equivalent to a predicted one.
    domain_pod_counts: dict[str, int] = msgspec.field(default={}, name="crowding")
    # Where capacity is reserved for the replacement. If there are too many to list, it is reserved on every node.
    reserved_nodes: tuple[str, ...] = msgspec.field(default=(), name="nodes")
    # The desired sizes of the pod or its replacement; empty if the action does not depend on them.
    sizes: tuple[ContainerResources, ...] = ()
    old_sizes: tuple[ContainerResources, ...] = ()
    steering_hint: SteeringHint | None = msgspec.field(default=None, name="steer")
    # False for a resize that restarts no container, or only those of a pod in an OOM loop.
    is_disruptive: bool = msgspec.field(default=True, name="disruptive")
    fixes_oom_loop: bool = False  # the pod is unready after an OOM kill
    awaits_node: bool = False  # no node has capacity, so the replacement is expected to be Pending until one is added
    deletion_cost: int | None = None
    dry_run: bool = False
    generation: int = 0  # of its pods' owners; a rollout or a change of scale invalidates the prediction
    # When the workload's newest pods were created, and their UIDs. Any newer pod is the replacement.
    newest_pod_created_s: float = msgspec.field(default=0.0, name="newest_s")
    newest_pod_uids: tuple[str, ...] = msgspec.field(default=(), name="siblings")
    replacement: str = ""
    replacement_uid: str = ""
    actual_domains: Labels = msgspec.field(default={}, name="landed")
    target_node: str = msgspec.field(default="", name="to_node")
    # How many consecutive moves of the workload were reverted before this one.
    reverted_move_count: int = msgspec.field(default=0, name="undone_before")
    paused_until_s: float = 0.0
    # The expected time until the pod is Ready again, if that exceeds the default.
    expected_startup_s: float = msgspec.field(default=0.0, name="slow_start_s")
    # The replacement starts first. With `awaits_node`, this is a node request. Phase `intent` precedes the release and
    # phase `done` follows the eviction; phase `missed` or `abandoned` is a rollback, which the pod survives.
    is_surge: bool = msgspec.field(default=False, name="surge")
    needs_larger_node: bool = False  # a node request for `sizes` that exceed every existing node
    surge_refusal: str = ""  # under `--surge`, why the pod is evicted before its replacement starts
    is_urgent: bool = msgspec.field(default=False, name="urgent")  # a surge that fixes an OOM kill, in any window
    strategy: str = ""  # that planned the move or the cleanup
    replaces_failing_pod: bool = False  # the pod is evicted for its state, which its replacement may reach too
    failed_replacement_count: int = 0  # how many consecutive such replacements of the workload did
    is_background: bool = False  # the API may only start the eviction, which another controller completes


class AdmissionAck(Message, frozen=True, tag="Ack"):
    """An admission replica's heartbeat, with the prepared actions whose sizes and steering hint it would now apply."""

    replica: str
    action_ids: tuple[str, ...] = msgspec.field(default=(), name="actions")
    serving_since_s: float | None = None  # `None` in a dry run or a replay, which serve no webhook
    last_review_s: float | None = None  # when the API server last called this replica, in whole seconds


class EffectiveSettings(Message, frozen=True, tag="InForce"):
    """The settings of the leading evictor, for processes that were not given the same flags."""

    settings: Settings


class DailyTotals(Message, frozen=True):
    """One UTC day's requests and events, for `trimtab report`. Each revision replaces the previous one."""

    day: int  # since 1970-01-01
    revision: int = 0
    dry_run: bool = False
    rows: bytes = b""  # `TotalsRows` as JSON, compressed with zlib
    covered_s: float = 0.0  # for how much of the day requests were measured
    sampled_until_s: float = 0.0
    # `rows` includes every event up to `counted_until_s`, and the later ones whose IDs are in `event_times_s`.
    counted_until_s: float = 0.0
    event_times_s: dict[str, float] = {}
    batch_pod_s: dict[str, int] = {}  # how long the pods of each CronJob or Job group ran, by "namespace/Kind/name"


class DeadLetter(Message, frozen=True):
    """A record that could not be read or was lost. One about `objects` or `nodes` makes the watcher list again."""

    topic: str
    partition: int
    offset: int
    error: str
    value_base64: str = ""


RecordBody = (
    AnyObject
    | ObjectDeleted
    | ListCompleted
    | Heartbeat
    | UsageBatch
    | OomKill
    | Recommendation
    | WorkloadBaseline
    | Violation
    | Tombstone
    | Proposal
    | Action
    | GateStatus
    | AdmissionAck
    | EffectiveSettings
    | DailyTotals
    | DeadLetter
)


class Record(FrozenStruct, frozen=True):
    version: int
    cluster: str
    time_s: float
    body: RecordBody
    # On `objects` and `nodes`: which watcher wrote this, and after which of its lists of that kind.
    epoch: int = 0
    generation: int = 0
    sequence: int = 0  # increases with each record of one watcher, to detect reordering; 0 if unnumbered
