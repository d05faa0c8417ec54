"""Every path is about as close to float64 as plain torch is, on inputs that are hard to sum."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import perfnb
from perfnb.fusion import rules
from perfnb.kernels import usage
from perfnb.kernels.norm.op import Norm, with_accurate_torch
from tests.support.kernel_checks import Uses, assert_close, values


def far_from_zero(shape):
    return values(shape) / 3 + 288


def flat_background(shape):
    return F.pad(values(shape)[..., 3:-3, 3:-3].round().abs(), [3] * 4) - 2


def errors(module, model, x):
    """Of the output and of the weights' gradients, against float64."""
    results = []
    for m, inputs in ((module, x), (copy.deepcopy(model).double(), x.double())):
        m.zero_grad()
        out = m(inputs)
        F.cross_entropy(out, torch.arange(len(x)) % 4).backward()
        results.append([out.detach(), torch.cat([p.grad.flatten() for p in m.parameters()])])
    return [float((a - b).norm() / b.norm()) for a, b in zip(*results, strict=True)]


@pytest.mark.parametrize("make", [far_from_zero, flat_background])
@pytest.mark.parametrize("shape", [(4, 3, 12, 12), (32, 3, 32, 32)])
@pytest.mark.parametrize("ran", ["torch", "numba"])
def test_channels_last_is_about_as_accurate_as_plain_torch(monkeypatch, make, shape, ran):
    monkeypatch.setattr(rules, "for_layout", lambda *_: rules.FORCED)
    for rule in ("for_batch_norm", "for_convolution"):
        monkeypatch.setattr(rules, rule, lambda *_: rules.Choice(ran == "numba", "by rule"))
    torch.manual_seed(0)
    # Tanh, since a ReLU that rounding happens to tip would swamp the errors that are measured here.
    layers = [m for c in (3, 16) for m in (nn.Conv2d(c, 16, 3), nn.BatchNorm2d(16), nn.Tanh())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    with usage.observed_by(uses := Uses()):
        ours = errors(perfnb.accelerate(model, display=False), model, make(shape))
    assert uses.ran == {"channels-last", ran}
    for found, plain in zip(ours, errors(model, model, make(shape)), strict=True):
        assert found <= 3 * plain + 1e-6


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(5, 3, 4, 7), (1, 2, 2, 1), (6, 1, 3, 3), (6, 4, 1, 1)])
def test_the_accurate_batch_norm_matches_torch_up_to_second_derivatives(shape, affine):
    results = []
    for dtype in (torch.float32, torch.float64):
        x = values(shape, "last").to(dtype).requires_grad_()
        mean, var, *learnt = (v.clone() for v in values((4, shape[1]), seed=1).abs().to(dtype))
        learnt = [v.requires_grad_() for v in learnt] if affine else []
        out = with_accurate_torch(x, Norm(mean, var, *learnt, training=True), "relu", None)
        upstream = values(shape, seed=2).to(dtype)
        first = torch.autograd.grad(out, [x, *learnt], upstream, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), [x, *learnt[:1]])
        results.append([out, mean, var, *first, *second])
    assert_close(*results, torch.float32)
