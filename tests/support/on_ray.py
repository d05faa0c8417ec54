"""Jobs for the cluster of `cluster.py`. What each returns is saved under its name."""

import os
import signal
import sys
import time

import ray
import torch
import torch.nn.functional as F

import perfnb
from perfnb.api import screen
from tests.support import ranks


class View:
    """Stands where the dashboard would, and presses Stop once it has seen `stop_at` steps."""

    interval = 0.1

    def __init__(self, stop_at=None):
        self.seen, self._stop_at = [], stop_at

    def update(self, record):
        self.seen.append((record.status, len(record.steps), len(record.metrics)))
        if self._stop_at is not None and len(record.steps) >= self._stop_at:
            self._stop_at = None
            signal.raise_signal(signal.SIGINT)

    def close(self, record):
        pass


def _endless(view, at_step_100=lambda: None):
    steps, model = iter(range(10**6)), ranks.Net()

    def step(model, batch):
        time.sleep(0.01)
        if next(steps) == 100 and os.environ["RANK"] == "1":
            at_step_100()
        return F.cross_entropy(model(batch[0]), batch[1])

    screen.live_view = lambda is_guest: view
    ray.init("auto")  # a connection of the user's, whose end cannot be what frees the workers
    try:
        perfnb.train(model, ranks.rows(64), step=step, epochs=10**4, batch_size=8, ray="auto")
    except (KeyboardInterrupt, Exception) as error:  # noqa: BLE001
        raised = f"{type(error).__name__}: {error}"
    deadline = time.monotonic() + 60
    while (free := ray.available_resources().get("CPU")) != 4 and time.monotonic() < deadline:
        time.sleep(0.2)
    ray.shutdown()
    found = {"id": perfnb.load("last").id, "weights": model.state_dict()}
    return found | {"raised": raised, "free": free, "seen": view.seen}


def photos():
    return ranks.photos(ray="auto", workers=2)


def stopped():
    return _endless(View(stop_at=100))


def dying():
    return _endless(View(), lambda: os._exit(9))


def too_many():
    try:
        perfnb.train("mlp", ray="127.0.0.1:6379", workers=5)
    except perfnb.PerfnbError as error:
        return str(error)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for scenario in sys.argv[1:]:
        torch.save(globals()[scenario](), scenario)
