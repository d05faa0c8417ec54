"""`input`, where the wait is for a DataLoader's workers: whether more or fewer would help."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from perfnb.analysis.blame import calls, seconds_in
from perfnb.analysis.findings.evidence import Evidence, duration
from perfnb.records.diagnosis import Stack

_MOST_AT_FIRST, _MOST_BLOCKED = 8, 32
_STARTING = ("_MultiProcessingDataLoaderIter.__init__", "._shutdown_workers")
_HANDING_OVER = ("rebuild_storage_fd", "rebuild_storage_filename", ".recv_bytes", "._try_put_index")

CHEAPER = "# Make loading cheaper: do once, before the loop, whatever is the same in every epoch."
COPIES = """
# Each worker has its own copy of the dataset, so it does not see what the loop changes later,
# and random transforms draw other numbers there."""
_SHARDED = """
# Each worker would yield all of an IterableDataset, so give it a share in __iter__:
info = torch.utils.data.get_worker_info()
files = files[info.id :: info.num_workers] if info else files"""
_STREAMS = "\n# With an IterableDataset, check that the workers still share the samples out."


@dataclass(frozen=True)
class Remedy:
    why: str
    fix: str
    saves: float
    """The most seconds that the fix could take off the run."""


def has_workers(stack: Stack) -> bool:
    return any(frame.function.startswith("_MultiProcessingData") for frame in stack.frames)


def is_starting(stack: Stack) -> bool:
    return has_workers(stack) and calls(stack, *_STARTING)


def is_stream(stack: Stack) -> bool:
    in_dataset = has_workers(stack) and stack.frames[-1].function.endswith(".__iter__")
    return in_dataset or calls(stack, "_IterableDatasetFetcher.fetch")


def setting(evidence: Evidence, count: int, more: str = "") -> str:
    if evidence.in_train:
        return f"perfnb.train(..., workers={count})  # or --workers {count}"
    if count == 0:
        return "loader = DataLoader(..., num_workers=0)  # without the workers' options"
    return f"loader = DataLoader(..., num_workers={count}{more})  # beside your arguments"


def first(evidence: Evidence, top: Stack, cause: str, seconds: float) -> Remedy | None:
    """Workers for a loader that has none, unless they cannot help."""
    most = min(_MOST_AT_FIRST, _most(evidence, cause))
    if (cause != "blocked" and evidence.facts["cores"] < 2) or (
        evidence.in_train and is_stream(top)
    ):
        return None
    count = min(most, max(2, math.ceil(seconds / max(evidence.loop - seconds, 1e-9))))
    fix = setting(evidence, count, ", persistent_workers=True") + COPIES + _SHARDED * is_stream(top)
    saves = min(seconds, evidence.loop - seconds / count)
    return Remedy(f"`--workers {count}`", fix, saves)


def adjusted(evidence: Evidence, stacks: list[Stack], cause: str, seconds: float) -> Remedy:
    """The remedy for a loader that has workers already."""
    count = evidence.facts.get("workers") or evidence.record.config.get("workers") or 1
    cores, most = evidence.facts["cores"], _most(evidence, cause)
    states = sum((Counter(stack.states) for stack in stacks), Counter[str]())
    handing_over = seconds_in(stack for stack in stacks if calls(stack, *_HANDING_OVER))

    def change(why: str, to: int, saves: float) -> Remedy:
        return Remedy(why, setting(evidence, to) + _STREAMS * any(map(is_stream, stacks)), saves)

    if 2 * states["idle"] > states.total():
        why = "The workers are idle, and the wait is only the hand-over of batches, so use fewer"
        # Idle workers show only that a batch loads within a step, which may be what hides it.
        if 2 * seconds >= evidence.loop:
            return change(why, 0, seconds)
        each = duration(seconds / evidence.steps)
        none = (
            f"# num_workers=0 is faster only if a batch loads in under {each}; `tune` measures it."
        )
        return Remedy(why, f"{change(why, 1, 0).fix}\n" * (count > 1) + none, 0.0)
    if cause != "blocked" and count > cores:
        why = f"{count} workers compete for {cores} core{'s' * (cores > 1)}, so use fewer"
        remedy = change(why, cores, 0.0)
        return Remedy(why, f"{remedy.fix}\n{CHEAPER}", 0.0)
    if cause == "blocked" and 2 * handing_over > seconds_in(stacks):
        why = "The wait is mostly the hand-over of batches, so more workers cannot help"
        if 3 * states["python"] > states["blocked"]:  # they are in use, so fewer would fall behind
            return Remedy(why, "# Hand fewer tensors over in each batch, or smaller ones.", seconds)
        return change(f"{why}; try fewer", count // 2, 0.0)
    # All of them load at once, so each batch takes one of them `count` of the loop's steps.
    needed = math.ceil(count * evidence.loop / max(evidence.loop - seconds, 1e-9))
    more = min(most, needed, max(4, 2 * count) if cause == "blocked" else most)
    if more <= count:
        why = "More workers cannot help; profile once with num_workers=0 to see where the time goes"
        return Remedy(why, CHEAPER, seconds)
    why = "They mostly block" if cause == "blocked" else "They do not keep up"
    saves = min(seconds, evidence.loop * (1 - count / more))
    return change(f"{why}, so more can help", more, saves)


def _most(evidence: Evidence, cause: str) -> int:
    """Workers that compute need a core each, and every worker needs a batch of each epoch."""
    most = _MOST_BLOCKED if cause == "blocked" else evidence.facts["cores"]
    steps, size = evidence.record.steps, evidence.record.config.get("batch_size")
    epochs = steps.pick([len(steps) - 1])["epoch"][0] if len(steps) else 0
    batches = math.ceil(evidence.record.samples / size / epochs) if epochs and size else most
    return int(max(1, min(most, batches)))
