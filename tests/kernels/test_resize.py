import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from perfnb.kernels.resize import cpu


def resized(pixels, box, flip, size, scaling=(0, 0, 0, 1, 1, 1), kernel=None):
    out = np.full((3, size, size), np.nan, np.float32)
    (kernel or cpu.compiled())(pixels, *map(float, box), flip, np.float32(scaling), out)
    return out


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 19), st.booleans(), st.data())
def test_any_box_of_any_image_is_pillows_bilinear_resize(width, height, size, flip, data):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    (left, right), (top, bottom) = (
        sorted(data.draw(st.sets(st.integers(0, 4 * side), min_size=2, max_size=2)))
        for side in (width, height)
    )
    box = left / 4, top / 4, right / 4, bottom / 4
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in pixels.transpose(2, 0, 1))
    expected = np.stack([p.resize((size, size), Image.Resampling.BILINEAR, box) for p in planes])
    expected = (expected[..., :: -1 if flip else 1] - [[[1]], [[2]], [[3]]]) * [[[4]], [[5]], [[6]]]
    assert resized(pixels, box, flip, size, range(1, 7)) == pytest.approx(expected, abs=2e-3)


def test_the_plain_python_form_gives_the_same():
    pixels = np.random.default_rng(0).integers(256, size=(9, 11, 3), dtype=np.uint8)
    arguments = pixels, (1, 0, 10, 9), True, 5
    plain = resized(*arguments, kernel=cpu.compiled().py_func)
    assert plain == pytest.approx(resized(*arguments), abs=1e-3)
