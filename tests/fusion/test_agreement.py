"""`kernels="auto"` uses a right kernel, and no wrong one."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfnb
from perfnb.fusion import agreement, rules
from perfnb.kernels import usage
from perfnb.kernels.conv import op as conv_op
from perfnb.kernels.norm import op as norm_op
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling
from perfnb.recording.recorder import Recorder
from tests.support import jobs
from tests.support.kernel_checks import Uses, values
from tests.support.models import Functional, block, check_accelerated, forget_checks

ALL = {"batch_norm_relu_pool", "max_pool2d", "conv2d_direct", "layout"}


@pytest.fixture(autouse=True)
def every_rule_says_yes(monkeypatch):
    for name in ("for_batch_norm", "for_max_pool", "for_convolution", "for_layout"):
        monkeypatch.setattr(rules, name, lambda *_: rules.Choice(True, "by rule"))
    torch.manual_seed(0)
    forget_checks()
    yield
    forget_checks()


def with_every_kernel():
    return nn.Sequential(*block(3, 16), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 4))


def test_the_checks_touch_no_state_of_the_users():
    model, calls = with_every_kernel(), []
    model[0].weight.register_hook(calls.append)
    assert check_accelerated(model, kernels="auto") == ALL
    assert len(calls) == 3


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_right_batch_norm_agrees_whatever_follows_it(dtype, training, packed):
    pools = None, Pooling(2), Pooling(3, 2, 1)
    for follows in (("identity", None), *(("relu", pool) for pool in pools)):
        assert agreement.batch_norm(dtype, packed, True, training, *follows), follows


@pytest.mark.parametrize(
    "pooling", [Pooling(2), Pooling((40, 1)), Pooling(5, 1, 2), Pooling((3,), 2, 1, (2, 3), True)]
)
def test_the_right_pool_agrees(pooling):
    assert all(agreement.max_pool(torch.float32, packed, True, pooling) for packed in (False, True))


def test_the_other_right_kernels_agree():
    assert all(map(agreement.convolution, conv_op.METHODS))
    assert agreement.linear() and agreement.dropout() and agreement.attention()
    for activation in ("identity", "relu"):
        assert agreement.batch_norm(torch.float32, True, True, True, activation, None, True)


def wrong_values(out):
    return out * 1.001


def wrong_gradient(out):
    return out + (out - out.detach()) * 0.001


def not_a_number(out):
    return out * torch.nan


@pytest.mark.parametrize("fault", [wrong_values, wrong_gradient, not_a_number])
@pytest.mark.parametrize(
    ("op", "name"),
    [
        (norm_op, "batch_norm_relu_pool"),
        (pool_op, "max_pool2d"),
        (conv_op, "conv2d_direct"),
    ],
)
def test_a_wrong_kernel_is_not_used_and_the_run_says_so(monkeypatch, op, name, fault):
    right = op.with_kernels
    monkeypatch.setattr(op, "with_kernels", lambda *args: fault(right(*args)))
    assert check_accelerated(with_every_kernel(), kernels="auto") == ALL - {name}
    run = jobs.train(with_every_kernel(), [(values((4, 3, 12, 12)), torch.arange(4))])
    (row,) = run.kernels.query("why == 'the kernel disagreed with torch'").itertuples()
    assert (row.op, row.ran, row.calls) == (name, "torch", 1)
    assert perfnb.load(run.id).kernels.equals(run.kernels)


def test_an_error_in_a_check_is_not_remembered(monkeypatch):
    def failing(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(norm_op, "with_kernels", failing)
        check_accelerated(with_every_kernel(), kernels="auto")
    assert check_accelerated(with_every_kernel(), kernels="auto") == ALL


def test_checks_are_booked_under_setup_and_all_shapes_share_them(monkeypatch):
    clock, right = jobs.FakeClock(), norm_op.with_torch
    monkeypatch.setattr("perfnb.api.train.Recorder", lambda record: Recorder(record, clock))
    monkeypatch.setattr(norm_op, "with_torch", lambda *args: clock.advance(7) or right(*args))
    data = [(values((batch, 3, 12, 12)), torch.arange(batch) % 4) for batch in (4, 9, 64)]
    run = jobs.train(Functional(), data)
    assert run.breakdown["setup"] == run.wall == 7 * 2  # once for each of its two pools


@pytest.mark.parametrize("context", ["autocast", "inference", "checkpoint"])
def test_checks_work_in_the_callers_context(context):
    fast, x = perfnb.accelerate(with_every_kernel(), display=False), values((4, 3, 12, 12))
    with usage.observed_by(uses := Uses()):
        if context == "checkpoint":
            checkpoint(fast, x, use_reentrant=False).sum().backward()
        else:
            with torch.autocast("cpu") if context == "autocast" else torch.inference_mode():
                fast(x)
    assert {use[4] for use in uses if "conv" not in use[0]} == {"numba", "channels-last"}
