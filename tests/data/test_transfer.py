import contextlib

import pytest
import torch

from perfnb import prefetch
from perfnb.data.transfer import CudaTransfer
from tests.support import jobs


def test_copies_go_on_the_side_stream_and_the_step_waits_for_them(monkeypatch):
    """The order of calls, against a stand-in for CUDA. It proves nothing about a real device."""
    calls = []

    class Stream:
        def __init__(self, device=None, name="side"):
            self.name = name

        def record_event(self):
            calls.append(f"event on {self.name}")
            return "copied"

        def wait_event(self, event):
            calls.append(f"{self.name} waits until {event}")

    current = [Stream(name="main")]

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    def noting(describe):
        return lambda self, *args, **options: calls.append(describe(*args, **options)) or self

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: current[-1])
    monkeypatch.setattr(torch.Tensor, "pin_memory", noting(lambda: "pin"))
    monkeypatch.setattr(
        torch.Tensor,
        "to",
        noting(lambda _, non_blocking: f"async {non_blocking} on {current[-1].name}"),
    )
    monkeypatch.setattr(
        torch.Tensor, "record_stream", noting(lambda stream: f"used on {stream.name}")
    )

    transfer = CudaTransfer(torch.device("cuda", 0))
    batch = transfer.receive(transfer.send({"x": torch.ones(2), "path": "a"}))
    assert batch["path"] == "a"
    assert calls == [
        "pin",
        "async True on side",
        "event on side",
        "main waits until copied",
        "used on main",
    ]


@pytest.mark.gpu
def test_batches_arrive_whole_on_a_busy_device():
    source = ({"x": torch.full((1 << 20,), float(i))} for i in range(50))
    busy, means = torch.randn(4096, 4096, device="cuda"), []
    for batch in prefetch(source, depth=4, device="cuda"):
        busy @ busy
        means.append(batch["x"].mean())
    assert torch.stack(means).tolist() == list(range(50))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"plain": True}, {"prefetch": 2}, {}])
def test_training_on_cuda_matches_a_hand_written_loop(options):
    ours, theirs = jobs.classifier(), jobs.classifier().cuda()
    run = jobs.train(ours, jobs.loader(), val=jobs.loader(), epochs=3, device="cuda", **options)
    batches = [(x.cuda(), y.cuda()) for x, y in jobs.loader()]
    jobs.by_hand(theirs, batches, torch.optim.Adam(theirs.parameters()), 3)
    jobs.assert_same_weights(ours, theirs)
    assert len(run.steps) == 12 and (run.steps.wall > 0).all()
