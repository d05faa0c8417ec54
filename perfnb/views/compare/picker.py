"""The table of stored runs, from which a notebook's user picks what to compare.

The table is plain HTML, and a hidden widget connects it to the kernel, so a saved notebook
shows no dead widget.
"""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import anywidget
import traitlets
from IPython.display import display

from perfnb.analysis.compare.comparison import Comparison
from perfnb.errors import PerfnbError
from perfnb.records import store
from perfnb.views import listing, markup, scripts
from perfnb.views.compare import html

_LIVE_TABLES = 5
"""Older tables are disconnected to free their runs, and then only show the command."""
_HINT = "Trust this notebook, or run this cell again, to pick runs."


class _Link(anywidget.AnyWidget):
    _esm = """
    export default {
      initialize({ model }) {
        const links = (globalThis.perfnbPickers ??= new Map());
        const slot = model.get("slot");
        links.set(slot, model);
        return () => links.delete(slot);
      },
    };
    """
    slot = traitlets.Unicode().tag(sync=True)


_links: deque[_Link] = deque()


def show(
    headers: list[dict[str, Any]],
    sides: Sequence[Any],
    result: Comparison,
    read: Callable[[list[list[str]]], Any],
) -> None:
    """Show the table with `sides` ticked, and under it `result`, which follows the ticks."""
    slot = secrets.token_hex(8)
    link = _Link(slot=slot)
    _links.append(link)
    if len(_links) > _LIVE_TABLES:
        oldest = _links.popleft()
        oldest.layout.close()
        oldest.close()

    data = {"slot": slot, "sides": sides, "runs": [_row(header) for header in headers]}
    hint = f'<div data-part="table" style="{markup.MUTED}">{_HINT}</div>'
    table = markup.frame("picker", hint, scripts.script("compare/picker.js", data))
    display({"text/html": table, "text/plain": "A table of runs to pick from."}, raw=True)
    view = display(html.bundle(result, slot), raw=True, display_id=True)

    def on_pick(_: Any, message: dict[str, Any], __: Any) -> None:
        reply = {"turn": message["turn"]}
        try:
            result._source = read(message["sides"])
            view.update(html.bundle(result, slot), raw=True)
        except PerfnbError as error:
            reply["error"] = str(error)
        link.send(reply)

    link.on_msg(on_pick)


def _row(header: dict[str, Any]) -> dict[str, str]:
    config = header["config"]
    about = [config.get("model"), config.get("data")]
    is_timed = header["kind"] in ("bench", "tune")
    what = f"bench {config['suite']}" if is_timed else " on ".join(filter(None, about))
    return listing.cells(store.summary(header)) | {"what": what}
