"""Opens a trace file, plain or gzipped, and decodes its JSON."""

from __future__ import annotations

import gzip
import re
import zlib
from pathlib import Path
from typing import Any

import msgspec

from perfnb.errors import PerfnbError

MAX_BYTES = 10**9
"""Of JSON, after decompression."""
_CHUNK = 2**24
_HOW_TO_MAKE_ONE = "give a file that torch.profiler's export_chrome_trace wrote"


class TraceFile(msgspec.Struct, rename="camel"):
    """Events stay undecoded views of the file's bytes, which keeps a large trace's memory low."""

    trace_events: list[msgspec.Raw]
    device_properties: Any = None
    distributed_info: Any = None
    other_data: Any = None


_DECODER = msgspec.json.Decoder(TraceFile | list[msgspec.Raw])

# Kineto writes its JSON with format strings, and many versions do not escape what goes into them.
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_REPAIRS: tuple[tuple[bytes, Any], ...] = (
    (rb'\\(?:(")|\\)?', lambda found: found[0] if found[1] else b"/"),  # Windows paths
    (
        rb'(", "name": ")([^"\n]*"(?!, "pid")[^\n]*)(", "pid": )',  # quotes in an event's name
        lambda found: found[1] + re.sub(rb'\\?"', b"'", found[2]) + found[3],
    ),
    (rb'": (?:-?inf|-?nan|NaN|-?Infinity|N/A)?(?=,|\r?\n *\})', b'": null'),
)


def load(path: Path) -> TraceFile:
    data = _read(path)
    if not re.match(rb"\s*[\[{]", data):
        raise not_a_trace(path, "it is not JSON" if data else "it is empty")
    try:
        try:
            content = _DECODER.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or _is_truncation(error):
                raise
            data = data.translate(None, _CONTROLS).replace(b"\t", b" ")
            if not data.isascii():
                data = data.decode(errors="replace").encode()
            for pattern, replacement in _REPAIRS:
                data = re.sub(pattern, replacement, data)
            content = _DECODER.decode(data)
    except (msgspec.ValidationError, RecursionError):
        raise not_a_trace(path, "it has no list of traceEvents") from None
    except msgspec.DecodeError as error:
        if _is_truncation(error):
            raise _cut_short(path) from None
        raise PerfnbError(f"{path} is damaged ({error}); export the trace again.") from None
    return TraceFile(content) if isinstance(content, list) else content


def not_a_trace(path: Path, why: str) -> PerfnbError:
    return PerfnbError(f"{path} is not a torch.profiler trace, since {why}; {_HOW_TO_MAKE_ONE}.")


def _is_truncation(error: Exception) -> bool:
    return "truncated" in str(error)


def _cut_short(path: Path) -> PerfnbError:
    return PerfnbError(
        f"{path} is cut short; wait until the profiler has finished writing it, or copy it again."
    )


def _read(path: Path) -> bytearray | bytes:
    if path.is_dir():
        raise PerfnbError(f"{path} is a folder; give one of the trace files in it.")
    data = bytearray()
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while chunk := stream.read(_CHUNK):
                data += chunk
                if len(data) > MAX_BYTES:
                    raise PerfnbError(
                        f"{path} holds more than the limit of {MAX_BYTES / 1e9:g} GB of JSON; "
                        "trace fewer steps, or leave out with_stack and profile_memory."
                    )
    except EOFError:
        raise _cut_short(path) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise PerfnbError(f"{path} is a damaged gzip file ({error}); copy it again.") from None
    except OSError as error:
        raise PerfnbError(f"Cannot read {path} ({error.strerror}); {_HOW_TO_MAKE_ONE}.") from None
    return data[3:] if data.startswith(b"\xef\xbb\xbf") else data
