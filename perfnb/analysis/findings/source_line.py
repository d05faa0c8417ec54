"""Parses a sampled line of the user's code, so that a fix can be made from it.

A line may be skipped only if samples show it calling a logger or a checkpoint writer, it binds
nothing, and its arguments change nothing. All other code gets advice that keeps its result.
"""

from __future__ import annotations

import ast
import re

from perfnb.analysis.blame import Site, busiest, is_logger
from perfnb.records.diagnosis import Frame, Stack
from perfnb.records.masking.text import MASK

_REPORTS = re.compile(r"log(_\w+)?|add_\w+|debug|info|warning|print|write|display|track")
_READ_ONLY = re.compile(
    "abs|dict|float|format|int|len|max|min|repr|round|str|sum|cpu|detach|get_last_lr|item|items"
    "|mean|norm|numpy|perf_counter|state_dict|std|time|tolist"
)
_WRITERS = ("torch.serialization", "safetensors")
_TRAINER_OPTIONS = {  # by a part of the module's name, and a part of a function's
    "lightning checkpoint": (
        "# If fewer checkpoints will do, give ModelCheckpoint every_n_epochs=10."
    ),
    "transformers save_checkpoint": (
        "# If fewer checkpoints will do, give TrainingArguments save_steps=5000."
    ),
    "lightning progress": "# Give the Trainer the callback TQDMProgressBar(refresh_rate=50).",
    "transformers trainer.log": "# Give TrainingArguments logging_steps=500.",
}


class SourceLine:
    """The user's innermost line in the busiest stack, and the library code that it was running."""

    def __init__(self, stacks: list[Stack]) -> None:
        stack = busiest(stacks)
        self.frames = stack.frames
        self._frame = stack.own_frame if stack.user_depth else Frame("", "", "", 0)
        self.callee = stack.callee.origin if stack.user_depth and stack.callee else ""
        self.source = self._frame.source
        self.is_masked = MASK in self.source
        self.guard: ast.expr | None = None
        """The condition, where the line is a whole `if` statement."""
        self.statement = self._parse()
        value = self.statement.value if isinstance(self.statement, ast.Expr) else None
        self.call = value if isinstance(value, ast.Call) else None
        """Set if the statement is a call whose result is dropped."""
        self.name = _name_of(self.call) if self.call else ""

    def _parse(self) -> ast.stmt | None:
        try:
            body = ast.parse(self.source).body
        except (SyntaxError, ValueError):  # one line of several
            return None
        if len(body) == 1 and isinstance(body[0], ast.If):
            self.guard, body = body[0].test, body[0].body
        return body[0] if len(body) == 1 else None

    def trainer_option(self, site: Site) -> str | None:
        """Return the option that controls this work, if a Lightning or HF trainer does it."""
        for key, fix in () if site.own else _TRAINER_OPTIONS.items():
            library, word = key.split()
            names = (f"{f.origin} {f.function}".lower() for f in self.frames if library in f.origin)
            if any(word in name for name in names):
                return fix
        return None

    def changes_nothing(self) -> bool:
        """Whether nothing in the line has an effect but its outermost call."""
        if self.call is None:
            return False
        # A guard is changed, so it must be one that only counts steps.
        if self.guard is not None and not _only_counts(self.guard):
            return False
        _, *inner = ast.walk(self.call)
        return not any(
            isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
            or (isinstance(node, ast.Call) and not _READ_ONLY.fullmatch(_name_of(node)))
            for node in inner
        )

    def reports(self) -> bool:
        if self.call is None or not self.changes_nothing():
            return False
        if any(keyword.arg == "file" for keyword in self.call.keywords):  # it may be writing data
            return False
        is_print = isinstance(self.call.func, ast.Name) and self.name == "print"
        return is_print or bool(is_logger(self.callee) and _REPORTS.fullmatch(self.name))

    def saves(self) -> bool:
        if self.callee:
            return self.callee.startswith(_WRITERS) and "save" in self.source
        return self.source.count("torch.save(") == 1 and self.changes_nothing()

    def grows_by(self) -> tuple[str, str] | None:
        """Return the variable and the function of a line such as `x = torch.cat([x, y])`."""
        match self.statement:
            case ast.Assign(targets=[target], value=ast.Call(args=[first, *_]) as call):
                name, function = ast.unparse(target), _name_of(call)
                parts = map(ast.unparse, getattr(first, "elts", ()))
                if function in ("cat", "concat", "concatenate", "vstack", "hstack"):
                    return (name, ast.unparse(call.func)) if name in parts else None
        return None

    def in_place(self, code: str) -> str:
        """Return code that is to replace the line's statement, under the line's own condition."""
        if self.guard is not None:
            code = f"if {ast.unparse(self.guard)}:\n    {code}"
        return f"# In place of {self._frame.place}:\n{code}"

    def less_often(self, times: int, why: str) -> str:
        """Return a fix that makes one call in `times`, by the line's own counter if it has one."""
        place = self._frame.place
        if self.is_masked or self.call is None:
            return f"# {why}, run the call at {place} only one time in {times:,}."
        start, call = f"# {why}, run the call less often.", ast.unparse(self.call)
        match self.guard:
            case ast.Compare(ast.BinOp(counter, ast.Mod(), period), [ast.Eq()], [rest]):
                if isinstance(period, ast.Constant) and isinstance(period.value, int):
                    period = ast.Constant(times * period.value)
                else:
                    period = ast.BinOp(ast.Constant(times), ast.Mult(), period)
                rarer = ast.Compare(ast.BinOp(counter, ast.Mod(), period), [ast.Eq()], [rest])
                return f"{start} In place of {place}:\nif {ast.unparse(rarer)}:\n    {call}"
        calls = f"{self.name}_calls"
        guard = "" if self.guard is None else f"({ast.unparse(self.guard)}) and "
        return (
            f"{start} Before the loop:\nimport itertools\n\n{calls} = itertools.count()\n"
            f"# In place of {place}:\nif {guard}next({calls}) % {times} == 0:\n    {call}"
        )


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _only_counts(guard: ast.expr) -> bool:
    kinds = {type(node) for node in ast.walk(guard)}
    return ast.Mod in kinds and not kinds & {ast.Call, ast.BoolOp, ast.NamedExpr}
