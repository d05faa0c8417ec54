"""A progress bar, a line per phase and a summary, for a terminal or a log file."""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from rich import get_console
from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from perfnb.analysis import progress
from perfnb.records.best import Bests
from perfnb.records.record import Record
from perfnb.views import headlines, lanes, units
from perfnb.views.charts import PHASE_COLORS
from perfnb.views.report import text as diagnosis

_ROWS = 8


def console(stream: TextIO | None = None, **options: Any) -> Console:
    """Users' text is never read as markup or as an emoji code."""
    options.update(markup=False, emoji=False, highlight=False, force_jupyter=False)
    file: Any = _Forgiving(stream or sys.stdout)
    return Console(file=file, **options)


class _Forgiving:
    """A stream whose closed pipe or narrow encoding cannot end a training run."""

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


def summary(record: Record) -> Group:
    figures = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        figures.add_column(justify=justify)
    for tile in headlines.Headlines().tiles(record):
        figures.add_row(tile.label, Text(tile.value, "bold"), Text(tile.detail, "dim"))
    figures.add_row()
    for phase, seconds in record.seconds.items():
        share = seconds / record.wall if record.wall else 0
        bar = Text(f"{share:6.1%} ").append("█" * round(30 * share), PHASE_COLORS[phase])
        figures.add_row(phase, units.duration(seconds), bar)
    return Group(
        Text.assemble((record.name, "bold"), f": {record.status} · {headlines.position(record)}"),
        Text(headlines.subtitle(record), "dim"),
        *([Text(record.error, "red")] if record.error else []),
        "",
        figures,
        "",
        *_lanes(record),
        *_diagnosis(record),
        *(Text.assemble((f"{topic}: ", "bold"), note) for topic, note in headlines.notes(record)),
    )


def _lanes(record: Record) -> Iterator[Any]:
    for group in lanes.of(record):
        kinds = [k for k in group.colors if any(lane.seconds.get(k) for lane in group.lanes)]
        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column(Text(group.title, "bold not dim"))
        for kind in kinds:
            table.add_column(kind, justify="right")
        for lane in group.lanes:
            times = (lane.seconds.get(kind) for kind in kinds)
            table.add_row(lane.label, *(units.duration(s) if s else units.MISSING for s in times))
        yield from (table, "")


def _diagnosis(record: Record) -> Iterator[Any]:
    for finding in record.findings:
        yield Text.assemble((f"{finding.kind}: ", "bold"), finding.message, diagnosis.gain(finding))
        yield Padding(Text(finding.fix, "cyan"), (0, 0, 1, 4), expand=False)
    if verdict := diagnosis.verdict(record):
        yield from (Text(verdict, "bold"), "")
    for listing in diagnosis.listings(record) if record.kind == "profile" else ():
        table = Table(box=None, pad_edge=False, header_style="dim", title_justify="left")
        table.title, table.title_style = listing.title, "bold"
        for heading in listing.headings[: listing.texts]:
            table.add_column(heading, overflow="fold")
        for heading in listing.headings[listing.texts :]:
            table.add_column(heading, justify="right", no_wrap=True)
        for row in sorted(listing.rows, key=lambda row: -row.weight)[:_ROWS]:
            table.add_row(*(text for text, _ in row.cells))
        yield from (table, "")


def as_text(record: Record) -> str:
    return plain_text(summary(record), 100)


def plain_text(content: Group, width: int) -> str:
    buffer = io.StringIO()
    console(buffer, width=width, color_system=None).print(content)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _another_bar_is_up() -> bool:
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return bool(getattr(tqdm, "_instances", None) or getattr(get_console(), "_live_stack", None))


class TerminalView:
    """A listener. Progress goes to standard error and the summary to standard output."""

    interval = 0.5

    def __init__(self, is_guest: bool = False) -> None:
        """Beside the user's own loop it prints no epochs, and gives way to any other bar."""
        self._is_guest = is_guest
        self._console = console(sys.stderr)
        self._live: Live | None = None
        self._rows_read = 0
        self._bests: Bests | None = None

    def update(self, record: Record) -> None:
        self._report_phases(record)
        if not self._console.is_terminal:
            return
        if self._is_guest and (not record.steps or _another_bar_is_up()):
            if self._live is not None:
                self._live.stop()
                self._live = None
            return
        if self._live is None:
            # The user's prints are lifted above the bar, unless they are bound for a file or pipe.
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=console().is_terminal,
            )
            self._live.start()
        done, speed = progress.fraction_done(record), record.throughput
        status = headlines.position(record)
        if speed > 0:
            status += f" · {units.number(speed)} samples/s"
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=None if done is None else 1, completed=done or 0, width=20)
        line.add_row(bar, Text(status))
        self._live.update(line, refresh=True)

    def close(self, record: Record) -> None:
        if self._live is not None:
            self._live.stop()
        self._report_phases(record)
        console().print("", summary(record))

    def _report_phases(self, record: Record) -> None:
        if self._is_guest:
            return
        if self._bests is None:
            self._bests = Bests(record.bests.directions)
        means, lines = record.phase_means(self._rows_read), []
        self._rows_read = len(record.metrics)
        for (epoch, is_val), group in itertools.groupby(
            means, lambda m: (m[3], m[0][:4] == "val/")
        ):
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
            self._console.print("\n".join(lines), soft_wrap=True)
