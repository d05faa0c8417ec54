"""float16 against a hand-written loop with a GradScaler, which also works on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfnb
from perfnb.loops.interception import Interceptor
from perfnb.speedups.target import Target
from tests.support import jobs

pytestmark = pytest.mark.filterwarnings("ignore:perfnb left")


def batches():
    """The second is so large that its gradients overflow at the first scale."""
    return [(x * (40 if at == 1 else 1), y) for at, (x, y) in enumerate(jobs.loader(64, 8))]


def loop(model, scaled=False, accumulate=1, clip=lambda parameters: None, weight=1.0):
    """Return the weights and Adam's step count. With `scaled`, it is torch's own recipe."""
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=False)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for number, (x, y) in enumerate(batches(), 1):
        with torch.autocast("cpu", torch.float16, enabled=scaled):
            output = model(x)
        scaler.scale(F.cross_entropy(output.float(), y) / accumulate * weight).backward()
        if number % accumulate == 0:
            scaler.unscale_(optimizer)
            clip(model.parameters())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model.state_dict(), int(optimizer.state[next(model.parameters())]["step"])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_train_is_the_hand_written_recipe(accumulate):
    expected, steps = loop(jobs.classifier(), True, accumulate)
    options = {"lr": 0.01, "accumulate": accumulate, "precision": "float16", "plain": True}
    run = jobs.train(jobs.classifier(), batches(), **options)
    torch.testing.assert_close(run.model.state_dict(), expected, rtol=0, atol=0)
    assert 0 < steps < 8 // accumulate and not run.findings


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 2},
        {"clip": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.8)},
        {"clip": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.05)},
    ],
)
def test_an_unchanged_loop_becomes_the_hand_written_recipe(options):
    expected = loop(jobs.classifier(), True, **options)
    with perfnb.faster(precision="float16") as applied:
        found = loop(jobs.classifier(), **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found[1] < 8 // options.get("accumulate", 1) and "precision" not in applied.left_out


@pytest.mark.parametrize("reentrant", [False, True])
def test_small_gradients_survive_also_under_checkpointing(reentrant):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    def gradients():
        model, x = Checkpointed(jobs.classifier()), torch.ones(4, 8, requires_grad=True)
        for _ in range(2):
            (model(x).sum() * 1e-8).backward()
        return [1e8 * leaf.grad for leaf in (x, *model.parameters())]

    expected = gradients()
    with perfnb.faster(precision="float16"):
        found = gradients()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    assert not torch.equal(found[1], expected[1])


@pytest.mark.parametrize("how", ["closure", "no optimizer"])
def test_an_overflow_changes_no_weight(how):
    model, (x, y) = jobs.classifier(), batches()[1]
    optimizer = torch.optim.AdamW(model.parameters())
    with perfnb.faster(precision="float16"), torch.enable_grad():
        if how == "closure":
            optimizer.step(lambda: F.cross_entropy(model(x), y).backward())
        else:
            F.cross_entropy(model(x), y).backward()
            for weight in model.parameters():
                weight.data -= weight.grad
    jobs.assert_same_weights(model, jobs.classifier())
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_loop_with_its_own_autocast_and_scaler_is_left_alone():
    expected = loop(jobs.classifier(), True)
    with perfnb.faster(precision="float16") as applied:
        torch.testing.assert_close(loop(jobs.classifier(), True), expected, rtol=0, atol=0)
    assert "of its own" in applied.left_out["precision"]


def own_scaler(model, x):
    torch.amp.GradScaler("cpu", 2.0).scale(model(x).sum()).backward()


def hooked(model, x):
    model[0].weight.register_hook(lambda grad: grad.clamp(-1, 1))
    model(x).sum().backward()


def penalised(model, x):
    torch.autograd.grad(model(x).sum(), model[0].weight, create_graph=True)


def too_large(model, x):
    for _ in range(17):
        model(x * 1e6).sum().backward()


@pytest.mark.parametrize(
    ("use", "why"),
    [(own_scaler, "GradScaler"), (hooked, "hook"), (penalised, "autograd"), (too_large, "finite")],
)
def test_what_scaling_would_break_goes_back_to_float32(use, why):
    model, x = jobs.classifier(), torch.randn(2, 8)
    expected = model(x)
    with perfnb.faster(precision="float16") as applied:
        use(model, x)
        assert torch.equal(model(x), expected) and why in applied.left_out["precision"]


def test_a_model_that_fails_in_float16_runs_in_float32():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(x < 0, -1e9)

    model, x = Masked(2, 2), torch.tensor([[1.0, -1.0]])
    expected = model(x)
    with perfnb.faster(precision="float16") as applied:
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(1, 3))
        assert "precision" not in applied.left_out
        assert torch.equal(model(x), expected) and "overflow" in applied.left_out["precision"]


def test_it_can_be_switched_between_steps_and_its_scale_grows_again(monkeypatch):
    monkeypatch.setattr("perfnb.loops.loss_scaling._GROWTH_STEPS", 2)
    ours, stock, interceptor = jobs.classifier(), jobs.classifier(), Interceptor(Target())
    turns = iter([{}, {"precision": "float16"}] * 4)
    jobs.by_hand(stock, jobs.loader(64, 8), torch.optim.SGD(stock.parameters(), 0.1))
    with interceptor.installed():
        interceptor.scaling.scale, optimizer = 256.0, torch.optim.SGD(ours.parameters(), 0.1)
        switch = lambda: interceptor.switch(next(turns))  # noqa: E731
        jobs.by_hand(ours, jobs.loader(64, 8), optimizer, after_step=switch)
    jobs.assert_same_weights(ours, stock, rtol=0, atol=2e-3)
    assert interceptor.scaling.scale == 512


def test_tune_tries_it_although_the_first_steps_are_skipped():
    held = dict.fromkeys(("batched_fetch", "prefetch", "cache", "fused"), False)
    options = {"threads": 1, "lr": 0.1, "precision": "float16", "display": False, **held}
    result = perfnb.tune(jobs.classifier(), [batches()[1]] * 8, budget=30, device="cpu", **options)
    assert result.table.verdict["float16"] not in ("rejected", "failed", "skipped")
