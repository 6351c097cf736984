"""The parsed descheduler policy: which pods may be moved, and how many."""

from enum import StrEnum
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from trimtab.api.objects import Pod, Selector
from trimtab.api.records import SPREAD_PLUGIN as SPREAD_PLUGIN
from trimtab.cluster.selectors import match_selector
from trimtab.descheduling.plugin_arguments import MetricsSource, PluginArguments, PodLifeTimeArguments, SpreadArguments

ArgumentsT = TypeVar("ArgumentsT", bound=PluginArguments)

SYSTEM_CRITICAL_PRIORITY = 2_000_000_000


class PodProtection(StrEnum):
    """The values are those of DefaultEvictor's `podProtections` argument."""

    LOCAL_STORAGE = "PodsWithLocalStorage"
    DAEMON_SET = "DaemonSetPods"
    SYSTEM_CRITICAL = "SystemCriticalPods"
    FAILED_BARE = "FailedBarePods"
    PVC = "PodsWithPVC"
    WITHOUT_PDB = "PodsWithoutPDB"
    RESOURCE_CLAIMS = "PodsWithResourceClaims"


DEFAULT_PROTECTIONS = frozenset(
    {PodProtection.LOCAL_STORAGE, PodProtection.DAEMON_SET, PodProtection.SYSTEM_CRITICAL, PodProtection.FAILED_BARE}
)


class DeschedulerProfile(Struct, frozen=True, kw_only=True):
    """One enabled plugin, with the DefaultEvictor of its profile. A plugin may evict a pod that any of these allows."""

    name: str = ""
    arguments: PluginArguments = field(default_factory=SpreadArguments)
    # The constraints that the spread plugin enforces.
    includes_hard: bool = True
    includes_soft: bool = False
    includes_default: bool = False  # The scheduler's default constraints.
    # The pods that the plugin's arguments select.
    included_namespaces: frozenset[str] = frozenset()  # Empty means all.
    excluded_namespaces: frozenset[str] = frozenset()
    pod_selector: Selector = ()
    # DefaultEvictor's arguments.
    evictor_selector: Selector = ()
    namespace_selector: Selector = ()
    target_selector: Selector = ()  # Selects the nodes that a pod may be moved to.
    priority_threshold: int | str = SYSTEM_CRITICAL_PRIORITY  # A priority, or the name of a PriorityClass.
    min_replicas: int = 0
    min_pod_age_s: float | None = None
    honors_prefer_no_eviction: bool = False
    protections: frozenset[PodProtection] = DEFAULT_PROTECTIONS
    protected_storage_classes: frozenset[str] = frozenset()  # Empty means all.
    ignores_scratch_volumes: bool = False  # Never set by a policy file, which keeps the descheduler's rule.

    @property
    def plugin(self) -> str:
        return self.arguments.PLUGIN

    def get_arguments(self, argument_type: type[ArgumentsT]) -> ArgumentsT:
        assert isinstance(self.arguments, argument_type), f"{self.plugin} has no {argument_type.__name__}"
        return self.arguments

    def is_namespace_selected(self, namespace: str) -> bool:
        included_namespaces = self.included_namespaces
        return namespace in included_namespaces if included_namespaces else namespace not in self.excluded_namespaces

    def is_pod_selected(self, pod: Pod) -> bool:
        """Return whether the plugin's own `namespaces` and `labelSelector` match `pod`."""
        return self.is_namespace_selected(pod.namespace) and match_selector(self.pod_selector, pod.labels)

    def is_constraint_enabled(self, *, is_hard: bool, is_default: bool) -> bool:
        is_included = self.includes_default if is_default else self.includes_hard if is_hard else self.includes_soft
        return is_included and self.plugin == SPREAD_PLUGIN


class MetricsProvider(Struct, frozen=True):
    source: MetricsSource
    prometheus_url: str = ""
    token_secret: tuple[str, str] | None = None  # The namespace and name of the Secret with Prometheus's token.


class DeschedulerPolicy(Struct, frozen=True, kw_only=True):
    """Each `max_*` field limits the moves in a five-minute window: `None` means unlimited, and 0 forbids them."""

    profiles: tuple[DeschedulerProfile, ...]
    node_selector: Selector = ()
    max_per_node: int | None = None
    max_per_namespace: int | None = None
    max_total: int | None = None
    grace_period_s: int | None = None
    metrics_providers: tuple[MetricsProvider, ...] = ()
    warnings: tuple[str, ...] = ()  # The settings in the file that Trimtab ignores.

    def list_plugins(self) -> list[str]:
        return list(dict.fromkeys(profile.plugin for profile in self.profiles))

    def select_plugin(self, plugin: str) -> "DeschedulerPolicy":
        """Return this policy with only the profiles of `plugin`."""
        return replace(self, profiles=tuple(profile for profile in self.profiles if profile.plugin == plugin))

    def is_constraint_enabled(self, *, is_hard: bool, is_default: bool) -> bool:
        return any(profile.is_constraint_enabled(is_hard=is_hard, is_default=is_default) for profile in self.profiles)

    @property
    def reads_status_details(self) -> bool:
        """Whether a plugin needs the `status_details` of pods other than Failed ones."""
        return any(
            isinstance(profile.arguments, PodLifeTimeArguments) and profile.arguments.has_status_filter
            for profile in self.profiles
        )

    @property
    def includes_default_constraints(self) -> bool:
        """Whether the scheduler's default constraints count, for pods that declare none."""
        return self.is_constraint_enabled(is_hard=False, is_default=True)
