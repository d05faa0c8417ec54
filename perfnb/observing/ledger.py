"""Sums observed time into steps, and writes them into the record."""

from __future__ import annotations

from typing import Any

from perfnb.observing.logbook import Logbook
from perfnb.records.record import PHASES, STEP_PHASES, Record


class Part:
    """What has happened since an optimizer last stepped."""

    __slots__ = (*STEP_PHASES, "epoch", "fed", "keys", "loaded", "lr", "root", "sampled", "values")

    def __init__(self) -> None:
        self.data = self.forward = self.backward = self.optimizer = self.other = 0.0
        self.epoch = 0
        self.loaded = 0
        """Samples in the loader's batches."""
        self.fed = 0
        """Samples in the model's inputs, which count if there is no loader."""
        self.root: int | None = None
        """The first model that it trained."""
        self.sampled = False
        self.lr: Any = None
        self.keys: list[int] = []
        """The optimizers that have stepped."""
        self.values: list[tuple[str, Any]] = []


class Ledger:
    """A step is held back after its optimizer, since another may step on the same batch."""

    def __init__(self, record: Record, logbook: Logbook) -> None:
        self.open = Part()
        self.held: Part | None = None
        self.done = dict(record.seconds)
        """All that is in no open or held part."""
        self.last_samples = 1
        self.guessed_samples = False
        self._record, self._logbook = record, logbook
        self._epoch = 1

    @property
    def step(self) -> int:
        """The number of the step that the open part will most likely be."""
        return len(self._record.steps) + (self.held is not None)

    def hold(self, key: int | None) -> None:
        """End the open part, because the optimizer `key` has stepped or the user has marked it."""
        part, held, self.open = self.open, self.held, Part()
        if held is None:
            held = self.held = part
        else:
            for name in (*STEP_PHASES, "loaded", "values"):
                setattr(held, name, getattr(held, name) + getattr(part, name))
            held.sampled |= part.sampled
            held.epoch = held.epoch or part.epoch
            if key in held.keys or not held.fed:  # a second optimizer works on the same batch
                held.fed += part.fed
        if key is not None and key not in held.keys:
            held.keys.append(key)

    def close(self, samples: int | None = None) -> None:
        """Make a row of the held step."""
        step, self.held = self.held, None
        if step is None:
            return
        if samples is None:
            samples = step.loaded or step.fed
            if not samples:
                samples, self.guessed_samples = 1, True
        record, logbook, done = self._record, self._logbook, self.done
        self._epoch, self.last_samples = step.epoch or self._epoch, samples
        logbook.begin_step(self._epoch)
        if step.sampled:
            record.sampled.append(len(record.steps))
        seconds = step.data, step.forward, step.backward, step.optimizer, step.other
        record.add_step(self._epoch, samples, *seconds)
        for phase, spent in zip(STEP_PHASES, seconds, strict=True):
            done[phase] += spent
        for name, value in step.values:
            logbook.add(name, float(value), samples)
        logbook.end_step(None if step.lr is None else float(step.lr))

    def totals(self) -> dict[str, float]:
        parts = [part for part in (self.open, self.held) if part is not None]
        return {p: self.done[p] + sum(getattr(part, p, 0.0) for part in parts) for p in PHASES}
