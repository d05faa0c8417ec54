"""The live charts as Bokeh documents. They are sent once, empty; JavaScript swaps their data."""

from __future__ import annotations

import gzip
import json
from functools import cache
from pathlib import Path
from typing import Any

from bokeh.embed import json_item
from bokeh.models import BasicTicker, ColumnDataSource, HoverTool, NumeralTickFormatter, Range1d
from bokeh.plotting import figure
from bokeh.settings import settings

from perfnb.views.charts import CHARTS, GREY, Chart, Mark
from perfnb.views.svg import HEIGHT


@cache
def bokehjs() -> bytes:
    """The installed BokehJS, gzipped, so that no page needs a CDN."""
    return gzip.compress((Path(settings.bokehjs_path()) / "js" / "bokeh.min.js").read_bytes(), 4)


@cache
def documents() -> str:
    return json.dumps({chart.key: json_item(_plot(chart), theme=None) for chart in CHARTS})


def _plot(chart: Chart) -> Any:
    plot: Any = figure(
        name="plot",
        height=HEIGHT,
        sizing_mode="stretch_width",
        tools="",
        toolbar_location=None,
        x_range=Range1d(start=0, end=1),
        y_range=Range1d(start=0, end=1),
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
        min_border_left=46,
        min_border_right=14,
    )
    for axis, least_gap in ((plot.xaxis, 1), (plot.yaxis, 0)):
        axis.axis_line_color = axis.major_tick_line_color = axis.minor_tick_line_color = None
        axis.major_tick_out = 0
        axis.major_label_text_color, axis.major_label_text_font_size = GREY, "10.5px"
        axis.ticker = BasicTicker(desired_num_ticks=4, min_interval=least_gap)
        axis.formatter = NumeralTickFormatter(format="0,0.[0000]")
    plot.xgrid.visible = False
    plot.ygrid.grid_line_color, plot.ygrid.grid_line_alpha = GREY, 0.22
    plot.ygrid.ticker = plot.yaxis[0].ticker
    drawn = [_draw(plot, mark) for mark in chart.marks]
    lines = [glyph for glyph, mark in zip(drawn, chart.marks, strict=True) if mark.kind != "area"]
    if lines:
        tips = '<span style="color:#222">step @x{0,0}: <b>@y{0,0.[0000]}</b></span>'
        plot.add_tools(HoverTool(renderers=lines, tooltips=tips))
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
