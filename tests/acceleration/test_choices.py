"""`kernels="auto"`: trials, and the memory of them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfnb
from perfnb.acceleration import choices, trials
from perfnb.kernels import usage
from perfnb.kernels.norm import op as norm_op
from tests.support import jobs
from tests.support.kernel_checks import Uses, values
from tests.support.models import Functional, block, check_accelerated

BIG = (64, 3, 12, 12)


@pytest.fixture
def races(monkeypatch, tmp_path):
    """Trials on a fake clock: the candidate takes `races.seconds`, and torch takes 1."""

    class Races(list):
        seconds = 0.5

    races, race = Races(), trials.race

    def timed(ours, theirs, device):
        races.append(None)
        with monkeypatch.context() as patch:
            patch.setattr(
                trials, "_seconds", lambda run, _: run() and (races.seconds if run is ours else 1)
            )
            return race(ours, theirs, device)

    monkeypatch.setattr(trials, "race", timed)
    monkeypatch.setattr(choices, "_known", {})
    monkeypatch.setenv("PERFNB_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    return races


@pytest.mark.parametrize(
    ("seconds", "ran"), [(0.5, {"batch_norm_relu_pool", "layout"}), (0.99, set()), (3, set())]
)
def test_only_a_winner_is_used_and_trials_touch_no_state(races, seconds, ran):
    races.seconds = seconds
    model = Functional()
    model.conv1.weight.register_hook(lambda grad: races.append("hook"))
    assert check_accelerated(model, values(BIG), kernels="auto") == ran
    assert races.count("hook") == 3


def test_a_kernel_that_disagrees_is_not_used_and_the_run_says_so(races, monkeypatch):
    right = norm_op.with_kernels
    monkeypatch.setattr(norm_op, "with_kernels", lambda *args: right(*args) * 1.01)
    run = jobs.train(Functional(), [(values(BIG), torch.zeros(64).long())])
    (row,) = run.kernels.query("why == 'it disagreed with torch in a trial'").itertuples()
    assert (row.op, row.ran, row.calls) == ("batch_norm_relu_pool", "torch", 1)
    assert "numba" not in set(run.kernels.ran) and perfnb.load(run.id).kernels.equals(run.kernels)


def test_a_choice_is_remembered_so_that_a_seeded_run_repeats_exactly(races):
    first, data = Functional(), [(values(BIG), torch.arange(64) % 4)]
    second = copy.deepcopy(first)
    run = jobs.train(first, data, val=data, epochs=3, seed=1)
    held = len(races)
    choices._known.clear()  # as in a new process, where timing would now say otherwise
    races.seconds = 9
    again = jobs.train(second, data, val=data, epochs=3, seed=1)
    assert len(races) == held > 0 and again.kernels.equals(run.kernels)
    assert "numba" in set(run.kernels.ran)
    jobs.assert_same_weights(first, second)


def test_trials_are_booked_under_setup(races, monkeypatch):
    clock, agree = jobs.FakeClock(), trials.agree
    recorder = perfnb.train.__globals__["Recorder"]
    monkeypatch.setitem(
        perfnb.train.__globals__, "Recorder", lambda record: recorder(record, clock)
    )
    monkeypatch.setattr(trials, "agree", lambda *args: clock.advance(7) or agree(*args))
    data = [(values(BIG), torch.arange(64) % 4)]
    run = jobs.train(Functional(), data, val=data)
    assert run.breakdown["setup"] == run.wall == 7 * len(races) > 0


def test_varying_shapes_share_a_few_trials(races):
    fast = perfnb.accelerate(block(3, 8), display=False)
    for size in range(32, 64):
        fast(values((4 + size % 5, 3, size, size + 1)))
    assert 2 <= len(races) <= 8


def test_a_damaged_or_unwritable_memory_costs_only_a_trial(races, monkeypatch, tmp_path):
    fast, x = perfnb.accelerate(nn.MaxPool2d(2), display=False), values((8, 8, 32, 32))
    fast(x)
    (file,) = choices.folder().iterdir()
    file.write_text("{")
    choices._known.clear()
    fast(x)
    monkeypatch.setenv("PERFNB_CACHE", str(file))
    choices._known.clear()
    fast(x), fast(x)
    assert len(races) == 3


@pytest.mark.parametrize("context", ["autocast", "inference", "checkpoint"])
def test_trials_work_in_the_callers_context(races, context):
    fast, x = perfnb.accelerate(block(3, 8), display=False), values(BIG)
    with usage.observed_by(uses := Uses()):
        if context == "checkpoint":
            checkpoint(fast, x, use_reentrant=False).sum().backward()
        else:
            with torch.autocast("cpu") if context == "autocast" else torch.inference_mode():
                fast(x)
    assert {use[4] for use in uses if "conv" not in use[0]} == {"numba", "channels-last"}


def test_plain_runs_an_accelerated_model_as_written(races):
    fast = perfnb.accelerate(Functional(), kernels=True, display=False)
    assert jobs.train(fast, [(values(BIG), torch.arange(64) % 4)], plain=True).kernels.empty
