"""`not-learning`: the loss is NaN or infinite, or the learning rate is always 0."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from perfnb.records.diagnosis import Finding
from perfnb.records.facts import Losses
from perfnb.records.record import Record

KIND = "not-learning"
_OVERFLOWS = 5
"""A GradScaler skips steps that overflow, so under one it takes this many bad losses in a row."""
_LOSS = re.compile(r"train/loss(_\d+)?|val/loss")

_FIND_NAN = """\
# Check that batch for NaN or infinite values, and look for a log, root or division of 0.
# If the loss rose first, lower the learning rate. To name the operator at fault, rerun after:
import torch

torch.autograd.set_detect_anomaly(True)  # slow, so turn it off afterwards"""
_CHECK_VALIDATION = (
    "# Check the validation data for NaN or infinite values, and for a batch with no labels."
)
_SET_RATE = """\
# Give the optimizer a learning rate above 0. If a scheduler warms it up from 0, check that it
# is stepped, and that its length is in the unit that it is stepped in: steps or epochs."""


def learning_failures(record: Record) -> list[Finding]:
    """Return these findings however short the run is. They cost no time, so their share is 0."""
    seen = record.facts.get("learning", {})
    found = []
    if bad := next(_bad_losses(record, seen), None):
        where, message = bad
        fix = _CHECK_VALIDATION if where == "val/loss" else _FIND_NAN
        found.append(Finding(KIND, where, 0.0, message, fix))
    rates = record.series("train/lr")[1]
    # The metric holds only the first parameter group, at the logged steps.
    if len(rates) and not rates.any() and not seen.get("had_rate"):
        message = "The learning rate is 0 in every step, so the optimizer changes no weight."
        found.append(Finding(KIND, "train/lr", 0.0, message, _SET_RATE))
    return found


def _bad_losses(record: Record, seen: Losses) -> Iterator[tuple[str, str]]:
    """Yield a metric's name and a message, the most exact first."""
    first, streak = seen.get("first_bad"), seen.get("streak")
    if seen.get("scaled"):
        first = streak if seen["bad_in_a_row"] >= min(_OVERFLOWS, seen["count"]) else None
    if first:
        when = f"at step {first['step']:,}"
        if not record.steps and record.kind == "profile" and not seen.get("scaled"):
            when = f"in backward pass {first['count']:,}"
        yield "train/loss", _message("loss", first["is_nan"], when, lasts=bool(streak))
    for name in sorted(filter(_LOSS.fullmatch, record.metric_names)):
        steps, values = record.series(name)
        bad, is_val = np.flatnonzero(~np.isfinite(values)), name == "val/loss"
        if not len(bad) or (seen.get("scaled") and not is_val):
            continue
        # A training point is the mean of the steps since the point before it.
        last = int(steps[bad[0]])
        since = int(steps[bad[0] - 1]) + 1 if bad[0] else 0
        when = f"at step {last:,}" if is_val or since >= last else f"in steps {since:,} to {last:,}"
        what = "validation loss" if is_val else "loss"
        yield name, _message(what, math.isnan(values[bad[0]]), when, bad[-1] == len(values) - 1)


def _message(what: str, is_nan: bool, when: str, lasts: bool) -> str:
    value = "NaN" if is_nan else "infinite"
    ending = "and is not finite at the end of the run" if lasts else "though later ones are finite"
    return f"The {what} is {value} {when}, {ending}."
