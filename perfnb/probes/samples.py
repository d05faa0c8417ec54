"""Keeps a bounded number of samples, and sums them by stack when the run ends."""

from __future__ import annotations

from collections import Counter

import numpy as np

from perfnb.probes.sampler import Sampler
from perfnb.records.diagnosis import AFTER, BETWEEN_CALLS, WARM_UP, Frame, Stack
from perfnb.records.record import PHASES
from perfnb.records.rows import Rows

_PLACES = (*PHASES, *BETWEEN_CALLS.values())
_PHASE_OF = {place: phase for phase, place in BETWEEN_CALLS.items()}
_MAX_SAMPLES = 100_000
_MAX_STORED_STACKS = 1000


class Samples:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._rows = Rows(("step", "phase", "stack", "seconds"))

    def add(self, step: int, phase: str, stack: int, seconds: float) -> None:
        self._rows.append(step, _PLACES.index(phase), stack, seconds)

    def thin(self) -> None:
        """At the limit, halve the sampling rate, and thin the stored samples to match."""
        if len(self._rows) < _MAX_SAMPLES:
            return
        interval = self._sampler.longest = 2 * self._sampler.longest
        before, self._rows = self._rows.read(), Rows(self._rows.columns)
        table = np.column_stack(list(before.values()))
        draws = np.random.default_rng(round(interval * 1e3)).random(len(table))
        kept = table[draws * interval < table[:, 3]]
        kept[:, 3] = np.maximum(kept[:, 3], interval)
        self._rows.extend(kept)

    def stacks(self, steps: int, slow: set[int], trained: bool) -> list[Stack]:
        """Sum the samples by stack, largest first. Those of `slow` steps are also kept by step."""
        sampler = self._sampler
        found: dict[tuple[str, tuple[Frame, ...], bool, bool], Stack] = {}
        members: dict[int, set[int]] = {}
        for _, rows in self._rows.chunks():
            for step, code, number, seconds in zip(
                *(c.tolist() for c in rows.values()), strict=True
            ):
                place, number = _PLACES[int(code)], int(number)
                phase = _PHASE_OF.get(place, place)
                if phase == "perfnb":
                    continue
                if not trained:
                    phase = "other" if phase == "setup" else phase
                elif steps and step == 0 and phase not in ("setup", "validation"):
                    phase = WARM_UP
                elif steps and step >= steps and phase != "validation":
                    phase = AFTER
                key = phase, sampler.frames(number), sampler.collecting(number), place in _PHASE_OF
                if (stack := found.get(key)) is None:
                    stack = found[key] = Stack(*key[:2], 0.0, key[2], between_calls=key[3])
                stack.seconds += seconds
                members.setdefault(id(stack), set()).add(number)
                if step in slow:
                    stack.slow_steps[int(step)] = stack.slow_steps.get(int(step), 0) + seconds
        for stack in found.values():
            stack.states = dict(
                sum((sampler.states[n] for n in members[id(stack)]), Counter[str]())
            )
        ordered = sorted(found.values(), key=lambda stack: -stack.seconds)
        rest: dict[str, Stack] = {}
        for stack in ordered[_MAX_STORED_STACKS:]:
            rest.setdefault(stack.phase, Stack(stack.phase, ())).seconds += stack.seconds
        return ordered[:_MAX_STORED_STACKS] + list(rest.values())
