"""`trimtab report`: what Trimtab saved, and what it disrupted."""

import sys
from enum import StrEnum
from typing import Annotated

from trimtab.errors import InvalidInputError
from trimtab.formatting.text import escape_unprintable
from trimtab.stream.kafka.options import KafkaOptions
from trimtab_cli.commands.explain import DEFAULT_CONSOLE_URL
from trimtab_cli.flags.common import AllNamespacesFlag, add_flag_groups, build_option
from trimtab_cli.flags.kafka import parse_kafka_flags
from trimtab_cli.flags.settings import validate_cluster_name


class SavingsReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


@add_flag_groups(kafka_options=parse_kafka_flags)
def execute_command(
    *,
    since: Annotated[str, build_option("DURATION", "Include the UTC days that overlap this period.")] = "30d",
    namespace: Annotated[str | None, build_option("NAME", "Only this namespace.", "--namespace", "-n")] = None,
    all_namespaces: AllNamespacesFlag = False,
    group_by: Annotated[str | None, build_option("LABEL", "Sum by this label of workloads or namespaces.")] = None,
    cpu_price: Annotated[float | None, build_option("PRICE", "The price of one core per hour.")] = None,
    memory_price: Annotated[float | None, build_option("PRICE", "The price of one GiB per hour.")] = None,
    output: Annotated[
        SavingsReportFormat, build_option(None, "csv has one row per namespace or group.", "--output", "-o")
    ] = SavingsReportFormat.TABLE,
    server: Annotated[str | None, build_option("URL", f"Query this console.  [default: {DEFAULT_CONSOLE_URL}]")] = None,
    recording: Annotated[str | None, build_option("FILE", "Replay this recording, or - for standard input.")] = None,
    cluster: Annotated[str, build_option("NAME", "With --kafka, which cluster's records to read.")] = "default",
    kafka_options: KafkaOptions | None,
) -> None:
    """Report what Trimtab saved, and what it disrupted."""
    import asyncio
    from urllib.parse import urlencode

    import msgspec

    from trimtab.analysis.accounting.report import validate_query
    from trimtab.analysis.accounting.report_csv import format_report_csv
    from trimtab.analysis.accounting.report_schema import ReportQuery, SavingsReport
    from trimtab_cli.explain import sources
    from trimtab_cli.explain.client import fetch_json
    from trimtab_cli.report.table import format_report_table

    query = ReportQuery(since, "" if all_namespaces else namespace or "", group_by or "", cpu_price, memory_price)
    validate_query(query, flag_prefix="--")
    if server and recording:
        raise InvalidInputError("give --server or --recording, not both")
    # Kafka has the lowest precedence, since TRIMTAB_KAFKA is set wherever the services run.
    if recording:
        report = asyncio.run(sources.replay_console(recording).build_savings_report(query))
    elif kafka_options and not server:
        console = sources.read_console(kafka_options, validate_cluster_name(cluster))
        report = asyncio.run(console.build_savings_report(query))
    else:
        path = f"/api/report?{urlencode(msgspec.to_builtins(query))}"
        report = fetch_json(server or DEFAULT_CONSOLE_URL, path, msgspec.json.Decoder(SavingsReport).decode)
    if output is SavingsReportFormat.JSON:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return
    sys.stdout.write(format_report_csv(report) if output is SavingsReportFormat.CSV else format_report_table(report))
    for note in (*report.notes, *([f"the view is stale: {report.stale_reason}"] if report.stale_reason else [])):
        print(f"trimtab: {escape_unprintable(note)}", file=sys.stderr)
