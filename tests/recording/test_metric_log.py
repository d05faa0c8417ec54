import math

import pytest
import torch
import torch.nn.functional as F

import perfnb
from perfnb.recording.metric_log import Meters, top_k_hits
from tests.support import jobs


def scripted(losses, logged=(), **options):
    """A run of one step an epoch, with these losses and these calls of `log`."""
    losses, logged = iter(losses), iter(logged)

    def step(model, batch):
        perfnb.log(**next(logged, {}))
        return model(batch).sum() * 0 + next(losses)

    return jobs.train(jobs.classifier(), [torch.zeros(2, 8)], step=step, **options)


def test_the_best_loss_is_the_lowest_with_its_epoch():
    best = scripted([0.9, 0.4, 0.6], epochs=3).best.loc["train/loss"]
    assert best.to_dict() == {
        "value": pytest.approx(0.4),
        "step": 1,
        "epoch": 2,
        "direction": "min",
    }


def test_nan_is_never_best():
    values = [math.nan, 0.9, math.nan, 0.5]
    run = scripted([math.nan] * 4, [{"accuracy": value} for value in values], epochs=4)
    assert run.best.loc["accuracy", ["value", "epoch"]].tolist() == [0.9, 2]
    assert "train/loss" not in run.best.index
    assert perfnb.load(run.id).best.equals(run.best)


def test_an_unknown_direction_is_not_guessed_but_can_be_stated():
    logged = [{"margin": torch.tensor([value]), "loss_scale": 8} for value in (1.0, 3.0, 2.0)]
    assert list(scripted([1] * 3, logged, epochs=3).best.index) == ["train/loss"]
    run = scripted([1] * 3, logged, epochs=3, directions={"margin": "max"})
    assert run.best.loc["margin"].tolist() == [3.0, 1, 2, "max"]
    assert jobs.series(run, "margin").tolist() == [1, 3, 2]


def test_logging_in_validation_is_kept_apart_and_outside_a_run_does_nothing():
    perfnb.log(anything=object())
    run = scripted([1, 1], [{"f1": 0.25}, {"f1": 0.75}], val=[torch.zeros(2, 8)])
    assert run.epochs.loc[1, ["f1", "val/f1"]].tolist() == [0.25, 0.75]
    with pytest.raises(perfnb.PerfnbError, match="one number"):
        scripted([1], [{"f1": torch.zeros(3)}])


def test_top_k():
    scores, targets = torch.tensor([[3.0, 2, 1], [3, 1, 2], [1, 3, 2]]), torch.tensor([0, 1, 2])
    assert [int(top_k_hits(scores, targets, k)) for k in (1, 2)] == [1, 2]


def test_accuracy_ignores_ignored_targets_and_is_left_out_where_it_means_nothing():
    meters = Meters()
    meters.add_accuracy("", torch.eye(3), torch.tensor([0, -100, 0]))
    meters.add_accuracy("regression/", torch.eye(3), torch.zeros(3))
    assert meters.phase_means() == {"accuracy": 0.5}


def test_means_are_weighted_by_samples():
    model, (x, y) = jobs.classifier(), jobs.dataset(50).tensors
    run = jobs.train(model, jobs.loader(50, 16), val=jobs.loader(50, 49), lr=0.0)
    scores = model(x).detach()
    expected = {
        "loss": F.cross_entropy(scores, y),
        "accuracy": (scores.argmax(1) == y).float().mean(),
        "top5": (scores.topk(5).indices == y[:, None]).any(1).float().mean(),
    }
    for name, value in expected.items():
        for phase in ("train", "val"):
            assert run.epochs.loc[1, f"{phase}/{name}"] == pytest.approx(float(value))


def test_points_come_every_log_every_steps_and_at_each_phase_end():
    model = jobs.classifier()
    losses = jobs.by_hand(model, jobs.loader(50, 2), torch.optim.Adam(model.parameters()))
    run = jobs.train(jobs.classifier(), jobs.loader(50, 2), val=jobs.loader(), log_every=10)
    windows = {0: losses[:1], 10: losses[1:11], 20: losses[11:21], 24: losses[21:]}
    expected = {step: sum(window) / len(window) for step, window in windows.items()}
    assert jobs.series(run, "train/loss").to_dict() == pytest.approx(expected)
    assert list(jobs.series(run, "train/lr").index) == [0, 10, 20, 24]
    assert list(jobs.series(run, "val/loss").index) == [24]
    on_the_beat = jobs.train(jobs.classifier(), jobs.loader(22, 2), epochs=2)
    assert list(jobs.series(on_the_beat, "train/lr").index) == [0, 10, 20, 21]


@pytest.mark.parametrize("ignored", [255, 0])
def test_accuracy_skips_what_the_loss_ignores(ignored):
    model = torch.nn.Linear(3, 3, bias=False)
    torch.nn.init.eye_(model.weight)
    batches = [(torch.eye(3), torch.tensor([ignored, 1, 1]))]
    run = jobs.train(model, batches, loss=torch.nn.CrossEntropyLoss(ignore_index=ignored))
    assert run.epochs.loc[1, "train/accuracy"] == 0.5


def test_the_users_own_accuracy_is_not_mixed_with_the_built_in_one():
    def loss(scores, y):
        perfnb.log(accuracy=55)
        return F.cross_entropy(scores, y)

    run = jobs.train(jobs.classifier(), jobs.loader(), val=jobs.loader(), loss=loss)
    assert run.epochs.filter(like="accuracy").loc[1].to_dict() == {
        "accuracy": 55,
        "val/accuracy": 55,
    }
