"""`input`, where the wait is for `perfnb.images`: which of its stages holds the loop up."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from perfnb.analysis.blame import busiest
from perfnb.analysis.findings.evidence import Evidence, duration
from perfnb.records.diagnosis import Finding, Role, Stack

BUSY = 0.75
"""A stage is the bottleneck if it is busy for at least this share of the loop's wait."""
ROLES = Role.IMAGES, Role.STOCK_IMAGES, Role.IMAGE_WORKERS


def waiting(evidence: Evidence, stacks: list[Stack], seconds: float) -> Finding:
    what = f"Each {evidence.unit} waits {evidence.per_step(seconds)} for images"
    top, cores = busiest(stacks), evidence.facts["cores"]
    if top.has(Role.STOCK_IMAGES):
        where, why = "DataLoader with Pillow", "A plain run decodes them the stock way."
        fix = f"YOUR_CALL(plain=False)\n# Or, to stay stock, give it workers={cores}."
    elif top.has(Role.IMAGE_WORKERS):
        where, why = "perfnb.images: transform", "Worker processes decode them and run it."
        fix = _workers(evidence, cores) + "\n# Or make the transform cheaper."
    elif not evidence.record.stages:
        where, why = "perfnb.images", "With workers=0, the loop decodes them itself."
        fix = _workers(evidence, cores)
    else:
        where, why, fix = _limit(evidence, seconds)
    found = evidence.finding("input", where, seconds, what, fix)
    return replace(found, message=f"{found.message} {why}")


def _workers(evidence: Evidence, count: int) -> str:
    if evidence.in_train:
        return f"YOUR_CALL(workers={count})"
    return f"YOUR_LOADER.workers = {count}  # or give workers={count} to perfnb.images"


def _limit(evidence: Evidence, seconds: float) -> tuple[str, str, str]:
    """Return the bottleneck's name, an explanation and the fix."""
    stages, cores = evidence.record.stages, evidence.facts["cores"]
    read, decode, crop = stages["read"], stages["decode"], stages["crop"]
    threads = int(decode["threads"])
    # Seconds per thread. Decode and crop share their threads.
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
        fix = "# Epochs this short cannot hide it. If the same crops and order will do, train on:\n"
        return "perfnb.images: each epoch's start", why, fix + "kept_batches = list(YOUR_LOADER)"
    if max(reading, decoding) < BUSY * seconds:
        why = f"The memory budget holds the stages back: the busiest, {name}, was {times}."
        fix = "# Give perfnb.images max_bytes=None, or room for three batches."
        return "perfnb.images: memory budget", why, fix
    if name == "read":
        fix = _workers(evidence, max(8, 4 * threads))
        fix += "\n# Folders and plain tars get a reader for every two workers.\n"
        fix += "# Or copy the data to a local disk, and unpack .tar.gz shards to .tar."
    elif threads < cores:
        fix = _workers(evidence, cores)
    elif name == "decode":
        fix = "# Every core decodes already. JPEGs of up to twice image_size need more cores;\n"
        fix += "# store larger images, or those of other formats, again:\n"
        size = 2 * (evidence.record.config.get("image_size") or 224)
        fix += f"#     image = PIL.ImageOps.cover(image, ({size}, {size}))\n"
        fix += '#     image.convert("RGB").save(copy_path, "JPEG", quality=90)'
    else:
        fix = "# Use a smaller image_size, such as 160. That changes the result."
    return f"perfnb.images: {name}", f"The limit is the {name} stage, {times}.", fix


def at_epoch_starts(evidence: Evidence) -> float:
    """Return the seconds spent waiting for the first batch of each epoch after the first."""
    total, last = 0.0, None
    for _, rows in evidence.record.steps.chunks():
        epochs = rows["epoch"]
        total += rows["data"][np.diff(epochs, prepend=last or epochs[0]) != 0].sum()
        last = epochs[-1]
    return float(total)
