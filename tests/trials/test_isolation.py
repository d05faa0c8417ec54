import _thread
import os
import random
import signal
import sys
import time

import psutil
import pytest
import torch

import perfnb
from perfnb.memory import heap
from perfnb.trials.isolation import Isolation, OutOfTime, forked
from tests.support.jobs import eventually

pytestmark = pytest.mark.skipif(
    Isolation(torch.device("cpu")).obstacle is not None, reason="trials are not forked here"
)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_uses_threads_and_kernels_after_its_parent_has_and_leaves_no_trace():
    x, before = torch.randn(8, 16, 64, 64), heap.retentions()

    def work():
        return float(perfnb.kernels.max_pool2d(x.exp(), 2).max())

    def retained():
        with perfnb.retain_heap():
            return work()

    assert work() == forked(retained, time.perf_counter() + 60) == work()
    assert heap.retentions() == before


def test_a_child_draws_what_its_parent_would():
    assert forked(random.random) == random.random()


def test_a_trial_ends_when_its_parent_is_killed(tmp_path):
    def kills_its_parent(parent):
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(parent, signal.SIGKILL)
        time.sleep(30)

    def kernel():
        own = os.getpid()
        forked(lambda: kills_its_parent(own))

    with pytest.raises(RuntimeError, match="ended early"):
        forked(kernel)
    eventually(lambda: gone(int((tmp_path / "pid").read_text())))


def test_errors_and_crashes_are_reported():
    class Local(Exception):
        pass

    def unpicklable():
        raise Local("why")

    with pytest.raises(ZeroDivisionError):
        forked(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="Local: why"):
        forked(unpicklable)
    with pytest.raises(RuntimeError, match="ended early"):
        forked(lambda: os.kill(os.getpid(), signal.SIGKILL))


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("end", [OutOfTime, KeyboardInterrupt])
def test_no_process_outlives_a_deadline_or_an_interrupt(tmp_path, end, interruptible):
    parent = os.getpid()

    def stuck():
        (tmp_path / "pid").write_text(str(os.getpid()))
        if end is KeyboardInterrupt:
            os.kill(parent, signal.SIGINT)
        time.sleep(30)

    with pytest.raises(end):
        forked(stuck, time.perf_counter() + 1.5 if end is OutOfTime else None)
    eventually(lambda: gone(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("moment", ["before", "after_in_parent"])
def test_an_interrupt_during_the_fork_is_raised(moment, times, interruptible):
    waiting, children = [signal.SIGINT] * times, set(psutil.Process().children())

    def interrupt():  # it stays registered, and does nothing in later forks
        while waiting:
            _thread.interrupt_main(waiting.pop())

    os.register_at_fork(**{moment: interrupt})
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        with pytest.raises(KeyboardInterrupt):
            forked(lambda: time.sleep(30), time.perf_counter() + 5)
    finally:
        sys.unraisablehook = hook
    assert set(psutil.Process().children()) <= children
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_trial_can_be_interrupted(interruptible):
    with pytest.raises(KeyboardInterrupt):
        forked(lambda: signal.raise_signal(signal.SIGINT))


def test_a_job_that_fails_in_a_child_runs_here():
    isolation, parent = Isolation(torch.device("cpu")), os.getpid()
    assert isolation.run(os.getpid) != parent
    assert isolation.prove(lambda: 1 / (os.getpid() == parent), 60) is None
    assert "ZeroDivisionError" in isolation.obstacle and isolation.run(os.getpid) == parent
