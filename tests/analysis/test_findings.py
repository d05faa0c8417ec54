"""The rules, on runs of `benchmarks/faults.py` that were recorded, and on made-up ones."""

import ast
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from perfnb.analysis.findings import diagnose
from perfnb.records import format
from perfnb.records.diagnosis import USER, Frame, Stack
from perfnb.records.record import GAUGE_COLUMNS, STEP_PHASES, Record
from perfnb.views.diagnosis import verdict

RECORDED = Path(__file__).parent / "recorded"


@pytest.mark.parametrize(
    ("job", "kind", "where", "words"),
    [
        ("sleeping-getitem", "input", "Sleepy.__getitem__ (faults.py, line", "threads help"),
        ("looping-layer", "module", "2", "a loop of about 32 turns"),
        ("kept-outputs", "memory-growth", "outputs", "1.28 kB a step"),
        ("garbage", "gc", "making_garbage.make_cycles (faults.py, line", "collector"),
        ("checkpoint", "stall", "save_checkpoint (faults.py, line", "50th step stalls 100 ms"),
        ("set-postfix", "logging", "with_postfix.show (faults.py, line", "tqdm"),
        ("large-activations", "page-faults", ("0", "1", "2"), "page faults"),
    ],
)
def test_a_planted_fault_comes_first(job, kind, where, words):
    top, *rest = diagnose(format.read_record(RECORDED / job))
    assert top.kind == kind and top.where.startswith(where) and words in top.message
    assert all(0 <= other.share <= top.share < 1 for other in rest)
    assert 1 <= top.gain <= 1 / (1 - top.share)
    assert ast.parse(top.fix).body


def test_a_stalls_share_is_its_time():
    record = format.read_record(RECORDED / "checkpoint")
    assert diagnose(record)[0].share == pytest.approx(4 * 0.1 / record.wall, abs=0.02)


@pytest.mark.parametrize("job", ["mlp", "transformer"])
def test_a_healthy_run_has_nothing_worth_fixing(job):
    record = format.read_record(RECORDED / job)
    assert diagnose(record) == [] and verdict(record).startswith("Nothing worth fixing")


def line(source, number, function="<module>"):
    return Frame(function, USER, "cell 4", number, source)


MODEL = line("loss = net(x)", 3), line("return self.body(x)", 9, "Net.forward")


def made_up(*stacks, steps=1000, pauses=(), device="cpu", facts=(), **each):
    """Steps of 10 ms in the model. `pauses` adds seconds to a step's phase."""
    each = dict.fromkeys(STEP_PHASES, 0) | {"forward": 0.004, "backward": 0.006} | each
    record = Record("made up", config={"profile": True}, environment={"device": device})
    for step in range(steps):
        row = [each[phase] + dict(pauses).get((step, phase), 0) for phase in STEP_PHASES]
        record.add_step(1, 8, *row)
        for phase, seconds in zip(STEP_PHASES, row, strict=True):
            record.seconds[phase] += seconds
    record.stacks = [Stack("forward", MODEL, 0.004 * steps), *stacks]
    record.facts = {
        "gc": {"seconds": 0, "count": 0, "full": 0, "longest": []},
        "thread": {"wall": record.wall, "cpu": record.wall, "system": 0, "faults": 0},
        "faults": 0,
        "threads": 2,
        "cores": 2,
        "beats": steps,
        "outside_modules": 0,
        "growth": [],
        **dict(facts),
    }
    return record


@pytest.mark.parametrize(
    ("state", "advice", "fix", "gain"),
    [("blocked", "threads help", "prefetch", 1.5), ("python", "workers help", "num_workers", 3)],
)
def test_input_advice_follows_the_cause(state, advice, fix, gain):
    frames = line("x = get_batch()", 2), line("return read()", 12, "get_batch")
    (found,) = diagnose(made_up(Stack("data", frames, 20, states={state: 9}), data=0.02))
    assert (found.where, found.cause) == ("get_batch (cell 4, line 12)", state)
    assert advice in found.message and fix in found.fix
    # One thread hides only as much loading as there is computing.
    assert (found.share, found.gain) == pytest.approx((2 / 3, gain), rel=0.01)


def test_a_rhythm_is_found_though_late_pauses_go_unsampled():
    steps = range(50, 20_000, 50)
    seen = dict.fromkeys(steps[:8], 0.04) | dict.fromkeys(steps[8::3], 0.1)
    frames = line("save()", 6), line("torch.save(state, path)", 12, "save")
    stack = Stack("other", frames, sum(seen.values()), slow_steps=seen)
    pauses = {(step, "other"): 0.04 for step in steps}
    (found,) = diagnose(made_up(stack, steps=20_000, pauses=pauses))
    assert found.message.startswith("Every 50th step stalls 40 ms in `save` (cell 4, line 12): 7%")


def test_pauses_inside_the_model_with_no_rhythm_are_the_machines():
    seen = dict.fromkeys((17, 130, 171, 640, 913), 0.4)
    stack = Stack("backward", (line("loss.backward()", 4),), 2, slow_steps=seen)
    pauses = {(step, "backward"): 0.4 for step in seen}
    assert diagnose(made_up(stack, pauses=pauses, backward=0)) == []


@pytest.mark.parametrize(("threads", "kinds"), [(16, ["threads"]), (2, [])])
def test_waiting_for_a_core_is_blamed_on_threads_only_if_there_are_too_many(threads, kinds):
    thread = {"wall": 10, "cpu": 4, "system": 0, "faults": 0}
    found = diagnose(made_up(facts={"thread": thread, "threads": threads}))
    assert [finding.kind for finding in found] == kinds
    assert all(f.fix == "torch.set_num_threads(2)" and f.share == pytest.approx(0.6) for f in found)


@pytest.mark.parametrize(
    ("device", "idle", "kinds"),
    [("a GPU", 0.0009, ["sync"]), ("a GPU", 0.0001, []), ("cpu", 0.0009, [])],
)
def test_a_sync_counts_only_where_the_device_then_idles(device, idle, kinds):
    stack = Stack("other", (line("total += loss.item()", 7),), 8)
    found = diagnose(made_up(stack, device=device, other=idle))
    assert [finding.kind for finding in found] == kinds
    assert all("line 7" in finding.where for finding in found)


@pytest.mark.parametrize(("steady", "count"), [(True, 1), (False, 0)])
def test_steady_growth_with_no_variable_is_reported_and_one_jump_is_not(steady, count):
    record, steps = made_up(), np.arange(10, 1000, 10)
    gauges = np.full((len(steps), len(GAUGE_COLUMNS)), np.nan)
    gauges[:, 1], gauges[:, 2] = steps, 5e8 + (steps * 1e6 if steady else (steps > 500) * 1e9)
    record.gauges.extend(gauges)
    found = diagnose(record)
    assert len(found) == count and all("1 MB a step" in finding.message for finding in found)


def test_a_run_too_short_is_not_called_healthy():
    assert verdict(made_up(steps=3)).startswith("Too short")


@pytest.mark.parametrize(
    ("source", "statement"),
    [
        ("if i % 50 == 0: torch.save({'a': big}, path)", "torch.save({'a': big}, path)"),
        ("torch.save({", "..."),
        ("bar.set_postfix(loss=f(x))  # (live)", "bar.set_postfix(loss=f(x), refresh=False)"),
    ],
)
def test_a_fix_made_from_the_users_line_is_code(source, statement):
    inner = (Frame("tqdm.set_postfix", "tqdm.std", "std.py", 1),) * ("bar" in source)
    seen = dict.fromkeys(range(50, 1000, 50), 0.1)
    stack = Stack("other", (line(source, 6), *inner), 1.9, slow_steps=seen)
    (found,) = diagnose(made_up(stack, pauses={(step, "other"): 0.1 for step in seen}))
    assert statement in ast.unparse(ast.parse(found.fix))


def test_copies_of_a_slow_layer_are_one_finding():
    record = made_up()
    row = {"type": "Slow", "depth": 0, "calls": 1, "repeats": 32, "elements": 0, "bulk": 0}
    row |= dict.fromkeys(("forward", "backward", "own_forward", "own_backward"), 0.0004)
    code = astuple(line("def forward", 8, "Slow.forward"))
    record.modules = [{**row, "path": f"blocks.{at}", "code": code} for at in range(12)]
    (found,) = diagnose(record)
    assert "and 11 more like it take 10 ms a step" in found.message
