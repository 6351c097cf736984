"""The proposals of each workload, and when the gate should evaluate that workload next."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import replace

from trimtab.api.objects import WorkloadId
from trimtab.api.proposals import PROPOSAL_LIFETIME_S
from trimtab.api.records import Action, Proposal
from trimtab.api.refusals import Refusal, RefusalCode, RequeueTrigger, list_codes_by_trigger
from trimtab.disruption.gate import GateDecision
from trimtab.units import HOUR_S
from trimtab.workqueue import WorkQueue

_MIN_RETRY_DELAY_S = 5.0
_MAX_RETRY_DELAY_S = 120.0
_REFUSAL_LOG_INTERVAL_S = HOUR_S
_MAX_FAILURE_COUNT = 10  # Bounds the exponent of the retry delay.
_IDLE_FAILURE_COUNT = 5  # After this many consecutive failed attempts, `run --once` stops waiting for a workload.


@dataclass
class _WorkloadState:
    proposals: dict[tuple[str, str], Proposal] = field(default_factory=dict)  # By pod UID and purpose.
    due_s: float = 0.0
    not_before_s: float = 0.0  # The retry time after a failed attempt. No event advances it.
    failure_count: int = 0
    may_be_urgent: bool = False  # The last decision or a newer proposal includes an OOM fix.
    refused_since_s: dict[RefusalCode, float] = field(default_factory=dict)  # The codes of the last decision.
    last_logged_s: dict[RefusalCode, float] = field(default_factory=dict)

    def should_log_refusal(self, code: RefusalCode, now_s: float) -> bool:
        if code.is_expected_at_startup and now_s < self.refused_since_s[code] + _MIN_RETRY_DELAY_S:
            return False
        return code not in self.last_logged_s or now_s >= self.last_logged_s[code] + _REFUSAL_LOG_INTERVAL_S

    def compute_retry_s(self, refusal: Refusal, now_s: float) -> float:
        """Return when to evaluate again. The delay grows with the age of `refusal`, unless its end is known."""
        if refusal.until_s is not None:
            return min(refusal.until_s, now_s + _MAX_RETRY_DELAY_S)
        if refusal.code.requeue_trigger is RequeueTrigger.SHARED_LIMIT:
            return now_s + _MAX_RETRY_DELAY_S
        age_s = now_s - self.refused_since_s[refusal.code]
        return now_s + min(max(age_s, _MIN_RETRY_DELAY_S), _MAX_RETRY_DELAY_S)


def _iter_sorted_workloads(workloads: Iterable[WorkloadId]) -> Iterator[WorkloadId]:
    """Sort lazily, since a round evaluates only the first few of possibly thousands of `workloads`."""
    heap = list(workloads)
    heapq.heapify(heap)
    while heap:
        yield heapq.heappop(heap)


class ProposalQueue:
    """A work queue of the workloads that have proposals. Methods ignore a workload that has none."""

    def __init__(self) -> None:
        self._states: dict[WorkloadId, _WorkloadState] = {}
        self._queue = WorkQueue[WorkloadId]()
        self._refused_workloads: dict[RefusalCode, set[WorkloadId]] = {}

    def __len__(self) -> int:
        return len(self._states)

    def __contains__(self, workload: object) -> bool:
        return workload in self._states

    def add_proposal(self, proposal: Proposal, time_s: float) -> None:
        """Store `proposal`, and requeue its workload unless it only renews a stored one."""
        if (state := self._states.get(proposal.workload)) is None:
            state = self._states[proposal.workload] = _WorkloadState()
            self._reset_timer(proposal.workload)
        key = (proposal.pod_uid, proposal.purpose)
        expires_s = min(proposal.expires_s, time_s + PROPOSAL_LIFETIME_S)
        previous = state.proposals.get(key)
        if previous is not None and expires_s < previous.expires_s:
            return
        state.proposals[key] = replace(proposal, expires_s=expires_s)
        is_renewal = (
            previous is not None
            and previous.expires_s > time_s
            and replace(previous, expires_s=proposal.expires_s) == proposal
        )
        if not is_renewal:
            state.may_be_urgent |= proposal.is_urgent
            self.requeue_workload(proposal.workload)

    def list_proposals(self, workload: WorkloadId) -> list[Proposal]:
        return list(self._states[workload].proposals.values()) if workload in self._states else []

    def may_be_urgent(self, workload: WorkloadId) -> bool:
        return workload in self._states and self._states[workload].may_be_urgent

    def prune_expired(self, now_s: float) -> None:
        """Delete expired proposals, which a standby replica would otherwise accumulate."""
        for workload, state in list(self._states.items()):
            state.proposals = {key: proposal for key, proposal in state.proposals.items() if proposal.expires_s > now_s}
            if not state.proposals:
                self._update_refusal_index(workload, ())
                self._queue.discard_key(workload)
                self._queue.set_timer(workload, None)
                del self._states[workload]

    def requeue_workload(self, workload: WorkloadId) -> None:
        """Make `workload` due now, or at its retry time after a failed attempt."""
        if (state := self._states.get(workload)) and state.due_s:
            state.due_s = 0.0
            self._reset_timer(workload)

    def requeue_changed_workload(self, workload: WorkloadId) -> None:
        """Requeue `workload` after a change to it, unless no such change can end any of its refusals.

        An urgent proposal always requeues it, since the proposal may have arrived before the change that justifies it.
        """
        state = self._states.get(workload)
        if state and (
            not state.refused_since_s
            or not all(code.ignores_workload_changes for code in state.refused_since_s)
            or any(proposal.is_urgent for proposal in state.proposals.values())
        ):
            self.requeue_workload(workload)

    def requeue_refused_workloads(self, trigger: RequeueTrigger, namespace: str | None = None) -> None:
        """Requeue the workloads, in `namespace` if it is given, that have a refusal which `trigger` can end."""
        for workload in self._iter_refused_workloads(trigger):
            if namespace in (None, workload.namespace):
                self.requeue_workload(workload)

    def requeue_namespace(self, namespace: str) -> None:
        for workload in self._states:
            if workload.namespace == namespace:
                self.requeue_changed_workload(workload)

    def requeue_waiting_moves(self) -> None:
        """Requeue the moves that waited for a replacement to be scheduled.

        The topology service does not see capacity reservations, so it sends no new proposal when one is released.
        """
        for workload in set(self._iter_refused_workloads(RequeueTrigger.REPLACEMENT_SCHEDULED)):
            if any(purpose == "move" for _, purpose in self._states[workload].proposals):
                self.requeue_workload(workload)

    def iter_due_workloads(self, now_s: float, is_blocked: Callable[[RefusalCode], bool]) -> Iterator[WorkloadId]:
        """Yield the workloads to evaluate: urgent ones first, then due ones, then those waiting for a shared limit.

        `is_blocked` returns whether the cluster-wide cause of a code still applies. Thousands of workloads may wait
        for such a cause, and they are not evaluated while it does.
        """

        def list_unblocked_codes(trigger: RequeueTrigger) -> list[RefusalCode]:
            codes = list_codes_by_trigger(trigger)
            return [code for code in codes if self._refused_workloads.get(code) and not is_blocked(code)]

        for code in list_unblocked_codes(RequeueTrigger.CLUSTER_RECOVERY):
            for workload in self._refused_workloads[code]:
                self.requeue_workload(workload)
        self._queue.fire_timers(now_s)
        due_workloads = set(self._queue)
        unblocked_codes = list_unblocked_codes(RequeueTrigger.SHARED_LIMIT)
        code_by_workload = {workload: code for code in unblocked_codes for workload in self._refused_workloads[code]}
        waiting_workloads = code_by_workload.keys() - due_workloads
        urgent_workloads = {
            workload for workload in (*due_workloads, *waiting_workloads) if self._states[workload].may_be_urgent
        }
        groups = (
            urgent_workloads & due_workloads,
            urgent_workloads & waiting_workloads,
            due_workloads - urgent_workloads,
            waiting_workloads - urgent_workloads,
        )
        for workload in chain.from_iterable(map(_iter_sorted_workloads, groups)):
            if workload in due_workloads:
                yield workload
            elif code_by_workload[workload] in unblocked_codes and self._states[workload].not_before_s <= now_s:
                # The workloads yielded so far may have exhausted the limit again.
                if is_blocked(code_by_workload[workload]):
                    unblocked_codes.remove(code_by_workload[workload])
                else:
                    yield workload

    def record_decision(self, workload: WorkloadId, decision: GateDecision, now_s: float) -> list[Action]:
        """Schedule the next evaluation of `workload`, and return the refused actions that are due to be logged."""
        state = self._states[workload]
        refusals = [refusal for _, refusal in decision.refused_actions]
        codes = [refusal.code for refusal in refusals]
        self._update_refusal_index(workload, codes)
        state.may_be_urgent = decision.is_urgent
        state.refused_since_s = {code: state.refused_since_s.get(code, now_s) for code in codes}
        retry_times_s = (state.compute_retry_s(refusal, now_s) for refusal in refusals)
        state.due_s = now_s if decision.approved_action else min(retry_times_s, default=now_s + _MAX_RETRY_DELAY_S)
        self._reset_timer(workload)

        actions_to_log = []
        for action, refusal in decision.refused_actions:
            if state.should_log_refusal(refusal.code, now_s):
                state.last_logged_s[refusal.code] = now_s
                actions_to_log.append(action)
        return actions_to_log

    def record_failure(self, workload: WorkloadId, now_s: float, min_delay_s: float = 0.0) -> None:
        """Delay the next evaluation of `workload` exponentially, and by at least `min_delay_s`."""
        if state := self._states.get(workload):
            state.not_before_s = now_s + max(min_delay_s, min(2.0**state.failure_count, _MAX_RETRY_DELAY_S))
            state.failure_count, state.due_s = min(state.failure_count + 1, _MAX_FAILURE_COUNT), 0.0
            self._reset_timer(workload)

    def record_success(self, workload: WorkloadId) -> None:
        """Reset the retry delay of `workload`, and let its transient refusals be logged again."""
        if state := self._states.get(workload):
            state.failure_count = 0
            state.last_logged_s = {
                code: time_s for code, time_s in state.last_logged_s.items() if not code.transient_timeout_s
            }

    def is_idle(self, now_s: float) -> bool:
        """Return whether no workload is due or has a refusal that is younger than its `transient_timeout_s`."""
        return not any(
            (state.due_s <= now_s and state.failure_count < _IDLE_FAILURE_COUNT)
            or any(now_s - since_s < code.transient_timeout_s for code, since_s in state.refused_since_s.items())
            for state in self._states.values()
        )

    def _reset_timer(self, workload: WorkloadId) -> None:
        state = self._states[workload]
        self._queue.discard_key(workload)
        self._queue.set_timer(workload, max(state.due_s, state.not_before_s))

    def _iter_refused_workloads(self, trigger: RequeueTrigger) -> Iterator[WorkloadId]:
        for code in list_codes_by_trigger(trigger):
            yield from self._refused_workloads.get(code, ())

    def _update_refusal_index(self, workload: WorkloadId, codes: Iterable[RefusalCode]) -> None:
        for code in self._states[workload].refused_since_s:
            self._refused_workloads[code].discard(workload)
        for code in codes:
            self._refused_workloads.setdefault(code, set()).add(workload)
