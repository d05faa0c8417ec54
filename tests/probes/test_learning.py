"""The `not-learning` finding, on real runs."""

import math

import pytest
import torch
from torch import nn

import perfnb
from perfnb.analysis.findings import diagnose
from perfnb.views.report.text import as_text
from tests.support import jobs


def batches(count, bad=None):
    return [
        (torch.full((4, 8), math.nan if i == bad else 1.0), torch.arange(4)) for i in range(count)
    ]


def run_of(door, model, data, optimizer):
    if door == "train":
        return jobs.train(model, data, optimizer=optimizer)
    with perfnb.profile(display=False) as run:
        jobs.by_hand(model, data, optimizer)
    return run


def not_learning(run):
    return [finding.message for finding in run.findings if finding.kind == "not-learning"]


@pytest.mark.parametrize("door", ["train", "profile"])
@pytest.mark.parametrize(("count", "bad"), [(1, 0), (25, 14)])
def test_a_nan_loss_comes_first_with_its_step(door, count, bad):
    model = jobs.classifier()
    run = run_of(door, model, batches(count, bad), torch.optim.SGD(model.parameters(), 0.1))
    assert run.findings[0].kind == "not-learning"
    assert f"NaN at step {bad}, and is not finite at the end" in run.findings[0].message
    text = as_text(run._record)
    assert "not-learning" in text and "Nothing worth" not in text and " 0% of the run" not in text


def test_the_metrics_alone_give_the_steps_and_no_clean_verdict():
    record = jobs.train(jobs.classifier(), batches(25, 14))._record
    del record.facts["learning"]
    record.findings = []
    assert "NaN in steps 11 to 20" in diagnose(record)[0].message
    assert "NaN in steps 11 to 20" in as_text(record)


def test_a_nan_validation_loss_is_named_as_such():
    (message,) = not_learning(jobs.train(jobs.classifier(), batches(3), val=batches(2, 1)))
    assert message.startswith("The validation loss is NaN at step 2")


@pytest.mark.parametrize("door", ["train", "profile"])
@pytest.mark.parametrize(("rates", "count"), [((0.0, 0.0), 1), ((0.0, 0.1), 0)])
def test_a_rate_of_zero_counts_only_if_every_group_has_it(door, rates, count):
    model = jobs.classifier()
    groups = [
        {"params": model[i].parameters(), "lr": lr} for i, lr in zip((0, 3), rates, strict=True)
    ]
    found = not_learning(run_of(door, model, batches(3), torch.optim.SGD(groups)))
    assert len(found) == count and all("learning rate is 0" in message for message in found)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("bad", "step"), [((), None), ((2, 3, 11), None), (range(12), 0)])
def test_overflows_that_a_scaler_skips_are_no_finding_unless_they_last(fused, bad, step):
    model, scaler = nn.Linear(8, 1), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
    with perfnb.profile(display=False) as run:
        for turn in range(12):
            optimizer.zero_grad()
            loss = model(torch.ones(4, 8)).sum() + (math.inf if turn in bad else 0)
            scaler.scale(loss * (math.inf if turn in bad else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**127
    assert [f"infinite at step {step}" in found for found in not_learning(run)] == [True] * (
        step is not None
    )
