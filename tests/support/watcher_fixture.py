"""Runs the real watcher against a server, and builds a view from what it publishes, as a consumer would."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

import msgspec

from tests.harness.waiting import wait_until_async
from trimtab.api.records import Record
from trimtab.api.topics import Partitioner
from trimtab.cluster.view import ClusterView
from trimtab.errors import UnavailableError
from trimtab.kube.client import open_kube_client
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab_watcher.service import Watcher


class FakeConsumer:
    def __init__(self, partition_count=1):
        self.view = ClusterView(Partitioner("default", partition_count))
        self.records = []
        self.is_unavailable = False
        self.failed_publish_count = 0  # calls of `publish_records` while `is_unavailable`
        self.publish_enabled = asyncio.Event()  # publishing blocks while this is clear
        self.publish_enabled.set()
        self.epoch = 0
        self.watcher = None

    async def publish_records(self, records):
        await self.publish_enabled.wait()
        if self.is_unavailable:
            self.failed_publish_count += 1
            raise UnavailableError("the broker is down")
        for record in records:
            self.records.append(msgspec.json.decode(msgspec.json.encode(record), type=Record))
            self.view.apply_record(self.records[-1])
            self.watcher.on_record(self.records[-1])

    def get_bodies(self, body_type, start_index=0):
        return [record.body for record in self.records[start_index:] if isinstance(record.body, body_type)]

    def get_stale_reason(self):
        return self.view.get_stale_reason(time.time())

    async def wait_until_fresh(self):
        await wait_until_async(lambda: self.get_stale_reason() is None)


@asynccontextmanager
async def run_watcher(kubeconfig, consumer=None, **options):
    """Yield the consumer once its view is fresh. Pass an earlier `consumer` to start a watcher on existing topics."""
    consumer = consumer or FakeConsumer()
    consumer.epoch += 1
    epoch = consumer.epoch
    context = ProcessorContext(consumer.view, Settings(), get_time_s=time.time, get_epoch=lambda: epoch)
    async with open_kube_client(kubeconfig) as kube:
        consumer.watcher = Watcher(context, kube, **options)
        for record in consumer.records:
            consumer.watcher.on_record(record)
        serve_task = asyncio.create_task(consumer.watcher.serve(consumer.publish_records))
        try:
            await wait_until_async(lambda: serve_task.done() or consumer.watcher.is_idle(0))
            if serve_task.done():
                serve_task.result()
            await consumer.wait_until_fresh()
            yield consumer
        finally:
            serve_task.cancel()
            with suppress(asyncio.CancelledError):
                await serve_task
