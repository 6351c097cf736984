"""The partitioned services on Kafka: the cost of usage samples in the recommender, and horizontal scaling."""

import asyncio
import re
import time

from aiokafka.admin import AIOKafkaAdminClient

from benchmarks.cluster_server import GeneratedClusterServer
from benchmarks.clusters import CONTAINERS, ClusterShape, GeneratedCluster
from benchmarks.measurement import Measurement
from benchmarks.resource_usage import read_cpu_s, read_resident_mib, wait_until_idle
from tests.harness.kafka import KafkaBroker
from tests.harness.product import TrimtabInstance
from tests.harness.waiting import wait_until
from trimtab.api.records import Recommendation, UsageBatch, Violation
from trimtab.api.topics import Partitioner, Topic, get_record_address
from trimtab.settings import Settings
from trimtab.stream.kafka.driver import KafkaDriver, read_to_end
from trimtab.stream.kafka.options import DEFAULT_PARTITION_COUNT, KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics
from trimtab.stream.kafka.writer import KafkaWriter
from trimtab.stream.processor import Processor
from trimtab.stream.runner import ServiceDefinition

_SHAPE = ClusterShape(node_count=1700, workload_count=10_000, replica_count=5, namespace_count=300)
# Kafka's default. Without the delay, the first process to start would load every partition.
_BROKER_SETTINGS = {"group.initial.rebalance.delay.ms": 3000}
_USAGE_MINUTES = 60
_OUTPUT_TOPICS = {"recommender": Topic.RECOMMENDATIONS, "topology": Topic.VIOLATIONS}


def measure_partitions(options):
    """100,000 containers in 10,000 workloads on a fake API server, in six partitions, with an hour of usage."""
    cluster = GeneratedCluster(_SHAPE.scale_by(options.scale))
    with (
        GeneratedClusterServer(cluster, polls_on_demand=True) as api,
        KafkaBroker(_BROKER_SETTINGS) as kafka,
        TrimtabInstance(api, "--rebalance", "--settle=0s", kafka=kafka, services=("watcher",)) as trimtab,
    ):
        kafka_options = KafkaOptions(kafka.address, trimtab.topic_prefix, DEFAULT_PARTITION_COUNT)
        yield from _measure_usage_model(trimtab, kafka_options, cluster)
        for service in _OUTPUT_TOPICS:
            yield from _measure_scale_out(trimtab, kafka_options, service)


def _measure_usage_model(trimtab, kafka_options, cluster):
    """Yield each measurement relative to a recommender with the same view and no usage samples."""
    recommender = trimtab.add_service("recommender")
    idle_s, idle_mib = _measure_start_cost(recommender)
    sample_count = asyncio.run(_publish_usage(kafka_options, cluster))
    busy_s, busy_mib = _measure_start_cost(recommender)
    note = f"{sample_count:,} samples and one round of recommendations; VPA, in memory: 250,000"
    yield Measurement(
        "Samples from Kafka into the model", sample_count / (busy_s - idle_s), "per CPU s", None, 500_000, note
    )
    # Loading a snapshot writes to every page of the model, as weeks of usage would.
    _, restored_mib = _measure_start_cost(recommender)
    note = f"loaded from a snapshot; {busy_mib - idle_mib:.0f} after the first hour; VPA: 361"
    yield Measurement(
        "Memory of the model and its recommendations", max(busy_mib, restored_mib) - idle_mib, "MiB", 180, None, note
    )


def _measure_start_cost(process):
    process.start()
    wait_until_idle(process)
    cost = read_cpu_s(process), read_resident_mib(process)
    process.stop()
    return cost


async def _publish_usage(kafka_options, cluster):
    """Publish one record per namespace and minute, as the watcher does. Return the sample count."""
    pods_by_namespace, sample_count = {}, 0
    for pod in cluster.pods.values():
        pods_by_namespace.setdefault(pod["workload"]["namespace"], []).append(pod)
    driver = KafkaDriver([], Settings(), kafka_options, DEFAULT_PARTITION_COUNT)
    writer = KafkaWriter(kafka_options, Partitioner("default", DEFAULT_PARTITION_COUNT), print)
    await writer.open()
    started_s = int(time.time())
    for minutes_ago in range(_USAGE_MINUTES, 0, -1):
        records = [
            _build_usage_batch(cluster, namespace, pods, started_s - 60 * minutes_ago)
            for namespace, pods in pods_by_namespace.items()
        ]
        sample_count += sum(len(batch.pods) for batch in records)
        await writer.send_records(driver.build_records(records))
    await writer.close()
    await driver.close()
    return sample_count


def _build_usage_batch(cluster, namespace, pods, time_s):
    usages = [cluster.sample_usage(pod) for pod in pods]
    return UsageBatch(
        namespace,
        [f"Deployment/{pod['workload']['app']}" for pod in pods for _ in range(2)],
        [pod["name"] for pod in pods for _ in range(2)],
        list(CONTAINERS) * len(pods),
        [float(time_s - index // 2 % 15) for index in range(2 * len(pods))],
        [int(millicores * 1e6) / 1e6 for usage in usages for millicores in usage[::2]],
        [int(mib * 1024) * 1024.0 for usage in usages for mib in usage[1::2]],
    )


def _measure_scale_out(trimtab, kafka_options, service):
    expected_outputs = previous_mib = None
    for process_count in (1, 2, 3):
        asyncio.run(_recreate_topic(kafka_options, _OUTPUT_TOPICS[service]))
        names = [f"{service}-{index}-of-{process_count}" for index in range(process_count)]
        processes = [trimtab.add_service(service, name) for name in names]
        for process in processes:
            process.start(wait=False)
        partition_counts = wait_until(
            lambda names=names: _get_balanced_partition_counts(trimtab, names),
            300,
            description="the partitions are evenly assigned",
        )
        wait_until_idle(*processes)
        largest_mib = max(map(read_resident_mib, processes))
        outputs = asyncio.run(_read_outputs(kafka_options, service))
        for process in processes:
            process.stop()
        expected_outputs = expected_outputs or outputs
        assert outputs and outputs == expected_outputs, (
            f"{process_count} {service} processes produced different outputs than a single process"
        )
        note = f"partitions {'/'.join(map(str, partition_counts))}; the same {len(outputs):,} {_OUTPUT_TOPICS[service]}"
        yield Measurement(
            f"{process_count} x {service}, the largest", largest_mib, "MiB", maximum=previous_mib, note=note
        )
        previous_mib = largest_mib


def _get_balanced_partition_counts(trimtab, names):
    pages = [trimtab.fetch_path("/readyz", name) is not None and trimtab.fetch_path("/metrics", name) for name in names]
    matches = [re.search(r"^trimtab_partitions\S* (\d+)", page or "", re.MULTILINE) for page in pages]
    partition_counts = [int(match[1]) if match else 0 for match in matches]
    return partition_counts == [DEFAULT_PARTITION_COUNT // len(names)] * len(names) and partition_counts


async def _recreate_topic(kafka_options, topic):
    """Delete the records of `topic`, so that each run must compute its own outputs."""
    admin = AIOKafkaAdminClient(**kafka_options.build_client_arguments())
    await admin.start()
    await admin.delete_topics([kafka_options.get_topic_name(topic)])
    await admin.close()
    await asyncio.sleep(1)
    await prepare_topics(kafka_options, create=True)


async def _read_outputs(kafka_options, service):
    class Collector(Processor):
        input_topics, needs_view, outputs = frozenset({_OUTPUT_TOPICS[service]}), False, {}

        def on_record(self, record):
            self.outputs[get_record_address(record.body).key] = _get_comparison_key(record.body)

    return (await read_to_end(kafka_options, Settings(), ServiceDefinition("collector", Collector, Collector))).outputs


def _get_comparison_key(body):
    """Omit the bounds and the confidence, which depend on the time of computation."""
    if isinstance(body, Recommendation):
        return [(container.container, container.target, container.peak_usage) for container in body.containers]
    return (body.domain_pod_counts, body.moves) if isinstance(body, Violation) else None
