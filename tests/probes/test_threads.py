import gc
import subprocess
import sys
import threading

import pytest

from perfnb.probes.thread_frames import stack_of

RESTLESS = """
import gc, sys, threading
from perfnb.probes.counters import Counters
from perfnb.probes.sampler import Sampler

def deep(n):
    return deep(n - 1) + 1 if n else len([[] for _ in range(3)])

def work():
    samples, counters = [], Counters(lambda: "data", lambda: 1)
    sampler = Sampler(lambda: "data", lambda *sample: samples.append(0), counters.is_collecting)
    sampler.longest = 0.004
    with counters, sampler:
        while len(samples) < 500:
            deep(len(samples) * 7 % 400)
    print("done")

gc.set_threshold(5)
sys.setswitchinterval(1e-6)
threading.Thread(target=work).start()
"""


def test_sampling_another_thread_survives_collections_that_give_up_the_gil():
    done = subprocess.run([sys.executable, "-c", RESTLESS], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"done\n"), done.stderr


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_a_stack_is_whole_and_leaves_the_collector_as_it_was(switch):
    switch()
    try:
        stack = stack_of(threading.get_ident())
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()
    assert sys._getframe() in stack and stack[-1].f_back is None
    assert stack_of(None) == []
