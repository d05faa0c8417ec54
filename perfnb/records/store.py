"""The folder of runs: list, find and delete."""

from __future__ import annotations

import os
import shutil
import unicodedata
from pathlib import Path
from typing import Any

from perfnb.errors import PerfnbError, nearest
from perfnb.records import format

MAX_NAME_LENGTH = 200


def check_name(name: Any) -> None:
    if name is None:
        return
    if (
        not isinstance(name, str)
        or not 0 < len(name) <= MAX_NAME_LENGTH
        or any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    ):
        raise PerfnbError(
            f"name is {name!r:.60}; give one line of text, of 1 to {MAX_NAME_LENGTH} characters."
        )
    if name == "last":
        raise PerfnbError("'last' always means the newest run; choose another name.")


def home() -> Path:
    return Path(os.environ.get("PERFNB_HOME") or ".perfnb").expanduser().absolute()


def scan() -> tuple[list[dict[str, Any]], dict[str, PerfnbError]]:
    """The headers of the stored runs, newest first, and why each other run folder did not open."""
    headers, problems = [], {}
    for folder in _folders():
        try:
            headers.append(format.read_header(folder))
        except PerfnbError as problem:
            problems[folder.name] = problem
    return sorted(headers, key=lambda header: header["started"], reverse=True), problems


def _folders() -> list[Path]:
    """Only folders with a run's files count, so `delete` can never remove anything else."""
    try:
        entries = list(home().iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise PerfnbError(
            f"Cannot read the runs in {home()} ({error.strerror}); set PERFNB_HOME to a folder."
        ) from None
    return [
        entry
        for entry in entries
        if os.path.exists(entry / format.HEADER)
        or os.path.exists(format.stream_path(entry, "steps"))
    ]


def find(ref: str) -> Path:
    """The folder that `ref` means: an id, `last`, a name (its newest run) or a prefix of an id."""
    if not isinstance(ref, str) or not ref:
        raise PerfnbError(f"{ref!r} does not name a run; give an id, a name or 'last'.")
    headers, problems = scan()
    ids = [header["id"] for header in headers] + list(problems)
    if ref in ids:
        return home() / ref
    for header in headers:
        if ref in ("last", header["name"]):
            return home() / str(header["id"])
    matches = [found for found in ids if found.startswith(ref)]
    if len(matches) == 1:
        return home() / matches[0]
    if matches:
        raise PerfnbError(f"{ref!r} starts {len(matches)} run ids; give more of the id.")
    if not headers:
        raise PerfnbError(f"There are no runs in {home()}; train first, or set PERFNB_HOME.")
    hint = nearest(ref, [*ids, *(header["name"] for header in headers)])
    raise PerfnbError(f"No run matches {ref!r}; `perfnb runs` lists them.{hint}")


def remove(folder: Path) -> None:
    try:
        running = format.read_header(folder)["status"] == "running"
    except PerfnbError:  # a damaged run can be deleted
        running = False
    if running:
        raise PerfnbError(f"Run {folder.name} is still running; stop it first.")
    try:
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder)
    except OSError as error:
        raise PerfnbError(
            f"Cannot delete {folder} ({error.strerror}); check its permissions."
        ) from None
