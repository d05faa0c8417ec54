"""Puts code from static/ and its data into an output, so that it runs with no kernel or network."""

from __future__ import annotations

import base64
import gzip
import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _source(name: str) -> str:
    return (Path(__file__).parent / "static" / name).read_text(encoding="utf-8")


def script(name: str, data: Any, library: bytes = b"") -> str:
    """A script that calls the file's `start` on the element around it. `library` is gzipped code.

    The data travels in base64, so no text of a user's can end the script.
    """
    packed = gzip.compress(json.dumps(data, allow_nan=False).encode(), 4)
    given = ", ".join(f'"{base64.b64encode(part).decode()}"' for part in (packed, library))
    code = _source("common.js") + _source(name)
    return f"<script>(() => {{\n{code}\nlaunch(start, {given});\n}})();</script>"
