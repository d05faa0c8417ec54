"""Well-known models, written in the usual way with stock modules. Tests make them smaller."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from perfnb.training.models import build


def three_blocks() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 64)):
        layers += [
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def resnet18() -> nn.Module:
    return build("resnet18", (3, 224, 224), 10)


def _unit(before: int, after: int, size: int, activation: Any, **options: Any) -> nn.Module:
    convolution = nn.Conv2d(before, after, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), activation(inplace=True))


def _two_units(before: int, after: int) -> nn.Module:
    return nn.Sequential(_unit(before, after, 3, nn.ReLU), _unit(after, after, 3, nn.ReLU))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.first, self.head = _two_units(3, widths[0]), nn.Conv2d(widths[0], 2, 1)
        self.down = nn.ModuleList(_two_units(a, b) for a, b in pairs)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[::-1])
        self.up = nn.ModuleList(_two_units(b, a) for a, b in pairs[::-1])

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


class _InvertedResidual(nn.Module):
    def __init__(self, before: int, after: int, stride: int, expansion: int) -> None:
        super().__init__()
        inner, self.adds = before * expansion, stride == 1 and before == after
        self.body = nn.Sequential(
            *([_unit(before, inner, 1, nn.ReLU6)] if expansion > 1 else []),
            _unit(inner, inner, 3, nn.ReLU6, stride=stride, groups=inner),
            nn.Conv2d(inner, after, 1, bias=False),
            nn.BatchNorm2d(after),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.adds else self.body(x)


_STAGES = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
"""Each stage's channels, blocks and stride."""


def mobilenet_v2(stages: int = len(_STAGES)) -> nn.Module:
    layers, before = [_unit(3, 32, 3, nn.ReLU6, stride=2)], 32
    for after, blocks, stride in _STAGES[:stages]:
        for block in range(blocks):
            expansion = 6 if len(layers) > 1 else 1
            layers.append(_InvertedResidual(before, after, 1 if block else stride, expansion))
            before = after
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(4 * before, 10)
    return nn.Sequential(*layers, _unit(before, 4 * before, 1, nn.ReLU6), *head)


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (-1, 32)).transpose(1, 2) for part in parts)
        p = self.drop.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        x = x + self.drop(self.project(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


class GPT(nn.Module):
    """It reads bytes, and has heads of width 32. It returns logits by batch, class and position."""

    def __init__(self, layers: int = 4, width: int = 192, dropout: float = 0.2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(256, width)
        self.body = nn.Sequential(
            nn.Dropout(dropout),
            *(_Block(width, dropout) for _ in range(layers)),
            nn.LayerNorm(width),
            nn.Linear(width, 128),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]).mT


def distilbert(**sizes: int) -> nn.Module:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    return DistilBertForSequenceClassification(DistilBertConfig(num_labels=10, **sizes))


def transformers_resnet18() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    widths = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "layer_type": "basic"}
    return ResNetForImageClassification(ResNetConfig(**widths, num_labels=10))
