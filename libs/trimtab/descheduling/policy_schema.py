"""The schema of a descheduler policy file (`descheduler/v1alpha2`). Field names follow its keys."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from trimtab.descheduling.plugin_arguments import Count, LabelSelector, MetricsSource, PluginArguments, SchemaSection
from trimtab.descheduling.policy import (
    DEFAULT_PROTECTIONS,
    SYSTEM_CRITICAL_PRIORITY,
    PodProtection,
)

_EVICTOR_ARGUMENT = "the argument of DefaultEvictor"
# The top-level keys of v1alpha1, each with what replaces it. The chart's values suggested most of them until 0.33.
V1ALPHA1_KEYS = {
    "strategies": "profiles",
    "evictDaemonSetPods": _EVICTOR_ARGUMENT,
    "evictFailedBarePods": _EVICTOR_ARGUMENT,
    "evictLocalStoragePods": _EVICTOR_ARGUMENT,
    "evictSystemCriticalPods": _EVICTOR_ARGUMENT,
    "ignorePvcPods": _EVICTOR_ARGUMENT,
}


class _PriorityThreshold(SchemaSection):
    value: Annotated[int, Meta(le=SYSTEM_CRITICAL_PRIORITY)] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if self.name and self.value is not None:
            raise ValueError("set value or name, not both")


class _ProtectedStorageClass(SchemaSection):
    name: str


class _PvcProtectionConfig(SchemaSection):
    protected_storage_classes: tuple[_ProtectedStorageClass, ...] = ()


class _ProtectionConfig(SchemaSection):
    pods_with_pvc: _PvcProtectionConfig = field(default_factory=_PvcProtectionConfig, name="PodsWithPVC")


class _PodProtections(SchemaSection):
    default_disabled: tuple[PodProtection, ...] = ()
    extra_enabled: tuple[PodProtection, ...] = ()
    config: _ProtectionConfig = field(default_factory=_ProtectionConfig)

    def __post_init__(self) -> None:
        protections_by_key = {"defaultDisabled": self.default_disabled, "extraEnabled": self.extra_enabled}
        for key, protections in protections_by_key.items():
            for protection in protections:
                if (protection in DEFAULT_PROTECTIONS) != (key == "defaultDisabled"):
                    raise ValueError(f"{protection} cannot be listed under {key}")
                if protections.count(protection) > 1:
                    raise ValueError(f"{protection} is repeated under {key}")


class EvictorArguments(PluginArguments, kw_only=True):
    label_selector: LabelSelector = field(default_factory=LabelSelector)
    namespace_label_selector: LabelSelector = field(default_factory=LabelSelector)
    node_fit: bool = False
    node_selector: str = ""
    priority_threshold: _PriorityThreshold = field(default_factory=_PriorityThreshold)
    min_replicas: Count = 0
    min_pod_age: str | None = None
    no_eviction_policy: Literal["", "Preferred", "Mandatory"] = ""
    pod_protections: _PodProtections = field(default_factory=_PodProtections)
    evict_local_storage_pods: bool = False
    evict_daemon_set_pods: bool = False
    evict_system_critical_pods: bool = False
    evict_failed_bare_pods: bool = False
    ignore_pvc_pods: bool = False
    ignore_pods_without_pdb: bool = field(default=False, name="ignorePodsWithoutPDB")

    def resolve_protections(self) -> frozenset[PodProtection]:
        flags = {
            PodProtection.LOCAL_STORAGE: self.evict_local_storage_pods,
            PodProtection.DAEMON_SET: self.evict_daemon_set_pods,
            PodProtection.SYSTEM_CRITICAL: self.evict_system_critical_pods,
            PodProtection.FAILED_BARE: self.evict_failed_bare_pods,
            PodProtection.PVC: self.ignore_pvc_pods,
            PodProtection.WITHOUT_PDB: self.ignore_pods_without_pdb,
        }
        flagged_protections = {protection for protection, is_set in flags.items() if is_set}
        listed_protections = {*self.pod_protections.default_disabled, *self.pod_protections.extra_enabled}
        if flagged_protections and listed_protections:
            raise ValueError("use podProtections or the older flags such as evictLocalStoragePods, not both")
        return DEFAULT_PROTECTIONS ^ (flagged_protections | listed_protections)

    def __post_init__(self) -> None:
        self.resolve_protections()


class _PluginConfig(SchemaSection):
    name: str
    args: dict[str, Any] = {}


class PluginSet(SchemaSection):
    enabled: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()


class PluginsSchema(SchemaSection):
    presort: PluginSet | None = None
    sort: PluginSet | None = None
    deschedule: PluginSet | None = None
    balance: PluginSet | None = None
    filter: PluginSet | None = None
    preevictionfilter: PluginSet | None = None
    pre_eviction_filter: PluginSet | None = None  # A common alternative spelling.
    evict: PluginSet | None = None  # Removed during the development of 0.27.


class ProfileSchema(SchemaSection):
    name: str = ""
    plugin_config: tuple[_PluginConfig, ...] = ()
    plugins: PluginsSchema = field(default_factory=PluginsSchema)


class _SecretReference(SchemaSection):
    namespace: Annotated[str, Meta(min_length=1)]
    name: Annotated[str, Meta(min_length=1)]


class _AuthToken(SchemaSection):
    secret_reference: _SecretReference


class _PrometheusConfig(SchemaSection):
    url: Annotated[str, Meta(min_length=1)]
    auth_token: _AuthToken | None = None


class _MetricsProvider(SchemaSection):
    source: MetricsSource
    prometheus: _PrometheusConfig | None = None

    def __post_init__(self) -> None:
        if self.source == "Prometheus" and self.prometheus is None:
            raise ValueError("the source Prometheus needs prometheus.url")


class _MetricsCollector(SchemaSection):
    enabled: bool = False


class PolicySchema(SchemaSection):
    api_version: Literal["descheduler/v1alpha2"]
    kind: Literal["DeschedulerPolicy"]
    profiles: tuple[ProfileSchema, ...] = ()
    node_selector: str = ""
    max_no_of_pods_to_evict_per_node: Count | None = None
    max_no_of_pods_to_evict_per_namespace: Count | None = None
    max_no_of_pods_to_evict_total: Count | None = None
    grace_period_seconds: Count | None = None
    eviction_failure_event_notification: bool = False
    metadata: Any = None
    metrics_collector: _MetricsCollector = field(default_factory=_MetricsCollector)
    metrics_providers: tuple[_MetricsProvider, ...] = ()
    tracing: Any = None  # The chart's values suggest it.

    def __post_init__(self) -> None:
        sources = [provider.source for provider in self.metrics_providers]
        if len(set(sources)) < len(sources):
            raise ValueError("metricsProviders lists a source twice")
        if self.metrics_collector.enabled and "KubernetesMetrics" in sources:
            raise ValueError("set metricsCollector.enabled or the provider KubernetesMetrics, not both")
