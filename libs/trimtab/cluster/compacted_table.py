"""The current content of a compacted topic, from which a processor publishes only what has changed."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from trimtab.api.objects import WorkloadId
from trimtab.api.records import CompactedValue, Recommendation, Record, Tombstone
from trimtab.api.topics import build_tombstone, get_record_address
from trimtab.cluster.interning import intern_recommendation
from trimtab.cluster.namespace_view import update_list_index

ValueT = TypeVar("ValueT", bound=CompactedValue)


class CompactedTable(Generic[ValueT]):
    """The current content of a compacted topic that has one `value_type`, by workload."""

    def __init__(self, value_type: type[ValueT]) -> None:
        self._value_type = value_type
        self._by_key: dict[str, ValueT] = {}
        self.by_workload: dict[WorkloadId, list[ValueT]] = {}

    def on_record(self, record: Record) -> ValueT | None:
        """Apply `record`, and return the value that it added or deleted."""
        body = record.body
        if isinstance(body, self._value_type):
            if isinstance(body, Recommendation):
                intern_recommendation(body)
            self._set_value(get_record_address(body).key, body)
            return body
        if (
            isinstance(body, Tombstone)
            and (previous_value := self._by_key.get(body.key))
            and build_tombstone(previous_value) == body
        ):
            self._set_value(body.key, None)
            return previous_value
        return None

    def copy(self) -> "CompactedTable[ValueT]":
        table = CompactedTable(self._value_type)
        table._by_key = self._by_key.copy()
        table.by_workload = {workload: values.copy() for workload, values in self.by_workload.items()}
        return table

    def list_for_workload(self, workload: WorkloadId) -> list[ValueT]:
        return list(self.by_workload.get(workload, ()))

    def get_by_key(self, key: str) -> ValueT | None:
        return self._by_key.get(key)

    def get_by_vpa(self, namespace: str, name: str) -> ValueT | None:
        return self._by_key.get(f"{namespace}/{name}")

    def replace_for_workload(self, workload: WorkloadId, values: Iterable[ValueT]) -> list[ValueT | Tombstone]:
        """Replace the values of `workload` with `values`, and return the records that publish the difference."""
        desired_by_key = {get_record_address(value).key: value for value in values}
        changed_records: list[ValueT | Tombstone] = []
        for previous_value in self.list_for_workload(workload):
            if (key := get_record_address(previous_value).key) not in desired_by_key:
                changed_records.append(build_tombstone(previous_value))
                self._set_value(key, None)
        for key, value in desired_by_key.items():
            if self._by_key.get(key) != value:
                changed_records.append(value)
                self._set_value(key, value)
        return changed_records

    def _set_value(self, key: str, value: ValueT | None) -> None:
        if (previous_value := self._by_key.pop(key, None)) is not None:
            update_list_index(self.by_workload, previous_value.workload, previous_value, is_present=False)
        if value is not None:
            self._by_key[key] = value
            update_list_index(self.by_workload, value.workload, value, is_present=True)


class OverwriteReconciler(Generic[ValueT]):
    """Republishes a value that a late duplicate or a former owner has overwritten, as compaction keeps the last."""

    def __init__(self, published_table: CompactedTable[ValueT]) -> None:
        self._published_table = published_table
        self._unconfirmed_records: dict[str, ValueT | Tombstone] = {}
        self._overwriting_records: dict[str, ValueT | Tombstone] = {}

    def observe_record(self, body: ValueT | Tombstone) -> None:
        """Process `body`, which was consumed from the topic."""
        key = get_record_address(body).key
        # A record that precedes this process's latest record for `key` is overwritten by it, and needs no correction.
        if key not in self._unconfirmed_records:
            self._overwriting_records[key] = body
        elif self._unconfirmed_records[key] == body:
            del self._unconfirmed_records[key]

    def mark_all_lost(self) -> None:
        """Make the next `add_corrections` republish every value."""
        self._unconfirmed_records.clear()
        for values in self._published_table.by_workload.values():
            self._overwriting_records.update(
                (get_record_address(value).key, build_tombstone(value)) for value in values
            )

    def add_corrections(self, changed_records: Iterable[ValueT | Tombstone]) -> list[ValueT | Tombstone]:
        """Return `changed_records`, which are about to be published, plus a correction for each overwritten key."""
        outgoing_records = list(changed_records)
        self._unconfirmed_records.update((get_record_address(body).key, body) for body in outgoing_records)
        for key, body in self._overwriting_records.items():
            desired_record = self._published_table.get_by_key(key) or (
                body if isinstance(body, Tombstone) else build_tombstone(body)
            )
            if desired_record != body and key not in self._unconfirmed_records:
                self._unconfirmed_records[key] = desired_record
                outgoing_records.append(desired_record)
        self._overwriting_records.clear()
        return outgoing_records
