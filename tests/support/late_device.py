"""A stand-in for CUDA whose streams do their work only when someone waits for it.

It checks the order of things, on CPU memory. It says nothing about a real device.
"""

import contextlib
import ctypes
import threading

import torch

from perfnb.memory.streams import Allocator


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, len(stream.work)

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        self.stream.synchronize(self.position)


class Stream:
    def __init__(self, name):
        self.name, self.work, self.done = name, [], 0
        self.enqueue = self.work.append

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def synchronize(self, position=None):
        while self.done < (len(self.work) if position is None else position):
            self.work[self.done]()
            self.done += 1


class LateDevice:
    def __init__(self, monkeypatch):
        self.main, self.copies_on, self.recorded = Stream("main"), set(), []
        self._local = threading.local()
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": contextlib.nullcontext,
            "Stream": lambda device=None: Stream("side"),
            "stream": self._on,
            "current_stream": self.current,
            "mem_get_info": lambda device: (4000, 8000),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        # Kept for good, so that a late read of freed memory is a wrong value and not a crash.
        self._memory = []
        monkeypatch.setattr(Allocator, "allocate", lambda _, nbytes: self._allocate(nbytes))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: False)
        monkeypatch.setattr(
            torch.Tensor, "to", lambda *a, to=torch.Tensor.to, **k: self._to(to, *a, **k)
        )
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: self.recorded.append(s))

    def current(self, device=None):
        return getattr(self._local, "stream", self.main)

    @contextlib.contextmanager
    def _on(self, stream):
        before, self._local.stream = self.current(), stream
        yield
        self._local.stream = before

    def _allocate(self, nbytes):
        self._memory.append(torch.empty(nbytes, dtype=torch.uint8))
        return self._memory[-1]

    def _to(self, real_to, tensor, *args, non_blocking=False, **options):
        if not non_blocking:
            return real_to(tensor, *args, **options)
        # Like a DMA engine, the copy holds an address and not a reference.
        target, address = torch.full_like(tensor, -1), tensor.data_ptr()
        self.current().enqueue(lambda: ctypes.memmove(target.data_ptr(), address, target.nbytes))
        self.copies_on.add(self.current().name)
        return target
