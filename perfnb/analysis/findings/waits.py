"""Recognises samples in which the host was only waiting for a device."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from perfnb.records.diagnosis import USER, Stack

_READS = re.compile(r"\.(item|cpu|tolist|numpy|nonzero|synchronize)\(|\b(float|int|bool)\(")
_COPIES = re.compile(r"\.(to|cuda|copy_)\(|\b(tensor|as_tensor)\(.*device")
_READING_MODULES = (
    "torch._tensor_str",
    "torch.utils.tensorboard._convert_np",
    "tensorboardX.x2num",
)
_CALLS = re.compile(r"(\w*)\(")
_FREE_ON_CPU = {"item", "cpu", "detach", "synchronize", "append", "size", "len", "float"}


def reads_back(stack: Stack) -> bool:
    """Whether the line reads a value from a device, which waits for all the queued work."""
    if not stack.frames:
        return False
    innermost = stack.frames[-1]
    return (
        innermost.function.endswith(("synchronize", "__format__", "Tensor.__array__"))
        or any(frame.origin.startswith(_READING_MODULES) for frame in stack.frames)
        or bool(_READS.search(_own_line(stack)))
    )


def copies(stack: Stack) -> bool:
    """Whether the line copies to a device, which by default also waits for the queued work."""
    return bool(_COPIES.search(_own_line(stack)))


def only_reads_back(stack: Stack) -> bool:
    """Whether the line does nothing else, so that it cannot have taken time without a device."""
    calls = set(_CALLS.findall(_own_line(stack)))
    return bool(calls & {"item", "synchronize"}) and calls <= _FREE_ON_CPU


def runs_python(stacks: Iterable[Stack]) -> bool:
    """Whether most samples found the interpreter running, which no wait for a device does."""
    states = sum((Counter(stack.states) for stack in stacks), Counter[str]())
    return 2 * states["python"] > states.total()


def _own_line(stack: Stack) -> str:
    return stack.frames[-1].source if stack.frames and stack.frames[-1].origin == USER else ""
