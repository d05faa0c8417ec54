"""A run with more or fewer gauges and fields than the reader knows still opens."""

import json
import math

import pyarrow as pa
import pytest

import perfnb
from perfnb.distributed import messages
from perfnb.recording.recorder import Recorder
from perfnb.records import format
from perfnb.records.diagnosis import Finding, Frame, Stack
from perfnb.records.record import GAUGE_COLUMNS, Record
from perfnb.records.writer import StoreWriter


def gauges_file(folder):
    return pa.ipc.open_stream((folder / "gauges.arrows").read_bytes()).read_all()


@pytest.mark.parametrize("name", ["gpu/busy", "name", "samples"])
def test_a_gauge_of_any_name_may_begin_in_mid_run(home, name):
    recorder, writer, copy = Recorder(Record("r")), StoreWriter(home), Record("r")
    messages.make_rank_record(copy)
    sender = messages.Sender(recorder.record, lambda message: messages.receive(copy, message))
    for reading in ({}, {name: 0.5}, {}, {name: 0.25}):
        recorder.gauges.append(reading.copy)
        recorder.sample_gauges()
        recorder.gauges.pop()
        writer.update(recorder.record)
        sender.update(recorder.record)
    expected = pytest.approx([math.nan, 0.5, math.nan, 0.25], nan_ok=True)
    run = perfnb.load("r")
    assert run.gauges[name].tolist() == expected and run.gauges.memory_bytes.min() > 0
    assert copy.gauges.read()[name].tolist() == expected
    # Older readers ask for the format 1 columns by name.
    assert gauges_file(home / run.id).column_names == [*GAUGE_COLUMNS, name]


def test_a_gauge_that_a_run_lacks_is_nan(home):
    recorder = Recorder(Record("r", status="finished"))
    recorder.sample_gauges()
    StoreWriter(home).close(recorder.record)
    folder = home / recorder.record.id
    fewer = gauges_file(folder).select(["time", "step", "memory_bytes"])
    with pa.ipc.new_stream(folder / "gauges.arrows", fewer.schema) as stream:
        stream.write(fewer)
    gauges = perfnb.load("r").gauges
    assert gauges.memory_bytes[0] > 0 and math.isnan(gauges.cache_hits[0])


@pytest.fixture
def diagnosed(home):
    record = Record("r", status="finished", facts={"beats": 1})
    record.seconds["other"] = 1.0
    record.findings = [Finding("gc", "here", 0.5, "Pauses.", "", speedups={"freeze_gc": True})]
    record.stacks = [Stack("other", (Frame("f", "perfnb.x", "x.py", 1, role="images"),), 1.0)]
    record.modules = [{"path": "net", "forward": 1.0}]
    StoreWriter(home).close(record)
    path = home / record.id / "diagnosis.json"
    return record, path, json.loads(path.read_text())


def test_a_run_from_a_later_version_opens(diagnosed):
    record, path, content = diagnosed
    assert len(content["frames"][0]) == 5  # as the first release needs
    for part in ("findings", "stacks", "frame_fields", "modules"):
        content[part][0]["later"] = 1
    path.write_text(json.dumps(content | {"later": []}))
    header = path.with_name("run.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"kind": "later"}))
    loaded = format.read_record(path.parent)
    assert (loaded.findings, loaded.stacks) == (record.findings, record.stacks)
    assert perfnb.load("r").modules.forward[0] == 1 and loaded.kind == "later"


def test_a_run_from_an_earlier_version_opens(diagnosed):
    _, path, content = diagnosed
    del content["findings"][0]["speedups"], content["stacks"][0]["between_calls"]
    del content["frame_fields"]
    path.write_text(json.dumps(content))
    run = perfnb.load("r")
    assert set(run.findings) == {Finding("gc", "here", 0.5, "Pauses.", "")}
    assert run.functions.function.tolist() == ["f"]
