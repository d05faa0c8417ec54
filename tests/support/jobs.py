"""Small jobs, and the hand-written loop that `train` must agree with."""

import os
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import perfnb


def classifier(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 7))


def dataset(size=50, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(
        torch.randn(size, 8, generator=generator), torch.randint(7, (size,), generator=generator)
    )


def loader(size=50, batch_size=16, shuffle=False):
    return DataLoader(dataset(size), batch_size, shuffle=shuffle)


def train(*args, **options):
    return perfnb.train(*args, **{"display": False, "device": "cpu", **options})


def by_hand(model, batches, optimizer, epochs=1, val=(), after_step=None, after_epoch=None):
    losses = []
    for _ in range(epochs):
        model.train()
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if after_step:
                after_step()
        model.eval()
        with torch.no_grad():
            for x, _ in val:
                model(x)
        if after_epoch:
            after_epoch()
    return losses


def assert_same_weights(a, b, **tolerance):
    torch.testing.assert_close(
        a.state_dict(), b.state_dict(), **(tolerance or {"rtol": 0, "atol": 0})
    )


def series(run, name):
    metrics = run.metrics
    return metrics[metrics.name == name].set_index("step").value


def missing(reason):
    """Skip for want of a tool. CI installs them all, so there a skip would hide a hole."""
    pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


class FakeClock:
    def __init__(self):
        self.now = 100.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds
