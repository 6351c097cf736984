"""Small processors and helpers with which the drivers are tested."""

import asyncio
import contextlib
import json

from tests.harness.waiting import wait_until_async
from tests.support.api_builders import WEB
from trimtab.api.records import CLUSTER_SCOPE, Action, Heartbeat, Proposal, UsageBatch
from trimtab.api.topics import Topic
from trimtab.stream.processor import Processor
from trimtab.stream.runner import ServiceDefinition


class SpyProcessor(Processor):
    """Records its changes, records and calls, and publishes the bodies that a test puts in `outbox`."""

    input_topics = frozenset(Topic) - {Topic.OBJECTS, Topic.NODES}

    def __init__(self, context):
        super().__init__(context)
        self.changes, self.records, self.calls, self.outbox = [], [], [], []

    def on_change(self, change):
        self.changes.append(change)

    def on_record(self, record):
        self.records.append(record)

    def on_started_leading(self):
        self.calls.append(("on_started_leading", len(self.records)))

    def compute_decisions(self, now_s):
        self.calls.append(("compute_decisions", len(self.records)))
        bodies, self.outbox = self.outbox, []
        return bodies

    async def apply_decisions(self, publish):
        self.calls.append(("apply_decisions", len(self.records)))

    def get_bodies(self, body_type):
        return [record.body for record in self.records if isinstance(record.body, body_type)]

    def count_calls(self, call_name):
        return sum(name == call_name for name, _ in self.calls)


class LeaderProcessor(SpyProcessor):
    needs_lease = True
    is_serving = False

    async def serve(self, publish):
        self.is_serving = True
        try:
            await asyncio.Event().wait()
        finally:
            self.is_serving = False


class SampleCounter(Processor):
    """Counts samples per pod without deduplication, so that any loss or duplicate is visible."""

    input_topics = frozenset({Topic.METRICS})
    is_partitioned = True

    def __init__(self, context):
        super().__init__(context)
        self.counts = {}

    def on_record(self, record):
        for pod in record.body.pods:
            self.counts[pod] = self.counts.get(pod, 0) + 1

    def create_snapshot(self):
        return json.dumps(self.counts).encode()

    def restore_snapshot(self, snapshot, includes_namespace):
        """A pod named NAMESPACE/NAME can be repartitioned. Any other is restored unconditionally."""
        for pod, count in json.loads(snapshot).items():
            if "/" not in pod or includes_namespace(pod.partition("/")[0]):
                self.counts[pod] = count


class FakeLease:
    """A lease that the test grants and revokes."""

    def __init__(self):
        self.is_held, self.epoch = False, 0

    def grant_lease(self):
        self.is_held, self.epoch = True, self.epoch + 1

    async def run(self):
        await asyncio.Event().wait()


def build_service(processor_class, lease=None):
    return ServiceDefinition(processor_class.__name__.lower(), processor_class, processor_class, lease)


def get_processors(driver, processor_class):
    return [runner.processor for runner in driver.runners if type(runner.processor) is processor_class]


def get_sample_counts(*drivers):
    counters = (counter for driver in drivers for counter in get_processors(driver, SampleCounter))
    return {pod: count for counter in counters for pod, count in counter.counts.items()}


def build_usage(*pods, namespace="shop"):
    count = len(pods)
    return UsageBatch(namespace, ["Deployment/web"] * count, list(pods), ["app"] * count, *[[1.0] * count] * 3)


def build_action(action_id, phase="intent"):
    return Action(action_id, phase, "evict", WEB, "web-0", "uid", ("move",), "to reduce skew")


def build_proposal(pod="web-0"):
    return Proposal(WEB, pod, "uid", "move", "to reduce skew", 0.0)


def build_heartbeats(driver):
    return [Heartbeat(partition) for partition in (CLUSTER_SCOPE, *range(driver.view.partitioner.partition_count))]


@contextlib.asynccontextmanager
async def run_driver(driver):
    """Yield `driver` once every processor has caught up, and stop it as SIGTERM would."""

    def is_caught_up():
        has_joined = driver.is_open and "joining" not in (driver.get_unready_reason() or "")
        return has_joined and all(runner.is_caught_up for runner in driver.runners)

    task = asyncio.create_task(driver.run())
    try:
        await wait_until_async(lambda: task.done() or is_caught_up())
        if task.done():
            task.result()
        yield driver
    finally:
        driver.stop()
        await task
