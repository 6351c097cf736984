"""The report on one workload, shared by its page, the JSON API and `trimtab explain`.

`field(name=...)` pins a released JSON key.
"""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.objects import ResourceName, Resources
from trimtab.api.records import Action

# A client may be older than the console, so the report's own structs declare such values as `str`.
# Selects a CSS class or a terminal colour: success, in progress, blocked, error and neutral.
StatusStyle = Literal["good", "busy", "held", "bad", "quiet"]


class UsagePoint(NamedTuple):
    time_s: float
    mean: float  # over replicas and time
    peak: float  # the maximum of any replica


class AmountChange(NamedTuple):
    """The value of a request or a recommendation from `time_s` until the next change."""

    time_s: float
    amount: int | None


class ResourceSeries(Struct, frozen=True):
    """The history of one resource of one container. Amounts are per replica, in millicores or bytes."""

    resource: ResourceName
    usage: list[UsagePoint]
    requests: list[AmountChange] = field(name="request")
    recommendations: list[AmountChange] = field(name="advice")


class ContainerReport(Struct, frozen=True):
    name: str
    requests: Resources  # from the most common pod spec
    limits: Resources
    usage: Resources = field(name="used")
    recommendation: ContainerRecommendation | None = field(name="advice")
    series: list[ResourceSeries]


class ReportStatus(Struct, frozen=True):
    """Whether Trimtab acts on the workload's size or spread, and the reason."""

    code: str
    style: str = field(name="tone")  # a `StatusStyle`
    headline: str
    details: tuple[str, ...] = ()
    command: str = ""  # a shell command that would let Trimtab act


class ZonePodCounts(Struct, frozen=True):
    name: str
    pod_count: int = field(name="pods")
    ready_count: int = field(name="ready")
    planned_count: int | None = field(default=None, name="planned")  # `None` unless each move has one target zone


class PlanStep(Struct, frozen=True):
    purpose: str  # "move" or "resize"
    pod: str
    description: str = field(name="what")
    reason: str  # empty if it equals the reason of the previous step
    refusal_code: str = field(default="", name="blocked")


class PhaseTransition(Struct, frozen=True, gc=False):
    phase: str
    time_s: float


class TimelineEvent(Struct, frozen=True):
    kind: str
    style: str = field(name="tone")  # a `StatusStyle`
    time_s: float
    updated_s: float = field(name="last_s")
    title: str
    reason: str = field(name="why")
    outcome: str = ""  # for a refusal, its cause
    transitions: tuple[PhaseTransition, ...] = field(default=(), name="steps")
    action: Action | None = None

    def list_details(self) -> list[tuple[str, str]]:
        """Return the explanation as `(label, text)` pairs, omitting empty texts."""
        if self.action is None:
            details = [("", self.reason), ("", self.outcome)]
        elif self.action.phase in ("refused", "abandoned"):
            proposal_reason = "" if self.reason == self.outcome else self.reason
            details = [("Blocked because", self.outcome), ("Proposed because", proposal_reason)]
        else:
            details = [("Reason", self.reason), ("Result", self.outcome)]
        return [(label, text) for label, text in details if text]


class WorkloadReport(Struct, frozen=True):
    namespace: str
    kind: str
    name: str
    now_s: float
    stale_reason: str | None = field(name="stale")
    pod_count: int = field(name="pods")
    ready_count: int = field(name="ready")
    blocker: ReportStatus | None = field(name="hold")  # what blocks every action on the workload
    size: ReportStatus
    spread: ReportStatus
    risks: list[str]
    containers: list[ContainerReport]
    zones: list[ZonePodCounts]
    plan: list[PlanStep]
    omitted_step_count: int = field(name="plan_left_out")
    timeline: list[TimelineEvent]  # oldest first
    procedure: ReportStatus | None = None  # whether an eviction waits for the replacement
    notices: tuple[ReportStatus, ...] = ()  # faults of the whole cluster
