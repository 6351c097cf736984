"""Limits the disruptions in the whole cluster to `evictions_per_minute`."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.action_trackers import is_before_surge_eviction
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.settings import Settings

_WINDOW_S = 61.0  # One second extra, since the API server receives a call slightly after its timestamp.


class RateLimitCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.is_disruptive or candidate.verb == "remove"

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return check_rate_limit(context.settings, context.history, context.now_s)


def check_rate_limit(
    settings: Settings, history: ActionHistory, now_s: float, *, counts_releases: bool = True
) -> Refusal | None:
    """A surge passes this twice: for its release, and without `counts_releases` for its eviction."""
    entries = history.disruptions.list_entries_since(now_s - _WINDOW_S)
    if (
        sum(counts_releases or not is_before_surge_eviction(action) for action, _ in entries)
        < settings.evictions_per_minute
    ):
        return None
    reason = f"the cluster's limit of {settings.evictions_per_minute} evictions a minute is reached"
    return Refusal(RefusalCode.RATE_LIMIT, reason)
