"""Renders the result of a replay as JSON or as a text summary."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.codec import get_serialized_fields
from trimtab.api.objects import RESOURCES, Resources, WorkloadId
from trimtab.api.records import Action, Violation
from trimtab.api.surge_actions import describe_procedure
from trimtab.api.topics import get_record_address
from trimtab.formatting.text import escape_unprintable, render_table
from trimtab_console.formatters import (
    format_amount,
    format_count,
    format_domains,
    format_time,
    format_violation,
    shorten_topology_key,
)
from trimtab_runtime.replay import ReplayCollector, ReplayEvent

_MAX_TABLE_ROWS = 15
_MAX_TIMELINE_LINES = 60
_TABLE_HEADER = (
    "WORKLOAD",
    "CONTAINER",
    *("CPU REQUEST", "MEAN USAGE", "RECOMMENDED"),
    *("MEMORY REQUEST", "PEAK USAGE", "RECOMMENDED"),
)


def format_json(collector: ReplayCollector) -> str:
    name_counts = Counter(str(recommendation.workload) for recommendation in collector.recommendations)
    recommendations = {}
    for recommendation in collector.recommendations:
        workload = recommendation.workload
        name = str(workload) if name_counts[str(workload)] == 1 else "/".join(workload)
        recommendations[name] = {
            container.container: {
                "target": container.target,
                "lowerBound": container.lower_bound,
                "upperBound": container.upper_bound,
            }
            for container in recommendation.containers
        }
    events = collector.events
    document = {
        "recommendations": recommendations,
        "violations": [
            _serialize_event(event) for event in events if isinstance(event.body, Violation) and not event.is_resolved
        ],
        "actions": [_serialize_event(event) for event in events if isinstance(event.body, Action)],
    }
    return orjson.dumps(document, default=get_serialized_fields, option=orjson.OPT_INDENT_2).decode()


def _serialize_event(event: ReplayEvent) -> dict[str, Any]:
    namespace, kind, name = event.body.workload
    fields = {"time_s": event.time_s, "namespace": namespace, "kind": kind, **get_serialized_fields(event.body)}
    return fields | {"workload": name}


def format_text(collector: ReplayCollector) -> str:
    timeline = list(_render_timeline(collector))
    lines = [
        *_render_header(collector),
        *("", "Usage and recommendations"),
        *_render_recommendations(collector),
        *("", "Timeline (UTC)"),
        *(timeline[:_MAX_TIMELINE_LINES] or ["  No violation, and nothing to resize or move."]),
        *_render_truncation_note(len(timeline) - _MAX_TIMELINE_LINES, "line"),
        *("", _format_footer(collector)),
    ]
    return "\n".join(map(escape_unprintable, lines))


def _render_header(collector: ReplayCollector) -> Iterator[str]:
    minutes, seconds = divmod(round(collector.context.get_time_s() - collector.started_s), 60)
    counts = (
        format_count(len(collector.view.nodes), "node"),
        format_count(sum(len(namespace.pods) for namespace in collector.view.namespaces.values()), "pod"),
        format_count(sum(usage.sample_count for usage in collector.usage_summaries.values()), "usage sample"),
    )
    yield f"Replayed {minutes}m{seconds:02}s from {format_time(collector.started_s)} UTC: {', '.join(counts)}."
    if collector.settings.policy is None and not collector.settings.rebalance:
        yield "No policy is set, so no pod is moved; --rebalance or --policy FILE shows what one would do."


def _render_recommendations(collector: ReplayCollector) -> list[str]:
    rows = [
        _build_recommendation_row(collector, recommendation.workload, container)
        for recommendation in collector.recommendations
        for container in recommendation.containers
    ]
    if not rows:
        return ["  The recording contains no usage."]
    table = render_table([_TABLE_HEADER, *rows[:_MAX_TABLE_ROWS]], right_aligned=range(2, len(_TABLE_HEADER)))
    lines = [f"  {line}" for line in table.splitlines()]
    return lines + _render_truncation_note(len(rows) - _MAX_TABLE_ROWS, "container")


def _build_recommendation_row(
    collector: ReplayCollector, workload: WorkloadId, recommendation: ContainerRecommendation
) -> list[str]:
    container_name = recommendation.container
    requests = collector.initial_requests.get((workload, container_name), Resources())
    usage = collector.usage_summaries.get((workload.namespace, f"{workload.kind}/{workload.name}", container_name))
    used_amounts = (usage.cpu_sum_millicores / usage.sample_count, usage.peak_memory_bytes) if usage else (None, None)
    cells = [str(workload), container_name]
    for resource, used_amount in zip(RESOURCES, used_amounts, strict=True):
        amounts = (requests.get_amount(resource), used_amount, recommendation.target.get_amount(resource))
        cells += [format_amount(resource, amount) for amount in amounts]
    return cells


def _render_timeline(collector: ReplayCollector) -> Iterator[str]:
    """Yield the lines of each event, except those that repeat the previous event of the same violation or workload."""
    last_states: dict[object, object] = {}
    transient_indexes = _find_transient_events(collector.events)
    for index, (time_s, body, is_resolved) in enumerate(collector.events):
        key: object
        if isinstance(body, Violation):
            key = get_record_address(body)
            lines = [] if index in transient_indexes else _describe_violation(body, is_resolved=is_resolved)
        elif isinstance(body, Action):
            key, lines = body.workload, _describe_action(body)
        else:
            key, lines = (body.pod, body.killed_s), [f"{body.pod} ran out of memory in {body.container}"]
        # Refusals with the same code count as repeats, even for another pod.
        state = body.code if isinstance(body, Action) and body.phase == "refused" else lines
        if lines and last_states.get(key) != state:
            last_states[key] = state
            yield f"  {format_time(time_s, time_s)}  {body.workload}: {lines[0]}"
            yield from (f"{'':14}{line}" for line in lines[1:] if line)


def _find_transient_events(events: list[ReplayEvent]) -> set[int]:
    """Return the indexes of blocked violations that are superseded within a second, as while a pod is replaced."""
    transient_indexes = set()
    next_times_s: dict[object, float] = {}
    for index, (time_s, body, is_resolved) in reversed(list(enumerate(events))):
        if isinstance(body, Violation):
            address = get_record_address(body)
            if body.refusals and not is_resolved and next_times_s.get(address, float("inf")) - time_s < 1:
                transient_indexes.add(index)
            next_times_s[address] = time_s
    return transient_indexes


def _describe_violation(violation: Violation, *, is_resolved: bool) -> list[str]:
    if is_resolved and not violation.is_spread:
        return [f"{violation.strategy} is no longer violated"]
    if is_resolved:
        return [f"the spread by {shorten_topology_key(violation.topology_key)} is no longer violated"]
    reasons = list(dict.fromkeys(refusal.reason for refusal in violation.refusals))
    suffix = f"; {format_count(len(violation.moves), 'move')} planned" if violation.moves else ""
    return [format_violation(violation) + suffix, *(f"cannot be resolved now: {reason}" for reason in reasons[:2])]


def _describe_action(action: Action) -> list[str]:
    verb, pod_name = action.verb, action.pod or "its pods"
    match action.phase:
        case "refused":
            return [f"blocked: do not {verb} {pod_name}", f"because {action.detail}"]
        case "intent":
            has_prediction = action.predicted_domains and ("move" in action.purposes or action.steering_hint)
            target = f", predicted placement {format_domains(action.predicted_domains)}" if has_prediction else ""
            source = f" from {action.source_node}" if verb == "evict" and action.source_node else ""
            first_reason, *other_reasons = action.reason.split("; ")
            reason_lines = [f"because {first_reason}", *(f"and {reason}" for reason in other_reasons)]
            return [f"{verb} {pod_name}{source}{target}", *reason_lines, describe_procedure(action)]
        case "verified":
            return [f"as predicted: {action.detail}"]
        case "missed":
            return [f"not as predicted: {action.detail}"]
        case "abandoned" | "simulated":
            return [f"{pod_name} is unchanged: {action.detail}"]
    return []


def _format_footer(collector: ReplayCollector) -> str:
    # Count distinct pods: if the recording does not contain an eviction, the replay decides it repeatedly.
    intents = {(action.verb, action.pod_uid) for action in collector.actions if action.phase == "intent"}
    pod_counts = Counter("evict" if verb == "remove" else verb for verb, _ in intents)
    violation_count = sum(map(len, collector.open_violations.by_workload.values()))
    return (
        f"{format_count(pod_counts['evict'], 'pod')} to evict, {pod_counts['resize']:,} to resize in place, "
        f"{format_count(violation_count, 'violation')} left at the end. A replay changes no cluster."
    )


def _render_truncation_note(omitted_count: int, noun: str) -> list[str]:
    return [f"  and {format_count(omitted_count, 'more ' + noun)}; -o json has them all"] if omitted_count > 0 else []
