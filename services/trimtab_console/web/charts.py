"""The geometry of the usage charts. Coordinates are percentages, so a chart scales without scaling its text."""

import math
import statistics
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby, pairwise
from typing import NamedTuple

from trimtab.units import DAY_S, HOUR_S, MIB
from trimtab_console.formatters import format_amount
from trimtab_console.report_schema import AmountChange, ResourceSeries, UsagePoint

_TICK_STEPS_S = (5, 15, 30, 60, 120, 300, 600, 900, 1800, *(hours * HOUR_S for hours in (1, 2, 3, 6, 12, 24, 48, 96)))
_MIN_SPAN_S = 30.0
_RIGHT_MARGIN = 0.05  # extends past `now_s`, so that a request or recommendation that has just changed is visible


class AxisLabel(NamedTuple):
    position: float
    text: str


class StepPaths(NamedTuple):
    """The SVG paths of a step function."""

    recorded: str
    extrapolated: str  # the first recorded value, extended to the left edge


class HoverRegion(NamedTuple):
    x: float
    width: float
    tooltip: str


class UsageChart(NamedTuple):
    x_ticks: list[AxisLabel]
    y_ticks: list[AxisLabel]
    mean_path: str
    peak_area_path: str
    request_paths: StepPaths
    recommendation_paths: StepPaths
    markers: list[AxisLabel]
    hover_regions: list[HoverRegion]


class _ChartScale(NamedTuple):
    start_s: float
    end_s: float
    max_amount: float

    def compute_x(self, time_s: float) -> float:
        return round(100 * min(max((time_s - self.start_s) / (self.end_s - self.start_s), 0), 1), 2)

    def compute_y(self, amount: float) -> float:
        return round(100 - 100 * amount / self.max_amount, 2)


def build_chart(
    series: ResourceSeries, markers: Sequence[tuple[float, str]], now_s: float, span_s: float | None
) -> UsageChart | None:
    """Return the chart of the last `span_s` seconds (all, if `None`), or `None` if that period has no usage.

    `markers` are `(time_s, label)` pairs to draw on the time axis.
    """
    points = [point for point in series.usage if span_s is None or point.time_s >= now_s - span_s]
    if not points:
        return None
    start_s = min(points[0].time_s, now_s - _MIN_SPAN_S)
    requests = _select_visible_changes(series.requests, start_s)
    recommendations = _select_visible_changes(series.recommendations, start_s)
    max_amount = max([point.peak for point in points] + [change.amount or 0 for change in requests + recommendations])
    tick_step = round_tick_step(max_amount / 5, is_memory=series.resource == "memory")
    scale = _ChartScale(start_s, now_s + _RIGHT_MARGIN * (now_s - start_s), max(1.1 * max_amount, tick_step))
    tick_amounts = (index * tick_step for index in range(int(scale.max_amount / tick_step) + 1))
    segments = [_downsample_points(scale, segment) for segment in _split_at_gaps(points)]
    return UsageChart(
        x_ticks=_build_time_ticks(scale),
        y_ticks=[AxisLabel(scale.compute_y(amount), format_amount(series.resource, amount)) for amount in tick_amounts],
        mean_path="".join(f"M{_format_coordinates(scale, segment, 'mean')}h0" for segment in segments),
        peak_area_path="".join(
            f"M{scale.compute_x(segment[0].time_s)},100 {_format_coordinates(scale, segment, 'peak')} "
            f"{scale.compute_x(segment[-1].time_s)},100Z"
            for segment in segments
        ),
        request_paths=_build_step_paths(scale, requests),
        recommendation_paths=_build_step_paths(scale, recommendations),
        markers=[AxisLabel(scale.compute_x(time_s), label) for time_s, label in markers if time_s >= start_s],
        hover_regions=_build_hover_regions(scale, series, [point for segment in segments for point in segment]),
    )


def _select_visible_changes(changes: Sequence[AmountChange], start_s: float) -> list[AmountChange]:
    """Return the change that is in effect at `start_s`, and all later ones."""
    earlier_changes = [change for change in changes if change.time_s <= start_s]
    return earlier_changes[-1:] + [change for change in changes if change.time_s > start_s]


def round_tick_step(min_step: float, *, is_memory: bool) -> float:
    if is_memory:
        return 2.0 ** math.ceil(math.log2(max(min_step, MIB)))
    magnitude = 10.0 ** math.floor(math.log10(max(min_step, 1)))
    return next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)


def _split_at_gaps(points: list[UsagePoint]) -> list[list[UsagePoint]]:
    """Split `points` where samples are missing: at each interval over four times as long as its neighbours."""
    intervals_s = [right.time_s - left.time_s for left, right in pairwise(points)]
    segments = [[points[0]]]
    for index, interval_s in enumerate(intervals_s):
        windows = (intervals_s[max(index - 3, 0) : index], intervals_s[index + 1 : index + 4])
        if interval_s > 4 * max((statistics.median(window) for window in windows if window), default=interval_s):
            segments.append([])
        segments[-1].append(points[index + 1])
    return segments


def _downsample_points(scale: _ChartScale, points: list[UsagePoint]) -> list[UsagePoint]:
    """Merge the `points` within each 1% of the width, since the last hour of a long chart is too dense to read."""
    merged_points = []
    for _, group in groupby(points, key=lambda point: int(scale.compute_x(point.time_s))):
        times_s, means, peaks = zip(*group, strict=True)
        merged_points.append(UsagePoint(statistics.fmean(times_s), statistics.fmean(means), max(peaks)))
    return merged_points


def _format_coordinates(scale: _ChartScale, points: list[UsagePoint], attribute: str) -> str:
    return " ".join(f"{scale.compute_x(point.time_s)},{scale.compute_y(getattr(point, attribute))}" for point in points)


def _build_step_paths(scale: _ChartScale, changes: list[AmountChange]) -> StepPaths:
    path, is_connected = "", False
    end_times_s = [*(change.time_s for change in changes[1:]), scale.end_s]
    for change, end_s in zip(changes, end_times_s, strict=False):
        if change.amount is not None:
            x, y = scale.compute_x(change.time_s), scale.compute_y(change.amount)
            path += f"{'L' if is_connected else 'M'}{x},{y}H{scale.compute_x(end_s)}"
        is_connected = change.amount is not None
    if not changes or changes[0].amount is None or changes[0].time_s <= scale.start_s:
        return StepPaths(path, "")
    return StepPaths(path, f"M0,{scale.compute_y(changes[0].amount)}H{scale.compute_x(changes[0].time_s)}")


def _build_time_ticks(scale: _ChartScale) -> list[AxisLabel]:
    span_s = scale.end_s - scale.start_s
    fallback_step_s = math.ceil(span_s / 5 / DAY_S) * DAY_S
    step_s = next((candidate_s for candidate_s in _TICK_STEPS_S if span_s / candidate_s <= 5), fallback_step_s)
    time_format = "%H:%M:%S" if step_s < 60 else "%H:%M"
    ticks = (
        AxisLabel(
            scale.compute_x(time_s),
            datetime.fromtimestamp(time_s, UTC).strftime(time_format if time_s % DAY_S else "%d %b"),
        )
        for time_s in range(math.ceil(scale.start_s / step_s) * step_s, int(scale.end_s) + 1, step_s)
    )
    return [tick for tick in ticks if 3 <= tick.position <= 95]


def _build_hover_regions(scale: _ChartScale, series: ResourceSeries, points: list[UsagePoint]) -> list[HoverRegion]:
    edges = [0.0, *(scale.compute_x((left.time_s + right.time_s) / 2) for left, right in pairwise(points)), 100.0]
    return [
        HoverRegion(
            left_edge,
            round(right_edge - left_edge, 2),
            f"{datetime.fromtimestamp(point.time_s, UTC):%d %b %H:%M:%S}: mean "
            f"{format_amount(series.resource, point.mean)}, peak {format_amount(series.resource, point.peak)}",
        )
        for point, (left_edge, right_edge) in zip(points, pairwise(edges), strict=True)
    ]
