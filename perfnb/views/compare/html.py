"""A comparison as HTML. It is readable without scripts, and interactive without a kernel."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.curves import STEP_TIME
from perfnb.analysis.compare.run_groups import Group, Study
from perfnb.analysis.compare.run_summary import PERCENTS, RunSummary
from perfnb.records.record import Record
from perfnb.records.rows import Floats
from perfnb.views import markup, scripts, svg
from perfnb.views.bench import results
from perfnb.views.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Chart, Mark
from perfnb.views.compare import sections, tables, text
from perfnb.views.compare.sections import Colors

_COLORS = (BLUE, ORANGE, GREEN, PURPLE, "#d667b0", "#35b5c9", "#c9a227", RED, "#a5785a", GREY)
_RUNS_DRAWN = 10
"""The curves show this many of the newest runs of each group."""
_BASELINES = 10
"""With more groups than this, the page does not carry the tables for every choice of baseline."""


def bundle(comparison: Comparison, slot: str = "") -> dict[str, str]:
    """Return a notebook output, which takes over the plot settings of the last one in `slot`."""
    source = comparison._source
    if isinstance(source, Record):
        return results.bundle(source, comparison._margin)
    shown = render(source, slot, in_notebook=True)
    return {"text/html": shown, "text/plain": text.as_text(source)}


def page(comparison: Comparison) -> str:
    source = comparison._source
    if isinstance(source, Record):
        return markup.page_head(source.name) + results.html(source, comparison._margin)
    return markup.page_head(tables.title(source)) + render(source)


def render(study: Study, slot: str = "", in_notebook: bool = False) -> str:
    colors = dict(zip(study.groups, itertools.cycle(_COLORS)))
    drawn = [(g, run) for g in study.groups for run in g.runs[-_RUNS_DRAWN:] if run.curves]
    baselines = [g for g in study.others if g.counted] if len(study.groups) <= _BASELINES else []
    views = {}
    for group in (study.baseline, *baselines):
        top = sections.top(against := study.against(group), colors, in_notebook)
        views[group] = {"top": top, "waterfalls": sections.waterfalls(against, colors)}
    names = dict.fromkeys(name for _, run in drawn for name in run.curves)
    metrics = sorted(names, key=lambda name: name not in ("train/loss", "loss"))  # the loss first
    data: dict[str, Any] = {
        "slot": slot,
        "opening": markup.page_head(tables.title(study)),
        "baselines": [{"name": group.name, **parts} for group, parts in views.items()],
        "groups": [{"name": group.name, "color": colors[group]} for group in study.groups],
        "metrics": metrics,
        "percents": PERCENTS.tolist(),
        "runs": [_plotted(run, study.groups.index(group)) for group, run in drawn],
    }
    library, charts = b"", ""
    if drawn:
        from perfnb.views import plots  # Bokeh is slow to import, and benchmarks have no curves

        library, data["documents"] = plots.bokehjs(), plots.comparison_documents()
        data["version"] = plots.VERSION
        capped = any(len(group.runs) > _RUNS_DRAWN for group in study.groups)
        detail = f"the newest {_RUNS_DRAWN} runs of each" if capped else "a line for each run"
        stills = (_still(m, drawn, colors) for m in dict.fromkeys([metrics[0], STEP_TIME]))
        charts = sections.heading("Curves", detail)
        charts += f'<div data-part="charts">{sections.halves(*stills)}</div>'
    return markup.frame(
        "comparison",
        '<div data-part="tools"></div>',
        f'<div data-part="top">{views[study.baseline]["top"]}</div>',
        charts,
        f'<div data-part="waterfalls">{views[study.baseline]["waterfalls"]}</div>',
        sections.details(study, colors),
        scripts.script("compare/comparison.js", data, library),
    )


def _listed(values: Floats) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values.tolist()]


def _plotted(run: RunSummary, group: int) -> dict[str, Any]:
    curves = {}
    for name, curve in run.curves.items():
        columns = {key: getattr(curve, key) for key in ("step", "samples", "seconds", "value")}
        columns |= zip(("low", "high"), curve.extremes or (), strict=False)
        curves[name] = {key: _listed(values) for key, values in columns.items()}
    times = None if run.step_times is None else _listed(1e3 * run.step_times)
    label = run.id if run.status == "finished" else f"{run.id}, {run.status}"
    return {"label": label, "group": group, "curves": curves, "times": times}


def _still(metric: str, drawn: list[tuple[Group, RunSummary]], colors: Colors) -> str:
    """Draw the image that an untrusted notebook shows in place of a plot."""
    having = [(group, run) for group, run in drawn if metric in run.curves]
    if not having:
        return ""
    # The first step can take many times as long as the others, and would flatten them.
    start = int(metric == STEP_TIME and all(run.steps > 4 for _, run in having))
    curves = {run.id: run.curves[metric] for _, run in having}
    series = {key: (curve.step[start:], curve.value[start:]) for key, curve in curves.items()}
    chart = Chart(metric, metric, tuple(Mark(run.id, "", colors[group]) for group, run in having))
    last = max(float(np.max(curve.step, initial=1)) for curve in curves.values())
    caption = f"<div>{markup.text(metric)} {markup.muted('by step')}</div>"
    return caption + svg.image(chart, series, last)
