import json
import threading
import time
from collections import defaultdict
from datetime import timedelta

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfnb
from perfnb.recording import timeline
from perfnb.recording.recorder import Recorder, worked
from perfnb.records import diagnosis_file, spans
from perfnb.records.exports import trace
from perfnb.records.record import GAUGE_COLUMNS, STEP_PHASES, Record
from tests.support import jobs
from tests.support.records import long_record


def events(record):
    return json.loads("".join(trace.encode(record)), parse_constant=pytest.fail)["traceEvents"]


def tracks(record):
    """(name, start, end) in µs, by process and track. Perfetto drops what does not nest."""
    found, names, around = defaultdict(list), {}, defaultdict(list)
    for event in events(record):
        if event["name"] in ("process_name", "thread_name"):
            assert event["tid"] not in names
            names[event["tid"]] = event["args"]["name"]
        elif event["ph"] == "X":
            start, end, stack = event["ts"], event["ts"] + event["dur"], around[event["tid"]]
            stack[:] = [other for other in stack if other > start]
            assert start <= end <= min(stack, default=end)
            stack.append(end)
            found[names[event["pid"]], names[event["tid"]]].append((event["name"], start, end))
    return dict(found)


def made_up(steps, name="r"):
    """2 s of set-up, and then steps of 0.5 s, with 1 s of validation after every two."""
    clock = jobs.FakeClock()
    recorder = Recorder(Record(name), clock)
    clock.advance(2)
    for step in range(steps):
        for phase in STEP_PHASES:
            recorder.timeline.switch(phase)
            clock.advance(0.1)
        recorder.end_step(1, 8)
        if step % 2:
            recorder.timeline.switch("validation")
            clock.advance(1)
            recorder.timeline.settle()
            recorder.sample_gauges()
    return recorder.record


def test_phases_and_steps_lie_where_the_clock_saw_them():
    found = tracks(made_up(3))
    assert found["r", "training"][:2] == [("setup", 0, 2e6), ("data", 2e6, 2.1e6)]
    assert ("validation", 3e6, 4e6) in found["r", "training"]
    assert [end for *_, end in found["r", trace.STEPS]] == [2.5e6, 3e6, 4.5e6]
    assert ("r", trace.SUMS) not in found


def test_late_steps_go_on_a_track_of_sums_that_the_gauges_keep_in_place(monkeypatch):
    exact = tracks(made_up(6))["r", trace.STEPS]
    for module in (timeline, trace):
        monkeypatch.setattr(module, "MAX_TRAINING_SPANS", 9)
    record = made_up(6)
    found = tracks(record)
    late = [piece for piece in found["r", trace.SUMS] if piece[0].startswith("step")]
    assert len(record.spans) == 10 and found["r", trace.STEPS] == exact[:1]
    assert late == [(name, end - 0.5e6, end) for name, _, end in exact[1:]]
    assert "not recorded from here on" in {event["name"] for event in events(record)}


def test_a_million_steps_stay_small_and_keep_their_time_and_their_spike():
    record = long_record(10**6)
    found = events(record)
    assert len(found) < 15_000
    assert sum(e["dur"] for e in found if e["name"] == "forward") == pytest.approx(1e9)
    assert max(e["args"]["value"] for e in found if e["name"] == "train/loss") == 50


def test_ranks_are_processes_on_one_clock():
    whole = Record("all", ranks=[made_up(2), made_up(2), Record("absent")])
    for rank, late in zip(whole.ranks, (0.25, 0, 0), strict=True):
        rank.started = whole.started + timedelta(seconds=late)
    whole.ranks[1].waits = {"backward": 0.05}
    found = tracks(whole)
    assert found["rank 0 of all", "training"][1] == ("data", 2.25e6, 2.35e6)
    assert found["rank 1 of all", "training"][1] == ("data", 2e6, 2.1e6)
    assert [(e["pid"], e["args"]) for e in events(whole) if e["ph"] == "i"] == [
        (2, {"backward_ms": 50})
    ]


def test_counters_leave_out_what_is_not_a_number():
    record = made_up(2)
    record.add_metric("train/loss", np.inf, 0, 1, False)
    record.add_metric("train/loss", 0.5, 1, 1, False)
    counters = {e["name"]: e["ts"] for e in events(record) if e["ph"] == "C"}
    assert counters["train/loss"] == 3e6 and counters["memory_bytes"] == 4e6
    assert GAUGE_COLUMNS[-1] not in counters


MOMENTS = st.integers(0, 50).map(lambda count: count / 7)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xy"), MOMENTS, MOMENTS), min_size=1)
)
def test_no_span_is_lost_to_storing_or_to_an_overlap(given):
    diagnosis_file.decode(diagnosis_file.encode(Record("r", spans=given)), stored := Record("r"))
    found = [piece for track in tracks(stored).values() for piece in track]
    expected = [(name, *spans.microseconds(*times)) for _, name, *times in given if times[1]]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("how", ["train", "profile"])
def test_the_prefetch_thread_lines_up_with_the_training_thread(how):
    """The fourth batch is let go in the third forward pass, which lasts until it has loaded."""
    model, batch = jobs.classifier(), next(iter(jobs.loader()))
    wanted, loaded, calls = threading.Event(), threading.Event(), []

    def source():
        yield from [batch] * 3
        assert wanted.wait(30)
        time.sleep(0.02)
        yield batch
        loaded.set()

    def hold(*_):
        calls.append(None)
        if len(calls) == 3:
            time.sleep(0.02)
            wanted.set()
            assert loaded.wait(30)
            time.sleep(0.02)

    model.register_forward_hook(hold)
    if how == "train":
        run = jobs.train(model, source(), prefetch=4, kernels=False)
    else:
        with perfnb.profile(display=False) as run:
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            jobs.by_hand(model, perfnb.prefetch(source(), depth=4), optimizer)
    found = {track: pieces for (_, track), pieces in tracks(perfnb.load(run.id)._record).items()}
    forwards = [piece for piece in found["training"] if piece[0] == "forward"]
    assert len(found[trace.STEPS]) == len(forwards) == 4
    assert forwards[2][1] < found["perfnb-prefetch"][-1][2] < forwards[2][2]
    for (_, start, end), step in zip(forwards, found[trace.STEPS], strict=True):
        assert step[1] <= start < end <= step[2]


def test_other_threads_have_a_limit_and_report_only_during_a_run(monkeypatch):
    monkeypatch.setattr("perfnb.recording.recorder.MAX_OTHER_SPANS", 3)
    record = Record("r")
    recorder = Recorder(record)
    recorder._origin = 10
    with recorder.running():
        for at in range(9, 20):
            worked("read", at + 0.5, at + 1.5)
    worked("read", 30, 31)
    assert [span[2:] for span in record.spans if span[1] == "read"] == [
        (0, 0.5),
        (0.5, 1),
        (1.5, 1),
    ]
