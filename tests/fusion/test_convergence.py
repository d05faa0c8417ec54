"""Over 30 steps, the kernels' losses follow stock's as closely as stock follows itself."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import perfnb
from benchmarks import architectures, batches
from benchmarks.models import loss_of
from perfnb.kernels import usage
from perfnb.training.models import _basic_block as basic_block
from perfnb.training.models import _resnet as resnet
from tests.support.kernel_checks import Uses

STEPS = 30
NORMS = {"batch_norm_relu", "conv2d_direct", "conv2d_winograd"}
JOBS = {
    "resnet18": (
        partial(resnet, 3, basic_block, (64, 64, 128), 10),
        partial(batches.photos, 4, 32),
        {*NORMS, "batch_norm_add_relu"},
    ),
    "unet": (partial(architectures.UNet, (16, 32, 64)), partial(batches.masks, 2, 16), NORMS),
    "mobilenet": (
        partial(architectures.mobilenet_v2, 2),
        partial(batches.photos, 4, 24),
        {"batch_norm_relu6", "batch_norm_add", "conv2d_depthwise", "dropout"},
    ),
    "gpt": (
        partial(architectures.GPT, 2, 64),
        partial(batches.text, 2, 60),
        {"attention", "dropout"},
    ),
    "distilbert": (
        partial(architectures.distilbert, n_layers=2, dim=48, hidden_dim=96, vocab_size=128),
        partial(batches.passages, 4, 32),
        {"attention", "dropout"},
    ),
    "three blocks": (
        architectures.three_blocks,
        partial(batches.photos, 4, 24),
        {"batch_norm_relu_pool", "conv2d_winograd"},
    ),
}


def losses(model, data, block=nullcontext, nudge=None):
    """With `nudge`, a seed, each step first moves every weight by about one rounding error."""
    model, found = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    generator = torch.Generator().manual_seed(nudge or 0)
    torch.manual_seed(1)
    with block(), usage.observed_by(uses := Uses()):
        for step in range(STEPS):
            for weight in model.parameters() if nudge else ():
                weight.data += weight.data * torch.randn(weight.shape, generator=generator) * 2**-23
            optimizer.zero_grad()
            loss = loss_of(model, data[step % len(data)])
            loss.backward()
            optimizer.step()
            found.append(loss.item())
    return torch.tensor(found), torch.get_rng_state(), uses


@pytest.mark.parametrize(("make", "batch", "ops"), JOBS.values(), ids=JOBS)
def test_the_losses_follow_stock(make, batch, ops):
    torch.manual_seed(0)
    model, data = make(), [batch(seed) for seed in range(5)]
    stock, state, _ = losses(model, data)
    ours, our_state, uses = losses(model, data, partial(perfnb.faster, kernels=True))
    assert ops <= {use[0] for use in uses if use[4] == "numba"} and torch.equal(our_state, state)
    assert stock[-5:].mean() < stock[:5].mean()
    # How far rounding spreads depends on whether it happens to tip a ReLU, so take several.
    drift = max((losses(model, data, nudge=n)[0] - stock).abs().max() for n in range(1, 5))
    assert (ours - stock).abs().max() <= 3 * drift
