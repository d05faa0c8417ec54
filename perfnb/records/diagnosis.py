"""Findings, and the sampled stacks that they rest on, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

MODULE_COLUMNS = (
    "path",
    "type",
    "depth",
    "calls",
    "forward",
    "backward",
    "own_forward",
    "own_backward",
)
OP_COLUMNS = ("name", "shapes", "count", "total", "own", "mean", "spread", "min", "max")
FUNCTION_COLUMNS = ("function", "where", "source", "phase", "seconds", "share")
USER = "user"
WARM_UP = "first step"
"""The phase of the stacks that were sampled in the first step."""
AFTER = "after the last step"
BETWEEN_CALLS = {"forward": "forward, between calls", "optimizer": "optimizer, between calls"}
"""What a sample is placed under, to become a stack of that phase that is `between_calls`."""


@dataclass(frozen=True)
class Finding:
    """One thing worth fixing."""

    kind: str
    where: str
    """A function with its cell or file and line, a module's path, or a variable's name."""
    share: float
    """Of the run's wall time."""
    message: str
    fix: str
    """Code to paste."""
    cause: str = ""
    """For `input`: `blocked`, `python` or `native`, where that could be told."""
    gain: float = 1.0
    """The most that the fix could speed the whole run up by."""
    speedups: dict[str, Any] = field(default_factory=dict, hash=False)
    """The keywords of `perfnb.train` that apply the fix, if it is one of perfnb's speed-ups."""


@dataclass(frozen=True)
class Frame:
    function: str
    origin: str
    """USER for the user's own code, or else the module that holds it."""
    file: str
    """A cell's number, as in `cell 4`, or a file's name."""
    line: int
    source: str = ""
    """The line's text, for the user's own code."""

    @property
    def label(self) -> str:
        return "top level" if self.function == "<module>" else self.function

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass
class Stack:
    """The samples that found the training thread at one point of the code, in one phase."""

    phase: str
    frames: tuple[Frame, ...]
    """Outermost first. While the thread waits for a producer, the producer's frames follow."""
    seconds: float = 0.0
    collecting: bool = False
    """Whether the garbage collector was running."""
    states: dict[str, int] = field(default_factory=dict)
    """How often the thread was found `blocked`, in `native` code or running `python`."""
    slow_steps: dict[int, float] = field(default_factory=dict)
    """The part of `seconds` that fell in each unusually slow step."""
    between_calls: bool = False
    """In `forward` or `optimizer`, but outside any module and the backward pass."""


def functions(stacks: list[Stack], wall: float) -> list[dict[str, Any]]:
    """Sampled time by phase and by the user's innermost line, largest first."""
    sums: dict[tuple[str, str, str, str], float] = {}
    for stack in stacks:
        if stack.frames and stack.seconds:
            frames = stack.frames
            frame = next((f for f in reversed(frames) if f.origin == USER), frames[-1])
            key = frame.label, frame.place, frame.source, stack.phase
            sums[key] = sums.get(key, 0) + stack.seconds
    return [
        dict(zip(FUNCTION_COLUMNS, (*key, seconds, min(1, seconds / wall)), strict=True))
        for key, seconds in sorted(sums.items(), key=lambda item: -item[1])
    ]
