"""What the other services have reported: proposals, actions, violations, admission acks and dead letters."""

from typing import NamedTuple

from trimtab.api.objects import WorkloadId
from trimtab.api.records import (
    Action,
    DeadLetter,
    GateRefusal,
    GateStatus,
    Proposal,
    Record,
    Tombstone,
    Violation,
)
from trimtab.api.topics import get_record_address
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab_console.store.event_log import EventLog


class UnansweredProposal(NamedTuple):
    """An uninterrupted sequence of proposals for which the evictor has published no action."""

    first_proposed_s: float
    expires_s: float


class ActivityStore:
    def __init__(self) -> None:
        self.event_log = EventLog()
        self.action_history = ActionHistory()
        self.admission_acks = AdmissionAcks()
        self._gate_statuses = CompactedTable(GateStatus)
        self.violations = CompactedTable(Violation)
        self.unanswered_proposals: dict[tuple[WorkloadId, str], UnansweredProposal] = {}  # by workload and purpose
        self.dead_letter_count = 0
        self.last_dead_letter: DeadLetter | None = None

    def record_proposal(self, proposal: Proposal, time_s: float) -> None:
        key = (proposal.workload, proposal.purpose)
        previous = self.unanswered_proposals.get(key)
        first_proposed_s = previous.first_proposed_s if previous and previous.expires_s > time_s else time_s
        self.unanswered_proposals[key] = UnansweredProposal(first_proposed_s, proposal.expires_s)

    def record_action(self, action: Action, time_s: float) -> None:
        for purpose in action.purposes:
            self.unanswered_proposals.pop((action.workload, purpose), None)
        self.action_history.record_action(action, time_s)
        self.event_log.record_action(action, time_s)

    def apply_ack_record(self, record: Record) -> None:
        """Apply a record of the `acks` topic, and ignore any other."""
        self.admission_acks.on_record(record)
        if status := self._gate_statuses.on_record(record):
            for purpose in status.refusals:
                self.unanswered_proposals.pop((status.workload, purpose), None)

    def get_gate_refusal(self, workload: WorkloadId, purpose: str, now_s: float) -> GateRefusal | None:
        """Return why the gate refuses `purpose` now, as the evictor has published it."""
        statuses = self._gate_statuses.list_for_workload(workload)
        return statuses[-1].refusals.get(purpose) if statuses and statuses[-1].expires_s > now_s else None

    def record_dead_letter(self, dead_letter: DeadLetter) -> None:
        self.dead_letter_count += 1
        self.last_dead_letter = dead_letter

    def update_violations(self, record: Record) -> Violation | None:
        """Return the violation that `record` adds, updates or deletes, or `None` if it is unrelated."""
        body = record.body
        if isinstance(body, Violation):
            previous = self.violations.get_by_key(get_record_address(body).key)
            self.event_log.record_violation(body, record.time_s, previous)
        violation = self.violations.on_record(record)
        if violation and isinstance(body, Tombstone):
            self.event_log.record_resolved_violation(violation, record.time_s)
        return violation

    def prune_expired(self, now_s: float) -> None:
        self.action_history.prune_expired(now_s)
        self.unanswered_proposals = {
            key: proposal for key, proposal in self.unanswered_proposals.items() if proposal.expires_s > now_s
        }
