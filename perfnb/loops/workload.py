"""The size of the model and of its inputs, so that a comparison can tell unlike work apart."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from perfnb.data.trees import leaves


class Workload:
    """Writes `parameters`, `input_shape` and `input_size` into a run's config."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._models: list[weakref.ref[nn.Module]] = []
        self._sizes: dict[int, int] = {}
        self._measured: int | None = None
        """The id of the model whose inputs are measured: the first that is trained."""
        self._in_training_mode = False
        self._batch_axis = self._elements = self._samples = 0

    def add_model(self, model: nn.Module, in_training_mode: bool) -> None:
        """Note a model that the first step calls with gradients on."""
        if not any(known() is model for known in self._models):
            self._models.append(weakref.ref(model))
        if self._measured is None or (in_training_mode and not self._in_training_mode):
            self._measured, self._in_training_mode = id(model), in_training_mode
            self._batch_axis = self._elements = self._samples = 0
            self._config.pop("input_shape", None)

    def count_parameters(self, stepped: Iterable[Tensor] = ()) -> None:
        """Call this after the first step, when lazy layers have their sizes."""
        models = [model for known in self._models if (model := known()) is not None]
        for parameter in (*stepped, *(p for model in models for p in model.parameters())):
            if not nn.parameter.is_lazy(parameter):
                self._sizes[id(parameter)] = parameter.numel()
        if self._sizes:
            self._config["parameters"] = sum(self._sizes.values())

    def add_input(self, model: nn.Module, inputs: Any) -> None:
        """Measure the arguments of a call that had gradients on."""
        if id(model) != self._measured or model.training != self._in_training_mode:
            return
        tensor = inputs[0] if type(inputs) is tuple and inputs else None
        if type(tensor) is not Tensor:
            tensors = (leaf for leaf in leaves(inputs) if isinstance(leaf, Tensor))
            tensor = max(tensors, key=torch.numel, default=None)
        if tensor is None or tensor.is_nested or tensor.ndim <= self._batch_axis:
            return
        shape = tensor.shape
        if not self._samples:
            # Only a loader's batch size can show that the input is time-first.
            batch = self._config.get("batch_size")
            self._batch_axis = int(shape[0] != batch and shape[1:2] == (batch,))
            self._config["input_shape"] = [n for i, n in enumerate(shape) if i != self._batch_axis]
        self._elements += shape.numel()
        self._samples += shape[self._batch_axis]

    def conclude(self) -> None:
        if self._samples:
            self._config["input_size"] = self._elements / self._samples
