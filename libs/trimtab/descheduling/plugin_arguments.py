"""The arguments of each descheduler plugin, validated as the descheduler validates them. Fields follow its keys."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from trimtab.api.objects import Selector, SelectorRequirement
from trimtab.api.records import SPREAD_PLUGIN
from trimtab.cluster.selectors import build_selector

Count = Annotated[int, Meta(ge=0)]
MetricsSource = Literal["KubernetesMetrics", "Prometheus"]
# Percentages by resource name.
Thresholds = Annotated[dict[str, Annotated[float, Meta(ge=0, le=100)]], Meta(min_length=1)]
_PodState = Literal[
    "Running", "Pending", "Succeeded", "Failed", "Unknown",
    "NodeAffinity", "NodeLost", "Shutdown", "UnexpectedAdmissionError",
    "PodInitializing", "ContainerCreating", "ImagePullBackOff", "CrashLoopBackOff", "CreateContainerConfigError",
    "ErrImagePull", "CreateContainerError", "InvalidImageName",
    "OOMKilled", "Error", "Completed", "DeadlineExceeded", "Evicted", "ContainerCannotRun", "StartError",
]  # fmt: skip

METRIC_RESOURCE = "MetricResource"  # The only resource of thresholds for a Prometheus query.
REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED_AFFINITY = "preferredDuringSchedulingIgnoredDuringExecution"


class SchemaSection(Struct, rename="camel", forbid_unknown_fields=True):
    """The base of every section. An unknown key is an error, since a misspelt protection would otherwise be lost."""


class _LabelSelectorRequirement(SchemaSection):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError(f"operator {self.operator} {'takes no' if self.values else 'needs'} values")


class LabelSelector(SchemaSection):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[_LabelSelectorRequirement, ...] = ()

    def build_selector(self) -> Selector:
        return build_selector(
            (
                SelectorRequirement(expression.key, expression.operator, expression.values)
                for expression in self.match_expressions
            ),
            self.match_labels,
        )


class NameFilter(SchemaSection):
    include: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.include and self.exclude:
            raise ValueError("set include or exclude, not both")

    def match_name(self, name: str) -> bool:
        return name in self.include if self.include else name not in self.exclude


class PluginArguments(SchemaSection, kw_only=True):
    PLUGIN: ClassVar[str]
    EXTENSION_POINT: ClassVar[str] = "deschedule"

    api_version: str = ""
    kind: str = ""

    def get_namespaces(self) -> NameFilter:
        """Return the namespaces whose pods the plugin may evict."""
        return NameFilter()

    def build_pod_selector(self) -> Selector:
        return ()

    def list_warnings(self) -> list[str]:
        """Return a message for each valid argument that has no effect."""
        return []


class _NamespacedArguments(PluginArguments, kw_only=True):
    namespaces: NameFilter = field(default_factory=NameFilter)

    def get_namespaces(self) -> NameFilter:
        return self.namespaces


class _SelectingArguments(_NamespacedArguments, kw_only=True):
    label_selector: LabelSelector = field(default_factory=LabelSelector)

    def build_pod_selector(self) -> Selector:
        return self.label_selector.build_selector()


class SpreadArguments(_SelectingArguments, kw_only=True):
    PLUGIN = SPREAD_PLUGIN
    EXTENSION_POINT = "balance"

    constraints: tuple[Literal["DoNotSchedule", "ScheduleAnyway"], ...] = ()
    topology_balance_node_fit: bool = True
    default_constraints: bool = False  # A Trimtab extension.
    include_soft_constraints: bool | None = None  # Replaced by `constraints` in 0.28.

    def __post_init__(self) -> None:
        if self.constraints and self.include_soft_constraints not in (None, "ScheduleAnyway" in self.constraints):
            raise ValueError("includeSoftConstraints contradicts constraints; remove includeSoftConstraints")

    def list_warnings(self) -> list[str]:
        if self.topology_balance_node_fit:
            return []
        return ["topologyBalanceNodeFit: false has no effect, since no pod is moved unless its replacement fits"]


class DuplicatesArguments(_NamespacedArguments, kw_only=True):
    PLUGIN = "RemoveDuplicates"
    EXTENSION_POINT = "balance"

    exclude_owner_kinds: frozenset[str] = frozenset()


class AntiAffinityArguments(_SelectingArguments, kw_only=True):
    PLUGIN = "RemovePodsViolatingInterPodAntiAffinity"


class NodeAffinityArguments(_SelectingArguments, kw_only=True):
    PLUGIN = "RemovePodsViolatingNodeAffinity"

    node_affinity_type: Annotated[tuple[str, ...], Meta(min_length=1)]

    def list_warnings(self) -> list[str]:
        return [
            f"nodeAffinityType {name} has no effect, in the descheduler too; use {REQUIRED_AFFINITY} or"
            f" {PREFERRED_AFFINITY}"
            for name in self.node_affinity_type
            if name not in (REQUIRED_AFFINITY, PREFERRED_AFFINITY)
        ]


class NodeTaintsArguments(_SelectingArguments, kw_only=True):
    """Each listed taint is `key` or `key=value`."""

    PLUGIN = "RemovePodsViolatingNodeTaints"

    include_prefer_no_schedule: bool = False
    included_taints: frozenset[str] | None = None  # `None` matches every taint, and the empty set none.
    excluded_taints: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.included_taints and self.excluded_taints:
            raise ValueError("set includedTaints or excludedTaints, not both")


class RestartsArguments(_SelectingArguments, kw_only=True):
    PLUGIN = "RemovePodsHavingTooManyRestarts"

    pod_restart_threshold: Annotated[int, Meta(ge=1)]
    including_init_containers: bool = False
    states: frozenset[Literal["Running", "CrashLoopBackOff"]] = frozenset()


class ConditionFilter(SchemaSection):
    type: str = ""
    status: str = ""
    reason: str = ""
    min_time_since_last_transition_seconds: Count | None = None

    def __post_init__(self) -> None:
        if not (self.type or self.status or self.reason) and self.min_time_since_last_transition_seconds is None:
            raise ValueError("set at least one of type, status, reason and minTimeSinceLastTransitionSeconds")


class PodLifeTimeArguments(_SelectingArguments, kw_only=True):
    PLUGIN = "PodLifeTime"

    max_pod_life_time_seconds: Count | None = None
    states: frozenset[_PodState] = frozenset()
    conditions: tuple[ConditionFilter, ...] = ()
    exit_codes: frozenset[int] = frozenset()
    owner_kinds: NameFilter = field(default_factory=NameFilter)
    including_init_containers: bool = False
    including_ephemeral_containers: bool = False

    def __post_init__(self) -> None:
        if self.max_pod_life_time_seconds is None and not self.has_status_filter:
            raise ValueError("set at least one of maxPodLifeTimeSeconds, states, conditions and exitCodes")

    @property
    def has_status_filter(self) -> bool:
        return bool(self.states or self.conditions or self.exit_codes)


class FailedPodsArguments(_SelectingArguments, kw_only=True):
    PLUGIN = "RemoveFailedPods"

    exclude_owner_kinds: frozenset[str] = frozenset()
    min_pod_lifetime_seconds: Count = 3600
    reasons: frozenset[str] = frozenset()
    exit_codes: frozenset[int] = frozenset()
    including_init_containers: bool = False


class UtilizationArguments(PluginArguments, kw_only=True):
    EXTENSION_POINT = "balance"

    thresholds: Thresholds
    number_of_nodes: int = 0
    evictable_namespaces: NameFilter = field(default_factory=NameFilter)

    def __post_init__(self) -> None:
        if self.evictable_namespaces.include:
            raise ValueError("evictableNamespaces takes only exclude")

    def get_namespaces(self) -> NameFilter:
        return self.evictable_namespaces


class _PrometheusQuery(SchemaSection):
    query: str = ""


class MetricsUtilization(SchemaSection):
    source: MetricsSource | Literal[""] = ""
    metrics_server: bool = False  # Deprecated in favour of the source `KubernetesMetrics`.
    prometheus: _PrometheusQuery | None = None

    def __post_init__(self) -> None:
        if self.source == "KubernetesMetrics" and (self.metrics_server or self.prometheus):
            raise ValueError("the source KubernetesMetrics takes neither metricsServer nor prometheus")
        if self.source == "Prometheus" and not (self.prometheus and self.prometheus.query):
            raise ValueError("the source Prometheus needs prometheus.query")


class _EvictionLimits(SchemaSection):
    node: Count | None = None


class LowNodeUtilizationArguments(UtilizationArguments, kw_only=True):
    PLUGIN = "LowNodeUtilization"

    target_thresholds: Thresholds
    use_deviation_thresholds: bool = False
    metrics_utilization: MetricsUtilization = field(default_factory=MetricsUtilization)
    eviction_limits: _EvictionLimits = field(default_factory=_EvictionLimits)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thresholds.keys() != self.target_thresholds.keys():
            raise ValueError("thresholds and targetThresholds must name the same resources")
        for resource, percent in self.thresholds.items():
            if percent > self.target_thresholds[resource] and not self.use_deviation_thresholds:
                raise ValueError(f"thresholds.{resource} is greater than targetThresholds.{resource}")
        if self.metrics_source == "Prometheus" and list(self.thresholds) != [METRIC_RESOURCE]:
            raise ValueError(f"with the source Prometheus, thresholds must name only {METRIC_RESOURCE}")

    @property
    def metrics_source(self) -> MetricsSource | None:
        """The source of node usage, or `None` if usage is the sum of requests."""
        metrics = self.metrics_utilization
        return "KubernetesMetrics" if metrics.metrics_server else metrics.source or None

    @property
    def usage_query(self) -> str:
        """The Prometheus query, or else the name of the metrics source. Empty if usage is the sum of requests."""
        prometheus = self.metrics_utilization.prometheus
        return prometheus.query if prometheus and self.metrics_source == "Prometheus" else self.metrics_source or ""


class HighNodeUtilizationArguments(UtilizationArguments, kw_only=True):
    PLUGIN = "HighNodeUtilization"

    eviction_modes: frozenset[Literal["OnlyThresholdingResources"]] = frozenset()


ARGUMENT_TYPES: dict[str, type[PluginArguments]] = {
    argument_type.PLUGIN: argument_type
    for argument_type in (
        AntiAffinityArguments,
        DuplicatesArguments,
        FailedPodsArguments,
        HighNodeUtilizationArguments,
        LowNodeUtilizationArguments,
        NodeAffinityArguments,
        NodeTaintsArguments,
        PodLifeTimeArguments,
        RestartsArguments,
        SpreadArguments,
    )
}
