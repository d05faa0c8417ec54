"""The console, tables and progress line that all terminal output is made with."""

from __future__ import annotations

import io
import sys
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text


def console(stream: TextIO | None = None, **options: Any) -> Console:
    """Return a console that does not read the user's text as markup or emoji codes."""
    options.update(markup=False, emoji=False, highlight=False, force_jupyter=False)
    file: Any = _Forgiving(stream or sys.stdout)
    return Console(file=file, **options)


class _Forgiving:
    """Wraps a stream, so that a closed pipe or an ASCII terminal cannot end a training run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = getattr(stream, "rich_proxied_file", stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        if not encoding.lower().startswith("utf"):
            text = text.replace("█", "#").encode(encoding, "replace").decode(encoding)
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


def plain_text(content: Group, width: int) -> str:
    buffer = io.StringIO()
    console(buffer, width=width, color_system=None).print(content)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def table(
    headings: Iterable[Any], rows: Iterable[Sequence[Any]], left: Container[int] = (0,), **fit: Any
) -> Table:
    """Make a borderless table. Columns not in `left` are right-aligned; `fit` applies to all."""
    made = Table(box=None, pad_edge=False, header_style="dim")
    for at, heading in enumerate(headings):
        made.add_column(heading, justify="left" if at in left else "right", **fit)
    for row in rows:
        made.add_row(*row)
    return made


def labelled(label: str, *parts: str) -> Text:
    return Text.assemble((f"{label}: ", "bold"), *parts)


class StatusLine:
    """A line on standard error that is redrawn in place, and erased when it stops."""

    def __init__(self) -> None:
        self.console = console(sys.stderr)
        self._live: Live | None = None

    def draw(self, *cells: Any) -> None:
        if self._live is None:
            # The user's prints go above the line, unless they are bound for a file or a pipe.
            lift = console().is_terminal
            self._live = Live(
                console=self.console, auto_refresh=False, transient=True, redirect_stdout=lift
            )
            self._live.start()
        line = Table.grid(padding=(0, 1))
        line.add_row(*cells)
        self._live.update(line, refresh=True)

    def stop(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None
