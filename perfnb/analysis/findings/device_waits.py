"""Recognises samples in which the host was only waiting for a device."""

from __future__ import annotations

import re

from perfnb.records.diagnosis import Stack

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
    return bool(stack.frames) and (
        stack.frames[-1].function.endswith(("synchronize", "__format__", "Tensor.__array__"))
        or any(frame.origin.startswith(_READING_MODULES) for frame in stack.frames)
        or bool(_READS.search(stack.running_line))
    )


def copies(stack: Stack) -> bool:
    """Whether the line copies to a device, which by default also waits for the queued work."""
    return bool(_COPIES.search(stack.running_line))


def only_reads_back(stack: Stack) -> bool:
    """Whether the line only reads a value back, which takes no time without a device."""
    calls = set(_CALLS.findall(stack.running_line))
    return bool(calls & {"item", "synchronize"}) and calls <= _FREE_ON_CPU


def runs_python(stack: Stack) -> bool:
    """Whether most samples found the interpreter running, which rules out a wait for a device."""
    return 2 * stack.states.get("python", 0) > sum(stack.states.values())
