import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from perfnb.kernels.matmul import op
from tests.support import gradients
from tests.support.kernel_checks import values


@given(
    rows=st.lists(st.integers(1, 11), min_size=1, max_size=2),
    sizes=st.tuples(st.integers(1, 600), st.integers(1, 600)),
    layout=st.sampled_from(["nchw", "sliced", "transposed"]),
    has_bias=st.booleans(),
)
def test_a_linear_layer_agrees_with_torch(rows, sizes, layout, has_bias):
    weight = values(sizes[::-1]).T if layout == "transposed" else values(sizes, layout)
    inputs = [values((*rows, sizes[1]), layout, seed=1), weight, *[values(sizes[:1])] * has_bias]
    gradients.assert_accurate(lambda x, w, b=None: op.with_kernels(x, w, b), F.linear, inputs)


def test_special_values_and_double_backward():
    inputs = [values((2, 5, 30)), values((40, 30), seed=1), values((40,))]
    gradients.assert_accurate(op.with_kernels, F.linear, inputs, twice=True)
    inputs[0][0, 0, 0], inputs[1][-1, -1] = torch.nan, torch.inf
    found, expected = op.with_kernels(*inputs), F.linear(*inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
