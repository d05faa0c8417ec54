"""What `profile` records about the size of the model and of its inputs."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import perfnb

KEYS = "parameters", "input_shape", "input_size"


def described(model, batches, call=lambda model, x: model(x)):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    with perfnb.profile(display=False):
        for batch in batches:
            call(model, batch).sum().backward()
            optimizer.step()
        with torch.no_grad():
            call(model, batch)
    return [perfnb.load("last").config.get(key) for key in KEYS]


@pytest.mark.parametrize("training", [True, False])
def test_frozen_parameters_count_and_the_input_size_is_a_mean_over_samples(training):
    model = nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, 2)).train(training)
    batches = [torch.ones(6, 5, 4), torch.ones(2, 9, 4)]
    assert described(model, batches) == [15 + 8, [5, 4], (6 * 20 + 2 * 36) / 8]


def test_a_time_first_input_loses_its_batch_dimension():
    loader = DataLoader(torch.ones(5, 7, 4), 3)
    found = described(nn.Linear(4, 1), loader, lambda model, x: model(x.transpose(0, 1)))
    assert found == [5, [7, 4], 28]


class Keywords(nn.Linear):
    def forward(self, labels=None, features=None, text=None):
        return self.weight if features is None else super().forward(features)


def test_the_input_among_keywords_is_the_largest_tensor_or_unknown():
    batch = {"labels": torch.ones(3), "features": torch.ones(3, 4)}
    assert described(Keywords(4, 1), [batch] * 2, lambda model, b: model(**b)) == [5, [4], 4]
    assert described(Keywords(4, 1), "ab", lambda model, b: model(text=b)) == [5, None, None]
