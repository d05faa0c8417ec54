import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, features

import perfnb
from perfnb.data.images import crops, options
from perfnb.data.images.decoder import BadImage, Item
from tests.support.pictures import RAW, encoded, epoch, noise, numbered, numbers, write_files

COLOUR = (200, 100, 50)
FLAT = Image.new("RGB", (24, 16), COLOUR)


def decoded(data, size=8, **recipe):
    out = np.empty((3, size, size), np.float32)
    options.recipe(size, **RAW | recipe).write(Item(data, 0, 0, "x"), 1, out)
    return out


def by_pillow(image, size):
    box = crops.centre_box(*image.size)[:4]
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box)).transpose(2, 0, 1)


def stray_bytes():
    return encoded(FLAT, "JPEG").replace(b"\xff\xda", b"\0\0\0\xff\xda")


KINDS = {
    "a/plain.jpg": (encoded(FLAT, "JPEG"), COLOUR),
    "a/upper.JPEG": (encoded(FLAT, "JPEG", progressive=True), COLOUR),
    "a/grey.jpg": (encoded(Image.new("L", (24, 16), 90), "JPEG"), (90,) * 3),
    "a/cmyk.jpg": (encoded(FLAT.convert("CMYK"), "JPEG"), COLOUR),
    "a/rgba.png": (encoded(Image.new("RGBA", (24, 16), (*COLOUR, 128))), COLOUR),
    "a/grey-alpha.png": (encoded(Image.new("LA", (24, 16), (90, 128))), (90,) * 3),
    "a/palette.png": (encoded(FLAT.quantize(), transparency=b"\x80"), COLOUR),
    "a/palette.gif": (encoded(FLAT.quantize(), "GIF"), COLOUR),
    "a/one-bit.png": (encoded(Image.new("1", (24, 16), 1)), (255,) * 3),
    "a/sixteen-bit.png": (encoded(np.full((16, 24), 90 * 257, np.uint16)), (90,) * 3),
    "a/sixteen-bit.tif": (encoded(np.full((16, 24), 90 * 257, ">u2"), "TIFF"), (90,) * 3),
    "a/is-a-png.jpg": (encoded(FLAT), COLOUR),
    "a/one-pixel.jpg": (encoded(FLAT.resize((1, 1)), "JPEG"), COLOUR),
    "a/a-line.png": (encoded(FLAT.resize((300, 1))), COLOUR),
    "a/stray-bytes.jpg": (stray_bytes(), COLOUR),
    "a/bad-exif.jpg": (encoded(FLAT, "JPEG", exif=b"Exif\0\0nonsense"), COLOUR),
    "a/crème brûlée.webp": (encoded(FLAT, "WEBP", lossless=True), COLOUR),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("train", [True, False])
def test_every_kind_of_file_comes_once_with_three_right_channels(tmp_path, train):
    files = {f"{n:02}/{name}": data for n, (name, (data, _)) in enumerate(KINDS.items())}
    loader = perfnb.images(
        write_files(tmp_path, files), batch_size=4, image_size=8, train=train, **RAW
    )
    inputs, labels = epoch(loader)
    assert sorted(labels.tolist()) == list(range(len(KINDS)))
    for image, label in zip(inputs, labels, strict=True):
        name, (_, colour) = list(KINDS.items())[label]
        assert np.abs(image.numpy().T - colour).max() <= 2.01, name


def test_a_white_image_less_the_means_with_no_scaling(tmp_path):
    write_files(tmp_path, {"a/white.jpg": encoded(Image.new("RGB", (300, 260), "white"), "JPEG")})
    loader = perfnb.images(tmp_path, batch_size=1, mean=(123.68, 116.78, 103.94), std=1)
    inputs, _ = epoch(loader)
    assert inputs.shape == (1, 3, 224, 224)
    assert np.abs(inputs[0].numpy().T - (131.32, 138.22, 151.06)).max() < 1e-4


def test_the_default_scaling_is_imagenets(tmp_path):
    inputs, _ = epoch(
        perfnb.images(write_files(tmp_path, {"a/x.png": encoded(FLAT)}), batch_size=1)
    )
    expected = (np.divide(COLOUR, 255) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    assert inputs[0, :, 5, 5].numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_images_are_turned_as_their_exif_tag_says(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(Image.open(io.BytesIO(noise(0))), format, exif=exif.tobytes())
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert upright.size == ((30, 40) if orientation > 4 else (40, 30))
        assert np.abs(decoded(data, 16) - by_pillow(upright, 16)).max() <= 1.01


@pytest.mark.parametrize(
    ("size", "orientation"), [(16, 1), (40, 1), (40, 6), *((8, n) for n in range(1, 9))]
)
def test_a_large_jpeg_that_is_decoded_smaller_shows_the_same_crop(size, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    smooth = Image.open(io.BytesIO(noise(0, 6, 4, "PNG"))).resize((331, 203))
    data = encoded(smooth, "JPEG", exif=exif, quality=95, subsampling=0)
    expected = by_pillow(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), size)
    assert np.abs(decoded(data, size) - expected).mean() < 2.5


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_fine_stripes_become_grey_and_not_moire(format):
    stripes = np.tile(np.uint8([0, 0, 255]), (300, 100))
    assert np.abs(decoded(encoded(stripes, format, quality=100), 17) - 85).max() < 6


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 10**6))
def test_a_random_crop_lies_within_its_image(width, height, position):
    box = crops.random_box(width, height, 0, 1, position)
    assert 0 <= box.left < box.right <= width
    assert 0 <= box.top < box.bottom <= height


def test_random_crops_cover_the_stated_areas_and_ratios_and_flip_half_the_time():
    left, top, right, bottom, flip = np.array(
        [crops.random_box(1000, 1000, 0, 1, position) for position in range(2000)]
    ).T
    areas, ratios = (right - left) * (bottom - top) / 1e6, (right - left) / (bottom - top)
    assert (areas.min(), areas.max()) == pytest.approx((0.08, 1), abs=0.03)
    assert (ratios.min(), ratios.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.01)
    assert (flip.mean(), (left + right).mean() / 2000) == pytest.approx((0.5, 0.5), abs=0.03)


WHOLE = noise(1, 200, 150)
DAMAGED = {
    "cut.jpg": WHOLE[: len(WHOLE) // 2],
    "cut-but-closed.jpg": WHOLE[: len(WHOLE) // 2] + b"\xff\xd9",
    "header.jpg": WHOLE[:30],
    "cut.png": noise(1, format="PNG")[:2000],
    "empty.jpg": b"",
    "page.jpg": b"<html>404</html>",
    "floats.tif": encoded(np.zeros((4, 4), np.float32), "TIFF"),
    "32-bit.tif": encoded(np.full((4, 4), 200, np.int32), "TIFF"),
}
if features.check("avif"):
    head, mark, body = noise(1, format="AVIF").partition(b"mdat")
    DAMAGED["zeroed.avif"] = head + mark + bytes(len(body))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named_after_the_batches_before_it(tmp_path, name, workers):
    files = {f"a/{n}.png": numbered(n) for n in range(6)} | {f"b/{name}": DAMAGED[name]}
    write_files(tmp_path, files)
    seen = []
    with pytest.raises(perfnb.PerfnbError, match=f"{name}.*skip_errors"):
        for inputs, _ in perfnb.images(
            tmp_path, batch_size=2, image_size=4, train=False, workers=workers, **RAW
        ):
            seen += numbers(inputs)
    assert seen == list(range(6))


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_is_counted_once_a_file_and_warns_once(tmp_path, workers):
    files = {f"a/{n}.png": numbered(n) for n in range(5)}
    write_files(tmp_path, files | {f"b/{name}": data for name, data in DAMAGED.items()})
    (tmp_path / "b/gone.jpg").symlink_to("nowhere")
    loader = perfnb.images(
        tmp_path, batch_size=2, image_size=4, seed=0, workers=workers, skip_errors=True, **RAW
    )
    with pytest.warns(UserWarning, match="is skipped") as warned:
        for _ in range(2):
            inputs, labels = epoch(loader)
            assert (sorted(numbers(inputs)), labels.tolist()) == (list(range(5)), [0] * 5)
    assert (loader.skipped, len(warned)) == (len(DAMAGED) + 1, 1)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_an_image_over_the_pixel_limit_is_refused_by_its_header(format):
    data = noise(0, format=format)
    assert decoded(data, max_pixels=1200).shape == (3, 8, 8)
    with pytest.raises(perfnb.PerfnbError, match="40×30, over the limit of 1,199 pixels"):
        decoded(data[:700], max_pixels=1199)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF"]), st.data())
def test_a_changed_byte_gives_an_image_or_our_error(format, data):
    changed = bytearray(noise(0, 12, 9, format))
    changed[data.draw(st.integers(0, min(700, len(changed) - 1)))] = data.draw(st.integers(0, 255))
    try:
        assert np.isfinite(decoded(bytes(changed), max_pixels=10**6)).all()
    except BadImage as error:
        assert " x " in f" {error}"
