"""Polls `metrics.k8s.io`, and converts its responses into batches of usage samples."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing, suppress
from datetime import datetime
from functools import lru_cache

import msgspec
import structlog
from msgspec import Raw

from trimtab.api.objects import Pod
from trimtab.api.records import UsageBatch, UsageFailure
from trimtab.cluster.view import ClusterView
from trimtab.errors import UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.conversion.common import ApiStruct, Quantity
from trimtab.kube.kinds import POD_METRICS
from trimtab.kube.list_watch import LIST_TIMEOUT_S
from trimtab.kube.responses import ApiStatusError
from trimtab.stream.time_slice import wait_for_time_slice
from trimtab.units import MIB, parse_measurement
from trimtab_watcher.oom_kill_detector import is_owner_missing
from trimtab_watcher.record_publisher import RecordPublisher
from trimtab_watcher.reflector import ABSENT_RETRY_S

MAX_BATCH_SAMPLES = 1500  # even with the longest names allowed, a batch stays under Kafka's limit of 1 MB
_PAGE_BYTES = MIB  # about 2,500 pods, after which the poller yields to the event loop
_ITEM_SEPARATOR = b'},{"metadata":'  # cannot occur inside a JSON string, since its quotes would be escaped
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 15.0, 60.0
_PODS_PER_SECOND = 200
_MAX_STALE_SAMPLE_AGE_S = 300.0  # metrics-server drops a deleted pod's samples sooner than this
_OWNER_TIMEOUT_S = 30.0
_MAX_ERROR_LENGTH = 300

log = structlog.get_logger()


class _MetricsMetadata(ApiStruct):
    name: str
    namespace: str


class _ContainerUsage(ApiStruct):
    cpu: Quantity
    memory: Quantity


class _ContainerMetrics(ApiStruct):
    name: str
    usage: _ContainerUsage


class _PodMetrics(ApiStruct):
    metadata: _MetricsMetadata
    timestamp: datetime
    containers: tuple[_ContainerMetrics, ...] = ()


class _PodMetricsList(ApiStruct):
    items: list[Raw] | None


_decode_list = msgspec.json.Decoder(_PodMetricsList).decode
_decode_pod_metrics = msgspec.json.Decoder(_PodMetrics).decode
_convert_timestamp_s = lru_cache(maxsize=256)(datetime.timestamp)  # a poll's samples fall on a few dozen whole seconds


async def iter_item_pages(chunks: AsyncIterator[bytes], page_bytes: int = _PAGE_BYTES) -> AsyncGenerator[list[Raw]]:
    """Yield the items of the JSON list in `chunks`, in pages of about `page_bytes`.

    metrics-server does not paginate, and its response for a large cluster is 60 MB.
    """
    buffer = bytearray()
    async for chunk in chunks:
        buffer += chunk
        if len(buffer) >= page_bytes and (separator_index := buffer.rfind(_ITEM_SEPARATOR, -page_bytes)) > 0:
            page, buffer = buffer[:separator_index] + b"}]}", bytearray(b'{"items":[') + buffer[separator_index + 2 :]
            yield _decode_items(page)
    yield _decode_items(buffer)


def _decode_items(text: bytearray) -> list[Raw]:
    try:
        return _decode_list(text).items or []
    except (ValueError, RecursionError) as error:
        raise UnavailableError(f"the metrics API's response is not a list: {error}") from error


def compute_poll_interval_s(pod_count: int) -> float:
    """Return 15 s for up to 3,000 pods, where frequent polls are cheap, rising to 60 s at 12,000."""
    return min(max(pod_count / _PODS_PER_SECOND, _MIN_INTERVAL_S), _MAX_INTERVAL_S)


class SampleBatcher:
    """Attributes each sample to its workload, and drops the samples that the previous poll returned."""

    def __init__(self) -> None:
        # By namespace and workload, then by pod: the time of its latest sample.
        self._previous_poll: dict[tuple[str, str], dict[str, float]] = {}
        self._current_poll: dict[tuple[str, str], dict[str, float]] = {}

    def commit_poll(self) -> None:
        self._previous_poll, self._current_poll = self._current_poll, {}

    def discard_poll(self) -> None:
        """Forget the samples of an interrupted poll, which may not have been published."""
        self._current_poll = {}

    def iter_batches(self, items: Iterable[Raw], view: ClusterView, now_s: float) -> Iterator[UsageBatch]:
        open_batches: dict[str, UsageBatch] = {}
        workloads: dict[object, str] = {}
        for item in items:
            with suppress(ValueError):  # Skip only the malformed item.
                metrics = _decode_pod_metrics(item)
                namespace = metrics.metadata.namespace
                pod = view.get_namespace(namespace).pods.get(metrics.metadata.name)
                if pod is None or pod.is_terminal:
                    continue
                owner_key = (namespace, pod.owner) if pod.owner and pod.owner.kind != "Node" else (namespace, pod.name)
                if (workload := workloads.get(owner_key)) is None:
                    if now_s - pod.created_s < _OWNER_TIMEOUT_S and is_owner_missing(view, pod):
                        continue
                    workload = workloads[owner_key] = "/".join(view.get_workload_id(pod)[1:])
                if self._register_if_new(pod, workload, time_s := _convert_timestamp_s(metrics.timestamp)):
                    batch = open_batches.get(namespace) or open_batches.setdefault(
                        namespace, UsageBatch(namespace, *_build_empty_columns())
                    )
                    _append_samples(batch, workload, pod, time_s, metrics.containers)
                    if len(batch.pods) >= MAX_BATCH_SAMPLES:
                        yield open_batches.pop(namespace)
        yield from (batch for batch in open_batches.values() if batch.pods)

    def _register_if_new(self, pod: Pod, workload: str, time_s: float) -> bool:
        previous_time_s = self._previous_poll.get(key := (pod.namespace, workload), {}).get(pod.name)
        # Metrics name a pod without its UID, so a sample from before its creation is of an earlier pod.
        if previous_time_s is None and 0 < pod.created_s - time_s < _MAX_STALE_SAMPLE_AGE_S:
            return False
        self._current_poll.setdefault(key, {})[pod.name] = time_s
        return time_s != previous_time_s


def _build_empty_columns() -> tuple[list[str], list[str], list[str], list[float], list[float], list[float]]:
    return [], [], [], [], [], []


def _append_samples(
    batch: UsageBatch, workload: str, pod: Pod, time_s: float, containers: Iterable[_ContainerMetrics]
) -> None:
    # Ephemeral containers and init containers other than sidecars say nothing about steady-state usage.
    # The values let a batch share the pod's own name strings.
    long_running_names = {
        container.name: container.name for container in pod.spec.containers if container.role != "init"
    }
    for container in containers:
        if name := long_running_names.get(container.name):
            cpu_millicores = parse_measurement(container.usage.cpu, 1000)
            memory_bytes = parse_measurement(container.usage.memory)
            if cpu_millicores >= 0 and memory_bytes >= 0:
                batch.workloads.append(workload)
                batch.pods.append(pod.name)
                batch.containers.append(name)
                batch.times_s.append(time_s)
                batch.cpu_millicores.append(cpu_millicores)
                batch.memory_bytes.append(memory_bytes)


class UsagePoller:
    def __init__(self, kube: KubeClient, interval_s: float | None) -> None:
        self.first_poll_event = asyncio.Event()
        self.is_api_unavailable = False
        self.failure: UsageFailure | None = None  # Not set for an API that is not installed.
        self._kube = kube
        self._interval_s = interval_s
        self._batcher = SampleBatcher()

    async def run(self, publisher: RecordPublisher) -> None:
        self._batcher.discard_poll()
        while True:
            started_s = time.monotonic()
            pod_count = sum(len(namespace.pods) for namespace in publisher.view.namespaces.values())
            interval_s = self._interval_s or compute_poll_interval_s(pod_count)
            try:
                await self._poll_usage(publisher)
                if self.is_api_unavailable:
                    log.info("metrics API available")
                self.is_api_unavailable, self.failure = False, None
            except UnavailableError as error:
                is_not_installed = isinstance(error, ApiStatusError) and error.status == 404
                if not self.is_api_unavailable:
                    cause = (
                        "the cluster has no metrics API (install metrics-server)" if is_not_installed else str(error)
                    )
                    log.warning("metrics API unavailable; no usage is collected", cause=cause)
                self.is_api_unavailable = True
                since_s = self.failure.since_s if self.failure else time.time()
                self.failure = None if is_not_installed else UsageFailure(since_s, str(error)[:_MAX_ERROR_LENGTH])
                if isinstance(error, ApiStatusError) and error.status != 429:
                    interval_s = min(interval_s, ABSENT_RETRY_S)
            self.first_poll_event.set()
            await asyncio.sleep(max(interval_s - (time.monotonic() - started_s), interval_s / 10))

    async def _poll_usage(self, publisher: RecordPublisher) -> None:
        async with (
            self._kube.open_stream(POD_METRICS.build_path(), {}, LIST_TIMEOUT_S, "read pod metrics") as chunks,
            aclosing(iter_item_pages(chunks)) as pages,
        ):
            async for items in pages:
                await publisher.publish_bodies(list(self._batcher.iter_batches(items, publisher.view, time.time())))
                await wait_for_time_slice()
        self._batcher.commit_poll()
