"""A progress bar for trials. It is drawn between them, and never animates during one."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from perfnb.views import markup, terminal, units
from perfnb.views.charts import BLUE


class _Bar:
    def __init__(self, title: str) -> None:
        self._title = title
        self._began = time.perf_counter()
        self._drawn = -math.inf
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
        f'<div><b style="font-size:16px">{markup.text(title)}</b></div>',
        f'<div style="height:5px;margin:10px 0 4px;background-color:{markup.RULE}">'
        f'<div style="width:{done:.1%};height:5px;background-color:{BLUE}"></div></div>',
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
    """On standard error. A log file gets a line every few seconds."""

    _LOG_SECONDS = 5.0

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self._console = terminal.console(sys.stderr)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=terminal.console().is_terminal,
        )

    def _draw(self, done: float, status: str) -> None:
        if self._console.is_terminal:
            line = Table.grid(padding=(0, 1))
            line.add_row(Text(self._title, "bold"), ProgressBar(1, done, width=20), Text(status))
            self._live.start()
            self._live.update(line, refresh=True)
        elif time.perf_counter() - self._drawn >= self._LOG_SECONDS:
            self._drawn = time.perf_counter()
            self._console.print(f"{self._title}: {status}", soft_wrap=True)

    def close(self) -> None:
        self._live.stop()
