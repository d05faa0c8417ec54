"""`perfnb.bench` on scripts: each runs several times, in turns, in a fresh process."""

from __future__ import annotations

import json
import os
import random
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from perfnb import options
from perfnb.analysis.compare.comparison import Comparison
from perfnb.api.compare import compare
from perfnb.api.progress import progress
from perfnb.api.scripts import Script, script_words
from perfnb.errors import PerfnbError, explain, whole_number
from perfnb.records import format, store
from perfnb.records.masking.source import mask_text
from perfnb.records.masking.text import mask_label
from perfnb.records.run import Run

ScriptLine = str | os.PathLike[str]
"""A file, and perhaps its arguments, as a shell would split them."""

REPEATS = 5
_PATIENCE = 30
"""After this many seconds without a step, the progress bar says so."""


def bench_scripts(
    lines: Sequence[ScriptLine],
    steps: int | None,
    seconds: float | None,
    repeats: int | None,
    name: str | None,
    display: bool,
) -> Comparison:
    scripts, rounds = _named_scripts(lines, name), repeats or REPEATS
    shared = {
        "steps": None if steps is None else whole_number("steps", steps),
        "limit": None if seconds is None else options.seconds("seconds", seconds),
        "log_every": 1 if steps and steps <= 1000 else 10,  # the loss check needs enough points
    }
    runs: dict[str, list[Run]] = {label: [] for label in scripts}
    group, shuffler = secrets.token_hex(4), random.Random()  # the user may have seeded `random`
    order = [(n + 1, label) for n in range(rounds) for label in shuffler.sample([*runs], len(runs))]
    with progress(name or "bench", display) as report:
        for at, (number, label) in enumerate(order):
            done, activity = at / len(order), f"round {number} of {rounds} · {mask_text(label)}"
            report(done, activity)
            block = {**shared, "name": label, "trial": {"group": group, "round": number}}
            stalled = partial(report, done, f"{activity} · no optimizer step yet")
            runs[label].append(_run(scripts[label], block, stalled))
    return compare(*runs.values(), display=display)


def _named_scripts(lines: Sequence[ScriptLine], prefix: str | None) -> dict[str, Script]:
    scripts = []
    for line in lines:
        if not (words := script_words(line)):
            raise PerfnbError(
                f"{line!r:.60} is not a .py file; put a script and its arguments in quotes, as in "
                '"a.py --lr 1".'
            )
        scripts.append(Script(words))
    if len(scripts) < 2:
        raise PerfnbError("There is one script; add another to compare it with, or profile it.")
    texts = (" ".join(" ".join([prefix or "", *script.words]).split()) for script in scripts)
    labels = [text[: store.MAX_NAME_LENGTH - 10] for text in texts]
    # The same script twice is a fair question: it shows how much runs differ by chance.
    masked = [mask_label(label) for label in labels]
    return {
        label if masked.count(masked[at]) == 1 else f"#{at + 1} {label}": scripts[at]
        for at, label in enumerate(labels)
    }


def _run(script: Script, block: dict[str, Any], on_stall: Callable[[], None]) -> Run:
    """Profile the script in a new process, whose output is kept only to explain a failure."""
    folder = store.home() / secrets.token_hex(4)
    command = [sys.executable, "-m", "perfnb.api.script_trial", folder.name, json.dumps(block)]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [*command, *script.words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "PERFNB_HOME": str(store.home())},
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_PATIENCE)
            is_stored = (folder / format.HEADER).exists()
            if child.poll() is None and not (
                is_stored and format.read_header(folder)["rows"]["steps"]
            ):
                on_stall()
            child.wait()
        except BaseException as error:
            _stop(child)
            if isinstance(error, KeyboardInterrupt):
                explain(error, "Interrupted; `perfnb compare` opens the runs that had finished.")
            raise
        output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
        last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    record = format.read_record(folder) if (folder / format.HEADER).exists() else None
    shown = mask_text(shlex.join(script.words))
    if record is None or record.status != "finished":
        why = record and record.error
        if not why or why.startswith("SystemExit"):
            why = f"exit status {child.returncode}" + f", after {last_line!r}" * bool(last_line)
        raise PerfnbError(
            f"{shown} failed ({mask_text(why):.300}); run `python {shown}` to see all its output."
        )
    if not record.steps:
        raise PerfnbError(
            f"{shown} made no optimizer step, so there is nothing to compare; check that it "
            "trains in its own process, or call perfnb.mark_step() after each iteration."
        )
    return Run(record)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Let the child store its run and end its workers, and kill it if it does not."""
    try:
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.5)  # a terminal's Ctrl-C has reached it already
        if os.name == "posix":
            child.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(5)
    finally:
        child.kill()
        child.wait()
