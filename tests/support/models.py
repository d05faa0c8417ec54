"""Models as users write them, and a check that an accelerated one computes the same."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import perfnb
from perfnb.fusion import choosing, op_swaps
from perfnb.kernels import usage
from tests.support.kernel_checks import Uses, assert_close, values


def block(before, after, **norm):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1),
        nn.BatchNorm2d(after, **norm),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


def blocks(**norm):
    return nn.Sequential(block(3, 8, **norm), block(8, 6, **norm), nn.Flatten(), nn.Linear(54, 4))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 6, 3, padding=1)
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(54, 4)
        self.gain = nn.Parameter(torch.randn(6))
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("var", torch.ones(6))
        self.temperature = 1.0

    def features(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv1(x))), 2)
        x = F.batch_norm(self.conv2(x), self.mean, self.var, self.gain, training=self.training)
        return F.max_pool2d(x.relu_(), kernel_size=3, stride=2, padding=1)

    def forward(self, x, scale=2):
        x = F.dropout(self.features(x), 0.3, self.training)
        return self.head(x.view(x.size(0), -1)) * scale / self.temperature


def forget_checks():
    """As in a new process."""
    choosing.verdicts.clear()


def outcome(model, x, **options):
    """Outputs, gradients, buffers and the next random number, after a seeded step."""
    torch.manual_seed(0)
    model.zero_grad()
    out = model(x.clone(), **options)
    out = getattr(out, "logits", out)
    out.square().mean().backward()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return [out, *grads, *(b.clone() for b in model.buffers()), torch.rand(1)]


def check_accelerated(model, x=None, kernels=True, change=None, tolerance=1e-4, **options):
    """Compares in training and in eval mode, and returns the ops that ran in Numba."""
    x = values((4, 3, 12, 12)) if x is None else x
    reference = copy.deepcopy(model)
    fast = perfnb.accelerate(model, kernels=kernels, display=False)
    with usage.observed_by(uses := Uses()):
        for training in (True, False, True):
            found, expected = (outcome(m.train(training), x, **options) for m in (fast, reference))
            assert_close(found, expected, torch.float32, tolerance)
            assert found[0].stride() == expected[0].stride()
            if change:
                change(model), change(reference)
    return {use[0] for use in uses if use[4] in ("numba", "channels-last")}


def fused(*args, **options):
    """What `check_accelerated` ran, apart from the ops that are swapped with no tracing."""
    return check_accelerated(*args, **options) - op_swaps.NAMES
