"""A console, a totals recorder and a metrics collector that follow one view and one list of records."""

import asyncio

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tests.support.api_builders import apply_heartbeats, build_record
from trimtab.analysis.accounting.gauges import RequestMetricsCollector
from trimtab.analysis.accounting.recorder import TotalsRecorder
from trimtab.analysis.accounting.report_schema import ReportQuery
from trimtab.api import codec
from trimtab.api.topics import get_record_address
from trimtab.cluster.view import Change, ClusterView
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import DAY_S
from trimtab_console.service import Console

MIDNIGHT_S = 20_000.0 * DAY_S


class AccountingFixture:
    def __init__(self, *objects, view=None, records=(), now_s=MIDNIGHT_S, settings=None):
        self.view = view or ClusterView.from_objects(objects)
        self.records, self.now_s, self.settings = list(records), now_s, settings or Settings()
        self.restart()

    def restart(self):
        """Replace every processor with one that has read the view and all `records`."""
        self.console, self.recorder, self.metrics = self.processors = [
            self.start_processor(processor_class)
            for processor_class in (Console, TotalsRecorder, RequestMetricsCollector)
        ]
        return self.advance_clock(0)

    def start_processor(self, processor_class, is_leader=lambda: True):
        context = ProcessorContext(self.view, self.settings, get_time_s=lambda: self.now_s, is_leader=is_leader)
        processor = processor_class(context)
        for store in (self.view, *self.view.namespaces.values()):
            for item in [item for items in store.by_kind.values() for item in items.values()]:
                processor.on_change(Change(None, item))
        for record in self.records:
            if get_record_address(record.body).topic in processor.input_topics:
                processor.on_record(record)
        return processor

    def put_objects(self, *objects, is_deleted=False):
        for item in objects:
            if change := self.view.store_object(item.kind, item.namespace, item.name, None if is_deleted else item):
                for processor in self.processors:
                    processor.on_change(change)

    def send_records(self, *bodies):
        for body in bodies:
            self.records.append(codec.decode_record(codec.encode_record(build_record(body, self.now_s))))
            self.deliver_record(self.records[-1])

    def deliver_record(self, record):
        for processor in self.processors:
            if get_record_address(record.body).topic in processor.input_topics:
                processor.on_record(record)

    def advance_clock(self, duration_s, step_s=600):
        """Run the recorder every `step_s` seconds, and at the end of `duration_s`."""
        end_s = self.now_s + duration_s
        while True:
            self.now_s = min(self.now_s + step_s, end_s)
            apply_heartbeats(self.view, self.now_s)
            self.send_records(*self.recorder.compute_decisions(self.now_s))
            if self.now_s == end_s:
                return self

    def get_report(self, **query):
        return asyncio.run(self.console.build_savings_report(ReportQuery(**query)))

    def get_rows(self):
        return {row.name: row for row in asyncio.run(self.console.state.list_rows(self.now_s))}

    def fetch_path(self, path):
        """Return the status and the text of the console's response."""

        async def fetch():
            app = web.Application()
            app.add_routes(self.console.build_routes())
            async with TestClient(TestServer(app, host="127.0.0.1")) as client:
                response = await client.get(path)
                return response.status, await response.text()

        return asyncio.run(fetch())
