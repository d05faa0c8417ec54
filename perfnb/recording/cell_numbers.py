"""Which notebook cell a piece of code came from. This never imports IPython."""

from __future__ import annotations

import linecache
import sys


def cell_number(filename: str) -> int | None:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None:
        return None
    if hasattr(shell.compile, "_filename_map"):
        return shell.compile._filename_map.get(filename)
    # IPython 7, which Colab has, keeps no such map, so look for the code in the history.
    if filename not in getattr(linecache, "_ipython_cache", ()):
        return None
    code = "".join(linecache.getlines(filename)).strip()
    for number, cell in reversed(list(enumerate(shell.history_manager.input_hist_raw))):
        body = cell.lstrip().partition("\n")[2] if cell.lstrip().startswith("%%") else cell
        if shell.transform_cell(body).strip() == code:
            return number
    return None
