"""The handlers and the charts of the report page."""

from collections.abc import Callable
from datetime import date
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from trimtab.analysis.accounting.report_csv import format_report_csv
from trimtab.analysis.accounting.report_schema import ReportDay, ReportQuery, SavingsReport
from trimtab.api.objects import ResourceName
from trimtab.errors import InvalidInputError
from trimtab_console.reports.savings_report import build_report_in_thread
from trimtab_console.store.state import ConsoleState
from trimtab_console.web.charts import AxisLabel, round_tick_step
from trimtab_console.web.responses import API_PREFIX, PageHandler, PageRenderer

_MAX_TABLE_ROWS = 200
_MAX_DATE_TICKS = 5


class DayColumn(NamedTuple):
    """Coordinates are percentages."""

    day: ReportDay
    x: float
    original_y: float
    actual_y: float


class DailyChart(NamedTuple):
    column_width: float
    columns: list[DayColumn]
    x_ticks: list[AxisLabel]
    y_ticks: list[tuple[float, float]]  # Each is a position and its amount.


class ReportPageHandlers:
    def __init__(self, state: ConsoleState, get_time_s: Callable[[], float], renderer: PageRenderer) -> None:
        self._state, self._get_time_s, self._renderer = state, get_time_s, renderer

    def get_handlers(self) -> dict[str, PageHandler]:
        return {"/report": self._serve_page, API_PREFIX + "/report": self._serve_page, "/report.csv": self._export_csv}

    async def _build_report(self, request: web.Request) -> SavingsReport:
        parameters = {name: text.strip() for name, text in request.query.items() if text.strip()}
        try:
            query = msgspec.convert(parameters, ReportQuery, strict=False)
        except msgspec.ValidationError:
            raise InvalidInputError("cpu_price and memory_price must be numbers, such as 0.03") from None
        return await build_report_in_thread(self._state, query, self._get_time_s())

    async def _serve_page(self, request: web.Request) -> web.Response:
        report = await self._build_report(request)
        totals_by_name = report.groups if report.query.group_by else report.namespaces
        rows = sorted(totals_by_name.items(), key=lambda row: (-(row[1].saved_cost or 0), -row[1].saved_core_hours))
        return self._renderer.render_page(
            request,
            "report.html",
            report,
            rows=rows[:_MAX_TABLE_ROWS],
            row_count=len(rows),
            csv_url=f"/report.csv?{urlencode(msgspec.to_builtins(report.query))}",
            build_chart=build_daily_chart,
        )

    async def _export_csv(self, request: web.Request) -> web.Response:
        text = format_report_csv(await self._build_report(request))
        headers = {"Content-Disposition": 'attachment; filename="report.csv"'}
        return web.Response(text=text, content_type="text/csv", headers=headers)


def build_daily_chart(days: list[ReportDay], resource: ResourceName) -> DailyChart:
    """Return one column per day in `days`, which must not be empty. A missing day leaves a gap."""
    suffix = "cpu_millicores" if resource == "cpu" else "memory_bytes"
    amounts = [[getattr(day.totals, f"{prefix}_{suffix}") for prefix in ("original", "actual")] for day in days]
    tick_step = round_tick_step(max(map(max, amounts)) / 5, is_memory=resource == "memory")
    max_amount = max(1.1 * max(map(max, amounts)), tick_step)
    dates = [date.fromisoformat(day.date) for day in days]
    width = 100 / ((dates[-1] - dates[0]).days + 1)

    def compute_y(amount: float) -> float:
        return round(100 - 100 * amount / max_amount, 2)

    columns = [
        DayColumn(day, round((day_date - dates[0]).days * width, 3), *map(compute_y, day_amounts))
        for day, day_date, day_amounts in zip(days, dates, amounts, strict=True)
    ]
    stride = -(-len(days) // _MAX_DATE_TICKS)
    x_ticks = [
        AxisLabel(round(column.x + width / 2, 2), f"{day_date:%d %b}")
        for column, day_date in zip(columns[stride // 2 :: stride], dates[stride // 2 :: stride], strict=True)
    ]
    y_ticks = [(compute_y(index * tick_step), index * tick_step) for index in range(int(max_amount / tick_step) + 1)]
    return DailyChart(round(width, 3), columns, x_ticks, y_ticks)
