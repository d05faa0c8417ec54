import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from perfnb import PerfnbError
from perfnb.kernels import crop_flip_normalize


def one_by_one(images, size, top, left, flip, mean, std):
    crops = []
    for image, y, x, mirrored in zip(F.pad(images, [40] * 4), top, left, flip, strict=True):
        crop = image[:, 40 + y : 40 + y + size[0], 40 + x : 40 + x + size[1]].float()
        crops.append(
            ((crop.flip(2) if mirrored else crop) - mean[:, None, None]) / std[:, None, None]
        )
    return torch.stack(crops)


@settings(max_examples=200)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 20), st.integers(1, 40)),
    size=st.tuples(st.integers(1, 15), st.integers(1, 25)),
    dtype=st.sampled_from([torch.uint8, torch.float32, torch.int16]),
    packed_in=st.booleans(),
    packed_out=st.booleans(),
    reach=st.sampled_from([1, 14]),
    seed=st.integers(0, 999),
)
def test_it_gives_the_bits_of_torch(shape, size, dtype, packed_in, packed_out, reach, seed):
    torch.manual_seed(seed)
    images = torch.randint(256, shape).to(dtype)
    if packed_in:
        images = images.to(memory_format=torch.channels_last)
    top, left = torch.randint(-reach, reach + 1, (2, shape[0]))
    arguments = size, top, left, torch.rand(shape[0]) < 0.5, *(torch.rand(2, shape[1]) * 99 + 1)
    found = crop_flip_normalize(images, *arguments, channels_last=packed_out)
    assert torch.equal(found, one_by_one(images, *arguments))
    assert found.is_contiguous(
        memory_format=torch.channels_last if packed_out else torch.contiguous_format
    )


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
