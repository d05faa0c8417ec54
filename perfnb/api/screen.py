"""Picks the notebook or the terminal, and sees that a result is displayed once."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.rounds import is_benchmark
from perfnb.analysis.compare.tune_result import Tuning
from perfnb.records.record import Record
from perfnb.records.run import Run

if TYPE_CHECKING:
    from perfnb.recording.recorder import Listener

Result = TypeVar("Result", Run, Comparison, Tuning)

_shown_by: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def notebook() -> Any:
    """The IPython shell, if this is a Jupyter kernel. It never imports IPython."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


def live_view(is_guest: bool) -> Listener:
    """A guest stands beside the user's own loop and its output."""
    if notebook() is not None:
        from perfnb.views.live.dashboard import Dashboard

        return Dashboard(is_guest)
    from perfnb.views.terminal import TerminalView

    return TerminalView(is_guest)


@contextmanager
def quiet_interrupt(record: Record) -> Iterator[None]:
    """An interrupt goes on, so that "Run All" stops, but IPython shows a line and no traceback."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        line = f"Interrupted; perfnb.load({record.id!r}) opens the run so far."
        interrupt._render_traceback_ = lambda: [line]  # type: ignore[attr-defined]
        raise


def show(record: Record) -> None:
    from perfnb.views import terminal
    from perfnb.views.bench import results
    from perfnb.views.report import html

    if record.kind == "tune":
        show_tuning(stored_tuning(record))
    elif notebook() is not None:
        from IPython.display import display

        display((results if is_benchmark(record) else html).bundle(record), raw=True)
    elif is_benchmark(record):
        results.print_summary(record)
    else:
        terminal.console().print(terminal.summary(record))


def show_comparison(result: Comparison) -> None:
    if notebook() is not None:
        from IPython.display import display

        from perfnb.views.compare import view

        display(view.bundle(result), raw=True)
    else:
        from perfnb.views.compare import text

        text.print_summary(result)


def stored_tuning(record: Record) -> Tuning:
    """Format 1 stored no code to paste, so that is written now, with the usual names."""
    result = Tuning(record)
    if result._holds and not result.code:
        import torch

        from perfnb.speedups import registry
        from perfnb.speedups.target import Target

        target = Target(device=torch.device(record.config["device"]))
        result._outcome.code = registry.code(target, result._changed)
    return result


def show_tuning(result: Tuning) -> None:
    from perfnb.views.bench import tune_summary

    if notebook() is None:
        tune_summary.print_summary(result)
    else:
        from IPython.display import display

        display(tune_summary.bundle(result), raw=True)


def as_result(result: Result, shown: bool) -> Result:
    """Have `result` display as its report, except as the value of the cell that just showed it."""
    shell = notebook()
    if shell is not None:
        shell.display_formatter.ipython_display_formatter.for_type(type(result), _display)
        if shown and shell.displayhook.exec_result is not None:
            _shown_by[result] = weakref.ref(shell.displayhook.exec_result)
    return result


def _display(result: Run | Comparison | Tuning) -> None:
    hook, cell = notebook().displayhook, _shown_by.get(result)
    is_cell_value = hook.msg is not None  # and not an explicit display(run)
    if is_cell_value and cell is not None and cell() is hook.exec_result:
        return
    if isinstance(result, Comparison):
        show_comparison(result)
    elif isinstance(result, Tuning):
        show_tuning(result)
    else:
        show(result._record)
