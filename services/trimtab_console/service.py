"""The console service: reads every topic, writes none, and serves the pages."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from trimtab.analysis.accounting.report_schema import ReportQuery, SavingsReport
from trimtab.api.records import Record, RecordBody
from trimtab.api.topics import Topic
from trimtab.cluster.view import Change
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab_console.report_schema import WorkloadReport
from trimtab_console.reports.savings_report import build_report_in_thread
from trimtab_console.reports.workload_report import build_workload_report
from trimtab_console.store.snapshot import encode_state, restore_state
from trimtab_console.store.state import ConsoleState

if TYPE_CHECKING:
    from aiohttp import web

# The minimum interval between snapshots grows with their size: it is 10 minutes at 15,000 containers.
_SNAPSHOT_INTERVAL_PER_SERIES_S = 0.04


class Console(Processor):
    input_topics = frozenset(Topic) - {Topic.OBJECTS, Topic.NODES}  # those two arrive through `on_change`

    def __init__(self, context: ProcessorContext, recording: str = "") -> None:
        """`recording` is the name of the file that is replayed, or empty for a live cluster."""
        super().__init__(context)
        self._recording_name = recording
        self.state = ConsoleState(context.view, context.settings)
        self._last_snapshot_s = context.get_time_s()
        self._is_shutting_down = False

    def on_change(self, change: Change) -> None:
        self.state.on_change(change)

    def on_record(self, record: Record) -> None:
        self.state.on_record(record)

    def compute_decisions(self, now_s: float) -> Iterable[RecordBody]:
        self.state.run_maintenance(now_s)
        return ()

    def begin_shutdown(self) -> None:
        self._is_shutting_down = True

    def create_snapshot(self) -> bytes | None:
        now_s, min_interval_s = (
            self.context.get_time_s(),
            self.state.usage.series_count * _SNAPSHOT_INTERVAL_PER_SERIES_S,
        )
        if not self._is_shutting_down and now_s < self._last_snapshot_s + min_interval_s:
            return None
        self._last_snapshot_s = now_s
        return encode_state(self.state)

    def restore_snapshot(self, snapshot: bytes, includes_namespace: Callable[[str], bool]) -> None:
        restore_state(self.state, snapshot)
        self._last_snapshot_s = 0.0  # A snapshot from another location is saved again at once.

    def build_report(self, namespace: str, name: str, kind: str = "") -> WorkloadReport:
        """Raise `InvalidInputError` unless `name` and `kind` match exactly one workload in `namespace`."""
        return build_workload_report(self.state, self.context.get_time_s(), namespace, name, kind)

    async def serve(self, publish: PublishFunction) -> None:
        """Compute the initial backlog of forecasts now, so that no page has to wait for it."""
        await self.state.refresh_requests(self.context.get_time_s())

    async def build_savings_report(self, query: ReportQuery) -> SavingsReport:
        return await build_report_in_thread(self.state, query, self.context.get_time_s())

    def build_routes(self) -> "list[web.RouteDef]":
        # Imported lazily, since `trimtab explain` needs neither a web server nor templates.
        from trimtab_console.web.pages import PageHandlers

        return PageHandlers(self.state, self.context.get_time_s, self._recording_name).build_routes()
