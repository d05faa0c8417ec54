"""Picks the notebook or the terminal, and sees that a run is displayed once."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

from perfnb.records.run import Run

if TYPE_CHECKING:
    from perfnb.profiling.recorder import Listener

_shown_by: weakref.WeakKeyDictionary[Run, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def notebook() -> Any:
    """The IPython shell, if this is a Jupyter kernel. It never imports IPython."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


def live_view() -> Listener:
    if notebook() is not None:
        from perfnb.views.dashboard import Dashboard

        return Dashboard()
    from perfnb.views.terminal import TerminalView

    return TerminalView()


def show(run: Run) -> None:
    if notebook() is not None:
        from IPython.display import display

        from perfnb.views import report

        display(report.bundle(run._record), raw=True)
    else:
        from perfnb.views import terminal

        terminal.console().print(terminal.summary(run._record))


def as_result(run: Run, shown: bool) -> Run:
    """Have `run` display as its report, except as the value of the cell that has just shown it."""
    shell = notebook()
    if shell is not None:
        shell.display_formatter.ipython_display_formatter.for_type(Run, _display)
        if shown and shell.displayhook.exec_result is not None:
            _shown_by[run] = weakref.ref(shell.displayhook.exec_result)
    return run


def _display(run: Run) -> None:
    hook, cell = notebook().displayhook, _shown_by.get(run)
    is_cell_value = hook.msg is not None  # and not an explicit display(run)
    if not (is_cell_value and cell is not None and cell() is hook.exec_result):
        show(run)
