"""The view of a comparison: whole without scripts, and interactive with them but with no kernel."""

from __future__ import annotations

import base64
import html
import itertools
import math
from typing import Any

import numpy as np

from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.curves import STEP_TIME
from perfnb.analysis.compare.digest import PERCENTS, Digest
from perfnb.analysis.compare.study import Group, Study
from perfnb.records.record import Record
from perfnb.records.rows import Floats
from perfnb.views import markup, scripts, svg
from perfnb.views.bench import results
from perfnb.views.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Chart, Mark
from perfnb.views.compare import html as comparison_markup
from perfnb.views.compare import text
from perfnb.views.compare.html import Colors

_COLORS = (BLUE, ORANGE, GREEN, PURPLE, "#d667b0", "#35b5c9", "#c9a227", RED, "#a5785a", GREY)
_RUNS_DRAWN = 10
"""Of each group, the newest."""
_BASELINES = 10
"""With more groups than this, the page does not carry the tables for every choice of baseline."""
_PAGE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
    'content="width=device-width"><meta name="color-scheme" content="light dark">'
    '<title>{title}</title><body style="max-width:1110px;margin:24px auto">'
)


def bundle(comparison: Comparison, slot: str = "") -> dict[str, str]:
    """A notebook output. A view replaces the one before it in the same `slot`."""
    source = comparison._source
    if isinstance(source, Record):
        return results.bundle(source, comparison._margin)
    shown = render(source, slot, in_notebook=True)
    return {"text/html": shown, "text/plain": text.as_text(source)}


def page(comparison: Comparison) -> str:
    source = comparison._source
    if isinstance(source, Record):
        return _opening(source.name) + results.html(source, comparison._margin)
    return _opening(text.title(source)) + render(source)


def _opening(title: str) -> str:
    return _PAGE.format(title=html.escape(title))


def render(study: Study, slot: str = "", in_notebook: bool = False) -> str:
    colors = dict(zip(study.groups, itertools.cycle(_COLORS)))
    drawn = [(g, run) for g in study.groups for run in g.runs[-_RUNS_DRAWN:] if run.curves]
    baselines = [g for g in study.others if g.counted] if len(study.groups) <= _BASELINES else []
    views = {
        group: _by_baseline(study.against(group), colors, in_notebook)
        for group in [study.baseline, *baselines]
    }
    metrics = _metrics([run for _, run in drawn])
    data: dict[str, Any] = {
        "slot": slot,
        "opening": _opening(text.title(study)),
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
        charts = comparison_markup.heading("Curves", detail)
        charts += f'<div data-part="charts">{comparison_markup.halves(*stills)}</div>'
    return markup.frame(
        "comparison",
        '<div data-part="tools"></div>',
        f'<div data-part="top">{views[study.baseline]["top"]}</div>',
        charts,
        f'<div data-part="waterfalls">{views[study.baseline]["waterfalls"]}</div>',
        comparison_markup.details(study, colors),
        scripts.script("comparison.js", data, library),
    )


def _by_baseline(study: Study, colors: Colors, in_notebook: bool) -> dict[str, str]:
    return {
        "top": comparison_markup.top(study, colors, in_notebook),
        "waterfalls": comparison_markup.waterfalls(study, colors),
    }


def _metrics(runs: list[Digest]) -> list[str]:
    """The training loss first, where there is one."""
    names = dict.fromkeys(name for run in runs for name in run.curves)
    return sorted(names, key=lambda name: name not in ("train/loss", "loss"))


def _listed(values: Floats) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values.tolist()]


def _plotted(run: Digest, group: int) -> dict[str, Any]:
    curves = {}
    for name, curve in run.curves.items():
        columns = {key: getattr(curve, key) for key in ("step", "samples", "seconds", "value")}
        columns |= zip(("low", "high"), curve.extremes or (), strict=False)
        curves[name] = {key: _listed(values) for key, values in columns.items()}
    times = None if run.step_times is None else _listed(1e3 * run.step_times)
    label = run.id if run.status == "finished" else f"{run.id}, {run.status}"
    return {"label": label, "group": group, "curves": curves, "times": times}


def _still(metric: str, drawn: list[tuple[Group, Digest]], colors: Colors) -> str:
    """What an untrusted notebook shows in place of the plots."""
    having = [(group, run) for group, run in drawn if metric in run.curves]
    if not having:
        return ""
    # The first step can take many times as long as the others, and would flatten them.
    start = int(metric == STEP_TIME and all(run.steps > 4 for _, run in having))
    curves = {run.id: run.curves[metric] for _, run in having}
    series = {key: (curve.step[start:], curve.value[start:]) for key, curve in curves.items()}
    chart = Chart(metric, metric, tuple(Mark(run.id, "", colors[group]) for group, run in having))
    last = max(float(np.max(curve.step, initial=1)) for curve in curves.values())
    encoded = base64.b64encode(svg.draw(chart, series, last).encode()).decode()
    return (
        f'<div>{markup.text(metric)} <span style="{markup.MUTED}">by step</span></div>'
        f'<img alt="{html.escape(metric)} by step" src="data:image/svg+xml;base64,{encoded}" '
        'style="width:100%;margin:0;background-color:transparent">'
    )
