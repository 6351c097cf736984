"""The interface of a gate check. To add one, subclass `GateCheck` and list an instance in `GATE_CHECKS`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import ClassVar

from trimtab.api.refusals import Refusal
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.gate_context import GateContext


class GateCheck(ABC):
    """One condition that a candidate must meet. A check has no state, and changes none."""

    # If true, the check runs once for each proposal, before any resize or move is planned, and is not cached.
    runs_before_planning: ClassVar[bool] = False

    @abstractmethod
    def applies_to(self, candidate: Candidate) -> bool:
        """Return whether `candidate` must pass this check."""

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        """Return everything about `candidate` that can change the code that `check_candidate` returns.

        Within one `context`, candidates with equal keys share a result, since a workload may have thousands. Return
        `None` if the result is the same for the whole workload. By default no result is shared.
        """
        return candidate.pod.uid, candidate.purposes

    @abstractmethod
    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        """Return why `candidate` may not start now, or `None` if it passes."""

    def affects_victim_selection(self, context: GateContext) -> bool:
        """Return whether a strategy should prefer to move the pods that pass this check.

        If so, the check also receives a move candidate without a placement for each evictable pod. Return false if a
        refusal would end with the workload's open actions, since waiting is then better than changing the plan.
        """
        return False
