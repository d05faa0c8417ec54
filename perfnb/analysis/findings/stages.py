"""`input`, where the wait is for `perfnb.images`: which of its stages holds the loop up."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from perfnb.analysis.findings.evidence import Evidence, duration
from perfnb.records.diagnosis import Finding, Stack

BUSY = 0.75
"""A stage that is the limit works throughout the loop's wait; this share of it counts as that."""

_LOADER = "perfnb.data.images."


def is_of_images(stack: Stack) -> bool:
    return any(frame.origin.startswith(_LOADER) for frame in stack.frames)


def waiting(evidence: Evidence, stacks: list[Stack], seconds: float) -> Finding:
    unit = "step" if evidence.has_steps else "batch"
    what = f"Each {unit} waits {duration(seconds / evidence.steps)} for images"
    top = max(stacks, key=lambda stack: stack.seconds)
    if any(frame.function == "Images._stock" for frame in top.frames):
        where, why = "DataLoader with Pillow", "A plain run decodes them the stock way."
        fix = (
            f"perfnb.train(..., plain=False)  # or workers={evidence.facts['cores']}, to stay stock"
        )
    elif any(frame.function == "Images._in_processes" for frame in top.frames):
        where, why = "perfnb.images: transform", "Worker processes decode them and run it."
        fix = _call(evidence, f"workers={evidence.facts['cores']}") + "  # or a cheaper transform"
    elif not evidence.record.stages:
        where, why = "perfnb.images", "With workers=0, the loop decodes them itself."
        fix = _call(evidence, f"workers={evidence.facts['cores']}")
    else:
        where, why, fix = _limit(evidence, seconds)
    found = evidence.finding("input", where, seconds, what, fix)
    return replace(found, message=f"{found.message} {why}")


def _call(evidence: Evidence, keywords: str) -> str:
    return f"perfnb.{'train' if evidence.in_train else 'images'}(..., {keywords})"


def _limit(evidence: Evidence, seconds: float) -> tuple[str, str, str]:
    """Where, why, and the fix."""
    stages, cores = evidence.record.stages, evidence.facts["cores"]
    read, decode, crop = stages["read"], stages["decode"], stages["crop"]
    threads = int(decode["threads"])
    # Seconds a thread. Decode and crop take turns on the same ones.
    reading, decoding = read["busy"] / read["threads"], (decode["busy"] + crop["busy"]) / threads
    name = "read" if reading > decoding else "decode" if decode["busy"] > crop["busy"] else "crop"
    stage = stages[name]
    count = int(stage["threads"])
    times = (
        f"busy for {duration(stage['busy'])} and blocked for {duration(stage['blocked'])} on "
        f"{count} thread{'s' * (count != 1)}"
    )
    if at_epoch_starts(evidence) > seconds / 2:
        why = (
            f"Most of that is for each epoch's first batch. The busiest stage, {name}, was {times}."
        )
        fix = "# Epochs this short cannot hide it. If the same crops and order will do:\n"
        return "perfnb.images: each epoch's start", why, fix + "batches = list(perfnb.images(...))"
    if max(reading, decoding) < BUSY * seconds:
        why = f"The memory budget holds the stages back: the busiest, {name}, was {times}."
        fix = "loader = perfnb.images(..., max_bytes=None)  # or room for three batches"
        return "perfnb.images: memory budget", why, fix
    if name == "read":
        fix = _call(evidence, f"workers={max(8, 4 * threads)}")
        fix += "  # folders and plain tars get a reader for every two\n"
        fix += "# Or copy the data to a local disk, and unpack .tar.gz shards to .tar."
    elif threads < cores:
        fix = _call(evidence, f"workers={cores}")
    elif name == "decode":
        fix = "# Every core decodes already. JPEGs of up to twice image_size need more cores;\n"
        fix += "# store larger images, or those of other formats, again:\n"
        size = 2 * (evidence.record.config.get("image_size") or 224)
        fix += f"image = PIL.ImageOps.cover(image, ({size}, {size}))\n"
        fix += 'image.convert("RGB").save(copy_path, "JPEG", quality=90)'
    else:
        fix = _call(evidence, "image_size=160") + "  # any smaller size; it changes the result"
    return f"perfnb.images: {name}", f"The limit is the {name} stage, {times}.", fix


def at_epoch_starts(evidence: Evidence) -> float:
    """Seconds of waiting, but for the run's first step."""
    total, last = 0.0, None
    for _, rows in evidence.record.steps.chunks():
        epochs = rows["epoch"]
        total += rows["data"][np.diff(epochs, prepend=last or epochs[0]) != 0].sum()
        last = epochs[-1]
    return float(total)
