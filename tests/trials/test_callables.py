import gc
import random

import numpy as np
import pytest
import torch

import perfnb
from perfnb import PerfnbError
from perfnb.analysis.compare.comparison import Comparison
from perfnb.recording.recorder import Recorder
from perfnb.records.record import Record
from perfnb.trials import timing
from tests.support.jobs import FakeClock


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "_CALLABLE_SECONDS", 4e-4)


def timed(clock, **callables):
    record = Record(
        "fake", kind="bench", config={"suite": "callables", "repeats": 10, "candidates": []}
    )
    recorder, cpu = Recorder(record, clock), torch.device("cpu")
    timing.time_callables(callables, 10, cpu, recorder, lambda *_: None, clock)
    return Comparison(record)


def test_a_machine_that_slows_down_threefold_does_not_hide_a_tenth(monkeypatch):
    monkeypatch.setattr(timing, "_CALLABLE_SECONDS", 0.12)
    clock = FakeClock()

    def job(seconds):
        return lambda: clock.advance(seconds * (1 + (clock.now - 100) / 3))

    table = timed(clock, old=job(0.010), same=job(0.010), new=job(0.011)).table
    assert table.speedup.tolist() == pytest.approx([1, 1, 1 / 1.1], rel=0.01)
    assert table.verdict.tolist() == ["baseline", "equivalent", "slower"]


def test_a_slow_first_call_is_the_warm_up():
    clock, costs = FakeClock(), iter([50])
    result = timed(clock, old=lambda: clock.advance(2), new=lambda: clock.advance(next(costs, 1)))
    assert result.cases.warm_up.tolist() == [2, 50]
    assert result.table.speedup["new"] == pytest.approx(2)


def test_no_trial_sees_what_another_left():
    def settings():
        return torch.get_num_threads(), torch.is_grad_enabled(), gc.isenabled()

    def messy():
        torch.set_num_threads(before[0] + 1), torch.set_grad_enabled(False), gc.disable()
        torch.rand(1), np.random.rand(), random.random(), clock.advance(1)

    def watcher():
        seen.add((settings(), draws()))
        clock.advance(1)

    def draws():
        return hash((random.getstate(), np.random.get_state()[2], bytes(torch.get_rng_state())))

    clock, seen, before, streams = FakeClock(), set(), settings(), draws()
    timed(clock, messy=messy, watcher=watcher)
    assert seen == {(before, streams)} == {(settings(), draws())}


def test_a_failing_candidate_is_marked_and_the_rest_go_on(capsys):
    result = perfnb.bench({"old": list, "bad": lambda: 1 / 0, "new": dict}, repeats=3)
    assert result.table.verdict["bad"] == "failed" and result.table.runs["new"] == 3
    assert "ZeroDivisionError" in capsys.readouterr().out
    assert perfnb.compare(result.id, display=False).table.equals(result.table)


def test_the_baselines_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        perfnb.bench({"old": lambda: 1 / 0, "new": list}, display=False)
    assert perfnb.load("last").status == "failed"


def test_an_interrupt_keeps_the_complete_rounds(monkeypatch):
    def report(_, activity):
        if activity.startswith("round 4"):
            raise KeyboardInterrupt

    monkeypatch.setattr("perfnb.views.live.trial_bar.TerminalBar.show", staticmethod(report))
    with pytest.raises(KeyboardInterrupt):
        perfnb.bench({"old": list, "new": dict})
    assert perfnb.load("last").status == "interrupted"
    assert perfnb.compare("last", display=False).table.runs.tolist() == [3, 3]


def test_cells_and_dicts_from_the_magic(shell):
    shell.run_cell("sides = {'a': list, 'b': dict}; kernels = 1")
    assert shell.run_cell("%perfnb bench sides --repeats 2").result.table.index.tolist() == [
        "a",
        "b",
    ]
    for name in ("loop", "builtin"):
        assert shell.run_cell(f"%%perfnb bench --name {name} --repeats 3\ntotal = 6").success
    assert shell.user_ns["total"] == 6
    assert perfnb.compare("loop", "builtin").table.verdict.tolist() == ["baseline", "untested"]
    assert isinstance(shell.run_cell("%%perfnb bench\n1 / 0").error_in_exec, ZeroDivisionError)


async def waits():
    pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "nothing to time"),
        ({"a": 3}, "not a callable"),
        ({1: list}, "one line of text"),
        ({"a": waits}, "does not run its body"),
        ([list, dict], "a dict of callables"),
    ],
)
def test_mistakes(given, message):
    with pytest.raises(PerfnbError, match=message):
        perfnb.bench(given)
    assert perfnb.runs().empty
