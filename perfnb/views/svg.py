"""Draws a chart as a still image, which Bokeh cannot do without a browser."""

from __future__ import annotations

import base64
import html
import math
from typing import Any

import numpy as np

from perfnb.records.rows import Floats
from perfnb.views.charts import GREY, Chart, Mark, Series, y_limits

WIDTH, HEIGHT = 340, 160
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 14, 8, 22


def ticks(low: float, high: float, least_gap: float = 0, most: int = 5) -> list[float]:
    rough = max((high - low) / most, least_gap)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [i * gap for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _label(value: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * unit <= abs(value) < 1e4 * unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:,g}"


def image(chart: Chart, series: Series, last_step: float) -> str:
    return embedded(_draw(chart, series, last_step), f"{chart.title} by step")


def embedded(drawing: str, description: str) -> str:
    """Return an <img> element, because an untrusted notebook strips inline SVG."""
    encoded = base64.b64encode(drawing.encode()).decode()
    return (
        f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{encoded}" '
        'style="width:100%;margin:0;background-color:transparent">'
    )


def _draw(chart: Chart, series: Series, last_step: float) -> str:
    low, high = y_limits(chart, series)
    floor, right = HEIGHT - _BOTTOM, WIDTH - _RIGHT

    def across(x: Floats | float) -> Any:
        return np.interp(x, (0, last_step), (_LEFT, right))

    def up(y: Floats | float) -> Any:
        return np.interp(y, (low, high), (floor, _TOP))

    parts = []
    for y in ticks(low, high):
        parts.append(
            f'<path d="M{_LEFT} {up(y):.1f}H{right}" stroke="{GREY}" stroke-opacity=".22"/>'
            f'<text x="{_LEFT - 6}" y="{up(y) + 3.5:.1f}" text-anchor="end">{_label(y)}</text>'
        )
    for x in ticks(0, last_step, least_gap=1):
        parts.append(
            f'<text x="{across(x):.1f}" y="{floor + 15}" text-anchor="middle">{_label(x)}</text>'
        )
    for mark in chart.marks:
        xs, ys = series[mark.key]
        parts.append(_shape(mark, across(xs), up(np.where(np.isfinite(ys), ys, np.nan)), floor))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'font-family="sans-serif" font-size="10.5" fill="{GREY}">{"".join(parts)}</svg>'
    )


def _shape(mark: Mark, xs: Floats, ys: Floats, floor: float) -> str:
    known = ~np.isnan(ys)
    if not known.any():
        return ""
    after_gap = ~np.concatenate([[False], known[:-1]])
    points = list(zip(xs[known], ys[known], after_gap[known], strict=True))
    path = "".join(f"{'M' if jump else 'L'}{x:.1f} {y:.1f}" for x, y, jump in points)
    if mark.kind == "area":
        return f'<path d="{path}V{floor}H{points[0][0]:.1f}Z" fill="{mark.color}"/>'
    stroke = f'fill="none" stroke="{mark.color}" stroke-width="1.6" stroke-linejoin="round"'
    circles = [f'<circle cx="{x:.1f}" cy="{y:.1f}"' for x, y, _ in points]
    if mark.kind == "ring":
        return "".join(f'{circle} r="5" {stroke}/>' for circle in circles)
    dotted = len(points) == 1 or (mark.kind == "dots" and len(points) <= 60)
    dots = "".join(f'{circle} r="2.3" fill="{mark.color}"/>' for circle in circles)
    return f'<path d="{path}" {stroke}/>' + dots * dotted
