"""Deduplication and renewal of proposals."""

from collections.abc import Iterable

from msgspec.structs import replace

from trimtab.api.objects import WorkloadId
from trimtab.api.records import Proposal

PROPOSAL_LIFETIME_S = 300.0


class ProposalTracker:
    """Tracks the active proposals, so that each is published when it is new and again before it expires."""

    def __init__(self) -> None:
        self._active_proposals: dict[WorkloadId, dict[tuple[str, str, int | None], Proposal]] = {}
        self._next_renewal_s = 0.0

    def replace_for_workload(self, workload: WorkloadId, proposals: Iterable[Proposal], now_s: float) -> list[Proposal]:
        """Replace the proposals of `workload`, set their expiry, and return those that were not active before."""
        previous_proposals = self._active_proposals.pop(workload, {})
        desired_proposals = {
            (proposal.pod_uid, proposal.purpose, proposal.deletion_cost): replace(
                proposal, expires_s=now_s + PROPOSAL_LIFETIME_S
            )
            for proposal in proposals
        }
        if desired_proposals:
            self._active_proposals[workload] = {
                key: previous_proposals.get(key, proposal) for key, proposal in desired_proposals.items()
            }
        return [proposal for key, proposal in desired_proposals.items() if key not in previous_proposals]

    def renew_expiring_proposals(self, now_s: float) -> list[Proposal]:
        """Extend and return the proposals that have less than half of their lifetime left."""
        if now_s < self._next_renewal_s:
            return []
        self._next_renewal_s = now_s + PROPOSAL_LIFETIME_S / 10
        renewed_proposals = []
        for proposals in self._active_proposals.values():
            for key, proposal in proposals.items():
                if proposal.expires_s - now_s < PROPOSAL_LIFETIME_S / 2:
                    proposals[key] = replace(proposal, expires_s=now_s + PROPOSAL_LIFETIME_S)
                    renewed_proposals.append(proposals[key])
        return renewed_proposals
