"""Shows the progress of trials, and the result of `tune`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

from perfnb.analysis.tuning import Tuning
from perfnb.api import screen
from perfnb.benchmarks.engine import Report


@contextmanager
def progress(title: str, display: bool) -> Iterator[Report]:
    """The bar is gone when the block ends, and the result takes its place."""
    if not display:
        yield lambda done, activity: None
        return
    from perfnb.views.trial_bar import NotebookBar, TerminalBar

    with closing((TerminalBar if screen.notebook() is None else NotebookBar)(title)) as bar:
        yield bar.show


def show_tuning(result: Tuning) -> None:
    from perfnb.views import tuning

    if screen.notebook() is None:
        tuning.print_summary(result)
    else:
        from IPython.display import display

        display(tuning.bundle(result), raw=True)


def as_tuning(result: Tuning, display: bool) -> Tuning:
    """As `screen.as_result`, and it shows `result` first."""
    if display:
        show_tuning(result)
    if (shell := screen.notebook()) is not None:
        shell.display_formatter.ipython_display_formatter.for_type(Tuning, _display)
        if display and shell.displayhook.exec_result is not None:
            screen._shown_by[result] = weakref.ref(shell.displayhook.exec_result)
    return result


def _display(result: Tuning) -> None:
    hook, cell = screen.notebook().displayhook, screen._shown_by.get(result)
    if hook.msg is None or cell is None or cell() is not hook.exec_result:
        show_tuning(result)
