"""Renders a savings report for a terminal."""

from trimtab.analysis.accounting.report_schema import ReportTotals, SavingsReport
from trimtab.formatting.text import render_table
from trimtab.units import HOUR_S, format_duration
from trimtab_console.formatters import format_amount, format_count, format_time

_HEADER = ("CPU ORIGINAL", "ACTUAL", "MEMORY ORIGINAL", "ACTUAL", "EVICTIONS", "RESIZES", "ROLLBACKS")


def format_report_table(report: SavingsReport) -> str:
    query = report.query
    named_rows = report.groups if query.group_by else report.namespaces
    rows = [*((name or "<none>", totals) for name, totals in named_rows.items()), ("TOTAL", report.totals)]
    start_date, duration = format_time(report.start_s)[:10], format_duration(report.measured_hours * HOUR_S)
    summary = f"Since {start_date} UTC, measured for {duration}. Requests are means over that time.\n"
    nodes = (
        f"Consolidation has emptied {format_count(report.nodes.freed_count, 'node')} in the cluster. "
        f"The saved requests equal {report.nodes.equivalent_count:,g} nodes.\n"
    )
    sections = [summary, _render_totals(query.group_by.upper() or "NAMESPACE", rows)]
    if len(report.days) > 1:
        sections.append(_render_totals("DAY", [(day.date, day.totals) for day in report.days]))
    return "\n".join([*sections, nodes, _render_forecast(report)])


def _render_totals(title: str, rows: list[tuple[str, ReportTotals]]) -> str:
    has_cost = rows[0][1].saved_cost is not None
    table = [[title, *_HEADER, "OOM BEFORE", "OOM AFTER", *(["SAVED"] if has_cost else [])]]
    for name, totals in rows:
        counts = totals.evictions, totals.resizes, totals.rollbacks, totals.oom_kills_before, totals.oom_kills_after
        table.append(
            [
                name,
                *map(_format_cpu, (totals.original_cpu_millicores, totals.actual_cpu_millicores)),
                *map(_format_memory, (totals.original_memory_bytes, totals.actual_memory_bytes)),
                *(f"{count:,}" for count in counts),
                *([f"{totals.saved_cost:,.2f}"] if has_cost else []),
            ]
        )
    return render_table(table, right_aligned=range(1, len(table[0])))


def _render_forecast(report: SavingsReport) -> str:
    forecast = report.forecast
    cpu, memory = forecast.cpu_millicores, forecast.memory_bytes
    table = [
        ["NOW", "ORIGINAL", "CURRENT", "PLANNED", "POSSIBLE"],
        ["CPU", *map(_format_cpu, (cpu.original, cpu.current, cpu.planned, cpu.possible))],
        ["Memory", *map(_format_memory, (memory.original, memory.current, memory.planned, memory.possible))],
    ]
    text = render_table(table, right_aligned=range(1, 5))
    if not forecast.blockers:
        return text
    blocker_table = [["BLOCKED BY", "WORKLOADS", "CPU", "MEMORY", "EXAMPLE"]] + [
        [
            blocker.code,
            f"{blocker.workload_count:,}",
            _format_cpu(blocker.cpu_millicores),
            _format_memory(blocker.memory_bytes),
            f"{blocker.example_workload}: {blocker.example_reason}",
        ]
        for blocker in forecast.blockers
    ]
    return f"{text}\n{render_table(blocker_table, right_aligned=range(1, 4))}"


def _format_cpu(millicores: int) -> str:
    return f"{millicores}m"


def _format_memory(size_bytes: int) -> str:
    return format_amount("memory", size_bytes)
