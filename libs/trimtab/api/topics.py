"""The topic, partition and key of each record."""

import zlib
from enum import StrEnum
from typing import NamedTuple

from trimtab.api.objects import KubeObject
from trimtab.api.records import (
    CLUSTER_SCOPE,
    Action,
    AdmissionAck,
    CompactedValue,
    DailyTotals,
    DeadLetter,
    EffectiveSettings,
    GateStatus,
    Heartbeat,
    ListCompleted,
    ObjectDeleted,
    OomKill,
    Proposal,
    Recommendation,
    RecordBody,
    Tombstone,
    UsageBatch,
    Violation,
    WorkloadBaseline,
)
from trimtab.api.totals import RETENTION_DAYS


class Topic(StrEnum):
    OBJECTS = "objects"
    NODES = "nodes"
    METRICS = "metrics"
    RECOMMENDATIONS = "recommendations"
    VIOLATIONS = "violations"
    PROPOSALS = "proposals"
    ACTIONS = "actions"
    ACKS = "acks"
    DEAD_LETTERS = "dead-letters"


# Every consumer of these topics reads all of their records.
SINGLE_PARTITION_TOPICS = frozenset({Topic.NODES, Topic.ACKS, Topic.DEAD_LETTERS})


class RecordAddress(NamedTuple):
    topic: Topic
    namespace: str
    key: str  # unique within a cluster


def get_record_address(body: RecordBody) -> RecordAddress:
    match body:
        case KubeObject() | ObjectDeleted():
            topic = Topic.OBJECTS if body.namespace else Topic.NODES
            return RecordAddress(topic, body.namespace, f"{body.kind}/{body.namespace}/{body.name}")
        case ListCompleted() | Heartbeat():
            # Separate keys keep these records from being removed by compaction.
            key = f"listed/{body.kind}" if isinstance(body, ListCompleted) else "heartbeat"
            return RecordAddress(Topic.NODES if body.partition == CLUSTER_SCOPE else Topic.OBJECTS, "", key)
        case UsageBatch():
            return RecordAddress(Topic.METRICS, body.namespace, body.namespace)
        case OomKill():
            return _build_workload_address(Topic.METRICS, body)
        case Recommendation(vpa_name=name) if name:
            return RecordAddress(Topic.RECOMMENDATIONS, body.workload.namespace, f"{body.workload.namespace}/{name}")
        case Recommendation():
            return _build_workload_address(Topic.RECOMMENDATIONS, body)
        case WorkloadBaseline():
            return _build_workload_address(Topic.RECOMMENDATIONS, body, "baseline")
        case Violation(is_spread=False):
            return _build_workload_address(Topic.VIOLATIONS, body, body.strategy)
        case Violation():
            return _build_workload_address(
                Topic.VIOLATIONS, body, body.topology_key, "hard" if body.is_hard else "soft"
            )
        case Proposal():
            return _build_workload_address(Topic.PROPOSALS, body)
        case Action():
            return _build_workload_address(Topic.ACTIONS, body)
        case Tombstone():
            return RecordAddress(Topic(body.topic), body.namespace, body.key)
        case GateStatus():
            return _build_workload_address(Topic.ACKS, body, "dry-run-gate" if body.dry_run else "gate")
        case AdmissionAck():
            return RecordAddress(Topic.ACKS, "", body.replica)
        case EffectiveSettings():
            return RecordAddress(Topic.ACKS, "", "/settings")
        case DailyTotals():
            # A day reuses the key of one that has expired, so compaction needs no tombstone.
            return RecordAddress(Topic.ACKS, "", f"/totals/{body.day % (RETENTION_DAYS + 1)}")
        case DeadLetter():
            return RecordAddress(Topic.DEAD_LETTERS, "", body.topic)


def _build_workload_address(
    topic: Topic, body: OomKill | CompactedValue | Proposal | Action, *key_suffixes: str
) -> RecordAddress:
    return RecordAddress(topic, body.workload.namespace, "/".join((*body.workload, *key_suffixes)))


def build_tombstone(body: RecordBody) -> Tombstone:
    topic, namespace, key = get_record_address(body)
    return Tombstone(topic.value, namespace, key)


class Partitioner(NamedTuple):
    """Partitions by cluster and namespace, since PDBs, spread selectors and VPAs never span namespaces."""

    cluster: str
    partition_count: int = 1

    def get_namespace_partition(self, namespace: str) -> int:
        return zlib.crc32(f"{self.cluster}/{namespace}".encode()) % self.partition_count

    def get_record_partition(self, body: RecordBody, address: RecordAddress) -> int:
        if address.topic in SINGLE_PARTITION_TOPICS:
            return 0
        return (
            body.partition
            if isinstance(body, ListCompleted | Heartbeat)
            else self.get_namespace_partition(address.namespace)
        )
