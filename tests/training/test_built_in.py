import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from perfnb import PerfnbError
from perfnb.data.arrays import array_batches
from perfnb.training import models
from tests.support import jobs

SMALL = {"image_size": 16, "batch_size": 32, "seed": 0}


def test_the_default_job_learns_the_digits_on_the_kernels():
    run = jobs.train(seed=0, kernels=True)
    assert jobs.series(run, "val/accuracy").iloc[-1] >= 0.97
    in_numba = set(run.kernels.query("ran == 'numba'").op)
    assert in_numba == {
        "batch_norm_relu_pool",
        "conv2d_direct",
        "conv2d_winograd",
        "crop_flip_normalize",
    }
    hits, misses = run.gauges[["cache_hits", "cache_misses"]].iloc[-1]
    assert hits > 20 * misses
    fresh = models.build("convnet", (1, 32, 32), 10)
    fresh.load_state_dict(run.model.state_dict())
    assert all(type(module).__module__.startswith("torch.") for module in run.model.modules())


def test_plain_is_a_hand_written_loop_and_prefetch_and_cache_change_no_bit():
    options = {**SMALL, "epochs": 1, "optimizer": "adam"}
    plain = jobs.train(plain=True, **options).model
    torch.manual_seed(0)
    batches, _, _ = array_batches("digits", True, 32, 16)
    model = models.build("convnet", (1, 16, 16), 10)
    jobs.by_hand(model, batches, torch.optim.Adam(model.parameters()))
    jobs.assert_same_weights(plain, model)
    exact = jobs.train(kernels=False, fused=False, prefetch=2, **options).model
    jobs.assert_same_weights(plain, exact)
    fast = jobs.train(prefetch=2, **options).model
    jobs.assert_same_weights(fast, jobs.train(prefetch=False, cache=False, **options).model)


def test_kernels_match_plain_to_rounding_over_the_first_steps():
    """Now and then rounding tips a ReLU or a pool's winner, as it does between torch's own layouts.
    The seeds where that happens depend on the CPU, whereas a wrong gradient would show in all."""
    options, gaps = {**SMALL, "steps": 5, "log_every": 1, "optimizer": "sgd", "lr": 0.01}, []
    for seed in range(5):
        options["seed"] = seed
        fast, plain = jobs.train(kernels=True, **options), jobs.train(plain=True, **options)
        expected = plain.metrics.value.tolist()
        assert fast.metrics.value.tolist() == pytest.approx(expected, rel=1e-4)
        ours, theirs = fast.model.state_dict(), plain.model.state_dict()
        gaps.append(max((ours[key] - theirs[key]).abs().max().item() for key in theirs))
    assert sorted(gaps)[2] < 2e-6 and max(gaps) < 1e-3


@pytest.mark.parametrize(
    ("name", "options"), [("mlp", {}), ("resnet18", {}), ("convnet", {"precision": "bfloat16"})]
)
def test_each_built_in_model_trains(name, options):
    run = jobs.train(name, steps=12, val=False, **SMALL, **options)
    losses = jobs.series(run, "train/loss")
    assert losses.iloc[-1] < losses.iloc[0] and run.name == name


def test_resnet18_has_the_published_size_and_never_gets_a_batch_of_one():
    model = models.build("resnet18", (3, 224, 224), 1000)
    assert sum(p.numel() for p in model.parameters()) == 11_689_512
    run = jobs.train("resnet18", image_size=8, batch_size=1437, epochs=1, plain=True)
    assert run.steps.samples.tolist() == [1438]


def test_a_built_in_model_is_sized_to_the_users_data():
    images = TensorDataset(torch.randn(12, 3, 9, 11), torch.arange(12) % 4)
    batches = list(DataLoader(images, 5))
    for data in (images, DataLoader(Subset(images, [0, 1]), 2), batches):
        model = jobs.train("convnet", data).model
        assert (model[0].in_channels, model[-1].out_features) == (3, 4)
    with pytest.raises(PerfnbError, match="number of classes"):
        jobs.train("convnet", iter(batches))
