"""Where an export goes, and how it gets there without harming what is there already."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from perfnb.errors import PerfnbError
from perfnb.records.record import Record

_NAME_BYTES = 80


def as_path(name: str, given: Any) -> Path:
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise PerfnbError(f"{name} is {given!r:.40}; give a path to write to.")
    return Path(os.path.expanduser(text))


def stem(record: Record) -> str:
    """The run's name and id as one part of a path, on any system."""
    name = record.name.encode(errors="ignore")[:_NAME_BYTES].decode(errors="ignore")
    return "-".join(re.findall(r"\w+", f"{name} {record.id}"))


def check_folder(folder: Path) -> None:
    """That it is one, or has no file in the way of becoming one."""
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), None)
    if nearest is not None and not nearest.is_dir():
        raise PerfnbError(f"{nearest} is a file, where a folder is needed; choose another path.")


def check_replaceable(path: Path, is_export: Callable[[Path], bool]) -> None:
    if os.path.exists(path) and not (
        path.is_file() and (path.stat().st_size == 0 or is_export(path))
    ):
        raise PerfnbError(
            f"{path} exists and is not such an export; choose another path, or remove it first."
        )


def begins_with(opening: bytes) -> Callable[[Path], bool]:
    def check(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(opening)) == opening

    return check


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, so a failure leaves an earlier export as it was."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".perfnb-{secrets.token_hex(4)}.new")
    try:
        with draft.open("xb") as file:
            yield file
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()
