"""`run` and `record`: connects to the cluster and Kafka, builds the driver and runs it."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from trimtab.api.records import EffectiveSettings, Record
from trimtab.api.topics import Topic
from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.settings import Settings
from trimtab.stream.driver import Driver
from trimtab.stream.identity import verify_identity
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.processor import Processor
from trimtab.stream.recording import Recorder, Recording, RecordingWriter
from trimtab.stream.recording_source import RecordingSource
from trimtab.stream.runner import ServiceDefinition, SharedLease
from trimtab.stream.server import run_http_server
from trimtab_runtime.default_store import find_other_default_stores, get_default_store
from trimtab_runtime.lifecycle import run_until_signal, stop_after_duration, stop_when_idle
from trimtab_runtime.service_registry import SERVICES, ServiceDependencies, define_service, needs_kube_client
from trimtab_watcher.options import WatcherOptions

if TYPE_CHECKING:
    from aiohttp import web

    from trimtab.kube.client import KubeClient
    from trimtab.store.bucket import StorageBucket

log = structlog.get_logger()


@dataclass(frozen=True)
class RunOptions:
    service_names: Sequence[str]
    settings: Settings
    dependencies: ServiceDependencies
    kafka_options: KafkaOptions | None  # `None` selects the embedded driver
    listen_address: str
    store_location: str | None  # `None` selects the default store
    snapshot_interval_s: float
    drain_timeout_s: float
    exits_when_idle: bool
    output_recording_path: Path | None
    input_recording: Recording | None  # played instead of watching a cluster
    policy_file_warnings: tuple[str, ...] = ()


async def run_services(options: RunOptions) -> None:
    """Run the services in `options` until a signal or, with `exits_when_idle`, until all are idle."""
    async with AsyncExitStack() as stack:
        dependencies, names, partition_count = options.dependencies, options.service_names, 1
        if options.input_recording is None and needs_kube_client(names, dependencies.webhook_options):
            dependencies = replace(dependencies, kube=await _connect_kube(stack, dependencies.watcher_options))
        if options.kafka_options:
            from trimtab.stream.kafka.topics import prepare_topics

            partition_count = await prepare_topics(options.kafka_options, create=True)
        services = _define_services(options, dependencies)
        if path := options.output_recording_path:
            services.append(_define_recorder(_open_recording_writer(stack, path, options.settings, partition_count)))
        driver = _build_driver(options, services, dependencies.kube, partition_count)
        routes = _get_console_routes(driver) if "console" in names else []
        driver.url = await stack.enter_async_context(run_http_server(driver, options.listen_address, routes))
        _log_policy_warnings(options)
        if options.exits_when_idle:
            driver.supervisor.spawn_task(stop_when_idle(driver))

        async def verify_dependencies() -> None:
            await _verify_cluster(options, driver, dependencies.kube)
            # A store that is full or unreachable is verified before its first write instead.
            with suppress(UnavailableError):
                if driver.bucket:
                    await driver.bucket.verify_create_only_writes(options.settings.cluster)

        await run_until_signal(driver, options.drain_timeout_s, verify_dependencies)


async def record_inputs(
    path: Path,
    apply_overrides: Callable[[Settings], Settings],
    watcher_options: WatcherOptions,
    kafka_options: KafkaOptions | None,
    duration_s: float | None,
    lookback_s: float,
) -> int:
    """Write a recording to `path`, and return its record count. Write nothing to the cluster or to Kafka.

    `apply_overrides` applies the user's flags to the default settings, or to those that Kafka holds.
    """
    settings = apply_overrides(Settings())
    async with AsyncExitStack() as stack:
        driver: Driver
        if kafka_options:
            from trimtab.stream.kafka.driver import KafkaDriver, read_to_end
            from trimtab.stream.kafka.topics import prepare_topics

            reader_service = ServiceDefinition("settings", _EffectiveSettingsReader, _EffectiveSettingsReader)
            settings = apply_overrides((await read_to_end(kafka_options, settings, reader_service)).settings)
            partition_count = await prepare_topics(kafka_options, create=False)
            writer = _open_recording_writer(stack, path, settings, partition_count)
            recorder = _define_recorder(writer, lookback_s)
            driver = KafkaDriver([recorder], settings, kafka_options, partition_count, is_read_only=True)
        else:
            from trimtab.stream.embedded import EmbeddedDriver

            kube = await _connect_kube(stack, watcher_options)
            watcher = define_service("watcher", ServiceDependencies(kube, watcher_options))
            writer = _open_recording_writer(stack, path, settings, partition_count=1)
            driver = EmbeddedDriver([watcher, _define_recorder(writer)], settings, None)
        if duration_s is not None:
            driver.supervisor.spawn_task(stop_after_duration(driver, duration_s))
        await run_until_signal(driver)
    return writer.record_count


class _EffectiveSettingsReader(Processor):
    """Replaces its `settings` with those that the leading evictor has published."""

    input_topics = frozenset({Topic.ACKS})
    needs_view = False

    def on_record(self, record: Record) -> None:
        if isinstance(record.body, EffectiveSettings):
            self.settings = record.body.settings


async def _connect_kube(stack: AsyncExitStack, options: WatcherOptions) -> "KubeClient":
    from trimtab.kube.client import open_kube_client
    from trimtab.kube.responses import ApiStatusError

    kube = await stack.enter_async_context(open_kube_client(options.kubeconfig, options.context))
    if (response := await kube.send_request("GET", "/version")).status == 401:
        raise ApiStatusError(f"use the cluster at {kube.server}", response)
    return kube


def _define_services(options: RunOptions, dependencies: ServiceDependencies) -> list[ServiceDefinition]:
    services, recording = [], options.input_recording
    for name in options.service_names:
        if recording and name == "watcher":
            build_source = partial(RecordingSource, recording=recording)
            services.append(ServiceDefinition(name, RecordingSource, build_source, publishes_objects=True))
        elif not (recording and name == "reporter"):  # A recording has no cluster to write statuses to.
            services.append(_attach_lease(define_service(name, dependencies), options, dependencies.kube))
    if any(SERVICES[name].exports_cluster_metrics for name in options.service_names):
        from trimtab.analysis.accounting.gauges import RequestMetricsCollector
        from trimtab.analysis.harm_metrics import HarmMetricsCollector

        services.append(ServiceDefinition("harm-metrics", HarmMetricsCollector, HarmMetricsCollector))
        services.append(ServiceDefinition("measures", RequestMetricsCollector, RequestMetricsCollector))
    if evictor := next((service for service in services if service.executes_actions), None):
        from trimtab.analysis.accounting.recorder import TotalsRecorder

        lease = SharedLease(evictor.lease) if evictor.lease else None
        services.append(ServiceDefinition("totals", TotalsRecorder, TotalsRecorder, lease))
    return services


def _attach_lease(service: ServiceDefinition, options: RunOptions, kube: "KubeClient | None") -> ServiceDefinition:
    lease_name = SERVICES[service.name].lease_name
    # An embedded watcher feeds only its own process, so it needs no leader election.
    is_embedded_watcher = service.publishes_objects and options.kafka_options is None
    if kube is None or lease_name is None or options.settings.dry_run or is_embedded_watcher:
        return service
    from trimtab.kube.leader_election import LeaderElector

    return replace(service, lease=LeaderElector(kube, options.settings.namespace, lease_name))


def _open_recording_writer(
    stack: AsyncExitStack, path: Path, settings: Settings, partition_count: int
) -> RecordingWriter:
    writer = RecordingWriter(path, settings, partition_count)
    stack.callback(writer.close)
    return writer


def _define_recorder(writer: RecordingWriter, lookback_s: float = 0.0) -> ServiceDefinition:
    return ServiceDefinition("recorder", Recorder, lambda context: Recorder(context, writer, lookback_s))


def _build_driver(
    options: RunOptions, services: list[ServiceDefinition], kube: "KubeClient | None", partition_count: int
) -> Driver:
    kafka_options = options.kafka_options
    if kafka_options is None:
        from trimtab.stream.embedded import EmbeddedDriver

        # A recording gets no store: its simulated actions must affect neither a later run nor a real cluster.
        bucket = _open_store(options.store_location or get_default_store(kube.server)) if kube else None
        return EmbeddedDriver(services, options.settings, bucket, options.snapshot_interval_s)
    from trimtab.stream.kafka.driver import KafkaDriver

    location = options.store_location or get_default_store(f"{kafka_options.servers[0]}-{kafka_options.topic_prefix}")
    # Only a partition's owner saves snapshots. The console rebuilds its state from the topics.
    needs_store = any(service.is_stateful and service.processor_class.is_partitioned for service in services)
    bucket = _open_store(location) if needs_store else None
    return KafkaDriver(services, options.settings, kafka_options, partition_count, bucket, options.snapshot_interval_s)


def _open_store(location: str) -> "StorageBucket":
    from trimtab.store.bucket import StorageBucket  # On Kafka, only the recommender needs obstore.

    return StorageBucket(location)


def _get_console_routes(driver: Driver) -> "list[web.RouteDef]":
    from trimtab_console.service import Console

    return driver.get_processor(Console).build_routes()


def _log_policy_warnings(options: RunOptions) -> None:
    policy = resolve_descheduler_policy(options.settings)
    if policy and any(SERVICES[name].uses_descheduler_policy for name in options.service_names):
        log.info("policy loaded", plugins=",".join(policy.list_plugins()))
        for warning in (*options.policy_file_warnings, *policy.warnings):
            log.warning("policy: " + warning)


async def _read_cluster_uid(options: RunOptions, kube: "KubeClient | None") -> str | None:
    if kube is None and "admission" not in options.service_names:
        return None
    from trimtab.kube.identity import read_cluster_uid

    async with AsyncExitStack() as stack:
        # Under cert-manager, admission needs credentials for nothing else, and may have none.
        with suppress(InvalidInputError):
            kube = kube or await _connect_kube(stack, options.dependencies.watcher_options)
        return await read_cluster_uid(kube) if kube else None


async def _verify_cluster(options: RunOptions, driver: Driver, kube: "KubeClient | None") -> None:
    """Check that the cluster, the topics and the store belong together. A recording has no cluster to verify."""
    if options.input_recording:
        return
    cluster_uid = await driver.supervisor.retry_until_available(
        "read the cluster's identity", partial(_read_cluster_uid, options, kube)
    )
    has_watcher = "watcher" in options.service_names
    # A watcher that may not list namespaces exits with an error that names the missing permission.
    if has_watcher and cluster_uid is None:
        return
    if cluster_uid is None and (kube or "admission" in options.service_names):
        log.warning("cluster identity not verified; grant permission to list or get the Namespace kube-system")
    bucket = driver.bucket
    driver.cluster_uid = await verify_identity(
        driver, cluster_uid, options.kafka_options, bucket, claims_topics=has_watcher
    )
    if bucket and driver.cluster_uid and not options.store_location:
        cluster = options.settings.cluster
        driver.read_only_buckets = await find_other_default_stores(bucket.location, cluster, driver.cluster_uid)
