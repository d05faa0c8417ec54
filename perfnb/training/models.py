"""The built-in models, made of stock torch modules so that their checkpoints load anywhere."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from perfnb.errors import PerfnbError, nearest
from perfnb.options import MODELS

Block = Callable[[int, int], nn.Module]

MAX_CLASSES = 100_000


def check_name(name: str) -> None:
    if name not in MODELS:
        raise PerfnbError(
            f"There is no built-in model {name!r}; use {', '.join(MODELS)} or an nn.Module."
            + nearest(name, MODELS)
        )


def build(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build the model `name` for inputs of `shape`, which excludes the batch dimension."""
    if not 2 <= classes <= MAX_CLASSES:
        raise PerfnbError(
            f"The highest label is {classes - 1}, and built-in models take 2 to {MAX_CLASSES:,} "
            "classes; number the classes from 0, or pass your own nn.Module."
        )
    if name == "mlp":
        return _mlp(math.prod(shape), classes)
    if len(shape) != 3 or min(shape[1:]) < 8:
        raise PerfnbError(
            f"{name} needs C×H×W images of at least 8×8, and these inputs are {shape}; "
            "use mlp, or a larger image_size."
        )
    if name == "convnet":
        return _convnet(shape[0], classes)
    return _resnet(shape[0], *_RESNETS[name], classes)


def _mlp(features: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(features, 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


def _conv(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False)  # batch norm has the bias


def _convnet(channels: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((channels, 32, 64, 64)):
        layers += [_conv(before, after, 3), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64 * 16, classes)
    )


class _Residual(nn.Module):
    def __init__(self, *convolutions: tuple[int, int, int, int]) -> None:
        """Each is (channels before, channels after, size, stride)."""
        super().__init__()
        layers: list[nn.Module] = []
        for sizes in convolutions:
            layers += [_conv(*sizes), nn.BatchNorm2d(sizes[1]), nn.ReLU(inplace=True)]
        self.body = nn.Sequential(*layers[:-1])
        before, after = convolutions[0][0], convolutions[-1][1]
        stride = math.prod(sizes[3] for sizes in convolutions)
        self.shortcut = (
            nn.Identity()
            if before == after
            else nn.Sequential(_conv(before, after, 1, stride), nn.BatchNorm2d(after))
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def _basic_block(before: int, after: int) -> nn.Module:
    return _Residual((before, after, 3, after // before), (after, after, 3, 1))


def _bottleneck(before: int, after: int) -> nn.Module:
    """The stride is on the 3×3 convolution, as in torchvision."""
    inner, stride = after // 4, 2 if after == 2 * before else 1
    return _Residual((before, inner, 1, 1), (inner, inner, 3, stride), (inner, after, 1, 1))


_RESNETS: dict[str, tuple[Block, Sequence[int]]] = {
    "resnet18": (_basic_block, (64, 64, 64, 128, 128, 256, 256, 512, 512)),
    "resnet50": (_bottleneck, (64, *[256] * 3, *[512] * 4, *[1024] * 6, *[2048] * 3)),
}


def _resnet(channels: int, block: Block, widths: Sequence[int], classes: int) -> nn.Module:
    return nn.Sequential(
        _conv(channels, 64, 7, 2),
        nn.BatchNorm2d(64),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *itertools.starmap(block, itertools.pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )
