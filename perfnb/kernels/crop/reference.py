"""Crop-flip-normalise in batched torch ops: the fallback, and what `plain` runs use."""

from __future__ import annotations

import torch
from torch import Tensor


def crop_with_torch(
    images: Tensor, size: tuple[int, int], boxes: Tensor, mean: Tensor, std: Tensor
) -> Tensor:
    """`boxes` has a row (image, top, left, flip) per crop. The result is contiguous float32."""
    _, channels, h, w = images.shape
    index, top, left, flip = boxes.to(images.device).unbind(1)
    down, across = (torch.arange(extent, device=images.device) for extent in size)
    rows = (top[:, None] + down)[:, None, :, None]
    columns = (left[:, None] + torch.where(flip[:, None] != 0, across.flip(0), across))[
        :, None, None
    ]
    crops = images[index]
    crops = crops.gather(2, rows.clamp(0, h - 1).expand(-1, channels, -1, w))
    crops = crops.gather(3, columns.clamp(0, w - 1).expand(-1, channels, size[0], -1))
    crops = crops.masked_fill((rows < 0) | (rows >= h) | (columns < 0) | (columns >= w), 0)
    mean, std = (t.to(images.device).view(-1, 1, 1) for t in (mean, std))
    return ((crops.float() - mean) / std).contiguous()
