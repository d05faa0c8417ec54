"""The live dashboard of a notebook, which leaves a static report behind."""

from __future__ import annotations

import time
from contextlib import ExitStack
from typing import Any

import traitlets
from IPython import get_ipython
from IPython.display import display

from perfnb.records.record import Record
from perfnb.views import markup, plots, scripts
from perfnb.views.charts import CHARTS
from perfnb.views.live.pinning import pinned
from perfnb.views.live.slot import BLANK, Slot, SlotWidget
from perfnb.views.live.snapshot import Snapshots
from perfnb.views.report import html

_RENEWAL_SECONDS = 3.0, 30.0
"""The least and the most time between widgets. Between those, it is a quarter of the run so far."""


class _Live(SlotWidget):
    """All that a page needs to draw the dashboard, BokehJS included."""

    _esm = scripts.source("common.js", "live/slot.js", "live/dashboard.js")
    library = traitlets.Bytes().tag(sync=True)
    version = traitlets.Unicode(plots.VERSION).tag(sync=True)
    skeleton = traitlets.Unicode().tag(sync=True)
    documents = traitlets.Unicode().tag(sync=True)
    snapshot = traitlets.Bytes().tag(sync=True)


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
    """A listener. It runs between steps, on the training thread, so it adds no spikes to them.

    A reloaded page cannot ask a busy kernel for its widgets, but it does hear of new ones. So the
    widget is replaced from time to time, and the page picks up the run from the next.
    """

    interval = 0.5

    def __init__(self, is_guest: bool = False) -> None:
        """With `is_guest`, the user's cell has output of its own, so the report is shown last."""
        self._is_guest = is_guest
        self._snapshots = Snapshots()
        self._slot = Slot()
        self._pin = ExitStack()
        self._widgets: list[_Live] = []
        self._renew_at = 0.0

    def update(self, record: Record) -> None:
        if record.step_seconds > 5:  # update less often now, to spare the kernel and browser
            self.interval = 1.0
        snapshot = self._snapshots.take(record)
        if not self._widgets:
            shell: Any = get_ipython()
            self._pin.enter_context(pinned(shell.display_pub.session, self._slot.key))
            code = f"import perfnb; perfnb.show({record.id!r})"
            note = f"If this page loses the run, `{code}` shows its report."
            self._slot.show(self._open_widget(snapshot, record.wall), note)
            return
        while len(self._widgets) > 1:  # the page has had an interval to start the newer one
            self._widgets.pop(0).discard()
        if self._slot.takes_any_widget and time.monotonic() >= self._renew_at:
            self._open_widget(snapshot, record.wall)
        else:
            self._widgets[-1].snapshot = snapshot

    def _open_widget(self, snapshot: bytes, seconds_run: float) -> _Live:
        least, most = _RENEWAL_SECONDS
        self._renew_at = time.monotonic() + min(most, max(least, seconds_run / 4))
        widget = _Live(
            slot=self._slot.key,
            library=plots.bokehjs(),
            skeleton=_skeleton(),
            documents=plots.documents(),
            snapshot=snapshot,
        )
        self._widgets.append(widget)
        return widget

    def close(self, record: Record) -> None:
        self._pin.close()
        if not self._widgets:
            return
        try:
            snapshot = self._snapshots.take(record)  # the outputs below miss a reloaded page
            for widget in self._widgets:
                widget.snapshot = snapshot
            if record.kind == "tune":  # its result follows
                self._slot.replace(BLANK)
                return
            bundle = html.bundle(record, self._snapshots.data)
            self._slot.replace(BLANK if self._is_guest else bundle)
            if self._is_guest:
                display(bundle, raw=True)
        finally:
            while self._widgets:
                self._widgets.pop().discard()
