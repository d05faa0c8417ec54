"""Changes to torch that can be undone, and that `torch.compile` does not see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

_ended: dict[int, tuple[Any, Any]] = {}
"""By id, the wrappers whose block has ended under a later one, and what each had replaced."""


@contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace an attribute with `wrap(attribute)`. Afterwards the wrapper must pass calls on."""
    original = vars(owner)[name]
    wrapper = wrap(original)
    try:
        setattr(owner, name, wrapper)
        yield
    finally:
        # Blocks may end in any order, and the user may have put something of their own on top.
        _ended[id(wrapper)] = wrapper, original
        while ended := _ended.pop(id(vars(owner).get(name)), None):
            setattr(owner, name, ended[1])


def around_modules(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Route every module's call through `wrap(inner)`; `inner` is None for torch's own.

    A module's call goes to this attribute if it is set, which `Module.compile` does per instance.
    Unlike hooks, it is not pickled or copied with a model, turns off no fast path, and is no part
    of what `torch.compile` traces and guards.
    """
    return patched(nn.Module, "_compiled_call_impl", wrap)


def around_backward(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Route `backward` and `autograd.grad` through `wrap(inner)`, however they were imported."""
    return patched(torch.autograd, "_engine_run_backward", wrap)


def not_compiled(function: F) -> F:
    """Inside a compiled region, run `function` as it is; what it calls may still be compiled."""
    return _skipped(function, callees_too=False)


def never_compiled(function: F) -> F:
    """Inside a compiled region, run `function` and all that it calls as they are."""
    return _skipped(function, callees_too=True)


def _skipped(function: F, callees_too: bool) -> F:
    # torch.compiler.disable would import the compiler, which takes seconds, and slow each call.
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
