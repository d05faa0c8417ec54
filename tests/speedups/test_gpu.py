"""The GPU speed-ups' decisions and contracts, with fakes in place of a GPU."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cudnn
from torch.utils.data import DataLoader

import perfnb
from perfnb.commands import parsing
from perfnb.loops.interception import Interceptor
from perfnb.options import as_flags
from perfnb.speedups import pin_memory, registry
from perfnb.speedups.base import Effect, Profile
from perfnb.speedups.target import Target
from perfnb.tuning.changes import Changes
from tests.support import fake_gpu, jobs
from tests.support.fake_gpu import A100, CUDA, T4

BARRED = {Effect.PRECISION: "{keyword} tries it", Effect.COMPILE: "{keyword} tries it"}


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Flatten())


def profile(step=0.1, **more):
    shares = {"data": 0.0, "forward": 0.3, "backward": 0.6, "optimizer": 0.1}
    return Profile(step, shares, **more)


def proposed(device=CUDA, barred=(), requested=None, **more):
    target = Target([convnet()], device=device, own_loop=True)
    found = Changes((), barred, requested).propose(target, profile(**more))
    return {row: v if isinstance(v, str) else [c.name for c in v] for row, v in found.items()}


def test_on_a_cpu_they_share_one_row():
    rows = proposed(torch.device("cpu"))
    assert "CUDA" in rows["GPU speed-ups"]
    assert not {"pinned memory", "TF32", "cudnn.benchmark"} & rows.keys()
    assert rows["torch.compile"] == ["torch.compile"]


def test_a_t4_gets_float16_and_an_a100_bfloat16_and_tf32(monkeypatch):
    fake_gpu.pretend(monkeypatch, T4)
    assert proposed(requested={"precision": "bfloat16"})["float16"] == ["float16"]
    assert "Ampere" in proposed()["TF32"] and "bfloat16" not in proposed()
    fake_gpu.pretend(monkeypatch, A100)
    rows = proposed()
    assert (rows["bfloat16"], rows["TF32"]) == (["bfloat16"], ["TF32"])
    assert rows["torch.compile"] == ["torch.compile", "CUDA graphs"]
    rows = proposed(barred=BARRED, requested={"precision": "float16"})
    assert (rows["bfloat16"], rows["TF32"]) == (["float16"], "tf32=True tries it")


def test_what_does_not_fit_the_loop_is_not_proposed(monkeypatch):
    fake_gpu.pretend(monkeypatch)
    assert proposed()["cudnn.benchmark"] == ["cudnn.benchmark"]
    rows = proposed(shapes_vary=True)
    assert "varies" in rows["cudnn.benchmark"] and rows["torch.compile"] == ["torch.compile"]
    assert proposed(pixels=1 << 20)["channels-last"] == ["channels-last"]
    assert proposed(has_autocast=True)["channels-last"] == ["channels-last"]
    rows = proposed(has_autocast=True, pixels=1 << 20)
    assert "kernels use it" in rows["channels-last"] and "its own" in rows["bfloat16"]
    monkeypatch.setattr(cudnn, "deterministic", True)
    assert "deterministic" in proposed()["cudnn.benchmark"]


@pytest.mark.parametrize(
    ("about", "best"),
    [({}, "precision"), ({"step": 0.0003}, "compile"), ({"has_autocast": True}, "compile")],
)
def test_the_most_promising_barred_speedup(monkeypatch, about, best):
    fake_gpu.pretend(monkeypatch)
    target = Target([convnet()], device=CUDA, own_loop=True)
    speedup, gain = Changes((), BARRED).best_barred(target, profile(**about))
    assert speedup.name == best and 1.1 < gain < 2.5


def test_the_survey_sees_an_autocast_inside_the_model_and_varying_shapes():
    model, interceptor = convnet(), Interceptor(Target(own_loop=True))
    survey = interceptor.survey
    with interceptor.installed():
        survey.is_open = True
        for batch in (5, 5, 2):
            model(torch.ones(batch, 3, 4, 4))
        assert (survey.has_autocast, survey.shapes_vary, survey.pixels) == (False, False, 80)
        model.forward = torch.autocast("cpu")(model.forward)
        for side in (5, 6, 7):
            model(torch.ones(1, 3, side, side))
    assert survey.has_autocast and survey.shapes_vary


@pytest.mark.parametrize(
    "option",
    [{"pin_memory": True}, {"cudnn_benchmark": True}, {"tf32": True}, {"compile": "cuda-graphs"}],
)
def test_on_a_cpu_each_is_left_out_with_a_reason_and_changes_no_bit(option):
    [name], stock, by_train, by_faster = option, *(jobs.classifier() for _ in range(3))
    jobs.by_hand(stock, jobs.loader(), torch.optim.SGD(stock.parameters(), 0.1))
    with pytest.warns(UserWarning, match="not on a CUDA GPU"):
        run = jobs.train(by_train, jobs.loader(), optimizer="sgd", lr=0.1, **option)
    with pytest.warns(UserWarning, match="not on a CUDA GPU"), perfnb.faster(**option) as applied:
        jobs.by_hand(by_faster, jobs.loader(), torch.optim.SGD(by_faster.parameters(), 0.1))
    assert "Left out" in run.notes[name] and name in applied.left_out
    jobs.assert_same_weights(by_train, stock)
    jobs.assert_same_weights(by_faster, stock)
    assert parsing.parse("train", as_flags(option).split(), "perfnb", None) == option


def test_channels_last_is_not_overruled_by_the_default_kernels(monkeypatch):
    fake_gpu.pretend(monkeypatch)
    model, layouts = convnet(), []
    monkeypatch.setattr("perfnb.kernels.usage.count", lambda op, x, ran, why: layouts.append(ran))
    with perfnb.faster(channels_last=True):
        model(torch.ones(2, 3, 2, 2))
    assert layouts[0] == "channels-last" and model[0].weight.is_contiguous()


@pytest.mark.filterwarnings("ignore:perfnb left")
@pytest.mark.parametrize("why", ["varies", "deterministic"])
def test_cudnn_benchmark_backs_off_in_the_loop(monkeypatch, why):
    fake_gpu.pretend(monkeypatch)
    model = convnet()
    with perfnb.faster(cudnn_benchmark=True, kernels=False) as applied:
        for batch in (8, 8, 3, 16, 5):
            model(torch.ones(batch, 3, 2, 2))
        assert cudnn.benchmark
        monkeypatch.setattr(cudnn, "deterministic", why == "deterministic")
        for side in range(3, 9 if why == "varies" else 4):
            model(torch.ones(1, 3, side, side))
        assert not cudnn.benchmark and why in applied.left_out["cudnn_benchmark"]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has no new flags")
def test_tf32_keeps_both_kinds_of_flag_readable_and_the_users_own_choice():
    backends, matmul = torch.backends, torch.backends.cuda.matmul
    try:
        matmul.fp32_precision = "none"
        with registry.applied(Target(), {"tf32": True}):
            assert matmul.allow_tf32 and matmul.fp32_precision == "tf32"
        assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "none")
        matmul.fp32_precision = "tf32"  # after which reading allow_tf32 raises
        with registry.applied(Target(), {"tf32": True}):
            pass
        assert matmul.fp32_precision == "tf32"
        matmul.fp32_precision = "none"
        with registry.applied(Target(), {"tf32": True}):
            torch.set_float32_matmul_precision("medium")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@pytest.fixture
def copies(monkeypatch):
    """Copies to "cuda" stay on the CPU. One that does not block reads its source only later."""
    log = SimpleNamespace(late=[], blocking=0, stream=SimpleNamespace(query=lambda: False))
    own_to, empty_like = Tensor.to, torch.empty_like

    def to(tensor, *args, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type != "cuda":
            return own_to(tensor, *args, **kwargs)
        if not non_blocking:
            log.blocking += 1
            return own_to(tensor, dtype=dtype, copy=True)
        log.late.append((arrived := torch.zeros_like(tensor), tensor))
        return arrived

    monkeypatch.setattr(Tensor, "to", to)
    monkeypatch.setattr(Tensor, "cuda", lambda tensor, *_, **kwargs: to(tensor, "cuda", **kwargs))
    monkeypatch.setattr(torch, "empty_like", lambda x, pin_memory, **k: empty_like(x, **k))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("current_stream", "default_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda device: log.stream)
    return log


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.to("cuda"),
        lambda x: x.to(device=CUDA, dtype=torch.int32),
        lambda x: x.cuda(),
        lambda x: x.cuda(0),
    ],
)
def test_a_copy_that_no_longer_blocks_is_safe_from_later_writes(copies, move):
    batch = torch.arange(24.0).view(2, 3, 4).transpose(1, 2)
    expected = move(batch)
    with perfnb.faster(pin_memory=True):
        found = move(batch)
        batch.numpy()[:] = -1
    [(arrived, source)] = copies.late
    arrived.copy_(source)
    torch.testing.assert_close(found, expected, check_stride=True)


def test_other_copies_are_left_as_they_are(copies, monkeypatch):
    x = torch.ones(3)
    with perfnb.faster():
        x.to("cuda")
    with perfnb.faster(pin_memory=True):
        assert x.to("cpu") is x and x.to(torch.float64).dtype == torch.float64
        x.clone().requires_grad_().to("cuda")
        with monkeypatch.context() as side:
            side.setattr(torch.cuda, "current_stream", lambda device: "a stream of the user's")
            x.to("cuda")
        copies.stream.query = lambda: True
        x.cuda()
        with pytest.raises(RuntimeError, match="device type"):
            x.to("nowhere")
    assert (copies.blocking, copies.late) == (4, [])


def test_rerouting_to_breaks_neither_lazy_modules_nor_the_compiler():
    own, x = Tensor.to, torch.ones(2, 3)
    with pin_memory._rerouted("to", pin_memory._destination_of_to):
        assert Tensor.to is own
        nn.LazyLinear(2).to(torch.float64)
        widen = torch.compile(lambda x: x.to(torch.float64) + 1, backend="eager", fullgraph=True)
        assert widen(x).dtype == torch.float64
    assert "to" not in vars(Tensor)


def test_only_loaders_whose_batches_can_surely_be_pinned_are(copies):
    forked = {"num_workers": 1, "multiprocessing_context": "fork"}
    others = {}, {**forked, "collate_fn": list}, {**forked, "persistent_workers": True}
    loaders = [DataLoader(jobs.dataset(), 4, **options) for options in (forked, *others)]
    with registry.applied(target := Target(own_loop=True), {"pin_memory": True}):
        assert [target.adapted_loader(x).pin_memory for x in loaders] == [True, False, False, False]
    assert not loaders[0].pin_memory


def accumulating(model, _):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
    for number, (x, y) in enumerate(jobs.loader(48, 8), 1):
        outputs.append(model(x))
        F.cross_entropy(outputs[-1], y).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [*outputs, *model.parameters()]


def adversarial(generator, critic):
    optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], 0.1)
    for x, _ in jobs.loader(24, 8):
        fake = generator(x)
        critic(fake.detach()).mean().backward()
        critic(fake).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*generator.parameters(), *critic.parameters()]


@pytest.mark.parametrize("loop", [accumulating, adversarial])
def test_a_replay_overwrites_nothing_that_the_loop_still_uses(monkeypatch, loop):
    fake_gpu.pretend(monkeypatch)
    graphs, models = fake_gpu.Graphs(monkeypatch), (jobs.classifier(), nn.Linear(7, 1))
    expected = loop(*copy.deepcopy(models))
    unguarded = loop(*(torch.compile(m, mode="reduce-overhead") for m in copy.deepcopy(models)))
    assert any(tensor.isnan().any() for tensor in unguarded)
    graphs.replays = 0
    with perfnb.faster(compile="cuda-graphs") as applied:
        torch.testing.assert_close(loop(*models), expected)
    assert graphs.replays == (6 if loop is accumulating else 3)
    assert "compile" not in applied.left_out


def test_train_accumulates_under_graphs(monkeypatch):
    fake_gpu.pretend(monkeypatch)
    graphs, ours, stock = fake_gpu.Graphs(monkeypatch), jobs.classifier(), jobs.classifier()
    for model, compile in ((ours, "cuda-graphs"), (stock, False)):
        jobs.train(model, jobs.loader(48, 8), optimizer="sgd", accumulate=2, compile=compile)
    jobs.assert_same_weights(ours, stock, rtol=1e-5, atol=1e-6)
    assert graphs.replays == 6


def test_a_model_that_keeps_an_activation_stops_using_graphs(monkeypatch):
    class Remembering(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last.tanh()

    fake_gpu.pretend(monkeypatch)
    graphs, model, kept = fake_gpu.Graphs(monkeypatch), Remembering(2, 2), []
    with warnings.catch_warnings(action="ignore"), perfnb.faster(compile="cuda-graphs") as applied:
        for _ in range(3):
            model(torch.ones(1, 2)).sum().backward()
            kept.append(model.last)
    assert torch.cat(kept).isfinite().all() and graphs.replays == 1
    assert "keeps a tensor" in applied.left_out["compile"]
