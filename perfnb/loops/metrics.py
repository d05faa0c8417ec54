"""The metrics of an observed loop, logged when `train` would log them."""

from __future__ import annotations

from perfnb.records.record import Record
from perfnb.training.meters import Meters


class Logbook:
    def __init__(self, record: Record, log_every: int) -> None:
        self._record, self._log_every = record, log_every
        self._train, self._val = Meters(), Meters()
        self._epoch, self._epoch_began, self._epoch_before = 1, 0, 0
        self._lr: float | None = None
        self._logged_step = -1

    def add(self, name: str, value: float, samples: int) -> None:
        (self._val if name.startswith("val/") else self._train).add(name, value, max(1, samples))

    def begin_step(self, epoch: int) -> None:
        """Before a step's row and values are added."""
        if epoch != self._epoch:
            self._end_epoch(is_whole=True)
            self._epoch = epoch

    def end_step(self, lr: float | None) -> None:
        self._lr = lr
        if (len(self._record.steps) - 1) % self._log_every == 0:
            self._log_window()

    def end_validation(self) -> None:
        if means := self._val.phase_means():
            self._log(means, whole_phase=True)
            self._val = Meters()

    def finish(self) -> None:
        # The mean over part of an epoch must not compete for best.
        self._end_epoch(len(self._record.steps) - self._epoch_began >= self._epoch_before)
        self.end_validation()

    def _end_epoch(self, is_whole: bool) -> None:
        steps = len(self._record.steps)
        self._log_window()
        if is_whole:
            self._log(self._train.phase_means(), whole_phase=True)
        self._train = Meters()
        self._epoch_began, self._epoch_before = steps, steps - self._epoch_began

    def _log_window(self) -> None:
        values, step = self._train.window_means(), len(self._record.steps) - 1
        if self._lr is not None and step != self._logged_step:
            values["train/lr"] = self._lr
        self._logged_step = step
        self._log(values, whole_phase=False)

    def _log(self, values: dict[str, float], whole_phase: bool) -> None:
        step = max(0, len(self._record.steps) - 1)
        for name, value in values.items():
            self._record.add_metric(name, value, step, self._epoch, whole_phase)
