"""An accelerated model computes and behaves as the model does."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfnb
from perfnb.kernels import usage
from perfnb.training import models as built_in
from tests.support import jobs
from tests.support.kernel_checks import LAST, Uses, assert_close, values
from tests.support.models import Functional, block, blocks, check_accelerated, fused, outcome

FUSED = {"batch_norm_relu_pool", "layout"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def accelerate(model):
    return perfnb.accelerate(model, kernels=True, display=False)


def with_forward(forward):
    """A model with these parts, and the given forward."""
    model = type("Mine", (nn.Module,), {"forward": forward})()
    model.conv, model.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1)
    model.norm, model.pool, model.calls, model.seen = nn.BatchNorm2d(4), nn.MaxPool2d(2), 0, []
    return model


@pytest.mark.parametrize(
    "norm",
    [{}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}, {"eps": 0.1}],
)
def test_modules_are_fused(norm):
    assert fused(blocks(**norm)) == FUSED


def test_functional_calls_are_fused_and_dropout_drops_the_same_elements():
    assert fused(Functional()) == FUSED


def test_it_says_what_it_found(capsys):
    perfnb.accelerate(Functional())
    assert "2 × batch_norm_relu_pool, 2 × channels-last convolution" in capsys.readouterr().out


def test_a_model_with_nothing_to_replace_is_returned_as_it_is(capsys):
    for model in (
        jobs.classifier(),
        nn.TransformerEncoderLayer(8, 2, dropout=0),
        nn.Sequential(nn.Conv1d(3, 3, 1)),
    ):
        assert perfnb.accelerate(model) is model
    assert capsys.readouterr().out.count("Nothing") == 3
    with pytest.raises(perfnb.PerfnbError, match="instance"):
        perfnb.accelerate(Functional)


@pytest.mark.parametrize("module", [nn.BatchNorm2d(3), nn.MaxPool2d(2)])
def test_a_single_layer(module):
    x = values((2, 3, 4, 4))
    assert_close([accelerate(module)(x)], [module(x)], torch.float32)


def view_of_a_convolution(self, x):
    return self.second(self.pool(self.conv(x))).view(len_of(x), -1)


def len_of(x):
    return x.shape[0]


def skip_connection(self, x):
    x = self.norm(self.conv(x))
    return self.pool(F.relu(x)) + self.pool(x)


def in_place_on_an_alias(self, x):
    y = self.norm(self.conv(x))
    alias = y
    y += 1
    y.view(-1).mul_(2)
    return self.second(alias) * y


def users_own_channels_last(self, x):
    x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return self.norm(self.conv(x)).permute(0, 2, 3, 1).view(-1, 4)


def shared_layer_and_indices(self, x):
    x, indices = F.max_pool2d(
        self.norm(self.second(self.norm(self.conv(x)))), 2, return_indices=True
    )
    return F.max_unpool2d(x, indices, 2)


@pytest.mark.parametrize(
    ("forward", "ran"),
    [
        (view_of_a_convolution, {"max_pool2d", "layout"}),
        (skip_connection, {"batch_norm", "max_pool2d", "layout"}),
        (in_place_on_an_alias, {"batch_norm", "layout"}),
        (users_own_channels_last, {"batch_norm", "layout"}),
        (shared_layer_and_indices, {"batch_norm", "layout"}),
    ],
)
def test_awkward_graphs(forward, ran):
    assert fused(with_forward(forward)) == ran


def test_input_and_weights_that_are_already_channels_last():
    x = values((4, 3, 12, 12), "last")
    assert fused(block(3, 4), x) == FUSED
    assert fused(block(3, 4).to(memory_format=LAST)) == FUSED
    assert fused(block(1, 4), values((4, 1, 8, 8))) == FUSED


def branches(self, x):
    x = self.norm(self.conv(x))
    return self.pool(x) if x.sum() > -1e9 else x


def counts(self, x):
    self.calls += 1
    return self.pool(self.norm(self.conv(x))) * self.calls


def keeps(self, x):
    self.seen.append(1)
    return self.pool(self.norm(self.conv(x))) * len(self.seen)


def draws(self, x):
    return self.pool(self.norm(self.conv(x))) + torch.randn(1)


def draws_in_python(self, x):
    return self.pool(self.norm(self.conv(x))) * random.Random(torch.initial_seed()).random()


def without_gradients(self, x):
    with torch.no_grad():
        x = self.conv(x)
    return self.pool(self.norm(x))


def checkpointed(self, x):
    return self.pool(checkpoint(self.norm, self.conv(x), use_reentrant=False))


def makes_a_tensor(self, x):
    total = torch.zeros(1)
    total += self.pool(self.norm(self.conv(x))).mean()
    return total


@pytest.mark.parametrize(
    "forward",
    [
        branches,
        counts,
        keeps,
        draws,
        draws_in_python,
        without_gradients,
        checkpointed,
        makes_a_tensor,
    ],
)
def test_a_forward_that_a_trace_would_change_runs_as_written_with_its_modules_swapped(forward):
    model = with_forward(forward)
    assert fused(model) == {"batch_norm", "max_pool2d"}
    assert model.calls + len(model.seen) == (3 if forward in (counts, keeps) else 0)


def test_a_sequential_is_fused_around_what_cannot_be_traced():
    model = nn.Sequential(*block(3, 3), with_forward(counts), *block(4, 4))
    assert fused(model) == {*FUSED, "batch_norm", "max_pool2d"}


GAIN = 1


def reads_a_global(self, x):
    return self.pool(self.norm(self.conv(x))) * GAIN


def test_a_global_that_changes_later_is_seen(monkeypatch):
    model, x = with_forward(reads_a_global).eval(), values((2, 3, 8, 8))
    fast = accelerate(model)
    before = fast(x)
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert torch.equal(fast(x), before * 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "temperature", m.temperature * 2),
        lambda m: setattr(m, "norm", nn.Identity()),
        lambda m: setattr(m.norm, "momentum", 0.9),
        lambda m: setattr(m, "mean", m.mean + 1),
        lambda m: m.conv1.requires_grad_(False),
    ],
)
def test_later_changes_to_the_model_take_effect(change):
    check_accelerated(Functional(), change=change)


def test_an_attribute_that_never_stops_changing_does_not_retrace_for_ever():
    model, x = Functional().eval(), values((2, 3, 12, 12))
    fast = accelerate(model)
    for model.temperature in range(1, 30):
        assert_close([fast(x)], [model(x)], torch.float32)
    assert len(fast._perfnb_plan._variants) == 8


def test_optional_arguments_are_honoured():
    assert fused(Functional(), scale=5) == {"batch_norm", "max_pool2d"}


def test_state_is_shared_and_a_checkpoint_needs_no_perfnb():
    model = Functional()
    keys, strides = list(model.state_dict()), [p.stride() for p in model.parameters()]
    fast = accelerate(model)
    outcome(fast, values((2, 3, 12, 12)))
    assert isinstance(fast, Functional) and repr(fast) == repr(model)
    assert list(fast.state_dict()) == keys and [p.stride() for p in fast.parameters()] == strides
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    assert all(p.grad.is_contiguous() for p in model.parameters())
    assert not fast.eval().training and not model.norm.training
    assert model.train().training and fast.training and fast.norm.training
    assert fast.double().mean.dtype == model.mean.dtype == torch.float64
    assert fast(values((2, 3, 12, 12)).double()).dtype == torch.float64
    torch.save(fast.state_dict(), saved := io.BytesIO())
    Functional().load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert b"perfnb" not in pickle.dumps(fast)
    assert type(pickle.loads(pickle.dumps(fast))) is type(copy.deepcopy(fast)) is Functional
    assert copy.deepcopy(fast).gain is not model.gain
    assert len(accelerate(blocks())[:2]) == 2


@pytest.mark.parametrize("path", ["", "0", "0.0", "0.1", "0.2", "0.3"])
@pytest.mark.parametrize("early", [True, False])
def test_hooks_see_what_they_always_saw(path, early):
    model, x, seen = blocks(), values((4, 3, 12, 12)), []
    fast = accelerate(model) if early else None
    target = model.get_submodule(path)

    def hook(module, inputs, output):
        seen.append((module is target, inputs[0].view(-1).clone(), output.view(-1).clone()))
        return output * 2

    handle = target.register_forward_hook(hook)
    fast = fast or accelerate(model)
    assert_close([fast(x)], [model(x)], torch.float32)
    assert len(seen) == 2 and seen[0][0]
    assert_close(seen[0][1:], seen[1][1:], torch.float32)
    handle.remove()
    fast(x)
    assert len(seen) == 2


def test_backward_hooks_and_global_hooks_fire():
    model, calls = blocks(), []
    fast = accelerate(model)
    model[1][1].register_full_backward_hook(lambda *_: calls.append("backward"))
    outcome(fast, values((4, 3, 12, 12)))
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append("forward")):
        fast(values((4, 3, 12, 12)))
    assert calls == ["backward"] + ["forward"] * len(list(model.modules()))


def test_it_can_be_compiled_and_traced():
    model, x = Functional().eval(), values((2, 3, 12, 12))
    fast = accelerate(model)
    for other in (torch.compile(fast, backend="aot_eager"), torch.jit.trace(fast, x)):
        assert_close([other(x)], [model(x)], torch.float32)


def adds_in_place(self, x):
    x = self.conv(x)
    out = self.norm(self.second(x))
    out += x
    return F.relu(out)


def adds_the_norm_second(self, x):
    x = self.conv(x)
    return F.silu(x + self.norm(self.second(x)))


def adds_something_smaller(self, x):
    x = self.conv(x)
    return F.relu(self.norm(self.second(x)) + x.mean((2, 3), keepdim=True))


def adds_into_the_residual(self, x):
    x = self.conv(x)
    kept = x * 2
    alias = kept
    kept += self.norm(self.second(x))
    return alias


def uses_one_norm_for_both_operands(self, x):
    x = self.conv(x)
    return self.norm(self.second(x)) + self.norm(x * 2)


def has_other_activations(self, x):
    x = F.hardswish(self.norm(self.second(F.relu6(self.norm(self.conv(x))))))
    return self.pool(F.silu(self.norm(F.pad(x, (0, 1, 0, 1)))))


@pytest.mark.parametrize(
    ("forward", "ran"),
    [
        (adds_in_place, {"batch_norm_add_relu"}),
        (adds_the_norm_second, {"batch_norm_add"}),
        (adds_something_smaller, {"batch_norm"}),
        (adds_into_the_residual, {"batch_norm"}),
        (uses_one_norm_for_both_operands, {"batch_norm"}),
        (
            has_other_activations,
            {"batch_norm_relu6", "batch_norm_hardswish", "batch_norm_silu", "max_pool2d"},
        ),
    ],
)
def test_residuals_and_activations_are_fused_where_that_is_safe(forward, ran):
    assert fused(with_forward(forward)) == {"layout", *ran}


def guarded(self, x):
    torch._assert(x.ndim == 4, "give images")
    return x if torch.jit.is_scripting() else self.pool(F.relu(self.norm(self.conv(x))))


def test_guards_that_libraries_add_for_torchscript_are_traced():
    model = with_forward(guarded)
    assert fused(model) == FUSED
    with pytest.raises(AssertionError, match="give images"):
        accelerate(model)(values((3, 12, 12)))


def test_an_input_given_by_name_is_traced_too():
    with usage.observed_by(uses := Uses()):
        accelerate(Functional())(x=values((4, 3, 12, 12)))
    assert {use[0] for use in uses} >= FUSED


def test_resnet18():
    model = built_in.build("resnet18", (3, 48, 48), 10)
    ran = check_accelerated(model, values((8, 3, 48, 48)), tolerance=2e-2)
    norms = "batch_norm", "batch_norm_relu", "batch_norm_add_relu"
    assert ran == {*FUSED, *norms, "conv2d_direct", "conv2d_winograd"}


def test_a_resnet_from_transformers():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=3)
    ran = check_accelerated(ResNetForImageClassification(config), values((4, 3, 32, 32)))
    assert ran >= {
        "layout",
        "batch_norm",
        "batch_norm_relu",
        "batch_norm_add_relu",
        "conv2d_direct",
    }


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [True, "auto"])
def test_on_a_gpu(kernels, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = Functional().cuda(), values((256, 3, 12, 12), device="cuda")
    found = outcome(perfnb.accelerate(copy.deepcopy(model), kernels=kernels), x)
    assert_close(found, [t.cpu() for t in outcome(model, x)], torch.float32, 1e-3)
