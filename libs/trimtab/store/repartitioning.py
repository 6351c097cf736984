"""Finds the newest snapshot of each namespace of a partition, whatever partition count it was saved under."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trimtab.api.topics import Partitioner
from trimtab.store.bucket import StorageBucket
from trimtab.store.snapshots import Snapshot, SnapshotStore


@dataclass(frozen=True)
class Partition:
    index: int
    partitioner: Partitioner

    @property
    def name(self) -> str:
        return f"{self.index}-of-{self.partitioner.partition_count}"

    def has_namespace(self, namespace: str) -> bool:
        return self.partitioner.get_namespace_partition(namespace) == self.index

    def list_overlapping_indexes(self, partition_count: int) -> range:
        """Return the partitions, out of `partition_count`, that can share a namespace with this one."""
        step = math.gcd(self.partitioner.partition_count, partition_count)
        return range(self.index % step, partition_count, step)


@dataclass(frozen=True)
class SnapshotSource:
    partition: Partition
    snapshot_store: SnapshotStore
    saved_s: float


SelectedSnapshot = tuple[SnapshotSource, Snapshot, Callable[[str], bool]]


async def list_snapshot_sources(bucket: StorageBucket, key_prefix: str, target: Partition) -> list[SnapshotSource]:
    """Return the partitions under `key_prefix` that have a snapshot and overlap `target`."""
    sources = []
    for name in await bucket.list_directories(key_prefix):
        match = re.fullmatch(r"([0-9]+)-of-([1-9][0-9]*)", name)
        if match and int(match[1]) in target.list_overlapping_indexes(int(match[2])):
            snapshot_store = SnapshotStore(bucket, f"{key_prefix}/{name}")
            if (saved_s := await snapshot_store.read_save_time_s()) is not None:
                partition = Partition(int(match[1]), target.partitioner._replace(partition_count=int(match[2])))
                sources.append(SnapshotSource(partition, snapshot_store, saved_s))
    return sources


async def load_newest_snapshots(sources: Sequence[SnapshotSource], target: Partition) -> list[SelectedSnapshot]:
    """Load snapshots, newest first, each with a predicate for the namespaces of `target` that no newer one covers."""
    selected_snapshots: list[SelectedSnapshot] = []
    loaded_partitions: list[Partition] = []
    for source in sorted(sources, key=lambda source: source.saved_s, reverse=True):
        if source.partition in loaded_partitions or (snapshot := await source.snapshot_store.load_snapshot()) is None:
            continue
        selected_snapshots.append(
            (source, snapshot, partial(_includes_namespace, (target, source.partition), tuple(loaded_partitions)))
        )
        loaded_partitions.append(source.partition)
        loaded_counts = Counter(partition.partitioner.partition_count for partition in loaded_partitions)
        if any(
            loaded_count == len(target.list_overlapping_indexes(partition_count))
            for partition_count, loaded_count in loaded_counts.items()
        ):
            break
    return selected_snapshots


def _includes_namespace(
    required_partitions: Sequence[Partition], excluded_partitions: Sequence[Partition], namespace: str
) -> bool:
    return all(partition.has_namespace(namespace) for partition in required_partitions) and not any(
        partition.has_namespace(namespace) for partition in excluded_partitions
    )
