import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from perfnb import PerfnbError
from perfnb.kernels import crop_flip_normalize
from tests.support.kernel_checks import check_crop, values


@settings(max_examples=200)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 20), st.integers(1, 40)),
    size=st.tuples(st.integers(1, 15), st.integers(1, 25)),
    layout=st.sampled_from(["nchw", "last"]),
    packed_out=st.booleans(),
    source=st.sampled_from([torch.uint8, torch.float32, torch.bfloat16]),
    target=st.sampled_from([torch.float32, torch.bfloat16]),
    reach=st.sampled_from([1, 14]),
    seed=st.integers(0, 999),
)
def test_it_gives_the_bits_of_torch(shape, size, layout, packed_out, source, target, reach, seed):
    check_crop(shape, size, layout, packed_out, source, target, reach, seed=seed)


def test_other_dtypes_and_gradients_go_to_torch():
    images, arguments = (
        values((2, 3, 9, 9), kind="ties"),
        ((4, 6), [-1, 7], [5, -2], [True, False], 2, 3),
    )
    expected = crop_flip_normalize(images, *arguments)
    assert torch.equal(crop_flip_normalize(images.short(), *arguments), expected)
    found = crop_flip_normalize(images.requires_grad_(), *arguments)
    assert torch.equal(found, expected) and found.requires_grad


def test_a_white_image():
    white = torch.full((16, 64, 64, 3), 255, dtype=torch.uint8).permute(0, 3, 1, 2)
    out = crop_flip_normalize(white, 56, 4, 4, True, mean=(123.68, 116.78, 103.94))
    expected = torch.tensor([131.32, 138.22, 151.06]).view(1, 3, 1, 1).expand(16, 3, 56, 56)
    torch.testing.assert_close(out, expected)


def test_an_empty_batch_and_a_crop_far_outside():
    images = torch.ones(2, 3, 4, 4)
    assert crop_flip_normalize(images[:0], 2).shape == (0, 3, 2, 2)
    far = [2**63 - 1, -(2**63)]
    assert not crop_flip_normalize(images, 3, top=far).any()
    assert not crop_flip_normalize(images, 3, left=far).any()


@pytest.mark.parametrize(
    "options",
    [{"size": 0}, {"size": (1, 2, 3)}, {"top": [1, 2, 3]}, {"left": 0.5}, {"mean": [1, 2]}],
)
def test_mistakes_are_refused(options):
    with pytest.raises(PerfnbError):
        crop_flip_normalize(torch.ones(2, 3, 4, 4), **{"size": 2, **options})
