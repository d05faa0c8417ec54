"""Which files in the store are perfnb's own. The store may share its folder with the user's."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

from perfnb.records import diagnosis_file, format

DEFAULT_HOME = ".perfnb"
_IGNORE = ".gitignore"
_STREAMS = [format.stream_path(Path(), stream).name for stream in format.STREAMS]
_FILES = [*_STREAMS, diagnosis_file.NAME, *format.ENDINGS.values(), format.HEADER_DRAFT]
_FILES.append(format.HEADER)  # last, so that a run that is half deleted is still listed
_OWN_FILES_ONLY = "".join(f"{name}\n" for name in (_IGNORE, *_FILES)).encode()


def is_run(folder: Path) -> bool:
    """Whether perfnb made the folder, even if it is damaged. Other tools write run.json too."""
    if all(os.path.exists(folder / name) for name in _STREAMS):
        return True
    try:
        header = json.loads((folder / format.HEADER).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(header, dict) and {"format", "rows", "owner"} <= header.keys()


def hide_from_git(folder: Path) -> None:
    """Write a .gitignore for the whole store if it holds only runs, or else for this run."""
    home = folder.parent
    is_ours = (entry == folder or is_run(entry) for entry in home.iterdir())
    if home.name == DEFAULT_HOME and not os.path.lexists(home / _IGNORE) and all(is_ours):
        (home / _IGNORE).write_bytes(b"*\n")
    if not _holds(home / _IGNORE, b"*\n"):
        (folder / _IGNORE).write_bytes(_OWN_FILES_ONLY)


def remove_own_files(folder: Path) -> None:
    """Remove a run's files, and its folder if that leaves it empty. Links are not followed."""
    ranks = format.rank_path(folder, 0).parent
    if ranks.is_dir() and not ranks.is_symlink():
        for rank in ranks.iterdir():
            if rank.name.isdigit() and not rank.is_symlink() and is_run(rank):
                remove_own_files(rank)
        with suppress(OSError):
            ranks.rmdir()
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)
    if _holds(folder / _IGNORE, _OWN_FILES_ONLY, b""):
        (folder / _IGNORE).unlink()
    with suppress(OSError):  # it holds the user's files
        folder.rmdir()


def _holds(path: Path, *contents: bytes) -> bool:
    return path.is_file() and path.read_bytes() in contents
