import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfnb.kernels.conv import op
from tests.support.kernel_checks import assert_close, values


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def gradients(convolve, x, outputs, kernel, stride, padding, dtype=torch.float32, twice=False):
    tensors = x, values((outputs, x.shape[1], *kernel), seed=1), values((outputs,), seed=2)
    leaves = [t.to(dtype).detach().requires_grad_() for t in tensors]
    loss = convolve(*leaves, stride, padding).square().sum()
    found = torch.autograd.grad(loss, leaves, create_graph=twice)
    return torch.autograd.grad(found[1].square().sum(), leaves) if twice else found


@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(5, 30), st.integers(5, 30)),
    outputs=st.sampled_from([16, 48]),
    kernel=pairs(1, 5),
    stride=pairs(1, 3),
    padding=pairs(0, 3),
)
def test_gradients_agree_with_torch(shape, outputs, kernel, stride, padding):
    case = values(shape, "last"), outputs, kernel, stride, padding
    assert_close(
        gradients(op.with_kernels, *case),
        gradients(op.with_torch, *case, torch.float64),
        torch.float32,
        1e-5,
    )


@pytest.mark.parametrize("twice", [False, True])
def test_wide_threaded_input_and_double_backward(twice):
    case = values((3, 4, 20, 301), "last"), 32, (3, 3), (1, 1), (1, 1)
    found = gradients(op.with_kernels, *case, twice=twice)
    assert_close(found, gradients(op.with_torch, *case, torch.float64, twice), torch.float32)


def test_a_nan_reaches_only_the_weights_that_saw_it():
    x, weight = values((2, 3, 8, 8), "last"), values((16, 3, 3, 3)).requires_grad_()
    x[1, 1, 0, 0] = torch.nan
    found, expected = (
        torch.autograd.grad(convolve(x, weight, None, (1, 1), (0, 0)).sum(), weight)
        for convolve in (op.with_kernels, op.with_torch)
    )
    assert_close(found, expected, torch.float32)
    assert found[0].isnan().sum() == 16
