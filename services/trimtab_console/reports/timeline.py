"""Converts event log entries to timeline events."""

from trimtab.api.records import Action, OomKill, Violation
from trimtab.api.surge_actions import describe_procedure, is_rollback
from trimtab.units import format_rounded_memory
from trimtab_console.formatters import (
    format_domain_counts,
    format_domains,
    format_resize,
    format_sentence,
    format_time,
    shorten_topology_key,
)
from trimtab_console.report_schema import StatusStyle, TimelineEvent
from trimtab_console.store.event_log import EventLogEntry

# The past tense and the noun of each action verb.
_VERB_FORMS = {
    "evict": ("Evicted", "eviction"),
    "remove": ("Removed", "removal"),
    "resize": ("Resized", "resize"),
    "annotate": ("Annotated", "annotation"),
}
_PHASE_STYLES: dict[str, StatusStyle] = {"refused": "held", "verified": "good", "missed": "bad", "abandoned": "held"}


def build_timeline_event(entry: EventLogEntry) -> TimelineEvent:
    body, times_s = entry.body, (entry.time_s, entry.updated_s)
    if isinstance(body, OomKill):
        return TimelineEvent("oom", "bad", *times_s, *_describe_oom_kill(body))
    if isinstance(body, Violation) and not body.is_spread:
        if entry.kind == "cured":
            return TimelineEvent("cured", "good", *times_s, f"No longer violates {body.strategy}", "")
        return TimelineEvent("violation", "bad", *times_s, f"Violates {body.strategy}", format_sentence(body.reason))
    if isinstance(body, Violation):
        topology = shorten_topology_key(body.topology_key)
        if entry.kind == "cured":
            return TimelineEvent("cured", "good", *times_s, f"No longer skewed by {topology}", "")
        title = f"Skewed by {topology} at {format_domain_counts(body.domain_pod_counts)}"
        return TimelineEvent("violation", "bad", *times_s, title, format_sentence(body.reason))
    return TimelineEvent(
        entry.kind,
        _PHASE_STYLES.get(body.phase, "busy"),
        *times_s,
        title=format_action_title(body),
        reason=format_sentence(body.reason),
        outcome=_format_action_outcome(body),
        transitions=entry.transitions,
        action=body,
    )


def _describe_oom_kill(kill: OomKill) -> tuple[str, str]:
    """Return the title and the reason."""
    if kill.evicted:
        return f"The kubelet evicted {kill.pod}", f"Its node had memory pressure; {kill.container} was using too much."
    limit = f" at its limit of {format_rounded_memory(kill.limit_bytes)}" if kill.limit_bytes else ""
    return f"OOM kill in {kill.pod}", f"Container {kill.container} ran out of memory{limit}."


def format_action_title(action: Action) -> str:
    past_tense, noun = _VERB_FORMS[action.verb]
    pod_name = action.pod or "its pods"
    if is_rollback(action):
        return f"Rolled back the surge of {pod_name}"
    match action.phase:
        case "refused":
            return f"Blocked the {noun} of {pod_name}"
        case "prepared" | "intent" if action.is_surge:
            return f"About to start the replacement of {pod_name}"
        case "released" if action.awaits_node and not action.target_node:
            return f"Waiting for a new node for the replacement of {pod_name}"
        case "released":
            return f"Starting the replacement of {pod_name}"
        case "prepared" | "intent":
            return f"About to {action.verb} {pod_name}"
        case "abandoned":
            return f"Cancelled the {noun} of {pod_name}"
        case "simulated" if action.dry_run:
            return f"Would have {past_tense.lower()} {pod_name} (dry run)"
        case "simulated":
            return f"{past_tense} {pod_name} (replayed)"
        case "done" if action.verb == "resize":
            return f"Requested the resize of {pod_name}"
        case "missed" if action.verb == "resize":
            return f"The resize of {pod_name} did not complete"
    return f"{past_tense} {pod_name}"


def _format_action_outcome(action: Action) -> str:
    if action.phase in ("refused", "abandoned"):
        return format_sentence(action.detail)
    sentences = [f"{resize}."] if (resize := format_resize(action.old_sizes, action.sizes)) else []
    # A resize that is not steered makes no guarantee about placement.
    if action.predicted_domains and ("move" in action.purposes or action.steering_hint):
        suffix = ", steered by admission" if action.steering_hint else ""
        domains = format_domains(action.predicted_domains)
        sentences.append(f"From node {action.source_node}, predicted placement {domains}{suffix}.")
    if procedure := describe_procedure(action):
        sentences.append(format_sentence(procedure))
    if action.phase == "prepared":
        sentences.append("Waiting for every admission replica to confirm.")
    if action.detail:
        sentences.append(format_sentence(action.detail))
    elif action.actual_domains:
        domains = format_domains({key: [domain] for key, domain in action.actual_domains.items()})
        sentences.append(f"Its replacement {action.replacement} was scheduled in {domains}.")
    if action.paused_until_s:
        sentences.append(f"The workload is in backoff until {format_time(action.paused_until_s)} UTC.")
    return " ".join(sentences)
