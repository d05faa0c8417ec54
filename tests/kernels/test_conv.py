import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from perfnb.kernels.conv import op, winograd
from perfnb.kernels.conv.op import Geometry
from tests.support import gradients
from tests.support.kernel_checks import values

LAYOUTS = st.sampled_from(["nchw", "last", "sliced"])
SAME = Geometry(padding=(1, 1))
CASES = {
    "winograd": ("winograd", (3, 20, 29, 31), (24, 20, 3, 3), SAME),
    "large weights": ("winograd", (9, 150, 25, 22), (230, 150, 3, 3), SAME),
    "small maps": ("winograd", (5, 190, 2, 2), (180, 190, 3, 3), SAME),
    "depthwise": ("depthwise", (3, 40, 29, 31), (40, 1, 3, 3), Geometry((2, 2), (1, 1), groups=40)),
    "direct": ("direct", (3, 4, 20, 301), (24, 4, 3, 3), SAME),
}
cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def shapes(channels):
    return st.tuples(st.integers(1, 4), channels, st.integers(1, 21), st.integers(1, 21))


def sides(method, shape, weight_shape, geometry, layouts=("last", "nchw"), has_bias=True):
    """Our op, torch's, and their inputs."""

    def bound(function, x, weight, bias=None):
        return function(x, weight, bias, geometry)

    inputs = [values(shape, layouts[0]), values(weight_shape, layouts[1], seed=1)]
    inputs += [values(weight_shape[:1], seed=2)] * has_bias
    ours = partial(op.with_kernels, method=method)
    return partial(bound, ours), partial(bound, op.with_torch), inputs


def check(method, shape, weight_shape, geometry, *rest):
    assume(min(geometry.output_shape(shape, weight_shape)) > 0)
    ours, theirs, inputs = sides(method, shape, weight_shape, geometry, *rest)
    out = gradients.assert_accurate(ours, theirs, inputs)[0]
    assert out.is_contiguous() == theirs(*inputs).is_contiguous()


@given(
    shape=shapes(st.integers(1, 40) | st.integers(120, 280)),
    outputs=st.integers(1, 40) | st.integers(120, 280),
    padding=pairs(0, 3),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    has_bias=st.booleans(),
    tile=st.sampled_from([2, 4]),
)
def test_winograd_agrees_with_torch(monkeypatch, shape, outputs, padding, layouts, has_bias, tile):
    monkeypatch.setattr(winograd, "tile_size", lambda *_: tile)
    check(
        "winograd", shape, (outputs, shape[1], 3, 3), Geometry(padding=padding), layouts, has_bias
    )


@given(
    shape=shapes(st.integers(2, 70)),
    size=pairs(1, 7),
    geometry=st.tuples(pairs(1, 3), pairs(0, 4), pairs(1, 3)),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    has_bias=st.booleans(),
)
def test_depthwise_agrees_with_torch(shape, size, geometry, layouts, has_bias):
    check(
        "depthwise", shape, (shape[1], 1, *size), Geometry(*geometry, shape[1]), layouts, has_bias
    )


@given(
    shape=shapes(st.integers(1, 36)),
    outputs=st.integers(1, 50),
    size=pairs(1, 7),
    geometry=st.tuples(pairs(1, 3), pairs(0, 3)),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    has_bias=st.booleans(),
)
def test_direct_agrees_with_torch(shape, outputs, size, geometry, layouts, has_bias):
    check("direct", shape, (outputs, shape[1], *size), Geometry(*geometry), layouts, has_bias)


@cases
def test_large_inputs_are_accurate_and_give_the_same_bits_on_any_number_of_threads(case):
    ours, theirs, inputs = sides(*case, has_bias=False)
    inputs[0] = inputs[0].relu() + 1  # as after an activation, and not centred
    gradients.assert_accurate(ours, theirs, inputs)
    gradients.assert_same_bits_on_any_number_of_threads(ours, inputs)


def test_a_thousand_channels_are_accurate():
    gradients.assert_accurate(*sides("winograd", (2, 1024, 8, 8), (256, 1024, 3, 3), SAME))


@cases
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_or_an_infinity_is_never_lost(case, value):
    ours, theirs, inputs = sides(*case)
    for place in ((0, 0, 0, 0), (-1, -1, -1, -1), (1, 2, 1, 0)):
        x = inputs[0].clone()
        x[place] = value
        gradients.assert_nothing_is_lost(ours, theirs, [x, *inputs[1:]])
        assert ours(x, *inputs[1:]).isfinite().flatten(1).all(1).sum() == len(x) - 1


@pytest.mark.parametrize("name", ["winograd", "depthwise", "direct"])
def test_double_and_batched_backward_go_to_torch(name):
    ours, theirs, (x, *rest) = sides(*CASES[name])
    gradients.assert_accurate(ours, theirs, [x / 10, *rest], twice=True)
    outs = [side(x.requires_grad_(), *rest) for side in (ours, theirs)]
    batch = values((2, *outs[0].shape))
    grads = (torch.autograd.grad(out, x, batch, is_grads_batched=True) for out in outs)
    torch.testing.assert_close(*grads)


def test_the_tile_suits_the_map():
    assert [winograd.tile_size(64, side, side) for side in (2, 4, 7, 56)] == [2, 4, 4, 4]


def test_the_taller_tiles_of_avx512_are_right_too(tmp_path):
    program = (
        "from perfnb.kernels.matmul import blocks; blocks.ROWS = 12\n"
        "from perfnb.fusion import agreement; assert agreement.linear()"
    )
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
