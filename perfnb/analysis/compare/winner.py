"""The winner of a sweep: the fastest set-up that did the baseline's work and learned as well."""

from __future__ import annotations

from dataclasses import dataclass

from perfnb.analysis.compare import same_loss
from perfnb.analysis.compare.run_groups import Group, Study
from perfnb.analysis.compare.same_training import DIFFERENT_WORK, WORSE_LOSS, Caveat
from perfnb.errors import listed


@dataclass(frozen=True)
class Winner:
    name: str | None
    """None if the times do not show one."""
    sentence: str


def winner(study: Study) -> Winner:
    base, speedups = study.baseline, {g: study.verdicts[g.name].speedup for g in study.groups}
    timed = sorted((g for g in study.groups if speedups[g] > 0), key=lambda g: -speedups[g])
    faults = {group: _fault(study, group) for group in timed}
    sound = [group for group in timed if not faults[group]]
    for group in sound:
        if better := next((g for g in sound if _has(WORSE_LOSS, study.caveats(group, g))), None):
            faults[group] = f"its loss is much worse than that of {better.name}"
    eligible = [group for group in sound if not faults[group]]
    if not eligible:
        return Winner(None, "No winner: every set-up failed, diverged or did different work.")
    best, *rest = eligible
    against = study.against(best).verdicts
    tied = [group for group in rest if against[group.name].word != "slower"]
    names = listed((group.name for group in tied), 3)
    beats_baseline = study.verdicts[best.name].word == "faster"
    if tied and not beats_baseline and (best is not base or len(tied) == len(rest)):
        name, text = None, f"No clear winner: {best.name} led, but is not shown to beat {names}."
    else:
        gain = "the baseline" if best is base else f"at {speedups[best]:.2f}× the baseline's speed"
        name, text = best.name, f"Winner: {best.name}, {gain}."
        text += f" It is not shown to beat {names}." if tied else ""
    if timed[0] is not best:
        text += f" {timed[0].name} was quicker, but {faults[timed[0]]}."
    return Winner(name, text)


def _fault(study: Study, group: Group) -> str:
    if any(run.failed for run in group.runs):
        return "a run of it failed"
    if same_loss.diverged(group.counted):
        return "its loss became NaN"
    return "it did different work" if _has(DIFFERENT_WORK, study.caveats(group)) else ""


def _has(label: str, caveats: list[Caveat]) -> bool:
    return any(caveat.label == label for caveat in caveats)
