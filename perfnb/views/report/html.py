"""The static report: HTML that needs no kernel or network, and no script to be read."""

from __future__ import annotations

import base64

from perfnb.records.record import Record
from perfnb.views import markup, svg, terminal, units
from perfnb.views.charts import CHARTS, Chart, ChartData, Series, x_limit
from perfnb.views.headlines import Headlines
from perfnb.views.report import explorer


def bundle(record: Record, data: ChartData | None = None) -> dict[str, str]:
    """The report as a notebook output, with plain text for front ends that show no HTML."""
    return {"text/html": render(record, data), "text/plain": terminal.as_text(record)}


def render(record: Record, data: ChartData | None = None) -> str:
    """`data`, if it has been following this record, saves reading it all again."""
    series = (data or ChartData()).series(record)
    panels = [
        markup.panel(chart, _image(chart, series, x_limit(record)))
        for chart in CHARTS
        if record.steps and any(len(series[mark.key][0]) for mark in chart.marks)
    ]
    return markup.frame(
        "report",
        markup.summary(record, Headlines().tiles(record)),
        explorer.findings(record),
        f"<div>{''.join(panels)}</div>",
        markup.details(record),
        _meters(record),
        explorer.render(record),
    )


def _image(chart: Chart, series: Series, last_step: float) -> str:
    # An untrusted notebook strips inline SVG, but shows an image with a data URI.
    encoded = base64.b64encode(svg.draw(chart, series, last_step).encode()).decode()
    return (
        f'<img alt="{chart.title} by step" src="data:image/svg+xml;base64,{encoded}" '
        'style="width:100%;margin:0;background-color:transparent">'
    )


def _meters(record: Record) -> str:
    last = {name: value for name, value, _, _ in record.phase_means()}
    lines = []
    for name, value in last.items():
        best = record.bests.get(name)
        line = units.metric(name, value, best.value if best else 0)
        if best:
            line += f", best {units.metric(name, best.value)} in epoch {best.epoch}"
        lines.append(
            '<div style="display:inline-block;width:33.3%;min-width:280px">'
            f'{markup.text(name)} <span style="{markup.MUTED}">{line}</span></div>'
        )
    heading = '<div style="margin-top:8px"><b>Last epoch</b></div>'
    return heading + "".join(lines) if lines else ""
