"""`profile`, of a cell or of a script."""

from __future__ import annotations

import os
import runpy
import sys
from pathlib import Path
from typing import Any

import perfnb
from perfnb.commands import arguments
from perfnb.commands.arguments import WHOLE, Argument, Cell, Command, number, switch, text
from perfnb.commands.train import TENSORBOARD
from perfnb.errors import PerfnbError


def _profile_cell(keywords: dict[str, Any], cell: Cell) -> Any:
    with perfnb.profile(**keywords) as run:
        value = cell()
    if value is not None and value is not run:  # as the cell would have shown it
        from IPython.display import display

        display(value)
    return run


def _profile_script(keywords: dict[str, Any]) -> Any:
    if "script" not in keywords:
        raise PerfnbError(
            "There is nothing to profile; name a script, or begin a cell with %%perfnb profile."
        )
    script, *flags = keywords.pop("script")
    file = Path(os.path.expanduser(script))
    if not file.is_file():
        raise PerfnbError(f"There is no file {script}; check the path.")
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(file), *flags]
    sys.path.insert(0, str(file.resolve().parent))
    try:
        with perfnb.profile(**{"name": file.name, **keywords}) as run:
            try:
                runpy.run_path(str(file.absolute()), run_name="__main__")
            except SystemExit as exit:
                if exit.code not in (0, None):
                    raise
    finally:
        sys.argv, sys.path[:] = argv, path
    return run


_SCRIPT_HELP = "a file, and then its own arguments"
PROFILE = Command(
    "find what slows down a cell or a script, unchanged",
    (
        Argument("script", "SCRIPT", text, _SCRIPT_HELP, positional=True, many=True, rest=True),
        arguments.NAME,
        switch("ops", "also time each operator: off"),
        Argument(
            "min_time", "SECONDS", number(float, "a number"), "with --ops, hide shorter ones: 0"
        ),
        Argument("log_every", "N", WHOLE, "steps between metric points: 10"),
        TENSORBOARD,
        arguments.DISPLAY,
    ),
    epilog="For a cell, make %%perfnb profile its first line. A script's flags follow its name.",
    call=_profile_script,
    call_cell=_profile_cell,
)
