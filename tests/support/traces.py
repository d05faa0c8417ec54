"""Traces for tests: recorded ones from real GPUs, and made-up ones in Kineto's format."""

import gzip
import json
import os
from pathlib import Path

import pytest

RECORDED = Path(os.environ.get("PERFNB_TRACES", Path(__file__).parents[3] / "shared" / "traces"))
"""Other people's traces, which are not part of the repository. docs/gpu.md names their sources."""

A100 = {"name": "Made-up A100", "computeMajor": 8, "numSms": 108, "totalGlobalMem": 40 * 10**9}
HALF_GEMM = "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_32x3_nn"
MS = 1000


def recorded(name):
    path = RECORDED / f"{name}.json.gz"
    if not path.exists():
        pytest.skip("needs the recorded GPU traces; set PERFNB_TRACES to their folder")
    return path


def content_of(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def write(path, content):
    path.write_text(json.dumps(content, indent=1))
    return path


class Job:
    """A host that queues work on in-order streams. Times are in microseconds."""

    def __init__(self, properties=A100):
        self.events, self.now, self.free_at, self.properties = [], 5e12, {}, properties
        self.correlation = 0

    def event(self, category, name, start, end, pid=100, tid=100, **args):
        place = {"pid": pid, "tid": tid, "ts": start, "dur": end - start}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, "args": args})

    def span(self, name, work, category="user_annotation"):
        start = self.now
        work()
        self.event(category, name, start, self.now)

    def pause(self, length):
        self.now += length

    def load(self, length):
        name = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        self.span(name, lambda: self.pause(length))

    def _queue(self, category, name, length, gpu=0, stream=7, **args):
        self.correlation += 1
        start = max(self.now + 5, self.free_at.get((gpu, stream), 0))
        end = self.free_at[gpu, stream] = start + length
        args |= {"device": gpu, "stream": stream, "correlation": self.correlation}
        self.event(category, name, start, end, gpu, stream, **args)
        return end

    def _call(self, name, until):
        self.event("cuda_runtime", name, self.now, until, correlation=self.correlation)
        self.now = until

    def kernels(self, count, length, name=HALF_GEMM, host=10, blocks=1000, **where):
        for _ in range(count):
            start = self.now
            self._queue("kernel", name, length, grid=[blocks, 1, 1], **where)
            self._call("cudaLaunchKernel", self.now + 5)
            self.now += host - 5
            self.event("cpu_op", "aten::mm", start, self.now)

    def _blocking_copy(self, operator, name, length):
        start = self.now
        self._call("cudaMemcpyAsync", self._queue("gpu_memcpy", name, length, bytes=length * 10**4))
        self.correlation += 1
        self._call("cudaStreamSynchronize", self.now + 2)
        self.event("cpu_op", operator, start, self.now)

    def item(self):
        self._blocking_copy("aten::item", "Memcpy DtoH (Device -> Pageable)", 2)

    def upload(self, length):
        self._blocking_copy("aten::to", "Memcpy HtoD (Pageable -> Device)", length)

    def run(self, step, steps=6):
        for number in range(steps):
            self.span(f"ProfilerStep#{number}", lambda: step(self))
        return self

    @property
    def content(self):
        devices = [{"id": gpu, **self.properties} for gpu in range(2)]
        return {"schemaVersion": 1, "deviceProperties": devices, "traceEvents": self.events}
