"""Charts as Bokeh documents. They are sent once, empty; JavaScript swaps their data."""

from __future__ import annotations

import gzip
import json
from functools import cache
from pathlib import Path
from typing import Any

from bokeh import __version__
from bokeh.embed import json_item
from bokeh.models import (
    BasicTicker,
    ColumnDataSource,
    HoverTool,
    NoOverlap,
    NumeralTickFormatter,
    PrintfTickFormatter,
    Range1d,
)
from bokeh.plotting import figure
from bokeh.settings import settings

from perfnb.views.charts import CHARTS, GREY, Chart, Mark
from perfnb.views.svg import HEIGHT

VERSION = __version__
_OVERLAY_HEIGHT = 270


@cache
def bokehjs() -> bytes:
    """Return the installed BokehJS, gzipped, so that no page needs a CDN."""
    return gzip.compress((Path(settings.bokehjs_path()) / "js" / "bokeh.min.js").read_bytes(), 4)


@cache
def documents() -> str:
    return json.dumps({chart.key: json_item(_plot(chart), theme=None) for chart in CHARTS})


@cache
def comparison_documents() -> dict[str, Any]:
    """Return the plots of a metric, linear and log, and of the distribution of step times."""
    at = "$snap_x{0,0.[00]}: <b>$snap_y{%.5g}</b>"
    plots = {
        "linear": _overlay(at, "linear", "linear"),
        "log": _overlay(at, "linear", "log"),
        "spread": _overlay("$snap_y{0.[0]}% within <b>$snap_x{%.3g} ms</b>", "log", "linear"),
    }
    plots["spread"].xaxis.formatter = PrintfTickFormatter(format="%g ms")
    plots["spread"].xaxis.major_label_policy = NoOverlap(min_distance=8)
    plots["spread"].yaxis.formatter = PrintfTickFormatter(format="%g%%")
    return {key: json_item(plot, theme=None) for key, plot in plots.items()}


def _figure(**options: Any) -> Any:
    """Make a figure with a transparent background and grey axes, which suits any theme."""
    plot: Any = figure(
        name="plot",
        sizing_mode="stretch_width",
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
        min_border_left=46,
        min_border_right=14,
        toolbar_location=None,
        **options,
    )
    for axis in (plot.xaxis, plot.yaxis):
        axis.axis_line_color = axis.major_tick_line_color = axis.minor_tick_line_color = None
        axis.major_tick_out = 0
        axis.major_label_text_color, axis.major_label_text_font_size = GREY, "10.5px"
    plot.xgrid.visible = False
    plot.ygrid.grid_line_color, plot.ygrid.grid_line_alpha = GREY, 0.22
    return plot


def _hover(plot: Any, lines: list[Any], tip: str, **options: Any) -> None:
    tooltips = f'<span style="color:#222">{tip}</span>'
    plot.add_tools(HoverTool(renderers=lines, tooltips=tooltips, **options))


def _overlay(tip: str, x_axis: str, y_axis: str) -> Any:
    plot = _figure(height=_OVERLAY_HEIGHT, tools="box_zoom", x_axis_type=x_axis, y_axis_type=y_axis)
    plot.toolbar.active_drag = plot.tools[0]
    plot.xaxis.formatter = NumeralTickFormatter(format="0,0.[0000]")
    plot.yaxis.formatter = PrintfTickFormatter(format="%.7g")
    plot.x_range.range_padding = 0.03

    def source(name: str) -> ColumnDataSource:
        return ColumnDataSource(data={"x": [], "y": [], "color": [], "label": []}, name=name)

    plot.multi_line("x", "y", source=source("faint"), line_color="color", line_alpha=0.18)
    stroke = {"line_color": "color", "line_width": 1.6, "line_alpha": 0.85, "line_join": "round"}
    lines = plot.multi_line("x", "y", source=source("lines"), **stroke)
    plot.scatter("x", "y", source=source("dots"), size=4, color="color")
    formatters = {name: "printf" for name in ("$snap_x", "$snap_y") if f"{name}{{%" in tip}
    _hover(plot, [lines], f"@label<br>{tip}", formatters=formatters, line_policy="nearest")
    return plot


def _plot(chart: Chart) -> Any:
    ranges = {name: Range1d(start=0, end=1) for name in ("x_range", "y_range")}
    plot = _figure(height=HEIGHT, tools="", **ranges)
    for axis, least_gap in ((plot.xaxis, 1), (plot.yaxis, 0)):
        axis.ticker = BasicTicker(desired_num_ticks=4, min_interval=least_gap)
        axis.formatter = NumeralTickFormatter(format="0,0.[0000]")
    plot.ygrid.ticker = plot.yaxis[0].ticker
    drawn = [_draw(plot, mark) for mark in chart.marks]
    lines = [glyph for glyph, mark in zip(drawn, chart.marks, strict=True) if mark.kind != "area"]
    if lines:
        _hover(plot, lines, "step @x{0,0}: <b>@y{0,0.[0000]}</b>")
    return plot


def _draw(plot: Any, mark: Mark) -> Any:
    source = ColumnDataSource(data={"x": [], "y": []}, name=mark.key)
    if mark.kind == "area":
        return plot.varea("x", 0, "y", source=source, fill_color=mark.color)
    stroke = {"source": source, "line_color": mark.color, "line_width": 1.6}
    if mark.kind == "ring":
        return plot.scatter("x", "y", size=10, fill_color=None, **stroke)
    if mark.kind == "dots":
        plot.scatter("x", "y", size=3, fill_color=mark.color, **stroke)
    return plot.line("x", "y", **stroke)
