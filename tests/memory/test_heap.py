import json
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
seen.update(left=rss(), after=[faults(), faults()][1], small=[faults(1 << 20), faults(1 << 20)][1])
print(json.dumps(seen))
"""


@glibc_only
def test_retention_ends_page_faults_and_gives_the_memory_back():
    seen = json.loads(subprocess.check_output([sys.executable, "-c", CHURN]))
    assert seen["inside"] < seen["before"] / 100
    assert seen["held"] - seen["left"] > 150e6
    assert seen["after"] > seen["before"] / 2
    assert seen["small"] < 10  # glibc's documented defaults would fault on every page again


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
    monkeypatch.setattr(heap, "_glibc", lambda: None)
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
