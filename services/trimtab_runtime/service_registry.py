"""The table of services. A process imports only the services that it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.errors import InvalidInputError
from trimtab.prometheus.source import PrometheusSource
from trimtab.stream.processor import ProcessorContext
from trimtab.stream.runner import ServiceDefinition
from trimtab_watcher.options import WatcherOptions

if TYPE_CHECKING:
    from trimtab.kube.client import KubeClient
    from trimtab_admission.options import WebhookOptions


@dataclass(frozen=True)
class ServiceDependencies:
    """What services receive in addition to their `ProcessorContext`."""

    kube: "KubeClient | None" = None  # `None` for a recording, and where no service calls the API server
    watcher_options: WatcherOptions = field(default_factory=WatcherOptions)
    webhook_options: "WebhookOptions | None" = None
    prometheus: PrometheusSource | None = None
    recording_name: str = ""

    def require_kube(self) -> "KubeClient":
        assert self.kube is not None, "a service with needs_kube was built without a KubeClient"
        return self.kube


@dataclass(frozen=True)
class RegistryEntry:
    define_service: Callable[[ServiceDependencies], ServiceDefinition]  # imports the service
    lease_name: str | None = None  # the Lease that elects its leader
    needs_kube: bool = False  # whether it calls the API server
    uses_descheduler_policy: bool = False
    exports_cluster_metrics: bool = False


def _define_watcher(dependencies: ServiceDependencies) -> ServiceDefinition:
    from trimtab_watcher.service import Watcher

    kube, options = dependencies.require_kube(), dependencies.watcher_options
    return ServiceDefinition(
        "watcher",
        Watcher,
        lambda context: Watcher(context, kube, options.metrics_interval_s, options.workload_kinds),
        publishes_objects=True,
    )


def _define_recommender(dependencies: ServiceDependencies) -> ServiceDefinition:
    from trimtab_recommender.backfill import SharedPrometheusSource
    from trimtab_recommender.service import Recommender

    prometheus = SharedPrometheusSource(dependencies.prometheus) if dependencies.prometheus else None
    return ServiceDefinition("recommender", Recommender, lambda context: Recommender(context, prometheus))


def _define_updater(_: ServiceDependencies) -> ServiceDefinition:
    from trimtab_updater.service import Updater

    return ServiceDefinition("updater", Updater, Updater)


def _define_topology(_: ServiceDependencies) -> ServiceDefinition:
    from trimtab_topology.service import Topology

    return ServiceDefinition("topology", Topology, Topology)


def _define_evictor(dependencies: ServiceDependencies) -> ServiceDefinition:
    from trimtab_evictor.cluster_client import KubeCluster, RecordedCluster
    from trimtab_evictor.node_strategies import UsageSources
    from trimtab_evictor.service import Evictor

    def build_evictor(context: ProcessorContext) -> Evictor:
        kube = dependencies.kube
        if kube is None:
            return Evictor(context, RecordedCluster(context.view))
        return Evictor(context, KubeCluster(kube), usage_sources=UsageSources(kube, dependencies.prometheus))

    return ServiceDefinition("evictor", Evictor, build_evictor, executes_actions=True)


def _define_admission(dependencies: ServiceDependencies) -> ServiceDefinition:
    from trimtab_admission.service import Admission

    def build_admission(context: ProcessorContext) -> Admission:
        if dependencies.webhook_options is None:
            return Admission.create_for_replay(context)
        return Admission(context, dependencies.kube, dependencies.webhook_options)

    return ServiceDefinition("admission", Admission, build_admission, stays_ready_during_outages=True)


def _define_reporter(dependencies: ServiceDependencies) -> ServiceDefinition:
    from trimtab_reporter.service import Reporter

    kube = dependencies.require_kube()
    return ServiceDefinition("reporter", Reporter, lambda context: Reporter(context, kube))


def _define_console(dependencies: ServiceDependencies) -> ServiceDefinition:
    from trimtab_console.service import Console

    file_name = Path(dependencies.recording_name).name
    return ServiceDefinition("console", Console, lambda context: Console(context, file_name))


# In data flow order, which is also the order in which they run in one process.
SERVICES: Mapping[str, RegistryEntry] = {
    "watcher": RegistryEntry(_define_watcher, lease_name="trimtab-watcher", needs_kube=True),
    "recommender": RegistryEntry(_define_recommender),
    "updater": RegistryEntry(_define_updater),
    "topology": RegistryEntry(_define_topology, uses_descheduler_policy=True),
    "evictor": RegistryEntry(
        _define_evictor,
        lease_name="trimtab-evictor",
        needs_kube=True,
        uses_descheduler_policy=True,
        exports_cluster_metrics=True,
    ),
    "admission": RegistryEntry(_define_admission),
    "reporter": RegistryEntry(_define_reporter, lease_name="trimtab-reporter", needs_kube=True),
    "console": RegistryEntry(_define_console, exports_cluster_metrics=True),
}


def define_service(name: str, dependencies: ServiceDependencies) -> ServiceDefinition:
    """Import the service `name` and return its definition, without a lease."""
    return SERVICES[name].define_service(dependencies)


def select_service_names(requested_names: Sequence[str], *, is_embedded: bool, can_run_admission: bool) -> list[str]:
    """Return the services to run, in the order of `SERVICES`.

    An element of `requested_names` may be a comma-separated list. If there is none, select all that can run.
    """
    names = {name.strip().lower() for argument in requested_names for name in argument.split(",")}
    if unknown_names := sorted(names - SERVICES.keys()):
        raise InvalidInputError(f"there is no service {unknown_names[0]!r}; the services are {', '.join(SERVICES)}")
    if "admission" in names and not can_run_admission:
        raise InvalidInputError("admission needs --webhook-url or --webhook-service")
    if not names:
        names = set(SERVICES) if can_run_admission else SERVICES.keys() - {"admission"}
    # Without a broker, the watcher is the only source of records.
    return [name for name in SERVICES if name in names or (is_embedded and name == "watcher")]


def needs_kube_client(names: Sequence[str], webhook_options: "WebhookOptions | None") -> bool:
    """Return whether any of the services in `names` calls the API server."""
    # Behind a Service, with certificates from cert-manager, admission has nothing to register.
    is_registered_externally = webhook_options and webhook_options.service and webhook_options.cert_dir
    return ("admission" in names and not is_registered_externally) or any(SERVICES[name].needs_kube for name in names)
