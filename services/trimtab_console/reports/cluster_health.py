"""The state of usage collection, the zones and admission. Every page shows their faults as notices."""

from collections.abc import Iterator

from trimtab.api.records import CLUSTER_SCOPE
from trimtab.autoscaling.pod_sizer import METRICS_API
from trimtab_console.formatters import format_age, format_name_list, format_sentence, format_time
from trimtab_console.report_schema import ReportStatus
from trimtab_console.store.state import ConsoleState

_USAGE_TIMEOUT_S = 300.0  # Five polls at the longest default interval.
_UNSIZED_DETAIL = "New pods are not sized or steered."


def list_notices(state: ConsoleState, now_s: float) -> list[ReportStatus]:
    """Return the current faults. A stale view has none, since it may not show that they have ended."""
    return [] if state.view.get_stale_reason(now_s) else list(_iter_notices(state, now_s))


def _iter_notices(state: ConsoleState, now_s: float) -> Iterator[ReportStatus]:
    if zones := state.list_down_zones():
        names = format_name_list(zones)
        headline = f"Zone {names} is down" if len(zones) == 1 else f"Zones {names} are down"
        detail = f"No node in {names} is Ready, so no pod can be scheduled or moved there."
        yield ReportStatus("zone-down", "bad", headline, (detail,))
    if usage_notice := find_usage_notice(state, now_s):
        yield usage_notice
    if (admission := build_admission_status(state, now_s)).code == "unreachable":
        yield ReportStatus("webhook-unreachable", "bad", "The webhook is unreachable", admission.details)


def find_usage_notice(state: ConsoleState, now_s: float) -> ReportStatus | None:
    """Return why no usage samples arrive, or `None` if they do."""
    heartbeat, sampled_s = state.view.get_freshness(CLUSTER_SCOPE).heartbeat, state.usage.last_received_s
    details = [] if sampled_s is None else [f"The usage shown is from {format_time(sampled_s, now_s)} or earlier."]
    if heartbeat and (failure := heartbeat.usage_failure):
        headline = f"The metrics API has been failing since {format_time(failure.since_s, now_s)}"
        return ReportStatus("usage-failing", "bad", headline, (format_sentence(failure.error), *details))
    if heartbeat and METRICS_API in heartbeat.absent_apis:
        headline = f"The cluster does not serve {METRICS_API}"
        return ReportStatus("usage-absent", "held", headline, ("To collect usage, install metrics-server.", *details))
    if sampled_s is not None and now_s - sampled_s > _USAGE_TIMEOUT_S:
        headline = f"The last usage sample arrived {format_age(sampled_s, now_s)}"
        return ReportStatus("usage-stale", "held", headline, ("Check that kubectl top pods works.", *details))
    return None


def build_admission_status(state: ConsoleState, now_s: float) -> ReportStatus:
    """Only a call from the API server shows that the webhook is reachable."""
    acks, monitor = state.activity.admission_acks.list_live_acks(now_s), state.requests.webhook_monitor
    if state.settings.dry_run:
        return ReportStatus("dry-run", "quiet", "Not serving", ("--dry-run registers no webhook.",))
    if not acks:
        return ReportStatus("no-admission", "held", "Not serving", (_UNSIZED_DETAIL,))
    if all(ack.serving_since_s is None for ack in acks):
        return ReportStatus("simulated", "quiet", "Simulated", ("A replay serves no webhook.",))
    if pod := monitor.find_bypassing_pod(acks):
        detail = (
            f"The API server created pod {pod.namespace}/{pod.name} at {format_time(pod.created_s, now_s)} without "
            "calling the webhook. Check the network path from the API server, and the webhook's certificate."
        )
        return ReportStatus("unreachable", "bad", "Not serving", (detail, _UNSIZED_DETAIL))
    if monitor.last_review_s is None:
        detail = "The API server has not called it yet; the next new pod shows whether it can."
        return ReportStatus("unconfirmed", "quiet", "Registered", (detail,))
    detail = f"The API server last called it {format_age(monitor.last_review_s, now_s)}."
    return ReportStatus("serving", "good", "Serving", (detail,))
