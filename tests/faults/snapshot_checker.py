"""Checks the recommender's snapshots against a reference recommender that gets the same samples without faults."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import orjson

from tests.faults.churn import STEADY_WORKLOADS
from trimtab.api import codec
from trimtab.api.topics import Partitioner
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab_recommender.service import Recommender

_STEADY_KEYS = [(f"{namespace}/Deployment/{name}", "app") for name, namespace in STEADY_WORKLOADS.items()]


class StoredSnapshot(NamedTuple):
    path: str
    offset: int
    state: bytes


def _parse_snapshot(path, content):
    _, position, state = content.split(b"\n", 2)
    return StoredSnapshot(path, orjson.loads(position)["offset"], state)


def _build_recommender():
    return Recommender(ProcessorContext(ClusterView(Partitioner("default")), Settings()))


def restore_model(snapshot):
    recommender = _build_recommender()
    recommender.restore_snapshot(snapshot.state)
    return recommender.model


def build_reference_model(messages):
    recommender = _build_recommender()
    for message in messages:
        recommender.on_record(codec.decode_record(message.value))
    recommender.update_model()
    return recommender.model


def _get_steady_indexes(model):
    return {key: model.series.index_by_key[key] for key in _STEADY_KEYS if key in model.series.index_by_key}


def find_differences(model, expected_model):
    """Return the columns in which the models differ for a steady workload. They hold sums and counts of all samples."""
    actual_indexes, expected_indexes = _get_steady_indexes(model), _get_steady_indexes(expected_model)
    if actual_indexes.keys() != expected_indexes.keys():
        return ["the set of workloads"]
    tables = [
        (
            name,
            table.save(len(expected_model.series.keys)),
            model.get_series_tables()[name].save(len(model.series.keys)),
        )
        for name, table in expected_model.get_series_tables().items()
    ]
    return [
        f"{key[0]} {name}/{column}"
        for key in expected_indexes
        for name, expected_columns, actual_columns in tables
        for column in expected_columns
        if not np.array_equal(
            expected_columns[column][expected_indexes[key]], actual_columns[column][actual_indexes[key]], equal_nan=True
        )
    ]


def compute_targets(model, now_s):
    """Return the CPU and memory targets by the name of each steady workload."""
    indexes = _get_steady_indexes(model)
    targets = model.compute_estimates(np.array(list(indexes.values())), now_s).target.tolist()
    return {key[0].rpartition("/")[2]: target for key, target in zip(indexes, targets, strict=True)}


def get_sample_time_range_s(snapshot):
    """Return the times of the first and last samples in `snapshot`."""
    model = restore_model(snapshot)
    indexes = list(_get_steady_indexes(model).values())
    return float(model.series_metadata["first_s"][indexes].min()), float(model.series_metadata["last_s"][indexes].max())


class SnapshotChecker:
    """`store` is an obstore client that bypasses the proxy."""

    def __init__(self, store, partition_count):
        self._store, self._partition_count = store, partition_count
        self._latest_by_prefix = {}
        self._resettable_prefixes = set()
        self._corrupted_paths = defaultdict(set)
        self.violations = []

    def list_snapshots(self, partition):
        """Return the uncorrupted snapshots of `partition`, oldest first."""
        key_prefix = f"default/recommender/{partition}-of-{self._partition_count}"
        while True:
            with contextlib.suppress(FileNotFoundError):  # A snapshot was pruned after the listing.
                paths = sorted(entry["path"] for entry in self._store.list_with_delimiter(key_prefix)["objects"])
                intact_paths = [path for path in paths if path not in self._corrupted_paths[key_prefix]]
                return [_parse_snapshot(path, bytes(self._store.get(path).bytes())) for path in intact_paths]

    def corrupt_latest_snapshot(self, partition, rng):
        """Corrupt the latest snapshot unless it is the only one. The owner of `partition` must be stopped."""
        *older_snapshots, latest_snapshot = self.list_snapshots(partition) or [None]
        if older_snapshots:
            content = bytes(self._store.get(latest_snapshot.path).bytes())
            cut_offset = rng.randrange(len(content))
            self._store.put(
                latest_snapshot.path, content[:cut_offset] + rng.choice([b"", bytes(8) + content[cut_offset:]])
            )
            key_prefix = latest_snapshot.path.rpartition("/")[0]
            self._corrupted_paths[key_prefix].add(latest_snapshot.path)
            self._latest_by_prefix.pop(key_prefix, None)

    def record_data_loss(self):
        """Allow each partition's snapshot offset to decrease once, since Kafka's offsets restart at 0."""
        self._resettable_prefixes = set(self._latest_by_prefix)

    def on_write(self, url_path, content):
        """Check that the latest snapshot's offset never decreases: retention may have deleted the samples between."""
        snapshot = _parse_snapshot(url_path.split("/", 2)[2], content)
        key_prefix = snapshot.path.rpartition("/")[0]
        latest_snapshot = self._latest_by_prefix.get(key_prefix, snapshot)
        if snapshot.path >= latest_snapshot.path:
            self._latest_by_prefix[key_prefix] = snapshot
            if snapshot.offset < latest_snapshot.offset and key_prefix in self._resettable_prefixes:
                self._resettable_prefixes.remove(key_prefix)
            elif snapshot.offset < latest_snapshot.offset:
                self.violations.append(
                    f"fence: {snapshot.path} regressed from offset {latest_snapshot.offset} to {snapshot.offset}"
                )
