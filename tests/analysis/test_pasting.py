"""Every rule's fix runs twice where it is pasted, with only the user's own names defined."""

import io
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader

from perfnb.analysis.findings import diagnose
from perfnb.records import format
from perfnb.records.diagnosis import Stack
from perfnb.speedups.registry import code, with_fix
from perfnb.speedups.target import Target, variable_of
from tests.analysis.test_findings import (
    BOARD,
    FETCH,
    ITEM,
    RECORDED,
    SAVE,
    TQDM,
    fix_for,
    library,
    line,
    made_up,
)
from tests.support import jobs

NAMED = {"model": ["net"], "optimizer": ["opt"], "loader": ["train_dl"], "val_loader": ["held"]}


def pasted(fix, **names):
    for _ in range(2):
        exec(fix, names)
    return names


def waits(*frames, state="blocked", phase="data"):
    record = made_up(Stack(phase, frames, 20, states={state: 9}), data=0.02 * (phase == "data"))
    record.seconds["validation"] = 20 * (phase == "validation")
    return diagnose(record)


def fix_of(finding, variables=NAMED):
    return with_fix(finding, Target(variables=variables, own_loop=True), in_train=False).fix


def findings():
    for job in ("sleeping-getitem", "looping-layer", "kept-outputs"):
        yield from diagnose(format.read_record(RECORDED / job))
    stream = library("torch.utils.data", "_IterableDatasetFetcher.fetch")
    for state in ("blocked", "python"):
        yield from waits(*FETCH, ITEM, state=state)
        yield from waits(*FETCH, *stream, ITEM, state=state)
        yield from waits(line("x = read(i)", 2), line("return f()", 9, "read"), state=state)
        yield from waits(line("for x in rows():", 2), line("yield f()", 9, "rows"), state=state)
    yield from waits(*FETCH, ITEM, phase="validation")


@pytest.mark.parametrize("variables", [NAMED, {}])
def test_a_fix_runs_twice_and_spares_objects_with_the_usual_names(variables):
    found = list(findings())
    assert len(found) >= 12
    for finding in found:
        others = {name: object() for name in ("loader", "model", "val_loader", "batch", "y")}
        own = {"train_dl": jobs.loader(), "held": jobs.loader(), "net": jobs.classifier()}
        names = pasted(fix_of(finding, variables), **own, **others)
        assert all(names[name] is other for name, other in others.items())


def test_validation_on_the_kept_batches_still_has_its_dataset():
    (found,) = waits(*FETCH, ITEM, phase="validation")
    kept = pasted(fix_of(found), held=(held := jobs.loader()))["val_batches"]
    assert len(kept) == len(held) and kept.dataset is held.dataset


def test_slow_validation_is_found_however_short_the_training_is():
    record = made_up(Stack("validation", (*FETCH, ITEM), 0.3), steps=3)
    record.seconds["validation"] = 0.3
    assert [found.message[:23] for found in diagnose(record)] == ["Validation waits 300 ms"]


def test_a_call_that_loads_is_prefetched_with_its_own_arguments_and_targets():
    frames = line("a, b = source.draw('train')", 2), line("return f()", 9, "Source.draw")
    source = Mock(draw=lambda split: (split, 1))
    names = pasted(fix_of(*waits(*frames)), source=source)
    names["loaded_ahead"].close()
    assert names["a"] == "train"


def test_workers_are_not_said_to_run_the_wrapper_that_waits_for_them():
    inner = library("torch.utils.data", "_MultiProcessingDataLoaderIter._next_data")
    wrapper = line("x = data.next()", 2), line("return next(self.it)", 6, "Endless.next")
    (found,) = waits(*wrapper, FETCH[1], *inner, *library("x", "TensorDataset.__getitem__"))
    assert "mostly in `Endless.next`" in found.message
    assert "workers that run `Rows.__getitem__`" in waits(*FETCH, *inner, ITEM)[0].message


@pytest.mark.parametrize(
    ("guard", "calls"),
    [("if i % 10 == 9: ", 10), ("if i % every == 0: ", 10), ("if i % 2: ", 50), ("", 20)],
)
def test_a_line_runs_less_often_by_the_users_counter_or_by_its_own(guard, calls):
    fix = fix_for(line(f"{guard}w.add_scalar('a', 1, i)", 6), *BOARD)
    before, _, replacement = fix.partition("In place of cell 4, line 6:")
    names = pasted(before, w=Mock(), every=10)
    for names["i"] in range(1000):
        exec(replacement, names)
    assert names["w"].add_scalar.call_count == calls


def test_a_replaced_line_keeps_its_condition():
    fix = fix_for(line("if i > 5: bar.set_postfix(a=1)", 6), *TQDM)
    assert not pasted(fix, bar=Mock(), i=0)["bar"].set_postfix.called
    assert pasted(fix, bar=Mock(), i=6)["bar"].set_postfix.called


def test_a_save_moves_to_a_thread_with_its_imports():
    file = io.BytesIO()
    fix = fix_for(line("torch.save(rows, file)", 6), *SAVE)
    pasted(fix, torch=torch, rows=[1], file=file)["save_thread"].shutdown()
    assert file.getvalue()


def test_tunes_code_for_an_unnamed_loader_still_applies_the_rest():
    opt = torch.optim.Adam(jobs.classifier().parameters())
    target = Target(variables={"optimizer": ["opt"]}, own_loop=True)
    pasted(code(target, {"prefetch": 2, "fused": True}), opt=opt)
    assert opt.param_groups[0]["fused"]


def test_a_loader_in_a_dict_has_a_name():
    loaders = {"train": DataLoader([1])}
    assert variable_of(loaders["train"]) == "loaders['train']"
