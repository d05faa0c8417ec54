"""Books the gaps between observed calls, with the stack samples that fell in them."""

from __future__ import annotations

from perfnb.loops.evaluations import Undecided
from perfnb.loops.loader_passes import Passes
from perfnb.loops.manual_batching import Gaps
from perfnb.loops.pending_samples import Keep, Pile
from perfnb.loops.step_totals import Ledger
from perfnb.records.diagnosis import BETWEEN_CALLS


class Between:
    def __init__(
        self, began: float, ledger: Ledger, passes: Passes, gaps: Gaps, keep: Keep
    ) -> None:
        self.samples = Pile(keep)
        """Those of the gap that is open."""
        self.carried = 0.0
        """The part of that gap which came before perfnb's own work."""
        self.stepping: int | None = None
        """The optimizer whose step the loop is inside."""
        self._ledger, self._passes, self._gaps = ledger, passes, gaps
        self._last = began
        self._in_other = Pile(keep)

    def skip(self, began: float, ended: float) -> None:
        """Leave this time out, and keep the gap open."""
        self.carried += began - self._last
        self._last = ended

    def book(self, began: float, ended: float, phase: str) -> None:
        """The gap before a call that began and ended then. `unseen` is a forward with no model."""
        gap, ledger, pile = self.carried + began - self._last, self._ledger, self.samples
        self.carried, self._last, is_input = 0.0, ended, None
        if phase == "optimizer" or (
            phase == "other" and self.stepping is not None and ledger.losses
        ):
            ledger.open.optimizer += gap
            phase = BETWEEN_CALLS["optimizer"]
        elif phase == "other" and ledger.trained:
            ledger.open.other += gap
            if pile.samples:
                self._in_other.add(pile.take())
        elif phase in ("forward", "unseen"):
            share = 0.0
            if not self._passes.epoch:  # nanoGPT fetches its next batch before the backward pass
                share, is_input = self._gaps.in_forward.split(pile.samples, gap)
            ledger.open.data += gap * share
            ledger.after_forward += gap * (1 - share)
            phase = BETWEEN_CALLS["forward"] if phase == "forward" else "forward"
        elif phase == "other":
            ledger.lead += gap
            phase = "setup"
        else:
            ledger.validation["other"] += gap
            phase = phase if ledger.trained else "setup"
        if pile.samples:
            pile.place(phase, is_input)

    def leave_to(self, began: float, ended: float, undecided: Undecided) -> None:
        """The gap will be whatever these calls prove to be."""
        undecided.between += self.carried + began - self._last
        undecided.samples += [(*sample, "other") for sample in self.samples.take()]
        self.carried, self._last = 0.0, ended

    def end_part(self) -> None:
        """With no loader, some of what was booked as `other` made the batch."""
        part, is_input = self._ledger.open, None
        if self._passes.epoch == 0:
            share, is_input = self._gaps.between_steps.split(self._in_other.samples, part.other)
            waited = part.other * share
            part.data, part.other = part.data + waited, part.other - waited
        if self._in_other.samples:
            self._in_other.place("other", is_input)

    def finish(self) -> None:
        self._in_other.place("other")
