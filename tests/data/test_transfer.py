import pytest
import torch

from perfnb import prefetch
from perfnb.memory import cache
from tests.support import jobs
from tests.support.late_device import LateDevice


def through_a_late_device(monkeypatch):
    device = LateDevice(monkeypatch)
    source = ({"x": torch.full((2, 3, 4, 5), float(i)), "path": str(i)} for i in range(30))
    batches, seen = prefetch(source, depth=3, device="cuda"), []
    for turn, batch in enumerate(batches):
        device.main.enqueue(
            lambda batch=batch: seen.append((batch["x"].max().item(), batch["path"]))
        )
        if turn % 10 == 9:
            device.main.synchronize()
    return device, seen, batches._options[2]._staging.stats()


def test_no_step_reads_a_batch_early_and_no_staging_buffer_is_overwritten(monkeypatch):
    device, seen, staging = through_a_late_device(monkeypatch)
    assert seen == [(i, str(i)) for i in range(30)]
    assert device.copies_on == {"side"} and device.recorded == [device.main] * 30
    assert staging.hits > 0


def test_the_late_device_does_catch_a_buffer_that_is_reused_too_soon(monkeypatch):
    monkeypatch.setattr(cache._Buffer, "is_idle", lambda self: True)
    _, seen, _ = through_a_late_device(monkeypatch)
    assert seen != [(i, str(i)) for i in range(30)]


def test_staging_keeps_the_layout(monkeypatch):
    device = LateDevice(monkeypatch)
    x = torch.randn(2, 3, 4, 6).to(memory_format=torch.channels_last)[..., ::2]
    (found,) = prefetch([x], device="cuda")
    device.main.synchronize()
    assert torch.equal(found, x) and found.is_contiguous(memory_format=torch.channels_last)


def test_a_packed_sequences_batch_sizes_stay_on_the_cpu_and_off_the_stream(monkeypatch):
    device, recorded = LateDevice(monkeypatch), []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, _: recorded.append(tensor))
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    (found,) = prefetch([packed], device="cuda")
    device.main.synchronize()
    assert torch.equal(found.data, packed.data) and found.batch_sizes is packed.batch_sizes
    assert [id(tensor) for tensor in recorded] == [id(found.data)]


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
