"""`module`: a module takes longer than its tensors and operators explain."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from perfnb.analysis.findings.evidence import Evidence, duration
from perfnb.records.diagnosis import Finding, Frame

MIN_SHARE = 0.15
MIN_SECONDS = 0.0005
LOOP = 16
_PER_CALL, _PER_ELEMENT, _PER_BULK = 100e-6, 10e-9, 3
"""What is in proportion: this a call, this an element, and this many times the backward of its
large operators, whose forward is usually about half as long."""
_SMALL_CALL = 0.001

_VECTORISE = """
# In {function}, give each operator the whole batch, in place of a loop:
y = self.layer(x)  # not torch.stack([self.layer(row) for row in x])
y = torch.vmap(one_sample)(x)  # if the code is written for one sample
"""
_LOOK_INSIDE = """
# Move what is not tensor work out of {function}. To see its operators:
%%perfnb profile --ops
"""


def out_of_proportion(evidence: Evidence) -> Iterator[Finding]:
    rows = evidence.record.modules
    probed = sum(map(_own, rows)) + evidence.facts["outside_modules"]
    computing = evidence.seconds["forward"] + evidence.seconds["backward"]
    for at, row in enumerate(rows):
        if row["code"] is None:  # torch's own layers take as long as their work does
            continue
        looped = [
            child
            for child in _children(rows, at)
            if child["calls"] >= LOOP * row["calls"]
            and child["forward"] < _SMALL_CALL * child["calls"]
        ]
        own = _own(row) + sum(child["forward"] + child["backward"] for child in looped)
        fair = _PER_CALL * row["calls"] + _PER_ELEMENT * row["elements"] + _PER_BULK * row["bulk"]
        # Sampled steps may be slower than the rest, so they only share the steady time out.
        seconds = computing * own / probed
        code = Frame(*row["code"])
        if own < max(2 * fair, MIN_SECONDS) or seconds < MIN_SHARE * evidence.loop:
            continue
        repeats = max([row["repeats"], *(child["calls"] / row["calls"] for child in looped)])
        if repeats < LOOP and not row["own_backward"] and _is_native(evidence, code):
            continue  # frozen, so there is no backward to tell how much work it does
        backward = row["own_backward"] + sum(child["backward"] for child in looped)
        what = (
            f"`{row['path']}` ({row['type']}, {code.place}) takes "
            f"{duration(seconds / evidence.steps)} a step, {backward / own:.0%} of it backward, "
        )
        if repeats >= LOOP:
            what += f"in a loop of about {repeats:.0f} turns"
        else:
            what += "far more than its tensors explain"
        fix = (_VECTORISE if repeats >= LOOP else _LOOK_INSIDE).format(function=code.function)
        yield evidence.finding("module", row["path"], seconds, what, fix)


def _own(row: dict[str, Any]) -> float:
    return float(row["own_forward"] + row["own_backward"])


def _children(rows: list[dict[str, Any]], at: int) -> Iterator[dict[str, Any]]:
    for row in rows[at + 1 :]:
        if row["depth"] <= rows[at]["depth"]:
            return
        if row["depth"] == rows[at]["depth"] + 1:
            yield row


def _is_native(evidence: Evidence, code: Frame) -> bool:
    """Whether the samples in this function mostly found it inside long calls into C."""
    native = other = 0
    for stack in evidence.stacks("forward"):
        if any((f.file, f.function) == (code.file, code.function) for f in stack.frames):
            native += stack.states.get("native", 0)
            other += sum(stack.states.values()) - stack.states.get("native", 0)
    return 2 * native >= other
