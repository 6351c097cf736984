"""The interface that a service implements. The Kafka, embedded and replay drivers all run it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from trimtab.api.records import Record, RecordBody
from trimtab.api.topics import Topic
from trimtab.cluster.view import Change, ClusterView
from trimtab.settings import Settings

# Returns once the records are durable. Raises `UnavailableError` if that cannot be confirmed; they may still arrive.
PublishFunction = Callable[[Iterable[RecordBody | Record]], Awaitable[None]]


@dataclass(frozen=True)
class ProcessorContext:
    view: ClusterView
    settings: Settings
    partition: int | None = None  # `None` for a processor that serves the whole cluster
    get_time_s: Callable[[], float] = lambda: 0.0  # the recording's clock in a replay
    is_leader: Callable[[], bool] = lambda: True  # false from the instant that the lease could have expired
    get_epoch: Callable[[], int] = lambda: (
        0
    )  # from `on_started_leading` on, above the epoch of every record read before


class Processor:
    """Consumes records and produces records.

    The driver builds one per assigned partition, or one for the whole cluster. Everything runs on one event loop, so
    nothing changes during a synchronous method, while anything may change during an `await`.
    """

    # Topics for `on_record`, read from their start or their lookback, including the processor's own records.
    input_topics: ClassVar[frozenset[Topic]] = frozenset()
    # How far back to read a topic that is not compacted, overriding `LOOKBACK_S` in `kafka/topics.py`.
    lookback_s: Mapping[Topic, float] = {}
    needs_view: ClassVar[bool] = True  # If false, a Kafka process does not read the `objects` topic for it.
    # If false, a Kafka process drops the status of the default recommender's VPA objects, which repeats a topic.
    needs_default_vpa_status: ClassVar[bool] = False
    is_partitioned: ClassVar[bool] = False
    # Only the lease holder computes and applies decisions and serves. A standby reads, for a fast failover.
    needs_lease: ClassVar[bool] = False
    # Set by `compute_decisions` if it left work to keep the event loop responsive. The next call then follows at once.
    has_backlog = False

    def __init__(self, context: ProcessorContext) -> None:
        self.context = context
        self.view = context.view
        self.settings = context.settings

    def on_change(self, change: Change) -> None:
        """Handle a change of an object in this partition, or of a cluster-scoped one. Enqueue work; decide later.

        Objects that the view held before the processor was built are passed first, as additions.
        """

    def on_record(self, record: Record) -> None:
        """Handle a record of `input_topics`. Delivery is at least once."""

    def on_records_lost(self, topic: Topic) -> None:
        """Republish what later consumers need, because `topic` has lost records, for example by being deleted."""

    def on_started_leading(self) -> None:
        """Called after acquiring the lease and reading everything that the previous holder wrote."""

    def compute_decisions(self, now_s: float) -> Iterable[RecordBody]:
        """Return the records to publish. Called once caught up: soon after any input, and at least once a second.

        The view may be stale, so check `get_stale_reason`. The driver retries a failed publish before the next call.
        """
        return ()

    async def apply_decisions(self, publish: PublishFunction) -> None:
        """Perform the I/O for the last decisions, which are durable by now. Other processors keep running."""

    async def serve(self, publish: PublishFunction) -> None:
        """Run long-lived I/O, such as a watch or a web server, until cancelled. Never called in a replay."""

    def update_gauges(self, now_s: float) -> None:
        """Set this processor's Prometheus gauges. Called for each scrape, once it has caught up."""

    def get_unready_reason(self) -> str | None:
        """Return why `/readyz` must fail, or `None`."""
        return None

    def is_idle(self, now_s: float) -> bool:
        """Return whether no work is possible at `now_s`. `run --once` exits when every processor is idle."""
        return True

    def begin_shutdown(self) -> None:
        """Start no new work, because the process has been asked to stop."""

    def get_pending_work(self) -> str | None:
        """Describe the work to finish after `begin_shutdown`, or return `None`. All processors run until then."""
        return None

    def create_snapshot(self) -> bytes | None:
        """Serialize all state built from `metrics` records. The driver stores it together with their offset."""
        return None

    def restore_snapshot(self, snapshot: bytes, includes_namespace: Callable[[str], bool]) -> None:
        """Add the state that `snapshot` holds for the namespaces that pass `includes_namespace`.

        Called before any `metrics` record. After a change of partition count it is called once per source snapshot,
        with disjoint sets of namespaces.
        """
