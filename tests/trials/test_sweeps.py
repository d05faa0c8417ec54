import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import perfnb
from perfnb import PerfnbError
from perfnb.memory import heap
from perfnb.trials.isolation import Isolation
from tests.support import jobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def stored():
    return [perfnb.load(id) for id in perfnb.runs().id[::-1]]


def test_trials_take_turns_from_one_state_and_touch_nothing():
    model, generator = jobs.classifier(dropout=0.5), torch.Generator().manual_seed(3)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(jobs.dataset(), 8, shuffle=True, generator=generator)
    before, streams = copy.deepcopy(model), (torch.get_rng_state(), generator.get_state())
    job = {"optimizer": optimizer, "scheduler": scheduler, "epochs": 2}
    sweep = {"prefetch": [False, 2], "freeze-gc": [False, True]}
    result = jobs.train(model, loader, sweep=sweep, repeats=3, **job)

    assert result.table.index[1] == "prefetch=off freeze_gc=on"
    assert result.table.runs.tolist() == [3] * 4 and result.warnings == []
    runs = stored()
    assert [run.config["trial"]["round"] for run in runs] == [1] * 4 + [2] * 4 + [3] * 4
    jobs.assert_same_weights(model, before)
    assert not optimizer.state and scheduler.last_epoch == 0
    assert all(map(torch.equal, streams, (torch.get_rng_state(), generator.get_state())))
    real = jobs.series(jobs.train(model, loader, **job), "train/loss")
    assert all(jobs.series(run, "train/loss").equals(real) for run in runs)


def test_runs_with_and_without_the_cache_do_not_share_a_process():
    if Isolation(torch.device("cpu")).obstacle:
        pytest.skip("trials are not forked here")
    before = heap.retentions()
    sweep = {"plain": [True, False], "loss": [None, lambda *_: 1 / 0]}
    result = jobs.train(jobs.classifier(), jobs.loader(), sweep=sweep, repeats=2)
    assert heap.retentions() == before and result.table.runs.tolist() == [2, 0, 2, 0]
    failed = [run for run in stored() if run.status == "failed"]
    assert [run.error for run in failed] == ["ZeroDivisionError: division by zero"] * 2


@pytest.mark.parametrize("changed", [False, True])
def test_only_an_allocator_that_is_changed_for_good_brings_a_warning(changed, monkeypatch, recwarn):
    monkeypatch.setattr(heap, "changed_for_good", lambda: changed)
    jobs.train(jobs.classifier(), jobs.loader(), sweep={"cache": [False, True]}, repeats=1)
    assert any("allocator" in str(warning.message) for warning in recwarn) == changed


def test_a_failed_trial_is_stored_once_and_if_all_fail_the_error_is_raised():
    def step(model, batch):
        assert len(batch[1]) <= 8, "out of memory"
        return F.cross_entropy(model(batch[0]), batch[1])

    job = jobs.classifier(), jobs.dataset()
    result = jobs.train(*job, step=step, sweep={"batch_size": [8, 16]}, repeats=2)
    assert result.table.verdict.tolist() == ["baseline", "failed"]
    assert sorted(run.status for run in stored()) == ["failed", "finished", "finished"]
    with pytest.raises(AssertionError, match="out of memory"):
        jobs.train(*job, step=step, sweep={"batch_size": [16, 32]})


def test_if_the_first_value_fails_the_rest_are_compared(capsys):
    def step(model, batch):
        assert len(batch[1]) <= 8, "out of memory"
        return F.cross_entropy(model(batch[0]), batch[1])

    sweep = {"batch_size": [16, 8, 4]}
    result = perfnb.train(jobs.classifier(), jobs.dataset(), step=step, sweep=sweep, repeats=2)
    runs = list(result.table.runs.items())
    assert runs == [("batch_size=8", 2), ("batch_size=16", 0), ("batch_size=4", 2)]
    assert result.table.speedup["batch_size=4"] > 0 and result.winner != "batch_size=16"
    shown = capsys.readouterr().out
    assert "so the baseline is batch_size=8" in shown and "winner:" in shown.lower()


def test_a_sweep_tells_a_value_that_stops_learning_from_another_batch_size():
    inputs = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    job = {"loss": F.mse_loss, "optimizer": "sgd", "lr": 0.02, "epochs": 2, "batch_size": 16}

    def caveats(**sweep):
        torch.manual_seed(0)
        table = jobs.train(nn.Linear(8, 1), data, sweep=sweep, repeats=2, **job).table
        return [verdict.partition(", ")[2] for verdict in table.verdict]

    assert caveats(lr=[0.02, 0, 1e4]) == ["", "worse loss", "NaN loss"]
    assert caveats(batch_size=[16, 4, 256]) == ["", "", ""]


def test_an_interrupt_keeps_the_finished_trials():
    def loss(output, target):
        if len(perfnb.runs()) == 4:
            raise KeyboardInterrupt
        return F.cross_entropy(output, target)

    threads = torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt) as caught:
        jobs.train(jobs.classifier(), jobs.loader(), loss=loss, sweep={"threads": [1, 3]})
    assert [run.status for run in stored()] == ["finished"] * 3 + ["interrupted"]
    assert "`perfnb compare threads=1 threads=3`" in caught.value._render_traceback_()[0]
    assert torch.get_num_threads() == threads


def test_a_step_that_holds_the_users_own_model_cannot_change_it():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 7))
    before = copy.deepcopy(model)
    with pytest.raises(PerfnbError, match="uses your model itself"):
        jobs.train(model, jobs.loader(), step=lambda _, b: model(b[0]).sum(), sweep={"seed": [1]})
    jobs.assert_same_weights(model, before)
    assert all(parameter.grad is None for parameter in model.parameters())
    model(torch.ones(2, 8)).sum().backward()


def test_the_flags(shell):
    shell.user_ns.update(net=jobs.classifier(), data=jobs.dataset())
    line = "%perfnb train net data --sweep prefetch=off,2 --sweep batch-size=8,16 --repeats 2"
    table = shell.run_cell(line).result.table
    assert table.index[-1] == "prefetch=2 batch_size=16" and table.runs.tolist() == [2] * 4
    for flags, message in {
        "--sweep prefech=1,2": "Did you mean 'prefetch'",
        "--sweep prefetch": "a setting and its values",
        "--sweep epochs=1,x": "whole number",
        "--sweep lr=1 --sweep lr=2": "swept twice",
    }.items():
        assert message in str(shell.run_cell(f"%perfnb train net data {flags}").error_in_exec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": {"prefetch": 2}}, "no list of values"),
        ({"sweep": {"prefetch": [2, -1]}}, "prefetch is -1"),
        ({"sweep": {"name": ["a"]}}, "cannot be swept"),
        ({"sweep": {"batch_size": [8]}}, "already in batches"),
        ({"sweep": {"seed": [1]}, "data": iter(())}, "one-shot"),
        ({"repeats": 3}, "applies to a sweep"),
    ],
)
def test_mistakes_are_met_before_any_run(options, message):
    with pytest.raises(PerfnbError, match=message):
        jobs.train(jobs.classifier(), **{"data": jobs.loader(), **options})
    assert perfnb.runs().empty
