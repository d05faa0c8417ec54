"""Less common uses of autograd give stock's results on the kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfnb
from tests.support.kernel_checks import assert_close, values


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.side = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))
        self.norm, self.side_norm, self.drop = nn.BatchNorm2d(16), nn.BatchNorm2d(16), nn.Dropout()

    def forward(self, x):
        out = self.norm(self.second(torch.tanh(self.norm(self.first(x)))))
        return self.drop(F.max_pool2d(F.relu(out + self.side_norm(self.side(x))), 2))


def same(use, model=None, kernels=True):
    torch.manual_seed(0)
    model, results = Model() if model is None else model, []
    for module in (perfnb.accelerate(copy.deepcopy(model), kernels=kernels, display=False), model):
        torch.manual_seed(1)
        results.append(use(module, values((2, 16, 6, 8))))
    assert_close(*results, torch.float32)


@pytest.mark.parametrize(
    "model", [Model(), nn.Conv2d(16, 16, 3), nn.Sequential(nn.Conv2d(16, 4, 1), nn.Dropout())]
)
def test_a_gradient_penalty_whose_second_pass_has_gradients_with_no_memory(model):
    def use(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).abs().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), next(model.parameters()))

    same(use, model)


@pytest.mark.parametrize("frozen", [(), ("first", "second", "norm")])
def test_gradients_with_a_graph_through_a_shared_or_frozen_norm(frozen):
    def use(model, x):
        for name in frozen:
            getattr(model, name).requires_grad_(False)
        learnt = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(model(x).square().mean(), learnt, create_graph=True)

    same(use)


@pytest.mark.parametrize("kernels", [True, "auto"])
def test_checkpointing_repeats_what_each_forward_ran(kernels):
    def use(model, x):
        for _ in range(3):
            checkpoint(model, x, use_reentrant=False).square().mean().backward()
        return [p.grad for p in model.parameters()]

    same(use, kernels=kernels)


def test_torch_func_on_channels_last_input():
    def use(model, x):
        x = x.contiguous(memory_format=torch.channels_last)
        return [torch.func.grad(lambda x: model(x).square().sum())(x)]

    same(use, nn.Conv2d(16, 16, 3))


@pytest.mark.parametrize("order", [(0, 3, 2, 1), (0, 1, 3, 2), (0, 3, 1, 2), (1, 0, 2, 3)])
def test_permuted_input_gives_torchs_layout(order):
    for layer in (nn.BatchNorm2d(6), nn.MaxPool2d(2), nn.Conv2d(6, 6, 3)):
        x = values((6, 6, 6, 6)).permute(order)
        assert (
            perfnb.accelerate(layer, kernels=True, display=False)(x).stride() == layer(x).stride()
        )


class ChangesItsInputs(nn.Linear):
    def forward(self, x):
        with torch.inference_mode():
            mask = torch.zeros(6, 6)
        hidden = F.linear(x, self.weight)
        q = hidden.transpose(0, 1)
        hidden += F.scaled_dot_product_attention(q, q, q, mask, 0.5).transpose(0, 1)
        F.linear(x, self.weight.detach(), out=torch.empty_like(x))
        return hidden


def test_attention_leaves_its_inputs_free_to_change():
    def use(model, x):
        return torch.autograd.grad(model(x / 3).square().mean(), model.weight)

    same(use, ChangesItsInputs(8, 8))
