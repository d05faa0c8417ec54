"""`train`'s loop. It does what a hand-written one does, in the same order, and times the phases."""

from __future__ import annotations

import itertools
import math
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch

from perfnb.data.feed import Feed
from perfnb.data.trees import main_input
from perfnb.errors import PerfnbError
from perfnb.recording.metric_log import Meters, MetricLog, val_name
from perfnb.recording.recorder import Recorder
from perfnb.recording.user_calls import handled_by
from perfnb.speedups.target import Target
from perfnb.training.job import Job
from perfnb.training.modes import Modes, set_modes


class Loop:
    def __init__(
        self,
        job: Job,
        target: Target,
        train: Feed,
        val: Feed | None,
        recorder: Recorder,
        frozen: Modes,
    ) -> None:
        self._frozen = frozen
        self._elements = self._samples = 0
        self._job = job
        self._model = target.adapted_model(job.model)
        self._dtype, self._before_call = target.autocast, target.before_call
        self._scaler = torch.amp.GradScaler(job.device.type, enabled=self._dtype is torch.float16)
        if self._scaler.is_enabled():
            # A rank may have to step before it has had a batch, and that needs the scale.
            self._scaler.scale(torch.zeros((), device=job.device))
            # The first steps may overflow and be skipped, which a scheduler would warn of.
            job.optimizer._opt_called = True  # type: ignore[attr-defined]
        self._train, self._val = train, val
        self._recorder = recorder
        self._switch = recorder.timeline.switch
        self._inbox: dict[str, Any] = {}
        self._metrics = MetricLog(recorder.record, job.options.log_every)
        self._ranks = job.ranks

    def run(self) -> None:
        job, limit = self._job, self._job.options.steps
        job.optimizer.zero_grad()
        ranks = self._ranks
        sharing = ranks.sharing_gradients(job.optimizer, job.device) if ranks else nullcontext()
        with handled_by(log=self._inbox.__setitem__), torch.enable_grad(), sharing:
            for self._metrics.epoch in itertools.count(1):
                loss = self._epoch_loss(self._train_epoch(), "train/loss", "data", "other")
                if self._ranks is not None:
                    self._ranks.align_buffers(job.model)
                if self._val is not None:
                    means = self._validate(self._val)
                    loss = self._epoch_loss(means, "val/loss", "val", "validation")
                self._switch("optimizer")
                job.schedule.after_epoch(loss)
                self._switch("other")
                if self._metrics.epoch == job.epochs or self._metrics.steps == limit:
                    return

    def _epoch_loss(self, means: dict[str, float], name: str, source: str, phase: str) -> float:
        """Return the epoch's loss, averaged over the ranks, since a scheduler may act on it."""
        loss = means.get(name)
        if self._ranks is not None:
            loss = self._ranks.mean(loss, phase)
        if loss is None:
            raise self._no_batches(source)
        return loss

    def _train_epoch(self) -> dict[str, float]:
        options, switch = self._job.options, self._switch
        accumulate, steps_before = options.accumulate, self._metrics.steps
        limit = None if options.steps is None else (options.steps - steps_before) * accumulate
        batches = samples = full = 0  # of the step being accumulated
        switch("other")
        self._model.train()
        set_modes(self._frozen)
        if self._ranks is not None:
            self._ranks.begin_epoch(self._metrics.epoch)
        with closing(self._train.epoch(limit)) as feed:
            switch("data")
            for batch in feed:
                switch("forward")
                self._before_call(self._job.model, batch)
                with self._autocast():
                    loss, size, scores, targets = self._job.objective(self._model, batch)
                switch("backward")
                full = full or size * accumulate
                if self._ranks is not None:
                    is_last = batches + 1 == accumulate
                    self._ranks.backward(self._scaler.scale(loss), size, full, is_last)
                elif accumulate == 1:
                    self._scaler.scale(loss).backward()
                else:  # weighted by samples, so that the step equals one on the joined batches
                    self._scaler.scale(loss / (full / size)).backward()
                switch("other")
                self._measure(self._metrics.train, "train/", loss, size, scores, targets)
                self._describe_input(batch, size)
                del batch, loss, scores, targets  # or their memory could not serve the next batch
                batches, samples = batches + 1, samples + size
                if batches == accumulate:
                    self._step(samples, full)
                    batches = samples = full = 0
                switch("data")
        if batches:
            self._step(samples, full)
        while self._ranks is not None and self._step(0, 0):
            pass  # a rank that has run out of batches goes on stepping with the others' gradients
        switch("other")
        if self._metrics.steps == steps_before:
            raise self._no_batches("data")
        return self._metrics.end_epoch(may_be_partial=self._metrics.steps == options.steps)

    def _step(self, samples: int, full: int) -> bool:
        """Step the optimizer. Return False, without stepping, if no rank had samples."""
        optimizer = self._job.optimizer
        if self._ranks is not None:
            self._switch("backward")
            if not self._ranks.combine():
                return False
        self._switch("optimizer")
        if samples != full and self._ranks is None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad.mul_(full / samples)
        lr = optimizer.param_groups[0].get("lr")
        lr = lr.clone() if isinstance(lr, torch.Tensor) else lr
        self._scaler.step(optimizer)  # after `combine`, so that all ranks see an overflow
        self._scaler.update()
        optimizer.zero_grad()
        self._job.schedule.after_step()
        self._switch("other")
        self._metrics.end_step(lr)
        self._recorder.end_step(self._metrics.epoch, samples)
        return True

    def _validate(self, val: Feed) -> dict[str, float]:
        self._switch("validation")
        self._recorder.set_activity("Validating")
        self._model.eval()
        with torch.no_grad(), closing(val.epoch()) as feed:
            for batch in feed:
                with self._autocast():
                    outcome = self._job.objective(self._model, batch)
                self._measure(self._metrics.val, "val/", *outcome)
                del batch, outcome
                self._recorder.tick()
        self._recorder.set_activity("")
        return self._metrics.end_validation()

    def _describe_input(self, batch: Any, samples: int) -> None:
        """Record the input's size, so that a comparison can tell if two runs did the same work."""
        config, array = self._recorder.record.config, main_input(batch)
        if array is not None and samples:
            if "input_shape" not in config:
                self._recorder.describe(config={"input_shape": list(array.shape[1:])})
            self._elements += math.prod(array.shape)
            self._samples += samples
            self._recorder.describe(config={"input_size": self._elements / self._samples})

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return nullcontext()
        return torch.autocast(self._job.device.type, self._dtype)

    def _measure(
        self, meters: Meters, prefix: str, loss: torch.Tensor, size: int, scores: Any, targets: Any
    ) -> None:
        meters.add(f"{prefix}loss", loss.detach().reshape(()), size)
        if not {"accuracy", f"{prefix}accuracy"} & self._inbox.keys():  # the user's own comes first
            meters.add_accuracy(prefix, scores, targets, self._job.objective.ignore_index)
        for name in list(self._inbox):
            value = self._inbox.pop(name)
            if prefix == "val/":
                name = val_name(name)
            if name != f"{prefix}loss":  # the returned loss has that name
                meters.add(name, value, size)

    def _no_batches(self, name: str) -> PerfnbError:
        if self._metrics.epoch == 1:
            return PerfnbError(f"{name} gave no batches; check that it is not empty or used up.")
        return PerfnbError(
            f"{name} gave no batches in epoch {self._metrics.epoch}; pass one that starts over "
            "each time it is iterated."
        )
