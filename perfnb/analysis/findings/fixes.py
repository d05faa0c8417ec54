"""Fixes that are made from the user's own lines.

A line may be skipped only if samples show it calling a logger or a checkpoint writer, it binds
nothing, and its arguments change nothing. All other code gets advice that keeps its result.
"""

from __future__ import annotations

import ast
import re

from perfnb.analysis.blame import Site, is_logger
from perfnb.records.diagnosis import USER, Frame, Stack
from perfnb.records.masking.text import MASK

_REPORTS = re.compile(r"log(_\w+)?|add_\w+|debug|info|warning|print|write|display|track")
_LOOKS = re.compile(
    "abs|dict|float|format|int|len|max|min|repr|round|str|sum|cpu|detach|get_last_lr|item|items"
    "|mean|norm|numpy|perf_counter|state_dict|std|time|tolist"
)
"""Functions and methods that only look at a value."""
_WRITERS = ("torch.serialization", "safetensors")
_NEEDED_LATER = re.compile(r"best|buf|stream|BytesIO", re.IGNORECASE)

_CHEAPER = """\
# Training may depend on this code, so keep every call and make each one cheaper: use whole
# tensors in place of Python loops, and compute what never changes once, before the loop."""
_JOIN_ONCE = """\
# Each pass copies all of {name} again. If it is read only after the loop, append the new
# parts to a list, and call {join} on that list once."""
_IN_BACKGROUND = """\
# If nothing reads the file while the loop runs, a thread can write a copy of what you save:
pool = concurrent.futures.ThreadPoolExecutor(1)  # before the loop; call pool.shutdown() after it"""
_QUIETER = (
    "# Keep this call if anything uses its result. See whether the logger can buffer its output,\n"
    "# or write it less often."
)
_ON_DEVICE = (
    "# If the next step does not need this value, keep it on the device with .detach(), and read\n"
    "# all the values at once when the epoch ends."
)
_BY_TRAINER = {  # a part of the module's name, and of a function's
    (
        "lightning",
        "checkpoint",
    ): "ModelCheckpoint(every_n_epochs=10)  # if fewer checkpoints will do",
    ("transformers", "save_checkpoint"): (
        "TrainingArguments(..., save_steps=5000)  # if fewer checkpoints will do"
    ),
    ("lightning", "progress"): "TQDMProgressBar(refresh_rate=50)  # as a Trainer's callback",
    ("transformers", "trainer.log"): "TrainingArguments(..., logging_steps=500)",
}


def for_stall(stacks: list[Stack], site: Site, period: int | None) -> str:
    """`period` is the number of steps between the pauses, if that is regular."""
    line = _Line(stacks)
    if fix := _for_trainer(line, site):
        return fix
    if line.saves():
        return _for_saving(line, period)
    if join := line.grows_by():
        return _JOIN_ONCE.format(name=join[0], join=join[1])
    return _CHEAPER


def quieter(stacks: list[Stack], site: Site) -> str:
    line = _Line(stacks)
    if fix := _for_trainer(line, site):
        return fix
    if line.call is not None and line.name.startswith(("set_postfix", "set_description")):
        if line.is_masked:
            return f"# Pass refresh=False to {line.name}; the bar still refreshes by itself."
        line.call.keywords = [k for k in line.call.keywords if k.arg != "refresh"]
        line.call.keywords.append(ast.keyword("refresh", ast.Constant(False)))
        return f"{ast.unparse(line.call)}  # the bar still refreshes by itself"
    if line.callee.startswith("tqdm") and not line.reports():
        return "tqdm(loader, mininterval=1)  # have the bar refresh less often"
    if line.reports():
        return line.less_often(50 if line.guard is None else 500, "Since it only reports")
    return _QUIETER


def without_sync(stacks: list[Stack]) -> str:
    line = _Line(stacks)
    match line.statement:
        case ast.AugAssign(value=ast.Call(func=ast.Attribute(attr="item") as read)) if (
            not line.is_masked
        ):
            read.attr = "detach"
            return (
                f"{ast.unparse(line.statement)}  # stays on the device; call .item() after the loop"
            )
    return _ON_DEVICE


def _for_trainer(line: _Line, site: Site) -> str | None:
    for (library, word), fix in () if site.own else _BY_TRAINER.items():
        names = (f"{f.origin} {f.function}".lower() for f in line.frames if library in f.origin)
        if any(word in name for name in names):
            return fix
    return None


def _for_saving(line: _Line, period: int | None) -> str:
    call, fix = line.call, _IN_BACKGROUND
    if call is None or line.is_masked or not call.args:
        fix += "\n# Give pool.submit the saving function and a copy.deepcopy of the state."
    else:
        parts = [ast.unparse(part) for part in (call.func, *call.args, *call.keywords)]
        parts[1] = f"copy.deepcopy({parts[1]})"
        fix += f"\npool.submit({', '.join(parts)})"
    # Anything but a model's state may be data, and an irregular save may be the best model's.
    is_checkpoint = ".state_dict()" in line.source and not any(
        _NEEDED_LATER.search(f"{frame.function} {frame.source}") for frame in line.frames
    )
    if not (period and is_checkpoint and line.changes_nothing()):
        return fix
    if period > 1 and line.guard is None:  # its condition is on a line that was not sampled
        return f"{fix}\n# Or, if these are routine checkpoints and fewer will do, save less often."
    fewer = line.less_often(max(100, 10 * period), "If fewer checkpoints will do")
    return f"{fewer}\n# Save once more after the loop. Or keep every checkpoint.\n{fix}"


class _Line:
    """The user's innermost line in the busiest stack, and the library code that it was running."""

    def __init__(self, stacks: list[Stack]) -> None:
        self.frames = frames = max(stacks, key=lambda stack: stack.seconds).frames
        at = max((at for at, frame in enumerate(frames) if frame.origin == USER), default=None)
        self._frame = Frame("", "", "", 0) if at is None else frames[at]
        self.callee = frames[at + 1].origin if at is not None and frames[at + 1 :] else ""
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

    def changes_nothing(self) -> bool:
        """Whether nothing in the line has an effect but its outermost call."""
        if self.call is None:
            return False
        # A guard is replaced, so it must be one that only counts steps.
        if self.guard is not None and not _only_counts(self.guard):
            return False
        return not any(
            isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
            or (
                isinstance(node, ast.Call)
                and node is not self.call
                and not _LOOKS.fullmatch(_name_of(node))
            )
            for node in ast.walk(self.call)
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
        """The variable and the function, in a line such as `x = torch.cat([x, y])`."""
        match self.statement:
            case ast.Assign(targets=[target], value=ast.Call(args=[first, *_]) as call):
                name, function = ast.unparse(target), _name_of(call)
                parts = map(ast.unparse, getattr(first, "elts", ()))
                if function in ("cat", "concat", "concatenate", "vstack", "hstack"):
                    return (name, ast.unparse(call.func)) if name in parts else None
        return None

    def less_often(self, period: int, why: str) -> str:
        place = self._frame.place
        if self.is_masked or self.call is None:
            return f"# {why}, run the call at {place} only in every {period:,}th step."
        return (
            f"# {why}, run the call at {place} less often.\n"
            "# This replaces any condition that it has; `step` counts optimizer steps.\n"
            f"if step % {period} == 0:\n    {ast.unparse(self.call)}"
        )


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _only_counts(guard: ast.expr) -> bool:
    kinds = {type(node) for node in ast.walk(guard)}
    return ast.Mod in kinds and not kinds & {ast.Call, ast.BoolOp, ast.NamedExpr}
