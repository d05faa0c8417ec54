"""The folder of runs: list, find and delete."""

from __future__ import annotations

import os
import unicodedata
from pathlib import Path
from typing import Any

from perfnb.errors import PerfnbError, nearest
from perfnb.records import format, run_folder
from perfnb.records.masking.text import mask_label

MAX_NAME_LENGTH = 200
MIN_PREFIX = 4
"""A shorter prefix of an id is refused, since it is more likely meant as a row number."""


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
    return Path(os.environ.get("PERFNB_HOME") or run_folder.DEFAULT_HOME).expanduser().absolute()


def scan() -> tuple[list[dict[str, Any]], dict[str, PerfnbError]]:
    """Return the stored runs' headers, newest first, and the error of each that did not open."""
    try:
        entries = list(home().iterdir())
    except FileNotFoundError:
        return [], {}
    except OSError as error:
        raise PerfnbError(
            f"Cannot read the runs in {home()} ({error.strerror}); set PERFNB_HOME to a folder."
        ) from None
    headers, problems = [], {}
    for folder in filter(run_folder.is_run, entries):  # so that `delete` removes nothing else
        try:
            headers.append(format.read_header(folder))
        except PerfnbError as problem:
            problems[folder.name] = problem
    return sorted(headers, key=lambda header: header["started"], reverse=True), problems


def summary(header: dict[str, Any]) -> dict[str, Any]:
    """Return a run's row in a listing."""
    return {
        **{key: header[key] for key in ("id", "name", "status")},
        "started": header["started"].replace(microsecond=0, tzinfo=None),
        "model": header["config"].get("model"),
        "data": header["config"].get("data"),
        "steps": header["rows"]["steps"],
        "wall": sum(header["seconds"].values()),
        "throughput": header["throughput"],
        "best_val_accuracy": header["best"].get("val/accuracy"),
    }


def find(ref: str) -> Path:
    return Index().find(ref)


class Index:
    """A snapshot of the store, for looking up many runs in one scan."""

    def __init__(self) -> None:
        self.home = home()
        self.headers, problems = scan()
        self._ids = [header["id"] for header in self.headers] + list(problems)

    def find(self, ref: str) -> Path:
        """Return the folder for an id, `last`, a name (its newest run) or an id's prefix."""
        if not isinstance(ref, str) or not ref:
            raise PerfnbError(f"{ref!r} does not name a run; give an id, a name or 'last'.")
        if ref in self._ids:
            return self.home / ref
        for header in self.headers:
            if ref == "last" or header["name"] == mask_label(ref):
                return self.home / str(header["id"])
        matches = [found for found in self._ids if len(ref) >= MIN_PREFIX and found.startswith(ref)]
        if len(matches) == 1:
            return self.home / matches[0]
        if matches:
            raise PerfnbError(f"{ref!r} starts {len(matches)} run ids; give more of the id.")
        self._need_runs()
        if len(ref) < MIN_PREFIX and set(ref) <= set("0123456789abcdef"):
            raise PerfnbError(
                f"No run is named {ref!r}; give a name, or at least {MIN_PREFIX} characters of an "
                "id. `perfnb runs` lists them."
            )
        hint = nearest(ref, [*self._ids, *(header["name"] for header in self.headers), "last"])
        if ref.lower() in ("last", "latest", "newest", "recent", "previous", "-1"):
            hint = " The newest run is called 'last'."
        raise PerfnbError(f"No run matches {ref!r}; `perfnb runs` lists them.{hint}")

    def find_all(self, ref: str) -> list[Path]:
        """As `find`, but a name means all its finished runs, and commas join several refs."""
        named = [header for header in self.headers if header["name"] == mask_label(ref)]
        if ref in self._ids or not named:
            parts = ref.split(",")
            if ref not in self._ids and len(parts) > 1 and all(parts):
                return [folder for part in parts for folder in self.find_all(part)]
            return [self.find(ref)]
        if not (chosen := _standing_for(named)):
            raise PerfnbError(
                f"No run named {ref!r} has finished; to use the {named[0]['status']} one, give "
                f"its id, {named[0]['id']}."
            )
        return [self.home / header["id"] for header in chosen]

    def newest_sides(self) -> list[list[str]]:
        """Return the ids to compare by default: the newest sweep, or the last two names or runs."""
        self._need_runs()
        done = [h for h in self.headers if h["status"] == "finished"] or self.headers[:1]
        swept = [header for header in done if _sweep(header) and _sweep(header) == _sweep(done[0])]
        if len(sides := _by_name(swept)) > 1:
            places = {h["name"]: h["config"]["trial"].get("place", 0) for h in swept}
            return [sides[name] for name in sorted(sides, key=lambda name: (places[name], name))]
        alike = list(
            _by_name([h for h in done if _comparison_key(h) == _comparison_key(done[0])]).values()
        )
        return (alike if len(alike) > 1 else [[found] for found in alike[0]])[:2][::-1]

    def _need_runs(self) -> None:
        if not self.headers:
            raise PerfnbError(f"There are no runs in {self.home}; train first, or set PERFNB_HOME.")


def _by_name(headers: list[dict[str, Any]]) -> dict[str, list[str]]:
    ids: dict[str, list[str]] = {}
    for header in headers:
        ids.setdefault(header["name"], []).append(header["id"])
    return ids


def _sweep(header: dict[str, Any]) -> Any:
    return (header["config"].get("trial") or {}).get("group")


def _comparison_key(header: dict[str, Any]) -> Any:
    config = header["config"]
    timed = [(entry["case"], entry["name"]) for entry in config.get("candidates", ())]
    return config.get("suite"), len(timed) > 1 and timed


def _standing_for(named: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the finished runs and their sweeps' failed trials, or else all the failed runs."""
    finished = [header for header in named if header["status"] == "finished"]
    failed = [header for header in named if header["status"] in ("failed", "crashed")]
    sweeps = set(map(_sweep, finished)) - {None}
    return finished + [header for header in failed if not finished or _sweep(header) in sweeps]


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
            run_folder.remove_own_files(folder)
    except OSError as error:
        raise PerfnbError(
            f"Cannot delete {folder} ({error.strerror}); check its permissions."
        ) from None
