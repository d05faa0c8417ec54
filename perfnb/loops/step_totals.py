"""Sums observed time into steps, and writes them into the record."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

from perfnb.loops.losses import Divisor, combined
from perfnb.loops.metrics import Logbook
from perfnb.records.record import PHASES, STEP_PHASES, Record

_MAX_VALUES = 2000


class Part:
    """What has happened since an optimizer last stepped."""

    __slots__ = (
        *STEP_PHASES,
        *"batches ended epoch fed keys loaded lr root sampled values".split(),
    )

    def __init__(self) -> None:
        self.data = self.forward = self.backward = self.optimizer = self.other = 0.0
        self.epoch = 0
        self.ended = 0.0
        self.batches = self.loaded = 0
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

    def __init__(
        self, record: Record, logbook: Logbook, step_ended: Callable[[float], None]
    ) -> None:
        self.open = Part()
        self.held: Part | None = None
        self.done = dict(record.seconds)
        """All that is in no open or held part."""
        self.trained = False
        self.lead = 0.0
        """Gaps before any training."""
        self.unclaimed = 0.0
        """Waits for a pass of unknown use."""
        self.after_forward = 0.0
        """Gaps that are the loss, if a backward pass follows."""
        self.validation = dict.fromkeys(("data", "forward", "other"), 0.0)
        self.losses: list[tuple[Any, Divisor]] = []
        """Since an optimizer last stepped."""
        self.discarded_losses = 0
        """Those before a `zero_grad`, which count only if no other follows."""
        self.sums_losses = False
        """Set for a trainer that is known to weigh its losses itself."""
        self._most_losses = 1
        self._unmerged: tuple[Part, Part] | None = None
        """The held step's two parts, if the second may yet prove to be a step of its own."""
        self._last_samples = 1
        self._guessed_samples = False
        self._record, self._logbook, self._step_ended = record, logbook, step_ended
        self._epoch = 1

    @property
    def step(self) -> int:
        """The number of the step that the open part will most likely be."""
        return len(self._record.steps) + (self.held is not None)

    def hold(self, key: int | None) -> None:
        """End the open part, because the optimizer `key` has stepped or the user has marked it."""
        if self.losses:
            self._take_losses(key)
        part, held, self.open = self.open, self.held, Part()
        if held is None:
            held = self.held = part
        else:
            is_second = len(held.keys) == 1 and key not in (None, *held.keys)
            self._unmerged = (copy(held), part) if is_second and part.root is not None else None
            for name in (*STEP_PHASES, "loaded", "values"):
                setattr(held, name, getattr(held, name) + getattr(part, name))
            held.sampled |= part.sampled
            held.ended = part.ended
            held.epoch = held.epoch or part.epoch
            if key in held.keys or not held.fed:  # a second optimizer works on the same batch
                held.fed += part.fed
        if key is not None and key not in held.keys:
            held.keys.append(key)

    def _take_losses(self, key: int | None) -> None:
        losses, self.losses, self.discarded_losses = self.losses, [], 0
        most = self._most_losses = max(self._most_losses, len(losses))
        if most == 1 or self.sums_losses:
            loss = sum(float(value) for value, _ in losses)
        else:
            loss = combined(losses, most, on_one_batch=self.open.batches == 1)
        keys = self.held.keys if self.held is not None else []
        turn = keys.index(key) if key in keys else len(keys)
        name = f"train/loss_{turn + 1}" if turn and key is not None else "train/loss"
        self.open.values.append((name, loss))

    def add_loss(self, loss: tuple[Any, Divisor]) -> None:
        if self.discarded_losses or len(self.losses) >= _MAX_VALUES:  # no optimizer takes them
            self.losses, self.discarded_losses = [], 0
        self.losses.append(loss)

    def add_value(self, name: str, value: Any) -> None:
        """To the step that is being trained or, between steps, to the one before."""
        if self.open.root is not None and len(self.open.values) < _MAX_VALUES:
            self.open.values.append((name, value))
        elif self.held is not None and len(self.held.values) < _MAX_VALUES:
            self.held.values.append((name, value))
        else:
            self._logbook.add(name, float(value), self._last_samples)

    def claim_waits(self, is_validation: bool) -> None:
        if is_validation:
            self.validation["data"] += self.unclaimed
        else:
            self.open.data += self.unclaimed
        self.unclaimed = 0.0

    def close(self, samples: int | None = None, again: int | None = None) -> None:
        """Make a row of the held step. `again` is an optimizer that is about to step again."""
        step, unmerged, self.held, self._unmerged = self.held, self._unmerged, None, None
        if step is None:
            return
        if unmerged is not None and again == step.keys[1]:  # it has taken over from the first
            first, step = unmerged
            step.values = [(n.replace("train/loss_2", "train/loss"), v) for n, v in step.values]
            self._add_row(first, None)
        self._add_row(step, samples)

    def _add_row(self, step: Part, samples: int | None) -> None:
        if samples is None:
            samples = step.loaded or step.fed
            if not samples:
                samples, self._guessed_samples = 1, True
        record, logbook, done = self._record, self._logbook, self.done
        self._epoch, self._last_samples = step.epoch or self._epoch, samples
        logbook.begin_step(self._epoch)
        if step.sampled:
            record.sampled.append(len(record.steps))
        seconds = step.data, step.forward, step.backward, step.optimizer, step.other
        record.add_step(self._epoch, samples, *seconds)
        self._step_ended(step.ended)
        for phase, spent in zip(STEP_PHASES, seconds, strict=True):
            done[phase] += spent
        for name, value in step.values:
            logbook.add(name, float(value), samples)
        logbook.end_step(None if step.lr is None else float(step.lr))

    def finish(self) -> None:
        self.close()
        for name, value in self.open.values:
            self._logbook.add(name, float(value), self._last_samples)
        self._logbook.finish()
        if self._guessed_samples:
            self._record.notes["samples"] = (
                "No batch was seen in some steps, and each counts as one sample; "
                "perfnb.mark_step(samples) gives the number."
            )

    def totals(self) -> dict[str, float]:
        """In a cell that has not trained, nothing is set-up or validation."""
        parts = [part for part in (self.open, self.held) if part is not None]
        seconds = {p: self.done[p] + sum(getattr(part, p, 0.0) for part in parts) for p in PHASES}
        seconds["data"] += self.unclaimed
        seconds["other"] += self.after_forward
        seconds["setup" if self.trained else "other"] += self.lead
        for phase, spent in self.validation.items():
            seconds["validation" if self.trained else phase] += spent
        return seconds
