"""Shows views and results in the notebook or the terminal, and each result only once."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from perfnb.analysis.compare.bench_times import is_benchmark
from perfnb.analysis.compare.comparison import Comparison
from perfnb.analysis.compare.tune_result import Tuning
from perfnb.api.dead_workers import forget_persistent_workers
from perfnb.errors import explain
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
    """`is_guest` means that the view shares its output area with the user's own loop."""
    if notebook() is not None:
        from perfnb.views.live.dashboard import Dashboard

        return Dashboard(is_guest)
    from perfnb.views.live.progress import TerminalView

    return TerminalView(is_guest)


@contextmanager
def quiet_interrupt(record: Record) -> Iterator[None]:
    """Re-raise an interrupt, so that "Run All" stops, but have IPython show only one line."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        forget_persistent_workers()
        explain(interrupt, f"Interrupted; `perfnb show {record.id}` shows the run so far.")
        raise


def show(result: Run | Comparison | Tuning) -> None:
    subject = result._record if isinstance(result, Run) else result
    if isinstance(subject, Record) and subject.kind == "tune":
        subject = stored_tuning(subject)
    html, text = _views_of(subject)
    if notebook() is None:
        text.print_summary(subject)
    else:
        from IPython.display import display

        display(html.bundle(subject), raw=True)


def _views_of(subject: Record | Comparison | Tuning) -> tuple[Any, Any]:
    """The modules that show it in a notebook and in a terminal."""
    from perfnb.views.bench import results, tune_summary
    from perfnb.views.report import html, text

    if isinstance(subject, Comparison):
        from perfnb.views.compare import text as table

        if notebook() is None:  # the HTML view loads Bokeh, which takes a second
            return None, table
        from perfnb.views.compare import html as page

        return page, table
    if isinstance(subject, Tuning):
        return tune_summary, tune_summary
    return (results, results) if is_benchmark(subject) else (html, text)


def stored_tuning(record: Record) -> Tuning:
    """Format 1 stored no code to paste, so that is written now, with the usual names."""
    result = Tuning(record)
    if result._holds and not result.code:
        import torch

        from perfnb.speedups import registry
        from perfnb.speedups.target import Target

        target = Target(device=torch.device(record.config["device"]))
        result._outcome.snippet = registry.code(target, result._changed)
    return result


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
    if not (is_cell_value and cell is not None and cell() is hook.exec_result):
        show(result)
