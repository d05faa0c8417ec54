"""Parquet shards as Hugging Face writes them: `image` holds bytes and path, beside a `label`."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from perfnb.data.images.catalog import Catalog, Numbers, catalog
from perfnb.errors import PerfnbError, unreadable

_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "cls", "class", "target")
_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class RowGroups:
    groups: Sequence[tuple[str, str, int, int]]
    """Path, image column, number of the row group, and its first row in the file."""
    starts: Numbers
    nbytes: int

    def fingerprint(self) -> Numbers:
        return np.append(self.starts, self.nbytes)

    def stream(self, piece: int) -> Generator[tuple[str, bytes], None, None]:
        path, column, group, first = self.groups[piece]
        rows = itertools.count(first)
        with _opened(path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False):
                for value in batch.column(0).to_pylist():
                    image = value if isinstance(value, dict) else {"bytes": value}
                    own = f" ({image['path']})" if image.get("path") else ""
                    yield f"row {next(rows)}{own} of {path}", image["bytes"] or b""


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        # With a buffer, and no pre-buffering, Arrow reads a page at a time instead of a row group.
        with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise unreadable(path, error) from None


def parquet_shards(paths: Sequence[str]) -> Catalog:
    groups, starts = [], [0]
    labels: list[Any] = []
    lists: dict[tuple[str, ...], str] = {}
    for path in paths:
        with _opened(path) as file:
            image, label, names = _columns(path, file.schema_arrow)
            first = starts[-1]
            for group in range(file.num_row_groups):
                groups.append((path, image, group, starts[-1] - first))
                starts.append(starts[-1] + file.metadata.row_group(group).num_rows)
            labels += file.read([label], use_threads=False).column(0).to_pylist()
        if names:
            lists.setdefault(tuple(names), path)
    if len(lists) > 1:
        one, other = list(lists.values())[:2]
        raise PerfnbError(f"{one} and {other} name different classes; give each its own folder.")
    store = RowGroups(groups, np.array(starts), sum(map(os.path.getsize, paths)))
    return catalog(paths[0], store, labels, list(next(iter(lists), ())))


def _columns(path: str, schema: Any) -> tuple[str, str, list[str] | None]:
    """Return the image column, the label column, and the class names if the file has them."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError):
        features = {}
    named = {
        name: f["names"] for name, f in features.items() if isinstance(f, dict) and "names" in f
    }
    images = [field.name for field in schema if _holds_bytes(field.type)]
    labels = [field.name for field in schema if _holds_classes(field.type)]
    image = _chosen(images, _IMAGE_COLUMNS, images)
    label = _chosen(labels, _LABEL_COLUMNS, [name for name in labels if name in named])
    if image is None or label is None:
        raise PerfnbError(
            f"{path} has the columns {', '.join(schema.names)}; give it one named image, of bytes "
            "or of Hugging Face images, and one named label, of whole numbers or text."
        )
    is_number = pa.types.is_integer(schema.field(label).type)
    return image, label, list(map(str, named[label])) if label in named and is_number else None


def _chosen(fitting: list[str], usual: Sequence[str], others: list[str]) -> str | None:
    lower = {name.lower(): name for name in fitting}
    return next((lower[n] for n in usual if n in lower), others[0] if len(others) == 1 else None)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _holds_classes(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    texts = pa.string(), pa.large_string(), pa.string_view()
    return pa.types.is_integer(kind) or kind in (pa.bool_(), pa.null(), *texts)
