"""`trimtab recommend`: recommends requests from a usage file or from Prometheus."""

import math
import sys
from enum import StrEnum
from typing import Annotated

import typer

from trimtab.errors import InvalidInputError
from trimtab.formatting.text import escape_unprintable
from trimtab.prometheus.source import PrometheusSource
from trimtab_cli.flags.common import AllNamespacesFlag, add_flag_groups
from trimtab_cli.flags.prometheus import parse_prometheus_flags


class SizingReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    PATCH = "patch"


@add_flag_groups(prometheus_source=parse_prometheus_flags)
def execute_command(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="A usage file (CSV, plain or gzip), or - for standard input.")
    ] = None,
    algorithm: Annotated[str, typer.Option(metavar="NAME", help="adaptive, vpa or an installed one.")] = "adaptive",
    safety: Annotated[
        float,
        typer.Option(metavar="NUMBER", help="Above 1, requests have more headroom and usage exceeds them less often."),
    ] = 1.0,
    output: Annotated[
        SizingReportFormat, typer.Option("--output", "-o", help="patch is for Kustomize.")
    ] = SizingReportFormat.TABLE,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Only this namespace.")
    ] = None,
    all_namespaces: AllNamespacesFlag = False,
    checkpoint: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Start from these VerticalPodAutoscalerCheckpoint objects.")
    ] = None,
    manifests: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="With -o patch: patch only the workloads and containers in this file."),
    ] = None,
    cpu_price: Annotated[
        float | None, typer.Option(min=0, metavar="PRICE", help="The price of one core per hour.")
    ] = None,
    memory_price: Annotated[
        float | None, typer.Option(min=0, metavar="PRICE", help="The price of one GiB per hour.")
    ] = None,
    prometheus_source: PrometheusSource | None = None,
) -> None:
    """Recommend CPU and memory requests, from a usage file or from Prometheus."""
    namespace = None if all_namespaces else namespace
    if bool(prometheus_source) == bool(file or checkpoint):
        raise InvalidInputError("give a usage file or --checkpoint, or else --prometheus URL")
    if manifests and output is not SizingReportFormat.PATCH:
        raise InvalidInputError("--manifests needs -o patch")
    if not math.isfinite((cpu_price or 0) + (memory_price or 0)):
        raise InvalidInputError(f"--cpu-price ({cpu_price}) and --memory-price ({memory_price}) must be finite")

    from trimtab.analysis.hpa_report import apply_hpa_plans
    from trimtab.analysis.report_limits import apply_limit_rules
    from trimtab.analysis.sizing_report import apply_init_shares
    from trimtab.cluster.savings import ResourcePrices
    from trimtab.sizing.model import SizingModel
    from trimtab_cli.recommend import formats, sources

    workloads = sources.read_manifests(manifests) if manifests else []
    model = SizingModel(algorithm, safety)
    if prometheus_source:
        rows = sources.build_report_from_prometheus(
            prometheus_source, lambda: SizingModel(algorithm, safety), namespace
        )
    else:
        rows = sources.build_report_from_files(model, file, checkpoint or [], namespace)
    prices = None if cpu_price is None and memory_price is None else ResourcePrices(cpu_price or 0, memory_price or 0)
    rows = apply_init_shares(apply_hpa_plans(apply_limit_rules(rows), prices))
    if output is SizingReportFormat.PATCH:
        text, notes = formats.format_patches(rows, namespace or "", workloads)
    else:
        format_rows = {
            SizingReportFormat.TABLE: formats.format_table,
            SizingReportFormat.JSON: formats.format_json,
            SizingReportFormat.CSV: formats.format_csv,
        }[output]
        text, notes = format_rows(formats.shorten_workload_names(rows) if prometheus_source else rows, prices), []
    sys.stdout.write(text)
    for note in notes:
        print(f"trimtab: {escape_unprintable(note)}", file=sys.stderr)
