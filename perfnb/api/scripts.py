"""Runs a user's script in this process, as `python script.py ARGS` would."""

from __future__ import annotations

import linecache
import os
import runpy
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from perfnb.errors import PerfnbError


class Script:
    def __init__(self, words: Sequence[str]) -> None:
        """`words` are the file and then its arguments."""
        self.words = [str(word) for word in words]
        self.file = Path(os.path.expanduser(self.words[0]))
        if not self.file.is_file():
            raise PerfnbError(f"There is no file {self.words[0]}; check the path.")

    def run(self) -> None:
        """Run it. An exit with status 0 ends the script, and not the caller."""
        argv, path, file = sys.argv, sys.path[:], str(self.file.absolute())
        sys.argv = [str(self.file), *self.words[1:]]
        sys.path.insert(0, str(self.file.resolve().parent))
        linecache.checkcache(file)  # a notebook may have run an earlier version
        try:
            runpy.run_path(file, run_name="__main__")
        except SystemExit as exit:
            if exit.code not in (0, None):
                raise
        finally:
            sys.argv, sys.path[:] = argv, path


def script_words(given: object) -> list[str] | None:
    """Split a text such as `a.py --lr 1`. Return None if it does not name a Python file."""
    if not isinstance(given, str | os.PathLike):
        return None
    text = os.fspath(given)
    if text.endswith(".py") and os.path.isfile(os.path.expanduser(text)):
        return [text]  # its path may have spaces
    try:
        words = shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError:
        if ".py " in text:
            raise PerfnbError(f"A quote in {text} is not closed; close it.") from None
        return None
    return words if words and words[0].endswith(".py") else None
