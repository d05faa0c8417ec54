"""Makes `torch.compile(mode="reduce-overhead")` safe for a loop that was not written for it.

All of a process's graphs share their memory, and each new pass through them overwrites the last
one's outputs, gradients and saved activations. So we copy the first two out, and run a model
eagerly while a backward pass still needs the third.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from perfnb.data.trees import leaves, map_tensors
from perfnb.probes.patches import never_compiled, not_compiled
from perfnb.speedups import gpu
from perfnb.speedups.target import Target

_CHECKED_CALLS = 2
_VALUES = (Tensor, bool, int, float, str, type(None))

_graphed: dict[int, weakref.ref[nn.Module]] = {}
"""The models whose gradients may be in the graphs' memory."""
_copied = WeakIdKeyDictionary()
"""The gradients that are known not to be."""
_tokens: list[StorageWeakRef] = []
"""Each lives for as long as autograd keeps a graphed forward pass's saved tensors."""


class _Copy(torch.autograd.Function):
    """Copies in both directions, and holds `token` until its saved tensors are freed."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor | None) -> Tensor:
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.clone(), None


def graphed(model: nn.Module, target: Target) -> Any:
    """The module to call in place of `model`."""
    if why := _why_not(model):
        target.leave_out("compile", why)
        return model
    compiled: Any = torch.compile(model, mode="reduce-overhead")
    compiled.forward = _guarded(compiled.forward, model, target)
    return compiled


def _why_not(model: nn.Module) -> str | None:
    if gpu.device_of(model).type != "cuda":
        return gpu.NEEDS_CUDA
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return "a forward hook could keep a tensor that a CUDA graph overwrites"
    return None


def _guarded(replay: Callable[..., Any], model: nn.Module, target: Target) -> Callable[..., Any]:
    calls: Counter[bool] = Counter()

    @not_compiled
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not _may_replay(target):
            return model(*args, **kwargs)
        keep_gradients()
        _graphed[id(model)] = weakref.ref(model)
        calls[model.training] += 1
        held = _held_tensors(model) if calls[model.training] <= _CHECKED_CALLS else None
        args, kwargs = _with_own_gradients((args, kwargs))
        return _copied_out(replay(*args, **kwargs), model, held, target)

    return forward


@never_compiled
def _may_replay(target: Target) -> bool:
    _tokens[:] = [token for token in _tokens if not token.expired()]
    if _tokens:
        target.note("compile", "Calls that came while a backward pass was due ran without graphs.")
    # Checkpointing must run a model in the backward pass as it did before, and it saves through
    # these hooks.
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
    is_checkpointed = torch._C._current_graph_task_id() != -1 or hooks(True) is not None
    return not (_tokens or is_checkpointed or "compile" in target.left_out)


@never_compiled
def keep_gradients() -> None:
    """Move gradients out of the graphs' memory, since a loop may add to them or read them later."""
    models = [ref() for ref in _graphed.values()]
    _graphed.clear()
    found = {id(p): p for model in models if model is not None for p in model.parameters()}
    exposed: list[Any] = [p for p in found.values() if p.grad is not None and p.grad not in _copied]
    if exposed:
        with torch.inference_mode(False), torch.no_grad():
            copies = torch._foreach_mul([p.grad for p in exposed], 1)  # a few launches in all
        for parameter, copy in zip(exposed, copies, strict=True):
            parameter.grad, _copied[copy] = copy, None


@never_compiled
def _with_own_gradients(inputs: Any) -> Any:
    if not any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(inputs)):
        return inputs
    return map_tensors(inputs, lambda t: _Copy.apply(t, None) if t.requires_grad else t)


@never_compiled
def _held_tensors(model: nn.Module) -> list[Tensor]:
    attributes = [v for m in model.modules() for k, v in vars(m).items() if k != "_parameters"]
    return [leaf for leaf in leaves(attributes) if isinstance(leaf, Tensor)]


@never_compiled
def _copied_out(output: Any, model: nn.Module, held: list[Tensor] | None, target: Target) -> Any:
    """What cannot be copied ends the use of graphs, so that nothing overwrites it."""
    if odd := [leaf for leaf in leaves(output) if not isinstance(leaf, _VALUES)]:
        why = f"the model returns a {type(odd[0]).__name__}, which a CUDA graph would overwrite"
        target.leave_out("compile", why)
    if held is not None and {*map(id, _held_tensors(model))} - {*map(id, held)}:
        target.leave_out("compile", "the model keeps a tensor that a CUDA graph would overwrite")
    token = torch.empty(1, device="cpu")
    _tokens.append(StorageWeakRef(token.untyped_storage()))
    return map_tensors(output, lambda t: _Copy.apply(t, token) if t.requires_grad else t.clone())
