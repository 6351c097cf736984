"""`trimtab backtest`: scores sizing methods on a usage file."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trimtab.errors import InvalidInputError
from trimtab_cli.flags.common import OUTPUT_OPTION, OutputFormat


class BacktestMode(StrEnum):
    IN_PLACE = "in-place"
    EVICT = "evict"


def execute_command(
    file: Annotated[str, typer.Argument(help="A usage file (CSV, plain or gzip), or - for standard input.")],
    algorithm: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only adaptive, vpa, krr or an installed one. By default the first three."),
    ] = None,
    mode: Annotated[BacktestMode, typer.Option(help="How a request is changed.")] = BacktestMode.IN_PLACE,
    safety: Annotated[
        float,
        typer.Option(metavar="NUMBER", help="Above 1, requests have more headroom and usage exceeds them less often."),
    ] = 1.0,
    requests: Annotated[
        Path | None, typer.Option(metavar="OUT.csv", help="Write the first algorithm's request for each scored hour.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="OUT.svg", help="Plot usage against requests.")] = None,
    output: Annotated[OutputFormat, OUTPUT_OPTION] = OutputFormat.TABLE,
) -> None:
    """Score sizing methods on past usage, giving each only the samples before the scored hour."""
    from rich.console import Console
    from rich.progress import Progress

    from trimtab.analysis.backtest import formats, simulation
    from trimtab.analysis.backtest.plot import render_plot
    from trimtab.analysis.backtest.scoring import compute_score
    from trimtab.analysis.backtest.timeline import BacktestTimeline
    from trimtab.analysis.usage_files.reader import read_usage_file
    from trimtab.sizing.algorithm import UpdateMethod

    method_names = simulation.select_methods(algorithm)
    _validate_output_paths(Path(file), [path for path in (requests, plot) if path])
    timeline = BacktestTimeline.from_usage(read_usage_file(file))
    update_method = UpdateMethod.IN_PLACE if mode is BacktestMode.IN_PLACE else UpdateMethod.EVICTION
    requests_by_method = {}
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress_bar:
        task = progress_bar.add_task("Backtesting", total=len(method_names) * len(timeline.scored_hours))
        for method_name in method_names:
            requests_by_method[method_name] = simulation.simulate_requests(
                method_name, timeline, update_method, safety, lambda: progress_bar.advance(task)
            )
    scores = {
        method_name: compute_score(timeline, method_requests)
        for method_name, method_requests in requests_by_method.items()
    }

    if requests:
        _write_text_file(requests, formats.format_usage_file(timeline, requests_by_method[method_names[0]]))
    if plot:
        _write_text_file(plot, render_plot(timeline, requests_by_method))
    sys.stdout.write(
        (formats.format_json if output is OutputFormat.JSON else formats.format_table)(timeline, mode.value, scores)
    )


def _validate_output_paths(input_path: Path, output_paths: list[Path]) -> None:
    """Reject `output_paths` that are unwritable or would overwrite another argument, before the slow simulation."""
    used_paths = {input_path.resolve()}
    for path in output_paths:
        if path.resolve() in used_paths:
            raise InvalidInputError(f"{path} is named twice; writing it would destroy the other")
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidInputError(f"cannot write {path}: it must be a file in a directory that exists")
        used_paths.add(path.resolve())


def _write_text_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from error
