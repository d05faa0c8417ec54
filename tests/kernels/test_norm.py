import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from perfnb import kernels
from perfnb.kernels import streaming, usage
from perfnb.kernels.norm import op as norm_op
from tests.support import kernel_checks as checks
from tests.support.kernel_checks import RESNET_POOL, check_norm, our_block, stock_block, values

VARIANTS = [
    {"relu": False},
    {},
    {"pooling": {"kernel_size": 2}},
    {"pooling": RESNET_POOL},
    {"pooling": {"kernel_size": (3, 2), "stride": 2, "ceil_mode": True}},
]
variants = pytest.mark.parametrize(
    "variant", VARIANTS, ids=["norm", "relu", "2x2", "resnet", "ceil"]
)
layouts = pytest.mark.parametrize("layout", ["nchw", "last"])


@variants
@settings(max_examples=80)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 37), st.integers(3, 11), st.integers(2, 11)),
    layout=st.sampled_from(["nchw", "last", "sliced"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    training=st.booleans(),
    affine=st.booleans(),
    ties=st.booleans(),
    seed=st.integers(0, 999),
)
def test_it_agrees_with_torch(variant, shape, layout, dtype, training, affine, ties, seed):
    # Whole numbers with no bias would sit exactly on the ReLU's corner.
    x = values(shape, layout, dtype, "ties" if ties and affine else "normal", seed=seed)
    check_norm(x, training=training, affine=affine, **variant)


@pytest.mark.parametrize("shape", [(9, 5), (700, 300), (4, 3, 50), (2, 3, 4, 5, 6), (8, 6, 1, 1)])
def test_other_ranks(shape):
    for training in (True, False):
        check_norm(values(shape), relu=False, training=training)


@variants
@layouts
def test_large_input_gives_the_same_bits_on_any_number_of_threads(variant, layout):
    x, threads, results = values((5, 12, 67, 70), layout), torch.get_num_threads(), []
    check_norm(x, training=True, **variant)
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(checks.norm_outcome(our_block, x, training=True, **variant))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@layouts
def test_a_large_offset_does_not_cancel_the_variance(layout):
    checks.check_offset(values((8, 16, 64, 64), layout) / 3)


@variants
@layouts
@pytest.mark.parametrize("training", [True, False])
def test_nan_spreads_as_in_torch(variant, layout, training):
    x = values((2, 9, 6, 6), layout)
    x[0, 1, 0, :2] = x[1, 8, 3, 3] = torch.nan
    check_norm(x, training=training, **variant)


@variants
def test_outputs_may_be_changed_in_place(variant):
    x = values((2, 4, 6, 6), "last").requires_grad_()
    options = {"running_mean": None, "running_var": None, "training": True, **variant}
    (expected,) = torch.autograd.grad(stock_block(x, **options).mul(x.sum()).sum(), x)
    (found,) = torch.autograd.grad(our_block(x, **options).mul_(x.sum()).sum(), x)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


FUSED = [
    ("relu6", False),
    ("silu", False),
    ("hardswish", False),
    ("identity", True),
    ("relu", True),
]


@pytest.mark.parametrize(("activation", "adds"), FUSED)
@given(
    shape=st.tuples(st.integers(2, 4), st.integers(1, 37), st.integers(1, 11), st.integers(2, 11)),
    layout=st.sampled_from(["nchw", "last"]),
    training=st.booleans(),
    seed=st.integers(0, 999),
)
def test_other_activations_and_residuals_agree_with_torch(
    activation, adds, shape, layout, training, seed
):
    checks.check_activation(values(shape, layout, seed=seed), activation, adds, training)


@pytest.mark.parametrize(("activation", "adds"), FUSED)
def test_each_activation_treats_special_values_as_torch_does(activation, adds):
    special = [torch.nan, torch.inf, -torch.inf, 0, 3, -3, 6, 1e30, -1e30, -80, 80, -20]
    x = torch.tensor(special * 4).view(2, 1, 2, -1)
    norm = norm_op.Norm(torch.zeros(1), torch.ones(1), eps=1e-30)
    given = x, norm, activation, None, x.flip(3) if adds else None
    found, expected = norm_op.with_kernels(*given), norm_op.with_torch(*given)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-30, equal_nan=True)


def test_a_residual_can_be_differentiated_twice():
    leaves, results = [values((2, 3, 4, 5), seed=n).requires_grad_() for n in (0, 1)], []
    for op in (norm_op.with_kernels, norm_op.with_torch):
        out = op(leaves[0], norm_op.Norm(None, None, training=True), "relu", None, leaves[1])
        first = torch.autograd.grad(out.pow(3).sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), leaves))
    checks.assert_close(*results, torch.float32)


@variants
@pytest.mark.parametrize("training", [True, False])
def test_double_backward_goes_to_torch(variant, training):
    x, results = values((2, 3, 6, 5)).requires_grad_(), []
    weight = torch.tensor([1.0, -2.0, 0.5], requires_grad=True)
    for op in (our_block, stock_block):
        out = op(x, torch.zeros(3), torch.ones(3), weight, training=training, **variant)
        (first,) = torch.autograd.grad(out.pow(3).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), [x, weight]))
    checks.assert_close(*results, torch.float32)


def test_a_layer_can_run_in_torch_and_then_in_the_kernel_before_backward():
    x, statistics = values((2, 3, 4, 4)).requires_grad_(), (torch.zeros(3), torch.ones(3))
    first, second = (op(x, *statistics, training=True) for op in (stock_block, our_block))
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), x) for out in (first, second))
    )


def test_autocast_keeps_the_kernel():
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.nn.Conv2d(3, 4, 3)(values((2, 3, 8, 8)))
        out = checks.in_numba(
            kernels.batch_norm_relu_pool, x, None, None, torch.ones(4), training=True
        )
    assert out.dtype == torch.bfloat16


def test_other_dtypes_devices_transforms_and_mistakes_go_to_torch_with_a_reason():
    x, options = values((2, 3, 4, 4)), {"running_mean": None, "running_var": None, "training": True}
    with usage.observed_by(uses := checks.Uses()):
        assert torch.equal(our_block(x.double(), **options), stock_block(x.double(), **options))
        assert our_block(x.to("meta"), **options).shape == x.shape
        found = torch.func.grad(lambda t: our_block(t, **options).sum())(x)
        assert torch.equal(found, torch.func.grad(lambda t: stock_block(t, **options).sum())(x))
        with pytest.raises(RuntimeError, match="should contain 3 elements"):
            kernels.batch_norm(x, torch.zeros(2), torch.ones(2))
        with pytest.raises(ValueError, match="more than 1 value"):
            kernels.batch_norm(x[:1, :, :1, :1], **options)
    assert uses.ran == {"torch"}
    assert "float64" in uses[0][5] and "meta" in uses[1][5] and "torch.func" in uses[2][5]


@layouts
def test_an_output_large_enough_to_be_streamed(layout):
    x = values((7, 9, 259, 261), layout)
    assert x.nbytes > streaming.LARGE_BYTES
    check_norm(x, training=True, relu=False)
