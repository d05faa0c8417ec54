"""Train and eval mode: which parts of a model the user has frozen, and keeping them so."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torch.optim import Optimizer

Modes = dict[nn.Module, bool]
"""Whether each module is in train mode. Parents come before their children."""


def modes_of(model: nn.Module) -> Modes:
    return {module: module.training for module in model.modules()}


def set_modes(modes: Modes) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.train(training)  # a module may override this, as LoRA layers do


def frozen_parts(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Module]:
    """The outermost submodules that are to stay in eval mode while the model trains, by path.

    Eval mode on the model itself, or on a Hugging Face model inside it, is usually left over from
    validation or `from_pretrained`. There, only children that have weights and train none of them
    stay in eval mode.
    """
    trained = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}

    def learns(module: nn.Module) -> bool:
        return not trained.isdisjoint(module.parameters())

    def within(module: nn.Module) -> Iterator[nn.Module]:
        if module.training:
            for child in module.children():
                yield from within(child)
        elif learns(module) and (module is model or hasattr(module, "from_pretrained")):
            for child in module.children():
                if child.training or (list(child.parameters()) and not learns(child)):
                    yield from within(child)
        else:
            yield module

    found = set(within(model)) if any(modes_of(model).values()) else set()
    return {path: module for path, module in model.named_modules() if module in found}
