"""One day's totals while they are being summed, and their conversion to and from a `DailyTotals` record."""

import bisect
import zlib
from collections import Counter
from collections.abc import Collection
from hashlib import blake2b
from heapq import nlargest
from typing import NamedTuple

import msgspec
import numpy as np

from trimtab.api.records import DailyTotals
from trimtab.api.totals import TotalsColumn, TotalsRows
from trimtab.sizing.table import FloatArray
from trimtab.units import DAY_S, HOUR_S

MAX_ROWS = 1000  # Exceeded only if there are more namespaces than this.
_MAX_BATCH_GROUPS = 2000
_MAX_EVENT_IDS = 5000
_EVENT_ID_RETENTION_S = 2 * HOUR_S


class RowKey(NamedTuple):
    namespace: str
    labels: tuple[tuple[str, str], ...] = ()  # Sorted.


CLUSTER_ROW = RowKey("")


class TotalsEvent(NamedTuple):
    id: str  # From `build_event_id`.
    day: int
    observed_s: float  # The same in each delivery of one record.
    row: RowKey
    column: TotalsColumn
    retracted_id: str = ""  # If set, this event undoes that one.


def build_event_id(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=6).hexdigest()


def is_event_counted(totals: "DailyTotals | DayAccumulator", event: TotalsEvent) -> bool:
    return event.observed_s <= totals.counted_until_s or event.id in totals.event_times_s


def decode_rows(totals: DailyTotals) -> tuple[TotalsRows, FloatArray]:
    """Return the rows of `totals`, and their amounts as a matrix with one column per `TotalsColumn`."""
    rows = msgspec.json.decode(zlib.decompress(totals.rows), type=TotalsRows) if totals.rows else TotalsRows()
    matrix = np.zeros((len(rows.namespaces), len(TotalsColumn)))
    for column in TotalsColumn:
        matrix[:, column] = rows.columns.get(column.name.lower(), 0)
    return rows, matrix


class DayAccumulator:
    def __init__(self, totals: DailyTotals) -> None:
        self._totals = totals
        rows, matrix = decode_rows(totals)
        keys = map(RowKey, rows.namespaces, (tuple(sorted(labels.items())) for labels in rows.labels))
        self._rows: dict[RowKey, FloatArray] = dict(zip(keys, matrix, strict=True))
        self._dropped_labels = set(rows.dropped_labels)
        self.covered_s, self.sampled_until_s = totals.covered_s, totals.sampled_until_s
        self.counted_until_s, self.event_times_s = totals.counted_until_s, dict(totals.event_times_s)
        self.batch_pod_s: dict[str, float] = dict(totals.batch_pod_s)

    def add_amounts(self, key: RowKey, amounts: FloatArray) -> None:
        key = _drop_labels(key, self._dropped_labels)
        self._rows[key] = self._rows[key] + amounts if key in self._rows else amounts

    def add_event(self, event: TotalsEvent) -> None:
        """Count `event`, unless it has been counted before."""
        if is_event_counted(self, event) or (event.retracted_id and event.retracted_id not in self.event_times_s):
            return
        self.event_times_s[event.id] = event.observed_s
        amounts = np.zeros(len(TotalsColumn))
        amounts[event.column] = -1 if event.retracted_id else 1
        self.add_amounts(event.row, amounts)

    def build_totals(self, now_s: float) -> DailyTotals:
        """Return the next revision of the day's record."""
        self._limit_rows()
        self._prune_event_ids(now_s)
        keys = sorted(self._rows)
        matrix = np.array([self._rows[key] for key in keys]).reshape(-1, len(TotalsColumn)).round().astype(np.int64)
        rows = TotalsRows(
            [key.namespace for key in keys],
            [dict(key.labels) for key in keys],
            {column.name.lower(): matrix[:, column].tolist() for column in TotalsColumn if matrix[:, column].any()},
            sorted(self._dropped_labels),
        )
        self.batch_pod_s = dict(nlargest(_MAX_BATCH_GROUPS, self.batch_pod_s.items(), key=lambda entry: entry[1]))
        self._totals = msgspec.structs.replace(
            self._totals,
            revision=self._totals.revision + 1,
            rows=zlib.compress(msgspec.json.encode(rows)),
            covered_s=round(self.covered_s, 3),
            sampled_until_s=self.sampled_until_s,
            counted_until_s=self.counted_until_s,
            event_times_s=dict(self.event_times_s),
            batch_pod_s={group: round(run_time_s) for group, run_time_s in self.batch_pod_s.items()},
        )
        return self._totals

    def _prune_event_ids(self, now_s: float) -> None:
        """Replace the IDs of old events with the time of the latest of them. Those of a finished day are all old."""
        is_finished = now_s >= (self._totals.day + 1) * DAY_S
        times_s = sorted(self.event_times_s.values())
        expired_count = bisect.bisect(times_s, now_s - (0 if is_finished else _EVENT_ID_RETENTION_S))
        if pruned_count := max(expired_count, len(times_s) - _MAX_EVENT_IDS):
            self.counted_until_s = times_s[pruned_count - 1]
            self.event_times_s = {
                event_id: time_s for event_id, time_s in self.event_times_s.items() if time_s > self.counted_until_s
            }

    def _limit_rows(self) -> None:
        """Drop the labels that split namespaces into the most rows, until at most `MAX_ROWS` rows remain."""
        if len(self._rows) <= MAX_ROWS:
            return
        names = _rank_splitting_labels(self._rows)

        def is_sufficient(count: int) -> bool:
            dropped_labels = set(names[:count])
            return len({_drop_labels(key, dropped_labels) for key in self._rows}) <= MAX_ROWS

        self._dropped_labels.update(names[: bisect.bisect_left(range(len(names)), True, key=is_sufficient)])
        rows, self._rows = self._rows, {}
        for key, amounts in rows.items():
            self.add_amounts(key, amounts)


def _drop_labels(key: RowKey, names: Collection[str]) -> RowKey:
    return RowKey(key.namespace, tuple(label for label in key.labels if label[0] not in names)) if names else key


def _rank_splitting_labels(keys: Collection[RowKey]) -> list[str]:
    """Return the labels that differ within a namespace, ordered by how many rows each adds."""
    row_counts = Counter(key.namespace for key in keys)
    value_counts = Counter((key.namespace, *label) for key in keys for label in key.labels)
    added_counts: Counter[str] = Counter()
    for (namespace, name, _), count in value_counts.items():
        if count < row_counts[namespace]:
            added_counts[name] += 1
    return sorted(added_counts, key=lambda name: (-added_counts[name], name))
