"""The table of stored runs, from which a notebook's user picks what to compare."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import traitlets
from IPython.display import display

from perfnb.analysis.compare.comparison import Comparison
from perfnb.errors import PerfnbError
from perfnb.records import store
from perfnb.views import listing, markup, scripts
from perfnb.views.compare import html
from perfnb.views.live.slot import Slot, SlotWidget

_LIVE_TABLES = 5
"""Older tables are closed, to free their runs."""
_NOTE = "The table of runs is inactive. Run this cell again to pick others."


class _Table(SlotWidget):
    _esm = scripts.source("common.js", "live/slot.js", "compare/picker.js")
    frame = traitlets.Unicode(markup.frame("picker")).tag(sync=True)
    runs: Any = traitlets.List().tag(sync=True)
    sides: Any = traitlets.List().tag(sync=True)
    is_new = traitlets.Bool().tag(sync=True, to_json=lambda _, table: table.comm is None)
    """True in the message that opens the widget, and false for a page that asks for it later."""


_tables: deque[_Table] = deque()


def show(
    headers: list[dict[str, Any]],
    sides: Sequence[Any],
    result: Comparison,
    read: Callable[[list[list[str]]], Any],
) -> None:
    """Show the table with `sides` ticked, and under it `result`, which follows the ticks."""
    slot = Slot()
    table = _Table(slot=slot.key, sides=list(sides), runs=[_row(header) for header in headers])
    _tables.append(table)
    if len(_tables) > _LIVE_TABLES:
        _tables.popleft().discard()
    slot.show(table, _NOTE)
    view = display(html.bundle(result, slot.key), raw=True, display_id=True)

    def on_pick(_: Any, message: dict[str, Any], __: Any) -> None:
        reply = {"turn": message["turn"]}
        try:
            result._source = read(message["sides"])
            view.update(html.bundle(result, slot.key), raw=True)
        except PerfnbError as error:
            reply["error"] = str(error)
        table.send(reply)

    table.on_msg(on_pick)


def _row(header: dict[str, Any]) -> dict[str, str]:
    config = header["config"]
    about = [config.get("model"), config.get("data")]
    is_timed = header["kind"] in ("bench", "tune")
    what = f"bench {config['suite']}" if is_timed else " on ".join(filter(None, about))
    return listing.cells(store.summary(header)) | {"what": what}
