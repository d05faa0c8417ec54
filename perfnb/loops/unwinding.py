"""Ends the user's code with an exception that their `except` clauses cannot hold up."""

from __future__ import annotations

import dis
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from perfnb.probes import frames
from perfnb.probes.patches import never_compiled


class LimitReached(BaseException):
    """Unwinds the user's code. It is no `Exception`, so that `except Exception` lets it pass."""


def is_unwinding(error: BaseException | None = None) -> bool:
    """Whether the error, or else the running `finally` or `except` block, follows from a stop."""
    error = error or sys.exception()
    while error is not None and not isinstance(error, LimitReached):
        error = error.__context__
    return error is not None


@lru_cache(64)
def backward_jumps(code: CodeType) -> dict[int, int]:
    """Map the offset of each jump that ends a loop's body to the offset where that body begins."""
    jumps, leading = dict[int, int](), list[int]()
    for instruction in dis.get_instructions(code):
        name, offset = instruction.opname, instruction.offset
        if "JUMP_BACKWARD" in name:
            jumps |= dict.fromkeys([*leading, offset], instruction.argval)
        # A long jump is traced at its EXTENDED_ARG. From Python 3.12 on, a conditional one is two
        # instructions, and the `finally` and `with` blocks around the loop cover only the first.
        leads = name == "EXTENDED_ARG" or name.startswith("POP_JUMP_IF")
        leading = [*leading, offset] if leads else []
    return jumps


class Unwinder:
    """If a bare `except:` swallows the exception, it is raised again when a loop goes round.

    That takes a trace function, which would disturb a debugger, so it is set only when needed.
    """

    def __init__(self) -> None:
        self.has_stopped = False
        self._thread: int | None = get_ident()
        self._stopped_at: dict[FrameType, int] = {}
        self._earlier_trace: list[Any] = []

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except (LimitReached, SystemExit) as error:  # a handler may answer any error with exit(1)
            if not is_unwinding(error):
                raise
            self._retire()
            traceback.clear_frames(error.__traceback__)  # frees iterators, and so their workers
        finally:
            self._retire()

    def stop(self, interrupted: FrameType | None = None) -> None:
        """Raise the exception or, if a signal came at a loop's jump, raise it at the next one."""
        self._stopped_at = {frame: frame.f_lasti for frame in frames.outwards(sys._getframe(1))}
        was_caught, self.has_stopped = self.has_stopped, True
        is_jumping = interrupted is not None and _is_at_a_jump(interrupted)
        if was_caught or is_jumping:
            self._watch_loops()
        if not is_jumping:
            raise self._exception()

    def _exception(self) -> LimitReached:
        """Make the exception. We keep no reference, so it is freed if it is swallowed."""
        error = LimitReached()
        weakref.finalize(error, self._watch_loops).atexit = False
        return error

    def _watch_loops(self) -> None:
        if get_ident() != self._thread:
            return
        self._earlier_trace = self._earlier_trace or [sys.gettrace()]
        for frame in self._stopped_at:
            if frames.is_users(frame.f_code):
                frame.f_trace, frame.f_trace_opcodes = self._on_instruction, True
        sys.settrace(_skip_new_frames)

    @never_compiled
    def _on_instruction(self, frame: FrameType, event: str, _: Any) -> Any:
        # Raise at the loop's jump, and not at its first line: if that is a `try:`, Python 3.11
        # would skip the `finally` and `with` blocks around it.
        if event == "opcode":
            target = backward_jumps(frame.f_code).get(frame.f_lasti)
            if target is not None and target <= self._stopped_at.get(frame, -1):
                raise self._exception()
        return self._on_instruction

    def _retire(self) -> None:
        self._thread = None
        if self._earlier_trace:
            sys.settrace(self._earlier_trace.pop())
            for frame in self._stopped_at:
                frame.f_trace, frame.f_trace_opcodes = None, False
        self._stopped_at = {}


def _is_at_a_jump(frame: FrameType) -> bool:
    return frames.is_users(frame.f_code) and frame.f_lasti in backward_jumps(frame.f_code)


@never_compiled
def _skip_new_frames(*_: Any) -> None:
    return None
