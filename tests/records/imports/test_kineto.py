import gzip
import json

import pytest

import perfnb
from perfnb.records.imports import kineto, trace_file
from tests.support.traces import Job

WHOLE = json.dumps(Job().run(lambda job: job.kernels(20, 100)).content).encode()
KINETO_STYLE = b"""
{
  "schemaVersion": 1,
  "traceEvents": [
  {
    "ph": "X", "cat": "python_function", "name": "%s", "pid": 7, "tid": 7,
    "ts": 1000.5, "dur": 500,
    "args": {
      "Call stack": "%s", "Ev Idx": 1
    }
  },
  {
    "ph": "X", "cat": "gpu_memcpy", "name": "Memcpy HtoD (Pinned -> Device)", "pid": 0, "tid": 7,
    "ts": 1100, "dur": 50,
    "args": {
      "device": 0, "correlation": 3, "bytes": 64, "memory bandwidth (GB/s)": %s
    }
  }
  ]
}"""


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.json.gz", WHOLE), ("a.json", gzip.compress(WHOLE)), ("a", b"\xef\xbb\xbf" + WHOLE)],
    ids=["plain", "gzipped", "byte-order mark"],
)
def test_the_content_decides_how_a_file_is_read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert len(kineto.read(tmp_path / name).device) == 120


@pytest.mark.parametrize(
    "fields",
    [
        (rb"torch\cuda\__init__.py(219): _lazy_init", rb"C:\users\x.py", b"1.5"),
        (b"config.py(0): \xff\x01", b"\x02", b"1.5"),
        (b"config.py(0): \xff", b"", b"1.5"),
        (b'{"device": "cpu"}(12): run', b"", b"1.5"),
        (b"run", b"", b"inf"),
        (b"run", b"", b"-nan"),
        (b"run", b"", b""),
    ],
)
def test_the_invalid_json_that_kineto_writes_is_read_whole(tmp_path, fields):
    (tmp_path / "a.json").write_bytes(KINETO_STYLE % fields)
    trace = kineto.read(tmp_path / "a.json")
    assert (len(trace.host), trace.device["size"].tolist(), trace.unreadable) == (1, [64], 0)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (WHOLE[: len(WHOLE) // 2], "cut short"),
        (WHOLE[:-1], "cut short"),
        (gzip.compress(WHOLE)[:-20], "cut short"),
        (b"\x1f\x8b" + b"x" * 50, "damaged gzip"),
        (WHOLE.replace(b"}, {", b"} {", 1), "damaged"),
        (b"", "it is empty"),
        (b"step,loss\n1,2\n", "not JSON"),
        (b'{"cells": []}', "no list of traceEvents"),
        (b'{"traceEvents": 3}', "no list of traceEvents"),
        (b"[" * 100_000, "not a torch.profiler trace|cut short"),
        (b'[1, null, {"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]', "no operators"),
        (b'[{"ph": "X", "cat": "cpu_op", "ts": 1, "dur": 0}]', "no time passes"),
        (b'{"otherData": {"generator": "perfnb"}, "traceEvents": []}', "exported by perfnb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_and_nothing_is_stored(tmp_path, data, reason):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(perfnb.PerfnbError, match=reason):
        perfnb.import_trace(tmp_path / "a.json")
    assert perfnb.runs().empty


def test_a_wrong_path_is_refused(tmp_path):
    for path, reason in (
        (tmp_path, "is a folder"),
        (tmp_path / "a", "Cannot read"),
        (3, "path is"),
    ):
        with pytest.raises(perfnb.PerfnbError, match=reason):
            perfnb.import_trace(path)


def test_the_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_BYTES", len(WHOLE) - 1)
    (tmp_path / "a.gz").write_bytes(gzip.compress(WHOLE))
    with pytest.raises(perfnb.PerfnbError, match="more than the limit"):
        perfnb.import_trace(tmp_path / "a.gz")


def test_damaged_events_are_left_out_and_counted(tmp_path):
    content = json.loads(WHOLE)
    good = content["traceEvents"][0]
    content["traceEvents"] += [good | {"ts": 0}, good | {"dur": -1}, good | {"name": []}, 7]
    (tmp_path / "a.json").write_text(json.dumps(content))
    trace = kineto.read(tmp_path / "a.json")
    assert (len(trace.device), trace.unreadable) == (120, 4)
