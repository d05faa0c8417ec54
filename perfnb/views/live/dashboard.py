"""The live dashboard of a notebook, which leaves a static report behind."""

from __future__ import annotations

from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display

from perfnb.records.record import Record
from perfnb.views import markup, plots, scripts
from perfnb.views.charts import CHARTS
from perfnb.views.live.snapshot import Snapshots
from perfnb.views.report import html


class _Library(anywidget.AnyWidget):
    """A hidden widget that sends BokehJS to the page once per kernel."""

    _esm = "export default {};"
    code = traitlets.Bytes().tag(sync=True)


class _Live(anywidget.AnyWidget):
    _esm = scripts.source("common.js", "live/dashboard.js")
    library = traitlets.Unicode().tag(sync=True)
    skeleton = traitlets.Unicode().tag(sync=True)
    documents = traitlets.Unicode().tag(sync=True)
    snapshot = traitlets.Bytes().tag(sync=True)


_library: _Library | None = None


def _library_id() -> str:
    global _library
    if _library is None or _library.comm is None:  # the user may have closed all widgets
        _library = _Library(code=plots.bokehjs())
    return str(_library.model_id)


def _skeleton() -> str:
    panels = (markup.panel(chart, f'<div data-chart="{chart.key}"></div>') for chart in CHARTS)
    return markup.frame(
        "live",
        '<button class="perfnb-stop jupyter-button mod-danger" title="Interrupt the kernel" '
        'style="float:right;width:auto;height:24px;line-height:24px;border-radius:4px">'
        "Stop</button>",
        f'<div data-part="summary"></div><div>{"".join(panels)}</div>',
        '<div data-part="details"></div>',
    )


class Dashboard:
    """A listener. It runs between steps, on the training thread, so it adds no spikes to them."""

    interval = 0.5

    def __init__(self, is_guest: bool = False) -> None:
        """With `is_guest`, the user's cell may clear its output, so the report is shown last."""
        self._is_guest = is_guest
        self._snapshots = Snapshots()
        self._widgets: list[Any] = []
        self._handle: Any = None

    def update(self, record: Record) -> None:
        if record.step_seconds > 5:  # update less often now, to spare the kernel and browser
            self.interval = 1.0
        snapshot = self._snapshots.take(record)
        if self._widgets:
            self._widgets[0].snapshot = snapshot
            return
        live = _Live(
            library=_library_id(),
            skeleton=_skeleton(),
            documents=plots.documents(),
            snapshot=snapshot,
        )
        box = ipywidgets.VBox([live])
        self._widgets = [live, box, live.layout, box.layout]
        self._handle = display(box, display_id=True)

    def close(self, record: Record) -> None:
        # Front ends never show a widget's fallback, so the output itself has to be replaced.
        try:
            if self._handle is not None and record.kind == "tune":  # its result follows
                self._handle.update({"text/plain": ""}, raw=True)
            elif self._handle is not None:
                bundle = html.bundle(record, self._snapshots.data)
                self._handle.update({"text/plain": ""} if self._is_guest else bundle, raw=True)
                if self._is_guest:
                    display(bundle, raw=True)
        finally:
            for widget in self._widgets:
                widget.close()
            self._widgets, self._handle = [], None
