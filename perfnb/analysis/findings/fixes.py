"""Fixes that are made from the user's own lines."""

from __future__ import annotations

import ast
from itertools import pairwise

from perfnb.analysis.sites import Site
from perfnb.records.diagnosis import Frame, Stack

_IN_BACKGROUND = """
# Or, if it only writes or uploads, hand a copy to a thread:
pool = concurrent.futures.ThreadPoolExecutor(1)  # before the loop
pool.submit(torch.save, copy.deepcopy(model.state_dict()), path)"""
_BY_TRAINER = {  # a part of the module's name, and of a function's
    ("lightning", "checkpoint"): "ModelCheckpoint(every_n_epochs=10)  # as a Trainer's callback",
    ("transformers", "checkpoint"): "TrainingArguments(..., save_steps=5000)",
    ("lightning", "progress"): "TQDMProgressBar(refresh_rate=50)  # as a Trainer's callback",
    ("transformers", "_maybe_log"): "TrainingArguments(..., logging_steps=500)",
}


def less_often(stacks: list[Stack], site: Site, period: int, now: str) -> str:
    frames = _frames(stacks)
    for (library, word), fix in () if site.own else _BY_TRAINER.items():
        if any(library in f.origin and word in f"{f.origin} {f.function}".lower() for f in frames):
            return fix
    call = _call(frames, site)
    fix = f"if step % {period} == 0:  # in place of {now}\n    {call}"
    saves = any(word in site.function for word in ("save", "checkpoint", "dump", "upload"))
    return fix + _IN_BACKGROUND * saves


def quieter(stacks: list[Stack], site: Site) -> str:
    source = next((frame.source for frame in reversed(_frames(stacks)) if frame.source), "")
    call = getattr(_statement(source), "value", None)
    method = getattr(call.func, "attr", "") if isinstance(call, ast.Call) else ""
    if isinstance(call, ast.Call) and method.startswith(("set_postfix", "set_description")):
        call.keywords = [k for k in call.keywords if k.arg != "refresh"]
        call.keywords.append(ast.keyword("refresh", ast.Constant(False)))
        return f"{ast.unparse(call)}  # or only every 50th step"
    if source.startswith("for "):
        return "tqdm(loader, mininterval=1)  # have the bar refresh less often"
    return less_often(stacks, site, 50, "every step")


def _frames(stacks: list[Stack]) -> tuple[Frame, ...]:
    return max(stacks, key=lambda stack: stack.seconds).frames


def _call(frames: tuple[Frame, ...], site: Site) -> str:
    """The user's statement that calls the site, or that is the site."""
    callers = (a.source for a, b in pairwise(frames) if b.function == site.function and a.source)
    source = next(callers, site.function if site.line is not None and site.own else "")
    statement = _statement(source)
    return "...  # that call" if statement is None else ast.unparse(statement)


def _statement(source: str) -> ast.stmt | None:
    """What a line does, if it is a whole statement; of a one-line `if`, its body."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):  # one line of several
        return None
    body = body[0].body if len(body) == 1 and isinstance(body[0], ast.If) else body
    return body[0] if len(body) == 1 else None
