"""Jobs for real ranks, and the script that runs them under torchrun."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import perfnb
from perfnb.api.listeners import under_torchrun

RANK = int(os.environ.get("RANK", 0))
QUIET = {"display": False, "kernels": False}


def torchrun(folder, *scenarios, ranks=2):
    """Runs go to folder/store, and what each rank returns to folder/SCENARIO.RANK."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"PERFNB_HOME": str(folder / "store"), "GLOO_SOCKET_IFNAME": loopback}
    env["PYTHONPATH"] = str(Path(__file__).parents[2])
    return subprocess.run(
        [*command, "-m", __name__, *scenarios],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=280,
    )


def write_photos(folder):
    random = np.random.default_rng(0)
    for at in range(33):
        path = folder / "abc"[at % 3] / f"{at}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).save(path)


def assert_alike(shared, alone):
    """Two results of `trained`: the same weights, steps and metrics."""
    torch.testing.assert_close(shared["weights"], alone["weights"], rtol=1e-4, atol=1e-5)
    ours, theirs = perfnb.load(shared["id"]), perfnb.load(alone["id"])
    assert (ours.status, ours.config["ranks"]) == ("finished", 2)
    assert ours._record.planned_steps == len(ours.steps)
    same = pd.testing.assert_frame_equal
    same(ours.steps[["epoch", "samples"]], theirs.steps[["epoch", "samples"]])
    metrics = (r.metrics.sort_values(["name", "step"], ignore_index=True) for r in (ours, theirs))
    same(*metrics, rtol=1e-4)
    same(ours.epochs, theirs.epochs, rtol=1e-4, check_like=True)


class Net(nn.Module):
    """Only some batches use `rare`, and none `unused`."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
        self.rare, self.unused = nn.Linear(6, 3), nn.Linear(2, 2)

    def forward(self, x):
        chosen = x[:, :1] > 1.5
        return self.body(x) + (self.rare(x) * chosen if chosen.any() else 0)


def rows(count, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, 1:4].argmax(1))


class Slow(TensorDataset):
    """Waits for each sample on one rank."""

    seconds, rank = 0.004, 1

    def __getitem__(self, index):
        if int(os.environ.get("RANK", 0)) == self.rank:
            time.sleep(self.seconds)
        return super().__getitem__(index)


def trained(model, data, **options):
    run = perfnb.train(model, data, **{"seed": 1, "log_every": 2, **QUIET, **options})
    return {"id": run.id, "weights": run.model.state_dict()}


def dataset(scale=1, **options):
    # With two ranks, the last step has three samples on one and none on the other.
    plateau = lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.5)  # noqa: E731
    options |= {"val": rows(5, 1), "optimizer": "adamw", "lr": 0.02, "scheduler": plateau}
    return trained(Net(RANK), rows(51), batch_size=8 * scale, epochs=3, **options)


def accumulated(scale=1):
    loader = DataLoader(rows(61), 4 * scale, shuffle=True)
    return trained(Net(), loader, accumulate=3, steps=7, optimizer="sgd", lr=0.1)


def checkpointed(scale=1):
    """`step` goes through the model's attributes, and reentrant checkpointing hides them."""

    def step(model, batch):
        scores = checkpoint(model.body, batch[0].requires_grad_(), use_reentrant=True)
        return F.cross_entropy(scores + model.rare(batch[0]), batch[1])

    return trained(Net(), rows(27), batch_size=4 * scale, epochs=2, step=step, lr=0.02)


def unfrozen(scale=1):
    """One layer thaws in the third step, and the optimizer also trains a plain tensor."""
    model, steps, gain = Net(), itertools.count(1), torch.ones((), requires_grad=True)
    optimizer = torch.optim.AdamW([*model.parameters(), gain], 0.02)
    model.body[0].requires_grad_(False)

    def step(model, batch):
        model.body[0].requires_grad_(next(steps) >= 3)
        return F.cross_entropy(model(batch[0]) * gain, batch[1])

    found = trained(model, rows(27), batch_size=4 * scale, epochs=2, step=step, optimizer=optimizer)
    model(rows(4).tensors[0]).sum().backward()  # no hook is left to wait for the other rank
    return found | {"weights": found["weights"] | {"gain": gain.detach()}}


def accelerated(scale=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))
    data = TensorDataset(torch.randn(20, 3, 8, 8), torch.arange(20) % 3)
    return trained(model, data, batch_size=4 * scale, optimizer="sgd", lr=0.1, kernels=True)


def sparse():
    try:
        trained(nn.Embedding(4, 2, sparse=True), rows(8), optimizer="sgd")
    except perfnb.PerfnbError as error:
        return str(error)


def with_batch_norm():
    return trained(nn.Sequential(nn.BatchNorm1d(6), Net()), rows(24), batch_size=4, epochs=2)


def digits(scale=1):
    options = {"image_size": 16, "optimizer": "sgd", "lr": 0.02}
    return trained("mlp", "digits", batch_size=200 * scale, epochs=2, **options)


def photos(scale=1, **options):
    options |= {"image_size": 16, "optimizer": "sgd", "lr": 0.002}
    return trained("mlp", "../photos", batch_size=4 * scale, epochs=2, **options)


def overflowing():
    """Only rank 1's first batch overflows in float16, in `train` and then in a loop under DDP."""
    batches = [(x / 8, y) for x, y in DataLoader(rows(64, RANK), 16)]
    batches[0][0].mul_(2000 if RANK else 1)
    options = {"optimizer": "sgd", "lr": 0.1, "accumulate": 2, "precision": "float16"}
    found = trained(Net().body[:1], batches, **options)
    # A second default group on torchrun's store would read the first one's addresses.
    dist.init_process_group("gloo", store=dist.FileStore("overflowing", 2), rank=RANK, world_size=2)
    model = nn.parallel.DistributedDataParallel(Net().body[:1])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with perfnb.faster(precision="float16"):
        for at, (x, y) in enumerate(batches):
            with contextlib.nullcontext() if at % 2 else model.no_sync():
                (F.cross_entropy(model(x), y) / 2).backward()
            if at % 2:
                optimizer.step()
                optimizer.zero_grad()
    dist.destroy_process_group()
    alone = trained(Net().body[:1], batches[2:], **{**options, "precision": "float32"})
    return found | {"own_loop": model.module.state_dict(), "second_step": alone["weights"]}


def uneven():
    share = Subset(rows(50), range(40) if RANK else range(40, 50))
    return trained(Net(), DataLoader(share, 4), epochs=2)


def alike_in_length():
    return trained(Net(), rows(16, RANK), batch_size=4)


def own_sampler():
    seen, data = [], TensorDataset(torch.arange(16.0)[:, None])

    def step(model, batch):
        seen.extend(batch[0].ravel().tolist())
        return model(batch[0]).mean()

    loader = DataLoader(data, 4, sampler=DistributedSampler(data, 2, RANK))
    return trained(nn.Linear(1, 1), loader, step=step, epochs=2) | {"seen": seen}


def slow_rank():
    return trained(Net(), Slow(*rows(480).tensors), batch_size=8, prefetch=False)


def own_loop():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Net().body)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    size = 8 if RANK else 7
    with perfnb.profile(display=False, log_every=1) as run:
        for x, y in DataLoader(Slow(*rows(30 * size, RANK).tensors), size):
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    dist.destroy_process_group()
    return {"id": run.id, "losses": losses}


def autotuned():
    from perfnb.loops.interception import _installed
    from perfnb.tuning import in_loop
    from tests.support import own_loops

    def trained(block):
        torch.manual_seed(RANK)
        model, used = nn.parallel.DistributedDataParallel(own_loops.Net()), []

        def after(_):
            used.append(_installed and dict(_installed[0].chosen))

        with block as tuning:
            losses, _ = own_loops.fit(model, 50, after=after)
        weights = dict(model.named_parameters())
        return {"losses": losses, "weights": weights, "used": used}, tuning

    in_loop._BLOCK_SECONDS = 1e-9
    dist.init_process_group("gloo", store=dist.FileStore("autotuned", 2), rank=RANK, world_size=2)
    stock, _ = trained(contextlib.nullcontext())
    found, tuning = trained(perfnb.autotune(1000, display=False))
    dist.destroy_process_group()
    return found | {"stock": stock["losses"], "tuning": (tuning.id, tuning.options, tuning.speedup)}


def one_rank_profiled():
    with perfnb.profile("rank 1 alone", display=False) if RANK else _skipped() as run:
        pass
    return {"id": run and run.id}


def _skipped():
    """No profile, but its number is used up, so that later ones pair as if each ran by itself."""
    under_torchrun("profile")
    return contextlib.nullcontext()


def rank_0_profiled():
    """The scenarios after this one show that the ranks still meet."""
    if RANK:
        return {}
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with contextlib.suppress(KeyboardInterrupt), perfnb.profile(display=False) as run:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            handler = pool.apply(signal.getsignal, [signal.SIGTERM])
        for _ in range(5):
            model(torch.ones(2, 1)).sum().backward()
            optimizer.step()
        raise KeyboardInterrupt
    return {"id": run.id, "is_default": handler == signal.SIG_DFL}


def validating_on_one():
    model = Net()
    model.register_buffer("expanded", torch.zeros(1).expand(3))
    return trained(model, rows(16), batch_size=4, val=None if RANK else rows(6, 1))


def seeded_alike():
    drawn = []

    def step(model, batch):
        drawn.append(torch.rand(()).item())
        return model(batch[0]).sum()

    trained(Net(), list(DataLoader(rows(16), 4)), step=step, seed=None)
    return {"during": drawn, "after": torch.rand(()).item()}


def failing(how):
    steps = iter(range(10**6))

    def step(model, batch):
        time.sleep(0.01)
        if next(steps) == 120 and RANK == 1:
            how()
        return F.cross_entropy(model(batch[0]), batch[1])

    return trained(Net(), rows(64), batch_size=8, epochs=100, step=step)


def raising():
    return failing(lambda: 1 / 0)


def dying():
    return failing(lambda: os._exit(9))


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        torch.save(globals()[scenario](), f"{scenario}.{RANK}")
