"""Ordinary code that could notice tracing, module aliases or channels-last, and must not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import perfnb
from tests.support.kernel_checks import assert_close, values
from tests.support.models import block, check_accelerated


class Base(nn.Module):
    alpha = 1.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.layers = block(8, 8)
        self.stages = nn.ModuleList([nn.ModuleList([nn.ReLU(), nn.Identity()])])
        self.taps, self.type = [self.layers[1]], "a"


class ClassAttribute(Base):
    def forward(self, x):
        for stage in self.stages:
            for layer in stage:
                x = layer(x)
        return self.b(self.a(x)) * self.alpha * (2 if self.type == "a" else 3)


class ByType(Base):
    def forward(self, x):
        x, pools = self.a(x), 0
        for layer in self.layers:
            x, pools = layer(x), pools + (type(layer) is nn.MaxPool2d)
        return x * pools


class ByMembership(Base):
    def forward(self, x):
        x = self.a(x)
        for layer in self.layers:
            x = layer(x) * (2 if layer in self.taps else 1)
        return x


class SizeArithmetic(Base):
    def forward(self, x):
        y = self.b(self.a(x))
        side = area = y.size(2)
        area *= y.size(3)
        return y.sum((2, 3)) / area + y.sum((2, 3)) / side


class MixedLayouts(Base):
    def forward(self, x):
        y = self.a(x)
        z = F.layer_norm(y.permute(0, 2, 3, 1), (8,)).permute(0, 3, 1, 2)
        return F.dropout(z + self.b(y), 0.5, self.training).permute(0, 2, 3, 1).view(-1, 8)


class DtypeIdentity(Base):
    def forward(self, x):
        return self.b(self.a(x if x.dtype is torch.float32 else x / 255))


class Sliced(Base):
    def forward(self, x):
        return self.layers[2:](self.layers[:2](self.a(x)))


class UnusedHeads(ClassAttribute):
    def __init__(self):
        super().__init__()
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 2))


@pytest.mark.parametrize("kernels", [True, "auto"])
@pytest.mark.parametrize(
    "kind", [ByType, ByMembership, SizeArithmetic, MixedLayouts, DtypeIdentity, Sliced, UnusedHeads]
)
def test_the_results_are_the_models_own(kind, kernels):
    check_accelerated(kind(), kernels=kernels)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "alpha", 0.25),
        lambda m: setattr(m, "type", "b"),
        lambda m: m.stages[0].__setitem__(1, nn.Tanh()),
        lambda m: setattr(m.b, "stride", 2),
    ],
)
def test_later_changes_take_effect(change):
    assert "layout" in check_accelerated(ClassAttribute(), change=change)


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize("create_graph", [True, False])
def test_gradients_have_the_layout_that_they_always_had(width, create_graph):
    model = nn.Sequential(nn.Conv2d(3, width, 3), nn.LeakyReLU(), nn.Conv2d(width, width, 3))
    leaves, results = [values((4, 3, 12, 12)).requires_grad_(), *model.parameters()], []
    for module in (perfnb.accelerate(model, kernels=True, display=False), model):
        grads = torch.autograd.grad(
            module(leaves[0]).square().sum(), leaves, create_graph=create_graph
        )
        results.append([grad.view(-1) for grad in grads])
        if create_graph:  # a gradient penalty
            results[-1] += torch.autograd.grad(results[-1][0].norm(), leaves[1])
    assert_close(*results, torch.float32)


def test_slices_are_planned_once():
    fast = perfnb.accelerate(block(3, 4), display=False)
    assert fast[:2] is fast[:2]


def test_a_registry_of_subclasses_is_left_alone():
    registry = []

    class Registered(nn.Sequential):
        def __init_subclass__(cls):
            registry.append(cls)

    perfnb.accelerate(Registered(*block(3, 4)), display=False)
    assert registry == []
