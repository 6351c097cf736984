"""The data of the report page."""

import asyncio

from trimtab.analysis.accounting.report import build_savings_report
from trimtab.analysis.accounting.report_schema import ReportQuery, SavingsReport
from trimtab_console.store.state import ConsoleState


async def build_report_in_thread(state: ConsoleState, query: ReportQuery, now_s: float) -> SavingsReport:
    """Decode the days in a worker thread, since the admission webhook may share the event loop."""
    await state.refresh_requests(now_s)
    return await asyncio.to_thread(
        build_savings_report,
        list(state.requests.daily_totals.by_day.values()),
        dict(state.requests.by_workload),
        query,
        cluster=state.settings.cluster,
        now_s=now_s,
        stale_reason=state.view.get_stale_reason(now_s),
    )
