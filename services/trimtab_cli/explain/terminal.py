"""Renders a workload report in a terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES
from trimtab.formatting.text import escape_unprintable
from trimtab_console.formatters import format_amount, format_count, format_sentence, format_time
from trimtab_console.report_schema import ReportStatus, UsagePoint, WorkloadReport

_STATUS_COLORS = {"good": "green", "busy": "blue", "held": "yellow", "bad": "red", "quiet": ""}
_AMOUNT_HEADINGS = ("Used", "Request", "Target", "Limit")
_SPARKLINE_BLOCKS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 20
_MAX_EVENTS = 40


def print_report(report: WorkloadReport) -> None:
    terminal = Console(highlight=False)
    with terminal.capture() as capture:
        terminal.print(Group(*_render_report(report)))
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n")
    # Printed directly, since a command that is wrapped cannot be pasted.
    statuses = {"size": report.size, "spread": report.spread, "procedure": report.procedure}
    if commands := {name: status.command for name, status in statuses.items() if status and status.command}:
        print("\nTo change that")
        for name, command in commands.items():
            print(f"  {escape_unprintable(command)}  # {name}")


def _build_text(content: str, style: str = "") -> Text:
    """Return `content` as literal text. Names and reasons come from the cluster, and may contain markup or escapes."""
    return Text(escape_unprintable(content), style)


def _render_report(report: WorkloadReport) -> Iterator[RenderableType]:
    readiness = f"{report.ready_count} of {format_count(report.pod_count, 'pod')} Ready"
    subtitle = f"  {report.kind}, {readiness}, as of {format_time(report.now_s)} UTC"
    yield _build_text(f"{report.namespace}/{report.name}", "bold") + _build_text(subtitle, "not bold")
    yield ""
    table = _build_grid()
    for notice in report.notices:
        table.add_row(_build_text("Cluster", "bold"), _render_status(notice))
    statuses = {"Blocked": report.blocker, "Size": report.size, "Spread": report.spread, "Procedure": report.procedure}
    for label, status in statuses.items():
        if status:
            table.add_row(_build_text(label, "bold"), _render_status(status))
    if report.risks:
        risks = (_build_text(format_sentence(risk), "red") for risk in report.risks)
        table.add_row(_build_text("At risk", "bold"), Group(*risks))
    if report.zones:
        zone_counts = ", ".join(f"{zone.name}: {zone.pod_count}" for zone in report.zones)
        table.add_row(_build_text("Zones", "bold"), _build_text(zone_counts))
    yield table
    if report.containers:
        yield from _render_section("Usage per replica", _render_usage(report))
    if report.plan:
        yield from _render_section("Plan", _render_plan(report))
    yield from _render_section("Timeline", _render_timeline(report) if report.timeline else "No events.")


def _render_section(title: str, body: RenderableType) -> Iterator[RenderableType]:
    yield from ("", _build_text(title, "bold"), Padding(body, (0, 0, 0, 2), expand=False))


def _build_grid() -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    return table


def _render_status(status: ReportStatus) -> Group:
    return Group(_build_text(status.headline, _STATUS_COLORS.get(status.style, "")), *map(_build_text, status.details))


def _render_usage(report: WorkloadReport) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("Container", "", *_AMOUNT_HEADINGS, "Over time"):
        table.add_column(heading, justify="right" if heading in _AMOUNT_HEADINGS else "left")
    for container in report.containers:
        target = container.recommendation and container.recommendation.target
        for series in container.series:
            cells = (
                format_amount(series.resource, amounts.get_amount(series.resource) if amounts else None)
                for amounts in (container.usage, container.requests, target, container.limits)
            )
            resource_name = RESOURCE_DISPLAY_NAMES[series.resource]
            table.add_row(_build_text(container.name), resource_name, *cells, _format_sparkline(series.usage))
    return table


def _format_sparkline(points: Sequence[UsagePoint]) -> str:
    """Split `points` into equal time buckets, and draw the maximum mean of each."""
    if not points:
        return ""
    bucket_count = min(_SPARKLINE_WIDTH, len(points))
    bucket_width_s = (points[-1].time_s - points[0].time_s) / bucket_count or 1
    maxima: dict[int, float] = {}
    for point in points:
        index = min(int((point.time_s - points[0].time_s) / bucket_width_s), bucket_count - 1)
        maxima[index] = max(maxima.get(index, 0), point.mean)
    scale = max(maxima.values()) or 1
    return "".join(_SPARKLINE_BLOCKS[round(7 * maxima[index] / scale)] for index in sorted(maxima))


def _render_plan(report: WorkloadReport) -> Table:
    table = _build_grid()
    for step in report.plan:
        label = _build_text("blocked", "yellow") if step.refusal_code else _build_text(step.purpose, "blue")
        reasons = [_build_text(step.reason, "dim")] if step.reason else []
        table.add_row(label, Group(_build_text(step.description), *reasons))
    if report.omitted_step_count:
        table.add_row("", f"And {report.omitted_step_count} more.")
    return table


def _render_timeline(report: WorkloadReport) -> Table:
    table = _build_grid()
    if (omitted_count := len(report.timeline) - _MAX_EVENTS) > 0:
        table.add_row("", _build_text(f"{omitted_count} earlier entries are in the console and in -o json.", "dim"))
    for event in report.timeline[-_MAX_EVENTS:]:
        title = _build_text(event.title, _STATUS_COLORS.get(event.style, ""))
        if event.action:
            title.append(_build_text(f" ({event.action.code or event.action.phase})", "dim"))
        details = (_build_text(f"{label}: {text}" if label else text) for label, text in event.list_details())
        table.add_row(_build_text(format_time(event.time_s, report.now_s), "dim"), Group(title, *details))
    return table
