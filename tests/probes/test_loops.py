"""Real loops with one sleep planted, long enough to dwarf the rest on a busy machine too."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

import perfnb
from tests.support import jobs


def get_batch(pause=0.03):
    time.sleep(pause)
    return torch.ones(4, 8)


def score(pause=0.03):
    time.sleep(pause)
    return 1


@pytest.fixture
def job():
    model = jobs.classifier()
    return model, torch.optim.SGD(model.parameters(), 0.01)


def named(run):
    return [(f.kind, f.where.split()[0]) for f in run.findings if f.share > 0.3]


@pytest.mark.parametrize("planted", ["input", "stall"])
def test_code_between_the_model_and_backward_is_named(job, planted):
    model, optimizer = job
    with perfnb.profile(display=False) as run:
        x = get_batch(0)
        for _ in range(20):
            loss = model(x).sum()
            x = get_batch(0.03 * (planted == "input"))
            score(0.03 * (planted == "stall"))
            loss.backward()
            optimizer.step()
    assert named(run) == [(planted, "get_batch" if planted == "input" else "score")]
    assert (run.breakdown.idxmax() == "data") == (planted == "input")


def test_an_occasional_call_above_the_model_is_a_stall_and_not_input(job):
    model, optimizer = job
    with perfnb.profile(display=False) as run:
        for step in range(45):
            if step % 10 == 9:
                _ = score(0.2)
            x = get_batch(0)
            model(x).sum().backward()
            optimizer.step()
    assert named(run) == [("stall", "score")]
    assert run.findings[0].message.startswith("Every 10th step")


class Slow:
    def __len__(self):
        return 4

    def __getitem__(self, at):
        return get_batch()[0], 0


def test_a_slow_validation_loader_is_named_as_such(job):
    with perfnb.profile(display=False) as run:
        jobs.by_hand(job[0], jobs.loader(800), job[1], 6, val=DataLoader(Slow(), 4))
    assert named(run) == [("input", "Slow.__getitem__")]
    assert run.findings[0].message.startswith("Validation waits")
    assert set(run.functions.query("function == 'get_batch'").phase) == {"validation"}


def test_what_follows_the_last_step_is_not_the_loops(job):
    with perfnb.profile(display=False) as run:
        jobs.by_hand(job[0], jobs.loader(800), job[1], 6)
        list(DataLoader([Slow()] * 6, collate_fn=lambda _: get_batch(0.1)))
        cycles = [[] for _ in range(2_000_000)]
    assert cycles and not {"input", "gc"} & {finding.kind for finding in run.findings}
