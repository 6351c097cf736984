"""The one type for every reason that an action is not taken."""

from enum import Enum, StrEnum, auto
from functools import cache
from typing import NamedTuple

from trimtab.api.objects import FrozenStruct


class Severity(Enum):
    """The type of the Kubernetes Event that reports a refusal."""

    NORMAL = auto()
    WARNING = auto()


class RequeueTrigger(Enum):
    """The event that makes the evictor evaluate a refused workload again, besides its own changes and its timer."""

    NONE = auto()
    ADMISSION_AVAILABLE = auto()  # An admission replica is live, after none was.
    CLUSTER_RECOVERY = auto()  # A cluster-wide fault has ended.
    PAUSE_CHANGED = auto()  # A paused namespace has changed.
    PDB_CHANGED = auto()  # A PodDisruptionBudget in the workload's namespace has changed.
    REPLACEMENT_SCHEDULED = auto()  # Any replacement has a node, which releases the capacity reserved for it.
    SHARED_LIMIT = auto()  # A cluster-wide limit has capacity again; the waiting workloads take it in order.


class _CodeAttributes(NamedTuple):
    severity: Severity = Severity.NORMAL
    requeue_trigger: RequeueTrigger = RequeueTrigger.NONE
    transient_timeout_s: float = 0.0
    is_expected_at_startup: bool = False
    ignores_workload_changes: bool = False


_DEFAULT = _CodeAttributes()
_WARNING = _CodeAttributes(Severity.WARNING)
_UNTIL_REPLACEMENT_SCHEDULED = _CodeAttributes(requeue_trigger=RequeueTrigger.REPLACEMENT_SCHEDULED)


class RefusalCode(StrEnum):
    """The values are stored in records, and appear in Events, conditions, JSON and metric labels."""

    severity: Severity
    requeue_trigger: RequeueTrigger
    transient_timeout_s: float  # Nonzero if the cause usually ends by itself: how long `run --once` waits for that.
    is_expected_at_startup: bool  # If so, the refusal is logged only if it persists.
    ignores_workload_changes: bool  # If so, no change to the workload or its pods can end the refusal.

    def __new__(cls, value: str, attributes: _CodeAttributes = _DEFAULT) -> "RefusalCode":
        member = str.__new__(cls, value)
        member._value_ = value
        vars(member).update(attributes._asdict())
        return member

    ANTI_AFFINITY = "anti-affinity", _UNTIL_REPLACEMENT_SCHEDULED
    API_UNAVAILABLE = "api-unavailable"
    AWAITING_NODE = "awaiting-node"
    AWAITING_OUTCOME = (
        "awaiting-outcome",
        _CodeAttributes(
            requeue_trigger=RequeueTrigger.SHARED_LIMIT, transient_timeout_s=120, is_expected_at_startup=True
        ),
    )
    AWAITING_SIZE = "awaiting-size"
    BACKOFF = "back-off", _WARNING
    BREAKER = "breaker", _CodeAttributes(Severity.WARNING, RequeueTrigger.CLUSTER_RECOVERY)
    CANARY = "canary"
    CANARY_FAILED = "canary-failed", _WARNING
    CORDON = "cordon"
    DO_NOT_DISRUPT = "do-not-disrupt"
    EVICTION_IN_PROGRESS = "eviction-in-progress"
    EVICTION_REQUIREMENTS = "eviction-requirements"
    EXEMPT = "exempt"
    FORBIDDEN = "forbidden"
    GROWTH_CEILING = "insatiable"
    GUARANTEED = "guaranteed"
    HARD_SPREAD_CONSTRAINT = "hard-constraint"
    HASH_SELECTOR = "hash-selector"
    HEAP = "heap"
    HOST_PORT = "host-port", _UNTIL_REPLACEMENT_SCHEDULED
    HPA = "hpa"
    INITIAL_DELAY = "initial-delay"
    INSUFFICIENT_HISTORY = "too-little-data"
    INVALID_POLICY = "invalid-policy", _WARNING
    JOB = "job"
    LIMIT_BELOW_USAGE = "limit-under-use"
    LIMIT_RANGE = "limit-range"
    MAINTENANCE_WINDOW = "window"
    MAX_ALLOWED = "max-allowed"
    MAX_SURGE = (
        "max-surge",
        _CodeAttributes(requeue_trigger=RequeueTrigger.REPLACEMENT_SCHEDULED, transient_timeout_s=120),
    )
    MAX_UNAVAILABLE = "pacing", _CodeAttributes(transient_timeout_s=120)
    MIN_DOMAINS = "min-domains"
    MISSING_ZONE = "missing-zone"
    MOVED = "moved"
    MOVES_UNDONE = "moves-undone", _WARNING
    NEEDS_STEERING = "needs-steering", _UNTIL_REPLACEMENT_SCHEDULED
    NEW_LEADER = "new-leader"
    NEW_PODS_FAIL = "new-pods-fail"
    NODE_AFFINITY = "node-affinity"
    NODE_DRAINING = "node-draining"
    NODE_NOT_READY = "node-not-ready"
    NODE_SIZE = "node-size"
    NOT_ADMITTED = "not-admitted"
    NOT_SELECTED = "not-selected"
    NO_ADMISSION = (
        "no-admission",
        _CodeAttributes(Severity.WARNING, RequeueTrigger.ADMISSION_AVAILABLE, is_expected_at_startup=True),
    )
    NO_CAPACITY = "no-room", _UNTIL_REPLACEMENT_SCHEDULED
    NO_GAIN = "no-gain", _UNTIL_REPLACEMENT_SCHEDULED
    NO_NODES = "no-nodes"
    NO_OWNER = "no-owner"
    NO_POLICY = "no-policy"
    NO_SURGE = "no-surge"
    OOM_LOOP = "oom-loop"
    OTHER_AUTOSCALER = "other-autoscaler"
    OUTSCORED = "outscored"
    OVERRIDDEN = "overridden"
    PAUSED = "paused", _CodeAttributes(requeue_trigger=RequeueTrigger.PAUSE_CHANGED)
    PDB = "pdb", _CodeAttributes(requeue_trigger=RequeueTrigger.PDB_CHANGED, transient_timeout_s=120)
    PDB_OVERLAP = "pdb-overlap", _WARNING
    PENDING = "pending"
    PLAN_CHANGED = "plan-changed"
    POD_AFFINITY = "pod-affinity"
    POD_CHANGED = "pod-changed"
    POD_LEVEL_RESOURCES = "pod-level-resources"
    POLICY = "policy"
    POLICY_LIMIT = "policy-limit"
    POLICY_LIMIT_ZERO = "limit"
    POSTPONED = "put-off"
    PREFERENCE = "preference"
    PRIORITY_CLASS = "priority-class"
    PROTECTED = "protected"
    QOS_CHANGE = "qos-change"
    QUOTA = "quota"
    RATE_LIMIT = (
        "rate-limit",
        _CodeAttributes(
            requeue_trigger=RequeueTrigger.SHARED_LIMIT, transient_timeout_s=600, ignores_workload_changes=True
        ),
    )
    REJECTED = "rejected"
    REQUESTS_ONLY = "requests-only"
    RESIZE_PENDING = "resize-pending"
    RESIZE_REJECTED = "resize-rejected"
    RESIZE_UNSUPPORTED = "resize-unsupported"
    ROLLOUT = "rollout"
    RUNNING_LIMIT = "running-limit"
    SAMPLING = "sampling"
    SCALING = "scaling"
    SIZE_REFUSED = "size-refused", _WARNING
    STABILIZING = "settling", _CodeAttributes(transient_timeout_s=600)
    STALE_VIEW = (
        "stale-view",
        _CodeAttributes(
            Severity.WARNING, RequeueTrigger.CLUSTER_RECOVERY, transient_timeout_s=120, is_expected_at_startup=True
        ),
    )
    STILL_SIZING = "still-sizing"
    TAINT = "taint"
    TEMPLATE_RAISED = "template-raised"
    THROTTLED = "throttled"
    TOO_FEW_REPLICAS = "too-few-replicas"
    TOO_SLOW = "too-slow"
    UNKNOWN_PLACEMENT = "unknown-placement"
    UPSTREAM_ACTIVE = "upstream-active"
    VOLUME = "volume"
    WAITING = "waiting", _UNTIL_REPLACEMENT_SCHEDULED
    WORSENS_CONSTRAINT = "worsens"
    ZERO_LIMIT = "zero-limit"


class Refusal(FrozenStruct, frozen=True):
    """Why an action is not taken. `reason` is human-readable, and names the remedy where there is one."""

    code: RefusalCode
    reason: str
    pod: str = ""
    until_s: float | None = None  # When the cause ends by itself, if that is known.
    retry_after_s: float = 0.0  # The minimum delay before the next attempt, after the API server has refused a call.


@cache
def list_codes_by_trigger(trigger: RequeueTrigger) -> tuple[RefusalCode, ...]:
    return tuple(code for code in RefusalCode if code.requeue_trigger is trigger)
