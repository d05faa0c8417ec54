"""Seeded batches of real images and text, from packages that are installed anyway."""

from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor

Batch = tuple[Tensor, Tensor]


def _below(limit: int, count: int, seed: int) -> list[int]:
    return torch.randint(limit, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def photos(count: int, size: int, seed: int = 0) -> Batch:
    """Crops of scikit-learn's two photographs. The label is the photograph, and the place in it."""
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    images, (_, height, width, _) = images.permute(0, 3, 1, 2), images.shape
    tops, lefts = _below(height - size, count, seed), _below(width - size, count, seed + 1000)
    places = list(enumerate(zip(tops, lefts, strict=True)))
    crops = [images[i % 2, :, y : y + size, x : x + size] for i, (y, x) in places]
    labels = [i % 2 * 5 + 5 * x // (width - size) for i, (_, x) in places]
    return (torch.stack(crops).contiguous() / 64 - 2), torch.tensor(labels)


def masks(count: int, size: int, seed: int = 0) -> Batch:
    """Each pixel's label is whether it is bright."""
    images = photos(count, size, seed)[0]
    return images, (images.mean(1) > 0).long()


def text(count: int, length: int, seed: int = 0) -> Batch:
    """Bytes of Python's language reference. The labels are the bytes that follow."""
    data = " ".join(topics.values()).encode("ascii", "ignore")
    starts = _below(len(data) - length - 1, count, seed)
    rows = torch.tensor([list(data[start : start + length + 1]) for start in starts])
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def passages(count: int, length: int, seed: int = 0) -> Batch:
    """The label is the number of commas."""
    rows = text(count, length, seed)[0]
    return rows, (rows == ord(",")).sum(1).clamp(max=9)
