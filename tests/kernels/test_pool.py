import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from perfnb.kernels import max_pool2d
from tests.support.kernel_checks import LAST, RESNET_POOL, check_pool, in_numba, values


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=400)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 19), st.integers(3, 14), st.integers(3, 40)),
    layout=st.sampled_from(["nchw", "last", "sliced"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    kind=st.sampled_from(["normal", "ties", "special"]),
    kernel=pairs(1, 5),
    stride=st.none() | pairs(1, 4),
    padding=pairs(0, 2),
    dilation=pairs(1, 3),
    ceil_mode=st.booleans(),
)
def test_it_agrees_with_torch(
    shape, layout, dtype, kind, kernel, stride, padding, dilation, ceil_mode
):
    padding = tuple(min(p, k // 2) for p, k in zip(padding, kernel, strict=True))
    x = values(shape, layout, dtype, kind)
    pooling = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    try:
        F.max_pool2d(x, kernel, **pooling)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="too small"):
            max_pool2d(x, kernel, **pooling)
        assume(False)
    check_pool(x, kernel_size=kernel, **pooling)


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_counting_up(layout):
    x = torch.arange(1, 32 * 3 * 224 * 224 + 1.0).view(32, 3, 224, 224).to(memory_format=layout)
    out = in_numba(max_pool2d, x, 5, 1, 2)
    assert (out[0, 0, 0, 0], out[-1, -1, -1, -1], out.shape) == (451, 4_816_896, x.shape)


@pytest.mark.parametrize("layout", ["nchw", "last"])
def test_large_threaded_input(layout):
    check_pool(values((3, 10, 61, 70), layout, kind="ties"), **RESNET_POOL)


@pytest.mark.parametrize("fill", [-5.0, -torch.inf, torch.nan])
def test_padding_never_wins_and_the_first_tie_takes_the_gradient(fill):
    x = torch.full((1, 2, 4, 4), fill)
    check_pool(x, **RESNET_POOL)
    max_pool2d(x.requires_grad_(), 2).sum().backward()
    corner = 1 if fill != fill else 0  # but the last NaN, as in torch
    assert x.grad[0, 0, corner::2, corner::2].sum() == x.grad[0, 0].sum() == 4


def test_ceil_mode_adds_no_window_that_starts_outside():
    assert in_numba(max_pool2d, torch.zeros(1, 6, 7), 1, 2, ceil_mode=True).shape == (1, 3, 4)
    check_pool(values((2, 6, 7)), kernel_size=1, stride=2, ceil_mode=True)


def test_double_backward():
    x, results = values((2, 3, 7, 7), "last").requires_grad_(), []
    for op in (max_pool2d, F.max_pool2d):
        (first,) = torch.autograd.grad(op(x, 3, 2, 1).pow(3).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*results)


def test_what_no_kernel_covers_gets_torchs_answer():
    x = values((1, 2, 2, 2))
    assert torch.equal(max_pool2d(x.double(), 2), F.max_pool2d(x.double(), 2))
    assert max_pool2d(x, 2, 1, 1, 3).isneginf().all()  # a window of padding alone
    assert max_pool2d(x[:0], 2).shape == (0, 2, 1, 1)
    with pytest.raises(RuntimeError, match="pad should be"):
        max_pool2d(x, 2, 2, 2)
