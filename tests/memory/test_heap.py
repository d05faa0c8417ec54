import json
import mmap
import platform
import subprocess
import sys

import pytest

from perfnb import retain_heap
from perfnb.memory import heap
from perfnb.memory.limits import Memory, memory
from tests.support.jobs import eventually

glibc_only = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

CHURN = """
import ctypes, json, resource, psutil, perfnb
libc = ctypes.CDLL(None)
libc.prctl(41, 1, 0, 0, 0)  # no huge pages, which would hide the faults
libc.malloc.restype = ctypes.c_void_p
def faults(size=200 << 20):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    block = libc.malloc(size)
    ctypes.memset(block, 1, size)
    libc.free(ctypes.c_void_p(block))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
rss = lambda: psutil.Process().memory_info().rss
seen = {"before": [faults(), faults()][1]}
with perfnb.retain_heap():
    with perfnb.retain_heap():
        faults()
    seen.update(inside=faults(), held=rss())
seen.update(left=rss(), after=[faults(), faults()][1], small=[faults(1 << 20) for _ in "abc"][2])
print(json.dumps(seen))
"""


@glibc_only
def test_retention_ends_page_faults_and_gives_the_memory_back():
    seen = json.loads(subprocess.check_output([sys.executable, "-c", CHURN]))
    assert seen["inside"] < seen["before"] / 100
    assert seen["held"] - seen["left"] > 150e6
    assert seen["after"] > seen["before"] / 2
    assert seen["small"] < 10  # glibc's documented defaults would fault on every page again


STEPS = """
import ctypes, json, os, resource, threading, psutil
from perfnb.memory import heap
libc, MIB = ctypes.CDLL(None), 2**20
libc.prctl(41, 1, 0, 0, 0)
libc.malloc.restype = ctypes.c_void_p
heap._POOL_BYTES, heap._POLL_SECONDS, heap._BURST_FAULTS = 400 * MIB, 0.01, 100
def step(size, pin=False):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [libc.malloc(size) for _ in range(3)]
    if pin:  # like an optimizer's state, it outlives the run and lies above the activations
        libc.malloc(size)
    for block in blocks:
        ctypes.memset(block, 1, size)
    for block in blocks:
        libc.free(ctypes.c_void_p(block))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
def faults(size):
    return [step(size) for _ in range(3)][-1]
"""


def printed_by(script):
    output = subprocess.check_output([sys.executable, "-c", STEPS + script], timeout=120)
    return [json.loads(line) for line in output.splitlines()]


@glibc_only
def test_after_retention_a_job_of_any_size_faults_as_in_a_fresh_process():
    fresh, inside, after = printed_by("""
sizes = [2 * MIB, 12 * MIB, 40 * MIB]
if not os.fork():
    print([faults(size) for size in sizes], flush=True)
    os._exit(0)
os.wait()
with heap.retain_heap():
    step(sizes[-1], pin=True)
    print([faults(size) for size in sizes])
print([faults(size) for size in sizes])
""")
    assert min(fresh) > 1000 and max(inside) < 50
    assert after == pytest.approx(fresh, rel=0.1)


@glibc_only
def test_a_block_that_outlives_a_retention_does_not_serve_a_baseline():
    unprepared, prepared = printed_by("""
with heap.retain_heap():
    kept, above = libc.malloc(130 * MIB), libc.malloc(130 * MIB)
libc.free(ctypes.c_void_p(kept))
print(faults(40 * MIB))
heap.prepare_baseline()
print(faults(40 * MIB))
""")
    assert unprepared < 50 and prepared >= 120 * 2**20 / mmap.PAGESIZE


@glibc_only
def test_repeated_retention_does_not_grow_the_address_space():
    sizes = printed_by("""
for turn in range(10):
    with heap.retain_heap():
        step(10 * MIB, pin=turn == 0)
    step(10 * MIB)
    print(psutil.Process().memory_info().vms)
""")
    assert sizes[-1] - sizes[2] < 10e6


@glibc_only
@pytest.mark.parametrize(
    "job",
    [
        "retained(lambda: work(150 * MIB))",
        "retained(lambda: on_a_thread(lambda: work(20 * MIB)))",
        "on_a_thread(lambda: retained(lambda: work(20 * MIB)))",
    ],
)
def test_a_job_that_the_pool_cannot_serve_is_retained_too(job):
    inside, after = printed_by(f"""
def work(size):
    while not heap.changed_for_good():
        step(size)
    print(faults(size))
def on_a_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()
def retained(job):
    with heap.retain_heap():
        job()
{job}
print(faults(40 * MIB))
""")
    assert inside < 200 and after >= 120 * 2**20 / mmap.PAGESIZE


@glibc_only
def test_it_backs_off_near_the_limit(monkeypatch):
    with retain_heap() as retention:
        assert retention.active
        monkeypatch.setattr(heap, "memory", lambda: Memory(1000, 50))
        eventually(lambda: not retention.active)
        assert "nearly full" in retention.reason
    with retain_heap() as retention:
        assert not retention.active and "nearly full" in retention.reason


@glibc_only
def test_an_exception_ends_it():
    with pytest.raises(ZeroDivisionError), retain_heap() as retention:
        raise ZeroDivisionError
    assert not retention.active


def test_off_glibc_it_says_that_it_does_nothing(monkeypatch):
    monkeypatch.setattr(heap, "glibc", lambda: None)
    with retain_heap() as retention:
        assert not retention.active and "glibc" in retention.reason


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/box/memory.max": "max",
                "pod/memory.max": "1000",
                "pod/memory.current": "700",
                "pod/memory.stat": "anon 500\ninactive_file 100",
            },
        ),
        (
            "5:cpu:/x\n4:memory:/docker/unseen",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "700",
                "memory/memory.stat": "total_inactive_file 100",
            },
        ),
    ],
)
def test_a_container_limit_is_respected(tmp_path, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert memory(tmp_path, tmp_path / "membership") == Memory(1000, 400)
