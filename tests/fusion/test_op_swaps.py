"""Single ops are swapped however a model calls them, and nothing around them can tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import conv2d, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import perfnb
from perfnb.fusion import agreement, op_swaps
from perfnb.kernels import usage
from tests.support.kernel_checks import Uses, assert_close, values
from tests.support.models import check_accelerated, forget_checks, outcome

TOKENS = (2, 9, 16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def uses_of(model, *args, kernels=True, **kwargs):
    with usage.observed_by(uses := Uses()):
        perfnb.accelerate(model, kernels=kernels, display=False)(*args, **kwargs)
    return [(op, ran, why) for op, *_, ran, why in uses]


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({"padding": "same"}, {"conv2d_winograd"}),
        ({"padding": 1, "padding_mode": "reflect"}, {"conv2d_winograd"}),
        ({"stride": (2, 1), "bias": False, "padding": "valid"}, {"conv2d_direct"}),
        ({"groups": 16, "dilation": 2, "padding": "same"}, {"conv2d_depthwise"}),
        ({"groups": 2}, set()),
        ({"dilation": 2}, set()),
    ],
)
def test_each_convolution_gets_its_method(options, ran):
    assert check_accelerated(nn.Conv2d(16, 16, 3, **options), values((2, 16, 9, 8))) == ran


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.randn(16, 16, 3, 3) / 10), 0

    def forward(self, x):
        self.calls += 1
        x = conv2d(weight=self.weight, input=x, padding=[1]).relu_().view(2, 4, -1, 8)
        x = F.dropout(training=self.training, input=x, p=0.25)
        p, shared = 0.5 * self.training, x[:, ::2]
        x = F.scaled_dot_product_attention(
            x, value=shared, key=shared, dropout_p=p, enable_gqa=True
        )
        return torch.dropout(x, 0.1, self.training)


def test_keyword_and_functional_calls_are_swapped():
    ran = check_accelerated(Untraceable(), values((2, 16, 6, 8)))
    assert ran == {"conv2d_winograd", "dropout", "attention"}


def test_torchs_own_transformer_is_swapped_and_keeps_its_fast_path_for_eval():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), values(TOKENS)
    padding = {"src_key_padding_mask": torch.arange(9).expand(2, 9) > 6}
    assert check_accelerated(model, x, **padding) == {"dropout", "attention"}
    with torch.no_grad():
        fast = perfnb.accelerate(model, kernels=True, display=False).eval()
        assert torch.equal(fast(x, **padding), model(x, **padding))


def test_a_language_model_from_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=16411))
    ran = check_accelerated(model, torch.randint(16411, (2, 9)))
    assert ran == {"dropout", "attention", "linear"}


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(16, 16), reentrant
        self.layer = nn.TransformerEncoderLayer(16, 2, 32)

    def forward(self, x):
        return checkpoint(self.layer, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_same_masks(reentrant):
    model = Checkpointed(reentrant)
    assert bool(check_accelerated(model, values(TOKENS))) == reentrant


def test_a_flop_counter_still_sees_every_op():
    model, x, counts = nn.Conv2d(16, 16, 3), values((2, 16, 9, 8)), []
    for module in (perfnb.accelerate(model, kernels=True, display=False), model):
        with FlopCounterMode(display=False) as counter:
            module(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_mistakes_raise_torchs_errors_and_end_the_swapping():
    fast = perfnb.accelerate(nn.Conv2d(16, 16, 3), kernels=True, display=False)
    with pytest.raises(RuntimeError, match="to have 16 channels"):
        fast(values((2, 15, 9, 8)))
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        fast(values((2, 16, 2, 8)))
    assert not op_swaps.is_active() and fast(values((16, 9, 8))).shape == (16, 7, 6)


def test_a_torch_that_draws_other_masks_keeps_its_own_even_with_kernels_forced(monkeypatch):
    monkeypatch.setattr(agreement, "_torchs_mask", lambda shape, *_: torch.ones(shape).bool())
    model, x = nn.TransformerEncoderLayer(16, 2, 32), values(TOKENS)
    forget_checks()
    try:
        found = {use[1:] for use in uses_of(model, x)}
    finally:
        forget_checks()
    assert found == {("torch", "the kernel disagreed with torch")}


def test_each_call_is_reported_once_whether_or_not_it_takes_the_short_way():
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    outer = type("Outer", (nn.Module,), {"forward": lambda self, x: self.drop(self.block(x[0]))})()
    outer.block, outer.drop = block, nn.Dropout()
    fast, reports = perfnb.accelerate(outer, display=False), []
    for _ in range(3):
        with usage.observed_by(uses := Uses()):
            fast([values((2, 3, 8, 8))])
        reports.append(sorted(use[0] for use in uses))
    assert reports == [["batch_norm", "conv2d_direct", "dropout", "layout"]] * 3


def test_a_part_that_is_compiled_later_still_runs():
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 16), nn.Dropout())
    expected = outcome(copy.deepcopy(model), values(TOKENS))
    fast = perfnb.accelerate(model, kernels=True, display=False)
    model[3].compile(backend="eager")
    assert_close(outcome(fast, values(TOKENS)), expected, torch.float32)
    assert perfnb.accelerate(model, display=False) is model
