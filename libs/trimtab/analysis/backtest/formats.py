"""Formats a backtest's scores as a table or as JSON, and its requests as a usage file."""

from collections.abc import Iterator, Mapping

import msgspec
import orjson

from trimtab.analysis.backtest.scoring import AggregateRatio, BacktestScore
from trimtab.analysis.backtest.timeline import BacktestTimeline
from trimtab.formatting.safe_csv import format_safe_csv
from trimtab.formatting.text import render_table
from trimtab.sizing.table import IntArray

_HEADER = ("METHOD", "CPU SLACK", "CPU SHORTFALL", "MEMORY SLACK", "MEMORY OVERRUN", "CHANGES/DAY", "OVER 10%")
_LEGEND = """
Percent, weighted by usage / mean over containers; lower is better.
Slack is the share of the request left unused. Shortfall is the share of samples above the request,
and overrun the share of days with one.
"""


def format_table(timeline: BacktestTimeline, mode: str, scores: Mapping[str, BacktestScore]) -> str:
    def format_ratio(ratio: AggregateRatio) -> str:
        return f"{100 * ratio.weighted:.1f} / {100 * ratio.mean:4.1f}"

    rows: list[tuple[str, ...]] = [_HEADER]
    for method, score in scores.items():
        ratios = score.cpu.slack, score.cpu.shortfall, score.memory.slack, score.memory.shortfall
        rows.append(
            (method, *map(format_ratio, ratios), f"{score.changes_per_day:.2f}", f"{score.large_changes_per_day:.2f}")
        )
    title = f"Containers: {len(timeline.keys):,}. Days scored: {len(timeline.scored_hours) // 24}. Mode: {mode}.\n\n"
    return title + render_table(rows, right_aligned=range(1, len(_HEADER))) + _LEGEND


def format_json(timeline: BacktestTimeline, mode: str, scores: Mapping[str, BacktestScore]) -> str:
    report = {"mode": mode, "containers": len(timeline.keys), "hours": len(timeline.scored_hours), "scores": scores}
    return orjson.dumps(msgspec.to_builtins(report), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE).decode()


def format_usage_file(timeline: BacktestTimeline, requests: IntArray) -> str:
    """Return CSV with each hour's `requests`. It has a `container` column if the usage has several names."""
    has_container_column = timeline.has_several_containers

    def generate_rows() -> Iterator[tuple[object, ...]]:
        yield "time", "workload", "cpu_cores", "memory_bytes", *["container"] * has_container_column
        for hour_index, hour in enumerate(timeline.scored_hours):
            time_s = timeline.get_hour_start_s(hour)
            timestamp = int(time_s) if time_s.is_integer() else time_s
            for (workload, container), (cpu, memory) in zip(
                timeline.keys, requests[:, hour_index].tolist(), strict=True
            ):
                yield timestamp, workload, cpu / 1000, memory, *[container] * has_container_column

    return format_safe_csv(generate_rows())
