"""A run's report as HTML, which can be read with no kernel, network or scripts."""

from __future__ import annotations

from perfnb.records.record import Record
from perfnb.views import markup, svg, units
from perfnb.views.charts import CHARTS, ChartData, x_limit
from perfnb.views.headlines import Headlines
from perfnb.views.report import explorer
from perfnb.views.report.text import as_text


def bundle(record: Record, data: ChartData | None = None) -> dict[str, str]:
    """Return the report as a notebook output, with plain text for front ends that show no HTML."""
    return {"text/html": render(record, data), "text/plain": as_text(record)}


def render(record: Record, data: ChartData | None = None) -> str:
    """Pass the dashboard's `data` to avoid reading the whole record again."""
    series = (data or ChartData()).series(record)
    panels = [
        markup.panel(chart, svg.image(chart, series, x_limit(record)))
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
            f"{markup.text(name)} {markup.muted(line)}</div>"
        )
    heading = '<div style="margin-top:8px"><b>Last epoch</b></div>'
    return heading + "".join(lines) if lines else ""
