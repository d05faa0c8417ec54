"""How each rank, and each stage of the image loader, spent its time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from perfnb.records.ranks import own_seconds
from perfnb.records.record import Record
from perfnb.views import units
from perfnb.views.charts import BLUE, GREEN, GREY, PHASE_COLORS, RED

_MAX_RANKS = 16


@dataclass(frozen=True)
class Lane:
    label: str
    seconds: dict[str, float]
    remark: str


@dataclass(frozen=True)
class Lanes:
    title: str
    about: str
    colors: dict[str, str]
    lanes: list[Lane]
    to_scale: bool = False
    """Whether the bars share a scale. Otherwise each fills the whole width."""

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in self.colors if any(lane.seconds.get(kind) for lane in self.lanes)]


def of(record: Record) -> list[Lanes]:
    return [found for found in (_stages(record), _ranks(record)) if found.lanes]


def _stages(record: Record) -> Lanes:
    colors, lanes = {"busy": BLUE, "blocked": GREEN, "starved": GREY}, []
    for name, stage in record.stages.copy().items():
        seconds = {state: stage[state] for state in colors}
        if total := sum(seconds.values()):
            shares = f"busy {stage['busy'] / total:.0%}, blocked {stage['blocked'] / total:.0%}"
            threads = units.count(int(stage["threads"]), "thread")
            lanes.append(Lane(name, seconds, f"{shares} · {threads}"))
    about = "blocked: ahead of the next stage, or at the memory budget; starved: waiting for input"
    return Lanes("Image stages", about, colors, lanes)


def _ranks(record: Record) -> Lanes:
    times = {rank: own_seconds(own) for rank, own in enumerate(record.ranks) if len(own.steps) > 1}
    # The ranks that wait least are the ones that hold the others up.
    shown = sorted(sorted(times, key=lambda rank: times[rank]["waiting"])[:_MAX_RANKS])
    lanes = []
    for rank in shown:
        own, seconds = record.ranks[rank], times[rank]
        remark = f"{own.samples:,} samples"
        if math.isnan(seconds["waiting"]):
            del seconds["waiting"]
        else:
            each = units.duration(seconds["waiting"] / (len(own.steps) - 1))
            share = seconds["waiting"] / sum(seconds.values())
            remark = f"waits {each} a step ({share:.0%}) · {remark}"
        lanes.append(Lane(f"rank {rank}", seconds, remark))
    about = "each one's own time after the first step, and its wait for the others"
    if len(shown) < len(times):
        about += f"; the {len(shown)} of {len(times)} that wait least"
    return Lanes("Ranks", about, {**PHASE_COLORS, "waiting": RED}, lanes, to_scale=True)
