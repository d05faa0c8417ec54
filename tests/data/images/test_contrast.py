import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import perfnb
from perfnb.data.images import bit_depth
from tests.support.pictures import LAYOUTS, RAW, encoded, epoch, write, write_files


def ramp(low, high):
    return np.linspace(low, high, 256).round().astype(np.uint16).reshape(16, 16)


def loaded(root, **options):
    options = {"train": False, "augment": False, "image_size": 16, **RAW} | options
    return epoch(perfnb.images(root, batch_size=4, **options))[0].numpy()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
def test_16_bit_files_are_scaled_alike_by_the_depth_that_they_use(tmp_path, layout, white):
    ramps = np.stack([ramp(0, white // 5), ramp(0, white * 0.9)])
    write(tmp_path, layout, [(encoded(values), 0) for values in ramps])
    assert np.abs(loaded(tmp_path)[:, 0] - ramps / white * 255).max() < 0.51


def test_a_darker_split_has_the_scale_of_the_other(tmp_path):
    files = {"train/a/0.png": encoded(ramp(0, 4095)), "val/a/0.tif": encoded(ramp(0, 819), "TIFF")}
    assert loaded(write_files(tmp_path, files)).max() == pytest.approx(51)
    train, val = (
        perfnb.images(tmp_path / name, batch_size=1, image_size=2) for name in ("train", "val")
    )
    with pytest.raises(perfnb.PerfnbError, match="same value_range"):
        perfnb.train("mlp", train, val=val, display=False)


@pytest.mark.parametrize("outlier", [None, 65535])
def test_values_in_a_narrow_band_need_a_range(tmp_path, outlier):
    values = ramp(30_000, 32_550)
    values[-1, -1] = outlier or values[-1, -1]
    write_files(tmp_path, {"a/0.png": encoded(values)})
    with pytest.raises(perfnb.PerfnbError, match=r"keep only 1\d grey levels.*value_range"):
        loaded(tmp_path)
    found = loaded(tmp_path, value_range=(30_000, 32_550))
    assert found[0, 0].ravel() == pytest.approx(np.arange(256), abs=1e-3)


def test_an_image_brighter_than_the_sample_is_not_clipped(tmp_path, monkeypatch):
    files = {"a/0.png": encoded(ramp(0, 1000)), "a/1.png": encoded(ramp(0, 4000))}
    monkeypatch.setattr(bit_depth, "_NAMES", 1)
    with pytest.raises(perfnb.PerfnbError, match=r"1\.png .*up to 4,000.*value_range"):
        loaded(write_files(tmp_path, files))


def colour_png(values):
    """Of 16 bits a channel, which Pillow cannot write."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def test_16_bit_colour_is_read_if_it_uses_its_top_bits(tmp_path):
    assert loaded(write_files(tmp_path, {"a/0.png": colour_png(ramp(0, 65535))})).max() == 255
    with pytest.raises(perfnb.PerfnbError, match="16-bit colour"):
        loaded(write_files(tmp_path, {"a/0.png": colour_png(ramp(0, 4095))}))


@pytest.mark.parametrize("shade", [0, 128, 255])
@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "TIFF")]
)
def test_strokes_on_a_transparent_background_are_visible(tmp_path, shade, mode, format):
    image = Image.new("RGBA", (16, 16), (shade, shade, shade, 0))
    image.paste((shade, shade, shade, 255), (0, 0, 4, 16))
    write_files(tmp_path, {"a/0.png": encoded(image.convert(mode), format)})
    found = loaded(tmp_path)[0]
    assert found[:, :, :4] == pytest.approx(shade)
    assert np.abs(found[:, :, 4:] - shade).min() > 126
