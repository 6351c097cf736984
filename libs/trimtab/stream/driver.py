"""What the three drivers share: one view, the processors, and the routing of records between them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from trimtab import telemetry
from trimtab.api.records import SCHEMA_VERSION, Record, RecordBody
from trimtab.api.topics import Partitioner, Topic, get_record_address
from trimtab.cluster.view import Change, ClusterView
from trimtab.errors import UnavailableError
from trimtab.settings import Settings
from trimtab.stream.metrics import count_published_records
from trimtab.stream.processor import Processor
from trimtab.stream.runner import ProcessorRunner, PublishError, ServiceDefinition
from trimtab.stream.supervisor import SHUTDOWN_TIMEOUT_S, Supervisor

if TYPE_CHECKING:
    from trimtab.store.bucket import StorageBucket

ProcessorT = TypeVar("ProcessorT", bound=Processor)

VIEW_TOPICS = (Topic.OBJECTS, Topic.NODES)
_LIVENESS_TIMEOUT_S = 300.0


class Driver(ABC):
    def __init__(
        self,
        services: Sequence[ServiceDefinition],
        settings: Settings,
        *,
        partition_count: int = 1,
        has_all_namespaces: bool = True,
        get_time_s: Callable[[], float] = time.time,
    ) -> None:
        self.services, self.settings, self.get_time_s = services, settings, get_time_s
        self.view = ClusterView(Partitioner(settings.cluster, partition_count), has_all_namespaces=has_all_namespaces)
        self.supervisor = Supervisor()
        self.runners: list[ProcessorRunner] = []
        self.is_open = False
        self.url = ""  # of the `--listen` server, for the log
        self.bucket: StorageBucket | None = None
        self.read_only_buckets: Sequence[StorageBucket] = ()  # searched for earlier snapshots
        self.cluster_uid: str | None = None
        self._runner_tasks: dict[ProcessorRunner, asyncio.Task[None]] = {}

    @abstractmethod
    async def send_records(self, records: list[Record]) -> None:
        """Return once `records` are durable, or raise `UnavailableError`."""

    @abstractmethod
    async def open(self) -> None:
        """Connect, load state and start the runners."""

    async def close(self) -> None:  # noqa: B027
        """Save state and disconnect. Called after the runners have stopped."""

    async def wait_until_caught_up(self, runner: ProcessorRunner) -> None:  # noqa: B027
        """Return once `runner` has received every record that was published before this call."""

    async def on_lease_acquired(self, runner: ProcessorRunner) -> None:
        """Deliver to `runner` everything that the previous holder of its lease wrote."""
        await self.wait_until_caught_up(runner)

    async def run(self, before_open: Callable[[], Awaitable[None]] | None = None) -> None:
        """Run until `stop` is called or a task fails, and raise the error of that task.

        Nothing is loaded, published or served until `before_open` has returned.
        """
        supervisor = self.supervisor
        supervisor.spawn_task(supervisor.monitor_readiness(self.get_unready_reason, self._get_ready_log_fields))
        supervisor.spawn_task(self._run_startup(before_open))
        try:
            await supervisor.wait_until_stopping()
        finally:
            await self._stop_runners()
            await supervisor.shut_down(self.close)
        if supervisor.error is not None:
            raise supervisor.error

    def stop(self) -> None:
        """Make `run` shut down and return."""
        self.supervisor.stop()

    def add_runner(self, service: ServiceDefinition, partition: int | None = None) -> ProcessorRunner:
        """Build the processor of `service`, and pass it every object that the view holds for `partition`."""
        runner = ProcessorRunner(self, service, partition)
        for store in (self.view, *self.view.list_namespaces(partition)):
            for objects in store.by_kind.values():
                for item in objects.values():
                    runner.processor.on_change(Change(None, item))
        self.runners.append(runner)
        return runner

    def start_runner(self, runner: ProcessorRunner) -> None:
        self._runner_tasks[runner] = self.supervisor.spawn_task(runner.run())

    def remove_runner(self, runner: ProcessorRunner) -> None:
        self.runners.remove(runner)
        if task := self._runner_tasks.pop(runner, None):
            task.cancel()

    def get_processor(self, processor_class: type[ProcessorT]) -> ProcessorT:
        """Return the first processor that is an instance of `processor_class`."""
        return next(runner.processor for runner in self.runners if isinstance(runner.processor, processor_class))

    def build_records(self, items: Iterable[RecordBody | Record]) -> list[Record]:
        """Wrap each bare body in `items` in a `Record` with the current time."""
        cluster, time_s = self.settings.cluster, round(self.get_time_s(), 3)
        return [item if isinstance(item, Record) else Record(SCHEMA_VERSION, cluster, time_s, item) for item in items]

    async def publish_records(self, items: Iterable[RecordBody | Record]) -> None:
        """Return once `items` are durable, or raise `PublishError`."""
        if not (records := self.build_records(items)):
            return
        try:
            await self.send_records(records)
        except UnavailableError as error:
            telemetry.PUBLISH_FAILURES.inc()
            self.supervisor.log_throttled_warning("publish failed", error)
            raise PublishError(str(error)) from error
        count_published_records(records)

    def update_view(self, record: Record) -> None:
        """Apply a record of `VIEW_TOPICS` to the view, and pass each change to the processors that it concerns."""
        for change in self.view.apply_record(record):
            namespace = change.object.namespace
            partition = self.view.get_partition(namespace)
            for runner in self.runners:
                if runner.partition is None or runner.partition == partition or not namespace:
                    runner.processor.on_change(change)
                    runner.wakeup_event.set()

    def dispatch_record(self, record: Record) -> None:
        """Deliver `record` to the view and to every subscribed processor. For drivers that do not partition."""
        topic = get_record_address(record.body).topic
        if topic in VIEW_TOPICS:
            self.update_view(record)
        for runner in self.runners:
            if topic in runner.processor.input_topics:
                runner.processor.on_record(record)
                runner.wakeup_event.set()

    def get_stale_reason(self) -> str | None:
        partitions = {runner.partition for runner in self.runners if runner.processor.needs_view}
        reasons = (self.view.get_stale_reason(self.get_time_s(), partition) for partition in partitions)
        return next(filter(None, reasons), None)

    def get_unready_reason(self) -> str | None:
        for runner in self.runners:
            if not runner.is_caught_up:
                return f"{runner.service.name} is catching up"
            if reason := runner.processor.get_unready_reason():
                return f"{runner.service.name}: {reason}"
        return self.get_stale_reason()

    def get_unhealthy_reason(self) -> str | None:
        """Return why the process needs a restart. An outage of Kafka, the store or the cluster is no such reason."""
        for runner in self.runners:
            if runner.is_caught_up and time.monotonic() - runner.last_progress_s > _LIVENESS_TIMEOUT_S:
                return f"{runner.service.name} has not completed an iteration for {_LIVENESS_TIMEOUT_S:.0f} s"
        return None

    def is_idle(self) -> bool:
        """Return whether every processor has run on a fresh view and has no work left.

        A standby counts as idle only in a dry run, where it is a watcher whose work a live watcher does.
        """
        now_s = self.get_time_s()
        return self.get_unready_reason() is None and all(
            runner.iteration_count and runner.processor.is_idle(now_s) if runner.is_leader() else self.settings.dry_run
            for runner in self.runners
        )

    async def _run_startup(self, before_open: Callable[[], Awaitable[None]] | None) -> None:
        if before_open:
            await before_open()
        await self.open()
        self.is_open = True

    async def _stop_runners(self) -> None:
        """Let iterations in progress finish, so that every API call that was made gets its record."""
        for runner in self.runners:
            runner.stop()
        active_tasks = [task for runner, task in self._runner_tasks.items() if runner.is_caught_up]
        if active_tasks and not self.supervisor.has_failed:
            await asyncio.wait(active_tasks, timeout=SHUTDOWN_TIMEOUT_S)

    def _get_ready_log_fields(self) -> dict[str, str]:
        standby_names = sorted({runner.service.name for runner in self.runners if not runner.is_leader()})
        optional_fields = {"url": self.url, "standby": " ".join(standby_names)}
        fields = {"services": " ".join(service.name for service in self.services)}
        return fields | {name: value for name, value in optional_fields.items() if value}
