"""Reads a journal's events, and decides what each moment was. docs/profile.md gives the rules.

Every method that takes an event has the same four parameters: when it began and ended, and two
values. Time between two events is a gap, and what it was depends on its neighbours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from perfnb.loops.evaluations import Models, Undecided
from perfnb.loops.gap_timing import Between
from perfnb.loops.loader_passes import Passes
from perfnb.loops.manual_batching import Gaps
from perfnb.loops.metrics import Logbook
from perfnb.loops.multi_optimizer import joins_step
from perfnb.loops.pending_samples import Pile
from perfnb.loops.step_totals import Ledger
from perfnb.records.record import Record

BEGUN, ENDED = -1, -2
"""In place of a batch's size: a pass over a loader has begun, or has ended."""


class Reader:
    def __init__(
        self,
        record: Record,
        began: float,
        log_every: int,
        gaps: Gaps,
        keep_sample: Callable[[int, str, int, float], None],
        step_ended: Callable[[float], None] = lambda at: None,
    ) -> None:
        self._record, self._logbook = record, Logbook(record, log_every)
        self._ledger, self._passes = Ledger(record, self._logbook, step_ended), Passes()
        self._keep = lambda *sample: keep_sample(self._ledger.step, *sample)
        self._between = Between(began, self._ledger, self._passes, gaps, self._keep)
        self._book_gap = self._between.book
        self._in_fetch, self._in_unclaimed = Pile(self._keep), Pile(self._keep)
        self._undecided: Undecided | None = None
        self._early: list[tuple[int, float, str]] = []
        """Samples in the call that is about to become undecided."""
        self._validating = self._using = self._saw_forward = self._sampled = self._marked = False
        self._has_val_values = self._closure_has_run = False
        self._models = Models()
        self._size = 1
        self._named_epoch = 0
        self._just_validated = False
        """True from the end of a validation loop until the next fetch or training call."""
        self.saw_loss: Callable[[int, float], None] = lambda step, loss: None

    @property
    def trained(self) -> bool:
        return self._ledger.trained

    def sum_losses(self) -> None:
        self._ledger.sums_losses = True

    def fetch(self, began: float, ended: float, key: int, size: int) -> None:
        if self._undecided is not None:
            self._passes.evaluated(training_follows=False)
            self._decide(is_validation=True)
        passes, before = self._passes, self._passes.latest
        current = passes.turn_to(key, is_new=size == BEGUN)
        if current is not before:
            self._claim_waits(is_validation=False)
        self._stop_using()
        self._validating = self._validating and bool(current.validates)
        self._book_gap(began, ended, "validation" if self._validating else "other")
        if not self._marked:
            self._ledger.close()
        self._just_validated = bool(current.validates)
        if current.validates:
            self._ledger.validation["data"] += ended - began
            self._validating = size != ENDED
        elif current.validates is None:
            self._ledger.unclaimed += ended - began
        else:
            self._ledger.open.data += ended - began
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
        self._book_gap(began, ended, "forward" if self._using else "other")
        if not self._using:
            self._use(root, size)
        self._ledger.open.forward += ended - began

    def evaluation(
        self, began: float, ended: float, root: int, about: tuple[int, bool, bool]
    ) -> None:
        """Any other call of a model: its input's size, whether in eval mode, and with gradients."""
        size, in_eval_mode, with_gradients = about
        self._saw_forward, self._size = True, size
        if self._using and (
            with_gradients or root not in self._models.learners or not in_eval_mode
        ):
            self._book_gap(began, ended, "forward")
            self._ledger.open.forward += ended - began
            return
        undecided = self._undecided
        if undecided is not None and with_gradients and root in self._models.learners:
            self._decide(self._looks_like_validation(undecided) and bool(undecided.in_eval_mode))
            undecided = None
        if undecided is None:
            on_val_pass = self._validating and self._passes.latest.validates
            self._book_gap(began, ended, "validation" if on_val_pass else "other")
            undecided = self._undecided = Undecided(root, size)
        else:
            self._between.leave_to(began, ended, undecided)
        undecided.forward += ended - began
        if self._early:
            undecided.samples, self._early = undecided.samples + self._early, []
        if not with_gradients:
            undecided.in_eval_mode[root] = in_eval_mode
            self._models.quiet.add(root)

    def backward(self, began: float, ended: float, loss: Any, accumulates: bool) -> None:
        """It does not accumulate in `autograd.grad`, which leaves the batch in use."""
        self._learn()
        # With no module in sight, as in a compiled function, the gap is the forward pass.
        self._book_gap(began, ended, "forward" if self._saw_forward else "unseen")
        part = self._ledger.open
        part.forward, self._ledger.after_forward = part.forward + self._ledger.after_forward, 0.0
        part.backward += ended - began
        if accumulates:
            self._using = False
            if loss is not None:
                self._ledger.add_loss(loss)
                self.saw_loss(self._ledger.step, float(loss[0]))

    def zero_grad(self, began: float, ended: float, *_: None) -> None:
        self._book_gap(began, ended, "forward" if self._using else "other")
        self._ledger.open.optimizer += ended - began
        self._ledger.discarded_losses = len(self._ledger.losses)

    def begin_optimizer(self, began: float, ended: float, key: int, lr: Any) -> None:
        self._stop_using()
        self._book_gap(began, ended, "other")
        held = self._ledger.held
        if held is not None and not self._marked and not joins_step(key, held.keys):
            self._ledger.close(again=key)
        self._between.stepping, self._ledger.open.lr, self._closure_has_run = key, lr, False

    def end_optimizer(self, began: float, ended: float, *_: None) -> None:
        self._book_gap(began, ended, "optimizer")
        key, self._between.stepping = self._between.stepping, None
        self._end_part(key, ended)

    def mark(self, began: float, ended: float, samples: int | None, _: None) -> None:
        self._marked = True
        if self._undecided is not None:
            self._learn()
        self._book_gap(began, ended, "other")
        self._end_part(None, ended)
        self._ledger.close(samples)

    def section(self, began: float, ended: float, phase: str, _: None) -> None:
        self._book_gap(began, ended, "other")
        self._in_fetch.place("data")
        if phase == "data":
            self._ledger.open.data += ended - began
        else:
            self._ledger.done[phase] += ended - began
            self._just_validated = True

    def aside(self, began: float, ended: float, *_: None) -> None:
        self._between.skip(began, ended)
        self._ledger.done["perfnb"] += ended - began

    def finish(self, began: float, ended: float, *_: None) -> None:
        if self._undecided is not None:
            self._passes.evaluated(training_follows=False)
            self._decide(is_validation=True)
        self._stop_using()
        self._book_gap(began, ended, "other")
        self._ledger.finish()
        self._between.finish()
        self._in_unclaimed.place("data")

    def epoch(self, _: None, __: None, number: int, ___: None) -> None:
        self._named_epoch = number

    def set_sampled(self, _: None, __: None, sampled: bool, ___: None) -> None:
        self._sampled = sampled

    def metric(self, _: None, __: None, name: str, about: tuple[Any, bool]) -> None:
        """A value given to `perfnb.log`, and whether that was in a `validation` section."""
        (value, in_section), ledger = about, self._ledger
        # An epoch's summary often logs its training means together with validation's.
        follows = self._just_validated and not name.startswith(("train/", "train_"))
        is_evaluating = self._validating or (self._undecided and self._undecided.in_eval_mode)
        if in_section or is_evaluating or follows:
            name = "val/" + name.removeprefix("train/").removeprefix("val/")
        if name.startswith("val/"):
            self._has_val_values = True
            if not self._marked:
                ledger.close()
            self._logbook.add(name, float(value), self._size)
        elif name != "train/loss":  # which is the one that was observed
            ledger.add_value(name, value)

    def sample(self, _: None, __: None, stack: int, about: tuple[float, str]) -> None:
        seconds, phase = about
        if phase in ("other", "data"):
            pile = self._between.samples if phase == "other" else self._in_fetch
            pile.add([(stack, seconds)])
        elif phase != "evaluation":
            self._keep(phase, stack, seconds)
        elif self._undecided is not None:
            self._undecided.samples.append((stack, seconds, "forward"))
        elif self._using:
            self._keep("forward", stack, seconds)
        else:  # the event of this call is yet to come
            self._early.append((stack, seconds, "forward"))

    def publish(self) -> None:
        """Write the totals so far."""
        seconds, undecided = self._ledger.totals(), self._undecided
        seconds["other"] += self._between.carried + (undecided.between if undecided else 0)
        seconds["forward"] += undecided.forward if undecided else 0
        self._record.seconds.update(seconds)

    def _looks_like_validation(self, undecided: Undecided) -> bool:
        """Before training goes on."""
        latest, has_stepped = self._passes.latest, self._ledger.step > 0
        is_validation = bool(latest.validates and self._validating)
        is_validation |= self._models.validated(undecided, latest, has_stepped)
        if is_validation:
            self._passes.evaluated(training_follows=True)
        return is_validation

    def _decide(self, is_validation: bool) -> None:
        undecided, self._undecided = self._undecided, None
        assert undecided is not None
        if is_validation:
            self._ledger.validation["forward"] += undecided.forward
            self._ledger.validation["other"] += undecided.between
            self._validating = bool(self._passes.latest.validates)
            if self._validating:
                self._claim_waits(is_validation=True)
        else:
            self._ledger.open.forward += undecided.forward + undecided.between
        for stack, seconds, phase in undecided.samples:
            phase = (
                "forward" if not is_validation else "validation" if self._ledger.trained else phase
            )
            self._keep(phase, stack, seconds)

    def _claim_waits(self, is_validation: bool) -> None:
        self._ledger.claim_waits(is_validation)
        self._in_unclaimed.place("validation" if is_validation and self.trained else "data")

    def _learn(self) -> None:
        """A backward pass shows that what came before it was training."""
        if (undecided := self._undecided) is not None:
            self._decide(is_validation=False)
            self._models.learners.add(undecided.root)
            if not self._using:
                self._use(undecided.root, undecided.size)
        elif not self._using and not self._saw_forward:
            if not self._ledger.trained:
                self._ledger.lead += self._between.carried
                self._between.carried = 0.0
            self._use(0, 0)

    def _use(self, root: int, size: int) -> None:
        """Training begins on a batch."""
        if self._between.stepping is not None and self._closure_has_run:
            self._using = True  # LBFGS runs its closure many times in a step
            return
        part, loaded, self._closure_has_run = self._ledger.open, self._passes.take(size), True
        self._ledger.trained = self._using = True
        self._validating = self._just_validated = False
        part.sampled |= self._sampled
        if self._ledger.unclaimed:
            self._claim_waits(is_validation=False)
        if self._has_val_values:
            self._has_val_values = False
            self._logbook.end_validation()
        if part.root is None:
            part.root = root
        if loaded is not None:
            part.loaded += loaded
            part.batches += 1
            part.epoch = self._passes.epoch
        elif root == part.root:
            part.fed += size

    def _stop_using(self) -> None:
        """No backward has followed, so what came after the model's call was not the loss."""
        self._ledger.open.other += self._ledger.after_forward
        self._ledger.after_forward, self._using = 0.0, False

    def _end_part(self, key: int | None, at: float) -> None:
        self._stop_using()
        ledger = self._ledger
        ledger.trained, ledger.open.ended = True, at
        if self._passes.epoch == 0:
            ledger.open.epoch = self._named_epoch
        self._between.end_part()
        if ledger.held is None:
            self._models.next_step()
        ledger.hold(key)
