"""A progress bar for trials. It is redrawn only between trials, so it cannot slow one down."""

from __future__ import annotations

import math
import time
from typing import Any

from rich.progress_bar import ProgressBar
from rich.text import Text

from perfnb.views import markup, terminal, units


class _Bar:
    def __init__(self, title: str) -> None:
        self._title = title
        self._began = time.perf_counter()
        self._first_step: tuple[float, float] | None = None

    def show(self, done: float, activity: str) -> None:
        now = time.perf_counter()
        parts = [activity, f"{units.duration(max(1, now - self._began))} so far"]
        if done > 0 and self._first_step is None:  # the pace leaves out the warm-up
            self._first_step = done, now
        elif self._first_step is not None and self._first_step[0] + 0.05 < done < 1:
            pace = (now - self._first_step[1]) / (done - self._first_step[0])
            parts.append(f"about {units.duration(max(1, (1 - done) * pace))} left")
        self._draw(min(done, 1), " · ".join(parts))

    def _draw(self, done: float, status: str) -> None:
        raise NotImplementedError


def html(title: str, done: float, status: str) -> str:
    return markup.frame(
        "trials",
        f"<div>{markup.title(title)}</div>",
        markup.progress_bar(done),
        f"<div>{markup.text(status)}</div>",
    )


class NotebookBar(_Bar):
    _handle: Any = None

    def _draw(self, done: float, status: str) -> None:
        from IPython.display import display

        bundle = {"text/html": html(self._title, done, status), "text/plain": status}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)


class TerminalBar(_Bar):
    """Draws on standard error. A log file gets a line every few seconds instead."""

    _LOG_SECONDS = 5.0

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self._line, self._logged = terminal.StatusLine(), -math.inf

    def _draw(self, done: float, status: str) -> None:
        if self._line.console.is_terminal:
            self._line.draw(Text(self._title, "bold"), ProgressBar(1, done, width=20), Text(status))
        elif time.perf_counter() - self._logged >= self._LOG_SECONDS:
            self._logged = time.perf_counter()
            self._line.console.print(f"{self._title}: {status}", soft_wrap=True)

    def close(self) -> None:
        self._line.stop()
