"""A running job's progress bar and its line per epoch, for a terminal or a log file."""

from __future__ import annotations

import itertools
import sys

from rich import get_console
from rich.progress_bar import ProgressBar
from rich.text import Text

from perfnb.analysis import progress
from perfnb.records.best import Bests
from perfnb.records.record import Record
from perfnb.views import headlines, terminal, units
from perfnb.views.report.text import summary


def _another_bar_is_up() -> bool:
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return bool(getattr(tqdm, "_instances", None) or getattr(get_console(), "_live_stack", None))


class TerminalView:
    """A listener. Progress goes to standard error and the summary to standard output."""

    interval = 0.5

    def __init__(self, is_guest: bool = False) -> None:
        """With `is_guest`, the loop is the user's: print no epochs, and yield to their own bar."""
        self._is_guest = is_guest
        self._line = terminal.StatusLine()
        self._rows_read = 0
        self._bests: Bests | None = None

    def update(self, record: Record) -> None:
        self._report_phases(record)
        is_hidden = self._is_guest and (not record.steps or _another_bar_is_up())
        if is_hidden or not self._line.console.is_terminal:
            self._line.stop()
            return
        done, speed = progress.fraction_done(record), record.throughput
        status = headlines.position(record)
        if speed > 0:
            status += f" · {units.number(speed)} samples/s"
        bar = ProgressBar(total=None if done is None else 1, completed=done or 0, width=20)
        self._line.draw(bar, Text(status))

    def close(self, record: Record) -> None:
        self._line.stop()
        self._report_phases(record)
        if record.kind != "tune":  # whose result follows
            terminal.console().print("", summary(record))

    def _report_phases(self, record: Record) -> None:
        if self._is_guest:
            return
        if self._bests is None:
            self._bests = Bests(record.bests.directions)
        means, lines = record.phase_means(self._rows_read), []
        self._rows_read = len(record.metrics)
        by_phase = itertools.groupby(means, lambda m: (m[3], m[0].startswith("val/")))
        for (epoch, is_val), group in by_phase:
            phase, parts = "val" if is_val else "train", []
            for name, value, step, _ in group:
                self._bests.offer(name, value, step, epoch)
                best = self._bests.get(name)
                shown = units.metric(name, value, best.value if best else 0)
                part = f"{name.removeprefix(phase + '/')} {shown}"
                if best:
                    part += f" (best {units.metric(name, best.value)} @{best.epoch})"
                parts.append(part)
            lines.append(f"epoch {epoch:>2} {phase:<5}  {'  '.join(parts)}")
        if lines:
            self._line.console.print("\n".join(lines), soft_wrap=True)
