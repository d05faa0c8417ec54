"""The images that are timed, and writing them as files or shards."""

from __future__ import annotations

import io
import itertools
import os
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from perfnb.data.images.catalog import Streams
from perfnb.data.images.folder_labels import UnclearClasses
from perfnb.data.images.loader import Images, images

Sample = tuple[bytes, int]
"""Encoded image, and label."""

SIZE = 500, 375
_DISTINCT = 128


@cache
def made_samples() -> list[Sample]:
    """JPEGs of ImageNet's usual size, cut from scikit-learn's two photos."""
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    generator, samples = np.random.default_rng(0), []
    for label in itertools.islice(itertools.cycle(range(len(photos))), _DISTINCT):
        photo, file = photos[label], io.BytesIO()
        left, top = generator.integers(np.subtract(photo.size, SIZE)).tolist()
        photo.crop((left, top, left + SIZE[0], top + SIZE[1])).save(file, "JPEG", quality=90)
        samples.append((file.getvalue(), label))
    return samples


def opened(path: str | os.PathLike[str], **options: Any) -> Images:
    """Open a folder even if its classes are unclear, since labels do not change the timing."""
    try:
        return images(path, seed=0, **options)
    except UnclearClasses:
        return images(path, seed=0, class_of=lambda file: file.parts[0], **options)


def at_most(loader: Images, count: int) -> Images:
    """Take `count` images spread over the data set, or the first ones of a stream."""
    whole = loader.catalog
    count = min(count, len(whole))
    stride = 1 if isinstance(whole.store, Streams) else len(whole) // count
    return replace(loader, catalog=whole.take(np.arange(count) * stride))


def samples_of(loader: Images, count: int) -> Iterator[Sample]:
    """Yield `count` encoded images, repeating them if there are fewer."""
    part = at_most(loader, count)
    items = (
        item for epoch in itertools.count(1) for batch in part.encoded(epoch) for item in batch
    )
    return ((item.data, item.label) for item in itertools.islice(items, count))


def write(samples: Iterable[Sample], per_file: int, folder: Path) -> None:
    """Write class folders if `per_file` is 1, and otherwise WebDataset shards."""
    numbered = enumerate(samples)
    if per_file == 1:
        for number, (data, label) in numbered:
            (folder / str(label)).mkdir(exist_ok=True)
            (folder / str(label) / f"{number}.jpg").write_bytes(data)
        return
    for shard, members in itertools.groupby(numbered, lambda pair: pair[0] // per_file):
        with tarfile.open(folder / f"{shard:06}.tar", "w") as tar:
            for number, (data, label) in members:
                for suffix, content in (("jpg", data), ("cls", b"%d" % label)):
                    header = tarfile.TarInfo(f"{number}.{suffix}")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))
