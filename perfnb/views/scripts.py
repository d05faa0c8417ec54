"""Loads the views' JavaScript, and embeds it with its data, to run with no kernel or network."""

from __future__ import annotations

import base64
import gzip
import json
import zlib
from functools import cache
from pathlib import Path
from typing import Any


@cache
def source(*paths: str) -> str:
    """Join the files at `paths`, which are relative to views/."""
    return "".join((Path(__file__).parent / path).read_text(encoding="utf-8") for path in paths)


def script(path: str, data: Any, library: bytes = b"") -> str:
    """Return a <script> that calls the file's `start` on its parent element.

    `library` is gzipped code. The data is in base64, so the user's text cannot end the script.
    """
    text = json.dumps(data, allow_nan=False).encode()
    parts = (base64.b64encode(part).decode() for part in (gzip.compress(text, 4), library))
    given = ", ".join(f'"{part}"' for part in parts)
    code, mark = source("common.js", path), zlib.crc32(path.encode() + text)
    call = f"launch(start, {given}, {mark});"
    return f'<script data-perfnb="{mark}">(() => {{\n{code}\n{call}\n}})();</script>'
