"""`perfnb.profile` leaves the job and the process as they would have been without it."""

import copy
import gc
import pickle
import signal
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

import perfnb
from perfnb import PerfnbError
from perfnb.data.stage import Stage
from tests.support import jobs


def process_state():
    owners = nn.Module, DataLoader, _BaseDataLoaderIter, Stage, optimizers.Optimizer
    return (
        [dict(vars(owner)) for owner in (*owners, torch.amp.GradScaler)],
        torch.autograd._engine_run_backward,
        dict(optimizers._global_optimizer_pre_hooks),
        dict(optimizers._global_optimizer_post_hooks),
        list(gc.callbacks),
        signal.getsignal(signal.SIGURG),
        signal.getsignal(signal.SIGINT),
        torch.autograd._profiler_enabled(),
    )


def convnet():
    torch.manual_seed(0)
    body = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.3)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(4 * 36, 5))


def fit(model, epochs=3, **options):
    data = TensorDataset(torch.randn(40, 1, 8, 8), torch.arange(40) % 5)
    loader, optimizer = DataLoader(data, 8, shuffle=True), torch.optim.Adam(model.parameters())
    return jobs.by_hand(model, loader, optimizer, epochs, **options)


@pytest.mark.parametrize("ops", [False, True])
def test_no_bit_changes_with_in_place_relu_dropout_and_shuffling(ops):
    reference = convnet()
    losses, next_draw = fit(reference), torch.rand(1)
    model = convnet()
    with perfnb.profile(display=False, ops=ops) as run:
        assert fit(model) == losses
    assert torch.rand(1) == next_draw
    jobs.assert_same_weights(model, reference)
    assert run.status == "finished" and len(run.steps) == 15


@pytest.mark.parametrize("at_step", [1, 2, 4, 9])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_puts_everything_back_and_keeps_the_run_so_far(error, at_step):
    model = convnet()
    fit(model, 1)
    before, calls = process_state(), []

    def fail(*_):
        calls.append(None)
        if len(calls) > at_step:
            raise error("planted")

    model[2].register_forward_hook(fail)
    with pytest.raises(error, match="planted"), perfnb.profile(display=False, ops=True):
        fit(model)
    assert process_state() == before
    run = perfnb.load("last")
    assert run.status == ("failed" if error is ValueError else "interrupted")
    assert len(run.steps) == at_step


def test_it_keeps_nothing_of_the_job_alive():
    model = convnet()
    with perfnb.profile(display=False) as run:
        fit(model)
    alive = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [ref() for ref in alive] == [None, None] and len(run.modules) == 7


def test_a_model_that_is_saved_or_copied_meanwhile_holds_nothing_of_perfnb():
    model, saved = convnet(), []
    with perfnb.profile(display=False):
        fit(model, 1, after_step=lambda: saved.append(pickle.dumps(copy.deepcopy(model))))
    assert len(saved) == 5 and not any(b"perfnb" in data for data in saved)


def test_the_stored_run_is_the_one_in_memory():
    with perfnb.profile("kept", display=False, ops=True) as run, perfnb.section("fit"):
        fit(convnet())
    stored = perfnb.load("kept")
    for table in ("steps", "metrics", "modules", "ops", "functions", "sections", "breakdown"):
        assert getattr(stored, table).equals(getattr(run, table)), table
    assert (stored.findings, stored.throughput) == (run.findings, run.throughput)
    assert run.config["model"] == "Sequential" and run.config["batch_size"] == 8


def test_sampled_steps_are_kept_out_of_the_throughput():
    with perfnb.profile(display=False, ops=True) as run:
        fit(convnet())
    steady = run.steps.drop([0, 2, 3, 4, 5, 7, 13])
    assert run.throughput == pytest.approx(steady.samples.sum() / steady.wall.sum())


def test_operators_have_counts_shapes_and_a_filter():
    with perfnb.profile(display=False, ops=True) as run:
        fit(convnet())
    conv = run.ops.set_index("name").loc["aten::conv2d"]
    assert conv["count"] == 3 and conv.shapes.startswith("8×1×8×8, 4×1×3×3")
    assert conv["min"] <= conv["mean"] <= conv["max"] and conv.spread >= 0
    floor = run.ops["mean"].median()
    with perfnb.profile(display=False, ops=True, min_time=floor) as filtered:
        fit(convnet())
    assert 0 < len(filtered.ops) < len(run.ops) and filtered.ops["mean"].min() >= floor


@pytest.mark.parametrize("source", ["workers", "prefetch"])
def test_batches_from_elsewhere_are_counted_once(source):
    model = jobs.classifier()
    loader = DataLoader(jobs.dataset(), 16, num_workers=source == "workers")
    batches = perfnb.prefetch(loader) if source == "prefetch" else loader
    with perfnb.profile(display=False) as run:
        jobs.by_hand(model, batches, torch.optim.SGD(model.parameters(), 0.1), 2)
    assert run.steps.samples.tolist() == [16, 16, 16, 2] * 2
    assert run.steps.epoch.tolist() == [1] * 4 + [2] * 4
    assert len(perfnb.runs()) == 1


def test_training_on_another_thread_is_not_counted():
    with perfnb.profile(display=False) as run:
        other = threading.Thread(target=fit, args=(convnet(),))
        other.start()
        fit(convnet(), 1)
        other.join()
    assert len(run.steps) == 5


def test_it_works_off_the_main_thread():
    def work():
        with perfnb.profile("threaded", display=False):
            fit(convnet(), 1)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert len(perfnb.load("threaded").steps) == 5


def test_train_inside_profile_makes_two_runs_with_the_same_steps():
    with perfnb.profile(display=False) as outer:
        inner = jobs.train(jobs.classifier(), jobs.loader(), epochs=2)
    assert outer.steps.samples.tolist() == inner.steps.samples.tolist()


@pytest.mark.parametrize("compiled", ["model", "in place", "step"])
def test_compiled_code_gives_the_same_graphs_and_weights(compiled):
    def job():
        torch._dynamo.reset()
        graphs, model = [], jobs.classifier()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def backend(graph, _):
            graphs.append(len(graph.graph.nodes))
            return graph.forward

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(called(x), y).backward()
            optimizer.step()

        called = torch.compile(model, backend=backend) if compiled == "model" else model
        if compiled == "in place":
            model.compile(backend=backend)
        step = torch.compile(step, backend=backend) if compiled == "step" else step

        def epochs(count):
            for _ in range(count):
                for x, y in jobs.loader(48):
                    step(x, y)

        return graphs, model, epochs

    expected, reference, epochs = job()
    epochs(7)
    for warm in (0, 1):  # compiled under the profile, or before it
        graphs, model, epochs = job()
        epochs(warm)
        with perfnb.profile(display=False) as run:
            epochs(5)
        epochs(2 - warm)
        assert graphs == expected
        jobs.assert_same_weights(model, reference)
        assert run.steps.samples.tolist() == [16] * 15
        assert (run.steps[["forward", "backward", "optimizer"]] > 0).all().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log_every": 0}, "log_every"),
        ({"min_time": 1e-3}, "turn ops on"),
        ({"ops": True, "min_time": -1}, "give seconds"),
        ({"name": 3}, "name"),
    ],
)
def test_bad_options_are_refused_before_anything_is_stored(options, message):
    with pytest.raises(PerfnbError, match=message), perfnb.profile(**options):
        pytest.fail("the block ran")
    assert perfnb.runs().empty


def test_one_profile_inside_another_is_refused():
    with perfnb.profile(display=False) as run:
        with pytest.raises(PerfnbError, match="already"), perfnb.profile():
            pytest.fail("the block ran")
        fit(convnet(), 1)
    assert len(run.steps) == 5


def test_marks_do_nothing_outside_a_run():
    with perfnb.section("data"):
        perfnb.mark_step()
    assert perfnb.runs().empty
