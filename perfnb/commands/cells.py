"""Runs the body of a cell magic as IPython would run the cell.

IPython's `run_cell` would swallow an error, and "Run All" would then go on to the next cell.
"""

from __future__ import annotations

import ast
import inspect
import io
import tokenize
from functools import cache
from types import CodeType
from typing import Any

from perfnb.commands.arguments import Cell
from perfnb.errors import PerfnbError


def runner(shell: Any, source: str) -> Cell:
    """Return the cell, ready to run. It compiles late, so errors in flags come first."""
    compiled = cache(lambda: _compile(shell, source))

    def run() -> Any:
        value = None
        with shell.builtin_trap:
            for code in compiled():
                value = eval(code, shell.user_global_ns, shell.user_ns)
        return value

    return Cell(source, run)


def _compile(shell: Any, source: str) -> list[CodeType]:
    """Compile the statements, and separately the last expression if its value is to be shown."""
    # A first line stands in for the magic's, so that line numbers are those that the user sees.
    blank = "\n" * (1 + len(source) - len(source.lstrip("\n")))
    python = blank + shell.transform_cell(source).lstrip("\n")
    name = shell.compile.cache(python, _execution_number(shell), raw_code="\n" + source)
    tree = shell.transform_ast(shell.compile.ast_parse(python, filename=name))
    parts: list[tuple[Any, str]] = [(tree, "exec")]
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not _ends_in_semicolon(python):
        parts.append((ast.Expression(tree.body.pop().value), "eval"))
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
        codes = [shell.compile(part, name, mode) for part, mode in parts]
    if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
        raise PerfnbError("A cell magic cannot await; use `with perfnb.profile():` in this cell.")
    return codes


def _ends_in_semicolon(python: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(python).readline)
    code = [t.string for t in tokens if t.string.strip() and t.type != tokenize.COMMENT]
    return code[-1:] == [";"]


def _execution_number(shell: Any) -> int:
    """Return the running cell's number. IPython 9.6 and later count up before a cell runs."""
    running = shell.displayhook.exec_result
    return int(getattr(running, "execution_count", None) or shell.execution_count)
