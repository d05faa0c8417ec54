import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from perfnb.kernels import batch_norm_relu_pool
from perfnb.memory.cache import ArrayCache, using

LAST = torch.channels_last


def stock(x, *args, **options):
    return F.max_pool2d(F.relu(F.batch_norm(x, *args, **options)), 2)


def outcome(op, x, weight, bias, training, dtype=torch.float32):
    """The output, the running statistics and every gradient."""
    generator = torch.Generator().manual_seed(1)
    mean, var = (torch.rand(2, x.shape[1], generator=generator) + 0.5).to(dtype)
    leaves = [
        None if t is None else t.detach().to(dtype).requires_grad_() for t in (x, weight, bias)
    ]
    out = op(leaves[0], mean, var, *leaves[1:], training=training, momentum=0.3)
    out.backward(torch.randn(out.shape, generator=generator).to(dtype))
    return [t.float() for t in (out, mean, var, *(t.grad for t in leaves if t is not None))]


def assert_as_torch(x, weight, bias, training, tolerance=1e-4):
    found = outcome(batch_norm_relu_pool, x, weight, bias, training)
    expected = outcome(stock, x, weight, bias, training, torch.float64)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert found[0].is_contiguous() == expected[0].is_contiguous()


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 37), st.integers(2, 11), st.integers(2, 11)),
    layout=st.sampled_from(["nchw", "last"]),
    training=st.booleans(),
    affine=st.booleans(),
    ties=st.booleans(),
    seed=st.integers(0, 999),
)
def test_it_agrees_with_torch(shape, layout, training, affine, ties, seed):
    torch.manual_seed(seed)
    x = torch.randn(shape) * 3
    x = x.round() + torch.rand(shape[:2])[..., None, None] if ties else x
    weight, bias = torch.randn(2, shape[1]) if affine else (None, None)
    if affine:
        weight[0] = 0
    elif ties:
        bias = torch.randn(shape[1])  # or a value at the mean would sit on the ReLU's corner
    assert_as_torch(x.to(memory_format=LAST) if layout == "last" else x, weight, bias, training)


@pytest.mark.parametrize("training", [True, False])
def test_large_threaded_input_and_a_strided_view(training):
    torch.manual_seed(0)
    x = torch.randn(9, 40, 37, 70).to(memory_format=LAST)
    assert_as_torch(x, *torch.randn(2, 40), training, 2e-4)
    assert_as_torch(x[1:, 4:, 1:, ::2], *torch.randn(2, 36), training, 2e-4)


def test_the_result_does_not_depend_on_the_thread_count():
    torch.manual_seed(0)
    case = torch.randn(16, 32, 32, 32).to(memory_format=LAST), *torch.randn(2, 32), True
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(outcome(batch_norm_relu_pool, *case))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_large_offset_does_not_cancel_the_variance():
    torch.manual_seed(0)
    x, var = torch.randn(8, 16, 32, 32) + 10_000, torch.zeros(16)
    batch_norm_relu_pool(x, torch.zeros(16), var, training=True, momentum=1.0)
    torch.testing.assert_close(var, x.double().var((0, 2, 3)).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_nan_spreads_as_in_torch(training):
    torch.manual_seed(0)
    x = torch.randn(2, 9, 6, 6).to(memory_format=LAST)
    x[0, 1, 0, :2] = x[1, 8, 3, 3] = torch.nan
    assert_as_torch(x, *torch.randn(2, 9), training)


def test_outputs_come_from_the_cache_and_may_be_changed_in_place():
    torch.manual_seed(0)
    x, cache = torch.randn(2, 4, 6, 6).to(memory_format=LAST).requires_grad_(), ArrayCache()
    (expected,) = torch.autograd.grad(stock(x, None, None, training=True).mul(2).sum(), x)
    with using(cache):
        for _ in range(3):
            out = batch_norm_relu_pool(x, None, None, training=True).mul_(2)
            torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], expected)
        assert cache.stats().hits >= 4


def test_double_backward_goes_to_torch():
    torch.manual_seed(0)
    x, results = torch.randn(2, 3, 4, 4, requires_grad=True), []
    for op in (batch_norm_relu_pool, stock):
        loss = op(x, None, None, training=True).square().sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_other_dtypes_and_mistakes_go_to_torch():
    x = torch.randn(2, 3, 4, 4, dtype=torch.float64)
    options = {"running_mean": None, "running_var": None, "training": True}
    assert torch.equal(batch_norm_relu_pool(x, **options), stock(x, **options))
    with pytest.raises(RuntimeError, match="should contain 3 elements"):
        batch_norm_relu_pool(x.float(), torch.zeros(2), torch.ones(2))
