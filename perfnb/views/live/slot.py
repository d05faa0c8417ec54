"""The place in a cell's output of a view that talks with the kernel. slot.js is the other half.

A widget's own output shows only an error once its model is lost, as after a reload. So the output
is a note in plain HTML, and the widget draws above the note. JupyterLab runs a widget's code as
soon as the kernel opens it. Colab does so only in the frame where the widget is displayed, so in
every front end but JupyterLab it is displayed as well. It draws in that output if it finds no note.
"""

from __future__ import annotations

import secrets
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display, update_display

from perfnb.views import markup

BLANK = {"text/plain": ""}


class SlotWidget(anywidget.AnyWidget):
    slot = traitlets.Unicode().tag(sync=True)

    def discard(self) -> None:
        self.layout.close()
        self.close()


def _is_jupyterlab() -> bool:
    """Whether JupyterLab sent the running cell. Its requests list the cells that were deleted."""
    shell: Any = get_ipython()
    return "deletedCells" in (shell.get_parent().get("metadata") or {})


class Slot:
    def __init__(self) -> None:
        self.key = f"perfnb-slot-{secrets.token_hex(8)}"
        self.takes_any_widget = _is_jupyterlab()
        """Whether a widget that was never displayed can draw here."""
        self._view_id = f"{self.key}-view"

    def show(self, widget: SlotWidget, note: str) -> None:
        """`note` must stay true when the view is gone. Text between backticks is shown as code."""
        if not self.takes_any_widget:
            data, metadata = widget._repr_mimebundle_()  # ipywidgets 7 would drop a display id
            display(data, metadata=metadata, raw=True, display_id=self._view_id)
        parts = [markup.text(part) for part in note.split("`")]
        parts[1::2] = [f"<code>{part}</code>" for part in parts[1::2]]
        line = f'<div style="{markup.MUTED};font-size:12px;margin-top:4px">{"".join(parts)}</div>'
        bundle = {"text/html": f'<div class="{self.key}">{line}</div>', "text/plain": note}
        display(bundle, raw=True, display_id=self.key)

    def replace(self, bundle: dict[str, str]) -> None:
        if not self.takes_any_widget:
            update_display(BLANK, raw=True, display_id=self._view_id)
        update_display(bundle, raw=True, display_id=self.key)
