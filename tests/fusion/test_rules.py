"""`kernels="auto"` chooses by a fixed rule, and says what it chose."""

import copy
import itertools
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import perfnb
from perfnb.fusion import channels_last, rules
from perfnb.kernels import backends, usage
from perfnb.training import models as built_in
from tests.support import jobs
from tests.support.kernel_checks import Uses, values
from tests.support.models import Functional, block, check_accelerated, forget_checks


@pytest.fixture(autouse=True)
def on_avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    torch.manual_seed(0)


def path_of(model, x):
    with usage.observed_by(uses := Uses()):
        perfnb.accelerate(model, display=False)(x)
    return [(use[0], use[4]) for use in uses]


def test_a_seeded_run_does_not_depend_on_the_clock_or_on_earlier_runs(monkeypatch):
    first = built_in.build("convnet", (1, 28, 28), 4)
    second, data = copy.deepcopy(first), [(values((32, 1, 28, 28)), torch.arange(32) % 4)]
    forget_checks()
    run = jobs.train(first, data, epochs=2)
    forget_checks()
    for batch in (40, 24):
        path_of(copy.deepcopy(first), values((batch, 1, 28, 28)) + 288)
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks) ** 2 * 1e-6)
    again = jobs.train(second, data, epochs=2)
    assert {"numba", "channels-last"} <= set(run.kernels.ran) and again.kernels.equals(run.kernels)
    jobs.assert_same_weights(first, second)


@pytest.mark.parametrize("shape", [(64, 1, 32, 32), (128, 1, 28, 28)])
def test_the_built_in_convnet_is_on_the_tuned_path(shape):
    path = path_of(built_in.build("convnet", shape[1:], 10), values(shape))
    assert ("layout", "channels-last") in path
    assert path.count(("batch_norm_relu_pool", "numba")) == 3
    assert path.count(("conv2d_winograd", "numba")) == 2


def test_small_inputs_stay_with_torch_and_the_run_says_why():
    run = jobs.train(Functional(), [(values((4, 3, 12, 12)), torch.arange(4))])
    assert set(run.kernels.ran) == {"torch", "unchanged"}
    reasons = {"the input is too small to gain", "torch is as fast for this op and layout"}
    assert set(run.kernels.query("ran == 'torch'").why) == reasons


def test_a_small_model_runs_as_written_once_no_rule_has_applied(monkeypatch):
    model, x = built_in.build("convnet", (1, 12, 12), 4), values((4, 1, 12, 12))
    fast = perfnb.accelerate(model, display=False)
    first = fast(x)
    monkeypatch.setattr(rules, "for_batch_norm", None)
    assert torch.equal(fast(x), first)
    with pytest.raises(TypeError):  # another shape is decided anew
        fast(x[:2])


def test_kernels_that_race_torchs_own_products_are_used_only_where_they_were_measured(monkeypatch):
    def used(method):
        return rules.for_convolution(method, 3e6, True, (64, 64, 3, 3), 50_000, True).use

    assert used("direct") and used("winograd") and rules.for_linear(512).use
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert used("winograd") and not used("direct") and not rules.for_linear(512).use


def convolutions(*widths, between=nn.Identity):
    layers = [
        (nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), between())
        for before, after in itertools.pairwise(widths)
    ]
    return nn.Sequential(*itertools.chain(*layers), nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize(
    ("make", "shape", "ran"),
    [
        (lambda: convolutions(3, 32, 32), (128, 3, 32, 32), "channels-last"),
        (lambda: convolutions(3, 16, 16), (2, 3, 32, 32), "unchanged"),
        (lambda: convolutions(3, 16, 16, between=nn.Dropout), (32, 3, 32, 32), "unchanged"),
        (lambda: convolutions(256, 256, 256), (8, 256, 2, 2), "unchanged"),
    ],
    ids=["one stretch", "small batch", "converted at each layer", "mostly weights"],
)
def test_channels_last_is_used_where_it_repays_converting(make, shape, ran):
    assert ("layout", ran) in path_of(make(), values(shape))


class UNet(nn.Module):
    """With each way of changing a size that the estimate follows, and some that it cannot."""

    def __init__(self):
        super().__init__()
        self.down, self.up = block(3, 8), nn.ConvTranspose2d(8, 8, 2, 2)
        self.weight, self.pool = nn.Parameter(torch.randn(4, 11, 3, 3) / 10), nn.AvgPool2d(2)

    def forward(self, x):
        y = F.interpolate(self.pool(self.up(self.down(x))), size=x.shape[2:])
        y = F.conv2d(torch.cat([x, y], 1), self.weight, padding=1)
        y = F.conv2d(input=y, weight=self.weight[:, :4], stride=x.shape[1] - 1)
        y = F.conv2d(y, self.weight[:, :1] * 2, None, 1, "same", 1, y.shape[1])
        return F.interpolate(y, scale_factor=2.0) * F.adaptive_avg_pool2d(y, 1)


def test_the_estimate_copes_with_functional_calls_and_run_time_sizes():
    x = values((2, 3, 12, 12))
    assert ("layout", "unchanged") in path_of(UNet(), x)
    assert "layout" in check_accelerated(UNet(), x)


@pytest.mark.parametrize(
    ("dtype", "capability", "used"),
    [(torch.float16, (7, 5), True), (torch.float32, (9, 0), False), (torch.float16, (6, 1), False)],
)
def test_on_cuda_only_16_bit_channels_last_is_used(monkeypatch, dtype, capability, used):
    monkeypatch.setattr(backends, "_HAS_NUMBA_CUDA", False)
    monkeypatch.setattr(backends, "why_not_ordinary", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    like = torch.empty(64, 64, 56, 56, dtype=dtype, device="meta")
    names = "shape ndim dtype device numel stride is_contiguous".split()
    x = SimpleNamespace(is_cpu=False, is_cuda=True, **{name: getattr(like, name) for name in names})
    assert channels_last.refusal(x) is None and rules.for_layout(x, lambda: 1).use == used
    assert not rules.for_batch_norm(x, True, "relu", None).use and not rules.for_max_pool(x).use


def test_plain_runs_an_accelerated_model_as_written():
    fast = perfnb.accelerate(Functional(), kernels=True, display=False)
    data = [(values((4, 3, 12, 12)), torch.arange(4))]
    assert jobs.train(fast, data, plain=True).kernels.empty
