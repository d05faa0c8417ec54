"""What `tune` found: its plain record, and the public face of that."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import pandas as pd

from perfnb.analysis.compare.statistics import typical
from perfnb.analysis.compare.verdict import HOPELESS, MARGIN, Verdict, judge_rounds
from perfnb.records.record import Record
from perfnb.records.rows import Floats

BASELINE, TUNED = "baseline", "tuned"
_COLUMNS = ["speedup", "low", "high", "runs", "verdict", "kept", "note"]


@dataclass
class Attempt:
    """One change, against the best set-up before it."""

    options: dict[str, Any]
    verdict: str
    note: str
    speedup: float = math.nan
    low: float = math.nan
    high: float = math.nan
    runs: int = 0
    helped: bool = False
    start_up: float = 0.0

    @property
    def is_open(self) -> bool:
        """Whether more time could still show it to be worth having."""
        is_ruled_out = self.helped or self.speedup < HOPELESS or self.high < 1 + 3 * MARGIN
        return self.verdict in ("untested", "inconclusive") and not is_ruled_out


@dataclass
class Outcome:
    baseline: dict[str, Any]
    """`train`'s keywords for the starting point."""
    winner: dict[str, Any] | None = None
    attempts: dict[str, Attempt] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    samples: float = 1.0
    """In a step."""
    snippet: str = ""
    """What to paste for `options`. Format 1 runs lack it, and get it when they are shown."""
    out_of_time: bool = False
    """Whether the budget was too small even for the baseline."""

    is_proven: bool = True
    """False if the confirmation fell short of `Verdict.is_proof`."""
    spent: float = 0.0
    """The seconds of the budget that were used."""
    needs: str = ""
    """If time ran out, a sentence on how much would do."""
    line: str = ""
    """For the user's own loop, the one line that applies `options` next time."""
    suggestion: str = ""
    """A speed-up that was not allowed, but would probably matter most."""

    def encode(self) -> dict[str, Any]:
        """As JSON can hold it."""
        found = asdict(self)
        for attempt in found["attempts"].values():
            for name in ("speedup", "low", "high"):
                if not math.isfinite(attempt[name]):
                    del attempt[name]
        return found

    def as_config(self, budget: float) -> dict[str, Any]:
        """A tune run is stored as a benchmark whose call is one step. This has no rounds yet."""
        about = {"suite": "tune", "budget": float(budget), "repeats": 0, "candidates": []}
        return {**about, "tuning": self.encode()}

    @classmethod
    def decode(cls, found: dict[str, Any]) -> Outcome:
        attempts = {name: Attempt(**attempt) for name, attempt in found["attempts"].items()}
        known = {f.name: found[f.name] for f in fields(cls) if f.name in found}
        return cls(**{**known, "attempts": attempts})


class Tuning:
    """The result of `tune` and `autotune`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._decoded: tuple[Any, Outcome] | None = None

    @property
    def _outcome(self) -> Outcome:
        """Follows the record, since `autotune` hands this object out before the search begins."""
        stored = self._record.config["tuning"]
        if self._decoded is None or self._decoded[0] is not stored:
            self._decoded = stored, Outcome.decode(stored)
        return self._decoded[1]

    def __repr__(self) -> str:
        return f"<Tuning {self.id}: {f'{self.speedup:.2f}×' if self._holds else 'no change'}>"

    @property
    def id(self) -> str:
        """The stored run that holds it."""
        return self._record.id

    @property
    def speedup(self) -> float:
        """Of `options` over the baseline, from fresh trials; 1 if nothing helps."""
        return self._confirmation.speedup if self._holds else 1.0

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for `train` or `faster`, which then run as was measured."""
        outcome = self._outcome
        chosen = outcome.winner if outcome.winner and self._holds else outcome.baseline
        return {k: v for k, v in chosen.items() if v is not False or k in outcome.baseline}

    @property
    def table(self) -> pd.DataFrame:
        """A row per change, in the order tried, each against the best set-up before it."""
        rows, options = {}, self.options
        for name, a in self._outcome.attempts.items():
            in_use = all(options.get(key, False) == value for key, value in a.options.items())
            kept = a.helped and self._holds and in_use
            notes = [a.note] if a.note else []
            if a.start_up >= 0.5:
                notes.append(f"adds {a.start_up:.1f} s of start-up")
            if a.helped and not kept:
                notes.append("replaced by a later change" if self._holds else "not confirmed")
            rows[name] = a.speedup, a.low, a.high, a.runs, a.verdict, kept, "; ".join(notes)
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="change"), _COLUMNS)

    @property
    def code(self) -> str:
        """Plain code to paste above your own loop, with your variables' names."""
        return self._outcome.snippet

    @property
    def _changed(self) -> dict[str, Any]:
        baseline = self._outcome.baseline
        return {k: v for k, v in self.options.items() if v is not False and v != baseline.get(k)}

    def _rounds(self, side: str) -> Floats:
        """Seconds per step in each round of the confirmation."""
        rows, names = self._record.metrics.read(), self._record.metric_names
        code = names.index(name) if (name := f"call | {side}") in names else -1
        return rows["value"][(rows["name"] == code) & (rows["step"] > 0)]

    def _throughput(self, side: str) -> float:
        return self._outcome.samples / typical(self._rounds(side))

    @property
    def _confirmation(self) -> Verdict:
        return judge_rounds(self._rounds(BASELINE), self._rounds(TUNED))

    @property
    def _holds(self) -> bool:
        return self._outcome.is_proven and self._confirmation.holds
