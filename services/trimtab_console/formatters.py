"""Formatting of amounts, times and names, shared by the web pages and the CLI."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from trimtab.api.objects import RESOURCES, ResourceName
from trimtab.api.records import ContainerResources, Violation
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES
from trimtab.units import append_core_unit, format_duration, format_rounded_memory

_YEAR_9999_S = 253_370_764_800
_MISSING_VALUE = "\N{EN DASH}"
_MAX_LISTED_DOMAINS = 6


def format_rounded_cpu(millicores: float) -> str:
    """Return `millicores` with about three significant digits: `250m`, `1.5 cores`, `1,200 cores`."""
    if abs(millicores) < 999.5:
        return f"{millicores:.0f}m" if millicores else "0"
    decimal_count = 2 if abs(millicores) < 10_000 else 1 if abs(millicores) < 100_000 else 0
    text = f"{millicores / 1000:,.{decimal_count}f}"
    return append_core_unit(text.rstrip("0").removesuffix(".") if decimal_count else text)


def format_amount(resource: ResourceName, amount: float | None) -> str:
    """Return `amount`, which is in millicores or bytes, rounded for display. `None` gives a dash."""
    if amount is None:
        return _MISSING_VALUE
    return format_rounded_cpu(amount) if resource == "cpu" else format_rounded_memory(amount) if amount else "0"


def format_time(time_s: float, now_s: float | None = None) -> str:
    """Return `time_s` in UTC, omitting the date if it equals the date of `now_s`."""
    timestamp = datetime.fromtimestamp(min(max(time_s, 0), _YEAR_9999_S), UTC)
    is_today = now_s is not None and timestamp.date() == datetime.fromtimestamp(now_s, UTC).date()
    return f"{timestamp:%H:%M:%S}" if is_today else f"{timestamp:%Y-%m-%d %H:%M:%S}"


def format_age(time_s: float, now_s: float) -> str:
    return f"{format_duration(now_s - time_s)} ago" if now_s - time_s >= 1 else "just now"


def format_count(count: int, noun: str) -> str:
    """Return `1 pod` or `1,200 pods`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_sentence(clause: str) -> str:
    """Capitalize `clause` and add a period. A leading identifier, such as `web-1` or `maxSkew`, keeps its case."""
    first_word = clause.partition(" ")[0].rstrip(",")
    if first_word.isalpha() and first_word.islower():
        clause = clause[0].upper() + clause[1:]
    return clause if not clause or clause.endswith((".", "?", "!")) else clause + "."


def format_name_list(names: Iterable[str], limit: int = 3) -> str:
    """Return the first `limit` of `names`, followed by a count of the rest."""
    names = list(names)
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def shorten_topology_key(topology_key: str) -> str:
    """Return `zone` for `topology.kubernetes.io/zone`."""
    return topology_key.rpartition("kubernetes.io/")[2]


def format_domain_counts(pod_counts: Mapping[str, int]) -> str:
    """Return `3/3/0`, ordered by domain name, or only the range if there are many domains."""
    if len(pod_counts) > _MAX_LISTED_DOMAINS:
        return f"{min(pod_counts.values())} to {max(pod_counts.values())} pods"
    return "/".join(str(pod_count) for _, pod_count in sorted(pod_counts.items()))


def format_skew(violation: Violation) -> str:
    """Return `3/3/0 by zone: skew 3, over maxSkew 1`."""
    qualifier = (
        "the scheduler's default " if violation.is_default_constraint else "" if violation.is_hard else "the preferred "
    )
    spread = f"{format_domain_counts(violation.domain_pod_counts)} by {shorten_topology_key(violation.topology_key)}"
    relation = "over" if violation.skew > violation.max_skew else "at"
    return f"{spread}: skew {violation.skew}, {relation} {qualifier}maxSkew {violation.max_skew}"


def format_violation(violation: Violation) -> str:
    return format_skew(violation) if violation.is_spread else f"{violation.strategy}: {violation.reason}"


def format_domains(domains: Mapping[str, Iterable[str]]) -> str:
    """Return `zone a or b`. The topology key is omitted if the names start with it, as `zone-a` does."""
    names_by_key = {
        shorten_topology_key(key): format_name_list(names).replace(", ", " or ") for key, names in domains.items()
    }
    return ", ".join(names if names.startswith(key) else f"{key} {names}" for key, names in names_by_key.items())


def format_resize(old_sizes: Iterable[ContainerResources], new_sizes: Iterable[ContainerResources]) -> str:
    """Return `app: CPU 1 core → 250m, memory 1Gi → 300Mi`, listing only the requests that change."""
    old_requests = {size.container: size.requests for size in old_sizes}
    container_changes = []
    for size in new_sizes:
        changes = []
        for resource in RESOURCES:
            old_amount = old_requests[size.container].get_amount(resource) if size.container in old_requests else None
            if old_amount != (new_amount := size.requests.get_amount(resource)):
                old_text, new_text = format_amount(resource, old_amount), format_amount(resource, new_amount)
                changes.append(f"{RESOURCE_DISPLAY_NAMES[resource]} {old_text} → {new_text}")
        if changes:
            container_changes.append(f"{size.container}: {', '.join(changes)}")
    return "; ".join(container_changes)
