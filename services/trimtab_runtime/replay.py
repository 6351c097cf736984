"""`replay`: runs the services over a recording, and collects their output."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.analysis.accounting.recorder import TotalsRecorder
from trimtab.api.objects import Pod, Resources, WorkloadId
from trimtab.api.records import Action, OomKill, Recommendation, Record, Tombstone, UsageBatch, Violation
from trimtab.api.topics import Topic
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.view import Change
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings
from trimtab.stream.processor import Processor, ProcessorContext
from trimtab.stream.recording import Recording
from trimtab.stream.replay import ReplayDriver
from trimtab.stream.runner import ServiceDefinition
from trimtab_runtime.service_registry import ServiceDependencies, define_service

_REPLAYED_SERVICE_NAMES = ("recommender", "updater", "topology", "evictor", "admission")


@dataclass
class UsageSummary:
    """One container's samples, over all its replicas."""

    sample_count: int = 0
    cpu_sum_millicores: float = 0.0
    peak_memory_bytes: float = 0.0


class ReplayEvent(NamedTuple):
    time_s: float
    body: Violation | Action | OomKill
    is_resolved: bool = False  # whether the violation in `body` ended at `time_s`


class ReplayCollector(Processor):
    """Collects the usage, recommendations, violations and actions of a replay."""

    input_topics = frozenset({Topic.METRICS, Topic.RECOMMENDATIONS, Topic.VIOLATIONS, Topic.ACTIONS})

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self.started_s = context.get_time_s()
        self.open_violations = CompactedTable(Violation)
        self.initial_requests: dict[tuple[WorkloadId, str], Resources] = {}  # by workload and container
        self.usage_summaries: dict[tuple[str, str, str], UsageSummary] = {}  # by namespace, "Kind/name", container
        self.events: list[ReplayEvent] = []
        self._recommendations = CompactedTable(Recommendation)

    def on_change(self, change: Change) -> None:
        if change.old is None and isinstance(pod := change.new, Pod):
            for container in pod.spec.containers:
                self.initial_requests.setdefault((self.view.get_workload_id(pod), container.name), container.requests)

    def on_record(self, record: Record) -> None:
        body = record.body
        if isinstance(body, UsageBatch):
            self._add_usage(body)
        elif isinstance(body, Action | OomKill):
            self.events.append(ReplayEvent(self.context.get_time_s(), body))
        elif violation := self.open_violations.on_record(record):
            self.events.append(ReplayEvent(self.context.get_time_s(), violation, isinstance(body, Tombstone)))
        else:
            self._recommendations.on_record(record)

    @property
    def violations(self) -> list[Violation]:
        """Every violation that was published, including those resolved since."""
        return [body for _, body, is_resolved in self.events if isinstance(body, Violation) and not is_resolved]

    @property
    def actions(self) -> list[Action]:
        return [event.body for event in self.events if isinstance(event.body, Action)]

    @property
    def recommendations(self) -> list[Recommendation]:
        """The latest recommendation for each workload, preferring one that belongs to a VPA object."""
        return [
            max(self._recommendations.list_for_workload(workload), key=lambda recommendation: recommendation.vpa_name)
            for workload in sorted(self._recommendations.by_workload)
        ]

    def _add_usage(self, batch: UsageBatch) -> None:
        for workload, container, cpu_millicores, memory_bytes in zip(
            batch.workloads, batch.containers, batch.cpu_millicores, batch.memory_bytes, strict=True
        ):
            key = (batch.namespace, workload, container)
            summary = self.usage_summaries.get(key) or self.usage_summaries.setdefault(key, UsageSummary())
            summary.sample_count += 1
            summary.cpu_sum_millicores += cpu_millicores
            summary.peak_memory_bytes = max(summary.peak_memory_bytes, memory_bytes)


async def replay_recording(
    recording: Recording, settings: Settings | None = None, extra_service_names: Sequence[str] = ()
) -> ReplayDriver:
    """Replay `recording` under `settings`, by default its own, and return the finished driver.

    The results are in `driver.get_processor(ReplayCollector)`. `extra_service_names` adds services such as "console".
    """
    if next(recording.iter_records(), None) is None:
        raise InvalidInputError(f"{recording.name} holds no records")
    header = recording.header
    # A replay never writes to a cluster, and `dry_run` would disable admission.
    settings = replace(settings or header.settings, cluster=header.settings.cluster, dry_run=False)
    dependencies = ServiceDependencies(recording_name=recording.name)
    services = [define_service(name, dependencies) for name in (*_REPLAYED_SERVICE_NAMES, *extra_service_names)]
    services.append(ServiceDefinition("collector", ReplayCollector, ReplayCollector))
    if has_console := "console" in extra_service_names:
        services.append(ServiceDefinition("totals", TotalsRecorder, TotalsRecorder))
    driver = ReplayDriver(services, settings, header.partition_count)
    await driver.replay_records(recording.iter_records())
    if has_console:
        await driver.publish_records(driver.get_processor(TotalsRecorder).flush_totals(driver.clock_s))
    return driver


async def serve_console(driver: ReplayDriver, listen_address: str, on_listening: Callable[[str], None]) -> None:
    """Serve the final state of a replay until SIGINT or SIGTERM. `on_listening` receives the URL."""
    from trimtab.stream.server import run_http_server
    from trimtab_console.service import Console

    stop_event = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    async with run_http_server(driver, listen_address, driver.get_processor(Console).build_routes()) as url:
        on_listening(url)
        await stop_event.wait()
