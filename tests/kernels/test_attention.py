import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from perfnb.kernels.attention import op
from tests.support import gradients
from tests.support.kernel_checks import values


def sides(mask=None, p=0.3, is_causal=False, scale=None):
    """Each starts from the same seed, and adds the generator's next number to its result."""

    def ours(q, k, v):
        assert op.refusal(q, k, v, mask, is_causal) is None
        torch.manual_seed(0)
        return op.with_kernels(q, k, v, mask, p, is_causal, scale) + torch.rand(1)

    def theirs(q, k, v):
        torch.manual_seed(0)
        given = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        out = F.scaled_dot_product_attention(q, k, v, given, p, is_causal, scale=scale)
        return out + torch.rand(1)

    return ours, theirs


def inputs(batch=2, heads=3, queries=70, keys=70, width=20, v_width=20, by_position=True):
    shapes = (queries, width), (keys, width), (keys, v_width)
    if by_position:  # as they come out of a linear layer
        return [
            values((batch, n, heads, w), seed=i).transpose(1, 2) / 3
            for i, (n, w) in enumerate(shapes)
        ]
    return [values((batch, heads, w, n), seed=i).mT / 3 for i, (n, w) in enumerate(shapes)]


@given(
    sizes=st.tuples(
        *[st.integers(1, 3)] * 2, *[st.integers(1, 110)] * 2, *[st.integers(1, 40)] * 2
    ),
    by_position=st.booleans(),
    masking=st.sampled_from(["none", "causal", "padding", "each row", "added", "expanded"]),
    p=st.floats(0.01, 0.9),
    scale=st.none() | st.floats(0.05, 1),
)
def test_it_agrees_with_torch_and_draws_the_same_mask(sizes, by_position, masking, p, scale):
    batch, heads, queries, keys, *widths = sizes
    queries = max(queries, keys) if masking == "causal" else queries
    mask = {
        "padding": values((batch, 1, 1, keys)) > -2,
        "each row": values((queries, keys)) > 2,  # some rows attend to nothing
        "added": values((heads, keys, queries)).mT,
        "expanded": (values((batch, 1, 1, keys)) > -2).expand(batch, heads, queries, keys),
    }.get(masking)
    tensors = inputs(batch, heads, queries, keys, *widths, by_position)
    gradients.assert_accurate(*sides(mask, p, masking == "causal", scale), tensors)


def test_a_row_masked_with_the_lowest_float_is_averaged_as_in_torch():
    mask = torch.zeros(70, 70)
    mask[3] = mask[:, 60:] = torch.finfo().min
    torch.testing.assert_close(*(gradients.results(side, inputs()) for side in sides(mask)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("which", range(3))
def test_a_nan_or_an_infinity_is_never_lost(which, value):
    tensors = inputs()
    tensors[which][1, 2, 60, 5] = value
    gradients.assert_nothing_is_lost(*sides(values((70, 70)) > -2), tensors)
    # A causal mask skips blocks, so the rows before it may stay finite. Those from it on do not.
    found, expected = (side(*tensors)[:, :, 60:] for side in sides(is_causal=True))
    assert not (found.isfinite() & ~expected.isfinite()).any()


def test_it_gives_the_same_bits_on_any_number_of_threads():
    gradients.assert_same_bits_on_any_number_of_threads(sides()[0], inputs(queries=130))


def test_double_backward_with_shared_keys_and_values():
    ours, theirs = (lambda q, k, side=side: side(q, k, k) for side in sides(is_causal=True))
    gradients.assert_accurate(ours, theirs, inputs()[:2], twice=True)


def test_it_keeps_one_byte_for_each_pair_of_positions():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        op.with_kernels(*(t.requires_grad_() for t in inputs()), None, 0.3, True)
    assert [t.dtype for t in saved if t.shape[-1] == 70] == [torch.bool]


def test_what_it_cannot_do_is_refused():
    q, k, v = inputs()
    for arguments in (
        (q, k[:1], v[:1], None, False),
        (q[0], k[0], v[0], None, False),
        (q[:, :, :9], k, v, None, True),
        (q, k, v, torch.zeros(70, 70, requires_grad=True), False),
        (q, k, v, torch.zeros(70, 69), False),
        (q, k.double(), v, None, False),
    ):
        assert op.refusal(*arguments)
