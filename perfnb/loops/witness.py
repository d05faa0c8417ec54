"""What the hooks do besides stamping: describe the job once, and act between steps."""

from __future__ import annotations

import numbers
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from perfnb.data.images.loader import Images
from perfnb.loops.epochs import EpochVariable
from perfnb.loops.journal import Journal
from perfnb.loops.manual_batching import Gaps
from perfnb.loops.multi_optimizer import joins_step
from perfnb.loops.reader import Reader
from perfnb.loops.workload import Workload
from perfnb.probes.schedule import Watcher
from perfnb.recording.device import describe_device, record_event
from perfnb.recording.recorder import Recorder


class Witness:
    def __init__(
        self, recorder: Recorder, journal: Journal, reader: Reader, watcher: Watcher, gaps: Gaps
    ) -> None:
        self.is_curious = True
        """Until the first step has ended."""
        self.has_stepped = False
        self._recorder, self._journal, self._reader = recorder, journal, reader
        self._watcher, self._gaps, self._config = watcher, gaps, recorder.record.config
        self._met: set[str] = set()
        self._first_model: int | None = None
        self._has_loader = False
        self._stepped: list[int] = []
        self._marked = False
        self._steps = 0
        self.epoch: EpochVariable | None = None
        self.learning = watcher.learning
        self.workload = Workload(self._config)
        recorder.conclusions.append(self.workload.conclude)

    def _first(self, what: str) -> bool:
        is_first = what not in self._met
        self._met.add(what)
        return is_first

    def meet(self, model: nn.Module | None, tensors: Any, learns: bool) -> None:
        """Before a model's call, or with None before a backward pass."""
        first = next(model.parameters(), None) if model is not None else next(iter(tensors), None)
        if (
            isinstance(first, Tensor)
            and not first.is_cpu
            and not first.is_meta
            and self._first("device")
        ):
            self._recorder.record.environment.update(describe_device(first.device))
            if first.is_cuda:
                self._journal.follow_device(partial(record_event, first.device))
        if (
            model is not None
            and self._first(f"model, {learns}")
            and (learns or "model" not in self._config)
        ):
            self._config["model"] = _class_name(model)
        if model is not None and torch.is_grad_enabled():
            self.workload.add_model(model, learns)
        if learns and self._first("training"):
            stack = self._watcher.sampler.number(sys._getframe())
            self._gaps.trains_at(stack, is_forward=model is not None)
            if any(f.origin == "transformers.trainer" for f in self._watcher.sampler.frames(stack)):
                self._reader.sum_losses()

    def fetched(self, iterator: Any) -> None:
        if hasattr(iterator, "_dataset") and "training" not in self._met:
            self._has_loader = True
            self._config.update(
                data=type(iterator._dataset).__name__,
                batch_size=getattr(iterator._index_sampler, "batch_size", None),
                workers=iterator._num_workers,
            )
        self._recorder.tick()

    def reads_images(self, loader: Images) -> None:
        if "training" not in self._met:
            self._has_loader = True
            self._config.update(loader.describe(), data=loader.path)

    def evaluated(self, model: int, with_gradients: bool) -> None:
        self._first_model = self._first_model or model
        if not (self.has_stepped or with_gradients) and model == self._first_model:
            self.came_round()
        else:
            self._recorder.tick()

    def came_round(self) -> None:
        """A loop with no optimizer has had another turn."""
        self._watcher.beat()
        self._recorder.tick()

    def stepped(self, optimizer: Any, has_fetched: bool) -> None:
        """The reader will come to the same steps, but only later, from the journal."""
        key = id(optimizer)
        if not self.has_stepped:
            self._config["optimizer"] = type(optimizer).__name__
        if self._marked:
            return
        if not has_fetched and joins_step(key, self._stepped):
            self._stepped.append(key)
        else:
            self._stepped = [key]
            self._end_step()
        if self._steps == 1:
            self.workload.count_parameters(p for g in optimizer.param_groups for p in g["params"])

    def marked(self) -> None:
        """The optimizer has already counted the first marked step, if it was in it."""
        was_counted, self._marked = self.has_stepped and not self._marked, True
        if not was_counted:
            self._end_step()

    def _end_step(self) -> None:
        self._steps += 1
        if not self.has_stepped:
            self.has_stepped, self.is_curious = True, False
            with self._recorder.aside():
                self._watcher.restart()
                self.workload.count_parameters()
            self.epoch = None if self._has_loader else EpochVariable.find(sys._getframe())
        self._watcher.beat()
        self._recorder.tick()

    def note_epoch(self) -> None:
        """Before a step ends."""
        if self.epoch is not None and self.epoch.has_changed():
            self._journal.add((self._reader.epoch, None, None, self.epoch.count, None))

    def later(self, value: Any) -> Any:
        """Something that `float` can read once the journal's next event has passed, or None."""
        if not isinstance(value, Tensor):
            return float(value) if isinstance(value, numbers.Real) else None
        if value.is_cpu:
            return None if type(number := value.item()) is complex else number
        if value.is_meta or value.is_complex():
            return None
        if value.is_cuda and self._journal.on_device:
            return value.detach().to("cpu", torch.float32, non_blocking=True)
        return value.detach().clone()

    def forget(self) -> None:
        self.epoch = None


def _class_name(model: nn.Module) -> str:
    """Of the user's model, inside what compiles or distributes it."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _class_name(model.module)
    inner = getattr(model, "_orig_mod", None)
    return type(model).__name__ if inner is None else _class_name(inner)
