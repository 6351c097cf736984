"""Publishes the gate's current refusals. The audit log has each at most once an hour, and not when it ends."""

from collections.abc import Container, Mapping

from trimtab.api.objects import WorkloadId
from trimtab.api.records import ActionPurpose, GateRefusal, GateStatus, Record, Tombstone
from trimtab.api.refusals import Refusal
from trimtab.cluster.compacted_table import CompactedTable

# A refused workload is evaluated at least every 120 s, so only the status of a stopped evictor expires.
_STATUS_LIFETIME_S = 600.0
_RENEWAL_MARGIN_S = 300.0


class GateStatusPublisher:
    def __init__(self, *, dry_run: bool) -> None:
        self._dry_run = dry_run
        self._statuses = CompactedTable(GateStatus)
        self._pending_records: dict[WorkloadId, list[GateStatus | Tombstone]] = {}

    def load_record(self, record: Record) -> None:
        """Apply a record of another leader, whose statuses this replica must later replace or withdraw."""
        if not isinstance(record.body, GateStatus) or record.body.dry_run == self._dry_run:
            self._statuses.on_record(record)

    def set_refusals(self, workload: WorkloadId, refusals: Mapping[ActionPurpose, Refusal], now_s: float) -> None:
        """Queue a record if `refusals` differ from the published ones, or those are about to expire."""
        current = {str(purpose): GateRefusal(refusal.code, refusal.reason) for purpose, refusal in refusals.items()}
        for status in self._statuses.list_for_workload(workload):
            if status.refusals == current and status.expires_s - now_s > _RENEWAL_MARGIN_S:
                return
        statuses = [GateStatus(workload, current, now_s + _STATUS_LIFETIME_S, self._dry_run)] if current else []
        if records := self._statuses.replace_for_workload(workload, statuses):
            self._pending_records[workload] = records

    def withdraw_unproposed(self, proposed_workloads: Container[WorkloadId], now_s: float) -> None:
        for workload in [workload for workload in self._statuses.by_workload if workload not in proposed_workloads]:
            self.set_refusals(workload, {}, now_s)

    def pop_records(self) -> list[GateStatus | Tombstone]:
        pending_records, self._pending_records = self._pending_records, {}
        return [record for records in pending_records.values() for record in records]
