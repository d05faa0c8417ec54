"""Stop signals the kernel's whole process group, DataLoader workers included."""

import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import perfnb
from tests.support import jobs


def stop(*loaders):
    for loader in loaders:
        for worker in loader._iterator._workers:
            os.kill(worker.pid, signal.SIGINT)
            worker.join()
    raise KeyboardInterrupt


@pytest.mark.parametrize("how", ["profile", "train", "prefetch"])
def test_persistent_workers_work_again_after_stop(how):
    read, idle = (
        DataLoader(jobs.dataset(40), 4, num_workers=1, persistent_workers=True) for _ in range(2)
    )
    expected, model, calls = list(idle), jobs.classifier(), []

    def loss(scores, y):
        calls.append(None)
        if len(calls) == 3:
            stop(read, idle)
        return torch.nn.functional.cross_entropy(scores, y)

    with pytest.raises(KeyboardInterrupt):
        if how == "profile":
            with perfnb.profile(display=False):
                for x, y in read:
                    loss(model(x), y).backward()
        else:
            jobs.train(model, read, loss=loss, prefetch=2 if how == "prefetch" else False)
    assert len(jobs.train(model, read).steps) == 10
    torch.testing.assert_close([list(read), list(idle)], [expected, expected])
