"""A run's report as HTML, which can be read with no kernel, network or scripts."""

from __future__ import annotations

from perfnb.records.record import Record
from perfnb.records.trace_summary import TraceSummary
from perfnb.views import gpu, layout, markup, offers, svg, units
from perfnb.views.charts import CHARTS, GPU_CHARTS, ChartData, x_limit
from perfnb.views.headlines import Headlines
from perfnb.views.report import explorer
from perfnb.views.report.text import as_text


def bundle(record: Record, data: ChartData | None = None) -> dict[str, str]:
    """Return the report as a notebook output, with plain text for front ends that show no HTML."""
    return {
        "text/html": render(record, data, offers.origin_of(record)),
        "text/plain": as_text(record),
    }


def render(
    record: Record, data: ChartData | None = None, origin: offers.Origin | None = None
) -> str:
    """Pass the dashboard's `data` to avoid reading the whole record again."""
    series = (data or ChartData()).series(record)
    panels = [
        markup.panel(chart, svg.image(chart, series, x_limit(record)), markup.legend(chart, series))
        for chart in (() if record.kind == "trace" else (*CHARTS, *GPU_CHARTS))
        if record.steps and any(len(series[mark.key][0]) for mark in chart.marks)
    ]
    return markup.frame(
        "report",
        markup.summary(record, Headlines().tiles(record)),
        explorer.findings(record),
        _next_steps(record, origin) if origin else "",
        "" if record.trace is None else _trace(record.trace),
        f"<div>{''.join(panels)}</div>",
        markup.details(record),
        _meters(record),
        explorer.render(record),
    )


def _next_steps(record: Record, origin: offers.Origin) -> str:
    return "".join(
        f'<div style="margin-bottom:8px"><b>{markup.text(title)}</b>'
        f"{markup.code(line, origin.cell(line))}</div>"
        for title, line in origin.lines(record)
    )


def _trace(summary: TraceSummary) -> str:
    def legend(colors: dict[str, str], labels: dict[str, str]) -> str:
        keys = "".join(markup.key(colors[kind], label) for kind, label in labels.items())
        return f'<div style="font-size:11px;margin-bottom:8px">{keys}</div>'

    parts = []
    if shares := summary.shares():
        labels = {k: f"{gpu.SHARE_LABELS[k]} {s:.1%}" for k, s in shares.items() if s >= 0.0005}
        bar = markup.bar(shares, gpu.SHARE_COLORS)
        parts += [
            "<div><b>Where the GPU's time went</b></div>",
            f'<div style="height:12px;margin:4px 0">{bar}</div>',
            legend(gpu.SHARE_COLORS, labels),
        ]
    if lanes := summary.picture.get("lanes"):
        drawn = {
            kind for lane in lanes if gpu.colors_of(lane) is gpu.WORK_COLORS for kind in lanes[lane]
        }
        labels = {
            kind: gpu.WORK_LABELS.get(kind, kind) for kind in gpu.WORK_COLORS if kind in drawn
        }
        about = "kernels by the phase that launched them, and idle time in the colours above"
        parts += [
            markup.captioned("Timeline", about if shares else "the training thread's phases"),
            '<div style="overflow:auto"><div style="min-width:780px">',
            svg.embedded(gpu.draw_lanes(summary), "What the host and the GPU did over time"),
            "</div></div>",
            legend(gpu.WORK_COLORS, labels),
        ]
    return f'<div class="perfnb-trace">{"".join(parts)}</div>'


def _meters(record: Record) -> str:
    last = {name: value for name, value, _, _ in record.phase_means()}
    lines = []
    for name, value in last.items():
        best = record.bests.get(name)
        line = units.metric(name, value, best.value if best else 0)
        if best:
            line += f", best {units.metric(name, best.value)} in epoch {best.epoch}"
        lines.append(
            f'<div style="{layout.column(3, 300)}">{markup.text(name)} {markup.muted(line)}</div>'
        )
    heading = '<div style="margin-top:8px"><b>Last epoch</b></div>'
    return heading + "".join(lines) if lines else ""
