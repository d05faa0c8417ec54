"""Looks at the module calls of a loop's first steps, for what decides which speed-ups fit."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn


class Survey:
    def __init__(self) -> None:
        self.is_open = False
        self.has_autocast = False
        self.pixels = 0
        """In the largest batch that a convolution was given."""
        self._shapes: dict[int, deque[torch.Size]] = {}

    def note(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.has_autocast |= any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps")))
        convolves = isinstance(module, nn.modules.conv._ConvNd) and module.training
        if convolves and args and isinstance(args[0], Tensor):
            shape = args[0].shape
            self._shapes.setdefault(id(module), deque(maxlen=64)).append(shape[1:])
            self.pixels = max(self.pixels, shape[0] * math.prod(shape[2:]))

    @property
    def shapes_vary(self) -> bool:
        """Whether new shapes keep coming. A shared convolution sees the same few in each step."""
        return any(len(set(seen)) > max(1, len(seen) / 2) for seen in self._shapes.values())
