"""A `SavingsReport` as CSV."""

from msgspec.structs import astuple

from trimtab.analysis.accounting.report_schema import ReportTotals, SavingsReport
from trimtab.formatting.safe_csv import format_safe_csv


def format_report_csv(report: SavingsReport) -> str:
    """Return one row per namespace or, under `group_by`, per value of that label."""
    rows = report.groups if report.query.group_by else report.namespaces
    header = (report.query.group_by or "namespace", *ReportTotals.__struct_encode_fields__)
    return format_safe_csv([header, *((name, *astuple(totals)) for name, totals in rows.items())])
