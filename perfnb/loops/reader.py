"""Turns the journal's events into phases and steps, by the rules in docs/reference.md.

Each event's method takes the event's start, its end and two values. The time between two events is
a gap, whose phase depends on the events around it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from perfnb.loops.evaluations import ModelRoles, PendingEvaluation
from perfnb.loops.gap_timing import GapTimer, PendingSamples
from perfnb.loops.loader_passes import LoaderPasses
from perfnb.loops.manual_batching import BatchingCode
from perfnb.loops.spans import SpanLog
from perfnb.loops.step_totals import StepTotals, joins_step
from perfnb.recording.metric_log import MetricLog, val_name
from perfnb.recording.recorder import Recorder

BEGUN, ENDED = -1, -2
"""In place of a batch's size: a pass over a loader has begun, or has ended."""


class Reader:
    def __init__(
        self,
        recorder: Recorder,
        began: float,
        log_every: int,
        batching: BatchingCode,
        keep_sample: Callable[[int, str, int, float], None],
        saw_loss: Callable[[int, float], None],
    ) -> None:
        self._recorder, self._metrics = recorder, MetricLog(recorder.record, log_every)
        self.spans, self._passes, self._saw_loss = SpanLog(recorder), LoaderPasses(), saw_loss
        self.totals = StepTotals(recorder, self._metrics, self.spans.step_ended)
        self.batching = batching
        self._keep = lambda *sample: keep_sample(self.totals.step, *sample)
        self._gaps = GapTimer(began, self.totals, self._passes, batching, self._keep)
        self._book_gap = self._gaps.book
        self._in_fetch, self._in_unclaimed = PendingSamples(self._keep), PendingSamples(self._keep)
        self._undecided: PendingEvaluation | None = None
        self._early: list[tuple[int, float, str]] = []
        """Stack samples from an evaluation call whose own event has not been read yet."""
        self._validating = self._in_batch = self._saw_forward = self._sampled = self._marked = False
        self._has_val_values = self._closure_has_run = False
        self._models = ModelRoles()
        self._size = 1
        self._named_epoch = 0
        self._just_validated = False
        """True from the end of a validation loop until the next fetch or training call."""

    def fetch(self, began: float, ended: float, key: int, size: int) -> None:
        if self._undecided is not None:
            self._passes.evaluated(training_follows=False)
            self._decide(is_validation=True)
        passes, before = self._passes, self._passes.latest
        current = passes.turn_to(key, is_new=size == BEGUN)
        if current is not before:
            self._claim_waits(is_validation=False)
        self._end_batch()
        self._validating = self._validating and bool(current.validates)
        self._book_gap(began, ended, "validation" if self._validating else "other")
        if not self._marked:
            self.totals.close()
        self._just_validated = bool(current.validates)
        if current.validates:
            self.totals.validation["data"] += ended - began
            self._validating = size != ENDED
        elif current.validates is None:
            self.totals.unclaimed += ended - began
        else:
            self.totals.open.data += ended - began
        if self._in_fetch.samples:
            self._in_unclaimed.add(self._in_fetch.take())
            if current.validates is not None:
                self._claim_waits(current.validates)
        if size == ENDED:
            passes.end(key)
        elif size != BEGUN:
            passes.fetched(size)

    def forward(self, began: float, ended: float, root: int, size: int) -> None:
        """A model's call in training mode, with gradients."""
        self._saw_forward = True
        self._models.learners.add(root)
        if self._undecided is not None:
            self._decide(self._looks_like_validation(self._undecided))
        self._book_gap(began, ended, "forward" if self._in_batch else "other")
        if not self._in_batch:
            self._begin_batch(root, size)
        self.totals.open.forward += ended - began

    def evaluation(
        self, began: float, ended: float, root: int, about: tuple[int, bool, bool]
    ) -> None:
        """Any other call of a model: its input's size, whether in eval mode, and with gradients."""
        size, in_eval_mode, with_gradients = about
        self._saw_forward, self._size = True, size
        if self._in_batch and (
            with_gradients or root not in self._models.learners or not in_eval_mode
        ):
            self._book_gap(began, ended, "forward")
            self.totals.open.forward += ended - began
            return
        undecided = self._undecided
        if undecided is not None and with_gradients and root in self._models.learners:
            self._decide(self._looks_like_validation(undecided) and bool(undecided.in_eval_mode))
            undecided = None
        if undecided is None:
            on_val_pass = self._validating and self._passes.latest.validates
            self._book_gap(began, ended, "validation" if on_val_pass else "other")
            undecided = self._undecided = PendingEvaluation(root, size)
        else:
            self._gaps.leave_to(began, ended, undecided)
        undecided.forward += ended - began
        if self._early:
            undecided.samples, self._early = undecided.samples + self._early, []
        if not with_gradients:
            undecided.in_eval_mode[root] = in_eval_mode
            self._models.quiet.add(root)

    def backward(self, began: float, ended: float, loss: Any, accumulates: bool) -> None:
        """`accumulates` is False for `autograd.grad`, after which the batch is still in use."""
        self._confirm_training()
        # If no module call was seen, as with a compiled function, the gap is the forward pass.
        self._book_gap(began, ended, "forward" if self._saw_forward else "unseen")
        part = self.totals.open
        part.forward, self.totals.after_forward = part.forward + self.totals.after_forward, 0.0
        part.backward += ended - began
        if accumulates:
            self._in_batch = False
            if loss is not None:
                self.totals.add_loss(loss)
                self._saw_loss(self.totals.step, float(loss[0]))

    def zero_grad(self, began: float, ended: float, *_: None) -> None:
        self._book_gap(began, ended, "forward" if self._in_batch else "other")
        self.totals.open.optimizer += ended - began
        self.totals.discarded_losses = len(self.totals.losses)

    def begin_optimizer(self, began: float, ended: float, key: int, lr: Any) -> None:
        self._end_batch()
        self._book_gap(began, ended, "other")
        held = self.totals.held
        if held is not None and not self._marked and not joins_step(key, held.keys):
            self.totals.close(again=key)
        self._gaps.stepping, self.totals.open.lr, self._closure_has_run = key, lr, False

    def end_optimizer(self, began: float, ended: float, *_: None) -> None:
        self._book_gap(began, ended, "optimizer")
        key, self._gaps.stepping = self._gaps.stepping, None
        self._end_part(key, ended)

    def mark(self, began: float, ended: float, samples: int | None, _: None) -> None:
        self._marked = True
        if self._undecided is not None:
            self._confirm_training()
        self._book_gap(began, ended, "other")
        self._end_part(None, ended)
        self.totals.close(samples)

    def section(self, began: float, ended: float, phase: str, _: None) -> None:
        self._book_gap(began, ended, "other")
        self._in_fetch.place("data")
        if phase == "data":
            self.totals.open.data += ended - began
        else:
            self.totals.done[phase] += ended - began
            self._just_validated = True

    def aside(self, began: float, ended: float, *_: None) -> None:
        self._gaps.skip(began, ended)
        self.totals.done["perfnb"] += ended - began

    def finish(self, began: float, ended: float, *_: None) -> None:
        if self._undecided is not None:
            self._passes.evaluated(training_follows=False)
            self._decide(is_validation=True)
        self._end_batch()
        self._book_gap(began, ended, "other")
        self.totals.finish()
        self._gaps.in_other.place("other")
        self._in_unclaimed.place("data")

    def epoch(self, _: None, __: None, number: int, ___: None) -> None:
        self._named_epoch = number

    def set_sampled(self, _: None, __: None, sampled: bool, ___: None) -> None:
        self._sampled = sampled

    def metric(self, _: None, __: None, name: str, about: tuple[Any, bool]) -> None:
        """A value given to `perfnb.log`, and whether that was in a `validation` section."""
        (value, in_section), totals = about, self.totals
        # An epoch's summary often logs its training means together with validation's.
        follows = self._just_validated and not name.startswith(("train/", "train_"))
        is_evaluating = self._validating or (self._undecided and self._undecided.in_eval_mode)
        if in_section or is_evaluating or follows:
            name = val_name(name)
        if name.startswith("val/"):
            self._has_val_values = True
            if not self._marked:
                totals.close()
            self._metrics.val.add(name, float(value), self._size or 1)
        elif name != "train/loss":  # the observed loss has that name
            totals.add_value(name, value)

    def sample(self, _: None, __: None, stack: int, about: tuple[float, str]) -> None:
        seconds, phase = about
        if phase in ("other", "data"):
            pending = self._gaps.samples if phase == "other" else self._in_fetch
            pending.add([(stack, seconds)])
        elif phase != "evaluation":
            self._keep(phase, stack, seconds)
        elif self._undecided is not None:
            self._undecided.samples.append((stack, seconds, "forward"))
        elif self._in_batch:
            self._keep("forward", stack, seconds)
        else:  # the event of this call is yet to come
            self._early.append((stack, seconds, "forward"))

    def publish(self) -> None:
        """Record the seconds by phase so far."""
        seconds, undecided = self.totals.seconds(), self._undecided
        seconds["other"] += self._gaps.carried + (undecided.between if undecided else 0)
        seconds["forward"] += undecided.forward if undecided else 0
        self._recorder.set_seconds(seconds)

    def _looks_like_validation(self, undecided: PendingEvaluation) -> bool:
        """Judge pending evaluation calls at the moment when training resumes."""
        latest, has_stepped = self._passes.latest, self.totals.step > 0
        is_validation = bool(latest.validates and self._validating)
        is_validation |= self._models.validated(undecided, latest, has_stepped)
        if is_validation:
            self._passes.evaluated(training_follows=True)
        return is_validation

    def _decide(self, is_validation: bool) -> None:
        undecided, self._undecided = self._undecided, None
        assert undecided is not None
        if is_validation:
            self.totals.validation["forward"] += undecided.forward
            self.totals.validation["other"] += undecided.between
            self._validating = bool(self._passes.latest.validates)
            if self._validating:
                self._claim_waits(is_validation=True)
        else:
            self.totals.open.forward += undecided.forward + undecided.between
        for stack, seconds, phase in undecided.samples:
            phase = (
                "forward" if not is_validation else "validation" if self.totals.trained else phase
            )
            self._keep(phase, stack, seconds)

    def _claim_waits(self, is_validation: bool) -> None:
        self.totals.claim_waits(is_validation)
        self._in_unclaimed.place("validation" if is_validation and self.totals.trained else "data")

    def _confirm_training(self) -> None:
        """Book the calls before a backward pass as training."""
        if (undecided := self._undecided) is not None:
            self._decide(is_validation=False)
            self._models.learners.add(undecided.root)
            if not self._in_batch:
                self._begin_batch(undecided.root, undecided.size)
        elif not self._in_batch and not self._saw_forward:
            if not self.totals.trained:
                self.totals.lead += self._gaps.carried
                self._gaps.carried = 0.0
            self._begin_batch(0, 0)

    def _begin_batch(self, root: int, size: int) -> None:
        """Begin training on a batch, and count its samples."""
        if self._gaps.stepping is not None and self._closure_has_run:
            self._in_batch = True  # LBFGS runs its closure many times in a step
            return
        part, loaded, self._closure_has_run = self.totals.open, self._passes.take(size), True
        self.totals.trained = self._in_batch = True
        self._validating = self._just_validated = False
        part.sampled |= self._sampled
        if self.totals.unclaimed:
            self._claim_waits(is_validation=False)
        if self._has_val_values:
            self._has_val_values = False
            self._metrics.end_validation()
        if part.root is None:
            part.root = root
        if loaded is not None:
            part.loaded += loaded
            part.batches += 1
            part.epoch = self._passes.epoch
        elif root == part.root:
            part.fed += size

    def _end_batch(self) -> None:
        """End the batch. Time after a forward pass with no backward pass goes to `other`."""
        self.totals.open.other += self.totals.after_forward
        self.totals.after_forward, self._in_batch = 0.0, False

    def _end_part(self, key: int | None, at: float) -> None:
        self._end_batch()
        totals = self.totals
        totals.trained, totals.open.ended = True, at
        if self._passes.epoch == 0:
            totals.open.epoch = self._named_epoch
        self._gaps.end_part()
        if totals.held is None:
            self._models.next_step()
        totals.hold(key)
