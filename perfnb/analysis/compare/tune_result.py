"""What `tune` found: its plain record, and the public face of that."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from perfnb.analysis.compare.statistics import Verdict, judge, typical
from perfnb.records.record import Record
from perfnb.records.rows import Floats

BASELINE, TUNED = "baseline", "tuned"
HOPELESS = 0.5
"""A change that runs at less than this speed gets no more rounds."""
_COLUMNS = ["speedup", "low", "high", "runs", "verdict", "kept", "note"]
_PLAIN_GAIN = 1.25
"""With too few rounds for proof, a winner stands only if it wins each of them by this much."""
_FEW_ROUNDS = 3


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


@dataclass
class Outcome:
    baseline: dict[str, Any]
    """`train`'s keywords for the starting point."""
    winner: dict[str, Any] | None = None
    attempts: dict[str, Attempt] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    samples: float = 1.0
    """In a step."""
    has_state: bool = False
    """Whether the optimizer has stepped before."""
    persistent_workers: bool = False
    out_of_time: bool = False
    """Whether the budget was too small even for the baseline."""

    def encode(self) -> dict[str, Any]:
        """As JSON can hold it."""
        found = asdict(self)
        for attempt in found["attempts"].values():
            for name in ("speedup", "low", "high"):
                if not math.isfinite(attempt[name]):
                    del attempt[name]
        return found

    @classmethod
    def decode(cls, found: dict[str, Any]) -> Outcome:
        attempts = {name: Attempt(**attempt) for name, attempt in found["attempts"].items()}
        return cls(**{**found, "attempts": attempts})


def is_tuning(record: Record) -> bool:
    return "tuning" in record.config


class Tuning:
    """The result of `tune`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._outcome = Outcome.decode(record.config["tuning"])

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
        """Keywords for `train`, which then runs as was measured."""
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
        """To paste above a loop over `loader` that trains `model` with `optimizer`."""
        outcome, device = self._outcome, self._record.config["device"]
        changed = {k: v for k, v in self.options.items() if v != outcome.baseline.get(k)}
        return _code(changed, device, outcome.has_state, outcome.persistent_workers)

    def _rounds(self, side: str) -> Floats:
        """Seconds per step in each round of the confirmation."""
        rows, names = self._record.metrics.read(), self._record.metric_names
        code = names.index(name) if (name := f"call | {side}") in names else -1
        return rows["value"][(rows["name"] == code) & (rows["step"] > 0)]

    def _throughput(self, side: str) -> float:
        return self._outcome.samples / typical(self._rounds(side))

    @property
    def _confirmation(self) -> Verdict:
        return judge(self._rounds(BASELINE), {TUNED: self._rounds(TUNED)}, paired=True)[TUNED]

    @property
    def _holds(self) -> bool:
        found = self._confirmation
        if found.verdict == "faster" or not 0 < found.runs <= _FEW_ROUNDS:
            return found.verdict == "faster"
        return bool((self._rounds(BASELINE) / self._rounds(TUNED)).min() >= _PLAIN_GAIN)


def _code(changed: dict[str, Any], device: str, has_state: bool, persistent: bool = False) -> str:
    if not changed:
        return "# Nothing to change.\n"
    lines = []
    if "threads" in changed:
        lines.append(f"torch.set_num_threads({changed['threads']})")
    if workers := changed.get("workers"):
        lines.append(f"loader.num_workers = {workers}  # or make the DataLoader with these")
        lines.append("loader.prefetch_factor = loader.prefetch_factor or 2")
        lines += ["loader._iterator = None  # ends its persistent workers"] * persistent
    elif workers == 0:
        lines.append("loader.num_workers, loader.timeout = 0, 0  # or make the DataLoader so")
    if changed.get("prefetch"):
        target = "" if device == "cpu" else f", device={device!r}"
        lines.append("# Loading then runs on a thread, so it must share no state with the step.")
        lines.append(f"loader = perfnb.prefetch(loader, depth={changed['prefetch']}{target})")
    if "channels_last" in changed:
        lines.append("model.to(memory_format=torch.channels_last)")
        # Without this, a fused optimizer would pair the wrong elements, and say nothing.
        lines += [
            "for weight, state in optimizer.state.items():  # laid out like the weights",
            "    for key, value in state.items():",
            "        if weight.ndim == 4 and getattr(value, 'shape', None) == weight.shape:",
            "            state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)",
        ] * (has_state or "fused" in changed)
    if "fused" in changed:
        lines.append("for group in optimizer.param_groups:  # or make it with fused=True")
        lines.append("    group.update(fused=True, foreach=None)")
        if device != "cpu":
            lines.append("optimizer.load_state_dict(optimizer.state_dict())  # moves step counts")
    if changed.get("kernels"):
        lines.append(f"model = perfnb.accelerate(model, kernels={changed['kernels']!r})")
    if "compile" in changed:
        lines.append("model = torch.compile(model)  # the first steps will be slow")
    if "freeze_gc" in changed:
        lines.append("gc.freeze()")
    if changed.get("cache"):
        lines.append("heap = contextlib.ExitStack()  # heap.close() gives the memory back")
        lines.append("heap.enter_context(perfnb.retain_heap())")
    if "precision" in changed:
        kind = device.partition(":")[0]
        lines.append("# bfloat16 changes the numbers. In the loop, compute the output and the loss")
        lines.append(f"# under `with torch.autocast({kind!r}, torch.bfloat16):`, but not backward.")
    text = "\n".join(lines)
    imports = [name for name in ("contextlib", "gc", "perfnb", "torch") if f"{name}." in text]
    return "".join(f"import {name}\n" for name in imports) + "\n" * bool(imports) + text + "\n"
