"""Checks that both sides did the same work and learned as well, or gives the verdict a caveat."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from perfnb.analysis.compare import same_loss, same_work
from perfnb.analysis.compare.run_summary import Runs

NAN_LOSS, NAN_BASELINE = "NaN loss", "NaN in baseline"
DIFFERENT_WORK, WORSE_LOSS, LOWER_LOSS = "different work", "worse loss", "lower loss"


@dataclass(frozen=True)
class Caveat:
    label: str
    """It follows the verdict, as in "faster, worse loss"."""
    figures: str
    """A clause that names both sides."""
    remedy: str


def caveats(base: str, baseline: Runs, name: str, candidate: Runs, unit: str) -> list[Caveat]:
    """Return the ways in which the candidate trained differently, the most serious first."""
    if not baseline or not candidate:
        return []
    found = list(_diverged(NAN_LOSS, name, candidate))
    if phrases := same_work.differences(baseline, candidate, unit):
        figures = f"{name} did different work from {base}: {', and '.join(phrases)}"
        found.append(Caveat(DIFFERENT_WORK, figures, "Give both sides the same model and inputs."))
    found += _diverged(NAN_BASELINE, base, baseline)
    if found:
        return found
    if gap := same_loss.gap(candidate, baseline):
        label, how, ours, theirs = WORSE_LOSS, "worse", gap.higher, gap.lower
    elif gap := same_loss.gap(baseline, candidate):
        label, how, ours, theirs = LOWER_LOSS, "lower", gap.lower, gap.higher
    else:
        return []
    figures = (
        f"{name} has a much {how} {gap.metric} than {base}: {ours:.3g} against {theirs:.3g} near "
        f"the end of the first {gap.point}"
    )
    return [Caveat(label, figures, "Check that the change does not alter what the model learns.")]


def _diverged(label: str, name: str, runs: Runs) -> Iterator[Caveat]:
    if count := len(same_loss.diverged(runs)):
        figures = f"The loss of {name} became NaN or infinite in {count} of {len(runs)} runs"
        yield Caveat(label, figures, "Fix the training before you compare its speed.")
