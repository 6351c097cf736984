"""Plots usage and requests as a standalone SVG: the sum of all containers, then the largest containers."""

from collections.abc import Mapping
from itertools import cycle
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from trimtab.analysis.backtest.timeline import WARM_UP_HOURS, BacktestTimeline
from trimtab.sizing.algorithm import CPU, MEMORY
from trimtab.sizing.table import FloatArray, IntArray
from trimtab.units import format_rounded_memory

_MAX_PLOTTED_SERIES = 4
_PANEL_WIDTH, _PANEL_HEIGHT = 520, 120  # Of a panel's drawing area.
_LEFT_MARGIN, _TOP_MARGIN, _ROW_GAP = 64, 64, 56
_USAGE_COLOUR = "#c9ced6"
_METHOD_COLOURS = ("#0072b2", "#d55e00", "#009e73")  # Distinct under colour blindness too.
_MAX_NAME_LENGTH = 60


def render_plot(timeline: BacktestTimeline, requests: Mapping[str, IntArray]) -> str:
    """Return the SVG. `requests` maps each method to its requests, as [series, scored hour, resource]."""
    peaks = np.zeros((len(timeline.keys), len(timeline.scored_hours), 2))
    for resource in (CPU, MEMORY):
        series, hours, amounts = timeline.get_scored_samples(resource)
        np.maximum.at(peaks.reshape(-1), np.ravel_multi_index((series, hours, resource), peaks.shape), amounts)
    series_names = timeline.get_series_names()
    largest_series = np.argsort(-peaks[..., CPU].sum(axis=1), kind="stable")[:_MAX_PLOTTED_SERIES].tolist()
    panel_rows = [(f"All {len(series_names):,}, one replica each", slice(None))] if len(series_names) > 1 else []
    panel_rows += [(series_names[series], slice(series, series + 1)) for series in largest_series]

    width, height = (
        2 * (_LEFT_MARGIN + _PANEL_WIDTH) + 16,
        _TOP_MARGIN + len(panel_rows) * (_PANEL_HEIGHT + _ROW_GAP) - 24,
    )
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}", role="img")
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12", "fill": "#222"}
    _add_element(svg, "title", "Hourly peak usage against the requests in force")
    _add_element(svg, "rect", width=width, height=height, fill="#fff")
    colours = dict(zip(requests, cycle(_METHOD_COLOURS)))
    for index, (label, colour) in enumerate({"hourly peak usage": _USAGE_COLOUR, **colours}.items()):
        _add_element(svg, "rect", x=_LEFT_MARGIN + 150 * index, y=14, width=14, height=10, fill=colour)
        _add_element(svg, "text", label, x=_LEFT_MARGIN + 150 * index + 20, y=23)
    for index, (name, series_slice) in enumerate(panel_rows):
        for resource in (CPU, MEMORY):
            origin = (
                _LEFT_MARGIN + resource * (_LEFT_MARGIN + _PANEL_WIDTH),
                _TOP_MARGIN + index * (_PANEL_HEIGHT + _ROW_GAP),
            )
            panel = _add_element(svg, "g", transform=f"translate{origin}")
            lines = {
                colours[method]: method_requests[series_slice, :, resource].sum(axis=0)
                for method, method_requests in requests.items()
            }
            _draw_panel(panel, name, resource, peaks[series_slice, :, resource].sum(axis=0), lines)
    return tostring(svg, encoding="unicode") + "\n"


def _draw_panel(panel: Element, name: str, resource: int, usage: FloatArray, lines: Mapping[str, IntArray]) -> None:
    y_max = max(usage.max(), *(line.max() for line in lines.values()), 1)
    title = "".join(character if character.isprintable() else "?" for character in name[:_MAX_NAME_LENGTH])
    _add_element(panel, "text", f"{title}: {('CPU cores', 'memory')[resource]}", y=-10, font_weight="bold")
    for fraction in (0, 0.5, 1):
        y = _PANEL_HEIGHT * (1 - fraction)
        label = format_rounded_memory(y_max * fraction) if resource else f"{y_max * fraction / 1000:.3g}"
        _add_element(panel, "path", d=f"M0 {y}H{_PANEL_WIDTH}", stroke="#e6e8ec")
        _add_element(panel, "text", label, x=-6, y=y + 4, text_anchor="end")
    day_count = len(usage) // 24
    for day in range(0, day_count, day_count // 8 + 1):
        _add_element(
            panel,
            "text",
            f"day {day + WARM_UP_HOURS // 24 + 1}",
            x=round(_PANEL_WIDTH * day / day_count),
            y=_PANEL_HEIGHT + 16,
        )
    _add_element(panel, "path", d=f"{_build_step_path(usage / y_max)}V{_PANEL_HEIGHT}H0Z", fill=_USAGE_COLOUR)
    for colour, line in reversed(list(lines.items())):
        _add_element(panel, "path", d=_build_step_path(line / y_max), fill="none", stroke=colour, stroke_width=1.2)


def _build_step_path(fractions: FloatArray) -> str:
    heights = (_PANEL_HEIGHT * (1 - fractions)).round(1)
    change_hours = np.flatnonzero(np.diff(heights)) + 1
    segments = "".join(f"H{_PANEL_WIDTH * hour / len(fractions):.1f}V{heights[hour]}" for hour in change_hours.tolist())
    return f"M0 {heights[0]}{segments}H{_PANEL_WIDTH}"


def _add_element(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    element.text = text
    return element
