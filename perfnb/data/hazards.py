"""Signs that loading on a thread would change a run's result."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from perfnb.data.trees import leaves


def _generator_states() -> dict[str, Any]:
    legacy: Any = np.random.get_state()
    states = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "NumPy": (legacy[1].tobytes(), *legacy[2:]) if isinstance(legacy, tuple) else repr(legacy),
        "Python": random.getstate(),
    }
    if torch.cuda.is_initialized():
        states["CUDA"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states


def _addresses(batch: Any) -> set[int]:
    return {
        leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf.ctypes.data
        for leaf in leaves(batch)
        if (isinstance(leaf, np.ndarray) and leaf.size)
        or (isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.numel())
    }


def _seeds_only_at_the_start(source: Any) -> bool:
    """Torch's samplers draw at an epoch's first batch, which is always loaded inline."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    if getattr(source.sampler, "generator", None) is torch.default_generator:
        return False  # from generator=torch.manual_seed(...); it draws again at the epoch's end
    samplers = (source.sampler, source.batch_sampler)
    return all(
        s is None or type(s).__module__.startswith("torch.") or hasattr(s, "draws_at_the_start")
        for s in samplers
    )


class Hazards:
    """Watches batches being loaded inline, and the steps between them."""

    def __init__(self, source: Any, model: torch.nn.Module) -> None:
        self._model = model
        self._first_is_safe = _seeds_only_at_the_start(source)
        self._states: dict[str, Any] = {}
        self._loading_draws: set[str] = set()
        self._step_draws: set[str] = set()
        self._previous: list[Any] = []
        self._calls_model = self._reuses_memory = False

    def _drawn_since_last_look(self) -> set[str]:
        before, self._states = self._states, _generator_states()
        return {name for name in before if before[name] != self._states[name]}

    @contextmanager
    def loading(self, first_of_epoch: bool) -> Iterator[None]:
        by_step = self._drawn_since_last_look()
        if first_of_epoch:
            self._previous.clear()
        else:
            self._step_draws |= by_step

        def note_call(module: torch.nn.Module, _: Any) -> None:
            self._calls_model |= any(module is own for own in self._model.modules())

        # A global hook leaves the model untouched, and works for scripted and compiled ones.
        with torch.nn.modules.module.register_module_forward_pre_hook(note_call):
            yield
        by_loading = self._drawn_since_last_look()
        if not (first_of_epoch and self._first_is_safe):
            self._loading_draws |= by_loading

    def loaded(self, batch: Any) -> None:
        # The earlier batches are still held, so an equal address is the same memory, not a reuse
        # of freed memory.
        same_object = isinstance(batch, list | dict) and any(batch is b for b in self._previous)
        self._reuses_memory |= same_object or bool(_addresses(batch) & _addresses(self._previous))
        self._previous.append(batch)

    def found(self) -> str | None:
        if shared := sorted(self._loading_draws & self._step_draws):
            return (
                f"loading and the step both draw from {shared[0]}'s global random generator, so a "
                "thread would make a seeded run unrepeatable; give the data its own generator, or "
                "use DataLoader workers"
            )
        if self._calls_model:
            return "loading calls the model, so batches loaded ahead would see older weights"
        if self._reuses_memory:
            return "batches share memory, so loading ahead could overwrite the one in use"
        return None
