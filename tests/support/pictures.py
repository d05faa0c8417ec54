"""Small image sets in each layout. Image n is flat, with n in its red and green."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

RAW = {"mean": 0, "std": 1}


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


def numbered(number):
    return encoded(Image.new("RGB", (9, 7), (number % 256, number // 256, 0)))


def noise(number, width=40, height=30, format="JPEG"):
    pixels = np.random.default_rng(number).integers(256, size=(height, width, 3), dtype=np.uint8)
    return encoded(pixels, format)


def numbers(inputs):
    """Of a batch of numbered images that was loaded RAW."""
    red, green = np.asarray(inputs)[:, :2, 0, 0].round().astype(int).T
    return (red + 256 * green).tolist()


def epoch(loader):
    """All its inputs, and all its labels."""
    return tuple(map(torch.cat, zip(*loader, strict=True)))


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def write_parquet(path, samples, names=None, group=5, columns=("image", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": data, "path": f"{n}.png"} for n, (data, _) in enumerate(samples)]
    table = pa.table(dict(zip(columns, (images, [label for _, label in samples]), strict=True)))
    if names:
        features = {
            columns[0]: {"_type": "Image"},
            columns[1]: {"names": names, "_type": "ClassLabel"},
        }
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    pq.write_table(table, path, row_group_size=group)
    return path


LAYOUTS = ("folders", "parquet", "tar", "tar.gz")


def write(root, layout, samples, per_shard=12):
    """`samples` are (bytes, label), with labels below 10."""
    if layout == "folders":
        files = {f"{label}/{n:04}.png": data for n, (data, label) in enumerate(samples)}
        return write_files(root, files)
    for at in range(0, len(samples), per_shard):
        part, path = samples[at : at + per_shard], root / f"part-{at:05}.{layout}"
        if layout == "parquet":
            write_parquet(path, part)
        else:
            files = {}
            for n, (data, label) in enumerate(part, at):
                files |= {f"{n:04}.png": data, f"{n:04}.cls": b"%d" % label}
            write_tar(path, files)
    return root
